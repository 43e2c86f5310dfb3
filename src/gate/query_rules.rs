//! The query rules that are in force, and what they make of a statement.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Gate;
use crate::clock;
use crate::sql::redact::shape_hash;
use crate::sql::text::Text;
use crate::topology::Topology;
use crate::topology::query_rule::{Action, QueryRule};
use crate::wire::error::{Code, ServerError};

/// How soon it notices that a rule has run out.
const INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Enforced {
    rule: QueryRule,
    /// For a cap.
    permits: Arc<Semaphore>,
}

impl Enforced {
    fn new(rule: QueryRule) -> Arc<Self> {
        let most = if let Action::MaxConcurrent(most) = rule.action { most as usize } else { 0 };
        let own = Self { rule, permits: Arc::new(Semaphore::new(most)) };
        own.hits().increment(0);
        Arc::new(own)
    }

    fn hits(&self) -> metrics::Counter {
        let QueryRule { keyspace, .. } = &self.rule;
        metrics::counter!("shardgate_rule_refusals_total", "keyspace" => keyspace.clone())
    }

    /// Counts a statement that it has refused or stopped, and gives the error.
    pub fn refusal(&self) -> ServerError {
        self.hits().increment(1);
        let rule = format!("rule `{}` of keyspace `{}`", self.rule.name, self.rule.keyspace);
        match self.rule.action {
            Action::Block => Code::GENERAL.with(format!("{rule} blocks statements of this shape; the statement was not sent")),
            Action::MaxConcurrent(most) => Code::GENERAL.with(format!(
                "{rule} lets {most} statements of this shape run at once; the statement was not sent"
            )),
            Action::Timeout(limit) => Code::INTERRUPTED.with(format!(
                "Query execution was interrupted: it took longer than the {limit:?} that {rule} allows"
            )),
        }
    }
}

/// A statement's leave to run.
#[derive(Debug, Default)]
pub struct Admission {
    _permits: Vec<OwnedSemaphorePermit>,
    /// The shortest that any rule gives it.
    pub timeout: Option<(Duration, Arc<Enforced>)>,
}

#[derive(Default)]
pub struct QueryRules {
    /// All that a statement looks at while there is no rule.
    has_any: AtomicBool,
    all: ArcSwap<Vec<Arc<Enforced>>>,
}

impl QueryRules {
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    /// A rule that is as it was keeps its count of running statements.
    pub(super) fn follow(&self, topology: &Topology) {
        let (known, now) = (self.all.load(), clock::epoch_seconds());
        let keep = |rule: QueryRule| {
            known
                .iter()
                .find(|own| own.rule == rule)
                .cloned()
                .unwrap_or_else(|| Enforced::new(rule))
        };
        let all = Vec::from_iter(
            topology.query_rules().into_iter().filter(|rule| rule.is_in_force(now)).map(keep),
        );
        let has_any = !all.is_empty();
        self.all.store(all.into());
        self.has_any.store(has_any, Ordering::Release);
    }

    /// A keyspace's rules hold where it is selected, and where the statement names it.
    pub fn admit(
        &self,
        text: &Text<'_>,
        selected: Option<&str>,
        user: &str,
    ) -> Result<Admission, ServerError> {
        let (hash, mut admission) = (shape_hash(text).to_be_bytes(), Admission::default());
        for own in self.all.load().iter().filter(|own| own.rule.shape_hash == hash) {
            let QueryRule { keyspace, account, action, .. } = &own.rule;
            let is_in_keyspace = selected == Some(keyspace)
                || text.possible_objects().any(|object| object.database.as_ref() == Some(keyspace));
            if !is_in_keyspace || account.as_ref().is_some_and(|account| account != user) {
                continue;
            }
            match *action {
                Action::Block => return Err(own.refusal()),
                Action::MaxConcurrent(_) => {
                    admission
                        ._permits
                        .push(own.permits.clone().try_acquire_owned().map_err(|_| own.refusal())?);
                }
                Action::Timeout(limit)
                    if admission.timeout.as_ref().is_none_or(|(least, _)| limit < *least) =>
                {
                    admission.timeout = Some((limit, own.clone()));
                }
                Action::Timeout(_) => {}
            }
        }
        Ok(admission)
    }
}

impl Gate {
    pub async fn follow_query_rules(self: Arc<Self>) {
        let mut changes = self.directory.topology.changes();
        loop {
            self.query_rules.follow(&self.directory.topology);
            tokio::time::timeout(INTERVAL, changes.changed()).await.ok();
        }
    }
}
