//! A gathered INSERT or LOAD DATA: fills the staging table, and inserts its rows on their shards.

use super::fetch::Filled;
use super::run_statement;
use crate::backend::failure::Failure;
use crate::gate::client::{ExecResult, ResultEnd};
use crate::gate::exec::Executor;
use crate::gate::exec::executor::{BATCH_BYTES, Scratch};
use crate::gate::exec::ids::noting_first_id;
use crate::gate::exec::insert::records_and_duplicates;
use crate::gate::exec::relay::RowWindow;
use crate::gate::exec::stored_write::{BATCH_ROWS, Write, write};
use crate::gate::session::diagnostics::strict_error;
use crate::gate::session::request::Request;
use crate::routing::gather::{ColumnCodec, Extras, Gather, Oddities, Staging};
use crate::sql::control::Verb;
use crate::wire::cells::Cells;
use crate::wire::error::Code;

/// Rows that one INSERT can take.
#[derive(Default)]
struct Batch {
    values: Vec<u8>,
    count: usize,
    extras: Vec<Vec<u8>>,
    oddities: Oddities,
}

impl Batch {
    fn of_row(
        staging: &Staging,
        codecs: &[ColumnCodec],
        (number, row): (usize, &Cells),
    ) -> Result<Self, Failure> {
        let mut batch = Self { values: b"(".into(), count: 1, ..Self::default() };
        for (column, codec) in staging.written.iter().enumerate() {
            batch.values.extend_from_slice(if column == 0 { b"" } else { b"," });
            match staging.takes_default(number, &codec.column) {
                true => batch.values.extend(b"DEFAULT"),
                false => {
                    batch.oddities.add(codec.put(row.get(column), false, &mut batch.values)?)
                }
            }
        }
        batch.values.push(b')');
        for (number, (codec, extras)) in
            codecs.iter().zip(staging.extras.iter().cycle()).enumerate()
        {
            let mut sql = Vec::new();
            batch.oddities.add(extras.put(
                number,
                codec,
                row.get(staging.written.len() + number),
                &mut sql,
            )?);
            batch.extras.push(sql);
        }
        Ok(batch)
    }

    /// Rows with odd values go apart from others, which keep the user's mode whole.
    fn takes(&self, next: &Self) -> bool {
        let kind = |own: Oddities| (own.has_dates, own.blanks > 0);
        self.values.len() < BATCH_BYTES
            && self.oddities.blanks < BATCH_ROWS
            && self.extras == next.extras
            && kind(self.oddities) == kind(next.oddities)
    }
}

/// Runs the statement into the staging table. Returns its reply, and the columns of its extras.
async fn stage(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (gather, staging): (&Gather, &Staging),
    scratch: &mut Scratch,
    filled: &Filled,
) -> Result<(ResultEnd, Vec<ColumnCodec>), Failure> {
    let on_copies = &Request { plan: &gather.on_copies, ..request.clone() };
    let mut codecs = Vec::new();
    match &staging.extras {
        None => scratch.add_table(&staging.table),
        Some(extras) => {
            let create = extras.probe.render(request.splice(), &filled.sum_types);
            let probe = exec.probe_on_scratch(on_copies, scratch, (Extras::PROBE, &create)).await?;
            let table;
            (table, codecs) = extras.added_to(&staging.table, &probe);
            scratch.add_table(&table);
        }
    }
    let staged =
        run_statement(exec, request, gather, (scratch, filled), RowWindow::joined(0, 0)).await?;
    if let Some(fill) = staging.extras.as_ref().and_then(|extras| extras.fill.as_ref()) {
        let fill = fill.render(request.splice(), &filled.sum_types);
        exec.run_on_scratch(on_copies, scratch, &fill, RowWindow::joined(0, 0)).await?;
    }
    Ok((staged, codecs))
}

/// The rows go as values, in which MySQL may only warn of a NULL that it refuses in a query's upsert.
async fn write_rows(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    staging: &Staging,
    rows: Write,
) -> ExecResult {
    if !staging.refuses_nulls {
        return write(exec, request, rows).await;
    }
    let earlier = std::mem::take(&mut exec.vars.diagnostics.new_conditions);
    let outcome = write(exec, request, rows).await;
    let mut errors = exec.vars.diagnostics.new_conditions.iter().filter_map(strict_error);
    let null = errors.find(|error| error.is(Code::NULL_REFUSED));
    exec.vars.diagnostics.put_back(earlier);
    outcome.and_then(|end| null.map_or(Ok(end), |error| Err(error.into())))
}

pub(super) async fn insert(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (gather, staging): (&Gather, &Staging),
    scratch: &mut Scratch,
    filled: &Filled,
) -> ExecResult {
    let (staged, codecs) = stage(exec, request, (gather, staging), scratch, filled).await?;
    let request = &Request { has_many_rows: staging.has_many_rows, ..request.clone() };
    let format = exec.query_scratch(request, scratch, &staging.select(&codecs)).await?;
    let (mut row, mut batch, mut total) =
        (Cells::default(), Batch::default(), ResultEnd::default());
    let (mut read, mut written, mut records, mut duplicates) = (0, 0, 0, 0);
    let mut generated = None;
    let earlier_id = exec.vars.insert_id;
    total.ok.warnings = staged.ok.warnings;
    loop {
        let has_row = exec.next_scratch_row(scratch, &format, &mut row).await?;
        let next = has_row.then(|| Batch::of_row(staging, &codecs, (read, &row))).transpose()?;
        read += 1;
        if batch.count > 0 && !next.as_ref().is_some_and(|next| batch.takes(next)) {
            let Batch { values, count, extras, oddities } = std::mem::take(&mut batch);
            scratch.stored_bytes += values.len() as u64;
            let statement = staging.statement(request.splice(), &values, &extras);
            let own = Write { statement, oddities, finds_rows: false, ignores: staging.ignores };
            let part =
                async |exec: &mut Executor<'_>| write_rows(exec, request, staging, own).await;
            let ok = noting_first_id(exec, request, &mut generated, part).await?.ok;
            let (own_records, own_duplicates) = records_and_duplicates(&ok, staging.ignores);
            records += own_records;
            duplicates += own_duplicates;
            total.ok.absorb(&ok);
            total.ok.insert_id = generated.unwrap_or(ok.insert_id);
            written += count as u64;
        }
        match next {
            None => break,
            Some(next) if batch.count == 0 => batch = next,
            Some(next) => {
                batch.values.extend([b",".as_slice(), &next.values].concat());
                batch.oddities.add(next.oddities);
                batch.count += 1;
            }
        }
    }
    if written != staged.ok.affected_rows {
        let words = format!(
            "the write is undone: of {} staged rows, {written} were read back",
            staged.ok.affected_rows
        );
        return Err(Code::GENERAL.with(words).into());
    }
    exec.vars.insert_id = generated.unwrap_or(earlier_id);
    let warnings = total.ok.warnings;
    let [deleted, skipped] = if staging.replaces { [duplicates, 0] } else { [0, duplicates] };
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
