//! One attempt to carry one source's rows and changes to its targets. The source is read once,
//! and its targets are written side by side.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::layout::Layout;
use super::replicator_set::Replicator;
use super::router::{Router, TargetSink, WriteBatch};
use super::sidecar::Checkpoint;
use super::stop::classify;
use super::writer::Writer;
use super::{SOURCE_TYPES, indexes};
use crate::backend::pool::Pool;
use crate::health::shard::Shard;
use crate::routing::constraints::Constraints;
use crate::vstream::filter::Filter;
use crate::vstream::placer::RemoteEvaluator;
use crate::vstream::position::TableCopy;
use crate::vstream::shard_stream::ShardStream;

pub(super) const TICK: Duration = Duration::from_millis(50);

/// Where to go on from, when the targets have not all come equally far.
fn lowest(checkpoints: &[Checkpoint]) -> Option<Checkpoint> {
    let copying = checkpoints.iter().filter(|checkpoint| checkpoint.copying);
    copying.min_by_key(|checkpoint| checkpoint.sequence).cloned().or_else(|| {
        checkpoints.iter().cloned().reduce(|mut all, next| {
            all.position.gtids = all.position.gtids.intersection(&next.position.gtids);
            all
        })
    })
}

/// Returns only when the source has handed its traffic over.
pub async fn run(replicator: &Replicator) -> Result<()> {
    let (course, provisions) = (&*replicator.course, &replicator.course.workflow.provisions);
    let context = &course.from;
    let mut opening = Vec::new();
    for (target, sources) in &replicator.targets {
        opening.push(Writer::open(course, &replicator.source, (target, sources)));
    }
    let (mut writers, mut checkpoints): (Vec<_>, Vec<_>) =
        try_join_all(opening).await?.into_iter().unzip();
    let mut start = lowest(&checkpoints).context("a source has no target")?;
    let snapshot_tables = provisions.snapshot_tables();
    if start.copying {
        let left =
            start.position.to_copy.iter().filter(|own| !snapshot_tables.contains(&own.table_name));
        start.position.to_copy =
            left.cloned().chain(snapshot_tables.iter().cloned().map(TableCopy::new)).collect();
    }
    // Chunks will fall differently this time, so no target may keep a claim to more.
    for (writer, checkpoint) in writers.iter_mut().zip(&mut checkpoints) {
        if start.copying && *checkpoint != start {
            writer.entry.commit(&mut writer.server, &start).await?;
            *checkpoint = start.clone();
        }
    }
    // A switch takes the names of tables away while their last changes are still to come.
    let (mut layouts, known) =
        (HashMap::new(), course.tables().map_or(&snapshot_tables, |work| &work.names));
    if let Some((target, _)) = replicator.targets.first().filter(|_| !known.is_empty()) {
        let server = &mut course.to.primary(target).await?;
        for table in known {
            layouts.insert(table.clone(), Layout::read(course, server, table).await?);
        }
    }
    for layout in
        snapshot_tables.iter().filter(|_| start.copying).filter_map(|table| layouts.get(table))
    {
        for (writer, (target, _)) in writers.iter_mut().zip(&replicator.targets) {
            if layout.whole().is_some_and(|homes| homes.goes(&replicator.source, target)) {
                writer.clear(layout).await?;
            }
        }
    }
    let model = context.engine.directory.model(&context.keyspace)?;
    let keys = Constraints::of(&model).context("the schema is not read yet")?;
    let tied = provisions.replayed.iter().flat_map(|table| keys.with_neighbours(table)).collect();
    let (mut sinks, mut writing, mut primaries) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (writer, (target, _))) in writers.into_iter().zip(&replicator.targets).enumerate() {
        let ((batches, inbox), shard) = (mpsc::channel(1), course.to.shard(target)?);
        let had = checkpoints[index].position.gtids.clone();
        primaries.push((shard.clone(), writer.server.pool.clone()));
        sinks.push(TargetSink::new(shard, had, batches));
        writing.push(write(writer, inbox, replicator, index));
    }
    replicator.state.send_modify(|state| state.checkpoints = checkpoints);

    let picker = context.picker(&replicator.source, &SOURCE_TYPES);
    let (evaluator, (sender, events)) = (RemoteEvaluator::new(&picker), mpsc::channel(1));
    let filter = match course.tables() {
        Some(work) => Filter::of_tables(work.names.union(&work.logged).cloned()),
        None => Filter::parse(std::iter::empty())?,
    };
    let mut shard_stream =
        ShardStream::new(picker, Arc::new(filter), replicator.shard_stream.clone());
    shard_stream.is_for_tables = course.tables().is_some();
    (shard_stream.is_exact, shard_stream.snapshot_tables) = (true, snapshot_tables);
    let _reader =
        context.engine.spawn(shard_stream.run(start.position.clone(), start.copying, sender));
    let router = Router::new(replicator, sinks, (layouts, tied), evaluator, start);
    // When the router fails, the writers still commit what they have been given.
    let work = async {
        tokio::try_join!(async { Ok(router.run(events).await) }, try_join_all(writing))?.0
    };
    tokio::select! { outcome = work => outcome, lost = watch_primaries(&primaries) => lost }
}

/// Fails when a target has another primary, which may have less, or none.
async fn watch_primaries(primaries: &[(Arc<Shard>, Arc<Pool>)]) -> Result<()> {
    loop {
        sleep(TICK).await;
        for (shard, pool) in primaries {
            let stays = shard.healthy_primary().is_some_and(|now| Arc::ptr_eq(&now, pool));
            ensure!(stays, "{} is no longer the healthy primary of {}", pool.alias, shard.id);
        }
    }
}

async fn write(
    mut writer: Writer,
    mut inbox: mpsc::Receiver<WriteBatch>,
    replicator: &Replicator,
    index: usize,
) -> Result<()> {
    let alias = writer.server.pool.alias.clone();
    let place = || format!("cannot write to {alias}");
    while let Some(WriteBatch { steps, commit }) = inbox.recv().await {
        let is_copying = replicator.state.borrow().checkpoints[index].copying;
        for step in &steps {
            let table = Some(step.layout.name());
            writer
                .apply(step, is_copying)
                .await
                .map_err(|error| classify(error, table))
                .with_context(place)?;
        }
        if let Some(checkpoint) = commit {
            if is_copying && !checkpoint.copying {
                indexes::build(&mut writer.server, &replicator.course.to)
                    .await
                    .map_err(|error| classify(error, None))
                    .with_context(place)?;
            }
            writer.entry.commit(&mut writer.server, &checkpoint).await.with_context(place)?;
            replicator.state.send_modify(|state| state.checkpoints[index] = checkpoint);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gtid::tests::set;

    #[test]
    fn a_replicator_goes_on_from_what_every_target_has() {
        let at = |gtids, sequence, copying| {
            let mut checkpoint = Checkpoint::after(set(gtids));
            (checkpoint.sequence, checkpoint.copying) = (sequence, copying);
            checkpoint
        };
        let from = |checkpoints: &[Checkpoint]| {
            lowest(checkpoints).map(|low| (low.position.gtids, low.copying))
        };
        assert_eq!(
            from(&[at("A:1-9", 3, false), at("A:1-7", 8, false)]),
            Some((set("A:1-7"), false))
        );
        assert_eq!(
            from(&[at("A:1-9", 9, false), at("A:1-7", 8, true), at("A:1-5", 7, true)]),
            Some((set("A:1-5"), true))
        );
    }
}
