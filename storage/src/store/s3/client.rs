//! The SDK's client, which is made again when its credentials stop working.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, ConfigLoader, Region, SdkConfig};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::{
    RequestChecksumCalculation, ResponseChecksumValidation, StalledStreamProtectionConfig,
};
use tidemark_model::{Error, Result};

use super::location::Location;

/// Requests that are refused together share one reload.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

type Settings = Box<dyn Fn() -> ConfigLoader + Send + Sync>;

pub struct Client {
    settings: Settings,
    region: Region,
    profile: Option<String>,
    current: RwLock<aws_sdk_s3::Client>,
    reloaded: tokio::sync::Mutex<Option<Instant>>,
    has_logged_in: AtomicBool,
    /// TLS and a checksum guard a body, so it need not be hashed for the signature too.
    pub tls: bool,
    /// Whether bodies go with a CRC32. If not, they go with an MD5.
    pub checksums: bool,
}

impl Client {
    pub async fn new(location: &Location, settings: Settings) -> Result<Self> {
        let (profile, given) = (location.profile.clone(), location.region.clone().map(Region::new));
        let mut loaded = load(settings(), profile.as_deref(), given).await;
        let region = loaded.region().cloned().unwrap_or(Region::from_static("us-east-1"));
        // Assuming a role takes the region too, which is known only now.
        if loaded.region().is_none() || profile.is_some() {
            loaded = load(settings(), profile.as_deref(), Some(region.clone())).await;
        }
        let endpoint = (location.endpoint.clone())
            .or_else(|| std::env::var("AWS_ENDPOINT_URL_S3").ok())
            .or_else(|| loaded.endpoint_url().map(Into::into));
        let has_scheme = |scheme| endpoint.as_ref().map(|url| url.starts_with(scheme));
        let tls = has_scheme("https://").unwrap_or(true);
        if !tls && has_scheme("http://") != Some(true) {
            return Err(Error::usage("the S3 endpoint does not start with http:// or https://")
                .with_hint("write AWS_ENDPOINT_URL as https://s3.example.com"));
        }
        let checksums = match location.checksums {
            true => {
                loaded.request_checksum_calculation().unwrap_or(RequestChecksumCalculation::WhenSupported)
            }
            false => RequestChecksumCalculation::WhenRequired,
        };
        let mut config = aws_sdk_s3::config::Builder::from(&loaded)
            .force_path_style(location.path_style.unwrap_or(endpoint.is_some()))
            .request_checksum_calculation(checksums)
            // Every stored byte is under a checksum of ours.
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            // The SDK gives up within seconds. `Link` outlasts an outage, and watches for stalls.
            .retry_config(RetryConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
        if let Some(endpoint) = endpoint {
            config = config.endpoint_url(endpoint);
        }
        Ok(Self {
            settings,
            region,
            profile,
            current: RwLock::new(aws_sdk_s3::Client::from_conf(config.build())),
            reloaded: tokio::sync::Mutex::default(),
            has_logged_in: AtomicBool::new(false),
            tls,
            checksums: checksums == RequestChecksumCalculation::WhenSupported,
        })
    }

    pub fn get(&self) -> aws_sdk_s3::Client {
        self.current.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn note_login(&self) {
        self.has_logged_in.store(true, Ordering::Relaxed);
    }

    /// Whether the server has ever accepted its credentials.
    pub fn has_logged_in(&self) -> bool {
        self.has_logged_in.load(Ordering::Relaxed)
    }

    /// Looks for credentials afresh. The SDK reads its files only once, and they may have been rotated.
    pub async fn reload(&self) {
        let mut reloaded = self.reloaded.lock().await;
        if reloaded.is_some_and(|last| last.elapsed() < RELOAD_INTERVAL) {
            return;
        }
        let loaded =
            Box::pin(load((self.settings)(), self.profile.as_deref(), Some(self.region.clone()))).await;
        let mut config = self.get().config().to_builder();
        // A new provider gets a place of its own in the SDK's cache.
        config.set_credentials_provider(loaded.credentials_provider());
        *self.current.write().unwrap_or_else(PoisonError::into_inner) =
            aws_sdk_s3::Client::from_conf(config.build());
        *reloaded = Some(Instant::now());
    }
}

async fn load(mut settings: ConfigLoader, profile: Option<&str>, region: Option<Region>) -> SdkConfig {
    if let Some(profile) = profile {
        // Use the profile's provider explicitly, since keys in the environment would override the profile's.
        let keys = ProfileFileCredentialsProvider::builder()
            .configure(&ProviderConfig::without_region().with_region(region.clone()))
            .profile_name(profile);
        settings = settings.profile_name(profile).credentials_provider(keys.build());
    }
    if let Some(region) = region {
        settings = settings.region(region);
    }
    settings.behavior_version(BehaviorVersion::v2026_12_14()).load().await
}
