//! The session variables whose values the gate keeps, and no backend connection has.

use std::sync::Arc;

use crate::catalog::schema::ServerDefaults;
use crate::sql::options::{GateOption, TransactionMode};
use crate::sql::quote;
use crate::wire::ok::Tracked;

#[derive(Debug, Clone, Default)]
pub struct Options {
    pub read_your_writes: bool,
    pub allow_scatter: bool,
    pub batch_reads: bool,
    /// 0 is none.
    pub query_timeout_ms: u64,
    pub transaction_mode: TransactionMode,
    pub consistent_reads: bool,
    pub ddl_strategy: Arc<str>,
    pub wait_timeout_seconds: u64,
    pub track_schema: bool,
    pub track_state_change: bool,
    /// Names with commas between them, or `*`.
    pub track_variables: Arc<str>,
}

impl Options {
    /// Those that a client of this server starts with. The gate's own are off.
    pub fn of_server(defaults: &ServerDefaults, interactive: bool) -> Self {
        Self {
            wait_timeout_seconds: match interactive {
                true => defaults.interactive_timeout_seconds,
                false => defaults.wait_timeout_seconds,
            },
            track_schema: true,
            track_variables: defaults.tracked_variables.clone(),
            ..Self::default()
        }
    }

    /// The value as `SHOW VARIABLES` and session tracking give it. The transaction machine has
    /// that of `autocommit`.
    pub fn text(&self, option: GateOption) -> String {
        let switch = |on| if on { "ON" } else { "OFF" }.to_owned();
        match option {
            GateOption::ReadYourWrites => switch(self.read_your_writes),
            GateOption::AllowScatter => switch(self.allow_scatter),
            GateOption::BatchReads => switch(self.batch_reads),
            GateOption::QueryTimeout => self.query_timeout_ms.to_string(),
            GateOption::TransactionMode => self.transaction_mode.name().into(),
            GateOption::ConsistentReads => switch(self.consistent_reads),
            GateOption::DdlStrategy => self.ddl_strategy.to_string(),
            GateOption::WaitTimeout => self.wait_timeout_seconds.to_string(),
            GateOption::TrackSchema => switch(self.track_schema),
            GateOption::TrackStateChange => switch(self.track_state_change),
            GateOption::TrackVariables => self.track_variables.to_string(),
            GateOption::Autocommit => switch(true),
            GateOption::TrackGtids | GateOption::TrackTransactionInfo => switch(false),
        }
    }

    /// An expression with the value and the type of `@@option`.
    pub fn sql(&self, option: GateOption) -> String {
        let unsigned = |number: u64| format!("CAST({number} AS UNSIGNED)");
        let signed = |on: bool| format!("CAST({} AS SIGNED)", u8::from(on));
        match option {
            GateOption::ReadYourWrites => unsigned(self.read_your_writes.into()),
            GateOption::AllowScatter => unsigned(self.allow_scatter.into()),
            GateOption::BatchReads => unsigned(self.batch_reads.into()),
            GateOption::QueryTimeout => unsigned(self.query_timeout_ms),
            GateOption::ConsistentReads => unsigned(self.consistent_reads.into()),
            GateOption::WaitTimeout => unsigned(self.wait_timeout_seconds),
            GateOption::TrackSchema => signed(self.track_schema),
            GateOption::TrackStateChange => signed(self.track_state_change),
            _ => quote::bytes("utf8mb4", self.text(option).as_bytes()),
        }
    }

    /// Sets a variable to a valid value in the form of [`Self::text`].
    pub fn adopt(&mut self, option: GateOption, value: &str) {
        let on = value == "ON";
        let number = value.parse().unwrap_or(0);
        match option {
            GateOption::ReadYourWrites => self.read_your_writes = on,
            GateOption::AllowScatter => self.allow_scatter = on,
            GateOption::BatchReads => self.batch_reads = on,
            GateOption::QueryTimeout => self.query_timeout_ms = number,
            GateOption::TransactionMode => {
                self.transaction_mode = TransactionMode::named(value).unwrap_or_default()
            }
            GateOption::ConsistentReads => self.consistent_reads = on,
            GateOption::DdlStrategy => self.ddl_strategy = value.into(),
            GateOption::WaitTimeout => self.wait_timeout_seconds = number,
            GateOption::TrackSchema => self.track_schema = on,
            GateOption::TrackStateChange => self.track_state_change = on,
            GateOption::TrackVariables => self.track_variables = value.into(),
            GateOption::Autocommit | GateOption::TrackGtids | GateOption::TrackTransactionInfo => {}
        }
    }

    /// Of all changes to the session, those that the client wants to hear of.
    pub fn filter(&self, mut changes: Tracked) -> Option<Box<Tracked>> {
        let is_tracked = |name: &str| {
            let mut wanted = self.track_variables.split(',').map(str::trim);
            wanted.any(|wanted| wanted == "*" || wanted.eq_ignore_ascii_case(name))
        };
        changes.variables.retain(|(name, _)| is_tracked(name));
        changes.schema.take_if(|_| !self.track_schema);
        changes.state_changed &= self.track_state_change;
        (!changes.is_empty()).then(|| Box::new(changes))
    }
}
