//! Several shards run a function only if it is known to give the same on each. The names come from
//! the server's help tables, and the server says which are deterministic: it takes no other in a
//! generated column.

use std::collections::BTreeSet;

use crate::support::client::Client;
use crate::support::demo::Demo;
use crate::support::harness::{LEFT, RIGHT};

/// The gate gives every shard one `timestamp`, and one `time_zone`.
const CLOCK: &str = "CURDATE CURRENT_DATE CURRENT_TIME CURRENT_TIMESTAMP CURTIME LOCALTIME LOCALTIMESTAMP NOW \
    UNIX_TIMESTAMP UTC_DATE UTC_TIME UTC_TIMESTAMP";
/// One MySQL works these out anew for each row, too.
const FRESH: &str = "BENCHMARK RAND RANDOM_BYTES SLEEP SYSDATE UUID";
/// These depend on the session's settings, which every shard has alike.
const BY_SETTINGS: &str = "DATABASE LAST_INSERT_ID SCHEMA";
/// These depend on their arguments alone, though a generated column may not have them.
const BY_ARGUMENTS: &str = "JSON_MERGE NAME_CONST STATEMENT_DIGEST STATEMENT_DIGEST_TEXT UPDATEXML";

/// Every place in which a call could reach several shards.
const PLACES: [&str; 9] = [
    "select # from t",
    "select id from t where v = #",
    "select id from t order by #",
    "select max(#) from t",
    "select id from t where exists (select 1 from t u where u.id = t.id and u.v = #)",
    "update t set v = #",
    "delete from t where v = #",
    "insert into t values (1, #), (4, #)",
    "update r set v = #",
];

fn built_in_names(root: &mut Client) -> BTreeSet<String> {
    let topics = root.query(
        "select t.name from mysql.help_topic t join mysql.help_category c using (help_category_id) \
         where c.name regexp 'Functions|Operators|^XML$|^MBR|^WK[BT]|^GTID$' and c.name <> 'Loadable Functions'",
    );
    let name = |row: &Vec<u8>| {
        let topic = String::from_utf8_lossy(&row[1..]).to_uppercase();
        let name = topic.trim_end_matches(" FUNCTION").trim_end_matches("()");
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        is_word.then(|| name.to_owned())
    };
    topics.rows.iter().filter_map(name).collect()
}

/// A call that the server can parse, and whether it would take that in a generated column.
fn call_of(root: &mut Client, name: &str) -> Option<(String, bool)> {
    const NOT_DETERMINISTIC: [u16; 2] = [3102, 3763];
    const NO_SUCH_CALL: [u16; 5] = [1064, 1305, 1582, 1583, 3566];
    (0..6).find_map(|count| {
        let call = format!("{name}({})", vec!["'1'"; count].join(", "));
        let parsed = root.prepare(&format!("select {call}"));
        if parsed.is_err_and(|reply| NO_SUCH_CALL.contains(&reply.error.unwrap())) {
            return None;
        }
        let made = root.query(format!("create temporary table g (a int, g blob as ({call}))"));
        root.ok("drop temporary table if exists g");
        Some((call, !made.error.is_some_and(|code| NOT_DETERMINISTIC.contains(&code))))
    })
}

/// On how many shards a statement has the function run, by the statements that each has received.
fn shards_that_run(demo: &Demo, app: &mut Client, sql: &str, name: &str) -> usize {
    let mut roots = [LEFT, RIGHT].map(|tablet| demo.root(tablet));
    for root in &mut roots {
        root.ok("truncate mysql.general_log");
    }
    app.ok("begin");
    app.query(sql);
    app.ok("rollback");
    // Where the gate has filled in a value, the call stays as a column's name, or for its type in a
    // branch that is never taken.
    let idle = "`[^`]*`|IF[(]1, [^,]+, [a-z_]+[(][)][)]";
    let runs = format!(
        "select count(*) > 0 from mysql.general_log where user_host like 'sg%' and command_type in ('Query', 'Execute') \
         and regexp_replace(convert(argument using utf8mb4), '{idle}', '') regexp '(^|[^_a-z]){name}[(]'"
    );
    roots.iter_mut().map(|root| root.ok(&runs)).filter(|count| count == "1").count()
}

#[test]
fn a_function_that_is_not_known_to_be_safe_never_runs_on_several_shards() {
    let demo = Demo::shards(2);
    let (mut app, mut root) = (demo.app(), demo.root(LEFT));
    app.ok("create table t (id int primary key, v text)");
    app.ok("alter vschema add reference table r");
    app.ok("create table r (id int primary key, v text)");
    app.ok("insert into t values (2, 'a'), (6, 'b')");
    app.ok("insert into r values (1, 'a')");
    for tablet in [LEFT, RIGHT] {
        demo.root(tablet).ok("set global log_output = 'TABLE', global general_log = on");
    }
    for place in PLACES {
        let sql = place.replace('#', "crc32(1)");
        assert_eq!(shards_that_run(&demo, &mut app, &sql, "crc32"), 2, "{sql}");
    }

    let names = built_in_names(&mut root);
    let calls =
        Vec::from_iter(names.iter().filter_map(|name| Some((name, call_of(&mut root, name)?))));
    assert!(calls.len() > 300, "only {} functions", calls.len());
    let has_reason = |name: &str| {
        [CLOCK, FRESH, BY_SETTINGS, BY_ARGUMENTS].join(" ").split(' ').any(|known| known == name)
    };
    let mut doubtful: Vec<(&str, &str)> = (calls.iter())
        .filter(|(name, (_, is_deterministic))| !is_deterministic && !has_reason(name))
        .map(|(name, (call, _))| (name.as_str(), call.as_str()))
        .collect();
    assert!(doubtful.iter().any(|(name, _)| *name == "UUID_SHORT"), "{doubtful:?}");
    doubtful.extend([("of_a_later_mysql", "of_a_later_mysql(1)"), ("RAND", "rand(7)")]);

    app.ok("set query_timeout = 2000");
    let mut spread = Vec::new();
    for (name, call) in doubtful {
        for sql in PLACES.map(|place| place.replace('#', call)) {
            if shards_that_run(&demo, &mut app, &sql, name) > 1 {
                spread.push(sql);
            }
        }
    }
    assert!(spread.is_empty(), "{spread:#?}");
}
