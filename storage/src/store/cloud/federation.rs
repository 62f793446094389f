//! Google's logins of the type `external_account` (AIP-4117), which `object_store` does not read.
//!
//! A token from another provider is exchanged for Google's, and that perhaps for a service account's.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use object_store::client::{HttpClient, HttpConnector, HttpRequest, ReqwestConnector};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, ClientOptions, CredentialProvider};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use tidemark_model::{Error, Result};
use tokio::sync::Mutex;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
/// A token is renewed this long before it ends.
const MARGIN: SignedDuration = SignedDuration::from_mins(4);

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Deserialize)]
struct Account {
    audience: String,
    subject_token_type: String,
    token_url: String,
    service_account_impersonation_url: Option<String>,
    workforce_pool_user_project: Option<String>,
    credential_source: CredentialSource,
}

#[derive(Deserialize)]
struct CredentialSource {
    file: Option<String>,
    url: Option<String>,
    /// Only for AWS, whose `url` gives keys and no token.
    environment_id: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    format: Value,
}

struct Federation {
    account: Account,
    client: HttpClient,
    token: Mutex<Option<(Arc<GcpCredential>, Timestamp)>>,
}

/// Gives `builder` its login, if its credentials file is an external account's.
pub fn with_external_account(builder: GoogleCloudStorageBuilder) -> Result<GoogleCloudStorageBuilder> {
    let setting = |key| builder.get_config_value(&key);
    let has_key =
        setting(GoogleConfigKey::ServiceAccount).or(setting(GoogleConfigKey::ServiceAccountKey)).is_some();
    let file = setting(GoogleConfigKey::ApplicationCredentials).filter(|_| !has_key);
    let login = file.and_then(|path| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok());
    // The library reports what is wrong with any other file.
    let Some(login) = login.filter(|login| login["type"] == "external_account") else { return Ok(builder) };
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::usage(format!("cannot use the external account in GOOGLE_APPLICATION_CREDENTIALS: {cause}"))
            .with_hint("make it with `gcloud iam workload-identity-pools create-cred-config` and --credential-source-file or --credential-source-url")
    };
    let account = Account::deserialize(login).map_err(|error| unusable(&error))?;
    let source = &account.credential_source;
    if source.environment_id.is_some() || (source.file.is_none() && source.url.is_none()) {
        return Err(unusable(&"its token comes from neither a file nor a URL"));
    }
    // The token's URL is usually a plain one on the same machine.
    let options = ClientOptions::new().with_config(ClientConfigKey::AllowHttp, "true");
    let client = ReqwestConnector::default().connect(&options).map_err(|error| unusable(&error))?;
    Ok(builder.with_credentials(Arc::new(Federation { account, client, token: Mutex::default() })))
}

impl Federation {
    /// Sends a POST with `body`, or a GET if there is none.
    async fn fetch(
        &self,
        url: &str,
        headers: &[(&str, &str)],
        body: Option<String>,
    ) -> Result<Bytes, Failure> {
        let method = if body.is_some() { "POST" } else { "GET" };
        let mut request = HttpRequest::new(body.unwrap_or_default().into());
        *request.method_mut() = method.parse()?;
        *request.uri_mut() = url.parse()?;
        for (name, value) in headers {
            request.headers_mut().insert(name.parse::<http::HeaderName>()?, value.parse()?);
        }
        let reply = self.client.execute(request).await?;
        let status = reply.status();
        let body = reply.into_body().bytes().await?;
        if status.is_success() {
            return Ok(body);
        }
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let reason = reply["error_description"].as_str().or(reply["error"]["message"].as_str());
        let refusal = format!("{url} answered with status code: {status} {}", reason.unwrap_or_default());
        Err(if status.is_server_error() || status == 429 { refusal.into() } else { refused(refusal) })
    }

    /// Read each time, since whoever provides it also rotates it.
    async fn subject_token(&self) -> Result<String, Failure> {
        let source = &self.account.credential_source;
        let content = match &source.file {
            Some(path) => {
                tokio::fs::read(path).await.map_err(|error| format!("cannot read {path}: {error}"))?
            }
            None => {
                let headers: Vec<_> =
                    source.headers.iter().map(|(name, value)| (&**name, &**value)).collect();
                self.fetch(source.url.as_deref().unwrap_or_default(), &headers, None).await?.into()
            }
        };
        match source.format["subject_token_field_name"].as_str().filter(|_| source.format["type"] == "json") {
            Some(name) => field(&serde_json::from_slice(&content)?, name),
            None => Ok(str::from_utf8(&content)?.trim().into()),
        }
    }

    async fn log_in(&self) -> Result<(String, Timestamp), Failure> {
        let account = &self.account;
        let subject_token = self.subject_token().await?;
        let project = account.workforce_pool_user_project.as_ref();
        let options = project.map(|project| json!({ "userProject": project }).to_string());
        let fields = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("scope", SCOPE),
            ("audience", &account.audience),
            ("subject_token_type", &account.subject_token_type),
            ("subject_token", &subject_token),
        ];
        let form: Vec<String> =
            (fields.into_iter().chain(options.as_deref().map(|options| ("options", options))))
                .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)))
                .collect();
        let headers = [("content-type", "application/x-www-form-urlencoded")];
        let reply = self.fetch(&account.token_url, &headers, Some(form.join("&"))).await?;
        let reply: Value = serde_json::from_slice(&reply)?;
        let token = field(&reply, "access_token")?;
        let Some(url) = &account.service_account_impersonation_url else {
            let lifetime = SignedDuration::from_secs(reply["expires_in"].as_i64().unwrap_or_default());
            return Ok((token, Timestamp::now().checked_add(lifetime)?));
        };
        let bearer = format!("Bearer {token}");
        let headers = [("content-type", "application/json"), ("authorization", &*bearer)];
        let reply = self.fetch(url, &headers, Some(json!({ "scope": [SCOPE] }).to_string())).await?;
        let reply: Value = serde_json::from_slice(&reply)?;
        Ok((field(&reply, "accessToken")?, field(&reply, "expireTime")?.parse()?))
    }
}

fn refused(cause: String) -> Failure {
    Box::new(object_store::Error::Unauthenticated {
        path: "the external account".into(),
        source: cause.into(),
    })
}

fn field(json: &Value, name: &str) -> Result<String, Failure> {
    Ok(json[name].as_str().ok_or_else(|| format!("the login got no {name}"))?.into())
}

#[async_trait]
impl CredentialProvider for Federation {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        let mut cached = self.token.lock().await;
        if let Some((token, _)) =
            cached.as_ref().filter(|(_, end)| Timestamp::now().duration_until(*end) > MARGIN)
        {
            return Ok(Arc::clone(token));
        }
        let (bearer, end) = self.log_in().await.map_err(|failure| match failure.downcast() {
            Ok(refusal) => *refusal,
            Err(source) => object_store::Error::Generic { store: "GCS", source },
        })?;
        Ok(Arc::clone(&cached.insert((Arc::new(GcpCredential { bearer }), end)).0))
    }
}

impl std::fmt::Debug for Federation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Federation(..)")
    }
}
