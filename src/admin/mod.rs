//! The admin port: status, metrics and commands over HTTP. Nothing changes without the token.

mod access;
pub mod events;
mod help;
pub mod load;
pub mod problems;
mod sizes;
pub mod status;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use metrics_exporter_prometheus::PrometheusHandle;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use self::load::Load;
use self::sizes::SizeReader;
use self::status::Status;
use crate::advice;
use crate::backend::access::Secret;
use crate::catalog::Directory;
use crate::control::Recovery;
use crate::control::backup::Backup;
use crate::control::queue;
use crate::gate::Gate;
use crate::gate::processes::Viewer;
use crate::health::pace::Pace;
use crate::health::shard::Shard;
use crate::net::listener::TlsListener;
use crate::net::transport::Transport;
use crate::routing::vschema::VSchema;
use crate::schema::vschema;
use crate::topology::live::{GATES, Presence};
use crate::vstream::{self, Engine};
use crate::workflow::WorkflowContext;

const MAX_BODY_BYTES: usize = 16 << 20;

pub struct Admin {
    pub gate: Arc<Gate>,
    pub directory: Arc<Directory>,
    pub engine: Arc<Engine>,
    pub recovery: Recovery,
    pub metrics: PrometheusHandle,
    pub token: Arc<ArcSwapOption<Secret>>,
    /// Whether it listens on loopback alone.
    pub is_private: bool,
    pub sizes: SizeReader,
}

struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

type Answer<T = Value> = Result<Json<T>, Refusal>;

impl Admin {
    pub fn router(self) -> Router {
        let admin = Arc::new(self);
        Router::new()
            .route("/", asset("text/html; charset=utf-8", include_str!("page/index.html")))
            .route("/page.css", asset("text/css", include_str!("page/page.css")))
            .route("/page.js", asset("text/javascript", include_str!("page/page.js")))
            .route("/parts.js", asset("text/javascript", include_str!("page/parts.js")))
            .route("/load.js", asset("text/javascript", include_str!("page/load.js")))
            .route("/shards.js", asset("text/javascript", include_str!("page/shards.js")))
            .route("/api/activity", get(activity))
            .route("/api/processes", get(processes))
            .route("/api/load", get(load))
            .route(access::HOT_KEYS, get(hot_keys))
            .route("/metrics", get(metrics))
            .route("/api/status", get(status))
            .route("/api/vschema/{keyspace}", get(show_vschema).put(apply_vschema))
            .route("/api/commands/{name}", post(command))
            .route("/api/plan/{keyspace}", post(plan))
            .route("/api/topology", get(export))
            .route("/api/stream", post(stream))
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .layer(axum::middleware::from_fn_with_state(admin.clone(), access::check))
            .route("/healthz", get("alive\n"))
            .route("/readyz", get(ready))
            .with_state(admin)
    }
}

impl axum::serve::Listener for TlsListener {
    type Io = Transport;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Transport, SocketAddr) {
        self.next().await
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

/// A part of the status page. It loads nothing from elsewhere, and runs no script but its own.
fn asset(kind: &'static str, body: &'static str) -> MethodRouter<Arc<Admin>> {
    let policy = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'";
    get(async move || {
        ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, policy)], body)
    })
}

/// One shard's outage does not count: every gate shares it, and the other shards need a gate.
async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    let view = admin.directory.view();
    let shards = Vec::from_iter(view.keyspaces.values().flat_map(|own| own.shards.values()));
    let is_silent = |shard: &&Arc<Shard>| shard.states().iter().all(|tablet| tablet.seen.is_none());
    // What is known of a resting shard is old, so it is probed when no other answers.
    let mut probed = shards.iter().filter(|shard| shard.pace() != Pace::Resting).peekable();
    if probed.peek().is_some() && probed.all(is_silent) {
        shards.iter().for_each(|shard| shard.attend());
    }
    let is_blind = !shards.is_empty() && shards.iter().all(is_silent);
    match () {
        () if admin.gate.is_draining() => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        () if is_blind => (StatusCode::SERVICE_UNAVAILABLE, "no tablet answers\n"),
        () => (StatusCode::OK, "ready\n"),
    }
}

async fn activity(State(admin): State<Arc<Admin>>) -> Json<Value> {
    let (gate, seconds) = (&admin.gate, admin.gate.history.lock().clone());
    Json(
        json!({ "clients": gate.clients(), "seconds": seconds, "shapes": gate.shapes.costliest(10), "events": events::recent() }),
    )
}

/// With `?running`, only the clients that have a statement or a transaction under way.
async fn processes(State(admin): State<Arc<Admin>>, uri: Uri) -> Json<Value> {
    let mut processes = admin.gate.processes(Viewer::Operator).await;
    if uri.query() == Some("running") {
        processes.retain(|process| process.is_running || process.in_transaction);
    }
    Json(json!({ "gate": admin.directory.topology.gate(), "processes": processes }))
}

async fn load(State(admin): State<Arc<Admin>>) -> Json<Load> {
    let (sizes, topology) = (admin.sizes.read(&admin.directory).await, &admin.directory.topology);
    let gates = topology.peek_all::<Presence>(GATES).len();
    Json(Load::gather(&admin.gate, &admin.directory.view(), &sizes, (topology.gate(), gates)))
}

async fn hot_keys(State(admin): State<Arc<Admin>>) -> Json<Value> {
    let hot_keys = admin.gate.hot_keys.report(&admin.directory.view());
    Json(json!({ "gate": admin.directory.topology.gate(), "hot_keys": hot_keys }))
}

/// Runs a change on a task of its own, so that a client that hangs up cannot stop it half way.
async fn finish(change: impl Future<Output = anyhow::Result<String>> + Send + 'static) -> Answer {
    match tokio::spawn(change).await.unwrap_or_else(|error| Err(error.into())) {
        Ok(message) => Ok(Json(json!({ "message": message }))),
        Err(error) => Err(Refusal(StatusCode::CONFLICT, format!("{error:#}"))),
    }
}

async fn metrics(State(admin): State<Arc<Admin>>) -> String {
    let sizes = admin.sizes.read(&admin.directory).await;
    let shards = load::metrics(&admin.directory.view(), &sizes);
    let gauges = Status::gather(&admin.engine, admin.recovery).gauges();
    metrics::gauge!("shardgate_client_connections").set(admin.gate.clients() as f64);
    metrics::gauge!("shardgate_stream_binlog_readers").set(admin.engine.readers() as f64);
    help::described(&(admin.metrics.render() + &gauges + &admin.gate.metrics() + "\n" + &shards))
}

async fn status(State(admin): State<Arc<Admin>>) -> Json<Status> {
    Json(Status::gather(&admin.engine, admin.recovery))
}

async fn export(State(admin): State<Arc<Admin>>) -> Answer<Backup> {
    let backup = Backup::of(&admin.directory.topology);
    backup.map(Json).map_err(|error| Refusal(StatusCode::CONFLICT, error.to_string()))
}

async fn show_vschema(
    State(admin): State<Arc<Admin>>,
    Path(keyspace): Path<String>,
) -> Answer<Arc<VSchema>> {
    let found = admin
        .directory
        .topology
        .snapshot()
        .keyspaces
        .get(&keyspace)
        .map(|record| Json(record.vschema.clone()));
    found
        .ok_or_else(|| Refusal(StatusCode::NOT_FOUND, format!("there is no keyspace `{keyspace}`")))
}

async fn apply_vschema(
    State(admin): State<Arc<Admin>>,
    Path(keyspace): Path<String>,
    file: Bytes,
) -> Answer {
    finish(async move { vschema::apply(&admin.directory, &keyspace, &file).await }).await
}

/// The body is a VSchema to judge, or nothing.
async fn plan(
    State(admin): State<Arc<Admin>>,
    Path(keyspace): Path<String>,
    uri: Uri,
    file: Bytes,
) -> Answer<advice::Report> {
    let (engine, term) = (admin.engine.clone(), admin.directory.topology.clone());
    let work = async move {
        let shards = uri.query().map(|own| own.strip_prefix("shards=")?.parse().ok());
        let shards = shards.map(|own| own.context("the only option is shards=N")).transpose()?;
        let given = (!file.is_empty())
            .then(|| VSchema::parse(&file))
            .transpose()
            .map_err(anyhow::Error::msg)?;
        advice::plan(&WorkflowContext::new(engine, term, &keyspace), given, shards).await
    };
    let task = AbortOnDropHandle::new(admin.engine.runtime.spawn(work));
    let report = task.await.unwrap_or_else(|error| Err(error.into()));
    report.map(Json).map_err(|error| Refusal(StatusCode::CONFLICT, format!("{error:#}")))
}

async fn command(State(admin): State<Arc<Admin>>, Path(name): Path<String>, body: Bytes) -> Answer {
    let command = serde_json::from_slice(&body)
        .and_then(|arguments: Value| serde_json::from_value(json!({ name: arguments })));
    let command = command.map_err(|error| Refusal(StatusCode::BAD_REQUEST, error.to_string()))?;
    finish(async move { queue::submit(&admin.directory, &command).await }).await
}

async fn stream(State(admin): State<Arc<Admin>>, body: Bytes) -> Result<Body, Refusal> {
    let arguments = serde_json::from_slice(&body)
        .map_err(|error| Refusal(StatusCode::BAD_REQUEST, error.to_string()))?;
    let mut lines = vstream::json::open(&admin.engine, arguments)
        .map_err(|error| Refusal(StatusCode::CONFLICT, error.message))?;
    let pieces = futures_util::stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|piece| piece.map(anyhow::Ok))
    });
    Ok(Body::from_stream(pieces))
}
