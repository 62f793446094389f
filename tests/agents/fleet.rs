//! A deployment's agents, and the questions that tests ask of `status`.

use bson::Document;
use mongodb::Collection;
use serde_json::Value;
use tidemark_testbed::{Cli, Deployment, Process, orders, wait_for, wait_until};

pub const SHORT_LEASE: [&str; 2] = ["--lease", "3s"];
/// With [`load_orders`], a backup that runs until it is cancelled.
pub const ENDLESS_BACKUP: [&str; 3] = ["backup", "--limit-rate", "1KiB"];

pub struct Fleet {
    pub cli: Cli,
    pub agents: Vec<Process>,
}

pub fn cli(uri: &str) -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark")).env("TIDEMARK_URI", uri)
}

/// Fills `shop.orders`, at about 500 bytes a document.
pub async fn load_orders(deployment: &Deployment, count: usize) {
    deployment.insert("shop.orders", (0..count).map(orders::numbered_order)).await;
}

pub fn control(deployment: &Deployment, name: &str) -> Collection<Document> {
    deployment.client().database("admin").collection(&format!("tidemark.control.{name}"))
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not a list"))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

impl Fleet {
    pub fn new(cli: Cli) -> Self {
        Self { cli, agents: Vec::new() }
    }

    pub async fn start(deployment: &Deployment, count: usize, flags: &[&str]) -> Self {
        let mut fleet = Self::new(cli(deployment.uri()));
        fleet.add(count, flags).await;
        fleet
    }

    /// Starts agents at once, and waits until `status` shows them.
    pub async fn add(&mut self, count: usize, flags: &[&str]) {
        let first = self.agents.len();
        self.agents.extend((0..count).map(|_| self.cli.spawn(&[&["agent"], flags].concat())));
        for agent in &mut self.agents[first..] {
            let (cli, pid) = (&self.cli, agent.id());
            wait_until("an agent to join", || {
                agent.assert_running();
                async move {
                    items(&cli.json(&["status"]).await["agents"]).iter().any(|agent| agent["pid"] == pid)
                }
            })
            .await;
        }
    }

    pub async fn status(&self) -> Value {
        self.cli.json(&["status"]).await
    }

    pub async fn submit(&self, command: &[&str]) -> String {
        text(&self.cli.json(&[&["submit"], command].concat()).await["job"]).into()
    }

    pub async fn job(&self, id: &str) -> Value {
        items(&self.status().await["jobs"]).iter().find(|job| job["job"] == id).cloned().unwrap_or_default()
    }

    /// Waits for a job to end, which it must as `state`.
    pub async fn ends(&self, id: &str, state: &str) -> Value {
        let job = wait_for("a job to end", || async {
            Some(self.job(id).await).filter(|job| job["ended"].is_string())
        })
        .await;
        assert_eq!(job["state"], state, "{job}\n{}", self.logs());
        job
    }

    /// Waits until a live agent other than `but` holds a lock, and returns that agent's index.
    pub async fn holder(&self, replset: &str, kind: &str, but: Option<usize>) -> usize {
        wait_for(&format!("a holder of {replset} for a {kind}"), || async {
            let status = self.status().await;
            let lock = items(&status["locks"])
                .iter()
                .find(|lock| lock["replset"] == replset && lock["kind"] == kind)?;
            let pid = &items(&status["agents"]).iter().find(|agent| agent["id"] == lock["agent"])?["pid"];
            self.agents.iter().position(|agent| *pid == agent.id()).filter(|&index| Some(index) != but)
        })
        .await
    }

    pub async fn wait_for_copying(&self) {
        wait_until("documents to be copied", || async {
            items(&self.status().await["locks"])
                .iter()
                .any(|lock| lock["kind"] == "backup" && lock["bytes"] != 0)
        })
        .await;
    }

    pub async fn wait_for_free_locks(&self) {
        wait_until("the locks to be freed", || async { items(&self.status().await["locks"]).is_empty() })
            .await;
    }

    pub async fn wait_for_log(&self, index: usize, words: &str) {
        wait_until(words, || async { self.agents[index].stderr().contains(words) }).await;
    }

    pub fn logs(&self) -> String {
        self.agents.iter().map(Process::stderr).collect::<Vec<_>>().join("\n")
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.logs());
        }
    }
}

/// `GET path` from an agent that was started with `--listen`: the status code and the body.
pub async fn get(agent: &Process, path: &str) -> (u16, String) {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let log = agent.stderr();
    let address = log.split_once("listening address=").and_then(|(_, rest)| rest.split_whitespace().next());
    let mut stream =
        tokio::net::TcpStream::connect(address.expect("the agent logs its address")).await.unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
}
