//! `shardgate keys`: shows and chooses which keys hold across shards.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::control::Controller;
use crate::control::arguments::NamedTables;
use crate::routing::constraints::{Constraints, Kind, NamedTable};
use crate::routing::model::Model;
use crate::schema::{enforcement, violations};
use crate::topology::records::KeyspaceRecord;

/// The tables that are meant.
fn tables_of<'a>(
    model: &'a Model,
    named: &NamedTables,
) -> Result<(Constraints<'a>, Vec<NamedTable<'a>>)> {
    let keys =
        Constraints::of(model).context("its schema cannot be read; see `shardgate status`")?;
    let find =
        |name: &String| keys.table(name).with_context(|| format!("there is no table `{name}`"));
    let tables: Result<_> = match named.tables.as_slice() {
        [] => keys.schema.tables.keys().map(find).collect(),
        names => names.iter().map(find).collect(),
    };
    Ok((keys, tables?))
}

fn or_else(lines: Vec<String>, none: &str) -> String {
    if lines.is_empty() { none.into() } else { lines.join("\n") }
}

const NONE_SPANS: &str = "no key spans shards, so MySQL enforces all of them";

impl Controller {
    async fn current_model(&self, keyspace: &str) -> Result<Model> {
        self.term.snapshot().keyspace(keyspace)?;
        self.directory.follow_topology();
        self.directory.refresh(keyspace).await?;
        self.directory.model(keyspace)
    }

    pub(super) async fn keys_status(&self, named: &NamedTables) -> Result<String> {
        let model = self.current_model(&named.keyspace).await?;
        let (keys, tables) = tables_of(&model, named)?;
        let (mut lines, mut has_unenforced) = (Vec::new(), false);
        for table in tables.into_iter().filter(|_| model.spread) {
            let unique = keys.global_keys(table).into_iter().map(|key| (Kind::Unique, key.name));
            let links = table.links().filter(|link| keys.is_enforced(link));
            for (kind, key) in unique.chain(links.map(|link| (Kind::Foreign, link.name))) {
                lines.push(format!(
                    "{} key `{key}` of `{}` is enforced across shards",
                    kind.name(),
                    table.name
                ));
            }
            lines.extend(keys.warnings(table.name));
            has_unenforced |= keys.has_unenforced(table.name);
        }
        lines.extend(has_unenforced.then(|| {
            format!(
                "to enforce keys across shards: {}",
                enforcement::way_out(&self.directory, &model.name)
            )
        }));
        Ok(or_else(lines, NONE_SPANS))
    }

    /// The rows are checked again once a table is listed, since a write may have come behind the first
    /// search. Those of a table that is listed already are only checked.
    pub(super) async fn enforce_keys(&self, named: &NamedTables) -> Result<String> {
        let model = self.current_model(&named.keyspace).await?;
        let (keys, tables) = tables_of(&model, named)?;
        if let Some(why) = enforcement::obstacle(&self.directory, &model.name) {
            bail!("no key can be enforced across shards: {why}");
        }
        let kinds = tables.iter().flat_map(|table| Kind::ALL.map(|kind| (*table, kind)));
        let (mut lines, mut faults) = (Vec::new(), Vec::new());
        for (table, kind) in
            kinds.filter(|(table, kind)| model.spread && keys.has_spanning(*kind, table.name))
        {
            let mut found = self.find_violations(keys, table, kind).await?;
            if found.is_empty() && !model.enforced.tables(kind).contains(table.name) {
                let list = |record: &mut KeyspaceRecord| {
                    Ok(record.enforced_keys.tables_mut(kind).insert(table.name.into()))
                };
                self.term.edit_keyspace(&model.name, list).await?;
                self.directory.follow_topology();
                found = self.find_violations(keys, table, kind).await?;
            }
            if found.is_empty() {
                lines.push(format!(
                    "the {} keys of `{}` are enforced across shards",
                    kind.name(),
                    table.name
                ));
            }
            faults.extend(found);
        }
        ensure!(
            faults.is_empty(),
            "some keys do not hold; mend these rows, and run this again\n{}",
            [faults, lines].concat().join("\n")
        );
        Ok(or_else(lines, NONE_SPANS))
    }

    async fn find_violations(
        &self,
        keys: Constraints<'_>,
        table: NamedTable<'_>,
        kind: Kind,
    ) -> Result<Vec<String>> {
        let view = self.directory.view();
        let keyspace = view.keyspaces.get(&keys.model.name).context("the keyspace is gone")?;
        let (name, mut lines) = (table.name, Vec::new());
        match kind {
            Kind::Unique => {
                for key in keys.enforceable_keys(table) {
                    for values in
                        violations::duplicates(&self.directory, keyspace, table, &key).await?
                    {
                        lines.push(format!("`{name}` has several rows with {}", values.describe()));
                    }
                }
            }
            Kind::Foreign => {
                for link in keys.spanning(name) {
                    let Some(parent) = keys.table(&link.key.parent) else { continue };
                    for values in
                        violations::orphans(&self.directory, keyspace, link, parent).await?
                    {
                        lines.push(format!(
                            "`{name}` has rows with {}, and `{}` has no such parent",
                            values.describe(),
                            parent.name
                        ));
                    }
                }
            }
        }
        Ok(lines)
    }

    pub(super) async fn relax_keys(&self, named: &NamedTables) -> Result<String> {
        let model = self.current_model(&named.keyspace).await?;
        let (_, tables) = tables_of(&model, named)?;
        let is_meant = |name: &String| {
            named.tables.is_empty() || tables.iter().any(|table| table.name == name)
        };
        let unlist = |record: &mut KeyspaceRecord| {
            let mut lines = Vec::new();
            for kind in Kind::ALL {
                let listed = record.enforced_keys.tables_mut(kind);
                let relaxed: BTreeSet<String>;
                (relaxed, *listed) = std::mem::take(listed).into_iter().partition(is_meant);
                let line = |table| {
                    format!(
                        "the {} keys of `{table}` are enforced only within each shard",
                        kind.name()
                    )
                };
                lines.extend(relaxed.into_iter().map(line));
            }
            Ok(lines)
        };
        Ok(or_else(
            self.term.edit_keyspace(&model.name, unlist).await?,
            "no such key was enforced across shards",
        ))
    }
}
