//! Agents as real processes on real servers: their jobs, their queue, and their deaths.

mod fleet;
mod following;
mod jobs;
mod login;
mod operating;
mod queue;
mod roles;
mod schedules;
mod takeover;
