//! Names as they are shown to people. A name can hold any character, and must stay text.

use std::fmt::{Display, Write};

/// Whether a terminal would act on the character: start a line, run a code or reorder the text.
fn is_active(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with line breaks and escape codes written as `\n` and `\u{1b}`.
/// Escaping it again changes nothing.
pub fn escaped(text: impl Display) -> String {
    let text = text.to_string();
    if !text.contains(is_active) {
        return text;
    }
    let mut shown = String::new();
    for character in text.chars() {
        match is_active(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// `word` as one argument of a shell command, on one line.
pub fn shell_word(word: &str) -> String {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.,/:@+".contains(character);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    if !word.contains(is_active) {
        return format!("'{}'", word.replace('\'', r"'\''"));
    }
    let mut quoted = String::from("$'");
    for character in word.chars() {
        if is_active(character) || matches!(character, '\'' | '\\') {
            // Octal, since shells disagree on where a hexadecimal escape ends.
            for byte in character.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(quoted, "\\{byte:03o}");
            }
        } else {
            quoted.push(character);
        }
    }
    quoted + "'"
}

/// The pattern that matches `name` and nothing else.
pub fn literal_pattern(name: &str) -> String {
    name.replace('\\', r"\\").replace('*', r"\*")
}
