//! Passes a shard's reply on, undecoded. It reads from MySQL no faster than the client takes the rows.

use std::sync::Arc;

use crate::backend::connection::Connection;
use crate::backend::failure::Failure;
use crate::cold::cold;
use crate::gate::client::{Client, ExecResult, ResultEnd};
use crate::wire::capability::LOCAL_FILES;
use crate::wire::codec::{MAX_FRAME, Malformed};
use crate::wire::error::{Code, ServerError};
use crate::wire::ok::{OkPacket, Tracked};
use crate::wire::reply::{Part, Scanner};
use crate::wire::rows::{Column, with_origin};

/// Which of a result's rows reach the client.
#[derive(Debug, Clone)]
pub struct RowWindow {
    skip: u64,
    take: u64,
    sent: u64,
    /// For several shards' results as one: the names and types of the first one's columns.
    columns: Option<Vec<(Vec<u8>, u8)>>,
    /// The temporary tables of a gather, each with the database and the table that it copies.
    copies: Option<Arc<[[String; 3]]>>,
}

impl RowWindow {
    pub fn relayed() -> Self {
        Self { skip: 0, take: u64::MAX, sent: 0, columns: None, copies: None }
    }

    /// Whether the client has got nothing since `before`, when it had the columns already.
    pub fn is_unchanged_since(&self, before: &Self) -> bool {
        (self.skip, self.sent) == (before.skip, before.sent)
            && before.columns.as_ref().is_some_and(|columns| !columns.is_empty())
    }

    /// Whether the result is one shard's alone, so that the shard can keep a cursor on it.
    pub fn allows_cursor(&self) -> bool {
        self.columns.is_none()
    }

    pub fn left_to_skip(&self) -> u64 {
        self.skip
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn is_full(&self) -> bool {
        self.skip == 0 && self.sent == self.take
    }

    /// Counts the next row, and returns whether the client gets it.
    pub fn admit(&mut self) -> bool {
        let passes = self.skip == 0 && self.sent < self.take;
        self.skip = self.skip.saturating_sub(1);
        self.sent += u64::from(passes);
        passes
    }

    pub fn of_copies(copies: Arc<[[String; 3]]>) -> Self {
        Self { copies: Some(copies), ..Self::joined(0, u64::MAX) }
    }

    pub fn joined(skip: u64, take: u64) -> Self {
        Self { skip, take, columns: Some(Vec::new()), ..Self::relayed() }
    }
}

/// Passes on a reply up to its last packet, which is returned instead.
pub async fn relay(
    backend: &mut Connection,
    client: &mut Client,
    rows: &mut RowWindow,
    mut scanner: Scanner,
    may_read_file: bool,
) -> ExecResult {
    let follows_another = rows.columns.as_ref().is_some_and(|columns| !columns.is_empty());
    let mut seen = Vec::new();
    let mut passing = false;
    loop {
        let Some(frame) = backend.link.frame() else {
            if client.is_full() {
                client.flush().await?;
            }
            client.watching(backend.fill()).await?;
            continue;
        };
        let part = match scanner.next(frame) {
            Ok(part) => part,
            Err(malformed) => return Err(backend.unanswered(malformed)),
        };
        if follows_another
            && matches!(part, Part::Row | Part::End)
            && !seen.is_empty()
            && Some(std::mem::take(&mut seen)) != rows.columns
        {
            return Err(Code::GENERAL
                .with(format!(
                    "{}: its columns differ from another shard's; finish the DDL on every shard",
                    backend.label
                ))
                .into());
        }
        match part {
            Part::Row | Part::RestOfRow => {
                if part == Part::Row {
                    backend.exchange.rows += 1;
                    passing = rows.admit();
                }
                if passing {
                    client.row_frame(frame);
                }
            }
            Part::ColumnCount if follows_another => {}
            Part::ColumnCount => client.link.out.frame(frame),
            Part::Column => {
                if let Some(copies) = &rows.copies {
                    let origin = |name: &[u8]| {
                        let [_, database, table] =
                            copies.iter().find(|[copy, ..]| copy.as_bytes() == name)?;
                        Some((database.as_str(), table.as_str()))
                    };
                    client.column(with_origin(frame, origin).as_deref().unwrap_or(frame));
                } else if !follows_another {
                    client.column(frame);
                }
                if let Some(first) = &mut rows.columns {
                    let column = Column::parse(frame).map(|column| (column.name, column.kind))?;
                    if follows_another { &mut seen } else { first }.push(column);
                }
            }
            Part::Ok | Part::End => {
                let mut ok =
                    OkPacket::parse(frame).map_err(|malformed| backend.unanswered(malformed))?;
                backend.handle_ok(&mut ok);
                ok.tracked = Tracked::merged(backend.earlier_changes.take(), ok.tracked);
                let mut end = ResultEnd { ok, rows: (part == Part::End).then_some(rows.sent) };
                if backend.is_idle() {
                    return Ok(end);
                }
                backend.earlier_changes = end.ok.tracked.take();
                rows.sent = 0;
                client.end(end, client.status);
                client.flush().await?;
            }
            Part::Error => {
                let error =
                    ServerError::parse(frame).map_err(|malformed| backend.unanswered(malformed))?;
                return Err(backend.handle_error(error));
            }
            Part::FileRequest if may_read_file => {
                client.link.out.frame(frame);
                cold(pass_file(backend, client)).await?;
            }
            Part::FileRequest => return Err(backend.unanswered(Malformed)),
        }
    }
}

/// Carries the file of `LOAD DATA LOCAL` to MySQL. If that fails the backend connection is closed
/// before the file's end, so nothing is loaded.
async fn pass_file(backend: &mut Connection, client: &mut Client) -> Result<(), Failure> {
    if !client.has(LOCAL_FILES) {
        client.link.out.bytes.clear();
        client.link.out.sequence = client.link.out.sequence.wrapping_sub(1);
        return Err(Code::LOCAL_FILES_OFF.with("Loading local data is disabled; this must be enabled on both the client and server sides").into());
    }
    client.flush().await?;
    let mut continued = false;
    loop {
        let Some(frame) = client.link.frame() else {
            backend.send().await.inspect_err(|_| client.close_after_reply())?;
            client.link.fill().await.map_err(|error| client.gone(error))?;
            continue;
        };
        backend.link.out.frame(frame);
        if !std::mem::replace(&mut continued, frame.len() == MAX_FRAME) && frame.is_empty() {
            return backend.send().await;
        }
    }
}
