//! One entry of a select list: its expression and its name.

use super::charset::Charset;
use super::lexer::Kind;
use super::outline::Outline;
use super::splice::Edit;
use super::text::{Span, Text};
use super::{expr, quote};

/// Words that an operand must follow.
const OPERATORS: &[&str] = &[
    "AND", "OR", "XOR", "NOT", "IS", "LIKE", "REGEXP", "RLIKE", "DIV", "MOD", "COLLATE", "BINARY",
    "ESCAPE", "OVER", "BETWEEN", "IN", "CASE", "WHEN", "THEN", "ELSE", "INTERVAL", "FROM", "FOR",
    "LEADING", "TRAILING", "BOTH",
];
/// The longest name that MySQL gives a column by itself.
const MAX_NAME_BYTES: usize = 255;
/// The longest name that a column of a derived table may be given.
const MAX_COLUMN_NAME: usize = 64;

#[derive(Debug, Clone)]
pub struct Item {
    pub value: Span,
    pub has_alias: bool,
    /// Its alias, or the name of the column that it is.
    pub name: Option<String>,
}

impl Item {
    pub fn of(text: &Text<'_>, span: Span) -> Self {
        if !ends_in_alias(text, &span) {
            let name = expr::column(text, span.clone()).map(|column| column.name);
            return Self { value: span, has_alias: false, name };
        }
        let last = span.end - 1;
        let quoted = || Some(text.dialect.charset.decode(&text.string(last)?)?.into_owned());
        let value = span.start..last - usize::from(text.is(last - 1, "AS"));
        Self { value, has_alias: true, name: text.name(last).or_else(quoted) }
    }

    pub fn list(text: &Text<'_>, span: Span) -> Vec<Self> {
        text.list(span).into_iter().map(|item| Self::of(text, item)).collect()
    }

    /// Whether it is `*` or `table.*`.
    pub fn is_star(&self, text: &Text<'_>) -> bool {
        text.follows(self.value.end, &["*"])
    }
}

/// The edited entries of select lists that MySQL names after their text, and that may keep that name.
pub fn named_by_text(
    text: &Text<'_>,
    outline: &Outline,
    is_edited: impl Fn(&Span) -> bool,
) -> Vec<Span> {
    let outermost = outline.blocks.first().map(|block| block.list.clone()).unwrap_or_default();
    let outermost = std::cell::LazyCell::new(|| text.list(outermost));
    let needs_name = |span: &Span| {
        let item = Item::of(text, span.clone());
        (text.source(span.clone()).len() <= MAX_COLUMN_NAME || outermost.contains(span))
            && !item.has_alias
            && !item.is_star(text)
    };
    outline.items.iter().filter(|span| is_edited(span) && needs_name(span)).cloned().collect()
}

/// Gives an entry its own text as an alias, so that it keeps its name when that text is edited.
pub fn keep_name<Sql: From<Vec<u8>> + PartialEq>(text: &Text<'_>, item: &Span) -> Edit<Sql> {
    let (mut name, charset) = (text.source(item.clone()).to_vec(), text.dialect.charset);
    let mut end = name.len().min(MAX_NAME_BYTES);
    if charset == Charset::Utf8 {
        // A name holds no character of four bytes.
        let held = |letter: char| if letter.len_utf8() == 4 { '?' } else { letter };
        let whole: String = String::from_utf8_lossy(&name).chars().map(held).collect();
        end = (0..=MAX_NAME_BYTES).rfind(|&at| whole.is_char_boundary(at)).unwrap_or(0);
        name = whole.into();
    } else if end < name.len() {
        // The cut must not split a character.
        end = name[..end].iter().rposition(u8::is_ascii).map_or(0, |last| last + 1);
    }
    let name = quote::name_bytes(&name[..end], charset);
    Edit::new(item.end..item.end, [b"AS ".as_slice(), &name].concat())
}

fn ends_in_alias(text: &Text<'_>, item: &Span) -> bool {
    let Some(last) = item.end.checked_sub(1).filter(|last| *last > item.start) else {
        return false;
    };
    let before = last - 1;
    match text.kind(last) {
        _ if text.is(before, "AS") => true,
        _ if !ends_operand(text, before) => false,
        Some(Kind::String) => {
            let introduces = text.kind(before) == Some(Kind::Word)
                && text.bytes(before).strip_prefix(b"_").is_some_and(is_charset);
            let is_national = text.is(before, "N")
                && text.tokens.get(before).map(|token| token.end)
                    == text.tokens.get(last).map(|token| token.start);
            !(introduces
                || is_national
                || text.kind(before) == Some(Kind::String)
                || text.is_any(before, &["DATE", "TIME", "TIMESTAMP"]))
        }
        Some(Kind::Word) => !closes_expression(text, item.start..last),
        _ => text.is_name(last),
    }
}

/// Whether an operand can end with this token.
pub fn ends_operand(text: &Text<'_>, at: usize) -> bool {
    match text.kind(at) {
        Some(Kind::Symbol) => text.is_any(at, &[")", "}"]),
        // Elsewhere it is a column.
        _ if text.is(at, "ESCAPE") => !(at > 0 && ends_operand_plainly(text, at - 1)),
        _ => ends_operand_plainly(text, at),
    }
}

fn ends_operand_plainly(text: &Text<'_>, at: usize) -> bool {
    text.is(at, ")")
        || (text.kind(at) != Some(Kind::Symbol)
            && !text.is_any(at, OPERATORS)
            && !text.is(at, "SELECT"))
}

/// Whether the word after `span` is the END of a CASE or the unit of an INTERVAL in it. Both words
/// can be names too, so each is matched with what it closes.
fn closes_expression(text: &Text<'_>, span: Span) -> bool {
    let (mut cases, mut intervals) = (0usize, 0usize);
    for at in text.outermost(span.clone()) {
        let is_function = || text.inside(at + 1).is_some_and(|inner| text.list(inner).len() > 1);
        if text.is(at, "CASE") {
            cases += 1;
        } else if text.is(at, "INTERVAL") {
            intervals += usize::from(!is_function());
        } else if at > span.start && ends_operand(text, at - 1) {
            cases = cases.saturating_sub(text.is(at, "END").into());
            intervals = intervals.saturating_sub(is_unit(text, at).into());
        }
    }
    (cases > 0 && text.is(span.end, "END")) || (intervals > 0 && is_unit(text, span.end))
}

fn is_charset(name: &[u8]) -> bool {
    const NAMES: &str = "armscii8 ascii big5 binary cp1250 cp1251 cp1256 cp1257 cp850 cp852 cp866 cp932 dec8 \
        eucjpms euckr gb18030 gb2312 gbk geostd8 greek hebrew hp8 keybcs2 koi8r koi8u latin1 latin2 latin5 latin7 \
        macce macroman sjis swe7 tis620 ucs2 ujis utf16 utf16le utf32 utf8 utf8mb3 utf8mb4";
    NAMES.split(' ').any(|known| known.as_bytes().eq_ignore_ascii_case(name))
}

fn is_unit(text: &Text<'_>, at: usize) -> bool {
    const UNITS: [&str; 9] =
        ["MICROSECOND", "SECOND", "MINUTE", "HOUR", "DAY", "WEEK", "MONTH", "QUARTER", "YEAR"];
    text.keyword(at).trim_start_matches("SQL_TSI_").split('_').all(|part| UNITS.contains(&part))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn an_alias_is_told_from_the_word_that_ends_an_expression() {
        for (sql, alias) in [
            ("day + interval term day", None),
            ("day + interval term day day", Some("day")),
            ("day + interval day day", None),
            ("interval 1 day + month year", Some("year")),
            ("interval(a, 1, 2) day", Some("day")),
            ("a + interval (1 + 2) hour_minute", None),
            ("case when end then end end", None),
            ("case when end then end end end", Some("end")),
            ("n 'x'", Some("x")),
            ("n'x'", None),
            ("_id 'x'", Some("x")),
            ("_latin1 'x'", None),
            ("a between b and c", None),
            ("a like b escape c", None),
            ("{d '2020-01-01'} d", Some("d")),
        ] {
            let lexed = Lexed::new(sql, Dialect::default()).unwrap();
            let item = Item::of(&lexed.text(), 0..lexed.text().len());
            assert_eq!(item.name.as_deref(), alias, "{sql}");
        }
    }
}
