//! Finds the cycles among connections that wait for each other. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::topology::names::TabletAlias;

/// A tablet, and the id of a connection to it.
pub type Thread = (TabletAlias, u32);

/// Who waits, for whom, and what tells this wait from a later one of the same two.
pub type Wait = (Thread, Thread, String);

/// The clients to stop so that no cycle is left, preferring the first.
pub fn victims<'a>(clients: &[&'a [Thread]], waits: impl Iterator<Item = &'a Wait>) -> Vec<usize> {
    let owners: BTreeMap<&Thread, &Thread> = clients
        .iter()
        .flat_map(|threads| threads.iter().zip(threads.first().into_iter().cycle()))
        .collect();
    let node = |thread: &'a Thread| owners.get(thread).copied().unwrap_or(thread);
    let mut edges = BTreeMap::<&Thread, Vec<&Thread>>::new();
    for (waiter, holder, _) in waits {
        edges.entry(node(waiter)).or_default().push(node(holder));
    }
    let is_stopped = |&number: &usize| {
        let Some(start) = clients[number].first() else { return false };
        let mut pending = vec![start];
        let mut seen = BTreeSet::new();
        while let Some(thread) = pending.pop() {
            pending.extend(
                edges.get(thread).into_iter().flatten().copied().filter(|next| seen.insert(*next)),
            );
        }
        seen.contains(start) && edges.remove(start).is_some()
    };
    (0..clients.len()).filter(is_stopped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_of_a_cycle_is_stopped_and_none_that_only_waits() {
        let thread =
            |tablet: u8, id| (format!("zone1-{tablet}").parse::<TabletAlias>().unwrap(), id);
        let clients = [1, 2, 3].map(|id| [thread(1, id), thread(2, id)]);
        let clients: Vec<&[Thread]> = clients.iter().map(|threads| threads.as_slice()).collect();
        let wait = |tablet, waiter, holder| {
            (thread(tablet, waiter), thread(tablet, holder), String::new())
        };
        // Connection 9 is on one shard only, or is not the gate's.
        let waits = [wait(1, 1, 2), wait(1, 2, 9), wait(1, 9, 3), wait(2, 3, 2)];
        assert_eq!(victims(&clients, waits.iter()), [1]);
        assert!(victims(&clients, waits.iter().take(3)).is_empty());
    }
}
