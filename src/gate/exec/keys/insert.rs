//! An INSERT, an upsert or a REPLACE under keys that span shards. Its rows go all at once if each has its
//! parents already and meets no row of another shard, and else one by one, as MySQL would take them.

mod row;

use std::sync::Arc;

use self::row::Insertion;
use super::unique::Claim;
use super::{Keeper, unless_ignored, untargeted};
use crate::backend::failure::{Failure, FailureKind};
use crate::gate::client::ResultEnd;
use crate::gate::exec::Executor;
use crate::gate::exec::ids::noting_first_id;
use crate::gate::exec::insert::{Groups, Written, write_groups};
use crate::gate::session::request::Request;
use crate::health::shard::Shard;
use crate::routing::constraints::{Link, NamedTable, UniqueKey};
use crate::routing::image::Image;
use crate::routing::insert::{Fill, Fills, InsertPlan, Known, RowKeys};
use crate::routing::plan::across_shards;
use crate::wire::error::Code;

/// The rows of the statement, with their ids.
#[derive(Clone, Copy)]
pub struct Rows<'r> {
    pub plan: &'r InsertPlan,
    pub keys: &'r RowKeys,
    pub ids: &'r [Option<i128>],
    pub fills: &'r [Fills],
}

fn with_known<T>(
    exec: &Executor<'_>,
    request: &Request<'_>,
    read: impl FnOnce(&Known<'_>) -> T,
) -> T {
    read(&Known {
        text: request.text,
        value: &|constant| request.value(constant, exec.vars),
        charsets: exec.vars.charsets(),
        are_stored: request.is_write_back,
        keeps_zero: request.sql_mode(exec.vars).has("NO_AUTO_VALUE_ON_ZERO"),
    })
}

/// Leaves the statement to a gather unless the gate can read its keys. MySQL then converts them first.
pub fn check_readable(
    exec: &Executor<'_>,
    request: &Request<'_>,
    plan: &InsertPlan,
) -> Result<(), Failure> {
    let is_exact = |keys: &RowKeys| with_known(exec, request, |known| keys.are_exact(plan, known));
    match request.is_write_back
        || (plan.keys.as_ref().is_some_and(is_exact) && !request.hints_foreign_keys())
    {
        true => Ok(()),
        false => Err(Failure::new(FailureKind::NeedsGather, across_shards("this write"))),
    }
}

fn is_contested(claims: &[Claim<'_>]) -> bool {
    claims.iter().any(|claim| claim.key.is_some())
}

fn has_values_for(row: &Image, link: &Link<'_>) -> bool {
    let is_known = |name| {
        let is_id = link.child.table.column(name).is_some_and(|column| column.auto_increment);
        row.get(name).is_some_and(|datum| !(is_id && datum.is_null()))
    };
    link.key.child_columns().all(is_known)
}

/// The statement on its way.
struct Batch<'b> {
    keeper: &'b Keeper<'b>,
    table: NamedTable<'b>,
    rows: Rows<'b>,
    groups: &'b Groups<'b>,
    /// For each row, what is known before it is stored.
    given: Vec<Image>,
}

pub async fn write(
    exec: &mut Executor<'_>,
    request: &Request<'_>,
    rows: Rows<'_>,
    groups: &Groups<'_>,
) -> Result<Written, Failure> {
    let Rows { plan, keys, ids, fills } = rows;
    let (keeper, table) =
        &Keeper::new(exec, request, (&request.keyspace.name, &plan.table), &keys.effect)?;
    let given = with_known(exec, request, |known| {
        let image =
            |(row, fills)| keys.image(plan, known, (row, ids.get(row).copied().flatten(), fills));
        Vec::from_iter(fills.iter().enumerate().map(image))
    });
    let batch = Batch { keeper, table: *table, rows, groups, given };
    let claims = batch.all_claims();
    // The hints of new ids may come at any time, but a lookup's entries must come before the commit.
    if let Some(claims) = claims.as_ref().filter(|claims| !is_contested(claims))
        && !(keeper.checks || keys.follows_clashes)
        && keeper.keys.looked_up(*table).is_empty()
    {
        let written = batch.send(exec).await?;
        keeper.leave_hints(exec, *table, claims);
        return Ok(written);
    }
    let write = async |exec: &mut Executor<'_>| match batch.all_at_once(exec, claims).await? {
        Some(written) => Ok(written),
        None => batch.one_by_one(exec).await,
    };
    untargeted(exec, async |exec| exec.atomically(write).await).await
}

impl<'b> Batch<'b> {
    async fn send(&self, exec: &mut Executor<'_>) -> Result<Written, Failure> {
        write_groups(exec, &self.keeper.request, self.rows.plan, self.groups, self.rows.fills).await
    }

    /// The foreign keys that the gate checks.
    fn links(&self) -> impl Iterator<Item = Link<'b>> {
        self.table.links().filter(|_| self.keeper.checks)
    }

    /// Whether the key has the row's new id, which no other row can have.
    fn has_new_id(&self, row: usize, key: &UniqueKey<'_>) -> bool {
        matches!(self.rows.fills[row].id, Some(Fill::Id(_)))
            && self.rows.plan.id.as_ref().is_some_and(|id| key.has_whole(&id.name))
    }

    fn claims(&self, row: usize, shard: &Arc<Shard>, image: &Image) -> Vec<Claim<'b>> {
        let mut claims = self.keeper.claims(self.table, (shard, image), |_| true);
        for claim in &mut claims {
            claim.key.take_if(|key| self.has_new_id(row, key));
        }
        claims
    }

    fn has_unique_values(&self, image: &Image) -> bool {
        self.keeper.keys.global_columns(self.table).iter().all(|own| image.get(&own.name).is_some())
    }

    /// `None` unless all values are known.
    fn all_claims(&self) -> Option<Vec<Claim<'b>>> {
        let rows =
            self.groups.iter().flat_map(|(shard, rows)| rows.iter().map(move |&row| (row, *shard)));
        let claims = rows.flat_map(|(row, shard)| self.claims(row, shard, &self.given[row]));
        self.given.iter().all(|row| self.has_unique_values(row)).then(|| claims.collect())
    }

    /// `None` if the rows must go one by one.
    async fn all_at_once(
        &self,
        exec: &mut Executor<'_>,
        claims: Option<Vec<Claim<'_>>>,
    ) -> Result<Option<Written>, Failure> {
        let Self { keeper, table, .. } = *self;
        let all = Vec::from_iter(&self.given);
        let mut is_plain = !self.rows.keys.follows_clashes;
        for link in self.links() {
            is_plain &= keeper.lock_parents(exec, &link, &all).await?;
            is_plain &= all.iter().all(|row| has_values_for(row, &link));
        }
        let is_worth_trying = all.len() > 1 && keeper.request.plan.scan.effects.assigns.is_empty();
        let Some(claims) = claims.filter(|_| is_plain) else { return Ok(None) };
        let written = match is_contested(&claims) {
            false => self.send(exec).await?,
            true if is_worth_trying => {
                let conditions = exec.vars.diagnostics.new_conditions.len();
                let attempt = async |exec: &mut Executor<'_>| {
                    let written = self.send(exec).await?;
                    Ok(keeper
                        .doubtful_shards(exec, table, &claims)
                        .await?
                        .is_empty()
                        .then_some(written))
                };
                match exec.tentatively(attempt, Option::is_some).await {
                    Ok(Some(written)) => written,
                    // An earlier row may have met one of another shard, and so have done something else.
                    Err(failure) if !failure.error.is(Code::DUPLICATE) => return Err(failure),
                    _ => {
                        exec.vars.diagnostics.new_conditions.truncate(conditions);
                        return Ok(None);
                    }
                }
            }
            true => return Ok(None),
        };
        keeper.make_entries(exec, table, &claims).await?;
        for link in self.links() {
            keeper.require_parents(exec, &link, &all).await?;
        }
        Ok(Some(written))
    }

    async fn one_by_one(&self, exec: &mut Executor<'_>) -> Result<Written, Failure> {
        let Self { keeper, rows, groups, .. } = *self;
        let mut shards: Vec<Vec<&Arc<Shard>>> = vec![Vec::new(); self.given.len()];
        for (shard, own) in groups {
            own.iter().for_each(|&row| shards[row].push(shard));
        }
        let leaves_ids_to_mysql =
            rows.plan.id.is_none() && !keeper.request.plan.scan.effects.sets_insert_id;
        let (earlier_id, mut generated) = (exec.vars.insert_id, None);
        let mut written = Written::new();
        for (row, shards) in shards.iter().enumerate() {
            exec.check_not_killed()?;
            let insertion = Insertion { batch: self, row, shards };
            let manner = (rows.plan.ignore, ResultEnd::default());
            let part = async |exec: &mut Executor<'_>| {
                unless_ignored(exec, manner, async |exec| insertion.run(exec).await).await
            };
            let outcome = match leaves_ids_to_mysql {
                true => noting_first_id(exec, &keeper.request, &mut generated, part).await,
                false => part(exec).await,
            };
            written.push((vec![row], outcome?));
        }
        if leaves_ids_to_mysql {
            exec.vars.insert_id = generated.unwrap_or(earlier_id);
            let last = written.iter().map(|(_, end)| end.ok.insert_id).rfind(|id| *id != 0);
            written
                .iter_mut()
                .for_each(|(_, end)| end.ok.insert_id = generated.or(last).unwrap_or(0));
        }
        Ok(written)
    }
}
