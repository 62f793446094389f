//! SIGINT and SIGTERM: the first gives the command a limited time to clean up.

use std::io::Write;
use std::time::Duration;

use tidemark::{Context, ErrorKind};
use tokio::signal::unix::{SignalKind, signal};

use crate::session::status_of;

/// Longer than an agent takes to hand its locks over.
const TIDY_LIMIT: Duration = Duration::from_secs(10);
const LAST_WORDS_LIMIT: Duration = Duration::from_millis(200);

/// Cancels `context` at the first signal. Ends the process at the second, or when tidying up is stuck.
///
/// It has a thread of its own, since a full pipe or a frozen mount can block all of the runtime's.
pub fn watch(context: Context) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut interrupt, mut terminate) = {
        let _inside = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    let watch = async move {
        let mut next = async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
        next().await;
        context.cancel();
        if tokio::time::timeout(TIDY_LIMIT, next()).await.is_err() {
            // Stderr may be the pipe that is full.
            let say = || {
                writeln!(
                    std::io::stderr(),
                    "error: interrupted, and tidying up did not end in {TIDY_LIMIT:?}"
                )
            };
            let _ = tokio::time::timeout(LAST_WORDS_LIMIT, tokio::task::spawn_blocking(say)).await;
        }
        std::process::exit(status_of(ErrorKind::Interrupted).into())
    };
    std::thread::Builder::new().name("signals".into()).spawn(move || runtime.block_on(watch)).map(drop)
}
