//! Asks MySQL what the gate will not work out for itself: weights of text, and values as a
//! column would store them.

use std::collections::{BTreeSet, HashMap};

use super::Executor;
use super::executor::Scratch;
use crate::backend::failure::{Failure, FailureKind};
use crate::cold::cold;
use crate::gate::conns::ConnId;
use crate::gate::session::request::{Membership, Request};
use crate::routing::insert::Question;
use crate::routing::key::{KeyColumn, Placement};
use crate::sql::quote;
use crate::wire::error::{Code, unsupported};
use crate::wire::rows::Rows;

/// The most keys in one question.
const BATCH: usize = 500;

/// Places the values that MySQL must weigh first.
pub(super) async fn place_weighed(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    key: &KeyColumn,
    placements: &mut [Placement],
) -> Result<(), Failure> {
    let weights = weigh(exec, request, placements).await?;
    for placement in placements {
        if let Placement::Weigh(sql) = placement {
            *placement =
                weights.get(sql).map_or(Placement::Unsure, |own| key.place_stored(Some(own)));
        }
    }
    Ok(())
}

/// The results of the expressions of every [`Placement::Weigh`].
pub(super) async fn weigh(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    placements: &[Placement],
) -> Result<HashMap<String, Vec<u8>>, Failure> {
    let wanted = placements.iter().filter_map(|placement| {
        if let Placement::Weigh(sql) = placement { Some(sql.as_str()) } else { None }
    });
    let wanted: Vec<&str> = wanted.collect::<BTreeSet<_>>().into_iter().collect();
    let mut weights = HashMap::new();
    for batch in wanted.chunks(BATCH) {
        let sql = format!("SELECT {} LIMIT 1", batch.join(" w,"));
        let rows = exec.ask(request, quote::in_charset(request.text, &sql)?).await?;
        weights.extend(
            batch
                .iter()
                .enumerate()
                .filter_map(|(column, sql)| Some(((*sql).to_owned(), rows.cell(column)?.to_vec()))),
        );
    }
    Ok(weights)
}

/// One answer for each of the question's cells.
pub(super) async fn store_and_read(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    question: Question<'_>,
) -> Result<Rows, Failure> {
    if !request.plan.scan.effects.assigns.is_empty() && question.plan.key_has_variable(request.text)
    {
        // Each row's key must see what the rows before it have assigned.
        let error = unsupported("assigning a user variable that a shard key is computed from");
        return Err(Failure::new(FailureKind::NeedsGather, error));
    }
    if request.plan.scan.effects.sets_insert_id && question.plan.key_reads_insert_id(request.text) {
        return Err(
            unsupported("LAST_INSERT_ID in a shard key while the same INSERT sets it").into()
        );
    }
    // Without autocommit the temporary table would start a transaction on a shard of its own.
    let request = request.with_membership(Membership::Autocommits);
    let id = exec.any_connection(&request).await?;
    let answer = match exec.txn().is_branch(id) {
        false => answer_on(exec, &request, id, &question).await,
        // An XA branch may use no temporary table.
        true => {
            let ask = async |exec: &mut Executor<'_>, scratch: &mut Scratch| {
                let id = exec.lend_scratch(&request, scratch).await?;
                answer_on(exec, &request, id, &question).await
            };
            cold(exec.with_scratch(&request, ask)).await
        }
    };
    exec.release_free();
    answer.and_then(|rows| match rows.rows.len() == question.cells.len() {
        true => Ok(rows),
        false => Err(Code::GENERAL.with("MySQL did not evaluate every shard key").into()),
    })
}

async fn answer_on(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    id: ConnId,
    question: &Question<'_>,
) -> Result<Rows, Failure> {
    let answer = use_scratch_table(exec, request, id, question).await;
    let lease = exec.lease(id)?;
    if lease.execute(Question::DROP).await.is_err() {
        lease.set_broken();
    }
    exec.end_question(id, answer).await
}

async fn use_scratch_table(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    id: ConnId,
    question: &Question<'_>,
) -> Result<Rows, Failure> {
    let (create, insert, select) = question.statements(request.text, request.splice())?;
    exec.lease(id)?.execute(create).await?;
    exec.run_piece(request, id, &insert).await?;
    Ok(exec.lease(id)?.query(select).await?.0)
}
