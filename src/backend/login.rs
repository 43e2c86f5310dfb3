//! Logs a pooled connection in to MySQL.

use std::panic::catch_unwind;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::net::TcpStream;

use super::access::Identity;
use crate::net::Link;
use crate::net::tls::ClientTls;
use crate::topology::names::Address;
use crate::wire::capability::{BASE, CONNECT_ATTRS, DEPRECATE_EOF, FOUND_ROWS, SESSION_TRACK, SSL};
use crate::wire::codec::Reader;
use crate::wire::error::ServerError;
use crate::wire::handshake::{Greeting, Login, Plugin};

const MAX_LOGIN_PACKET: usize = 16 << 10;
const UTF8MB4: u16 = 255;

/// Tells this process's connections from other gates', in `performance_schema.session_connect_attrs`.
pub static TOKEN: LazyLock<String> = LazyLock::new(|| format!("{:016x}", rand::random::<u64>()));
pub const TOKEN_ATTRIBUTE: &str = "shardgate_process";

async fn receive(link: &mut Link) -> Result<Vec<u8>> {
    link.flush().await?;
    let mut packet = Vec::new();
    link.packet(&mut packet, MAX_LOGIN_PACKET).await?;
    if packet.first() == Some(&0xff) {
        bail!(ServerError::parse(&packet)?);
    }
    Ok(packet)
}

/// Returns the link and MySQL's id for the connection.
///
/// Multi-statements stay off: should the gate ever split a request differently from MySQL,
/// MySQL refuses it rather than run a statement that the gate has not seen.
pub async fn log_in(
    address: &Address,
    identity: &Identity,
    tls: Option<&ClientTls>,
) -> Result<(Link, u32)> {
    let mut link = Link::new(TcpStream::connect((address.host.as_str(), address.port)).await?)?;
    let greeting = Greeting::parse(&receive(&mut link).await?)?;
    let needed = DEPRECATE_EOF | SESSION_TRACK;
    ensure!(greeting.capabilities & needed == needed, "the server is not MySQL 8.0 or later");
    let password = identity.credentials.password.0.as_bytes();
    let plugin = greeting.plugin.unwrap_or(Plugin::CachingSha2);
    let mut nonce = greeting.nonce.to_vec();
    let login = Login {
        capabilities: BASE
            | CONNECT_ATTRS
            | SESSION_TRACK
            | if identity.found_rows { FOUND_ROWS } else { 0 }
            | tls.map_or(0, |_| SSL),
        collation: UTF8MB4,
        user: identity.credentials.user.clone().into(),
        proof: plugin.proof(&nonce, password),
        database: identity.database.clone().into(),
        changes_user: false,
        plugin: Some(plugin),
        compression: None,
    };
    if let Some(tls) = tls {
        ensure!(greeting.capabilities & SSL != 0, "the server does not offer TLS");
        login.write_tls_request(&mut link.out);
        link.flush().await?;
        let name = tls.server_name.as_ref().unwrap_or(&address.host).clone().try_into()?;
        link = link.connect_tls(&tls.connector, name).await.context("TLS")?;
    }
    login.write(&[(TOKEN_ATTRIBUTE, &TOKEN)], &mut link.out);
    let terminated = [password, &[0]].concat();
    loop {
        match receive(&mut link).await?.as_slice() {
            [0x00, ..] => return Ok((link, greeting.connection_id)),
            [0xfe, switch @ ..] => {
                let mut reader = Reader(switch);
                let plugin = Plugin::named(reader.until_zero());
                let plugin = plugin.context(
                    "the account does not exist, or uses neither caching_sha2_password nor mysql_native_password",
                )?;
                nonce = reader.take(20)?.to_vec();
                link.out.frame(&plugin.proof(&nonce, password));
            }
            // The server's cache accepted the proof; OK follows.
            [0x01, 0x03] => {}
            // The server needs the password itself: inside TLS, or under its public key.
            [0x01, 0x04] => link.out.frame(if tls.is_some() { &terminated } else { &[0x02] }),
            [0x01, key @ ..] => {
                let masked: Vec<u8> =
                    terminated.iter().zip(nonce.iter().cycle()).map(|(a, b)| a ^ b).collect();
                // The crate panics on a malformed key.
                let sealed = catch_unwind(|| mysql_common::crypto::encrypt(&masked, key));
                let sealed = sealed.map_err(|_| anyhow!("the server's public key is unusable"))?;
                link.out.packet(|out| out.extend(sealed));
            }
            _ => bail!("unexpected packet during login"),
        }
    }
}
