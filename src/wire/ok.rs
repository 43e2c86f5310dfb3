//! OK and EOF packets, with the session changes that MySQL attaches to them.

use bytes::BufMut;
use smallvec::SmallVec;

use super::codec::{Malformed, Outbox, PutWire, Reader};
use super::status;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OkPacket {
    pub affected_rows: u64,
    pub insert_id: u64,
    pub status: u16,
    pub warnings: u16,
    /// Text such as `Rows matched: 1  Changed: 1  Warnings: 0`.
    pub info: SmallVec<[u8; 48]>,
    pub tracked: Option<Box<Tracked>>,
}

const SYSTEM_VARIABLE: u8 = 0;
const SCHEMA: u8 = 1;
const STATE_CHANGE: u8 = 2;

/// Changes to a session, as session tracking reports them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tracked {
    pub variables: Vec<(String, String)>,
    pub schema: Option<String>,
    /// Set for any change, also those that `variables` does not name.
    pub state_changed: bool,
}

impl Tracked {
    /// The changes of two reports, one after the other.
    pub fn merged(earlier: Option<Box<Self>>, later: Option<Box<Self>>) -> Option<Box<Self>> {
        let Some(mut both) = earlier else { return later };
        if let Some(later) = later {
            both.variables.extend(later.variables);
            both.schema = later.schema.or(both.schema.take());
            both.state_changed |= later.state_changed;
        }
        Some(both)
    }
}

impl OkPacket {
    /// Reads an OK from a connection that tracks session state.
    pub fn parse(payload: &[u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        reader.u8()?;
        let mut ok = Self {
            affected_rows: reader.varint()?,
            insert_id: reader.varint()?,
            status: reader.u16()?,
            warnings: reader.u16()?,
            ..Self::default()
        };
        if !reader.is_empty() {
            ok.info = SmallVec::from_slice(reader.string()?);
        }
        if ok.status & status::STATE_CHANGED != 0 && !reader.is_empty() {
            let tracked = Tracked::parse(reader.string()?)?;
            ok.tracked = (!tracked.is_empty()).then(|| Box::new(tracked));
        }
        Ok(ok)
    }

    /// Writes the reply to a statement that has no rows.
    pub fn write(&self, out: &mut Outbox) {
        self.write_as(0x00, out);
    }

    /// Writes the end of a result set, in the form that the client asked for.
    pub fn write_end(&self, deprecate_eof: bool, out: &mut Outbox) {
        if deprecate_eof {
            self.write_as(0xfe, out);
        } else {
            write_eof(self.status, self.warnings, out);
        }
    }

    fn write_as(&self, tag: u8, out: &mut Outbox) {
        out.packet(|out| {
            out.put_u8(tag);
            out.put_varint(self.affected_rows);
            out.put_varint(self.insert_id);
            out.put_u16_le(
                self.status | self.tracked.as_ref().map_or(0, |_| status::STATE_CHANGED),
            );
            out.put_u16_le(self.warnings);
            if !self.info.is_empty() || self.tracked.is_some() {
                out.put_string(&self.info);
            }
            if let Some(tracked) = &self.tracked {
                out.put_string(&tracked.encode());
            }
        });
    }

    /// Adds another shard's part of the same statement.
    pub fn absorb(&mut self, other: &Self) {
        self.affected_rows = self.affected_rows.saturating_add(other.affected_rows);
        self.warnings = self.warnings.saturating_add(other.warnings);
        if self.insert_id == 0 {
            self.insert_id = other.insert_id;
        }
        let more = other.info_counts();
        let mut sums = self.info_counts();
        if sums.is_empty() {
            self.info = other.info.clone();
            return;
        }
        for (sum, more) in sums.iter_mut().zip(more) {
            *sum = sum.saturating_add(more);
        }
        let mut sums = sums.into_iter();
        let mut info = SmallVec::new();
        for run in digit_runs(&self.info) {
            match run.first().is_some_and(u8::is_ascii_digit).then(|| sums.next()).flatten() {
                Some(sum) => info.extend_from_slice(itoa::Buffer::new().format(sum).as_bytes()),
                None => info.extend_from_slice(run),
            }
        }
        self.info = info;
    }

    /// The numbers in the info text, in order.
    pub fn info_counts(&self) -> Vec<u64> {
        digit_runs(&self.info).filter_map(|run| str::from_utf8(run).ok()?.parse().ok()).collect()
    }
}

fn digit_runs(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
}

pub fn write_eof(status: u16, warnings: u16, out: &mut Outbox) {
    let ([a, b], [c, d]) = (warnings.to_le_bytes(), status.to_le_bytes());
    out.frame(&[0xfe, a, b, c, d]);
}

impl Tracked {
    pub fn is_empty(&self) -> bool {
        self.variables.is_empty() && self.schema.is_none() && !self.state_changed
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.retain(|(known, _)| known != name);
        self.variables.push((name.into(), value.into()));
        self.state_changed = true;
    }

    /// Adds what a backend has reported.
    pub fn absorb(&mut self, later: &Self) {
        for (name, value) in &later.variables {
            self.set_variable(name, value);
        }
        self.state_changed |= later.state_changed;
    }

    #[cold]
    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let mut put = |kind: u8, strings: &[&String]| {
            let mut entry = Vec::new();
            for string in strings {
                entry.put_string(string.as_bytes());
            }
            out.put_u8(kind);
            out.put_string(&entry);
        };
        for (name, value) in &self.variables {
            put(SYSTEM_VARIABLE, &[name, value]);
        }
        if let Some(schema) = &self.schema {
            put(SCHEMA, &[schema]);
        }
        if self.state_changed {
            out.put_u8(STATE_CHANGE);
            out.put_string(b"1");
        }
        out
    }

    fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut tracked = Self::default();
        let mut reader = Reader(bytes);
        while !reader.is_empty() {
            let kind = reader.u8()?;
            let mut entry = Reader(reader.string()?);
            match kind {
                SYSTEM_VARIABLE => match entry.string()? {
                    // A counter, not a setting; it comes with every statement.
                    b"statement_id" => {}
                    name => {
                        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
                        tracked.variables.push((text(name), text(entry.string()?)));
                    }
                },
                STATE_CHANGE => tracked.state_changed = true,
                _ => {}
            }
        }
        Ok(tracked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_in_the_info_text_add_up_across_shards() {
        let part = |rows, text: &str| OkPacket {
            affected_rows: rows,
            info: text.as_bytes().into(),
            ..OkPacket::default()
        };
        let mut sum = OkPacket::default();
        sum.absorb(&part(9, "Rows matched: 9  Changed: 9  Warnings: 0"));
        sum.absorb(&part(1, "Rows matched: 3  Changed: 1  Warnings: 0"));
        assert_eq!(sum, part(10, "Rows matched: 12  Changed: 10  Warnings: 0"));
    }
}
