//! The second half of a write that gathers: what MySQL has worked out on the scratch connection
//! goes to the shards as plain statements, in batches, inside one transaction.

use super::derived::Role;
use super::fetch::BATCH_BYTES;
use super::relay::Rows;
use super::request::Request;
use super::scratch::Scratch;
use super::sources::read_row;
use super::{ExecResult, Session};
use crate::backend::failure::Failure;
use crate::gate::client::ResultEnd;
use crate::routing::gather::{Changed, Gather, Output, Staging, Target};
use crate::routing::plan::{across_shards, moves_row};
use crate::sql::control::Verb;
use crate::wire::cells::Cells;

/// The most rows that one UPDATE or DELETE names.
const BATCH_ROWS: usize = 500;

impl Session {
    pub(super) async fn write_back(
        &mut self,
        request: &Request<'_>,
        gather: &Gather,
        scratch: &mut Scratch,
    ) -> ExecResult {
        let targets =
            if let Output::Change(targets) = &gather.output { targets.as_slice() } else { &[] };
        for sql in targets.iter().filter_map(Target::preparation) {
            scratch.lease()?.execute(sql).await?;
        }
        let worked_out =
            self.on_scratch(request, scratch, &gather.statement, Rows::joined(0, 0)).await?;
        if let Output::Insert(staging) = &gather.output {
            return self.insert_staged(request, staging, scratch, worked_out).await;
        }
        let mut total = ResultEnd::default();
        (total.ok.warnings, total.ok.insert_id) = (worked_out.ok.warnings, worked_out.ok.insert_id);
        for target in targets {
            self.change_marked(request, target, scratch, &mut total).await?;
        }
        if targets.iter().any(Target::is_updated) {
            let counts = total.ok.info_counts();
            let [matched, changed] = [0, 1].map(|at| counts.get(at).copied().unwrap_or(0));
            total.ok.info = format!(
                "Rows matched: {matched}  Changed: {changed}  Warnings: {}",
                total.ok.warnings
            )
            .as_bytes()
            .into();
        }
        Ok(total)
    }

    async fn change_marked(
        &mut self,
        request: &Request<'_>,
        target: &Target,
        scratch: &mut Scratch,
        total: &mut ResultEnd,
    ) -> Result<(), Failure> {
        let layout = scratch.read(&target.select()).await?;
        let (mut row, mut batch, mut count) = (Cells::default(), Changed::default(), 0);
        loop {
            let has_row = read_row(scratch.lease()?, &layout, &mut row).await?.is_none();
            let next = has_row.then(|| target.changed(&row)).transpose()?;
            let has_room = count < BATCH_ROWS && batch.condition.len() < BATCH_BYTES;
            if count > 0
                && !next
                    .as_ref()
                    .is_some_and(|next| has_room && next.assignments == batch.assignments)
            {
                let outcome =
                    self.run_derived(request, target.statement(&batch), Role::WriteBack).await;
                let ending = outcome.map_err(|failure| match &target.key {
                    Some(key)
                        if batch.changes_key && failure.error == across_shards("this write") =>
                    {
                        moves_row(key).into()
                    }
                    _ => failure,
                })?;
                // A vindex that places texts by their bytes lets equal keys lie on several shards.
                if ending.ok.affected_rows > count as u64 {
                    return Err(
                        across_shards("this write to rows whose keys are not unique").into()
                    );
                }
                total.ok.absorb(&ending.ok);
                count = 0;
            }
            match next {
                None => return Ok(()),
                Some(next) if count == 0 => batch = next,
                Some(next) => {
                    batch.condition.extend([b" OR ".as_slice(), &next.condition].concat())
                }
            }
            count += 1;
        }
    }

    async fn insert_staged(
        &mut self,
        request: &Request<'_>,
        staging: &Staging,
        scratch: &mut Scratch,
        staged: ResultEnd,
    ) -> ExecResult {
        let layout = scratch.read(staging.select.as_bytes()).await?;
        let (mut row, mut values, mut total) = (Cells::default(), Vec::new(), ResultEnd::default());
        let (mut records, mut count, mut duplicates) = (0, 0, 0);
        let (earlier_id, mut generated) = (self.state.insert_id, None);
        total.ok.warnings = staged.ok.warnings;
        loop {
            let has_row = read_row(scratch.lease()?, &layout, &mut row).await?.is_none();
            if has_row {
                values.extend_from_slice(if count == 0 { b"" } else { b"," });
                for (column, codec) in staging.columns.iter().enumerate() {
                    values.push(if column == 0 { b'(' } else { b',' });
                    codec.put(row.get(column), false, &mut values)?;
                }
                values.push(b')');
                count += 1;
            }
            if values.len() >= BATCH_BYTES || (!has_row && count > 0) {
                let mut statement = staging.head.clone();
                scratch.bytes += values.len() as u64;
                statement.push(std::mem::take(&mut values)).append(&staging.tail);
                let ok = self.run_derived(request, statement, Role::WriteBack).await?.ok;
                // LAST_INSERT_ID() is the first id of the whole statement, and only once it has ended.
                generated = generated.or(Some(self.state.insert_id).filter(|id| *id != earlier_id));
                self.state.insert_id = earlier_id;
                duplicates += match count {
                    1 => u64::from(
                        ok.affected_rows > 1 || (staging.ignores && ok.affected_rows == 0),
                    ),
                    _ => ok.info_counts().get(1).copied().unwrap_or(0),
                };
                total.ok.absorb(&ok);
                total.ok.insert_id = generated.unwrap_or(ok.insert_id);
                records += std::mem::take(&mut count);
            }
            if !has_row {
                break;
            }
        }
        self.state.insert_id = generated.unwrap_or(earlier_id);
        let (warnings, [deleted, skipped]) =
            (total.ok.warnings, if staging.replaces { [duplicates, 0] } else { [0, duplicates] });
        let info = match request.plan.verb {
            Verb::Load => format!(
                "Records: {records}  Deleted: {deleted}  Skipped: {skipped}  Warnings: {warnings}"
            ),
            _ if staged.ok.info.is_empty() => String::new(),
            _ => format!("Records: {records}  Duplicates: {duplicates}  Warnings: {warnings}"),
        };
        total.ok.info = info.as_bytes().into();
        if request.plan.verb == Verb::Load {
            total.ok.insert_id = 0;
        }
        Ok(total)
    }
}
