//! A real S3 server on loopback.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{Folder, Port, Process, Proxy};

/// `minio`, with one empty bucket.
pub struct S3Server {
    _process: Process,
    port: Port,
    _folder: Folder,
}

impl S3Server {
    pub const BUCKET: &str = "backups";
    pub const KEY: &str = "testing";
    pub const SECRET: &str = "testing-secret";
    pub const REGION: &str = "us-east-1";

    pub async fn start() -> Self {
        let port = Port::reserve();
        let folder = Folder::create();
        let data = folder.path().join("data");
        std::fs::create_dir_all(data.join(Self::BUCKET)).unwrap();
        let mut process = Process::start("minio", |command| {
            command
                .args(["server", "--quiet", "--address", &port.host()])
                .arg(&data)
                .env("HOME", folder.path());
            command.envs([("MINIO_ROOT_USER", Self::KEY), ("MINIO_ROOT_PASSWORD", Self::SECRET)]);
            command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")])
        });
        crate::wait_until("the S3 server", || {
            process.assert_running();
            is_ready(port.host())
        })
        .await;
        Self { _process: process, port, _folder: folder }
    }

    /// `http://127.0.0.1:PORT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.port.host())
    }

    /// `s3://BUCKET/prefix`.
    pub fn url(&self, prefix: &str) -> String {
        format!("s3://{}/{prefix}", Self::BUCKET)
    }

    /// The variables that lead a client here, and nowhere else. For [`Cli::envs`](crate::Cli::envs).
    pub fn env(&self) -> Vec<(&'static str, String)> {
        environment(self.endpoint())
    }

    /// A proxy in front of this server, and the variables that lead a client to it.
    pub async fn behind_proxy(&self) -> (Proxy, Vec<(&'static str, String)>) {
        let proxy = Proxy::start(&self.port.host()).await;
        let environment = environment(format!("http://{}", proxy.host()));
        (proxy, environment)
    }
}

fn environment(endpoint: String) -> Vec<(&'static str, String)> {
    vec![
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_REGION", S3Server::REGION.into()),
        ("AWS_ACCESS_KEY_ID", S3Server::KEY.into()),
        ("AWS_SECRET_ACCESS_KEY", S3Server::SECRET.into()),
        ("AWS_EC2_METADATA_DISABLED", "true".into()),
    ]
}

async fn is_ready(host: String) -> bool {
    let Ok(mut stream) = TcpStream::connect(host).await else { return false };
    let mut reply = Vec::new();
    stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: s3\r\n\r\n").await.is_ok()
        && stream.read_to_end(&mut reply).await.is_ok()
        && reply.starts_with(b"HTTP/1.0 200")
}
