//! Splits SQL into tokens exactly where MySQL does, in any client character set.
//! It refuses nothing for its syntax: what it cannot read, MySQL will report.

use super::charset::Charset;
use super::mode::SqlMode;

/// The most tokens in one request. It bounds the memory that a request costs.
pub const MAX_TOKENS: usize = 8_000_000;

/// The settings that change where tokens begin and end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dialect {
    pub charset: Charset,
    pub ansi_quotes: bool,
    pub backslash_escapes: bool,
    /// As in versioned comments: 8.4.2 is 80402.
    pub version: u32,
}

impl Default for Dialect {
    fn default() -> Self {
        Self {
            charset: Charset::Utf8,
            ansi_quotes: false,
            backslash_escapes: true,
            version: 80_400,
        }
    }
}

impl Dialect {
    pub fn with_sql_mode(self, sql_mode: &str) -> Self {
        let has = |name| SqlMode(sql_mode).has(name);
        Self {
            ansi_quotes: has("ANSI_QUOTES"),
            backslash_escapes: !has("NO_BACKSLASH_ESCAPES"),
            ..self
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A keyword or a bare name.
    Word,
    /// A name that cannot be a keyword: quoted, or joined to a dot.
    Name,
    UserVariable,
    SystemVariable,
    Symbol,
    Placeholder,
    /// A string, name or comment that never ends.
    Unterminated,
    Integer,
    /// A number with a point or an exponent.
    Fraction,
    String,
    Hex,
    Bits,
}

impl Kind {
    pub fn is_literal(self) -> bool {
        self as u8 >= Self::Integer as u8
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Token {
    pub kind: Kind,
    /// Whether it stands in a versioned comment that the server executes.
    pub versioned: bool,
    pub start: u32,
    pub end: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TooManyTokens;

/// Lexes from `start` to just past the next `;`, or to the end, and returns where it stopped.
/// One call reads no further because a statement can change the dialect of the next.
pub fn lex(
    sql: &[u8],
    start: usize,
    dialect: Dialect,
    tokens: &mut Vec<Token>,
) -> Result<usize, TooManyTokens> {
    let versioned = tokens.last().is_some_and(|token| token.versioned);
    let mut lexer = Lexer { sql, at: start, dialect, versioned };
    while let Some(&byte) = sql.get(lexer.at) {
        let start = lexer.at;
        let Some(kind) = lexer.token(byte, tokens) else { continue };
        if tokens.len() >= MAX_TOKENS {
            return Err(TooManyTokens);
        }
        lexer.at = lexer.at.min(sql.len());
        tokens.push(Token {
            kind,
            versioned: lexer.versioned,
            start: start as u32,
            end: lexer.at as u32,
        });
        if byte == b';' {
            break;
        }
    }
    Ok(lexer.at.min(sql.len()))
}

const WORD_BYTES: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] =
            (byte as u8).is_ascii_alphanumeric() || matches!(byte as u8, b'_' | b'$' | 0x80..);
        byte += 1;
    }
    table
};

fn is_word(byte: u8) -> bool {
    WORD_BYTES[usize::from(byte)]
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | 0x09..=0x0d)
}

struct Lexer<'a> {
    sql: &'a [u8],
    at: usize,
    dialect: Dialect,
    versioned: bool,
}

impl Lexer<'_> {
    fn peek(&self, ahead: usize) -> u8 {
        self.sql.get(self.at + ahead).copied().unwrap_or(0)
    }

    fn rest(&self) -> &[u8] {
        self.sql.get(self.at..).unwrap_or_default()
    }

    fn run(&self, ahead: usize, test: impl Fn(&u8) -> bool) -> usize {
        self.rest().iter().skip(ahead).take_while(|byte| test(byte)).count()
    }

    /// Reads one token, or skips one gap and returns `None`.
    #[inline]
    fn token(&mut self, byte: u8, before: &[Token]) -> Option<Kind> {
        if is_space(byte) || (byte >= 0x80 && self.dialect.charset.is_space(byte)) {
            self.at += 1;
            return None;
        }
        let touching = before.last().filter(|token| token.end as usize == self.at);
        if is_word(byte) && touching.is_some_and(|token| self.is_dot(token)) {
            self.word();
            return Some(Kind::Name);
        }
        let next = self.peek(1);
        Some(match byte {
            b'0'..=b'9' => self.number(),
            b'x' | b'X' if next == b'\'' => self.prefixed(Kind::Hex),
            b'b' | b'B' if next == b'\'' => self.prefixed(Kind::Bits),
            b'\'' => self.quoted(Kind::String),
            b'"' if !self.dialect.ansi_quotes => self.quoted(Kind::String),
            b'"' | b'`' => self.quoted(Kind::Name),
            b'@' => self.variable(),
            b'?' => self.take(1, Kind::Placeholder),
            b'#' => return self.line_comment(),
            b'-' if next == b'-' && (self.peek(2) <= b' ' || self.peek(2) == 0x7f) => {
                return self.line_comment();
            }
            b'/' if next == b'*' => return self.comment(),
            b'*' if next == b'/' && self.versioned => {
                self.versioned = false;
                self.at += 2;
                return None;
            }
            b'.' if next.is_ascii_digit()
                && !touching.is_some_and(|token| token.kind == Kind::Name) =>
            {
                self.number()
            }
            b'$' if self.dialect.version >= 80_100 && self.dollar_tag().is_some() => {
                self.dollar_quoted()
            }
            _ if is_word(byte) => self.word(),
            _ => self.symbol(),
        })
    }

    fn is_dot(&self, token: &Token) -> bool {
        token.kind == Kind::Symbol && self.sql.get(token.start as usize) == Some(&b'.')
    }

    fn take(&mut self, length: usize, kind: Kind) -> Kind {
        self.at += length;
        kind
    }

    #[inline]
    fn word(&mut self) -> Kind {
        loop {
            match self.peek(0) {
                byte @ 0x80.. if self.dialect.charset.is_space(byte) => break,
                0x80.. => self.at += self.dialect.charset.step(self.rest()),
                byte if is_word(byte) => self.at += 1,
                b'.' if is_word(self.peek(1)) => return Kind::Name,
                _ => break,
            }
        }
        Kind::Word
    }

    fn symbol(&mut self) -> Kind {
        let length = match [self.peek(0), self.peek(1), self.peek(2)] {
            [b'<', b'=', b'>'] | [b'-', b'>', b'>'] => 3,
            [b'<' | b'>' | b'!' | b':', b'=', _]
            | [b'<', b'>' | b'<', _]
            | [b'>' | b'-', b'>', _]
            | [b'|', b'|', _]
            | [b'&', b'&', _] => 2,
            _ => 1,
        };
        self.take(length, Kind::Symbol)
    }

    fn number(&mut self) -> Kind {
        let radix = match [self.peek(0), self.peek(1)] {
            [b'0', b'x'] => Some((self.run(2, u8::is_ascii_hexdigit), Kind::Hex)),
            [b'0', b'b'] => Some((self.run(2, |byte| matches!(byte, b'0' | b'1')), Kind::Bits)),
            _ => None,
        };
        if let Some((digits @ 1.., kind)) = radix
            && !is_word(self.peek(2 + digits))
        {
            return self.take(2 + digits, kind);
        }
        self.at += self.run(0, u8::is_ascii_digit);
        let mut kind = Kind::Integer;
        if self.peek(0) == b'.' {
            kind = self.take(1 + self.run(1, u8::is_ascii_digit), Kind::Fraction);
        }
        if matches!(self.peek(0), b'e' | b'E') {
            let head = 1 + usize::from(matches!(self.peek(1), b'+' | b'-'));
            if let digits @ 1.. = self.run(head, u8::is_ascii_digit) {
                return self.take(head + digits, Kind::Fraction);
            }
        }
        let next = self.peek(0);
        if kind == Kind::Integer && is_word(next) && !self.dialect.charset.is_space(next) {
            return self.word();
        }
        kind
    }

    fn prefixed(&mut self, kind: Kind) -> Kind {
        self.at += 1;
        self.quoted(kind)
    }

    fn quoted(&mut self, kind: Kind) -> Kind {
        let quote = self.peek(0);
        let escapes = kind == Kind::String && self.dialect.backslash_escapes;
        self.at += 1;
        loop {
            let found =
                self.dialect.charset.find(self.rest(), quote, if escapes { b'\\' } else { quote });
            let Some(offset) = found else {
                self.at = self.sql.len();
                return Kind::Unterminated;
            };
            self.at += offset;
            if self.peek(0) == quote && self.peek(1) != quote {
                return self.take(1, kind);
            }
            self.at += 2;
        }
    }

    /// The length of the `$tag$` that opens the body of a routine in another language.
    fn dollar_tag(&self) -> Option<usize> {
        let name = self.run(1, |byte| *byte != b'$' && is_word(*byte));
        (self.peek(1 + name) == b'$').then_some(name + 2)
    }

    fn dollar_quoted(&mut self) -> Kind {
        let (tag, body) = self.rest().split_at(self.dollar_tag().unwrap_or(0));
        match memchr::memmem::find(body, tag) {
            Some(length) => self.take(length + 2 * tag.len(), Kind::Name),
            None => self.take(self.rest().len(), Kind::Unterminated),
        }
    }

    fn variable(&mut self) -> Kind {
        let system = self.peek(1) == b'@';
        let kind = if system { Kind::SystemVariable } else { Kind::UserVariable };
        self.at += 1 + usize::from(system);
        loop {
            match self.peek(0) {
                b'`' | b'\'' | b'"' => {
                    let quoting = if self.peek(0) == b'`' { Kind::Name } else { Kind::String };
                    return if self.quoted(quoting) == quoting { kind } else { Kind::Unterminated };
                }
                b'.' => self.at += 1,
                _ => {
                    self.word();
                    if self.peek(0) != b'.' {
                        return kind;
                    }
                }
            }
        }
    }

    fn line_comment(&mut self) -> Option<Kind> {
        self.at += memchr::memchr2(b'\n', 0, self.rest()).unwrap_or(self.rest().len());
        None
    }

    fn comment(&mut self) -> Option<Kind> {
        let mut nesting_left = 0;
        if self.peek(2) == b'!' {
            let digits = match self.run(3, u8::is_ascii_digit) {
                6 if is_space(self.peek(9)) && self.dialect.version >= 80_034 => 6,
                5.. => 5,
                _ => 0,
            };
            let needs =
                (0..digits).fold(0, |sum, at| sum * 10 + u32::from(self.peek(3 + at) - b'0'));
            if needs <= self.dialect.version {
                self.versioned = true;
                self.at += 3 + digits;
                return None;
            }
            // A skipped versioned comment may hold one level of comments; a plain one may not.
            nesting_left = 1;
        }
        self.at += 2;
        let mut depth = 0;
        while self.at < self.sql.len() {
            match [self.peek(0), self.peek(1)] {
                [b'*', b'/'] if depth == 0 => {
                    self.at += 2;
                    return None;
                }
                [b'*', b'/'] => (depth, self.at) = (depth - 1, self.at + 2),
                [b'/', b'*'] if depth < nesting_left => (depth, self.at) = (depth + 1, self.at + 2),
                _ => self.at += 1,
            }
        }
        Some(Kind::Unterminated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(sql: &[u8], dialect: Dialect) -> String {
        let mut tokens = Vec::new();
        lex(sql, 0, dialect, &mut tokens).unwrap();
        let text = |token: &Token| {
            let text = String::from_utf8_lossy(&sql[token.start as usize..token.end as usize]);
            if token.kind.is_literal() { format!("<{text}>") } else { text.into_owned() }
        };
        tokens.iter().map(text).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn tokens_end_where_mysql_ends_them() {
        for (sql, expected) in [
            (r"a='it''s \' x'", r"a = <'it''s \' x'>"),
            (
                "1e3 1e 1abc .5 1. 0x1F 0x1G x'0a' b'1'",
                "<1e3> 1e 1abc <.5> <1.> <0x1F> 0x1G <x'0a'> <b'1'>",
            ),
            ("t.1e3 t.select `a``b`.5c", "t . 1e3 t . select `a``b` . 5c"),
            ("1--1 -- tail\n2 # more\n3", "<1> - - <1> <2> <3>"),
            ("/*!80000 a, */ /*!99999 b /* c */ d */ /* e /* f */ g /*! h*/", "a , g h"),
            ("@a.b:=@@session.x<=>@`q r`", "@a.b := @@session.x <=> @`q r`"),
            ("a; b", "a ;"),
        ] {
            assert_eq!(split(sql.as_bytes(), Dialect::default()), expected);
        }
    }

    #[test]
    fn sql_mode_and_charset_move_the_end_of_a_string() {
        let plain = Dialect::default();
        assert_eq!(split(br"'x\' a", plain.with_sql_mode("NO_BACKSLASH_ESCAPES")), r"<'x\'> a");
        assert_eq!(split(br#""x\" a"#, plain.with_sql_mode("ANSI_QUOTES")), r#""x\" a"#);
        let gbk = Dialect { charset: Charset::named("gbk"), ..plain };
        assert!(split(b"'\xbf\x5c' a", gbk).ends_with("'> a"));
        assert!(!split(b"'\xbf\x5c' a", plain).contains('<'));
    }
}
