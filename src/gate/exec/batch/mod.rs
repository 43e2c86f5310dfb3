//! Sends the point reads that several clients have for one shard as one statement, and deals its rows
//! out. MySQL spends far more on a statement than on a row. If anything is amiss, each read runs alone.

pub mod lane;
mod pace;

use std::rc::Rc;
use std::sync::Arc;

use self::lane::{Flight, Lane, Lanes, Turn};
use super::Executor;
use super::executor::Held;
use crate::backend::failure::Failure;
use crate::gate::client::{Client, ResultEnd};
use crate::gate::session::request::{Bindings, Request};
use crate::health::shard::Shard;
use crate::routing::point::{Key, PointRead};
use crate::sql::splice::Outbound;

/// A prepared statement has room for a power of two of keys, and at least so many, so that there are few.
const LEAST_SLOTS: usize = 4;

thread_local! {
    static LANES: Lanes<Key, Option<Answer>> = Lanes::default();
}

/// A client's turn. Its answer is `None` if a row of the batch may be its own, spelled otherwise.
pub type Reading = Flight<Key, Option<Answer>>;

/// The columns of a batch, and the row that one read has found, if any.
pub struct Answer {
    result: Rc<Held>,
    visible: usize,
    row: Option<usize>,
}

pub enum Read {
    Answered(Answer),
    /// The client must ask by itself, and keep the turn meanwhile.
    Alone(Option<Reading>),
}

impl Answer {
    pub fn has_row(&self) -> bool {
        self.row.is_some()
    }

    /// Writes what MySQL would have sent for the client's own statement.
    pub fn send(self, client: &mut Client) -> ResultEnd {
        let Held { definitions, format, rows, .. } = &*self.result;
        client.column_definitions(definitions.iter().take(self.visible));
        if let Some(row) = self.row.map(|at| &rows[at]) {
            client.row(|out| format.put(self.visible, |column| row.get(column), out));
        }
        ResultEnd { rows: Some(self.has_row().into()), ..ResultEnd::default() }
    }
}

/// For any statement that is about to run on one shard.
pub async fn read(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    shard: &Arc<Shard>,
) -> Result<Read, Failure> {
    let (Some(point), Some(plan)) = (&request.plan.point, request.plan.cached_as) else {
        return Ok(Read::Alone(None));
    };
    // Those that the first batch leaves in doubt get a second, in which no row means that none has one.
    for round in 0..2 {
        let Some(lane) = LANES.with(|lanes| lanes.find(exec, request, (shard, plan * 2 + round)))
        else {
            break;
        };
        if let Some(turn) = lane.enter_alone() {
            return Ok(Read::Alone(Some(turn)));
        } else if let Some(read) = Box::pin(join(exec, request, (point, shard), lane)).await? {
            return Ok(read);
        }
    }
    Ok(Read::Alone(None))
}

/// `None` if the read is left in doubt.
async fn join(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    (point, shard): (&PointRead, &Arc<Shard>),
    lane: Rc<Lane<Key, Option<Answer>>>,
) -> Result<Option<Read>, Failure> {
    let key = point.key(|constant| request.value(constant, exec.vars), exec.vars.charsets());
    let Some(key) = key.filter(|_| request.number(exec.vars, "sql_select_limit") != Some(0)) else {
        return Ok(Some(Read::Alone(None)));
    };
    let (mut turn, key) = match lane.wait(exec, key).await? {
        Turn::Leads(turn, key) => (turn, key),
        Turn::Answered(answer) => return Ok(answer.map(Read::Answered)),
        Turn::Alone => return Ok(Some(Read::Alone(None))),
    };
    // The others are taken last, so that none shares this client's wait for a pool or a failover.
    let id = exec.connect(request, shard).await?;
    let members = turn.take_members().await;
    if members.is_empty() {
        return Ok(Some(Read::Alone(Some(turn))));
    }
    let mut keys = Vec::from_iter(members.iter().map(|member| &member.question).chain([&key]));
    let (reads, mut params) = (keys.len(), Vec::new());
    let is_binary = request.bindings.is_binary();
    if is_binary {
        keys.resize(reads.next_power_of_two().max(LEAST_SLOTS), &key);
        params = point.params(&keys);
    }
    let bindings =
        if is_binary { Bindings::Binary { params: &params, cursor: None } } else { Bindings::None };
    let statement = Outbound { sql: point.statement(&keys, is_binary).into(), slots: None };
    let held =
        exec.read_whole(&Request { bindings, ..request.clone() }, id, &statement, reads).await;
    let dealer = held.and_then(|held| Dealer::new(point, held));
    turn.end_batch(exec, dealer.as_ref().map(|dealer| dealer.result.took));
    let Some(dealer) = dealer else { return Ok(Some(Read::Alone(None))) };
    for member in members {
        let answer = dealer.answer(&member.question);
        member.answer(answer);
    }
    Ok(dealer.answer(&key).map(Read::Answered))
}

struct Dealer {
    result: Rc<Held>,
    visible: usize,
    /// That of each row.
    keys: Vec<Key>,
    knows_misses: bool,
}

impl Dealer {
    /// `None` if the table is no longer as the statement was planned by.
    fn new(point: &PointRead, held: Held) -> Option<Self> {
        let visible = point.visible(&held.format)?;
        let keys = held.rows.iter().map(|row| point.key_of(&held.format, visible, row));
        let keys: Vec<Key> = keys.collect::<Option<_>>()?;
        let is_unique = keys.iter().enumerate().all(|(at, key)| !keys[..at].contains(key));
        let knows_misses = point.knows_misses() || keys.is_empty();
        is_unique.then(|| Self { result: Rc::new(held), visible, keys, knows_misses })
    }

    fn answer(&self, key: &Key) -> Option<Answer> {
        let row = self.keys.iter().position(|own| own == key);
        (row.is_some() || self.knows_misses).then(|| Answer {
            result: self.result.clone(),
            visible: self.visible,
            row,
        })
    }
}
