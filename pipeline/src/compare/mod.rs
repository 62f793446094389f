//! Comparing a state with a deployment.
