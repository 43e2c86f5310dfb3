//! Makes a statement follow its tables to the keyspace that they have moved to. Like a plan, the
//! result holds for every statement of one shape.

use super::planner::{Context, named_objects};
use crate::sql::control::{Control, Verb, classify};
use crate::sql::item::{keep_name, named_by_text};
use crate::sql::outline::Outline;
use crate::sql::quote;
use crate::sql::splice::Edit;
use crate::sql::text::{ObjectName, Span, Text};
use crate::wire::error::{ServerError, unsupported};

/// An object as a statement names it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Named {
    pub database: String,
    pub name: String,
    pub is_routine: bool,
    /// Whether the statement is a query, which a copy for reads can serve.
    pub is_queried: bool,
}

#[derive(Debug, Default)]
pub struct Redirect {
    /// All that it names, each where it is now.
    pub objects: Vec<Named>,
    /// Whether it may read from its transaction's snapshot.
    pub reads_snapshot: bool,
    /// The database that must be selected while it runs.
    pub database: Option<String>,
    edits: Vec<Edit>,
    /// Entries of select lists that need their own text as an alias.
    unnamed_items: Vec<Span>,
}

/// Where the query or write starts that a statement is, or explains.
fn start_of_outline(text: &Text<'_>, verb: &Verb) -> Option<usize> {
    const EXPLAINED: &[&str] =
        &["SELECT", "INSERT", "REPLACE", "UPDATE", "DELETE", "TABLE", "WITH", "("];
    match verb {
        Verb::Query | Verb::Write | Verb::Set | Verb::Do | Verb::Call => Some(0),
        Verb::Control(Control::Vexplain(start, None)) => Some(*start),
        Verb::Control(Control::Trace) => Some(2),
        Verb::Describe if !text.is(0, "SHOW") => {
            (1..text.len()).find(|&at| text.is_any(at, EXPLAINED))
        }
        _ => None,
    }
}

struct Finder<'a, F> {
    text: &'a Text<'a>,
    context: Context<'a>,
    home: F,
    is_query: bool,
    found: Redirect,
}

impl<F: Fn(&Named) -> Option<String>> Finder<'_, F> {
    /// Notes an object, and returns its database if that is another than the statement says.
    fn note(&mut self, object: &ObjectName, is_routine: bool) -> Option<String> {
        let database = object.database_or(self.context.database)?.into();
        let mut named =
            Named { database, name: object.name.clone(), is_routine, is_queried: self.is_query };
        let is_temporary = !is_routine && self.context.is_temporary(object);
        let home = (self.home)(&named).filter(|_| !(is_temporary || self.context.targeted));
        named.database = home.clone().unwrap_or(named.database);
        if !is_temporary {
            self.found.objects.push(named);
        }
        home
    }

    /// Puts the database before the name at this token, in place of any that it has.
    fn qualify(&mut self, at: usize, database: &str) -> Result<(), ServerError> {
        if let Some((object, end)) = self.text.object(at) {
            let sql = quote::in_charset(self.text, &quote::table(database, &object.name))?;
            self.found.edits.push(Edit::new(at..end, sql));
        }
        Ok(())
    }

    /// Each name that begins at a token, with that token and the one after it.
    fn names(&self) -> Vec<(usize, ObjectName, usize)> {
        let starts = (0..self.text.len()).filter(|&at| !self.text.follows(at, &["."]));
        starts
            .filter_map(|at| self.text.object(at).map(|(object, end)| (at, object, end)))
            .collect()
    }

    /// The outline is that of the statement from token `start` on.
    fn follow_outline(&mut self, outline: &Outline, start: usize) -> Result<(), ServerError> {
        let mut tables = Vec::new();
        for table in &outline.tables {
            let Some(object) = &table.name else { continue };
            tables.push(start + table.span.start);
            if let Some(home) = self.note(object, false) {
                self.qualify(start + table.span.start, &home)?;
            }
        }
        let has_tables = !self.found.objects.is_empty();
        for (at, object, end) in self.names().into_iter().filter(|(at, ..)| !tables.contains(at)) {
            let is_procedure = at == start + 1 && self.text.is(start, "CALL");
            let is_routine = is_procedure || self.text.is(end, "(");
            // As in `shop.item.id`, and in the list of `DELETE shop.item FROM`.
            let names_table = object.database.is_some()
                && (self.text.is(end, ".")
                    || outline.tables.iter().any(|own| own.name.as_ref() == Some(&object)));
            if (is_routine || names_table)
                && let Some(home) = self.note(&object, is_routine)
            {
                self.qualify(at, &home)?;
                if !(has_tables || is_procedure) {
                    self.found.database = Some(home);
                }
            }
        }
        let edits = &self.found.edits;
        let is_edited = |item: &Span| {
            self.text.past_name(item.start) < item.end
                && edits.iter().any(|edit| item.contains(&edit.span.start))
        };
        if start == 0 {
            self.found.unnamed_items = named_by_text(self.text, outline, is_edited);
            let calls = self.is_query && self.found.objects.iter().any(|own| own.is_routine);
            self.found.reads_snapshot = self.text.is(0, "CALL")
                || calls
                || (has_tables
                    && self.is_query
                    && outline.blocks.iter().any(|own| own.locks.is_empty()));
        }
        Ok(())
    }

    /// For a statement whose names have no known places. They must all lead to one database.
    fn follow_objects(
        &mut self,
        objects: &[ObjectName],
        is_routine: bool,
    ) -> Result<(), ServerError> {
        let homes = Vec::from_iter(objects.iter().map(|object| self.note(object, is_routine)));
        let Some(home) = homes.into_iter().flatten().next() else { return Ok(()) };
        if self.found.objects.iter().any(|own| own.database != home) {
            return Err(unsupported(format_args!(
                "this statement over tables of which only some have moved to keyspace `{home}`; send one for each keyspace"
            )));
        }
        for (at, object, _) in self.names() {
            if object.database.is_some() && objects.contains(&object) {
                self.qualify(at, &home)?;
            }
        }
        self.found.database = Some(home);
        Ok(())
    }
}

/// The table of a SHOW that names its database apart, and where it does so.
fn shown_table(text: &Text<'_>) -> Option<(usize, ObjectName)> {
    let is_source = |at| text.is_any(at, &["FROM", "IN"]);
    let at = (2..5).find(|&at| text.is(0, "SHOW") && is_source(at) && is_source(at + 2))?;
    Some((at + 3, ObjectName { database: Some(text.name(at + 3)?), name: text.name(at + 1)? }))
}

impl Redirect {
    /// `home` gives an object's database, if that is another than the one that it is looked for in.
    pub fn of(
        text: &Text<'_>,
        context: Context<'_>,
        home: impl Fn(&Named) -> Option<String>,
    ) -> Result<Self, ServerError> {
        let verb = classify(text)?;
        let is_query = verb == Verb::Query;
        let mut finder = Finder { text, context, home, is_query, found: Self::default() };
        match (start_of_outline(text, &verb), &verb) {
            (Some(start), _) => match text.from(start).map(|own| Outline::of(&own)) {
                Some(Ok(outline)) => finder.follow_outline(&outline, start)?,
                // Any name may be a table's.
                _ => finder
                    .names()
                    .iter()
                    .for_each(|(_, object, _)| drop(finder.note(object, false))),
            },
            (_, Verb::Control(Control::Begin { snapshot, .. })) => {
                finder.found.reads_snapshot = *snapshot
            }
            (_, Verb::Control(Control::NextValue(_))) => {
                let from = (0..text.len()).find(|&at| text.is(at, "FROM"));
                let object = from.and_then(|at| text.object(at + 1)).map(|(object, _)| object);
                finder.follow_objects(object.as_slice(), false)?;
            }
            // As in `SHOW COLUMNS FROM item FROM shop`.
            (_, Verb::Describe) if shown_table(text).is_some() => {
                if let Some((at, object)) = shown_table(text)
                    && let Some(home) = finder.note(&object, false)
                {
                    let sql = quote::in_charset(text, &quote::name(&home))?;
                    finder.found.edits.push(Edit::new(at..at + 1, sql));
                }
            }
            _ if verb == Verb::Ddl && text.is(1, "TEMPORARY") => {}
            _ => {
                let mut head = (0..text.len())
                    .take_while(|&at| !text.is_any(at, &["TABLE", "VIEW", "TRIGGER", "EVENT"]));
                let is_routine = head.any(|at| text.is_any(at, &["PROCEDURE", "FUNCTION"]));
                finder.follow_objects(&named_objects(text, &verb), is_routine)?;
            }
        }
        finder.found.edits = Edit::settle(finder.found.edits);
        Ok(finder.found)
    }

    pub fn changes_statement(&self) -> bool {
        !self.edits.is_empty() || self.database.is_some()
    }

    /// The statement with its new names. All else keeps its bytes, comments too.
    pub fn rewrite(&self, text: &Text<'_>) -> Vec<u8> {
        let aliases = Vec::from_iter(self.unnamed_items.iter().map(|item| keep_name(text, item)));
        let mut edits = Vec::from_iter(self.edits.iter().chain(&aliases));
        edits.sort_by_key(|edit| (edit.span.start, edit.span.end));
        let (mut sql, mut from) = (Vec::with_capacity(text.sql().len() + 64), text.start);
        for Edit { span, sql: new } in edits {
            let end = text.tokens[span.end - 1].end as usize;
            let start = if span.is_empty() { end } else { text.tokens[span.start].start as usize };
            sql.extend(text.between(from, start));
            sql.extend(span.is_empty().then_some(b' '));
            sql.extend(new);
            from = end;
        }
        sql.extend(text.between(from, text.end));
        sql
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::sample;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn moved_names_are_rewritten_wherever_they_name_a_table_or_a_routine() {
        let catalog = sample::catalog();
        let home = |named: &Named| {
            let moved = if named.is_routine { "f" } else { "t" };
            (named.database == "shop" && named.name == moved).then(|| "new".to_owned())
        };
        for (sql, expected, selects) in [
            ("/* a */ select t from u", "/* a */ select t from u", false),
            (
                "update /*vt+ X */ t set t = 1 -- z",
                "update /*vt+ X */ `new`.`t` set t = 1 -- z",
                false,
            ),
            (
                "insert into t (a) select 1 from shop.t",
                "insert into `new`.`t` (a) select 1 from `new`.`t`",
                false,
            ),
            (
                "select shop.t.a, shop.t.*from t",
                "select `new`.`t`.a, `new`.`t`.*from `new`.`t`",
                false,
            ),
            (
                "select (select 1 from t)",
                "select (select 1 from `new`.`t`) AS `(select 1 from t)`",
                false,
            ),
            ("with t as (select 1) select * from t", "with t as (select 1) select * from t", false),
            ("select * from plain.t", "select * from plain.t", false),
            ("delete shop.t from shop.t join u", "delete `new`.`t` from `new`.`t` join u", false),
            ("explain select 1 from t", "explain select 1 from `new`.`t`", false),
            ("call f", "call `new`.`f`", false),
            ("select f(1) x", "select `new`.`f`(1) x", true),
            ("create index t on shop.t (t)", "create index t on `new`.`t` (t)", true),
            ("show create table t", "show create table t", true),
            ("show full columns from t in shop", "show full columns from t in `new`", false),
            ("drop procedure f", "drop procedure f", true),
        ] {
            let lexed = Lexed::new(sql, Dialect::default()).unwrap();
            let found = Redirect::of(&lexed.text(), Context::new(&catalog, "shop"), home).unwrap();
            assert_eq!(String::from_utf8(found.rewrite(&lexed.text())).unwrap(), expected);
            assert_eq!(found.database.is_some(), selects, "{sql}");
        }
        let lexed = Lexed::new("drop table t, u", Dialect::default()).unwrap();
        assert!(Redirect::of(&lexed.text(), Context::new(&catalog, "shop"), home).is_err());
    }
}
