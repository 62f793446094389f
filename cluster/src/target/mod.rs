//! Writing into a deployment.
