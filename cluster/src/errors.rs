//! What the driver's and the server's errors mean, and which of them are worth another try.

use std::sync::Arc;

use mongodb::error::ErrorKind as Driver;
use tidemark_model::{Cause, Error, ErrorKind};

/// The server's error codes that Tidemark tells apart.
pub mod code {
    pub const UNAUTHORIZED: i32 = 13;
    pub const AUTHENTICATION_FAILED: i32 = 18;
    pub const NAMESPACE_NOT_FOUND: i32 = 26;
    pub const NAMESPACE_EXISTS: i32 = 48;
    pub const CAPPED_POSITION_LOST: i32 = 136;
    pub const SNAPSHOT_TOO_OLD: i32 = 239;
    pub const SNAPSHOT_UNAVAILABLE: i32 = 246;
    /// How Atlas's shared tiers refuse a login, a missing right or a command that they do not offer.
    pub const ATLAS_ERROR: i32 = 8000;
    pub const DUPLICATE_KEY: i32 = 11000;
    pub const UNKNOWN_FIELD: i32 = 40415;

    /// How servers of different versions say that they have no search service.
    pub const NO_SEARCH: [i32; 5] = [59, 115, 31082, 40324, 6047401];

    /// The cursor is gone but the server is healthy: CursorNotFound, CappedPositionLost, QueryPlanKilled,
    /// CursorKilled, Interrupted.
    pub const CURSOR_LOST: [i32; 5] = [43, 136, 175, 237, 11601];
}

/// Codes after which the same request can succeed.
const TEMPORARY: &[i32] = &[
    6,     // HostUnreachable
    7,     // HostNotFound
    24,    // LockTimeout
    43,    // CursorNotFound
    46,    // LockBusy
    50,    // MaxTimeMSExpired
    64,    // WriteConcernTimeout
    89,    // NetworkTimeout
    91,    // ShutdownInProgress
    112,   // WriteConflict
    133,   // FailedToSatisfyReadPreference
    134,   // ReadConcernMajorityNotAvailableYet
    136,   // CappedPositionLost
    175,   // QueryPlanKilled
    189,   // PrimarySteppedDown
    202,   // NetworkInterfaceExceededTimeLimit
    237,   // CursorKilled
    262,   // ExceededTimeLimit
    365,   // TemporarilyUnavailable
    462,   // IngressRequestRateLimitExceeded
    9001,  // SocketException
    10107, // NotWritablePrimary
    11600, // InterruptedAtShutdown
    11601, // Interrupted
    11602, // InterruptedDueToReplStateChange
    13388, // StaleConfig
    13435, // NotPrimaryNoSecondaryOk
    13436, // NotPrimaryOrSecondary
];

const LOGIN_HINT: &str = "check the user and password in the URI, and that authSource names the database where the user was created";

/// The error for a server's `code` and `errmsg`, from any part of a reply.
pub fn server_error(code: i32, message: &str) -> Error {
    let error = match code {
        code::UNAUTHORIZED => {
            // The server goes on to quote the whole command, documents and all.
            let cause = message.split_once(", ").filter(|_| message.contains("to execute command {"));
            Error::new(ErrorKind::Denied, cause.map_or_else(|| message.to_owned(), |(start, _)| format!("{start} … }}")))
                .with_hint("log in as a user with the role backup to read, or restore to write; `tidemark doctor` checks the rights")
        }
        code::AUTHENTICATION_FAILED => Error::new(ErrorKind::Denied, message).with_hint(LOGIN_HINT),
        code::ATLAS_ERROR => Error::new(ErrorKind::Denied, format!("{message} (code {code})"))
            .with_hint("check the user's password and roles in Atlas, and the limits of the cluster's tier"),
        _ if TEMPORARY.contains(&code) => Error::unavailable(format!("{message} (code {code})")),
        _ => Error::failed(format!("{message} (code {code})")),
    };
    error.with_cause(Cause::Server(code))
}

pub fn driver_error(error: mongodb::error::Error) -> Error {
    match &*error.kind {
        Driver::Command(refusal) => server_error(refusal.code, &refusal.message),
        Driver::Write(mongodb::error::WriteFailure::WriteError(refusal)) => server_error(refusal.code, &refusal.message),
        Driver::Write(mongodb::error::WriteFailure::WriteConcernError(refusal)) => server_error(refusal.code, &refusal.message),
        Driver::Authentication { message, .. } => Error::new(ErrorKind::Denied, format!("the login failed: {message}")).with_hint(LOGIN_HINT),
        Driver::ServerSelection { message, .. } => Error::unavailable(format!("no suitable server answered: {message}"))
            .with_hint("check the hosts, the port, replicaSet and the TLS options in the URI, and that the server is running; a private CA needs tlsCAFile"),
        Driver::Io(cause) => Error::unavailable(format!("the connection failed: {cause}")).with_source(Arc::clone(cause)),
        Driver::ConnectionPoolCleared { message, .. } => Error::unavailable(message),
        Driver::DnsResolve { message, .. } => Error::unavailable(format!("the host name did not resolve: {message}")).with_hint("check the host in the URI"),
        Driver::InvalidTlsConfig { message, .. } => Error::usage(message).with_hint("tlsCAFile and tlsCertificateKeyFile must name PEM files"),
        other => Error::failed(other),
    }
}
