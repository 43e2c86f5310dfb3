//! Which objects a DDL statement depends on or changes, so that only those are locked and read.

use std::collections::BTreeSet;

use crate::routing::model::Model;
use crate::routing::program::Program;
use crate::routing::schema::ObjectNames;
use crate::sql::ddl::foreign::ForeignKey;
use crate::sql::ddl::{Alteration, Ddl, trigger};
use crate::sql::text::Text;
use crate::topology::table_work::{TableWork, is_hidden};

/// The objects that it names. A trigger stands for its table too.
pub fn named_by(ddl: &Ddl, model: &Model) -> ObjectNames {
    let mut names = ObjectNames::default();
    names.tables.extend(ddl.objects().into_iter().map(|object| object.name.clone()));
    names.tables.extend(ddl.renames().into_iter().map(|(_, to)| to.to_owned()));
    match ddl {
        Ddl::CreateTable(create) => {
            names.tables.extend(create.like.iter().map(|like| like.name.clone()));
        }
        Ddl::Other(Some(object)) => {
            names.routines.insert(object.name.to_lowercase());
            let table = model.schema.as_ref().and_then(|own| own.table_of_trigger(&object.name));
            names.tables.extend(table.map(String::from));
        }
        _ => {}
    }
    names
}

/// The objects that must be current when it is checked.
pub fn checked_for(text: &Text<'_>, ddl: &Ddl, model: &Model) -> ObjectNames {
    let mut names = named_by(ddl, model);
    if let Ddl::CreateTrigger(_, body) = ddl {
        let Program { tables, calls, .. } = Program::of(&trigger::body(text, body));
        names.extend(ObjectNames { tables, routines: calls });
    }
    names
}

/// The objects whose definitions it may change; `None` if it names none. Foreign keys follow a
/// table or a column that is renamed, even when another takes its name.
pub fn changed_by(ddl: &Ddl, before: &Model) -> Option<ObjectNames> {
    let mut names = named_by(ddl, before);
    let mut parents: BTreeSet<&str> = ddl.renames().into_iter().map(|(from, _)| from).collect();
    if let Ddl::AlterTable(table, changes) = ddl
        && !renamed_columns(changes).is_empty()
    {
        parents.insert(&table.name);
    }
    if let Some(schema) = &before.schema {
        let children = parents.into_iter().flat_map(|parent| schema.children(parent));
        names.tables.extend(children.map(|(name, _)| name.to_owned()));
    }
    Some(names).filter(|names| !names.is_empty())
}

/// The tables whose VSchema entries it makes, removes or moves.
pub fn entries_changed_by(ddl: &Ddl) -> Vec<&str> {
    match ddl {
        Ddl::CreateTable(create) => vec![&create.table.name],
        Ddl::DropTables { tables, .. } => tables.iter().map(|table| table.name.as_str()).collect(),
        _ => ddl.renames().into_iter().flat_map(<[&str; 2]>::from).collect(),
    }
}

/// Pairs of an old and a new name.
pub fn renamed_columns(changes: &[Alteration]) -> Vec<(&str, &str)> {
    let renames = changes.iter().filter_map(|change| match change {
        Alteration::Column { old, new, .. } if old != new => Some((old.as_str(), new.as_str())),
        _ => None,
    });
    renames.collect()
}

/// Whether it changes what a workflow holds, or makes something that uses the workflow's tables.
pub fn concerns(text: &Text<'_>, ddl: &Ddl, model: &Model, work: &TableWork) -> bool {
    let mut used = BTreeSet::from_iter(
        ForeignKey::declared_in(text, &model.name).into_iter().map(|key| key.parent.to_lowercase()),
    );
    if matches!(ddl, Ddl::CreateTrigger(..) | Ddl::CreateEvent(_) | Ddl::Other(_)) {
        used.extend(Program::of(text).tables);
    }
    let changed = ddl
        .objects()
        .into_iter()
        .map(|object| object.name.as_str())
        .chain(ddl.renames().into_iter().map(|(_, to)| to));
    let of_trigger = ddl
        .objects()
        .into_iter()
        .filter_map(|object| model.schema.as_ref()?.table_of_trigger(&object.name));
    changed
        .chain(of_trigger)
        .any(|name| work.held.contains(&name.to_lowercase()) || is_hidden(name))
        || work.names.iter().any(|name| used.contains(&name.to_lowercase()))
}
