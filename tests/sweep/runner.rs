//! Plays an episode on the gate and on one MySQL. After a difference it makes the two sides equal
//! again, so that one fault is reported once.

use crate::report::{Class, Difference, Tally};
use crate::script::{Effect, Episode, RESET_VALUES, Step, is_for_gate};
use crate::support::client::Reply;
use crate::support::twins::{Manner, Twins, ask, difference};

const REFUSED: u16 = 1235;
/// The errors that one row of a write can raise.
const ROW_ERRORS: &[u16] = &[
    1048, 1062, 1263, 1264, 1265, 1292, 1364, 1365, 1366, 1367, 1369, 1406, 1416, 1423, 3059, 3140,
    3854, 3988,
];

pub struct Runner<'a> {
    twins: Twins,
    episode: &'a Episode,
    tally: Tally,
}

/// How the replies to one statement differ.
struct Mismatch {
    class: Class,
    text: String,
}

/// Leaves out what docs/sql.md allows to differ, and what the step says has no one right value.
fn comparable(mut reply: Reply, step: &Step) -> Reply {
    // A shard does not tell whether a CHECK OPTION has had a lone row ignored as new or as updated.
    let may_skip_update = step.sql.contains(" ignore ") && step.sql.contains(" on duplicate ");
    if may_skip_update && step.tags.contains("write through a view") {
        reply.message.clear();
    }
    // Under IGNORE_SPACE, MySQL's name for an expression can end in a space.
    for (name, _) in &mut reply.columns {
        name.truncate(name.trim_end().len());
    }
    if step.any_insert_id {
        reply.insert_id = reply.insert_id.min(1);
    }
    Reply { warnings: 0, status: 0, ..reply }
}

fn mismatch(gate: &Reply, plain: &Reply, step: &Step, manner: Manner) -> Option<Mismatch> {
    let is_row_error = |reply: &Reply| reply.error.is_some_and(|code| ROW_ERRORS.contains(&code));
    if step.any_row_error && is_row_error(gate) && is_row_error(plain) {
        return None;
    }
    let text = difference([gate, plain], manner)?;
    let class = match (gate.error, plain.error) {
        (Some(REFUSED), _) => Class::Refusal,
        (Some(_), None) => Class::NeedlessError,
        (None, Some(_)) => Class::MissedError,
        (Some(_), Some(_)) => Class::OtherError,
        (None, None) if gate.columns != plain.columns => Class::Columns,
        (None, None) => Class::Answer,
    };
    Some(Mismatch { class, text })
}

impl<'a> Runner<'a> {
    pub fn play(twins: Twins, episode: &'a Episode) -> Tally {
        let mut runner = Self { twins, episode, tally: Tally::default() };
        match runner.open() {
            Ok(()) => runner.play_steps(),
            Err(mismatch) => runner.record(0, mismatch),
        }
        runner.send_all(&episode.closing());
        runner.tally
    }

    fn open(&mut self) -> Result<(), Mismatch> {
        self.prepare(&self.episode.opening())?;
        for fixture in self.episode.fixtures.iter().filter(|fixture| fixture.load.is_some()) {
            self.look(&fixture.query(), Class::Setup)?;
        }
        Ok(())
    }

    fn play_steps(&mut self) {
        for (number, step) in self.episode.steps.iter().enumerate() {
            let Err(mismatch) = self.play_step(step) else { continue };
            self.record(number, mismatch);
            if let Err(mismatch) = self.resynchronise(step) {
                self.record(number, mismatch);
                return;
            }
        }
    }

    /// Reloads what `step` may have left unequal: the table that it wrote, and a temporary table,
    /// which goes with a connection that the gate drops.
    fn resynchronise(&mut self, step: &Step) -> Result<(), Mismatch> {
        if step.effect != Effect::Read {
            self.send_all(&[RESET_VALUES.into()]);
        }
        for fixture in &self.episode.fixtures {
            let is_suspect = fixture.is_temporary() || step.written.as_ref() == Some(&fixture.name);
            if is_suspect && self.look(&fixture.query(), Class::Setup).is_err() {
                self.prepare(&fixture.reload(&step.settings))?;
                self.look(&fixture.query(), Class::Setup)?;
            }
        }
        Ok(())
    }

    fn record(&mut self, number: usize, mismatch: Mismatch) {
        self.tally.differences.push(Difference::new(
            self.episode,
            number,
            mismatch.class,
            &mismatch.text,
        ));
    }

    fn send_all(&mut self, statements: &[String]) {
        for sql in statements {
            self.twins.gate.query(sql);
            if !is_for_gate(sql) {
                self.twins.plain.query(sql);
            }
        }
    }

    /// Runs statements that must succeed.
    fn prepare(&mut self, statements: &[String]) -> Result<(), Mismatch> {
        let failure = |text| Mismatch { class: Class::Setup, text };
        for sql in statements {
            if !is_for_gate(sql) {
                let reply = self.twins.plain.query(sql);
                if reply.error.is_some() {
                    return Err(failure(format!("  {sql}\n  plain: {}", reply.message)));
                }
            }
            let reply = self.twins.gate.query(sql);
            // A keyspace with one shard needs no VSchema.
            if reply.error.is_some() && !is_for_gate(sql) {
                return Err(failure(format!("  {sql}\n   gate: {}", reply.message)));
            }
        }
        Ok(())
    }

    fn play_step(&mut self, step: &Step) -> Result<(), Mismatch> {
        self.send_all(&step.before);
        let outcome = self.compare_replies(step);
        self.send_all(&step.after);
        outcome?;
        self.compare_table(step)
    }

    fn compare_replies(&mut self, step: &Step) -> Result<(), Mismatch> {
        let manner = Manner {
            binary: step.binary,
            ordered: step.ordered,
            any_warnings: true,
            ..Manner::default()
        };
        let gate = comparable(ask(&mut self.twins.gate, &step.sql, step.binary).remove(0), step);
        let plain = comparable(ask(&mut self.twins.plain, &step.sql, step.binary).remove(0), step);
        self.tally.count(step, &plain);
        if let Some(mut mismatch) = mismatch(&gate, &plain, step, manner) {
            if step.effect == Effect::Read
                && gate.error.is_none()
                && let Some(plan) = self.twins.agreeing_plan(&step.sql, manner)
            {
                mismatch.class = Class::Plan;
                mismatch.text += &format!("\n  MySQL agrees under {plan}");
            }
            return Err(mismatch);
        }
        if plain.error.is_none() {
            for probe in &step.probes {
                self.look(probe, Class::Probe)?;
            }
        }
        Ok(())
    }

    fn compare_table(&mut self, step: &Step) -> Result<(), Mismatch> {
        match &step.written {
            Some(table) => self.look(&self.episode.fixture(table).query(), Class::Table),
            None => Ok(()),
        }
    }

    /// Compares the answers to a read that shows the state of the two sides.
    fn look(&mut self, sql: &str, class: Class) -> Result<(), Mismatch> {
        self.tally.looks += 1;
        self.twins.gate.send(0x03, sql.as_bytes());
        let plain = self.twins.plain.query(sql);
        let gate = self.twins.gate.reply();
        let [gate, plain] = [gate, plain].map(|reply| comparable(reply, &Step::default()));
        match difference([&gate, &plain], Manner::default()) {
            None if plain.error.is_none() => Ok(()),
            None => {
                Err(Mismatch { class: Class::Setup, text: format!("  {sql}\n  {}", plain.message) })
            }
            Some(text) => Err(Mismatch { class, text: format!("  then: {sql}\n{text}") }),
        }
    }
}
