//! What the lexer must know of a client's character set: which bytes belong together.
//! In some Asian sets the second byte of a character can look like a quote or a backslash.

use std::borrow::Cow;

use mysql_common::collations::{Collation, CollationId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Charset {
    Utf8,
    Latin1,
    ShiftJis,
    Gbk,
    Big5,
    /// Another set in which a byte under 0x80 is never part of a longer character.
    Other,
}

impl Charset {
    pub fn named(name: &str) -> Self {
        match name {
            "utf8mb4" | "utf8mb3" | "utf8" | "binary" => Self::Utf8,
            "latin1" => Self::Latin1,
            "sjis" | "cp932" => Self::ShiftJis,
            "gbk" | "gb18030" => Self::Gbk,
            "big5" => Self::Big5,
            _ => Self::Other,
        }
    }

    /// How many bytes to step over so as not to land on a second byte that looks like ASCII.
    pub fn step(self, bytes: &[u8]) -> usize {
        match (self, bytes) {
            (Self::ShiftJis, [0x81..=0x9f | 0xe0..=0xfc, 0x40..=0x7e | 0x80..=0xfc, ..])
            | (Self::Gbk, [0x81..=0xfe, 0x40..=0x7e | 0x80..=0xfe, ..])
            | (Self::Big5, [0xa1..=0xf9, 0x40..=0x7e | 0xa1..=0xfe, ..]) => 2,
            _ => 1,
        }
    }

    /// Whether a byte over 0x7f separates words, as Latin-1's no-break space does.
    pub fn is_space(self, byte: u8) -> bool {
        self == Self::Latin1 && byte == 0xa0
    }

    /// Where the character `a` or `b` first stands.
    pub fn find(self, bytes: &[u8], a: u8, b: u8) -> Option<usize> {
        if matches!(self, Self::Utf8 | Self::Latin1 | Self::Other) {
            return memchr::memchr2(a, b, bytes);
        }
        let mut at = 0;
        loop {
            let rest = bytes.get(at..)?;
            if [a, b].contains(rest.first()?) {
                return Some(at);
            }
            at += self.step(rest);
        }
    }

    /// A name as the schema spells it, or `None` where the gate cannot convert it.
    pub fn decode(self, bytes: &[u8]) -> Option<Cow<'_, str>> {
        if self == Self::Utf8 || bytes.is_ascii() {
            return str::from_utf8(bytes).ok().map(Cow::Borrowed);
        }
        let latin1 = self == Self::Latin1 && !bytes.iter().any(|byte| (0x80..0xa0).contains(byte));
        latin1.then(|| bytes.iter().map(|&byte| char::from(byte)).collect())
    }

    /// The opposite of [`Self::decode`].
    pub fn encode(self, name: &str) -> Option<Cow<'_, [u8]>> {
        if self == Self::Utf8 || name.is_ascii() {
            return Some(Cow::Borrowed(name.as_bytes()));
        }
        name.chars().map(|char| u8::try_from(char).ok().filter(|_| self == Self::Latin1)).collect()
    }
}

/// Whether ASCII text is stored byte for byte in this character set.
pub fn holds_ascii(charset: &str) -> bool {
    !matches!(charset, "ucs2" | "utf16" | "utf16le" | "utf32" | "swe7")
}

/// The character set and the name of the collation that a handshake gives by number.
pub fn collation_by_id(id: u16) -> Option<(String, String)> {
    let known = CollationId::from(id);
    let collation = Collation::resolve(known);
    (known != CollationId::UNKNOWN_COLLATION_ID)
        .then(|| (collation.charset().to_owned(), collation.collation().to_owned()))
}

/// The name of a collation's character set.
pub fn of_collation(collation: &str) -> &str {
    collation.split('_').next().unwrap_or_default()
}
