//! `shardgate keys`: shows and chooses which keys hold across shards.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use crate::control::Controller;
use crate::control::arguments::NamedTables;
use crate::control::entries;
use crate::control::meters::Pass;
use crate::routing::constraints::{Constraints, Kind, NamedTable};
use crate::routing::model::Model;
use crate::schema::meter::estimate_rows;
use crate::schema::violations::Extent;
use crate::schema::{enforcement, violations};
use crate::topology::names::TabletType;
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

/// Keeps the answer within what the topology store takes.
const MAX_PASSES: usize = 100;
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
            for column in keys.looked_up(table) {
                lines.push(format!("`{}` has a lookup on `{}`", table.name, column.name));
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
        lines.extend(self.key_passes(named)?.iter().map(Pass::describe));
        Ok(or_else(lines, NONE_SPANS))
    }

    /// The passes that are under way, and those that wait.
    pub(super) fn key_passes(&self, named: &NamedTables) -> Result<Vec<Pass>> {
        self.directory.follow_topology();
        let (view, name) = (self.directory.view(), named.keyspace.as_str());
        let (mut passes, model) = (self.meters.list(name), self.directory.model(name)?);
        let spread = view
            .keyspaces
            .get(name)
            .filter(|own| own.serving(TabletType::Primary).shards.len() > 1);
        let work = match self.entry_failures.get(name) {
            Some(why) => format!("waiting to build entries ({})", *why),
            None => "waiting to build entries".into(),
        };
        for table in
            spread.into_iter().flat_map(|own| entries::due(&own.record, &model).into_keys())
        {
            if passes.iter().all(|pass| pass.table != table) {
                passes.push(Pass { table, work: work.clone(), ..Pass::default() });
            }
        }
        passes.retain(|pass| named.tables.is_empty() || named.tables.contains(&pass.table));
        passes.truncate(MAX_PASSES);
        Ok(passes)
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
                lines.push(match kind {
                    Kind::Lookup => format!("the lookups of `{}` are on", table.name),
                    _ => format!(
                        "the {} keys of `{}` are enforced across shards",
                        kind.name(),
                        table.name
                    ),
                });
            }
            faults.extend(found);
        }
        let rebuild = |record: &mut KeyspaceRecord| {
            record.rebuild_entries(|name| tables.iter().any(|table| table.name == name));
            Ok(())
        };
        self.term.edit_keyspace(&model.name, rebuild).await?;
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
        let rows = estimate_rows(&self.directory, keyspace, (&keyspace.name, name)).await?;
        let meter =
            |key: &str| self.meters.start(&keyspace.name, name, &format!("checking `{key}`"), rows);
        match kind {
            Kind::Lookup => {}
            Kind::Unique => {
                for key in keys.enforceable_keys(table) {
                    for values in violations::duplicates(
                        &self.directory,
                        keyspace,
                        table,
                        (&key, Extent::AllShards),
                        &meter(key.name),
                    )
                    .await?
                    {
                        lines.push(format!("`{name}` has several rows with {}", values.describe()));
                    }
                }
            }
            Kind::Foreign => {
                for link in keys.spanning(name) {
                    let Some(parent) = keys.table(&link.key.parent) else { continue };
                    for values in violations::orphans(
                        &self.directory,
                        keyspace,
                        link,
                        parent,
                        &meter(link.name),
                    )
                    .await?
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
        let is_meant =
            |name: &str| named.tables.is_empty() || tables.iter().any(|table| table.name == name);
        enforcement::withdraw_lookups(&self.directory, &model.name, is_meant).await?;
        let unlist = |record: &mut KeyspaceRecord| {
            let mut lines = Vec::new();
            for kind in Kind::ALL {
                let listed = record.enforced_keys.tables_mut(kind);
                let relaxed: BTreeSet<String>;
                (relaxed, *listed) =
                    std::mem::take(listed).into_iter().partition(|own| is_meant(own));
                let line = |table| match kind {
                    Kind::Lookup => format!("the lookups of `{table}` are off"),
                    _ => format!(
                        "the {} keys of `{table}` are enforced only within each shard",
                        kind.name()
                    ),
                };
                lines.extend(relaxed.into_iter().map(line));
            }
            record.backfills.retain(|table, _| !is_meant(table));
            Ok(lines)
        };
        Ok(or_else(
            self.term.edit_keyspace(&model.name, unlist).await?,
            "no such key was enforced across shards",
        ))
    }
}
