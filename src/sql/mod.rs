//! Reads SQL as far as routing needs. It never prints SQL from a tree: every rewrite splices the
//! client's own bytes.

pub mod body;
pub mod charset;
pub mod control;
pub mod ddl;
pub mod directives;
pub mod effects;
pub mod expr;
pub mod fulltext;
pub mod functions;
pub mod hints;
pub mod item;
pub mod key_expression;
pub mod labels;
pub mod lexer;
pub mod metadata;
pub mod mode;
pub mod options;
pub mod outline;
pub mod pattern;
pub mod quote;
pub mod redact;
pub mod row_filter;
pub mod splice;
pub mod split;
pub mod stand_ins;
pub mod strategy;
pub mod table_sizes;
pub mod template;
pub mod temporary;
pub mod text;
pub mod value;
pub mod vschema;

/// How deep subqueries and brackets are followed. MySQL stops at 63 nested SELECTs.
pub const MAX_DEPTH: usize = 64;
