//! Chooses a safer plan for a gather that has failed, or finds the real cause.

use crate::backend::failure::{Failure, FailureKind, Origin, Progress};
use crate::gate::exec::Executor;
use crate::gate::session::request::Request;
use crate::routing::gather::{Fallbacks, Fetch, Gather};
use crate::wire::error::{Code, ServerError};

/// What the tries of one statement have shown.
#[derive(Default)]
pub(super) struct Lessons {
    pub fallbacks: Fallbacks,
    /// What a shard has warned of, where a strict write would have failed.
    pub strict_error: Option<ServerError>,
}

/// Restates a failure if a safer plan may avoid it, or if it hides the real cause.
pub(super) async fn learn(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    failure: Failure,
    lessons: &mut Lessons,
) -> Failure {
    let fallbacks = &mut lessons.fallbacks;
    if failure.kind == FailureKind::RowsDoNotFit
        && failure.error.is(Code::DUPLICATE)
        && !fallbacks.no_unique_keys
    {
        fallbacks.no_unique_keys = true;
        return failure.with_kind(FailureKind::UnsafePlan);
    } else if failure.kind == FailureKind::RowsDoNotFit {
        return find_misfit(exec, request, gather, failure).await;
    } else if failure.kind == FailureKind::UnsafePlan || !failure.error.is(Code::LIMIT_REACHED) {
        return failure;
    } else if let Some(error) = lessons.strict_error.take() {
        return error.into();
    }
    // A misspelt function is no reason to raise a limit.
    match request.plan.calls_unknown && !request.plan.spans_keyspaces() {
        true => exec.describe(request).await.err().unwrap_or(failure),
        false => failure,
    }
}

/// Restates a fetch's failure if another plan may avoid it.
pub(super) async fn choose_fallback(
    exec: &Executor<'_>,
    request: &Request<'_>,
    fetch: &Fetch,
    failure: Failure,
    lessons: &mut Lessons,
) -> Failure {
    let fallbacks = &mut lessons.fallbacks;
    // A shard may have met this in a row that the statement would never have looked at.
    let is_about_values = failure.origin == Origin::Tablet
        && failure.progress == Progress::Rejected
        && failure.error.code.1.starts_with(b"2");
    let is_unsafe = failure.kind == FailureKind::UnsafePlan
        || is_about_values
        || failure.error.is_about_names();
    if fetch.is_rewritten && is_unsafe && failure.kind != FailureKind::RowsDoNotFit {
        fallbacks.no_rewrites = true;
        return failure.with_kind(FailureKind::UnsafePlan);
    } else if !failure.error.is_about_names() && !failure.error.is(Code::NO_SUCH_TABLE) {
        return failure;
    }
    // Without a filter, a fetch names nothing but the table's columns.
    let failure = match std::mem::replace(&mut fallbacks.no_filters, true) {
        true => shards_differ(fetch, &failure),
        false => failure.with_kind(FailureKind::UnsafePlan),
    };
    exec.unless_stale(request, [&fetch.origin[0], &fetch.origin[1]], failure).await
}

pub(super) fn shards_differ(fetch: &Fetch, cause: &Failure) -> Failure {
    let words = format!(
        "table `{}` is not on every shard as the first defines it ({}); finish the DDL on every shard",
        fetch.origin[1], cause.error
    );
    Code::GENERAL.with(words).into()
}

/// For rows that a copy did not take: their table may have changed since the statement was planned.
async fn find_misfit(
    exec: &Executor<'_>,
    request: &Request<'_>,
    gather: &Gather,
    mut failure: Failure,
) -> Failure {
    for Fetch { origin: [keyspace, table], .. } in &gather.fetches {
        failure = exec.unless_stale(request, [keyspace, table], failure).await;
        if failure.kind == FailureKind::StalePlan {
            return failure;
        }
    }
    match failure.error.is(Code::GENERAL) {
        true => {
            failure.noting("compare the shards' definitions of its tables, with `shardgate doctor`")
        }
        false => failure,
    }
}
