//! Which of a workflow's traffic may move, and the routing that follows. Pure.

use std::collections::BTreeSet;

use crate::routing::range::ShardName;
use crate::topology::names::TabletType::{self, Primary, Rdonly, Replica};
use crate::topology::records::KeyspaceRecord;
use crate::topology::workflow::Workflow;

pub struct Order<'a> {
    pub to_targets: bool,
    pub kinds: &'a [TabletType],
    /// For reads; empty is all of them.
    pub cells: &'a [String],
    pub force: bool,
}

/// The sources or the targets of a workflow.
pub struct Servers {
    /// As people know them.
    pub name: String,
    /// Each with the types and the cells of its tablets.
    pub shards: Vec<(String, Vec<(TabletType, String)>)>,
}

impl Servers {
    /// Each shard, and whether it has a tablet of this type.
    fn having(&self, kind: TabletType) -> impl Iterator<Item = (&String, bool)> {
        self.shards
            .iter()
            .map(move |(name, tablets)| (name, tablets.iter().any(|(own, _)| *own == kind)))
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    pub moves_writes: bool,
    /// The read types that move in one cell at least.
    pub reads: Vec<TabletType>,
    /// The reads that stay behind, as in `replica reads in zone2`.
    pub stragglers: Vec<String>,
    /// One line for each thing that happens.
    pub steps: Vec<String>,
    /// For the cells that are no exception, the types that the targets serve afterwards.
    on_targets: BTreeSet<TabletType>,
    exceptions: BTreeSet<(TabletType, String)>,
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Fails unless both sets of shards own the same ids, each once.
pub fn check_cover(
    record: &KeyspaceRecord,
    sources: &[ShardName],
    targets: &[ShardName],
) -> Result<(), String> {
    let others = record
        .shards
        .keys()
        .filter(|shard| record.serves(shard, Primary) && !sources.contains(shard));
    let after = crate::routing::range::ShardMap::new(others.chain(targets).cloned().collect());
    after.map(drop).map_err(|why| {
        format!("the targets must cover exactly the range of the sources, but {why}")
    })
}

pub fn decide(
    record: &KeyspaceRecord,
    workflow: &Workflow,
    [sources, targets]: &[Servers; 2],
    order: &Order<'_>,
) -> Result<Decision, String> {
    let (from, to) = if order.to_targets { (sources, targets) } else { (targets, sources) };
    let was_moved = |kind| record.is_on_targets(workflow, kind) == order.to_targets;
    let has_moved =
        |kind, cell: &str| was_moved(kind) != workflow.exceptions.contains(&(kind, cell.into()));
    let tablets = from.shards.iter().chain(&to.shards).flat_map(|(_, tablets)| tablets);
    let cells = tablets.chain(&workflow.exceptions).map(|(_, cell)| cell);
    let cells: BTreeSet<&String> = cells.collect();
    if let Some(cell) = order.cells.iter().find(|cell| !cells.contains(cell)) {
        return Err(format!(
            "the workflow's shards have no tablet in cell `{cell}`; they have {}",
            list(&cells)
        ));
    }
    if order.kinds.contains(&TabletType::Drained) {
        return Err("drained tablets serve no traffic; use rdonly, replica and primary".into());
    }
    let with_primary = order.kinds.contains(&Primary);
    let mut decision =
        Decision { moves_writes: with_primary && !has_moved(Primary, ""), ..Decision::default() };
    for kind in [Rdonly, Replica] {
        let (is_asked, is_unused) =
            (order.kinds.contains(&kind), !from.having(kind).any(|(_, has)| has));
        let moves = |cell: &&String| {
            (is_unused && with_primary)
                || (is_asked && (order.cells.is_empty() || order.cells.contains(cell)))
        };
        let (moving, staying): (Vec<&String>, Vec<&String>) =
            cells.iter().copied().filter(|cell| !has_moved(kind, cell)).partition(moves);
        let was_moved = was_moved(kind);
        let is_moved = was_moved || (staying.is_empty() && (is_asked || with_primary));
        if !moving.is_empty() || is_moved != was_moved {
            if let Some((bare, _)) =
                to.having(kind).find(|(_, has)| !(is_unused || order.force || *has))
            {
                return Err(format!(
                    "shard {bare} has no {kind} tablet, so {kind} reads would fail there; add one, or pass --force"
                ));
            }
            let scope = match () {
                () if is_unused && !is_asked => {
                    format!(" with the primary, since {} has no {kind} tablets", from.name)
                }
                () if moving.len() < cells.len() => format!(" in {}", list(&moving)),
                () => String::new(),
            };
            decision.steps.push(format!("{kind} reads go to {}{scope}", to.name));
            decision.reads.push(kind);
        }
        let odd = cells.iter().filter(|cell| staying.contains(cell) == is_moved);
        decision.exceptions.extend(odd.map(|cell| (kind, (*cell).clone())));
        decision.on_targets.extend((is_moved == order.to_targets).then_some(kind));
        decision
            .stragglers
            .extend((!staying.is_empty()).then(|| format!("{kind} reads in {}", list(&staying))));
    }
    decision
        .on_targets
        .extend(((with_primary || has_moved(Primary, "")) == order.to_targets).then_some(Primary));
    if decision.moves_writes {
        if !(decision.stragglers.is_empty() || order.force) {
            return Err(format!(
                "{} would stay on {} after writes have left it; move them too with --tablet-types rdonly,replica,primary \
                 and no --cells, or pass --force",
                decision.stragglers.join(" and "),
                from.name
            ));
        }
        decision.steps.push(format!("writes and primary reads go to {}", to.name));
        decision.steps.extend(
            decision
                .stragglers
                .iter()
                .map(|reads| format!("warning: {reads} stay on {}", from.name)),
        );
    }
    Ok(decision)
}

impl Decision {
    pub fn apply(&self, record: &mut KeyspaceRecord, workflow: &mut Workflow) {
        workflow.exceptions.clone_from(&self.exceptions);
        if let Some(work) = &mut workflow.tables {
            work.on_new.clone_from(&self.on_targets);
            return;
        }
        let on_sources = &BTreeSet::from(TabletType::SERVING) - &self.on_targets;
        for (shards, kinds) in
            [(&workflow.sources, &on_sources), (&workflow.targets, &self.on_targets)]
        {
            record.shards.extend(shards.iter().map(|shard| (shard.clone(), kinds.clone())));
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const ALL: [TabletType; 3] = TabletType::SERVING;

    /// Shard `0` is being split, with a replica of each shard in each of the cells `a` and `b`.
    fn split() -> (KeyspaceRecord, [Servers; 2]) {
        let (sources, targets) = (ShardName::even_split(1), ShardName::even_split(2));
        let mut record = KeyspaceRecord::default();
        record.shards.extend(targets.iter().map(|shard| (shard.clone(), BTreeSet::new())));
        record.shards.insert(sources[0].clone(), ALL.into());
        let kinds = [(Primary, "a"), (Replica, "a"), (Replica, "b")]
            .map(|(kind, cell)| (kind, cell.into()));
        let tablets = [&sources, &targets].map(|side| Servers {
            name: list(side),
            shards: side.iter().map(|shard| (shard.to_string(), kinds.to_vec())).collect(),
        });
        let workflow = Workflow::new(0, sources, targets);
        record.workflows.insert("w".into(), workflow);
        (record, tablets)
    }

    fn run(
        record: &mut KeyspaceRecord,
        tablets: &[Servers; 2],
        to_targets: bool,
        kinds: &[TabletType],
        cells: &str,
        force: bool,
    ) -> Result<Decision, String> {
        let cells: Vec<String> = cells.chars().map(String::from).collect();
        let decision = decide(
            record,
            &record.workflows["w"],
            tablets,
            &Order { to_targets, kinds, cells: &cells, force },
        )?;
        let mut workflow = record.workflows["w"].clone();
        decision.apply(record, &mut workflow);
        record.workflows.insert("w".into(), workflow);
        Ok(decision)
    }

    #[test]
    fn writes_never_leave_reads_behind_unless_forced() {
        let (record, tablets) = &mut split();
        run(record, tablets, true, &[Replica], "a", false).unwrap();
        assert_eq!(
            ["a", "b", "c"].map(|cell| record.serving(Replica, cell).unwrap().names().len()),
            [2, 1, 1]
        );
        let refusal = run(record, tablets, true, &[Primary], "", false).unwrap_err();
        assert!(refusal.starts_with("replica reads in b would stay on 0"), "{refusal}");
        assert!(
            run(record, tablets, true, &[Primary], "", true).unwrap().steps[0]
                .contains("has no rdonly tablets")
        );
        assert_eq!(run(record, tablets, true, &[Replica], "b", false).unwrap().stragglers, [""; 0]);
        assert!(record.serves_anywhere(&"0".parse().unwrap()).is_empty());
        assert!(
            run(record, tablets, false, &[Primary], "", false)
                .unwrap_err()
                .starts_with("replica reads in a, b")
        );
    }

    #[test]
    fn a_type_that_the_other_side_lacks_is_refused() {
        let (record, tablets) = &mut split();
        tablets[0].shards[0].1.push((Rdonly, "a".into()));
        assert!(
            run(record, tablets, true, &ALL, "", false)
                .unwrap_err()
                .contains("-80 has no rdonly tablet")
        );
    }

    #[test]
    fn after_any_orders_every_id_has_one_owner_and_one_call_moves_the_rest() {
        let mut random = StdRng::seed_from_u64(5);
        for _ in 0..500 {
            let (record, tablets) = &mut split();
            for _ in 0..6 {
                let kinds: Vec<_> = ALL.into_iter().filter(|_| random.random()).collect();
                let cells = ["", "a", "b", "ab"][random.random_range(0..4)];
                run(record, tablets, random.random(), &kinds, cells, random.random()).ok();
                assert!(ALL.iter().all(|kind| {
                    ["a", "b", "c"].iter().all(|cell| record.serving(*kind, cell).is_ok())
                }));
            }
            run(record, tablets, true, &ALL, "", false).unwrap();
            assert!(record.serves_anywhere(&"0".parse().unwrap()).is_empty());
        }
    }
}
