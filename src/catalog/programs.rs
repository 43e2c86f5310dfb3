//! Reads views and stored routines.

use std::collections::BTreeMap;

use anyhow::Result;
use twox_hash::XxHash64;

use super::schema::{Reading, Scope};
use crate::backend::admin::error_code;
use crate::routing::program::Program;
use crate::routing::schema::{Column, ViewText};
use crate::sql::quote;
use crate::wire::error::Code;

impl Reading<'_> {
    /// A body that the gate's account may not read is empty or NULL.
    pub fn program(&self, body: Option<&[u8]>, sql_mode: &str) -> Program {
        let body = body.filter(|body| !body.is_empty()).map(String::from_utf8_lossy);
        Program::read(body.as_deref(), self.dialect.with_sql_mode(sql_mode))
    }

    pub async fn read_routines(&mut self, scope: Scope<'_>) -> Result<()> {
        let sql = format!(
            "SELECT routine_name, routine_definition, sql_mode FROM information_schema.routines WHERE routine_schema = {} AND {}",
            quote::text(self.database),
            scope.on("routine_name")
        );
        let routines: Vec<(String, Option<Vec<u8>>, String)> = self.admin.rows(sql).await?;
        for (name, body, sql_mode) in routines {
            let program = self.program(body.as_deref(), &sql_mode);
            self.found.routines.entry(name.to_lowercase()).or_default().merge(&program);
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
