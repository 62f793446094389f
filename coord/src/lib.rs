//! Locks, jobs, schedules and agreement among Tidemark's agents.
