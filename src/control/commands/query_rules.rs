//! Adds and removes query rules.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use crate::clock;
use crate::control::Controller;
use crate::control::arguments::{AddRule, NamedRule};
use crate::sql::control::is_way_out;
use crate::sql::lexer::Dialect;
use crate::sql::redact::{shape_hash, write_shape};
use crate::sql::split::Lexed;
use crate::topology::features::Feature;
use crate::topology::names::is_plain;
use crate::topology::query_rule::{Action, QueryRule};

const MAX_RULES: usize = 100;
const MAX_SHAPE_BYTES: usize = 4096;

impl Controller {
    /// A keyspace's rules that are in force. The others are deleted.
    async fn pruned_rules(&self, keyspace: &str) -> Result<Vec<QueryRule>> {
        self.term.snapshot().keyspace(keyspace)?;
        let own = self.term.query_rules().into_iter().filter(|rule| rule.keyspace == keyspace);
        let (kept, ended): (Vec<_>, Vec<_>) =
            own.partition(|rule| rule.is_in_force(clock::epoch_seconds()));
        for rule in ended {
            self.term.set_query_rule(keyspace, &rule.name, None).await?;
        }
        Ok(kept)
    }

    pub(super) async fn add_rule(&self, asked: AddRule) -> Result<String> {
        let AddRule { keyspace, name, like, block, max_concurrent, timeout, account, length } =
            asked;
        ensure!(
            is_plain(&name),
            "`{name:.64}` cannot name a rule: use up to 64 letters, digits, `_` and `-`"
        );
        let action = match (block, max_concurrent, timeout) {
            (true, None, None) => Action::Block,
            (false, Some(most @ 1..), None) => Action::MaxConcurrent(most),
            (false, None, Some(limit)) if limit >= Duration::from_millis(1) => {
                Action::Timeout(limit)
            }
            _ => bail!(
                "give one of --block, --max-concurrent of 1 or more, and --timeout of 1ms or more"
            ),
        };
        ensure!(length.is_none_or(|length| length.as_secs() > 0), "--for is a second at least");
        if let Some(account) = &account {
            ensure!(
                self.directory.accounts.lock().contains_key(account),
                "there is no account `{account:.64}`"
            );
        }
        let lexed =
            Lexed::new(like, Dialect::default()).map_err(|_| anyhow!("--like is too long"))?;
        let (text, mut shape) = (lexed.text(), Vec::new());
        ensure!(!text.is_empty() && !lexed.has_more, "--like takes one statement");
        ensure!(
            !is_way_out(&text),
            "clients must always be able to end their transactions, locks and statements"
        );
        ensure!(
            self.term.all_gates_know(Feature::QueryRules),
            "a gate of an older release is running, which would ignore the rule; upgrade it"
        );
        let others =
            self.pruned_rules(&keyspace).await?.into_iter().filter(|rule| rule.name != name);
        ensure!(others.count() < MAX_RULES, "`{keyspace}` has {MAX_RULES} rules; remove one first");
        write_shape(&text, MAX_SHAPE_BYTES, &mut shape);
        let rule = QueryRule {
            keyspace: keyspace.clone(),
            name: name.clone(),
            shape: String::from_utf8_lossy(&shape).into(),
            shape_hash: shape_hash(&text).to_be_bytes(),
            action,
            account,
            ends_at: length.map(|length| clock::since_epoch().saturating_add(length).as_secs()),
        };
        let said = format!(
            "added rule {name} ({action}) for: {}",
            rule.shape.replace(char::is_control, " ")
        );
        self.term.set_query_rule(&keyspace, &name, Some(rule)).await.map(|()| said)
    }

    pub(super) async fn remove_rule(
        &self,
        NamedRule { keyspace, name }: NamedRule,
    ) -> Result<String> {
        let exists = self.pruned_rules(&keyspace).await?.iter().any(|rule| rule.name == name);
        ensure!(exists, "keyspace `{keyspace}` has no rule `{name:.64}`");
        self.term.set_query_rule(&keyspace, &name, None).await?;
        Ok(format!("removed rule {name}"))
    }
}
