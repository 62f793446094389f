//! What a password hides, and how it is changed.

use std::path::Path;

use bson::rawdoc;
use tidemark::{Context, OpenOptions, Password, Selection};
use tidemark_history::state::State;
use tidemark_storage::{Repository, Wanted};
use tidemark_testbed::{Cli, Deployment};

use crate::{backup, catch_up, cli, files, hire};

const SECRETS: [&str; 4] = ["payroll", "salaries", "plain words", "correct horse"];
/// Compression hides words from a search, and from nobody else.
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

fn shown_in(bytes: &[u8]) -> Vec<&'static str> {
    let text = String::from_utf8_lossy(bytes);
    SECRETS.into_iter().filter(|secret| text.contains(secret)).collect()
}

#[tokio::test]
async fn nothing_readable_is_stored_or_spilled_and_passwords_change_in_place() {
    let source = Deployment::replica_set(1).await;
    let (open, locked) = (cli(), cli().env("TIDEMARK_PASSWORD", "correct horse"));
    hire(&source, 0..10).await;
    for cli in [&open, &locked] {
        backup(cli, &source).await;
        cli.text(&["backup", "--uri", source.uri(), "--include", "payroll.salaries"]).await;
    }
    let filler = "plain words".repeat(200);
    source.insert("payroll.salaries", (10..1000).map(|id| rawdoc! { "_id": id, "note": &*filler })).await;
    for (cli, password) in [(&open, None), (&locked, Some("correct horse"))] {
        catch_up(cli, &source).await;
        // The open repository shows that these searches can find something.
        let is_readable = |folder: &str| {
            files(&cli.repo().join(folder)).into_iter().any(|path| {
                let stored =
                    [std::fs::read(&path).unwrap(), path.into_os_string().into_encoded_bytes()].concat();
                !shown_in(&stored).is_empty() || stored.windows(4).any(|bytes| bytes == ZSTD_MAGIC)
            })
        };
        assert_eq!(["backups", "catalog", "oplog"].map(is_readable), [password.is_none(); 3]);
        assert!(
            files(&cli.repo().join("keys"))
                .iter()
                .all(|path| shown_in(&std::fs::read(path).unwrap()).is_empty())
        );
        if cfg!(target_os = "linux") {
            assert_eq!(shown_in(&spilled(cli, password).await), [""; 0]);
        }
    }

    assert!(open.fails(4, &["password", "list"]).await.contains("not encrypted"));
    assert!(locked.fails(2, &["password", "add"]).await.contains("TIDEMARK_NEW_PASSWORD"));
    std::fs::write(locked.folder().join("new.txt"), "battery staple\r\n").unwrap();
    let spare = locked.clone().env("TIDEMARK_NEW_PASSWORD", "spare").json(&["password", "add"]).await;
    locked.text(&["password", "change", "--new-password-file", "new.txt"]).await;
    assert!(locked.fails(4, &["list"]).await.contains("wrong password"));
    let locked = locked.env("TIDEMARK_PASSWORD", "battery staple");
    assert_eq!(locked.json(&["password", "list"]).await["passwords"][0]["id"], spare["id"]);
    locked.text(&["password", "remove", spare["id"].as_str().unwrap()]).await;
    locked.clone().env("TIDEMARK_PASSWORD", "spare").exits(4, &["list"]).await;
    assert_eq!(locked.json(&["verify", "--password-file", "new.txt"]).await["backups"], 2);
}

/// What the fold of the latest state writes to temporary files when it has too little memory.
async fn spilled(cli: &Cli, password: Option<&str>) -> Vec<u8> {
    let mut options = OpenOptions::default();
    options.password = password.map(Password::new);
    let repository = Repository::open(cli.repo().to_str().unwrap(), &options).await.unwrap();
    let folder = cli.folder().canonicalize().unwrap().join("scratch");
    std::fs::create_dir(&folder).unwrap();
    let context = Context::default().with_memory(1 << 20).with_temp_dir(&folder);
    let _state = State::open(&repository, Wanted::default(), &Selection::default(), &context).await.unwrap();
    // The files have no names, so they are found among this process's own descriptors.
    let descriptors = Path::new("/proc/self/fd").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let ours = descriptors.filter(|path| path.read_link().is_ok_and(|file| file.starts_with(&folder)));
    let spilled: Vec<u8> = ours.flat_map(|path| std::fs::read(path).unwrap()).collect();
    assert!(spilled.len() > 1 << 20, "only {} bytes were spilled", spilled.len());
    spilled
}
