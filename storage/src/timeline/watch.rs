//! A timeline that is refreshed incrementally.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use tidemark_model::Result;

use super::Timeline;
use super::chain::Chain;
use crate::format::keys::{self, Key};
use crate::repository::{Listed, each};
use crate::segments::Track;
use crate::{Repository, SegmentRef};

/// With no new oplog, the catalog is listed this often.
const CATALOG_INTERVAL: Duration = Duration::from_secs(2);
/// How often everything is reread. Only that reveals a filled hole, or segments that a prune has merged.
const WHOLE_INTERVAL: Duration = Duration::from_secs(10 * 60);

pub struct TimelineWatch {
    repository: Repository,
    timeline: Timeline,
    /// The keys under `catalog/`, from before the timeline was read.
    catalog: Vec<Key>,
    catalog_listed: Instant,
    opened: Instant,
}

impl TimelineWatch {
    pub async fn open(repository: &Repository) -> Result<Self> {
        let catalog = catalog_keys(repository).await?;
        let timeline = repository.timeline().await?;
        let now = Instant::now();
        Ok(Self { repository: repository.clone(), timeline, catalog, catalog_listed: now, opened: now })
    }

    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    /// Adds the segments that follow the known ones of the deployment with this id. If the catalog
    /// has changed, all is read again.
    pub async fn refresh(&mut self, deployment: &str) -> Result<()> {
        let timeline = &self.timeline;
        let sets = timeline.backups_of(deployment).flat_map(|backup| &backup.sets);
        let sets: BTreeSet<&str> = sets.map(|set| set.name.as_str()).collect();
        let mut ends = Vec::new();
        for group in timeline.groups_of(deployment) {
            for track in sets.iter().map(|set| timeline.track(group, set)) {
                let known = timeline.chains.get(&track).into_iter().flat_map(|chain| &chain.segments);
                let newest =
                    known.max_by_key(|segment| (segment.span.after, segment.span.last, segment.span.settled));
                ends.push((newest.map(|segment| segment.key().to_string()), track));
            }
        }
        let repository = &self.repository;
        let found = each(ends, |(newest, track)| segments_after(repository, track, newest)).await?;
        let mut found = found.concat();
        found.retain(|segment| {
            !timeline.catalog.is_trimmed(&segment.track.group, segment.span.last.point)
                && !timeline.damaged.contains(segment)
        });
        // A break is written before its segment, so the catalog is listed after the segments.
        if !found.is_empty() || self.catalog_listed.elapsed() > CATALOG_INTERVAL {
            if self.opened.elapsed() > WHOLE_INTERVAL || catalog_keys(repository).await? != self.catalog {
                *self = Self::open(repository).await?;
                return Ok(());
            }
            self.catalog_listed = Instant::now();
        }
        for new in found.chunk_by(|a, b| a.track == b.track) {
            let known = self.timeline.chains.remove(&new[0].track).map(|chain| chain.segments);
            let all = known.into_iter().flatten().chain(new.iter().cloned()).collect();
            self.timeline.chains.insert(new[0].track.clone(), Chain::new(all));
        }
        Ok(())
    }
}

async fn catalog_keys(repository: &Repository) -> Result<Vec<Key>> {
    Ok(repository.list(keys::CATALOG).await?.into_iter().map(|object| object.key).collect())
}

async fn segments_after(
    repository: &Repository,
    track: Track,
    newest: Option<String>,
) -> Result<Vec<SegmentRef>> {
    let folder = track.folder();
    let listed: Vec<_> =
        repository.store.list_after(&folder, newest.as_deref().unwrap_or(&folder)).try_collect().await?;
    let segment = |info: crate::ObjectInfo| SegmentRef::of(&Listed { key: Key::parse(&info.key)?, info });
    Ok(listed.into_iter().filter_map(segment).collect())
}
