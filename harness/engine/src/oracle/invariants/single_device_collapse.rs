//! A model on one device has the map `{"": device}`, and no hooks.

use itertools::Itertools;
use offcheck_protocol::{Action, Answer, Clause, Device, DeviceMap, Target};

use super::{StepRecord, Verdicts, clean_removal::library_hook};
use crate::oracle::{
    evidence::{Fact, Mismatch, Topic},
    exact::{Rest, only_device},
};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let net = record.net();
    match (&record.plan.action, record.answer()) {
        (Action::InferMap, Some(Answer::Map(map))) => {
            if let Ok(Rest::Resident(device)) = net.slots().map(|(_, slot, _)| slot.rest).all_equal_value() {
                verdicts.check(Clause::CollapseInferred, uncollapsed(map, device));
            }
        }
        (Action::Plan { budgets, dtype: None, .. }, Some(Answer::Map(map))) => {
            let Some((device, budget)) = budgets.first_key_value() else { return };
            let (real, per_name) = (net.bytes(), net.bytes_per_name());
            if real > 0 && *budget >= real {
                // Planners may keep room for a layer or count a tie twice, but not more than this.
                let clause = if *budget >= 2 * per_name {
                    Clause::CollapsePlanned
                } else {
                    Clause::CollapsePlannedTight
                };
                verdicts.check(clause, uncollapsed(map, *device));
            }
        }
        (Action::Dispatch { map, force: false, .. } | Action::Load { map, .. }, _)
            if only_device(map).is_some() =>
        {
            let earlier = record.earlier.models.get(record.plan.model);
            let is_new = |at: &str| earlier.is_none_or(|earlier| !earlier.hooked.contains_key(at));
            verdicts.check(Clause::CollapseNoHooks, library_hook(record, is_new));
        }
        _ => {}
    }
}

fn uncollapsed(map: &DeviceMap, device: Device) -> Option<Mismatch> {
    let collapsed = DeviceMap::from([(String::new(), Target::Device(device))]);
    Topic::Map.differs(Fact::Map(collapsed), Fact::Map(map.clone()))
}
