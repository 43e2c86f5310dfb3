//! Accepts clients, and runs each on one of the [`Workers`].

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};

use super::frontend::Frontend;
use super::workers::{Seat, Workers};
use super::{Gate, login};
use crate::cold::cold;

/// Serves a client, from the current thread on. Without a seat it stays there.
pub async fn attend(
    gate: Arc<Gate>,
    socket: std::net::TcpStream,
    peer: SocketAddr,
    seat: Option<Seat>,
) {
    if let Ok(socket) = TcpStream::from_std(socket)
        && let Some(frontend) = cold(login::greet(gate, socket, peer)).await
    {
        carry(frontend, seat).await;
    }
}

async fn carry(frontend: Box<Frontend>, seat: Option<Seat>) {
    if let Some((frontend, seat)) = frontend.serve(seat.as_ref()).await.zip(seat) {
        hand_over(frontend, seat);
    }
}

fn hand_over(mut frontend: Box<Frontend>, seat: Seat) {
    seat.spawn(move |seat| {
        frontend.adopt();
        carry(frontend, Some(seat))
    });
}

/// The first worker accepts too, so the clients of a quiet gate are handed to no other thread.
pub async fn serve(gate: Arc<Gate>, listener: TcpListener) -> io::Result<()> {
    let (workers, _stops) = Workers::start(gate.settings().threads.max(1))?;
    workers.first().spawn(accept(gate, listener.into_std()?, workers.clone())).await??;
    // The workers go on with the clients that they have.
    std::future::pending().await
}

/// Returns when the gate drains.
async fn accept(
    gate: Arc<Gate>,
    listener: std::net::TcpListener,
    workers: Arc<Workers>,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let mut draining = gate.draining.subscribe();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))),
            _ = draining.wait_for(|draining| *draining) => return Ok(()),
        };
        match accepted {
            Ok((socket, peer)) => {
                let gate = gate.clone();
                workers.seat().spawn(move |seat| attend(gate, socket, peer, Some(seat)));
                // A flood of new clients must not hold up this thread's own.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                tracing::warn!(?error, "cannot accept a client");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
