//! Which of the shared flags each command's help shows. Every command takes them all, so that one
//! wrapper script or config file serves for any.

use clap::Command;

const WRITERS: &[&str] = &["restore", "undo", "rewind", "standby"];
const QUEUE: &[&str] = &["submit", "schedule", "status", "cancel"];
const OFFLINE: &[&str] =
    &["diff", "history", "log", "compact", "export", "import", "copy", "repair", "prune"];
const READ_MEMBERS: &[&str] = &["backup", "follow", "undo", "rewind", "agent", "doctor"];

fn uses(command: &str, flag: &str) -> bool {
    let among = |lists: &[&[&str]]| lists.iter().any(|list| list.contains(&command));
    match flag {
        _ if ["completions", "man"].contains(&command) => false,
        "uri" | "uri_file" => among(&[READ_MEMBERS, WRITERS, QUEUE, &["drill"]]),
        "node" | "tag" | "max_lag" | "hidden" | "shard_user" | "shard_password_file" => {
            among(&[READ_MEMBERS])
        }
        "control_db" => among(&[WRITERS, QUEUE, &["backup", "agent", "doctor"]]),
        "no_create" => among(&[&["backup", "follow", "import", "copy", "agent"]]),
        "memory" | "temp_dir" | "nice" | "notify" | "notify_success" => {
            among(&[WRITERS, OFFLINE, &["backup", "follow", "verify", "drill", "agent"]])
        }
        _ => true,
    }
}

/// clap hands a shared flag down to each command that has none of that name, so a hidden copy hides it.
pub fn hide_unused_flags(root: Command) -> Command {
    let shared: Vec<_> = root.get_arguments().filter(|flag| flag.is_global_set()).cloned().collect();
    root.mut_subcommands(|command| {
        let unused = shared.iter().filter(|flag| !uses(command.get_name(), flag.get_id().as_str()));
        let hidden: Vec<_> = unused.map(|flag| flag.clone().hide(true)).collect();
        command.args(hidden)
    })
}
