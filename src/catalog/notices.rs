//! Tells the other gates which objects a DDL statement has changed, and follows what they tell.
//!
//! A gate that knows only [`Notice`] reads the whole schema when that changes, and its own notices
//! come without names. The names therefore have a key of their own.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Directory;
use super::refresh::MAX_NAMED;
use crate::routing::schema::ObjectNames;
use crate::task::log_failure;
use crate::topology::live::{Notice, schema_key};
use crate::topology::records::Record;
use crate::topology::store::Version;

/// How many statements a gate may be behind before it must sweep.
const KEPT: usize = 16;

/// The last statements of DDL in a keyspace, the newest last.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct RecentDdl(Vec<Announced>);

impl Record for RecentDdl {}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Announced {
    gate: String,
    notice: u32,
    /// `None` if anything may have changed.
    names: Option<ObjectNames>,
}

fn recent_key(keyspace: &str) -> String {
    format!("live/recent-ddl/{keyspace}")
}

#[derive(Debug, Default)]
pub(super) struct SeenNotices {
    version: Option<Version>,
    notices: BTreeSet<u32>,
}

/// What `gate` must read again; `None` for the whole schema.
fn unread(
    recent: &[Announced],
    notice: Option<u32>,
    seen: &BTreeSet<u32>,
    gate: &str,
) -> Option<ObjectNames> {
    let is_listed = notice.is_none_or(|notice| recent.iter().any(|ddl| ddl.notice == notice));
    let has_gap = recent.len() >= KEPT && !recent.iter().any(|ddl| seen.contains(&ddl.notice));
    if !is_listed || has_gap {
        return None;
    }
    let mut names = ObjectNames::default();
    for ddl in recent.iter().filter(|ddl| ddl.gate != gate && !seen.contains(&ddl.notice)) {
        names.extend(ddl.names.clone()?);
    }
    Some(names)
}

impl Directory {
    /// Tells the other gates to read these objects again, or with `None` the whole schema. Without
    /// it they notice a little later.
    pub async fn announce_ddl(&self, keyspace: &str, names: Option<&ObjectNames>) {
        if !self.topology.is_reachable() {
            return;
        }
        let announced = Announced {
            gate: self.topology.gate().into(),
            notice: rand::random(),
            names: names.filter(|names| names.len() <= MAX_NAMED).cloned(),
        };
        let append = |recent: &mut Option<RecentDdl>| {
            let RecentDdl(recent) = recent.get_or_insert_default();
            recent.push(announced.clone());
            recent.drain(..recent.len().saturating_sub(KEPT));
            Ok(())
        };
        let appended = self.topology.edit(&recent_key(keyspace), append).await;
        if log_failure("announce DDL", appended).is_some() {
            log_failure(
                "announce DDL",
                self.topology.publish(&schema_key(keyspace), Some(Notice(announced.notice))).await,
            );
        }
    }

    pub(super) fn has_new_notices(&self, keyspace: &str, seen: &SeenNotices) -> bool {
        self.topology.version(&schema_key(keyspace)) != seen.version
    }

    pub(super) async fn follow_notices(
        &self,
        keyspace: &str,
        seen: &mut SeenNotices,
    ) -> Result<()> {
        // These are read in the reverse of the order in which they are written.
        let version = self.topology.version(&schema_key(keyspace));
        let notice = self.topology.peek(&schema_key(keyspace)).map(|Notice(notice)| notice);
        let RecentDdl(recent) = self.topology.peek(&recent_key(keyspace)).unwrap_or_default();
        match unread(&recent, notice, &seen.notices, self.topology.gate()) {
            Some(names) if names.is_empty() => {}
            Some(names) => self.refresh_named(keyspace, &names).await?,
            None => self.refresh(keyspace).await?,
        }
        *seen = SeenNotices { version, notices: recent.iter().map(|ddl| ddl.notice).collect() };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gate_reads_what_others_have_named_and_sweeps_when_it_has_missed_something() {
        let announced = |notice: u32| {
            let tables = [format!("t{notice}")].into();
            let names = Some(ObjectNames { tables, ..ObjectNames::default() });
            Announced { gate: format!("g{}", notice % 2), notice, names }
        };
        let recent: Vec<Announced> = (0..KEPT as u32).map(announced).collect();
        let tables = |notice, seen: std::ops::Range<u32>| {
            unread(&recent, Some(notice), &seen.collect(), "g0").map(|names| names.tables)
        };
        assert_eq!(tables(15, 0..12), Some(["t13".into(), "t15".into()].into()));
        assert_eq!(tables(15, 0..0), None, "the list has moved past what it saw");
        assert_eq!(tables(99, 0..16), None, "the notice of a gate that names nothing");
    }
}
