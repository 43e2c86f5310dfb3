//! The labels of an ENUM or a SET.

use super::lexer::{Dialect, Kind};
use super::split::Lexed;

/// How many a type such as `enum('a','b')` has.
pub fn count(declared: &str) -> usize {
    Lexed::whole(declared, Dialect::default()).map_or(0, |lexed| {
        lexed.text().tokens.iter().filter(|token| token.kind == Kind::String).count()
    })
}
