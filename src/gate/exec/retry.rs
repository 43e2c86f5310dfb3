//! The one rule for whether failed work is tried again. A write is repeated only if it is certain
//! to have had no effect; a read, only if the client has had none of it.

use crate::backend::failure::{Failure, FailureKind, Operation, Origin, Progress};
use crate::routing::plan::Plan;
use crate::sql::control::Verb;

/// How often a statement is sent to one shard.
const MAX_SENDS: u8 = 5;
/// How often a statement is planned, if routing keeps changing under it.
const MAX_PLANS: u8 = 4;

/// The work that would be repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// Getting a connection to a shard and making it ready. Each tablet is tried once.
    Connect,
    /// One shard's part of a statement, on another connection.
    Shard,
    /// A gather, by a safer plan.
    Gather,
    /// The client's whole statement, by a new plan. Its parts have been undone.
    Statement,
}

/// What a statement can do to the data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Reads,
    /// It writes all or nothing.
    Writes,
    /// It can fail after it has committed some work, or used up the client's file.
    WritesInSteps,
}

impl Effect {
    pub fn of(plan: &Plan) -> Self {
        match plan.verb {
            _ if plan.reads_only => Self::Reads,
            Verb::Call | Verb::Load => Self::WritesInSteps,
            _ => Self::Writes,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Attempt {
    pub work: Work,
    /// How often it has been tried, this time included.
    pub tries: u8,
    pub effect: Effect,
    pub to_primary: bool,
    /// Whether a transaction, a lock or other state from before the work hangs on its connections.
    pub has_state: bool,
    /// Whether some of the reply has left the gate.
    pub reply_started: bool,
}

pub fn should_retry(failure: &Failure, attempt: Attempt) -> bool {
    let Attempt { work, tries, effect, to_primary, has_state, reply_started } = attempt;
    if reply_started
        || failure.origin == Origin::Client
        || failure.operation == Operation::Commit
        || failure.progress == Progress::Partial
    {
        return false;
    }
    let is_lost = failure.kind == FailureKind::ConnectionLost && !has_state;
    let is_unsent = failure.progress == Progress::NotSent;
    let had_no_effect = failure.progress != Progress::OutcomeUnknown;
    match work {
        Work::Connect => is_lost && is_unsent,
        Work::Shard => {
            // A fenced server has applied nothing, and the shard's next primary will take the write.
            let is_fenced = failure.is_fenced()
                && failure.progress == Progress::Rejected
                && to_primary
                && effect != Effect::WritesInSteps
                && !has_state;
            tries < MAX_SENDS && (is_fenced || (is_lost && (is_unsent || effect == Effect::Reads)))
        }
        // Each safer plan drops an assumption, and there are only a few.
        Work::Gather => failure.kind == FailureKind::UnsafePlan && had_no_effect,
        Work::Statement => {
            let is_stale = failure.kind == FailureKind::StalePlan && had_no_effect;
            // Any other operation has had its tries shard by shard.
            let is_lost_read =
                is_lost && effect == Effect::Reads && failure.operation == Operation::Combine;
            tries < MAX_PLANS && (is_stale || is_lost_read)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::wire::error::Code;

    const WRITE: Attempt = Attempt {
        work: Work::Shard,
        tries: 1,
        effect: Effect::Writes,
        to_primary: true,
        has_state: false,
        reply_started: false,
    };
    const READ: Attempt = Attempt { effect: Effect::Reads, ..WRITE };

    #[test]
    fn each_kind_of_failure_is_retried_only_where_that_is_safe() {
        let not_sent = |kind| Failure::not_sent(kind, "shard", "cause");
        let unsent = not_sent(FailureKind::ConnectionLost);
        let lost = Failure::unanswered("shard", "cause");
        let fenced = Failure::from_tablet(Code::READ_ONLY.with(""));
        let stale = not_sent(FailureKind::StalePlan);
        let merging = lost.clone().during(Operation::Combine);
        let whole = |attempt| Attempt { work: Work::Statement, ..attempt };
        let table = [
            ("an unsent write", &unsent, WRITE, true),
            ("the same in a transaction", &unsent, Attempt { has_state: true, ..WRITE }, false),
            ("the same for the fifth time", &unsent, Attempt { tries: 5, ..WRITE }, false),
            ("a failed connect", &unsent, Attempt { work: Work::Connect, ..WRITE }, true),
            ("an unanswered write", &lost, WRITE, false),
            ("an unanswered read", &lost, READ, true),
            ("a half-delivered read", &lost, Attempt { reply_started: true, ..READ }, false),
            ("a fenced write", &fenced, WRITE, true),
            ("a fenced CALL", &fenced, Attempt { effect: Effect::WritesInSteps, ..WRITE }, false),
            ("a write to a replica", &fenced, Attempt { to_primary: false, ..WRITE }, false),
            ("a fenced commit", &fenced.clone().during(Operation::Commit), READ, false),
            ("a lost commit of a SET", &lost.clone().during(Operation::Commit), READ, false),
            ("a deadlock", &Failure::from_tablet(Code::DEADLOCK.with("")), WRITE, false),
            ("a full pool", &not_sent(FailureKind::Unavailable), READ, false),
            ("a client that has left", &Failure::client_gone(""), READ, false),
            ("a stale plan, on its shard", &stale, WRITE, false),
            ("a stale plan", &stale, whole(Attempt { has_state: true, ..WRITE }), true),
            ("half a DDL", &stale.clone().with_progress(Progress::Partial), whole(WRITE), false),
            ("a lost merge", &merging, whole(READ), true),
            ("a lost gathered write", &merging, whole(WRITE), false),
            ("a read that has had its tries", &lost, whole(READ), false),
        ];
        for (what, failure, attempt, expected) in table {
            assert_eq!(should_retry(failure, attempt), expected, "{what}");
        }
    }

    fn failure() -> impl Strategy<Value = Failure> {
        use FailureKind::*;
        use Operation::*;
        use Progress::*;
        (
            select(&[Sql, ConnectionLost, Unavailable, StalePlan, UnsafePlan, TransactionLost][..]),
            select(&[Origin::Client, Origin::Tablet, Origin::Gate][..]),
            select(&[NotSent, Rejected, Undone, OutcomeUnknown, Partial][..]),
            select(&[Connect, Statement, Combine, Commit][..]),
            select(&[Code::GENERAL, Code::READ_ONLY, Code::DEADLOCK][..]),
        )
            .prop_map(|(kind, origin, progress, operation, code)| {
                let mut failure = Failure::new(kind, code.with(""));
                failure.origin = origin;
                failure.with_progress(progress).during(operation)
            })
    }

    fn attempt() -> impl Strategy<Value = Attempt> {
        (
            select(&[Work::Connect, Work::Shard, Work::Gather, Work::Statement][..]),
            1..8u8,
            select(&[Effect::Reads, Effect::Writes, Effect::WritesInSteps][..]),
            any::<[bool; 3]>(),
        )
            .prop_map(|(work, tries, effect, [to_primary, has_state, reply_started])| {
                Attempt { work, tries, effect, to_primary, has_state, reply_started }
            })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, ..crate::proptests::seeded() })]

        #[test]
        fn nothing_that_may_have_taken_effect_is_repeated(failure in failure(), attempt in attempt()) {
            if should_retry(&failure, attempt) {
                let is_in_doubt = failure.progress == Progress::OutcomeUnknown;
                prop_assert!(!is_in_doubt || attempt.effect == Effect::Reads);
                prop_assert!(failure.progress != Progress::Partial);
                prop_assert!(failure.operation != Operation::Commit);
                prop_assert!(!attempt.reply_started);
                // Another connection would lack the state.
                prop_assert!(!attempt.has_state || matches!(attempt.work, Work::Gather | Work::Statement));
                prop_assert!(attempt.tries < MAX_SENDS || matches!(attempt.work, Work::Connect | Work::Gather));
            }
        }

        #[test]
        fn the_words_of_a_failure_decide_nothing(failure in failure(), attempt in attempt(), words in ".*") {
            let mut reworded = failure.clone().noting(&words);
            reworded.error.message = words.into();
            prop_assert_eq!(should_retry(&reworded, attempt), should_retry(&failure, attempt));
        }
    }
}
