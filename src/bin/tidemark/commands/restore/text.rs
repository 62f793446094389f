//! A restore's report, as people read it.

use tidemark::{DroppedCollection, RestoreReport};

use crate::plans::{self, lines};
use crate::{format, masking};

pub fn text(report: &RestoreReport) -> String {
    let point = report.point.map_or("none: the copy is not of one moment".into(), format::point);
    let mut text = format!(
        "Target       {}\nDeployment   {}\nPoint        {point}\nBackup       {}\n{}{}, {}\n",
        format::escaped(&report.target),
        format::escaped(&report.deployment),
        report.backup,
        if report.dry_run { "Would load   about " } else { "Restored     " },
        format::contents(report.documents, report.collections.len() as u64),
        format::bytes(report.bytes),
    );
    let shown = report
        .collections
        .iter()
        .filter(|collection| report.dry_run || collection.source != collection.namespace);
    text += &lines(
        "",
        shown.map(|collection| match collection.source == collection.namespace {
            true => collection.namespace.to_string(),
            false => format!("{} as {}", collection.source, collection.namespace),
        }),
    );
    let counts = report.collections.iter().map(|collection| (&collection.namespace, collection.counts));
    text += &lines("Altered", counts.filter_map(masking::describe));
    if let Some(part) = &report.part {
        let waiting: Vec<String> = part.waiting_for.iter().map(u32::to_string).collect();
        let standing = match (part.finished, waiting.is_empty()) {
            (true, _) => "the restore is finished".into(),
            (false, true) => "all parts have loaded, and the restore is not finished yet".into(),
            (false, false) => format!("the restore still needs these parts: {}", waiting.join(", ")),
        };
        text += &format!("Part         {}; {standing}\n", part.part);
    }
    text += &lines(if report.dry_run { "Would drop" } else { "Dropped" }, report.dropped.iter().map(dropped));
    text += &lines(
        "Left alone",
        report.target_only.iter().map(|name| format!("{name}, which only the target has")),
    );
    if report.already_present > 0 {
        text += &format!(
            "Left alone   {} whose _id the target holds\n",
            format::documents(report.already_present)
        );
    }
    if report.clashes > 0 {
        text += &format!(
            "Refused      {} missing documents clash on a unique index\n",
            format::count(report.clashes)
        );
        text += &lines("", report.clash_examples.iter().cloned());
    }
    let (add, update) = if report.dry_run { ("Would add", "Would update") } else { ("Added", "Updated") };
    text += &lines(add, report.accounts.added.iter().cloned());
    text += &lines(update, report.accounts.replaced.iter().cloned());
    text += &lines("Left alone", report.accounts.kept.iter().cloned());
    let others = report.accounts.target_only.iter();
    text += &lines("Left alone", others.map(|user| format!("{user}, which only the target has")));
    text += &format::labelled("Not restored ", &report.omissions);
    text += &format::labelled("Problem      ", &report.problems);
    text + &plans::expiry_commands(&report.expiry_commands)
}

fn dropped(collection: &DroppedCollection) -> String {
    match collection.documents {
        Some(documents) => format!("{} ({})", collection.namespace, format::documents(documents)),
        None => collection.namespace.to_string(),
    }
}
