//! Puts a gate together from its settings and runs it.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use crate::admin::Admin;
use crate::backend::access::Secret;
use crate::catalog::Directory;
use crate::config::store::StoreSettings;
use crate::config::{Config, Settings};
use crate::control::declare::declare;
use crate::control::leadership::Leadership;
use crate::gate::{Gate, listener, presence};
use crate::grpc;
use crate::health::Monitor;
use crate::net::listener::{Certificate, TlsListener};
use crate::schema::{pending, unfinished};
use crate::task;
use crate::topology::Topology;
use crate::topology::etcd::EtcdStore;
use crate::topology::file::FileStore;
use crate::topology::store::Store;
use crate::vstream::Engine;

/// They are shown from the start, so that an alert sees their first rise.
const RARE_COUNTERS: &[&str] = &[
    "shardgate_deadlocks_total",
    "shardgate_cutovers_total",
    "shardgate_idle_transactions_ended_total",
    "shardgate_log_lines_dropped_total",
    "shardgate_partial_commits_total",
    "shardgate_memory_waits_total",
    "shardgate_replays_total",
    "shardgate_reparents_total",
    "shardgate_pool_waits_total",
    "shardgate_pool_timeouts_total",
    "shardgate_auto_rebuilds_total",
    task::RESTARTS,
    task::FAILURES,
];

/// A gate that runs until this is dropped.
pub struct Running {
    pub directory: Arc<Directory>,
    pub leadership: Arc<Leadership>,
    pub gate: Arc<Gate>,
    token: Arc<ArcSwapOption<Secret>>,
    /// Of the admin port and of the gRPC port.
    certificates: [Certificate; 2],
    tasks: JoinSet<std::io::Result<()>>,
    _streams: StreamThreads,
}

struct StreamThreads(Option<Runtime>);

impl Drop for StreamThreads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub fn listen(address: SocketAddr, key: &str) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(8192)
    };
    bind().with_context(|| format!("cannot listen on {address} ({key})"))
}

pub async fn open_topology(settings: StoreSettings) -> Result<Arc<Topology>> {
    let store: Box<dyn Store> = match settings {
        StoreSettings::Folder(folder) => Box::new(
            FileStore::open(&folder)
                .with_context(|| format!("cannot open the topology in {}", folder.display()))?,
        ),
        StoreSettings::Etcd(etcd) => {
            Box::new(EtcdStore::open(etcd).await.context("cannot open the topology")?)
        }
    };
    Ok(Topology::open(store))
}

pub async fn run(config: &Config) -> Result<()> {
    let (stop, hangup) = (StopSignals::new()?, signal(SignalKind::hangup())?);
    start(config.settings()?).await?.serve(&config.path, stop, hangup).await
}

pub async fn start(settings: Settings) -> Result<Running> {
    // Every client takes a descriptor, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!(%error, limit = limit.current, "cannot raise the limit on open files");
    }
    let topology = open_topology(settings.store).await?;
    let (clients, operators, consumers) = (
        listen(settings.mysql_listen, "mysql.listen")?,
        listen(settings.admin_listen, "admin.listen")?,
        listen(settings.grpc_listen, "grpc.listen")?,
    );
    let metrics = PrometheusBuilder::new().install_recorder()?;
    for &name in RARE_COUNTERS {
        metrics::counter!(name).absolute(0);
    }
    crate::buffer::show_counters();
    for difference in declare(&topology, &settings.keyspaces).await? {
        tracing::warn!(difference, "the topology differs from the config file, and stays as it is");
    }
    presence::announce(&topology).await?;
    let directory = Directory::new(
        topology.clone(),
        Monitor::new(topology.clone(), Arc::new(settings.backend), settings.health),
    );
    let mut tasks = JoinSet::new();
    tasks.spawn(endless("topology", &topology, Topology::follow));
    tasks.spawn(endless("presence", &directory, presence::report));
    tasks.spawn(endless("store", &directory, presence::watch_store));
    tasks.spawn(endless("pace of probes", &directory.monitor, Monitor::pace_probes));
    tasks.spawn(endless("notices of health", &directory.monitor, Monitor::leave_notices));
    directory.warm_up().await;
    let runtime = Builder::new_multi_thread()
        .worker_threads(settings.gate.threads)
        .thread_name("stream")
        .thread_stack_size(8 << 20)
        .enable_all()
        .build()?;
    let engine = Engine::new(directory.clone(), runtime.handle().clone(), settings.max_streams);
    let streams = StreamThreads(Some(runtime));
    let leadership = Leadership::new(engine.clone(), settings.recovery);
    let gate = Gate::new(settings.gate, directory.clone());
    let token = Arc::new(ArcSwapOption::from_pointee(settings.admin_token));
    let certificates =
        [settings.admin_tls, settings.grpc_tls].map(|tls| Arc::new(ArcSwapOption::new(tls)));
    let [admin_tls, grpc_tls] = certificates.clone();
    let admin = Admin {
        gate: gate.clone(),
        directory: directory.clone(),
        engine: engine.clone(),
        recovery: settings.recovery,
        metrics,
        token: token.clone(),
        is_private: settings.admin_listen.ip().is_loopback(),
        sizes: Default::default(),
    };
    tasks.spawn(endless("catalog", &directory, Directory::follow));
    tasks.spawn(endless("pending tables", &directory, pending::recover_forever));
    tasks.spawn(endless("unfinished DDL", &directory, unfinished::recover_forever));
    tasks.spawn(endless("leadership", &leadership, Leadership::run));
    tracing::info!(mysql = %clients.local_addr()?, admin = %operators.local_addr()?, grpc = %consumers.local_addr()?, "listening");
    let service = grpc::Service { gate: gate.clone(), engine: engine.clone() };
    tasks.spawn_on(
        async { service.serve(consumers, grpc_tls).await.map_err(std::io::Error::other) },
        &engine.runtime,
    );
    tasks.spawn(endless("sweep", &gate, Gate::sweep_each_second));
    tasks.spawn(endless("query rules", &gate, Gate::follow_query_rules));
    tasks.spawn(endless("deadlocks", &gate, Gate::end_deadlocks));
    tasks.spawn(endless("hints", &gate, Gate::store_hints));
    tasks.spawn(endless("barrier", &gate, Gate::run_barrier));
    tasks.spawn(listener::serve(gate.clone(), clients));
    tasks.spawn(axum::serve(TlsListener::new(operators, admin_tls), admin.router()).into_future());
    Ok(Running { directory, leadership, gate, token, certificates, tasks, _streams: streams })
}

fn endless<T, F: Future<Output = ()>, W: Fn(Arc<T>) -> F>(
    name: &str,
    owner: &Arc<T>,
    work: W,
) -> impl Future<Output = std::io::Result<()>> + use<T, F, W> {
    let owner = owner.clone();
    task::supervise(name.into(), move || work(owner.clone())).map(Ok)
}

impl Running {
    /// Returns only if a part of the gate has stopped, which none should.
    pub async fn failure(&mut self) -> Result<()> {
        self.tasks.join_next().await.transpose()?.transpose()?;
        bail!("a part of the gate has stopped")
    }

    fn reload(&self, path: &Path) -> Result<()> {
        let settings = Config::read(path)?.settings()?;
        self.gate.reload(settings.gate);
        self.token.store(settings.admin_token.map(Arc::new));
        for (port, tls) in self.certificates.iter().zip([settings.admin_tls, settings.grpc_tls]) {
            port.store(tls);
        }
        Ok(())
    }

    /// Serves until it is told to stop. SIGHUP reads the config file again.
    pub async fn serve(
        mut self,
        path: &Path,
        mut stop: StopSignals,
        mut hangup: Signal,
    ) -> Result<()> {
        let outcome = loop {
            tokio::select! {
                failure = self.failure() => break failure,
                () = stop.received() => break Ok(()),
                _ = hangup.recv() => match self.reload(path) {
                    Ok(()) => tracing::info!("reloaded accounts, certificates and limits"),
                    Err(error) => tracing::error!(error = format!("{error:#}"), "the config is not reloaded; nothing has changed"),
                },
            }
        };
        // A second signal cuts the wait short.
        tokio::select! { () = self.gate.drain() => {}, () = stop.received() => {} }
        self.tasks.shutdown().await;
        // Giving up the lease lets another gate become the controller at once.
        self.directory.topology.close().await;
        outcome
    }
}

/// SIGINT and SIGTERM, caught from the moment that this is made.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn new() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn received(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    }
}
