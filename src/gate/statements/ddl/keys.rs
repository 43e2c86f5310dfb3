//! ALTER TABLE under keys that span shards. A new key must hold for the rows of all shards. And a shard
//! that copies the table would look for each row's parent among its own rows, so its checks are off.

use std::sync::Arc;

use super::apply;
use crate::backend::failure::{Failure, Progress};
use crate::gate::client::ExecResult;
use crate::gate::exec::Executor;
use crate::gate::session::request::{Bindings, Request};
use crate::routing::constraints::{Constraints, Kind, Link, NamedTable, UniqueKey};
use crate::routing::model::Model;
use crate::routing::schema::{Column, KeyPart};
use crate::schema::enforcement::relax_unique_keys;
use crate::schema::meter::{Meter, estimate_rows};
use crate::schema::violations::Extent;
use crate::schema::{enforcement, violations};
use crate::sql::ddl::foreign::ForeignKey;
use crate::sql::ddl::unique::DeclaredKey;
use crate::sql::ddl::{Alteration, Ddl};
use crate::sql::expr::same_name;
use crate::sql::quote;
use crate::sql::text::ObjectName;
use crate::task::log_failure;
use crate::wire::rows::Rows;

/// Without an index, each value of a key costs a scan. The shards of a larger table are compared once they have the key.
const MAX_UNINDEXED_ROWS: u64 = 2000;

/// A key that the rows break.
struct Broken {
    failure: Failure,
    kind: Kind,
    name: String,
}

/// `ddl` changes the definition of `table`, and has been checked.
pub async fn alter(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (ddl, table): (&Ddl, &ObjectName),
    before: &Model,
) -> ExecResult {
    let planned = with_new_keys_enforced(exec, before, &table.name);
    let found = Constraints::of(&planned).and_then(|keys| Some((keys, keys.table(&table.name)?)));
    let Some((keys, old)) = found else {
        return apply(exec, request, (ddl, &request.whole()), before).await;
    };
    let changes = if let Ddl::AlterTable(_, changes) = ddl { changes.as_slice() } else { &[] };
    let declared = ForeignKey::declared_in(request.text, &before.name);
    let new = Vec::from_iter(declared.iter().map(|key| Link { name: "", key, child: old }));
    for link in &new {
        keys.gates_cascades(link)
            .into_iter()
            .try_for_each(|event| keys.check_cascade(link, event))?;
    }
    // Only while its checks are on does MySQL refuse a key that has no parent table, or a change of
    // a key's values.
    let takes_foreign_keys = request.checks_foreign_keys(exec.vars)
        && !redefines_tied_column(changes, keys, old)
        && new.iter().all(|link| keys.table(&link.key.parent).is_some())
        && old.links().chain(new.iter().copied()).any(|link| keys.is_enforced(&link));
    let mut request = request.clone();
    if takes_foreign_keys {
        request.fix(exec.vars, "foreign_key_checks", "OFF");
    }
    // The search compares values as their columns do now.
    let keeps_columns = !changes.iter().any(Alteration::changes_values);
    let links = if takes_foreign_keys { new.as_slice() } else { &[] };
    let parts = |key: DeclaredKey| {
        (
            key.name,
            Vec::from_iter(
                key.parts.iter().map(|own| KeyPart::declared(request.text, own, old.table)),
            ),
        )
    };
    let declared_keys =
        Vec::from_iter(DeclaredKey::declared_in(request.text).into_iter().map(parts));
    let mut unique = Vec::new();
    for (key, is_global) in declared_keys.iter().filter_map(|key| keys.declared_key(old, key)) {
        let (directory, place) = (&exec.caller.gate.directory, (&*before.name, old.name));
        let is_cheap = is_global
            && ((key.is_plain() && key.columns.iter().any(|column| column.is_indexed))
                || estimate_rows(directory, request.keyspace, place).await? <= MAX_UNINDEXED_ROWS);
        // A shard that refused the key would leave the others with it.
        unique.push((key, if is_cheap { Extent::AllShards } else { Extent::EachShard }));
    }
    if keeps_columns {
        match find_broken(exec, &request, (keys, old), links, &unique).await {
            Ok(Some(broken)) => return exec.check_syntax(&request).await.and(Err(broken.failure)),
            // The statement itself is for MySQL to judge, if it does not take an expression here.
            Err(failure) if unique.iter().all(|(key, _)| key.is_plain()) => return Err(failure),
            _ => exec.check_not_killed()?,
        }
    }
    let mut copying = request.clone();
    if !links.is_empty() {
        // As with the checks on, the table takes no write until it has the key.
        copying.fix(exec.vars, "old_alter_table", "ON");
    }
    let end = apply(exec, &copying, (ddl, &request.whole()), before).await?;
    let name = ddl.name_after(table);
    check_new_keys(exec, &request, (old, name), links, changes).await.map(|()| end)
}

fn redefines_tied_column(
    changes: &[Alteration],
    keys: Constraints<'_>,
    table: NamedTable<'_>,
) -> bool {
    let mut tied = keys.tied_columns(table).into_iter().filter_map(|name| table.table.column(name));
    tied.any(|column| {
        changes.iter().any(|change| match change {
            Alteration::Column { old, definition, .. } => {
                definition.is_some() && same_name(old, &column.name)
            }
            Alteration::ConvertCharset => column.collation.is_some(),
            _ => false,
        })
    })
}

/// The model as it will be once the table has a key that spans shards.
fn with_new_keys_enforced(exec: &Executor<'_>, before: &Model, table: &str) -> Model {
    let mut model = before.clone();
    let may_enforce = enforcement::obstacle(&exec.caller.gate.directory, &before.name).is_none();
    for kind in Kind::ALL {
        if may_enforce
            && Constraints::of(before).is_some_and(|keys| !keys.has_spanning(kind, table))
        {
            Arc::make_mut(&mut model.enforced).tables_mut(kind).insert(table.into());
        }
    }
    model
}

async fn find_broken(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (keys, table): (Constraints<'_>, NamedTable<'_>),
    foreign: &[Link<'_>],
    unique: &[(UniqueKey<'_>, Extent)],
) -> Result<Option<Broken>, Failure> {
    let (directory, meter) = (&exec.caller.gate.directory, &Meter::default());
    for (key, extent) in unique {
        let search =
            violations::duplicates(directory, request.keyspace, table, (key, *extent), meter);
        if let Some(values) = exec.client.unless_killed(search).await??.first() {
            let printed = match key.printing(values) {
                Some(sql) => exec.ask(request, quote::in_charset(request.text, &sql)?).await?,
                None => Rows::default(),
            };
            let failure = key.duplicate(table.name, values, printed.cell(0)).into();
            return Ok(Some(Broken { failure, kind: Kind::Unique, name: key.name.into() }));
        }
    }
    for link in foreign {
        let Some(parent) = keys.table(&link.key.parent) else { continue };
        let search = violations::orphans(directory, request.keyspace, *link, parent, meter);
        if let Some(values) = exec.client.unless_killed(search).await??.first() {
            let error = keys.lacks_parent(link).noting(format_args!("where {}", values.describe()));
            return Ok(Some(Broken {
                failure: error.into(),
                kind: Kind::Foreign,
                name: link.name.into(),
            }));
        }
    }
    Ok(None)
}

/// The gates enforce the new keys by now, so no row can break one after this search. A new key that does
/// not hold is dropped again.
async fn check_new_keys(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (old, name): (NamedTable<'_>, &str),
    declared: &[Link<'_>],
    changes: &[Alteration],
) -> Result<(), Failure> {
    let after = exec.caller.gate.directory.model(&request.keyspace.name)?;
    let found = Constraints::of(&after).and_then(|keys| Some((keys, keys.table(name)?)));
    let Some((keys, table)) = found else { return Ok(()) };
    let is_declared = |link: &Link<'_>| {
        let columns =
            |own: &Link<'_>| Vec::from_iter(own.key.child_columns().map(str::to_lowercase));
        declared.iter().any(|own| columns(own) == columns(link))
    };
    let is_changed = |key: &UniqueKey<'_>| {
        let is_as_before = |column: &&Column| {
            let before = old.table.column(&column.name).map(|own| (&own.declared, &own.collation));
            before == Some((&column.declared, &column.collation))
                && !changes.iter().any(|change| change.may_rewrite(&column.name, column.generated))
        };
        old.table.unique_keys.get(key.name) != table.table.unique_keys.get(key.name)
            || !key.columns.iter().all(is_as_before)
    };
    let foreign = Vec::from_iter(table.links().filter(is_declared));
    let unique = Vec::from_iter(
        keys.global_keys(table).into_iter().filter(is_changed).map(|key| (key, Extent::AllShards)),
    );
    let found =
        find_broken(exec, request, (keys, table), &foreign, &unique).await.map_err(|failure| {
            let note =
                "the table is altered, but its rows are not checked; run `shardgate keys enforce`";
            failure.noting(note).with_progress(Progress::Partial)
        })?;
    let Some(Broken { failure, kind, name: key }) = found else { return Ok(()) };
    let dropping = match kind {
        Kind::Foreign => format!("DROP FOREIGN KEY {}", quote::name(&key)),
        Kind::Unique if key != "PRIMARY" && !old.table.unique_keys.contains_key(&key) => {
            format!("DROP INDEX {}", quote::name(&key))
        }
        _ => {
            let directory = &exec.caller.gate.directory;
            let relaxing = relax_unique_keys(&directory.topology, &after.name, name);
            log_failure("relax a key", relaxing.await);
            directory.rebuild();
            let note = "the table is altered, and its unique keys hold only within each shard; \
                mend the rows that `shardgate keys enforce` lists, and run it again";
            return Err(failure.noting(note).with_progress(Progress::Partial));
        }
    };
    let sql = quote::in_charset(
        request.text,
        &format!("ALTER TABLE {} {dropping}", quote::table(&after.name, name)),
    )?;
    let request = &Request { bindings: Bindings::None, ..request.clone() };
    let ddl = Ddl::AlterTable(ObjectName { database: None, name: name.into() }, Vec::new());
    let note = match apply(exec, request, (&ddl, &sql.as_slice().into()), &after).await {
        Ok(_) => "the table is altered, but without this key",
        Err(_) => "the table is altered; drop this key",
    };
    Err(failure.noting(note).with_progress(Progress::Partial))
}
