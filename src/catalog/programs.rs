//! Reads views and stored routines.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use mysql_async::Row;
use twox_hash::XxHash64;

use super::columns;
use super::schema::{Reading, Scope};
use crate::backend::admin::{bytes, cell, error_code};
use crate::routing::program::{Program, Source, SourceKind};
use crate::routing::schema::{Column, ViewText};
use crate::sql::ddl::Ddl;
use crate::sql::lexer::Dialect;
use crate::sql::mode::SqlMode;
use crate::sql::split::Lexed;
use crate::sql::{body, quote};
use crate::wire::error::Code;

impl Reading<'_> {
    /// A body that the gate's account may not read is empty or NULL.
    pub fn program(&self, body: Option<&[u8]>, sql_mode: &str) -> Program {
        let body = body.filter(|body| !body.is_empty()).map(String::from_utf8_lossy);
        Program::read(body.as_deref(), self.dialect.with_sql_mode(sql_mode))
    }

    /// Adds a routine or a trigger to `program`, which was `known` before, and returns its body.
    ///
    /// `information_schema` prints strings without their escapes, so that no lexer can tell where they
    /// end. A body that has any is read again with `SHOW CREATE`.
    pub async fn add_source(
        &mut self,
        (program, known): (&mut Program, Option<&Program>),
        (name, kind): (&str, SourceKind),
        (printed, sql_mode): (Option<Vec<u8>>, &str),
        parameters: Vec<(Column, bool)>,
    ) -> Result<Arc<Source>> {
        let printed = printed.unwrap_or_default();
        let (digest, dialect) =
            (XxHash64::oneshot(0, &printed), self.dialect.with_sql_mode(sql_mode));
        let mut sources = known.into_iter().flat_map(|known| &known.sources);
        let same =
            sources.find(|own| (own.kind, own.digest, own.dialect) == (kind, digest, dialect));
        let body = match same.and_then(|own| own.body.clone()) {
            Some(body) => Some(body),
            None if printed.iter().any(|byte| b"'\"".contains(byte)) => {
                self.read_body(name, kind, dialect).await?
            }
            None => Some(String::from_utf8_lossy(&printed).into()),
        };
        let body = body.filter(|body| !body.is_empty());
        program.merge(
            &self.program(Some(body.as_ref().map_or(&printed, |own| own.as_bytes())), sql_mode),
        );
        let is_strict = SqlMode(sql_mode).is_strict();
        let source = Arc::new(Source {
            name: name.into(),
            kind,
            body,
            digest,
            dialect,
            is_strict,
            parameters,
        });
        program.sources.push(source.clone());
        Ok(source)
    }

    async fn read_body(
        &mut self,
        name: &str,
        kind: SourceKind,
        dialect: Dialect,
    ) -> Result<Option<String>> {
        let word = match kind {
            SourceKind::Procedure => "PROCEDURE",
            SourceKind::Function => "FUNCTION",
            SourceKind::Trigger(_) => "TRIGGER",
        };
        let row: Row = match self
            .admin
            .row(format!("SHOW CREATE {word} {}", quote::table(self.database, name)))
            .await
        {
            Err(error) if error_code(&error).is_some() => {
                self.is_complete &= error_code(&error) != Some(Code::LOCK_WAIT_TIMEOUT.0);
                return Ok(None);
            }
            row => row?,
        };
        let Ok(lexed) = Lexed::whole(bytes(&row, 2).unwrap_or_default(), dialect) else {
            return Ok(None);
        };
        let text = lexed.text();
        let start = match (kind, Ddl::of(&text)) {
            (SourceKind::Trigger(_), Ddl::CreateTrigger(_, rest)) => Some(rest.start),
            (SourceKind::Trigger(_), _) => None,
            _ => body::start_in_routine(&text),
        };
        Ok(start.map(|start| String::from_utf8_lossy(text.source_from(start)).into()))
    }

    pub async fn read_routines(&mut self, scope: Scope<'_>) -> Result<()> {
        let database = quote::text(self.database);
        let sql = format!(
            "SELECT routine_name, routine_type = 'FUNCTION', routine_definition, sql_mode FROM information_schema.routines \
             WHERE routine_schema = {database} AND {} ORDER BY 1, 2",
            scope.on("routine_name")
        );
        let routines: Vec<(String, bool, Option<Vec<u8>>, String)> = self.admin.rows(sql).await?;
        if routines.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "SELECT specific_name routine, routine_type = 'FUNCTION' of_function, parameter_mode = 'IN' is_input, \
             parameter_name name, data_type kind, dtd_identifier full, character_set_name charset, collation_name collation, \
             character_maximum_length length, numeric_scale scale, datetime_precision digits FROM information_schema.parameters \
             WHERE specific_schema = {database} AND {} AND ordinal_position > 0 ORDER BY ordinal_position",
            scope.on("specific_name")
        );
        let mut parameters = BTreeMap::<(String, bool), Vec<(Column, bool)>>::new();
        for row in self.admin.rows::<Row>(sql).await? {
            let routine = (
                cell(&row, "routine").unwrap_or_default(),
                cell(&row, "of_function") == Some(true),
            );
            parameters
                .entry(routine)
                .or_default()
                .push((columns::parse(&row), cell(&row, "is_input") == Some(true)));
        }
        for (name, is_function, body, sql_mode) in routines {
            let (lower, known) = (name.to_lowercase(), self.known);
            let kind = if is_function { SourceKind::Function } else { SourceKind::Procedure };
            let parameters = parameters.remove(&(name.clone(), is_function)).unwrap_or_default();
            let mut program = self.found.routines.remove(&lower).unwrap_or_default();
            program.sources.retain(|own| own.kind != kind);
            self.add_source(
                (&mut program, known.routines.get(&lower)),
                (&name, kind),
                (body, &sql_mode),
                parameters,
            )
            .await?;
            self.found.routines.insert(lower, program);
        }
        Ok(())
    }

    /// `described` has the columns of the views that `scope` covers.
    pub async fn read_views(
        &mut self,
        scope: Scope<'_>,
        mut described: BTreeMap<String, Vec<Column>>,
    ) -> Result<()> {
        let sql = format!(
            "SELECT table_name, view_definition, CONCAT_WS(' ', check_option, collation_connection) \
             FROM information_schema.views WHERE table_schema = {} AND {}",
            quote::text(self.database),
            scope.on("table_name")
        );
        let views: Vec<(String, Option<Vec<u8>>, Vec<u8>)> = self.admin.rows(sql).await?;
        for (name, body, options) in views {
            let view = self.program(body.as_deref(), "");
            let digest = XxHash64::oneshot(0, &[body.unwrap_or_default(), options].concat());
            let described = described.remove(&name).unwrap_or_default();
            let text = self.read_view_text(&name, &view, digest, described).await?;
            self.found.add_view(&name, view);
            self.found.view_digests.insert(name.clone(), digest);
            self.found.view_texts.extend(text.map(|text| (name, text)));
        }
        Ok(())
    }

    /// `information_schema` prints a view without introducers, column lists and characters of four
    /// bytes. `SHOW CREATE VIEW` has them, but can wait for a lock on any of the view's tables. While
    /// there is one, a view whose digest has not changed keeps its text.
    async fn read_view_text(
        &mut self,
        name: &str,
        view: &Program,
        digest: u64,
        described: Vec<Column>,
    ) -> Result<Option<ViewText>> {
        let known = self.known;
        let kept = known.view_texts.get(name).filter(|text| {
            let names = described.iter().map(|column| &column.name);
            known.view_digests.get(name) == Some(&digest)
                && (text.columns.is_empty() || text.columns.iter().eq(names))
        });
        let kept = kept.map(|text| ViewText { described: described.clone(), ..text.clone() });
        if kept.is_some() {
            let locked = self.locked_tables().await?;
            if !locked.is_empty() && !known.reach(view.clone()).tables.is_disjoint(locked) {
                self.is_complete = false;
                return Ok(kept);
            }
        }
        let sql = format!("SHOW CREATE VIEW {}", quote::table(self.database, name));
        match self.admin.row::<(String, Vec<u8>, String, String)>(sql).await {
            Ok((_, create, _, collation)) => Ok(ViewText::read(create, collation, described)),
            Err(error) if error_code(&error) == Some(Code::LOCK_WAIT_TIMEOUT.0) => {
                self.is_complete = false;
                self.locked = None;
                Ok(kept)
            }
            // It is gone, or the gate's account may not read it.
            Err(error) if error_code(&error).is_some() => Ok(None),
            Err(error) => Err(error),
        }
    }
}
