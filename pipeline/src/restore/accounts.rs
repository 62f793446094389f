//! Which users and roles a restore adds or updates.

use futures::TryStreamExt;
use tidemark_cluster::Rights;
use tidemark_cluster::target::{Account, Standing, Target};
use tidemark_model::{Context, Error, Purpose, Result, Selection};

use super::{RestoreOptions, RestoreReport};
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

/// Those of the databases that `selection` touches. Refuses if there are none, and adds the roles
/// that they hold elsewhere to `omissions`.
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

/// Returns the accounts to write, and puts the fate of each into `report`.
pub(super) async fn plan(
    state: &State,
    target: &Target,
    rights: &Rights,
    options: &RestoreOptions,
    report: &mut RestoreReport,
    context: &Context,
) -> Result<Vec<Account>> {
    let saved = selected(state, &options.selection, &mut report.omissions, context).await?;
    let layout = target.connection().layout();
    let standings = match target.standings(&saved).await {
        Ok(standings) => standings,
        Err(error) => {
            // A missing right is better named than the command that it failed.
            saved.iter().try_for_each(|account| account.require_rights(Standing::Absent, rights, layout))?;
            return Err(error);
        }
    };
    let in_use = target.are_in_use(&saved).await?;
    let others = target.other_users(&saved).await?.into_iter();
    report.accounts.target_only = others
        .filter(|(database, _)| options.selection.touches_database(database))
        .map(|(database, name)| format!("user {name}@{database}"))
        .collect();
    if options.renames != Default::default() {
        report
            .warnings
            .push("users and roles keep their databases and rights: --rename does not apply to them".into());
    }

    let mut accounts = Vec::new();
    for ((account, standing), is_in_use) in saved.into_iter().zip(standings).zip(in_use) {
        let name = account.to_string();
        let obstacle = match standing {
            Standing::Same => {
                report.accounts.kept.push(name);
                continue;
            }
            Standing::Absent => None,
            _ if is_in_use => Some("the restore runs with it"),
            _ if !options.drop => Some("only --drop updates it"),
            _ => None,
        };
        if let Some(why) = obstacle {
            report.omissions.push(format!("the backup's {name}: the target's differs, and {why}"));
            report.accounts.kept.push(name);
            continue;
        }
        account.require_rights(standing, rights, layout)?;
        if standing == Standing::Absent {
            report.accounts.added.push(name)
        } else {
            report.accounts.replaced.push(name)
        }
        accounts.push(account);
    }
    Ok(accounts)
}
