//! What a client selects as its database: `keyspace[:shard][@type]`.

use crate::catalog::View;
use crate::gate::accounts::Account;
use crate::routing::range::ShardName;
use crate::topology::names::TabletType;
use crate::wire::error::{Code, ServerError};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub database: Option<String>,
    pub shard: Option<ShardName>,
    pub tablet_type: TabletType,
}

impl Default for Target {
    fn default() -> Self {
        Self { database: None, shard: None, tablet_type: TabletType::Primary }
    }
}

impl Target {
    /// What selects it again. `None` without a database.
    pub fn name(&self) -> Option<String> {
        let mut name = self.database.clone()?;
        if let Some(shard) = &self.shard {
            name += &format!(":{shard}");
        }
        if self.tablet_type != TabletType::Primary {
            name += &format!("@{}", self.tablet_type);
        }
        Some(name)
    }

    /// Selects the database in which a statement was prepared. Returns the target to put back.
    pub fn enter_prepared(&mut self, database: &Option<String>) -> Option<Self> {
        (*database != self.database).then(|| {
            let own =
                Self { database: database.clone(), shard: None, tablet_type: self.tablet_type };
            std::mem::replace(self, own)
        })
    }

    /// `@replica` alone keeps the current database.
    pub fn select(&self, name: &[u8], account: &Account, view: &View) -> Result<Self, ServerError> {
        let name = String::from_utf8_lossy(name.get(..200).unwrap_or(name));
        let unknown =
            |why: &str| Code::UNKNOWN_DATABASE.with(format!("Unknown database '{name}'{why}"));
        let (place, tablet_type) = name.rsplit_once('@').unwrap_or((&name, "primary"));
        let tablet_type = tablet_type
            .parse()
            .ok()
            .filter(|tablet_type| TabletType::SERVING.contains(tablet_type));
        let tablet_type =
            tablet_type.ok_or_else(|| unknown(": after @ comes primary, replica or rdonly"))?;
        if place.is_empty() {
            return Ok(Self { tablet_type, shard: None, ..self.clone() });
        }
        if ["information_schema", "performance_schema"]
            .iter()
            .any(|system| system.eq_ignore_ascii_case(place))
        {
            return Ok(Self { database: Some(place.to_lowercase()), shard: None, tablet_type });
        }
        let (database, shard) = place
            .rsplit_once([':', '/'])
            .map_or((place, None), |(name, shard)| (name, Some(shard)));
        account.require(database)?;
        let keyspace = view
            .keyspaces
            .get(database)
            .filter(|keyspace| !keyspace.is_standby())
            .ok_or_else(|| view.why_missing(database).unwrap_or_else(|| unknown("")))?;
        let find = |shard: &str| {
            let wanted: ShardName = shard.parse().ok()?;
            keyspace.record.shards.keys().find(|known| known.same_range(&wanted)).cloned()
        };
        let shard = shard
            .map(|shard| {
                find(shard).ok_or_else(|| unknown(": no such shard; see SHOW VITESS_SHARDS"))
            })
            .transpose()?;
        Ok(Self { database: Some(database.into()), shard, tablet_type })
    }
}
