//! What a scripted server says. It keeps the state that probes and the controller read and change:
//! its mode, its replication and its semi-sync. It has no tables, and commits nothing.

use std::collections::{BTreeMap, HashMap};

pub const VERSION: &str = "8.4.2-scripted";
/// The version, `sql_mode`, isolation level, two timeouts and tracked variables.
const DEFAULTS: [&str; 6] = [VERSION, "", "REPEATABLE-READ", "28800", "28800", ""];
const EXECUTED: &str = "00000000-0000-0000-0000-000000000001:1-1000";

/// Each cell with its column's name.
pub type Row = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Server {
    pub port: u16,
    pub is_dead: bool,
    pub probes: u64,
    /// The global variables that have been set, in lower case.
    variables: BTreeMap<String, String>,
    /// The number of the server that it replicates from.
    source: Option<usize>,
    is_receiving: bool,
    is_applying: bool,
}

#[derive(Default)]
pub struct Fleet {
    pub servers: Vec<Server>,
    by_port: HashMap<u16, usize>,
    /// By a server's number: those that have had it as their source.
    followers: HashMap<usize, Vec<usize>>,
}

fn row<const N: usize>(cells: [&str; N]) -> Row {
    cells.into_iter().map(|cell| ("value", cell.into())).collect()
}

impl Server {
    fn variable(&self, name: &str) -> &str {
        self.variables.get(name).map_or("OFF", String::as_str)
    }

    fn flag(&self, name: &str) -> &str {
        if self.variable(name) == "ON" { "1" } else { "0" }
    }

    fn set(&mut self, name: &str, value: &str) {
        let value = match value {
            "true" => "ON",
            "false" => "OFF",
            other => other,
        };
        let implied = match (name, value) {
            ("super_read_only", "ON") => Some("read_only"),
            ("read_only", "OFF") => Some("super_read_only"),
            _ => None,
        };
        self.variables
            .extend(implied.into_iter().chain([name]).map(|own| (own.into(), value.into())));
    }

    fn acknowledges(&self) -> bool {
        self.is_receiving && self.variable("rpl_semi_sync_replica_enabled") == "ON"
    }
}

impl Fleet {
    pub fn add(&mut self, port: u16) {
        let mut server = Server { port, ..Server::default() };
        server.set("super_read_only", "ON");
        server.set("rpl_semi_sync_source_enabled", "OFF");
        server.set("rpl_semi_sync_replica_enabled", "OFF");
        self.by_port.insert(port, self.servers.len());
        self.servers.push(server);
    }

    /// `None` for a statement that gives no rows.
    pub fn answer(&mut self, number: usize, sql: &str) -> Option<Vec<Row>> {
        let starts = |start| sql.starts_with(start);
        if starts("SELECT @@server_uuid") {
            self.servers[number].probes += 1;
        }
        let server = &self.servers[number];
        Some(vec![match () {
            () if starts("SELECT @@server_uuid") => {
                let uuid = format!("00000000-0000-0000-0001-{number:012}");
                let [read_only, super_read_only, offline] =
                    ["read_only", "super_read_only", "offline_mode"].map(|name| server.flag(name));
                row([&uuid, EXECUTED, read_only, super_read_only, offline, "0", "0"])
            }
            () if starts("SHOW REPLICA STATUS") => self.replica_status(server)?,
            () if starts("SHOW GLOBAL VARIABLES LIKE 'rpl") => {
                let own = server.variables.iter().filter(|(name, _)| name.starts_with("rpl"));
                return Some(own.map(|(name, value)| row([name, value])).collect());
            }
            () if starts("SHOW GLOBAL STATUS LIKE 'Rpl") => {
                return Some(self.semi_sync_status(number));
            }
            () if starts("SHOW PROCESSLIST") => {
                let names = ["Id", "User", "Command", "Time", "State"];
                names
                    .into_iter()
                    .zip(["8", "shardgate", "Query", "0", "init"].map(String::from))
                    .collect()
            }
            () if starts("SHOW GRANTS") => {
                row(["GRANT ALL PRIVILEGES ON *.* TO `shardgate`@`%` WITH GRANT OPTION"])
            }
            () if starts("SELECT CURRENT_USER") => row(["shardgate@%"]),
            () if starts("SELECT @@replica_net_timeout") => {
                row([server.variable("replica_net_timeout"), ""])
            }
            () if starts("SELECT @@version, ") => row(DEFAULTS),
            () if starts("SELECT @@version") => row([VERSION]),
            () if starts("SELECT @@lower_case_table_names") => row(["0", "1"]),
            () if starts("SELECT @@gtid_mode")
                || starts("SELECT @@global.xa_")
                || starts("SELECT GET_LOCK") =>
            {
                row(["1"])
            }
            () if starts("SELECT CONCAT_WS(',', IS_USED_LOCK") => row([""]),
            () if starts("SELECT WAIT_FOR_EXECUTED_GTID_SET") => row(["0"]),
            () if sql.contains("FROM _shardgate.journal") => row(["0", "0"]),
            () if sql.ends_with("@@partial_revokes") => row(["1", "0"]),
            () if sql.contains("table_name IN ('decision'") => row(["3"]),
            () => {
                sql.split(';').for_each(|statement| self.run(number, statement.trim()));
                return None;
            }
        }])
    }

    fn run(&mut self, number: usize, sql: &str) {
        let server = &mut self.servers[number];
        let assignments = sql.split(',').filter_map(|part| part.split_once('='));
        if sql.starts_with("SET GLOBAL") {
            for (name, value) in assignments {
                server.set(name.split_whitespace().last().unwrap_or_default(), value.trim());
            }
        } else if let Some((verb @ ("START" | "STOP"), thread)) = sql.split_once(" REPLICA") {
            if !thread.contains("SQL_THREAD") {
                server.is_receiving = verb == "START";
            }
            if !thread.contains("IO_THREAD") {
                server.is_applying = verb == "START";
            }
        } else if sql.starts_with("RESET REPLICA ALL") {
            server.source = None;
        } else if sql.starts_with("CHANGE REPLICATION SOURCE") {
            let mut ports = assignments.filter(|(name, _)| name.trim() == "SOURCE_PORT");
            if let Some(&source) =
                ports.find_map(|(_, port)| self.by_port.get(&port.trim().parse().ok()?))
            {
                server.source = Some(source);
                self.followers.entry(source).or_default().push(number);
            }
        }
    }

    fn replica_status(&self, server: &Server) -> Option<Row> {
        let source = &self.servers[server.source?];
        let receiver = match (server.is_receiving, source.is_dead) {
            (false, _) => "No",
            (true, false) => "Yes",
            (true, true) => "Connecting",
        };
        let cells = [
            ("Source_Host", "127.0.0.1"),
            ("Source_Port", &source.port.to_string()),
            ("Replica_IO_Running", receiver),
            ("Replica_SQL_Running", if server.is_applying { "Yes" } else { "No" }),
            ("Retrieved_Gtid_Set", EXECUTED),
            ("Seconds_Behind_Source", "0"),
            ("Channel_Name", ""),
        ];
        // MySQL's row has 60 columns, all of which the gate must read.
        let filler = std::iter::repeat(("Another_Column_Of_The_Status", "0"));
        Some(
            cells
                .into_iter()
                .chain(filler)
                .take(60)
                .map(|(name, value)| (name, value.into()))
                .collect(),
        )
    }

    fn semi_sync_status(&self, number: usize) -> Vec<Row> {
        let mut followers = self.followers.get(&number).cloned().unwrap_or_default();
        followers.sort_unstable();
        followers.dedup();
        let acking = followers.iter().map(|own| &self.servers[*own]);
        let acking =
            acking.filter(|own| own.source == Some(number) && own.acknowledges() && !own.is_dead);
        vec![
            row(["Rpl_semi_sync_source_clients", &acking.count().to_string()]),
            row([
                "Rpl_semi_sync_replica_status",
                if self.servers[number].acknowledges() { "ON" } else { "OFF" },
            ]),
        ]
    }
}
