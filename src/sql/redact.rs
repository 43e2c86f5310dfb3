//! A statement as logs and statistics may show it. No literal and no comment may get through.

use std::hash::Hasher;

use twox_hash::XxHash64;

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
    write_shape(text, MAX_TEXT_BYTES, sql);
}

/// The same, up to about so many bytes.
pub fn write_shape(text: &Text<'_>, limit: usize, sql: &mut Vec<u8>) {
    let is_value = |at| is_value(text, at);
    let mut at = 0;
    sql.clear();
    while at < text.len() && sql.len() < limit {
        if at > 0 && !(text.is_any(at, &[",", ")", "."]) || text.is_any(at - 1, &["(", "."])) {
            sql.push(b' ');
        }
        sql.extend(if is_value(at) { b"?" } else { text.bytes(at) }.iter().take(limit));
        let first = at;
        while is_value(at) && text.is(at + 1, ",") && is_value(at + 2) {
            at += 2;
        }
        sql.extend_from_slice(if at > first { b", ..." } else { b"" });
        let next = past_rows(text, at);
        sql.extend_from_slice(if next > at + 1 { b", ..." } else { b"" });
        at = next;
    }
}

/// The next token, or if this one ends a row of values, that after the rows that follow it.
fn past_rows(text: &Text<'_>, at: usize) -> usize {
    let mut next = at + 1;
    while text.is(at, ")") && text.are(next, &[",", "("]) && is_datum(text, next + 2) {
        next = text.step(next + 1);
    }
    next
}

/// Whether a value begins there, or a word that a client sends in place of one.
fn is_datum(text: &Text<'_>, at: usize) -> bool {
    is_value(text, at + usize::from(text.is(at, "-")))
        || (text.is_any(at, &["NULL", "DEFAULT", "TRUE", "FALSE"])
            && !text.follows(at, &["IS", "NOT"]))
}

/// The same for statements that differ only in their values, the lengths of their lists, their
/// comments, backticks or letter case, and for what [`write_shape`] makes of them. Query rules store it.
pub fn shape_hash(text: &Text<'_>) -> u64 {
    let (mut hasher, mut at, mut is_after_value) = (XxHash64::default(), 0, false);
    while at < text.len() {
        let is_in_list = is_after_value && text.is(at, ",") && is_datum(text, at + 1);
        if text.are(at, &[",", ".", ".", "."]) {
            at += 4;
        } else if is_in_list || is_datum(text, at) {
            at += usize::from(is_in_list);
            at += 1 + usize::from(text.is(at, "-"));
            hasher.write(if is_in_list { b"" } else { b"\0?" });
            is_after_value = true;
        } else {
            hasher.write_u8(0);
            text.bytes(at)
                .iter()
                .filter(|byte| **byte != b'`')
                .for_each(|byte| hasher.write_u8(byte.to_ascii_lowercase()));
            (at, is_after_value) = (past_rows(text, at), false);
        }
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn statements_of_one_shape_have_one_hash_and_so_has_the_shape_itself() {
        let lex = |sql: &[u8]| Lexed::whole(sql, Dialect::default()).unwrap();
        let mut all = Vec::new();
        for alike in [
            &[
                "select a from t where b in (1)",
                "SELECT `a` /* x */ FROM T WHERE b IN ('x',-2, ?, null)",
            ][..],
            &["select a from t where b = 1 limit 5", "select a from t where b = -1.5 limit 2, 3"],
            &["select a from t where b is null"],
            &["select a from t where c is null"],
            &["insert t values (1, 2)", "insert t values (null, 'a'), (-1, default), (2, 3)"],
            &[
                "insert t values (1) on duplicate key update v = 1",
                "insert t values (1), (2) on duplicate key update v = 7",
            ],
        ] {
            let hash = shape_hash(&lex(alike[0].as_bytes()).text());
            for sql in alike {
                let (lexed, mut shape) = (lex(sql.as_bytes()), Vec::new());
                without_literals(&lexed.text(), &mut shape);
                assert_eq!(
                    [lexed, lex(&shape)].map(|own| shape_hash(&own.text())),
                    [hash; 2],
                    "{sql}"
                );
            }
            assert!(!all.contains(&hash), "{alike:?}");
            all.push(hash);
        }
        assert_eq!(all[0], 3_714_265_942_331_547_629, "stored rules have this hash");
    }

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
