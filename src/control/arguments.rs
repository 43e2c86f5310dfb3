//! What operators can ask for. Each type is the CLI's arguments and the admin API's body at once.

use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::routing::range::ShardName;
use crate::routing::vschema::VSchema;
use crate::topology::ShardId;
use crate::topology::names::{Address, Durability, NewTables, TabletAlias, TabletType};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    KeyspaceCreate(CreateKeyspace),
    KeyspaceSetDurability(SetDurability),
    KeyspaceSetNewTables(SetNewTables),
    KeyspaceSetCascades(SetCascades),
    KeysStatus(NamedTables),
    KeysProgress(NamedTables),
    KeysEnforce(NamedTables),
    KeysRelax(NamedTables),
    ShardAdd(NamedShard),
    ShardInit(InitShard),
    ShardRemove(NamedShard),
    ReparentPlanned(PlannedReparent),
    ReparentEmergency(EmergencyReparent),
    RecoveryPause(PauseRecovery),
    RecoveryResume(NamedShard),
    TabletAdd(AddTablet),
    TabletRemove(NamedTablet),
    TabletChangeType(ChangeType),
    TabletRebuild(NamedTablet),
    ReshardCreate(CreateReshard),
    MoveTablesCreate(CreateMove),
    MoveTablesDropRoutes(DropRoutes),
    RekeyCreate(CreateRekey),
    /// This and the next three serve every kind of workflow.
    ReshardSwitchTraffic(SwitchTraffic),
    ReshardReverseTraffic(SwitchTraffic),
    ReshardComplete(CompleteWorkflow),
    ReshardCancel(CancelWorkflow),
    RuleAdd(AddRule),
    RuleRemove(NamedRule),
    Vdiff(Diff),
    Doctor(Doctor),
}

#[derive(Debug, Clone, Default, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CreateKeyspace {
    pub keyspace: String,
    /// Ranges that cover all keys, as in -80,80-. Without them the keyspace is unsharded
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true)]
    pub shards: Vec<ShardName>,
    /// none, semi_sync or cross_cell
    #[arg(long, default_value_t)]
    pub durability: Durability,
    /// The database's default collation [default: utf8mb4_0900_ai_ci]
    #[arg(long)]
    pub collation: Option<String>,
    /// Live on the tablets of this unsharded keyspace
    #[arg(long, value_name = "KEYSPACE", conflicts_with_all = ["shards", "durability"])]
    pub tablets_of: Option<String>,
    /// Never change its servers' replication or modes; follow whichever has read_only off
    #[arg(long, conflicts_with_all = ["durability", "tablets_of"])]
    pub watch_only: bool,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetDurability {
    pub keyspace: String,
    /// none, semi_sync or cross_cell
    pub durability: Durability,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetNewTables {
    pub keyspace: String,
    pub new_tables: NewTables,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cascades {
    /// Left to InnoDB where their rows lie together, which is quickest
    Mysql,
    /// Carried out by the gate, so that streams have them
    Logged,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetCascades {
    pub keyspace: String,
    pub cascades: Cascades,
}

#[derive(Debug, Clone, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedTables {
    pub keyspace: String,
    /// [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    #[serde(default)]
    pub tables: Vec<String>,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedShard {
    #[arg(value_name = "KEYSPACE/SHARD")]
    pub shard: ShardId,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InitShard {
    #[arg(value_name = "KEYSPACE/SHARD")]
    pub shard: ShardId,
    /// The tablet that becomes the first primary
    #[arg(long, value_name = "ALIAS")]
    pub primary: TabletAlias,
}

#[derive(Debug, Clone, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddTablet {
    #[arg(value_name = "KEYSPACE/SHARD")]
    pub shard: ShardId,
    /// CELL-NUMBER, as in zone1-100
    pub alias: TabletAlias,
    #[arg(value_name = "HOST:PORT")]
    pub address: Address,
    /// replica, rdonly or drained
    #[arg(long = "type", value_name = "TYPE", default_value_t)]
    #[serde(rename = "type", default)]
    pub kind: TabletType,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedTablet {
    pub alias: TabletAlias,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChangeType {
    pub alias: TabletAlias,
    /// replica, rdonly or drained
    #[arg(value_name = "TYPE")]
    #[serde(rename = "type")]
    pub kind: TabletType,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlannedReparent {
    #[arg(value_name = "KEYSPACE/SHARD")]
    pub shard: ShardId,
    /// The new primary [default: the healthy replica with the least lag]
    #[arg(long, value_name = "ALIAS")]
    pub to: Option<TabletAlias>,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmergencyReparent {
    #[arg(value_name = "KEYSPACE/SHARD")]
    pub shard: ShardId,
    /// The new primary [default: the replica that is ready first]
    #[arg(long, value_name = "ALIAS")]
    pub to: Option<TabletAlias>,
    /// Go on without these tablets, and without any write that only they have
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    #[serde(default)]
    pub ignore_replicas: Vec<TabletAlias>,
    /// How long a replica may take to apply what it has received [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(default, with = "humantime_serde")]
    pub wait_replicas_timeout: Option<Duration>,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PauseRecovery {
    #[arg(value_name = "KEYSPACE/SHARD")]
    pub shard: ShardId,
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    #[serde(rename = "for", with = "humantime_serde")]
    pub length: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Args, Serialize, Deserialize)]
pub struct NamedWorkflow {
    pub keyspace: String,
    pub workflow: String,
}

#[derive(Debug, Clone, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateReshard {
    #[command(flatten)]
    #[serde(flatten)]
    pub workflow: NamedWorkflow,
    /// The shards that serve the range now
    #[arg(
        long,
        required = true,
        value_name = "R,R",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    pub source_shards: Vec<ShardName>,
    /// Empty shards that cover the same range
    #[arg(
        long,
        required = true,
        value_name = "R,R",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    pub target_shards: Vec<ShardName>,
    #[command(flatten)]
    #[serde(flatten)]
    pub checks: Checks,
}

#[derive(Debug, Clone, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateMove {
    #[command(flatten)]
    #[serde(flatten)]
    pub workflow: NamedWorkflow,
    /// The keyspace that has the tables now
    #[arg(long, value_name = "KEYSPACE")]
    pub source_keyspace: String,
    #[arg(long, value_name = "A,B", value_delimiter = ',', required_unless_present = "all_tables")]
    #[serde(default)]
    pub tables: Vec<String>,
    /// Move all of its tables and stored programs
    #[arg(long, conflicts_with = "tables")]
    #[serde(default)]
    pub all_tables: bool,
    /// Leave these where they are
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    #[serde(default)]
    pub exclude_tables: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    pub checks: Checks,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DropRoutes {
    /// The keyspace that tables have left
    pub keyspace: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CreateRekey {
    #[serde(flatten)]
    pub workflow: NamedWorkflow,
    /// A table that it lacks stays as it is.
    pub vschema: VSchema,
    #[serde(flatten)]
    pub checks: Checks,
}

impl Checks {
    /// Fails if a workflow is not to be created. Returns the answer of a dry run.
    pub fn judge(self, obstacles: &[String], warnings: &str) -> anyhow::Result<Option<String>> {
        anyhow::ensure!(obstacles.is_empty(), "{}{warnings}", obstacles.join("\nerror: "));
        anyhow::ensure!(!self.strict || warnings.is_empty(), "refused under --strict{warnings}");
        Ok(self
            .dry_run
            .then(|| format!("nothing is changed; the workflow can be created{warnings}")))
    }
}

#[derive(Debug, Clone, Copy, Args, Serialize, Deserialize)]
pub struct Checks {
    /// Check, print what would stop working and change nothing
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
    /// Refuse if the workflow would have anything to warn of
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strict: bool,
}

#[derive(Debug, Clone, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SwitchTraffic {
    #[command(flatten)]
    #[serde(flatten)]
    pub workflow: NamedWorkflow,
    /// [default: rdonly,replica,primary]
    #[arg(long, value_name = "T,T", value_delimiter = ',')]
    #[serde(default)]
    pub tablet_types: Vec<TabletType>,
    /// Move only the reads of the gates in these cells
    #[arg(long, value_name = "C,C", value_delimiter = ',')]
    #[serde(default)]
    pub cells: Vec<String>,
    /// Move writes although reads stay behind, or reads to shards that lack their type of tablet;
    /// end the transactions that are in the way of moving tables
    #[arg(long)]
    #[serde(default)]
    pub force: bool,
    /// Check, print the steps and change nothing
    #[arg(long)]
    #[serde(default)]
    pub dry_run: bool,
    /// Refuse if the switch would have anything to warn of
    #[arg(long)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strict: bool,
    /// How long requests may be held before the switch undoes itself [default: 7s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(default, with = "humantime_serde")]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CompleteWorkflow {
    #[command(flatten)]
    #[serde(flatten)]
    pub workflow: NamedWorkflow,
    /// Leave a reshard's sources in the topology, for streams that have yet to pass the switch; or keep
    /// the old tables of a move or a rekey
    #[arg(long, alias = "keep-data")]
    #[serde(default)]
    pub keep_sources: bool,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CancelWorkflow {
    #[command(flatten)]
    #[serde(flatten)]
    pub workflow: NamedWorkflow,
    /// Do not drop the tables that were copied to the targets
    #[arg(long)]
    #[serde(default)]
    pub keep_data: bool,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    #[command(flatten)]
    #[serde(flatten)]
    pub workflow: NamedWorkflow,
    /// The tablets to read, best first [default: replica,rdonly,primary]
    #[arg(long, value_name = "T,T", value_delimiter = ',')]
    #[serde(default)]
    pub tablet_types: Vec<TabletType>,
}

#[derive(Debug, Default, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Doctor {
    /// Apply the settings that need no restart, and make the copies of reference tables equal to the first shard's
    #[arg(long)]
    pub fix: bool,
    /// How many rows of each table on each shard to check [default: 1000000]
    #[arg(long)]
    pub rows: Option<u64>,
}

#[derive(Debug, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamedRule {
    pub keyspace: String,
    pub name: String,
}

#[derive(Debug, Default, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(group = ArgGroup::new("action").required(true))]
pub struct AddRule {
    pub keyspace: String,
    /// It takes the place of any rule that has this name
    pub name: String,
    /// A statement of the shape; its values do not matter
    #[arg(long, value_name = "SQL")]
    pub like: String,
    /// Refuse these statements
    #[arg(long, group = "action")]
    pub block: bool,
    /// Refuse them while so many run on the same gate
    #[arg(long, value_name = "N", group = "action")]
    pub max_concurrent: Option<u32>,
    /// Stop each after this time
    #[arg(long, value_name = "DURATION", group = "action", value_parser = humantime::parse_duration)]
    #[serde(with = "humantime_serde")]
    pub timeout: Option<Duration>,
    /// Only for this client account
    #[arg(long)]
    pub account: Option<String>,
    /// End it after this time [default: when it is removed]
    #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(rename = "for", with = "humantime_serde")]
    pub length: Option<Duration>,
}
