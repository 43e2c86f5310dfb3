//! Sends a statement to the gate and to a plain MySQL, and says how their replies differ.

use super::client::{Client, Login, Reply};
use super::demo::Demo;
use super::harness::LEFT;

const FIXTURE: &str = include_str!("../cases/fixture.sql");
/// One MySQL's own answer can depend on its plan: an expression that passes through a temporary
/// table may change its type from BIGINT to INT, and a quotient is rounded there.
const OTHER_PLANS: [&str; 8] = [
    "optimizer_switch = 'subquery_materialization_cost_based=off'",
    "sql_buffer_result = on",
    "optimizer_switch = 'semijoin=off'",
    "optimizer_switch = 'materialization=off'",
    "optimizer_switch = 'semijoin=off,materialization=off'",
    "optimizer_switch = 'firstmatch=off,loosescan=off,duplicateweedout=off'",
    "optimizer_switch = 'block_nested_loop=off'",
    "optimizer_switch = 'derived_merge=off'",
];
const OTHER_HINTS: [&str; 3] = [
    "JOIN_ORDER(t1, t2)",
    "JOIN_ORDER(t2, t1)",
    "NO_INDEX(@`select#2` t2) NO_SEMIJOIN(@`select#2` MATERIALIZATION)",
];

/// One connection to the gate and one to a plain MySQL, which must answer alike.
pub struct Twins {
    pub gate: Client,
    pub plain: Client,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Manner {
    pub binary: bool,
    pub ordered: bool,
    /// Whether MySQL may show any of the spellings that a collation calls equal.
    pub any_spelling: bool,
    /// Whether their number may differ.
    pub any_warnings: bool,
}

/// Whether the statement itself has an ORDER BY, and not only something in brackets.
pub fn is_ordered(sql: &str) -> bool {
    sql.match_indices("order by")
        .any(|(at, _)| sql[..at].matches('(').count() == sql[..at].matches(')').count())
}

/// Every result of a statement.
pub fn ask(client: &mut Client, sql: &str, binary: bool) -> Vec<Reply> {
    if !binary {
        client.send(0x03, sql.as_bytes());
        return client.replies();
    }
    client.prepare(sql).map_or_else(
        |error| vec![*error],
        |id| {
            let replies = client.execute(id, 0, &[]);
            client.send(0x19, &id);
            replies
        },
    )
}

/// The row with its short texts in lower case, without accents and trailing spaces.
fn respelled(mut row: &[u8], columns: &[(String, u8)], binary: bool) -> Vec<u8> {
    let head =
        row.split_off(..if binary { 1 + (columns.len() + 2).div_ceil(8) } else { 0 }).unwrap();
    let mut out = head.to_vec();
    for (bit, (_, kind)) in (10..).zip(columns) {
        let fixed = match kind {
            _ if binary && head[bit / 8] >> (bit % 8) & 1 != 0 => Some(0),
            _ if !binary => (row[0] == 0xfb).then_some(1),
            1 => Some(1),
            2 | 13 => Some(2),
            3 | 4 | 9 => Some(4),
            5 | 8 => Some(8),
            _ => None,
        };
        let cell = row.split_off(..fixed.unwrap_or_else(|| 1 + usize::from(row[0]))).unwrap();
        match str::from_utf8(cell.get(1..).unwrap_or_default())
            .ok()
            .filter(|_| fixed.is_none() && *kind > 246)
        {
            Some(text) => out
                .extend(format!("<{}>", text.to_lowercase().replace('é', "e").trim_end()).bytes()),
            None => out.extend(cell),
        }
    }
    out
}

/// Leaves out what may differ, such as the text of errors.
fn comparable(mut reply: Reply, manner: Manner) -> Reply {
    if reply.error.is_some() {
        return Reply { error: reply.error, ..Reply::default() };
    }
    if manner.any_spelling {
        reply.rows =
            reply.rows.iter().map(|row| respelled(row, &reply.columns, manner.binary)).collect();
    }
    if manner.any_warnings {
        reply.warnings = 0;
        reply.message.truncate(reply.message.find("Warnings").unwrap_or(reply.message.len()));
    }
    if !manner.ordered {
        reply.rows.sort();
    }
    reply
}

/// How two results differ, if they do.
pub fn difference(replies: [&Reply; 2], manner: Manner) -> Option<String> {
    let [gate, plain] = replies.map(|reply| comparable(reply.clone(), manner));
    if gate == plain {
        return None;
    }
    let first = gate.rows.iter().zip(&plain.rows).take_while(|(a, b)| a == b).count();
    let show = |reply: &Reply, whole: &Reply| {
        let row = reply.rows.get(first).map(|row| row.escape_ascii().to_string());
        let rest = Reply { rows: Vec::new(), message: whole.message.clone(), ..reply.clone() };
        format!("{} rows, row {first}: {row:?}, {rest:?}", reply.rows.len())
    };
    Some(format!("   gate: {}\n  plain: {}", show(&gate, replies[0]), show(&plain, replies[1])))
}

impl Twins {
    pub fn new(sharded: &Demo, plain: &Demo, login: Login<'_>) -> Self {
        Self {
            gate: Client::connect(sharded.port, login).unwrap(),
            plain: Client::root(&plain.socket(LEFT), login),
        }
    }

    /// Does the same on both connections, and returns what both answered.
    #[track_caller]
    pub fn both(
        &mut self,
        what: &str,
        mut act: impl FnMut(&mut Client) -> Vec<Reply>,
    ) -> Vec<Reply> {
        let (gate, plain) = (act(&mut self.gate), act(&mut self.plain));
        let [left, right] = [&gate, &plain].map(|replies| {
            replies
                .iter()
                .cloned()
                .map(|reply| comparable(reply, Manner::default()))
                .collect::<Vec<_>>()
        });
        assert!(
            left == right,
            "{what:.300}\n gate: {:.900}\nplain: {:.900}",
            format!("{gate:?}"),
            format!("{plain:?}")
        );
        left
    }

    #[track_caller]
    pub fn query(&mut self, sql: impl AsRef<[u8]>) -> Vec<Reply> {
        self.both(&String::from_utf8_lossy(sql.as_ref()), |client| {
            client.send(0x03, sql.as_ref());
            client.replies()
        })
    }

    #[track_caller]
    pub fn prepared(&mut self, sql: &str, params: &[u8]) -> Vec<Reply> {
        self.both(sql, |client| {
            client
                .prepare(sql)
                .map_or_else(|error| vec![*error], |id| client.execute(id, 0, params))
        })
    }

    /// The plain server's reply, if the gate's is the same.
    pub fn compare(&mut self, sql: &str, manner: Manner) -> Result<Reply, String> {
        self.compare_with(sql, sql, manner)
    }

    /// The same where the plain server gets the statement in `other` words.
    fn compare_with(&mut self, sql: &str, other: &str, manner: Manner) -> Result<Reply, String> {
        self.compare_results(sql, other, manner).map(|mut results| results.remove(0))
    }

    /// The same, with every result of a statement that has several, such as a CALL.
    pub fn compare_results(
        &mut self,
        sql: &str,
        other: &str,
        manner: Manner,
    ) -> Result<Vec<Reply>, String> {
        let gate = ask(&mut self.gate, sql, manner.binary);
        let plain = ask(&mut self.plain, other, manner.binary);
        // Each result's status says whether another follows, so their numbers are compared too.
        match gate.iter().zip(&plain).find_map(|pair| difference(pair.into(), manner)) {
            Some(difference) => Err(format!("{sql}\n  {manner:?}\n{difference}")),
            None => Ok(plain),
        }
    }

    /// A setting or a hint under which the plain server itself answers as the gate does.
    pub fn agreeing_plan(&mut self, sql: &str, manner: Manner) -> Option<&'static str> {
        let by_setting = OTHER_PLANS.into_iter().find(|setting| {
            self.plain.ok(&format!("set {setting}"));
            let agrees = self.compare(sql, manner).is_ok();
            self.plain.ok("set optimizer_switch = default, sql_buffer_result = default");
            agrees
        });
        by_setting.or_else(|| {
            OTHER_HINTS.into_iter().find(|hint| {
                // MySQL reads only the first comment of hints.
                let hinted = match sql.strip_prefix("select /*+") {
                    Some(rest) => format!("select /*+ {hint}{rest}"),
                    None => sql.replacen("select ", &format!("select /*+ {hint} */ "), 1),
                };
                self.compare_with(sql, &hinted, manner).is_ok()
            })
        })
    }

    /// Drops every view and table, and makes those of `fixture.sql`.
    pub fn renew_fixture(&mut self) {
        self.drop_all();
        FIXTURE.lines().for_each(|sql| drop(self.agree(sql)));
    }

    /// Drops every view and table.
    pub fn drop_all(&mut self) {
        for (kind, filter) in [("view", "="), ("table", "<>")] {
            let names = self.plain.ok(&format!(
                "select table_name from information_schema.tables where table_schema = 'commerce' and table_type {filter} 'VIEW'"
            ));
            if !names.is_empty() {
                self.agree(&format!("drop {kind} {}", names.replace(' ', ", ")));
            }
        }
    }

    /// For a statement that must succeed on both.
    #[track_caller]
    pub fn agree(&mut self, sql: &str) -> Reply {
        let manner = Manner { ordered: is_ordered(sql), ..Manner::default() };
        let reply =
            self.compare(sql, manner).unwrap_or_else(|difference| panic!("{difference:.3000}"));
        assert_eq!(reply.error, None, "{sql:.300}: {}", reply.message);
        reply
    }
}
