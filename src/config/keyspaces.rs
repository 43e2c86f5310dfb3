//! The keyspaces that the config file declares.

use std::collections::HashSet;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use super::{Config, file};
use crate::control::arguments::{AddTablet, CreateKeyspace};
use crate::control::commands::keyspaces::first_shards;
use crate::control::declare::Declared;
use crate::routing::vschema::VSchema;
use crate::topology::ShardId;
use crate::topology::names::{TabletType, check_keyspace_name};

impl Config {
    pub(super) fn keyspaces(&self) -> Result<Vec<Declared>> {
        let mut names = HashSet::new();
        let read = |entry: &toml::Spanned<file::Keyspace>| {
            let place =
                || format!("line {}: keyspace `{}`", self.line(entry.span()), entry.get_ref().name);
            self.keyspace(entry.get_ref(), &mut names).with_context(place)
        };
        self.file.keyspaces.iter().map(read).collect()
    }

    /// `names` has all that is declared so far.
    fn keyspace(&self, keyspace: &file::Keyspace, names: &mut HashSet<String>) -> Result<Declared> {
        let name = &keyspace.name;
        let mut claim = |what: String| {
            names.replace(what).map_or(Ok(()), |what| Err(anyhow!("{what} is declared twice")))
        };
        check_keyspace_name(name).map_err(Error::msg)?;
        claim(format!("keyspace {name}"))?;
        ensure!(
            keyspace.tablets_of.is_none() || keyspace.shards.is_empty(),
            "it has tablets_of, so it cannot have shards of its own"
        );
        let vschema = match keyspace.vschema.as_ref().map(|path| self.beside(path)) {
            Some(path) => {
                let parsed = std::fs::read(&path)
                    .map_err(Error::from)
                    .and_then(|bytes| VSchema::parse(&bytes).map_err(Error::msg));
                parsed.with_context(|| path.display().to_string())?
            }
            None => VSchema::empty(keyspace.sharded.unwrap_or(keyspace.shards.len() > 1)),
        };
        ensure!(
            keyspace.sharded.is_none_or(|sharded| sharded == vschema.sharded),
            "`sharded` contradicts its VSchema"
        );
        let serving: Vec<_> = keyspace
            .shards
            .iter()
            .filter(|shard| shard.serving != Some(false))
            .map(|shard| shard.name.clone())
            .collect();
        ensure!(keyspace.shards.is_empty() || !serving.is_empty(), "none of its shards serves");
        let (serving, mut shards, mut tablets) =
            (first_shards(&serving, &vschema)?, Vec::new(), Vec::new());
        for shard in &keyspace.shards {
            let (id, mut primary) =
                (ShardId { keyspace: name.clone(), shard: shard.name.clone() }, None);
            claim(format!("shard {id}"))?;
            for file::Tablet { alias, address, kind } in &shard.tablets {
                claim(format!("tablet {alias}")).and(claim(format!("address {address}")))?;
                if *kind == TabletType::Primary && primary.replace(alias.clone()).is_some() {
                    bail!("shard {id} has two primaries");
                }
                let kind = if *kind == TabletType::Primary { TabletType::Replica } else { *kind };
                tablets.push(AddTablet {
                    shard: id.clone(),
                    alias: alias.clone(),
                    address: address.clone(),
                    kind,
                });
            }
            shards.push((id, primary));
        }
        let (collation, tablets_of) = (keyspace.collation.clone(), keyspace.tablets_of.clone());
        let create = CreateKeyspace {
            keyspace: name.clone(),
            shards: serving,
            durability: keyspace.durability,
            collation,
            tablets_of,
            watch_only: keyspace.watch_only,
        };
        Ok(Declared { create, vschema, shards, tablets })
    }
}
