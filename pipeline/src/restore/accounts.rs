//! Which users and roles a restore adds or updates.

use tidemark_cluster::Rights;
use tidemark_cluster::target::{Standing, Target, require_account_rights};
use tidemark_history::accounts::selected;
use tidemark_history::state::State;
use tidemark_model::{Account, Context, Result};

use super::{RestoreOptions, RestoreReport};

/// Returns the accounts to write, and records in `report` what happens to each.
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
            // If a right is missing, report that instead of the failed command.
            saved
                .iter()
                .try_for_each(|account| require_account_rights(account, Standing::Absent, rights, layout))?;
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
        require_account_rights(&account, standing, rights, layout)?;
        if standing == Standing::Absent {
            report.accounts.added.push(name)
        } else {
            report.accounts.replaced.push(name)
        }
        accounts.push(account);
    }
    Ok(accounts)
}
