//! Accepts clients and spreads them over single-threaded runtimes. A client and the backend
//! connections that it uses stay on one thread, so a query wakes no other.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle, LocalOptions};
use tokio::sync::oneshot;

use super::{Gate, login};
use crate::cold::cold;

/// Of a worker, and of the threads to which it hands heavy statements.
const STACK_BYTES: usize = 8 << 20;

struct Worker {
    runtime: Handle,
    /// Each of its clients holds a clone.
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

/// Serves one client to its end, on the current thread.
pub async fn attend(gate: Arc<Gate>, socket: std::net::TcpStream, peer: SocketAddr) {
    if let Ok(socket) = TcpStream::from_std(socket)
        && let Some(frontend) = cold(login::greet(gate, socket, peer)).await
    {
        frontend.serve().await;
    }
}

/// The first worker accepts too, so the clients of a quiet gate are handed to no other thread.
pub async fn serve(gate: Arc<Gate>, listener: TcpListener) -> io::Result<()> {
    let (workers, _stops): (Vec<_>, Vec<_>) =
        (0..gate.settings().threads.max(1)).map(Worker::start).collect::<io::Result<_>>()?;
    workers[0].runtime.clone().spawn(accept(gate, listener.into_std()?, workers)).await??;
    // The workers go on with the clients that they have.
    std::future::pending().await
}

/// Returns when the gate drains.
async fn accept(
    gate: Arc<Gate>,
    listener: std::net::TcpListener,
    workers: Vec<Worker>,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let mut draining = gate.draining.subscribe();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))),
            _ = draining.wait_for(|draining| *draining) => return Ok(()),
        };
        match (accepted, workers.iter().min_by_key(|worker| Arc::strong_count(&worker.load))) {
            (Ok((socket, peer)), Some(worker)) => {
                let gate = gate.clone();
                let load = worker.load.clone();
                worker.runtime.spawn(async move {
                    tokio::task::spawn_local(async move {
                        attend(gate, socket, peer).await;
                        drop(load);
                    });
                });
                // A flood of new clients must not hold up this thread's own.
                tokio::task::yield_now().await;
            }
            (accepted, _) => {
                tracing::warn!(error = ?accepted.err(), "cannot accept a client");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
