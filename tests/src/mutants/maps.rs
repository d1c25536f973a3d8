//! Bugs in planning and inferring device maps.

use offcheck_protocol::{Action, Answer, Clause::*, DeviceMap, Target};

use super::{Mutant, cpu};
use crate::{
    entry::{Entry, within},
    turn::Turn,
};

pub const MUTANTS: &[Mutant] = &[
    cpu("ties-stop-collapse", CollapseInferred, "With a tie, the inferred map lists every tensor.", |turn| {
        if *turn.action == Action::InferMap
            && !turn.entries(|each| each.is_alias).is_empty()
            && let Some(map) = turn.answered_map()
        {
            let map = by_tensor(turn, &map);
            turn.answer(Answer::Map(map));
        }
        Ok(())
    }),
    cpu("infer-calls-disk-cpu", MapMatches, "A mixed map is inferred with the disk as the CPU.", |turn| {
        if *turn.action == Action::InferMap
            && let Some(mut map) = turn.answered_map().filter(|map| map.len() > 1)
        {
            map.values_mut().filter(|target| **target == Target::Disk).for_each(|it| *it = Target::CPU);
            turn.answer(Answer::Map(map));
        }
        Ok(())
    }),
    cpu(
        "plan-never-collapses",
        CollapsePlanned,
        "With no-split classes, a plan lists every tensor.",
        |turn| {
            if matches!(turn.action, Action::Plan { no_split, .. } if !no_split.is_empty())
                && let Some(map) = turn.answered_map()
            {
                let map = by_tensor(turn, &map);
                turn.answer(Answer::Map(map));
            }
            Ok(())
        },
    ),
    cpu(
        "plan-keeps-headroom",
        CollapsePlannedTight,
        "A plan leaves a tenth of each budget unused.",
        |turn| {
            turn.run_edited(|action| {
                if let Action::Plan { budgets, .. } = action {
                    budgets.values_mut().for_each(|budget| *budget -= *budget / 10);
                }
            })
        },
    ),
    cpu("plan-skips-buffers", MapCovers, "A plan that splits the model leaves buffers out.", |turn| {
        if let Some(map) = split_plan(turn) {
            let mut map = by_tensor(turn, &map);
            turn.entries(|each| !each.is_parameter()).iter().for_each(|buffer| _ = map.remove(&buffer.name));
            turn.answer(Answer::Map(map));
        }
        Ok(())
    }),
    cpu("plan-splits-ties", MapTies, "A plan that splits the model sends aliases to disk.", |turn| {
        if let Some(map) = split_plan(turn) {
            let (mut map, aliases) =
                (by_tensor(turn, &map), turn.entries(|it| it.is_alias && it.is_parameter()));
            map.extend(aliases.into_iter().map(|alias| (alias.name, Target::Disk)));
            turn.answer(Answer::Map(map));
        }
        Ok(())
    }),
    cpu("plan-counts-no-buffers", MapBudgets, "A plan does not count buffers against a budget.", |turn| {
        let Action::Plan { .. } = turn.action else { return Ok(()) };
        let buffers = turn.entries(|each| !each.is_parameter() && !each.is_alias);
        let uncounted: u64 = buffers.iter().map(|buffer: &Entry| buffer.meta.bytes()).sum();
        turn.run_edited(|action| {
            if let Action::Plan { budgets, .. } = action {
                budgets.values_mut().for_each(|budget| *budget = budget.saturating_add(uncounted));
            }
        })
    }),
    cpu("plan-ignores-no-split", MapNoSplit, "A plan splits modules of any class.", |turn| {
        turn.run_edited(|action| {
            if let Action::Plan { no_split, .. } = action {
                no_split.clear();
            }
        })
    }),
];

/// Runs the action if it is a plan, and gives the map if that has several targets.
fn split_plan(turn: &mut Turn) -> Option<DeviceMap> {
    let Action::Plan { .. } = turn.action else { return None };
    turn.answered_map().filter(|map| map.len() > 1)
}

/// The same placement, with a key for each name of each tensor.
fn by_tensor(turn: &mut Turn, map: &DeviceMap) -> DeviceMap {
    let keyed = |name: &str| {
        let (_, target) = map.iter().rfind(|(key, _)| within(name, key))?;
        Some((name.to_owned(), *target))
    };
    let keys: DeviceMap = turn.model().tensors().filter_map(|tensor| keyed(tensor.path())).collect();
    if keys.is_empty() { map.clone() } else { keys }
}
