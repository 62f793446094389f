//! A server that says what a test tells it to, for answers that no emulator gives.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

pub struct Scripted {
    listener: TcpListener,
    /// `http://127.0.0.1:PORT`.
    pub url: String,
}

impl Scripted {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self { url: format!("http://{}", listener.local_addr().unwrap()), listener }
    }

    /// Answers one request, and returns it with its head in lower case. `status` may have headers after it.
    pub async fn answer(&self, status: &str, body: impl AsRef<[u8]>) -> String {
        let (mut stream, mut head) = (BufReader::new(self.listener.accept().await.unwrap().0), String::new());
        while stream.read_line(&mut head).await.unwrap() > 2 {}
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut sent = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut sent).await.unwrap();
        let body = body.as_ref();
        let reply =
            format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all(&[reply.as_bytes(), body].concat()).await.unwrap();
        head + &String::from_utf8_lossy(&sent)
    }
}
