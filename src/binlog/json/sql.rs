//! SQL for a JSON value that prints as the given text again.
//!
//! MySQL's JSON parser makes a double of every number with a fraction, and not always the nearest
//! one. A document with a number that it would change is built from SQL's own numbers.

use super::text::put_double;
use crate::binlog::literal::{is_number, put_string};
use crate::wire::codec::Malformed;

pub fn put_expression(text: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    if tokens(text).all(|token| !is_number(token) || survives_parsing(token)) {
        put_parsed(text, out);
        return Ok(());
    }
    let (mut tokens, mut depth) = (tokens(text).peekable(), 0_usize);
    while let Some(token) = tokens.next() {
        match token {
            b"[" | b"{" => {
                depth += 1;
                let function = if token == b"[" { "JSON_ARRAY(" } else { "JSON_OBJECT(" };
                out.extend_from_slice(function.as_bytes());
            }
            // Brackets and commas must not reach outside the value.
            b"]" | b"}" => {
                depth = depth.checked_sub(1).ok_or(Malformed)?;
                out.push(b')');
            }
            b"," | b":" if depth > 0 => out.push(b','),
            key if tokens.peek().is_some_and(|next| *next == b":") => {
                let key: String = serde_json::from_slice(key).map_err(|_| Malformed)?;
                put_string("utf8mb4", key.as_bytes(), out);
            }
            number if is_number(number) && !survives_parsing(number) => {
                out.extend_from_slice(b"CAST(");
                out.extend_from_slice(number);
                if is_double(number) && !number.contains(&b'e') {
                    out.extend_from_slice(b"e0");
                }
                out.extend_from_slice(b" AS JSON)");
            }
            scalar => put_parsed(scalar, out),
        }
        if depth == 0 {
            break;
        }
    }
    if depth == 0 && tokens.next().is_none() { Ok(()) } else { Err(Malformed) }
}

fn put_parsed(text: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"CAST(");
    put_string("utf8mb4", text, out);
    out.extend_from_slice(b" AS JSON)");
}

/// Whether a double prints like this. Any other number with a fraction was a DECIMAL.
fn is_double(number: &[u8]) -> bool {
    let value = str::from_utf8(number).ok().and_then(|text| text.parse().ok());
    let mut printed = Vec::new();
    value.is_some_and(|value| put_double(value, &mut printed).is_ok()) && printed == number
}

/// Up to 15 digits, the parser's one division is exact.
fn survives_parsing(number: &[u8]) -> bool {
    let integer = str::from_utf8(number).ok().and_then(|text| text.parse::<i128>().ok());
    match integer {
        Some(integer) => (i128::from(i64::MIN)..=i128::from(u64::MAX)).contains(&integer),
        None => number.len() <= 16 && !number.contains(&b'e') && is_double(number),
    }
}

/// Punctuation, strings with their quotes, and bare words.
fn tokens(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    let punctuation = |byte: &u8| b"[]{},: ".contains(byte);
    std::iter::from_fn(move || {
        rest = rest.trim_ascii_start();
        let length = match rest.first()? {
            b'"' => {
                let mut escaped = true;
                let closes = |byte: &u8| {
                    let plain = !std::mem::take(&mut escaped);
                    escaped = plain && *byte == b'\\';
                    plain && *byte == b'"'
                };
                rest.iter().position(closes).map(|quote| quote + 1)
            }
            first if punctuation(first) => Some(1),
            _ => rest.iter().position(punctuation),
        };
        rest.split_off(..length.unwrap_or(rest.len()))
    })
}
