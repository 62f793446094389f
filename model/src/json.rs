//! Canonical Extended JSON, written straight from BSON's bytes.
//!
//! The `bson` crate goes through a parsed document, which drops a repeated field and allocates
//! for every value.

use std::fmt::Arguments;
use std::io::Write;

use crate::raw::{self, Element, kind};
use crate::{Error, Result};
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;

/// Field names that an Extended JSON reader treats as type wrappers.
const TYPE_MARKS: &[&str] = &[
    "$binary",
    "$code",
    "$date",
    "$dbPointer",
    "$maxKey",
    "$minKey",
    "$numberDecimal",
    "$numberDouble",
    "$numberInt",
    "$numberLong",
    "$oid",
    "$regularExpression",
    "$symbol",
    "$timestamp",
    "$undefined",
    "$uuid",
];
/// The subtype whose bytes begin with their length once more.
const OLD_BINARY: u8 = 2;

#[derive(Default)]
pub struct JsonWriter {
    pub text: Vec<u8>,
    /// Whether a document had a field that reads back as something else. JSON cannot escape one.
    pub is_ambiguous: bool,
}

/// A short rendering of a value, for messages.
pub fn describe(element: Element<'_>) -> String {
    const CHARACTERS_MAX: usize = 200;
    let mut writer = JsonWriter::default();
    if element.kind == kind::INT32 {
        return element.as_integer().unwrap_or_default().to_string();
    }
    if element.value.len() > 64 << 10 || writer.value(element, 0).is_err() {
        return format!("(BSON type {}, {} bytes)", element.kind, element.value.len());
    }
    let text = String::from_utf8_lossy(&writer.text);
    match text.char_indices().nth(CHARACTERS_MAX) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into_owned(),
    }
}

impl JsonWriter {
    pub fn document(&mut self, document: &[u8]) -> Result<()> {
        self.container(document, false, 0)
    }

    fn container(&mut self, bytes: &[u8], is_array: bool, depth: usize) -> Result<()> {
        if depth > raw::NESTING_MAX {
            return Err(Error::failed(format!("it is nested more than {} deep", raw::NESTING_MAX)));
        }
        self.text.push(if is_array { b'[' } else { b'{' });
        for (position, element) in raw::elements(bytes).enumerate() {
            let element = element?;
            if position > 0 {
                self.text.push(b',');
            }
            if !is_array {
                self.is_ambiguous |= element.name.starts_with(b"$")
                    && TYPE_MARKS.iter().any(|mark| mark.as_bytes() == element.name);
                self.string(element.name)?;
                self.text.push(b':');
            }
            self.value(element, depth + 1)?;
        }
        self.text.push(if is_array { b']' } else { b'}' });
        Ok(())
    }

    fn value(&mut self, element: Element<'_>, depth: usize) -> Result<()> {
        let bytes = element.value;
        match element.kind {
            kind::DOCUMENT | kind::ARRAY => self.container(bytes, element.kind == kind::ARRAY, depth)?,
            kind::STRING => self.string(split_string(bytes)?.0)?,
            kind::BOOLEAN => self.put(if element.is_true() { "true" } else { "false" }),
            kind::NULL => self.put("null"),
            kind::UNDEFINED => self.put(r#"{"$undefined":true}"#),
            kind::MIN_KEY => self.put(r#"{"$minKey":1}"#),
            kind::MAX_KEY => self.put(r#"{"$maxKey":1}"#),
            kind::INT32 => {
                self.format(format_args!(r#"{{"$numberInt":"{}"}}"#, i32::from_le_bytes(fixed(bytes)?)))
            }
            kind::INT64 => {
                self.format(format_args!(r#"{{"$numberLong":"{}"}}"#, i64::from_le_bytes(fixed(bytes)?)))
            }
            kind::DOUBLE => self.double(f64::from_le_bytes(fixed(bytes)?)),
            kind::DECIMAL => {
                let number = bson::Decimal128::from_bytes(fixed(bytes)?);
                self.format(format_args!(r#"{{"$numberDecimal":"{number}"}}"#));
            }
            kind::DATE => {
                let millis = i64::from_le_bytes(fixed(bytes)?);
                self.format(format_args!(r#"{{"$date":{{"$numberLong":"{millis}"}}}}"#));
            }
            kind::TIMESTAMP => {
                let bits = u64::from_le_bytes(fixed(bytes)?);
                self.format(format_args!(r#"{{"$timestamp":{{"t":{},"i":{}}}}}"#, bits >> 32, bits as u32));
            }
            kind::OBJECT_ID => self.object_id(fixed(bytes)?),
            kind::BINARY => {
                let [.., subtype] = fixed::<5>(bytes)?;
                let content = bytes.get(if subtype == OLD_BINARY { 9 } else { 5 }..).ok_or_else(malformed)?;
                let content = Base64Display::new(content, &STANDARD);
                self.format(format_args!(
                    r#"{{"$binary":{{"base64":"{content}","subType":"{subtype:02x}"}}}}"#
                ));
            }
            kind::REGEX => {
                let mut parts = bytes.split(|&byte| byte == 0);
                self.put(r#"{"$regularExpression":{"pattern":"#);
                self.string(parts.next().unwrap_or_default())?;
                self.put(r#","options":"#);
                self.string(parts.next().unwrap_or_default())?;
                self.put("}}");
            }
            kind::CODE | kind::SYMBOL => {
                self.put(if element.kind == kind::CODE { r#"{"$code":"# } else { r#"{"$symbol":"# });
                self.string(split_string(bytes)?.0)?;
                self.put("}");
            }
            kind::CODE_WITH_SCOPE => {
                let (code, scope) = split_string(bytes.get(4..).ok_or_else(malformed)?)?;
                self.put(r#"{"$code":"#);
                self.string(code)?;
                self.put(r#","$scope":"#);
                self.container(scope, false, depth)?;
                self.put("}");
            }
            kind::DB_POINTER => {
                let (namespace, id) = split_string(bytes)?;
                self.put(r#"{"$dbPointer":{"$ref":"#);
                self.string(namespace)?;
                self.put(r#","$id":"#);
                self.object_id(fixed(id)?);
                self.put("}}");
            }
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn double(&mut self, number: f64) {
        self.put(r#"{"$numberDouble":""#);
        match number {
            f64::INFINITY => self.put("Infinity"),
            f64::NEG_INFINITY => self.put("-Infinity"),
            // The shortest digits that read back as the same number.
            _ => self.format(format_args!("{number:?}")),
        }
        self.put(r#""}"#);
    }

    fn object_id(&mut self, id: [u8; 12]) {
        let mut wide = [0; 16];
        wide[4..].copy_from_slice(&id);
        self.format(format_args!(r#"{{"$oid":"{:024x}"}}"#, u128::from_be_bytes(wide)));
    }

    fn string(&mut self, bytes: &[u8]) -> Result<()> {
        let text = std::str::from_utf8(bytes)
            .map_err(|_| Error::failed("it holds text that is not UTF-8, which JSON cannot express"))?;
        serde_json::to_writer(&mut self.text, text).map_err(Error::failed)
    }

    fn put(&mut self, text: &str) {
        self.text.extend_from_slice(text.as_bytes());
    }

    fn format(&mut self, text: Arguments<'_>) {
        // Writing to a vector cannot fail.
        let _ = self.text.write_fmt(text);
    }
}

fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N]> {
    bytes.first_chunk().copied().ok_or_else(malformed)
}

/// The content of the string at the start of `bytes`, and what follows the string.
fn split_string(bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let length = u32::from_le_bytes(fixed(bytes)?) as usize;
    match bytes[4..].split_at_checked(length) {
        Some(([content @ .., 0], rest)) => Ok((content, rest)),
        _ => Err(malformed()),
    }
}

fn malformed() -> Error {
    Error::damaged("malformed BSON")
}
