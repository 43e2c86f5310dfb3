//! Reads the case files.

const HEADING: &str = "-- case:";
const WARNS: &str = " -- warns";
const MARK: &str = " -- fails";

/// MySQL prepares no statement that starts so, or answers it otherwise once it is prepared.
const TEXT_ONLY: [&str; 18] = [
    "use ",
    "begin",
    "start transaction",
    "savepoint",
    "rollback to",
    "release",
    "lock",
    "unlock",
    "prepare",
    "execute",
    "deallocate",
    "show warnings",
    "select @@warning",
    "create procedure",
    "drop procedure",
    "create trigger",
    "create function",
    "drop function",
];

/// What the keyspace holds when a case starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Fixture,
    Empty,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub start: Start,
    pub name: &'static str,
    /// One statement on each line.
    pub body: &'static str,
}

pub struct Statement {
    pub sql: &'static str,
    pub must_fail: bool,
    pub any_warnings: bool,
}

impl Case {
    pub fn all_in(file: &'static str, start: Start) -> impl Iterator<Item = Self> {
        assert!(file.starts_with(HEADING), "a case file must start with `{HEADING}`");
        file.split(HEADING).skip(1).map(move |block| {
            let (name, body) = block.split_once('\n').unwrap();
            assert!(!body.is_empty(), "the case `{name}` has no statement");
            Self { start, name, body }
        })
    }

    /// The name as one word, which needs no quotes in a shell.
    pub fn identifier(self) -> String {
        let name = self.name.to_lowercase().replace('\'', "");
        let words = name.split(|letter: char| !letter.is_alphanumeric());
        Vec::from_iter(words.filter(|word| !word.is_empty())).join("_")
    }

    pub fn statements(self) -> impl Iterator<Item = Statement> {
        self.body.lines().map(|line| Statement {
            sql: line.trim_end_matches(MARK).trim_end_matches(WARNS),
            must_fail: line.ends_with(MARK),
            any_warnings: line.ends_with(WARNS),
        })
    }

    /// Whether the case leaves the fixture as it finds it.
    pub fn only_reads(self) -> bool {
        self.statements().all(|statement| statement.starts_with_any(&["select", "set", "("]))
    }
}

impl Statement {
    fn starts_with_any(&self, starts: &[&str]) -> bool {
        starts.iter().any(|start| self.sql.starts_with(start))
    }

    pub fn can_be_prepared(&self) -> bool {
        // MySQL warns of VALUES() when it prepares a statement, and a gather when it runs one.
        let warns_at_another_time = self.sql.contains("values(") && self.sql.contains(" select ");
        !warns_at_another_time && !self.starts_with_any(&TEXT_ONLY)
    }
}
