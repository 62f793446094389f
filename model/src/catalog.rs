//! Definitions of collections and views, kept as the server gave them.

use std::fmt::{self, Display};

use bson::RawDocumentBuf;
use serde::{Deserialize, Serialize};

use crate::raw::{self, Element};
use crate::{Error, Namespace, Purpose, Result};

/// Options that the server itself sets on the buckets of a time series.
pub const BUCKET_OPTIONS: &[&str] = &["clusteredIndex", "validationAction", "validationLevel", "validator"];

/// A collection's UUID. It survives a rename within a database, and nothing else reuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CollectionId(pub [u8; 16]);

impl CollectionId {
    /// Reads a BSON UUID, such as an oplog entry's `ui`.
    pub fn from_element(element: Element<'_>) -> Option<Self> {
        let bytes = element.value.get(5..).filter(|_| element.kind == raw::kind::BINARY)?;
        bytes.try_into().ok().map(Self)
    }

    pub fn to_binary(self) -> bson::Binary {
        bson::Uuid::from_bytes(self.0).into()
    }
}

impl Display for CollectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl From<CollectionId> for String {
    fn from(id: CollectionId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for CollectionId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        hex::FromHex::from_hex(&text)
            .map(Self)
            .map_err(|_| Error::damaged(format!("{text:?} is not a collection's UUID")))
    }
}

/// All that defines a collection or a view, apart from its documents.
///
/// A time series is its buckets: the name `system.buckets.X`, with the buckets' own options and
/// index specs, as the oplog has them. Its view `X` is implied and never listed. That holds too for
/// one that the server keeps as the single collection `X`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CollectionSpec {
    pub namespace: Namespace,
    /// `None` for a view.
    pub id: Option<CollectionId>,
    /// `options` of `listCollections`.
    #[serde(with = "raw::opaque")]
    pub options: RawDocumentBuf,
    /// The finished indexes as `listIndexes` gives them, `_id_` or the clustered index included.
    #[serde(with = "raw::opaque_list")]
    pub indexes: Vec<RawDocumentBuf>,
}

impl CollectionSpec {
    pub fn option(&self, name: &str) -> Option<Element<'_>> {
        raw::field(self.options.as_bytes(), name).ok().flatten()
    }

    pub fn is_view(&self) -> bool {
        self.option("viewOn").is_some()
    }

    pub fn is_capped(&self) -> bool {
        self.option("capped").is_some_and(|capped| capped.is_true())
    }

    pub fn is_clustered(&self) -> bool {
        self.option("clusteredIndex").is_some()
    }

    pub fn is_time_series(&self) -> bool {
        self.namespace.is_buckets()
    }

    /// Whether it is a time series as MongoDB 9.0 keeps them: one collection under the name that users
    /// know, with no view. Only the older buckets have a validator.
    pub fn is_viewless(&self) -> bool {
        self.option("timeseries").is_some() && self.option("validator").is_none()
    }

    /// Gives a time series the name of its buckets, however the server keeps it. The server's own
    /// `system.resharding.*` keeps its name, which marks it as temporary.
    #[must_use]
    pub fn under_stored_name(mut self) -> Self {
        if self.option("timeseries").is_some() && !self.namespace.collection().starts_with("system.") {
            self.namespace = self.namespace.buckets();
        }
        self
    }

    /// The server flags only some of its temporary collections.
    pub fn is_flagged_temporary(&self) -> bool {
        self.option("temp").is_some_and(|temp| temp.is_true())
    }

    /// The purpose of its name, unless the server has flagged the collection as temporary.
    pub fn purpose(&self) -> Purpose {
        match self.namespace.purpose() {
            Purpose::Data if self.is_flagged_temporary() => Purpose::Temporary,
            purpose => purpose,
        }
    }
}
