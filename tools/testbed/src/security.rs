//! Key files, certificates, and the connection strings that go with them.

use std::{
    fs,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use bson::{Bson, doc};
use mongodb::Client;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// The name and password of the test bed's own user.
pub(crate) const ROOT: (&str, &str) = ("root", "root-secret");

/// How the servers of one deployment are protected.
#[derive(Clone, Default)]
pub(crate) struct Security {
    pub key_file: Option<PathBuf>,
    pub certificates: Option<Certificates>,
}

impl Security {
    pub fn create(folder: &Path, auth: bool, tls: bool) -> Self {
        let key_file = auth.then(|| folder.join("key"));
        if let Some(path) = &key_file {
            let mut file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
            file.as_mut().unwrap().write_all(b"testbedclusterkey").unwrap();
        }
        Self { key_file, certificates: tls.then(|| Certificates::create(folder)) }
    }

    pub fn server_arguments(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        if let Some(path) = &self.key_file {
            arguments.push(format!("--keyFile={}", path.display()));
        }
        if let Some(certificates) = &self.certificates {
            arguments.extend([
                "--tlsMode=requireTLS".into(),
                "--tlsAllowConnectionsWithoutCertificates".into(),
                format!("--tlsCAFile={}", certificates.authority.display()),
                format!("--tlsCertificateKeyFile={}", certificates.server.display()),
            ]);
        }
        arguments
    }

    pub fn root(&self) -> Option<(&'static str, &'static str)> {
        self.key_file.as_ref().map(|_| ROOT)
    }

    /// A connection string. It always has a query, so that callers can append `&name=value`.
    pub fn uri(&self, login: Option<(&str, &str)>, hosts: &str, option: &str) -> String {
        let login = login.map(|(name, password)| format!("{}:{}@", escape(name), escape(password)));
        let tls = self.certificates.as_ref().map(|certificates| {
            format!("&tls=true&tlsCAFile={}", escape(&certificates.authority.to_string_lossy()))
        });
        format!("mongodb://{}{hosts}/?{option}{}", login.unwrap_or_default(), tls.unwrap_or_default())
    }
}

pub(crate) fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// Creates a user with roles of `admin`, or of another database if written `role@database`.
pub(crate) async fn create_user(client: &Client, name: &str, password: Option<&str>, roles: &[&str]) {
    let roles = roles.iter().map(|role| {
        let (role, database) = role.split_once('@').unwrap_or((role, "admin"));
        Bson::from(doc! { "role": role, "db": database })
    });
    let mut command = doc! { "createUser": name, "roles": roles.collect::<Vec<_>>() };
    command.extend(password.map(|password| ("pwd".to_owned(), Bson::from(password))));
    let database = if password.is_some() { "admin" } else { "$external" };
    client.database(database).run_command(command).await.unwrap();
}

/// PEM files of a private authority. Those of the server and the client hold the key too.
#[derive(Clone)]
pub struct Certificates {
    pub authority: PathBuf,
    pub server: PathBuf,
    pub client: PathBuf,
}

impl Certificates {
    /// The client's name as an X.509 user.
    pub const CLIENT_SUBJECT: &str = "CN=client,O=clients";

    fn create(folder: &Path) -> Self {
        let issue = |name: &str, extra: &str| {
            let request = format!(
                "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
                 -subj /O={name}s/CN={name} -keyout {name}.key -out {name}.crt {extra}"
            );
            let run = Command::new("openssl").args(request.split_whitespace()).current_dir(folder).output();
            let run = run.expect("openssl is not on PATH");
            assert!(run.status.success(), "openssl: {}", String::from_utf8_lossy(&run.stderr));
            let parts = ["crt", "key"].map(|part| fs::read(folder.join(format!("{name}.{part}"))).unwrap());
            let both = folder.join(format!("{name}.pem"));
            fs::write(&both, parts.concat()).unwrap();
            both
        };
        issue("root", "-addext basicConstraints=critical,CA:TRUE");
        let signed = "-CA root.crt -CAkey root.key -addext subjectAltName=IP:127.0.0.1,DNS:localhost";
        Self {
            authority: folder.join("root.crt"),
            server: issue("server", signed),
            client: issue("client", signed),
        }
    }
}
