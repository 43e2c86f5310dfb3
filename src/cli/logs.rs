//! Where log lines go: to stderr, and to the status page.

use std::io::IsTerminal;

use clap::ValueEnum;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use super::stderr::Stderr;
use crate::admin::events::Recorder;

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub fn start(format: Format, level: &str, stderr: Stderr) {
    let filter = EnvFilter::try_from_env("SHARDGATE_LOG")
        .unwrap_or_else(|_| EnvFilter::new(format!("shardgate={level}")));
    let lines = fmt::layer()
        .with_target(false)
        .with_writer(move || stderr.clone())
        .log_internal_errors(false);
    let lines = match format {
        Format::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    let events = Recorder.with_filter(EnvFilter::new("shardgate=info,shardgate::slow=off"));
    tracing_subscriber::registry().with(lines.with_filter(filter)).with(events).init();
}
