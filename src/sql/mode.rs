//! A value of `sql_mode`, as MySQL prints it.

/// The flags that decide how a statement's text is read.
const LEXICAL: &[&str] = &[
    "ANSI",
    "ANSI_QUOTES",
    "HIGH_NOT_PRECEDENCE",
    "IGNORE_SPACE",
    "NO_BACKSLASH_ESCAPES",
    "PIPES_AS_CONCAT",
];
/// MySQL prints these beside the flags that they stand for, and would set those again.
const COMBINATIONS: &[&str] = &["ANSI", "TRADITIONAL"];
pub const STRICT: &[&str] = &["STRICT_ALL_TABLES", "STRICT_TRANS_TABLES"];

#[derive(Debug, Clone, Copy)]
pub struct SqlMode<'a>(pub &'a str);

impl<'a> SqlMode<'a> {
    fn flags(self) -> impl Iterator<Item = &'a str> {
        self.0.split_terminator(',')
    }

    pub fn has(self, flag: &str) -> bool {
        self.flags().any(|own| own == flag)
    }

    pub fn is_strict(self) -> bool {
        STRICT.iter().any(|flag| self.has(flag))
    }

    pub fn changed(self, removed: &[&str], added: &[&'a str]) -> String {
        let kept =
            self.flags().filter(|flag| !removed.contains(flag) && !COMBINATIONS.contains(flag));
        kept.chain(added.iter().copied()).collect::<Vec<_>>().join(",")
    }

    /// This mode, but reading text as `lexed_by` does.
    pub fn reading_as(self, lexed_by: Self) -> String {
        let lexical = lexed_by.flags().filter(|flag| LEXICAL.contains(flag) && *flag != "ANSI");
        let others = self.flags().filter(|flag| !LEXICAL.contains(flag));
        lexical.chain(others).collect::<Vec<_>>().join(",")
    }
}
