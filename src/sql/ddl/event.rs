//! Reads what `SHOW CREATE EVENT` prints.

use crate::sql::text::Text;

pub fn body<'a>(text: &Text<'a>) -> Option<&'a [u8]> {
    let start = (0..text.len()).find(|&at| text.is(at, "DO"))? + 1;
    Some(text.source_from(start))
}

/// The statement for the same event, which does not run.
pub fn disabled(text: &Text<'_>) -> Option<Vec<u8>> {
    let start = (0..text.len()).find(|&at| text.is(at, "PRESERVE"))?;
    let end = (start..text.len()).find(|&at| text.is_any(at, &["COMMENT", "DO"]))?;
    let (head, tail) = (text.tokens[start].end as usize, text.tokens[end].start as usize);
    Some([&text.request[..head], b" DISABLE ", &text.request[tail..]].concat())
}
