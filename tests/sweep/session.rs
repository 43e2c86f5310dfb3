//! The session's side of an episode: settings, SET_VAR hints, variables and transactions.

use crate::generator::Generator;
use crate::schema::Clock;
use crate::script::{Settings, Step};
use crate::types::Oddities;

const DEFAULT_MODE: &str = "ONLY_FULL_GROUP_BY,STRICT_TRANS_TABLES,NO_ZERO_IN_DATE,NO_ZERO_DATE,\
    ERROR_FOR_DIVISION_BY_ZERO,NO_ENGINE_SUBSTITUTION";
const FLAGS: &str = "ALLOW_INVALID_DATES|ANSI_QUOTES|ERROR_FOR_DIVISION_BY_ZERO|HIGH_NOT_PRECEDENCE|\
    IGNORE_SPACE|NO_AUTO_VALUE_ON_ZERO|NO_BACKSLASH_ESCAPES|NO_DIR_IN_CREATE|NO_ENGINE_SUBSTITUTION|\
    NO_UNSIGNED_SUBTRACTION|NO_ZERO_DATE|NO_ZERO_IN_DATE|ONLY_FULL_GROUP_BY|PAD_CHAR_TO_FULL_LENGTH|\
    PAD_CHAR_TO_FULL_LENGTH|PIPES_AS_CONCAT|REAL_AS_FLOAT|STRICT_ALL_TABLES|STRICT_TRANS_TABLES|\
    TIME_TRUNCATE_FRACTIONAL|ANSI|TRADITIONAL";
const ZONES: &str = "'+00:00'|'+09:00'|'-08:00'|'+05:45'|'+14:00'|'-13:59'";

/// A literal for sql_mode with as many of `flags` as the episode's values allow.
fn mode_literal(flags: &str, oddities: Oddities) -> String {
    if !oddities.bad_dates {
        return format!("'{flags}'");
    }
    let allows =
        |flag: &&str| !flag.is_empty() && !flag.starts_with("NO_ZERO") && *flag != "TRADITIONAL";
    let flags = Vec::from_iter(flags.split(',').filter(allows).chain(["ALLOW_INVALID_DATES"]));
    format!("'{}'", flags.join(","))
}

pub fn first_settings(clock: Clock, oddities: Oddities) -> Settings {
    let timestamp = if clock == Clock::Frozen { "1710000000.25" } else { "default" };
    Settings::from([
        ("sql_mode", mode_literal(DEFAULT_MODE, oddities)),
        ("time_zone", "'+00:00'".into()),
        ("autocommit", "1".into()),
        ("timestamp", timestamp.into()),
    ])
}

impl Generator<'_> {
    fn sql_mode(&self) -> String {
        let dice = self.dice;
        let flags = dice.some(3, || dice.one_of(FLAGS)).join(",");
        let flags = match dice.below(10) {
            0 | 1 => DEFAULT_MODE.into(),
            2 => String::new(),
            3..6 => format!("{DEFAULT_MODE},{flags}"),
            _ => flags,
        };
        mode_literal(&flags, self.schema.oddities)
    }

    /// A variable and its next value.
    pub fn setting(&self) -> (&'static str, String) {
        let (name, values) = match self.dice.below(20) {
            0..9 => return ("sql_mode", self.sql_mode()),
            9..12 => ("time_zone", ZONES),
            12 | 13 => ("autocommit", "0|1|1"),
            14 => ("div_precision_increment", "0|2|4|9"),
            15 => ("sql_select_limit", "3|default|default"),
            16 => ("lc_time_names", "'de_DE'|'ja_JP'|'en_US'"),
            17 => ("default_week_format", "0|3|7"),
            18 if self.clock == Clock::Frozen => ("timestamp", "1709251199.999999|946684800"),
            _ => ("transaction_isolation", "'READ-COMMITTED'|'REPEATABLE-READ'|'SERIALIZABLE'"),
        };
        (name, self.dice.one_of(values).into())
    }

    /// Now and then a hint, to stand after the statement's first word.
    pub fn hint(&self) -> String {
        let dice = self.dice;
        let (tag, assignment) = match dice.below(60) {
            0..3 => ("SET_VAR time_zone", format!("time_zone = {}", dice.one_of(ZONES))),
            3 | 4 => ("SET_VAR sql_mode", format!("sql_mode = {}", self.sql_mode())),
            5 => ("SET_VAR precision", format!("div_precision_increment = {}", dice.below(9))),
            6 => ("SET_VAR select limit", format!("sql_select_limit = {}", dice.within(1..4))),
            _ => return String::new(),
        };
        self.tag(tag);
        format!("/*+ set_var({assignment}) */ ")
    }

    /// Whether a SELECT with this hint may be cut short although it has no LIMIT.
    pub fn is_limited(&self, hint: &str) -> bool {
        hint.contains("sql_select_limit")
            || self.settings.get("sql_select_limit").is_some_and(|limit| limit != "default")
    }

    /// An expression whose value comes from the session.
    pub fn session_value(&self) -> &'static str {
        self.tag("session value");
        if self.clock == Clock::Frozen && self.dice.chance(25) {
            return self.dice.one_of("now(6)|curdate()|utc_timestamp()|unix_timestamp()");
        }
        self.dice.one_of(
            "@@autocommit|@@time_zone|@@sql_mode|@@session.div_precision_increment|@v|database()|\
             @@transaction_isolation|last_insert_id()|cast(connection_id() = @me as signed)",
        )
    }

    pub fn session_step(&self) -> Step {
        let dice = self.dice;
        if dice.chance(70) {
            self.tag("transaction");
            return Step::session(
                dice.one_of("begin|start transaction|commit|commit|rollback").into(),
            );
        }
        self.tag("user variable");
        let source = self.source();
        let value = format!("count({})", source.number());
        let from = format!("from {} where {}", source.declared(), self.condition(&[source], 0));
        let sql = match dice.below(3) {
            0 => format!("set @v = {}", dice.below(7)),
            1 => format!("set @v = (select {value} {from})"),
            _ => format!("select {value} into @v {from}"),
        };
        Step { probes: vec!["select @v".into()], ..Step::session(sql) }
    }
}
