//! Changes of a keyspace's tables and of its VSchema: what is refused before one runs, and what
//! is recorded after it.

pub mod backfill;
pub mod checks;
pub mod enforcement;
pub mod meter;
pub mod objects;
pub mod pending;
pub mod record;
pub mod turn;
pub mod unfinished;
pub mod violations;
pub mod vschema;
