//! A statement as logs and statistics may show it. No literal and no comment may get through.

use super::lexer::Kind;
use super::text::Text;

const MAX_TEXT_BYTES: usize = 400;

pub(super) fn is_value(text: &Text<'_>, at: usize) -> bool {
    text.kind(at).is_some_and(|kind| {
        kind.is_literal() || matches!(kind, Kind::Placeholder | Kind::Unterminated)
    })
}

/// The statement with `?` for each literal, and without comments. Lists of values are cut short.
pub fn without_literals(text: &Text<'_>, sql: &mut Vec<u8>) {
    let is_value = |at| is_value(text, at);
    let mut at = 0;
    sql.clear();
    while at < text.len() && sql.len() < MAX_TEXT_BYTES {
        if at > 0 && !(text.is_any(at, &[",", ")", "."]) || text.is_any(at - 1, &["(", "."])) {
            sql.push(b' ');
        }
        sql.extend(if is_value(at) { b"?" } else { text.bytes(at) }.iter().take(MAX_TEXT_BYTES));
        let first = at;
        while is_value(at) && text.is(at + 1, ",") && is_value(at + 2) {
            at += 2;
        }
        sql.extend_from_slice(if at > first { b", ..." } else { b"" });
        if text.are(at, &[")", ",", "("]) && is_value(at + 3) {
            at = text.len();
            sql.extend_from_slice(b", ...");
        }
        at += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn no_literal_and_no_comment_is_kept() {
        for (sql, shape) in [
            (
                "select a.b /* ssn 1 */ from t where c in (1, 'x', 0x2) and d = \"y\" -- z",
                "select a.b from t where c in (?, ...) and d = ?",
            ),
            ("insert into t values (1, 2), (3, 4)", "insert into t values (?, ...), ..."),
            ("select 'never ends", "select ?"),
        ] {
            let mut kept = Vec::new();
            without_literals(&Lexed::whole(sql, Dialect::default()).unwrap().text(), &mut kept);
            assert_eq!(str::from_utf8(&kept), Ok(shape));
        }
    }
}
