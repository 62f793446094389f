use futures::TryStreamExt;
use tidemark::bson::RawDocument;
use tidemark::{FieldChange, HistoryOptions, Moment, Namespace, Result, Version};

use crate::output::{self, Output};
use crate::session::{Outcome, Session};
use crate::{flags, format};

/// Show every version of one document, with no server
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark history shop.orders --id 42")]
pub struct Args {
    /// The document's collection: DB.COLLECTION
    namespace: String,
    /// The document's _id, such as 42, '"alice"' or 'ObjectId("65f1…")'
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    id: String,
    /// Begin with the version that it had just before this point
    #[arg(long, value_name = "POINT", value_parser = flags::moment)]
    since: Option<Moment>,
    /// Only versions up to this point
    #[arg(long, value_name = "POINT", value_parser = flags::moment)]
    until: Option<Moment>,
    #[command(flatten)]
    of: flags::DeploymentFlag,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = HistoryOptions::new(Namespace::parse(&self.namespace), self.id);
        options.since = self.since;
        options.until = self.until;
        options.deployment = self.of.deployment;
        let mut versions = session.repository().await?.history(&options, session.context()).await?;
        let mut out = Output::new(session);
        let print = async {
            let mut previous = None;
            while let Some(version) = versions.try_next().await? {
                out.item(out.list_lead(""), &version, || text(&version, Option::as_deref(&previous)))?;
                previous = version.document;
            }
            out.end_list("No document has this _id at any point that can be restored. Text must match exactly, whatever the collation.")
        };
        let printed = print.await;
        out.finish(printed)
    }
}

fn text(version: &Version, previous: Option<&RawDocument>) -> Result<String> {
    let what = match (&version.command, version.op) {
        (Some(command), _) => command.clone(),
        (None, Some(op)) => op.to_string(),
        (None, None) => "as found".into(),
    };
    let session = output::session_of(version.session.as_deref(), version.transaction);
    let heading = output::heading(&format!("{}  {what}{session}", format::point(version.point)));
    let changes = FieldChange::between(previous, version.document.as_deref())?;
    Ok(format!("{heading}{}\n", output::changes("", &changes)))
}
