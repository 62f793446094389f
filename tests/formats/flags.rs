//! The manual's tables of other tools' flags agree with the binary.

use crate::cli;

const MANUAL: &str = include_str!("../../docs/formats.md");

fn flags_in(cell: &str) -> impl Iterator<Item = &str> {
    let code = cell.split('`').skip(1).step_by(2);
    code.flat_map(str::split_whitespace).filter(|word| word.starts_with('-') && word.len() > 1)
}

/// The two cells of each row under `heading`.
fn rows(heading: &str) -> Vec<(&'static str, &'static str)> {
    let section = MANUAL.split_once(&format!("## {heading}\n")).unwrap().1.split("\n#").next().unwrap();
    section.lines().filter_map(|line| line.strip_prefix("| ")?.split_once(" | ")).skip(2).collect()
}

#[tokio::test]
async fn each_foreign_flag_works_or_names_ours() {
    let (cli, mut tried) = (cli(), 0);
    for (heading, command) in
        [("From mongodump", "backup"), ("From mongorestore", "restore"), ("From PBM", "restore")]
    {
        for flag in rows(heading).into_iter().flat_map(|(theirs, _)| flags_in(theirs)) {
            // With --help, a flag that is taken starts no work.
            let said = cli.run(&[command, flag, "--help"]).await.stderr;
            assert!(!said.contains("unexpected argument"), "{command} {flag}: {said}");
            assert_eq!(said.contains("is not a flag"), said.contains("hint: "), "{command} {flag}: {said}");
            tried += 1;
        }
    }
    assert!(tried > 50, "only {tried} flags were found in the manual");
}

#[tokio::test]
async fn each_flag_that_the_manual_gives_in_their_place_exists() {
    let cli = cli();
    let commands = cli.text(&["--help"]).await;
    let commands = commands.split_once("Commands:\n").unwrap().1.split("\n\n").next().unwrap();
    let mut help = String::new();
    for line in
        commands.lines().filter_map(|line| line.strip_prefix("  ")).filter(|line| !line.starts_with(' '))
    {
        help += &cli.text(&["help", line.split(' ').next().unwrap()]).await;
    }
    help += &cli.text(&["help", "schedule", "add"]).await;
    for heading in ["From mongodump", "From mongorestore", "From PBM"] {
        for flag in rows(heading).into_iter().flat_map(|(_, ours)| flags_in(ours)) {
            assert!(help.split_whitespace().any(|word| word == flag), "{heading}: no command has {flag}");
        }
    }
}
