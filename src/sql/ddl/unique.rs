//! Reads the clauses that add a unique key to a table.

use crate::sql::text::{Span, Text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeclaredKey {
    /// As MySQL will most likely call it.
    pub name: String,
    pub parts: Vec<DeclaredPart>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DeclaredPart {
    /// With the length of its prefix.
    Column(String, Option<usize>),
    Expression(Span),
}

impl DeclaredKey {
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
        let part = |part: Span| match text.inside(part.start) {
            Some(expression) => Some(DeclaredPart::Expression(expression)),
            None => {
                let length = text
                    .inside(part.start + 1)
                    .and_then(|own| str::from_utf8(text.bytes(own.start)).ok());
                Some(DeclaredPart::Column(
                    text.name(part.start)?,
                    length.and_then(|own| own.parse().ok()),
                ))
            }
        };
        let parts: Vec<_> =
            text.list(text.inside(open)?).into_iter().map(part).collect::<Option<_>>()?;
        let own = text.past_any(at + 1, &["KEY", "INDEX"]);
        let name = match text.name(own).filter(|_| !text.is(own, "USING")) {
            _ if text.is(at, "PRIMARY") => "PRIMARY".into(),
            Some(name) => name,
            None if !text.follows(at, &["ADD", "CONSTRAINT"]) => text.name(at - 1)?,
            None => match parts.first()? {
                DeclaredPart::Column(name, _) => name.clone(),
                DeclaredPart::Expression(_) => "functional_index".into(),
            },
        };
        Some(Self { name, parts })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    fn read(sql: &str) -> String {
        let keys = DeclaredKey::declared_in(&Lexed::whole(sql, Dialect::default()).unwrap().text());
        let part = |part: &DeclaredPart| match part {
            DeclaredPart::Column(name, length) => {
                format!("{name}{}", length.map_or(String::new(), |own| own.to_string()))
            }
            DeclaredPart::Expression(span) => format!("{} tokens", span.len()),
        };
        let key = |key: &DeclaredKey| {
            format!("{}:{}", key.name, Vec::from_iter(key.parts.iter().map(part)).join(","))
        };
        Vec::from_iter(keys.iter().map(key)).join(" ")
    }

    #[test]
    fn reads_the_keys_that_have_a_list_of_parts() {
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
            "a:a3 functional_index:3 tokens"
        );
    }
}
