//! Turns names and values into SQL that means the same under every `sql_mode`, and back.

use std::borrow::Cow;

use super::charset::Charset;
use super::text::{ObjectName, Text};
use crate::wire::error::{ServerError, unsupported};

pub fn name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// A table's quoted name, with any database, in the client's character set.
pub fn object(text: &Text<'_>, object: &ObjectName) -> Result<Vec<u8>, ServerError> {
    let parts = object.database.iter().chain([&object.name]).map(|part| encoded(text, part));
    Ok(parts.collect::<Result<Vec<_>, _>>()?.join(&b'.'))
}

/// A column's quoted name in the client's character set.
pub fn encoded(text: &Text<'_>, name: &str) -> Result<Vec<u8>, ServerError> {
    in_charset(text, &self::name(name))
}

/// SQL of the gate's own in the client's character set. Only its names may be beyond ASCII.
pub fn in_charset(text: &Text<'_>, sql: &str) -> Result<Vec<u8>, ServerError> {
    let bytes = text.dialect.charset.encode(sql).map(|bytes| bytes.to_vec());
    bytes.ok_or_else(|| {
        unsupported("this table's names in the connection's character set; connect with utf8mb4")
    })
}

pub fn table(database: &str, table: &str) -> String {
    format!("{}.{}", name(database), name(table))
}

/// Quotes a name that is in a client's character set.
pub fn name_bytes(name: &[u8], charset: Charset) -> Vec<u8> {
    let mut quoted = vec![b'`'];
    let mut rest = name;
    while let Some(at) = charset.find(rest, b'`', b'`') {
        let (head, tail) = rest.split_at(at + 1);
        quoted.extend_from_slice(head);
        quoted.push(b'`');
        rest = tail;
    }
    quoted.extend_from_slice(rest);
    quoted.push(b'`');
    quoted
}

/// A string in the given character set.
pub fn bytes(charset: &str, bytes: &[u8]) -> String {
    format!("_{charset} X'{}'", hex::encode(bytes))
}

/// The same for a value that is stored, or finds its own row. Naming a deprecated character set would
/// earn a warning, so one that has the same bytes stands for it.
pub fn stored(charset: &str, value: &[u8]) -> String {
    let charset = match charset {
        "utf8" | "utf8mb3" => "utf8mb4",
        "dec8" | "hp8" | "macce" | "macroman" | "ucs2" => "binary",
        other => other,
    };
    bytes(charset, value)
}

/// A string for the places that take no hex literal, on a connection with backslash escapes.
pub fn text(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// The content of a quoted string or name.
pub fn unquote(token: &[u8], charset: Charset, backslash_escapes: bool) -> Cow<'_, [u8]> {
    let [quote, body @ .., _] = token else { return Cow::Borrowed(token) };
    let escape = if backslash_escapes { b'\\' } else { *quote };
    let mut rest = body;
    let mut content = Vec::new();
    while let Some(at) = charset.find(rest, *quote, escape) {
        let (head, [mark, escaped, tail @ ..]) = rest.split_at(at) else { break };
        content.extend_from_slice(head);
        match (mark, escaped) {
            (b'\\', b'0') => content.push(0),
            (b'\\', b'b') => content.push(0x08),
            (b'\\', b'n') => content.push(b'\n'),
            (b'\\', b'r') => content.push(b'\r'),
            (b'\\', b't') => content.push(b'\t'),
            (b'\\', b'Z') => content.push(0x1a),
            (b'\\', b'%' | b'_') => content.extend([b'\\', *escaped]),
            _ => content.push(*escaped),
        }
        rest = tail;
    }
    if content.is_empty() {
        return Cow::Borrowed(rest);
    }
    content.extend_from_slice(rest);
    Cow::Owned(content)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_follow_the_sql_mode() {
        assert_eq!(*unquote(br"'a''b\n\%\x'", Charset::Utf8, true), *b"a'b\n\\%x");
        assert_eq!(*unquote(br"'a''b\n'", Charset::Utf8, false), *br"a'b\n");
    }
}
