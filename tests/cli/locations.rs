//! A repository's location, as it comes from a file or a variable that no shell has expanded.

use std::fs;

use crate::{cli, with_dump};

#[tokio::test]
async fn a_location_meant_for_elsewhere_makes_no_local_folder() {
    let cli = with_dump(cli());
    cli.text(&["import", "dump"]).await;
    let stores =
        ["s3:backups/prod", "s3:/backups/prod", "S3:backups", "s3//backups", "gs:b", "az:/b", "host:/srv"];
    for location in stores.into_iter().chain([r"C:\backups", "~anna/backups", "$HOME/backups"]) {
        for command in [["import", "dump", "--repo", location].as_slice(), &["copy", "--to-repo", location]] {
            assert!(cli.fails(2, command).await.contains("./"), "{command:?}");
        }
    }
    assert_eq!(fs::read_dir(cli.folder()).unwrap().count(), 2);
    for local in ["./s3:backups", "nightly-02:00", "s3/prod"] {
        cli.text(&["import", "dump", "--repo", local]).await;
        assert!(cli.folder().join(local).join("tidemark").exists(), "{local}");
    }
}

#[tokio::test]
async fn a_tilde_is_the_home_folder_unless_a_folder_of_that_name_could_be_meant() {
    let cli = with_dump(cli());
    let home = cli.folder().join("home");
    let cli = cli.env("HOME", &home).env("TIDEMARK_REPO", "~/backups");
    cli.text(&["import", "dump"]).await;
    assert!(home.join("backups/tidemark").exists() && !cli.folder().join("~").exists());

    cli.text(&["import", "dump", "--repo", "./~/backups"]).await;
    assert!(cli.fails(2, &["list"]).await.contains("'./~/backups'"));
}
