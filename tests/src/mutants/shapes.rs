//! Bugs that show only in one opt-in shape.

use offcheck_protocol::{Action, Clause::*, Device, Feature::*, Kind, Target, Tree};

use super::{Mutant, cpu, sim};
use crate::turn::{Turn, raise};

pub const MUTANTS: &[Mutant] = &[
    sim(
        "two-devices-at-most",
        PlacementParameters,
        "A map's third and fourth accelerator become the second.",
        |turn| {
            turn.run_edited(|action| {
                if let Action::Dispatch { map, .. } = action {
                    for target in map.values_mut() {
                        if let Target::Device(Device::Cuda(index @ 2..4)) = target {
                            *index = 1;
                        }
                    }
                }
            })
        },
    )
    .needing(ManyDevices),
    sim(
        "plan-counts-devices",
        MapBudgets,
        "A plan numbers the accelerators by their order in the budgets.",
        |turn| {
            turn.run_edited(|action| {
                if let Action::Plan { budgets, .. } = action {
                    let renumber = |((device, bytes), index)| {
                        (if device == Device::Cpu { device } else { Device::Cuda(index) }, bytes)
                    };
                    *budgets = std::mem::take(budgets).into_iter().zip(0..).map(renumber).collect();
                }
            })
        },
    )
    .needing(DeviceGap),
    cpu("chokes-on-absent-key", ValidNoError, "A dispatch raises for a key that names `None`.", |turn| {
        let Action::Dispatch { map, .. } = turn.action else { return Ok(()) };
        let tensors: Vec<_> = turn.model().tensors().map(|tensor| tensor.path().to_owned()).collect();
        let absent = map.keys().any(|key| turn.model().module(key).is_err() && !tensors.contains(key));
        if absent && turn.run() { raise("it is not a module") } else { Ok(()) }
    })
    .needing(AbsentKey),
    sim(
        "part-runs-with-the-rest",
        PlacementExecution,
        "An offloaded part runs where the model was built.",
        |turn| {
            let placed = turn.past().any(|past| match past {
                Action::Offload { module, .. } => module.is_empty(),
                _ => matches!(past, Action::Dispatch { .. } | Action::Load { .. } | Action::Remove),
            });
            let home = built(turn).map(|(_, device)| device).filter(|_| !placed);
            turn.run_edited(|action| match (action, home) {
                (Action::Offload { module, device, .. }, Some(home)) if !module.is_empty() => *device = home,
                _ => {}
            })
        },
    )
    .needing(PartElsewhere),
    cpu("needs-a-first-parameter", ValidNoError, "Offloading raises for an empty `ParameterList`.", |turn| {
        let has_one =
            |tree: &Tree| tree.modules.iter().any(|it| it.kind == Kind::ParameterList && it.slots.is_empty());
        let fails = matches!(turn.action, Action::Offload { .. })
            && built(turn).is_some_and(|(tree, _)| has_one(tree));
        if fails { raise("index 0 is out of range") } else { Ok(()) }
    })
    .needing(EmptyParameterList),
];

/// What the model was last built as, and where.
fn built<'a>(turn: &'a Turn) -> Option<(&'a Tree, Device)> {
    turn.past().rev().find_map(|past| match past {
        Action::Build { tree, device } => Some((tree, *device)),
        _ => None,
    })
}
