//! Atomic commit on MySQL's XA: the names of transactions and of their branches, and the protocol.
//! It does no I/O. `docs/architecture.md` has the rules that keep a transaction whole.

pub mod two_phase;

use std::fmt;
use std::str::FromStr;

use twox_hash::XxHash64;

/// MySQL's format id for the xids of this layout: `SG`, and version 1.
const FORMAT_ID: u32 = 0x53_47_01;

/// Stands for a shard where its name is too long, as in an xid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardTag(pub u64);

impl ShardTag {
    pub fn of(shard: impl fmt::Display) -> Self {
        Self(XxHash64::oneshot(0, shard.to_string().as_bytes()))
    }
}

impl fmt::Display for ShardTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Names a transaction over several shards. Any account can end a branch whose xid it knows, so
/// this cannot be guessed. Its text sorts by age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransactionId {
    /// When its second shard joined, in seconds since 1970.
    pub began: u32,
    /// The shard whose commit decides it, and the connection that will send that commit.
    pub decider: ShardTag,
    pub connection: u32,
    /// 96 bits.
    pub secret: u128,
}

impl TransactionId {
    pub fn new(began: u32, decider: ShardTag, connection: u32, random: u128) -> Self {
        Self { began, decider, connection, secret: random >> 32 }
    }
}

impl fmt::Display for TransactionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { began, decider, connection, secret } = self;
        write!(f, "{began:08x}-{decider}-{connection:08x}-{secret:024x}")
    }
}

#[derive(Debug, thiserror::Error)]
#[error("this is not the id of a transaction; copy it whole from the error that gave it")]
pub struct BadId;

impl FromStr for TransactionId {
    type Err = BadId;

    fn from_str(text: &str) -> Result<Self, BadId> {
        let mut parts = text.split('-').map(|part| u128::from_str_radix(part, 16).ok());
        let mut next = || parts.next().flatten().ok_or(BadId);
        let id = Self {
            began: next()? as u32,
            decider: ShardTag(next()? as u64),
            connection: next()? as u32,
            secret: next()? << 32 >> 32,
        };
        if id.to_string() == text { Ok(id) } else { Err(BadId) }
    }
}

/// Names one shard's part of a transaction. It prints as XA statements take it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Xid {
    pub transaction: TransactionId,
    /// The connection that has started it.
    pub owner: u32,
}

impl Xid {
    /// From a row of `XA RECOVER`. `None` for one that is not a gate's.
    pub fn recovered(format: i64, split: usize, data: &[u8]) -> Option<Self> {
        let (transaction, owner) = str::from_utf8(data).ok()?.split_at_checked(split)?;
        let xid = Self { transaction: transaction.parse().ok()?, owner: owner.parse().ok()? };
        (format == i64::from(FORMAT_ID) && xid.owner.to_string() == owner).then_some(xid)
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}','{}',{FORMAT_ID}", self.transaction, self.owner)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Commit,
    RollBack,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_text_of_an_id_is_read_back() {
        let id = TransactionId::new(7, ShardTag::of("commerce/-80"), 9, u128::MAX);
        let text = id.to_string();
        assert!(text.len() <= 64 && text.parse::<TransactionId>().unwrap() == id);
        for wrong in
            [&text[1..], &text.to_uppercase(), &format!("{text}'"), &format!("{text}0"), ""]
        {
            assert!(wrong.parse::<TransactionId>().is_err(), "{wrong}");
        }
        let recovered = |format, owner: &str| {
            Xid::recovered(format, text.len(), format!("{text}{owner}").as_bytes())
        };
        assert_eq!(recovered(0x53_47_01, "12"), Some(Xid { transaction: id, owner: 12 }));
        assert_eq!([recovered(1, "12"), recovered(0x53_47_01, "012")], [None, None]);
    }

    #[test]
    fn a_shard_keeps_the_tag_that_stored_xids_have() {
        assert_eq!(ShardTag::of("").to_string(), "ef46db3751d8e999");
    }
}
