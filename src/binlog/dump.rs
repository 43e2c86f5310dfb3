//! Asks a server for its binlog.

use std::num::NonZeroU32;
use std::time::Duration;

use bytes::BufMut;

use crate::gtid::GtidSet;

/// `COM_BINLOG_DUMP_GTID`. Each packet of its reply is a zero byte and then one event.
pub const DUMP_COMMAND: u8 = 0x1e;

/// What the server does once it has sent all that it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AtEnd {
    Wait = 0,
    /// It sends an EOF packet and closes the connection.
    Stop = 1,
}

/// The statement to run before the request. Servers before 8.0.26 know only the older names.
pub fn dump_settings(heartbeat: Duration) -> String {
    let nanoseconds = heartbeat.as_nanos();
    format!(
        "SET @source_binlog_checksum = 'CRC32', @master_binlog_checksum = 'CRC32', \
         @source_heartbeat_period = {nanoseconds}, @master_heartbeat_period = {nanoseconds}"
    )
}

/// What follows [`DUMP_COMMAND`] to ask for every transaction that `position` lacks.
/// The server ends any earlier dump that gave the same `server_id`.
pub fn dump_request(position: &GtidSet, server_id: NonZeroU32, at_end: AtEnd) -> Vec<u8> {
    let set = encode(position);
    let mut body = Vec::new();
    body.put_u16_le(at_end as u16);
    body.put_u32_le(server_id.get());
    // No file name, and the offset of a file's first event.
    body.put_u32_le(0);
    body.put_u64_le(4);
    body.put_u32_le(set.len() as u32);
    body.extend(set);
    body
}

/// Servers before 8.3 cannot read the form with tags, so only a set with a tag uses it.
fn encode(set: &GtidSet) -> Vec<u8> {
    let tagged = set.sources().any(|(source, _)| source.contains(':'));
    let count = set.sources().count() as u64;
    let mut out = Vec::new();
    out.put_u64_le(if tagged { 1 << 56 | count << 8 | 1 } else { count });
    for (source, intervals) in set.sources() {
        let (uuid, tag) = source.split_once(':').unwrap_or((source, ""));
        out.put_u128(u128::from_str_radix(&uuid.replace('-', ""), 16).unwrap_or_default());
        if tagged {
            out.put_u8((tag.len() as u8) << 1);
            out.put_slice(tag.as_bytes());
        }
        out.put_u64_le(intervals.len() as u64);
        for (first, last) in intervals {
            out.put_u64_le(*first);
            out.put_u64_le(last + 1);
        }
    }
    out
}
