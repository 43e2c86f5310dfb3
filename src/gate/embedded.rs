//! Runs one statement for a part of this process, in a session like any client's.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Gate;
use super::accounts::Account;
use super::frontend::Frontend;
use crate::backend::connection::Connection;
use crate::net::Link;
use crate::wire::capability::BASE;
use crate::wire::error::{Code, ServerError, unsupported};
use crate::wire::handshake::Login;
use crate::wire::ok::OkPacket;
use crate::wire::rows::Rows;

pub async fn execute(
    gate: &Arc<Gate>,
    account: Arc<Account>,
    peer: SocketAddr,
    target: &str,
    sql: &str,
) -> Result<(Rows, OkPacket), ServerError> {
    let [near, far] = Link::pair().map_err(|error| Code::GENERAL.with(error.to_string()))?;
    let registered = gate.register(peer, &far)?;
    let login = Login {
        capabilities: BASE,
        collation: 255,
        user: Vec::new(),
        proof: Vec::new(),
        database: target.into(),
        changes_user: false,
        plugin: None,
        compression: None,
    };
    let client = (gate.clone(), registered);
    let runtime = tokio::runtime::Handle::current();
    // A session stays on one thread. It ends when the near link is dropped.
    tokio::task::spawn_blocking(move || {
        runtime.block_on(async move {
            if let Some(frontend) = Frontend::welcome(client, (far, [0; 20]), account, &login).await
            {
                frontend.serve(None).await;
            }
        })
    });
    let mut connection = Connection::new(near, "the gate".into(), 0, Arc::default());
    let exchange = async {
        connection.packet().await?;
        connection.query(sql).await
    };
    match exchange.await {
        Ok(_) if connection.in_transaction() => {
            Err(unsupported("transactions here; use the MySQL port"))
        }
        outcome => outcome.map_err(|failure| failure.to_wire()),
    }
}
