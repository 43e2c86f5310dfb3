//! The admin port: status, metrics and commands over HTTP. Nothing changes without the token.

pub mod status;

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use metrics_exporter_prometheus::PrometheusHandle;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use self::status::Status;
use crate::backend::access::Secret;
use crate::control::backup::Backup;
use crate::control::office::Office;
use crate::control::vschema;
use crate::gate::Gate;
use crate::gate::directory::Directory;
use crate::routing::vschema::VSchema;
use crate::vstream::{self, Engine};

const MAX_BODY_BYTES: usize = 16 << 20;

pub struct Admin {
    pub gate: Arc<Gate>,
    pub directory: Arc<Directory>,
    pub office: Arc<Office>,
    pub engine: Arc<Engine>,
    pub metrics: PrometheusHandle,
    pub token: Option<Secret>,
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
        Router::new()
            .route("/metrics", get(metrics))
            .route("/api/status", get(status))
            .route("/api/vschema/{keyspace}", get(show_vschema).put(apply_vschema))
            .route("/api/commands/{name}", post(command))
            .route("/api/topology", get(export))
            .route("/api/stream", post(stream))
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .with_state(Arc::new(self))
    }

    fn authorize(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(token) = &self.token else {
            return Err(Refusal(
                StatusCode::FORBIDDEN,
                "this gate takes no changes: its config has no admin.token".into(),
            ));
        };
        let given = headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        match given.is_some_and(|given| given.ct_eq(token.0.as_bytes()).into()) {
            true => Ok(()),
            false => Err(Refusal(
                StatusCode::UNAUTHORIZED,
                "the token is missing or wrong: send the gate's admin.token as `Authorization: Bearer`".into(),
            )),
        }
    }
}

/// Runs a change on a task of its own, so that a client that hangs up cannot stop it half way.
async fn finish(change: impl Future<Output = anyhow::Result<String>> + Send + 'static) -> Answer {
    match tokio::spawn(change).await.unwrap_or_else(|error| Err(error.into())) {
        Ok(message) => Ok(Json(json!({ "message": message }))),
        Err(error) => Err(Refusal(StatusCode::CONFLICT, format!("{error:#}"))),
    }
}

async fn metrics(State(admin): State<Arc<Admin>>) -> String {
    Status::gather(&admin.engine).set_gauges();
    metrics::gauge!("shardgate_client_connections").set(admin.gate.clients() as f64);
    metrics::gauge!("shardgate_stream_binlog_readers").set(admin.engine.readers() as f64);
    admin.metrics.render()
}

async fn status(State(admin): State<Arc<Admin>>) -> Json<Status> {
    Json(Status::gather(&admin.engine))
}

async fn export(State(admin): State<Arc<Admin>>) -> Json<Backup> {
    Json(Backup::of(&admin.directory.topology))
}

async fn show_vschema(
    State(admin): State<Arc<Admin>>,
    Path(keyspace): Path<String>,
) -> Answer<VSchema> {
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
    headers: HeaderMap,
    file: Bytes,
) -> Answer {
    admin.authorize(&headers)?;
    finish(async move { vschema::apply(&admin.directory, &keyspace, &file).await }).await
}

async fn command(
    State(admin): State<Arc<Admin>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Answer {
    admin.authorize(&headers)?;
    let command = serde_json::from_slice(&body)
        .and_then(|arguments: Value| serde_json::from_value(json!({ name: arguments })));
    let command = command.map_err(|error| Refusal(StatusCode::BAD_REQUEST, error.to_string()))?;
    finish(async move { admin.office.execute(&command).await }).await
}

async fn stream(
    State(admin): State<Arc<Admin>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Body, Refusal> {
    admin.authorize(&headers)?;
    let arguments = serde_json::from_slice(&body)
        .map_err(|error| Refusal(StatusCode::BAD_REQUEST, error.to_string()))?;
    let mut lines = vstream::json::open(&admin.engine, arguments)
        .map_err(|error| Refusal(StatusCode::CONFLICT, error.message))?;
    let pieces = futures_util::stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|piece| piece.map(anyhow::Ok))
    });
    Ok(Body::from_stream(pieces))
}
