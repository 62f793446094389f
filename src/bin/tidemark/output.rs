//! Prints a result piece by piece, since it can be larger than memory, and shows changes as a code diff does.

use std::io::{self, BufWriter, Stdout, Write};

use console::{Style, style};
use serde::Serialize;
use serde_json::Value;
use tidemark::{Error, FieldChange, Result};

use crate::format;
use crate::session::{Outcome, Session};

pub struct Output<'a> {
    session: &'a Session,
    out: BufWriter<Stdout>,
    items: u64,
    /// The reader has closed the pipe, as `head` does. That is no failure.
    is_closed: bool,
}

impl<'a> Output<'a> {
    pub fn new(session: &'a Session) -> Self {
        Self { session, out: BufWriter::new(io::stdout()), items: 0, is_closed: false }
    }

    pub fn items(&self) -> u64 {
        self.items
    }

    /// Names in `text` must be escaped already.
    pub fn write(&mut self, text: &str) -> Result<()> {
        let written = self.out.write_all(text.as_bytes());
        self.check(written)
    }

    /// One item of a list: `item` in JSON, or else the lines of `text`. `lead` comes before the first.
    pub fn item(
        &mut self,
        lead: &str,
        item: &impl Serialize,
        text: impl FnOnce() -> Result<String>,
    ) -> Result<()> {
        let (separator, text) = match self.session.is_json() {
            true => (",\n", serde_json::to_string(item).map_err(Error::failed)?),
            false => ("", text()?),
        };
        if self.items == 0 {
            self.session.clear_progress();
        }
        self.write(if self.items == 0 { lead } else { separator })?;
        self.items += 1;
        self.write(&text)
    }

    /// Ends a list of items that began with [`list_lead`](Self::list_lead).
    pub fn end_list(&mut self, if_empty: &str) -> Result<()> {
        self.session.clear_progress();
        match (self.session.is_json(), self.items) {
            (true, 0) => self.write("[]\n"),
            (true, _) => self.write("\n]\n"),
            (false, 0) => self.write(&format!("{if_empty}\n")),
            (false, _) => Ok(()),
        }
    }

    pub fn list_lead<'t>(&self, header: &'t str) -> &'t str {
        if self.session.is_json() { "[\n" } else { header }
    }

    /// `printed` is how the printing ended.
    pub fn finish(mut self, printed: Result<()>) -> Result<Outcome> {
        let flushed = self.out.flush();
        match printed.and(self.check(flushed)) {
            Err(error) if !self.is_closed => Err(error),
            _ => Ok(Outcome::Done),
        }
    }

    fn check(&mut self, written: io::Result<()>) -> Result<()> {
        written.map_err(|error| {
            self.is_closed |= error.kind() == io::ErrorKind::BrokenPipe;
            Error::failed(format!("cannot write the output: {error}"))
        })
    }
}

pub fn heading(text: &str) -> String {
    format!("{}\n", style(format::escaped(text)).bold())
}

pub fn old(text: impl std::fmt::Display) -> String {
    Style::new().red().apply_to(format::escaped(text)).to_string()
}

pub fn new(text: impl std::fmt::Display) -> String {
    Style::new().green().apply_to(format::escaped(text)).to_string()
}

/// A line with `-` for each old value, and one with `+` for each new one.
pub fn changes(indent: &str, changes: &[FieldChange]) -> String {
    let mut text = String::new();
    for FieldChange { path, before, after, .. } in changes {
        let line = |sign: char, value: &Value| format!("{sign} {path}: {value}");
        text.extend(before.as_ref().map(|value| format!("{indent}{}\n", old(line('-', value)))));
        text.extend(after.as_ref().map(|value| format!("{indent}{}\n", new(line('+', value)))));
    }
    text
}

/// Empty where the oplog does not name the session.
pub fn session_of(session: Option<&str>, transaction: Option<i64>) -> String {
    let both = session.zip(transaction);
    both.map(|(session, number)| format!("  session {session} transaction {number}")).unwrap_or_default()
}
