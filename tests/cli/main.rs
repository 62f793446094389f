//! The command line itself: help, mistakes, the config file and the guide.

mod config;
mod guide;
mod locations;
mod notify;
mod passwords;
mod usage;

fn cli() -> tidemark_testbed::Cli {
    tidemark_testbed::Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

/// Writes a dump of one empty collection, whose import creates a repository with no server.
fn with_dump(cli: tidemark_testbed::Cli) -> tidemark_testbed::Cli {
    let database = cli.folder().join("dump/shop");
    std::fs::create_dir_all(&database).unwrap();
    std::fs::write(database.join("orders.bson"), "").unwrap();
    cli
}
