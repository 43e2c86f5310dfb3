//! How a command reaches the controller from any gate: through the store, so that gates need no
//! way to reach each other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::Controller;
use super::arguments::Command;
use crate::catalog::Directory;
use crate::task::{self, FailureLog, log_failure};
use crate::topology::live::{CONTROLLER, RETRY};
use crate::topology::records::Record;

const REQUESTS: &str = "live/requests/";
/// How long a command waits while there is no controller or no store.
const PATIENCE: Duration = Duration::from_secs(30);
const CUT_SHORT: &str = "the controller was lost during the command; the next one finishes or undoes its work; see `shardgate status`";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Waiting(serde_json::Value),
    Started,
    Done(Result<String, String>),
}

impl Record for Request {}

/// Has the controller carry out a command, and returns what to tell the operator.
pub async fn submit(directory: &Directory, command: &Command) -> Result<String> {
    let topology = &directory.topology;
    let (key, mut changes) =
        (format!("{REQUESTS}{:016x}", rand::random::<u64>()), topology.changes());
    topology.publish(&key, Some(Request::Waiting(serde_json::to_value(command)?))).await?;
    let mut attended = Instant::now();
    while matches!(topology.peek(&key), Some(Request::Waiting(_) | Request::Started))
        && attended.elapsed() < PATIENCE
    {
        if topology.is_reachable() && topology.version(CONTROLLER).is_some() {
            attended = Instant::now();
        }
        timeout(RETRY, changes.changed()).await.ok();
    }
    let known = topology.peek(&key);
    let last = topology.edit(&key, |request| Ok(request.take())).await;
    log_failure("read the topology", directory.catch_up().await);
    match (known, last) {
        (Some(Request::Done(outcome)), _) | (_, Ok(Some(Request::Done(outcome)))) => {
            outcome.map_err(Error::msg)
        }
        (_, Ok(Some(Request::Waiting(_)))) => {
            bail!("no gate is the controller; nothing was done")
        }
        (_, Err(error)) => {
            Err(error.context("the command's outcome is unknown; see `shardgate status`"))
        }
        _ => bail!(CUT_SHORT),
    }
}

impl Controller {
    pub(super) async fn take_requests(self: Arc<Self>) {
        let (mut changes, mut tasks) = (self.term.changes(), JoinSet::new());
        let mut running = BTreeMap::new();
        loop {
            while let Some(ended) = tasks.try_join_next_with_id() {
                let ended = ended.map(|(id, ())| id).unwrap_or_else(|error| {
                    // The task that takes its place tells the operator.
                    metrics::counter!(task::RESTARTS).increment(1);
                    tracing::error!(%error, "a command has panicked");
                    error.id()
                });
                running.retain(|_, task| *task != ended);
            }
            for (name, request) in self.term.peek_all(REQUESTS) {
                if !matches!(request, Request::Done(_)) {
                    let key = format!("{REQUESTS}{name}");
                    running
                        .entry(name)
                        .or_insert_with(|| tasks.spawn(self.clone().answer(key)).id());
                }
            }
            timeout(RETRY, changes.changed()).await.ok();
        }
    }

    async fn answer(self: Arc<Self>, key: String) {
        let advance = |to: Request| {
            move |request: &mut Option<Request>| {
                let open = request.as_mut().filter(|request| !matches!(request, Request::Done(_)));
                Ok(open.map(|request| std::mem::replace(request, to.clone())))
            }
        };
        let mut failures = FailureLog::default();
        let started = self.term.edit(&key, advance(Request::Started)).await;
        let outcome = match failures.check("start a command", started).flatten() {
            Some(Request::Waiting(command)) => match serde_json::from_value(command) {
                Ok(command) => self.execute(command).await.map_err(|error| format!("{error:#}")),
                Err(error) => Err(format!("the controller is of another version: {error}")),
            },
            Some(_) => Err(CUT_SHORT.into()),
            None => return,
        };
        let finish = || self.term.edit(&key, advance(Request::Done(outcome.clone())));
        while failures.check("answer a command", finish().await).is_none() {
            sleep(RETRY).await;
        }
    }
}
