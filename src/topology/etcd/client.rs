//! One connection to one member of an etcd cluster. Every call has a deadline.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::stream::{self, StreamExt};
use parking_lot::Mutex;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status, Streaming};

use self::api::auth_client::AuthClient;
use self::api::kv_client::KvClient;
use self::api::lease_client::LeaseClient;
use self::api::watch_client::WatchClient;
use self::api::{
    Changes, Found, Keys, LeaseId, LeaseLength, LeaseState, Login, NewWatch, Outcome, Transaction,
    WatchRequest,
};
use crate::backend::access::Credentials;

pub mod api {
    tonic::include_proto!("etcdserverpb");
}

pub const DEADLINE: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 256 << 20;

pub struct Client {
    channel: Channel,
    login: Option<Credentials>,
    token: Mutex<Option<AsciiMetadataValue>>,
}

async fn within<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let answer = tokio::time::timeout(DEADLINE, call).await;
    answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")))
}

/// etcd calls the argument invalid if there is no token, or if users or roles have changed since
/// it was made. Early 3.4 releases give the latter no code, so only its words tell.
fn is_about_token(status: &Status) -> bool {
    matches!(status.code(), Code::Unauthenticated | Code::InvalidArgument)
        || status.message() == "auth: revision in header is old"
}

pub fn explain(status: Status) -> anyhow::Error {
    match std::error::Error::source(&status) {
        Some(_) => anyhow!("{}", anyhow::Error::from(status).root_cause()),
        None => anyhow!("{}", status.message()),
    }
}

impl Client {
    pub async fn connect(endpoint: &Endpoint, login: Option<Credentials>) -> Result<Self> {
        let connected = tokio::time::timeout(DEADLINE, endpoint.connect()).await;
        let channel = connected
            .context("no answer")?
            .map_err(|error| anyhow!("{}", anyhow::Error::from(error).root_cause()))?;
        let client = Self { channel, login, token: Mutex::default() };
        client.log_in().await?;
        Ok(client)
    }

    async fn log_in(&self) -> Result<()> {
        let Some(Credentials { user, password }) = self.login.clone() else { return Ok(()) };
        let mut auth = AuthClient::new(self.channel.clone());
        let answer = within(auth.authenticate(Login { name: user, password: password.0 })).await;
        *self.token.lock() = match answer {
            // Authentication is off. If it is turned on, a call is refused and logs in again.
            Err(status) if status.code() == Code::FailedPrecondition => None,
            answer => Some(answer.map_err(explain)?.into_inner().token.parse()?),
        };
        Ok(())
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        // A member that is cut off from the others fails the call rather than fall silent.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = self.token.lock().clone() {
            request.metadata_mut().insert("token", token);
        }
        request
    }

    /// A call that is refused for its token has done nothing, and is made again.
    async fn call<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut answer = within(call(self.channel.clone())).await;
        if answer.as_ref().is_err_and(is_about_token) {
            self.log_in().await?;
            answer = within(call(self.channel.clone())).await;
        }
        answer.map(Response::into_inner).map_err(explain)
    }

    pub async fn range(&self, keys: &Keys) -> Result<Found> {
        self.call(|channel| async {
            let mut client = KvClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
            client.range(self.request(keys.clone())).await
        })
        .await
    }

    pub async fn transact(&self, transaction: &Transaction) -> Result<Outcome> {
        self.call(|channel| async {
            KvClient::new(channel).txn(self.request(transaction.clone())).await
        })
        .await
    }

    pub async fn watch(&self, watch: &NewWatch) -> Result<Streaming<Changes>> {
        self.call(|channel| async {
            let requests = stream::iter([WatchRequest { create: Some(watch.clone()) }]);
            let mut client = WatchClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
            client.watch(self.request(requests.chain(stream::pending()))).await
        })
        .await
    }

    pub async fn grant(&self, length: Duration) -> Result<LeaseState> {
        let length = LeaseLength { seconds: length.as_secs() as i64 };
        self.call(|channel| async {
            LeaseClient::new(channel).lease_grant(self.request(length)).await
        })
        .await
    }

    /// A lease that has expired comes back with no seconds.
    pub async fn renew(&self, id: i64) -> Result<LeaseState> {
        let mut answers = self
            .call(|channel| async {
                let requests = self.request(stream::iter([LeaseId { id }]));
                LeaseClient::new(channel).lease_keep_alive(requests).await
            })
            .await?;
        within(answers.message()).await.map_err(explain)?.context("no answer")
    }

    pub async fn revoke(&self, id: i64) -> Result<Outcome> {
        self.call(|channel| async {
            LeaseClient::new(channel).lease_revoke(self.request(LeaseId { id })).await
        })
        .await
    }
}
