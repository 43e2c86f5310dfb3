//! MySQL's JSON: its stored form, the edits of a partial update, and SQL that rebuilds a value.

mod edits;
mod sql;
mod stored;
mod text;

pub use edits::put_edited;
pub use sql::put_expression;
pub use text::{put_document, put_string};
