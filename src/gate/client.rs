//! The client's side of a session: replies in the form that this client agreed to.

use crate::backend::failure::Failure;
use crate::net::Link;
use crate::wire::capability::DEPRECATE_EOF;
use crate::wire::codec::{HEADER, PutWire};
use crate::wire::error::Code;
use crate::wire::ok::{OkPacket, write_eof};
use crate::wire::rows::{self, Rows};
use crate::wire::status;

/// The packet that will end a result. It is written last, when the session's status is known.
#[derive(Debug, Clone, Default)]
pub struct ResultEnd {
    pub ok: OkPacket,
    /// How many rows were sent; `None` when the result has no columns.
    pub rows: Option<u64>,
}

/// A point in the reply, to which it can be taken back as long as nothing has been sent.
#[derive(Debug, Clone, Copy)]
pub struct Mark {
    flushes: u64,
    length: usize,
    sequence: u8,
    owes_eof: bool,
}

#[derive(Debug)]
pub struct Client {
    pub link: Link,
    pub capabilities: u32,
    pub nonce: [u8; 20],
    /// Set when the connection must close after the current reply.
    pub closing: bool,
    /// The session's status when the statement began.
    pub status: u16,
    /// Whether the client has been sent part of a packet, so that no error can follow.
    pub inside_packet: bool,
    /// Whether columns have been written, and the EOF that old clients expect after them has not.
    owes_eof: bool,
    last_eof: Option<Mark>,
    flushes: u64,
}

impl Client {
    pub fn new(link: Link, capabilities: u32, nonce: [u8; 20]) -> Self {
        Self {
            link,
            capabilities,
            nonce,
            closing: false,
            status: 0,
            inside_packet: false,
            owes_eof: false,
            last_eof: None,
            flushes: 0,
        }
    }

    pub fn has(&self, capability: u32) -> bool {
        self.capabilities & capability != 0
    }

    pub async fn flush(&mut self) -> Result<(), Failure> {
        self.flushes += 1;
        self.link.flush().await.map_err(|error| self.gone(error))
    }

    pub fn gone(&mut self, cause: impl std::fmt::Display) -> Failure {
        (self.closing, self.inside_packet) = (true, true);
        Code::GENERAL.with(format!("the client is gone: {cause}")).into()
    }

    pub fn mark(&self) -> Mark {
        Mark {
            flushes: self.flushes,
            length: self.link.out.bytes.len(),
            sequence: self.link.out.sequence,
            owes_eof: self.owes_eof,
        }
    }

    /// False if it is too late.
    pub fn rewind(&mut self, mark: Mark) -> bool {
        if mark.flushes == self.flushes {
            self.link.out.bytes.truncate(mark.length);
            (self.link.out.sequence, self.owes_eof, self.last_eof, self.inside_packet) =
                (mark.sequence, mark.owes_eof, None, false);
        }
        mark.flushes == self.flushes
    }

    pub fn column(&mut self, definition: &[u8]) {
        self.link.out.frame(definition);
        self.owes_eof = !self.has(DEPRECATE_EOF);
    }

    #[inline]
    pub fn end_columns(&mut self) {
        if std::mem::take(&mut self.owes_eof) {
            self.last_eof = Some(self.mark());
            write_eof(self.status, 0, &mut self.link.out);
        }
    }

    /// Writes the end of a result, with the session's `status` in place of the backend's.
    pub fn end(&mut self, ResultEnd { mut ok, rows }: ResultEnd, status: u16) {
        ok.status = ok.status & !status::OF_SESSION | status;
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

    pub fn column_definitions(&mut self, columns: &[rows::Column]) {
        for column in columns {
            let mut definition = Vec::new();
            column.put(&mut definition);
            self.column(&definition);
        }
        self.end_columns();
    }

    /// Writes a result that the gate made up, all but its end.
    pub fn rows(&mut self, Rows { columns, rows }: &Rows, binary: bool) -> ResultEnd {
        self.link.out.packet(|out| out.put_varint(columns.len() as u64));
        self.column_definitions(columns);
        for row in rows {
            self.link.out.packet(|out| {
                if binary {
                    rows::put_binary_row(columns, row, out)
                } else {
                    rows::put_text_row(row, out)
                }
            });
        }
        ResultEnd { rows: Some(rows.len() as u64), ..ResultEnd::default() }
    }
}
