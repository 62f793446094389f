#![no_main]

tidemark_fuzz::target!(oplog_entries);
