//! Decides who may have one of a tablet's connections. It does no I/O and reads no clock.
//!
//! A pool has `size` regular slots, for which accounts queue in turn. Three rules let work past a
//! full pool, each for a case in which waiting could last for ever:
//!
//! - A session that holds a connection elsewhere takes a slot of a reserve of the same size. Those
//!   that fill this pool may be waiting for that very connection, or for its row locks.
//! - A connection whose session waits for another tablet lends its slot to the queue.
//! - An account that has less than a quarter of the pool gets a connection at once.

use std::collections::VecDeque;

/// All rules together open at most so many times the pool's size, short of a deadlock.
const CEILING: usize = 4;

/// Tells accounts apart.
pub type AccountId = u64;

#[derive(Debug, Clone, Copy)]
pub struct Claim {
    pub account: AccountId,
    /// Whether the session holds another connection while it waits for this one.
    pub holds_others: bool,
}

/// The rule by which a connection is in use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Regular,
    Reserve,
    /// It has given up its slot, since its session waits for another tablet.
    Lent,
    /// For an account below its share, or to end a deadlock.
    Extra,
}

/// A place in the queue. Earlier ones are smaller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// `W` is the means to tell a waiter that its turn has come.
#[derive(Debug)]
struct AccountQueue<W> {
    id: AccountId,
    in_use: usize,
    /// The waiters that hold nothing, and those that hold another connection, oldest first.
    waiters: [VecDeque<(Ticket, W)>; 2],
}

#[derive(Debug)]
pub struct Admission<W> {
    size: usize,
    /// How many connections are in use, by [`Slot`].
    slots: [usize; 4],
    /// The accounts that use the pool or wait for it.
    accounts: Vec<AccountQueue<W>>,
    waiting: usize,
    last_ticket: u64,
}

impl<W> Admission<W> {
    pub fn new(size: usize) -> Self {
        Self { size, slots: [0; 4], accounts: Vec::new(), waiting: 0, last_ticket: 0 }
    }

    pub fn in_use(&self) -> usize {
        self.slots.iter().sum()
    }

    /// Orders pools by how long a newcomer is likely to wait: by the connections whose slots are
    /// not lent, and then by the queue.
    pub fn pressure(&self) -> (usize, usize) {
        (self.in_use() - self.slots[Slot::Lent as usize], self.waiting)
    }

    fn account(&mut self, id: AccountId) -> &mut AccountQueue<W> {
        let index =
            self.accounts.iter().position(|account| account.id == id).unwrap_or_else(|| {
                // Entries stay until their room is needed, so that a steady load allocates nothing.
                self.accounts.retain(|account| {
                    account.in_use > 0 || account.waiters.iter().any(|queue| !queue.is_empty())
                });
                self.accounts.push(AccountQueue { id, in_use: 0, waiters: Default::default() });
                self.accounts.len() - 1
            });
        &mut self.accounts[index]
    }

    /// The slot that a claim would get now, when its account has so many connections.
    fn free_slot(&self, holds_others: bool, of_account: usize) -> Option<Slot> {
        let has_room = |slot: Slot| self.slots[slot as usize] < self.size;
        if self.in_use() >= self.size * CEILING {
            None
        } else if has_room(Slot::Regular) {
            Some(Slot::Regular)
        } else if holds_others && has_room(Slot::Reserve) {
            Some(Slot::Reserve)
        } else {
            (of_account < self.size.div_ceil(4)).then_some(Slot::Extra)
        }
    }

    pub fn would_admit(&mut self, claim: Claim) -> Option<Slot> {
        let of_account = self.account(claim.account).in_use;
        self.free_slot(claim.holds_others, of_account)
    }

    fn take(&mut self, account: AccountId, slot: Slot) {
        self.slots[slot as usize] += 1;
        self.account(account).in_use += 1;
    }

    /// Nobody is overtaken here: a slot that any waiter could use has gone to that waiter.
    pub fn try_admit(&mut self, claim: Claim) -> Option<Slot> {
        let slot = self.would_admit(claim)?;
        self.take(claim.account, slot);
        Some(slot)
    }

    pub fn enqueue(&mut self, claim: Claim, waiter: W) -> Ticket {
        self.last_ticket += 1;
        self.waiting += 1;
        let ticket = Ticket(self.last_ticket);
        let queue = &mut self.account(claim.account).waiters[usize::from(claim.holds_others)];
        queue.push_back((ticket, waiter));
        ticket
    }

    /// False if the waiter has had its turn already.
    pub fn cancel(&mut self, claim: Claim, ticket: Ticket) -> bool {
        let queue = &mut self.account(claim.account).waiters[usize::from(claim.holds_others)];
        let place = queue.binary_search_by_key(&ticket, |(ticket, _)| *ticket);
        let was_waiting = place.is_ok_and(|index| queue.remove(index).is_some());
        self.waiting -= usize::from(was_waiting);
        was_waiting
    }

    /// For a waiter that holds another connection and has waited long. It is let in past every limit
    /// if it may be in a deadlock, which takes a connection here whose session waits elsewhere.
    pub fn handle_long_wait(&mut self, claim: Claim, ticket: Ticket) -> Option<Slot> {
        let may_deadlock = claim.holds_others && self.slots[Slot::Lent as usize] > 0;
        if !(may_deadlock && self.cancel(claim, ticket)) {
            return None;
        }
        self.take(claim.account, Slot::Extra);
        Some(Slot::Extra)
    }

    pub fn handle_release(&mut self, account: AccountId, slot: Slot) {
        self.slots[slot as usize] -= 1;
        self.account(account).in_use -= 1;
    }

    /// The connection in `slot` is in [`Slot::Lent`] from now on.
    pub fn handle_lend(&mut self, slot: Slot) {
        self.slots[slot as usize] -= 1;
        self.slots[Slot::Lent as usize] += 1;
    }

    /// The next waiter whose turn has come: of the account that has the fewest connections, the
    /// one that has waited longest.
    pub fn poll_grant(&mut self) -> Option<(W, AccountId, Slot)> {
        if self.waiting == 0 {
            return None;
        }
        let heads = self.accounts.iter().flat_map(|account| {
            [false, true].map(|holds_others| {
                let (ticket, _) = account.waiters[usize::from(holds_others)].front()?;
                let slot = self.free_slot(holds_others, account.in_use)?;
                Some(((account.in_use, *ticket), account.id, holds_others, slot))
            })
        });
        let (_, account, holds_others, slot) = heads.flatten().min_by_key(|(rank, ..)| *rank)?;
        let (_, waiter) = self.account(account).waiters[usize::from(holds_others)].pop_front()?;
        self.waiting -= 1;
        self.take(account, slot);
        Some((waiter, account, slot))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NEWCOMER: Claim = Claim { account: 1, holds_others: false };
    const HOLDER: Claim = Claim { account: 1, holds_others: true };

    fn full(size: usize) -> Admission<&'static str> {
        let mut pool = Admission::new(size);
        for _ in 0..size {
            assert_eq!(pool.try_admit(NEWCOMER), Some(Slot::Regular));
        }
        assert_eq!(pool.try_admit(NEWCOMER), None);
        pool
    }

    #[test]
    fn a_holder_passes_a_full_pool_and_starves_no_newcomer() {
        let mut pool = full(1);
        pool.enqueue(NEWCOMER, "newcomer");
        assert_eq!(pool.try_admit(HOLDER), Some(Slot::Reserve));
        assert_eq!(pool.try_admit(HOLDER), None);
        pool.enqueue(HOLDER, "holder");
        pool.handle_release(1, Slot::Regular);
        assert_eq!(pool.poll_grant(), Some(("newcomer", 1, Slot::Regular)));
        assert_eq!(pool.poll_grant(), None);
        pool.handle_release(1, Slot::Reserve);
        assert_eq!(pool.poll_grant(), Some(("holder", 1, Slot::Reserve)));
    }

    #[test]
    fn an_account_that_fills_the_pool_leaves_others_their_share_and_the_next_slot() {
        let mut pool = full(8);
        let other = Claim { account: 2, ..NEWCOMER };
        pool.enqueue(NEWCOMER, "hog");
        let tries = [(); 3].map(|()| pool.try_admit(other));
        assert_eq!(tries, [Some(Slot::Extra), Some(Slot::Extra), None]);
        pool.enqueue(other, "other");
        pool.handle_release(1, Slot::Regular);
        assert_eq!(pool.poll_grant(), Some(("other", 2, Slot::Regular)));
    }

    #[test]
    fn lent_slots_go_to_the_queue_up_to_the_ceiling() {
        let mut pool = full(1);
        for _ in 1..CEILING {
            pool.handle_lend(Slot::Regular);
            assert_eq!(pool.try_admit(NEWCOMER), Some(Slot::Regular));
        }
        pool.handle_lend(Slot::Regular);
        assert_eq!(pool.try_admit(NEWCOMER), None);
        let ticket = pool.enqueue(NEWCOMER, "newcomer");
        assert_eq!(pool.handle_long_wait(NEWCOMER, ticket), None);
    }

    /// A transaction that needs some pools in an order of its own, and keeps each until it ends.
    #[derive(Debug)]
    struct Transaction {
        account: AccountId,
        needs: Vec<usize>,
        has: Vec<Slot>,
        ticket: Option<Ticket>,
    }

    impl Transaction {
        fn claim(&self) -> Claim {
            Claim { account: self.account, holds_others: !self.has.is_empty() }
        }
    }

    fn transaction() -> impl Strategy<Value = Transaction> {
        let needs = proptest::sample::subsequence(vec![0, 1, 2, 3], 1..=4).prop_shuffle();
        (0..3u64, needs).prop_map(|(account, needs)| Transaction {
            account,
            needs,
            has: Vec::new(),
            ticket: None,
        })
    }

    proptest! {
        #![proptest_config(crate::proptests::seeded())]

        #[test]
        fn transactions_in_any_order_all_end(
            size in 1..4usize,
            mut all in proptest::collection::vec(transaction(), 1..60),
        ) {
            let mut pools: Vec<Admission<usize>> = (0..4).map(|_| Admission::new(size)).collect();
            let mut ended = 0;
            let mut is_stuck = false;
            while ended < all.len() {
                let mut moved = false;
                for (number, own) in all.iter_mut().enumerate() {
                    let claim = own.claim();
                    match (own.needs.get(own.has.len()), own.ticket) {
                        _ if own.needs.is_empty() => continue,
                        (None, _) => {
                            for (pool, slot) in own.needs.drain(..).zip(own.has.drain(..)) {
                                pools[pool].handle_release(own.account, slot);
                            }
                            ended += 1;
                        }
                        (Some(&pool), None) => match pools[pool].try_admit(claim) {
                            Some(slot) => own.has.push(slot),
                            None => own.ticket = Some(pools[pool].enqueue(claim, number)),
                        },
                        // Time passes only when nothing else happens.
                        (Some(&pool), Some(ticket)) if is_stuck => {
                            for (held, slot) in own.needs.iter().zip(&mut own.has) {
                                pools[*held].handle_lend(std::mem::replace(slot, Slot::Lent));
                            }
                            let Some(slot) = pools[pool].handle_long_wait(claim, ticket) else {
                                continue;
                            };
                            own.has.push(slot);
                            own.ticket = None;
                        }
                        _ => continue,
                    }
                    moved = true;
                }
                for pool in &mut pools {
                    while let Some((number, _, slot)) = pool.poll_grant() {
                        all[number].has.push(slot);
                        all[number].ticket = None;
                        moved = true;
                    }
                    prop_assert!(pool.slots[..2].iter().all(|used| *used <= size));
                }
                prop_assert!(moved || !is_stuck, "a deadlock: {all:?}");
                is_stuck = !moved;
            }
            prop_assert!(pools.iter().all(|pool| pool.in_use() == 0 && pool.waiting == 0));
        }
    }
}
