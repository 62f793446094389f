//! Every command of docs/guide.md, in its order and through a shell.

use bson::{Document, doc, rawdoc};
use tidemark_testbed::{
    Cli, Deployment, Process, S3Server, Signal, assert_same, documents, format_point, wait_until,
};

const GUIDE: &str = include_str!("../../docs/guide.md");
const PASSWORD: &str = "a password for the guide";

struct Shell {
    bash: Cli,
    /// The `export` lines so far.
    exports: String,
    /// What stands in for the guide's hosts, paths and points.
    values: Vec<(&'static str, String)>,
    /// The lines that are still to run, each with its heading.
    lines: Vec<(&'static str, String)>,
}

fn lines_of_the_guide() -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    for section in GUIDE.split("\n## ") {
        let heading = section.lines().next().unwrap();
        for block in section.split("```sh\n").skip(1) {
            let block = block.split_once("```").unwrap().0.replace("\\\n", " ");
            let commands = block.lines().map(|line| line.split("  #").next().unwrap().trim().to_owned());
            lines.extend(commands.map(|command| (heading, command)));
        }
    }
    lines
}

impl Shell {
    fn spawn(&self, line: &str) -> Process {
        self.bash.spawn(&["-c", &format!("{}exec {line}", self.exports)])
    }

    async fn run(&self, line: &str) -> String {
        let run = self.spawn(line).wait().await;
        assert_eq!(run.status, Some(0), "{line}:\n{}{}", run.stdout, run.stderr);
        run.stdout
    }

    fn next_line(&mut self, heading: &str) -> Option<String> {
        let (_, line) = self
            .lines
            .first()
            .is_some_and(|(own, _)| own.starts_with(heading))
            .then(|| self.lines.remove(0))?;
        Some(self.values.iter().fold(line, |line, (shown, value)| line.replace(shown, value)))
    }

    /// Returns the processes that the section leaves running.
    async fn section(&mut self, heading: &str) -> Vec<Process> {
        assert!(self.lines[0].0.starts_with(heading), "the next section is {:?}", self.lines[0].0);
        let mut running = Vec::new();
        while let Some(line) = self.next_line(heading) {
            if line.starts_with("export ") {
                self.exports += &format!("{line}\n");
            } else if let Some(line) = line.strip_suffix('&') {
                running.push(self.spawn(line));
            } else {
                let asks = line.starts_with("tidemark undo") || line.contains("--drop");
                self.run(&format!("{line}{}", if asks { " --yes" } else { "" })).await;
            }
        }
        running
    }
}

async fn count(deployment: &Deployment, collection: &str, filter: Document) -> u64 {
    let collection = deployment.client().database("shop").collection::<Document>(collection);
    collection.count_documents(filter).await.unwrap()
}

async fn stop(mut process: Process) {
    process.signal(Signal::TERM);
    process.wait().await;
}

#[tokio::test]
async fn the_commands_of_the_guide_work() {
    let (prod, other, s3) =
        tokio::join!(Deployment::replica_set(1), Deployment::replica_set(1), S3Server::start());
    let status = |n| if n % 2 == 0 { "paid" } else { "open" };
    let orders = || (0..40).map(|n| rawdoc! { "_id": n, "status": status(n), "email": "a@shop.test" });
    prod.insert("shop.orders", orders()).await;
    prod.insert("shop.items", (0..10).map(|n| rawdoc! { "_id": n, "price": 5 })).await;
    prod.insert("shop.users", [rawdoc! { "_id": 1, "cards": [{ "number": "4111" }] }]).await;
    prod.create_user("app", "app", &["read@shop"]).await;

    let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_tidemark")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let targets = ["STAGING", "SPARE", "NEW"].map(|name| (name, other.uri()));
    let bash = Cli::new("bash").env("PATH", path).env("PROD", prod.uri()).envs(targets).envs(s3.env());
    std::fs::write(bash.folder().join("password"), PASSWORD).unwrap();
    let values = vec![
        ("mongodb://backup:PASSWORD@db1,db2,db3/?replicaSet=prod", prod.uri().to_owned()),
        ("s3://backups/prod", format!("'{}'", s3.url("guide"))),
        ("=/backups/prod", "=repo".into()),
        ("/etc/tidemark/password", "password".into()),
        ("TIDEMARK_PASSWORD=…", format!("TIDEMARK_PASSWORD='{PASSWORD}'; unset TIDEMARK_PASSWORD_FILE")),
    ];
    let mut shell = Shell { bash, exports: String::new(), values, lines: lines_of_the_guide() };
    shell.section("# Guide").await;
    shell.section("The first backup").await;
    let agent = shell.section("Every night").await.remove(0);

    shell.values.push(("1772373600,40", format_point(prod.now().await)));
    let set =
        |change| doc! { "update": "items", "updates": [{ "q": {}, "u": { "$set": change }, "multi": true }] };
    prod.run("shop", set(doc! { "price": 0 })).await;
    shell.values.push(("1772373655,7", format_point(prod.now().await)));
    prod.run("shop", set(doc! { "sold": 1 })).await;
    shell.section("Take back a bad update").await;
    assert_eq!(count(&prod, "items", doc! { "price": 5, "sold": 1 }).await, 10);

    shell.values.push(("1772373600,41", format_point(prod.now().await)));
    prod.run("shop", doc! { "drop": "orders" }).await;
    shell.section("Recover a dropped collection").await;
    assert_eq!(count(&prod, "orders_rescued", doc! {}).await, 40);
    prod.admin(doc! { "renameCollection": "shop.orders_rescued", "to": "shop.orders" }).await;

    shell.values.push(("'40m ago'", format_point(prod.now().await)));
    prod.run("shop", doc! { "delete": "orders", "deletes": [{ "q": { "status": "open" }, "limit": 0 }] })
        .await;
    shell.section("Undo a bad delete").await;
    assert_eq!(documents(&prod, "shop.orders", None).await.len(), 40);

    shell.run("tidemark follow --once").await;
    shell.section("Clone to staging").await;
    assert_eq!(count(&other, "orders", doc! { "email": { "$ne": "a@shop.test" } }).await, 20);
    assert_eq!(count(&other, "users", doc! { "cards.number": { "$exists": false } }).await, 1);

    other.wipe().await;
    let line = shell.next_line("Keep a spare").unwrap();
    let standby = shell.spawn(&line);
    prod.insert("shop.late", [rawdoc! { "_id": 1 }]).await;
    shell.run("tidemark follow --once").await;
    wait_until("the standby has caught up", || async { count(&other, "late", doc! {}).await == 1 }).await;
    stop(standby).await;
    shell.section("Keep a spare").await;
    assert_same(&prod, &other).await;

    stop(agent).await;
    other.wipe().await;
    let list: serde_json::Value = serde_json::from_str(&shell.run("tidemark list --json").await).unwrap();
    shell.values.push(("retire prod", format!("retire {}", list["backups"][0]["deployment"])));
    shell.section("Recover onto an empty cluster").await;
    assert_same(&prod, &other).await;
    shell.run(r#"tidemark verify --against "$NEW""#).await;
    assert_eq!(shell.lines, [], "commands of the guide were not run");
}
