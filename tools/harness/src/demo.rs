//! A tour of the product on throw-away servers.

use bson::doc;
use serde_json::Value;
use tidemark_testbed::{Cli, Deployment, assert_same_at, documents, format_point, parse_point, traffic};

use crate::{Common, datasets::Dataset};

/// The share of the `orders` benchmark that is loaded: 40,000 documents.
const ORDERS_SHARE: f64 = 0.02;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
}

pub async fn run(Args { common }: Args) {
    let cli = Cli::new(common.tidemark);
    println!("Starting two throw-away replica sets, and loading a shop and a bank into the first");
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::replica_set(1));
    Dataset::Orders.load(&source, ORDERS_SHARE * common.scale).await;
    traffic::prepare(&source).await;

    println!("\n1. Back up while transactions and updates go on");
    let writes = traffic::start(&source, &[traffic::Kind::Transfers, traffic::Kind::Edits]);
    writes.advance(5).await;
    let backup = show(&cli, &["backup", "--uri", source.uri()]).await;
    let megabytes = |field: &str| backup[field].as_f64().unwrap() / 1e6;
    println!(
        "   {} documents, {:.1} MB, stored in {:.1} MB",
        backup["documents"],
        megabytes("bytes"),
        megabytes("stored_bytes")
    );
    writes.advance(50).await;
    writes.stop().await;

    println!("\n2. Restore into the second replica set");
    let id = backup["id"].as_str().unwrap();
    let restore = show(&cli, &["restore", "--uri", target.uri(), "--backup", id]).await;
    println!("   {} documents, with their indexes", restore["documents"]);
    let point = parse_point(&backup["point"]);
    assert_same_at(&source, &target, point).await;
    println!("   Every document equals, byte for byte, the source's own snapshot at {}", format_point(point));

    recover(&cli, &source).await;
    undo(&cli, &source).await;
    println!("\nThis was a tour, not a race: `tools/bench orders` builds the optimised binary and times it");
}

async fn recover(cli: &Cli, source: &Deployment) {
    println!("\n3. Delete every account by accident, then find the moment before and bring them back");
    let accounts = documents(source, "bank.accounts", None).await;
    source.run("bank", doc! { "delete": "accounts", "deletes": [{ "q": {}, "limit": 0 }] }).await;
    show(cli, &["follow", "--once", "--uri", source.uri()]).await;
    let log = show(cli, &["log", "--include", "bank.accounts", "--op", "delete"]).await;
    let before = log[0]["before"].as_str().unwrap();
    println!("   The last point before the first delete is {before}");
    show(cli, &["restore", "--uri", source.uri(), "--to", before, "--include", "bank.accounts"]).await;

    let [mut was, mut is] = [accounts, documents(source, "bank.accounts", None).await];
    for side in [&mut was, &mut is] {
        side.sort_by_key(|account| account.get_i32("_id").unwrap());
    }
    assert!(was == is, "the accounts differ from those that were deleted");
    println!("   All {} accounts are back, with the transfers made after the backup", is.len());
}

async fn undo(cli: &Cli, source: &Deployment) {
    println!(
        "\n4. Cancel the paid orders of many customers by accident, then see what changed and take it back"
    );
    let count = async |filter| {
        source.run("shop", doc! { "count": "orders", "query": filter }).await.get_i32("n").unwrap()
    };
    let update = async |filter, change| {
        let update = doc! { "q": filter, "u": change, "multi": true };
        source.run("shop", doc! { "update": "orders", "updates": [update] }).await;
    };
    let paid = count(doc! { "status": "paid" }).await;
    update(
        doc! { "status": "paid", "customer": { "$lt": 20_000 } },
        doc! { "$set": { "status": "cancelled" } },
    )
    .await;
    println!("   The application goes on, and writes to the same orders");
    update(doc! { "status": "cancelled" }, doc! { "$set": { "reminded": true } }).await;
    let cancelled = count(doc! { "status": "cancelled" }).await;

    show(cli, &["follow", "--once", "--uri", source.uri()]).await;
    let log = show(cli, &["log", "--include", "shop.orders", "--op", "update", "--field", "status"]).await;
    let log = log.as_array().unwrap();
    let (before, after) = (log[0]["before"].as_str().unwrap(), log[log.len() - 1]["point"].as_str().unwrap());
    println!("   {} writes changed that field, after {before} and up to {after}", log.len());
    show_text(cli, &["diff", before, after]).await;
    show_text(cli, &["undo", "--uri", source.uri(), "--between", before, after, "--yes"]).await;

    assert_eq!(count(doc! { "status": "paid" }).await, paid, "the paid orders");
    assert_eq!(count(doc! { "status": "paid", "reminded": true }).await, cancelled, "the later writes");
    println!("   All {cancelled} orders are paid again, and each still has the application's later write");
}

fn print_command(arguments: &[&str]) {
    let quoted =
        arguments.iter().map(|&word| if word.contains('?') { format!("'{word}'") } else { word.into() });
    println!("   $ tidemark {}", quoted.collect::<Vec<_>>().join(" "));
}

/// Prints the command and what it says.
async fn show_text(cli: &Cli, arguments: &[&str]) {
    print_command(arguments);
    cli.text(arguments).await.lines().for_each(|line| println!("     {line}"));
}

/// Prints the command, runs it, and returns its report.
async fn show(cli: &Cli, arguments: &[&str]) -> Value {
    print_command(arguments);
    cli.json(arguments).await
}
