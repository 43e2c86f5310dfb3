//! A session's temporary tables.

use super::relay::Rows;
use super::request::Request;
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::routing::plan::Route;
use crate::routing::planner::Temporary;
use crate::routing::schema::{Column, KeyPart, Table};
use crate::sql::ddl::{CreateTable, Ddl};
use crate::sql::text::{ObjectName, Text};
use crate::wire::error::{Code, unsupported};

const MAX_TEMPORARY_TABLES: usize = 1024;

impl Session {
    fn temporary_index(&self, request: &Request<'_>, name: &str) -> Option<usize> {
        self.state.temporary.iter().position(|table| table.is(&request.keyspace.name, name))
    }

    pub(super) fn is_temporary(&self, request: &Request<'_>, ddl: &Ddl) -> Result<bool, Failure> {
        if let Ddl::CreateTable(CreateTable { temporary, .. })
        | Ddl::DropTables { temporary: temporary @ true, .. } = ddl
        {
            return Ok(*temporary);
        }
        let objects = ddl.objects();
        match objects
            .iter()
            .filter(|object| self.temporary_index(request, &object.name).is_some())
            .count()
        {
            0 => Ok(false),
            count if count == objects.len() || !request.keyspace.record.vschema.sharded => Ok(true),
            _ => Err(unsupported("temporary and sharded tables in one DDL statement").into()),
        }
    }

    /// A temporary table lives on one shard, on a connection that the session then keeps.
    pub(super) async fn temporary_ddl(&mut self, request: &Request<'_>, ddl: &Ddl) -> ExecResult {
        if let Ddl::CreateTable(create) = ddl {
            if self.state.temporary.len() >= MAX_TEMPORARY_TABLES {
                return Err(Code::LIMIT_REACHED
                    .with("a session may have 1,024 temporary tables")
                    .into());
            }
            if let Some(query) = create.query.filter(|_| matches!(request.plan.route, Route::All)) {
                let query = Text {
                    tokens: request.text.tokens.get(query..).unwrap_or_default(),
                    ..*request.text
                };
                let local = match &self.plan(&query).await?.1.route {
                    Route::Keyed(keyed) => keyed.groups.iter().all(|group| matches!(group, crate::routing::plan::Reach::At(id) if request.serving().map.find(id) == 0)),
                    route => matches!(route, Route::Any),
                };
                if !local {
                    return Err(unsupported(
                        "filling a temporary table from a sharded table; insert the rows as values",
                    )
                    .into());
                }
            }
        } else if !matches!(ddl, Ddl::DropTables { .. }) {
            self.commit_before(request).await?;
        }
        let serving = request.serving();
        let known = ddl
            .objects()
            .into_iter()
            .find_map(|object| self.temporary_index(request, &object.name));
        let home = known.map_or(0, |index| serving.map.find(&self.state.temporary[index].at));
        let shard = request.targeted.unwrap_or(&serving.shards[home]);
        let ending = self.on_shard(request, shard, &request.whole(), &mut Rows::relayed()).await?;
        let Some(index) = self.find_held(request, shard) else { return Ok(ending) };
        let (keyspace, at) = (&request.keyspace.name, self.held[index].place());
        let schema = request.model().and_then(|model| model.schema.as_ref());
        let folds_case = schema.is_some_and(|schema| schema.folds_case);
        let tables = &mut self.state.temporary;
        let (mut gone, mut made): (Vec<&str>, Vec<&str>) = ddl.renames().into_iter().unzip();
        match ddl {
            Ddl::CreateTable(create) => made.push(&create.table.name),
            Ddl::DropTables { tables, .. } => {
                gone.extend(tables.iter().map(|table| table.name.as_str()))
            }
            _ => {}
        }
        tables.retain(|table| {
            table.at != at || !gone.iter().chain(&made).any(|name| table.is(keyspace, name))
        });
        tables.extend(made.into_iter().map(|name| Temporary {
            keyspace: keyspace.clone(),
            name: name.into(),
            at: at.clone(),
            folds_case,
        }));
        let held = &mut self.held[index];
        held.pins.temporary_tables =
            tables.iter().any(|table| table.keyspace == *keyspace && table.at == at);
        held.lease.dirty_owner = Some(self.state.token);
        Ok(ending)
    }

    /// Asks the connection that has one of the session's temporary tables for its columns.
    pub(super) async fn temporary_table(
        &mut self,
        request: &Request<'_>,
        name: &ObjectName,
        sql: &[u8],
    ) -> Result<Table, Failure> {
        let database = name.database_or(self.target.database.as_deref());
        let has_it = |held: &&mut super::ShardConn| {
            held.pins.temporary_tables
                && Some(&*held.keyspace) == database
                && held.kind == request.kind
        };
        let missing = || Code::NO_SUCH_TABLE.with(format!("Table '{}' doesn't exist", name.name));
        let held = self.held.iter_mut().find(has_it).ok_or_else(missing)?;
        let (described, _) = held.lease.query([b"SHOW FULL COLUMNS FROM ", sql].concat()).await?;
        let mut table = Table::default();
        for row in described.rows {
            let cell = |at: usize| {
                Some(request.text.dialect.charset.decode(row.get(at)?.as_deref()?)?.into_owned())
            };
            let (name, declared) = cell(0).zip(cell(1)).ok_or_else(|| {
                unsupported("this temporary table in the connection's character set")
            })?;
            if cell(4).as_deref() == Some("PRI") {
                table
                    .unique_keys
                    .entry("PRIMARY".into())
                    .or_default()
                    .push(KeyPart { column: name.clone(), prefix_only: false });
            }
            let (nullable, extra) =
                (cell(3).as_deref() == Some("YES"), cell(6).unwrap_or_default());
            let (auto_increment, invisible) =
                (extra.contains("auto_increment"), extra.contains("INVISIBLE"));
            table.columns.push(Column {
                name,
                declared,
                collation: cell(2),
                nullable,
                auto_increment,
                invisible,
                ..Column::default()
            });
        }
        Ok(table)
    }
}
