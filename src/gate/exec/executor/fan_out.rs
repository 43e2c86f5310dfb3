//! Runs the parts of a statement on several shards, and relays their replies. For rows that the gate
//! reads itself, see [`super::streams`].

use std::sync::Arc;

use super::Executor;
use super::exchange::InFlight;
use crate::backend::failure::Failure;
use crate::gate::client::ExecResult;
use crate::gate::conns::FailedTablets;
use crate::gate::exec::relay::RowWindow;
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::sql::splice::Outbound;

pub type Part<'a> = (&'a Arc<Shard>, &'a Outbound<'a>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// A part starts when the one before has ended, so that all clients take locks in one order.
    InTurn,
    /// All are sent before the first reply is read.
    AtOnce,
}

/// What the failure of one part means for the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Stop,
    Continue,
    /// They go on, and a shard whose primary is away fails at once.
    PassOver,
}

impl Executor<'_> {
    /// Returns the outcome of each part that has one, by its number, in the order in which they
    /// ended. Their rows go to the client end to end. It undoes nothing: see [`Self::atomically`].
    pub async fn fan_out(
        &mut self,
        request: &Request<'_>,
        parts: &[Part<'_>],
        (order, on_failure): (Order, OnFailure),
        rows: &mut RowWindow,
    ) -> Result<Vec<(usize, ExecResult)>, Failure> {
        let shards: Vec<&Arc<Shard>> = parts.iter().map(|(shard, _)| *shard).collect();
        let mut outcomes = Vec::new();
        let has_stopped = |outcomes: &[(usize, ExecResult)]| {
            on_failure == OnFailure::Stop && matches!(outcomes.last(), Some((_, Err(_))))
        };
        let mut in_turn = Vec::new();
        if order == Order::InTurn {
            self.wait_for_primaries(request, &shards).await?;
            in_turn.extend(0..parts.len());
        } else {
            let conns = self.connect_all(request, &shards, on_failure).await?;
            let mut started = Vec::new();
            for (conn, (_, statement)) in conns.into_iter().zip(parts) {
                started.push(match conn {
                    Ok(id) => self.send(request, id, statement, false).await,
                    Err(failure) => Err(failure),
                });
            }
            for (number, started) in started.into_iter().enumerate() {
                match (started, has_stopped(&outcomes)) {
                    (Ok(in_flight), true) => self.abandon(in_flight, false),
                    (Ok(in_flight), false) => {
                        match self.receive_part(request, in_flight, rows).await {
                            Some(outcome) => outcomes.push((number, outcome)),
                            None => in_turn.push(number),
                        }
                    }
                    (Err(failure), false) => outcomes.push((number, Err(failure))),
                    (Err(_), true) => {}
                }
            }
            self.release_free();
        }
        for number in in_turn {
            if has_stopped(&outcomes) {
                break;
            }
            let (shard, statement) = parts[number];
            outcomes.push((number, self.on_shard(request, shard, statement, rows).await));
        }
        Ok(outcomes)
    }

    /// `None` if the part must run again.
    async fn receive_part(
        &mut self,
        request: &Request<'_>,
        in_flight: InFlight,
        rows: &mut RowWindow,
    ) -> Option<ExecResult> {
        let id = in_flight.conn;
        let checkpoint = self.checkpoint(Some(id), rows);
        let outcome = self.receive(request, in_flight, rows).await;
        let Err(failure) = outcome else { return Some(outcome) };
        let failed = &mut FailedTablets::default();
        if self.take_back(request, (id, &failure), (checkpoint, rows), 1, failed) {
            return None;
        }
        Some(Err(self.driver().abort_on_broken_conns(failure)))
    }
}
