//! Proves that all the sharded rows which a routine or a trigger uses have one shard key: that of the
//! trigger's row, or the one that the routine's parameters hold. It then runs on that key's shard.
//! Each of its statements is planned like a client's, with variables for what the program knows.

use std::cell::Cell;
use std::sync::Arc;

use super::{Context, Nesting, plan};
use crate::routing::constraints::NamedTable;
use crate::routing::insert::{self};
use crate::routing::key::KeyColumn;
use crate::routing::model::{Distribution, Model};
use crate::routing::op::{NewKey, Op, Reach};
use crate::routing::plan::Plan;
use crate::routing::program::{Source, SourceKind};
use crate::routing::schema::{ColumnType, Schema};
use crate::routing::scope::Scope;
use crate::routing::shard_key::ShardKey;
use crate::sql::body::{self, Body};
use crate::sql::control::Verb;
use crate::sql::expr::{self, Constant};
use crate::sql::outline::{self, Change, Outline};
use crate::sql::split::Lexed;
use crate::sql::text::Text;

/// How deep programs may call each other, and how many statements one proof may plan.
const MAX_NESTING: u8 = 8;
const MAX_STATEMENTS: u32 = 2000;

const UNTIED: &str =
    "is not limited to one shard key by an equality with a parameter, or with the trigger's row";

/// A key with the types of the parameters that hold it, and their numbers.
type KeyInParameters = (Arc<ShardKey>, Vec<usize>);

/// The rows of one table that a statement uses.
struct Need {
    key: Arc<ShardKey>,
    /// The program's variable for each part of the key.
    names: Vec<String>,
    /// Whether a value that is too large for the key's column could be cut, and be stored all the same.
    may_cut: bool,
}

/// Whether every value of one type is stored unchanged in another, which compares alike.
fn fits(from: &ColumnType, to: &ColumnType) -> bool {
    use ColumnType::{Binary, Integer, Text};
    match (from, to) {
        (Integer { min, max }, Integer { min: least, max: most }) => least <= min && max <= most,
        (Text { chars, .. }, Text { chars: room, .. }) => chars <= room,
        (Binary { bytes, padded: false }, Binary { bytes: room, padded: false }) => bytes <= room,
        _ => from == to,
    }
}

/// Whether a value of the key `from` is placed by `to` as it is, after it has been stored there.
pub(super) fn carries_over(from: &ShardKey, to: &ShardKey) -> bool {
    from.colocated_with(to)
        && from.columns().zip(to.columns()).all(|(from, to)| fits(&from.kind, &to.kind))
}

impl Need {
    /// `key` has the types of the variables.
    fn is_met_by(&self, key: &ShardKey) -> bool {
        let pads = |key: &ShardKey| {
            key.columns().any(|own| matches!(own.kind, ColumnType::Binary { padded: true, .. }))
        };
        match self.may_cut || pads(&self.key) {
            true => carries_over(key, &self.key),
            false => key.colocated_with(&self.key),
        }
    }
}

pub(super) struct Prover<'a> {
    pub model: &'a Model,
    pub schema: &'a Schema,
    pub context: Context<'a>,
}

impl Prover<'_> {
    fn body<'t>(&self, text: Text<'t>, source: Option<&Source>) -> Body<'t> {
        let names = source.filter(|own| !matches!(own.kind, SourceKind::Trigger(_)));
        let names = names.map(|own| {
            Vec::from_iter(own.parameters.iter().map(|(column, _)| column.name.as_str()))
        });
        Body::new(text, names.as_deref(), |name| self.schema.routines.contains_key(name))
    }

    /// Plans each statement, and has `judge` say what is wrong with it.
    fn each_statement(
        &self,
        body: &Body<'_>,
        mut judge: impl FnMut(&Text<'_>, Context<'_>, Result<Plan, String>) -> Result<(), String>,
    ) -> Result<(), String> {
        let fresh = Cell::new(MAX_STATEMENTS);
        let outer = self.context.nesting.unwrap_or(Nesting { depth: 0, statements_left: &fresh });
        let nesting = Some(Nesting { depth: outer.depth + 1, ..outer });
        let context =
            Context { database: Some(&self.model.name), temporary: &[], nesting, ..self.context };
        for piece in &body.pieces {
            let left =
                outer.statements_left.get().checked_sub(1).filter(|_| outer.depth < MAX_NESTING);
            outer.statements_left.set(left.ok_or(TOO_MANY)?);
            let lexed = Lexed::new(body.statement(piece), body.dialect())
                .or(Err("has too long a statement"))?;
            let text = lexed.text();
            let planned = plan(&text, context)
                .map_err(|error| format!("cannot run ({})", error.into_error()));
            judge(&text, context, planned).map_err(|why| match text.is(0, "DO") {
                true => format!("has a call that {why}"),
                false => format!("has a statement ({}) that {why}", text.keyword(0)),
            })?;
        }
        Ok(())
    }

    fn needs(&self, body: &Body<'_>, is_strict: bool) -> Result<Vec<Need>, String> {
        let mut needs = Vec::new();
        self.each_statement(body, |text, context, plan| {
            let plan = plan?;
            let may_cut = !is_strict || (0..text.len()).any(|at| text.is(at, "IGNORE"));
            for (key, values, is_stored) in keys_of(text, context, &plan)? {
                let name =
                    |value: &Constant| Some(body::local_name(&value.variable(text)?)?.to_owned());
                let names = values
                    .iter()
                    .map(name)
                    .collect::<Option<Vec<_>>>()
                    .filter(|own| own.len() == key.parts.len());
                let may_cut = is_stored && (may_cut || plan.verb != Verb::Write);
                needs.push(Need { key, names: names.ok_or(UNTIED)?, may_cut });
            }
            Ok(())
        })?;
        Ok(needs)
    }

    /// Fails unless the trigger can run wherever a row of its table lies.
    pub fn trigger(
        &self,
        table: NamedTable<'_>,
        text: Text<'_>,
        is_strict: bool,
    ) -> Result<(), String> {
        let needs = self.needs(&self.body(text, None), is_strict)?;
        let own = match self.model.unweighed_distribution(table.name, table.table) {
            _ if needs.is_empty() => return Ok(()),
            Ok(Distribution::Keyed(key))
                if !key.columns().any(|own| table.table.is_set_by_trigger(own)) =>
            {
                key
            }
            _ => {
                return Err(format!(
                    "is on `{}`, which has no shard key to tie its rows by",
                    table.name
                ));
            }
        };
        let names = |row: &str| {
            Vec::from_iter(
                own.columns().map(|column| format!("{row}.{}", column.name.to_lowercase())),
            )
        };
        match needs.iter().find(|need| {
            !(need.is_met_by(&own) && [names("new"), names("old")].contains(&need.names))
        }) {
            Some(need) => Err(format!(
                "takes `{}` from something other than its row's `{}`, under one vindex and type",
                need.key.name(),
                own.name()
            )),
            None => Ok(()),
        }
    }

    /// `None` if it uses no sharded table after all.
    pub fn routine(&self, source: &Source) -> Result<Option<KeyInParameters>, String> {
        let lexed = source.lexed()?;
        let body = self.body(lexed.text(), Some(source));
        let needs = self.needs(&body, source.is_strict)?;
        let Some(first) = needs.first() else { return Ok(None) };
        let is_input = |procedure: &str, number: usize| {
            let mut sources =
                self.schema.routines.get(procedure).into_iter().flat_map(|own| &own.sources);
            sources.any(|own| {
                own.kind == SourceKind::Procedure
                    && own.parameters.get(number).is_some_and(|own| own.1)
            })
        };
        let (mut parts, mut numbers) = (Vec::new(), Vec::new());
        for (name, part) in first.names.iter().zip(&first.key.parts) {
            let found = source
                .parameters
                .iter()
                .position(|(own, is_input)| *is_input && own.name.to_lowercase() == *name);
            let number = found.filter(|_| !body.may_change(name, is_input));
            let number = number.ok_or_else(|| {
                format!(
                    "takes a shard key from `{name}`, which is no IN parameter that stays as it is"
                )
            })?;
            parts.push(KeyColumn { column: source.parameters[number].0.clone(), ..part.clone() });
            numbers.push(number);
        }
        let key = ShardKey { parts, widths: first.key.widths.clone() };
        match needs.iter().find(|need| need.names != first.names || !need.is_met_by(&key)) {
            Some(need) => Err(format!(
                "takes `{}` from something other than `{}`, under one vindex and type",
                need.key.name(),
                key.name()
            )),
            None => Ok(Some((Arc::new(key), numbers))),
        }
    }

    /// For a program that runs on a targeted shard, where only MySQL sees its writes.
    pub fn check_keeps_keys(&self, source: &Source) -> Result<(), String> {
        let lexed = source.lexed()?;
        self.each_statement(&self.body(lexed.text(), Some(source)), |_, _, plan| match plan {
            Ok(plan) if plan.crossing.any() => Err(BREAKS_KEYS.into()),
            Err(why) if why.contains(BREAKS_KEYS) => Err(BREAKS_KEYS.into()),
            Err(why) if why.contains(TOO_MANY) => Err(TOO_MANY.into()),
            // What else cannot be planned here is MySQL's to run or to refuse.
            _ => Ok(()),
        })
    }
}

const TOO_MANY: &str = "calls too many others, or itself";
pub(super) const BREAKS_KEYS: &str = "needs the gate for a key or a lookup across shards";

/// A key, the value of each of its parts, and whether those are stored in it.
type UsedKey = (Arc<ShardKey>, Vec<Constant>, bool);

/// The shard keys of all the rows that a statement uses.
fn keys_of(text: &Text<'_>, context: Context<'_>, plan: &Plan) -> Result<Vec<UsedKey>, String> {
    const MAKES_IDS: &str = "writes an AUTO_INCREMENT column, whose ids only the gate can make";
    let of_group = |group: &Reach| match group {
        Reach::Values(key, columns) if columns.iter().all(|own| own.len() == 1) => {
            Ok((key.clone(), columns.concat(), false))
        }
        Reach::Arguments(NewKey { key, values }) => Ok((key.clone(), values.clone(), true)),
        Reach::At(_) => Err("uses a whole table".into()),
        _ => Err(UNTIED.to_owned()),
    };
    if plan.crossing.any() {
        return Err(BREAKS_KEYS.into());
    } else if !matches!(plan.verb, Verb::Query | Verb::Write | Verb::Call | Verb::Do)
        || plan.keyspace.as_deref() != context.database
        || plan.spans_keyspaces()
    {
        return Err("is no query or write of this keyspace".into());
    }
    match &plan.root {
        Op::Any => Ok(Vec::new()),
        Op::Keyed(keyed) if !keyed.new_ids.is_empty() => Err(MAKES_IDS.into()),
        Op::Keyed(keyed) if keyed.new_keys.is_empty() => {
            keyed.groups.iter().map(of_group).collect()
        }
        Op::Insert(insert) if insert.id.is_some() => Err(MAKES_IDS.into()),
        Op::Insert(insert) => {
            let key = insert.key().ok_or("writes a table that is not sharded")?;
            let of_row = |row: &insert::Row| {
                Some((
                    key.clone(),
                    row.key.iter().map(insert::Cell::constant).collect::<Option<_>>()?,
                    true,
                ))
            };
            insert.rows.iter().map(of_row).collect::<Option<_>>().ok_or(UNTIED.into())
        }
        Op::Broadcast(_) => Err("writes a reference table".into()),
        _ => {
            let outline = Outline::of(text).or(Err(UNTIED))?;
            let scope = Scope::new(text, &outline, context).or(Err(UNTIED))?;
            let (written, query) = inserted_keys(&scope).ok_or(UNTIED)?;
            if scope
                .stored
                .first()
                .and_then(Option::as_ref)
                .is_some_and(|own| own.id_column().is_some())
            {
                return Err(MAKES_IDS.into());
            }
            // The rest is the query's, and its constants stand at the same places in this text.
            let (before, own) = (query.start, Text { tokens: &text.tokens[query], ..*text });
            let plan = super::plan(&own, context).or(Err(UNTIED))?;
            let moved = |value: &Constant| {
                if let Constant::Variable(at) = value {
                    Constant::Variable(at + before)
                } else {
                    Constant::Null
                }
            };
            let read = keys_of(&own, context, &plan)?.into_iter();
            Ok(read
                .map(|(key, values, is_stored)| {
                    (key, values.iter().map(moved).collect(), is_stored)
                })
                .chain(written)
                .collect())
        }
    }
}

/// For an `INSERT … SELECT` whose rows get a constant shard key, or keep that of the rows that they come
/// from: the constant one, and the query.
fn inserted_keys(scope: &Scope<'_>) -> Option<(Option<UsedKey>, crate::sql::text::Span)> {
    let (text, outline) = (scope.text, scope.outline);
    let Change::Insert(insert) = &outline.change else { return None };
    let is_in_tail = |used: &outline::TableUse| insert.tail.contains(&used.span.start);
    let has_call_in_tail = insert
        .tail
        .clone()
        .any(|at| crate::sql::functions::is_call(text, at) && !text.is(at, "VALUES"));
    let target = scope
        .stored
        .first()?
        .as_ref()
        .filter(|_| !outline.tables.iter().any(is_in_tail) && !has_call_in_tail)?;
    let (key, block) = (target.key()?, outline.block_at(insert.rows.start)?);
    let (names, items) = (insert::listed(text, insert, &target.table).ok()?, scope.items(block));
    let sets_key = insert.on_duplicate.iter().any(|set| key.position(&set.column.name).is_some());
    if !matches!(insert.source, outline::Source::Query)
        || sets_key
        || outline.blocks[block].intricate
        || items.iter().any(|item| item.is_star(text))
    {
        return None;
    }
    let value = |part| {
        Some(
            items
                .get(names.iter().position(|name| key.position(name) == Some(part))?)?
                .value
                .clone(),
        )
    };
    let values: Vec<_> = (0..key.parts.len()).map(value).collect::<Option<_>>()?;
    if let Some(constants) = values.iter().map(|span| expr::constant(text, span.clone())).collect()
    {
        return Some((Some((key.clone(), constants, true)), insert.rows.clone()));
    }
    let source =
        scope.key_of_row(block, &values).filter(|(table, _)| !outline.tables[*table].optional)?;
    (carries_over(source.1, key) && outline.blocks[block].keeps_rows(text))
        .then(|| (None, insert.rows.clone()))
}

/// For a trigger that is about to be made.
pub fn check_tied_trigger(model: &Model, table: &str, body: &Text<'_>) -> Result<(), String> {
    let Some(schema) = model.schema.as_deref() else { return Ok(()) };
    let Some((name, table)) = schema.named_table(table) else { return Ok(()) };
    let catalog = &model.alone();
    let context = Context::new(catalog, &model.name);
    Prover { model, schema, context }.trigger(NamedTable { name, table }, *body, true)
}

/// Fails unless the routine can run on the shard of its arguments.
pub fn check_tied_routine(model: &Model, source: &Source) -> Result<(), String> {
    let Some(schema) = model.schema.as_deref() else { return Ok(()) };
    let catalog = &model.alone();
    Prover { model, schema, context: Context::new(catalog, &model.name) }.routine(source).map(drop)
}
