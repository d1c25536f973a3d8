//! Map keys that name a child or tensor registered as `None`. A map means the same without them.

use offcheck_protocol::{Action, DeviceMap, Feature};

use super::{Net, StepPlan, Valid, ensure};
use crate::{case::Step, support::path};

impl Net {
    /// The paths of what is registered as `None`, each with whether it is a tensor's slot.
    pub fn absent_names(&self) -> Vec<(String, bool)> {
        let mut found = Vec::new();
        for (at, id) in self.modules() {
            let node = &self.nodes[id];
            let children = node.children.iter().filter(|(_, child)| child.is_none());
            let slots = node.slots.iter().filter(|slot| slot.cell.is_none() && !slot.deleted);
            found.extend(children.map(|(name, _)| (path::join(&at, name), false)));
            found.extend(slots.map(|slot| (path::join(&at, &slot.name), true)));
        }
        found
    }

    /// The step without its absent keys, if it has any and does not mean them for a fault.
    pub(super) fn without_absent_keys(&self, step: &Step) -> Option<Step> {
        let map = step.op.map().filter(|_| !step.bad_map)?;
        let exists = |key: &String| {
            self.descend(self.root, key).is_some() || self.find_tensor(self.root, key).is_some()
        };
        if map.keys().all(exists) {
            return None;
        }
        let (mut step, absent) = (step.clone(), self.absent_names());
        step.op.map_mut()?.retain(|key, _| absent.iter().all(|(name, _)| name != key));
        Some(step)
    }

    /// Puts the absent keys of `whole` back into the action that was planned without them.
    pub(super) fn restore_absent_keys(&self, whole: &DeviceMap, plan: &mut StepPlan) -> Valid<()> {
        let (Action::Dispatch { map, .. } | Action::Load { map, .. } | Action::CheckMap { map }) =
            &mut plan.action
        else {
            return Ok(());
        };
        for (key, is_tensor) in self.absent_names().iter().filter(|(key, _)| whole.contains_key(key)) {
            // Otherwise it would be open whether its target counts, as the main device or as a second one.
            ensure!(
                map.values().any(|target| *target == whole[key]),
                "`{key}` is None, so it needs a target that another key has"
            );
            let overlaps = path::ancestors(key).any(|above| map.contains_key(above));
            plan.tags.add(Feature::AbsentKey);
            plan.tags.add_if(*is_tensor, Feature::TensorKey);
            plan.tags.add_if(overlaps, Feature::OverlappingKeys);
        }
        map.clone_from(whole);
        Ok(())
    }
}
