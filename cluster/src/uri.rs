//! Connection strings as people paste them from mongodump, mongosh and other drivers.

mod oidc;
pub(crate) mod tls;

use std::collections::BTreeMap;
use std::time::Duration;

use mongodb::options::ClientOptions;
use tidemark_model::{Error, Result};

use crate::driver_error;

const URI_BYTES_MAX: usize = 64 << 10;

/// The options that the driver takes and that mean something here. Like mongodump, Tidemark ignores the rest;
/// it sets its own concerns and pool size.
const DRIVER_OPTIONS: &[&str] = &[
    "appname",
    "authmechanism",
    "authmechanismproperties",
    "authsource",
    "compressors",
    "connecttimeoutms",
    "directconnection",
    "heartbeatfrequencyms",
    "loadbalanced",
    "localthresholdms",
    "proxyhost",
    "proxypassword",
    "proxyport",
    "proxyusername",
    "readpreference",
    "replicaset",
    "serverselectiontimeoutms",
    "srvmaxhosts",
    "srvservicename",
    "tls",
    "tlsallowinvalidcertificates",
    "tlscafile",
    "tlscertificatekeyfile",
    "tlscertificatekeyfilepassword",
    "zlibcompressionlevel",
];

/// A connection string in the form that the driver takes, and the limits taken out of it.
pub(crate) struct Uri {
    pub text: String,
    /// `socketTimeoutMS`: how long one reply may take.
    pub reply_limit: Option<Duration>,
    /// `timeoutMS`: how long one operation is retried.
    pub retry_limit: Option<Duration>,
}

impl Uri {
    /// No error repeats any part of `text`, which may hold a password in any place.
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > URI_BYTES_MAX {
            return Err(Error::usage(format!("the URI is longer than the limit of {URI_BYTES_MAX} bytes")));
        }
        let text = text.trim_start_matches('\u{feff}').trim();
        let text = ['"', '\'']
            .iter()
            .find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote))
            .unwrap_or(text);
        if !text.starts_with("mongodb://") && !text.starts_with("mongodb+srv://") {
            return Err(Error::usage("the URI does not start with mongodb:// or mongodb+srv://")
                .with_hint("write, for example, mongodb://localhost:27017"));
        }
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        // Otherwise the driver takes the start of the password for a port, or the user for a host.
        if query.split(['&', ';']).any(|pair| pair.split('=').next().is_some_and(|key| key.contains('@'))) {
            return Err(malformed());
        }

        let mut options = BTreeMap::new();
        let mut tags = Vec::new();
        for pair in query.split(['&', ';']).filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').ok_or_else(malformed)?;
            match key.to_ascii_lowercase().as_str() {
                "readpreferencetags" => tags.push(pair.to_owned()),
                "connect" => drop(
                    options
                        .insert("directconnection".into(), if value == "direct" { "true" } else { "false" }),
                ),
                key => drop(options.insert(current_name(key).to_owned(), value)),
            }
        }
        if options.contains_key("tlscertificatefile") || options.contains_key("tlsprivatekeyfile") {
            return Err(Error::usage("the URI gives the client's certificate and key as two files")
                .with_hint("join them into one PEM file and name it in tlsCertificateKeyFile"));
        }
        if options.get("authmechanism").is_some_and(|name| name.eq_ignore_ascii_case("GSSAPI"))
            && !cfg!(feature = "kerberos")
        {
            return Err(Error::usage("this build of Tidemark has no Kerberos")
                .with_hint("build it with `cargo install --locked --path . --features kerberos`"));
        }
        let properties = options.remove("gssapiservicename").map(|name| {
            let others = options.get("authmechanismproperties").map(|others| format!(",{others}"));
            format!("SERVICE_NAME:{name}{}", others.unwrap_or_default())
        });
        options
            .extend(properties.as_deref().map(|properties| ("authmechanismproperties".into(), properties)));
        let limit = |key: &str| match options.get(key).map(|value| value.parse::<u32>()) {
            None | Some(Ok(0)) => Ok(None),
            Some(Ok(milliseconds)) => Ok(Some(Duration::from_millis(milliseconds.into()))),
            Some(Err(_)) => {
                Err(Error::usage(format!("the URI's option {key} is not a number of milliseconds")))
            }
        };
        let (reply_limit, retry_limit) = (limit("sockettimeoutms")?, limit("timeoutms")?);
        let kept = options.iter().filter(|(key, _)| DRIVER_OPTIONS.contains(&key.as_str()));
        let query: Vec<String> = kept.map(|(key, value)| format!("{key}={value}")).chain(tags).collect();
        Ok(Self { text: format!("{base}?{}", query.join("&")), reply_limit, retry_limit })
    }

    /// What the driver connects with.
    pub async fn options(&self) -> Result<ClientOptions> {
        let mut options = ClientOptions::parse(&self.text).await.map_err(|error| match &*error.kind {
            mongodb::error::ErrorKind::InvalidArgument { message, .. } => {
                Error::usage(format!("the URI is not valid: {message}")).with_hint(ESCAPE_HINT)
            }
            _ => driver_error(error),
        })?;
        tls::prepare(&mut options)?;
        options.credential.as_mut().map(oidc::prepare).transpose()?;
        Ok(options)
    }
}

/// The Go driver, and so mongodump, still takes these older names.
fn current_name(key: &str) -> &str {
    match key {
        "ssl" => "tls",
        "sslinsecure" | "tlsinsecure" => "tlsallowinvalidcertificates",
        "sslcertificateauthorityfile" => "tlscafile",
        "sslclientcertificatekeyfile" => "tlscertificatekeyfile",
        "sslclientcertificatekeypassword" => "tlscertificatekeyfilepassword",
        key => key,
    }
}

fn malformed() -> Error {
    Error::usage("the URI's options are not of the form key=value").with_hint(ESCAPE_HINT)
}

pub(crate) const ESCAPE_HINT: &str = "the form is mongodb://USER:PASSWORD@HOST:PORT/?key=value; in a password, write : / ? # [ ] @ % as %3A %2F %3F %23 %5B %5D %40 %25";
