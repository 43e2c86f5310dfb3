//! The threads that carry clients, each a runtime of its own. A client and the backend connections that
//! it uses are on one thread, so a query wakes no other. Between requests it may move to another.

mod demand;

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Handle, LocalOptions};
use tokio::sync::oneshot;

use self::demand::{Demand, Work};

/// Of a worker, and of the threads to which it hands heavy statements.
const STACK_BYTES: usize = 8 << 20;
/// How often a thread that has requests tells what it has done.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);

thread_local! {
    /// When this thread last reported, its requests since, and its CPU time then.
    static METER: Cell<(Instant, Work)> = Cell::new((Instant::now(), Work::default()));
}

struct Worker {
    runtime: Handle,
    /// Each client whose home it is holds a clone.
    load: Arc<()>,
}

impl Worker {
    /// The thread ends when the second value is dropped.
    fn start(number: usize) -> io::Result<(Self, oneshot::Sender<()>)> {
        let (stop, stopped) = oneshot::channel();
        let (started, handle) = std::sync::mpsc::sync_channel(1);
        // A session's future is not `Send`, so the runtime must be made on the thread that runs it.
        let run = move || {
            let mut builder = Builder::new_current_thread();
            match builder
                .thread_stack_size(STACK_BYTES)
                // A large statement keeps a thread while it waits, perhaps for one that needs
                // another. So only the number of clients bounds them.
                .max_blocking_threads(1 << 24)
                .enable_all()
                .build_local(LocalOptions::default())
            {
                Ok(runtime) => {
                    drop(started.send(Ok(runtime.handle().clone())));
                    drop(runtime.block_on(stopped));
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };
        std::thread::Builder::new()
            .name(format!("gate-{number}"))
            .stack_size(STACK_BYTES)
            .spawn(run)?;
        let worker =
            Self { runtime: handle.recv().map_err(io::Error::other)??, load: Arc::new(()) };
        Ok((worker, stop))
    }
}

pub struct Workers {
    all: Vec<Worker>,
    demand: Mutex<Demand>,
    /// Clients are on so many, from the first on.
    in_use: AtomicUsize,
}

impl Workers {
    /// The threads end when the second value is dropped.
    pub fn start(count: usize) -> io::Result<(Arc<Self>, impl Sized)> {
        let (all, stops): (Vec<_>, Vec<_>) =
            (0..count).map(Worker::start).collect::<io::Result<_>>()?;
        let demand = Mutex::new(Demand::new(Instant::now(), count));
        let workers = Self { all, demand, in_use: AtomicUsize::new(0) };
        workers.set_in_use(count);
        Ok((Arc::new(workers), stops))
    }

    fn set_in_use(&self, count: usize) {
        if self.in_use.load(Relaxed) != count {
            self.in_use.store(count, Relaxed);
            metrics::gauge!("shardgate_threads_in_use").set(count as f64);
        }
    }

    pub fn first(&self) -> &Handle {
        &self.all[0].runtime
    }

    /// For a new client, whose home is the thread that is home to the fewest.
    pub fn seat(self: &Arc<Self>) -> Seat {
        let clients = |at: &usize| Arc::strong_count(&self.all[*at].load);
        let home = (0..self.all.len()).min_by_key(clients).unwrap_or(0);
        Seat { workers: self.clone(), home, current: home, _load: self.all[home].load.clone() }
    }
}

/// One client's place among the threads.
pub struct Seat {
    workers: Arc<Workers>,
    home: usize,
    current: usize,
    _load: Arc<()>,
}

impl Seat {
    fn wanted(&self) -> usize {
        self.home % self.workers.in_use.load(Relaxed)
    }

    pub fn should_move(&self) -> bool {
        self.wanted() != self.current
    }

    /// Runs the client's task on the thread that it should be on.
    pub fn spawn<F: Future<Output = ()> + 'static>(
        mut self,
        task: impl FnOnce(Self) -> F + Send + 'static,
    ) {
        self.current = self.wanted();
        let runtime = self.workers.all[self.current].runtime.clone();
        runtime.spawn(async move { drop(tokio::task::spawn_local(task(self))) });
    }

    pub fn count_request(&self, began: Instant, ended: Instant) {
        let (mut reported, mut meter) = METER.get();
        meter.requests += ended - began;
        if ended > reported + REPORT_INTERVAL {
            (reported, meter) = (ended, self.report(ended, meter));
        }
        METER.set((reported, meter));
    }

    #[cold]
    fn report(&self, now: Instant, meter: Work) -> Work {
        let cpu = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let work = Work { cpu: cpu.saturating_sub(meter.cpu), ..meter };
        let mut demand = self.workers.demand.lock();
        self.workers.set_in_use(demand.handle_work(now, self.current, work));
        Work { cpu, ..Work::default() }
    }
}
