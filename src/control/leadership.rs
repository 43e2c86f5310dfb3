//! Which gate is the controller.

use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::watch;

use super::{Controller, Recovery};
use crate::catalog::Directory;
use crate::vstream::Engine;

pub struct Leadership {
    directory: Arc<Directory>,
    engine: Arc<Engine>,
    recovery: Recovery,
    controller: watch::Sender<Option<Arc<Controller>>>,
}

struct EndOfTerm<'a>(&'a Controller);

impl Drop for EndOfTerm<'_> {
    fn drop(&mut self) {
        self.0.runners.clear();
        self.0.work.clear();
    }
}

impl Leadership {
    pub fn new(engine: Arc<Engine>, recovery: Recovery) -> Arc<Self> {
        Arc::new(Self {
            directory: engine.directory.clone(),
            engine,
            recovery,
            controller: watch::Sender::new(None),
        })
    }

    /// Waits until this gate is the controller.
    pub async fn controller(&self) -> Arc<Controller> {
        let mut current = self.controller.subscribe();
        loop {
            if let Some(controller) = current.borrow_and_update().clone() {
                return controller;
            }
            current.changed().await.ok();
        }
    }

    /// Takes office whenever it is free. All of a term's work is dropped when the term ends.
    pub async fn run(self: Arc<Self>) {
        loop {
            let term = self.directory.topology.campaign().await;
            tracing::info!(gate = term.gate(), "this gate is the controller");
            let (directory, recovery) = (self.directory.clone(), self.recovery);
            let controller = Arc::new(Controller {
                directory,
                term: term.clone(),
                recovery,
                work: DashMap::new(),
                engine: self.engine.clone(),
                runners: DashMap::new(),
                meters: Default::default(),
                entry_failures: Default::default(),
            });
            self.controller.send_replace(Some(controller.clone()));
            // The rebuilds in it hold the controller, and must end with the term even after a panic.
            let _end_of_term = EndOfTerm(&controller);
            tokio::select! {
                () = term.end_of_term() => {}
                () = controller.clone().run() => {}
                () = controller.clone().take_requests() => {}
            }
            self.controller.send_replace(None);
            tracing::warn!(gate = term.gate(), "this gate is no longer the controller");
        }
    }
}
