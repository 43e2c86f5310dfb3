//! The ways in which the load's clients set up their sessions and frame their transactions.

use rand::RngExt;
use rand::rngs::StdRng;

#[derive(Clone, Copy)]
pub struct Habit {
    autocommit: bool,
    isolation: &'static str,
}

pub const HABITS: [Habit; 4] = [
    Habit { autocommit: true, isolation: "repeatable read" },
    Habit { autocommit: true, isolation: "read committed" },
    Habit { autocommit: false, isolation: "repeatable read" },
    Habit { autocommit: false, isolation: "read committed" },
];

impl Habit {
    /// The first statement of a connection.
    pub fn setup(self) -> String {
        format!("set session transaction isolation level {}", self.isolation)
    }

    /// Adds what makes the statements one transaction, and commits it.
    pub fn frame(self, statements: Vec<String>, random: &mut StdRng) -> Vec<String> {
        let (first, last) = match self.autocommit {
            true if statements.len() == 1 => return statements,
            true => ("begin", "commit"),
            false if random.random() => ("set autocommit = 0", "commit"),
            false => ("set autocommit = 0", "set autocommit = 1"),
        };
        [vec![first.into()], statements, vec![last.into()]].concat()
    }
}
