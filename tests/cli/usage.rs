use tidemark_testbed::{Cli, Port};

use crate::cli;

async fn subcommands(cli: &Cli, command: &[&str]) -> Vec<String> {
    let help = cli.text(&[command, &["--help"]].concat()).await;
    assert!(help.contains("Example"), "`{command:?} --help` has no example");
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name)).map(String::from).collect()
}

#[tokio::test]
async fn every_command_has_an_example_and_a_place_in_the_manual() {
    let (cli, manual) = (cli(), include_str!("../../docs/commands.md"));
    let commands = subcommands(&cli, &[]).await;
    assert!(commands.len() > 3, "{commands:?}");
    for command in commands {
        assert!(manual.contains(&format!("`{command}")), "docs/commands.md lacks {command}");
        for inner in subcommands(&cli, &[&command]).await {
            subcommands(&cli, &[&command, &inner]).await;
        }
    }
}

#[tokio::test]
async fn completions_and_man_pages_come_from_the_flags() {
    let cli = cli();
    assert!(cli.text(&["completions", "bash"]).await.contains("--limit-rate"));
    cli.text(&["man", "pages"]).await;
    assert!(
        std::fs::read_to_string(cli.folder().join("pages/tidemark-backup.1"))
            .unwrap()
            .contains(r"limit\-rate")
    );
}

#[tokio::test]
async fn mistakes_name_their_fix() {
    let cli = cli().env("TIDEMARK_URI", "not used by restore");
    let mistakes: [(&[&str], &str); 10] = [
        (
            &["schedule", "add", "n", "--cron", "@daily", "--notify", "unused", "--", "backup"],
            "every `tidemark agent`",
        ),
        (&["backup", "--db", "shop"], "--include DB"),
        (&["restore", "--nsFrom=a.*"], "--rename"),
        (&["backup", "--gzip"], "always compressed"),
        (&["backup"], "mongodb://"),
        (&["backup", "--limit-rate", "fast"], "64MiB"),
        (&["restore"], "TIDEMARK_TARGET_URI"),
        (&["restore", "--to", "2026-03-01 12:00"], "zone"),
        (&["restore", "--only-missing", "--drop"], "leave out --drop"),
        (&["restore", "--rename", "shop"], "="),
    ];
    for (arguments, fix) in mistakes {
        let error = cli.fails(2, arguments).await;
        assert!(error.contains(fix), "{arguments:?}: {error}");
    }
    let missing = cli.run(&["list", "--json"]).await;
    let printed: serde_json::Value = serde_json::from_str(&missing.stdout).unwrap();
    assert_eq!(printed["error"]["status"], missing.status.unwrap());
    assert!(missing.stderr.contains("hint:") && !cli.repo().exists(), "{}", missing.stderr);
}

#[tokio::test]
async fn a_password_is_never_repeated_wherever_it_was_put() {
    let (cli, port) = (cli(), Port::reserve());
    let uri = format!("mongodb://me:hunter2@127.0.0.1:{}/?serverSelectionTimeoutMS=100", port.number());
    let unescaped = uri.replace("hunter2", "hun?ter2@hunter2");
    let runs: [&[&str]; 5] = [
        &["backup", "--verbose", "--uri", &uri],
        &["backup", "--uri", &unescaped],
        &["backup", &uri],
        &["list", "--repo", &uri],
        &["backup", "--uri-file", &uri],
    ];
    for arguments in runs {
        let run = cli.run(arguments).await;
        assert!(matches!(run.status, Some(1 | 2)), "{run:?}");
        assert!(!(run.stdout + &run.stderr).contains("ter2"), "{arguments:?}: {}", run.stderr);
    }
    assert!(!cli.env("TIDEMARK_URI", &uri).text(&["backup", "--help"]).await.contains("hunter2"));
}

#[tokio::test]
async fn help_shows_only_the_shared_flags_that_a_command_uses() {
    let cli = crate::with_dump(cli());
    let [backup, list] = [cli.text(&["backup", "--help"]).await, cli.text(&["list", "--help"]).await];
    assert!(backup.find("--limit-rate").unwrap() < backup.find("--shard-user").unwrap());
    assert!(list.contains("--repo") && !list.contains("--uri") && !list.contains("--memory"), "{list}");
    cli.json(&["import", "dump", "--uri", "unused", "--hidden"]).await;
}
