//! One picture of every race against a peer.

use super::report::Finding;

const WIDTH: usize = 760;
const BARS_LEFT: usize = 200;
const BAR_WIDTH_MAX: f64 = 410.0;
const BAR_PITCH: usize = 17;
const RACE_GAP: usize = 12;
const TOP: usize = 56;
/// How a contender's name starts, its entry in the legend, and its colour.
const KINDS: [(&str, &str, &str); 3] = [
    ("tidemark", "Tidemark", "#0b6e99"),
    ("mongo", "mongodump | zstd, or mongorestore", "#d08a3c"),
    ("floor", "Floor", "#b4bcc2"),
];

pub fn draw(findings: &[Finding]) -> String {
    let mut parts = vec![text(
        12,
        22,
        "font-weight='bold'",
        "Wall time, median; shorter is better. Each race has its own scale.",
    )];
    for (index, (_, label, colour)) in KINDS.iter().enumerate() {
        let left = BARS_LEFT + [0, 100, 360][index];
        parts.extend([bar(left, 32, 13.0, colour), text(left + 19, 43, "", label)]);
    }
    let mut top = TOP;
    for race in findings.iter().filter(|race| race.rows.iter().any(|row| row.contender.starts_with("mongo")))
    {
        let longest = race.rows.iter().map(|row| row.seconds()).fold(0.0, f64::max);
        parts.push(text(BARS_LEFT - 10, top + 11, "text-anchor='end'", &race.title));
        for row in &race.rows {
            let (start, _, colour) =
                KINDS.iter().find(|(start, ..)| row.contender.starts_with(start)).unwrap();
            let width = BAR_WIDTH_MAX * row.seconds() / longest;
            let ratio = row.seconds() / race.rows[0].seconds();
            let against = if *start == "mongo" { format!(", {ratio:.1}× as long") } else { String::new() };
            parts.push(bar(BARS_LEFT, top, width, colour));
            parts.push(text(
                BARS_LEFT + width as usize + 6,
                top + 11,
                "",
                &format!("{:.1} s{against}", row.seconds()),
            ));
            top += BAR_PITCH;
        }
        top += RACE_GAP;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{top}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{}\n</svg>\n",
        parts.join("\n")
    )
}

fn bar(left: usize, top: usize, width: f64, colour: &str) -> String {
    format!("<rect x='{left}' y='{top}' width='{width:.1}' height='13' fill='{colour}'/>")
}

fn text(left: usize, baseline: usize, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{left}' y='{baseline}' {attributes}>{words}</text>")
}
