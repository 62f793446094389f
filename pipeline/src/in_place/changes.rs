//! Reads the changes of several collections side by side.

use futures::{StreamExt, TryStreamExt, stream};
use tidemark_history::accounts;
use tidemark_history::between::{Between, ChangeBatch};
use tidemark_history::state::State;
use tidemark_model::{Context, Error, ErrorKind, Namespace, Result, Selection};

/// Most changed collections are small, so their time goes into waiting for the store.
const COLLECTIONS_AT_ONCE: usize = 4;

/// Hands `take` each batch of the collections at `indexes` of `between`, with the position in `indexes`.
/// It uses a quarter of the memory.
pub(crate) async fn read_changes(
    between: &Between,
    indexes: Vec<usize>,
    context: &Context,
    mut take: impl FnMut(usize, &ChangeBatch) -> Result<()>,
) -> Result<()> {
    context.phase("finding the changes", 0);
    let at_once = indexes.len().clamp(1, COLLECTIONS_AT_ONCE);
    let budget = context.budget().part(1, 4);
    let between = between.clone();
    let read = move |(position, index): (usize, usize)| {
        between.read(index, budget.part(1, at_once)).map_ok(move |batch| (position, batch))
    };
    let mut batches =
        stream::iter(indexes.into_iter().enumerate()).map(read).flatten_unordered(at_once).boxed();
    let refusal = |error: Error| match error.kind() {
        ErrorKind::Failed => error.with_kind(ErrorKind::Refused).context("cannot read the changes"),
        _ => error,
    };
    while let Some((position, batch)) = batches.try_next().await.map_err(refusal)? {
        take(position, &batch).map_err(refusal)?;
        context.progress(batch.len() as u64, batch.bytes() as u64);
    }
    Ok(())
}

/// The omission of users and roles, if they are selected and differ.
pub(crate) async fn changed_accounts(
    between: &Between,
    selection: &Selection,
    context: &Context,
) -> Result<Option<String>> {
    if !selection.contains(&Namespace::new("admin", "system.users")) {
        return Ok(None);
    }
    let differ = sorted_accounts(between.before(), context).await?
        != sorted_accounts(between.after(), context).await?;
    Ok(differ.then(|| "the changes of users and roles: `tidemark restore --users` brings those back".into()))
}

async fn sorted_accounts(state: &State, context: &Context) -> Result<Vec<Vec<u8>>> {
    let accounts = accounts::read(state, context).await?;
    let mut documents: Vec<_> = accounts.into_iter().map(|account| account.document.into_bytes()).collect();
    documents.sort();
    Ok(documents)
}
