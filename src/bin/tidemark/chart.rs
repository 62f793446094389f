//! The restorable time drawn as a line, with the backups and the gaps on it.

use std::collections::BTreeSet;

use tidemark::{Listing, Point};
use tidemark_model::text::escaped;

const WIDTH: usize = 72;
const BACKUP: char = '●';
const RESTORABLE: char = '━';
const GAP: char = '·';

/// One line for each deployment and selection, all on one scale. Empty if there is no time to draw.
pub fn draw(listing: &Listing) -> String {
    let ranges =
        listing.ranges.iter().map(|range| ((&range.deployment, &range.selection), range.from, range.to));
    let backups = listing
        .backups
        .iter()
        .filter_map(|backup| Some(((&backup.deployment, &backup.selection), backup.point?)));
    let points = || ranges.clone().flat_map(|(_, from, to)| [from, to]);
    let (Some(first), Some(last)) = (points().min(), points().max()) else { return String::new() };
    if first.seconds() == last.seconds() {
        return String::new();
    }
    let column = |point: Point| {
        let passed = u64::from(point.clamp(first, last).seconds() - first.seconds());
        (passed * (WIDTH as u64 - 1) / u64::from(last.seconds() - first.seconds())) as usize
    };
    let mut text = String::new();
    for line @ (deployment, selection) in ranges.clone().map(|(line, ..)| line).collect::<BTreeSet<_>>() {
        let mut own: Vec<_> =
            ranges.clone().filter(|range| range.0 == line).map(|(_, from, to)| (from, to)).collect();
        own.sort();
        let mut cells = [GAP; WIDTH];
        own.iter().for_each(|&(from, to)| cells[column(from)..=column(to)].fill(RESTORABLE));
        backups
            .clone()
            .filter(|backup| backup.0 == line)
            .for_each(|(_, point)| cells[column(point)] = BACKUP);
        // A gap shows however short it is, in the nearest cell that no backup has.
        for pair in own.windows(2).filter(|pair| pair[0].1 < pair[1].0) {
            let before = cells[..=column(pair[1].0)].iter_mut().rev().find(|cell| **cell != BACKUP);
            before.into_iter().for_each(|cell| *cell = GAP);
        }
        text += &format!("{deployment}: {}\n{}\n", escaped(selection), String::from_iter(cells));
    }
    let first = first.utc().to_string();
    let rest = WIDTH.saturating_sub(first.len());
    format!(
        "{text}{first}{:>rest$}\n{BACKUP} backup  {RESTORABLE} restorable  {GAP} not restorable",
        last.utc().to_string()
    )
}
