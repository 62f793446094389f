#![no_main]

tidemark_fuzz::target!(shard_keys);
