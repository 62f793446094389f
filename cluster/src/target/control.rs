//! What a standby stores on its target: the lease that keeps a second standby out, and its records.

use std::time::Duration;

use bson::spec::BinarySubtype;
use bson::{RawBinaryRef, RawDocumentBuf, rawdoc};
use tidemark_model::{Error, Namespace, Result};
use tokio::task::JoinHandle;

use super::{Target, count_in};
use crate::code;

const BEAT: Duration = Duration::from_millis(500);
/// Short, so that a killed standby can be replaced at once. If the old one was only slow, its next record is
/// refused, and its successor treats any late write from it as another client's.
const LEASE_MILLIS: i32 = 3000;
const PIECE_BYTES: usize = 4 << 20;
const ID: &str = "standby";

#[derive(Clone)]
pub struct Control {
    target: Target,
    namespace: Namespace,
    holder: String,
}

/// Renews the lease while it lives.
pub struct Lease(JoinHandle<()>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Control {
    /// `holder` must be unique to this process.
    pub fn new(target: &Target, database: &str, holder: String) -> Self {
        let namespace = Namespace::new(database, format!("{}{ID}", Namespace::CONTROL_PREFIX));
        Self { target: target.clone(), namespace, holder }
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Waits until an earlier holder's lease has lapsed, and refuses if that one is alive.
    pub async fn acquire(&self) -> Result<Lease> {
        let is_lapsed = rawdoc! { "$lt": ["$beat", { "$subtract": ["$$NOW", LEASE_MILLIS] }] };
        let is_free = rawdoc! { "_id": ID, "$or": [{ "holder": null }, { "holder": &*self.holder }, { "$expr": is_lapsed }] };
        let mut beats = Vec::new();
        while !self.update(is_free.clone(), rawdoc! { "holder": &*self.holder }).await? {
            let Some(held) = self.find(rawdoc! { "_id": ID }).await?.pop() else {
                self.insert(rawdoc! { "_id": ID }).await?;
                continue;
            };
            beats.push(held.get_datetime("beat").ok());
            beats.dedup();
            // One heartbeat can still be in flight from a process that has died.
            if beats.len() > 2 {
                return Err(Error::refused(format!(
                    "another standby is running on {}",
                    self.target.connection.label()
                ))
                .with_hint("stop that one first, also to promote it"));
            }
            tokio::time::sleep(BEAT / 5).await;
        }
        let control = self.clone();
        Ok(Lease(tokio::spawn(async move {
            loop {
                tokio::time::sleep(BEAT).await;
                if let Err(error) =
                    control.update(control.own(), rawdoc! { "holder": &*control.holder }).await
                {
                    tracing::debug!(%error, "cannot renew the standby's lease");
                }
            }
        })))
    }

    pub async fn release(&self, lease: Lease) -> Result<()> {
        drop(lease);
        self.update(self.own(), rawdoc! { "holder": null }).await.map(drop)
    }

    pub async fn record(&self) -> Result<Option<RawDocumentBuf>> {
        let found = self.find(rawdoc! { "_id": ID }).await?.pop();
        Ok(found.and_then(|found| found.get_document("record").ok().map(ToOwned::to_owned)))
    }

    /// Once it returns, a majority also has all earlier writes to that replica set.
    pub async fn save(&self, record: RawDocumentBuf) -> Result<()> {
        if self.update(self.own(), rawdoc! { "record": record }).await? {
            return Ok(());
        }
        Err(Error::failed(format!("another standby has taken over, or {} was dropped", self.namespace)))
    }

    /// Stores bytes of any length. One `name` must always stand for the same bytes.
    pub async fn save_attachment(&self, name: &str, bytes: &[u8]) -> Result<()> {
        for (number, bytes) in bytes.chunks(PIECE_BYTES).enumerate() {
            let piece = RawBinaryRef { subtype: BinarySubtype::Generic, bytes };
            self.insert(
                rawdoc! { "_id": format!("{name} {number:06}"), "of": name, "bytes": piece.to_binary() },
            )
            .await?;
        }
        Ok(())
    }

    pub async fn attachment(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for piece in self.find(rawdoc! { "of": name }).await? {
            bytes.extend_from_slice(piece.get_binary("bytes")?.bytes);
        }
        Ok(bytes)
    }

    pub async fn remove_attachment(&self, name: &str) -> Result<()> {
        self.write(rawdoc! { "delete": self.namespace.collection(), "deletes": [{ "q": { "of": name }, "limit": 0 }] })
            .await
            .map(drop)
    }

    fn own(&self) -> RawDocumentBuf {
        rawdoc! { "_id": ID, "holder": &*self.holder }
    }

    async fn update(&self, filter: RawDocumentBuf, fields: RawDocumentBuf) -> Result<bool> {
        let update = rawdoc! { "q": filter, "u": { "$set": fields, "$currentDate": { "beat": true } } };
        let reply =
            self.write(rawdoc! { "update": self.namespace.collection(), "updates": [update] }).await?;
        Ok(count_in(&reply, "n")? == 1)
    }

    async fn insert(&self, document: RawDocumentBuf) -> Result<()> {
        match self.write(rawdoc! { "insert": self.namespace.collection(), "documents": [document] }).await {
            Err(error) if error.server_code() != Some(code::DUPLICATE_KEY) => Err(error),
            _ => Ok(()),
        }
    }

    async fn write(&self, command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        let written = self.target.write(self.namespace.database(), command).await;
        written.map_err(|error| error.context(format!("cannot write {}", self.namespace)))
    }

    async fn find(&self, filter: RawDocumentBuf) -> Result<Vec<RawDocumentBuf>> {
        let find = rawdoc! { "find": self.namespace.collection(), "filter": filter, "sort": { "_id": 1 } };
        let connection = &self.target.connection;
        connection.backoff().retry(|| connection.query(self.namespace.database(), find.clone())).await
    }
}
