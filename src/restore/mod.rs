//! Restoring into a deployment.
