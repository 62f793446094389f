//! `MONGODB-OIDC` with the identity of an Azure or Google machine.
//!
//! The driver's features for these two would build a second HTTP client and a second library of
//! cryptography, for one plain request each.

use futures::FutureExt;
use mongodb::options::oidc::{Callback, IdpServerResponse};
use mongodb::options::{AuthMechanism, Credential};
use reqwest::Url;
use tidemark_model::{Error, Result};

const AZURE: &str = "http://169.254.169.254/metadata/identity/oauth2/token?api-version=2018-02-01";
const GOOGLE: &str = "http://metadata/computeMetadata/v1/instance/service-accounts/default/identity";

#[derive(Clone)]
struct TokenRequest {
    url: Url,
    is_azure: bool,
}

pub fn prepare(credential: &mut Credential) -> Result<()> {
    let Some(request) = TokenRequest::of(credential)? else { return Ok(()) };
    // The driver takes either an environment or a callback.
    credential.mechanism_properties = None;
    credential.oidc_callback = Callback::machine(move |_| {
        let request = request.clone();
        async move {
            let token = request.send().await.map_err(std::io::Error::other)?;
            Ok(IdpServerResponse::builder().access_token(token).build())
        }
        .boxed()
    });
    Ok(())
}

impl TokenRequest {
    /// `None` for a login that the driver makes by itself.
    fn of(credential: &Credential) -> Result<Option<Self>> {
        if credential.mechanism != Some(AuthMechanism::MongoDbOidc) {
            return Ok(None);
        }
        let property = |name| credential.mechanism_properties.as_ref()?.get_str(name).ok();
        let (is_azure, resource) = match (property("ENVIRONMENT"), property("TOKEN_RESOURCE")) {
            (Some("k8s"), _) => return Ok(None),
            (Some(environment @ ("azure" | "gcp")), Some(resource)) => (environment == "azure", resource),
            _ => {
                return Err(Error::usage("MONGODB-OIDC needs to know where its token comes from").with_hint(
                    "set authMechanismProperties to ENVIRONMENT:k8s, or to ENVIRONMENT:azure or gcp with ,TOKEN_RESOURCE:AUDIENCE; there is no login through a browser",
                ));
            }
        };
        let mut url = Url::parse(if is_azure { AZURE } else { GOOGLE }).map_err(Error::failed)?;
        url.query_pairs_mut().append_pair(if is_azure { "resource" } else { "audience" }, resource);
        if let Some(client) = credential.username.as_ref().filter(|_| is_azure) {
            url.query_pairs_mut().append_pair("client_id", client);
        }
        Ok(Some(Self { url, is_azure }))
    }

    async fn send(&self) -> Result<String> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::failed(format!("the machine's metadata service gave no OIDC token: {cause}"))
        };
        let (header, value) =
            if self.is_azure { ("Metadata", "true") } else { ("Metadata-Flavor", "Google") };
        let reply = async {
            let request = reqwest::Client::builder().no_proxy().build()?.get(self.url.clone());
            request.header(header, value).send().await?.error_for_status()?.text().await
        };
        let reply = reply.await.map_err(|error| failed(&error))?;
        if !self.is_azure {
            return Ok(reply);
        }
        let reply: serde_json::Value = serde_json::from_str(&reply).map_err(|error| failed(&error))?;
        reply["access_token"]
            .as_str()
            .map(Into::into)
            .ok_or_else(|| failed(&"its answer has no access_token"))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn each_cloud_is_asked_in_its_own_way() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (environment, answer, query, header) in [
            (
                "azure",
                r#"{"access_token": "abc"}"#,
                "&resource=api%3A%2F%2Fdb&client_id=me ",
                "metadata: true",
            ),
            ("gcp", "abc", "/identity?audience=api%3A%2F%2Fdb ", "metadata-flavor: Google"),
        ] {
            let properties = bson::doc! { "ENVIRONMENT": environment, "TOKEN_RESOURCE": "api://db" };
            let login = Credential::builder().mechanism(AuthMechanism::MongoDbOidc).username("me".to_owned());
            let mut request =
                TokenRequest::of(&login.mechanism_properties(properties).build()).unwrap().unwrap();
            request.url.set_host(Some("127.0.0.1")).unwrap();
            request.url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
            let serve = async {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = String::new();
                while stream.read_line(&mut head).await.unwrap() > 2 {}
                stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{answer}").as_bytes()).await.unwrap();
                head
            };
            let (token, head) = tokio::join!(request.send(), serve);
            assert!(head.contains(query) && head.contains(header), "{head}");
            assert_eq!(token.unwrap(), "abc");
        }
    }
}
