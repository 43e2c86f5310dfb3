//! Vitess's gRPC API, as far as its change-data consumers use it.

mod execute;
mod vstream;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::{Connected, TcpConnectInfo};
use tonic::{Request, Response, Status};

use self::api::vtgate::{ExecuteRequest, ExecuteResponse, VStreamRequest};
use self::api::vtgateservice::vitess_server::{Vitess, VitessServer};
use crate::gate::Gate;
use crate::gate::accounts::Account;
use crate::net::listener::{Certificate, TlsListener};
use crate::net::transport::Transport;
use crate::vstream::Engine;

#[allow(clippy::all, dead_code, reason = "generated")]
pub mod api {
    macro_rules! packages {
        ($($name:ident),*) => {
            $(pub mod $name { include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs")); })*
        };
    }
    packages!(binlogdata, query, topodata, vtgate, vtgateservice, vtrpc);
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/vitess.bin"));
}

const MAX_REQUEST_BYTES: usize = 16 << 20;

pub struct Service {
    pub gate: Arc<Gate>,
    pub engine: Arc<Engine>,
}

impl Connected for Transport {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        match self {
            Self::Plain(socket) => socket.connect_info(),
            Self::Tls(stream) => stream.get_ref().0.connect_info(),
        }
    }
}

impl Service {
    fn account<T>(&self, request: &Request<T>) -> Result<Arc<Account>, Status> {
        let [user, password] = ["username", "password"]
            .map(|key| request.metadata().get(key).map(|value| value.as_encoded_bytes()));
        let account = user.and_then(|user| self.gate.log_in(user, password.unwrap_or_default()));
        account.ok_or_else(|| {
            Status::unauthenticated("send a gate account's `username` and `password` as metadata")
        })
    }

    pub async fn serve(self, listener: TcpListener, tls: Certificate) -> anyhow::Result<()> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(api::DESCRIPTORS)
        };
        let mut server = Server::builder()
            .http2_keepalive_interval(Some(Duration::from_secs(30)))
            .max_concurrent_streams(256);
        let services = server
            .add_service(VitessServer::new(self).max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        // The socket moves to this runtime's reactor.
        let listener = TlsListener::new(TcpListener::from_std(listener.into_std()?)?, tls);
        let incoming = futures_util::stream::unfold(listener, async |mut listener| {
            Some((std::io::Result::Ok(listener.next().await.0), listener))
        });
        Ok(services.serve_with_incoming(incoming).await?)
    }
}

#[tonic::async_trait]
impl Vitess for Service {
    type VStreamStream = vstream::Responses;

    async fn execute(
        &self,
        request: Request<ExecuteRequest>,
    ) -> Result<Response<ExecuteResponse>, Status> {
        let (account, peer) = (self.account(&request)?, request.remote_addr());
        Ok(execute::run(&self.gate, account, peer, request.into_inner()).await.into())
    }

    async fn v_stream(
        &self,
        request: Request<VStreamRequest>,
    ) -> Result<Response<vstream::Responses>, Status> {
        let account = self.account(&request)?;
        Ok(vstream::open(self, account, request.into_inner())?.into())
    }
}
