//! The config file. Its values become the flags' defaults, so flags and the environment win over it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Command;
use tidemark::{Error, Result};
use toml::{Table, Value};

const FILE_BYTES_MAX: u64 = 1 << 20;

/// Flags that accept data loss or choose what a run acts on. A config file must not set those silently.
const ONLY_ON_THE_COMMAND_LINE: &[&str] =
    &["config", "drop", "promote", "yes", "on-conflict", "remove-others", "help", "version"];

/// Reads a small file of the user's, without the byte order mark that Windows editors add.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut content))
        .map_err(|error| Error::usage(format!("cannot read {}: {error}", path.display())))?;
    if content.len() as u64 > FILE_BYTES_MAX {
        return Err(Error::usage(format!("{} is larger than the limit of 1 MiB", path.display())));
    }
    Ok(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content).to_vec())
}

pub fn read_text(path: &Path) -> Result<String> {
    String::from_utf8(read_file(path)?).map_err(|_| {
        Error::usage(format!("{} is not UTF-8 text", path.display())).with_hint("save it as UTF-8")
    })
}

pub fn with_defaults_from_file(command: Command, arguments: &[OsString]) -> Result<Command> {
    let Some(path) = config_path(arguments) else { return Ok(command) };
    let text = read_text(&path)?;
    parse_toml(&text).and_then(|table| apply(command, &table)).map_err(|error| error.context(path.display()))
}

pub fn parse_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    // The parser's own message quotes the line, which may hold a password.
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
        Error::usage(format!("line {line}: {}", error.message()))
            .with_hint("write name = \"value\", with a Windows path in single quotes")
    })
}

/// The file is needed before the arguments can be parsed.
fn config_path(arguments: &[OsString]) -> Option<PathBuf> {
    let mut arguments = arguments.iter().take_while(|&argument| argument != "--");
    while let Some(argument) = arguments.next() {
        if argument == "--config" {
            return arguments.next().map(PathBuf::from);
        }
        if let Some(path) = argument.to_str().and_then(|text| text.strip_prefix("--config=")) {
            return Some(path.into());
        }
    }
    std::env::var_os("TIDEMARK_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// A key sets its flag on every command under `command`, and a table then narrows to one of them.
fn apply(mut command: Command, table: &Table) -> Result<Command> {
    let mut seen = BTreeSet::new();
    for (key, value) in table.iter().filter(|(_, value)| !value.is_table()) {
        let flag = key.to_ascii_lowercase().replace('_', "-");
        if ONLY_ON_THE_COMMAND_LINE.contains(&flag.as_str()) {
            return Err(
                Error::usage(format!("{key} cannot be set in a file")).with_hint(format!("pass --{flag}"))
            );
        }
        require_known(&flag, flags_under(&command))?;
        command = set_default(command, &flag, &texts(key, value)?);
        if !seen.insert(flag) {
            return Err(Error::usage(format!("{key} is set twice, in two spellings")).with_hint("remove one"));
        }
    }
    for (name, value) in table {
        let Value::Table(inner) = value else { continue };
        require_known(name, command.get_subcommands().map(Command::get_name).collect())?;
        if let Some(subcommand) = command.find_subcommand_mut(name) {
            *subcommand =
                apply(subcommand.clone(), inner).map_err(|error| error.context(format!("[{name}]")))?;
        }
    }
    Ok(command)
}

fn flags_under(command: &Command) -> BTreeSet<&str> {
    let own = command.get_arguments().filter_map(clap::Arg::get_long);
    own.chain(command.get_subcommands().flat_map(flags_under)).collect()
}

fn require_known(name: &str, known: BTreeSet<&str>) -> Result<()> {
    if known.contains(name) {
        return Ok(());
    }
    let likeness = known.into_iter().map(|known| (strsim::jaro_winkler(name, known), known));
    let hint = match likeness.filter(|(likeness, _)| *likeness > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)) {
        _ if name == "password" => {
            "name a file that holds it with password-file, or set TIDEMARK_PASSWORD".into()
        }
        Some((_, nearest)) => format!("did you mean {nearest}?"),
        None => "keys are the flags' names; shared options go above the first [table]".into(),
    };
    Err(Error::usage(format!("unknown key {name:?}")).with_hint(hint))
}

fn texts(key: &str, value: &Value) -> Result<Vec<String>> {
    let text = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(on) => Ok(on.to_string()),
        Value::Datetime(time) => Ok(time.to_string()),
        other => Err(Error::usage(format!("{key} cannot be a {}", other.type_str()))
            .with_hint("put the value in quotes")),
    };
    match value {
        Value::Array(items) => items.iter().map(text).collect(),
        single => Ok(vec![text(single)?]),
    }
}

fn set_default(command: Command, flag: &str, values: &[String]) -> Command {
    let set = |argument: clap::Arg| match argument.get_long() == Some(flag) {
        // Hidden, since `--help` would print a connection string.
        true => {
            let takes_value = argument.get_action().takes_values();
            argument.default_values(values.to_vec()).required(false).hide_default_value(takes_value)
        }
        false => argument,
    };
    command.mut_args(set).mut_subcommands(|subcommand| set_default(subcommand, flag, values))
}
