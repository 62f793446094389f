//! Search and vector indexes, which a service beside the server builds.

use bson::oid::ObjectId;
use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use tidemark_model::{ErrorKind, Namespace, Result};

use super::Target;
use crate::code;

const INDEX_EXISTS: i32 = 68;

impl Target {
    /// The server's error message if it cannot make search indexes in `database`. This requests an index on a
    /// collection that does not exist: only a server with the search service gets far enough to notice that.
    pub async fn search_obstacle(&self, database: &str) -> Result<Option<String>> {
        let absent = Namespace::new(database, ObjectId::new().to_hex());
        let index = rawdoc! { "definition": { "mappings": { "dynamic": true } } };
        match self.create_search_index(&absent, &index).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            Err(error) if error.server_code() != Some(code::NAMESPACE_NOT_FOUND) => {
                Ok(Some(error.to_string()))
            }
            _ => Ok(None),
        }
    }

    /// Starts the build. Returns false if the target has another index of that name.
    pub async fn create_search_index(&self, namespace: &Namespace, index: &RawDocumentBuf) -> Result<bool> {
        let indexes = RawArrayBuf::from_iter([index.clone()]);
        // The command takes no write concern.
        let command = rawdoc! { "createSearchIndexes": namespace.logical().collection(), "indexes": indexes };
        match self.read(namespace.database(), command).await {
            Err(error) if error.server_code() == Some(INDEX_EXISTS) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }
}
