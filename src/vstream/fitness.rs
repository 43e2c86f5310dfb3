//! Whether a tablet's binlog can serve a stream from a position.

use std::sync::Arc;

use super::TICK;
use super::error::{Kind, Result};
use super::picker::TabletPicker;
use super::source::Source;
use crate::gtid::GtidSet;
use crate::topology::names::TabletType;

const SETTINGS: [(&str, &str); 5] = [
    ("gtid_mode", "ON"),
    ("binlog_format", "ROW"),
    ("binlog_row_image", "FULL"),
    ("binlog_row_metadata", "FULL"),
    ("log_replica_updates", "1"),
];

/// Which of a server's settings will not do for streams.
pub async fn bad_setting(source: &mut Source) -> anyhow::Result<Option<String>> {
    let values: [String; 5] = source
        .row(format!("SELECT {}", SETTINGS.map(|(name, _)| format!("@@global.{name}")).join(",")))
        .await?;
    let wrong = SETTINGS.iter().zip(values).find(|((_, needed), value)| needed != value);
    Ok(wrong
        .map(|((name, needed), value)| format!("{name} is {value}; streams need {name}={needed}")))
}

/// The transactions that the position lacks and that the tablet's binlog no longer holds.
pub(super) async fn purged_beyond(
    source: &mut Source,
    position: &GtidSet,
) -> anyhow::Result<GtidSet> {
    let [purged] = source.row("SELECT @@global.gtid_purged").await?;
    Ok(purged.parse::<GtidSet>()?.minus(position))
}

/// Why a tablet cannot send the binlog from this position, and whether that will stay so.
pub(super) async fn unfit(
    source: &mut Source,
    position: &GtidSet,
) -> anyhow::Result<Option<(String, bool)>> {
    if let Some(reason) = bad_setting(source).await? {
        return Ok(Some((reason, true)));
    }
    let gone = purged_beyond(source, position).await?;
    if !gone.is_empty() {
        return Ok(Some((
            format!("it has purged the binlog with {gone}; start again with a copy"),
            true,
        )));
    }
    let lacking = position.minus(&source.executed_after(position, TICK * 2).await?);
    Ok((!lacking.is_empty()).then(|| (format!("it has not yet applied {lacking}"), false)))
}

/// Fails if the position has transactions that the shard's open primary lacks.
pub async fn check_not_discarded(picker: &TabletPicker, position: &GtidSet) -> Result<()> {
    let (shard, directory) = (picker.shard()?, &picker.engine.directory);
    let has_it = |tablet: &crate::health::shard::TabletHealth| {
        tablet.tablet_type == TabletType::Primary
            && tablet.seen.as_ref().is_some_and(|seen| seen.executed.contains(position))
    };
    let Some(pool) = shard.healthy_primary().filter(|_| !shard.tablets().iter().any(has_it)) else {
        return Ok(());
    };
    let ask = async {
        let lacking = position.minus(
            &Source::connect(&picker.engine, &pool)
                .await?
                .executed_after(position, TICK * 10)
                .await?,
        );
        // The position may be from a gate that knows of a newer primary.
        directory.catch_up().await?;
        Ok(lacking)
    };
    match picker.while_healthy(&pool, ask).await {
        Ok(lacking) if !lacking.is_empty() && shard.primary().is_some_and(|now| Arc::ptr_eq(&now, &pool)) => Err(Kind::Invalid.with(format!(
            "the position has transactions that shard {} lacks ({lacking}): a failover discarded them, or it is another shard's; start again with a copy",
            picker.id
        ))),
        _ => Ok(()),
    }
}
