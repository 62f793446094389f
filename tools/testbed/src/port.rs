//! Loopback ports that concurrent test processes cannot take from each other.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

/// A TCP port that stays ours while its server is down, until this is dropped.
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the lock that other test processes respect.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        // Below the ports that outgoing connections get, and MongoDB's own.
        let mut tries = (0..1000).map(|_| rand::random_range(12_000..27_000));
        tries.find_map(Self::reserve_number).expect("no loopback port is free")
    }

    pub(crate) fn reserve_number(number: u16) -> Option<Self> {
        let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        Some(Self { number, _lock: lock })
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}
