//! TLS set-ups that mongodump accepts, but that the driver rejects unless they are adapted.

use mongodb::options::{ClientOptions, ServerAddress, Tls};
use tidemark_model::text::shell_word;
use tidemark_model::{Error, Result};

pub fn prepare(options: &mut ClientOptions) -> Result<()> {
    let Some(Tls::Enabled(tls)) = &mut options.tls else { return Ok(()) };
    // Prefer the system's CAs, since the driver's built-in list has no private ones. That list
    // is the fallback.
    if tls.ca_file_path.is_none() {
        tls.ca_file_path = openssl_probe::probe().cert_file;
    }
    // The driver reports a file that cannot be read.
    let Some(Ok(pem)) = tls.cert_key_file_path.as_ref().map(std::fs::read_to_string) else { return Ok(()) };
    if pem.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(Error::usage(
            "the key in tlsCertificateKeyFile is encrypted in the traditional PEM form",
        )
        .with_hint(convert_key(options)));
    }
    if !pem.contains("BEGIN ENCRYPTED PRIVATE KEY") {
        tls.tls_certificate_key_file_password = None;
    } else if tls.tls_certificate_key_file_password.is_none() {
        return Err(Error::usage("the key in tlsCertificateKeyFile is encrypted")
            .with_hint("add tlsCertificateKeyFilePassword to the URI"));
    }
    Ok(())
}

/// If rustls refused a certificate or key, adds the command that fixes it to the connection error.
pub fn explain(error: Error, options: &ClientOptions) -> Error {
    let said = error.to_string();
    let is_from_server = said.contains("no suitable server answered");
    let hint = if said.contains("CaUsedAsEndEntity") {
        let host = match options.hosts.first() {
            Some(ServerAddress::Tcp { host, .. }) => host,
            _ => "HOST",
        };
        let kind = if host.parse::<std::net::IpAddr>().is_ok() { "IP" } else { "DNS" };
        format!(
            "the server's certificate is its own authority, which rustls does not take. Let it sign one for the server, \
             and make new-server.pem the server's certificateKeyFile. It keeps the host names, and clients keep their tlsCAFile:\n\
             (set -C; umask 077; names=$(openssl x509 -in server.pem -noout -ext subjectAltName \
             | sed '1d; s/IP Address/IP/g; s/ //g; s/$/,/'); (openssl req -x509 -config /dev/null -key server.pem -CA server.pem -days 825 \
             -subj /O=MongoDB/CN=server -addext \"subjectAltName=$names\"{} && openssl pkey -in server.pem) > new-server.pem)",
            shell_word(&format!("{kind}:{host}"))
        )
    } else if said.contains("UnsupportedCertVersion") && is_from_server {
        "the server's certificate is of version 1; have it issued again with a subjectAltName".into()
    } else if said.contains("UnsupportedCertVersion") {
        let client = client_file(options);
        let new = unused_client_file();
        format!(
            "the client's certificate is of version 1, which rustls does not take. Have its authority (ca.pem, ca.key) \
             sign it again, with the same name and key, and give {new} as tlsCertificateKeyFile:\n\
             (set -C; umask 077; (openssl x509 -x509toreq -in {client} -signkey {client} | openssl req -x509 -config /dev/null \
             -in /dev/stdin -CA ca.pem -CAkey ca.key -days 825 -addext extendedKeyUsage=clientAuth \
             && sed -n '/BEGIN.*KEY/,/END.*KEY/p' {client}) > {new})"
        )
    } else if said.contains("Failed to decrypt private key") || said.contains("Invalid encrypted private key")
    {
        format!(
            "check tlsCertificateKeyFilePassword. If it is right, the key has an old cipher; {}",
            convert_key(options)
        )
    } else if said.contains("UnknownIssuer") {
        "the server's certificate is from an unknown authority: name that authority's PEM file in tlsCAFile, or add it to the system's store".into()
    } else {
        return error;
    };
    error.with_hint(hint)
}

fn convert_key(options: &ClientOptions) -> String {
    let client = client_file(options);
    let new = unused_client_file();
    format!(
        "convert it, and give {new} as tlsCertificateKeyFile:\n\
         (set -C; umask 077; (sed -n '/BEGIN CERT/,/END CERT/p' {client} && openssl pkcs8 -topk8 -v2 aes-256-cbc -in {client}) > {new})"
    )
}

fn client_file(options: &ClientOptions) -> String {
    let path = match &options.tls {
        Some(Tls::Enabled(tls)) => tls.cert_key_file_path.as_ref(),
        _ => None,
    };
    path.map_or("client.pem".into(), |path| shell_word(&path.to_string_lossy()))
}

/// A file name that is not taken, since the output of an earlier suggested command may be this one's input.
fn unused_client_file() -> String {
    let mut name = "new-client.pem".to_owned();
    for number in 2.. {
        if !std::path::Path::new(&name).exists() {
            break;
        }
        name = format!("new-client-{number}.pem");
    }
    name
}
