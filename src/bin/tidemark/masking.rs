//! `--where` and `--mask`, and what reports say of them.

use std::path::PathBuf;

use tidemark::{Error, Masking, MaskingCounts, Namespace, Result};

use crate::{flags, format};

#[derive(Clone, clap::Args)]
pub struct MaskingFlags {
    /// Of the matching collections, only the documents that match, as in 'shop.orders:{"status": "paid"}' (repeatable)
    #[arg(long, value_name = "PATTERN:JSON")]
    r#where: Vec<String>,
    /// Hide a field, as in 'shop.users:email=pseudonym'; the rules are remove, null, set:JSON and pseudonym (repeatable)
    #[arg(long, value_name = "PATTERN:PATH=RULE")]
    mask: Vec<String>,
    /// A secret of at least 16 bytes, which keeps pseudonyms the same from run to run
    #[arg(long, value_name = "FILE", value_parser = flags::path())]
    mask_key_file: Option<PathBuf>,
}

impl MaskingFlags {
    pub fn masking(&self) -> Result<Masking> {
        let mut masking = Masking::default();
        masking.filters = self.r#where.clone();
        masking.masks = self.mask.clone();
        // The agents have working directories of their own.
        let key_file = self.mask_key_file.as_ref().map(std::path::absolute).transpose();
        masking.key_file = key_file.map_err(|error| Error::usage(format!("--mask-key-file: {error}")))?;
        masking.validate().map(|()| masking)
    }
}

/// `None` for a collection that is as it was.
pub fn describe((name, counts): (&Namespace, MaskingCounts)) -> Option<String> {
    (counts != MaskingCounts::default()).then(|| {
        format!(
            "{name}: {} masked, {} filtered out",
            format::documents(counts.masked),
            format::count(counts.filtered_out)
        )
    })
}
