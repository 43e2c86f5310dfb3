//! When one shard holds its requests. Pure: time is an argument.
//! There is no cool-down, and nothing here knows of any other shard.

use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// How long one request may wait.
    pub request_timeout: Duration,
    /// How long an outage is sat out before requests fail at once.
    pub max_outage: Duration,
    pub max_requests: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Reparent,
    PrimaryDown,
    Cutover,
}

impl Cause {
    pub const ALL: [Self; 3] = [Self::Reparent, Self::PrimaryDown, Self::Cutover];

    pub fn label(self) -> &'static str {
        match self {
            Self::Reparent => "reparent",
            Self::PrimaryDown => "primary_down",
            Self::Cutover => "cutover",
        }
    }
}

/// Why a request stopped waiting, or never could.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Released,
    RequestTimeout,
    OutageTooLong,
    ShardFull,
    BudgetFull,
    ClientGone,
}

impl End {
    pub const ALL: [Self; 6] = [
        Self::Released,
        Self::RequestTimeout,
        Self::OutageTooLong,
        Self::ShardFull,
        Self::BudgetFull,
        Self::ClientGone,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::Released => "released",
            Self::RequestTimeout => "request_timeout",
            Self::OutageTooLong => "max_outage",
            Self::ShardFull => "max_requests",
            Self::BudgetFull => "max_bytes",
            Self::ClientGone => "client_gone",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Began(Cause),
    /// The shard takes writes again, or its outage has gone on too long to hold for.
    Ended(Cause, End),
}

#[derive(Debug, Clone, Copy)]
struct Outage {
    cause: Cause,
    gives_up: Instant,
    reported: bool,
}

/// What a shard's buffer does with requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Open,
    /// There is an outage, and requests wait for its end.
    Holding,
    /// The outage has outlasted [`Limits::max_outage`], and requests fail at once.
    Failing,
    /// The outage is over, and the requests that waited are leaving.
    Draining,
}

impl State {
    pub fn label(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Holding => "holding",
            Self::Failing => "failing",
            Self::Draining => "draining",
        }
    }
}

#[derive(Debug)]
pub struct Machine {
    limits: Limits,
    outage: Option<Outage>,
    waiting: usize,
}

impl Machine {
    pub fn new(limits: Limits) -> Self {
        Self { limits, outage: None, waiting: 0 }
    }

    pub fn cause(&self) -> Option<Cause> {
        self.outage.map(|outage| outage.cause)
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn state(&self, now: Instant) -> State {
        match self.outage {
            Some(outage) if now < outage.gives_up => State::Holding,
            Some(_) => State::Failing,
            None if self.waiting > 0 => State::Draining,
            None => State::Open,
        }
    }

    /// Takes the shard's condition. An outage keeps the cause that it began with.
    pub fn handle_condition(&mut self, now: Instant, cause: Option<Cause>) -> Option<Event> {
        match (&mut self.outage, cause) {
            (None, Some(cause)) => {
                self.outage =
                    Some(Outage { cause, gives_up: now + self.limits.max_outage, reported: false });
                Some(Event::Began(cause))
            }
            (Some(outage), Some(_)) if now >= outage.gives_up && !outage.reported => {
                outage.reported = true;
                Some(Event::Ended(outage.cause, End::OutageTooLong))
            }
            (Some(_), None) => {
                self.outage.take().map(|outage| Event::Ended(outage.cause, End::Released))
            }
            _ => None,
        }
    }

    /// Takes a slot, which [`Self::leave`] gives back.
    pub fn enter(&mut self) -> Result<(), End> {
        if self.waiting >= self.limits.max_requests {
            return Err(End::ShardFull);
        }
        self.waiting += 1;
        Ok(())
    }

    pub fn leave(&mut self) {
        self.waiting -= 1;
    }

    /// Until when a request that was first held at `since` waits on, or why it waits no more.
    pub fn poll_request(&self, now: Instant, since: Instant) -> Result<Instant, End> {
        let (outage, own) =
            (self.outage.ok_or(End::Released)?, since + self.limits.request_timeout);
        match () {
            () if now >= outage.gives_up => Err(End::OutageTooLong),
            () if now >= own => Err(End::RequestTimeout),
            () => Ok(own.min(outage.gives_up)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_fails_fast_after_a_long_outage_and_arms_again_at_once() {
        let (start, down) = (Instant::now(), Some(Cause::PrimaryDown));
        let at = |seconds| start + Duration::from_secs(seconds);
        let limits = Limits {
            request_timeout: Duration::from_secs(10),
            max_outage: Duration::from_secs(20),
            max_requests: 1,
        };
        let mut machine = Machine::new(limits);
        assert_eq!(machine.handle_condition(at(0), down), Some(Event::Began(Cause::PrimaryDown)));
        assert_eq!((machine.enter(), machine.enter()), (Ok(()), Err(End::ShardFull)));
        assert_eq!(machine.poll_request(at(1), at(1)), Ok(at(11)));
        assert_eq!(machine.poll_request(at(11), at(1)), Err(End::RequestTimeout));
        assert_eq!(machine.poll_request(at(15), at(15)), Ok(at(20)));
        assert_eq!(machine.poll_request(at(20), at(20)), Err(End::OutageTooLong));
        assert_eq!(
            machine.handle_condition(at(20), down),
            Some(Event::Ended(Cause::PrimaryDown, End::OutageTooLong))
        );
        assert_eq!(
            (machine.handle_condition(at(21), down), machine.state(at(21))),
            (None, State::Failing)
        );

        machine.handle_condition(at(30), None);
        assert_eq!(
            (machine.poll_request(at(30), at(1)), machine.state(at(30))),
            (Err(End::Released), State::Draining)
        );
        machine.leave();
        machine.handle_condition(at(30), Some(Cause::Reparent));
        machine.handle_condition(at(31), down);
        assert_eq!(
            (machine.cause(), machine.poll_request(at(31), at(31))),
            (Some(Cause::Reparent), Ok(at(41)))
        );
    }
}
