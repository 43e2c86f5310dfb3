//! Counts what ran and describes what differed.

use std::collections::BTreeMap;
use std::fmt;

use crate::script::{Effect, Episode, Step, set_all};
use crate::support::client::Reply;

/// Errors that mean the generator wrote nonsense: bad syntax, or an unknown or ambiguous name.
const NONSENSE: &[u16] = &[1052, 1054, 1064, 1146];
/// A run shorter than this may miss the shares below by chance.
const FAIR_SAMPLE: u64 = 2000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// Other rows, affected rows or insert id.
    Answer,
    /// Other names or types of columns.
    Columns,
    /// The replies agree, but the written table does not.
    Table,
    /// The replies agree, but what the statement left in the session, or an invariant, does not.
    Probe,
    Refusal,
    NeedlessError,
    MissedError,
    OtherError,
    /// MySQL gives the gate's answer under another plan.
    Plan,
    /// The tables could not be made, loaded or read.
    Setup,
}

pub struct Difference {
    pub seed: u64,
    pub number: usize,
    pub class: Class,
    text: String,
}

#[derive(Default)]
pub struct Tally {
    pub differences: Vec<Difference>,
    /// Probes and comparisons of tables, which do not count as statements.
    pub looks: u64,
    pub statements: u64,
    reads: u64,
    reads_with_rows: u64,
    writes: u64,
    writes_with_changes: u64,
    /// The plain server's, by code.
    errors: BTreeMap<u16, u64>,
    nonsense: Vec<String>,
}

impl Difference {
    pub fn new(episode: &Episode, number: usize, class: Class, replies: &str) -> Self {
        let step = &episode.steps[number];
        let protocol = if step.binary { "binary" } else { "text" };
        let mut lines = vec![
            format!(
                "seed {} statement {number}: {class:?}, {protocol} protocol, {:?}",
                episode.seed, step.tags
            ),
            format!("  {};", set_all(&step.settings)),
        ];
        // A view comes after its table, so going backwards finds the table in the view's text.
        let mut involved = step.sql.clone();
        for fixture in episode.fixtures.iter().rev() {
            if class == Class::Setup || involved.contains(&fixture.name) {
                involved += &fixture.create.concat();
                lines.splice(2..2, fixture.create.iter().map(|sql| format!("  {sql};")));
            }
        }
        lines.extend(step.before.iter().chain([&step.sql]).map(|sql| format!("  {sql};")));
        lines.extend(replies.lines().map(|line| format!("{line:.1200}")));
        Self { seed: episode.seed, number, class, text: lines.join("\n") }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

impl Tally {
    pub fn count(&mut self, step: &Step, plain: &Reply) {
        self.statements += 1;
        match step.effect {
            Effect::Read => {
                self.reads += 1;
                self.reads_with_rows += u64::from(!plain.rows.is_empty());
            }
            Effect::Write => {
                self.writes += 1;
                self.writes_with_changes += u64::from(plain.affected > 0);
            }
            Effect::Session => {}
        }
        if let Some(code) = plain.error {
            *self.errors.entry(code).or_default() += 1;
            // A table that is made from a query keeps a default whose column it may lack.
            if NONSENSE.contains(&code) && !plain.message.ends_with("'default value expression'") {
                self.nonsense.push(format!("{}\n  {}", step.sql, plain.message));
            }
        }
    }

    pub fn add(&mut self, other: Self) {
        self.differences.extend(other.differences);
        self.looks += other.looks;
        self.statements += other.statements;
        self.reads += other.reads;
        self.reads_with_rows += other.reads_with_rows;
        self.writes += other.writes;
        self.writes_with_changes += other.writes_with_changes;
        for (code, count) in other.errors {
            *self.errors.entry(code).or_default() += count;
        }
        self.nonsense.extend(other.nonsense);
    }

    fn failed(&self) -> u64 {
        self.errors.values().sum()
    }

    /// A run in which little succeeds or changes would find no difference either.
    pub fn assert_not_tame(&self) {
        assert!(self.nonsense.is_empty(), "invalid statements:\n{}", self.nonsense.join("\n"));
        if self.statements >= FAIR_SAMPLE {
            assert!(self.failed() < self.statements / 5, "too many statements fail");
            assert!(self.reads_with_rows > self.reads / 2, "too few reads give rows");
            assert!(self.writes_with_changes > self.writes / 2, "too few writes change rows");
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut classes = BTreeMap::<Class, u64>::new();
        for difference in &self.differences {
            *classes.entry(difference.class).or_default() += 1;
        }
        writeln!(
            out,
            "{} statements, and {} looks at what they left",
            self.statements, self.looks
        )?;
        writeln!(out, "{} reads, {} with rows", self.reads, self.reads_with_rows)?;
        writeln!(out, "{} writes, {} with changes", self.writes, self.writes_with_changes)?;
        writeln!(out, "{} errors of MySQL's: {:?}", self.failed(), self.errors)?;
        write!(out, "{} differences: {classes:?}", self.differences.len())
    }
}
