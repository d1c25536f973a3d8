//! Generated models, and their cases. docs/reference/generated-models.md describes them.

use std::sync::Arc;

use offcheck_protocol::{
    Device, Target, Tier,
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
const LAYOUTS: usize = 3;
/// The step that may follow any other before offloading.
const RUN: &str = "run";

/// The models of one seed, and their cases.
pub struct Designer<'a> {
    pub seed: u64,
    pub kinds: &'a [Kind],
    pub accelerators: u8,
}

impl Designer<'_> {
    fn dice(&self, purpose: &str, number: u64) -> Dice {
        Dice::new(self.seed).with(&format!("{purpose} {number}"))
    }

    fn names(&self, role: Role) -> Vec<&str> {
        let usable = self.kinds.iter().filter(|kind| kind.role == role && kind.missing.is_none());
        usable.map(|kind| kind.name.as_str()).collect()
    }

    /// Kinds take turns, so that a short run meets them all.
    fn in_turn(&self, role: Role, turn: u64) -> Option<&str> {
        let names = self.names(role);
        names.get((turn.wrapping_add(self.seed) % names.len().max(1) as u64) as usize).copied()
    }

    fn compiler(&self, number: u64) -> Option<&str> {
        self.in_turn(Role::Compile, number / COMPILED_EVERY).filter(|_| number % COMPILED_EVERY == 1)
    }

    pub fn model(&self, number: u64) -> Model {
        let dice = &mut self.dice("model", number);
        let mut model = Model { source: GENERATED.into(), blocks: 2, ..Model::default() };
        model.host = dice.pick(self.names(Role::Host)).filter(|_| dice.percent(75)).map(str::to_owned);
        let any = |dice: &mut Dice| dice.pick(self.names(Role::Layer)).unwrap_or(PLAIN);
        if self.compiler(number).is_some() {
            let kind =
                dice.pick(self.names(Role::Layer).into_iter().filter(|it| COMPILED_KINDS.contains(it)));
            model.block = vec![kind.unwrap_or(PLAIN).to_owned()];
            return model;
        }
        model.blocks = 1 + dice.below(3);
        let others: Vec<_> = (0..dice.below(4)).map(|_| any(dice)).collect();
        for kind in self.in_turn(Role::Layer, number).into_iter().chain(others) {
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
        let (dice, compiler) = (&mut self.dice("cases", number), self.compiler(number));
        let needs_cpu = |name| self.kinds.iter().any(|kind| kind.name == name && kind.cpu_only);
        let accelerators = if traits::kinds(model).any(needs_cpu) { 0 } else { self.accelerators };
        // A single graph is quickly made, or refused.
        let count = if compiler.is_none_or(|it| it.ends_with("fullgraph")) { LAYOUTS } else { 1 };
        let case = |_| {
            let way = dice.pick(ways(outline, accelerators))?;
            let spreads = |it: &Layout| {
                it.map.iter().all(|map| map.values().any(|to| *to != Target::Device(it.device)))
            };
            let mut layout = (0..LAYOUTS * 3)
                .map(|_| layout(way, outline, accelerators, compiler.is_some(), dice))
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
            Some(RealCase { layout, steps, model: model.clone(), context, ..RealCase::default() })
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

fn layout(way: &Way, outline: &Outline, accelerators: u8, compiled: bool, dice: &mut Dice) -> Layout {
    let device = match way.needs_accelerator || (accelerators > 0 && (compiled || dice.percent(65))) {
        true if way.takes != Takes::Map && dice.percent(20) => Device::Cuda(accelerators - 1),
        true => CUDA,
        false => Device::Cpu,
    };
    let mut layout = Layout { way: way.name.clone(), device, ..Layout::default() };
    layout.preload = way.preloads && dice.percent(35);
    layout.options = way.options.iter().filter(|_| !compiled && dice.percent(35)).cloned().collect();
    let before = dice.pick(way.before.iter().filter(|step| !step.starts_with("compile") && *step != RUN));
    let chance = 25 + 6 * way.before.len().min(9);
    layout.before.extend(before.filter(|_| !compiled && dice.percent(chance)).cloned());
    let disk = !compiled && dice.percent(30);
    if way.takes == Takes::Tier {
        layout.to = Some(if disk { Tier::Disk } else { Tier::Cpu });
    } else if way.takes == Takes::Map {
        let away = match device {
            CUDA if !disk && accelerators > 1 && dice.percent(40) => Target::Device(Device::Cuda(1)),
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
