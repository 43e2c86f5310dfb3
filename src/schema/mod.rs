//! Changes of a keyspace's VSchema.

pub mod vschema;
