use tidemark::{
    ChangedDocument, CollectionDiff, DiffEnd, DiffOptions, DiffReport, Error, FieldChange, FieldCount, Point,
    Result,
};

use crate::flags::{self, SelectionFlags};
use crate::format;
use crate::output::{self, Output};
use crate::session::{Outcome, Session};

const PATHS_SHOWN: usize = 10;
const EXAMPLE_CHARACTERS_MAX: usize = 36;

/// Show what differs between two points, with no server
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark diff '1h ago' latest --include shop.orders --documents")]
pub struct Args {
    /// The first state: SECONDS,INCREMENT, a time with its zone, "15m ago", latest, or a backup's id
    #[arg(value_name = "FROM", value_parser = flags::parsed::<DiffEnd>)]
    from: DiffEnd,
    /// The second state, which may be the earlier one
    #[arg(value_name = "TO", value_parser = flags::parsed::<DiffEnd>)]
    to: DiffEnd,
    /// Also show each document that differs
    #[arg(long)]
    documents: bool,
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    of: flags::DeploymentFlag,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = DiffOptions::new(self.from, self.to);
        options.selection = self.selection.selection()?;
        options.deployment = self.of.deployment;
        let between = session.repository().await?.between(&options, session.context()).await?;
        if !self.documents && session.is_json() {
            return session.print(&between.report().await?, String::new);
        }
        let mut out = Output::new(session);
        let lead = if session.is_json() { "{\"documents\": [\n" } else { "" };
        let report = match self.documents {
            true => {
                between.report_with(|document| out.item(lead, &document, || document_text(&document))).await
            }
            false => between.report().await,
        };
        session.clear_progress();
        let printed = report.and_then(|report| match session.is_json() {
            // The report's fields follow the documents, in one object.
            true => {
                let fields = serde_json::to_string_pretty(&report).map_err(Error::failed)?;
                let lead = if out.items() == 0 { lead } else { "" };
                out.write(&format!("{lead}\n],{}\n", &fields[1..]))
            }
            false => out.write(&report_text(&report)),
        });
        out.finish(printed)
    }
}

fn document_text(document: &ChangedDocument) -> Result<String> {
    let ChangedDocument { namespace, id, before, after, .. } = document;
    let what = match (before, after) {
        (None, _) => "inserted",
        (_, None) => "deleted",
        _ => "updated",
    };
    let id = id.as_ref().map(|id| format!("  _id {id}")).unwrap_or_default();
    let changes = FieldChange::between(before.as_deref(), after.as_deref())?;
    Ok(format!("{}{}\n", output::heading(&format!("{namespace}{id}  {what}")), output::changes("", &changes)))
}

fn report_text(report: &DiffReport) -> String {
    let end = |point: Option<Point>| point.map_or("a backup with no point".into(), format::point);
    let mut text = format!("From {} to {}\n\n", end(report.from), end(report.to));
    text.extend(report.collections.iter().map(collection_text));
    if report.collections.is_empty() {
        text += "Nothing differs.\n";
    }
    text + &format::labelled("Not compared: ", &report.omissions)
}

fn collection_text(diff: &CollectionDiff) -> String {
    let events = [(diff.created, "created"), (diff.dropped, "dropped"), (diff.replaced, "replaced")];
    let mut facts: Vec<String> =
        events.into_iter().filter(|(is_so, _)| *is_so).map(|(_, what)| what.into()).collect();
    facts.extend(diff.renamed_from.iter().map(|name| format!("renamed from {name}")));
    let counts = [(diff.inserted, "inserted"), (diff.updated, "updated"), (diff.deleted, "deleted")];
    facts.extend(
        counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{} {what}", format::count(*count))),
    );
    facts.extend((!diff.definition.is_empty()).then(|| "redefined".into()));
    let mut text = output::heading(&format!("{}  {}", diff.namespace, facts.join(", ")));

    let shown = &diff.fields[..diff.fields.len().min(PATHS_SHOWN)];
    let width =
        shown.iter().map(|field| format::escaped(&field.path).chars().count()).max().unwrap_or_default();
    let digits = shown.first().map_or(0, |field| format::count(field.documents).len());
    for field in shown {
        let (path, count) = (format::escaped(&field.path), format::count(field.documents));
        text += &format!("  {path:<width$}  {count:>digits$}{}\n", example(field));
    }
    if diff.fields.len() > shown.len() {
        let more = format::counted((diff.fields.len() - shown.len()) as u64, "more path", "more paths");
        text += &format!("  and {more}, which --json lists\n");
    }
    text + &output::changes("  ", &diff.definition)
}

fn example(field: &FieldCount) -> String {
    let Some(FieldChange { before, after, .. }) = &field.example else { return String::new() };
    let [before, after] = [before, after].map(|value| {
        let text = value.as_ref().map_or("(none)".into(), ToString::to_string);
        match text.char_indices().nth(EXAMPLE_CHARACTERS_MAX) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text,
        }
    });
    format!("  such as {} → {}", output::old(before), output::new(after))
}
