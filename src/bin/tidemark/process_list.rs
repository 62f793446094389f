//! Takes the secrets in URIs out of the command line that every user of the machine can read.

use std::ffi::OsString;
use std::ops::Range;

/// Parts of the names of options whose values are secret. `authMechanismProperties` can hold a token.
const SECRET_OPTIONS: [&str; 4] = ["password", "secret", "token", "authmechanismproperties"];

/// Overwrites each secret in the process's own arguments with `x`. `arguments` is a copy of them.
/// Call it before any thread starts.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "the process list shows the memory of argv, which Rust gives no access to")]
pub fn hide_secrets(arguments: &[OsString]) {
    use std::ffi::{CStr, c_char};

    unsafe extern "C" {
        /// `argv[0]`, in glibc and musl.
        static program_invocation_name: *mut c_char;
    }
    // SAFETY: the C library sets it before `main`, and nothing changes it.
    let mut next = unsafe { program_invocation_name };
    for argument in arguments.iter().map(|argument| argument.as_encoded_bytes()) {
        // SAFETY: Linux lays the arguments out one after another, each ended by a zero, and each
        // earlier one was found in its place.
        if next.is_null() || unsafe { CStr::from_ptr(next) }.to_bytes() != argument {
            return;
        }
        // SAFETY: these are the bytes that were just compared. They are on the first thread's stack,
        // which is writable, and nothing else refers to them.
        let shown = unsafe { std::slice::from_raw_parts_mut(next.cast::<u8>(), argument.len()) };
        secrets(argument).into_iter().for_each(|secret| shown[secret].fill(b'x'));
        next = next.wrapping_add(argument.len() + 1);
    }
}

#[cfg(not(target_os = "linux"))]
pub fn hide_secrets(_: &[OsString]) {}

/// Where an argument with a URI in it holds secrets. It may be malformed, so this errs towards hiding more.
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
fn secrets(argument: &[u8]) -> Vec<Range<usize>> {
    let find = |byte: u8, from: usize| Some(from + argument[from..].iter().position(|&other| other == byte)?);
    let Some(scheme_end) = argument.windows(3).position(|bytes| bytes == b"://") else { return Vec::new() };
    let mut secrets = Vec::new();
    // The path of a webhook is its password.
    if argument[..scheme_end].ends_with(b"https") || argument[..scheme_end].ends_with(b"http") {
        secrets.extend(find(b'/', scheme_end + 3).map(|slash| slash + 1..argument.len()));
    }
    if let (Some(colon), Some(at)) =
        (find(b':', scheme_end + 1), argument.iter().rposition(|&byte| byte == b'@'))
        && colon < at
    {
        secrets.push(colon + 1..at);
    }
    for start in (scheme_end..argument.len()).filter(|&start| b"?&;".contains(&argument[start])) {
        let Some(equals) = find(b'=', start) else { break };
        let name = String::from_utf8_lossy(&argument[start..equals]).to_ascii_lowercase();
        if SECRET_OPTIONS.iter().any(|secret| name.contains(secret)) {
            secrets.push(equals + 1..find(b'&', equals).unwrap_or(argument.len()));
        }
    }
    secrets
}
