//! A statement without its literals and comments that can still be planned. Lists of values and of
//! rows are cut to two entries.

use std::hash::Hasher;

use twox_hash::XxHash64;

use super::lexer::Kind;
use super::redact::is_value;
use super::text::Text;

/// Whether its first word is that of a statement whose route a layout can change.
pub fn may_use_rows(text: &Text<'_>) -> bool {
    let verbs = [
        "SELECT", "(", "WITH", "TABLE", "INSERT", "REPLACE", "UPDATE", "DELETE", "CALL", "LOAD",
        "HANDLER",
    ];
    text.is_any(0, &verbs)
}

/// Shows `visit` the tokens that are kept, each with whether it is a value, until it returns false.
fn each_kept(text: &Text<'_>, mut visit: impl FnMut(usize, bool) -> bool) {
    let (mut at, mut is_in_order) = (0, false);
    // Where the second entry of a list ends, and where the list does.
    let mut cut = None;
    // No list inside another is looked into, since that would take quadratic time.
    let mut scanned = 0;
    while at < text.len() {
        if let Some((_, end)) = cut.take_if(|(second, _): &mut (usize, usize)| *second == at) {
            at = end;
            continue;
        }
        is_in_order = text.is(at, "BY")
            || (is_in_order && !text.is_any(at, &["(", ")", "LIMIT", "HAVING", "SELECT"]));
        let is_ordinal = is_in_order
            && text.kind(at) == Some(Kind::Integer)
            && text.bytes(at).len() < 3
            && text.follows(at, &["BY", ","]);
        if !visit(at, is_value(text, at) && !is_ordinal) {
            return;
        }
        let first = match () {
            () if at < scanned || !text.is(at + 1, "(") => None,
            () if text.is_any(at, &["VALUES", "VALUE"]) => Some(at + 1),
            () => text.is(at, "IN").then_some(at + 2),
        };
        let is_entry = |at| {
            is_value(text, at) || (text.is(at, "(") && !text.is_any(at + 1, &["SELECT", "WITH"]))
        };
        let next = |&at: &usize| {
            Some(text.step(at) + 1).filter(|&next| text.is(next - 1, ",") && is_entry(next))
        };
        let entries = std::iter::successors(first.filter(|&at| is_entry(at)), next);
        for (number, end) in entries.map(|at| text.step(at)).enumerate() {
            cut = if number == 1 { Some((end, end)) } else { cut.map(|(second, _)| (second, end)) };
            scanned = end;
        }
        at += 1;
    }
}

/// The same for all statements that differ only in their values, their quotes or their letter case.
pub fn fingerprint(keyspace: &str, text: &Text<'_>) -> u64 {
    let mut hasher = XxHash64::default();
    hasher.write(keyspace.as_bytes());
    each_kept(text, |at, is_value| {
        hasher.write_u8(0);
        for byte in text.bytes(at).iter().filter(|byte| !is_value && **byte != b'`') {
            hasher.write_u8(byte.to_ascii_lowercase());
        }
        true
    });
    hasher.finish()
}

/// Equal literals get equal stand-ins of their own kind. `None` if it is longer than `limit` bytes.
pub fn example(text: &Text<'_>, limit: usize) -> Option<Vec<u8>> {
    let (mut sql, mut literals) = (Vec::new(), Vec::new());
    each_kept(text, |at, is_value| {
        let (token, is_apart) =
            (text.bytes(at), at > 0 && text.tokens[at - 1].end < text.tokens[at].start);
        sql.extend(is_apart.then_some(b' '));
        if is_value && token != b"?" {
            let number =
                1 + literals.iter().position(|own| *own == token).unwrap_or(literals.len());
            literals.extend((number > literals.len()).then_some(token));
            let is_number = matches!(text.kind(at), Some(Kind::Integer | Kind::Fraction));
            sql.extend(
                if is_number { format!("{number}") } else { format!(" '{number}'") }.bytes(),
            );
        } else {
            sql.extend(token.iter().take(limit));
        }
        sql.len() < limit
    });
    (sql.len() < limit).then_some(sql)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn values_are_replaced_and_lists_cut() {
        let lexed = |sql| Lexed::whole(sql, Dialect::default()).unwrap();
        for (sql, alike, wanted) in [
            (
                "select a /* ssn */ from t where b in (7, 8, 9) and c=7 and d='x' order by 2 limit 5, 6",
                "SELECT `a` FROM t WHERE b IN (?, ?) AND c = ? AND d = ? ORDER BY 2 LIMIT ?, ?",
                "select a from t where b in (1, 2) and c=1 and d= '3' order by 2 limit 4, 5",
            ),
            (
                "insert into t values (5, 6), (5, 7), (8, 9) on duplicate key update a = values(a)",
                "insert into t values (1, 2), (3, 4) on duplicate key update a = values(a)",
                "insert into t values (1, 2), (1, 3) on duplicate key update a = values(a)",
            ),
        ] {
            assert_eq!(example(&lexed(sql).text(), 200).unwrap(), wanted.as_bytes());
            assert_eq!(
                fingerprint("k", &lexed(sql).text()),
                fingerprint("k", &lexed(alike).text())
            );
            assert_eq!(example(&lexed(sql).text(), 20), None);
        }
    }
}
