//! Edits that give a case fewer accelerators, or lower ones.

use std::collections::BTreeSet;

use offcheck_protocol::{Device, Feature, Target};

use super::Edit;
use crate::{
    case::{Case, Op},
    oracle::exact,
};

/// Calls `visit` on each device that the case names.
fn each_device(case: &mut Case, visit: &mut dyn FnMut(&mut Device)) {
    visit(&mut case.device);
    for step in &mut case.steps {
        step.main.iter_mut().for_each(&mut *visit);
        for target in step.op.map_mut().into_iter().flat_map(|map| map.values_mut()) {
            if let Target::Device(device) = target {
                visit(device);
            }
        }
        match &mut step.op {
            Op::Offload { device, .. } | Op::MoveModule { device, .. } => visit(device),
            Op::Plan { budgets, .. } => {
                let mut entries = Vec::from_iter(std::mem::take(budgets));
                entries.iter_mut().for_each(|(device, _)| visit(device));
                budgets.extend(entries);
            }
            _ => {}
        }
    }
}

/// Closes the gaps between the accelerators of a case, or puts a lower one in the place of one.
pub fn renumber(case: &Case) -> Vec<Edit> {
    // Without these features, the edits of single steps do as much.
    let features = [Feature::ManyDevices, Feature::DeviceGap, Feature::Scattered, Feature::PartElsewhere];
    if !exact::survey(case).is_ok_and(|tags| features.into_iter().any(|feature| tags.has(feature))) {
        return Vec::new();
    }
    let mut used = BTreeSet::new();
    each_device(&mut case.clone(), &mut |device| _ = used.insert(*device));
    used.retain(|device| *device < Device::Cuda(exact::ABSENT_DEVICE));
    let lower = |from: Device| (0..).map(Device::Cuda).take_while(move |to| *to < from);
    let compact: Vec<_> = used.iter().copied().zip((0..).map(Device::Cuda)).collect();
    let singles = used.iter().flat_map(|from| lower(*from).map(|to| vec![(*from, to)]));
    let edit = |pairs: Vec<(Device, Device)>| -> Edit {
        Box::new(move |case| {
            each_device(case, &mut |device| {
                *device = pairs.iter().find(|(from, _)| from == device).map_or(*device, |(_, to)| *to)
            })
        })
    };
    [compact].into_iter().chain(singles).map(edit).collect()
}
