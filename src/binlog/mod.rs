//! Rows out of MySQL, from its binary log and from a table copy, as the same bytes either way.
//! Nothing here touches a socket, and no input may make it panic or allocate without bound.

mod charset;
mod chunk;
mod decoder;
mod definition;
mod dump;
mod error;
mod events;
mod frames;
mod images;
mod json;
mod key_range;
mod literal;
mod number;
mod output;
mod payload;
mod queue;
mod row;
mod table;
mod table_map;
mod temporal;

pub use charset::Charset;
pub use chunk::ChunkRows;
pub use decoder::{Decoder, Item, Xa};
pub use definition::{Definition, Key};
pub use dump::{AtEnd, DUMP_COMMAND, dump_request, dump_settings};
pub use error::Error;
pub use events::Statement;
pub use literal::{SESSION_SETTINGS, put_literal};
pub use output::{JsonRows, put_json_string};
pub use row::{Change, Row};
pub use table::{Column, Table, Type, flag};
