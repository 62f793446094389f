//! The users and roles of a state.

use futures::TryStreamExt;
use tidemark_model::{Account, Context, Error, Purpose, Result, Selection};

use crate::state::State;

/// Every user and role of `state`.
pub async fn read(state: &State, context: &Context) -> Result<Vec<Account>> {
    let mut accounts = Vec::new();
    for (index, collection) in state.collections().iter().enumerate() {
        if collection.spec.purpose() != Purpose::Auth {
            continue;
        }
        let mut batches = state.read(index, context.budget().part(1, 4));
        while let Some(batch) = batches.try_next().await? {
            for document in batch.documents() {
                accounts.push(Account::new(&collection.spec.namespace, document)?);
            }
        }
    }
    Ok(accounts)
}

/// The users and roles of the databases that `selection` touches. Refuses if there are none, and adds the
/// roles that they hold elsewhere to `omissions`.
pub async fn selected(
    state: &State,
    selection: &Selection,
    omissions: &mut Vec<String>,
    context: &Context,
) -> Result<Vec<Account>> {
    let all = read(state, context).await?.into_iter();
    let (chosen, others): (Vec<_>, Vec<_>) =
        all.partition(|account| selection.touches_database(account.database()));
    if chosen.is_empty() {
        let scope = if others.is_empty() { "" } else { " of the selected databases" };
        return Err(Error::refused(format!("the backup holds no users or roles{scope}"))
            .with_hint("leave out --users; only a backup that includes the database admin holds them"));
    }
    for role in &others {
        if let Some(holder) = chosen.iter().find(|account| account.holds(role)) {
            omissions.push(format!("the {role}, which the {holder} holds: its database is not selected"));
        }
    }
    Ok(chosen)
}
