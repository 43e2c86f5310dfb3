//! Ends the prepared branches that no gate will, as the shards that decide them say. It works
//! through the control connection, so it never commits on a server that has been replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::decide::{Branch, Facts, Goal, Step, Survey, is_backed};
use super::reconciler::{ShardEnv, ShardReconciler};
use crate::backend::decisions::SILENCE;
use crate::health::probe::Mode;
use crate::topology::names::TabletAlias;
use crate::xa::Xid;

/// How long the deciding shards may keep a pass waiting.
pub const VERDICT_LIMIT: Duration = Duration::from_secs(2);
const VERDICTS_AT_ONCE: usize = 32;

#[derive(Debug, Default)]
pub struct Resolver {
    /// The branches that were there when the primary began to answer, and when that was. If it had
    /// restarted, other connections have their owners' numbers by now.
    inherited: Option<(Instant, BTreeSet<Xid>)>,
    /// Those that are due and have no verdict, with why.
    pub in_doubt: BTreeMap<Xid, String>,
}

impl Resolver {
    /// For work that closes a primary, which then stays closed until it has no branch.
    pub fn check_none_in_doubt(&self) -> Result<()> {
        ensure!(
            self.in_doubt.is_empty(),
            "it has a transaction in doubt; see `shardgate transactions list`"
        );
        Ok(())
    }

    /// The branches that are no longer their gates' to end.
    fn due(&mut self, now: Instant, primary: &Facts, is_back: bool) -> Vec<Xid> {
        if is_back {
            self.inherited = Some((now, primary.prepared.iter().map(|own| own.xid).collect()));
        }
        let is_due = |branch: &&Branch| {
            let has_outlived = |(since, xids): &(Instant, BTreeSet<Xid>)| {
                now - *since >= SILENCE && xids.contains(&branch.xid)
            };
            branch.is_abandoned
                || primary.seen.mode != Mode::Writable
                || self.inherited.as_ref().is_some_and(has_outlived)
        };
        primary.prepared.iter().filter(is_due).map(|branch| branch.xid).collect()
    }
}

impl<S: ShardEnv> ShardReconciler<S> {
    /// The steps for the primary that end its branches, as far as their verdicts can be had.
    pub(super) async fn resolve(
        &mut self,
        goal: &Goal,
        survey: &Survey,
        is_back: bool,
    ) -> Vec<Step> {
        let Some((alias, address)) = goal.primary().filter(|_| !goal.watch_only) else {
            return Vec::new();
        };
        let Some(primary) = survey.get(alias) else { return Vec::new() };
        let due = self.resolver.due(Instant::now(), primary, is_back);
        let can_commit = primary.seen.mode != Mode::SuperReadOnly
            && !self.is_in_doubt
            && is_backed(goal, address, primary, survey);
        if !can_commit {
            self.resolver.in_doubt.retain(|xid, _| due.contains(xid));
            return Vec::new();
        }
        let steps = self.fetch_verdicts(due).await;
        if primary.seen.mode != goal.mode && !self.resolver.in_doubt.is_empty() {
            let reason = "it stays closed while a transaction is in doubt; see `shardgate transactions list`";
            self.reasons.insert(alias.clone(), reason.into());
        }
        steps
    }

    async fn fetch_verdicts(&mut self, due: Vec<Xid>) -> Vec<Step> {
        let deadline = Instant::now() + VERDICT_LIMIT;
        let env = &self.env;
        let mut asking = Vec::new();
        for xid in due {
            asking.push(
                async move { (xid, timeout_at(deadline, env.verdict(xid.transaction)).await) },
            );
        }
        let answers: Vec<_> =
            stream::iter(asking).buffer_unordered(VERDICTS_AT_ONCE).collect().await;
        let mut steps = Vec::new();
        self.resolver.in_doubt.clear();
        for (xid, answer) in answers {
            let reason = match answer {
                Ok(Ok(verdict)) => {
                    steps.push(Step::Resolve(xid, verdict));
                    continue;
                }
                Ok(Err(error)) => format!("{error:#}"),
                Err(_) => "the deciding shard does not answer".into(),
            };
            self.resolver.in_doubt.insert(xid, reason);
        }
        steps
    }

    /// Leaves a read-only primary with no branch, so that it has all the rows that it ever will.
    pub async fn resolve_all(&mut self, primary: &TabletAlias) -> Result<()> {
        self.apply(primary, Step::EndBranchSessions).await?;
        loop {
            let Facts { prepared, hides_branches, .. } = self.facts(primary).await?;
            ensure!(
                !(hides_branches && self.env.goal()?.record.takes_xa),
                "{primary} does not list its prepared transactions; see `shardgate doctor`"
            );
            if prepared.is_empty() {
                return Ok(());
            }
            let steps = self.fetch_verdicts(prepared.iter().map(|own| own.xid).collect()).await;
            if let Some(reason) =
                self.resolver.in_doubt.values().next().filter(|_| steps.is_empty())
            {
                bail!("{primary} has a transaction in doubt ({reason})");
            }
            for step in steps {
                self.apply(primary, step).await?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::xa::{ShardTag, TransactionId};

    #[test]
    fn a_live_gate_keeps_its_branch_only_on_the_open_server_where_it_prepared_it() {
        let transaction = TransactionId::new(0, ShardTag(0), 0, 0);
        let primary = |mode, owners: &[u32]| {
            let branch =
                |&owner| Branch { xid: Xid { transaction, owner }, is_abandoned: owner == 0 };
            let mut facts =
                Facts { prepared: owners.iter().map(branch).collect(), ..Facts::default() };
            facts.seen.mode = mode;
            facts
        };
        let start = Instant::now();
        let mut resolver = Resolver::default();
        let mut due = |after, facts: Facts, is_back| {
            Vec::from_iter(resolver.due(start + after, &facts, is_back).iter().map(|xid| xid.owner))
        };
        assert_eq!(due(Duration::ZERO, primary(Mode::Writable, &[0, 1]), true), [0]);
        assert_eq!(due(SILENCE, primary(Mode::Writable, &[1, 2]), false), [1]);
        assert_eq!(due(SILENCE, primary(Mode::ReadOnly, &[2]), false), [2]);
    }
}
