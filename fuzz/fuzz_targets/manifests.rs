#![no_main]

tidemark_fuzz::target!(manifests);
