//! The expression of a functional key part.

use super::lexer::{Dialect, Kind};
use super::quote;
use super::split::Lexed;
use super::text::{Span, Text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyExpression {
    /// It means the same under any `sql_mode`.
    pub sql: String,
    pub columns: Vec<String>,
    /// Whether it gives a JSON array, each of whose elements is a value of the key.
    pub is_array: bool,
}

/// `information_schema` prints the text as a string's inside, and each of its bytes as a character.
fn as_written(printed: &str) -> Option<Vec<u8>> {
    let bytes = printed.chars().map(|byte| u8::try_from(byte).ok());
    let quoted = [b"'".as_slice(), &bytes.collect::<Option<Vec<u8>>>()?, b"'"].concat();
    Some(Lexed::whole(quoted, Dialect::default()).ok()?.text().string(0)?.into())
}

impl KeyExpression {
    pub fn read(printed: &str) -> Option<Self> {
        let lexed = Lexed::whole(as_written(printed)?, Dialect::default()).ok()?;
        Self::of(&lexed.text(), 0..lexed.text().len(), |_| false)
    }

    /// `is_column` says which bare words are columns.
    pub fn of(text: &Text<'_>, span: Span, is_column: impl Fn(&str) -> bool) -> Option<Self> {
        let is_array = text.is(span.start, "CAST") && text.is(span.end.saturating_sub(2), "ARRAY");
        let span = match is_array {
            true => {
                span.start + 2
                    ..text
                        .outermost(text.inside(span.start + 1)?)
                        .filter(|&at| text.is(at, "AS"))
                        .last()?
            }
            false => span,
        };
        let (mut sql, mut columns) = (Vec::new(), Vec::new());
        for at in span.clone() {
            if at > span.start {
                sql.extend(
                    text.between(text.tokens[at - 1].end as usize, text.tokens[at].start as usize),
                );
            }
            let token = text.bytes(at);
            let is_plain = token.is_ascii() && !token.contains(&b'\\');
            let is_named = |name: &String| {
                token.starts_with(b"`") || (is_column(name) && !text.is(at + 1, "("))
            };
            match (text.string(at).filter(|_| !is_plain), text.name(at).filter(is_named)) {
                _ if text.kind(at) == Some(Kind::Unterminated) => return None,
                (Some(bytes), _) if text.bytes(at.saturating_sub(1)).starts_with(b"_") => {
                    sql.extend(format!(" X'{}'", hex::encode(bytes)).bytes())
                }
                (_, Some(name)) => {
                    sql.extend(quote::name(&name).bytes());
                    columns.extend(Some(name).filter(|name| !columns.contains(name)));
                }
                _ => sql.extend(token),
            }
        }
        Some(Self { sql: String::from_utf8(sql).ok()?, columns, is_array })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_information_schema_prints() {
        let read = KeyExpression::read(
            r"if((`s` = _utf8mb4\'a\'),concat(`Ã©`,_utf8mb4\'Ã©\\\\\\\'\'),`s`)",
        )
        .unwrap();
        assert_eq!(read.sql, "if((`s` = _utf8mb4'a'),concat(`é`,_utf8mb4 X'c3a95c27'),`s`)");
        assert_eq!(read.columns, ["s", "é"]);
        let read =
            KeyExpression::read(r"cast(json_extract(`j`,_utf8mb4\'$.z\') as unsigned array)")
                .unwrap();
        assert_eq!((read.sql.as_str(), read.is_array), ("json_extract(`j`,_utf8mb4'$.z')", true));
    }
}
