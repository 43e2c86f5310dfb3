//! Rewrites a statement so that each use of a table stands in its text: views are written out, and
//! a common table expression is repeated for each use. MySQL opens a temporary table only once.

use super::{Setting, rename, view_write};
use crate::routing::planner::{Context, PlanError};
use crate::routing::schema::ViewText;
use crate::routing::scope::Scope;
use crate::sql::charset::Charset;
use crate::sql::effects::Scan;
use crate::sql::item::Item;
use crate::sql::lexer::{Dialect, Kind};
use crate::sql::outline::{Outline, TableUse};
use crate::sql::quote::encoded;
use crate::sql::splice::{Edit, Outbound, Slot, Splice};
use crate::sql::split::Lexed;
use crate::sql::template::Template;
use crate::sql::text::Text;
use crate::wire::error::{ServerError, unsupported};

const MAX_STEPS: usize = 256;
const MAX_BYTES: usize = 16 << 20;

fn too_large() -> ServerError {
    unsupported(
        "views and common table expressions that are too large once written out for each use: over 16 MiB, 64 levels or 256 uses of tables",
    )
}

/// A statement that means the same as the client's, and runs in its place.
#[derive(Debug, Clone)]
pub struct Rewrite {
    pub statement: Template,
    /// Whether it names tables that the session's temporary ones hide. A view does not see those.
    pub bypasses_temporary: bool,
}

struct Expander<'a> {
    setting: Setting<'a>,
    /// Whether the connection's collation does.
    ignores_case: bool,
    bypasses_temporary: bool,
}

/// `None` if there is nothing to write out.
pub fn expand(
    scope: &Scope<'_>,
    setting: Setting<'_>,
    ignores_case: bool,
) -> Result<Option<Rewrite>, PlanError> {
    let mut expander = Expander { setting, ignores_case, bypasses_temporary: false };
    if expander.step(scope, 0)?.is_none() {
        return Ok(None);
    }
    // The steps see a `?` for each literal that may differ next time. `origins` has their tokens.
    let (mut sql, mut origins) = without_values(scope.text, &setting.plan.shaping_literals);
    for number in 0..MAX_STEPS {
        let lexed = Lexed::new(sql, scope.text.dialect).map_err(|_| too_large())?;
        let text = &lexed.text();
        let outline = Outline::of(text).map_err(|_| too_large())?;
        let temporary = if expander.bypasses_temporary { &[] } else { setting.context.temporary };
        let scope = Scope::new(text, &outline, Context { temporary, ..setting.context })?;
        let Some(next) = expander.step(&scope, number)? else {
            let statement = with_values(text, &origins);
            return Ok(Some(Rewrite {
                statement,
                bypasses_temporary: expander.bypasses_temporary,
            }));
        };
        let origin = |slot: &Slot| {
            if let Slot::Client(number) = slot { origins.get(*number).copied() } else { None }
        };
        origins =
            next.slots.iter().flatten().map(origin).collect::<Option<_>>().ok_or_else(too_large)?;
        sql = next.sql.into_owned();
    }
    Err(too_large().into())
}

fn without_values(text: &Text<'_>, kept: &[usize]) -> (Vec<u8>, Vec<usize>) {
    let (mut sql, mut origins, mut from) = (Vec::new(), Vec::new(), text.start);
    for (at, token) in text.tokens.iter().enumerate() {
        if token.kind == Kind::Placeholder
            || (token.kind.is_literal() && kept.binary_search(&at).is_err())
        {
            sql.extend([text.between(from, token.start as usize), b"?"].concat());
            origins.push(at);
            from = token.end as usize;
        }
    }
    sql.extend(text.between(from, text.end));
    (sql, origins)
}

fn with_values(text: &Text<'_>, origins: &[usize]) -> Template {
    let (mut statement, mut from) = (Template::default(), text.start);
    let placeholders = text.tokens.iter().filter(|token| token.kind == Kind::Placeholder);
    for (token, &origin) in placeholders.zip(origins) {
        // A copied token brings its own versioned comment, and those do not nest.
        let (before, after) = if token.versioned { (" */ ", " /*! ") } else { ("", "") };
        statement
            .push(text.between(from, token.start as usize))
            .push(before)
            .copy(origin..origin + 1)
            .push(after);
        from = token.end as usize;
    }
    statement.push(text.between(from, text.end));
    statement
}

impl<'a> Expander<'a> {
    fn step(
        &mut self,
        scope: &Scope<'_>,
        number: usize,
    ) -> Result<Option<Outbound<'static>>, ServerError> {
        if scope.all().len() > super::MAX_COPIES {
            return Err(too_large());
        }
        match self.views(scope)? {
            None => repeat_cte(scope.text, scope.outline, number),
            written_out => Ok(written_out),
        }
    }

    /// The text of the view that an entry of the outline's tables is, unless it is written as a table.
    fn view(
        &mut self,
        scope: &Scope<'_>,
        table: usize,
    ) -> Result<Option<&'a ViewText>, ServerError> {
        let (text, context) = (scope.text, self.setting.context);
        let object = scope.outline.tables[table].name.as_ref();
        let Some(object) =
            object.filter(|_| scope.stored[table].is_none() && scope.home(table).is_none())
        else {
            return Ok(None);
        };
        let model = object.database_or(context.database).and_then(|name| context.catalog.get(name));
        let Some(schema) = model.and_then(|model| model.schema.as_deref()) else { return Ok(None) };
        let Some((name, program)) = schema.find(&schema.views, &object.name) else {
            return Ok(None);
        };
        let reads_alike = |view: &&ViewText| {
            (text.dialect.backslash_escapes || !view.query.contains('\\'))
                && (text.dialect.charset == Charset::Utf8 || view.query.is_ascii())
                && view
                    .collation
                    .as_ref()
                    .is_none_or(|own| own.ends_with("_ci") == self.ignores_case)
        };
        let view = schema.view_texts.get(name).filter(reads_alike).ok_or_else(|| {
            let collation = schema.view_texts.get(name).and_then(|view| view.collation.as_deref());
            let collation = collation.unwrap_or("any collation");
            unsupported(format_args!("view `{name}` across shards, since its strings would read otherwise here; connect with utf8mb4, {collation} and backslash escapes"))
        })?;
        let is_hidden = |own: &&crate::routing::planner::Temporary| {
            program.tables.contains(&own.name.to_lowercase())
        };
        if let Some(hidden) =
            context.temporary.iter().filter(is_hidden).find(|own| names_table(view, &own.name))
        {
            self.bypasses_temporary = true;
            if !self.setting.temporary.is_empty() {
                return Err(unsupported(format_args!(
                    "temporary tables beside view `{name}`, whose table `{}` one of them hides; rename that one",
                    hidden.name
                )));
            }
        }
        Ok(Some(view))
    }

    fn views(&mut self, scope: &Scope<'_>) -> Result<Option<Outbound<'static>>, ServerError> {
        let (text, outline) = (scope.text, scope.outline);
        let placeholders = Scan::of(text).placeholders;
        let (mut edits, mut replaced, mut bytes) = (Vec::<Edit>::new(), Vec::new(), 0);
        let written = scope.written();
        for (table, used) in outline.tables.iter().enumerate() {
            let Some(view) = self.view(scope, table)? else { continue };
            bytes += view.query.len();
            if bytes + text.sql().len() > MAX_BYTES {
                return Err(too_large());
            } else if written.contains(&table) && view_write::is_written(scope, table, view) {
                return view_write::to_tables(scope, table, view, &placeholders).map(Some);
            }
            let query = format!("({})", view.query);
            edits.push(rename::replace(
                text,
                outline,
                used,
                query.as_bytes(),
                &column_list(text, view)?,
            )?);
            replaced.push(used);
        }
        if replaced.is_empty() {
            return Ok(None);
        }
        let edits = rename::complete(text, outline, &replaced, edits)?;
        let mut out = Splice::new(text, &placeholders, &edits);
        out.copy(0..text.len());
        Ok(Some(out.finish()))
    }
}

fn names_table(view: &ViewText, name: &str) -> bool {
    let lexed = Lexed::new(view.query.as_str(), Dialect::default());
    let outline = lexed.ok().and_then(|lexed| Outline::of(&lexed.text()).ok());
    let mut tables = outline.iter().flat_map(|outline| &outline.tables);
    tables.any(|used| {
        used.name.as_ref().is_some_and(|own| crate::sql::expr::same_name(&own.name, name))
    })
}

/// Empty where the query names the columns itself, since conditions then reach its tables.
fn column_list(text: &Text<'_>, view: &ViewText) -> Result<Vec<u8>, ServerError> {
    let own_names = || {
        let lexed = Lexed::new(view.query.as_str(), Dialect::default()).ok()?;
        let list = Outline::of(&lexed.text()).ok()?.blocks.first()?.list.clone();
        Item::list(&lexed.text(), list)
            .into_iter()
            .map(|item| item.name)
            .collect::<Option<Vec<_>>>()
    };
    if view.columns.is_empty() || own_names().as_ref() == Some(&view.columns) {
        return Ok(Vec::new());
    }
    let names =
        view.columns.iter().map(|name| encoded(text, name)).collect::<Result<Vec<_>, _>>()?;
    Ok([b" (".as_slice(), &names.join(&b','), b")"].concat())
}

/// Repeats the last common table expression that reads a table and is used more than once. The
/// repeats stand just before it, where every name means the same.
fn repeat_cte(
    text: &Text<'_>,
    outline: &Outline,
    number: usize,
) -> Result<Option<Outbound<'static>>, ServerError> {
    for (index, cte) in outline.ctes.iter().enumerate().rev() {
        let (inside, outside): (Vec<&TableUse>, Vec<_>) =
            outline.tables.iter().partition(|used| cte.span.contains(&used.span.start));
        let further: Vec<&TableUse> =
            outside.into_iter().filter(|used| used.cte == Some(index)).skip(1).collect();
        let reads =
            |used: &&TableUse| used.name.is_some() || used.cte.is_some_and(|other| other != index);
        if further.is_empty() || !inside.iter().any(reads) {
            continue;
        }
        let body = Text { tokens: text.tokens.get(cte.span.clone()).unwrap_or_default(), ..*text };
        let effects = Scan::of(&body).effects;
        if effects.random || !effects.assigns.is_empty() {
            return Err(unsupported(
                "RAND, UUID or an assignment in a common table expression that is used twice and gathers rows",
            ));
        } else if text.sql().len() + further.len() * text.source(cte.span.clone()).len() > MAX_BYTES
        {
            return Err(too_large());
        }
        let names: Vec<String> =
            (0..further.len()).map(|repeat| format!("_shardgate_with_{number}_{repeat}")).collect();
        let edits = further
            .iter()
            .zip(&names)
            .map(|(used, name)| rename::replace(text, outline, used, name.as_bytes(), b""));
        let edits: Vec<Edit> =
            rename::complete(text, outline, &[], edits.collect::<Result<_, _>>()?)?;
        let placeholders = Scan::of(text).placeholders;
        let mut out = Splice::new(text, &placeholders, &edits);
        out.copy(0..cte.span.start);
        for name in &names {
            out.push(format!(" {name} "));
            match inside.iter().any(|used| used.cte == Some(index)) {
                true => out
                    .push("AS (WITH RECURSIVE ")
                    .copy(cte.span.clone())
                    .push(" SELECT * FROM ")
                    .copy(cte.span.start..cte.span.start + 1)
                    .push("), "),
                false => out.copy(cte.span.start + 1..cte.span.end).push(", "),
            };
        }
        out.copy(cte.span.start..text.len());
        return Ok(Some(out.finish()));
    }
    Ok(None)
}
