//! SQL for a JSON document that MySQL has printed. Parsing the text alone would turn `1.50` into
//! `1.5` and may miss the last digit of a double, so such numbers are put back one by one.

use crate::sql::quote;

/// A double with no more digits than this is parsed exactly.
const EXACT_DIGITS: usize = 15;
/// The paths into a document can be far longer than it is.
const MAX_REPAIR_BYTES: usize = 64 << 20;

enum Step<'a> {
    /// With its quotes.
    Key(&'a [u8]),
    Index(usize),
}

/// `None` if the SQL would be too long.
pub fn literal(text: &[u8]) -> Option<String> {
    let (mut path, mut repairs, mut rest) = (Vec::new(), String::new(), text);
    while let Some(first) = rest.first() {
        let length = match first {
            b'"' => string_length(rest),
            b'-' | b'0'..=b'9' => rest
                .iter()
                .take_while(|byte| byte.is_ascii_digit() || b"-+.e".contains(byte))
                .count(),
            _ => 1,
        };
        let (token, after) = rest.split_at(length);
        match (first, path.last_mut()) {
            (b'{', _) => path.push(Step::Key(b"")),
            (b'[', _) => path.push(Step::Index(0)),
            (b'}' | b']', _) => drop(path.pop()),
            (b',', Some(Step::Index(index))) => *index += 1,
            (b'"', Some(Step::Key(key))) if after.starts_with(b":") => *key = token,
            (b'-' | b'0'..=b'9', _) => {
                repairs.extend(
                    inexact(token).map(|number| format!(", {}, {number}", path_sql(&path))),
                );
                if repairs.len() > MAX_REPAIR_BYTES {
                    return None;
                }
            }
            _ => {}
        }
        rest = after;
    }
    let document = quote::bytes("utf8mb4", text);
    Some(if repairs.is_empty() { document } else { format!("JSON_REPLACE({document}{repairs})") })
}

fn string_length(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(byte) = text.get(at).filter(|byte| **byte != b'"') {
        at += if *byte == b'\\' { 2 } else { 1 };
    }
    text.len().min(at + 1)
}

/// SQL for a number that would not be printed the same after parsing.
fn inexact(token: &[u8]) -> Option<String> {
    let text = str::from_utf8(token).ok()?;
    if text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok() {
        return None;
    }
    let double: f64 = text.parse().ok()?;
    let point = if double.fract() == 0.0 { ".0" } else { "" };
    if !text.contains('e') && format!("{double}{point}") != text {
        return Some(text.into());
    }
    (text.len() > EXACT_DIGITS || text.contains('e')).then(|| format!("{double:e}"))
}

fn path_sql(path: &[Step<'_>]) -> String {
    let mut text = b"$".to_vec();
    for step in path {
        match step {
            Step::Key(key) => text.extend([b".", *key].concat()),
            Step::Index(index) => text.extend(format!("[{index}]").bytes()),
        }
    }
    quote::bytes("utf8mb4", &text)
}
