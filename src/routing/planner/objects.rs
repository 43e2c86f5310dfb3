//! Which objects a statement names, and so which keyspace it runs in.

use super::{Context, no_database};
use crate::routing::model::Model;
use crate::sql::control::Verb;
use crate::sql::ddl::Ddl;
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::{ServerError, unsupported};

/// The objects named by statements that have no outline.
pub fn named_objects(text: &Text<'_>, verb: &Verb) -> Vec<ObjectName> {
    let object = |at| text.object(at).map(|(object, _)| object);
    let database = |at| Some(ObjectName { database: Some(text.name(at)?), name: String::new() });
    let after = |words: &[&str]| {
        (0..text.len()).filter(|&at| text.is_any(at, words)).map(|at| at + 1).collect::<Vec<_>>()
    };
    match verb {
        Verb::Call => object(1).into_iter().collect(),
        Verb::Ddl => match Ddl::of(text) {
            Ddl::Database(name) => vec![ObjectName {
                database: name.filter(|name| !is_database_option(name)),
                name: String::new(),
            }],
            ddl => ddl.objects().into_iter().cloned().collect(),
        },
        Verb::Load => after(&["TABLE"]).into_iter().take(1).filter_map(object).collect(),
        Verb::Direct if text.is(0, "HANDLER") => object(1).into_iter().collect(),
        Verb::Maintain | Verb::LockTables | Verb::Direct => {
            after(&["TABLE", "TABLES", ","]).into_iter().filter_map(object).collect()
        }
        Verb::Describe if text.is(0, "SHOW") => {
            let filter = (0..text.len())
                .find(|&at| text.is_any(at, &["WHERE", "LIKE"]))
                .unwrap_or(text.len());
            let sources: Vec<usize> =
                after(&["FROM", "IN"]).into_iter().filter(|&at| at < filter).collect();
            let of_table = (1..4)
                .any(|at| text.is_any(at, &["COLUMNS", "FIELDS", "INDEX", "INDEXES", "KEYS"]));
            match sources.as_slice() {
                [] if text.is(1, "CREATE") && text.is_any(2, &["DATABASE", "SCHEMA"]) => {
                    database(text.len() - 1)
                }
                [] if text.is(1, "CREATE") => object(3),
                [] if (1..4)
                    .any(|at| text.is_any(at, &["TABLES", "TRIGGERS", "EVENTS", "TABLE"])) =>
                {
                    Some(ObjectName { database: None, name: String::new() })
                }
                [table] if of_table => object(*table),
                [.., last] => database(*last),
                [] => None,
            }
            .into_iter()
            .collect()
        }
        Verb::Describe if text.is_any(0, &["DESCRIBE", "DESC", "EXPLAIN"]) => {
            let explains = (1..text.len()).any(|at| {
                text.is_any(at, &["SELECT", "INSERT", "REPLACE", "UPDATE", "DELETE", "TABLE"])
            });
            let places =
                if explains { after(&["FROM", "JOIN", "INTO", "UPDATE"]) } else { vec![1] };
            places.into_iter().take(1).filter_map(object).collect()
        }
        _ => Vec::new(),
    }
}

fn is_database_option(word: &str) -> bool {
    ["default", "character", "charset", "collate", "encryption", "read"]
        .contains(&word.to_lowercase().as_str())
}

/// The keyspace that a statement runs in, and whether it names tables of another too.
pub fn keyspace_of<'a>(
    named: &[ObjectName],
    context: Context<'a>,
    may_gather: bool,
) -> Result<(Option<&'a Model>, bool), ServerError> {
    let selected = context.database.and_then(|database| context.catalog.get(database));
    let (mut chosen, mut several) = (None::<&Model>, false);
    for object in named {
        let database = object.database_or(context.database).ok_or_else(no_database)?;
        // MySQL refuses a database that is no keyspace, since no backend account may use it.
        let Some(model) = context.catalog.get(database) else { continue };
        let first = chosen.get_or_insert(model);
        several |= first.name != model.name;
        if several && !may_gather {
            return Err(unsupported(format_args!(
                "this statement over keyspaces `{}` and `{}`",
                first.name, model.name
            )));
        }
    }
    // Functions are looked up in the selected keyspace.
    Ok((if several { selected.or(chosen) } else { chosen.or(selected) }, several))
}
