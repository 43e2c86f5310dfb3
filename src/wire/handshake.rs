//! The packets of a login, from both sides, and the check of a password.

use bytes::BufMut;
use mysql_common::scramble::{scramble_native, scramble_sha256};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::capability::{
    COMPRESS, CONNECT_ATTRS, CONNECT_WITH_DB, PLUGIN_AUTH, PLUGIN_AUTH_LENENC, PROTOCOL_41, SSL,
    ZSTD,
};
use super::codec::{Malformed, Outbox, PutWire, Reader};
use super::status;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Plugin {
    CachingSha2,
    Native,
}

impl Plugin {
    pub fn name(self) -> &'static [u8] {
        match self {
            Self::CachingSha2 => b"caching_sha2_password",
            Self::Native => b"mysql_native_password",
        }
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        [Self::CachingSha2, Self::Native].into_iter().find(|plugin| plugin.name() == name)
    }

    /// What proves knowledge of `password`. It is empty for an empty password.
    pub fn proof(self, nonce: &[u8], password: &[u8]) -> Vec<u8> {
        match self {
            Self::CachingSha2 => scramble_sha256(nonce, password).map(Vec::from),
            Self::Native => scramble_native(nonce, password).map(Vec::from),
        }
        .unwrap_or_default()
    }

    pub fn accepts(self, nonce: &[u8], password: &[u8], proof: &[u8]) -> bool {
        // libmysqlclient sends one zero byte for an empty password.
        let proof = if proof == [0] { &[] } else { proof };
        self.proof(nonce, password).ct_eq(proof).into()
    }

    /// sqlx hashes the nonce before the password's hash, and so never passes MySQL's fast check.
    /// Its proof is as good, but it does not read the OK that follows a note of success.
    pub fn accepts_reversed(self, nonce: &[u8], password: &[u8], proof: &[u8]) -> bool {
        let hash = Sha256::digest(password);
        let mask = Sha256::new().chain_update(nonce).chain_update(Sha256::digest(hash)).finalize();
        let expected: Vec<u8> = hash.iter().zip(mask).map(|(a, b)| a ^ b).collect();
        self == Self::CachingSha2 && bool::from(expected.ct_eq(proof))
    }
}

/// The server's first packet.
#[derive(Debug, Clone)]
pub struct Greeting {
    pub version: Vec<u8>,
    pub connection_id: u32,
    pub nonce: [u8; 20],
    pub capabilities: u32,
    pub collation: u8,
    pub plugin: Option<Plugin>,
}

impl Greeting {
    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        if reader.u8()? != 10 {
            return Err(Malformed);
        }
        let version = reader.until_zero().to_vec();
        let connection_id = reader.u32()?;
        let head = reader.take(8)?;
        reader.u8()?;
        let low = reader.u16()?;
        let collation = reader.u8()?;
        reader.u16()?;
        let capabilities = u32::from(low) | u32::from(reader.u16()?) << 16;
        reader.take(11)?;
        let nonce = [head, reader.take(12)?].concat().try_into().map_err(|_| Malformed)?;
        reader.u8()?;
        let plugin = Plugin::named(reader.until_zero());
        Ok(Self { version, connection_id, nonce, capabilities, collation, plugin })
    }

    pub fn write(&self, out: &mut Outbox) {
        let (head, tail) = self.nonce.split_at(8);
        out.packet(|out| {
            out.put_u8(10);
            out.put_with_zero(&self.version);
            out.put_u32_le(self.connection_id);
            out.put_with_zero(head);
            out.put_u16_le(self.capabilities as u16);
            out.put_u8(self.collation);
            out.put_u16_le(status::AUTOCOMMIT);
            out.put_u16_le((self.capabilities >> 16) as u16);
            out.put_u8(21);
            out.put_bytes(0, 10);
            out.put_with_zero(tail);
            out.put_with_zero(self.plugin.map_or(b"", Plugin::name));
        });
    }
}

/// Who a client says it is, in a handshake response or a `COM_CHANGE_USER`.
#[derive(Debug, Clone)]
pub struct Login {
    pub capabilities: u32,
    pub collation: u16,
    pub user: Vec<u8>,
    pub proof: Vec<u8>,
    pub database: Vec<u8>,
    /// Drivers differ in the nonce that they use for `COM_CHANGE_USER`, so it is always sent again.
    pub changes_user: bool,
    pub plugin: Option<Plugin>,
    pub compression: Option<Algorithm>,
}

/// How a connection is compressed once the login is over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Algorithm {
    Zlib,
    Zstd { level: u8 },
}

/// Reads the end of a handshake response. As with MySQL, a client that offers both gets zlib.
fn compression_in(reader: &mut Reader<'_>, capabilities: u32) -> Option<Algorithm> {
    const DEFAULT_LEVEL: u8 = 3;
    if capabilities & COMPRESS != 0 {
        return Some(Algorithm::Zlib);
    } else if capabilities & ZSTD == 0 {
        return None;
    }
    let is_past_attributes = capabilities & CONNECT_ATTRS == 0 || reader.string().is_ok();
    let level = if is_past_attributes { reader.u8().ok() } else { None };
    Some(Algorithm::Zstd { level: level.unwrap_or(DEFAULT_LEVEL) })
}

/// Whether a client's first packet asks to start TLS.
pub fn is_tls_request(payload: &[u8]) -> bool {
    payload.len() == 32 && Reader(payload).u32().is_ok_and(|bits| bits & SSL != 0)
}

impl Login {
    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        let capabilities = reader.u32()?;
        if capabilities & PROTOCOL_41 == 0 {
            return Err(Malformed);
        }
        reader.u32()?;
        let collation = reader.u8()?.into();
        reader.take(23)?;
        let user = reader.until_zero().to_vec();
        let proof = if capabilities & PLUGIN_AUTH_LENENC != 0 {
            reader.string()?
        } else {
            short_string(&mut reader)?
        };
        let database = if capabilities & CONNECT_WITH_DB != 0 { reader.until_zero() } else { b"" };
        let plugin = plugin_in(&mut reader, capabilities);
        Ok(Self {
            capabilities,
            collation,
            user,
            proof: proof.into(),
            database: database.into(),
            changes_user: false,
            plugin,
            compression: compression_in(&mut reader, capabilities),
        })
    }

    /// `collation` is kept when the request names none.
    pub fn parse_change_user(
        body: &[u8],
        capabilities: u32,
        collation: u16,
    ) -> Result<Self, Malformed> {
        let mut reader = Reader(body);
        let user = reader.until_zero().to_vec();
        let proof = short_string(&mut reader)?.to_vec();
        let database = reader.until_zero().to_vec();
        let collation = reader.u16().unwrap_or(collation);
        let plugin = plugin_in(&mut reader, capabilities);
        Ok(Self {
            capabilities,
            collation,
            user,
            proof,
            database,
            changes_user: true,
            plugin,
            compression: None,
        })
    }

    pub fn write_tls_request(&self, out: &mut Outbox) {
        out.packet(|out| self.put_prefix(out));
    }

    /// The attributes need [`CONNECT_ATTRS`].
    pub fn write(&self, attributes: &[(&str, &str)], out: &mut Outbox) {
        let mut pairs = Vec::new();
        for (name, value) in attributes {
            pairs.put_string(name.as_bytes());
            pairs.put_string(value.as_bytes());
        }
        out.packet(|out| {
            self.put_prefix(out);
            out.put_with_zero(&self.user);
            out.put_string(&self.proof);
            out.put_with_zero(&self.database);
            out.put_with_zero(self.plugin.map_or(b"", Plugin::name));
            out.put_string(&pairs);
        });
    }

    fn put_prefix(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.capabilities);
        out.put_u32_le(1 << 30);
        out.put_u8(self.collation as u8);
        out.put_bytes(0, 23);
    }
}

fn short_string<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    let length = reader.u8()?;
    reader.take(length.into())
}

fn plugin_in(reader: &mut Reader<'_>, capabilities: u32) -> Option<Plugin> {
    if capabilities & PLUGIN_AUTH == 0 {
        return Some(Plugin::Native);
    }
    Plugin::named(reader.until_zero())
}

pub fn write_auth_switch(plugin: Plugin, nonce: &[u8], out: &mut Outbox) {
    out.packet(|out| {
        out.put_u8(0xfe);
        out.put_with_zero(plugin.name());
        out.put_with_zero(nonce);
    });
}
