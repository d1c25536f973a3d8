//! Edits of a real model's case. A named model is left with the one part whose offloading breaks it, and a
//! generated one with only the traits that its bug needs.

use std::collections::BTreeSet;

use offcheck_protocol::{
    Device, Target, Tier,
    real::{Layout, Model, Outline, Takes, Unit, UnitKind},
};

use super::{Edit, Edits, Measures};
use crate::{
    case::{
        Case,
        real::{
            AGAIN, RealCase, target_of,
            traits::{self, PLAIN},
            words,
        },
    },
    source::layouts::{generated::simplest, map_of, shortened},
    support::path,
};

/// Tracing a real model's lines takes too long for it to have neighbours.
pub(super) const NAMED: Edits = Edits {
    passes: &[steps, settings, fewer_parts],
    removals: &[settings],
    gentle: &[],
    nearby: &[],
    otherwise: &[],
    measure: measure_named,
};

/// Any case is offloaded somehow, so a layout is no need that can be taken out.
pub(super) const GENERATED: Edits = Edits {
    passes: &[steps, settings, layers, layouts, simpler_kinds],
    removals: &[steps, settings, layers],
    measure: measure_generated,
    ..NAMED
};

fn measure_named(case: &mut Case) -> Measures {
    let case = case.real.as_ref().filter(|case| case.problem().is_none())?;
    let (layout, tags) = (&case.layout, case.tags());
    let outline = case.context.outline.as_deref();
    let recast = outline.is_some_and(|outline| outline.dtype != layout.dtype);
    let settings = [recast, layout.relative, case.model.retie].map(usize::from).iter().sum();
    let away = outline.filter(|_| layout.map.is_some()).map_or(usize::MAX, |it| groups_away(case, it).len());
    let size = [case.steps.len(), tags.total(), settings, away, layout.accelerators().len(), 0];
    Some((tags, size))
}

fn measure_generated(case: &mut Case) -> Measures {
    let case = case.real.as_ref().filter(|case| case.problem().is_none())?;
    let (RealCase { layout, model, .. }, tags) = (case, case.tags());
    let parts = model.blocks + model.block.len() + model.after.len();
    let placing = ["disk", "cuda", "later-cuda", "resident"];
    let traits = tags.iter().filter(|tag| !placing.contains(&&*tag.to_string())).count();
    let ways = case.context.outline.iter().flat_map(|outline| &outline.ways);
    let (has, way) = (case.traits(0), ways.take_while(|way| way.name != layout.way).count());
    let setting =
        [layout.map.is_some(), has.contains("later-cuda"), has.contains("disk"), has.contains("cuda")];
    let setting = setting.into_iter().fold(0, |sum, each| 2 * sum + usize::from(each));
    let away = layout.map.iter().flatten().filter(|(_, to)| **to != Target::Device(layout.device)).count();
    let size = [case.steps.len() + layout.before.len(), traits, parts, setting, way, away];
    Some((tags, size))
}

/// The edits that put each of some variants in a case's place.
fn variants(case: &Case, make: impl FnOnce(&RealCase, &mut dyn FnMut(&dyn Fn(&mut RealCase)))) -> Vec<Edit> {
    let mut edits: Vec<Edit> = Vec::new();
    if let Some(real) = &case.real {
        make(real, &mut |change| {
            let mut variant = real.clone();
            change(&mut variant);
            edits.push(Box::new(move |case| case.real = Some(variant.clone())));
        });
    }
    edits
}

fn steps(case: &Case) -> Vec<Edit> {
    variants(case, |case, add| {
        add(&|it| drop(it.steps.drain(..it.steps.len().saturating_sub(1))));
        (0..case.steps.len()).rev().for_each(|index| add(&|it| drop(it.steps.remove(index))));
        (0..case.layout.before.len()).for_each(|index| add(&|it| drop(it.layout.before.remove(index))));
    })
}

fn settings(case: &Case) -> Vec<Edit> {
    variants(case, |case, add| {
        add(&|it| it.ranks = None);
        add(&|it| *it = it.without_reuse());
        add(&|it| (it.fault, it.at) = (None, None));
        case.options.keys().for_each(|name| add(&|it| drop(it.options.remove(name))));
        (0..case.layout.options.len()).for_each(|index| add(&|it| drop(it.layout.options.remove(index))));
        for (index, step) in case.steps.iter().enumerate().filter(|(_, step)| *step != AGAIN) {
            words::options(step).for_each(|option| add(&|it| it.steps[index] = words::without(step, option)));
        }
        (0..case.model.options.len()).for_each(|index| add(&|it| drop(it.model.options.remove(index))));
        add(&|it| it.layout.relative = false);
        case.context.outline.iter().for_each(|outline| add(&|it| it.layout.dtype = outline.dtype));
        if case.model.retie {
            add(&|it| it.model = Model { retie: false, recipe: None, ..it.model.clone() });
        }
    })
}

/// The groups of tied parts that a case offloads. Without any map, that may be all of them.
fn groups_away(case: &RealCase, outline: &Outline) -> Vec<usize> {
    let map = case.layout.map.as_ref().or(case.context.planned.as_ref());
    let is_away = |unit: &&Unit| {
        let overlaps = |key: &str| path::within(&unit.path, key) || path::within(key, &unit.path);
        unit.kind != UnitKind::Tensor
            && map.is_none_or(|map| map.iter().any(|(key, to)| case.offloads(*to) && overlaps(key)))
    };
    Vec::from_iter(BTreeSet::from_iter(outline.units.iter().filter(is_away).map(|unit| unit.group)))
}

fn fewer_parts(case: &Case) -> Vec<Edit> {
    variants(case, |case, add| {
        let (Some(outline), layout) = (&case.context.outline, &case.layout) else { return };
        let ways = outline.ways.iter().filter(|way| way.takes == Takes::Map);
        let Some(way) =
            ways.filter(|it| it.promised || it.name == layout.way).min_by_key(|it| it.name != layout.way)
        else {
            return;
        };
        let options = Vec::from_iter(layout.options.iter().filter(|it| way.options.contains(it)).cloned());
        let mut offload = |groups: &[usize], device: Device| {
            let map = map_of(&outline.units, device, |unit| {
                let given = layout.map.as_ref().and_then(|map| target_of(map, &unit.path));
                match device == Device::Cpu || layout.to == Some(Tier::Disk) || given == Some(Target::Disk) {
                    _ if !groups.contains(&unit.group) => Target::Device(device),
                    true => Target::Disk,
                    false => Target::CPU,
                }
            });
            let (way, map) = (way.name.clone(), Some(shortened(&map, device)));
            let layout = Layout {
                way,
                device,
                map,
                options: options.clone(),
                budgets: None,
                to: None,
                ..layout.clone()
            };
            add(&|it| it.layout = layout.clone());
        };
        let groups = groups_away(case, outline);
        let holds =
            |unit: &&Unit| case.context.culprit.as_ref().is_some_and(|it| path::within(it, &unit.path));
        outline.units.iter().filter(holds).for_each(|unit| offload(&[unit.group], layout.device));
        offload(&groups, layout.device);
        for length in
            std::iter::successors(Some(groups.len() / 2), |it| Some(it / 2)).take_while(|it| *it > 0)
        {
            for gone in groups.chunks(length) {
                offload(
                    &Vec::from_iter(groups.iter().copied().filter(|it| !gone.contains(it))),
                    layout.device,
                );
            }
        }
        offload(&groups, Device::Cpu);
    })
}

fn layers(case: &Case) -> Vec<Edit> {
    variants(case, |RealCase { model, .. }, add| {
        add(&|it| it.model.after.clear());
        add(&|it| (it.model.blocks, it.model.block) = (0, Vec::new()));
        add(&|it| it.model.blocks = it.model.blocks.min(1));
        (0..model.after.len()).for_each(|index| add(&|it| drop(it.model.after.remove(index))));
        for index in (0..model.block.len()).filter(|_| model.block.len() > 1) {
            add(&|it| drop(it.model.block.remove(index)));
        }
        for word in BTreeSet::from_iter(traits::kinds(model)) {
            add(&|it| traits::replace(&mut it.model, word, if word.starts_with('+') { "" } else { PLAIN }));
        }
        add(&|it| it.layout.preload = false);
        add(&|it| it.model.host = None);
    })
}

fn layouts(case: &Case) -> Vec<Edit> {
    variants(case, |RealCase { layout, context, .. }, add| {
        for simple in context.outline.iter().flat_map(|outline| simplest(outline, layout)) {
            add(&|it| it.layout = simple.clone());
        }
        for key in layout.map.iter().flat_map(|map| map.keys()) {
            add(&|it| {
                it.layout.map.get_or_insert_default().extend([(key.clone(), Target::Device(layout.device))])
            });
        }
    })
}

fn simpler_kinds(case: &Case) -> Vec<Edit> {
    variants(case, |case, add| {
        for (kind, simpler) in case.context.outline.iter().flat_map(|outline| &outline.simpler) {
            add(&|it| {
                let names = it.steps.iter_mut().chain(&mut it.layout.before).chain(&mut it.model.host);
                names.filter(|name| *name == kind).for_each(|name| name.clone_from(simpler));
                traits::replace(&mut it.model, kind, simpler);
            });
        }
    })
}
