//! The store for many gates. One watch feeds the mirror, and one lease carries the live keys.

mod client;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;
use tonic::transport::Endpoint;

use self::client::api::comparison::Target;
use self::client::api::{Change, Comparison, Keys, NewWatch, Operation, Pair, Put, Transaction};
use self::client::{Client, DEADLINE};
use super::mirror::Mirror;
use super::store::{Entry, LIVE, NotSent, Store, Swap, Version, Write};
use crate::backend::access::Credentials;
use crate::task::{log_failure, supervise};

/// How long a gate that starts waits for etcd.
const START_LIMIT: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct EtcdSettings {
    pub endpoints: Vec<Endpoint>,
    pub prefix: String,
    pub login: Option<Credentials>,
    pub lease: Duration,
}

enum Link {
    Up(Arc<Client>),
    /// Calls wait for it until then, and fail at once afterwards.
    Down(Instant, String),
}

struct Shared {
    settings: EtcdSettings,
    /// The prefix, with one `/` at its end.
    root: String,
    mirror: Mirror,
    link: watch::Sender<Link>,
    /// Its id, and the earliest time at which it can expire.
    lease: Mutex<Option<(i64, Instant)>>,
}

pub struct EtcdStore {
    shared: Arc<Shared>,
    /// Ends the watch and the renewals.
    closed: CancellationToken,
    /// Ends their thread, which also carries the connection.
    _dropped: oneshot::Sender<()>,
}

fn entry(pair: Pair) -> Entry {
    Entry { version: Version(pair.mod_revision as u64), value: pair.value }
}

impl EtcdStore {
    pub async fn open(settings: EtcdSettings) -> Result<Self> {
        let shared = Arc::new(Shared {
            root: format!("{}/", settings.prefix.trim_end_matches('/')),
            settings,
            mirror: Mirror::default(),
            link: watch::Sender::new(Link::Down(Instant::now() + START_LIMIT, String::new())),
            lease: Mutex::default(),
        });
        let closed = CancellationToken::new();
        let (_dropped, dropped) = oneshot::channel();
        let own = shared.clone();
        let work = supervise("etcd".into(), move || own.clone().run());
        let work = closed.clone().run_until_cancelled_owned(work);
        // On a thread of its own, no slow probe or command can cost the gate its lease.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("lease".into()).spawn(move || {
            runtime.spawn(work);
            drop(runtime.block_on(dropped));
        })?;
        let store = Self { shared, closed, _dropped };
        store.shared.client().await?;
        Ok(store)
    }
}

impl Shared {
    async fn client(&self) -> Result<Arc<Client>> {
        let mut link = self.link.subscribe();
        loop {
            let until = match &*link.borrow_and_update() {
                Link::Up(client) => return Ok(client.clone()),
                Link::Down(until, _) if Instant::now() < *until => *until,
                Link::Down(_, reason) => bail!("etcd is unavailable ({reason})"),
            };
            tokio::time::timeout_at(until.into(), link.changed()).await.ok();
        }
    }

    fn key(&self, key: &str) -> Vec<u8> {
        format!("{}{key}", self.root).into()
    }

    fn name(&self, pair: &Pair) -> String {
        String::from_utf8_lossy(pair.key.get(self.root.len()..).unwrap_or_default()).into()
    }

    fn everything(&self) -> Keys {
        // `0` is the character after `/`.
        let end = format!("{}0", self.root.trim_end_matches('/'));
        Keys { key: self.key(""), range_end: end.into() }
    }

    /// Returns the revision of the listing.
    async fn list(&self, client: &Client) -> Result<i64> {
        let before = self.mirror.revision();
        let found = client.range(&self.everything()).await?;
        let revision = found.header.unwrap_or_default().revision;
        let listing = found.pairs.into_iter().map(|pair| (self.name(&pair), entry(pair)));
        self.mirror.replace(before, revision as u64, listing.collect());
        Ok(revision)
    }

    async fn renew(&self, client: &Client) -> Result<()> {
        let (asked, known) = (Instant::now(), *self.lease.lock());
        let mut lease = match known {
            Some((id, _)) => client.renew(id).await?,
            None => Default::default(),
        };
        if lease.seconds <= 0 {
            // The mirror must stop showing the old lease's keys before a new one vouches for them.
            *self.lease.lock() = None;
            self.list(client).await?;
            lease = client.grant(self.settings.lease).await?;
        }
        *self.lease.lock() = Some((lease.id, asked + self.settings.lease));
        Ok(())
    }

    /// Goes from member to member for as long as the store is open.
    async fn run(self: Arc<Self>) {
        for endpoint in self.settings.endpoints.iter().cycle() {
            let Err(error) = self.follow(endpoint).await;
            let reason = format!("{}: {error:#}", endpoint.uri());
            self.link.send_modify(|link| {
                let until = match link {
                    Link::Down(until, _) => *until,
                    Link::Up(_) => {
                        tracing::warn!(reason, "lost etcd; serving from the last topology");
                        Instant::now() + DEADLINE
                    }
                };
                *link = Link::Down(until, reason);
            });
            // Checking a password is slow work for etcd, so a long outage is retried less often.
            let is_long =
                matches!(&*self.link.borrow(), Link::Down(until, _) if *until < Instant::now());
            tokio::time::sleep(if is_long { RETRY * 5 } else { RETRY }).await;
        }
    }

    async fn follow(&self, endpoint: &Endpoint) -> Result<Infallible> {
        let client = Arc::new(Client::connect(endpoint, self.settings.login.clone()).await?);
        self.renew(&client).await?;
        let (start_revision, Keys { key, range_end }) =
            (self.list(&client).await? + 1, self.everything());
        let mut batches = client.watch(&NewWatch { key, range_end, start_revision }).await?;
        self.link.send_replace(Link::Up(client.clone()));
        tracing::info!(endpoint = %endpoint.uri(), "connected to etcd");
        let watch = async {
            loop {
                let batch = batches.message().await.map_err(client::explain)?;
                let batch = batch.context("it ended the watch")?;
                ensure!(!batch.canceled, "it ended the watch: {}", batch.cancel_reason);
                self.mirror.apply(batch.changes.into_iter().filter_map(
                    |Change { deleted, pair }| {
                        let (revision, key) =
                            (pair.as_ref()?.mod_revision as u64, self.name(pair.as_ref()?));
                        Some((revision, key, (!deleted).then_some(pair?.value)))
                    },
                ));
            }
        };
        let keep_alive = async {
            loop {
                tokio::time::sleep(self.settings.lease / 5).await;
                self.renew(&client).await?;
            }
        };
        tokio::select! { ended = watch => ended, ended = keep_alive => ended }
    }
}

#[async_trait]
impl Store for EtcdStore {
    fn mirror(&self) -> &Mirror {
        &self.shared.mirror
    }

    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let keys = Keys { key: self.shared.key(key), range_end: Vec::new() };
        let found = self.shared.client().await?.range(&keys).await.context("etcd")?;
        let found = found.pairs.into_iter().next().map(entry);
        if found.as_ref().map(|entry| entry.version) != self.mirror().version(key) {
            self.sync().await?;
        }
        Ok(found)
    }

    async fn sync(&self) -> Result<()> {
        let client = self.shared.client().await?;
        // Any answer carries the store's revision, and a listing has every VSchema in it.
        let nothing = Keys { key: self.shared.key(""), range_end: Vec::new() };
        let header = client.range(&nothing).await.context("etcd")?.header;
        if header.is_some_and(|header| header.revision as u64 == self.mirror().revision()) {
            return Ok(());
        }
        self.shared.list(&client).await.map(drop).context("etcd")
    }

    async fn swap(&self, Write { key, expected, value, guard }: Write) -> Result<Swap> {
        let (shared, client) = (&self.shared, self.shared.client().await.context(NotSent)?);
        let is_at = |key: &str, version: Option<Version>| Comparison {
            target: Target::ModRevision.into(),
            key: shared.key(key),
            mod_revision: Some(version.map_or(0, |version| version.0 as i64)),
        };
        let mut comparisons = vec![is_at(&key, expected)];
        comparisons.extend(guard.map(|(key, version)| is_at(key, Some(version))));
        let (is_live, changes) = (key.starts_with(LIVE), value.is_some() || expected.is_some());
        let lease = match is_live && expected.is_none() {
            true => {
                shared.lease.lock().context("this gate's lease has expired").context(NotSent)?.0
            }
            false => 0,
        };
        let (key, mut operation) = (shared.key(&key), Operation::default());
        match value {
            Some(value) => {
                let ignore_lease = is_live && expected.is_some();
                operation.put = Some(Put { key, value, lease, ignore_lease });
            }
            None => operation.delete = Some(Keys { key, range_end: Vec::new() }),
        }
        let transaction = Transaction { comparisons, on_success: vec![operation] };
        let outcome = client.transact(&transaction).await.context("etcd")?;
        if !outcome.succeeded {
            return Ok(Swap::Conflict);
        }
        let (revision, mut shown) =
            (outcome.header.unwrap_or_default().revision as u64, shared.mirror.subscribe());
        let watched = async { shown.wait_for(|shown| *shown >= revision).await.is_ok() };
        if changes && tokio::time::timeout(RETRY, watched).await != Ok(true) {
            self.sync().await?;
        }
        Ok(Swap::Done)
    }

    fn holds_lease(&self) -> bool {
        self.shared.lease.lock().is_some_and(|(_, until)| Instant::now() < until)
    }

    async fn close(&self) {
        self.closed.cancel();
        let lease = self.shared.lease.lock().take();
        if let (Some((id, _)), Ok(client)) = (lease, self.shared.client().await) {
            log_failure("give up the lease", client.revoke(id).await);
        }
    }
}
