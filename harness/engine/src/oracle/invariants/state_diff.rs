//! The differences between the expected state and a snapshot, found once for all invariants.

use std::collections::{BTreeMap, HashMap};

use offcheck_protocol::{
    Device, Role, Seen, Snapshot, Tier, {self as wire},
};

use super::{Mismatch, Observation};
use crate::{
    oracle::exact::{CellId, Named, Net, OpenScope, Rest, World},
    support::values::type_of,
};

/// The result of comparing one aspect of many tensors.
#[derive(Clone, Debug, Default)]
pub struct Check {
    /// Whether there was anything to compare.
    pub made: bool,
    pub mismatch: Option<Mismatch>,
}

impl Check {
    fn expect(&mut self, holds: bool, mismatch: impl FnOnce() -> Mismatch) {
        self.made = true;
        if !holds && self.mismatch.is_none() {
            self.mismatch = Some(mismatch());
        }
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
        let mut owners = HashMap::new();
        for (model, (net, snapshot)) in world.nets.iter().zip(&observation.models).enumerate() {
            let names = net.names();
            diff.compare_names(model, &names, snapshot);
            let mut storages = HashMap::new();
            for (named, seen) in
                names.iter().filter_map(|named| Some((named, snapshot.tensors.get(&named.path)?)))
            {
                let subject = || subject(model, &named.path);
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
                    let mismatch = || {
                        Mismatch::new(
                            subject(),
                            format!("the storage of {}", first.path),
                            "a storage of its own",
                        )
                    };
                    diff.ties.of(named.slot.role).expect(shared == storage, mismatch);
                }
                let owner = owners
                    .entry((device, storage))
                    .or_insert_with(|| (model, named.cell, named.path.clone()));
                let mismatch = || {
                    Mismatch::new(
                        subject(),
                        "a storage of its own",
                        format!("that of {}", self::subject(owner.0, &owner.2)),
                    )
                };
                if (owner.0, owner.1) != (model, named.cell) {
                    diff.separate.expect(false, mismatch);
                }
            }
        }
        diff
    }

    pub fn first_value(&self) -> Option<Mismatch> {
        self.values.first().map(|wrong| wrong.mismatch.clone())
    }

    fn compare_names(&mut self, model: usize, names: &[Named<'_>], snapshot: &Snapshot) {
        for named in names {
            let role = snapshot.tensors.get(&named.path).map(|seen| seen.role);
            let observed = || role.map_or("no such tensor".to_owned(), |role| format!("a {role}"));
            let mismatch =
                || Mismatch::new(subject(model, &named.path), format!("a {}", named.slot.role), observed());
            self.names.expect(role == Some(named.slot.role), mismatch);
        }
        if snapshot.tensors.len() > names.len() {
            let expected: std::collections::HashSet<_> = names.iter().map(|named| &named.path).collect();
            for (extra, seen) in snapshot.tensors.iter().filter(|(name, _)| !expected.contains(name)) {
                self.names.expect(false, || {
                    Mismatch::new(subject(model, extra), "no such tensor", format!("a {}", seen.role))
                });
            }
        }
    }

    fn compare_contents(&mut self, model: usize, net: &Net, named: &Named<'_>, seen: &Seen, values: bool) {
        let (cell, subject) = (&net.cells[named.cell], || subject(model, &named.path));
        let wire::Value { dtype, shape, .. } = &cell.value;
        self.metadata.expect((seen.dtype, &seen.shape) == (*dtype, shape), || {
            Mismatch::new(subject(), type_of(*dtype, shape), type_of(seen.dtype, &seen.shape))
        });
        if named.slot.role == Role::Parameter {
            let flag = |flag| format!("requires_grad={flag}");
            let mismatch = || Mismatch::new(subject(), flag(cell.requires_grad), flag(seen.requires_grad));
            self.requires_grad.expect(seen.requires_grad == cell.requires_grad, mismatch);
        }
        // Whether such a tensor can be had at all is for the forward to show.
        if !values || cell.lost || (net.loosely_placed && seen.value.is_none()) {
            return;
        }
        if seen.value.as_ref() != Some(&cell.value) {
            let unreadable = || {
                Mismatch::new(
                    subject(),
                    "a value",
                    seen.error.as_deref().unwrap_or("a meta tensor with no value behind it"),
                )
            };
            let mismatch =
                seen.value.as_ref().and_then(|value| Mismatch::of_values(subject(), &cell.value, value));
            let observed = seen.value.clone();
            self.values.push(WrongValue {
                model,
                cell: named.cell,
                observed,
                mismatch: mismatch.unwrap_or_else(unreadable),
            });
        }
        if let (Some(loaded), false) = (&seen.loaded, net.scopes.is_empty()) {
            self.loaded.made = true;
            let mismatch =
                || Mismatch::of_values(format!("the loaded copy of {}", subject()), &cell.value, loaded);
            self.loaded.mismatch = self.loaded.mismatch.take().or_else(mismatch);
        }
    }

    fn compare_place(&mut self, net: &Net, named: &Named<'_>, seen: &Seen, subject: &dyn Fn() -> String) {
        let (role, expected) = (named.slot.role, named.slot.rest);
        let in_slot = || {
            seen.device.map_or("a meta placeholder".to_owned(), |device| format!("a real tensor on {device}"))
        };
        if !net.cells[named.cell].lost {
            let observed = rest_of(seen);
            self.rest.of(role).expect(observed == Some(expected), || {
                Mismatch::new(subject(), expected, describe(observed))
            });
        }
        if !expected.is_offloaded() {
            return;
        }
        if net.scopes.contains(&OpenScope::Load(named.node)) {
            let device = net.nodes[named.node].runs_on;
            self.in_scope.expect(seen.device == Some(device), || {
                Mismatch::new(subject(), format!("loaded on {device}"), in_slot())
            });
        } else if !net.may_be_loaded(named.node, named.cell) {
            self.meta
                .of(role)
                .expect(seen.device.is_none(), || Mismatch::new(subject(), "a meta placeholder", in_slot()));
        }
    }
}

fn subject(model: usize, path: &str) -> String {
    if model == 0 { path.to_owned() } else { format!("{path} of model {model}") }
}

pub fn rest_of(seen: &Seen) -> Option<Rest> {
    match seen.rest {
        wire::Rest::Resident => seen.device.map(Rest::Resident),
        wire::Rest::Cpu => Some(Rest::Offloaded(Tier::Cpu)),
        wire::Rest::Disk => Some(Rest::Offloaded(Tier::Disk)),
        wire::Rest::Nowhere => None,
    }
}

pub fn describe(rest: Option<Rest>) -> String {
    rest.map_or("meta, with no value behind it".to_owned(), |rest| rest.to_string())
}

/// The first difference in layout between two observations. It compares a backend with itself,
/// so it is fair to one that lays tensors out in a way of its own.
pub fn layout_change(world: &World<'_>, earlier: &Observation, now: &Observation) -> Option<Mismatch> {
    if earlier.models.len() != now.models.len() {
        return Some(Mismatch::new("the number of models", earlier.models.len(), now.models.len()));
    }
    let mut models = world.nets.iter().zip(earlier.models.iter().zip(&now.models)).enumerate();
    models.find_map(|(model, (net, (earlier, now)))| {
        let settled = !net.scopes.contains(&OpenScope::Keep);
        let (expected, observed) = (layout(earlier, settled), layout(now, settled));
        let name =
            expected.keys().chain(observed.keys()).find(|name| expected.get(*name) != observed.get(*name));
        if let Some(name) = name {
            let show =
                |place: Option<&Placed<'_>>| place.map_or("no such tensor".to_owned(), Placed::to_string);
            return Some(Mismatch::new(
                subject(model, name),
                show(expected.get(name)),
                show(observed.get(name)),
            ));
        }
        let hooked = |snapshot: &Snapshot| format!("{:?}", snapshot.hooked.keys().collect::<Vec<_>>());
        (!earlier.hooked.keys().eq(now.hooked.keys()))
            .then(|| Mismatch::new("the hooked modules", hooked(earlier), hooked(now)))
    })
}

#[derive(PartialEq)]
struct Placed<'a> {
    kind: (wire::DType, &'a [usize], bool),
    rest: Option<Rest>,
    loaded_on: Option<Device>,
    tied_to: Option<&'a str>,
}

impl std::fmt::Display for Placed<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (dtype, shape, requires_grad) = self.kind;
        write!(
            f,
            "{}{}, {}",
            if requires_grad { "trainable " } else { "" },
            type_of(dtype, shape),
            describe(self.rest)
        )?;
        self.loaded_on.iter().try_for_each(|device| write!(f, ", loaded on {device}"))?;
        self.tied_to.iter().try_for_each(|other| write!(f, ", tied to {other}"))
    }
}

/// Unless it is `settled`, a model may load more at any time.
fn layout(snapshot: &Snapshot, settled: bool) -> BTreeMap<&str, Placed<'_>> {
    let mut first_names = HashMap::new();
    let mut placed = BTreeMap::new();
    for (name, seen) in &snapshot.tensors {
        let resident = seen.rest == wire::Rest::Resident;
        let first = seen
            .storage
            .filter(|_| resident)
            .map(|storage| *first_names.entry((seen.device, storage)).or_insert(name.as_str()));
        let kind = (seen.dtype, seen.shape.as_slice(), seen.requires_grad);
        let loaded_on = seen.device.filter(|_| settled && !resident);
        placed.insert(
            name.as_str(),
            Placed { kind, rest: rest_of(seen), loaded_on, tied_to: first.filter(|first| first != name) },
        );
    }
    placed
}
