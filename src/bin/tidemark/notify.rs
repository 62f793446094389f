//! Tells webhooks and dead man's switches how a command or a job ended.

use std::time::Duration;

use futures::future::join_all;
use reqwest::Url;
use serde::Serialize;
use serde_json::{Map, Value};
use tidemark::{Context, Error, JobInfo, JobState};

use crate::format;
use crate::outcome::status_of;

/// Two tries fit into the time that a command has after SIGTERM.
const REPLY_LIMIT: Duration = Duration::from_secs(4);
const TRIES: usize = 2;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Notifier {
    /// Post the outcome to this webhook as JSON, whether it is a success or a failure (repeatable)
    #[arg(long, global = true, value_name = "URL", env = "TIDEMARK_NOTIFY", hide_env_values = true)]
    notify: Vec<String>,
    /// Post only a success, as a dead man's switch expects; an agent posts only its backups (repeatable)
    #[arg(long, global = true, value_name = "URL", env = "TIDEMARK_NOTIFY_SUCCESS", hide_env_values = true)]
    notify_success: Vec<String>,
}

/// The body of a notification.
#[derive(Serialize)]
pub struct Notice {
    /// Chat services show this field and read markup in it, so it holds no text of a user's.
    text: String,
    command: String,
    ok: bool,
    status: u8,
    time: jiff::Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schedule: Option<String>,
    error: Option<String>,
    report: Map<String, Value>,
}

impl Notice {
    pub fn new(command: &str, status: u8, error: Option<&Error>, report: Map<String, Value>) -> Self {
        let ending = if status == 0 { "succeeded".into() } else { format!("failed with status {status}") };
        Self {
            text: format!("tidemark {command} {ending}"),
            command: command.into(),
            ok: status == 0,
            status,
            time: jiff::Timestamp::now(),
            job: None,
            schedule: None,
            error: error.map(|error| format::without_passwords(&error.to_string())),
            report,
        }
    }

    pub fn of_job(job: JobInfo) -> Self {
        let status = match job.state {
            JobState::Succeeded => 0,
            JobState::Cancelled => status_of(tidemark::ErrorKind::Interrupted),
            _ => job.failure.as_ref().map_or(1, |error| status_of(error.kind())),
        };
        let notice = Self::new(&job.kind, status, job.failure.as_ref(), figures(&job.report));
        Self { job: Some(job.job), schedule: job.schedule, ..notice }
    }
}

/// A report without its lists and nested parts, which can hold documents.
pub fn figures(report: &impl Serialize) -> Map<String, Value> {
    let Ok(Value::Object(mut fields)) = serde_json::to_value(report) else { return Map::new() };
    fields.retain(|_, value| !value.is_array() && !value.is_object());
    fields
}

impl Notifier {
    pub fn is_on(&self) -> bool {
        self.notify.iter().chain(&self.notify_success).any(|url| !url.is_empty())
    }

    /// A failure here is only a warning, even a URL that is not one: the work matters more.
    pub async fn send(&self, notice: &Notice, context: &Context) {
        // Another job's success must not be mistaken for a successful backup.
        let is_sign_of_life = notice.ok && (notice.job.is_none() || notice.command == "backup");
        let switches = self.notify_success.iter().filter(|_| is_sign_of_life);
        let urls = self.notify.iter().chain(switches).filter(|url| !url.is_empty());
        for failure in join_all(urls.map(|url| post(url, notice))).await.into_iter().filter_map(Result::err) {
            context.warn(format!("the notification was not delivered: {failure}"));
        }
    }
}

/// A webhook's URL is its password, so an error names only the host.
async fn post(url: &str, notice: &Notice) -> Result<(), String> {
    let url = Url::parse(url.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or("its URL must start with https:// or http://")?;
    let body = serde_json::to_vec(notice).map_err(|error| error.to_string())?;
    // A redirect would turn the post into a request with no body.
    let client = reqwest::Client::builder().timeout(REPLY_LIMIT).redirect(reqwest::redirect::Policy::none());
    let client = client.build().map_err(|error| error.to_string())?;
    let mut failure = String::new();
    for _ in 0..TRIES {
        let request = client.post(url.clone()).header("content-type", "application/json").body(body.clone());
        failure = match request.send().await {
            Ok(reply) if reply.status().is_success() => return Ok(()),
            Ok(reply) => format!("answered {}", reply.status()),
            Err(error) if error.is_timeout() => format!("did not answer in {REPLY_LIMIT:?}"),
            Err(error) => {
                let error = error.without_url();
                let causes =
                    std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                format!("cannot be reached: {}", causes.last().unwrap_or(&error))
            }
        };
    }
    Err(format!("{} {failure}", url.host_str().unwrap_or_default()))
}
