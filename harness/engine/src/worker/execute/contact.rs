//! What a library can take credit for. One that does nothing keeps every value and every output, so
//! holding those counts only once it has been seen to do something.

use offcheck_protocol::{Clause, Device, Invariant, Operation, Property, Snapshot};

use crate::oracle::{
    exact::{Expectation, World},
    invariants::{Ending, StepRecord},
};

/// The most that the library has done to the models of a case so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contact {
    #[default]
    None,
    /// It has changed names, hooks or values.
    Changed,
    /// It has put tensors somewhere else.
    Moved,
}

impl Contact {
    /// What a step should be seen to do.
    pub fn due(record: &StepRecord<'_>, next: &World<'_>) -> Self {
        let rests = |world: &World<'_>| -> Vec<_> {
            world.nets.iter().flat_map(|net| net.slots().map(|(_, slot, _)| slot.rest)).collect()
        };
        match record.operation {
            _ if record.plan.expectation != Expectation::Accept => Self::None,
            Operation::Load => Self::Moved,
            Operation::Dispatch | Operation::Offload if rests(record.before) != rests(next) => Self::Moved,
            _ if record.plan.written.is_some() && record.now.values => Self::Changed,
            _ => Self::None,
        }
    }

    /// What a step was seen to do. Without accelerators, offloading may show in nothing but its hooks.
    pub fn seen(record: &StepRecord<'_>, built_on: Device, accelerators: bool) -> Self {
        let differs = |differs: fn(&Snapshot, &Snapshot) -> bool| {
            record.earlier.models.iter().zip(record.now.models.iter()).any(|(was, is)| differs(was, is))
        };
        let moved = || differs(|was, is| !places(was).eq(places(is)));
        let hooked = || differs(|was, is| was.hooked != is.hooked);
        let wrote = || record.plan.written.is_some() && record.now.values && record.diff.values.is_empty();
        let ran_elsewhere = || {
            let weighty = |id: usize| record.net().nodes.get(id).is_some_and(|node| node.has_tensors());
            record.outcome.trace.calls.iter().any(|call| call.device != built_on && weighty(call.module))
        };
        match record.operation {
            _ if record.ending != Ending::Taken => Self::None,
            Operation::Dispatch | Operation::Offload | Operation::Load => {
                let shows = moved() || record.now.disk > record.earlier.disk || (!accelerators && hooked());
                if shows { Self::Moved } else { Self::None }
            }
            Operation::Forward if built_on == Device::Cpu && ran_elsewhere() => Self::Moved,
            operation if is_work(operation) && (moved() || hooked() || wrote()) => Self::Changed,
            _ => Self::None,
        }
    }

    /// Whether it counts as an exercise that this clause held, at a step or at the end of the case.
    pub fn earns(self, clause: Clause, step: Option<Operation>) -> bool {
        let is = |property| step.is_some_and(|operation| operation.is(property));
        let asked = is(Property::OnlyAsks);
        match clause.invariant() {
            // Doing nothing would neither have met the fault nor refused the step.
            Invariant::Recovers | Invariant::FailsClosed if !is(Property::Untouched) => true,
            // It is judged only at a step whose work could have raced.
            Invariant::NoRace => true,
            Invariant::Placement if clause == Clause::PlacementAnswers => true,
            Invariant::Placement
            | Invariant::StaysMeta
            | Invariant::BoundedMemory
            | Invariant::CleanRemoval => self == Self::Moved,
            _ => self >= Self::Changed || (asked && !clause.is_general()),
        }
    }
}

/// Whether the operation has the library change or make a model.
pub fn is_work(operation: Operation) -> bool {
    !operation.is(Property::Untouched) && !operation.is(Property::OnlyAsks)
}

fn places(snapshot: &Snapshot) -> impl Iterator<Item = impl PartialEq> {
    snapshot.tensors.iter().map(|(name, seen)| (name, seen.rest, seen.device))
}
