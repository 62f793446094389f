//! One password, from a file and from the variable.

use std::fs;

use crate::{cli, with_dump};

#[tokio::test]
async fn a_password_opens_the_same_way_from_a_file_and_from_the_variable() {
    const FORMS: [&str; 3] = ["sécret\n", "\u{feff}sécret\r\n", "sécret"];
    let cli = with_dump(cli());
    cli.clone().env("TIDEMARK_PASSWORD", FORMS[0]).text(&["import", "dump"]).await;
    for form in FORMS {
        fs::write(cli.folder().join("key"), form).unwrap();
        cli.text(&["list", "--password-file", "key"]).await;
        cli.clone().env("TIDEMARK_PASSWORD", form).text(&["list"]).await;
    }
    cli.env("TIDEMARK_PASSWORD", "sécret ").exits(4, &["list"]).await;
}

#[tokio::test]
async fn a_new_password_that_no_variable_can_hold_is_refused() {
    let cli = with_dump(cli());
    let existing = cli.clone().env("TIDEMARK_PASSWORD", "secret").env("TIDEMARK_REPO", "existing");
    existing.text(&["import", "dump"]).await;
    let long = vec![b'x'; 200 << 10];
    let files: [(&[u8], &str); 5] = [
        (b"\xff\xfes\0e\0\r\0\n\0", "UTF-16"),
        (b"s\0e\0", "UTF-8"),
        (b"s\xe9cret", "UTF-8"),
        (b"\n", "empty"),
        (&long, "limit"),
    ];
    for (content, cause) in files {
        fs::write(cli.folder().join("key"), content).unwrap();
        assert!(cli.fails(2, &["import", "dump", "--password-file", "key"]).await.contains(cause));
        assert!(existing.fails(2, &["password", "add", "--new-password-file", "key"]).await.contains(cause));
    }
    assert!(!cli.repo().exists());
}
