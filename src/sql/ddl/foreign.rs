//! Foreign keys, and the clauses that declare them.

use crate::sql::text::{Span, Text};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ForeignKey {
    /// With its database if that is another, so that it matches no table of the keyspace.
    pub parent: String,
    /// Pairs of a column here and a column of the parent.
    pub columns: Vec<(String, String)>,
    pub on_delete: Rule,
    pub on_update: Rule,
    /// The further columns of the indexes that start with its own. InnoDB looks for the parent
    /// whenever it writes an entry of such an index.
    pub indexed_with: Vec<String>,
}

/// What a change of a parent means for its children.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Rule {
    /// The same as `Restrict`, but for the words of an error.
    #[default]
    NoAction,
    Restrict,
    Cascade,
    SetNull,
}

impl Rule {
    const NAMED: [(&str, Self); 3] =
        [("RESTRICT", Self::Restrict), ("CASCADE", Self::Cascade), ("SET NULL", Self::SetNull)];

    pub fn named(words: &str) -> Self {
        Self::NAMED
            .iter()
            .find(|(known, _)| *known == words)
            .map_or(Self::NoAction, |(_, rule)| *rule)
    }

    /// `None` for the rule that MySQL does not print.
    pub fn words(self) -> Option<&'static str> {
        Self::NAMED.iter().find(|(_, rule)| *rule == self).map(|(words, _)| *words)
    }

    pub fn changes_children(self) -> bool {
        matches!(self, Self::Cascade | Self::SetNull)
    }
}

impl ForeignKey {
    pub fn child_columns(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|(ours, _)| ours.as_str())
    }

    pub fn parent_columns(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().map(|(_, theirs)| theirs.as_str())
    }

    /// The `FOREIGN KEY` clauses of a statement about a table in `database`.
    pub fn declared_in(text: &Text<'_>, database: &str) -> Vec<Self> {
        let starts = (0..text.len())
            .filter(|&at| text.are(at, &["FOREIGN", "KEY"]) && !text.follows(at, &["DROP"]));
        starts.filter_map(|at| Self::read(text, at + 2, database)).collect()
    }

    fn read(text: &Text<'_>, at: usize, database: &str) -> Option<Self> {
        let names = |list: Span| -> Option<Vec<String>> {
            text.list(list).into_iter().map(|part| text.name(part.start)).collect()
        };
        let open = at + usize::from(!text.is(at, "("));
        let ours = names(text.inside(open)?)?;
        let (parent, open) = text.object(text.past(text.step(open), &["REFERENCES"]))?;
        let columns = ours.into_iter().zip(names(text.inside(open)?)?).collect();
        let parent = match parent.database.filter(|other| other != database) {
            Some(other) => format!("{other}.{}", parent.name),
            None => parent.name,
        };
        let rest = (text.step(open)..text.len()).take_while(|&at| !text.is_any(at, &[",", ")"]));
        let rule = |event| match rest.clone().find(|&at| text.are(at, &["ON", event])) {
            Some(at) if text.are(at + 2, &["SET", "NULL"]) => Rule::SetNull,
            Some(at) => Rule::named(&text.keyword(at + 2)),
            None => Rule::NoAction,
        };
        let (on_delete, on_update) = (rule("DELETE"), rule("UPDATE"));
        Some(Self { parent, columns, on_delete, on_update, indexed_with: Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::lexer::Dialect;
    use crate::sql::split::Lexed;

    #[test]
    fn reads_each_clause_with_its_own_rules() {
        let sql = "alter table c drop foreign key old, add constraint k foreign key i (a, `b`) references shop.p (x, y) \
            on update set null, add (d int, foreign key (d) references other.q (id) on delete cascade)";
        let lexed = Lexed::whole(sql, Dialect::default()).unwrap();
        let keys = ForeignKey::declared_in(&lexed.text(), "shop");
        let read =
            keys.iter().map(|key| (&*key.parent, key.columns.len(), key.on_delete, key.on_update));
        assert_eq!(
            Vec::from_iter(read),
            [
                ("p", 2, Rule::NoAction, Rule::SetNull),
                ("other.q", 1, Rule::Cascade, Rule::NoAction)
            ]
        );
        assert_eq!(keys[0].columns[1], ("b".into(), "y".into()));
    }
}
