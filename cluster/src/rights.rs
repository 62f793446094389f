//! What the logged-in user may do.

use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::{Error, Namespace, Result, raw};

use crate::Connection;

/// The user's privileges; `None` where nobody is logged in and the server alone can tell.
pub struct Rights(Option<Vec<RawDocumentBuf>>);

impl Rights {
    pub async fn of(connection: &Connection) -> Result<Self> {
        connection.backoff().retry(|| Self::ask(connection)).await
    }

    /// Fetches the privileges once, without retries.
    pub(crate) async fn ask(connection: &Connection) -> Result<Self> {
        let status =
            connection.command("admin", rawdoc! { "connectionStatus": 1, "showPrivileges": true }).await?;
        let info = status.get_document("authInfo")?;
        if info.get_array("authenticatedUsers")?.is_empty() {
            return Ok(Self(None));
        }
        let privileges = raw::elements(info.get_array("authenticatedUserPrivileges")?.as_bytes());
        privileges.map(|privilege| raw::to_owned(privilege?.value)).collect::<Result<_>>().map(Some).map(Self)
    }

    /// Whether the user has an `action` that applies to the whole server.
    pub(crate) fn include(&self, action: &str) -> bool {
        self.any(|privilege| grants(privilege, action))
    }

    fn any(&self, suffices: impl Fn(&RawDocumentBuf) -> bool) -> bool {
        self.0.as_ref().is_none_or(|privileges| privileges.iter().any(suffices))
    }

    /// Whether the user has `action` on `namespace`.
    pub fn allow(&self, action: &str, namespace: &Namespace) -> bool {
        self.any(|privilege| covers(privilege, namespace) && grants(privilege, action))
    }

    /// Refuses unless the user has `action` on `namespace`.
    pub fn require(&self, action: &str, namespace: &Namespace) -> Result<()> {
        self.require_if(self.allow(action, namespace), action, namespace)
    }

    /// As [`require`](Self::require), but a right on a time series does not cover its buckets.
    pub(crate) fn require_as_stored(&self, action: &str, namespace: &Namespace) -> Result<()> {
        let is_on_buckets = |privilege: &RawDocumentBuf| {
            let resource = |field| raw::path(privilege.as_bytes(), field).ok().flatten();
            resource("resource.collection").is_none_or(|name| name.as_str() == Some(namespace.collection()))
        };
        let suffices = |privilege: &RawDocumentBuf| {
            covers(privilege, namespace)
                && grants(privilege, action)
                && (!namespace.is_buckets() || is_on_buckets(privilege))
        };
        self.require_if(self.any(suffices), action, namespace)
    }

    fn require_if(&self, is_allowed: bool, action: &str, namespace: &Namespace) -> Result<()> {
        if is_allowed {
            return Ok(());
        }
        let part = if namespace.is_buckets() { "the buckets of " } else { "" };
        Err(Error::refused(format!("the user lacks the action {action} on {part}{}", namespace.logical()))
            .with_hint(r#"grant the role: db.getSiblingDB("admin").grantRolesToUser("USER", ["restore"])"#))
    }
}

fn grants(privilege: &RawDocumentBuf, action: &str) -> bool {
    let actions = privilege.get_array("actions").map_or(&[][..], |actions| actions.as_bytes());
    raw::elements(actions)
        .flatten()
        .any(|has| has.as_str().is_some_and(|has| has == action || has == "anyAction"))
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
