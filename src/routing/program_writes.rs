//! What the statements of stored programs write.

use std::collections::BTreeSet;

use super::constraints::{Constraints, Effect};
use super::model::Model;
use super::planner::Context;
use super::program::{Program, Source, SourceKind};
use super::scope::Scope;
use crate::sql::body::Body;
use crate::sql::outline::Outline;
use crate::sql::split::Lexed;
use crate::sql::text::Text;

#[derive(Debug)]
pub struct Write {
    pub table: String,
    pub effect: Effect,
    /// If not, its statement could not be read, and only names the table.
    pub is_sure: bool,
}

/// `None` unless each table that it writes is known.
pub fn of_statement(text: &Text<'_>, context: Context<'_>) -> Option<Vec<Write>> {
    let outline = Outline::of(text).ok()?;
    let scope = Scope::new(text, &outline, context).ok()?;
    let write = |table: usize| {
        let stored = scope.stored[table].as_ref()?;
        Some(Write {
            table: stored.name.into(),
            effect: stored.effect(text, &outline.change),
            is_sure: true,
        })
    };
    scope.written().into_iter().map(write).collect()
}

/// For a statement that names a temporary table, say.
fn guessed(text: &Text<'_>, keys: Constraints<'_>) -> Vec<Write> {
    let has = |word| (0..text.len()).any(|at| text.is(at, word));
    let kinds = [has("INSERT") || has("REPLACE"), has("DELETE") || has("REPLACE"), has("UPDATE")];
    let named = Program { writes: false, ..Program::of(text) };
    let mut writes = Vec::new();
    for name in &keys.schema.reach(named).tables {
        for table in keys
            .schema
            .in_any_case(&keys.schema.tables, name)
            .filter_map(|(name, _)| keys.table(name))
        {
            let effects =
                Effect::each(table).into_iter().zip(kinds).filter(|(_, is_meant)| *is_meant);
            writes.extend(effects.map(|(effect, _)| Write {
                table: table.name.into(),
                effect,
                is_sure: false,
            }));
        }
    }
    writes
}

/// What its own statements write, and the routines that they may call, in lower case.
pub fn direct(model: &Model, source: &Source) -> (Vec<Write>, BTreeSet<String>) {
    let (Some(keys), Ok(lexed)) = (Constraints::of(model), source.lexed()) else {
        return Default::default();
    };
    // Which rows are written does not depend on where they lie.
    let catalog = Model { spread: false, ..model.clone() }.alone();
    let names = Vec::from_iter(source.parameters.iter().map(|(column, _)| column.name.as_str()));
    let names = Some(names.as_slice()).filter(|_| !matches!(source.kind, SourceKind::Trigger(_)));
    let (body, mut writes) = (Body::new(lexed.text(), names, |_| false), Vec::new());
    for statement in body
        .pieces
        .iter()
        .filter_map(|piece| Lexed::new(body.statement(piece), body.dialect()).ok())
    {
        let text = statement.text();
        if text.is_any(0, &["INSERT", "REPLACE", "UPDATE", "DELETE", "WITH"]) {
            let known = of_statement(&text, Context::new(&catalog, &model.name));
            writes.extend(known.unwrap_or_else(|| guessed(&text, keys)));
        }
    }
    (writes, Program::of(&lexed.text()).calls)
}

/// What these programs write, with the routines that they call and the triggers that they fire. It errs
/// toward more, but leaves out dynamic SQL.
pub fn reached<'a>(model: &'a Model, mut sources: Vec<&'a Source>) -> Vec<Write> {
    let Some(keys) = Constraints::of(model) else { return Vec::new() };
    let (mut all, mut next) = (Vec::new(), 0);
    while let Some(source) = sources.get(next) {
        next += 1;
        let (writes, calls) = direct(model, source);
        let called = calls.iter().filter_map(|name| keys.schema.routines.get(name));
        let fired =
            writes.iter().filter_map(|write| Some(write.effect.fired(keys.table(&write.table)?)));
        for other in called.flat_map(|own| &own.sources).map(|own| &**own).chain(fired.flatten()) {
            if !sources.iter().any(|known| std::ptr::eq(*known, other)) {
                sources.push(other);
            }
        }
        all.extend(writes);
    }
    all
}
