//! Generated models, and their cases. docs/reference/generated-models.md describes them.

use std::sync::Arc;

use offcheck_protocol::{
    AddressReuse, Device, Target, Tier,
    real::{Kind, Layout, Model, Outline, Role, Takes, Way},
};

use super::{CUDA, map_of};
use crate::{
    case::real::{
        Context, FORWARD, Purpose, REMOVE, RealCase, target_of,
        traits::{self, GENERATED, PLAIN},
    },
    support::{dice::Dice, path},
};

/// Compiling an offloaded model takes as long as forty other cases, so only one model in so many is compiled.
const COMPILED_EVERY: u64 = 8;
/// The kinds that libraries document beside compiling. Nor does a compiled model get the disk, or options.
const COMPILED_KINDS: [&str; 2] = [PLAIN, "torchao-int8"];
const LAYOUTS: u64 = 3;
/// The step that may follow any other before offloading.
const RUN: &str = "run";

/// The models of one seed, and their cases.
pub struct Designer<'a> {
    pub seed: u64,
    pub kinds: &'a [Kind],
    pub accelerators: u8,
    pub reuse: AddressReuse,
}

impl Designer<'_> {
    fn dice(&self, purpose: &str, number: u64) -> Dice {
        Dice::new(self.seed).with(&format!("{purpose} {number}"))
    }

    fn names(&self, role: Role) -> Vec<&str> {
        let usable = self.kinds.iter().filter(|kind| kind.role == role && kind.missing.is_none());
        usable.map(|kind| kind.name.as_str()).collect()
    }

    /// Choices take turns, so that a short run meets them all. Each round has an order of its own, so that no two
    /// lists keep step.
    fn in_turn<T>(&self, purpose: &str, mut choices: Vec<T>, turn: u64) -> Option<T> {
        let count = choices.len().max(1) as u64;
        let dice = &mut self.dice(purpose, turn / count);
        let draw = |_| (!choices.is_empty()).then(|| choices.swap_remove(dice.below(choices.len())));
        (0..=turn % count).map_while(draw).last()
    }

    /// A model's turn among the compiled ones, with its way to compile, or else among the others.
    fn turn(&self, number: u64) -> (u64, Option<&str>) {
        let compiled_before = (number + COMPILED_EVERY - 2) / COMPILED_EVERY;
        match self.in_turn("compile", self.names(Role::Compile), compiled_before) {
            Some(compiler) if number % COMPILED_EVERY == 1 => (compiled_before, Some(compiler)),
            _ => (number - compiled_before, None),
        }
    }

    fn hosts(&self) -> Vec<Option<&str>> {
        [None].into_iter().chain(self.names(Role::Host).into_iter().map(Some)).collect()
    }

    pub fn model(&self, number: u64) -> Model {
        let (dice, (turn, compiler)) = (&mut self.dice("model", number), self.turn(number));
        let mut model = Model { source: GENERATED.into(), blocks: 2, ..Model::default() };
        model.host = self.in_turn("host", self.hosts(), turn).flatten().map(str::to_owned);
        let any = |dice: &mut Dice| dice.pick(self.names(Role::Layer)).unwrap_or(PLAIN);
        if compiler.is_some() {
            let kind =
                dice.pick(self.names(Role::Layer).into_iter().filter(|it| COMPILED_KINDS.contains(it)));
            model.block = vec![kind.unwrap_or(PLAIN).to_owned()];
            return model;
        }
        model.blocks = 1 + dice.below(3);
        let others: Vec<_> = (0..dice.below(4)).map(|_| any(dice)).collect();
        for kind in self.in_turn("layer", self.names(Role::Layer), turn).into_iter().chain(others) {
            let share = dice.one_of([0, 40, 80]);
            let attributes = self.names(Role::Attribute).into_iter().filter(|_| dice.percent(share));
            let layer = Vec::from_iter([kind].into_iter().chain(attributes)).join(" ");
            if dice.percent(50) { &mut model.block } else { &mut model.after }.push(layer);
        }
        if model.block.is_empty() {
            model.block.push(PLAIN.into());
        }
        model
    }

    pub fn cases(&self, number: u64, model: &Model, outline: &Arc<Outline>) -> Vec<RealCase> {
        let (dice, (turn, compiler)) = (&mut self.dice("cases", number), self.turn(number));
        let needs_cpu = |name| self.kinds.iter().any(|kind| kind.name == name && kind.cpu_only);
        let accelerators = if traits::kinds(model).any(needs_cpu) { 0 } else { self.accelerators };
        // A single graph is quickly made, or refused.
        let count = if compiler.is_none_or(|it| it.ends_with("fullgraph")) { LAYOUTS } else { 1 };
        let openings = openings(outline, accelerators, compiler.is_some());
        let purpose = format!("opening {:?} {compiler:?}", model.host);
        // How many cases the models of its host, or of its way to compile, have had.
        let earlier =
            count * (turn / compiler.map_or(self.hosts().len(), |_| self.names(Role::Compile).len()) as u64);
        let case = |nth| {
            let opening = self.in_turn(&purpose, openings.clone(), earlier + nth)?;
            let way = opening.way;
            let spreads = |it: &Layout| {
                it.map.iter().all(|map| map.values().any(|to| *to != Target::Device(it.device)))
            };
            let mut layout = (0..LAYOUTS * 3)
                .map(|_| layout(opening, outline, accelerators, compiler.is_some(), dice))
                .find(spreads)?;
            let mut steps = steps(way, layout.device, dice);
            if let Some(compiler) = compiler.map(str::to_owned) {
                steps = vec![FORWARD.into(); 2];
                if way.before.contains(&compiler) && dice.percent(50) {
                    layout.before = vec![compiler];
                } else {
                    steps.insert(dice.below(2), compiler);
                }
            }
            if dice.percent(15) {
                layout.before.push(RUN.into());
            }
            let context = Context {
                outline: Some(outline.clone()),
                column: Some(way.name.clone()),
                ..Context::default()
            };
            // A failure would be compiled twice.
            let reuse = if compiler.is_some() { AddressReuse::Never } else { self.reuse };
            Some(RealCase { reuse, layout, steps, model: model.clone(), context, ..RealCase::default() })
        };
        (0..count).filter_map(case).collect()
    }
}

/// Planners are left to trees, which know what a plan should be.
fn ways(outline: &Outline, accelerators: u8) -> impl Iterator<Item = &Way> {
    outline
        .ways
        .iter()
        .filter(move |way| way.takes != Takes::Budgets && (accelerators > 0 || !way.needs_accelerator))
}

/// How a case begins.
#[derive(Clone, Copy)]
struct Opening<'a> {
    way: &'a Way,
    /// The step before offloading.
    before: Option<&'a String>,
    /// Whether its map is over two accelerators, where that is not left to the dice.
    apart: Option<bool>,
}

fn openings(outline: &Outline, accelerators: u8, compiled: bool) -> Vec<Opening<'_>> {
    let of_way = |way| {
        let plain = Opening { way, before: None, apart: compiled.then_some(false) };
        let steps = way.before.iter().filter(move |it| !compiled && !it.starts_with("compile") && *it != RUN);
        let can_part = compiled && way.takes == Takes::Map && accelerators > 1;
        let others = steps.map(move |step| Opening { before: Some(step), ..plain });
        [plain].into_iter().chain(can_part.then_some(Opening { apart: Some(true), ..plain })).chain(others)
    };
    ways(outline, accelerators).flat_map(of_way).collect()
}

fn layout(
    opening: Opening<'_>,
    outline: &Outline,
    accelerators: u8,
    compiled: bool,
    dice: &mut Dice,
) -> Layout {
    let Opening { way, before, apart } = opening;
    let device = match way.needs_accelerator || (accelerators > 0 && (compiled || dice.percent(65))) {
        true if way.takes != Takes::Map && dice.percent(20) => Device::Cuda(accelerators - 1),
        true => CUDA,
        false => Device::Cpu,
    };
    let mut layout = Layout { way: way.name.clone(), device, ..Layout::default() };
    layout.preload = way.preloads && dice.percent(35);
    layout.options = way.options.iter().filter(|_| !compiled && dice.percent(35)).cloned().collect();
    layout.before.extend(before.cloned());
    let disk = !compiled && dice.percent(30);
    if way.takes == Takes::Tier {
        layout.to = Some(if disk { Tier::Disk } else { Tier::Cpu });
    } else if way.takes == Takes::Map {
        let away = match device {
            CUDA if !disk && accelerators > 1 && apart.unwrap_or_else(|| dice.percent(40)) => {
                Target::Device(Device::Cuda(1))
            }
            CUDA if !disk => Target::CPU,
            _ => Target::Disk,
        };
        // With nothing on the accelerator, the model would run on the CPU.
        let mut goes = |path: &str| (device == Device::Cpu || !is_stem(path)) && dice.percent(75);
        let target = |unit: &offcheck_protocol::real::Unit| {
            if goes(&unit.path) { away } else { Target::Device(device) }
        };
        layout.map = Some(map_of(&outline.units, device, target));
    }
    layout
}

fn is_stem(path: &str) -> bool {
    path::split(path).1 == "stem"
}

/// Any may be left out, so that a step which always fails hides none after it.
fn steps(way: &Way, device: Device, dice: &mut Dice) -> Vec<String> {
    let mut steps = vec![FORWARD; dice.one_of([0, 1, 1, 2, 2])];
    for step in way.steps.iter().filter(|step| *step != REMOVE) {
        if Purpose::of(step) == Purpose::Run || dice.percent(40) {
            steps.push(step);
        }
    }
    let removes = way.steps.iter().any(|step| step == REMOVE) && dice.percent(65);
    steps.extend(removes.then_some(REMOVE));
    // Removal leaves the model on the CPU, and the twin where it was.
    steps.extend((!removes || device == Device::Cpu).then_some(FORWARD));
    steps.into_iter().map(str::to_owned).collect()
}

/// The layouts that a reducer tries in place of another, the simplest first.
pub fn simplest(outline: &Outline, like: &Layout) -> Vec<Layout> {
    let mut settings =
        vec![(Device::Cpu, Tier::Cpu), (CUDA, Tier::Cpu), (Device::Cpu, Tier::Disk), (CUDA, Tier::Disk)];
    if !matches!(like.device, Device::Cpu | CUDA) {
        settings.extend([(like.device, Tier::Cpu), (like.device, Tier::Disk)]);
    }
    let in_way = |way: &Way, (device, tier): (Device, Tier)| {
        let offered = |chosen: &[String], all: &[String]| {
            Vec::from_iter(chosen.iter().filter(|it| all.contains(it)).cloned())
        };
        let (before, options) = (offered(&like.before, &way.before), offered(&like.options, &way.options));
        let preload = like.preload && way.preloads;
        let layout = Layout { way: way.name.clone(), device, preload, before, options, ..Layout::default() };
        let away = if tier == Tier::Disk { Target::Disk } else { Target::CPU };
        let map =
            || {
                map_of(&outline.units, device, |unit| {
                    if is_stem(&unit.path) { Target::Device(device) } else { away }
                })
            };
        match way.takes {
            _ if way.needs_accelerator && device == Device::Cpu => None,
            Takes::Tier => Some(Layout { to: Some(tier), ..layout }),
            Takes::Map => Some(Layout { map: Some(map()), ..layout }),
            _ => (tier == Tier::Cpu).then_some(layout),
        }
    };
    let all =
        settings.into_iter().flat_map(|setting| ways(outline, 1).filter_map(move |way| in_way(way, setting)));
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|layout| layout.map.is_some());
    all
}

/// Makes a layout fit a model that has changed. Each part stays where it was. If the model has lost its way
/// of offloading, it gets the most similar one.
pub fn refit(layout: &mut Layout, outline: &Outline) {
    if outline.ways.iter().all(|way| way.name != layout.way) {
        let likeness =
            |it: &Layout| (layout.way.starts_with(&it.way), it.device == layout.device, it.to == layout.to);
        *layout = simplest(outline, layout).into_iter().rev().max_by_key(likeness).unwrap_or(layout.clone());
    }
    let Some(old) = layout.map.take() else { return };
    let below = |unit: &str| old.iter().find(|(key, _)| path::within(key, unit)).map(|(_, target)| *target);
    let target =
        |unit: &str| target_of(&old, unit).or_else(|| below(unit)).unwrap_or(Target::Device(layout.device));
    layout.map = Some(map_of(&outline.units, layout.device, |unit| target(&unit.path)));
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use offcheck_protocol::real::{Unit, UnitKind};

    use super::*;

    #[test]
    fn every_host_meets_every_opening_and_every_compiler_is_tried_in_few_models() {
        let kinds = [
            ("plain", Role::Layer),
            ("pipeline", Role::Host),
            ("compile-whole", Role::Compile),
            ("compile-fullgraph", Role::Compile),
        ];
        let kinds =
            kinds.map(|(name, role)| Kind { name: name.into(), role, cpu_only: false, missing: None });
        let way = |name: &str, takes, before: &[&str]| {
            let before = before.iter().map(|it| it.to_string()).collect();
            Way { name: name.into(), takes, before, ..Way::default() }
        };
        let unit = |(group, path): (_, &str)| Unit {
            path: path.into(),
            kind: UnitKind::Layer,
            bytes: 64,
            lead: None,
            group,
        };
        let outline = Arc::new(Outline {
            ways: vec![way("model", Takes::Nothing, &["a", "b", "c", "d"]), way("map", Takes::Map, &[])],
            units: ["stem", "blocks.0", "blocks.1"].into_iter().enumerate().map(unit).collect(),
            ..Outline::default()
        });
        for seed in 0..20 {
            let designer = Designer { seed, kinds: &kinds, accelerators: 2, reuse: AddressReuse::Never };
            let cases = |numbers: &[u64]| {
                Vec::from_iter(
                    numbers.iter().flat_map(|it| designer.cases(*it, &designer.model(*it), &outline)),
                )
            };
            let opening = |it: RealCase| {
                (it.model.host, it.layout.way, it.layout.before.into_iter().find(|it| it != RUN))
            };
            assert_eq!(BTreeSet::from_iter(cases(&[0, 2, 3, 4]).into_iter().map(opening)).len(), 2 * 6);
            let compiled = cases(&[1, 1 + COMPILED_EVERY]);
            let with =
                |step: &'static str| compiled.iter().filter(move |it| it.steps.iter().any(|it| it == step));
            assert_eq!(with("compile-whole").count(), 1);
            assert!(with("compile-fullgraph").any(|it| it.layout.accelerators().len() == 2));
        }
    }
}
