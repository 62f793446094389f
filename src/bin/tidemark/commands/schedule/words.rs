//! A job's options as the words of a command line, and back.

use std::time::Duration;

use clap::Parser;
use serde_json::Value;
use tidemark::{Error, FollowOptions, Result, Work};

use crate::commands::work;
use crate::flags::{self, NewDeploymentFlag, SelectionFlags};

#[derive(Parser)]
#[command(
    name = "tidemark schedule add NAME --cron EXPR --",
    no_binary_name = true,
    disable_help_flag = true,
    disable_help_subcommand = true
)]
struct Scheduled {
    #[command(subcommand)]
    command: work::Command,
}

#[derive(Parser)]
#[command(name = "follow", no_binary_name = true, disable_help_flag = true)]
struct FollowWords {
    #[command(flatten)]
    flags: FollowFlags,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct FollowFlags {
    #[command(flatten)]
    selection: SelectionFlags,
    /// The longest that an entry is held before it is saved [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    interval: Option<Duration>,
    #[command(flatten)]
    name: NewDeploymentFlag,
}

impl FollowFlags {
    pub fn of_words(words: &[String]) -> Result<Self> {
        FollowWords::try_parse_from(words).map(|parsed| parsed.flags).map_err(|error| mistake(&error))
    }

    pub fn options(self) -> Result<FollowOptions> {
        let mut options = FollowOptions::default();
        options.selection = self.selection.selection()?;
        options.deployment = self.name.deployment;
        options.interval = self.interval.unwrap_or(options.interval);
        Ok(options)
    }
}

fn mistake(error: &clap::Error) -> Error {
    let text = error.render().to_string();
    let mut lines = text.trim_start_matches("error: ").trim_end().lines();
    Error::usage(lines.next().unwrap_or_default()).with_lines(lines)
}

pub fn parse(command: &[String]) -> Result<work::Command> {
    // As it would stand in a crontab.
    let command = command.iter().skip_while(|word| *word == "tidemark");
    Scheduled::try_parse_from(command).map(|scheduled| scheduled.command).map_err(|error| {
        mistake(&error).with_hint("after -- comes a command with its own flags; --uri goes before it, and --repo and --notify are given to the agents")
    })
}

/// The command `kind` with the flags for `options`, where those are not the defaults.
pub fn of_command(kind: &str, options: &Value) -> Vec<String> {
    let defaults = serde_json::from_value::<Work>(serde_json::json!({ kind: {} }));
    let defaults = defaults.and_then(serde_json::to_value).unwrap_or_default();
    let mut words = vec![kind.to_owned()];
    push_flags(kind, options, &defaults[kind], &mut words);
    words
}

pub fn of_follow(options: &FollowOptions) -> Vec<String> {
    let [options, defaults] =
        [options, &FollowOptions::default()].map(|options| serde_json::to_value(options).unwrap_or_default());
    let mut words = Vec::new();
    push_flags("follow", &options, &defaults, &mut words);
    words
}

/// Options are named after their flags.
fn push_flags(kind: &str, options: &Value, defaults: &Value, words: &mut Vec<String>) {
    for (name, value) in
        options.as_object().into_iter().flatten().filter(|(name, value)| **value != defaults[name])
    {
        let flag = if (kind, &**name) == ("copy", "to") { "to-repo".into() } else { name.replace('_', "-") };
        let with = |value: &Value| match value.as_str().map_or_else(|| value.to_string(), Into::into) {
            text if text.starts_with('-') => vec![format!("--{flag}={text}")],
            text => vec![format!("--{flag}"), text],
        };
        match value {
            Value::Bool(_) => words.push(format!("--{flag}")),
            Value::Array(items) => words.extend(items.iter().flat_map(with)),
            Value::Object(_) => match serde_json::from_value::<Duration>(value.clone()) {
                Ok(duration) => {
                    let text = humantime::format_duration(duration).to_string();
                    words.extend(with(&text.replace(' ', "").into()));
                }
                Err(_) => push_flags(kind, value, &defaults[name], words),
            },
            _ => words.extend(with(value)),
        }
    }
}
