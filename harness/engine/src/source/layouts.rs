//! The layouts that a real model is tried in. Maps are only such as its library would allow: they split no
//! block, and keep ties together.

pub mod generated;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use offcheck_protocol::{
    DType, Device, DeviceMap, Target, Tier,
    real::{Layout, Outline, Takes, Unit, UnitKind, Way},
};

use crate::{
    case::real::{RealCase, target_of},
    support::{dice::Dice, path, suggest::suggest},
};

const CUDA: Device = Device::Cuda(0);

/// A layout, with the name of its column in the report.
#[derive(Clone, Debug, PartialEq)]
pub struct Named {
    pub name: String,
    pub layout: Layout,
    /// Whether the model is built with its embeddings tied the other way than by default.
    pub retie: bool,
    /// Whether it is among those that every architecture of a library is tried in.
    pub core: bool,
}

/// The layouts that do not depend on the seed. What the library does not promise comes last.
pub fn fixed(outline: &Outline, accelerator: bool) -> Vec<Named> {
    let mut all: Vec<_> = outline.ways.iter().flat_map(|way| of_way(way, outline)).collect();
    all.retain(|named| accelerator || named.layout.device == Device::Cpu);
    if let Some(first) = all.first().cloned() {
        let dtype = if outline.dtype == DType::F32 { DType::Bf16 } else { DType::F32 };
        let layout = Layout { dtype, ..first.layout.clone() };
        all.push(Named { name: format!("{} {dtype}", first.name), layout, core: false, ..first.clone() });
        if outline.ways.iter().any(|way| way.name == first.layout.way && way.loads) {
            let layout = Layout { relative: true, ..first.layout.clone() };
            all.push(Named {
                name: format!("{} relative", first.name),
                layout,
                core: false,
                ..first.clone()
            });
        }
        all.push(Named { name: format!("{} retied", first.name), retie: true, core: false, ..first });
    }
    let promised =
        |named: &Named| outline.ways.iter().any(|way| way.name == named.layout.way && way.promised);
    all.sort_by_key(|named| (!promised(named), named.retie));
    all
}

fn of_way(way: &Way, outline: &Outline) -> Vec<Named> {
    let (units, size) = (&outline.units, size(outline));
    let on = |device| Layout { way: way.name.clone(), device, dtype: outline.dtype, ..Layout::default() };
    let mapped = |device, map| Layout { map: Some(map), ..on(device) };
    let planned = |budgets: &[(Device, u64)]| Layout {
        budgets: Some(budgets.iter().copied().collect()),
        ..on(budgets[0].0)
    };
    let to = |tier, device| Layout { to: Some(tier), ..on(device) };
    let mut layouts = match way.takes {
        Takes::Map => vec![
            ("disk", true, mapped(Device::Cpu, alternate(units, Device::Cpu, Target::Disk, [true, false]))),
            ("cuda", true, mapped(CUDA, alternate(units, CUDA, Target::CPU, [true, true]))),
            (
                "disk odd",
                false,
                mapped(Device::Cpu, alternate(units, Device::Cpu, Target::Disk, [false, true])),
            ),
            ("cuda disk", false, mapped(CUDA, alternate(units, CUDA, Target::Disk, [false, false]))),
        ],
        Takes::Budgets => vec![
            ("1/2", true, planned(&[(Device::Cpu, size / 2)])),
            ("1/10", true, planned(&[(Device::Cpu, size / 10)])),
            ("9/10", false, planned(&[(Device::Cpu, size / 10 * 9)])),
            ("cuda", false, planned(&[(CUDA, size / 4 * 3), (Device::Cpu, size)])),
        ],
        Takes::Tier => vec![
            ("cuda", true, to(Tier::Cpu, CUDA)),
            ("disk", true, to(Tier::Disk, Device::Cpu)),
            ("cpu", false, to(Tier::Cpu, Device::Cpu)),
            ("cuda disk", way.needs_accelerator, to(Tier::Disk, CUDA)),
        ],
        Takes::Nothing if way.needs_accelerator => vec![("cuda", true, on(CUDA))],
        Takes::Nothing => vec![("cpu", true, on(Device::Cpu)), ("cuda", false, on(CUDA))],
    };
    for budget in between_tensors(units).filter(|_| way.takes == Takes::Budgets) {
        layouts.push(("split", true, planned(&[(Device::Cpu, budget)])));
    }
    let usable = layouts.into_iter().filter(|(.., layout)| !way.needs_accelerator || layout.device == CUDA);
    let named =
        |(name, core, layout)| Named { name: format!("{} {name}", way.name), layout, retie: false, core };
    usable.map(named).collect()
}

/// The budgets that run out between two tensors of one module, and within a weight that is computed from
/// several. Planners keep room for the largest layer.
fn between_tensors(units: &[Unit]) -> impl Iterator<Item = u64> {
    let owner = |unit: &Unit| (unit.kind == UnitKind::Tensor).then(|| path::split(&unit.path).0.to_owned());
    let pair =
        units.windows(2).position(|pair| owner(&pair[0]).is_some() && owner(&pair[0]) == owner(&pair[1]));
    let computed = units.iter().enumerate().find_map(|(index, unit)| Some((index, unit.lead?)));
    pair.map(|index| (index + 1, 0)).into_iter().chain(computed).map(|(cut, lead)| {
        let bytes = |units: &[Unit]| Vec::from_iter(units.iter().map(|unit| unit.bytes));
        bytes(&units[..cut]).iter().sum::<u64>()
            + lead
            + bytes(&units[cut..]).into_iter().max().unwrap_or(0)
            + 1
    })
}

pub fn size(outline: &Outline) -> u64 {
    outline.units.iter().map(|unit| unit.bytes).sum()
}

/// Sends every other block and every other layer away. `first` says of each kind whether its first goes.
/// Ties go too if both do, since they are where saving breaks.
fn alternate(units: &[Unit], main: Device, away: Target, first: [bool; 2]) -> DeviceMap {
    let mut goes = first;
    map_of(units, main, |unit| {
        let is_tied = units.iter().filter(|other| other.group == unit.group).count() > 1;
        let turn = &mut goes[usize::from(unit.kind == UnitKind::Layer)];
        *turn = !*turn;
        if !*turn || (is_tied && first == [true; 2]) { away } else { Target::Device(main) }
    })
}

/// The map in which the first module of each tie decides for all. A tensor that is tied to no module stays.
pub fn map_of(units: &[Unit], main: Device, mut choose: impl FnMut(&Unit) -> Target) -> DeviceMap {
    let mut targets = BTreeMap::new();
    for unit in units.iter().filter(|unit| unit.kind != UnitKind::Tensor) {
        targets.entry(unit.group).or_insert(choose(unit));
    }
    let target = |unit: &Unit| targets.get(&unit.group).copied().unwrap_or(Target::Device(main));
    units.iter().map(|unit| (unit.path.clone(), target(unit))).collect()
}

/// The same map with one key for each module, other than the root, that is all resident on one device.
pub fn shortened(map: &DeviceMap, main: Device) -> DeviceMap {
    let resident = Target::Device(main);
    let is_whole =
        |above: &&str| map.iter().all(|(key, target)| *target == resident || !path::within(key, above));
    let key = |key: &String| {
        path::ancestors(key)
            .filter(|above| !above.is_empty())
            .take_while(is_whole)
            .last()
            .unwrap_or(key)
            .to_owned()
    };
    map.iter().map(|(old, target)| (key(old), *target)).collect()
}

/// A layout that the dice choose, if the library takes maps or budgets.
pub fn random(outline: &Outline, accelerator: bool, dice: &mut Dice) -> Option<Named> {
    let varies = |way: &&Way| way.promised && matches!(way.takes, Takes::Map | Takes::Budgets);
    let way =
        dice.pick(outline.ways.iter().filter(varies).filter(|way| accelerator || !way.needs_accelerator))?;
    let device = if way.needs_accelerator || (accelerator && dice.percent(50)) { CUDA } else { Device::Cpu };
    let dtype = dice.one_of([outline.dtype, outline.dtype, DType::Bf16, DType::F16]);
    let mut layout = Layout { way: way.name.clone(), device, dtype, ..Layout::default() };
    if way.takes == Takes::Map {
        let (share, mut any_resident) = (dice.one_of([30, 60, 90]), false);
        layout.map = Some(map_of(&outline.units, device, |_| {
            // With nothing on the accelerator, the model would run on the CPU.
            match std::mem::replace(&mut any_resident, true) || device == Device::Cpu {
                true if dice.percent(share) => {
                    dice.one_of([Target::Disk, if device == CUDA { Target::CPU } else { Target::Disk }])
                }
                _ => Target::Device(device),
            }
        }));
    } else {
        let size = size(outline) * dtype.size() as u64 / outline.dtype.size() as u64;
        let budgets = [device, Device::Cpu].map(|device| (device, size * (5 + dice.below(90) as u64) / 100));
        layout.budgets = Some(budgets.into());
    }
    Some(Named { name: "random".into(), layout, retie: false, core: false })
}

/// The case for the model as this worker has built it, which a reducer may have changed, or other code named
/// otherwise.
pub fn fitted(case: &RealCase, outline: &Arc<Outline>) -> RealCase {
    let mut case = case.clone();
    case.model.recipe.clone_from(&outline.recipe);
    case.context.row_by_row = false;
    match case.context.outline.replace(outline.clone()).filter(|old| !Arc::ptr_eq(old, outline)) {
        Some(old) if case.is_generated() && old.modules != outline.modules => {
            generated::refit(&mut case.layout, outline)
        }
        Some(old) if old.modules.len() == outline.modules.len() => {
            let module =
                |key: &str| old.modules.iter().position(|it| it == key).map(|at| &outline.modules[at]);
            let renamed = |key: &String| {
                let (owner, name) = path::split(key);
                module(key).cloned().or_else(|| Some(path::join(module(owner)?, name))).unwrap_or(key.clone())
            };
            case.layout.map =
                case.layout.map.map(|map| map.iter().map(|(key, to)| (renamed(key), *to)).collect());
        }
        _ => {}
    }
    case
}

/// Why a model cannot be had in a layout, on a machine with so many accelerators.
pub fn obstacle(layout: &Layout, outline: &Outline, accelerators: u8) -> Option<String> {
    let Some(way) = outline.ways.iter().find(|way| way.name == layout.way) else {
        return Some(format!("the backend has no way `{}` for this model", layout.way));
    };
    if let Some(problem) = layout.map.as_ref().and_then(|map| misfit(map, outline)) {
        return Some(format!("the map does not fit the model: {problem}"));
    }
    if let Some(option) = layout.options.iter().find(|option| !way.options.contains(option)) {
        return Some(format!("the way `{}` has no option `{option}`", way.name));
    }
    let mapped = layout.map.iter().flat_map(|map| map.values()).filter_map(|target| target.accelerator());
    let absent = |device: &Device| matches!(device, Device::Cuda(index) if *index >= accelerators);
    match way.takes {
        Takes::Map if layout.map.is_none() => Some(format!("the way `{}` needs a `map`", way.name)),
        Takes::Budgets if layout.budgets.is_none() => Some(format!("the way `{}` needs `budgets`", way.name)),
        _ => mapped.chain([layout.device]).find(absent).map(|device| {
            format!("it needs {}, which is not there: try --devices sim", Target::Device(device))
        }),
    }
}

/// Why no library would take a map that somebody wrote.
pub fn misfit(map: &DeviceMap, outline: &Outline) -> Option<String> {
    let names = || outline.modules.iter().chain(outline.tensors.keys());
    if let Some(key) = map.keys().find(|key| names().all(|name| name != *key)) {
        let shrunk = "A shrunk model has fewer layers than the real one, which --full-size loads";
        return Some(format!("it has no `{key}`{}\n{shrunk}.", suggest(key, names())));
    }
    let uncovered = outline.tensors.keys().find(|name| target_of(map, name).is_none());
    let split = || outline.tensors.iter().find(|(name, tie)| target_of(map, name) != target_of(map, tie));
    let apart =
        || split().map(|(name, tie)| format!("it sends `{name}` and `{tie}`, which are tied, to two places"));
    uncovered.map(|name| format!("no key covers `{name}`")).or_else(apart)
}

/// Whether a map sends the tensors of some block to several places.
pub fn splits_a_block(map: &DeviceMap, outline: &Outline) -> bool {
    outline.units.iter().filter(|unit| unit.kind == UnitKind::Block).any(|block| {
        let inside = outline.tensors.keys().filter(|name| path::within(name, &block.path));
        inside.map(|name| target_of(map, name)).collect::<BTreeSet<_>>().len() > 1
    })
}

/// The user's own map, in each way that takes one.
pub fn given(outline: &Outline, map: &DeviceMap) -> Vec<Named> {
    let device = map.values().find_map(|target| target.accelerator()).unwrap_or_default();
    let named = |way: &Way| Named {
        name: format!("{} given", way.name),
        layout: Layout {
            way: way.name.clone(),
            device,
            dtype: outline.dtype,
            map: Some(map.clone()),
            ..Layout::default()
        },
        retie: false,
        core: true,
    };
    outline.ways.iter().filter(|way| way.takes == Takes::Map).map(named).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_map_covers_each_unit_once_and_keeps_ties_together() {
        use UnitKind::{Block, Layer, Tensor};
        let units = [
            ("embed", Layer, 0),
            ("h.0", Block, 1),
            ("h.1", Block, 2),
            ("head.out", Layer, 0),
            ("head.bias", Tensor, 4),
            ("bias", Layer, 4),
        ];
        let units =
            units.map(|(path, kind, group)| Unit { path: path.into(), kind, bytes: 64, lead: None, group });
        let way = Way {
            name: "map".into(),
            takes: Takes::Map,
            steps: Vec::new(),
            needs_accelerator: false,
            preloads: false,
            promised: true,
            loads: false,
            operations: Vec::new(),
            before: Vec::new(),
            options: Vec::new(),
        };
        let outline = Outline { units: units.into(), ways: vec![way], ..Outline::default() };
        let mut dice = Dice::new(1);
        let all = fixed(&outline, true)
            .into_iter()
            .chain((0..200).filter_map(|_| random(&outline, true, &mut dice)));
        let mut distinct = BTreeSet::new();
        for Layout { map, device, .. } in all.map(|named| named.layout) {
            let map = map.unwrap();
            assert_eq!((map.len(), map["embed"]), (6, map["head.out"]));
            assert_eq!(map["head.bias"], map["bias"]);
            let short = shortened(&map, device);
            for (unit, target) in &map {
                assert_eq!(Vec::from_iter(path::ancestors(unit).filter_map(|key| short.get(key))), [target]);
            }
            distinct.insert(map);
        }
        assert!(distinct.len() > 15, "{distinct:?}");
    }
}
