//! The changes of a case's layout and options that may cure it.

use offcheck_protocol::{
    Device, Target, Tier,
    real::{Layout, Takes},
};

use crate::{
    case::{
        Tag,
        real::{RealCase, target_of, words},
    },
    source::layouts,
};

/// Its advice, and what it does to any case.
type Change = (String, Box<dyn Fn(&mut RealCase)>);

/// Those that apply to a case whose failure has these `needs`, the most modest first.
pub fn of(case: &RealCase, needs: &[Tag]) -> Vec<Change> {
    let Some(outline) = &case.context.outline else { return Vec::new() };
    let (layout, mut all) = (&case.layout, Vec::<Change>::new());
    let needed = Vec::from_iter(needs.iter().filter_map(|need| need.as_option()));
    for option in needed.iter().filter(|it| {
        it.contains('=') || !needed.iter().any(|other| other != *it && words::key(other) == **it)
    }) {
        let key = words::key(option);
        let offered = outline.steps.values().flatten().filter(|it| words::key(it) == key && it != option);
        // Another method is no way to have this one.
        for other in offered.filter(|_| key != "method") {
            let other = other.clone();
            all.push((
                format!("Use `{other}` in place of `{option}`."),
                Box::new(move |it| set(it, key, Some(&other))),
            ));
        }
        if !["method", "training"].contains(&key) && case.model.options.iter().all(|it| it != option) {
            all.push((format!("Do without `{option}`."), Box::new(move |it| set(it, key, None))));
        }
    }
    let sends = |target| layout.map.iter().flatten().any(|(_, to)| *to == target);
    if layout.accelerators().len() > 1 {
        let advice = "Name only one GPU in `max_memory` or the map, and offload the rest to the CPU.";
        all.push((advice.into(), Box::new(on_one_accelerator)));
    }
    if layout.device != Device::Cpu && (sends(Target::Disk) || layout.to == Some(Tier::Disk)) {
        all.push(("Offload to the CPU, and not to disk.".into(), Box::new(|it| send(it, Tier::Cpu))));
    } else if layout.device != Device::Cpu && (sends(Target::CPU) || layout.to.is_some()) {
        all.push(("Offload to disk, and not to the CPU.".into(), Box::new(|it| send(it, Tier::Disk))));
    }
    if layout.budgets.is_some() {
        let advice =
            "Give a `device_map` of your own, with one key for each block, in place of a planned one.";
        all.push((advice.into(), Box::new(with_own_map)));
    }
    let is_whole = layout.map.is_none() && layout.budgets.is_none() && !case.is_program();
    let ways =
        outline.ways.iter().filter(|way| is_whole && way.promised && way.offloads && way.name != layout.way);
    for way in ways.filter(|way| matches!(way.takes, Takes::Tier | Takes::Nothing)).cloned() {
        let advice = format!("Use `{}` offloading in place of `{}`.", way.name, layout.way);
        all.push((
            advice,
            Box::new(move |it| {
                it.layout.way.clone_from(&way.name);
                it.layout.options.retain(|option| way.options.contains(option));
            }),
        ));
    }
    all
}

/// The case with all but one part sent where its map sends the rest. Between them, these offload each part.
pub fn with_all_offloaded(case: &RealCase) -> Vec<RealCase> {
    let (Some(outline), Some(given)) = (&case.context.outline, &case.layout.map) else { return Vec::new() };
    let Some(&away) = given.values().find(|to| case.offloads(**to)) else { return Vec::new() };
    let device = case.layout.device;
    let resident =
        outline.units.iter().filter(|unit| target_of(given, &unit.path).is_some_and(|to| !case.offloads(to)));
    let groups = Vec::from_iter(resident.map(|unit| unit.group));
    let but = |stays: &_| {
        let map = layouts::map_of(&outline.units, device, |unit| {
            if unit.group == *stays { Target::Device(device) } else { away }
        });
        RealCase { layout: Layout { map: Some(map), ..case.layout.clone() }, ..case.clone() }
    };
    let other = groups.iter().find(|it| Some(*it) != groups.last());
    groups.last().into_iter().chain(other).map(but).collect()
}

/// Gives an option another value, or none, wherever the case has it.
fn set(case: &mut RealCase, key: &str, word: Option<&str>) {
    case.options.remove(key);
    case.layout.options.retain(|it| words::key(it) != key);
    for step in case.steps.iter_mut().filter(|step| words::options(step).any(|it| words::key(it) == key)) {
        *step = word.map_or_else(|| words::without(step, key), |word| words::with(step, word));
    }
}

fn on_one_accelerator(case: &mut RealCase) {
    let size = case.context.outline.as_ref().map_or(0, |outline| outline.size(case.layout.dtype));
    let Layout { device, map, budgets, .. } = &mut case.layout;
    let others = map.iter_mut().flatten().filter(|(_, to)| to.accelerator().is_some_and(|it| it != *device));
    others.for_each(|(_, to)| *to = Target::CPU);
    if let Some(budgets) = budgets {
        let first = budgets.get(device).map_or(0, |budget| (*budget).min(size / 4 * 3));
        *budgets = [(*device, first), (Device::Cpu, 2 * size)].into();
    }
}

fn send(case: &mut RealCase, tier: Tier) {
    let (like, target) = (case.clone(), if tier == Tier::Disk { Target::Disk } else { Target::CPU });
    let size = case.context.outline.as_ref().map_or(0, |outline| outline.size(case.layout.dtype));
    let Layout { device, map, budgets, to, .. } = &mut case.layout;
    if *device != Device::Cpu {
        map.iter_mut().flatten().filter(|(_, to)| like.offloads(**to)).for_each(|(_, to)| *to = target);
        budgets
            .iter_mut()
            .for_each(|it| _ = it.insert(Device::Cpu, if tier == Tier::Disk { 0 } else { 2 * size }));
    }
    *to = to.map(|_| tier);
}

fn with_own_map(case: &mut RealCase) {
    let all = case.context.outline.iter().flat_map(|outline| layouts::fixed(outline, 1));
    let mut mapped = all.map(|it| it.layout).filter(|it| it.map.is_some() && it.device == case.layout.device);
    if let Some(layout) = mapped.next().filter(|_| case.layout.budgets.is_some()) {
        case.layout = Layout { dtype: case.layout.dtype, ..layout };
    }
}
