//! What tells a deployment from its clones: its id, its hosts and its oplog.

use bson::{Timestamp, rawdoc};
use tidemark_model::{Descent, EntryDigest, ErrorKind, KnownEntry, Layout, Point, Result, raw};

use crate::{Member, ReplicaSet, Source};

#[derive(Clone, Debug)]
pub struct Identity {
    /// The UUID of `admin.system.version`, if the user may see it. A clone has the same.
    pub uuid: Option<String>,
    /// The fallback id, for a user who may not see the UUID.
    pub id_from_label: String,
    /// The members of the replica set or of the config servers, or the standalone server's names.
    /// Empty if the user may not ask.
    pub hosts: Vec<String>,
    /// The server's clock.
    pub time: bson::DateTime,
}

impl Source {
    pub async fn identity(&self) -> Result<Identity> {
        let hello = self.connection().command("admin", rawdoc! { "hello": 1 });
        let (id, id_from_label, hello) = tokio::try_join!(self.deployment_id(), self.id_from_label(), hello)?;
        let mut hosts = match self.connection().layout() {
            Layout::ReplicaSet => (["hosts", "passives"].into_iter())
                .filter_map(|list| hello.get_array(list).ok())
                .flat_map(|list| raw::elements(list.as_bytes()))
                .filter_map(|host| host.ok()?.as_str().map(str::to_owned))
                .collect(),
            _ => match self.hosts_from_status().await {
                Err(error) if error.kind() == ErrorKind::Denied => Vec::new(),
                hosts => hosts?,
            },
        };
        hosts.sort();
        hosts.dedup();
        let uuid = (id != id_from_label).then_some(id);
        Ok(Identity { uuid, id_from_label, hosts, time: hello.get_datetime("localTime")? })
    }

    async fn hosts_from_status(&self) -> Result<Vec<String>> {
        let connection = self.connection();
        let status = connection.command("admin", rawdoc! { "serverStatus": 1, "metrics": 0 }).await?;
        if connection.layout() == Layout::Sharded {
            let address = raw::path(status.as_bytes(), "sharding.configsvrConnectionString")?;
            let hosts = address.and_then(|address| address.as_str()?.split_once('/'));
            return Ok(hosts.into_iter().flat_map(|(_, hosts)| hosts.split(',')).map(Into::into).collect());
        }
        // Also record the address that was dialled, since a container's own name changes. Skip localhost,
        // which identifies no machine.
        let is_local =
            |host: &&str| ["localhost:", "127.", "[::1]", "/"].iter().any(|start| host.starts_with(start));
        let dialled = Some(connection.label()).filter(|host| !is_local(host));
        Ok(status.get_str("host").ok().into_iter().chain(dialled).map(Into::into).collect())
    }
}

impl ReplicaSet {
    /// Whether this set's oplog continues from the entry `known`.
    pub async fn descent(&self, known: &KnownEntry) -> Result<Descent> {
        let member = self.as_member();
        let first_look = look_for(&member, known).await?;
        if first_look != Descent::Forked {
            return Ok(first_look);
        }
        // A secondary that lags lacks the entry too, and so does a deposed primary, which commits nothing new.
        let hello = member.connection.command("admin", rawdoc! { "hello": 1 }).await?;
        if hello.get_bool("isWritablePrimary").unwrap_or(false) {
            let next = member.last_applied().await?.point.next();
            self.push_past(next).await?;
            member.catch_up(next).await?;
        } else if member.last_committed().await?.point < known.last.point {
            return Ok(Descent::Unknown);
        }
        look_for(&member, known).await
    }
}

async fn look_for(member: &Member, known: &KnownEntry) -> Result<Descent> {
    let (oldest, newest) = tokio::try_join!(member.first_entry_from(Point::MIN), member.newest_entry())?;
    let oldest = oldest.unwrap_or(newest).point;
    // Terms only rise within one history.
    if newest.term < known.last.term {
        return Ok(Descent::Forked);
    }
    if oldest > known.last.point {
        return Ok(Descent::Unknown);
    }
    if member.first_entry_from(known.last.point).await? != Some(known.last) {
        return Ok(Descent::Forked);
    }
    let Some(digest) = known.digest.filter(|digest| digest.point >= oldest) else {
        return Ok(Descent::Proven);
    };
    let find = rawdoc! { "find": "oplog.rs", "filter": { "ts": { "$gte": Timestamp::from(digest.point) } }, "limit": 1 };
    let entry = member.connection.query("local", find).await?;
    let found = entry.first().map(|entry| EntryDigest::of(entry.as_bytes())).transpose()?;
    Ok(if found == Some(digest) { Descent::Proven } else { Descent::Forked })
}
