//! Writes a state in another tool's format.

use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use bson::rawdoc;
use futures::TryStreamExt;
use tidemark_history::masking::{AlteredCollection, Counts, Rules, new_salt};
use tidemark_history::state::State;
use tidemark_history::{accounts, encrypted, naming};
use tidemark_model::{
    Batch, Context, Definition, Error, ErrorKind, Expiry, Namespace, Purpose, Result, Version, raw,
};
use tidemark_oplog::retain;
use tidemark_storage::{Repository, Wanted};
use tokio::sync::mpsc;

use super::archive::ArchiveWriter;
use super::directory::DirectoryWriter;
use super::lines::{Lines, LinesWriter};
use super::output::{Destination, Folder, Output};
use super::{ExportOptions, ExportReport, ExportedCollection, Format, Metadata, Writer, names};

/// How long a cancelled writer gets to remove its files. One that is stuck on a full pipe has no files.
const CLEANUP_LIMIT: Duration = Duration::from_secs(3);

/// Where an entry's documents come from.
#[derive(Clone, Copy)]
enum Content {
    /// The state's collection at this position, through the filters and masks.
    Data(usize),
    Accounts(usize),
    /// Without `admin.system.version`, mongorestore takes users for those of MongoDB 2.4.
    AuthSchema,
    Nothing,
}

enum Message {
    Begin(usize),
    Documents(Batch),
    End(usize),
    Finish,
}

pub async fn export(
    repository: &Repository,
    destination: Destination,
    options: &ExportOptions,
    context: &Context,
) -> Result<ExportReport> {
    let started = Instant::now();
    let rules = Rules::new(options.query.as_deref(), &options.masking, repository, &new_salt()?)?;
    let wanted = Wanted::new(options.backup.clone(), options.to).of(options.deployment.clone());
    let state = &State::open(repository, wanted, &options.selection, context).await?;
    let mut omissions =
        [&state.manifest().omissions, state.omissions(), &encrypted::missing_state(state)].concat();
    match encrypted::key_vault(state) {
        Some((words, true)) => context.warn(words),
        Some((words, false)) => omissions.push(words),
        None => {}
    }
    if options.users {
        context.interruptible(accounts::selected(state, &options.selection, &mut omissions, context)).await?;
    }
    let (entries, contents): (Vec<_>, Vec<_>) = plan(state, options, &mut omissions)?.into_iter().unzip();
    context.interruptible(state.check_present()).await?;
    context.interruptible(check_rules(state, &rules, context)).await?;
    let version = declared_version(&state.manifest().server_version, &entries).to_owned();
    let (format, gzip) = (options.format, options.gzip);
    let (listener, found_while_writing) = channel();
    let (messages, mut queue) = mpsc::channel(1);
    let writing = tidemark_model::priority::spawn_bulk(move || {
        let mut writer = open_writer(destination, format, gzip, &version, &entries, listener)?;
        while let Some(message) = queue.blocking_recv() {
            match message {
                Message::Begin(position) => writer.begin(&entries[position])?,
                Message::Documents(batch) => writer.documents(&batch)?,
                Message::End(position) => writer.end(&entries[position])?,
                Message::Finish => return writer.finish(),
            }
        }
        Ok(())
    });
    let fed = context.interruptible(feed(state, &contents, options, &rules, messages, context)).await;
    // Awaited after a failure too, since the writer then removes what it wrote.
    let give_up = async {
        context.cancelled().await;
        tokio::time::sleep(CLEANUP_LIMIT).await;
    };
    let exported = tokio::select! {
        written = writing => written?.and(fed)?,
        () = give_up => return Err(Error::new(ErrorKind::Interrupted, "interrupted")),
    };
    omissions.extend(found_while_writing.try_iter().chain(exported.omissions));
    Ok(ExportReport { omissions, seconds: started.elapsed().as_secs_f64(), ..exported })
}

/// Refuses, before anything is written, a rule that a collection cannot take or that matches nothing.
async fn check_rules(state: &State, rules: &Rules, context: &Context) -> Result<()> {
    let specs = state.collections().iter().map(|collection| &collection.spec);
    rules.require_collections(specs.clone())?;
    let each = specs.map(|spec| rules.of(spec)).collect::<Result<Vec<_>>>()?;
    for (position, own) in each.iter().enumerate() {
        let Some(own) = own.as_ref().filter(|own| own.has_masks()) else { continue };
        let mut batches = state.read(position, context.budget().part(1, 2));
        while rules.require_values().is_err()
            && let Some(batch) = batches.try_next().await?
        {
            own.count(batch, &mut Counts::default())?;
        }
    }
    rules.require_values()
}

fn plan(
    state: &State,
    options: &ExportOptions,
    omissions: &mut Vec<String>,
) -> Result<Vec<(ExportedCollection, Content)>> {
    let with_purpose = |purpose| {
        state
            .collections()
            .iter()
            .enumerate()
            .filter(move |(_, collection)| collection.spec.purpose() == purpose)
    };
    let mut planned = Vec::new();
    if options.users {
        // mongorestore wants users, then roles, then all else.
        for (position, collection) in with_purpose(Purpose::Auth).rev() {
            let entry = ExportedCollection {
                namespace: collection.spec.namespace.clone(),
                metadata: Metadata::of(&collection.spec)?,
            };
            planned.push((entry, Content::Accounts(position)));
        }
        let metadata = Metadata { name: Some("system.version".into()), ..Metadata::default() };
        planned.push((
            ExportedCollection { namespace: Namespace::new("admin", "system.version"), metadata },
            Content::AuthSchema,
        ));
    }
    let specs = with_purpose(Purpose::Data).map(|(_, collection)| &collection.spec);
    let renamed = naming::rename(specs, &options.renames, omissions)?;
    for ((position, collection), spec) in with_purpose(Purpose::Data).zip(renamed) {
        names::check(&spec.namespace)?;
        let name = collection.spec.namespace.logical();
        if options.format == Format::Jsonl && spec.is_view() {
            omissions.push(format!("the view {name}: it has no documents of its own"));
            continue;
        }
        if options.format == Format::Jsonl && spec.is_time_series() {
            omissions.push(format!(
                "the measurements of {name} one by one: a time series is written as its buckets"
            ));
        }
        let has_definition = !spec.options.is_empty() || spec.indexes.len() > 1;
        if options.format == Format::Jsonl && has_definition {
            omissions.push(format!("the options and indexes of {name}: JSON lines hold only documents"));
        }
        for index in &collection.search_indexes {
            omissions
                .push(format!("{}: no format of export can hold it", naming::search_index(index, &name)));
        }
        if let Some(sharding) = &collection.sharding {
            let is_by_id = raw::elements(sharding.key.as_bytes()).flatten().all(|part| part.name == b"_id");
            let risk =
                if is_by_id { "" } else { "; if an _id repeats across its shards, a load keeps only one" };
            omissions.push(format!("the sharding of {name}: no format of export can hold it{risk}"));
        }
        let mut metadata = Metadata::of(&spec)?;
        // Under `mongorestore --preserveUUID`, a copy with the original's id would displace it.
        metadata.id = metadata.id.filter(|_| spec.namespace == collection.spec.namespace);
        let content = if spec.is_view() { Content::Nothing } else { Content::Data(position) };
        planned.push((ExportedCollection { namespace: spec.namespace, metadata }, content));
    }
    Ok(planned)
}

/// The server version to put in the dump. Buckets are written under their own name, and newer tools look for
/// them there only if the version is before 8.3.
fn declared_version<'a>(version: &'a str, entries: &[ExportedCollection]) -> &'a str {
    let has_buckets = entries.iter().any(|entry| entry.namespace.is_buckets());
    if has_buckets && Version::parse(version) >= Version::new(8, 3, 0) { "8.2.0" } else { version }
}

fn open_writer(
    destination: Destination,
    format: Format,
    gzip: bool,
    version: &str,
    entries: &[ExportedCollection],
    omissions: Sender<String>,
) -> Result<Box<dyn Writer>> {
    Ok(match (format, destination) {
        (Format::Archive, destination) => {
            Box::new(ArchiveWriter::new(Output::open(destination, gzip)?, version, entries)?)
        }
        (Format::Directory, Destination::Path(path)) => {
            Box::new(DirectoryWriter::new(Folder::create(path, gzip)?, version, entries)?)
        }
        (Format::Directory, Destination::Stream(_)) => {
            return Err(Error::usage("a directory cannot be written to a stream")
                .with_hint("use --format archive, or give --out a folder"));
        }
        (Format::Jsonl, Destination::Path(path)) if !names_json_file(&path) => {
            Box::new(LinesWriter::new(Lines::Many(Folder::create(path, gzip)?, None), omissions))
        }
        (Format::Jsonl, destination) if entries.len() == 1 => {
            Box::new(LinesWriter::new(Lines::One(Output::open(destination, gzip)?), omissions))
        }
        (Format::Jsonl, _) => {
            return Err(Error::usage(format!(
                "one file of JSON lines holds one collection, and {} are selected",
                entries.len()
            ))
            .with_hint("choose one with --include DB.COLLECTION, or give --out a folder"));
        }
    })
}

fn names_json_file(path: &Path) -> bool {
    let name = path.to_string_lossy().to_ascii_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    [".json", ".jsonl", ".ndjson"].iter().any(|suffix| name.ends_with(suffix))
        || (path.exists() && !path.is_dir())
}

async fn feed(
    state: &State,
    contents: &[Content],
    options: &ExportOptions,
    rules: &Rules,
    messages: mpsc::Sender<Message>,
    context: &Context,
) -> Result<ExportReport> {
    let messages = &messages;
    let send = |message| async move {
        messages.send(message).await.map_err(|_| Error::failed("the writer has stopped"))
    };
    context.phase("exporting", state.collections().iter().map(|collection| collection.bytes).sum());
    let mut exported = ExportReport {
        deployment: state.deployment().into(),
        backup: state.manifest().id.clone(),
        point: state.point(),
        collections: 0,
        documents: 0,
        bytes: 0,
        altered: Vec::new(),
        omissions: Vec::new(),
        seconds: 0.0,
    };
    for (entry, &content) in contents.iter().enumerate() {
        send(Message::Begin(entry)).await?;
        match content {
            Content::Data(position) | Content::Accounts(position) => {
                let spec = &state.collections()[position].spec;
                let rules = rules.of(spec)?;
                let mut counts = Counts::default();
                let has_definition = options.format != Format::Jsonl;
                let expiry = Definition::new(spec)
                    .ok()
                    .filter(|_| has_definition)
                    .map(|definition| Expiry::all_of(&definition));
                let expiry = expiry.unwrap_or_default();
                let before = (exported.documents, exported.bytes);
                let mut batches = state.read(position, context.budget().part(1, 2));
                while let Some(mut batch) = batches.try_next().await? {
                    context.progress(batch.len() as u64, batch.document_bytes() as u64);
                    if let Content::Data(_) = content {
                        if let Some(rules) = &rules {
                            batch = rules.apply(batch, &mut counts)?;
                        }
                        exported.documents += batch.len() as u64;
                        exported.bytes += batch.document_bytes() as u64;
                    } else {
                        batch = retain(batch, |account| {
                            let database = raw::field(account, "db")?.and_then(|name| name.as_str());
                            Ok(options.selection.touches_database(database.unwrap_or_default()))
                        })?;
                    }
                    expiry.iter().try_for_each(|expiry| expiry.observe(&batch))?;
                    send(Message::Documents(batch)).await?;
                }
                exported.altered.extend(rules.map(|_| AlteredCollection::new(&spec.namespace, counts)));
                let now = jiff::Timestamp::now().as_millisecond();
                for expiry in expiry.iter().filter(|expiry| expiry.is_due(now)) {
                    let name = expiry.describe(&spec.namespace);
                    exported.omissions.push(format!(
                        "once loaded, the documents that are past {name}: the server deletes them"
                    ));
                }
                let is_above = |limit, written: u64| {
                    spec.option(limit)
                        .and_then(|limit| limit.as_integer())
                        .is_some_and(|limit| limit > 0 && written > limit as u64)
                };
                if has_definition
                    && spec.is_capped()
                    && (is_above("max", exported.documents - before.0)
                        || is_above("size", exported.bytes - before.1))
                {
                    exported.omissions.push(format!(
                        "once loaded, the oldest documents of {}: it is above its cap",
                        spec.namespace
                    ));
                }
            }
            Content::AuthSchema => {
                let schema = rawdoc! { "_id": "authSchema", "currentVersion": 5 };
                send(Message::Documents(Batch::from_stream(schema.into_bytes())?)).await?;
            }
            Content::Nothing => {}
        }
        exported.collections += u64::from(matches!(content, Content::Data(_) | Content::Nothing));
        send(Message::End(entry)).await?;
    }
    send(Message::Finish).await?;
    Ok(exported)
}
