//! Where a real model's tensors rest, and how much of the accelerator it takes. Values play no part in that.

use std::collections::BTreeSet;

use offcheck_protocol::{
    Clause, Device, Target, Tier,
    real::{Seen, Slot, UnitKind},
};

use super::{Sides, Verdicts, by_name, is_resident, tensor};
use crate::{
    case::real::{FORWARD, Purpose, SURGERY, target_of},
    oracle::{
        evidence::{Fact, Mismatch, Topic, When},
        exact::Rest,
    },
    support::path,
};

impl<'a> Sides<'a> {
    /// A tensor that no edit has touched keeps its place. Any other is taken where the last edit has left it.
    pub(super) fn placement(&self, plain: &[Slot], slots: &[Slot]) -> Verdicts {
        let (layout, start) = (&self.case.layout, self.case.last_edit(self.step()).unwrap_or(0));
        // A key that names a tensor brings no hook, so where the names of its tie rest is not promised.
        let is_key =
            |slot: &&Slot| layout.map.as_ref().is_some_and(|map| map.contains_key(&slot.tensor.name));
        let keyed: Vec<_> = plain.iter().filter(is_key).map(|slot| &slot.tie).collect();
        let is_loose = |name: &str| plain.iter().any(|it| it.tensor.name == name && keyed.contains(&&it.tie));
        let parameters = || slots.iter().filter(|slot| slot.parameter && !is_loose(&slot.tensor.name));
        let touched = self.touched(start);
        let is_touched = |slot: &Slot| touched.contains(path::split(&slot.tensor.name).0);
        let [placed, edited] = [0, start].map(|step| by_name(slots_of(&self.offloaded[step])));
        let is_offloaded = |slot: &&Slot| {
            let earlier = if is_touched(slot) { &edited } else { &placed }.get(slot.tensor.name.as_str());
            slot.stored || (start > 0 && earlier.is_some_and(|it| it.device.is_none()))
        };
        let mut verdicts = Verdicts::new();
        if parameters().any(|slot| is_offloaded(&slot) || slot.device.is_none()) {
            let loaded = parameters().filter(is_offloaded).find(|slot| slot.device.is_some());
            let loaded = loaded.map(|slot| tensor(slot).mismatch(Fact::Slot(None), Fact::Slot(slot.device)));
            verdicts.push((Clause::MetaParameters, loaded));
        }
        // Without a map a library chooses what to offload, but it may not choose nothing.
        let whole = match (layout.to, layout.device) {
            (_, device) if !self.should_offload() => Some(Target::Device(device)),
            _ if layout.budgets.is_some() || self.offloaded_something() => None,
            (Some(Tier::Disk), _) => Some(Target::Disk),
            (_, device) => (device != Device::Cpu).then_some(Target::CPU),
        };
        let target = |slot: &Slot| layout.map.as_ref().map_or(whole, |map| target_of(map, &slot.tensor.name));
        let mapped =
            parameters().filter(|slot| !is_touched(slot)).filter_map(|slot| Some((slot, target(slot)?)));
        let mut misplaced = mapped.map(|(slot, target)| self.misplaced(slot, target)).peekable();
        if misplaced.peek().is_some() {
            verdicts.push((Clause::PlacementParameters, misplaced.flatten().next()));
        }
        // A cure may keep loaded what the layout offloads.
        if self.case.context.cure.is_some() {
            verdicts.clear();
        }
        let growth = |side: &[Seen]| Some(side[self.step()].live?.saturating_sub(side[start].live?));
        if let Some((allowed, grown)) =
            growth(self.twin).zip(growth(self.offloaded)).filter(|_| self.step() > start)
        {
            let before = self.offloaded[start].live.unwrap_or(0);
            verdicts.push((
                Clause::MemoryLeak,
                self.memory(When::Live).exceeds(before + allowed, before + grown),
            ));
        }
        verdicts
    }

    fn misplaced(&self, slot: &Slot, target: Target) -> Option<Mismatch> {
        let rest = match target {
            Target::Device(device) if !self.case.offloads(target) => Rest::Resident(device),
            Target::Device(_) => Rest::Offloaded(Tier::Cpu),
            Target::Disk => Rest::Offloaded(Tier::Disk),
        };
        let observed = match (rest, is_resident(slot)) {
            (_, true) => Fact::Rest(slot.device.map(Rest::Resident)),
            (Rest::Resident(_), false) => Fact::Slot(None),
            _ => return None,
        };
        tensor(slot).differs(Fact::Rest(Some(rest)), observed)
    }

    /// The modules in which the twin has gained, lost or changed a tensor, up to a step.
    fn touched(&self, step: usize) -> BTreeSet<&'a str> {
        let contents = |seen: &'a Seen| {
            BTreeSet::from_iter(slots_of(seen).iter().map(|it| (&it.tensor.name, &it.tensor.digest)))
        };
        let changed =
            self.twin[..=step].windows(2).flat_map(|pair| &contents(&pair[0]) ^ &contents(&pair[1]));
        changed.map(|(name, _)| path::split(name).0).collect()
    }

    /// A tensor that an edit has added as a placeholder with nothing behind it. That can be told only by an
    /// adapter that says where values rest.
    pub(super) fn valueless(&self, slots: &[Slot]) -> Option<Mismatch> {
        let placed = by_name(slots_of(&self.offloaded[0]));
        let is_new = |slot: &&Slot| !placed.contains_key(slot.tensor.name.as_str());
        let empty = slots.iter().filter(is_new).find(|slot| slot.device.is_none() && !slot.stored);
        empty.filter(|_| placed.values().any(|it| it.stored)).map(|slot| tensor(slot).unreadable(None))
    }

    /// The bytes that may be loaded at once: two of the parts that the model is offloaded in, and the tensors
    /// that their parents hold. None where the library chooses those parts.
    pub fn room_to_load(&self) -> Option<u64> {
        let (step, outline) = (self.step(), self.case.context.outline.as_ref()?);
        let is_edit = step > 0 && self.case.name(step) == SURGERY;
        let map = self.case.layout.map.as_ref().or(self.offloaded[0].map.as_ref());
        let map = map.filter(|_| self.case.purpose(step) == Purpose::Run);
        let below = |key: &str| -> u64 {
            outline.units.iter().filter(|unit| path::within(&unit.path, key)).map(|unit| unit.bytes).sum()
        };
        let keys =
            map.into_iter().flatten().filter(|(_, to)| self.case.offloads(**to)).map(|(key, _)| below(key));
        let largest = keys.chain(outline.units.iter().map(|unit| unit.bytes)).max()?;
        let held: u64 =
            outline.units.iter().filter(|it| it.kind == UnitKind::Tensor).map(|it| it.bytes).sum();
        let wider = self.case.layout.dtype.size().div_ceil(outline.dtype.size()) as u64;
        (is_edit || map.is_some()).then_some((2 * largest + held) * wider)
    }

    /// Hooks keep a module's inputs for longer than the twin does, so its rise counts once more than there are
    /// accelerators.
    pub(super) fn peak(&self) -> Option<(Clause, Option<Mismatch>)> {
        let (twin, seen) = self.now();
        let times = 1 + self.case.layout.accelerators().len() as u64;
        let (bound, rise) = (times * twin.rise? + self.room_to_load()?, seen.rise?);
        let size = self.case.context.outline.as_ref().map(|outline| outline.size(outline.dtype))?;
        // It could not have failed if the whole model is within the bound.
        (bound < size.max(rise)).then(|| (Clause::MemoryPeak, self.memory(When::Peak).exceeds(bound, rise)))
    }

    /// The last step has failed after a fault, and must have left all as it was.
    pub fn judge_fault(&self) -> Verdicts {
        let (before, now) = (&self.offloaded[self.step() - 1], self.now().1);
        let earlier = by_name(slots_of(before));
        let moved = slots_of(now).iter().find_map(|slot| {
            tensor(slot)
                .differs(Fact::Slot(earlier.get(slot.tensor.name.as_str())?.device), Fact::Slot(slot.device))
        });
        let leak =
            before.live.zip(now.live).map(|(before, now)| self.memory(When::Live).exceeds(before, now));
        [(Clause::RecoversForward, moved)]
            .into_iter()
            .chain(leak.map(|it| (Clause::RecoversMemory, it)))
            .collect()
    }

    /// Whether placing should have offloaded something, and has not.
    pub fn is_idle(&self) -> bool {
        let is_known = self.case.context.cure.is_none() && !self.case.is_program();
        is_known && self.should_offload() && !self.offloaded_something()
    }

    fn should_offload(&self) -> bool {
        let outline = self.case.context.outline.as_ref();
        outline.and_then(|outline| outline.way(&self.case.layout)).is_none_or(|way| way.offloads)
    }

    /// An edit may end offloading and leave the model on the CPU, where all of its values are right.
    pub(super) fn execution(&self) -> Option<(Clause, Option<Mismatch>)> {
        let ((twin, seen), step) = (self.now(), self.step());
        // A result goes back to where the inputs came from.
        let is_plain = self.case.written(step) == FORWARD && !self.case.is_generated();
        let observed = if seen.on_accelerator { self.case.layout.device } else { Device::Cpu };
        let mismatch = Topic::Output.differs(Fact::Device(self.case.layout.device), Fact::Device(observed));
        (is_plain && twin.on_accelerator && self.case.last_edit(step).is_some())
            .then_some((Clause::PlacementExecution, mismatch))
    }

    /// Whether placing was seen to offload anything.
    pub(super) fn offloaded_something(&self) -> bool {
        let elsewhere = |slot: &Slot| !is_resident(slot) || slot.device != Some(self.case.layout.device);
        slots_of(&self.offloaded[0]).iter().any(|slot| slot.parameter && elsewhere(slot))
    }

    fn memory(&self, when: When) -> Topic {
        Topic::Memory { device: self.case.layout.device, when }
    }
}

fn slots_of(seen: &Seen) -> &[Slot] {
    seen.slots.as_deref().unwrap_or_default()
}
