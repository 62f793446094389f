//! The keys of objects. Keys carry as much information as they can, since listing is cheaper than reading.

use std::fmt::{self, Display};

use tidemark_model::{OpTime, OplogSpan, Point};

use crate::BackupId;

pub const MARKER: &str = "tidemark";
pub const PASSWORDS: &str = "keys/";
pub const BACKUPS: &str = "backups/";
pub const CATALOG: &str = "catalog/";
pub const PINS: &str = "catalog/pins/";
pub const OPLOG: &str = "oplog/";
pub const SEEN: &str = "seen/";
pub const CHECKPOINTS: &str = "checkpoints/";
pub const RESTORES: &str = "restores/";
pub const AUDIT: &str = "audit/";
pub const SCHEDULES: &str = "schedules/";
pub const RUNNING: &str = "running/";

/// The start of the keys of a backup's packs and manifest.
pub fn data_of(backup: &BackupId) -> String {
    format!("{BACKUPS}{backup}/")
}

pub fn checkpoints_of(backup: &BackupId) -> String {
    format!("{CHECKPOINTS}{backup}/")
}

/// What a key names. `group`, `set` and `name` of a checkpoint are tokens, never users' text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Marker,
    Password(String),
    RemovedPassword(String),
    Pack {
        backup: BackupId,
        writer: String,
        number: u64,
    },
    Manifest {
        backup: BackupId,
        name: String,
    },
    Outcome(BackupId),
    Tombstone(BackupId),
    Pin {
        backup: BackupId,
        serial: u64,
        pinned: bool,
    },
    Break {
        group: String,
        at: Point,
    },
    /// The group's segments that end at or before `through` are deleted.
    Trim {
        group: String,
        through: Point,
    },
    /// The highest serial counts.
    Deployment {
        token: String,
        serial: u64,
    },
    /// Says what a group's token stands for.
    Group(String),
    /// The backup was published.
    SeenBackup(BackupId),
    /// The set's oplog was saved through this entry.
    SeenOplog {
        group: String,
        set: String,
        through: OpTime,
    },
    /// The segment that was written at this microsecond is damaged.
    Damaged {
        group: String,
        set: String,
        span: OplogSpan,
        written: u64,
    },
    /// A restore or a rewind began to write to a deployment, or has ended.
    Writes {
        name: String,
        has_ended: bool,
    },
    Check(String),
    Index(String),
    Segment {
        group: String,
        set: String,
        span: OplogSpan,
    },
    /// Saved oplog starts after this entry, so the lack of an earlier segment is no damage.
    Start {
        group: String,
        set: String,
        after: OpTime,
    },
    Checkpoint {
        backup: BackupId,
        name: String,
        serial: u64,
    },
    /// Who took data out or removed it. One record is from before the action, and one from after.
    Audit {
        name: String,
        has_ended: bool,
    },
    /// A deployment's schedules. The highest serial counts.
    Schedules {
        token: String,
        serial: u64,
    },
    /// How far a restore has come.
    Restore {
        name: String,
        serial: u64,
    },
    Running {
        name: String,
        beat: u64,
    },
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let point = |point: &Point| format!("{:08x}{:08x}", point.seconds(), point.increment());
        let time = |time: &OpTime| format!("{}.{:x}", point(&time.point), time.term);
        match self {
            Self::Marker => f.write_str(MARKER),
            Self::Password(name) => write!(f, "{PASSWORDS}{name}"),
            Self::RemovedPassword(name) => write!(f, "{PASSWORDS}{name}-removed"),
            Self::Pack { backup, writer, number } => {
                write!(f, "{BACKUPS}{backup}/pack-{writer}-{number:06x}")
            }
            Self::Manifest { backup, name } => write!(f, "{BACKUPS}{backup}/manifest-{name}"),
            Self::Outcome(backup) => write!(f, "{CATALOG}outcomes/{backup}"),
            Self::Tombstone(backup) => write!(f, "{CATALOG}deleted/{backup}"),
            Self::Pin { backup, serial, pinned } => {
                write!(f, "{PINS}{backup}/{serial:x}-{}", if *pinned { "on" } else { "off" })
            }
            Self::Break { group, at } => write!(f, "{CATALOG}breaks/{group}-{}", point(at)),
            Self::Trim { group, through } => write!(f, "{CATALOG}trims/{group}-{}", point(through)),
            Self::Deployment { token, serial } => write!(f, "{CATALOG}deployments/{token}-{serial:x}"),
            Self::Group(token) => write!(f, "{CATALOG}groups/{token}"),
            Self::SeenBackup(backup) => write!(f, "{SEEN}backups/{backup}"),
            Self::SeenOplog { group, set, through } => {
                write!(f, "{SEEN}oplog/{group}-{set}-{}", time(through))
            }
            Self::Damaged { group, set, span: OplogSpan { after, last, settled }, written } => {
                write!(
                    f,
                    "{CATALOG}damaged/{group}-{set}-{}-{}-{}-{written:x}",
                    time(after),
                    time(last),
                    time(settled)
                )
            }
            Self::Writes { name, has_ended } => {
                write!(f, "{CATALOG}writes/{name}-{}", if *has_ended { "end" } else { "begin" })
            }
            Self::Check(name) => write!(f, "{CATALOG}checks/{name}"),
            Self::Index(name) => write!(f, "{CATALOG}index/{name}"),
            Self::Segment { group, set, span: OplogSpan { after, last, settled } } => {
                write!(f, "{OPLOG}{group}/{set}/{}-{}-{}", time(after), time(last), time(settled))
            }
            Self::Start { group, set, after } => write!(f, "{OPLOG}{group}/{set}/start-{}", time(after)),
            Self::Checkpoint { backup, name, serial } => write!(f, "{CHECKPOINTS}{backup}/{name}-{serial:x}"),
            Self::Audit { name, has_ended } => {
                write!(f, "{AUDIT}{name}-{}", if *has_ended { "end" } else { "begin" })
            }
            Self::Schedules { token, serial } => write!(f, "{SCHEDULES}{token}-{serial:x}"),
            Self::Restore { name, serial } => write!(f, "{RESTORES}{name}-{serial:x}"),
            Self::Running { name, beat } => write!(f, "{RUNNING}{name}-{beat:x}"),
        }
    }
}

impl Key {
    /// `None` for a key that Tidemark does not write.
    pub fn parse(text: &str) -> Option<Self> {
        let (folder, file) = text.rsplit_once('/').unwrap_or(("", text));
        let (folders, words): (Vec<_>, Vec<_>) = (folder.split('/').collect(), file.split('-').collect());
        let key = match (&folders[..], &words[..]) {
            ([""], [MARKER]) => Self::Marker,
            (["keys"], [name]) => Self::Password(token(name)?),
            (["keys"], [name, "removed"]) => Self::RemovedPassword(token(name)?),
            (["backups", backup], ["pack", writer, serial]) => {
                Self::Pack { backup: backup.parse().ok()?, writer: token(writer)?, number: number(serial)? }
            }
            (["backups", backup], ["manifest", name]) => {
                Self::Manifest { backup: backup.parse().ok()?, name: token(name)? }
            }
            (["catalog", "outcomes"], _) => Self::Outcome(file.parse().ok()?),
            (["catalog", "deleted"], _) => Self::Tombstone(file.parse().ok()?),
            (["catalog", "pins", backup], [serial, state]) => {
                Self::Pin { backup: backup.parse().ok()?, serial: number(serial)?, pinned: *state == "on" }
            }
            (["catalog", "breaks"], [group, at]) => Self::Break { group: token(group)?, at: point(at)? },
            (["catalog", "trims"], [group, at]) => Self::Trim { group: token(group)?, through: point(at)? },
            (["catalog", "deployments"], [name, serial]) => {
                Self::Deployment { token: token(name)?, serial: number(serial)? }
            }
            (["catalog", "groups"], [name]) => Self::Group(token(name)?),
            (["seen", "backups"], _) => Self::SeenBackup(file.parse().ok()?),
            (["seen", "oplog"], [group, set, through]) => {
                Self::SeenOplog { group: token(group)?, set: token(set)?, through: time(through)? }
            }
            (["catalog", "damaged"], [group, set, after, last, settled, written]) => Self::Damaged {
                group: token(group)?,
                set: token(set)?,
                span: OplogSpan { after: time(after)?, last: time(last)?, settled: time(settled)? },
                written: number(written)?,
            },
            (["catalog", "writes"], [name, side]) => {
                Self::Writes { name: token(name)?, has_ended: *side == "end" }
            }
            (["catalog", "checks"], [name]) => Self::Check(token(name)?),
            (["catalog", "index"], [name]) => Self::Index(token(name)?),
            (["oplog", group, set], [after, last, settled]) => Self::Segment {
                group: token(group)?,
                set: token(set)?,
                span: OplogSpan { after: time(after)?, last: time(last)?, settled: time(settled)? },
            },
            (["oplog", group, set], ["start", after]) => {
                Self::Start { group: token(group)?, set: token(set)?, after: time(after)? }
            }
            (["checkpoints", backup], [name, serial]) => {
                Self::Checkpoint { backup: backup.parse().ok()?, name: token(name)?, serial: number(serial)? }
            }
            (["audit"], [name, stage]) => Self::Audit { name: token(name)?, has_ended: *stage == "end" },
            (["schedules"], [name, serial]) => {
                Self::Schedules { token: token(name)?, serial: number(serial)? }
            }
            (["restores"], [name, serial]) => Self::Restore { name: token(name)?, serial: number(serial)? },
            (["running"], [name, beat]) => Self::Running { name: token(name)?, beat: number(beat)? },
            _ => return None,
        };
        // Accept only the canonical spelling of a key.
        (key.to_string() == text).then_some(key)
    }

    /// The backup whose data the object is, if it is data.
    pub fn owner(&self) -> Option<&BackupId> {
        match self {
            Self::Pack { backup, .. } | Self::Manifest { backup, .. } | Self::Checkpoint { backup, .. } => {
                Some(backup)
            }
            _ => None,
        }
    }

    /// Whether the object must be readable before any password is known.
    pub fn is_public(&self) -> bool {
        matches!(self, Self::Marker | Self::Password(_) | Self::RemovedPassword(_))
    }
}

fn token(text: &str) -> Option<String> {
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| text.to_owned())
}

fn number(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

fn point(text: &str) -> Option<Point> {
    number(text).map(|bits| Point::new((bits >> 32) as u32, bits as u32))
}

fn time(text: &str) -> Option<OpTime> {
    let (at, term) = text.split_once('.')?;
    Some(OpTime { point: point(at)?, term: number(term)? as i64 })
}
