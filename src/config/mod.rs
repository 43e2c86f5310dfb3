//! Reads the config file, checks it whole, and fills each service's own settings.
//! Errors name the line and the cause, and never quote the file: it holds secrets.

mod file;
mod keyspaces;
pub mod store;
pub mod writing;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, ensure};
use rustls::ServerConfig;

use self::file::{AuthPlugin, File, SecretSource};
use self::store::StoreSettings;
use crate::backend::access::{BackendSettings, Credentials, Secret};
use crate::buffer::BufferSettings;
use crate::buffer::machine::Limits;
use crate::control::Recovery;
use crate::control::declare::Declared;
use crate::document;
use crate::gate::accounts::Account;
use crate::gate::{GateSettings, GatherLimits};
use crate::health::HealthSettings;
use crate::net::tls::{self, ClientTls};
use crate::sql::strategy::Strategy;
use crate::topology::names::{TabletType, check_keyspace_name};
use crate::wire::handshake::Plugin;

/// A config file that parses. Secrets and other files are read only when they are needed, so
/// `shardgate status` works for someone who may not read the backend's password.
pub struct Config {
    pub path: PathBuf,
    text: String,
    file: File,
}

/// All that a gate needs.
pub struct Settings {
    pub mysql_listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub admin_token: Option<Secret>,
    pub grpc_listen: SocketAddr,
    pub grpc_tls: Option<Arc<ServerConfig>>,
    pub admin_tls: Option<Arc<ServerConfig>>,
    pub max_streams: usize,
    pub store: StoreSettings,
    pub gate: GateSettings,
    pub backend: BackendSettings,
    pub health: HealthSettings,
    pub recovery: Recovery,
    pub keyspaces: Vec<Declared>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let place = || path.display().to_string();
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read config file {}", place()))?;
        let text = document::decode(&bytes).map_err(Error::msg).with_context(place)?;
        let file = toml::from_str(&text).map_err(|error| {
            let line =
                document::line_of(text.as_bytes(), error.span().map_or(0, |span| span.start));
            anyhow!("{}: line {line}: {}", place(), document::with_suggestion(error.message()))
        })?;
        Ok(Self { path: path.into(), text, file })
    }

    pub fn admin_listen(&self) -> SocketAddr {
        self.file.admin.listen
    }

    /// With TLS: the certificates that commands trust, and the gate's name.
    pub fn admin_trust(&self) -> Option<(PathBuf, Option<&str>)> {
        let tls = self.file.admin.tls.as_ref()?;
        Some((self.beside(tls.ca.as_ref().unwrap_or(&tls.cert)), tls.server_name.as_deref()))
    }

    pub fn admin_token(&self) -> Result<Option<Secret>> {
        let token = self
            .file
            .admin
            .token
            .as_ref()
            .map(|token| self.secret(token))
            .transpose()
            .context("admin.token")?;
        ensure!(
            token
                .as_ref()
                .is_none_or(|token| !token.0.is_empty()
                    && token.0.bytes().all(|byte| byte.is_ascii_graphic())),
            "admin.token must be printable ASCII without spaces"
        );
        Ok(token)
    }

    pub fn settings(&self) -> Result<Settings> {
        self.build().with_context(|| self.path.display().to_string())
    }

    fn beside(&self, relative: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(relative)
    }

    fn line(&self, span: std::ops::Range<usize>) -> usize {
        document::line_of(self.text.as_bytes(), span.start)
    }

    fn secret(&self, source: &SecretSource) -> Result<Secret> {
        Ok(Secret(match source {
            SecretSource::Inline(text) => text.clone(),
            SecretSource::Env { env } => std::env::var(env)
                .ok()
                .with_context(|| format!("environment variable {env} is not set"))?,
            SecretSource::File { file } => {
                let path = self.beside(file);
                let bytes = std::fs::read(&path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                document::decode(&bytes).map_err(Error::msg)?.trim_end_matches(['\r', '\n']).into()
            }
        }))
    }

    fn login(&self, user: &str, password: &SecretSource) -> Result<Credentials> {
        Ok(Credentials { user: user.into(), password: self.secret(password)? })
    }

    fn build(&self) -> Result<Settings> {
        let File { cell, mysql, health, recovery, .. } = &self.file;
        ensure!(
            health.low_lag <= health.high_lag,
            "health.low_lag must not be above health.high_lag"
        );
        let file::Health {
            probe_all_up_to,
            low_lag,
            high_lag,
            probe_timeout,
            abandon_after,
            ack_timeout,
            stall_timeout,
        } = *health;
        let (backend, limits) = (&self.file.backend, &self.file.limits);
        let file::Buffer { request_timeout, max_outage, max_requests, max_bytes } =
            self.file.buffer;
        let max_bytes =
            max_bytes.0.try_into().ok().context("buffer.max_bytes must be under 4 GiB")?;
        let buffer =
            BufferSettings::new(Limits { request_timeout, max_outage, max_requests }, max_bytes);
        for (key, timeout) in [
            ("buffer.request_timeout", request_timeout),
            ("buffer.max_outage", max_outage),
            ("health.probe_timeout", probe_timeout),
            ("health.ack_timeout", ack_timeout),
            ("health.stall_timeout", stall_timeout),
            ("backend.connect_timeout", backend.connect_timeout),
            ("backend.pool_timeout", backend.pool_timeout),
            ("limits.login_timeout", limits.login_timeout),
            ("limits.write_timeout", limits.write_timeout),
            ("limits.idle_transaction_timeout", limits.idle_transaction_timeout),
            ("limits.drain_timeout", limits.drain_timeout),
        ] {
            ensure!(
                !timeout.is_zero() && timeout.as_secs() <= 86_400,
                "{key} must be above zero and at most a day"
            );
        }
        ensure!(
            self.admin_listen().ip().is_loopback() || self.file.admin.token.is_some(),
            "admin.listen is not a loopback address, so admin.token is needed"
        );
        Ok(Settings {
            mysql_listen: mysql.listen,
            admin_listen: self.admin_listen(),
            admin_token: self.admin_token()?,
            grpc_listen: self.file.grpc.listen,
            grpc_tls: self.tls(
                "grpc",
                self.file.grpc.tls.as_ref().map(|tls| [&tls.cert, &tls.key]),
                &["h2"],
            )?,
            admin_tls: self.tls(
                "admin",
                self.file.admin.tls.as_ref().map(|tls| [&tls.cert, &tls.key]),
                &[],
            )?,
            max_streams: limits.max_streams,
            store: self.store()?,
            gate: self.gate()?,
            backend: self.backend()?,
            health: HealthSettings {
                cell: cell.clone(),
                low_lag,
                high_lag,
                probe_timeout,
                abandon_after,
                ack_timeout,
                stall_timeout,
                probe_all_up_to,
                buffer,
            },
            recovery: Recovery {
                enabled: recovery.enabled,
                without_semi_sync: recovery.promote_without_semi_sync,
                rebuilds: recovery.rebuild_former_primary,
            },
            keyspaces: self.keyspaces()?,
        })
    }

    fn tls(
        &self,
        table: &str,
        files: Option<[&PathBuf; 2]>,
        protocols: &[&str],
    ) -> Result<Option<Arc<ServerConfig>>> {
        let read =
            files.map(|[cert, key]| tls::server(&self.beside(cert), &self.beside(key), protocols));
        read.transpose().with_context(|| format!("{table}.tls"))
    }

    fn gate(&self) -> Result<GateSettings> {
        let File { mysql, limits, routing, accounts: declared, .. } = &self.file;
        ensure!(
            (1 << 10..=1 << 30).contains(&limits.max_packet.0),
            "limits.max_packet must be between 1 KiB and 1 GiB"
        );
        ensure!(
            !routing.read_fallback.contains(&TabletType::Drained),
            "routing.read_fallback: a drained tablet takes no reads"
        );
        Strategy::parse(&routing.ddl_strategy)
            .map_err(Error::msg)
            .context("routing.ddl_strategy")?;
        let mut accounts: Vec<Arc<Account>> = Vec::new();
        for entry in declared {
            let file::Account {
                user,
                password,
                keyspaces,
                backend,
                read_your_writes,
                transaction_mode,
                consistent_reads,
                ddl_strategy,
                max_connections,
            } = entry.get_ref();
            let read = || {
                ensure!(
                    accounts.iter().all(|other| other.credentials.user != *user),
                    "it is declared twice"
                );
                keyspaces
                    .keys()
                    .filter(|name| *name != "*")
                    .try_for_each(|name| check_keyspace_name(name))
                    .map_err(Error::msg)?;
                let backend = backend
                    .as_ref()
                    .map(|login| self.login(&login.user, &login.password))
                    .transpose()?;
                let ddl_strategy = ddl_strategy.as_ref().unwrap_or(&routing.ddl_strategy);
                Strategy::parse(ddl_strategy).map_err(Error::msg).context("ddl_strategy")?;
                Ok(Account {
                    credentials: self.login(user, password)?,
                    keyspaces: keyspaces.clone(),
                    backend,
                    read_your_writes: *read_your_writes,
                    transaction_mode: transaction_mode.unwrap_or(routing.transaction_mode),
                    consistent_reads: consistent_reads.unwrap_or(routing.consistent_reads),
                    ddl_strategy: ddl_strategy.as_str().into(),
                    max_connections: *max_connections,
                })
            };
            accounts.push(Arc::new(
                read().with_context(|| {
                    format!("line {}: account `{user}`", self.line(entry.span()))
                })?,
            ));
        }
        let tls = self.tls("mysql", mysql.tls.as_ref().map(|tls| [&tls.cert, &tls.key]), &[])?;
        Ok(GateSettings {
            accounts,
            tls: tls.map(Into::into),
            require_tls: mysql.tls.as_ref().is_some_and(|tls| tls.required),
            auth_plugin: match mysql.auth_plugin {
                AuthPlugin::CachingSha2Password => Plugin::CachingSha2,
                AuthPlugin::MysqlNativePassword => Plugin::Native,
            },
            threads: mysql
                .threads
                .map(Into::into)
                .or(std::thread::available_parallelism().ok())
                .map_or(1, usize::from),
            max_connections: limits.max_connections,
            max_packet_bytes: limits.max_packet.0 as usize,
            login_timeout: limits.login_timeout,
            write_timeout: limits.write_timeout,
            idle_transaction_timeout: limits.idle_transaction_timeout,
            drain_timeout: limits.drain_timeout,
            slow_query: limits.slow_query,
            read_fallback: routing.read_fallback.clone(),
            cross_shard_transactions: routing.cross_shard_transactions,
            allow_scatter: routing.allow_scatter,
            batch_reads: routing.batch_reads,
            query_timeout_ms: limits.query_timeout.as_millis().min(u32::MAX.into()) as u64,
            gather: GatherLimits {
                rows: limits.gather_rows,
                bytes: limits.gather_bytes.0,
                memory_bytes: limits.gather_memory.map_or(
                    limits.gather_bytes.0.saturating_add(limits.gather_bytes.0.div_ceil(4)),
                    |memory| memory.0,
                ),
            },
            cursor_bytes: limits.cursor_bytes.0,
        })
    }

    fn backend(&self) -> Result<BackendSettings> {
        let backend = &self.file.backend;
        let password = backend
            .password
            .as_ref()
            .context("backend.password is missing: the gate needs an account on MySQL")?;
        let admin = self.login(&backend.user, password).context("backend.password")?;
        let replication =
            backend.replication.as_ref().map(|login| self.login(&login.user, &login.password));
        let replication =
            replication.transpose().context("backend.replication")?.unwrap_or(admin.clone());
        ensure!(
            replication.password.0.len() <= 32,
            "MySQL replicates with passwords of at most 32 bytes; give backend.replication an account with one"
        );
        let secret = backend
            .keyspace_secret
            .as_ref()
            .map(|secret| self.secret(secret))
            .transpose()
            .context("backend.keyspace_secret")?;
        let tls = backend
            .tls
            .as_ref()
            .map(|tls| ClientTls::new(self.beside(&tls.ca), tls.server_name.clone(), tls.verify));
        Ok(BackendSettings {
            keyspace_secret: secret.unwrap_or(admin.password.clone()),
            admin,
            replication,
            tls: tls.transpose().context("backend.tls")?,
            connect_timeout: backend.connect_timeout,
            pool_size: backend.pool_size.get().into(),
            pool_timeout: backend.pool_timeout,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &str) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("c.toml");
        std::fs::write(&path, format!("[backend]\npassword = 'hunter2'\n{text}")).unwrap();
        Config::read(&path)
            .and_then(|config| config.settings())
            .err()
            .map(|error| format!("{error:#}"))
            .unwrap_or_default()
    }

    #[test]
    fn mistakes_are_reported_with_their_line_and_cause() {
        let shards = |a: &str, b: &str| {
            format!("[[keyspaces]]\nname = 'k'\nshards = [{{ name = '{a}' }}, {{ name = '{b}' }}]")
        };
        assert_eq!(error(&shards("-80", "80-")), "");
        for (text, expected) in [
            ("pool_sise = 4".into(), "line 3: unknown key `pool_sise`; did you mean `pool_size`?"),
            ("replication = 'repl:hunter2'".into(), "line 3: invalid type: string, expected"),
            ("my_field = 1".into(), "unknown key `my_field`"),
            ("[topology.etcd]\nendpoints = ['a:hunter2@b:1']".into(), "holds no login"),
            ("pool_timeout = 'soon'".into(), "line 3"),
            ("keyspace_secret = { env = 'SHARDGATE_UNSET' }".into(), "SHARDGATE_UNSET is not set"),
            ("keyspace_secret = 'hunter2".into(), "line 3"),
            (
                shards("-40", "80-"),
                "line 3: keyspace `k`: there is a gap: no shard owns the range 40-80",
            ),
            (shards("-c0", "80-"), "shards -c0 and 80- overlap"),
        ] {
            let error = error(&text);
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
