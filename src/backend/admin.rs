//! The gate's own connection to a tablet, for probes, schema and control. Every call has a
//! deadline, and it never reconnects by itself.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mysql_async::prelude::{FromRow, FromValue, Queryable};
use mysql_async::{Conn, OptsBuilder, QueryResult, Row, SslOpts, TextProtocol, Value};

use super::access::{BackendSettings, Credentials};
use crate::net::tls::Verify;
use crate::topology::names::Address;
use crate::wire::error::{Code, ServerError};

/// Fixes how the gate's own SQL is read, whatever the server's defaults.
const ON_CONNECT: &str = "SET NAMES utf8mb4, sql_mode='', autocommit=1, lock_wait_timeout=5, information_schema_stats_expiry=0";

pub struct Admin {
    connection: Conn,
    pub deadline: Duration,
}

pub struct Cursor<'a> {
    result: QueryResult<'a, 'static, TextProtocol>,
    deadline: Duration,
}

impl Cursor<'_> {
    pub async fn next(&mut self) -> Result<Option<Row>> {
        within(self.deadline, self.result.next()).await
    }
}

/// One of a server's threads.
pub struct Process {
    pub id: u64,
    pub user: String,
    pub command: String,
    pub state: String,
    /// How long ago its statement began, or ended if it is idle, in whole seconds.
    pub running: Duration,
}

impl Process {
    /// Whether it is past the point where its transaction could still wait for a lock.
    pub fn is_committing(&self) -> bool {
        self.state.eq_ignore_ascii_case("waiting for handler commit")
    }

    /// Whether it is neither the server's own, nor a replica's, nor that of the gate's account.
    pub fn is_client(&self, own_user: &str) -> bool {
        !["system user", "event_scheduler", own_user].contains(&self.user.as_str())
            && !self.command.starts_with("Binlog Dump")
    }

    pub fn awaits_ack(&self) -> bool {
        self.state.contains("semi-sync ACK")
    }

    pub fn awaits_disk_space(&self) -> bool {
        self.state == WAITING_FOR_DISK
    }
}

/// The state of a replica's receiver that cannot write its relay log.
pub const WAITING_FOR_DISK: &str = "Waiting for disk space";

async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = mysql_async::Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(deadline, call).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(mysql_async::Error::Server(error))) => Err(error.into()),
        Ok(Err(other)) => Err(anyhow!("{}", anyhow::Error::from(other).root_cause())),
        Err(_) => Err(anyhow!("no answer within {deadline:?}")),
    }
}

/// The number of the error, if it is MySQL's, whichever kind of connection got it.
pub fn error_code(error: &anyhow::Error) -> Option<u16> {
    let own = || error.downcast_ref::<ServerError>().map(|error| error.code.0);
    error.downcast_ref::<mysql_async::ServerError>().map(|error| error.code).or_else(own)
}

/// `version` is as `@@version` gives it.
pub fn version_numbers(version: &str) -> impl Iterator<Item = u32> {
    version.split(['.', '-']).map_while(|part| part.parse().ok())
}

/// Fails for a server that is too old, or is not MySQL.
pub fn check_version(version: &str) -> Result<()> {
    anyhow::ensure!(
        version_numbers(version).ge([8, 0, 26]) && !version.contains("MariaDB"),
        "it is version {version}; shardgate needs MySQL 8.0.26 or later"
    );
    Ok(())
}

/// A column by name; `None` for NULL too.
pub fn cell<T: FromValue>(row: &Row, name: &str) -> Option<T> {
    row.get_opt(name)?.ok()
}

/// A column by its number, as the text protocol gives it.
pub fn bytes(row: &Row, at: usize) -> Option<&[u8]> {
    if let Value::Bytes(bytes) = row.as_ref(at)? { Some(bytes) } else { None }
}

impl Admin {
    pub async fn connect(
        settings: &BackendSettings,
        address: &Address,
        deadline: Duration,
    ) -> Result<Self> {
        Self::connect_as(&settings.admin, settings, address, deadline).await
    }

    pub async fn connect_as(
        account: &Credentials,
        settings: &BackendSettings,
        address: &Address,
        deadline: Duration,
    ) -> Result<Self> {
        let tls = settings.tls.as_ref().map(|tls| {
            // mysql_async 0.37 skips a wrong name only if the error's text has this word. rustls
            // has ceased to print it, but does print the name that was expected.
            let name = match tls.verify {
                Verify::Identity => tls.server_name.clone(),
                Verify::Ca => Some("NotValidForName".into()),
            };
            SslOpts::default()
                .with_root_certs(vec![tls.ca.clone().into()])
                .with_danger_skip_domain_validation(tls.verify == Verify::Ca)
                .with_disable_built_in_roots(true)
                .with_danger_tls_hostname_override(name)
        });
        let options = OptsBuilder::default()
            .ip_or_hostname(&address.host)
            .tcp_port(address.port)
            .ssl_opts(tls);
        Self::open(options.user(Some(&account.user)).pass(Some(&account.password.0)), deadline)
            .await
    }

    pub async fn open(options: OptsBuilder, deadline: Duration) -> Result<Self> {
        let options = options
            .prefer_socket(false)
            .max_allowed_packet(Some(64 << 20))
            .wait_timeout(Some(28_800));
        let connection = within(deadline, Conn::new(options.init(vec![ON_CONNECT])))
            .await
            .context("cannot connect")?;
        Ok(Self { connection, deadline })
    }

    pub async fn rows<T: FromRow + Send + 'static>(
        &mut self,
        sql: impl AsRef<str>,
    ) -> Result<Vec<T>> {
        let rows: Vec<Row> = within(self.deadline, self.connection.query(sql.as_ref())).await?;
        rows.into_iter()
            .map(|row| {
                T::from_row_opt(row).ok().context("the server's answer has an unexpected form")
            })
            .collect()
    }

    /// For a result that may be too large to hold.
    pub async fn cursor(&mut self, sql: String) -> Result<Cursor<'_>> {
        let result = within(self.deadline, self.connection.query_iter(sql)).await?;
        Ok(Cursor { result, deadline: self.deadline })
    }

    pub async fn row<T: FromRow + Send + 'static>(&mut self, sql: impl AsRef<str>) -> Result<T> {
        self.rows(sql).await?.into_iter().next().context("the server's answer has no row")
    }

    /// No rows if the server answers with an error, as when the account lacks the right.
    pub async fn rows_unless_refused<T: FromRow + Send + 'static>(
        &mut self,
        sql: &str,
    ) -> Result<Vec<T>> {
        match self.rows(sql).await {
            Err(error) if error_code(&error).is_some() => Ok(Vec::new()),
            rows => rows,
        }
    }

    /// Unlike `information_schema.processlist` it needs no temporary table, so it works on a full disk.
    pub async fn processes(&mut self) -> Result<Vec<Process>> {
        let rows: Vec<Row> = self.rows("SHOW PROCESSLIST").await?;
        let process = |row: &Row| Process {
            id: cell(row, "Id").unwrap_or_default(),
            user: cell(row, "User").unwrap_or_default(),
            command: cell(row, "Command").unwrap_or_default(),
            state: cell(row, "State").unwrap_or_default(),
            running: Duration::from_secs(cell(row, "Time").unwrap_or_default()),
        };
        Ok(rows.iter().map(process).collect())
    }

    /// Ends a connection, if it is still there.
    pub async fn kill(&mut self, id: u64) -> Result<()> {
        match self.run(format!("KILL {id}")).await {
            Err(error) if error_code(&error) != Some(Code::NO_SUCH_THREAD.0) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn run(&mut self, sql: impl AsRef<str>) -> Result<()> {
        within(self.deadline, self.connection.query_drop(sql.as_ref())).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_mysql_is_taken() {
        let versions =
            ["8.0.26", "8.4.2-log", "9.6.0", "8.0.25-15", "5.7.44", "11.4.2-MariaDB", ""];
        let taken = versions.map(|version| check_version(version).is_ok());
        assert_eq!(taken, [true, true, true, false, false, false, false]);
    }
}
