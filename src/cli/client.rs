//! The commands' side of the admin API.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use ureq::http::{Method, Request};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::admin::status::Status;
use crate::config::Config;
use crate::control::arguments::Command;
use crate::net::tls::{certificates, provider};

pub struct Client(pub Config);

impl Client {
    /// Returns the body of a good answer.
    pub fn call(&self, method: Method, path: &str, body: &[u8]) -> Result<String> {
        Ok(self.send(method, path, body)?.with_config().limit(1 << 30).read_to_string()?)
    }

    /// For an answer that goes on and on.
    pub fn open(&self, path: &str, body: &[u8]) -> Result<impl std::io::Read + use<>> {
        Ok(self.send(Method::POST, path, body)?.into_reader())
    }

    fn send(&self, method: Method, path: &str, body: &[u8]) -> Result<ureq::Body> {
        let address = match self.0.admin_listen() {
            SocketAddr::V4(any) if any.ip().is_unspecified() => {
                (Ipv4Addr::LOCALHOST, any.port()).into()
            }
            SocketAddr::V6(any) if any.ip().is_unspecified() => {
                (Ipv6Addr::LOCALHOST, any.port()).into()
            }
            address => address,
        };
        // A command returns when its work is done, which for a copy can take days.
        let timeout = (method == Method::GET).then_some(std::time::Duration::from_secs(10));
        let (mut origin, mut tls) = (format!("http://{address}"), TlsConfig::builder());
        if let Some((ca, name)) = self.0.admin_trust() {
            origin = name.map_or(format!("https://{address}"), |name| {
                format!("https://{name}:{}", address.port())
            });
            let roots =
                certificates(&ca)?.into_iter().map(|root| Certificate::from_der(&root).to_owned());
            tls = tls
                .root_certs(RootCerts::from(roots))
                .unversioned_rustls_crypto_provider(provider());
        }
        let mut request = Request::builder().method(&method).uri(format!("{origin}/api/{path}"));
        if !(method == Method::GET
            && self.0.admin_listen().ip().is_loopback()
            && path != "hot-keys")
            && let Some(token) = self.0.admin_token()?
        {
            request = request.header("Authorization", format!("Bearer {}", token.0));
        }
        let agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .tls_config(tls.build());
        let agent = agent.timeout_global(timeout).build().new_agent();
        let response = agent.run(request.body(body)?);
        let mut response = response.with_context(|| {
            format!(
                "no gate answers at {address}; start one with `shardgate serve` or `shardgate demo`"
            )
        })?;
        if !response.status().is_success() {
            let text = response.body_mut().read_to_string()?;
            bail!("{}", field(&text, "error").unwrap_or(format!("{}: {text}", response.status())));
        }
        Ok(response.into_body())
    }

    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_str(&self.call(Method::GET, "status", b"")?)?)
    }

    /// Has the controller carry out a command, and returns its message.
    pub fn command(&self, command: &Command) -> Result<String> {
        let tagged = serde_json::to_value(command)?;
        let named = tagged.as_object().and_then(|fields| fields.iter().next());
        let (name, arguments) = named.context("a command has a name")?;
        self.change(Method::POST, &format!("commands/{name}"), &serde_json::to_vec(arguments)?)
    }

    /// Returns the gate's message.
    pub fn change(&self, method: Method, path: &str, body: &[u8]) -> Result<String> {
        field(&self.call(method, path, body)?, "message")
            .context("the gate's answer has no message")
    }
}

fn field(json: &str, name: &str) -> Option<String> {
    Some(serde_json::from_str::<Value>(json).ok()?.get(name)?.as_str()?.into())
}
