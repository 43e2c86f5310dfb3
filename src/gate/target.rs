//! What a client selects as its database: `keyspace[:shard][@type]`.

use super::accounts::Account;
use crate::catalog::View;
use crate::routing::range::ShardName;
use crate::topology::names::TabletType;
use crate::wire::error::{Code, ServerError};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub database: Option<String>,
    pub shard: Option<ShardName>,
    pub kind: TabletType,
}

impl Default for Target {
    fn default() -> Self {
        Self { database: None, shard: None, kind: TabletType::Primary }
    }
}

impl Target {
    /// `@replica` alone keeps the current database.
    pub fn select(&self, name: &[u8], account: &Account, view: &View) -> Result<Self, ServerError> {
        let name = String::from_utf8_lossy(name.get(..200).unwrap_or(name));
        let unknown =
            |why: &str| Code::UNKNOWN_DATABASE.with(format!("Unknown database '{name}'{why}"));
        let (place, kind) = name.rsplit_once('@').unwrap_or((&name, "primary"));
        let kind = kind.parse().ok().filter(|kind| TabletType::SERVING.contains(kind));
        let kind = kind.ok_or_else(|| unknown(": after @ comes primary, replica or rdonly"))?;
        if place.is_empty() {
            return Ok(Self { kind, shard: None, ..self.clone() });
        }
        if ["information_schema", "performance_schema"]
            .iter()
            .any(|system| system.eq_ignore_ascii_case(place))
        {
            return Ok(Self { database: Some(place.to_lowercase()), shard: None, kind });
        }
        let (database, shard) = place
            .rsplit_once([':', '/'])
            .map_or((place, None), |(name, shard)| (name, Some(shard)));
        account.require(database)?;
        let keyspace = view.keyspaces.get(database).ok_or_else(|| unknown(""))?;
        let find = |shard: &str| {
            let wanted: ShardName = shard.parse().ok()?;
            keyspace.record.shards.keys().find(|known| known.same_range(&wanted)).cloned()
        };
        let shard = shard
            .map(|shard| {
                find(shard).ok_or_else(|| unknown(": no such shard; see SHOW VITESS_SHARDS"))
            })
            .transpose()?;
        Ok(Self { database: Some(database.into()), shard, kind })
    }
}
