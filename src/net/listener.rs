//! A listening port for HTTP or gRPC whose certificate can be replaced while it runs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::transport::Transport;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 256;

/// Empty for a port without TLS.
pub type Certificate = Arc<ArcSwapOption<ServerConfig>>;

pub struct TlsListener {
    pub listener: TcpListener,
    tls: Certificate,
    handshakes: JoinSet<Option<(Transport, SocketAddr)>>,
}

impl TlsListener {
    pub fn new(listener: TcpListener, tls: Certificate) -> Self {
        Self { listener, tls, handshakes: JoinSet::new() }
    }

    pub async fn next(&mut self) -> (Transport, SocketAddr) {
        loop {
            let accepted = tokio::select! {
                Some(shaken) = self.handshakes.join_next() => match shaken {
                    Ok(Some(client)) => return client,
                    _ => continue,
                },
                accepted = self.listener.accept(), if self.handshakes.len() < MAX_HANDSHAKES => accepted,
            };
            let Ok((socket, peer)) = accepted else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            socket.set_nodelay(true).ok();
            let Some(config) = self.tls.load_full() else {
                return (Transport::Plain(socket), peer);
            };
            self.handshakes.spawn(async move {
                let shaken =
                    tokio::time::timeout(HANDSHAKE_LIMIT, TlsAcceptor::from(config).accept(socket))
                        .await;
                Some((Transport::Tls(Box::new(shaken.ok()?.ok()?.into())), peer))
            });
        }
    }
}
