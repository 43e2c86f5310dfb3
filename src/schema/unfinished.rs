//! DDL is noted in the store while it goes to several shards. If it reaches only some, because its gate
//! dies or a shard fails it, any gate gives it to the others.
//!
//! A shard has the statement when its objects' definitions are no longer what they were. So a statement
//! that changes no definition, as TRUNCATE, is never sent again.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use mysql_async::Row;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::enforcement::relax_unique_keys;
use super::objects::{changed_by, named_by};
use super::record::{AppliedDdl, record};
use super::violations::first_clash;
use crate::backend::access::Permission;
use crate::backend::admin::{bytes, error_code};
use crate::backend::failure::{FailureKind, Progress};
use crate::catalog::ids::Ids;
use crate::catalog::{Directory, Keyspace};
use crate::clock::epoch_seconds;
use crate::health::shard::Shard;
use crate::routing::constraints::Constraints;
use crate::routing::model::Model;
use crate::routing::range::ShardName;
use crate::sql::charset::Charset;
use crate::sql::ddl::{Ddl, defined_objects, fingerprint};
use crate::sql::lexer::Dialect;
use crate::sql::quote;
use crate::sql::split::Lexed;
use crate::sql::text::Text;
use crate::task::{FailureLog, log_failure};
use crate::topology::Topology;
use crate::topology::features::Feature;
use crate::topology::names::TabletType;
use crate::topology::records::Record;
use crate::wire::error::Code;

const PREFIX: &str = "unfinished-ddl/";
const INTERVAL: Duration = Duration::from_secs(1);
/// These are in seconds: how long a dead gate's statement may still be on its way to a server, the
/// longest wait between two tries, and how long a note is kept for a client that sends its DDL to named shards.
const PATIENCE: u64 = 10;
const LONGEST_PAUSE: u64 = 60;
const KEPT: u64 = 600;
const MAX_STATEMENT_BYTES: usize = 256 << 10;

/// The session that DDL is sent in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DdlSession {
    /// As after SET.
    pub settings: String,
    pub charset: String,
    pub sql_mode: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnfinishedDdl {
    pub keyspace: String,
    kind: String,
    pub names: Vec<String>,
    /// Those whose order locks it takes.
    locked: Vec<String>,
    #[serde(with = "hex")]
    sql: Vec<u8>,
    session: DdlSession,
    fingerprint: u64,
    /// A hash of the definitions on each shard before it.
    before: BTreeMap<ShardName, u64>,
    /// The same of their VSchema entries, until it has been recorded there.
    unrecorded: Option<u64>,
    /// These are in seconds since 1970.
    began_at: u64,
    due_at: u64,
    is_finished: bool,
    /// The last shard that has refused it, with MySQL's error number.
    pub refusal: Option<(ShardName, u16)>,
}

impl Record for UnfinishedDdl {}

fn hash(bytes: impl AsRef<[u8]>) -> u64 {
    XxHash64::oneshot(0, bytes.as_ref())
}

fn entries(model: &Model, names: &[String]) -> u64 {
    hash(format!("{:?}", Vec::from_iter(names.iter().map(|name| model.vschema.export_table(name)))))
}

/// The notes of all keyspaces, or of one.
pub fn all(topology: &Topology, keyspace: Option<&str>) -> Vec<UnfinishedDdl> {
    topology
        .peek_all(&keyspace.map_or(PREFIX.into(), |name| format!("{PREFIX}{name}/")))
        .into_values()
        .collect()
}

impl UnfinishedDdl {
    /// For DDL that is about to go to all shards. The caller holds its objects' locks, here and below. A
    /// CREATE TABLE has a note of its own, so this is stored for one only when a shard has failed it.
    pub async fn begin(
        directory: &Directory,
        (keyspace, model): (&Keyspace, &Model),
        (text, ddl, sql): (&Text<'_>, &Ddl, &[u8]),
        session: DdlSession,
    ) -> Result<Option<Self>> {
        let ((kind, names), shards) =
            (defined_objects(text, ddl), &keyspace.serving(TabletType::Primary).shards);
        if names.is_empty()
            || shards.len() == 1
            || sql.len() > MAX_STATEMENT_BYTES
            || !directory.topology.all_gates_know(Feature::TableWorkflows)
        {
            return Ok(None);
        }
        let mut own = Self {
            keyspace: keyspace.name.to_string(),
            kind: kind.into(),
            locked: named_by(ddl, model).tables.into_iter().collect(),
            sql: sql.into(),
            session,
            fingerprint: fingerprint(text),
            before: shards.iter().map(|shard| (shard.id.shard.clone(), hash(""))).collect(),
            unrecorded: Some(entries(model, &names)),
            names,
            began_at: epoch_seconds(),
            due_at: 0,
            is_finished: false,
            refusal: None,
        };
        if let Ddl::CreateTable(create) = ddl {
            return Ok(model
                .schema
                .as_ref()
                .is_some_and(|schema| schema.table(&create.table.name).is_none())
                .then_some(own));
        }
        // The statement itself says best what is wrong with a shard, or with a name.
        let Ok(before) = own.digests(directory, shards).await else { return Ok(None) };
        own.before = before;
        own.store(directory).await.map(|()| Some(own))
    }

    fn key(&self) -> String {
        format!("{PREFIX}{}/{:x}", self.keyspace, hash(self.names.concat().to_lowercase()))
    }

    async fn store(&self, directory: &Directory) -> Result<()> {
        directory.topology.publish(&self.key(), Some(self.clone())).await
    }

    async fn forget(&self, directory: &Directory) -> Result<()> {
        directory.topology.publish::<Self>(&self.key(), None).await
    }

    /// Its client has its answer: `None` for OK.
    pub async fn end(mut self, directory: &Directory, failure: Option<Progress>) {
        let outcome = match failure {
            Some(progress @ (Progress::Partial | Progress::OutcomeUnknown)) => {
                self.unrecorded.take_if(|_| progress == Progress::Partial);
                (self.began_at, self.due_at) = (epoch_seconds(), epoch_seconds() + 1);
                self.store(directory).await
            }
            _ => self.forget(directory).await,
        };
        log_failure("note the end of DDL", outcome);
    }

    async fn digest(&self, directory: &Directory, shard: &Shard) -> Result<(ShardName, u64)> {
        const ABSENT: [u16; 4] = [1146, 1305, 1360, 1539];
        static NEXT_ID: LazyLock<Option<Regex>> =
            LazyLock::new(|| Regex::new(r" AUTO_INCREMENT=\d+").ok());
        let (mut admin, mut definitions) = (directory.primary(shard).await?, String::new());
        admin.run("SET lock_wait_timeout = 1").await?;
        for name in &self.names {
            match admin
                .row::<Row>(format!(
                    "SHOW CREATE {} {}",
                    self.kind,
                    quote::table(&self.keyspace, name)
                ))
                .await
            {
                Err(error) if error_code(&error).is_some_and(|code| ABSENT.contains(&code)) => {}
                shown => {
                    let shown = shown?;
                    definitions.extend(
                        (0..3).filter_map(|at| bytes(&shown, at)).map(String::from_utf8_lossy),
                    );
                }
            }
        }
        let pattern = NEXT_ID.as_ref().context("a pattern is wrong")?;
        Ok((shard.id.shard.clone(), hash(&*pattern.replace_all(&definitions, ""))))
    }

    async fn digests(
        &self,
        directory: &Directory,
        shards: &[Arc<Shard>],
    ) -> Result<BTreeMap<ShardName, u64>> {
        let mut reading = Vec::new();
        for shard in shards {
            reading.push(self.digest(directory, shard));
        }
        Ok(try_join_all(reading).await?.into_iter().collect())
    }

    /// Whether a shard is still at work on it, for a client that is gone.
    async fn is_running(&self, directory: &Directory, shard: &Shard) -> Result<bool> {
        let sql = format!(
            "SELECT info FROM information_schema.processlist WHERE db = {} AND info IS NOT NULL",
            quote::text(&self.keyspace)
        );
        let ascii = |sql: &[u8]| {
            Vec::from_iter(sql.iter().copied().filter(u8::is_ascii_alphanumeric).take(200))
        };
        let running: Vec<Vec<u8>> = directory.primary(shard).await?.rows(sql).await?;
        Ok(running.iter().any(|info| ascii(info) == ascii(&self.sql)))
    }

    /// Runs it with the rights and the settings that it first had.
    async fn send(&mut self, keyspace: &Keyspace, shard: &Shard) -> Result<()> {
        let mut connection = shard
            .require_primary()?
            .connect(keyspace.identity(Permission::ReadWrite, false))
            .await
            .map_err(|failure| failure.error)?;
        // Clients' statements would queue behind a long wait.
        let settings = format!("SET {}, lock_wait_timeout = 2", self.session.settings);
        connection.execute(settings).await.map_err(|failure| failure.error)?;
        let outcome = connection.execute(&self.sql).await.map(drop);
        let refusal = outcome
            .as_ref()
            .err()
            .filter(|own| own.kind == FailureKind::Sql && !Code::is_passing(own.error.code.0));
        self.refusal = refusal.map(|failure| (shard.id.shard.clone(), failure.error.code.0));
        outcome.map_err(|failure| failure.error).with_context(|| format!("shard {}", shard.id))
    }

    /// Gives it to the shards that lack it, if any has it. Returns whether all have it now.
    async fn finish(&mut self, directory: &Arc<Directory>) -> Result<bool> {
        self.refusal = None;
        let view = directory.view();
        let keyspace =
            view.keyspaces.get(self.keyspace.as_str()).context("the keyspace is gone")?;
        let shards = &keyspace.serving(TabletType::Primary).shards;
        for shard in shards {
            anyhow::ensure!(
                !self.is_running(directory, shard).await?,
                "shard {} is still at work on it",
                shard.id
            );
        }
        let digests = self.digests(directory, shards).await?;
        let lacking = Vec::from_iter(
            shards
                .iter()
                .filter(|own| digests.get(&own.id.shard) == self.before.get(&own.id.shard)),
        );
        if lacking.len() == shards.len() {
            return Ok(false);
        }
        let before = directory.model(&self.keyspace)?;
        for shard in &lacking {
            self.send(keyspace, shard).await?;
        }
        let dialect =
            Dialect { charset: Charset::named(&self.session.charset), ..Dialect::default() };
        let lexed = Lexed::whole(self.sql.clone(), dialect.with_sql_mode(&self.session.sql_mode))
            .ok()
            .context("it is too long")?;
        let ddl = &before.respell(&Ddl::of(&lexed.text()));
        directory.refresh(&self.keyspace).await?;
        if self.unrecorded == Some(entries(&before, &self.names)) {
            let applied =
                AppliedDdl { keyspace, ddl, before: &before, only_on: None, checks_keys: false };
            record(directory, &Ids::new(directory.clone()), applied).await?;
        }
        if let Ddl::AlterTable(table, _) | Ddl::Other(Some(table)) = ddl {
            let name = ddl.name_after(table);
            relax_broken_keys(directory, keyspace, name).await?;
        }
        directory.announce_ddl(&self.keyspace, changed_by(ddl, &before).as_ref()).await;
        if !lacking.is_empty() {
            tracing::warn!(
                keyspace = self.keyspace,
                object = self.names.first(),
                "finished DDL that had reached only some shards"
            );
        }
        (self.is_finished, self.refusal, self.due_at) = (true, None, epoch_seconds() + KEPT);
        self.store(directory).await.map(|()| true)
    }

    async fn recover(mut self, directory: &Arc<Directory>) -> Result<()> {
        let _order = directory
            .lock_ddl_order(&self.keyspace, &Vec::from_iter(self.locked.iter().map(String::as_str)))
            .await?;
        directory.catch_up().await?;
        if directory.topology.peek(&self.key()).as_ref() != Some(&self) {
            return Ok(());
        } else if self.is_finished {
            return self.forget(directory).await;
        }
        let began = Instant::now();
        match self.finish(directory).await {
            Ok(false) if epoch_seconds() > self.began_at + PATIENCE => self.forget(directory).await,
            Ok(_) => Ok(()),
            Err(error) => {
                // A try that rebuilds a table takes a tenth of the time at most.
                let pause = ((epoch_seconds() - self.began_at.min(epoch_seconds())) / 10)
                    .clamp(1, LONGEST_PAUSE);
                self.due_at = epoch_seconds() + pause.max(began.elapsed().as_secs() * 10);
                self.store(directory).await?;
                // A shard's words may show values of rows, so `status` has its number alone.
                if self.refusal.is_some() { Ok(()) } else { Err(error) }
            }
        }
    }
}

/// The statement's own check of the unique keys across shards has not run.
async fn relax_broken_keys(directory: &Directory, keyspace: &Keyspace, name: &str) -> Result<()> {
    let model = directory.model(&keyspace.name)?;
    let Some((keys, table)) =
        Constraints::of(&model).and_then(|keys| Some((keys, keys.table(name)?)))
    else {
        return Ok(());
    };
    if first_clash(directory, keyspace, table, keys.global_keys(table)).await?.is_some() {
        tracing::warn!(
            keyspace = &*keyspace.name,
            table = name,
            "rows of several shards clash in a unique key; see `shardgate keys enforce`"
        );
        relax_unique_keys(&directory.topology, &keyspace.name, name).await?;
    }
    Ok(())
}

/// Deals with earlier DDL on this statement's objects. Returns whether that was this same statement, and
/// is on all shards now. `is_by_hand` says that it names its shards.
pub async fn settle_earlier(
    directory: &Arc<Directory>,
    model: &Model,
    (text, ddl): (&Text<'_>, &Ddl),
    is_by_hand: bool,
) -> Result<bool> {
    let names = named_by(ddl, model).tables;
    for mut earlier in all(&directory.topology, Some(&model.name)) {
        if !earlier
            .locked
            .iter()
            .any(|own| names.iter().any(|name| name.to_lowercase() == own.to_lowercase()))
        {
            continue;
        }
        let is_same = earlier.fingerprint == fingerprint(text);
        let is_done = match (is_by_hand, earlier.is_finished) {
            (true, false) if is_same => continue,
            (true, is_finished) => is_finished,
            (false, true) => false,
            (false, false) => match earlier.finish(directory).await {
                // The client mends the shards itself, by whatever it sends.
                Err(_) if earlier.refusal.is_some() && !is_same => false,
                finished => {
                    finished.context("earlier DDL on this table has reached only some shards")?
                }
            },
        };
        earlier.forget(directory).await?;
        if is_same && is_done {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Sees to each note that is due, and whose statement no longer holds its locks.
pub async fn recover_forever(directory: Arc<Directory>) {
    let mut failures = FailureLog::default();
    loop {
        tokio::time::sleep(INTERVAL).await;
        for note in all(&directory.topology, None) {
            let locked = Vec::from_iter(note.locked.iter().map(String::as_str));
            if note.due_at <= epoch_seconds() && !directory.has_ddl_on(&note.keyspace, &locked) {
                failures.check("finish DDL", note.recover(&directory).await);
            }
        }
    }
}
