//! Moves a row whose shard key changes. MySQL first updates it where it is, so triggers, defaults and
//! checks are its own. That is undone, and the result is inserted on its shard in the old row's place:
//! a stream that saw the update too could not tell which of the two rows is the later.

use super::change::Edit;
use super::read::Found;
use super::{Keeper, Statement};
use crate::backend::failure::Failure;
use crate::gate::client::ExecResult;
use crate::gate::exec::Executor;
use crate::gate::exec::derived::Role;
use crate::gate::exec::stored_write::changed_rows;
use crate::gate::session::request::Request;
use crate::routing::constraints::{Constraints, NamedTable};
use crate::routing::image::Image;
use crate::sql::ddl::trigger::Event;
use crate::sql::quote;
use crate::wire::error::{Code, unsupported};

impl Keeper<'_> {
    /// `update` gives the row the values of `set`.
    pub(super) async fn relocate(
        &self,
        exec: &mut Executor<'_>,
        request: &Request<'_>,
        table: NamedTable<'_>,
        (row, set): (&Found, &Image),
        update: &Statement,
    ) -> ExecResult {
        let in_place = async |exec: &mut Executor<'_>| {
            let end = update.run(exec, request, Role::InPlace(&row.shard)).await?;
            match changed_rows(&end.ok) {
                0 => Ok((end, None)),
                _ => Ok((
                    end,
                    Some(self.read_to_move(exec, table, row, &row.image.after(set)).await?),
                )),
            }
        };
        let (end, moved) = exec.tentatively(in_place, |(_, moved)| moved.is_none()).await?;
        if let Some(moved) = moved {
            self.move_row(exec, request, table, row, &moved).await?;
        }
        Ok(end)
    }

    /// All that the row stores, once it has been updated in place and has the key that `after` has.
    pub(super) async fn read_to_move(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        row: &Found,
        after: &Image,
    ) -> Result<Image, Failure> {
        check_movable(exec, self.keys, table)?;
        self.check_columns(exec, table, row).await?;
        let stored = Vec::from_iter(table.table.columns.iter().filter(|column| !column.generated));
        Ok(self.read_again(exec, table, &stored, (after, Some(&row.shard))).await?.image)
    }

    /// Puts `moved` in the place of a row whose update has been undone.
    pub(super) async fn move_row(
        &self,
        exec: &mut Executor<'_>,
        request: &Request<'_>,
        table: NamedTable<'_>,
        row: &Found,
        moved: &Image,
    ) -> Result<(), Failure> {
        let mut request = Request { moves_row: true, has_many_rows: false, ..request.clone() };
        let mode = request.sql_mode(exec.vars).changed(&[], &["NO_AUTO_VALUE_ON_ZERO"]);
        request.fix(exec.vars, "sql_mode", &mode);
        let edit = Edit { set: None, ignores: false };
        let delete = self.statement(exec, table, std::slice::from_ref(row), edit, false)?;
        let (names, values): (Vec<String>, Vec<&str>) =
            moved.values().map(|(name, datum)| (quote::name(name), datum.sql.as_str())).unzip();
        let sql = format!(
            "INSERT INTO {} ({}) VALUES ({})",
            self.name(exec, table)?,
            names.join(","),
            values.join(",")
        );
        let insert = Statement { sql, oddities: moved.oddities(), ignores: false };
        let conditions = exec.vars.diagnostics.new_conditions.len();
        delete.run(exec, &request, Role::InPlace(&row.shard)).await?;
        insert.run(exec, &request, Role::WriteBack).await?;
        exec.vars.diagnostics.new_conditions.truncate(conditions);
        Ok(())
    }

    /// The value of a column that has been added a moment ago would be left behind. No other can be
    /// added now, since the transaction has used the table.
    async fn check_columns(
        &self,
        exec: &mut Executor<'_>,
        table: NamedTable<'_>,
        row: &Found,
    ) -> Result<(), Failure> {
        let step = self.step(exec)?;
        let sql =
            quote::in_charset(step.text, &format!("SELECT * FROM {}", self.name(exec, table)?))?;
        let id = exec.connect(&step, &row.shard).await?;
        let prepared = exec.lease(id)?.prepare_and_keep(&sql, None).await;
        if exec.end_question(id, prepared).await?.columns.len()
            == table.table.visible_columns().count()
        {
            return Ok(());
        }
        let words = format!(
            "table `{}` is not on every shard as the first defines it; finish the DDL on every shard",
            table.name
        );
        let failure = Code::GENERAL.with(words).into();
        Err(exec.unless_stale(&step, [&self.keys.model.name, table.name], failure).await)
    }
}

fn check_movable(
    exec: &Executor<'_>,
    keys: Constraints<'_>,
    table: NamedTable<'_>,
) -> Result<(), Failure> {
    let mut links = table.links().chain(keys.children(table));
    let why = if table.table.trigger_events.iter().any(|event| *event != Event::Update) {
        "which would fire its INSERT or DELETE triggers; insert a copy with the new key, and delete the row"
    } else if keys.has_tied_triggers(table) {
        "away from the rows that its triggers use; insert a copy with the new key, and delete the row"
    } else if links.any(|link| keys.spans(&link) && !keys.is_enforced(&link)) {
        "away from the rows of a foreign key that only each shard enforces; run `shardgate keys enforce`"
    } else if !exec.vars.options.transaction_mode.is_atomic() {
        "unless transaction_mode is AUTO or TWOPC"
    } else {
        return Ok(());
    };
    Err(unsupported(format_args!("moving a row of `{}` to another shard, {why}", table.name))
        .into())
}
