//! Asks MySQL what the gate will not work out for itself: weights of text, and values as a
//! column would store them.

use std::collections::{BTreeSet, HashMap};

use super::Session;
use super::request::Request;
use crate::backend::failure::Failure;
use crate::routing::insert::Cell;
use crate::routing::key::Placement;
use crate::sql::quote::encoded;
use crate::wire::error::{Code, unsupported};
use crate::wire::rows::Rows;

/// The most keys in one question.
const BATCH: usize = 500;

/// One column of the rows of an INSERT.
pub struct Question<'a> {
    pub table: &'a str,
    pub column: &'a str,
    pub cells: Vec<&'a Cell>,
    pub ignore: bool,
    /// NULL asks an AUTO_INCREMENT column for an id, as zero does.
    pub null_as_zero: bool,
    /// What to read back, with the column as `v`.
    pub select: String,
}

impl Session {
    /// A connection for the gate's own question, which joins no transaction. It is one that the
    /// session holds if there is one, so a full pool cannot make a transaction wait for itself.
    pub(super) async fn any_connection(&mut self, request: &Request<'_>) -> Result<usize, Failure> {
        let request = Request { transactional: false, ..request.clone() };
        let shard = self.any_shard(&request);
        self.acquire(&request, shard, &mut Vec::new())
            .await
            .map_err(|failure| self.abort_on_broken_conns(failure))
    }

    pub(super) async fn ask_any(
        &mut self,
        request: &Request<'_>,
        sql: String,
    ) -> Result<Rows, Failure> {
        let index = self.any_connection(request).await?;
        let lease = &mut self.held[index].lease;
        let answer =
            lease.query(sql).await.map_err(|failure| failure.before_statement(&lease.place));
        let (rows, _) = answer.map_err(|failure| self.abort_on_broken_conns(failure))?;
        // Holding it while waiting for another shard's pool could deadlock with a scatter.
        self.release_free();
        Ok(rows)
    }

    /// The results of the expressions of every [`Placement::Weigh`].
    pub(super) async fn weigh(
        &mut self,
        request: &Request<'_>,
        placements: &[Placement],
    ) -> Result<HashMap<String, Vec<u8>>, Failure> {
        let wanted = placements.iter().filter_map(|placement| {
            if let Placement::Weigh(sql) = placement { Some(sql.as_str()) } else { None }
        });
        let wanted: Vec<&str> = wanted.collect::<BTreeSet<_>>().into_iter().collect();
        let mut weights = HashMap::new();
        for batch in wanted.chunks(BATCH) {
            let rows =
                self.ask_any(request, format!("SELECT {} LIMIT 1", batch.join(" w,"))).await?;
            weights.extend(batch.iter().enumerate().filter_map(|(column, sql)| {
                Some(((*sql).to_owned(), rows.cell(column)?.to_vec()))
            }));
        }
        Ok(weights)
    }

    /// Stores the cells in a temporary copy of their column, so rounding, truncation, defaults,
    /// conversions and their errors are all MySQL's own.
    pub(super) async fn store_and_read(
        &mut self,
        request: &Request<'_>,
        question: Question<'_>,
    ) -> Result<Rows, Failure> {
        if !request.plan.scan.effects.assigns.is_empty() {
            return Err(unsupported(
                "assigning a user variable in an INSERT whose shard key must be computed",
            )
            .into());
        }
        let reads_insert_id = |cell: &&Cell| matches!(cell, Cell::Given(span, _) if span.clone().any(|at| request.text.is(at, "LAST_INSERT_ID")));
        if request.plan.scan.effects.sets_insert_id && question.cells.iter().any(reads_insert_id) {
            return Err(
                unsupported("LAST_INSERT_ID in a shard key while the same INSERT sets it").into()
            );
        }
        // Without autocommit the temporary table would start a transaction on a shard of its own.
        let mut request = request.clone();
        if !self.held.iter().any(|held| held.joined) {
            request.settings = Some(self.state.settings.with([("autocommit", Some("ON"))]));
        }
        let index = self.any_connection(&request).await?;
        let answer = self.use_scratch_table(&request, index, &question).await;
        let lease = &mut self.held[index].lease;
        if !lease.busy {
            lease.busy =
                lease.execute("DROP TEMPORARY TABLE IF EXISTS _shardgate_keys").await.is_err();
        }
        let answer = answer
            .map_err(|failure| failure.before_statement(&lease.place))
            .map_err(|failure| self.abort_on_broken_conns(failure));
        self.release_free();
        answer.and_then(|rows| match rows.rows.len() == question.cells.len() {
            true => Ok(rows),
            false => Err(Code::GENERAL.with("MySQL did not evaluate every shard key").into()),
        })
    }

    async fn use_scratch_table(
        &mut self,
        request: &Request<'_>,
        index: usize,
        question: &Question<'_>,
    ) -> Result<Rows, Failure> {
        let (table, column) =
            (encoded(request.text, question.table)?, encoded(request.text, question.column)?);
        let create = [
            b"CREATE TEMPORARY TABLE _shardgate_keys (_row INT PRIMARY KEY) SELECT 0 _row, ",
            &*column,
            b" FROM ",
            &table,
            b" LIMIT 0",
        ];
        self.held[index].lease.execute(create.concat()).await?;
        let mut insert = request.splice();
        insert
            .push(if question.ignore { "INSERT IGNORE" } else { "INSERT" })
            .push(" INTO _shardgate_keys (_row, ")
            .push(&column)
            .push(") VALUES ");
        for (number, cell) in question.cells.iter().enumerate() {
            insert.push(format!("{}({number},", if number == 0 { "" } else { "," }));
            match cell {
                Cell::Given(span, _) if question.null_as_zero => {
                    insert.push("IFNULL(").copy(span.clone()).push(",0)")
                }
                Cell::Given(span, _) => insert.copy(span.clone()),
                Cell::Absent | Cell::Default(_) => insert.push("DEFAULT"),
            }
            .push(")");
        }
        self.load(request.bindings, index, &insert.finish(), false).await?;
        let lease = &mut self.held[index].lease;
        lease.answer().await?;
        let from =
            format!(" v FROM _shardgate_keys) k ORDER BY _row LIMIT {}", question.cells.len());
        Ok(lease
            .query(
                [
                    b"SELECT ",
                    question.select.as_bytes(),
                    b" FROM (SELECT _row, ",
                    &column,
                    from.as_bytes(),
                ]
                .concat(),
            )
            .await?
            .0)
    }
}
