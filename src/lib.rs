//! Fast, exact backup and restore for MongoDB.
