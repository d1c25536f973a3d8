//! The differences between the expected state and a snapshot, found once for all invariants.

use std::collections::BTreeMap;

use offcheck_protocol::{self as wire, Role, Seen, Snapshot, Tier};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Observation;
use crate::oracle::{
    evidence::{Fact, Layout, Mismatch, Name, Topic},
    exact::{CellId, Named, Net, OpenScope, Rest, World},
};

/// The result of comparing one aspect of many tensors.
#[derive(Clone, Debug, Default)]
pub struct Check {
    /// Whether there was anything to compare.
    pub made: bool,
    pub mismatch: Option<Mismatch>,
    /// What else is wrong, after the subject of that.
    others: Vec<Topic>,
}

impl Check {
    fn expect(&mut self, holds: bool, mismatch: impl FnOnce() -> Mismatch) {
        self.made = true;
        match self.mismatch {
            _ if holds => {}
            None => self.mismatch = Some(mismatch()),
            Some(_) => self.others.push(mismatch().subject),
        }
    }

    /// The same check, without a mismatch in a tensor of the other model.
    pub fn of_model(&self, model: usize) -> Self {
        let elsewhere = |it: &Mismatch| matches!(&it.subject, Topic::Tensor(name) if name.model != model);
        Self { mismatch: self.mismatch.clone().filter(|it| !elsewhere(it)), ..self.clone() }
    }

    pub fn report(&self, clause: wire::Clause, verdicts: &mut super::Verdicts) {
        if self.made {
            verdicts.check(clause, self.mismatch.clone());
        }
    }
}

/// One check each for parameters and for buffers.
#[derive(Clone, Debug, Default)]
pub struct ByRole {
    pub parameters: Check,
    pub buffers: Check,
}

impl ByRole {
    fn of(&mut self, role: Role) -> &mut Check {
        if role == Role::Parameter { &mut self.parameters } else { &mut self.buffers }
    }
}

/// One name with the wrong bytes.
#[derive(Clone, Debug)]
pub struct WrongValue {
    pub model: usize,
    pub cell: CellId,
    pub observed: Option<wire::Value>,
    pub mismatch: Mismatch,
}

#[derive(Clone, Debug, Default)]
pub struct StateDiff {
    pub names: Check,
    pub metadata: Check,
    pub requires_grad: Check,
    pub values: Vec<WrongValue>,
    /// The copies that open scopes hold.
    pub loaded: Check,
    pub in_scope: Check,
    pub meta: ByRole,
    pub rest: ByRole,
    pub ties: ByRole,
    pub separate: Check,
}

impl StateDiff {
    pub fn between(world: &World<'_>, observation: &Observation) -> Self {
        let mut diff = Self::default();
        // Across models too, since a copy must share nothing with its original.
        let mut owners = FxHashMap::default();
        for (model, (net, snapshot)) in world.nets.iter().zip(observation.models.iter()).enumerate() {
            let names = net.names();
            diff.compare_names(model, &names, snapshot);
            let mut storages = FxHashMap::default();
            for (named, seen) in
                names.iter().filter_map(|named| Some((named, snapshot.tensors.get(&named.path)?)))
            {
                let subject = || tensor(model, &named.path);
                let storage_of =
                    |model, path: &String| Fact::Storage(Some(Name { model, path: path.clone() }));
                diff.compare_contents(model, net, named, seen, observation.values);
                if !net.loosely_placed {
                    diff.compare_place(net, named, seen, &subject);
                }
                let (wire::Rest::Resident, Some(device), Some(storage)) =
                    (seen.rest, seen.device, seen.storage)
                else {
                    continue;
                };
                let (first, shared) = *storages.entry((named.cell, device)).or_insert((named, storage));
                if !std::ptr::eq(first.slot, named.slot)
                    && !named.slot.rest.is_offloaded()
                    && !net.loosely_placed
                {
                    let mismatch = || subject().mismatch(storage_of(model, &first.path), Fact::Storage(None));
                    diff.ties.of(named.slot.role).expect(shared == storage, mismatch);
                }
                let base = net.storage_of(named.cell);
                let owner =
                    owners.entry((device, storage)).or_insert_with(|| (model, base, named.path.clone()));
                let mismatch = || subject().mismatch(Fact::Storage(None), storage_of(owner.0, &owner.2));
                if (owner.0, owner.1) != (model, base) {
                    diff.separate.expect(false, mismatch);
                }
            }
        }
        diff.separate.made |= owners.len() > 1;
        diff
    }

    /// All that is wrong in the way of this mismatch, if that is one of these.
    pub fn wrong_like(&self, mismatch: &Mismatch) -> Vec<Topic> {
        let by_role =
            [&self.meta, &self.rest, &self.ties].into_iter().flat_map(|it| [&it.parameters, &it.buffers]);
        let checks = by_role.chain([&self.names, &self.metadata, &self.requires_grad, &self.in_scope]);
        let others = checks.filter(|it| it.mismatch.as_ref() == Some(mismatch)).flat_map(|it| &it.others);
        let is_value = self.values.iter().any(|wrong| wrong.mismatch == *mismatch);
        others
            .chain(self.values.iter().filter(|_| is_value).map(|it| &it.mismatch.subject))
            .cloned()
            .collect()
    }

    pub fn first_value(&self) -> Option<Mismatch> {
        self.values.first().map(|wrong| wrong.mismatch.clone())
    }

    /// The first wrong value among these tensors of one model.
    pub fn first_value_of(&self, model: usize, among: impl Fn(CellId) -> bool) -> Option<Mismatch> {
        let wrong = self.values.iter().find(|wrong| wrong.model == model && among(wrong.cell));
        wrong.map(|wrong| wrong.mismatch.clone())
    }

    fn compare_names(&mut self, model: usize, names: &[Named<'_>], snapshot: &Snapshot) {
        for named in names {
            let role = snapshot.tensors.get(&named.path).map(|seen| seen.role);
            let mismatch =
                || tensor(model, &named.path).mismatch(Fact::Role(Some(named.slot.role)), Fact::Role(role));
            self.names.expect(role == Some(named.slot.role), mismatch);
        }
        if snapshot.tensors.len() > names.len() {
            let expected: FxHashSet<_> = names.iter().map(|named| &named.path).collect();
            for (extra, seen) in snapshot.tensors.iter().filter(|(name, _)| !expected.contains(name)) {
                self.names.expect(false, || {
                    tensor(model, extra).mismatch(Fact::Role(None), Fact::Role(Some(seen.role)))
                });
            }
        }
    }

    fn compare_contents(&mut self, model: usize, net: &Net, named: &Named<'_>, seen: &Seen, values: bool) {
        let (cell, name) = (&net.cells[named.cell], || Name { model, path: named.path.clone() });
        let subject = || Topic::Tensor(name());
        let wire::Value { dtype, shape, .. } = &cell.value;
        self.metadata.expect((seen.dtype, &seen.shape) == (*dtype, shape), || {
            subject().mismatch(
                Fact::type_of(&cell.value),
                Fact::Type { dtype: seen.dtype, shape: seen.shape.clone() },
            )
        });
        if named.slot.role == Role::Parameter {
            let [expected, observed] = [cell.requires_grad, seen.requires_grad].map(Fact::RequiresGrad);
            self.requires_grad.expect(expected == observed, || subject().mismatch(expected, observed));
        }
        // Whether such a tensor can be had at all is for the forward to show.
        if !values || cell.lost || (net.loosely_placed && seen.value.is_none()) {
            return;
        }
        if seen.value.as_ref() != Some(&cell.value) {
            let wrong = seen.value.as_ref().and_then(|value| subject().contrast(&cell.value, value));
            let mismatch = wrong.unwrap_or_else(|| subject().unreadable(seen.error.as_ref()));
            self.values.push(WrongValue { model, cell: named.cell, observed: seen.value.clone(), mismatch });
        }
        if let (Some(loaded), false) = (&seen.loaded, net.scopes.is_empty()) {
            self.loaded.made = true;
            let mismatch = || Topic::LoadedCopy(name()).contrast(&cell.value, loaded);
            self.loaded.mismatch = self.loaded.mismatch.take().or_else(mismatch);
        }
    }

    fn compare_place(&mut self, net: &Net, named: &Named<'_>, seen: &Seen, subject: &dyn Fn() -> Topic) {
        let (role, expected) = (named.slot.role, named.slot.rest);
        let in_slot = |expected| subject().mismatch(Fact::Slot(expected), Fact::Slot(seen.device));
        if !net.cells[named.cell].lost {
            let observed = rest_of(seen);
            self.rest.of(role).expect(observed == Some(expected), || {
                subject().mismatch(Fact::Rest(Some(expected)), Fact::Rest(observed))
            });
        }
        if !expected.is_offloaded() {
            return;
        }
        if net.scopes.contains(&OpenScope::Load(named.node)) {
            let device = net.nodes[named.node].runs_on;
            self.in_scope.expect(seen.device == Some(device), || in_slot(Some(device)));
        } else if net.scopes.is_empty() {
            self.meta.of(role).expect(seen.device.is_none(), || in_slot(None));
        }
    }
}

fn tensor(model: usize, path: &str) -> Topic {
    Topic::Tensor(Name { model, path: path.to_owned() })
}

pub fn rest_of(seen: &Seen) -> Option<Rest> {
    match seen.rest {
        wire::Rest::Resident => seen.device.map(Rest::Resident),
        wire::Rest::Cpu => Some(Rest::Offloaded(Tier::Cpu)),
        wire::Rest::Disk => Some(Rest::Offloaded(Tier::Disk)),
        wire::Rest::Nowhere => None,
    }
}

/// The first difference in layout between two observations. It compares a backend with itself,
/// so it is fair to one that lays tensors out in a way of its own.
pub fn layout_change(world: &World<'_>, earlier: &Observation, now: &Observation) -> Option<Mismatch> {
    if earlier.models.len() != now.models.len() {
        return Some(
            Topic::Models.mismatch(Fact::Count(earlier.models.len()), Fact::Count(now.models.len())),
        );
    }
    let mut models = world.nets.iter().zip(earlier.models.iter().zip(now.models.iter())).enumerate();
    models.find_map(|(model, (net, (earlier, now)))| {
        let settled = !net.scopes.contains(&OpenScope::Keep);
        let (expected, observed) = (layout(earlier, settled), layout(now, settled));
        let name =
            expected.keys().chain(observed.keys()).find(|name| expected.get(*name) != observed.get(*name));
        if let Some(name) = name {
            let [expected, observed] = [&expected, &observed].map(|all| Fact::Layout(all.get(name).cloned()));
            return Some(tensor(model, name).mismatch(expected, observed));
        }
        let hooked = |snapshot: &Snapshot| Fact::Paths(snapshot.hooked.keys().cloned().collect());
        Topic::HookedModules.differs(hooked(earlier), hooked(now))
    })
}

/// The first tensor that rests elsewhere than it did, or has gained or lost a tie.
pub fn tie_or_tier_change(model: usize, earlier: &Observation, now: &Observation) -> Option<Mismatch> {
    let (expected, observed) =
        (layout(earlier.models.get(model)?, false), layout(now.models.get(model)?, false));
    expected.into_iter().find_map(|(name, was)| {
        let is = observed.get(name).filter(|is| (is.rest, &is.tied_to) != (was.rest, &was.tied_to))?;
        Some(tensor(model, name).mismatch(Fact::Layout(Some(was)), Fact::Layout(Some(is.clone()))))
    })
}

/// Unless it is `settled`, a model may load more at any time.
fn layout(snapshot: &Snapshot, settled: bool) -> BTreeMap<&str, Layout> {
    let mut first_names = FxHashMap::default();
    let mut placed = BTreeMap::new();
    for (name, seen) in &snapshot.tensors {
        let resident = seen.rest == wire::Rest::Resident;
        let first = seen
            .storage
            .filter(|_| resident)
            .map(|storage| *first_names.entry((seen.device, storage)).or_insert(name.as_str()));
        let loaded_on = seen.device.filter(|_| settled && !resident);
        let tied_to = first.filter(|first| first != name).map(str::to_owned);
        let (dtype, shape, requires_grad, rest) =
            (seen.dtype, seen.shape.clone(), seen.requires_grad, rest_of(seen));
        placed.insert(name.as_str(), Layout { dtype, shape, requires_grad, rest, loaded_on, tied_to });
    }
    placed
}
