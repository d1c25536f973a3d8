//! The layouts that a real model is tried in. Maps are only such as its library would allow: they split no
//! block, and keep ties together.

pub mod generated;
pub mod given;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use offcheck_protocol::{
    DType, Device, DeviceMap, Target, Tier,
    real::{Layout, Outline, Takes, Unit, UnitKind, Way},
};

use super::sequences::Steps;
use crate::{
    case::{
        Capabilities, Tag,
        real::{AGAIN, AS_WRITTEN, RealCase, target_of, words},
    },
    support::{dice::Dice, path},
};

pub const CUDA: Device = Device::Cuda(0);
pub const OTHER: Device = Device::Cuda(1);
/// The column of the layouts that the seed chooses.
pub const RANDOM: &str = "random";
/// The percentage of a way's options that such a layout sets.
const RANDOM_OPTIONS: usize = 25;

/// A layout, with the name of its column in the report.
#[derive(Clone, Debug, PartialEq)]
pub struct Named {
    pub name: String,
    pub layout: Layout,
    /// How the model differs from its usual form: [`RETIED`], or an option of its checkpoint.
    pub form: Option<String>,
    /// Whether it is among those that every architecture of a library is tried in.
    pub core: bool,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    #[default]
    Listed,
    /// It is one of the many maps that a planner makes as its budgets grow.
    Swept,
    Random,
}

/// The form of a model whose embeddings are tied the other way than by default.
pub const RETIED: &str = "retied";

impl Named {
    pub fn new(name: String, layout: Layout) -> Self {
        Self { name, layout, form: None, core: false, origin: Origin::Listed }
    }
}

/// The layouts that do not depend on the seed. What the library does not promise comes last.
pub fn fixed(outline: &Outline, accelerators: u8) -> Vec<Named> {
    let mut all: Vec<_> = outline.ways.iter().flat_map(|way| of_way(way, outline)).collect();
    all.retain(|named| named.layout.accelerators().len() <= accelerators.into());
    // A program chooses its own dtype and checkpoint.
    if let Some(Named { name, layout, .. }) = all.first().cloned().filter(|_| outline.run.is_empty()) {
        let varied = |how: &str, layout| Named::new(format!("{name} {how}"), layout);
        let dtype = if outline.dtype == DType::F32 { DType::Bf16 } else { DType::F32 };
        all.push(varied(&dtype.to_string(), Layout { dtype, ..layout.clone() }));
        if outline.way(&layout).is_some_and(|way| way.loads) {
            all.push(varied("relative", Layout { relative: true, ..layout.clone() }));
        }
        for form in [RETIED].into_iter().chain(outline.forms.iter().map(String::as_str)) {
            all.extend(in_form(&all, form));
        }
    }
    all.sort_by_key(|it| {
        (
            outline.way(&it.layout).is_none_or(|way| !way.promised),
            it.form.is_some(),
            it.layout.accelerators().len() > 1,
        )
    });
    all
}

/// The first of some layouts that suits another form of the model.
pub fn in_form(layouts: &[Named], form: &str) -> Option<Named> {
    let has_disk =
        |it: &Named| it.layout.map.as_ref().is_none_or(|map| map.values().any(|to| *to == Target::Disk));
    let Named { name, layout, .. } = match form.strip_prefix("quantization=") {
        // bitsandbytes' layers are documented to stay unquantized if they are offloaded, so it is only on request.
        Some(method) if method.starts_with("bnb") => None,
        // The disk is refused as not supported.
        Some(_) => layouts.iter().find(|it| !has_disk(it)),
        None => layouts.first(),
    }?;
    Some(Named { form: Some(form.into()), ..Named::new(format!("{name} {form}"), layout.clone()) })
}

fn of_way(way: &Way, outline: &Outline) -> Vec<Named> {
    let (units, size) = (&outline.units, outline.size(outline.dtype));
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
            ("two", false, mapped(CUDA, in_turn(units, &[CUDA, OTHER].map(Target::Device)))),
            (
                "two disk",
                false,
                mapped(CUDA, in_turn(units, &[Target::Device(CUDA), Target::Device(OTHER), Target::Disk])),
            ),
        ],
        Takes::Budgets => vec![
            ("1/2", true, planned(&[(Device::Cpu, size / 2)])),
            ("1/10", true, planned(&[(Device::Cpu, size / 10)])),
            ("9/10", false, planned(&[(Device::Cpu, size / 10 * 9)])),
            ("cuda", true, planned(&[(CUDA, size / 4 * 3), (Device::Cpu, size)])),
            ("two", true, planned(&[(CUDA, size), (OTHER, size)])),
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
    let named = |(name, core, layout)| Named { core, ..Named::new(format!("{} {name}", way.name), layout) };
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

/// Fills the targets one after another with as many parts each, as a planner would.
fn in_turn(units: &[Unit], targets: &[Target]) -> DeviceMap {
    let parts = units.iter().filter(|unit| unit.kind != UnitKind::Tensor).count();
    let mut turns = (0..parts).map(|part| targets[part * targets.len() / parts]);
    map_of(units, CUDA, |_| turns.next().unwrap_or(targets[0]))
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

/// A layout that the dice choose.
pub fn random(outline: &Outline, accelerators: u8, dice: &mut Dice) -> Option<Named> {
    let is_usable = |way: &&Way| {
        way.promised && way.offloads && way.name != AS_WRITTEN && (accelerators > 0 || !way.needs_accelerator)
    };
    let way = dice.pick(outline.ways.iter().filter(is_usable))?;
    let device =
        if way.needs_accelerator || (accelerators > 0 && dice.percent(65)) { CUDA } else { Device::Cpu };
    let dtype = dice.one_of([outline.dtype, outline.dtype, DType::Bf16, DType::F16]);
    let dtype = if outline.run.is_empty() { dtype } else { outline.dtype };
    let mut layout = Layout { way: way.name.clone(), device, dtype, ..Layout::default() };
    let more = (1..accelerators).take(if device == CUDA { dice.one_of([0, 0, 1, 2]) } else { 0 });
    let devices = Vec::from_iter([device].into_iter().chain(more.map(Device::Cuda)));
    let away = |dice: &mut Dice| {
        dice.one_of([Target::Disk, if device == CUDA { Target::CPU } else { Target::Disk }])
    };
    match way.takes {
        Takes::Map if devices.len() > 1 => {
            let last = dice.percent(50).then(|| away(dice));
            let targets = Vec::from_iter(devices.into_iter().map(Target::Device).chain(last));
            layout.map = Some(in_turn(&outline.units, &targets));
        }
        Takes::Map => {
            let (share, mut any_resident) = (dice.one_of([30, 60, 90]), false);
            layout.map = Some(map_of(&outline.units, device, |_| {
                // With nothing on the accelerator, the model would run on the CPU.
                let may_go = std::mem::replace(&mut any_resident, true) || device == Device::Cpu;
                if may_go && dice.percent(share) { away(dice) } else { Target::Device(device) }
            }));
        }
        Takes::Budgets => {
            let budget = |device| (device, outline.size(dtype) * (5 + dice.below(90) as u64) / 100);
            layout.budgets = Some(devices.into_iter().chain([Device::Cpu]).map(budget).collect());
        }
        Takes::Tier => layout.to = Some(dice.one_of([Tier::Cpu, Tier::Disk])),
        Takes::Nothing => {}
    }
    for option in way.options.iter().filter(|_| dice.percent(RANDOM_OPTIONS)) {
        layout.options.retain(|other| words::key(other) != words::key(option));
        layout.options.push(option.clone());
    }
    Some(Named { origin: Origin::Random, ..Named::new(RANDOM.into(), layout) })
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

/// Why a backend cannot take a model through a case.
pub fn obstacle(case: &RealCase, outline: &Outline, backend: &Capabilities) -> Option<String> {
    let (layout, accelerators) = (&case.layout, backend.accelerators);
    let Some(way) = outline.way(layout) else {
        return Some(format!("the backend has no way `{}` for this model", layout.way));
    };
    if let Some(problem) = layout.map.as_ref().and_then(|map| given::misfit(map, outline)) {
        return Some(format!("the map does not fit the model: {problem}"));
    }
    let of_methods = case.options.iter().flat_map(|(name, value)| Tag::of_option(name, value));
    if let Some(option) = of_methods.into_iter().find(|tag| !backend.allows(*tag)) {
        return Some(format!("the backend does not declare `{option}`"));
    }
    let of_steps = case.steps.iter().filter(|step| *step != AGAIN).flat_map(|step| {
        let offered = outline.steps.get(words::name(step)).map_or(&[][..], Vec::as_slice);
        words::options(step).map(move |option| (words::name(step), option, offered))
    });
    let of_way = layout.options.iter().map(|option| (&*way.name, &**option, &way.options[..]));
    let mut all = of_way.chain(of_steps);
    if let Some((name, option, _)) =
        all.find(|(_, option, offered)| offered.iter().all(|it| words::key(it) != words::key(option)))
    {
        return Some(format!("`{name}` has no option `{option}` for this model"));
    }
    let steps = Steps { outline, layout, accelerators };
    if let Some(option) = case.steps.iter().flat_map(|step| words::options(step)).find(|it| !steps.suits(it))
    {
        return Some(format!("the option `{option}` does not suit these devices"));
    }
    let absent = |device: &Device| matches!(device, Device::Cuda(index) if *index >= accelerators);
    match way.takes {
        Takes::Map if layout.map.is_none() => Some(format!("the way `{}` needs a `map`", way.name)),
        Takes::Budgets if layout.budgets.is_none() => Some(format!("the way `{}` needs `budgets`", way.name)),
        _ => layout.accelerators().into_iter().find(absent).map(|device| {
            format!("it needs {}, which is not there: try --devices sim", Target::Device(device))
        }),
    }
}

/// Whether a map sends the tensors of some block to several places.
pub fn splits_a_block(map: &DeviceMap, outline: &Outline) -> bool {
    outline.units.iter().filter(|unit| unit.kind == UnitKind::Block).any(|block| {
        let inside = outline.tensors.keys().filter(|name| path::within(name, &block.path));
        inside.map(|name| target_of(map, name)).collect::<BTreeSet<_>>().len() > 1
    })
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
        let way =
            Way { name: "map".into(), takes: Takes::Map, promised: true, offloads: true, ..Way::default() };
        let outline = Outline { units: units.into(), ways: vec![way], ..Outline::default() };
        let mut dice = Dice::new(1);
        let all =
            fixed(&outline, 2).into_iter().chain((0..200).filter_map(|_| random(&outline, 2, &mut dice)));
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
