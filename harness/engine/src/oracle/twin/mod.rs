//! The oracle for a real model: its twin, which has the same weights, is never offloaded, and takes the
//! same steps. All is compared bit for bit.

mod blame;
mod placement;
pub mod program;
mod saved;
mod site;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub use blame::{Party, Slip};
use offcheck_protocol::{
    Clause, Device, DeviceMap, Status,
    real::{Seen, Slot, Summary},
};
pub use site::{Site, is_of_values, lost_value};

use super::{
    evidence::{Fact, Mismatch, Name, Topic},
    invariants,
};
use crate::case::real::{Purpose, RealCase};

/// Ends the path of a weight, to name the scales that lie beside it.
const SCALES: &str = ".scales";

/// The clauses that a step put to the test, each with how it was broken if it was.
pub type Verdicts = Vec<(Clause, Option<Mismatch>)>;

/// What both sides did in a case, up to and with the step that is judged.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub case: &'a RealCase,
    pub twin: &'a [Seen],
    pub offloaded: &'a [Seen],
}

impl<'a> Sides<'a> {
    pub fn step(&self) -> usize {
        self.offloaded.len() - 1
    }

    /// The twin's side of the last step, and the offloaded model's.
    pub fn now(&self) -> (&'a Seen, &'a Seen) {
        (&self.twin[self.step()], &self.offloaded[self.step()])
    }

    /// The map that a planner has made, which for a program is in the middle of a step.
    pub fn planned(&self) -> Option<&'a DeviceMap> {
        self.offloaded.iter().rev().find_map(|seen| seen.map.as_ref())
    }

    pub fn judge(&self) -> Verdicts {
        let (step, (twin, seen)) = (self.step(), self.now());
        let call = Topic::Call { name: self.case.name(step).to_owned() };
        let raised = matches!(seen.status, Status::Raised { .. });
        let error = raised.then(|| call.mismatch(Fact::Error(None), Fact::error_of(&seen.status)));
        let mut verdicts = Vec::from_iter(untouched(twin, seen));
        // All else that goes wrong may follow from a changed checkpoint.
        if verdicts.iter().any(|(_, mismatch)| mismatch.is_some()) {
            return verdicts;
        }
        verdicts.push((Clause::ValidNoError, error));
        if raised {
            return verdicts;
        } else if let Some(flaws) = &seen.flaws {
            return [verdicts, saved::judge(twin, seen, flaws)].concat();
        }
        match self.case.purpose(step) {
            Purpose::Run => verdicts.extend(self.execution().into_iter().chain(outputs(twin, seen))),
            Purpose::Read => verdicts.push((Clause::TripState, state(twin, seen, false))),
            Purpose::Save => verdicts.push((Clause::TripSaved, state(twin, seen, true))),
            Purpose::Program => return [verdicts, program::judge(twin, seen)].concat(),
            _ => {}
        }
        if let Some((plain, slots)) = twin.slots.as_ref().zip(seen.slots.as_ref()) {
            verdicts.extend(self.slots(plain, slots));
        }
        // A leak raises the peak too.
        let leaks = verdicts.iter().any(|(clause, it)| *clause == Clause::MemoryLeak && it.is_some());
        verdicts.extend(self.peak().filter(|_| !leaks));
        let mut races = invariants::Verdicts::default();
        seen.order.iter().for_each(|order| invariants::judge_order(order, &mut races));
        verdicts.extend(races.clauses);
        verdicts
    }

    fn slots(&self, plain: &[Slot], slots: &[Slot]) -> Verdicts {
        let (step, found) = (self.step(), by_name(slots));
        let pairs = || plain.iter().filter_map(|twin| Some((twin, *found.get(twin.tensor.name.as_str())?)));
        let (wanted, known) = (plain.iter().map(|it| &it.tensor), slots.iter().map(|it| &it.tensor));
        // A placeholder may be of any class, and needs no scales.
        let resident = || pairs().filter(|(_, slot)| is_resident(slot));
        let metadata = pairs().find_map(|(twin, slot)| types(tensor(slot), &twin.tensor, &slot.tensor));
        let metadata = metadata.or_else(|| resident().find_map(|(twin, slot)| class(twin, slot)));
        let scaled = resident().find_map(|(twin, slot)| scales(twin, slot));
        let mut verdicts =
            vec![(Clause::StateNames, names(wanted, known, tensor_at)), (Clause::StateMetadata, metadata)];
        let removed = (1..=step).any(|step| self.case.purpose(step) == Purpose::Remove);
        let edited = self.case.last_edit(step).is_some();
        let together = pairs().filter(|(twin, _)| twin.parameter && twin.tie != twin.tensor.name).filter_map(
            |(twin, slot)| {
                let first = found.get(twin.tie.as_str())?;
                (is_resident(slot) && is_resident(first) && slot.device == first.device)
                    .then_some((slot, first))
            },
        );
        let together = Vec::from_iter(together);
        if !together.is_empty() {
            let untied = together.iter().find(|(slot, first)| slot.tie != first.tie).map(|(slot, first)| {
                let storage = Fact::Storage(Some(Name { model: 0, path: first.tensor.name.clone() }));
                tensor(slot).mismatch(storage, Fact::Storage(None))
            });
            verdicts.push((if removed { Clause::RemovalTies } else { Clause::TiesStorage }, untied));
        }
        if removed {
            let left = pairs().find_map(|(twin, slot)| {
                let moved = tensor(slot).differs(Fact::Slot(Some(Device::Cpu)), Fact::Slot(slot.device));
                moved.or_else(|| values(tensor(slot), &twin.tensor, &slot.tensor))
            });
            verdicts.push((Clause::RemovalPlain, left.or(scaled)));
            return verdicts;
        }
        verdicts.extend(self.placement(plain, slots));
        let readable = Vec::from_iter(pairs().filter(|(_, slot)| edited && slot.tensor.digest.is_some()));
        let wrong = readable.iter().find_map(|(twin, slot)| values(tensor(slot), &twin.tensor, &slot.tensor));
        let wrong = self.valueless(slots).or(wrong).or(scaled);
        if wrong.is_some() || !readable.is_empty() || resident().any(|(twin, _)| twin.scales.is_some()) {
            verdicts.push((Clause::StateValues, wrong));
        }
        verdicts
    }
}

fn outputs(twin: &Seen, seen: &Seen) -> Verdicts {
    let part = |name: &str| Topic::OutputPart { path: name.to_owned() };
    let class = Topic::Output.differs(Fact::Class(twin.class.clone()), Fact::Class(seen.class.clone()));
    let containers = class.or_else(|| names(&twin.output, &seen.output, part));
    if containers.is_some() {
        return vec![(Clause::OutputContainers, containers)];
    }
    let found: HashMap<_, _> = seen.output.iter().map(|it| (&it.name, it)).collect();
    let first = |differ: fn(Topic, &Summary, &Summary) -> Option<Mismatch>| {
        twin.output.iter().find_map(|wanted| differ(part(&wanted.name), wanted, found[&wanted.name]))
    };
    let dtype = first(types);
    let unequal = if dtype.is_some() { None } else { first(values) };
    vec![(Clause::OutputContainers, None), (Clause::OutputDtype, dtype), (Clause::OutputValues, unequal)]
}

/// A checkpoint needs only one name of a tie.
fn state(twin: &Seen, seen: &Seen, saved: bool) -> Option<Mismatch> {
    let key = |name: &str| match saved {
        true => Topic::SavedKey { path: name.to_owned() },
        false => Topic::StateKey { path: name.to_owned() },
    };
    let found: HashMap<_, _> = seen.output.iter().map(|it| (it.name.as_str(), it)).collect();
    let slots = twin.slots.as_deref().unwrap_or_default();
    let alias = |name: &str| {
        let tie = &slots.iter().find(|slot| saved && slot.tensor.name == name)?.tie;
        slots.iter().filter(|slot| slot.tie == *tie).find_map(|slot| found.get(slot.tensor.name.as_str()))
    };
    let wrong = twin.output.iter().find_map(|wanted| {
        let name = wanted.name.as_str();
        match found.get(name).or_else(|| alias(name)) {
            Some(got) => types(key(name), wanted, got).or_else(|| values(key(name), wanted, got)),
            None => Some(key(name).missing()),
        }
    });
    let extra = || seen.output.iter().find(|got| saved && twin.output.iter().all(|it| it.name != got.name));
    wrong.or_else(|| Some(key(&extra()?.name).unwanted()))
}

fn names<'a>(
    wanted: impl IntoIterator<Item = &'a Summary>,
    found: impl IntoIterator<Item = &'a Summary>,
    topic: impl Fn(&str) -> Topic,
) -> Option<Mismatch> {
    use std::collections::BTreeSet;
    let wanted: BTreeSet<_> = wanted.into_iter().map(|it| it.name.as_str()).collect();
    let found: BTreeSet<_> = found.into_iter().map(|it| it.name.as_str()).collect();
    let missing = wanted.difference(&found).next().map(|name| topic(name).missing());
    missing.or_else(|| found.difference(&wanted).next().map(|name| topic(name).unwanted()))
}

fn types(topic: Topic, wanted: &Summary, found: &Summary) -> Option<Mismatch> {
    let fact = |it: &Summary| Fact::Shape { dtype: it.dtype.clone(), shape: it.shape.clone() };
    topic.differs(fact(wanted), fact(found))
}

fn values(topic: Topic, wanted: &Summary, found: &Summary) -> Option<Mismatch> {
    let observed = if found.digest.is_some() { Fact::Unlike { by: None } } else { Fact::Unreadable(None) };
    (wanted.digest != found.digest).then(|| topic.mismatch(Fact::AsTwin, observed))
}

fn class(twin: &Slot, slot: &Slot) -> Option<Mismatch> {
    tensor(slot).differs(Fact::Class(twin.class.clone()?), Fact::Class(slot.class.clone()?))
}

fn scales(twin: &Slot, slot: &Slot) -> Option<Mismatch> {
    let of = |it: &Slot| Summary { digest: it.scales.clone(), ..Summary::default() };
    values(tensor_at(&format!("{}{SCALES}", slot.tensor.name)), &of(twin), &of(slot))
}

/// An edit that saves in place writes to the twin's checkpoint too, which is then no fault of offloading.
fn untouched(twin: &Seen, seen: &Seen) -> Option<(Clause, Option<Mismatch>)> {
    let written = seen.written.as_ref().filter(|_| twin.written.iter().all(Vec::is_empty))?;
    let file = written.first().map(|file| Topic::CheckpointFile { file: file.clone() });
    Some((Clause::TripUntouched, file.map(|file| file.missing())))
}

fn by_name(slots: &[Slot]) -> HashMap<&str, &Slot> {
    slots.iter().map(|slot| (slot.tensor.name.as_str(), slot)).collect()
}

fn is_resident(slot: &Slot) -> bool {
    slot.device.is_some() && !slot.stored
}

fn tensor(slot: &Slot) -> Topic {
    tensor_at(&slot.tensor.name)
}

fn tensor_at(name: &str) -> Topic {
    Topic::Tensor(Name { model: 0, path: name.to_owned() })
}
