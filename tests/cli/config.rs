use tidemark_testbed::{Cli, Finished};

use crate::cli;

/// The repository is missing, so the error shows which location won.
async fn list_with(cli: &Cli, file: impl AsRef<[u8]>, flags: &[&str], has_variable: bool) -> Finished {
    std::fs::write(cli.folder().join("tidemark.toml"), file).unwrap();
    let mut command = cli.command(&[&["list", "--config", "tidemark.toml"], flags].concat());
    if !has_variable {
        command.env_remove("TIDEMARK_REPO");
    }
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

#[tokio::test]
async fn flags_win_over_the_environment_and_that_over_the_file() {
    let (cli, file) = (cli().env("TIDEMARK_REPO", "by-variable"), "repo = 'by-file'");
    assert!(list_with(&cli, file, &[], false).await.stderr.contains("by-file"));
    assert!(list_with(&cli, file, &[], true).await.stderr.contains("by-variable"));
    assert!(list_with(&cli, file, &["--repo", "by-flag"], true).await.stderr.contains("by-flag"));
}

#[tokio::test]
async fn a_file_reads_as_people_save_it() {
    let cli = cli();
    let clean = list_with(&cli, "repo = \"mine\"\nno-create = true\n", &[], false).await;
    assert!(clean.stderr.contains("mine"), "{}", clean.stderr);
    for saved in
        ["\u{feff}repo = \"mine\"\r\nno-create = true\r\n", "# note\n\n\tREPO='mine'  \nno_create=true"]
    {
        assert_eq!(list_with(&cli, saved, &[], false).await.stderr, clean.stderr);
    }
}

#[tokio::test]
async fn a_bad_file_is_refused_with_the_fix() {
    let cli = cli();
    let utf16: Vec<u8> = "\u{feff}repo = 'a'".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let deep = format!("include = {}", "[".repeat(100_000));
    let files: [(&[u8], &str); 8] = [
        (b"rpeo = 'a'", "did you mean repo?"),
        (b"[backup]\nlimit-rte = '1MiB'", "did you mean limit-rate?"),
        (b"drop = true", "pass --drop"),
        (b"no-create = true\nno_create = false", "twice"),
        (b"\nuri = mongodb://me:hunter2@host", "line 2"),
        (&utf16, "UTF-8"),
        (deep.as_bytes(), "line 1"),
        (&[b'#'; 2 << 20], "1 MiB"),
    ];
    for (file, fix) in files {
        let run = list_with(&cli, file, &[], false).await;
        assert_eq!(run.status, Some(2));
        assert!(run.stderr.contains(fix) && !run.stderr.contains("hunter2"), "{fix}: {}", run.stderr);
    }
}
