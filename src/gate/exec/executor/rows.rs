//! Reads one connection's result, row by row.

use std::time::Instant;

use crate::backend::connection::Connection;
use crate::backend::failure::Failure;
use crate::gate::client::ResultEnd;
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::codec::{MAX_FRAME, Malformed, Reader};
use crate::wire::error::ServerError;
use crate::wire::ok::OkPacket;
use crate::wire::rows::Column;

/// MySQL's own bound on a packet.
const MAX_ROW_BYTES: usize = 1 << 30;

/// Reads the start of a result: the definitions of its columns.
pub(super) async fn read_columns(connection: &mut Connection) -> Result<Vec<Vec<u8>>, Failure> {
    let head = connection.packet().await?;
    let count = Reader(&head).varint().ok().filter(|count| *count > 0);
    let count = count.ok_or_else(|| connection.unanswered(Malformed))?;
    let mut definitions = Vec::new();
    for _ in 0..count {
        definitions.push(connection.packet().await?);
    }
    Ok(definitions)
}

pub(super) fn row_format(definitions: &[Vec<u8>], binary: bool) -> Result<RowFormat, Malformed> {
    let columns = definitions.iter().map(|bytes| Column::parse(bytes));
    Ok(RowFormat { columns: columns.collect::<Result<_, _>>()?, binary })
}

/// Reads a row into `row`, or returns the result's end.
pub(super) async fn read_row(
    connection: &mut Connection,
    format: &RowFormat,
    row: &mut Cells,
) -> Result<Option<OkPacket>, Failure> {
    read_row_within(connection, format, row, MAX_ROW_BYTES).await
}

/// The same, but a longer packet breaks the connection.
pub(super) async fn read_row_within(
    connection: &mut Connection,
    format: &RowFormat,
    row: &mut Cells,
    most_bytes: usize,
) -> Result<Option<OkPacket>, Failure> {
    connection.exchange.reads(Instant::now);
    let read = connection.link.packet(&mut row.packet, most_bytes).await;
    read.map_err(|error| connection.unanswered(error))?;
    let parsed = match row.packet.first() {
        Some(0xff) => {
            ServerError::parse(&row.packet).map(|error| Err(connection.handle_error(error)))
        }
        Some(0xfe) if row.packet.len() < MAX_FRAME => OkPacket::parse(&row.packet).map(|mut ok| {
            connection.handle_ok(&mut ok);
            Ok(Some(ok))
        }),
        _ => {
            connection.exchange.rows += 1;
            format.split(row).map(|()| Ok(None))
        }
    };
    parsed.map_err(|malformed| connection.unanswered(malformed))?
}

/// `None` if the result has over `most` further rows, which leaves the connection unusable.
pub(super) async fn skip_rest(
    connection: &mut Connection,
    has_columns: bool,
    most: usize,
) -> Result<Option<ResultEnd>, Failure> {
    if !has_columns && most > 0 {
        read_columns(connection).await?;
    }
    let format = RowFormat::default();
    let mut row = Cells::default();
    for _ in 0..most {
        if let Some(ok) = read_row(connection, &format, &mut row).await? {
            return Ok(Some(ResultEnd { ok, rows: Some(0) }));
        }
    }
    Ok(None)
}
