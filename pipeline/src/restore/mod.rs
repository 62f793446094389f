//! Writing a state into a deployment.
