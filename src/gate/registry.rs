//! The connected clients, by their ids.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use dashmap::{DashMap, Entry};
use parking_lot::Mutex;

use super::accounts::Account;
use super::activity::RequestCounts;
use super::handle::{Activity, ClientHandle};
use crate::backend::pool::Pool;
use crate::net::Interrupt;

/// By client id: the pool and the thread id of each connection that may hold a named lock. A client
/// with no such connection has no entry.
type LockConns = DashMap<u32, Vec<(Arc<Pool>, u32)>>;

#[derive(Debug, Default)]
pub struct Registry {
    clients: Arc<DashMap<u32, Arc<ClientHandle>>>,
    last_id: AtomicU32,
    /// By account. Each of its sessions holds a clone.
    conn_permits: DashMap<String, Arc<()>>,
    departed: Arc<Mutex<RequestCounts>>,
    lock_conns: Arc<LockConns>,
}

/// A client's place in the registry, which it leaves when this is dropped.
#[derive(Debug)]
pub struct Registered {
    pub handle: Arc<ClientHandle>,
    departed: Arc<Mutex<RequestCounts>>,
    clients: Arc<DashMap<u32, Arc<ClientHandle>>>,
    lock_conns: Arc<LockConns>,
    /// Whether the client has an entry in `lock_conns`.
    has_lock_conns: bool,
}

impl Registered {
    pub fn has_lock_conns(&self) -> bool {
        self.has_lock_conns
    }

    /// Replaces what [`Registry::lock_holders`] knows of the client: the pool and the thread id of
    /// each connection that may hold a named lock.
    pub fn set_lock_conns(&mut self, conns: Vec<(Arc<Pool>, u32)>) {
        let had_any = std::mem::replace(&mut self.has_lock_conns, !conns.is_empty());
        if self.has_lock_conns {
            self.lock_conns.insert(self.handle.id, conns);
        } else if had_any {
            self.lock_conns.remove(&self.handle.id);
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.set_lock_conns(Vec::new());
        let mut activity = self.handle.activity.lock();
        activity.conn_permit = None;
        // Its counts move before it leaves the list, so that no reading of them misses any.
        self.departed.lock().absorb(std::mem::take(&mut activity.counts));
        drop(activity);
        self.clients.remove(&self.handle.id);
    }
}

impl Registry {
    pub fn len(&self) -> usize {
        self.clients.len()
    }

    pub fn register(&self, peer: SocketAddr, interrupt: Arc<Interrupt>) -> Registered {
        loop {
            let id = self.last_id.fetch_add(1, Ordering::Relaxed).wrapping_add(1).max(1);
            if let Entry::Vacant(place) = self.clients.entry(id) {
                let handle = Arc::new(ClientHandle::new(id, peer, interrupt));
                place.insert(handle.clone());
                return Registered {
                    handle,
                    clients: self.clients.clone(),
                    departed: self.departed.clone(),
                    lock_conns: self.lock_conns.clone(),
                    has_lock_conns: false,
                };
            }
        }
    }

    /// False if the account has all the connections that it may have.
    pub fn admit(&self, handle: &ClientHandle, account: &Arc<Account>) -> bool {
        let mut activity = handle.activity.lock();
        activity.conn_permit = None;
        let conn_permits = self.conn_permits.entry(account.credentials.user.clone()).or_default();
        let has_room =
            account.max_connections.is_none_or(|limit| Arc::strong_count(&conn_permits) <= limit);
        activity.conn_permit = has_room.then(|| conn_permits.clone());
        activity.user.clone_from(&account.credentials.user);
        activity.account = Some(account.clone());
        has_room
    }

    /// Shows `visit` every client, in no order.
    pub fn for_each(&self, mut visit: impl FnMut(&Arc<ClientHandle>, &mut Activity)) {
        for handle in self.clients.iter() {
            visit(&handle, &mut handle.activity.lock());
        }
    }

    /// What the clients have done since this was last asked.
    pub fn take_counts(&self) -> RequestCounts {
        let mut sum = RequestCounts::default();
        self.for_each(|_, activity| sum.absorb(std::mem::take(&mut activity.counts)));
        sum.absorb(std::mem::take(&mut self.departed.lock()));
        sum
    }

    /// The backend's thread id and the client's id, for each connection in `pool` that may hold a
    /// named lock. A lock counts from the end of the statement that takes it.
    pub fn lock_holders(&self, pool: &Arc<Pool>) -> Vec<(u32, u32)> {
        let mut holders = Vec::new();
        for client in self.lock_conns.iter() {
            let in_pool = client.value().iter().filter(|(own, _)| Arc::ptr_eq(own, pool));
            holders.extend(in_pool.map(|(_, thread_id)| (*thread_id, *client.key())));
        }
        holders
    }

    pub fn get(&self, id: u32) -> Option<Arc<ClientHandle>> {
        self.clients.get(&id).map(|handle| handle.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::backend::access::{BackendSettings, Credentials, Secret};
    use crate::topology::names::{Address, TabletAlias};

    /// A pool that never connects.
    fn pool(uid: u32) -> Arc<Pool> {
        let nobody = Credentials { user: String::new(), password: Secret::default() };
        let backend = BackendSettings {
            admin: nobody.clone(),
            replication: nobody,
            keyspace_secret: Secret::default(),
            tls: None,
            connect_timeout: Duration::ZERO,
            pool_size: 1,
            pool_timeout: Duration::ZERO,
        };
        let alias = TabletAlias { cell: "a".into(), uid };
        Arc::new(Pool::new("k/0", alias, Address { host: "db".into(), port: 1 }, backend.into()))
    }

    #[test]
    fn a_lock_holder_is_listed_for_its_pool_until_it_lets_go_or_leaves() {
        let registry = Registry::default();
        let [left, right] = [1, 2].map(pool);
        let register = || registry.register(([127, 0, 0, 1], 1).into(), Arc::default());
        let mut first = register();
        let mut second = register();
        first.set_lock_conns(vec![(left.clone(), 70)]);
        second.set_lock_conns(vec![(right.clone(), 70)]);
        assert_eq!(registry.lock_holders(&left), [(70, first.handle.id)]);
        assert_eq!(registry.lock_holders(&right), [(70, second.handle.id)]);
        first.set_lock_conns(Vec::new());
        drop(second);
        assert!(registry.lock_conns.is_empty());
    }
}
