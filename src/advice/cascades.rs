//! The cascades that the gate cannot carry out in InnoDB's place, and so cannot bring into the binlog. Pure.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::routing::constraints::{Constraints, Effect, Link, NamedTable};
use crate::routing::model::Model;
use crate::routing::program::Source;
use crate::routing::program_writes;
use crate::workflow::inventory::{Inventory, TableFacts};

/// Tables that cascades tie together.
pub struct Hidden {
    pub tables: BTreeSet<String>,
    /// One of them whose cascades the gate cannot carry out.
    pub parent: String,
    pub why: String,
}

pub fn is_cascading(link: &Link<'_>) -> bool {
    link.key.on_delete.changes_children() || link.key.on_update.changes_children()
}

fn links<'a>(keys: Constraints<'a>, table: NamedTable<'a>) -> impl Iterator<Item = Link<'a>> {
    table.links().chain(keys.children(table))
}

/// The table, and all that cascades tie to it.
pub fn tied_to(keys: Constraints<'_>, parent: &str) -> BTreeSet<String> {
    let (mut tables, mut left) = (BTreeSet::new(), Vec::from_iter(keys.table(parent)));
    while let Some(table) = left.pop() {
        if tables.insert(table.name.to_owned()) {
            let sides = links(keys, table)
                .filter(is_cascading)
                .flat_map(|link| [Some(link.child), keys.table(&link.key.parent)]);
            left.extend(sides.flatten());
        }
    }
    tables
}

/// What is wrong, if a cascade that concerns the table meets a foreign key to or from another database.
pub fn outside_key(keys: Constraints<'_>, name: &str, facts: &TableFacts) -> Option<String> {
    let mut cascading = links(keys, keys.table(name)?).filter(is_cascading).peekable();
    match (cascading.peek(), &facts.outside_child) {
        (Some(_), Some(child)) => Some(format!(
            "has cascades, and the gate would not check the foreign key of `{child}` in another database"
        )),
        _ => {
            let link = cascading.find(|link| {
                keys.table(&link.key.parent).is_none() && link.key.parent.contains('.')
            })?;
            Some(format!(
                "gets cascades from `{}` in another database, which the binlog omits",
                link.key.parent
            ))
        }
    }
}

/// The result does not depend on the layout.
pub fn hidden(keys: Constraints<'_>, inventory: &Inventory) -> Vec<Hidden> {
    let model = &Model { unlogged: Some(Arc::default()), ..keys.model.clone() }.on_one_shard();
    let (keys, schema) = (Constraints { model, schema: keys.schema }, keys.schema);
    let mut all: Vec<Hidden> = Vec::new();
    let mut add = |parent: &str, why: String| {
        if all.iter().all(|own| !own.tables.contains(parent)) {
            all.push(Hidden { tables: tied_to(keys, parent), parent: parent.into(), why });
        }
    };
    let routines =
        schema.routines.values().flat_map(|own| &own.sources).map(|own| ("routine", &**own));
    let triggers =
        schema.tables.values().flat_map(|own| &own.triggers.sources).map(|own| ("trigger", &**own));
    let programs =
        routines.chain(triggers).chain(inventory.events.values().map(|own| ("event", own)));
    for (kind, source @ Source { name, .. }) in programs {
        for write in program_writes::direct(model, source).0 {
            if keys.table(&write.table).is_some_and(|table| keys.cascades(table, &write.effect)) {
                add(&write.table, format!("{kind} `{name}` may set them off"));
            }
        }
    }
    for table in schema.tables.keys().filter_map(|name| keys.table(name)) {
        for link in table.links() {
            if keys
                .gates_cascades(&link)
                .into_iter()
                .any(|event| keys.check_cascade(&link, event).is_err())
            {
                add(
                    &link.key.parent,
                    format!("the gate's own would fire a trigger of `{}`", table.name),
                );
            }
        }
        let is_refused = |effect: &Effect| {
            keys.cascades(table, effect) && keys.check_triggers(table, effect).is_err()
        };
        if Effect::each(table).iter().any(is_refused) {
            add(table.name, "its triggers need MySQL's own checks of foreign keys".into());
        } else if table.table.identity().is_none()
            && links(keys, table).any(|link| is_cascading(&link))
        {
            add(
                table.name,
                format!("`{}` has no key by which the gate could find its rows", table.name),
            );
        }
    }
    all
}

impl Hidden {
    /// Whether one server has all the rows that they concern, so that its MySQL can repeat them.
    pub fn can_be_replayed(&self, keys: Constraints<'_>) -> bool {
        self.tables.iter().filter_map(|name| keys.table(name)).all(|table| {
            keys.model.vschema.home(table.name).is_some()
                && !links(keys, table).any(|link| keys.spans(&link))
        })
    }
}
