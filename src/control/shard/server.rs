//! The SQL with which the controller reads and changes one server. Every step can be repeated.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use mysql_async::Row;

use super::branches;
use super::decide::{Facts, Step};
use super::reconciler::Server;
use crate::backend::access::{BackendSettings, Permission};
use crate::backend::admin::{Admin, Process, cell, error_code};
use crate::backend::decisions;
use crate::backend::semi_sync::{ENDLESS_TIMEOUT_MS, MARK, MARKED, SemiSync};
use crate::gtid::GtidSet;
use crate::health::probe::{Mode, observe};
use crate::health::unhealthy::NO_GTIDS;
use crate::sql::quote;
use crate::topology::Topology;
use crate::topology::names::Address;
use crate::wire::error::Code;

pub const DEADLINE: Duration = Duration::from_secs(10);
const CLONE_DEADLINE: Duration = Duration::from_secs(7 * 86_400);
/// Each control connection holds one of these named locks, by which its successor finds it. There are
/// several, since a killed connection keeps its lock while its commit waits for an acknowledgement.
const FENCING_LOCK: &str = "shardgate controller";
const FENCING_LOCKS: u8 = 16;
/// MySQL's default takes a minute to notice a dead source. A restart forgets this value, which
/// tells a restarted replica from one that an operator has stopped.
const NET_TIMEOUT_SECONDS: &str = "3";
/// What goes with that timeout. Unlike it, these outlast a restart.
const TIMING: &str =
    "SOURCE_HEARTBEAT_PERIOD = 1, SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 1000000000";
/// MySQL keeps the relay log only if the applier runs while the source is changed.
const PAUSE: &str = "STOP REPLICA IO_THREAD; START REPLICA SQL_THREAD";
/// The clients that hold a lock for which one of the server's own threads waits.
const BLOCKERS: [&str; 2] = [
    "SELECT holder.processlist_id FROM performance_schema.metadata_locks wanted \
     JOIN performance_schema.threads waiter ON waiter.thread_id = wanted.owner_thread_id \
     JOIN performance_schema.metadata_locks held ON held.object_type = wanted.object_type \
       AND held.object_schema <=> wanted.object_schema AND held.object_name <=> wanted.object_name \
     JOIN performance_schema.threads holder ON holder.thread_id = held.owner_thread_id \
     WHERE wanted.lock_status = 'PENDING' AND held.lock_status = 'GRANTED' \
       AND waiter.name LIKE 'thread/sql/replica%' AND holder.name = 'thread/sql/one_connection'",
    "SELECT holder.processlist_id FROM performance_schema.data_lock_waits \
     JOIN performance_schema.threads waiter ON waiter.thread_id = requesting_thread_id \
     JOIN performance_schema.threads holder ON holder.thread_id = blocking_thread_id \
     WHERE waiter.name LIKE 'thread/sql/replica%' AND holder.name = 'thread/sql/one_connection'",
];

/// A connection that changes nothing.
pub async fn inspect(backend: &BackendSettings, address: &Address) -> Result<Admin> {
    let mut admin = Admin::connect(backend, address, DEADLINE).await?;
    let gtids: bool = admin.row("SELECT @@gtid_mode = 'ON' AND @@log_bin").await?;
    ensure!(gtids, NO_GTIDS);
    Ok(admin)
}

pub async fn facts(admin: &mut Admin) -> Result<Facts> {
    // In this order, a replica that is seen not to acknowledge shows all that it ever did.
    let semi_sync = SemiSync::read(admin).await?;
    let seen = observe(admin).await?;
    let (timeout, purged): (String, String) =
        admin.row("SELECT @@replica_net_timeout, @@global.gtid_purged").await?;
    let heartbeats = "SELECT heartbeat_interval <> 1 FROM performance_schema.replication_connection_configuration";
    let heartbeats: Vec<bool> = match admin.rows(heartbeats).await {
        Err(error) if error_code(&error) == Some(Code::COMMAND_DENIED.0) => Vec::new(),
        rows => rows?,
    };
    let follows =
        seen.replication.as_ref().is_some_and(|threads| threads.receiving && threads.applying);
    let prepared = if follows { None } else { branches::list(admin).await? };
    Ok(Facts {
        hides_branches: prepared.is_none(),
        prepared: prepared.unwrap_or_default(),
        seen,
        started_by_controller: timeout == NET_TIMEOUT_SECONDS,
        has_slow_heartbeat: heartbeats.first() == Some(&true),
        acknowledges: semi_sync.is_replica_enabled(),
        purged: purged.parse()?,
        is_marked: semi_sync.is_marked(),
        may_acknowledge: semi_sync.may_acknowledge(),
        waits_for_acks: semi_sync.is_source_enabled() && semi_sync.has_endless_timeout(),
        waiting_commits: semi_sync.waiting_commits(),
        acking_replicas: semi_sync.acking_replicas(),
        ..Facts::default()
    })
}

pub async fn require_clone_plugin(admin: &mut Admin) -> Result<()> {
    let sql = "SELECT EXISTS(SELECT 1 FROM information_schema.plugins WHERE plugin_name = 'clone' AND plugin_status = 'ACTIVE')";
    ensure!(
        admin.row::<bool>(sql).await?,
        "it needs `plugin-load-add = mysql_clone.so` in its options"
    );
    Ok(())
}

/// The one connection through which a server is changed.
pub struct ControlConnection {
    address: Address,
    admin: Admin,
    backend: Arc<BackendSettings>,
    term: Arc<Topology>,
}

#[async_trait]
impl Server for ControlConnection {
    async fn facts(&mut self) -> Result<Facts> {
        facts(&mut self.admin).await
    }

    async fn wait_for(&mut self, position: &GtidSet, limit: Duration) -> Result<()> {
        let began = Instant::now();
        while self
            .admin
            .row(format!("SELECT WAIT_FOR_EXECUTED_GTID_SET('{position}', 0.5)"))
            .await?
        {
            ensure!(began.elapsed() < limit, "it is still behind after {limit:?}");
        }
        Ok(())
    }

    async fn apply(&mut self, step: &Step) -> Result<()> {
        crate::fault::point();
        if matches!(step, Step::StopReceiving | Step::Detach) {
            // STOP REPLICA would wait with it, and hold up every question about replication.
            self.end(Process::awaits_disk_space).await?;
        }
        let start =
            format!("SET GLOBAL replica_net_timeout = {NET_TIMEOUT_SECONDS}; START REPLICA");
        let reconnect = "STOP REPLICA IO_THREAD; START REPLICA IO_THREAD";
        let sql = match step {
            Step::SetMode(Mode::Writable) => {
                "SET GLOBAL offline_mode = OFF, GLOBAL read_only = OFF"
            }
            Step::SetMode(Mode::ReadOnly) => {
                "SET GLOBAL read_only = ON, GLOBAL super_read_only = OFF, GLOBAL offline_mode = OFF"
            }
            Step::SetMode(Mode::SuperReadOnly) => "SET GLOBAL super_read_only = ON",
            Step::Fence => return self.fence().await,
            Step::Admit => "SET GLOBAL offline_mode = OFF",
            Step::EndTransactions => return self.end_transactions().await,
            Step::EndBranchSessions => {
                return branches::end_sessions(&mut self.admin, &self.backend.admin.user).await;
            }
            Step::Resolve(xid, verdict) => {
                return branches::resolve(&mut self.admin, *xid, *verdict).await;
            }
            Step::EndBlockers => return self.end_blockers().await,
            Step::WaitForAcks(false) => &self.set_semi_sync(&[("source_enabled", "OFF")]).await?,
            Step::WaitForAcks(true) => {
                let timeout = ("source_timeout", ENDLESS_TIMEOUT_MS);
                &self
                    .set_semi_sync(&[
                        timeout,
                        ("source_wait_no_replica", "ON"),
                        ("source_enabled", "ON"),
                    ])
                    .await?
            }
            // It takes no lock that a waiting commit holds.
            Step::AskForAck => "FLUSH ENGINE LOGS",
            Step::MarkReserve => &self.set_semi_sync(&[(MARK, MARKED)]).await?,
            Step::Acknowledge(on) => {
                // The receiver reads the setting when it connects.
                let replication = observe(&mut self.admin).await?.replication;
                let then = if replication.is_some_and(|threads| threads.receiving) {
                    reconnect
                } else {
                    "DO 0"
                };
                let set = self
                    .set_semi_sync(&[(MARK, "DEFAULT"), ("replica_enabled", &on.to_string())])
                    .await?;
                &format!("{set}; {then}")
            }
            Step::Follow(source) => &format!("{}; {start}", self.change_source(source).await?),
            Step::SetHeartbeat => {
                let channel = for_channel(self.channel().await?.as_ref());
                &format!("{PAUSE}; CHANGE REPLICATION SOURCE TO {TIMING}{channel}; START REPLICA")
            }
            // MySQL discards it on any change that is made while both threads are stopped.
            Step::DiscardRelayLog => {
                let channel = for_channel(self.channel().await?.as_ref());
                self.end_blockers().await?;
                &format!("STOP REPLICA; CHANGE REPLICATION SOURCE TO {TIMING}{channel}")
            }
            Step::Start => &start,
            Step::StartApplying => "START REPLICA SQL_THREAD",
            Step::Reconnect => reconnect,
            // After these it looks restarted, so a pass starts it again if that is still wanted.
            Step::StopApplying => {
                "SET GLOBAL replica_net_timeout = DEFAULT; STOP REPLICA SQL_THREAD"
            }
            Step::StopReceiving => {
                "SET GLOBAL replica_net_timeout = DEFAULT; STOP REPLICA IO_THREAD"
            }
            Step::Detach => {
                "SET GLOBAL replica_net_timeout = DEFAULT; STOP REPLICA; RESET REPLICA ALL"
            }
            Step::SetOutOfService(_) => bail!("this is no step for a server"),
        };
        self.admin.run(sql).await
    }
}

impl ControlConnection {
    /// Connects, and ends the control connection that was there before. The lease is confirmed
    /// after connecting, so a successor finds this connection or this controller finds its successor.
    pub async fn connect(
        term: &Arc<Topology>,
        backend: &Arc<BackendSettings>,
        address: &Address,
    ) -> Result<Self> {
        let mut admin = inspect(backend, address).await?;
        admin.run("SET lock_wait_timeout = 2").await?;
        let holders: Vec<String> = (0..FENCING_LOCKS)
            .map(|number| format!("IS_USED_LOCK('{FENCING_LOCK} {number}')"))
            .collect();
        let locks: Vec<String> = (0..FENCING_LOCKS)
            .map(|number| format!("GET_LOCK('{FENCING_LOCK} {number}', 0)"))
            .collect();
        let older: Option<String> =
            admin.row(format!("SELECT CONCAT_WS(',', {})", holders.join(","))).await?;
        term.confirm_term().await?;
        for id in older.unwrap_or_default().split_terminator(',') {
            admin.kill(id.parse()?).await?;
        }
        let is_locked: bool = admin.row(format!("SELECT {}", locks.join(" OR "))).await?;
        ensure!(is_locked, "earlier control connections to it do not end");
        term.confirm_term().await?;
        Ok(Self { address: address.clone(), admin, backend: backend.clone(), term: term.clone() })
    }

    /// For SQL that is no step of a reconciliation.
    pub fn admin(&mut self) -> &mut Admin {
        &mut self.admin
    }

    /// The statement that sets these `rpl_semi_sync_*` variables, whichever plugins the server has.
    async fn set_semi_sync(&mut self, values: &[(&str, &str)]) -> Result<String> {
        let names = SemiSync::read(&mut self.admin).await?;
        let assignments = values.iter().map(|(ending, value)| names.assignment(ending, value));
        Ok(format!("SET {}", Vec::from_iter(assignments).join(", ")))
    }

    /// The status of its one replication channel, if it has any.
    async fn channel(&mut self) -> Result<Option<Row>> {
        let mut channels: Vec<Row> = self.admin.rows("SHOW REPLICA STATUS").await?;
        ensure!(channels.len() <= 1, "it has several replication channels; see `shardgate doctor`");
        Ok(channels.pop())
    }

    async fn change_source(&mut self, source: &Address) -> Result<String> {
        let status = self.channel().await?;
        let (stop, position) = match status.as_ref().and_then(|row| cell(row, "Auto_Position")) {
            Some(true) => (PAUSE, ""),
            _ => ("STOP REPLICA", ", SOURCE_AUTO_POSITION = 1"),
        };
        let channel = for_channel(status.as_ref());
        let account = &self.backend.replication;
        let [host, user, password] =
            [&source.host, &account.user, &account.password.0].map(|text| quote::text(text));
        let (port, tls) = (source.port, u8::from(self.backend.tls.is_some()));
        Ok(format!(
            "{stop}; CHANGE REPLICATION SOURCE TO SOURCE_HOST = {host}, SOURCE_PORT = {port}, SOURCE_USER = {user}, \
             SOURCE_PASSWORD = {password}, SOURCE_SSL = {tls}, GET_SOURCE_PUBLIC_KEY = 1, {TIMING}{position}{channel}"
        ))
    }

    /// Closes a server that may have commits waiting for an acknowledgement. Turning semi-sync off
    /// tells their clients "committed", so the clients are disconnected first. If it fails, they
    /// stay locked out until a later step lets them in.
    async fn fence(&mut self) -> Result<()> {
        let Facts { seen, waits_for_acks, .. } = self.facts().await?;
        if seen.mode == Mode::SuperReadOnly {
            // A planned reparent that was cut short may have left a primary's clients connected.
            return match seen.replication {
                None => branches::end_sessions(&mut self.admin, &self.backend.admin.user).await,
                Some(_) => Ok(()),
            };
        }
        self.admin.run("SET GLOBAL offline_mode = ON").await?;
        // Administrators' connections are left, and some of them wait too.
        let is_client = |process: &Process| {
            !["system user", "event_scheduler"].contains(&process.user.as_str())
        };
        self.end(|process| is_client(process) && (process.awaits_ack() || process.is_committing()))
            .await?;
        if waits_for_acks {
            let sql = self.set_semi_sync(&[("source_enabled", "OFF")]).await?;
            self.admin.run(sql).await?;
        }
        self.admin.run("SET GLOBAL super_read_only = ON; SET GLOBAL offline_mode = OFF").await
    }

    async fn end_transactions(&mut self) -> Result<()> {
        let sql = format!(
            "SELECT id FROM information_schema.processlist WHERE user NOT IN ('system user', 'event_scheduler', {}) \
             AND id IN (SELECT trx_mysql_thread_id FROM information_schema.innodb_trx UNION \
             SELECT processlist_id FROM performance_schema.threads JOIN performance_schema.metadata_locks \
             ON thread_id = owner_thread_id WHERE lock_type = 'SHARED_NO_READ_WRITE')",
            quote::text(&self.backend.admin.user)
        );
        self.end_listed(&sql).await
    }

    async fn end_blockers(&mut self) -> Result<()> {
        for sql in BLOCKERS {
            self.end_listed(sql).await?;
        }
        Ok(())
    }

    /// Ends the connections whose ids a query gives.
    async fn end_listed(&mut self, sql: &str) -> Result<()> {
        for id in self.admin.rows(sql).await? {
            self.admin.kill(id).await?;
        }
        Ok(())
    }

    /// Ends the threads that meet a condition.
    async fn end(&mut self, condition: impl Fn(&Process) -> bool) -> Result<()> {
        for process in self.admin.processes().await? {
            if condition(&process) {
                self.admin.kill(process.id).await?;
            }
        }
        Ok(())
    }

    /// Replaces all of its data with the donor's. MySQL then restarts, or stops if nothing supervises it.
    pub async fn clone_from(mut self, donor: &Address) -> Result<()> {
        const NOT_SUPERVISED: u16 = 3707;
        require_clone_plugin(&mut self.admin).await?;
        for step in [Step::Fence, Step::Detach, Step::SetMode(Mode::ReadOnly)] {
            self.term.check_term()?;
            self.apply(&step).await.with_context(|| format!("cannot {step}"))?;
        }
        decisions::discard_branches(&mut self.admin).await?;
        let account = &self.backend.admin;
        let [host, user, password] =
            [&donor.host, &account.user, &account.password.0].map(|text| quote::text(text));
        let (port, tls) = (donor.port, if self.backend.tls.is_some() { "REQUIRE SSL" } else { "" });
        let donors = quote::text(&format!("{}:{port}", donor.host));
        // The timeout that a restart forgets shows when it runs on the copy.
        let settings = format!(
            "SET GLOBAL clone_valid_donor_list = {donors}, GLOBAL replica_net_timeout = {NET_TIMEOUT_SECONDS}, lock_wait_timeout = 60"
        );
        self.admin.run(settings).await?;
        self.admin.deadline = CLONE_DEADLINE;
        match self
            .admin
            .run(format!("CLONE INSTANCE FROM {user}@{host}:{port} IDENTIFIED BY {password} {tls}"))
            .await
        {
            Err(error) if error_code(&error) != Some(NOT_SUPERVISED) => Err(error),
            _ => Ok(()),
        }
    }

    /// Creates a keyspace's database and its two accounts. It writes nothing if they are in order.
    pub async fn provision(&mut self, keyspace: &str, collation: &str) -> Result<()> {
        self.term.check_term()?;
        let backend = &self.backend.clone();
        let database = quote::name(keyspace);
        let question = format!(
            "SELECT EXISTS(SELECT 1 FROM information_schema.schemata WHERE schema_name = {}), @@partial_revokes",
            quote::text(keyspace)
        );
        let (exists, literal_grants): (bool, bool) = self.admin.row(question).await?;
        if !exists {
            self.admin
                .run(format!("CREATE DATABASE {database} COLLATE {}", quote::name(collation)))
                .await?;
        }
        // In a grant, `_` matches any character.
        let granted = if literal_grants { database.clone() } else { database.replace('_', "\\_") };
        for permission in [Permission::ReadWrite, Permission::ReadOnly] {
            let rights = permission.privileges();
            let account = backend.keyspace_account(keyspace, permission);
            let works = async {
                Admin::connect_as(&account, backend, &self.address, DEADLINE)
                    .await?
                    .run(format!("USE {database}"))
                    .await
            };
            if works.await.is_ok() {
                continue;
            }
            // REQUIRE CURRENT keeps a client from changing the password that all clients depend on.
            let user = format!("{}@'%'", quote::text(&account.user));
            let identified = format!(
                "{user} IDENTIFIED BY {} PASSWORD EXPIRE NEVER PASSWORD REQUIRE CURRENT",
                quote::text(&account.password.0)
            );
            for sql in [
                format!("CREATE USER IF NOT EXISTS {identified}"),
                format!("ALTER USER {identified}"),
                format!("GRANT {rights} ON {granted}.* TO {user}"),
            ] {
                self.admin.run(sql).await?;
            }
        }
        Ok(())
    }
}

/// The clause that names the channel of this row of `SHOW REPLICA STATUS`.
fn for_channel(status: Option<&Row>) -> String {
    let name: String = status.and_then(|row| cell(row, "Channel_Name")).unwrap_or_default();
    format!(" FOR CHANNEL {}", quote::text(&name))
}
