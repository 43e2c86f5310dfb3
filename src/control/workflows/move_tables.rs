//! Creates a move of tables between keyspaces, and drops the routes that one has left.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use super::tables::side;
use crate::advice::{self, Asked, TablesVerdict};
use crate::backend::access::Permission;
use crate::catalog::rules::keyspace_of;
use crate::control::Controller;
use crate::control::arguments::{CreateMove, DropRoutes};
use crate::routing::model::Model;
use crate::routing::redirect::Named;
use crate::schema::record::add_entry;
use crate::sql::ddl::shown::{names_database, with_definer};
use crate::topology::records::KeyspaceRecord;
use crate::topology::table_work::{Fixtures, Object};
use crate::topology::workflow::Kind;
use crate::workflow::objects::{self, read_objects};
use crate::workflow::tables::fixtures;
use crate::workflow::traffic::list;
use crate::workflow::{WorkflowContext, schema};

/// Gives each table that has none an entry in the target: the one that it has now, or else as CREATE
/// TABLE would.
fn add_entries(target: &mut KeyspaceRecord, source: &Model, names: &BTreeSet<String>) {
    for name in names
        .iter()
        .filter(|name| target.vschema.sharded && !target.vschema.tables.contains_key(*name))
        .collect::<Vec<_>>()
    {
        add_entry(target, name, (None, source.vschema.export_table(name).as_deref()), source);
    }
}

impl Controller {
    /// A line for each account that could not follow the tables.
    pub(super) fn warn_of_accounts(&self, [source, target]: [&str; 2]) -> String {
        let right = |own: &BTreeMap<String, Permission>, keyspace| {
            own.get(keyspace).or(own.get("*")).map(|own| *own as u8)
        };
        let accounts = self.directory.accounts.lock();
        let short = accounts.iter().filter(|(_, own)| right(own, target) < right(own, source));
        String::from_iter(short.map(|(user, _)| {
            format!("\nwarning: account `{user}` would lose the tables; give it the rights on `{target}` that it has on `{source}`")
        }))
    }

    /// The stored programs that go with the tables, as the target gets them. It adds what stands in their way.
    async fn read_programs(
        &self,
        [source, target]: [&WorkflowContext; 2],
        verdict: &mut TablesVerdict,
    ) -> Result<(Vec<Object>, [Fixtures; 2])> {
        let server =
            &mut source.primary(source.serving()?.first().context("there is no shard")?).await?;
        let old = fixtures::read(server, &source.keyspace, &verdict.names).await?;
        let mut listed = objects::list(server, &source.keyspace).await?;
        listed.retain(|[kind, name]| {
            verdict.programs.contains_key(&(kind.clone(), name.to_lowercase()))
        });
        let mut programs = read_objects(server, &source.keyspace, listed).await?;
        let mut new = old.clone();
        let backend = &self.directory.monitor.backend;
        let users = [source, target]
            .map(|side| backend.keyspace_account(&side.keyspace, Permission::ReadWrite).user);
        for program in programs.iter_mut().chain(&mut new.triggers) {
            program.sql = with_definer(&program.sql, users.each_ref().map(String::as_str));
            if names_database(&program.sql, &source.keyspace) {
                let (kind, name) = (program.kind.to_lowercase(), &program.name);
                verdict.obstacles.push(format!(
                    "{kind} `{name}` names the database `{}`; make it anew without that",
                    source.keyspace
                ));
            }
        }
        for shard in target.serving()? {
            let server = &mut target.primary(&shard).await?;
            for [kind, name] in objects::list(server, &target.keyspace).await? {
                let is_it = |own: &Object| {
                    (&own.kind, own.name.to_lowercase()) == (&kind, name.to_lowercase())
                };
                // The target may have one of its own of what is only copied.
                if verdict.programs.get(&(kind.clone(), name.to_lowercase())) == Some(&false) {
                    programs.retain(|own| !is_it(own));
                }
                let is_table =
                    !["PROCEDURE", "FUNCTION", "TRIGGER", "EVENT"].contains(&kind.as_str());
                if (is_table && verdict.routes.tables.contains(&name))
                    || programs.iter().chain(&new.triggers).any(is_it)
                {
                    let kind = kind.to_lowercase();
                    verdict.obstacles.push(format!(
                        "{} has {kind} `{name}` already; drop or rename it",
                        target.id(&shard)
                    ));
                }
            }
            let mut defined = Vec::from_iter(&verdict.inventory.defined);
            defined.retain(|own| {
                own.definer != verdict.inventory.own_account
                    && programs
                        .iter()
                        .chain(&new.triggers)
                        .any(|moved| (&moved.kind, &moved.name) == (&own.kind, &own.name))
            });
            let has_events = !verdict.provisions.events.is_empty();
            let lacking = schema::for_programs(server, &shard, &defined, has_events).await?;
            verdict.obstacles.extend(lacking);
        }
        Ok((programs, [old, new]))
    }

    pub async fn create_move(&self, command: CreateMove) -> Result<String> {
        let CreateMove {
            workflow: asked,
            source_keyspace,
            tables,
            all_tables,
            exclude_tables,
            checks,
        } = command;
        self.check_workflow_name(&asked)?;
        let [source, target] =
            [&source_keyspace, &asked.keyspace].map(|name| self.workflow_context(name));
        ensure!(
            source.keyspace != target.keyspace,
            "the source is the target; to change a table's shard key, see `shardgate rekey`"
        );
        ensure!(
            all_tables == tables.is_empty(),
            "name the tables with --tables, or pass --all-tables"
        );
        self.check_managed(&target.keyspace)?;
        let snapshot = self.term.snapshot();
        snapshot.keyspace(&source.keyspace)?;
        self.directory.refresh(&source.keyspace).await?;
        let model = self.directory.model(&source.keyspace)?;
        let schema = model.schema.as_deref().context("the source's schema cannot be read")?;
        let spelled =
            |name: &String| schema.named_table(name).map_or(name.clone(), |(own, _)| own.into());
        let mut names = BTreeSet::from_iter(
            tables.iter().chain(schema.tables.keys().filter(|_| all_tables)).map(spelled),
        );
        for name in exclude_tables.iter().map(spelled) {
            ensure!(
                names.remove(&name),
                "--exclude-tables names `{name}`, which would not be moved"
            );
        }
        ensure!(!names.is_empty(), "there is no table to move");
        let mut coming = snapshot.keyspace(&target.keyspace)?.clone();
        add_entries(&mut coming, &model, &names);
        let vschema = (target.serving()?.len() > 1).then(|| (*coming.vschema).clone());
        let is_all = all_tables && exclude_tables.is_empty();
        let mut verdict =
            advice::check_tables(&source, Asked { kind: Kind::MoveTables, names, vschema, is_all })
                .await?;
        for keyspace in [&source.keyspace, &target.keyspace] {
            self.check_tables_are_free(keyspace, &verdict.held, "a move of these tables")?;
        }
        for name in &verdict.names {
            let named = Named {
                database: target.keyspace.clone(),
                name: name.clone(),
                is_routine: false,
                is_queried: false,
            };
            let home = keyspace_of(&snapshot, &named, false);
            if home != source.keyspace && home != target.keyspace {
                verdict.obstacles.push(format!(
                    "`{}`.`{name}` leads to keyspace `{home}`; see `shardgate move-tables drop-routes`",
                    target.keyspace
                ));
            }
            let column = schema.table(name).and_then(|table| model.numbered_column(name, table));
            let is_declared =
                coming.vschema.tables.get(name).is_some_and(|own| own.auto_increment.is_some());
            if column.is_some_and(|own| !own.auto_increment) && !is_declared
                || model.vschema.is_sequence(name) != coming.vschema.is_sequence(name)
            {
                verdict.obstacles.push(format!("`{name}` has ids or is a sequence by its VSchema entry; give the target that entry first"));
            }
        }
        let (programs, [old, new]) = self.read_programs([&source, &target], &mut verdict).await?;
        verdict.obstacles.extend(self.binlog_obstacles(&[&source, &target]).await?);
        verdict.warnings += &(self.warn_of_accounts([&source.keyspace, &target.keyspace])
            + &self.warn_of_unenforced_keys(&target.keyspace));
        if let Some(answer) = checks.judge(&verdict.obstacles, &verdict.warnings)? {
            return Ok(answer);
        }
        let names = &verdict.names;
        let sides = [
            side(&source.keyspace, &model.vschema, names, old),
            side(&target.keyspace, &coming.vschema, names, new),
        ];
        let mut workflow =
            self.table_workflow((rand::random(), Kind::MoveTables), sides, &verdict)?;
        if let Some(work) = &mut workflow.tables {
            (work.programs, work.routes) = (programs, verdict.routes.clone());
        }
        self.create_workflow(&asked, workflow, |record| add_entries(record, &model, names)).await?;
        let layout = |name: &String| match coming.vschema.key_columns(name) {
            key if key.is_empty() => name.clone(),
            key => format!("{name} (sharded by {})", key.join(" and ")),
        };
        Ok(format!(
            "created workflow {}: it copies {} from {} into {}{}",
            asked.workflow,
            list(names.iter().map(layout)),
            source.keyspace,
            target.keyspace,
            verdict.warnings
        ))
    }

    pub async fn drop_routes(&self, DropRoutes { keyspace }: DropRoutes) -> Result<String> {
        let (snapshot, mut names) = (self.term.snapshot(), BTreeSet::new());
        snapshot.keyspace(&keyspace)?;
        for (target, record) in &snapshot.keyspaces {
            let own = record.moved_in.iter().filter(|own| own.from == keyspace && !own.is_dropped);
            names.extend(own.flat_map(|own| own.routes.tables.iter().chain(&own.routes.routines)));
            let drop = |record: &mut KeyspaceRecord| {
                record.moved_in.iter_mut().for_each(|own| own.is_dropped |= own.from == keyspace);
                Ok(())
            };
            self.term.edit_keyspace(target, drop).await?;
        }
        ensure!(
            !names.is_empty(),
            "no name in `{keyspace}` leads elsewhere by a move that is complete"
        );
        Ok(format!(
            "in {keyspace}, these names no longer lead to another keyspace: {}",
            list(names)
        ))
    }
}
