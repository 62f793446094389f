//! What the commands that write to a deployment share: the lines of their plans, and the confirmation prompt.

use std::fmt::Display;

use tidemark::{Error, Namespace, Result};

use crate::format;
use crate::session::Session;

/// A longer list is cut, since `--json` has all of it.
const LINES_MAX: usize = 20;

/// Shows `plan`, and refuses unless the user agrees to it.
pub async fn confirm(session: &Session, action: &str, plan: &str) -> Result<()> {
    match session.confirm(&format!("{plan}\nGo on?")).await? {
        Some(true) => Ok(()),
        Some(false) => Err(Error::refused(format!("the {action} was declined, and nothing was changed"))),
        None => Err(Error::refused("there is no terminal to confirm this on:")
            .with_lines(plan.lines())
            .with_hint("add --yes to go on")),
    }
}

/// One line for each of the first `items`, after `label`.
pub fn lines(label: &str, items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let mut text = format::labelled(&format!("{label:13}"), items.by_ref().take(LINES_MAX));
    match items.count() {
        0 => {}
        more => text += &format!("{label:13}and {more} more\n"),
    }
    text
}

/// `counts` are the inserts, updates and deletes.
pub fn writes(collection: &Namespace, counts: [u64; 3]) -> String {
    let kinds = counts.into_iter().zip([("insert", "inserts"), ("update", "updates"), ("delete", "deletes")]);
    let made =
        kinds.filter(|(count, _)| *count > 0).map(|(count, (one, many))| format::counted(count, one, many));
    format!("{collection}: {}", Vec::from_iter(made).join(", "))
}

pub fn expiry_commands(commands: &[String]) -> String {
    match commands {
        [] => String::new(),
        _ => format!("\nTo turn expiry on, run in mongosh:\n{}", format::labelled("", commands)),
    }
}
