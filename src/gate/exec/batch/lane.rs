//! Where the clients of one thread meet that ask one shard the same kind of question. While one
//! question is out the next ones queue, and then the first of those asks for them all.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::pace::Pace;
use crate::backend::failure::Failure;
use crate::backend::settings::Settings;
use crate::gate::exec::Executor;
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::topology::names::TabletType;

const MAX_READS: usize = 32;
const MAX_LANES: usize = 4096;
/// A question that is out for a whole such tick is overtaken, so that it holds nobody up.
const PATIENCE: Duration = Duration::from_millis(1);

/// All in which the questions of a lane agree. Whoever is in a lane keeps the shard and the account
/// alive, so their addresses tell them apart.
#[derive(PartialEq, Eq, Hash)]
struct LaneId {
    kind: u64,
    shard: usize,
    account: usize,
    tablet_type: TabletType,
    is_binary: bool,
    settings: Settings,
}

pub struct Lanes<Q, A>(RefCell<foldhash::HashMap<LaneId, Rc<Lane<Q, A>>>>);

impl<Q, A> Default for Lanes<Q, A> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<Q, A> Lanes<Q, A> {
    /// `None` if the request must run by itself: in a transaction, say, or after its session's own writes.
    pub fn find(
        &self,
        exec: &Executor<'_>,
        request: &Request<'_>,
        (shard, kind): (&Arc<Shard>, u64),
    ) -> Option<Rc<Lane<Q, A>>> {
        if !exec.may_batch(request, shard) {
            return None;
        }
        let id = LaneId {
            kind,
            shard: Arc::as_ptr(shard).addr(),
            account: Arc::as_ptr(&exec.caller.account).addr(),
            tablet_type: request.tablet_type,
            is_binary: request.bindings.is_binary(),
            settings: request.settings(exec.vars).clone(),
        };
        let mut lanes = self.0.borrow_mut();
        if let Some(lane) = lanes.get(&id) {
            return Some(lane.clone());
        } else if lanes.len() >= MAX_LANES {
            lanes.clear();
        }
        Some(lanes.entry(id).or_insert_with(Lane::new).clone())
    }
}

/// A client that waits. If this is dropped, it asks by itself.
pub struct Member<Q, A> {
    pub question: Q,
    turn: oneshot::Sender<Turn<Q, A>>,
}

impl<Q, A> Member<Q, A> {
    pub fn answer(self, answer: A) {
        drop(self.turn.send(Turn::Answered(answer)));
    }
}

pub enum Turn<Q, A> {
    /// The client is to ask, for itself and for those behind it.
    Leads(Flight<Q, A>, Q),
    Answered(A),
    Alone,
}

pub struct Lane<Q, A> {
    /// How many flights have begun, and whether the last is still out.
    flights: Cell<u64>,
    is_busy: Cell<bool>,
    waiting: RefCell<VecDeque<Member<Q, A>>>,
    is_watched: Cell<bool>,
    /// How many reads the flights that are out stand for.
    out: Cell<usize>,
    pace: RefCell<Pace>,
}

/// One client's turn to ask. The next begins when it is dropped.
pub struct Flight<Q, A> {
    lane: Rc<Lane<Q, A>>,
    number: u64,
    reads: usize,
    /// When it began, if that was during a pause of the batches.
    timed_from: Option<Instant>,
}

impl<Q, A> Lane<Q, A> {
    fn new() -> Rc<Self> {
        let (flights, is_busy, waiting, is_watched, out, pace) = Default::default();
        Rc::new(Self { flights, is_busy, waiting, is_watched, out, pace })
    }

    fn begin(self: &Rc<Self>, timed_from: Option<Instant>) -> Flight<Q, A> {
        self.flights.set(self.flights.get() + 1);
        self.is_busy.set(true);
        self.out.set(self.out.get() + 1);
        Flight { lane: self.clone(), number: self.flights.get(), reads: 1, timed_from }
    }

    /// The turn of a client that would gain nothing by waiting for others.
    pub fn enter_alone(self: &Rc<Self>) -> Option<Flight<Q, A>> {
        let mut pace = self.pace.borrow_mut();
        let is_crowded = pace.handle_arrival(self.out.get() + self.waiting.borrow().len());
        (pace.is_paused() || !is_crowded).then(|| self.begin(pace.is_paused().then(Instant::now)))
    }

    fn next_member(&self) -> Option<Member<Q, A>> {
        let mut waiting = self.waiting.borrow_mut();
        std::iter::from_fn(|| waiting.pop_front()).find(|member| !member.turn.is_closed())
    }

    /// Gives the turn to the first that waits.
    fn promote(self: &Rc<Self>) {
        if let Some(Member { question, turn }) = self.next_member() {
            drop(turn.send(Turn::Leads(self.begin(None), question)));
        }
    }
}

impl<Q: 'static, A: 'static> Lane<Q, A> {
    /// A client that is killed or hangs up only drops out.
    pub async fn wait(
        self: &Rc<Self>,
        exec: &mut Executor<'_>,
        question: Q,
    ) -> Result<Turn<Q, A>, Failure> {
        if !self.is_busy.get() {
            return Ok(Turn::Leads(self.begin(None), question));
        }
        let (turn, called) = oneshot::channel();
        self.waiting.borrow_mut().push_back(Member { question, turn });
        if self.waiting.borrow().len().is_multiple_of(MAX_READS) {
            self.promote();
        }
        if !self.is_watched.replace(true) {
            tokio::task::spawn_local(self.clone().watch());
        }
        exec.caller.handle.activity.lock().is_in_batch = true;
        let turn = exec.client.unless_killed(called).await?.unwrap_or(Turn::Alone);
        exec.caller.handle.activity.lock().is_in_batch = false;
        Ok(turn)
    }

    /// Overtakes the flights that are slow, for as long as clients wait.
    async fn watch(self: Rc<Self>) {
        loop {
            let flight = self.flights.get();
            tokio::time::sleep(PATIENCE).await;
            if self.flights.get() == flight {
                self.promote();
            }
            if self.waiting.borrow().is_empty() {
                return self.is_watched.set(false);
            }
        }
    }
}

impl<Q, A> Flight<Q, A> {
    /// Those that the flight is to ask for too. Each has asked before this, so no answer is stale.
    pub async fn take_members(&mut self) -> Vec<Member<Q, A>> {
        let lane = &self.lane;
        // This lets the thread read the requests that have arrived already.
        tokio::task::yield_now().await;
        let members = Vec::from_iter(std::iter::from_fn(|| lane.next_member()).take(MAX_READS - 1));
        self.reads += members.len();
        lane.out.set(lane.out.get() + members.len());
        members
    }

    /// `took` is `None` if the batch has failed.
    pub fn end_batch(self, exec: &Executor<'_>, took: Option<Duration>) {
        let reads = self.reads;
        self.lane.pace.borrow_mut().handle_batch(Instant::now(), reads, took);
        if took.is_some() {
            let counts = &mut exec.caller.handle.activity.lock().counts;
            counts.batches += 1;
            counts.batched_reads += reads as u64;
        }
    }
}

impl<Q, A> Drop for Flight<Q, A> {
    fn drop(&mut self) {
        self.lane.out.set(self.lane.out.get() - self.reads);
        if let Some(began) = self.timed_from {
            let now = Instant::now();
            self.lane.pace.borrow_mut().handle_lone_read(now, now - began);
        }
        if self.lane.flights.get() == self.number {
            self.lane.is_busy.set(false);
            self.lane.promote();
        }
    }
}
