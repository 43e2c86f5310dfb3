//! The SQL with which the controller reads and changes one server. Every step can be repeated.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::decide::{Facts, Step};
use crate::backend::access::{BackendSettings, Permission};
use crate::backend::admin::Admin;
use crate::gtid::GtidSet;
use crate::health::probe::{Mode, observe};
use crate::sql::quote;
use crate::topology::names::Address;

const DEADLINE: Duration = Duration::from_secs(10);
/// After this wait MySQL would acknowledge a commit that no replica has. It is 136 years.
const ACK_TIMEOUT_MS: &str = "4294967295000";
/// MySQL's default takes a minute to notice a dead source. A restart forgets this value, which
/// tells a restarted replica from one that an operator has stopped.
const NET_TIMEOUT_SECONDS: &str = "3";

const READ_WRITE: &str = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, REFERENCES, INDEX, ALTER, CREATE TEMPORARY TABLES, \
    LOCK TABLES, EXECUTE, CREATE VIEW, SHOW VIEW, CREATE ROUTINE, ALTER ROUTINE, EVENT, TRIGGER";
/// Without EXECUTE, since a routine runs with its definer's rights and could write.
const READ_ONLY: &str = "SELECT, SHOW VIEW";

pub struct Tablet {
    pub address: Address,
    admin: Admin,
}

impl Tablet {
    pub async fn connect(backend: &BackendSettings, address: &Address) -> Result<Self> {
        let mut admin = Admin::connect(backend, address, DEADLINE).await?;
        let gtids: bool = admin.row("SELECT @@gtid_mode = 'ON' AND @@log_bin").await?;
        ensure!(gtids, "it needs gtid_mode=ON, enforce_gtid_consistency=ON and log_bin");
        Ok(Self { address: address.clone(), admin })
    }

    pub async fn facts(&mut self) -> Result<Facts> {
        let seen = observe(&mut self.admin).await?;
        let variables = "SHOW GLOBAL VARIABLES WHERE variable_name = 'replica_net_timeout' OR variable_name LIKE 'rpl_semi_sync%'";
        let mut values: HashMap<String, String> =
            self.admin.rows(variables).await?.into_iter().collect();
        values.extend(
            self.admin
                .rows::<(String, String)>("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_source_clients'")
                .await?,
        );
        let get = |name| values.get(name).map_or("", String::as_str);
        Ok(Facts {
            seen,
            started_by_controller: get("replica_net_timeout") == NET_TIMEOUT_SECONDS,
            acknowledges: get("rpl_semi_sync_replica_enabled") == "ON",
            waits_for_acks: get("rpl_semi_sync_source_enabled") == "ON"
                && get("rpl_semi_sync_source_timeout").len() >= 10,
            acking_replicas: get("Rpl_semi_sync_source_clients").parse().unwrap_or(0),
        })
    }

    pub async fn apply(&mut self, step: &Step, backend: &BackendSettings) -> Result<()> {
        let admin = &mut self.admin;
        match step {
            Step::SetMode(Mode::Writable) => {
                admin.run("SET GLOBAL offline_mode = OFF, GLOBAL read_only = OFF").await
            }
            Step::SetMode(Mode::ReadOnly) => {
                admin.run("SET GLOBAL read_only = ON, GLOBAL super_read_only = OFF").await
            }
            Step::SetMode(Mode::SuperReadOnly) => {
                admin.run("SET GLOBAL super_read_only = ON").await
            }
            Step::WaitForAcks(false) => {
                admin.run("SET GLOBAL rpl_semi_sync_source_enabled = OFF").await
            }
            Step::WaitForAcks(true) => {
                let settings = format!(
                    "rpl_semi_sync_source_timeout = {ACK_TIMEOUT_MS}, GLOBAL rpl_semi_sync_source_wait_no_replica = ON"
                );
                admin
                    .run(format!("SET GLOBAL {settings}, GLOBAL rpl_semi_sync_source_enabled = ON"))
                    .await
            }
            Step::Acknowledge(on) => {
                admin.run(format!("SET GLOBAL rpl_semi_sync_replica_enabled = {on}")).await?;
                // The receiver reads the setting when it connects.
                if observe(admin).await?.replication.is_some_and(|threads| threads.receiving) {
                    admin.run("STOP REPLICA IO_THREAD").await?;
                    admin.run("START REPLICA IO_THREAD").await?;
                }
                Ok(())
            }
            Step::Follow(source) => {
                admin.run("STOP REPLICA").await?;
                let account = &backend.replication;
                let (host, user, password) = (
                    quote::text(&source.host),
                    quote::text(&account.user),
                    quote::text(&account.password.0),
                );
                let (port, tls) = (source.port, u8::from(backend.tls.is_some()));
                let change = format!(
                    "CHANGE REPLICATION SOURCE TO SOURCE_HOST = {host}, SOURCE_PORT = {port}, SOURCE_USER = {user}, SOURCE_PASSWORD = {password}, \
                     SOURCE_SSL = {tls}, GET_SOURCE_PUBLIC_KEY = 1, SOURCE_AUTO_POSITION = 1, SOURCE_HEARTBEAT_PERIOD = 1, \
                     SOURCE_CONNECT_RETRY = 1, SOURCE_RETRY_COUNT = 1000000000"
                );
                admin.run(change).await?;
                self.start().await
            }
            Step::Start => self.start().await,
            Step::Fence => self.fence().await,
            // It now looks restarted, so the next pass starts it again if it is still wanted.
            Step::StopReceiving => {
                admin.run("STOP REPLICA IO_THREAD; SET GLOBAL replica_net_timeout = DEFAULT").await
            }
        }
    }

    async fn start(&mut self) -> Result<()> {
        self.admin
            .run(format!("SET GLOBAL replica_net_timeout = {NET_TIMEOUT_SECONDS}; START REPLICA"))
            .await
    }

    /// Waits for these transactions to be applied.
    pub async fn wait_for(&mut self, position: &GtidSet, limit: Duration) -> Result<()> {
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

    pub async fn apply_relay_log(&mut self, received: &GtidSet, limit: Duration) -> Result<()> {
        if observe(&mut self.admin).await?.replication.is_some() {
            self.admin.run("START REPLICA SQL_THREAD").await?;
        }
        self.wait_for(received, limit).await
    }

    /// Closes a server that may have commits waiting for an acknowledgement. Turning semi-sync off
    /// tells their clients "committed", so the clients are disconnected first.
    async fn fence(&mut self) -> Result<()> {
        let Facts { seen, waits_for_acks, .. } = self.facts().await?;
        if seen.mode == Mode::SuperReadOnly {
            return Ok(());
        }
        let semi_sync = |on: bool| {
            if waits_for_acks {
                format!("SET GLOBAL rpl_semi_sync_source_enabled = {on};")
            } else {
                String::new()
            }
        };
        let close = format!(
            "SET GLOBAL offline_mode = ON; {} SET GLOBAL super_read_only = ON; SET GLOBAL offline_mode = OFF",
            semi_sync(false)
        );
        let fenced = self.admin.run(close).await;
        if fenced.is_err() {
            self.admin.run(format!("{} SET GLOBAL offline_mode = OFF", semi_sync(true))).await?;
        }
        fenced
    }

    /// Ends its replication for good. Only for a server that has applied all that it received.
    pub async fn detach(&mut self) -> Result<()> {
        self.admin.run("STOP REPLICA").await?;
        self.admin.run("RESET REPLICA ALL").await
    }

    /// Creates a keyspace's database and its two accounts. It writes nothing if they are in order.
    pub async fn provision(
        &mut self,
        keyspace: &str,
        collation: &str,
        backend: &BackendSettings,
    ) -> Result<()> {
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
        for (permission, rights) in
            [(Permission::ReadWrite, READ_WRITE), (Permission::ReadOnly, READ_ONLY)]
        {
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
