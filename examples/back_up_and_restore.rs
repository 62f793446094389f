//! Backs up one deployment, and restores it into another.
//!
//! Usage: `back_up_and_restore REPOSITORY SOURCE_URI TARGET_URI`

use tidemark::{BackupOptions, Context, Deployment, Event, OpenOptions, Repository, RestoreOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, location, source, target] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: back_up_and_restore REPOSITORY SOURCE_URI TARGET_URI".into());
    };
    let context = Context::default().with_listener(|event| match event {
        Event::Phase { name, .. } => eprintln!("{name}"),
        Event::Warning(text) => eprintln!("warning: {text}"),
        _ => {}
    });
    let repository = Repository::open(location, &OpenOptions::default().with_create(true)).await?;

    let backup =
        repository.backup(&Deployment::connect(source).await?, &BackupOptions::default(), &context).await?;
    println!("saved {} documents as {}", backup.documents, backup.id);

    let options = RestoreOptions::default().with_backup(backup.id);
    let restored = repository.restore(&Deployment::connect(target).await?, &options, &context).await?;
    println!("restored {} documents", restored.documents);
    Ok(())
}
