//! MySQL's character sets, and their text as the UTF-8 that MySQL itself would give.

mod exceptions;
mod multi_byte;
mod single_byte;

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use mysql_common::collations::{Collation, CollationId};

use self::multi_byte::MultiByte;

#[derive(Clone, Copy)]
pub struct Charset {
    name: &'static str,
    max_bytes: u8,
    form: Form,
}

#[derive(Clone, Copy)]
enum Form {
    Binary,
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
    Utf32,
    SingleByte(&'static [char]),
    MultiByte(&'static MultiByte),
}

static SINGLE_BYTE: LazyLock<[(&str, Vec<char>); 25]> = LazyLock::new(|| {
    single_byte::SETS.map(|(name, last)| {
        let first = (0..=u8::MAX).take(256 - last.chars().count()).map(char::from);
        (name, first.chain(last.chars()).collect())
    })
});

impl Charset {
    pub const BINARY: Self = Self { name: "binary", max_bytes: 1, form: Form::Binary };

    pub fn of_collation(id: u16) -> Option<Self> {
        let unicode = [
            ("utf8mb4", 4, Form::Utf8),
            ("utf8mb3", 3, Form::Utf8),
            ("ucs2", 2, Form::Utf16(u16::from_be_bytes)),
            ("utf16", 4, Form::Utf16(u16::from_be_bytes)),
            ("utf16le", 4, Form::Utf16(u16::from_le_bytes)),
            ("utf32", 4, Form::Utf32),
        ];
        let single = SINGLE_BYTE.iter().map(|(name, chars)| (*name, 1, Form::SingleByte(chars)));
        let multi =
            multi_byte::SETS.iter().map(|(name, max, set)| (*name, *max, Form::MultiByte(set)));
        let all = unicode.into_iter().chain(single).chain(multi);
        let all = all.map(|(name, max_bytes, form)| Self { name, max_bytes, form });
        let collation = Collation::resolve(CollationId::from(id));
        std::iter::once(Self::BINARY).chain(all).find(|set| set.name == collation.charset())
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    /// The most bytes in a character.
    pub fn max_bytes(self) -> u8 {
        self.max_bytes
    }

    pub fn is_binary(self) -> bool {
        matches!(self.form, Form::Binary)
    }

    /// Whether it is UTF-8 already, or not text at all.
    pub fn needs_no_conversion(self) -> bool {
        matches!(self.form, Form::Binary | Form::Utf8)
    }

    /// What separates the members of a SET.
    pub(super) fn comma(self) -> &'static [u8] {
        match self.form {
            Form::Utf16(_) if self.name == "utf16le" => b",\0",
            Form::Utf16(_) => b"\0,",
            Form::Utf32 => b"\0\0\0,",
            _ => b",",
        }
    }

    /// A code with no character becomes `?`, as in a SELECT. What UTF-8 cannot hold, such as half
    /// a surrogate pair, becomes U+FFFD. Binary strings are read as UTF-8.
    pub fn to_utf8(self, mut bytes: &[u8]) -> Cow<'_, str> {
        let or_replacement = |char: Option<char>| char.unwrap_or(char::REPLACEMENT_CHARACTER);
        match self.form {
            Form::Utf16(unit) => {
                let units = bytes.as_chunks().0.iter().map(|pair| unit(*pair));
                char::decode_utf16(units).map(Result::ok).map(or_replacement).collect()
            }
            Form::Utf32 => {
                let units = bytes.as_chunks().0.iter().map(|four| u32::from_be_bytes(*four));
                units.map(char::from_u32).map(or_replacement).collect()
            }
            Form::SingleByte(chars) if !bytes.is_ascii() || self.name == "swe7" => {
                bytes.iter().filter_map(|byte| chars.get(usize::from(*byte)).copied()).collect()
            }
            Form::MultiByte(set) if !bytes.is_ascii() => {
                std::iter::from_fn(|| set.next(&mut bytes)).collect()
            }
            // The strict check is the faster one.
            _ => {
                str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
            }
        }
    }
}

impl PartialEq for Charset {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Charset {}

impl fmt::Debug for Charset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
