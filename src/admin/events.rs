//! The last lines of the log, for the status page.

use std::collections::VecDeque;
use std::fmt::{Debug, Write};

use parking_lot::Mutex;
use serde::Serialize;
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

const KEPT: usize = 100;

static RECENT: Mutex<VecDeque<Event>> = Mutex::new(VecDeque::new());

#[derive(Debug, Clone, Serialize)]
pub struct Event {
    time: String,
    level: &'static str,
    message: String,
    details: String,
}

impl Visit for Event {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let value = format!("{value:?}");
        match field.name() {
            "message" => self.message = value,
            name => drop(write!(self.details, "{name}={value:.300} ")),
        }
    }
}

/// Newest first.
pub fn recent() -> Vec<Event> {
    RECENT.lock().iter().cloned().collect()
}

pub struct Recorder;

impl<S: Subscriber> Layer<S> for Recorder {
    fn on_event(&self, logged: &tracing::Event<'_>, _: Context<'_, S>) {
        let (time, level) = (crate::clock::timestamp(), logged.metadata().level().as_str());
        let mut event = Event { time, level, message: String::new(), details: String::new() };
        logged.record(&mut event);
        let mut recent = RECENT.lock();
        recent.push_front(event);
        recent.truncate(KEPT);
    }
}
