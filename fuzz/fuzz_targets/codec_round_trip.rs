#![no_main]

tidemark_fuzz::target!(codec_round_trip);
