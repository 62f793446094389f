//! What follows `s3://`: a bucket, a prefix, and options in a query.

use aws_sdk_s3::types::{ServerSideEncryption, StorageClass};
use percent_encoding::percent_decode_str;
use tidemark_model::{Error, Result};

use crate::store::link::Limits;

const OPTIONS: &str = "region, endpoint, profile, path_style, sse, sse_kms_key_id, storage_class, checksums, conditional_writes, timeout, retry_for";

#[derive(Debug)]
pub struct Location {
    pub bucket: String,
    /// Empty, or ending in `/`.
    pub prefix: String,
    pub region: Option<String>,
    pub endpoint: Option<String>,
    pub profile: Option<String>,
    pub path_style: Option<bool>,
    pub sse: Option<ServerSideEncryption>,
    pub sse_kms_key_id: Option<String>,
    pub storage_class: Option<StorageClass>,
    pub checksums: bool,
    pub conditional_writes: bool,
    pub limits: Limits,
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        let (path, query) = text.split_once('?').unwrap_or((text, ""));
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        // Never shown: it may be a login.
        if bucket.is_empty()
            || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        {
            return Err(Error::usage("the location does not start with a bucket's name").with_hint(
                "write s3://bucket/prefix; keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a host in AWS_ENDPOINT_URL",
            ));
        }
        let words = prefix.split('/').filter(|word| !word.is_empty());
        if words.clone().any(|word| matches!(word, "." | "..")) {
            return Err(Error::usage("a prefix cannot hold . or ..").with_hint("write the prefix in full"));
        }
        let mut location = Self {
            bucket: bucket.into(),
            prefix: words.flat_map(|word| [word, "/"]).collect(),
            region: None,
            endpoint: None,
            profile: None,
            path_style: None,
            sse: None,
            sse_kms_key_id: None,
            storage_class: None,
            checksums: true,
            conditional_writes: true,
            limits: Limits::default(),
        };
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            location.set(name, &percent_decode_str(value).decode_utf8_lossy())?;
        }
        if location.sse_kms_key_id.is_some() {
            location.sse.get_or_insert(ServerSideEncryption::AwsKms);
        }
        Ok(location)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let wrong = |expected: &str| Error::usage(format!("the S3 option {name} must be {expected}"));
        let switch = || value.parse::<bool>().map_err(|_| wrong("true or false"));
        let text =
            || Some(value.to_owned()).filter(|text| !text.is_empty()).ok_or_else(|| wrong("given a value"));
        match name {
            "region" => self.region = Some(text()?),
            "endpoint" => self.endpoint = Some(text()?),
            "profile" => self.profile = Some(text()?),
            "path_style" => self.path_style = Some(switch()?),
            "sse" => {
                let known = ServerSideEncryption::try_parse(value);
                self.sse = Some(known.map_err(|_| wrong("AES256, aws:kms or aws:kms:dsse"))?);
            }
            "sse_kms_key_id" => self.sse_kms_key_id = Some(text()?),
            "storage_class" => {
                let known = StorageClass::try_parse(&value.to_ascii_uppercase()).ok();
                let readable =
                    known.filter(|class| !matches!(class, StorageClass::Glacier | StorageClass::DeepArchive));
                let expected = "a class that can be read at once, such as STANDARD_IA, INTELLIGENT_TIERING or GLACIER_IR";
                self.storage_class = Some(readable.ok_or_else(|| wrong(expected))?);
            }
            "checksums" => self.checksums = switch()?,
            "conditional_writes" => self.conditional_writes = switch()?,
            _ if self.limits.set(name, value)? => {}
            _ => {
                return Err(Error::usage(format!("{name:?} is not an S3 option"))
                    .with_hint(format!("the options are {OPTIONS}")));
            }
        }
        Ok(())
    }
}
