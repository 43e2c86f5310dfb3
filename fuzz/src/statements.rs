//! The first byte chooses a dialect, and the rest is a request: it is lexed, split and planned.

use std::sync::LazyLock;

use crate::routing::gather::Fallbacks;
use crate::routing::key::Charsets;
use crate::routing::model::Catalog;
use crate::routing::op::{Op, Strategy};
use crate::routing::planner::{Choices, Context, branch, plan};
use crate::routing::range::{ShardMap, ShardName};
use crate::routing::sample;
use crate::sql::charset::Charset::{Big5, Gbk, Latin1, Other, ShiftJis, Utf8};
use crate::sql::lexer::Dialect;
use crate::sql::splice::Splice;
use crate::sql::split::next_statement;
use crate::sql::text::Text;
use crate::sql::value::Value;

static CATALOG: LazyLock<Catalog> = LazyLock::new(sample::catalog);

pub fn read(bytes: &[u8]) {
    let [choice, request @ ..] = bytes else { return };
    let dialect = Dialect {
        charset: [Utf8, Utf8, Utf8, Latin1, ShiftJis, Gbk, Big5, Other][usize::from(choice & 7)],
        ansi_quotes: choice & 8 != 0,
        backslash_escapes: choice & 16 == 0,
        ..Dialect::default()
    };
    let (mut tokens, mut start) = (Vec::new(), 0);
    while let Ok((text, next)) = next_statement(request, start, dialect, &mut tokens) {
        let token_bytes: usize = (0..text.len()).map(|at| text.bytes(at).len()).sum();
        assert!(token_bytes <= text.sql().len(), "tokens overlap");
        text.shape(&mut Vec::new());
        route(&text);
        let Some(next) = next else { return };
        assert!(next > start, "no progress");
        start = next;
    }
}

fn route(text: &Text<'_>) -> Option<()> {
    let context = Context::new(&CATALOG, "shop");
    let plan = &plan(text, context).ok()?;
    match &plan.root {
        Op::Keyed(keyed) => {
            let charsets = Charsets { client: "utf8mb4", connection: "utf8mb4" };
            keyed.shards(&ShardMap::new(ShardName::even_split(2)).ok()?, |key, value, purpose| {
                key.place(&Value::written(text, value), purpose, charsets)
            });
        }
        Op::Branch(_) | Op::IfZero(..) | Op::Insert(_) => {}
        _ => return None,
    }
    for strategy in [Strategy::Merge, Strategy::Gather] {
        let fallbacks = Fallbacks::default();
        let choices = Choices { strategy, fallbacks, locks_sources: true, ignores_case: false };
        let splice = || Splice::new(text, &plan.scan.placeholders, &[]);
        if let Op::Gather(gather) = branch(text, context, plan, choices, &[]).ok()? {
            gather.statement.render(splice(), &[]);
            for fetch in &gather.fetches {
                fetch.query(splice(), 9, &|_| None);
            }
        }
    }
    Some(())
}
