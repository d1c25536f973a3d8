//! Whether anyone would meet a real model's failure: the planner's maps for the model at its full size, shrunk
//! again and tried.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use offcheck_protocol::{
    Device, Target,
    real::{Layout, Takes},
};

use super::triage;
use crate::{
    case::real::RealCase,
    source::layouts::given,
    support::error::{Error, Result},
    worker::{
        Worker,
        execute::{Failure, real::open},
    },
};

/// The first device gets so many tenths of the model.
const TENTHS: [u64; 8] = [1, 2, 3, 4, 5, 7, 9, 10];

/// The budgets under which the failure shows, as `--max-memory` takes them. None if there is no planner to ask.
pub fn budgets_that_show(worker: &mut Worker, failure: &Failure) -> Result<Option<Vec<String>>> {
    // Addresses go by sizes, which a shrunk model does not keep.
    if failure.needs_reuse() {
        return Ok(None);
    }
    match try_budgets(worker, failure) {
        // The finding stands without this.
        Err(Error::Backend(_)) => Ok(None),
        found => found,
    }
}

fn try_budgets(worker: &mut Worker, failure: &Failure) -> Result<Option<Vec<String>>> {
    let is_plain =
        |case: &&RealCase| !case.is_generated() && !case.model.retie && case.model.options.is_empty();
    let is_mapped = |case: &&RealCase| case.layout.map.is_some() || case.layout.budgets.is_some();
    let Some(case) = failure.case.real.as_ref().filter(is_plain).filter(is_mapped) else { return Ok(None) };
    let Ok(outline) = open::open(worker, &case.model)? else { return Ok(None) };
    let way = |takes| {
        outline.ways.iter().filter(|it| it.takes == takes).min_by_key(|it| it.name != case.layout.way)
    };
    let Some((planner, by_map)) = way(Takes::Budgets).zip(way(Takes::Map)) else { return Ok(None) };
    let kept = |offered: &[String]| {
        Vec::from_iter(case.layout.options.iter().filter(|it| offered.contains(it)).cloned())
    };
    let planned_with = |budgets| {
        let (way, options) = (planner.name.clone(), kept(&planner.options));
        Layout { way, options, map: None, budgets: Some(budgets), ..case.layout.clone() }
    };
    let device = case.layout.device;
    let Some(whole) = open::plan(worker, &planned_with([(device, 1 << 50)].into()), true)? else {
        return Ok(None);
    };
    let has_disk = case.layout.map.iter().flatten().any(|(_, to)| *to == Target::Disk);
    let (mut plans, accelerators) = (Vec::new(), case.layout.accelerators());
    for budget in TENTHS.map(|tenths| as_shown(whole.size * tenths / 10)) {
        let mut budgets = BTreeMap::from_iter(accelerators.iter().map(|it| (*it, as_shown(whole.size))));
        budgets
            .extend([(Device::Cpu, if has_disk { 0 } else { as_shown(2 * whole.size) }), (device, budget)]);
        plans.extend(open::plan(worker, &planned_with(budgets.clone()), true)?.map(|it| (budgets, it.map)));
    }
    let (mut tried, mut showing) = (BTreeMap::new(), Vec::new());
    for (budgets, map) in plans
        .into_iter()
        .filter(|(_, map)| device == Device::Cpu || map.values().any(|to| *to == Target::Device(device)))
    {
        let mut shows = false;
        for map in given::shrunk(&map, &outline) {
            if !shows && !tried.contains_key(&map) {
                let (way, options) = (by_map.name.clone(), kept(&by_map.options));
                let layout =
                    Layout { way, options, map: Some(map.clone()), budgets: None, ..case.layout.clone() };
                let again = triage::attempt(worker, &RealCase { layout, ..case.clone() }.into())?;
                tried.insert(
                    map.clone(),
                    again.is_some_and(|it| it.symptom().may_explain(&failure.symptom())),
                );
            }
            shows |= tried.get(&map) == Some(&true);
        }
        showing.extend(shows.then(|| spelt(&budgets)));
    }
    Ok((!tried.is_empty()).then_some(showing))
}

/// Rounded, so that the budget which a report shows is the one that was tried.
fn as_shown(bytes: u64) -> u64 {
    ByteSize(bytes).to_string().parse().map_or(bytes, |size: ByteSize| size.as_u64())
}

fn spelt(budgets: &BTreeMap<Device, u64>) -> String {
    let entry = |(device, size): (&Device, &u64)| {
        format!("{}={}", device.to_string().trim_start_matches("cuda:"), ByteSize(*size)).replace(' ', "")
    };
    let (host, accelerators): (Vec<_>, Vec<_>) =
        budgets.iter().partition(|(device, _)| **device == Device::Cpu);
    Vec::from_iter(accelerators.into_iter().chain(host).map(entry)).join(",")
}
