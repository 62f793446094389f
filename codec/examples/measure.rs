//! Measures the codec on files of BSON documents, such as those of `mongodump`, and prints a table.
//!
//!     cargo run --release -p tidemark-codec --example measure -- [--frame-kib 4096] FILE...
//!
//! Sizes are against `zstd -3` of the whole file. Each pair of figures is for zstd alone, as format 1
//! used it, and then for the codec. Each rate is the best of several turns on one thread.

use std::error::Error;
use std::path::Path;
use std::time::{Duration, Instant};

use zstd::bulk::{Compressor, Decompressor};

const TURNS: usize = 15;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let mut frame_bytes = 4 << 20;
    let mut ratios = Vec::new();
    println!("| Data | MB | Size | Encoding, MB/s | Decoding, MB/s |\n| --- | ---: | ---: | ---: | ---: |");
    while let Some(argument) = arguments.next() {
        if argument == "--frame-kib" {
            frame_bytes = arguments.next().ok_or("--frame-kib needs a number")?.parse::<usize>()? << 10;
        } else {
            ratios.push(
                measure(Path::new(&argument), frame_bytes).map_err(|error| format!("{argument}: {error}"))?,
            );
        }
    }
    ratios.sort_by(f64::total_cmp);
    let upper = ratios.get(ratios.len() / 2).ok_or("give one or more files of BSON documents")?;
    println!("\nMedian size: {:.2}", upper.midpoint(ratios[(ratios.len() - 1) / 2]));
    Ok(())
}

/// Prints a file's row, and returns its size under the codec.
fn measure(path: &Path, frame_bytes: usize) -> Result<f64, Box<dyn Error>> {
    let content = std::fs::read(path)?;
    let frames = frames(&content, frame_bytes).ok_or("it is not a file of BSON documents")?;
    let mut compressor = Compressor::default();
    let mut decompressor = Decompressor::default();
    let (mut stored, mut decoded) = (Vec::new(), Vec::new());
    let mut sizes = [0; 2];
    let mut times = [Duration::ZERO; 4];
    for frame in frames {
        stored.reserve(tidemark_codec::bound(frame.len()));
        decoded.reserve(frame.len());
        compressor.set_compression_level(if frame.len() <= 128 << 10 { 2 } else { 1 })?;
        let mut best = [Duration::MAX; 4];
        let mut frame_sizes = [0; 2];
        for _ in 0..TURNS {
            stored.clear();
            decoded.clear();
            frame_sizes[0] = timed(&mut best[0], || compressor.compress_to_buffer(frame, &mut stored))?;
            timed(&mut best[2], || decompressor.decompress_to_buffer(&stored, &mut decoded))?;
            stored.clear();
            if timed(&mut best[1], || tidemark_codec::encode(frame, &mut stored))? {
                timed(&mut best[3], || tidemark_codec::decode(&stored, frame.len(), &mut decoded))?;
                frame_sizes[1] = stored.len();
            } else {
                timed(&mut best[3], || decoded.copy_from_slice(frame));
                frame_sizes[1] = frame.len();
            }
            assert!(decoded == frame, "a frame did not come back");
        }
        times.iter_mut().zip(best).for_each(|(time, best)| *time += best);
        sizes.iter_mut().zip(frame_sizes).for_each(|(size, more)| *size += more);
    }
    let name = path.file_stem().unwrap_or_default().display();
    let megabytes = content.len() as f64 / 1e6;
    let peer_bytes = zstd::bulk::compress(&content, 3)?.len();
    let [old_size, size] = sizes.map(|size| size as f64 / peer_bytes as f64);
    let [old_encoding, encoding, old_decoding, decoding] = times.map(|time| megabytes / time.as_secs_f64());
    println!(
        "| {name} | {megabytes:.1} | {old_size:.2}, {size:.2} | {old_encoding:.0}, {encoding:.0} | {old_decoding:.0}, {decoding:.0} |"
    );
    Ok(size)
}

fn timed<T>(best: &mut Duration, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *best = started.elapsed().min(*best);
    result
}

fn frames(mut content: &[u8], frame_bytes: usize) -> Option<Vec<&[u8]>> {
    let mut frames = Vec::new();
    while !content.is_empty() {
        let mut end = 0;
        while end < frame_bytes.clamp(1, content.len()) {
            end += Some(u32::from_le_bytes(*content.get(end..)?.first_chunk()?) as usize)
                .filter(|&length| length >= 5)?;
        }
        frames.push(content.split_off(..end)?);
    }
    Some(frames)
}
