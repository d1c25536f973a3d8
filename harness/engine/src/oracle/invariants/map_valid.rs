//! A planned or inferred map covers every tensor, keeps ties together, respects budgets, and runs.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{
    Action, Answer, Clause, DType, Device, DeviceMap, Feature, Operation, Role, Target, Tier,
};

use super::{Ending, StepRecord, Verdicts};
use crate::{
    oracle::{
        evidence::{Fact, Mismatch, Topic},
        exact::{Named, Net, Rest, target_of},
    },
    support::path,
};

/// Whether the step places or runs a model by a map that the backend made.
pub fn runs_own_map(record: &StepRecord<'_>) -> bool {
    record.plan.tags.has(Feature::PlannedMap)
        || (record.operation == Operation::Forward && record.net().self_placed)
}

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    if runs_own_map(record) && matches!(record.ending, Ending::Taken | Ending::Raised) && !record.retry {
        verdicts.check(Clause::MapRuns, record.error());
    }
    let (net, Some(Answer::Map(map))) = (record.net(), record.answer()) else { return };
    verdicts.check(Clause::MapCovers, uncovered(net, map));
    let Action::Plan { budgets, no_split, dtype } = &record.plan.action else {
        return verdicts.check(Clause::MapMatches, misplaced(net, map));
    };
    if !budgets.is_empty() {
        verdicts.check(Clause::MapBudgets, over_budget(net, map, budgets, *dtype));
    }
    let (names, mut ties) = (net.names(), BTreeMap::<_, Vec<_>>::new());
    for named in names.iter().filter(|named| named.slot.role == Role::Parameter) {
        // A view is sure to be on the storage of its base only until the library changes the model.
        let tie = if record.before.is_untouched() { net.storage_of(named.cell) } else { named.cell };
        ties.entry(tie).or_default().push(named);
    }
    for tie in ties.into_values().filter(|tie| tie.len() > 1) {
        verdicts.check(Clause::MapTies, split(map, tie.into_iter()));
    }
    for (at, _) in
        net.modules().iter().filter(|(_, id)| *id != net.root && no_split.contains(&net.nodes[*id].class))
    {
        verdicts.check(
            Clause::MapNoSplit,
            split(map, names.iter().filter(|named| path::within(&named.path, at))),
        );
    }
}

fn uncovered(net: &Net, map: &DeviceMap) -> Option<Mismatch> {
    net.map_faults(map).into_iter().next().map(|(fault, name)| match fault {
        Feature::IncompleteMap => {
            Topic::MapTarget { path: name }.mismatch(Fact::Present(true), Fact::Target(None))
        }
        Feature::UnknownKey => Topic::MapKey { key: name }.missing(),
        _ => Topic::MapKey { key: name.clone() }.mismatch(Fact::AnyDevice, Fact::Target(Some(map[&name]))),
    })
}

fn misplaced(net: &Net, map: &DeviceMap) -> Option<Mismatch> {
    // In a placed model, a buffer may stay behind where its offloaded module runs.
    let told = |role| role == Role::Parameter || (net.scattered && role == Role::Buffer);
    net.names().iter().filter(|named| told(named.slot.role)).find_map(|named| {
        let expected = match named.slot.rest {
            Rest::Resident(device) => Target::Device(device),
            Rest::Offloaded(Tier::Cpu) => Target::CPU,
            Rest::Offloaded(Tier::Disk) => Target::Disk,
        };
        let observed = Fact::Target(Some(target_of(map, &named.path)?));
        Topic::MapTarget { path: named.path.clone() }.differs(Fact::Target(Some(expected)), observed)
    })
}

fn over_budget(
    net: &Net,
    map: &DeviceMap,
    budgets: &BTreeMap<Device, u64>,
    dtype: Option<DType>,
) -> Option<Mismatch> {
    let placed: BTreeSet<_> = net
        .names()
        .iter()
        .filter_map(|named| Some((target_of(map, &named.path)?, net.storage_of(named.cell))))
        .collect();
    let mut used = BTreeMap::<Device, u64>::new();
    for (target, cell) in placed {
        if let Target::Device(device) = target {
            *used.entry(device).or_default() += net.cells[cell].planned_bytes(dtype);
        }
    }
    used.into_iter().find_map(|(device, used)| {
        Topic::MapLoad { device }.exceeds(budgets.get(&device).copied().unwrap_or(0), used)
    })
}

fn split<'a>(map: &DeviceMap, names: impl Iterator<Item = &'a Named<'a>>) -> Option<Mismatch> {
    let mut targets = names.filter_map(|named| Some((&named.path, target_of(map, &named.path)?)));
    let (first, together) = targets.next()?;
    let (name, apart) = targets.find(|(_, target)| *target != together)?;
    let expected = Fact::Together { target: together, path: first.clone() };
    Some(Topic::MapTarget { path: name.clone() }.mismatch(expected, Fact::Target(Some(apart))))
}
