//! The client's side of a session: replies in the form that this client agreed to, and a watch on
//! whether it is still there to read them.

mod cursor;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Context;

pub use self::cursor::{Cursor, Spool};
use super::handle::ClientHandle;
use crate::backend::failure::Failure;
use crate::cold::cold;
use crate::net::Link;
use crate::wire::capability::{DEPRECATE_EOF, SESSION_TRACK};
use crate::wire::codec::{HEADER, MAX_FRAME, PutWire};
use crate::wire::error::ServerError;
use crate::wire::ok::{OkPacket, write_eof};
use crate::wire::rows::{self, Rows};
use crate::wire::status;

/// Rows wait for more up to this size, as they do in MySQL's own buffer.
const FLUSH_BYTES: usize = 16 << 10;

/// The packet that will end a result. It is written last, when the session's status is known.
#[derive(Debug, Clone, Default)]
pub struct ResultEnd {
    pub ok: OkPacket,
    /// How many rows were sent; `None` when the result has no columns.
    pub rows: Option<u64>,
}

/// How a statement has ended.
pub type ExecResult = Result<ResultEnd, Failure>;

/// A point in the reply, to which it can be taken back as long as nothing has been sent.
#[derive(Debug, Clone, Copy)]
pub struct Mark {
    flushes: u64,
    length: usize,
    sequence: u8,
    owes_eof: bool,
}

pub struct Client {
    pub link: Link,
    pub capabilities: u32,
    /// The session's status when the statement began.
    pub status: u16,
    handle: Arc<ClientHandle>,
    /// Whether the connection must close after the current reply.
    closing: bool,
    has_hung_up: bool,
    /// Whether the client has been sent part of a packet, so that no error can follow.
    inside_packet: bool,
    /// Whether columns have been written, and the EOF that old clients expect after them has not.
    owes_eof: bool,
    last_eof: Option<Mark>,
    flushes: u64,
    /// Where the reply goes instead of to the client, while a cursor is being opened.
    spool: Option<Box<Spool>>,
    /// Whether the reply is thrown away.
    is_muted: bool,
}

/// What had been written when the client was muted.
pub struct Muted(Mark, Vec<u8>);

impl Client {
    pub fn new(link: Link, capabilities: u32, handle: Arc<ClientHandle>) -> Self {
        Self {
            link,
            capabilities,
            status: 0,
            handle,
            closing: false,
            has_hung_up: false,
            inside_packet: false,
            owes_eof: false,
            last_eof: None,
            flushes: 0,
            spool: None,
            is_muted: false,
        }
    }

    pub fn has(&self, capability: u32) -> bool {
        self.capabilities & capability != 0
    }

    pub fn is_closing(&self) -> bool {
        self.closing
    }

    pub fn close_after_reply(&mut self) {
        self.closing = true;
    }

    /// Gives the client up, since its connection has failed.
    #[cold]
    pub fn gone(&mut self, cause: impl std::fmt::Display) -> Failure {
        self.closing = true;
        self.inside_packet = true;
        Failure::client_gone(cause)
    }

    pub async fn flush(&mut self) -> Result<(), Failure> {
        self.flushes += 1;
        match &mut self.spool {
            _ if self.is_muted => {
                self.link.out.bytes.clear();
                Ok(())
            }
            None => self.link.flush().await.map_err(|error| self.gone(error)),
            Some(spool) => cold(spool.take_from(&mut self.link.out.bytes)).await,
        }
    }

    /// All that is written from now on is thrown away.
    pub fn mute(&mut self) -> Muted {
        self.is_muted = true;
        Muted(self.mark(), std::mem::take(&mut self.link.out.bytes))
    }

    pub fn unmute(&mut self, Muted(mark, written): Muted) {
        self.is_muted = false;
        self.link.out.bytes = written;
        self.flushes = mark.flushes;
        self.rewind(mark);
    }

    /// Whether enough of the reply is waiting to be worth a flush.
    pub fn is_full(&self) -> bool {
        self.link.out.bytes.len() >= FLUSH_BYTES
    }

    /// A client that has hung up may have sent more requests before, and each is stopped in turn.
    pub fn begin_request(&mut self) {
        self.has_hung_up = false;
    }

    /// Awaits work for the client's statement. If the client hangs up meanwhile, the statement is
    /// killed, and the work ends in the usual way.
    pub async fn watching<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|cx| {
            let poll = work.as_mut().poll(cx);
            if poll.is_pending() {
                self.poll_hangup(cx);
            }
            poll
        })
        .await
    }

    fn poll_hangup(&mut self, cx: &mut Context<'_>) {
        if !self.has_hung_up && self.link.poll_hangup(cx).is_ready() {
            self.has_hung_up = true;
            self.handle.abandon_request();
        }
    }

    /// Awaits work that no MySQL can interrupt, and drops it if the statement is killed.
    pub async fn unless_killed<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let handle = self.handle.clone();
        let raced = async {
            tokio::select! {
                biased;
                outcome = work => Ok(outcome),
                () = handle.killed() => Err(Failure::interrupted()),
            }
        };
        self.watching(raced).await
    }

    /// The same for work that the process lists name.
    pub async fn wait_for<T>(
        &mut self,
        what: String,
        work: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let _shown = self.handle.wait_for(what);
        self.unless_killed(work).await
    }

    pub fn mark(&self) -> Mark {
        Mark {
            flushes: self.flushes,
            length: self.link.out.bytes.len(),
            sequence: self.link.out.sequence,
            owes_eof: self.owes_eof,
        }
    }

    /// Whether it is too late to [`Self::rewind`] to this mark.
    pub fn has_sent_since(&self, mark: Mark) -> bool {
        mark.flushes != self.flushes
    }

    /// Takes back what has been written since the mark, unless some of it has been sent.
    pub fn rewind(&mut self, mark: Mark) {
        if !self.has_sent_since(mark) {
            self.link.out.bytes.truncate(mark.length);
            self.link.out.sequence = mark.sequence;
            self.owes_eof = mark.owes_eof;
            self.last_eof = None;
            self.inside_packet = false;
        }
    }

    /// Begins a result.
    pub fn column_definitions<'d>(
        &mut self,
        definitions: impl ExactSizeIterator<Item = &'d Vec<u8>>,
    ) {
        self.column_count(definitions.len());
        definitions.for_each(|definition| self.column(definition));
    }

    pub fn column_count(&mut self, count: usize) {
        self.link.out.packet(|out| out.put_varint(count as u64));
    }

    pub fn column(&mut self, definition: &[u8]) {
        self.link.out.frame(definition);
        self.owes_eof = !self.has(DEPRECATE_EOF) && self.spool.is_none();
    }

    #[inline]
    pub fn end_columns(&mut self) {
        if std::mem::take(&mut self.owes_eof) {
            self.last_eof = Some(self.mark());
            write_eof(self.status, 0, &mut self.link.out);
        }
    }

    /// Writes a row, or one frame of a row of 16 MiB or more.
    #[inline]
    pub fn row_frame(&mut self, frame: &[u8]) {
        self.end_columns();
        self.link.out.frame(frame);
        self.inside_packet = frame.len() == MAX_FRAME;
    }

    /// Writes the row that `fill` makes.
    pub fn row(&mut self, fill: impl FnOnce(&mut Vec<u8>)) {
        self.end_columns();
        self.link.out.packet(fill);
    }

    /// Writes the end of a result, with the session's `status` in place of the backend's.
    pub fn end(&mut self, ResultEnd { mut ok, rows }: ResultEnd, status: u16) {
        ok.status = ok.status & !status::OF_SESSION | status;
        if !self.has(SESSION_TRACK) {
            ok.tracked = None;
        }
        if rows.is_none() {
            return ok.write(&mut self.link.out);
        }
        // The reply that opens a cursor has only one EOF.
        self.owes_eof &= ok.status & status::CURSOR_EXISTS == 0;
        self.end_columns();
        // Old clients learn from the first EOF that a result holds a procedure's OUT parameters.
        if let Some(eof) = self.last_eof.take().filter(|eof| eof.flushes == self.flushes)
            && let Some(field) =
                self.link.out.bytes.get_mut(eof.length + HEADER + 3..eof.length + HEADER + 5)
        {
            field.copy_from_slice(&ok.status.to_le_bytes());
        }
        ok.write_end(self.has(DEPRECATE_EOF), &mut self.link.out);
    }

    /// Ends the reply with an error. In the middle of a packet it can only hang up.
    pub fn fail(&mut self, error: &ServerError) {
        if self.inside_packet {
            self.link.out.bytes.clear();
            self.closing = true;
            return;
        }
        self.end_columns();
        error.write(&mut self.link.out);
    }

    /// Writes a result that the gate has made up, all but its end.
    pub fn rows(&mut self, Rows { columns, rows }: &Rows, binary: bool) -> ResultEnd {
        self.column_count(columns.len());
        for column in columns {
            self.column(&column.definition());
        }
        for row in rows {
            self.row(|out| match binary {
                true => rows::put_binary_row(columns, row, out),
                false => rows::put_text_row(row, out),
            });
        }
        ResultEnd { rows: Some(rows.len() as u64), ..ResultEnd::default() }
    }
}
