//! Matches a live deployment to one of the deployments that the repository knows.

use std::time::Duration;

use async_trait::async_trait;
use tidemark_cluster::{Identity, Source, SourceSet};
use tidemark_model::{Context, Descent, ErrorKind, KnownEntry, Layout, Result};
use tidemark_storage::{Enrolled, Oplogs, Recognition, Repository, Server, Timeline};

/// How long work that does not need the oplog waits for the check of the oplog's history.
const ASKING_LIMIT: Duration = Duration::from_secs(5);

/// The replica sets whose oplogs are checked against the repository's.
pub struct Asked {
    sets: Vec<SourceSet>,
    /// Whether the work saves their oplog, and so must have an answer.
    is_needed: bool,
}

impl Asked {
    pub fn for_oplog(sets: &[SourceSet]) -> Self {
        Self { sets: sets.to_vec(), is_needed: true }
    }

    /// Checks only the replica set that the URI itself reaches, and tolerates getting no answer.
    pub fn if_possible(source: &Source) -> Self {
        let is_set = source.connection().layout() == Layout::ReplicaSet;
        Self { sets: Vec::from_iter(is_set.then(|| source.whole())), is_needed: false }
    }
}

#[async_trait]
impl Oplogs for Asked {
    fn sets(&self) -> Vec<String> {
        self.sets.iter().map(|set| set.name.clone()).collect()
    }

    async fn descent(&self, name: &str, known: &KnownEntry) -> Result<Descent> {
        let Some(set) = self.sets.iter().find(|set| set.name == name) else { return Ok(Descent::Unknown) };
        if self.is_needed {
            return set.members.descent(known).await;
        }
        match tokio::time::timeout(ASKING_LIMIT, set.members.descent(known)).await {
            Ok(Err(error)) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unavailable) => {
                Ok(Descent::Unknown)
            }
            answer => answer.unwrap_or(Ok(Descent::Unknown)),
        }
    }
}

fn server(source: &Source, Identity { uuid, id_from_label, hosts, .. }: &Identity) -> Server {
    Server {
        uuid: uuid.clone(),
        id_from_label: id_from_label.clone(),
        label: source.connection().label().into(),
        hosts: hosts.clone(),
        is_standalone: source.connection().layout() == Layout::Standalone,
    }
}

/// The deployment that a writer stores under. Warns if it is a new fork, or new and unnamed beside others.
pub async fn enrol(
    repository: &Repository,
    source: &Source,
    asked: &Asked,
    name: Option<&str>,
    context: &Context,
) -> Result<(Enrolled, Identity)> {
    let identity = source.identity().await?;
    let enrolled = repository.enrol(&server(source, &identity), asked, name).await?;
    let Enrolled { deployment, is_new, timeline } = &enrolled;
    let own = &deployment.name;
    let advice = "A restore must name one with --deployment, until `tidemark deployment retire NAME` retires the other";
    let other = timeline.deployments().iter().find(|other| other.id != deployment.id && !other.retired);
    match (&deployment.forked_from, other) {
        (Some(parent), _) if *is_new => context.warn(format!(
            "this server began as a copy of {}, and has another history or other hosts, so it is stored as {own}. {advice}",
            timeline.name_of(parent)
        )),
        (None, Some(other)) if *is_new && !deployment.is_named => context.warn(format!(
            "this is another deployment than {}, so it is stored as {own}. {advice}",
            other.name
        )),
        _ => {}
    }
    Ok((enrolled, identity))
}

/// Warns if a run is stored under another name than it was given, or under a retired one.
pub fn warn_of_name(Enrolled { deployment, is_new, .. }: &Enrolled, name: Option<&str>, context: &Context) {
    let own = &deployment.name;
    if let Some(name) = name.filter(|name| name != own && !is_new) {
        context.warn(format!("the repository knows this deployment as {own}, not as {name}; `tidemark deployment rename` changes that"));
    }
    if deployment.retired {
        context.warn(format!("{own} is retired, and answers only by name; `tidemark deployment retire {own} --undo` changes that"));
    }
}

/// Finds which of the repository's deployments this is, without writing anything.
pub async fn recognise<'a>(
    repository: &Repository,
    timeline: &'a Timeline,
    source: &Source,
) -> Result<Recognition<'a>> {
    recognise_by(repository, timeline, source, &Asked::if_possible(source)).await
}

/// As [`recognise`], by the oplogs of the `asked` sets.
pub(crate) async fn recognise_by<'a>(
    repository: &Repository,
    timeline: &'a Timeline,
    source: &Source,
    asked: &Asked,
) -> Result<Recognition<'a>> {
    let server = server(source, &source.identity().await?);
    repository.recognise(timeline, &server, asked, None).await
}
