//! A record's bytes in the store: JSON, with the version of its format beside it.

use serde::{Deserialize, Serialize};

use super::records::{FORMAT, Record};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("topology record `{key}` has format {format}, which needs a newer shardgate")]
    Newer { key: String, format: u32 },
    #[error("topology record `{key}` is damaged ({cause}); restore it from a backup")]
    Damaged { key: String, cause: String },
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    record: T,
}

#[derive(Deserialize)]
struct Head {
    format: u32,
}

pub fn decode<R: Record>(key: &str, bytes: &[u8]) -> Result<R, Unreadable> {
    let damaged = |error: serde_json::Error| Unreadable::Damaged {
        key: key.into(),
        cause: error.to_string(),
    };
    let Head { format } = serde_json::from_slice(bytes).map_err(damaged)?;
    if format > FORMAT {
        return Err(Unreadable::Newer { key: key.into(), format });
    }
    serde_json::from_slice(bytes).map(|envelope: Envelope<R>| envelope.record).map_err(damaged)
}

pub fn encode<R: Record>(record: &R) -> anyhow::Result<Vec<u8>> {
    Ok(serde_json::to_vec_pretty(&Envelope { format: record.format(), record })?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::topology::records::{Counter, KeyspaceRecord, KnownNames, ShardRecord};

    #[test]
    fn a_newer_format_is_refused_rather_than_misread() {
        assert_eq!(decode::<Counter>("k", br#"{"format":1,"record":{"next":7}}"#).unwrap().next, 7);
        let error = decode::<Counter>("k", br#"{"format":4,"record":[]}"#).unwrap_err();
        assert_eq!(error, Unreadable::Newer { key: "k".into(), format: 4 });
    }

    /// Puts an unknown field into each of these objects, and checks that a rewrite keeps it.
    fn check_rewrite<R: Record>(mut record: Value, objects: &[&str]) {
        for object in objects {
            record.pointer_mut(object).unwrap()["later"] = json!({ "list": [1, "two"] });
        }
        let stored = json!({ "format": 1, "record": record }).to_string();
        let rewritten = encode(&decode::<R>("k", stored.as_bytes()).unwrap()).unwrap();
        let rewritten: Value = serde_json::from_slice(&rewritten).unwrap();
        for object in objects {
            let field = format!("{object}/later");
            assert_eq!(rewritten["record"].pointer(&field), record.pointer(&field), "{object}");
        }
    }

    #[test]
    fn fields_of_a_later_release_survive_a_rewrite() {
        let workflow = json!({
            "id": 1, "sources": ["0"], "targets": ["-80", "80-"], "stage": "running",
            "exceptions": [], "last_switch": { "number": 1, "positions": [] },
        });
        let mut keyspace = serde_json::to_value(KeyspaceRecord::default()).unwrap();
        keyspace["workflows"] = json!({ "w": workflow });
        check_rewrite::<KeyspaceRecord>(
            keyspace,
            &["", "/workflows/w", "/workflows/w/last_switch"],
        );
        let tablet = json!({ "address": "db:1", "type": "replica" });
        let shard = json!({ "epoch": 1, "tablets": { "z-0000000001": tablet } });
        check_rewrite::<ShardRecord>(shard, &["", "/tablets/z-0000000001"]);
        check_rewrite::<Counter>(json!({ "next": 7 }), &[""]);
        check_rewrite::<KnownNames>(json!({ "names": [] }), &[""]);
    }

    #[test]
    fn a_counter_keeps_all_its_bits() {
        let counter = Counter { next: 1 << 64, ..Counter::default() };
        assert_eq!(decode("k", &encode(&counter).unwrap()), Ok(counter));
    }
}
