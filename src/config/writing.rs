//! What the commands that write a config file share.

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use toml_edit::DocumentMut;

/// The ports that a gate listens on, on loopback.
#[derive(Args)]
pub struct Ports {
    /// The port for MySQL clients [default: 15306]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The port for commands and metrics [default: 15000]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    admin_port: Option<u16>,
    /// The port for Vitess's VStream API [default: 15999]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    grpc_port: Option<u16>,
}

impl Ports {
    /// Each, or its default. Fails if two are the same.
    pub fn all(&self) -> Result<[u16; 3]> {
        let [mysql, admin, grpc] =
            [(self.port, 15306), (self.admin_port, 15000), (self.grpc_port, 15999)]
                .map(|(given, default)| given.unwrap_or(default));
        ensure!(
            mysql != admin && mysql != grpc && admin != grpc,
            "--port, --admin-port and --grpc-port must differ"
        );
        Ok([mysql, admin, grpc])
    }

    /// Returns the config with those that were given, and the rest as it is.
    pub fn write_into(&self, config: &str) -> Result<String> {
        let mut document: DocumentMut = config.parse()?;
        for (table, port) in
            [("mysql", self.port), ("admin", self.admin_port), ("grpc", self.grpc_port)]
        {
            if let Some(port) = port {
                set(&mut document, table, "listen", format!("127.0.0.1:{port}").into());
            }
        }
        Ok(document.to_string())
    }
}

pub fn set(document: &mut DocumentMut, table: &str, key: &str, value: toml_edit::Value) {
    if let Some(table) = document.entry(table).or_insert(toml_edit::table()).as_table_like_mut() {
        table.insert(key, value.into());
    }
}

pub fn random_secret() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
