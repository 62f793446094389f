//! `import` and `export`, against the real mongodump, mongorestore and mongoimport.

mod as_brought;
mod damage;
mod export;
mod flags;
mod import;

use std::process::{Command, Stdio};

use bson::doc;
use tidemark_testbed::{Cli, Deployment, Process};

fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

/// Runs one of MongoDB's tools in the folder of `cli`, and requires success.
async fn tool(cli: &Cli, program: &str, deployment: &Deployment, arguments: &[&str]) {
    let uri = deployment.uri();
    let mut process = Process::start(program, |command| {
        command.current_dir(cli.folder()).args(["--uri", uri]).args(arguments)
    });
    let run = process.wait().await;
    assert_eq!(run.status, Some(0), "{program} {arguments:?}:\n{}", run.stderr);
}

/// `first | second`, which must both succeed. Returns the output of the second.
fn pipe(first: &mut Command, second: &mut Command) -> String {
    let mut writer = first.stdout(Stdio::piped()).spawn().unwrap();
    let output = second.stdin(writer.stdout.take().unwrap()).output().unwrap();
    assert!(output.status.success(), "{second:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    assert!(writer.wait().unwrap().success(), "{first:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Imports, and returns the backup's id.
async fn imported(cli: &Cli, arguments: &[&str]) -> String {
    cli.json(&[&["import"], arguments].concat()).await["id"].as_str().unwrap().into()
}

/// Empties `target`, and restores the backup into it.
async fn restore(cli: &Cli, target: &Deployment, id: &str, more: &[&str]) {
    target.wipe().await;
    cli.json(&[&["restore", "--uri", target.uri(), "--backup", id], more].concat()).await;
}

/// Gives the database `shop` the role `counter`, and the user `clerk` who has it.
async fn create_accounts(deployment: &Deployment) {
    let privileges = [doc! { "resource": { "db": "shop", "collection": "orders" }, "actions": ["find"] }];
    deployment
        .run("shop", doc! { "createRole": "counter", "privileges": privileges.to_vec(), "roles": [] })
        .await;
    deployment.run("shop", doc! { "createUser": "clerk", "pwd": "till", "roles": ["counter"] }).await;
}

/// Requires what [`create_accounts`] made, password included, and removes it.
async fn take_accounts(deployment: &Deployment) {
    let uri = format!("mongodb://clerk:till@{}/shop", deployment.primary().await.host());
    let client = mongodb::Client::with_uri_str(uri).await.unwrap();
    let status = client
        .database("shop")
        .run_command(doc! { "connectionStatus": 1, "showPrivileges": true })
        .await
        .unwrap();
    let privileges =
        status.get_document("authInfo").unwrap().get_array("authenticatedUserPrivileges").unwrap();
    assert!(privileges[0].to_string().contains("orders"), "{status}");
    deployment.run("shop", doc! { "dropUser": "clerk" }).await;
    deployment.run("shop", doc! { "dropRole": "counter" }).await;
}

fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}
