//! Replaces staging's collections with the latest backup of production, with each `email` masked.
//!
//! Usage: `masked_staging_copy REPOSITORY STAGING_URI`

use std::hash::{BuildHasher, RandomState};

use tidemark::bson::{RawBsonRef, RawDocument, RawDocumentBuf};
use tidemark::{Context, Deployment, OpenOptions, Repository, RestoreOptions, Transform, Transformed};

/// Equal addresses get equal masks, so that joins and unique indexes still work.
fn mask(document: &RawDocument, secret: &RandomState) -> tidemark::Result<Transformed> {
    if document.get("email")?.is_none() {
        return Ok(Transformed::Keep);
    }
    let mut masked = RawDocumentBuf::new();
    for field in document {
        match field? {
            (name, RawBsonRef::String(address)) if name == "email" => {
                masked.append(name, format!("{:016x}@example.com", secret.hash_one(address)));
            }
            (name, value) => masked.append(name, value),
        }
    }
    Ok(Transformed::Replace(masked))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, location, staging] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: masked_staging_copy REPOSITORY STAGING_URI".into());
    };
    let repository = Repository::open(location, &OpenOptions::default()).await?;
    let secret = RandomState::new();
    let transform = Transform::new(move |_collection, document| mask(document, &secret));
    let options = RestoreOptions::default().with_drop(true).with_transform(transform);
    let report =
        repository.restore(&Deployment::connect(staging).await?, &options, &Context::default()).await?;
    println!("copied {} documents", report.documents);
    Ok(())
}
