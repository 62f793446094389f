//! Views, which the oplog shows as writes to `system.views`.

use std::collections::BTreeMap;

use bson::RawDocumentBuf;
use tidemark_model::{CollectionSpec, Namespace, Result, raw};

use crate::entry::lacks;
use crate::{Action, Operation, apply_update};

/// Each view's options, by name.
#[derive(Default)]
pub(crate) struct Views(BTreeMap<Namespace, RawDocumentBuf>);

impl Views {
    pub fn add(&mut self, spec: &CollectionSpec) {
        self.0.insert(spec.namespace.clone(), spec.options.clone());
    }

    pub fn clear(&mut self, database: &str) {
        let from_first = self.0.range(Namespace::new(database, "")..).map(|(name, _)| name);
        for name in from_first.take_while(|name| name.database() == database).cloned().collect::<Vec<_>>() {
            self.0.remove(&name);
        }
    }

    pub fn write(&mut self, operation: &Operation<'_>) -> Result<()> {
        let name = Namespace::parse(operation.document_id()?.as_str().ok_or_else(|| lacks("a view's name"))?);
        if operation.action == Action::Delete {
            self.0.remove(&name);
        } else if raw::field(operation.object, "_id")?.is_some() {
            self.0.insert(name, raw::without(operation.object, &["_id"])?);
        } else if let Some(options) = self.0.get_mut(&name) {
            let mut changed = Vec::new();
            apply_update(options.as_bytes(), operation.object, &mut changed)?;
            *options = RawDocumentBuf::from_bytes(changed)?;
        }
        Ok(())
    }

    /// Without the views of time series, which their buckets imply.
    pub fn into_specs(self) -> impl Iterator<Item = CollectionSpec> {
        let specs = self.0.into_iter();
        specs
            .map(|(namespace, options)| CollectionSpec { namespace, id: None, options, indexes: Vec::new() })
            .filter(|spec| {
                let source = spec.option("viewOn").and_then(|source| source.as_str());
                source.is_some_and(|source| source != spec.namespace.buckets().collection())
            })
    }
}
