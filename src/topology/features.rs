//! What each gate knows, so that gates of different releases can share a cluster.
//!
//! The first release announces nothing, drops the fields that it does not know when it rewrites a
//! record, and may join at any time. So a new field must be safe both to ignore and to lose. What
//! a gate must not ignore takes a higher [`FORMAT`], which shuts older gates out of that keyspace.
//! So does any new field of a VSchema, since gates refuse one that they cannot wholly read.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::live::{GATES, Presence};
use super::records::FORMAT;
use super::{Topology, Unreadable};

/// Something that is written or turned on only while every live gate knows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    /// A tablet's record says how it was replaced as the primary, so that it can be rebuilt unasked.
    AutoRebuild,
    /// A CREATE TABLE is recorded before it runs, so that any gate can finish it.
    PendingTables,
    /// A replica that is far behind acknowledges only when no other can, and a failover may empty
    /// its relay log. Older gates' streams take all that is in that log for durable.
    ReserveReplicas,
    /// Transactions commit through XA. Older gates neither resolve, fence nor stream a prepared branch.
    AtomicCommit,
    /// A keyspace may keep its new tables whole. Older gates would shard them, and drop the setting.
    WholeTables,
    /// The gates enforce unique and foreign keys across shards. Older gates cannot read a keyspace that has such.
    KeysAcrossShards,
    /// A workflow moves triggers, events and keyless tables, and the gates can log cascades.
    Provisions,
    /// Workflows move single tables, under a hold that older gates would ignore; and DDL that has reached
    /// only some shards is recorded.
    TableWorkflows,
    /// Older gates would let through what a query rule stops.
    QueryRules,
    /// The gate watches its share of a large cluster for the others. Unlike other features, it is on
    /// among the gates that know it: older ones probe all for themselves.
    SharedProbes,
}

impl Feature {
    pub const ALL: [Self; 10] = [
        Self::AutoRebuild,
        Self::PendingTables,
        Self::ReserveReplicas,
        Self::AtomicCommit,
        Self::WholeTables,
        Self::KeysAcrossShards,
        Self::Provisions,
        Self::TableWorkflows,
        Self::QueryRules,
        Self::SharedProbes,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::AutoRebuild => "auto_rebuild",
            Self::PendingTables => "pending_tables",
            Self::ReserveReplicas => "reserve_replicas",
            Self::AtomicCommit => "atomic_commit",
            Self::WholeTables => "whole_tables",
            Self::KeysAcrossShards => "keys_across_shards",
            Self::Provisions => "provisions",
            Self::TableWorkflows => "table_workflows",
            Self::QueryRules => "query_rules",
            Self::SharedProbes => "shared_probes",
        }
    }
}

/// The default is what the first release knows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    /// The newest format of records that it reads.
    pub format: u32,
    /// By name, since a later release has more.
    pub features: BTreeSet<String>,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self { format: 1, features: BTreeSet::new() }
    }
}

impl Capabilities {
    pub fn own() -> Self {
        Self { format: FORMAT, features: Feature::ALL.map(|feature| feature.name().into()).into() }
    }

    pub fn knows(&self, feature: Feature) -> bool {
        self.features.contains(feature.name())
    }
}

impl Topology {
    /// A gate whose presence cannot be read counts as one of the first release.
    fn live_capabilities(&self) -> Vec<Capabilities> {
        self.shared.store.mirror().scan(GATES, |key, entry| {
            let presence = super::decode::<Presence>(key, &entry.value);
            presence.map(|presence| presence.capabilities).unwrap_or_default()
        })
    }

    /// Their names, in order.
    pub fn gates_that_know(&self, feature: Feature) -> Vec<String> {
        let gates = self.peek_all::<Presence>(GATES).into_iter();
        gates.filter(|(_, own)| own.capabilities.knows(feature)).map(|(name, _)| name).collect()
    }

    pub fn all_gates_know(&self, feature: Feature) -> bool {
        // Transactions ask, so the gates' records are decoded only when the store has changed.
        let revision = Some(self.shared.store.mirror().revision());
        let (as_of, known) = &mut *self.shared.known_features.lock();
        if *as_of != revision {
            let gates = self.live_capabilities();
            *known = Feature::ALL.into();
            known.retain(|feature| gates.iter().all(|gate| gate.knows(*feature)));
            *as_of = revision;
        }
        known.contains(&feature)
    }

    /// Whether a live gate reads a record that is too new for this one, and so should be the controller.
    pub(super) fn is_outdated(&self) -> bool {
        self.snapshot().unreadable.values().any(|fault| match fault {
            Unreadable::Newer { format, .. } => {
                self.live_capabilities().iter().any(|gate| gate.format >= *format)
            }
            Unreadable::Damaged { .. } => false,
        })
    }
}
