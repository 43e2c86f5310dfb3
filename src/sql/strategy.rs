//! The values of `ddl_strategy`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const DIRECT: &str = "direct";
const MAX_BYTES: usize = 1000;
const FLAGS: &str = "--postpone-launch, --postpone-completion, --allow-concurrent, --cut-over-threshold, \
    --retain-artifacts, --prefer-instant-ddl and --in-order-completion";

/// How an online schema change runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strategy {
    /// `vitess` or `online`.
    pub name: String,
    /// As they were written.
    pub flags: String,
    pub postpones_launch: bool,
    pub postpones_completion: bool,
    pub is_concurrent: bool,
    /// How long its switch may hold requests.
    pub hold_limit: Duration,
    /// How long it can be reverted.
    pub retention: Duration,
}

impl Default for Strategy {
    fn default() -> Self {
        Self {
            name: "vitess".into(),
            flags: String::new(),
            postpones_launch: false,
            postpones_completion: false,
            is_concurrent: false,
            hold_limit: Duration::from_secs(5),
            retention: Duration::from_secs(24 * 3600),
        }
    }
}

impl Strategy {
    /// `None` for `direct`.
    pub fn parse(value: &str) -> Result<Option<Self>, String> {
        if value.len() > MAX_BYTES {
            return Err(format!("it may have {MAX_BYTES} bytes"));
        }
        let (name, flags) =
            value.trim().split_once(char::is_whitespace).unwrap_or((value.trim(), ""));
        let name = name.to_lowercase();
        match name.as_str() {
            "" | "direct" if flags.is_empty() => return Ok(None),
            "direct" => return Err("`direct` takes no flags".into()),
            "vitess" | "online" => {}
            _ => return Err("use direct, vitess or online".into()),
        }
        let mut own = Self { name, flags: flags.trim().into(), ..Self::default() };
        let mut words = flags.split_whitespace();
        while let Some(word) = words.next() {
            let (flag, given) =
                word.split_once('=').map_or((word, None), |(flag, given)| (flag, Some(given)));
            let mut duration = |most: u64| {
                let length = given
                    .or_else(|| words.next())
                    .and_then(|text| humantime::parse_duration(text).ok());
                let length = length.filter(|length| length.as_secs() <= most * 3600);
                length
                    .ok_or_else(|| format!("{flag} takes a time such as 10s, of {most} h at most"))
            };
            match (flag.trim_start_matches('-'), given) {
                ("postpone-launch", None) => own.postpones_launch = true,
                ("postpone-completion", None) => own.postpones_completion = true,
                ("allow-concurrent", None) => own.is_concurrent = true,
                // Both are how it works anyway.
                ("prefer-instant-ddl" | "in-order-completion", None) => {}
                ("cut-over-threshold", _) => {
                    own.hold_limit = duration(1)?.max(Duration::from_secs(1))
                }
                ("retain-artifacts", _) => own.retention = duration(24 * 366)?,
                _ => return Err(format!("`{word:.64}` is no flag; they are {FLAGS}")),
            }
        }
        Ok(Some(own))
    }

    pub fn is_postponed(&self) -> bool {
        self.postpones_launch || self.postpones_completion
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_both_of_their_forms_and_odd_ones_are_refused() {
        assert_eq!([" DIRECT", ""].map(Strategy::parse), [Ok(None), Ok(None)]);
        let own = Strategy::parse(
            "Vitess -postpone-launch --cut-over-threshold=2s --retain-artifacts 1h30m",
        );
        let own = own.unwrap().unwrap();
        assert!(own.postpones_launch && !own.postpones_completion);
        assert_eq!([own.hold_limit, own.retention].map(|length| length.as_secs()), [2, 5400]);
        for odd in [
            "gh-ost",
            "direct --x",
            "online --declarative",
            "online --retain-artifacts",
            "online --postpone-launch=false",
        ] {
            assert!(Strategy::parse(odd).is_err(), "{odd}");
        }
    }
}
