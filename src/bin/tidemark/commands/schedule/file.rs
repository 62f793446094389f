//! The TOML form of a deployment's schedules.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tidemark::{Error, Result, ScheduledWork, Schedules};

use super::words::{self, FollowFlags};
use crate::config;
use crate::session::Session;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    follow: Option<Follow>,
    #[serde(default)]
    schedules: BTreeMap<String, Job>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Follow {
    #[serde(default)]
    flags: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Job {
    cron: String,
    zone: Option<String>,
    command: Vec<String>,
}

impl File {
    pub fn of(schedules: Schedules) -> Result<Self> {
        let job = |(name, ScheduledWork { cron, zone, work })| {
            let options = serde_json::to_value(&work).map_err(Error::failed)?;
            let command = words::of_command(work.kind(), &options[work.kind()]);
            Ok((name, Job { cron, zone: Some(zone), command }))
        };
        Ok(Self {
            follow: schedules.follow.map(|options| Follow { flags: words::of_follow(&options) }),
            schedules: schedules.jobs.into_iter().map(job).collect::<Result<_>>()?,
        })
    }
}

pub fn read(path: &Path, session: &Session) -> Result<Schedules> {
    let text = config::read_text(path)?;
    let parse = || {
        let file: File = config::parse_toml(&text)?;
        let mut schedules = Schedules::default();
        for (name, Job { cron, zone, command }) in file.schedules {
            let work = words::parse(&command).and_then(|command| command.work(session));
            let work = work.map_err(|error| error.context(&name))?;
            schedules.jobs.insert(name, ScheduledWork { cron, zone: zone.unwrap_or("UTC".into()), work });
        }
        schedules.follow =
            file.follow.map(|follow| FollowFlags::of_words(&follow.flags)?.options()).transpose()?;
        Result::<_>::Ok(schedules)
    };
    parse().map_err(|error| error.context(path.display()))
}
