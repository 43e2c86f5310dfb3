//! Runs one case on the gate and on a plain MySQL, in both protocols.

use crate::case::{Case, Statement};
use crate::clusters::Pair;
use crate::support::client::{APP, Login};
use crate::support::twins::{Manner, Twins, is_ordered};

/// The error has every statement that went wrong.
pub fn run(case: Case, pair: &mut Pair) -> Result<(), String> {
    // The client of the binary protocol is also the one without DEPRECATE_EOF.
    for (binary, login) in [(false, APP), (true, Login { flags: 0, ..APP })] {
        let mut twins = pair.connect(login, case);
        let mut faults = Vec::new();
        for statement in case.statements() {
            faults.extend(check(&mut twins, &statement, binary).err());
            pair.interleave_other_client(case.start);
        }
        if !faults.is_empty() {
            let protocol = if binary { "binary" } else { "text" };
            return Err(format!("in the {protocol} protocol:\n{}", faults.join("\n")));
        }
    }
    Ok(())
}

fn check(twins: &mut Twins, statement: &Statement, binary: bool) -> Result<(), String> {
    let sql = statement.sql;
    if sql.starts_with("alter vschema") {
        twins.gate.ok(sql);
        return Ok(());
    }
    let binary = binary && statement.can_be_prepared();
    let any_warnings = statement.any_warnings;
    let manner = Manner { binary, ordered: is_ordered(sql), any_warnings, ..Manner::default() };
    let results = twins.compare_results(sql, sql, manner)?;
    match (results.iter().find(|result| result.error.is_some()), statement.must_fail) {
        (Some(failure), false) => {
            Err(format!("{sql}\n  fails, but is not marked: {}", failure.message))
        }
        (None, true) => Err(format!("{sql}\n  is marked to fail, but succeeds")),
        _ => Ok(()),
    }
}
