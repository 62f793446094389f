#![no_main]

tidemark_fuzz::target!(diffs);
