//! The first load of a standby, and its promotion.

use std::collections::HashSet;

use tidemark_cluster::Rights;
use tidemark_history::masking::{Rules, new_salt};
use tidemark_history::state::State;
use tidemark_model::{Definition, Error, ErrorKind, Layout, Moment, Result, Version};
use tidemark_storage::{Consistency, Manifest, Timeline, Wanted};

use super::StandbyReport;
use super::catalog::{Kept, specs_of};
use super::edits::alteration_to;
use super::next_point::limit;
use super::position::{Position, Stage, fingerprint};
use super::setting::Setting;
use crate::in_place::{Expiries, ExpiryNotes};
use crate::restore::{Restore, RestoreOptions};

/// The state that a new standby starts from. `None` while no backup is as old as its delay.
pub(super) fn first_state(setting: &Setting<'_>, timeline: &Timeline) -> Result<Option<Wanted>> {
    let options = setting.options;
    let latest = Wanted::default().of(options.deployment.clone());
    let Some(limit) = limit(options) else { return Ok(Some(latest)) };
    let at_limit = Wanted { to: options.to.or(Some(Moment::At(limit))), ..latest.clone() };
    let newest = timeline.plan(&latest, &options.selection).ok().and_then(|plan| plan.point);
    let must_be_exact = options.is_once() && options.to.is_some();
    if newest.is_some_and(|newest| newest <= limit) && !must_be_exact {
        return Ok(Some(latest));
    }
    match timeline.plan(&at_limit, &options.selection) {
        Err(_) if options.delay.is_some() && !options.is_once() && newest.is_some() => Ok(None),
        planned => planned.map(|_| Some(at_limit)),
    }
}

/// A first load that has passed every check.
pub(super) struct FirstLoad {
    pub position: Position,
    state: State,
    restore: Restore,
}

impl FirstLoad {
    pub async fn plan(setting: &Setting<'_>, wanted: Wanted) -> Result<Self> {
        let Setting { repository, options, context, target, .. } = setting;
        let state = State::open(repository, wanted, &options.selection, context).await?;
        check_source(state.manifest())?;
        let position = Position {
            stage: Stage::Loading,
            options: fingerprint(options)?,
            salt: new_salt()?,
            deployment: state.manifest().group.deployment.clone(),
            backup: state.manifest().id.clone(),
            point: state.point().unwrap_or_default(),
            next: None,
            reloading: Vec::new(),
            needed_after: Vec::new(),
            checked: Vec::new(),
            catalog: String::new(),
            failure: None,
        };
        let is_not_empty = |error: &Error| error.to_string().starts_with("the target is not empty");
        let hint = "a standby starts on an empty target; --include and --rename can keep it apart from other collections";
        let restore = setting.plan_restore(&state, &options.for_restore(), &position.salt, None).await;
        let restore =
            restore.map_err(|error| if is_not_empty(&error) { error.with_hint(hint) } else { error })?;
        if let Some(name) = restore.report().target_only.iter().find(|name| options.selection.contains(name))
        {
            return Err(Error::refused(format!("the target is not empty: it has {name}")).with_hint(hint));
        }
        let rights = Rights::of(target.connection()).await?;
        for kept in
            Kept::all(specs_of(&state).filter(|spec| !spec.is_view()).cloned().collect(), &options.renames)?
        {
            for action in ["find", "update", "remove"] {
                target.require_on_documents(&rights, action, &kept.target.namespace)?;
            }
        }
        Ok(Self { position, state, restore })
    }

    /// Goes on with a load that was cut off. The collections are the standby's own, so it may drop them.
    pub async fn plan_again(setting: &Setting<'_>, position: Position) -> Result<Self> {
        let Setting { repository, options, context, .. } = setting;
        let wanted = Wanted::new(Some(position.backup.clone()), Some(Moment::At(position.point)));
        let state = State::open(repository, wanted, &options.selection, context).await?;
        let anew = RestoreOptions {
            drop: true,
            backup: Some(position.backup.clone()),
            to: Some(Moment::At(position.point)),
            ..options.for_restore()
        };
        let resumed = RestoreOptions { resume: true, ..anew.clone() };
        let restore = match setting.plan_restore(&state, &resumed, &position.salt, None).await {
            // Its progress may not have been saved.
            Err(error) if error.kind() == ErrorKind::Refused => {
                setting.plan_restore(&state, &anew, &position.salt, None).await?
            }
            planned => planned?,
        };
        Ok(Self { position, state, restore })
    }

    pub async fn run(self, setting: &Setting<'_>, report: &mut StandbyReport) -> Result<Position> {
        let Self { mut position, state, restore } = self;
        position.save(&setting.control).await?;
        let omissions = setting.run_restore(restore, report).await?;
        let is_about_expiry = |omission: &String| omission.ends_with("it is held off as asked");
        report.omissions.extend(omissions.into_iter().filter(|omission| !is_about_expiry(omission)));
        position.stage = Stage::Following;
        position.checked = setting.oplogs.ends().await?;
        position.save_with_catalog(&setting.control, specs_of(&state).cloned().collect()).await?;
        Ok(position)
    }
}

fn check_source(manifest: &Manifest) -> Result<()> {
    if manifest.consistency != Consistency::Oplog {
        return Err(Error::refused(format!("no oplog can follow the backup {}", manifest.id))
            .with_hint("back up a replica set or a sharded cluster with a user who may read the oplog"));
    }
    // Older shards log writes to orphans just as they log any other write.
    if manifest.layout == Layout::Sharded && Version::parse(&manifest.server_version) < Version::new(6, 0, 0)
    {
        return Err(Error::refused(
            "a standby of a sharded cluster needs MongoDB 6.0 or later on the source",
        ));
    }
    Ok(())
}

/// Can be repeated until it has succeeded.
pub(super) async fn promote(
    setting: &Setting<'_>,
    position: &mut Position,
    catalog: &[Kept],
    wanted: Wanted,
    report: &mut StandbyReport,
) -> Result<()> {
    let Setting { repository, target, control, options, context, .. } = setting;
    let mut users = None;
    if options.users {
        let state = State::open_unchecked(repository, &wanted, &options.selection, context).await?;
        let only_users = RestoreOptions { users: true, drop: true, ..options.for_restore() };
        users = Some(setting.plan_restore(&state, &only_users, &position.salt, Some(HashSet::new())).await?);
    }
    position.stage = Stage::Promoting;
    position.save(control).await?;
    let rules = Rules::new(None, &options.masking, repository, &position.salt)?;
    let mut notes = ExpiryNotes::default();
    for kept in catalog {
        let mut wanted = Definition::new(&kept.target)?;
        // Any other expiry deletes only what the source's would.
        let mut masked = Expiries::new(&kept.without_expiry()?, &wanted);
        masked.added.retain(|expiry| rules.changes(&kept.source, &expiry.path));
        if !masked.added.is_empty() {
            masked.observe_live(target, &kept.target.namespace).await?;
            let (now, server) = (target.clock().await?, target.connection().version());
            notes.hold(masked.added.iter(), &mut wanted, None, Some(now), server)?;
        }
        if wanted.expiry.is_none() && wanted.indexes.iter().all(|index| index.expiry().is_none()) {
            continue;
        }
        if target.connection().version() >= Version::new(5, 1, 0) {
            for (index, seconds) in wanted.indexes.iter().filter_map(|index| Some((index, index.expiry()?))) {
                target.add_index_expiry(&wanted.namespace, &index.name, seconds).await?;
            }
        }
        let name = kept.target.namespace.logical();
        let alteration = alteration_to(target, &wanted).await?;
        let alteration =
            alteration.ok_or_else(|| Error::failed(format!("{name} is missing on the target")))?;
        target.begin_alteration(&alteration).await?;
        target.finish_alteration(&alteration).await?;
    }
    report.omissions.extend(notes.omissions);
    if let Some(users) = users {
        let omissions = setting.run_restore(users, report).await?;
        report.omissions.extend(omissions);
    }
    position.stage = Stage::Promoted;
    position.save(control).await
}
