//! Values as people read them.

use std::fmt::Display;

use tidemark::Point;
pub use tidemark_model::text::escaped;

pub fn bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// With commas between the thousands.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// A number, and the form of its noun that goes with it.
pub fn counted(number: u64, one: &str, many: &str) -> String {
    format!("{} {}", count(number), if number == 1 { one } else { many })
}

pub fn documents(number: u64) -> String {
    counted(number, "document", "documents")
}

pub fn objects(number: u64) -> String {
    counted(number, "object", "objects")
}

pub fn contents(document_count: u64, collection_count: u64) -> String {
    format!("{} in {}", documents(document_count), counted(collection_count, "collection", "collections"))
}

/// A point as commands take it, and its time.
pub fn point(point: Point) -> String {
    format!("{point} ({})", point.utc())
}

/// Columns with no borders.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(escaped));
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

/// One line for each item, after `label`.
pub fn labelled(label: &str, items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| format!("{label}{}\n", escaped(item))).collect()
}

/// Text that is laid out in lines already, with nothing else in it that could drive the terminal.
pub fn printable(text: &str) -> String {
    text.split('\n').map(escaped).collect::<Vec<_>>().join("\n")
}

/// Hides the login of any URL, such as a connection string that was given in place of a path.
pub fn without_passwords(text: &str) -> String {
    let hide = |word: &str| match (word.find(":/"), word.rfind('@')) {
        (Some(scheme), Some(host)) if scheme < host && !word.contains("USER:PASSWORD@") => {
            format!("{}://…{}", &word[..scheme], &word[host..])
        }
        _ => word.to_owned(),
    };
    text.split(' ').map(hide).collect::<Vec<_>>().join(" ")
}

/// The name that a variant has in JSON.
pub fn name(variant: &impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

pub fn period(period: &tidemark::Period) -> String {
    match period.from == period.to {
        true => point(period.from),
        false => format!("{} to {}", point(period.from), point(period.to)),
    }
}
