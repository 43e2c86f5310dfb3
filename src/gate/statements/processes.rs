//! `SHOW PROCESSLIST` and the tables of that name. An account sees its own clients.

use serde_json::json;

use crate::gate::processes::{Process, Viewer};
use crate::gate::session::Session;
use crate::wire::field;
use crate::wire::rows::{Column, Rows};

/// How much of a statement is shown without `FULL`, as in MySQL.
const SHORT_CHARS: usize = 100;
const COLUMNS: [(&str, &str); 8] = [
    ("ID", "BIGINT UNSIGNED"),
    ("USER", "VARCHAR(255)"),
    ("HOST", "VARCHAR(261)"),
    ("DB", "VARCHAR(255)"),
    ("COMMAND", "VARCHAR(16)"),
    ("TIME", "INT"),
    ("STATE", "TEXT"),
    ("INFO", "TEXT"),
];

async fn rows(session: &Session) -> impl Iterator<Item = [Option<String>; 8]> + use<> {
    let row = |own: Process| {
        [
            Some(own.id.to_string()),
            Some(own.user.clone()),
            Some(own.host.to_string()),
            own.database.clone(),
            Some(own.command().into()),
            Some((own.seconds as u64).to_string()),
            Some(own.state()),
            own.sql,
        ]
    };
    session.caller.gate.processes(Viewer::Account(session.caller.user())).await.into_iter().map(row)
}

pub(super) async fn show(session: &Session, is_full: bool) -> Rows {
    let mut shown =
        Rows::of_text(&["Id", "User", "Host", "db", "Command", "Time", "State", "Info"], []);
    (shown.columns[0], shown.columns[5]) =
        (Column::number("Id", field::LONGLONG, 21), Column::number("Time", field::LONG, 7));
    for mut row in rows(session).await {
        if let (Some(sql), false) = (&mut row[7], is_full) {
            *sql = sql.chars().take(SHORT_CHARS).collect();
        }
        shown.rows.push(row.map(|cell| cell.map(String::into_bytes)).into());
    }
    shown
}

/// The list as a table function, over which MySQL runs any query.
pub(super) async fn as_table(session: &Session) -> String {
    let column = |(at, (name, kind)): (usize, &(&str, &str))| {
        let charset = if kind.contains("INT") { "" } else { " CHARACTER SET utf8mb4" };
        format!("`{name}` {kind}{charset} PATH '$[{at}]'")
    };
    let (rows, columns) =
        (json!(Vec::from_iter(rows(session).await)), COLUMNS.iter().enumerate().map(column));
    format!(
        "JSON_TABLE(CONVERT(X'{}' USING utf8mb4), '$[*]' COLUMNS ({}))",
        hex::encode(rows.to_string()),
        Vec::from_iter(columns).join(", ")
    )
}
