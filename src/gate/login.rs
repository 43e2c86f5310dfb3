//! A client's handshake. The gate holds each account's password, so `caching_sha2_password`
//! always takes its fast path: no password crosses the wire, with or without TLS.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::Gate;
use super::accounts::Account;
use super::frontend::Frontend;
use crate::net::{Link, ReadError};
use crate::wire::capability::{
    BASE, COMPRESS, CONNECT_ATTRS, FOUND_ROWS, IGNORE_SPACE, INTERACTIVE, MULTI_STATEMENTS,
    SESSION_TRACK, SSL, ZSTD,
};
use crate::wire::error::{Code, ServerError};
use crate::wire::handshake::{self, Greeting, Login, Plugin};

const MAX_LOGIN_PACKET: usize = 96 << 10;

fn bad_handshake<E>(_: E) -> ServerError {
    Code::BAD_HANDSHAKE.with("Bad handshake")
}

async fn in_time<T>(
    deadline: Instant,
    step: impl Future<Output = Result<T, ServerError>>,
) -> Result<T, ServerError> {
    let late =
        || Err(Code::READ_TIMEOUT.with("the login was not finished within limits.login_timeout"));
    timeout_at(deadline, step).await.unwrap_or_else(|_| late())
}

pub fn count_refusal(error: &ServerError) {
    metrics::counter!("shardgate_logins_refused_total", "code" => error.code.0.to_string())
        .increment(1);
}

async fn refuse(mut link: Link, error: ServerError) -> Option<Box<Frontend>> {
    count_refusal(&error);
    error.write(&mut link.out);
    link.flush().await.ok().and(None)
}

/// `None` when the client has been turned away.
pub async fn greet(gate: Arc<Gate>, socket: TcpStream, peer: SocketAddr) -> Option<Box<Frontend>> {
    let settings = gate.settings.load_full();
    let mut link = Link::new(socket).ok()?;
    link.write_timeout = Some(settings.write_timeout);
    let registered = match gate.register(peer, &link) {
        Ok(registered) => registered,
        Err(error) => return refuse(link, error).await,
    };
    let greeting = Greeting {
        version: format!("{}-shardgate", gate.directory.view().defaults.version).into(),
        connection_id: registered.handle.id,
        nonce: std::array::from_fn(|_| rand::random_range(b'%'..=b'~')),
        capabilities: BASE
            | FOUND_ROWS
            | IGNORE_SPACE
            | INTERACTIVE
            | MULTI_STATEMENTS
            | CONNECT_ATTRS
            | COMPRESS
            | ZSTD
            | SESSION_TRACK
            | settings.tls.as_ref().map_or(0, |_| SSL),
        collation: 255,
        plugin: Some(settings.auth_plugin),
    };
    greeting.write(&mut link.out);
    link.flush().await.ok()?;
    let deadline = Instant::now() + settings.login_timeout;
    let mut packet = in_time(deadline, async {
        link.first_packet(MAX_LOGIN_PACKET).await.map_err(bad_handshake)
    })
    .await;
    match (&settings.tls, &packet) {
        (Some(acceptor), Ok(first)) if handshake::is_tls_request(first) => {
            link = timeout_at(deadline, link.accept_tls(acceptor)).await.ok()?.ok()?;
            packet =
                in_time(deadline, async { receive(&mut link).await.map_err(bad_handshake) }).await;
        }
        (_, Ok(_)) if settings.require_tls => {
            packet = Err(Code::TLS_REQUIRED.with("this gate accepts only TLS connections"))
        }
        _ => {}
    }
    let mut login = match packet.and_then(|packet| Login::parse(&packet).map_err(bad_handshake)) {
        Ok(login) => login,
        Err(error) => return refuse(link, error).await,
    };
    login.capabilities &= greeting.capabilities;
    let account =
        match authenticate(&gate, &mut link, &login, &greeting.nonce, peer, deadline).await {
            Ok(account) => account,
            Err(error) => return refuse(link, error).await,
        };
    Frontend::welcome((gate, registered), (link, greeting.nonce), account, &login).await
}

async fn receive(link: &mut Link) -> Result<Vec<u8>, ReadError> {
    link.flush().await?;
    let mut packet = Vec::new();
    link.packet(&mut packet, MAX_LOGIN_PACKET).await?;
    Ok(packet)
}

/// Checks the password, and leaves only the final OK to be sent.
pub async fn authenticate(
    gate: &Gate,
    link: &mut Link,
    login: &Login,
    nonce: &[u8],
    peer: SocketAddr,
    deadline: Instant,
) -> Result<Arc<Account>, ServerError> {
    let account = gate.account(&login.user);
    let account = account.as_ref();
    let password = account.map_or("?", |account| &account.credentials.password.0).as_bytes();
    let accepts =
        |plugin: Plugin, proof: &[u8]| plugin.accepts(nonce, password, proof) && account.is_some();
    let plugin = login.plugin.unwrap_or(gate.settings().auth_plugin);
    let mut proof = login.proof.clone();
    // A client that expected another method than the greeting's sends no proof at first.
    let can_switch = login.capabilities & crate::wire::capability::PLUGIN_AUTH != 0;
    if can_switch
        && (login.plugin.is_none()
            || login.changes_user
            || (proof.is_empty() && !accepts(plugin, &proof)))
    {
        handshake::write_auth_switch(plugin, nonce, &mut link.out);
        proof = in_time(deadline, async { receive(link).await.map_err(bad_handshake) }).await?;
    }
    let (usual, reversed) =
        (accepts(plugin, &proof), plugin.accepts_reversed(nonce, password, &proof));
    match account.filter(|_| usual || reversed) {
        Some(account) => {
            if usual && plugin == Plugin::CachingSha2 && proof.len() > 1 {
                link.out.frame(&[0x01, 0x03]);
            }
            Ok(account.clone())
        }
        None => Err(Code::ACCESS_DENIED.with(format!(
            "Access denied for user '{}'@'{}' (using password: {})",
            String::from_utf8_lossy(login.user.get(..64).unwrap_or(&login.user)),
            peer.ip(),
            if proof.len() > 1 { "YES" } else { "NO" },
        ))),
    }
}
