//! Imports point down only, and only `sql` and `routing` look at tokens.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

const LAYERS: [&[&str]; 4] = [
    &["sql", "routing", "wire", "binlog", "gtid", "xa", "document", "cold", "proptests"],
    &["buffer", "health", "backend", "topology", "net", "clock", "fault", "task", "catalog"],
    &["advice", "gate", "schema", "control", "vstream", "workflow"],
    &["cli", "demo", "admin", "grpc", "config", "serve", "lib", "main"],
];

/// The members of `Text` that show its tokens.
const TOKEN_READERS: &str = "is is_any is_name are kind keyword name variable string bytes follows \
    list object outermost inside unbracketed step past past_any past_name hints_before tokens len";

fn sources(path: &Path) -> Vec<PathBuf> {
    path.read_dir().map_or(vec![path.into()], |items| {
        items.flat_map(|item| sources(&item.unwrap().path())).collect()
    })
}

#[test]
fn no_module_imports_from_a_layer_above_it() {
    let layer = |module: &str| LAYERS.iter().position(|names| names.contains(&module));
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for file in sources(&root) {
        let module = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap())
            .file_stem()
            .unwrap();
        let own =
            layer(module.to_str().unwrap()).unwrap_or_else(|| panic!("{file:?} is in no layer"));
        let text = std::fs::read_to_string(&file).unwrap();
        for path in text.split("crate::").skip(1) {
            let used = path.split(|char: char| !char.is_alphanumeric()).next().unwrap();
            assert!(layer(used).unwrap_or(LAYERS.len() - 1) <= own, "{file:?} uses {used}");
        }
        assert!(
            own > 0 || !["tokio", "std::net", "::now()"].iter().any(|impure| text.contains(impure)),
            "{file:?} is not pure"
        );
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The names under which this Rust code has a `Text`.
fn text_names(code: &str) -> BTreeSet<&str> {
    let typed = Regex::new(r"(\w+): &?(?:'\w+ )?Text<|let (\w+) = &?[\w.]+\.text\(\);").unwrap();
    let declared = typed.captures_iter(code).filter_map(|found| found.get(1).or(found.get(2)));
    let mut names: BTreeSet<&str> = declared.map(|name| name.as_str()).collect();
    // In a file that has no statement, `text` is a string.
    if ["Text<", "Lexed", "lexed", "Request", "request.text"].iter().any(|sign| code.contains(sign))
    {
        names.insert("text");
    }
    names
}

/// The ways in which this Rust code looks at tokens.
fn token_reads(code: &str) -> BTreeSet<String> {
    let lines = code.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    let code = lines.collect::<Vec<_>>().join(" ").replace(" .", ".").replace("text().", "text.");
    let mut reads = BTreeSet::new();
    for name in text_names(&code) {
        for (at, receiver) in code.match_indices(&format!("{name}.")) {
            let member = code[at + receiver.len()..].split(|letter| !is_in_name(letter)).next();
            let reader = TOKEN_READERS.split(' ').find(|reader| Some(*reader) == member);
            if let Some(reader) = reader.filter(|_| !code[..at].ends_with(is_in_name)) {
                reads.insert(format!("{name}.{reader}"));
            }
        }
    }
    for (module, item) in [("lexer::", "Kind"), ("expr::", "constant"), ("expr::", "column")] {
        for path in code.split(module).skip(1) {
            let names = match path.strip_prefix('{') {
                Some(list) => list.split('}').next(),
                None => path.split(|letter| !is_in_name(letter)).next(),
            };
            if names.unwrap().split(|letter| !is_in_name(letter)).any(|name| name == item) {
                reads.insert(format!("{module}{item}"));
            }
        }
    }
    reads
}

#[test]
fn only_sql_and_routing_look_at_tokens() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut faults = Vec::new();
    for file in sources(&root) {
        let path = file.strip_prefix(&root).unwrap();
        if path.starts_with("sql") || path.starts_with("routing") {
            continue;
        }
        let reads = token_reads(&std::fs::read_to_string(&file).unwrap());
        if !reads.is_empty() {
            faults.push(format!("{}: {reads:?}", path.display()));
        }
    }
    assert!(faults.is_empty(), "move this reading into src/sql:\n{}", faults.join("\n"));
}

#[test]
fn reads_of_tokens_are_told_from_other_code() {
    for code in [
        "request.text.is(0, word)",
        "lexed.text().len()",
        "fn f(outer: &'a Text<'a>) { outer.tokens }",
        "let body = lexed.text(); body.keyword(0)",
        "fn f(text: &Text<'_>) { text\n    .outermost(span) }",
        "use crate::sql::lexer::{Dialect, Kind as Token};",
        "expr::constant(statement, span)",
    ] {
        assert_eq!(token_reads(code).len(), 1, "{code}");
    }
    for code in [
        "fn f(text: &str) { text.len() }",
        "request.text.sql().len() + context.len()",
        "use crate::sql::expr::{Constant, same_name};",
        "// request.text.is(0, word)",
    ] {
        assert!(token_reads(code).is_empty(), "{code}");
    }
}
