//! A bad network between a client and one server on loopback.

use std::{
    collections::HashSet,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::watch,
    task::{JoinHandle, JoinSet},
    time::Instant,
};

const BUFFER_BYTES: usize = 256 << 10;

/// Something that happens once, to the first exchange that it fits. An exchange is a request and its reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Answers an HTTP request with this status, in place of the server.
    Status(u16),
    /// Closes the connection once more than this many bytes of an exchange have gone in that direction.
    Cut(Direction, usize),
    /// The same, but the connection stays open and silent.
    Stall(Direction, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    ToServer,
    ToClient,
}

/// The lasting state of the network.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Up,
    /// Connections stay open, and nothing passes until the state changes.
    Stalled,
    /// Open connections are closed, and so are new ones.
    Down,
}

#[derive(Default)]
struct Rules {
    faults: Vec<Fault>,
    delay: Duration,
    /// Bytes a second, and when all that was let through so far will have gone.
    upload_rate: Option<(usize, Instant)>,
    read_only: bool,
    requests: Vec<String>,
    for_first_attempts: Option<Fault>,
    attempted: HashSet<String>,
    happened: usize,
}

/// A TCP proxy that also knows where an HTTP request starts. It stops on drop.
pub struct Proxy {
    host: String,
    rules: Arc<Mutex<Rules>>,
    link: watch::Sender<Link>,
    cuts: watch::Sender<()>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// `server` is `HOST:PORT`.
    pub async fn start(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let rules = Arc::<Mutex<Rules>>::default();
        let link = watch::Sender::new(Link::Up);
        let cuts = watch::Sender::new(());
        let shared = (server.to_owned(), rules.clone(), link.clone(), cuts.clone());
        let task = tokio::spawn(async move {
            let (server, rules, link, cuts) = shared;
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                if *link.borrow() != Link::Down {
                    let connection = Connection {
                        rules: rules.clone(),
                        link: link.subscribe(),
                        exchange: Mutex::default(),
                        own_fault: Mutex::default(),
                    };
                    connections.spawn(connection.serve(client, server.clone(), cuts.subscribe()));
                }
            }
        });
        Self { host, rules, link, cuts, task }
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn inject(&self, faults: impl IntoIterator<Item = Fault>) {
        self.rules.lock().unwrap().faults.extend(faults);
    }

    /// The injected faults that have not happened yet.
    pub fn pending(&self) -> Vec<Fault> {
        self.rules.lock().unwrap().faults.clone()
    }

    /// From now on, the first attempt at each HTTP request meets this fault, if it fits.
    pub fn spoil_first_attempts(&self, fault: Option<Fault>) {
        let mut rules = self.rules.lock().unwrap();
        rules.for_first_attempts = fault;
        rules.attempted.clear();
    }

    /// How many faults have happened since the last call.
    pub fn take_fault_count(&self) -> usize {
        std::mem::take(&mut self.rules.lock().unwrap().happened)
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        self.cuts.send_replace(());
    }

    pub fn set_link(&self, link: Link) {
        self.link.send_replace(link);
        if link == Link::Down {
            self.cut();
        }
    }

    /// Adds this to every exchange.
    pub fn set_delay(&self, delay: Duration) {
        self.rules.lock().unwrap().delay = delay;
    }

    /// Limits what all connections together send to the server.
    pub fn set_upload_rate(&self, bytes_per_second: usize) {
        self.rules.lock().unwrap().upload_rate = Some((bytes_per_second, Instant::now()));
    }

    /// Answers every HTTP request but GET and HEAD as S3 answers one without the right.
    pub fn set_read_only(&self, read_only: bool) {
        self.rules.lock().unwrap().read_only = read_only;
    }

    /// `METHOD TARGET` of each HTTP request since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.rules.lock().unwrap().requests)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The bytes of the current exchange, by direction.
type Exchange = [usize; 2];

struct Connection {
    rules: Arc<Mutex<Rules>>,
    link: watch::Receiver<Link>,
    exchange: Mutex<Exchange>,
    /// A fault for the current exchange alone.
    own_fault: Mutex<Option<Fault>>,
}

impl Connection {
    async fn serve(
        self,
        mut client: TcpStream,
        server: String,
        mut cuts: watch::Receiver<()>,
    ) -> io::Result<()> {
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let status = tokio::select! {
            status = self.pump(Direction::ToServer, from_client, to_server) => status?,
            status = self.pump(Direction::ToClient, from_server, to_client) => status?,
            _ = cuts.changed() => None,
        };
        match status {
            Some(status) => refuse(client, status).await,
            None => Ok(()),
        }
    }

    /// Returns when the connection is to end, with the HTTP status that the client gets first, if any.
    async fn pump(
        &self,
        direction: Direction,
        mut from: tcp::ReadHalf<'_>,
        mut to: tcp::WriteHalf<'_>,
    ) -> io::Result<Option<u16>> {
        let (mut buffer, mut link) = (vec![0; BUFFER_BYTES], self.link.clone());
        loop {
            let length = from.read(&mut buffer).await?;
            if length == 0 || link.wait_for(|&link| link != Link::Stalled).await.is_err() {
                return Ok(None);
            }
            let chunk = &buffer[..length];
            let passed = self.count(direction, length);
            if direction == Direction::ToServer && passed == 0 {
                let delay = self.rules.lock().unwrap().delay;
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                }
                if let Some(status) = self.injected_status(chunk) {
                    return Ok(Some(status));
                }
            }
            if direction == Direction::ToServer
                && let Some(gone) = self.queue_upload(length)
            {
                tokio::time::sleep_until(gone).await;
            }
            let fits = |fault: &Fault| matches!(*fault, Fault::Cut(way, after) | Fault::Stall(way, after) if way == direction && passed + length > after);
            let fault = self.take_fault(fits);
            let Some(Fault::Cut(_, after) | Fault::Stall(_, after)) = fault else {
                to.write_all(chunk).await?;
                continue;
            };
            to.write_all(&chunk[..after.saturating_sub(passed)]).await?;
            if matches!(fault, Some(Fault::Stall(..))) {
                std::future::pending::<()>().await;
            }
            return Ok(None);
        }
    }

    /// When `bytes` more will have gone, if the rate is limited.
    fn queue_upload(&self, bytes: usize) -> Option<Instant> {
        let mut rules = self.rules.lock().unwrap();
        let (rate, gone) = rules.upload_rate.as_mut()?;
        *gone = Instant::now().max(*gone) + Duration::from_secs_f64(bytes as f64 / *rate as f64);
        Some(*gone)
    }

    /// Adds to the exchange, and returns how much of it had gone that way before.
    fn count(&self, direction: Direction, bytes: usize) -> usize {
        let mut exchange = self.exchange.lock().unwrap();
        if direction == Direction::ToServer && exchange[Direction::ToClient as usize] > 0 {
            *exchange = Exchange::default();
        }
        exchange[direction as usize] += bytes;
        exchange[direction as usize] - bytes
    }

    fn injected_status(&self, start: &[u8]) -> Option<u16> {
        let mut head =
            start.split(|&byte| byte == b'\n').map_while(|line| str::from_utf8(line).ok()).map(str::trim);
        let request = head.next()?.strip_suffix(" HTTP/1.1")?;
        // Reads of different parts of one object are different requests.
        let range = head.take_while(|line| !line.is_empty()).find(|line| line.starts_with("range:"));
        let mut rules = self.rules.lock().unwrap();
        rules.requests.push(request.into());
        if rules.read_only && !request.starts_with("GET ") && !request.starts_with("HEAD ") {
            return Some(403);
        }
        // Azure's client names a block anew at each attempt.
        let request = request.split_once("&blockid=").map_or(request, |(start, _)| start);
        *self.own_fault.lock().unwrap() = rules
            .for_first_attempts
            .filter(|_| rules.attempted.insert([request, range.unwrap_or_default()].concat()));
        drop(rules);
        match self.take_fault(|fault| matches!(fault, Fault::Status(_))) {
            Some(Fault::Status(status)) => Some(status),
            _ => None,
        }
    }

    fn take_fault(&self, fits: impl Fn(&Fault) -> bool) -> Option<Fault> {
        let mut rules = self.rules.lock().unwrap();
        let own = self.own_fault.lock().unwrap().take_if(|fault| fits(fault));
        let fault = own.or_else(|| rules.faults.extract_if(.., |fault| fits(fault)).next());
        rules.happened += usize::from(fault.is_some());
        fault
    }
}

async fn refuse(mut client: TcpStream, status: u16) -> io::Result<()> {
    let code = match status {
        403 => "AccessDenied",
        503 => "SlowDown",
        _ => "InternalError",
    };
    let body = format!("<Error><Code>{code}</Code><Message>{code}</Message></Error>");
    let head =
        format!("HTTP/1.1 {status} {code}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    client.write_all((head + &body).as_bytes()).await?;
    client.shutdown().await?;
    // Closing with the request unread would reset the connection, and the answer with it.
    tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
}
