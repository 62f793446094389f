//! A webhook on loopback that keeps what is posted to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::Value;

/// It answers 500 on paths that hold `broken`, and 200 on all others.
pub struct Webhook {
    address: String,
    posts: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Webhook {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let webhook = Self { address: listener.local_addr().unwrap().to_string(), posts: Arc::default() };
        let posts = Arc::clone(&webhook.posts);
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = BufReader::new(stream.unwrap());
                let head: Vec<_> = stream
                    .by_ref()
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
                let mut body = vec![0; length.parse().unwrap()];
                stream.read_exact(&mut body).unwrap();
                let path = head[0].split(' ').nth(1).unwrap();
                posts.lock().unwrap().push((path.into(), serde_json::from_slice(&body).unwrap()));
                let status = if path.contains("broken") { 500 } else { 200 };
                write!(
                    stream.get_mut(),
                    "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                )
                .unwrap();
            }
        });
        webhook
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// The bodies that `path` got, oldest first.
    pub fn posts(&self, path: &str) -> Vec<Value> {
        self.posts.lock().unwrap().iter().filter(|post| post.0 == path).map(|post| post.1.clone()).collect()
    }
}
