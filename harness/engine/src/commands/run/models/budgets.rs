//! A planner's budgets: the user's own, and those at which its map changes, which is where its bugs lie.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{
    Device, DeviceMap, Target,
    real::{Layout, Outline, Takes, Way},
};

use crate::{
    source::layouts::{CUDA, Named, OTHER, Origin, given},
    support::{
        dice::Dice,
        error::{Error, Result},
    },
    worker::{Worker, execute::real::open},
};

/// Budgets that differ by less than the model's size over this are not told apart.
const RESOLUTION: u64 = 128;
/// The most maps that are tried of one set of devices.
const MOST_MAPS: usize = 24;
/// The option with which a planner fills one accelerator before the next, so that it can cut anywhere.
const IN_ORDER: &str = "device_map=sequential";

pub type Budgets = BTreeMap<Device, u64>;

/// Reads `0=20GiB,cpu=30GiB`, or the same as Python prints a dict.
pub fn parse(text: &str) -> Result<Budgets> {
    let wrong =
        |problem: String| Error::Usage(format!("--max-memory: {problem}. Write it as 0=20GiB,cpu=30GiB"));
    let bare = text.to_lowercase().replace(|c: char| "{}\"'".contains(c) || c.is_whitespace(), "");
    let mut budgets = Budgets::new();
    for entry in bare.split(',').filter(|entry| !entry.is_empty()) {
        let (device, size) =
            entry.rsplit_once(['=', ':']).ok_or_else(|| wrong(format!("`{entry}` has no size")))?;
        let device = match device.trim_start_matches("cuda:").parse() {
            Ok(index) => Device::Cuda(index),
            Err(_) if device == "cpu" => Device::Cpu,
            Err(_) => return Err(wrong(format!("`{device}` is no accelerator's number, nor cpu"))),
        };
        let size = size.parse::<bytesize::ByteSize>().map_err(|_| wrong(format!("`{size}` is no size")))?;
        if budgets.insert(device, size.as_u64()).is_some() {
            return Err(wrong(format!("it names {} twice", Target::Device(device))));
        }
    }
    if budgets.is_empty() { Err(wrong("it names no device".into())) } else { Ok(budgets) }
}

pub fn planners(outline: &Outline) -> impl Iterator<Item = &Way> {
    outline.ways.iter().filter(|way| way.takes == Takes::Budgets)
}

/// It runs on its first accelerator, if it has one.
pub fn layout_of(like: &Layout, budgets: Budgets) -> Layout {
    let device = budgets.keys().copied().find(|device| *device != Device::Cpu).unwrap_or_default();
    Layout { device, budgets: Some(budgets), map: None, ..like.clone() }
}

/// The layouts that the user's budgets come to: the map of the whole model, shrunk as the model is. None if that
/// cannot be had.
pub fn of_user(worker: &mut Worker, outline: &Outline, layout: &Layout) -> Result<Option<Vec<Named>>> {
    let Some(planned) = open::plan(worker, layout, true)? else { return Ok(None) };
    if let [only] = Vec::from_iter(BTreeSet::from_iter(planned.map.values()))[..]
        && *only != Target::Disk
    {
        let size = bytesize::ByteSize(planned.size);
        return Err(Error::Usage(format!(
            "with --max-memory all of the model's {size} go to {only}, so nothing is offloaded: lower that budget"
        )));
    }
    let maps = given::shrunk(&planned.map, outline);
    let fitting = maps.iter().filter(|map| given::misfit(map, outline).is_none());
    let by_map = Vec::from_iter(fitting.flat_map(|map| given::layouts(outline, map)));
    let share =
        |budget: u64| (budget as f64 * outline.size(layout.dtype) as f64 / planned.size as f64) as u64;
    let scaled = layout.budgets.iter().flatten().map(|(device, budget)| (*device, share(*budget)));
    let scaled = Named {
        core: true,
        ..Named::new(format!("{} given", layout.way), layout_of(layout, scaled.collect()))
    };
    Ok(Some(if by_map.is_empty() { vec![scaled] } else { by_map }))
}

/// A layout for each map that a planner makes as the first device gets more room: with the disk behind the CPU,
/// with the CPU behind an accelerator, and with a second accelerator.
pub fn sweep(
    worker: &mut Worker,
    outline: &Outline,
    like: &Layout,
    accelerators: u8,
    dice: &mut Dice,
) -> Result<Vec<Named>> {
    let (mut all, mut seen, size) = (Vec::new(), BTreeSet::new(), outline.size(like.dtype));
    let fills = outline.way(like).is_some_and(|way| way.options.iter().any(|it| it == IN_ORDER));
    let in_order =
        (fills && like.options.is_empty()).then(|| Layout { options: vec![IN_ORDER.into()], ..like.clone() });
    let families = [
        ("budgets", Some(like), Device::Cpu, None),
        ("cuda budgets", Some(like).filter(|_| accelerators > 0), CUDA, Some(Device::Cpu)),
        ("two budgets", Some(like).filter(|_| accelerators > 1), CUDA, Some(OTHER)),
        ("two budgets", in_order.as_ref().filter(|_| accelerators > 1), CUDA, Some(OTHER)),
    ];
    for (name, like, first, rest) in families {
        let Some(like) = like else { continue };
        let at = |budget| {
            layout_of(like, rest.map(|it| (it, 2 * size)).into_iter().chain([(first, budget)]).collect())
        };
        let plan = |budget| Ok(open::plan(worker, &at(budget), false)?.map(|planned| planned.map));
        let mut found = changes(2 * size, size / RESOLUTION, plan)?;
        // The twin has all on the first device, which must have a part here too.
        let is_split = |map: &DeviceMap| {
            let is_first = |to: &Target| *to == Target::Device(first);
            !map.values().all(is_first) && (first == Device::Cpu || map.values().any(is_first))
        };
        found.retain(|(_, map)| is_split(map) && seen.insert(map.clone()));
        while found.len() > MOST_MAPS {
            found.remove(dice.below(found.len()));
        }
        let swept = |(budget, _)| Named {
            origin: Origin::Swept,
            ..Named::new(format!("{} {name}", like.way), at(budget))
        };
        all.extend(found.into_iter().map(swept));
    }
    Ok(all)
}

/// Each map that comes with a budget up to `most`, with one such budget. It halves what has two maps at its ends.
fn changes(
    most: u64,
    step: u64,
    mut plan: impl FnMut(u64) -> Result<Option<DeviceMap>>,
) -> Result<Vec<(u64, DeviceMap)>> {
    let mut maps = BTreeMap::from([(1, plan(1)?), (most, plan(most)?)]);
    let mut open = vec![(1, most)];
    while let Some((low, high)) = open.pop() {
        if maps[&low] != maps[&high] && high > low + step.max(1) {
            let middle = low.midpoint(high);
            maps.insert(middle, plan(middle)?);
            open.extend([(low, middle), (middle, high)]);
        }
    }
    let mut found = Vec::from_iter(maps.into_iter().filter_map(|(budget, map)| Some((budget, map?))));
    found.dedup_by(|later, earlier| later.1 == earlier.1);
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_range_of_budgets_is_found_among_wide_ones() {
        let mut asked = 0;
        let plan = |budget: u64| {
            asked += 1;
            let stage = [400, 410, 900].iter().filter(|it| budget >= **it).count();
            Ok(Some(DeviceMap::from([(stage.to_string(), Target::Disk)])))
        };
        assert_eq!(changes(2000, 8, plan).unwrap().len(), 4);
        assert!(asked < 25, "{asked}");
    }

    #[test]
    fn budgets_are_read_as_people_write_them() {
        let expected = Budgets::from([(CUDA, 20 << 30), (Device::Cpu, 1_500_000_000)]);
        for text in ["0=20GiB,cpu=1.5GB", "{0: '20GiB', 'cpu': \"1.5 gb\"}", "cuda:0=20gib, CPU=1500000000,"]
        {
            assert_eq!(parse(text).unwrap(), expected, "{text}");
        }
        for (text, problem) in
            [("0=lots", "no size"), ("gpu=1GB", "`gpu`"), ("0=1GB,0=2GB", "twice"), ("", "no device")]
        {
            assert!(parse(text).unwrap_err().to_string().contains(problem), "{text}");
        }
    }
}
