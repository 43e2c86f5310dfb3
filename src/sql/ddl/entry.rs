//! The comment in which a dump's `CREATE TABLE` carries the table's VSchema entry. Its version is
//! one that no MySQL has, so MySQL skips it, and unlike a plain comment no client strips it.

use crate::sql::text::{ObjectName, Text};

const START: &str = "/*!999999 shardgate vschema ";
const END: &str = " */";

/// `json` gets escapes for all that a client, MySQL or a character set could read otherwise.
pub fn comment(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ 0..=127) if !b"*/;'`#".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    format!("{START}{}{END}", String::from_iter(json.encode_utf16().map(escape)))
}

/// The JSON of such a comment after the statement's last token.
pub(super) fn carried(text: &Text<'_>) -> Option<String> {
    let tail = String::from_utf8_lossy(text.tail());
    Some(tail.split_once(START)?.1.split_once(END)?.0.into())
}

/// The table of a `SHOW CREATE TABLE`.
pub fn shown_table(text: &Text<'_>) -> Option<ObjectName> {
    text.are(0, &["SHOW", "CREATE", "TABLE"]).then(|| text.object(3))?.map(|(table, _)| table)
}
