//! The comparison of a backup with a deployment, and the drill.

mod compare;
mod drill;

use tidemark::{Context, Deployment, ExportTarget, ImportSource, Repository};
use tidemark_testbed::Cli;

// A scheduler spawns these, and a future that is not `Send` fails only where it is spawned.
const _: () = {
    fn is_send(_: impl Send) {}
    let _ = |repository: &Repository, deployment: &Deployment, context: &Context| {
        is_send(repository.drill(None, &Default::default(), context));
        is_send(repository.compare(deployment, &Default::default(), context));
        is_send(repository.import(ImportSource::Path("dump".into()), &Default::default(), context));
        is_send(repository.export(ExportTarget::Path("dump".into()), &Default::default(), context));
    };
};

fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}
