//! Cursors whose rows the gate keeps. Like MySQL, it runs the statement to its end when the cursor
//! opens, so an open cursor holds no connection and no lock. A small result stays in memory, and a
//! larger one goes to a temporary file that has no name.

use std::io;
use std::pin::Pin;

use tokio::fs::File;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader};

use super::{Client, ExecResult, Mark, ResultEnd};
use crate::backend::failure::Failure;
use crate::gate::budget::CursorSpace;
use crate::wire::codec::{HEADER, MAX_FRAME, Reader, frame_header};
use crate::wire::error::Code;
use crate::wire::status;

/// A result up to this size is kept in memory, and a file is written in pieces of this size.
const MEMORY_BYTES: usize = 256 << 10;

/// A reply that is being put aside, as the frames that the client would have got.
pub struct Spool {
    /// Where the reply begins.
    start: Mark,
    unwritten: Vec<u8>,
    file: Option<File>,
    space: CursorSpace,
}

/// The rows that a client has yet to fetch.
pub struct Cursor {
    frames: Pin<Box<dyn AsyncRead + Send + Sync>>,
    rows_left: u64,
    _space: CursorSpace,
}

fn file_failure(error: io::Error) -> Failure {
    let folder = std::env::temp_dir();
    let words = format!(
        "cannot keep a cursor's rows in {}: {error}; make room there, or set TMPDIR for the gate",
        folder.display()
    );
    Code::GENERAL.with(words).into()
}

impl Spool {
    pub(super) async fn take_from(&mut self, bytes: &mut Vec<u8>) -> Result<(), Failure> {
        self.space.grow(bytes.len())?;
        self.unwritten.append(bytes);
        if self.unwritten.len() > MEMORY_BYTES {
            self.write_out().await?;
        }
        Ok(())
    }

    async fn write_out(&mut self) -> Result<&mut File, Failure> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                self.space.take_file()?;
                let created = tokio::task::spawn_blocking(tempfile::tempfile).await;
                created.map_err(io::Error::from).flatten().map_err(file_failure)?.into()
            }
        };
        let file = self.file.insert(file);
        file.write_all(&self.unwritten).await.map_err(file_failure)?;
        self.unwritten.clear();
        Ok(file)
    }

    async fn into_cursor(mut self, rows: u64) -> Result<Cursor, Failure> {
        if self.file.is_some() || !self.space.keep_in_memory() {
            let file = self.write_out().await?;
            file.flush().await.map_err(file_failure)?;
            file.rewind().await.map_err(file_failure)?;
        }
        let frames: Pin<Box<dyn AsyncRead + Send + Sync>> = match self.file {
            Some(file) => {
                // This frees the large buffer that writing has left in it.
                let file = File::from_std(file.into_std().await);
                Box::pin(BufReader::with_capacity(32 << 10, file))
            }
            None => Box::pin(io::Cursor::new(self.unwritten.into_boxed_slice())),
        };
        Ok(Cursor { frames, rows_left: rows, _space: self.space })
    }
}

impl Cursor {
    async fn read_frame(&mut self, frame: &mut Vec<u8>) -> Result<(), Failure> {
        let mut header = [0; HEADER];
        self.frames.read_exact(&mut header).await.map_err(file_failure)?;
        frame.resize(frame_header(&header).unwrap_or_default().0, 0);
        self.frames.read_exact(frame).await.map(drop).map_err(file_failure)
    }

    /// Sends up to `count` rows. As with MySQL, the cursor ends when a fetch finds too few.
    pub async fn fetch(&mut self, client: &mut Client, count: u32) -> ExecResult {
        let sent = self.rows_left.min(count.into());
        let mut frame = Vec::new();
        let mut due = sent;
        while due > 0 {
            self.read_frame(&mut frame).await?;
            client.row_frame(&frame);
            due -= u64::from(frame.len() < MAX_FRAME);
            if client.is_full() {
                client.flush().await?;
            }
        }
        self.rows_left -= sent;
        let mut end = ResultEnd { rows: Some(sent), ..ResultEnd::default() };
        end.ok.status =
            if sent < count.into() { status::LAST_ROW_SENT } else { status::CURSOR_EXISTS };
        Ok(end)
    }
}

impl Client {
    /// Puts the next reply aside until [`Self::open_cursor`]. Nothing may be waiting to be sent.
    pub fn start_spool(&mut self, space: CursorSpace) {
        let start = self.mark();
        self.spool = Some(Box::new(Spool { start, unwritten: Vec::new(), file: None, space }));
    }

    /// Writes the columns of the reply that was put aside, and returns its end and its rows. There is
    /// no cursor here if the reply has no columns, or if a shard has opened one itself.
    pub async fn open_cursor(
        &mut self,
        outcome: ExecResult,
    ) -> Result<(ResultEnd, Option<Cursor>), Failure> {
        let Some(mut spool) = self.spool.take() else { return Ok((outcome?, None)) };
        let mut last_bytes = std::mem::take(&mut self.link.out.bytes);
        self.link.out.sequence = spool.start.sequence;
        self.inside_packet = false;
        let mut end = outcome?;
        let Some(rows) = end.rows else { return Ok((end, None)) };
        spool.take_from(&mut last_bytes).await?;
        let mut cursor = spool.into_cursor(rows).await?;
        let mut frame = Vec::new();
        cursor.read_frame(&mut frame).await?;
        let columns = Reader(&frame).varint()?;
        self.column_count(columns as usize);
        for _ in 0..columns {
            cursor.read_frame(&mut frame).await?;
            self.column(&frame);
        }
        let is_on_shard = end.ok.status & status::CURSOR_EXISTS != 0;
        end.ok.status |= status::CURSOR_EXISTS;
        Ok((end, (!is_on_shard).then_some(cursor)))
    }
}
