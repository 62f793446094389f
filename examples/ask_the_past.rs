//! Counts the orders in each status as they were at a past moment, with no server.
//!
//! Usage: `ask_the_past REPOSITORY "7d ago"`

use std::collections::BTreeMap;

use futures::TryStreamExt;
use tidemark::{Context, Namespace, OpenOptions, Repository, Selection, StateOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, location, moment] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: ask_the_past REPOSITORY POINT".into());
    };
    let repository = Repository::open(location, &OpenOptions::default()).await?;
    let options = StateOptions::default()
        .with_to(moment.parse()?)
        .with_selection(Selection::new(&["shop.orders"], &[])?);
    let state = repository.state(&options, &Context::default()).await?;

    let mut counts = BTreeMap::<String, u64>::new();
    let mut orders = state.documents(&Namespace::new("shop", "orders"))?;
    while let Some(order) = orders.try_next().await? {
        *counts.entry(order.get_str("status")?.to_owned()).or_default() += 1;
    }
    for (status, count) in counts {
        println!("{status}: {count}");
    }
    Ok(())
}
