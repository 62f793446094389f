//! Every version of one document.
//!
//! The document is looked up where each restorable range begins, and the clients' writes to it are
//! then applied one by one. Where DDL puts another collection under the name, it is looked up again.

use std::collections::VecDeque;

use bson::RawDocumentBuf;
use derive_setters::Setters;
use futures::stream::{self, BoxStream, StreamExt};
use serde::{Deserialize, Serialize};
use tidemark_model::sort::{Cursor, Sorter};
use tidemark_model::text::literal_pattern;
use tidemark_model::{Context, Error, Layout, Moment, Namespace, Point, Result, Selection, order, raw};
use tidemark_oplog::apply_update;
use tidemark_storage::{Plan, Repository, Timeline, Wanted};

use crate::log::{self, ChangeKind, Found, LogOptions, Sink, UnsafePoints};
use crate::state::State;
use crate::state::entries::{self, blocking};
use crate::{ids, values};

/// Which document's versions are listed.
#[derive(Clone, Debug, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct HistoryOptions {
    /// The name of its collection.
    pub namespace: Namespace,
    /// Its `_id`: Extended JSON, a bare word, or `ObjectId("…")` or `UUID("…")`.
    pub id: String,
    /// Begin with the version that it had just before this point.
    pub since: Option<Moment>,
    /// The last point that counts.
    pub until: Option<Moment>,
    /// The name of the deployment, where the repository holds several.
    pub deployment: Option<String>,
}

impl HistoryOptions {
    /// For all the time that can be restored.
    pub fn new(namespace: Namespace, id: impl Into<String>) -> Self {
        Self { namespace, id: id.into(), since: None, until: None, deployment: None }
    }
}

/// What a document was from one point on.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Version {
    /// The first restorable point that has it.
    pub point: Point,
    /// What made it. `None` if that happened before a restorable range began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<ChangeKind>,
    /// For [`ChangeKind::Ddl`]: the server's name for the command, such as `drop`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The id of the client's session, where the oplog has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// The number of the transaction or the retryable write within that session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<i64>,
    /// `None` while it was deleted. In JSON, relaxed Extended JSON.
    #[serde(serialize_with = "values::serialize")]
    pub document: Option<RawDocumentBuf>,
}

/// Oldest first, from the first point at which the document existed.
pub async fn versions(
    repository: &Repository,
    options: &HistoryOptions,
    context: &Context,
) -> Result<BoxStream<'static, Result<Version>>> {
    let reader = context.interruptible(Box::pin(Reader::open(repository, options, context))).await?;
    let next = |mut reader: Reader| async move {
        let context = reader.context.clone();
        let version = context.interruptible(Box::pin(reader.next())).await?;
        Ok::<_, Error>(version.map(|version| (version, reader)))
    };
    Ok(stream::try_unfold(reader, next).boxed())
}

/// Sorts writes by point, as the log does.
struct Writes(Sorter);

impl Sink for Writes {
    const WANTS_DETAILS: bool = true;
    const WANTS_WRITES: bool = true;

    fn take(&mut self, found: &Found) -> Result<()> {
        self.0.take(found)
    }
}

struct Reader {
    repository: Repository,
    timeline: Timeline,
    context: Context,
    namespace: Namespace,
    selection: Selection,
    deployment: String,
    is_sharded: bool,
    ids: Vec<RawDocumentBuf>,
    until: Point,
    /// The states that no saved oplog leads to.
    starts: VecDeque<(Point, Wanted)>,
    writes: Cursor,
    upcoming: Option<Found>,
    unsafe_points: UnsafePoints,
    /// The documents with the `_id`. An update of the shard key can make two, within one point.
    live: Vec<RawDocumentBuf>,
    /// The last lookup includes all writes up to this point.
    known_through: Point,
    last_given: Option<RawDocumentBuf>,
    is_name_known: bool,
}

impl Reader {
    async fn open(repository: &Repository, options: &HistoryOptions, context: &Context) -> Result<Self> {
        let namespace = options.namespace.logical();
        if namespace.database().is_empty() || namespace.collection().is_empty() {
            return Err(Error::usage(format!("{} does not name a collection", namespace.as_argument()))
                .with_hint("write DATABASE.COLLECTION"));
        }
        let ids = ids::parse(&options.id)?;
        let selection = Selection::new(&[literal_pattern(&namespace.to_string())], &[])?;
        let filter = LogOptions {
            selection: selection.clone(),
            id: Some(options.id.clone()),
            since: options.since,
            until: options.until,
            deployment: options.deployment.clone(),
            ..LogOptions::default()
        };
        let timeline = repository.timeline().await?;
        let stretches = log::stretches(&timeline, &filter, context)?;
        let plan = match stretches.first() {
            Some((_, plan)) => plan.clone(),
            None => {
                timeline.plan(&Wanted::new(None, options.until).of(options.deployment.clone()), &selection)?
            }
        };
        let until = options.until.and_then(Moment::point).unwrap_or(Point::MAX);
        let since = options.since.map_or(Point::MIN, |since| since.point().unwrap_or(Point::MAX));
        let starts = starts(&timeline, &plan, &stretches, &namespace, since..=until);

        let is_name_known = !stretches.is_empty();
        let sorting = context.budget().part(1, 4);
        let sink = Writes(Sorter::new(&entries::scratch(repository, context)?, sorting.bytes()));
        let (Writes(sorter), unsafe_points) =
            log::scan(repository, &filter, stretches, sink, context).await?;
        let mut reader = Self {
            repository: repository.clone(),
            timeline,
            context: context.clone(),
            namespace,
            selection,
            is_sharded: plan.base.layout == Layout::Sharded,
            deployment: plan.deployment,
            ids,
            until,
            starts,
            writes: blocking(move || sorter.finish()?.read(0)).await?,
            upcoming: None,
            unsafe_points,
            live: Vec::new(),
            known_through: Point::MIN,
            last_given: None,
            is_name_known,
        };
        reader.take_write()?;
        Ok(reader)
    }

    fn take_write(&mut self) -> Result<Option<Found>> {
        let next = self.writes.record()?.map(|(_, found)| bson::deserialize_from_slice(found)).transpose()?;
        self.writes.advance()?;
        Ok(std::mem::replace(&mut self.upcoming, next))
    }

    async fn next(&mut self) -> Result<Option<Version>> {
        loop {
            let upcoming = self.upcoming.as_ref().map(|found| found.point);
            let start = self.starts.pop_front_if(|(start, _)| upcoming.is_none_or(|point| *start < point));
            let (point, cause) = match (start, upcoming) {
                (Some((point, wanted)), _) => {
                    self.look_up(&wanted).await?;
                    (point, None)
                }
                (None, Some(point)) => match self.advance_to(point).await? {
                    Some((point, cause)) => (point, Some(cause)),
                    None => continue,
                },
                (None, None) if self.is_name_known => return Ok(None),
                (None, None) => return self.selection.require_matches([]).map(|()| None),
            };
            if self.live.len() > 1 {
                let name = &self.namespace;
                return Err(Error::refused(format!("at {point}, {} documents of {name} have this _id", self.live.len()))
                    .with_hint("write the _id as Extended JSON. If shards repeat it, `tidemark diff --documents` shows each"));
            }
            if self.live.first() != self.last_given.as_ref() {
                return Ok(Some(self.version(point, cause)));
            }
        }
    }

    fn version(&mut self, point: Point, cause: Option<Found>) -> Version {
        let document = self.live.first().cloned();
        let previous = std::mem::replace(&mut self.last_given, document.clone());
        let op = cause.as_ref().map(|cause| match (cause.kind, previous, &document) {
            (ChangeKind::Ddl, ..) => ChangeKind::Ddl,
            (_, None, _) => ChangeKind::Insert,
            (.., None) => ChangeKind::Delete,
            _ => ChangeKind::Update,
        });
        let (command, session) = cause.map(|cause| (cause.command, cause.session)).unwrap_or_default();
        let (session, transaction) = session.unzip();
        Version { point, op, command, session, transaction, document }
    }

    /// Applies all that became visible at `point`. Returns the point that is reached, and the last cause.
    async fn advance_to(&mut self, point: Point) -> Result<Option<(Point, Found)>> {
        let (mut cause, mut is_known) = (None, true);
        while self.upcoming.as_ref().is_some_and(|found| found.point == point) {
            let Some(found) = self.take_write()?.filter(|_| point > self.known_through) else { continue };
            match found.command.as_deref() {
                None if found.namespace == self.namespace.to_string() => is_known &= self.apply(&found)?,
                // A shard also drops a collection that has moved to another.
                Some("drop" | "emptycapped" | "renameCollection") => is_known = false,
                _ => continue,
            }
            cause = Some(found);
        }
        let Some(cause) = cause else { return Ok(None) };
        if is_known {
            return Ok(Some((point, cause)));
        }
        let Some(point) = self.unsafe_points.leave(point).filter(|&point| point <= self.until) else {
            self.known_through = Point::MAX;
            return Ok(None);
        };
        self.look_up(&Wanted::at(point).of(Some(self.deployment.clone()))).await?;
        Ok(Some((point, cause)))
    }

    /// False if it cannot tell which document the write is to.
    fn apply(&mut self, found: &Found) -> Result<bool> {
        let (Some(object), Some(target)) = (found.write.first(), found.write.last()) else {
            return Ok(false);
        };
        let mut chosen = self.matching(0..self.live.len(), &found.id)?;
        if chosen.len() > 1 && found.kind != ChangeKind::Insert {
            chosen = self.matching(chosen, target)?;
        }
        match (found.kind, &chosen[..]) {
            (ChangeKind::Insert, &[position]) if !self.is_sharded => self.live[position] = object.clone(),
            (ChangeKind::Insert, _) => self.live.push(object.clone()),
            (ChangeKind::Delete, &[position]) => drop(self.live.remove(position)),
            (ChangeKind::Update, &[position]) if raw::field(object.as_bytes(), "_id")?.is_some() => {
                self.live[position] = object.clone();
            }
            (ChangeKind::Update, &[position]) => {
                let mut updated = Vec::new();
                apply_update(self.live[position].as_bytes(), object.as_bytes(), &mut updated)?;
                self.live[position] = RawDocumentBuf::from_bytes(updated)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Those of the live documents at `positions` that have every value of `target`.
    fn matching(
        &self,
        positions: impl IntoIterator<Item = usize>,
        target: &RawDocumentBuf,
    ) -> Result<Vec<usize>> {
        let mut matching = Vec::new();
        for position in positions {
            let mut is_match = true;
            for part in raw::elements(target.as_bytes()) {
                let part = part?;
                let value = raw::path(self.live[position].as_bytes(), &String::from_utf8_lossy(part.name))?;
                is_match &= order::compare(part, value.unwrap_or(raw::Element::NULL))?.is_eq();
            }
            matching.extend(is_match.then_some(position));
        }
        Ok(matching)
    }

    async fn look_up(&mut self, wanted: &Wanted) -> Result<()> {
        let state = State::open_marked(
            &self.repository,
            &self.timeline,
            wanted,
            None,
            &self.selection,
            &self.context,
        )
        .await?;
        self.known_through = state.point().unwrap_or(Point::MIN);
        self.live.clear();
        let found = state
            .collections()
            .iter()
            .position(|collection| collection.spec.namespace.logical() == self.namespace);
        let Some(index) = found else { return Ok(()) };
        self.is_name_known = true;
        for holder in &self.ids {
            if let Some(id) = raw::field(holder.as_bytes(), "_id")? {
                self.live.extend(state.lookup(index, id, self.context.budget().part(1, 2)).await?);
            }
        }
        Ok(())
    }
}

/// Where each run of stretches begins, and the backups that lie in none, by point.
fn starts(
    timeline: &Timeline,
    plan: &Plan,
    stretches: &[(Point, Plan)],
    namespace: &Namespace,
    wanted: std::ops::RangeInclusive<Point>,
) -> VecDeque<(Point, Wanted)> {
    let mut starts = Vec::new();
    let mut reached = None;
    for (after, plan) in stretches {
        if reached != Some(*after) {
            starts.push((*after, plan.wanted_at(*after)));
        }
        reached = plan.point;
    }
    let is_searched =
        |point: Point| stretches.iter().any(|(after, plan)| *after <= point && Some(point) <= plan.point);
    for backup in timeline.backups_of(&plan.base.group.deployment) {
        if let Some(point) = backup.point.filter(|&point| wanted.contains(&point) && !is_searched(point))
            && backup.group.selection.contains(namespace)
            && timeline.backup(&backup.id).is_ok()
        {
            starts.push((point, Wanted::new(Some(backup.id.clone()), None)));
        }
    }
    // If the wanted time lies after the last backup and has no oplog, use that backup's version.
    if starts.is_empty() {
        starts.extend(plan.point.map(|point| (point, plan.wanted_at(point))));
    }
    starts.sort_by_key(|(point, _)| *point);
    starts.into()
}
