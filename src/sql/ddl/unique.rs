//! Reads the clauses that add a unique key to a table.

use crate::sql::text::Text;

/// A key on whole columns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UniqueKey {
    /// As MySQL will most likely call it.
    pub name: String,
    pub columns: Vec<String>,
}

impl UniqueKey {
    /// Those of an `ALTER TABLE` or a `CREATE INDEX` that have a list of columns.
    pub fn declared_in(text: &Text<'_>) -> Vec<Self> {
        let starts = text.outermost(0..text.len()).filter(|&at| {
            let is_constraint =
                (1..=2).any(|back| at > back && text.are(at - back - 1, &["ADD", "CONSTRAINT"]));
            text.is_any(at, &["UNIQUE", "PRIMARY"])
                && (is_constraint || text.follows(at, &["ADD", "CREATE"]))
        });
        starts.filter_map(|at| Self::read(text, at)).collect()
    }

    fn read(text: &Text<'_>, at: usize) -> Option<Self> {
        let open = (at..text.len()).find(|&at| text.is(at, "("))?;
        let column = |part: std::ops::Range<usize>| {
            text.name(part.start).filter(|_| !text.is(part.start + 1, "("))
        };
        let columns: Vec<String> =
            text.list(text.inside(open)?).into_iter().map(column).collect::<Option<_>>()?;
        let own = text.past_any(at + 1, &["KEY", "INDEX"]);
        let name = match text.name(own).filter(|_| !text.is(own, "USING")) {
            _ if text.is(at, "PRIMARY") => "PRIMARY".into(),
            Some(name) => name,
            None if !text.follows(at, &["ADD", "CONSTRAINT"]) => text.name(at - 1)?,
            None => columns.first()?.clone(),
        };
        Some(Self { name, columns })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    fn read(sql: &str) -> String {
        let keys = UniqueKey::declared_in(&Lexed::whole(sql, Dialect::default()).unwrap().text());
        Vec::from_iter(keys.iter().map(|key| format!("{}:{}", key.name, key.columns.join(","))))
            .join(" ")
    }

    #[test]
    fn reads_the_keys_on_whole_columns() {
        assert_eq!(read("create unique index i using btree on t (a, b desc)"), "i:a,b");
        assert_eq!(
            read(
                "alter table t add unique (a), add constraint c unique key (b), add unique index i (c), add primary key (d)"
            ),
            "a:a c:b i:c PRIMARY:d"
        );
        assert_eq!(
            read(
                "alter table t add e int unique, add unique (a(3)), add unique ((a + 1)), drop primary key"
            ),
            ""
        );
    }
}
