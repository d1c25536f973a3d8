//! Proposals for each operation, made with an eye on the state but with no promise of being valid.

use offcheck_protocol::{DType, DeviceMap, Feature, Operation, Role, Tier, WrapperStyle};

use super::{Swarm, maps, tensors::any_tensor, tree::layer_kind};
use crate::{
    case::{Op, StoredTies},
    oracle::exact::{Hooks, Net, Node, Slot, World},
    support::{dice::Dice, path},
};

/// The further plans that a small case makes before the one that it uses.
const PLANS: usize = 7;

pub struct Proposer<'a> {
    pub world: &'a World<'a>,
    pub model: usize,
    pub swarm: &'a Swarm<'a>,
    pub dice: &'a mut Dice,
}

impl<'a> Proposer<'a> {
    fn net(&self) -> &'a Net {
        &self.world.nets[self.model]
    }

    fn tries(&mut self, feature: Feature, chance: usize) -> bool {
        self.swarm.tries(feature, chance, self.dice)
    }

    /// A module, and most often one that is offloaded, shared, tied or has more tensors than a layer does.
    fn module(&mut self, fits: impl Fn(&Node) -> bool) -> Option<String> {
        let net = self.net();
        let modules = net.modules();
        let weight = |id: usize| {
            let is_shared = modules.iter().filter(|(_, other)| *other == id).count() > 1;
            let node = &net.nodes[id];
            let is_odd = |(slot, cell): (&Slot, _)| {
                !matches!(&*slot.name, "weight" | "bias") || net.slots_of(cell).len() > 1
            };
            (1 + 2 * usize::from(is_shared || node.tensors().any(is_odd)))
                * (1 + usize::from(node.has_offloaded()))
        };
        let fitting = modules.iter().filter(|(_, id)| fits(&net.nodes[*id]));
        self.dice.weighted(fitting.map(|(at, id)| (weight(*id), at.clone())))
    }

    /// A tensor, and most often one that an earlier step, a tie or an unusual state makes delicate.
    fn tensor(&mut self, parameter: bool) -> Option<String> {
        let net = self.net();
        let begun = self.world.transactions(self.model);
        let busy: Vec<_> = begun.filter_map(|((at, _), _)| Some(net.find_tensor(net.root, at)?.2)).collect();
        let mut candidates = Vec::new();
        for (id, names) in net.aliases() {
            let delicate = busy.contains(&id) || net.cells[id].lost || net.cells[id].packed;
            let weight = match names.len() {
                _ if delicate => 20,
                1 => 1,
                _ => 4,
            };
            for named in names.into_iter().filter(|named| !parameter || named.slot.role == Role::Parameter) {
                let (offloaded, loaded) = (named.slot.rest.is_offloaded(), net.may_be_loaded(named.node, id));
                let boost = 1 + usize::from(offloaded) + 4 * usize::from(loaded);
                candidates.push((weight * boost, named.path));
            }
        }
        self.dice.weighted(candidates)
    }

    fn new_name(&mut self, parent: &str) -> String {
        path::join(parent, self.dice.one_of(["new", "added", "l1", "weight_scale"]))
    }

    pub fn propose(&mut self, operation: Operation) -> Option<Vec<Op>> {
        use Operation::*;
        let (net, swarm) = (self.net(), self.swarm);
        let op = match operation {
            Dispatch | Offload | Plan | InferMap | Load | Save => return self.propose_placement(operation),
            Checkout | Edit | Commit | Rollback | Protect | Lose | Replace => {
                return self.propose_surgery(operation);
            }
            Convert if swarm.capabilities.allows(Feature::ForwardWhileConverted) => {
                return Some(vec![Op::Convert {}, Op::Forward {}, Op::Convert {}]);
            }
            Convert => return Some(vec![Op::Convert {}, Op::Convert {}]),
            RemoveHook if net.live().all(|(_, node)| node.hooks.is_empty()) => {
                let module = self.module(Node::computes)?;
                let add = |before| Op::AddHook { module: module.clone(), before };
                return Some(vec![
                    add(self.tries(Feature::HookBefore, 50)),
                    add(!swarm.capabilities.allows(Feature::HookAfter)),
                    Op::RemoveHook { module },
                ]);
            }
            Unwrap if !net.has(Node::is_wrapper) => {
                return Some([self.propose(Wrap)?, vec![Op::Unwrap {}]].concat());
            }
            CheckMap => Op::CheckMap { map: maps::any_map(net, swarm, 70, self.dice) },
            UsableDevice => Op::UsableDevice { module: self.module(Node::has_tensors)? },
            IsOffloaded => Op::IsOffloaded { module: self.module(Node::has_tensors)? },
            AddTensor => {
                let owner = self.module(|node| !node.is_wrapper())?;
                Op::AddTensor { tensor: any_tensor(self.new_name(&owner), swarm, self.dice) }
            }
            AddModule => {
                let parent = self.module(|node| !node.is_layer())?;
                let module = self.new_name(&parent) + self.dice.one_of(["", ".inner"]);
                Op::AddModule { module, kind: layer_kind(swarm, self.dice) }
            }
            LoadModule => Op::LoadModule {
                module: self.module(Node::has_offloaded).or_else(|| self.module(Node::has_tensors))?,
            },
            ExitScope => Op::ExitScope { error: self.tries(Feature::ErrorInScope, 60) },
            AddHook => Op::AddHook {
                module: self.module(Node::computes)?,
                before: self.tries(Feature::HookBefore, 60),
            },
            RemoveHook => Op::RemoveHook { module: self.module(|node| !node.hooks.is_empty())? },
            Wrap => {
                let module =
                    if self.dice.percent(40) { String::new() } else { self.module(Node::is_callable)? };
                let styles = [WrapperStyle::DataParallel, WrapperStyle::DataParallel, WrapperStyle::Compiled];
                Op::Wrap { module, style: self.dice.one_of(styles) }
            }
            _ => self.propose_plain(operation)?,
        };
        Some(vec![op])
    }

    /// A step on any tensor or module, with its other keys at their defaults.
    fn propose_plain(&mut self, operation: Operation) -> Option<Op> {
        let mut op = Op::blank(operation);
        if let Some(tensor) = op.text_mut(&["tensor"]) {
            *tensor = self.tensor(false)?;
        } else if let Some(module) = op.text_mut(&["module"]) {
            *module = self.module(|_| true)?;
        }
        Some(op)
    }

    fn propose_placement(&mut self, operation: Operation) -> Option<Vec<Op>> {
        let (net, swarm) = (self.net(), self.swarm);
        // Few trees have buffers, so those that do are not left to the swarm as well.
        let has_buffers = net.slots().any(|(_, slot, _)| slot.role != Role::Parameter);
        let buffers = if has_buffers {
            swarm.capabilities.allows(Feature::OffloadedBuffers) && self.dice.percent(50)
        } else {
            self.tries(Feature::OffloadedBuffers, 70)
        };
        let preload = maps::classes(net, Feature::AncestorHook, swarm, self.dice);
        let by_own_map = Op::Dispatch { map: None, force: false, buffers, preload: Vec::new() };
        let ops = match operation {
            Operation::Dispatch => {
                let map = maps::any_map(net, swarm, 12, self.dice);
                let force =
                    crate::oracle::exact::only_device(&map).is_some() && self.tries(Feature::ForcedHooks, 50);
                vec![Op::Dispatch { map: Some(map), force, buffers, preload }]
            }
            Operation::Offload => {
                let (module, device) = match net.hooks {
                    Hooks::None(here) if self.tries(Feature::PartialOffload, 50) => {
                        (self.module(Node::is_callable)?, here)
                    }
                    Hooks::Partial(here) => (self.module(Node::is_callable)?, here),
                    _ => (String::new(), maps::any_device(swarm, self.dice)),
                };
                let to = self.dice.one_of([Tier::Cpu, Tier::Disk]);
                vec![Op::Offload { module, to, device, buffers, preload }]
            }
            Operation::Plan => {
                let no_split = maps::classes(net, Feature::NoSplit, swarm, self.dice);
                let mut budgets = maps::budgets(net, swarm, self.dice);
                if self.tries(Feature::DefaultBudgets, 20) {
                    budgets.clear();
                }
                let dtype =
                    self.tries(Feature::PlannedCast, 45).then(|| self.dice.one_of([DType::F16, DType::Bf16]));
                // A planner's bugs lie in narrow ranges of budgets, and a small tree is quick to plan again.
                let mut all = maps::sweep(net, swarm, if swarm.small { PLANS } else { 0 }, self.dice);
                all.push(budgets);
                // The last is the one that is used.
                let last = all.len() - 1;
                all.swap(if self.dice.percent(60) { self.dice.below(last + 1) } else { last }, last);
                let plan = |budgets| Op::Plan { budgets, no_split: no_split.clone(), dtype };
                let mut ops: Vec<_> = all.into_iter().map(plan).collect();
                ops.push(if self.dice.percent(40) {
                    self.load(None, false, buffers, Vec::new())
                } else {
                    by_own_map
                });
                ops
            }
            Operation::InferMap if self.dice.percent(30) => vec![Op::InferMap {}, by_own_map],
            Operation::InferMap => vec![Op::InferMap {}],
            Operation::Save if self.tries(Feature::Reload, 70) => {
                let map = maps::valid_map(net, swarm, self.dice);
                vec![
                    Op::Save { sharded: self.dice.percent(30) },
                    self.load(Some(map), true, buffers, preload),
                ]
            }
            Operation::Save => vec![Op::Save { sharded: self.tries(Feature::Sharded, 50) }],
            _ => {
                let map = maps::valid_map(net, swarm, self.dice);
                vec![self.load(Some(map), false, buffers, preload)]
            }
        };
        Some(ops)
    }

    fn load(&mut self, map: Option<DeviceMap>, saved: bool, buffers: bool, preload: Vec<String>) -> Op {
        let own = self.net().dtype;
        let mut other = |feature, chance| {
            let dtype = self.dice.pick(
                [DType::F32, DType::F16, DType::Bf16, DType::F64].into_iter().filter(|dtype| *dtype != own),
            );
            dtype.filter(|_| !saved && self.tries(feature, chance))
        };
        let dtype = other(Feature::Cast, 50);
        let stored = other(if dtype.is_some() { Feature::Cast } else { Feature::ForeignDtype }, 40);
        let names = [(Feature::TieStoredOnce, StoredTies::First), (Feature::TieStoredLate, StoredTies::Last)];
        let ties = self.swarm.vary(StoredTies::All, if saved { 0 } else { 80 }, self.dice, names);
        let (sharded, extra_key) =
            (!saved && self.tries(Feature::Sharded, 60), !saved && self.tries(Feature::ExtraKey, 50));
        Op::Load { map, buffers, preload, dtype, saved, stored, sharded, ties, extra_key }
    }

    /// A step of a transaction, after whatever it needs to have happened first.
    fn propose_surgery(&mut self, operation: Operation) -> Option<Vec<Op>> {
        let begun =
            self.world.transactions(self.model).filter(|(_, open)| *open || operation != Operation::Commit);
        let begun =
            self.dice.pick(begun).filter(|_| operation != Operation::Checkout && self.dice.percent(85));
        let ((tensor, txn), open) = match begun {
            Some((key, open)) => (key.clone(), open),
            None => ((self.tensor(true)?, self.world.transactions(self.model).count()), true),
        };
        let mut ops = Vec::from_iter(begun.is_none().then(|| Op::Checkout { tensor: tensor.clone(), txn }));
        let (edit, rollback) =
            (Op::Edit { tensor: tensor.clone(), txn }, Op::Rollback { tensor: tensor.clone(), txn });
        let commit = |edited, dtype, shape| Op::Commit { tensor: tensor.clone(), txn, edited, dtype, shape };
        let accident = match operation {
            Operation::Protect => Some(Op::Protect {}),
            Operation::Lose => Some(Op::Lose { tensor: tensor.clone() }),
            Operation::Replace => Some(Op::Replace { tensor: tensor.clone() }),
            _ => None,
        };
        match (operation, self.dice.below(10)) {
            (_, roll) if accident.is_some() => {
                ops.retain(|_| roll < 7 && self.swarm.capabilities.allows(Operation::Checkout));
                let consequence = if roll >= 7 {
                    Op::Validate {}
                } else if open {
                    commit(false, None, None)
                } else {
                    rollback
                };
                ops.extend(accident.into_iter().chain([consequence]));
            }
            (Operation::Edit, _) => ops.push(edit),
            (Operation::Rollback, 0 | 1) if open && self.swarm.capabilities.allows(Operation::Update) => {
                ops.extend([commit(false, None, None), Op::Update { tensor: tensor.clone() }, rollback])
            }
            (Operation::Rollback, 0..8) if open => ops.extend([commit(false, None, None), rollback]),
            (Operation::Rollback, _) => ops.push(rollback),
            (Operation::Commit, 0 | 1) => ops.extend(
                [edit.clone(), commit(true, None, None), edit].into_iter().take(2 + self.dice.below(2)),
            ),
            (Operation::Commit, 2 | 3) => {
                ops.push(commit(false, Some(self.dice.one_of([DType::F64, DType::F16, DType::Bf16])), None))
            }
            (Operation::Commit, 4) => ops.push(commit(
                false,
                Some(self.dice.one_of([DType::Int64, DType::Int8, DType::Bool])),
                None,
            )),
            (Operation::Commit, 5) => ops.push(commit(false, None, Some(self.wrong_shape(&tensor)?))),
            (Operation::Commit, _) => ops.push(commit(false, None, None)),
            _ => {}
        }
        Some(ops)
    }

    /// Mostly a shape that a careless write would accept, by broadcasting or by its size.
    fn wrong_shape(&mut self, tensor: &str) -> Option<Vec<usize>> {
        let net = self.net();
        let shape = &net.cells[net.find_tensor(net.root, tensor)?.2].value.shape;
        let candidates = [vec![1], vec![shape.iter().product()], [&[1], &shape[..]].concat(), vec![3, 5]];
        self.dice.pick(candidates.into_iter().filter(|candidate| candidate != shape))
    }
}
