//! Online schema changes, as a client sees them.

use super::client::Client;
use super::demo::wait_for;

impl Client {
    /// A column of a migration's first row.
    #[track_caller]
    pub fn migration(&mut self, id: &str, column: &str) -> String {
        let reply = self.query(format!("show vitess_migrations like '{id}'"));
        let at = reply.columns.iter().position(|(name, _)| name == column);
        reply.cells(&reply.rows[0]).swap_remove(at.unwrap())
    }

    /// Waits for a migration's end, and returns its state and its message.
    #[track_caller]
    pub fn outcome(&mut self, id: &str) -> String {
        let is_over = |state: &String| !["queued", "running"].contains(&state.as_str());
        let mut said = String::new();
        let state = wait_for("a migration's end", || {
            let now = ["stage", "message"].map(|column| self.migration(id, column)).join(": ");
            if std::mem::replace(&mut said, now) != said {
                eprintln!("{id} {said}");
            }
            Some(self.migration(id, "migration_status")).filter(is_over)
        });
        format!("{state}: {}", self.migration(id, "message"))
    }

    /// Runs a statement that makes a migration, and returns the id once that is complete.
    #[track_caller]
    pub fn migrate(&mut self, sql: &str) -> String {
        let id = self.ok(sql);
        assert_eq!(self.outcome(&id), "complete: ", "{sql}");
        id
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self, id: &str) {
        wait_for("a migration's copy", || {
            assert_ne!(
                self.migration(id, "migration_status"),
                "failed",
                "{}",
                self.migration(id, "message")
            );
            (self.migration(id, "stage") == "ready to complete").then_some(())
        });
    }
}
