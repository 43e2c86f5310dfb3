//! Names and small enumerations that users type and records store.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Gives a type with `FromStr` and `Display` the conversions that serde's `try_from` needs.
macro_rules! stored_as_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}

stored_as_text!(TabletAlias, TabletType, Durability, Address, super::ShardId);

pub fn is_plain(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

pub fn check_keyspace_name(name: &str) -> Result<(), String> {
    if !is_plain(name) || crate::routing::model::is_system_schema(name) || name == "_shardgate" {
        return Err(format!(
            "`{name}` cannot name a keyspace: use up to 64 letters, digits, `_` and `-`, and no system schema's name"
        ));
    }
    Ok(())
}

/// A tablet's name: its cell and a number, as in `zone1-0000000100`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TabletAlias {
    pub cell: String,
    pub uid: u32,
}

impl FromStr for TabletAlias {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.rsplit_once('-').filter(|(cell, _)| is_plain(cell));
        parts
            .and_then(|(cell, uid)| Some(Self { cell: cell.into(), uid: uid.parse().ok()? }))
            .ok_or_else(|| {
                format!("`{text}` is not a tablet alias: write CELL-NUMBER, as in zone1-100")
            })
    }
}

impl fmt::Display for TabletAlias {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:010}", self.cell, self.uid)
    }
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub enum TabletType {
    Primary,
    #[default]
    Replica,
    Rdonly,
    Drained,
}

impl TabletType {
    /// The types that take queries. A type's discriminant is its place here.
    pub const SERVING: [Self; 3] = [Self::Primary, Self::Replica, Self::Rdonly];

    pub fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Replica => "replica",
            Self::Rdonly => "rdonly",
            Self::Drained => "drained",
        }
    }
}

impl FromStr for TabletType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "primary" | "master" => Ok(Self::Primary),
            "replica" => Ok(Self::Replica),
            "rdonly" => Ok(Self::Rdonly),
            "drained" => Ok(Self::Drained),
            _ => Err(format!(
                "`{text}` is not a tablet type: use primary, replica, rdonly or drained"
            )),
        }
    }
}

impl fmt::Display for TabletType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Who must have a write before its client hears that it is committed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Durability {
    #[default]
    None,
    /// One replica.
    SemiSync,
    /// One replica in another cell.
    CrossCell,
}

impl FromStr for Durability {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().replace('-', "_").as_str() {
            "none" => Ok(Self::None),
            "semi_sync" => Ok(Self::SemiSync),
            "cross_cell" => Ok(Self::CrossCell),
            _ => Err(format!("`{text}` is not a durability: use none, semi_sync or cross_cell")),
        }
    }
}

impl fmt::Display for Durability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::SemiSync => "semi_sync",
            Self::CrossCell => "cross_cell",
        })
    }
}

/// Where a mysqld listens.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (host, port) = text.rsplit_once(':')?;
            let host = host.trim_start_matches('[').trim_end_matches(']');
            let fits = (1..=255).contains(&host.len())
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".:_-".contains(&byte));
            Some(Self {
                host: fits.then(|| host.to_ascii_lowercase())?,
                port: port.parse().ok().filter(|port| *port != 0)?,
            })
        };
        read().ok_or_else(|| format!("`{text}` is not an address: write HOST:PORT"))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{open}{}{close}:{}", self.host, self.port)
    }
}

/// Rises with every change of a shard's primary.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// What `CREATE TABLE` does with a table that has no VSchema entry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum NewTables {
    /// Spread by the first column of the primary key, if that can place rows
    #[default]
    Sharded,
    /// Kept on the first shard
    Whole,
}

impl NewTables {
    pub fn are_sharded(&self) -> bool {
        *self == Self::Sharded
    }
}
