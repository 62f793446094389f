//! What the logged-in user may do, known before the first write.

use bson::RawDocumentBuf;
use tidemark_model::{Error, Namespace, Result, raw};

use super::Target;
use crate::Connection;

/// The user's privileges; `None` where nobody is logged in and the server alone can tell.
pub struct Rights(Option<Vec<RawDocumentBuf>>);

impl Target {
    pub async fn rights(&self) -> Result<Rights> {
        Rights::of(&self.connection).await
    }
}

impl Rights {
    pub async fn of(connection: &Connection) -> Result<Self> {
        connection.backoff().retry(|| connection.privileges()).await.map(Self)
    }

    /// Refuses unless the user has `action` on `namespace`.
    pub fn require(&self, action: &str, namespace: &Namespace) -> Result<()> {
        let grants = |privilege: &RawDocumentBuf| {
            let actions = privilege.get_array("actions").map_or(&[][..], |actions| actions.as_bytes());
            covers(privilege, namespace)
                && raw::elements(actions)
                    .flatten()
                    .any(|has| has.as_str().is_some_and(|has| has == action || has == "anyAction"))
        };
        if self.0.as_ref().is_none_or(|privileges| privileges.iter().any(grants)) {
            return Ok(());
        }
        Err(Error::refused(format!("the user lacks the action {action} on {}", namespace.logical()))
            .with_hint(r#"grant the role: db.getSiblingDB("admin").grantRolesToUser("USER", ["restore"])"#))
    }
}

fn covers(privilege: &RawDocumentBuf, namespace: &Namespace) -> bool {
    let Ok(resource) = privilege.get_document("resource") else { return false };
    let logical = namespace.logical();
    let matches = |field, name| resource.get_str(field).is_ok_and(|given| given.is_empty() || given == name);
    let in_database = resource.get_str("db").is_err() || matches("db", namespace.database());
    // An empty name stands for every collection but the server's own.
    let by_name = match resource.get_str("collection") {
        Ok("") => !logical.collection().starts_with("system."),
        given => given.is_ok_and(|given| given == namespace.collection() || given == logical.collection()),
    };
    let as_buckets = namespace.is_buckets() && matches("system_buckets", logical.collection());
    resource.get_bool("anyResource").unwrap_or(false) || (in_database && (by_name || as_buckets))
}
