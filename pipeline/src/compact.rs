//! Making a full backup from another and the saved oplog.
