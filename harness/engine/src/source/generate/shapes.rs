//! Shapes that take a certain tree and a run of steps, which chance alone would seldom bring together.

use offcheck_protocol::{Device, Feature, Kind, NodeStyle, Operation, Role, Tier};

use super::{
    Swarm, maps,
    steps::Sequence,
    tree::{free_path, insert, kind_at, push, real_modules},
};
use crate::{
    case::{Case, ModuleSpec, Op, Step, TensorSpec},
    oracle::exact::{Hooks, Named, Net, Node, accelerators_of},
    support::{dice::Dice, path},
};

/// Dispatches that are drawn in search of one that spreads a graph over devices.
const DRAWS: usize = 6;
const GRAPH_SHAPES: [Feature; 3] = [Feature::KeywordOnlyNode, Feature::MethodNode, Feature::GraphTwice];

impl Swarm<'_> {
    /// Whether this case goes for a shape.
    pub(super) fn aims_at(&self, feature: Feature) -> bool {
        let places = [Operation::Dispatch, Operation::Offload, Operation::Load];
        let chance = match feature {
            // For a backend that cannot place a model, this is the only layout with several devices.
            Feature::Scattered if !places.into_iter().any(|it| self.capabilities.allows(it)) => 60,
            Feature::Scattered | Feature::AbsentKey => 8,
            Feature::Tower => 25,
            Feature::EmptyParameterList => 3,
            _ => 6,
        };
        // These take many modules.
        let is_large = feature == Feature::Tower || GRAPH_SHAPES.contains(&feature);
        let chance = if self.small && is_large { chance / 3 } else { chance };
        self.capabilities.allows(feature) && Dice::new(self.seed).with(&feature.to_string()).percent(chance)
    }
}

/// Gives the tree what the shapes of this case need.
pub fn furnish(mut case: Case, swarm: &Swarm<'_>) -> Case {
    use Feature::*;
    type Addition = fn(&mut Case, &Swarm<'_>, &mut Dice);
    let additions: [(&[Feature], Addition); 6] = [
        (&GRAPH_SHAPES, |case, swarm, dice| {
            if case.modules.iter().all(|spec| spec.kind != Kind::Graph) {
                push(case, new_child(case, swarm, dice), Kind::Graph, swarm, dice);
            }
        }),
        (&[Scattered, PartElsewhere, ViewTie], |case, swarm, dice| {
            push(case, new_child(case, swarm, dice), Kind::Linear, swarm, dice)
        }),
        (&[Scattered], |case, swarm, dice| {
            let at = new_child(case, swarm, dice);
            let role = dice.one_of([Role::Buffer, Role::Buffer, Role::Parameter]);
            case.tensors.extend(dice.percent(70).then(|| TensorSpec { role, ..TensorSpec::new(at) }));
        }),
        (&[AbsentKey], |case, swarm, dice| {
            let at = new_child(case, swarm, dice);
            insert(case, ModuleSpec { none: true, ..ModuleSpec::new(at, Kind::Block) }, dice);
        }),
        (&[EmptyParameterList], |case, swarm, dice| {
            let at = new_child(case, swarm, dice);
            insert(case, ModuleSpec::new(at, Kind::ParameterList), dice);
        }),
        (&[EmptyDisk], |case, swarm, dice| {
            let at = new_child(case, swarm, dice);
            insert(case, ModuleSpec::new(at, Kind::Block), dice);
        }),
    ];
    let mut dice = Dice::new(swarm.seed).with("furnish");
    if swarm.aims_at(Feature::Tower) {
        case = swarm.grow(case, &[dice.clone().with("tower").roll()], super::towers::raise);
    }
    for (shapes, add) in additions {
        if shapes.iter().any(|shape| swarm.aims_at(*shape)) {
            case = swarm.grow(case, &[dice.roll()], add);
        }
    }
    case
}

/// A free path in a block, list or dict.
fn new_child(case: &Case, swarm: &Swarm<'_>, dice: &mut Dice) -> String {
    let holds = |at: &String| matches!(kind_at(case, at), Kind::Block | Kind::ModuleList | Kind::ModuleDict);
    let parent = dice.pick(real_modules(case).into_iter().filter(holds)).unwrap_or_default();
    free_path(case, &parent, swarm, dice)
}

impl Sequence<'_> {
    /// Takes the first steps of the shapes of this case. Returns whether they have placed the model.
    pub(super) fn open_with_shapes(&mut self) -> bool {
        let (swarm, dice) = (self.swarm, &mut Dice::new(self.swarm.seed).with("shapes"));
        for (at, _) in self.modules(|node| node.kind == Kind::Graph) {
            let styles =
                [(Feature::KeywordOnlyNode, NodeStyle::Keywords), (Feature::MethodNode, NodeStyle::Method)];
            if let Some((_, style)) = dice.pick(styles.into_iter().filter(|(it, _)| swarm.aims_at(*it))) {
                self.push(0, vec![Op::Retrace { module: at, style }], dice);
            }
        }
        if swarm.aims_at(Feature::Scattered) {
            self.scatter(dice);
        }
        if swarm.aims_at(Feature::ViewTie) {
            self.bind_view(dice);
        }
        if self.steps.iter().any(|step| !matches!(step.op, Op::Retrace { .. })) {
            self.add(dice, &[(3, Operation::InferMap), (2, Operation::Plan), (1, Operation::ReadState)]);
        }
        let plain = |sequence: &Self| matches!(sequence.world.nets[0].hooks, Hooks::None(_));
        if GRAPH_SHAPES.into_iter().any(|shape| swarm.aims_at(shape)) && plain(self) {
            self.align(dice);
        }
        if swarm.aims_at(Feature::PartElsewhere) && plain(self) {
            self.offload_parts(dice);
        }
        if swarm.aims_at(Feature::Tower) && plain(self) {
            self.run_tower(dice);
        }
        !plain(self)
    }

    fn modules(&self, fits: impl Fn(&Node) -> bool) -> Vec<(String, usize)> {
        let net = &self.world.nets[0];
        net.modules().into_iter().filter(|(_, id)| fits(&net.nodes[*id])).collect()
    }

    /// Moves some modules, parents first, and often the children of one that has tensors of its own.
    fn scatter(&mut self, dice: &mut Dice) {
        let devices: Vec<_> = maps::accelerators(self.swarm).into_iter().chain([Device::Cpu]).collect();
        let holders = self.modules(|node| node.has_tensors() && node.child_ids().next().is_some());
        let holder = dice.pick(holders).map(|(at, _)| at);
        for (module, _) in self.modules(|_| true) {
            let chance = if Some(path::split(&module).0) == holder.as_deref() { 65 } else { 30 };
            if let Some(&device) = dice.pick(&devices).filter(|_| dice.percent(chance)) {
                self.push(0, vec![Op::MoveModule { module, device }], dice);
            }
        }
    }

    fn bind_view(&mut self, dice: &mut Dice) {
        let net = &self.world.nets[0];
        let shaped = |named: Named<'_>| (named.path, net.cells[named.cell].value.shape.clone());
        let names: Vec<_> = net.names().into_iter().map(shaped).collect();
        for _ in 0..2 * DRAWS {
            let Some((tensor, shape)) = dice.pick(&names) else { return };
            let alike = names.iter().filter(|(other, its)| other != tensor && its == shape);
            let Some((of, _)) = dice.pick(alike) else { continue };
            let transposed = shape.len() == 2 && dice.percent(65);
            if self.push(0, vec![Op::BindView { tensor: tensor.clone(), of: of.clone(), transposed }], dice) {
                return;
            }
        }
    }

    /// Places the model so that a graph's functions get tensors from several devices, and perhaps again.
    fn align(&mut self, dice: &mut Dice) {
        let (start, count, owed) = (self.world.clone(), self.steps.len(), self.owes_fault);
        for _ in 0..DRAWS {
            (self.world, self.owes_fault) = (start.clone(), owed);
            self.steps.truncate(count);
            if self.swarm.capabilities.allows(Operation::Dispatch) && dice.percent(50) {
                let map = Some(maps::spread_map(&start.nets[0], self.swarm, dice));
                self.push(
                    0,
                    vec![Op::Dispatch { map, force: false, buffers: false, preload: Vec::new() }],
                    dice,
                );
            } else {
                self.add(dice, &[(8, Operation::Dispatch), (1, Operation::Offload)]);
            }
            if has_spread_graph(&self.world.nets[0]) {
                break;
            }
        }
        let Some(first) = self.steps.get(count).cloned() else { return };
        if self.swarm.aims_at(Feature::GraphTwice) {
            if dice.percent(40) {
                self.push(0, vec![Op::Forward {}], dice);
            }
            let mut again = Step { again: true, fault: None, ..first };
            // An alignment that remembers devices from the first time shows only under another map.
            let net = &self.world.nets[0];
            let anew = self.swarm.capabilities.allows(Feature::Redispatch) && dice.percent(50);
            if let Some(map) = again.op.map_mut().filter(|_| anew) {
                *map = maps::valid_map(net, self.swarm, dice);
                again.main = again.main.filter(|main| accelerators_of(map).contains(main));
            }
            self.push_step(again);
        }
        self.push(0, vec![Op::Forward {}], dice);
    }

    /// Offloads several parts one by one, each to a tier and for a device of its own.
    fn offload_parts(&mut self, dice: &mut Dice) {
        let devices: Vec<_> = maps::accelerators(self.swarm).into_iter().chain([Device::Cpu]).collect();
        let mut parts = self.modules(Node::is_callable);
        parts.retain(|(at, _)| !at.is_empty() && dice.percent(85));
        // The last parts first, since what is called after a part elsewhere must be offloaded too.
        parts.sort_by_key(|(at, id)| (path::depth(at), std::cmp::Reverse(*id)));
        for (module, _) in parts.into_iter().take(4) {
            let (to, device) = (dice.one_of([Tier::Cpu, Tier::Disk]), devices[dice.below(devices.len())]);
            let buffers = self.swarm.capabilities.allows(Feature::OffloadedBuffers) && dice.percent(30);
            self.push(0, vec![Op::Offload { module, to, device, buffers, preload: Vec::new() }], dice);
        }
        self.push(0, vec![Op::Forward {}], dice);
    }

    /// The step with keys for some of what is `None`, if this case goes for that.
    pub(super) fn with_absent_keys(&self, step: &Step, net: &Net) -> Option<Step> {
        let map = step.op.map().filter(|_| self.swarm.aims_at(Feature::AbsentKey) && !step.bad_map)?;
        let (mut step, mut dice) = (step.clone(), Dice::new(self.swarm.seed ^ self.steps.len() as u64));
        let allows = |feature| self.swarm.capabilities.allows(feature);
        for (key, is_tensor) in net.absent_names() {
            let overlaps = path::ancestors(&key).any(|above| map.contains_key(above));
            let fits =
                (!is_tensor || allows(Feature::TensorKey)) && (!overlaps || allows(Feature::OverlappingKeys));
            if fits && dice.percent(if is_tensor { 30 } else { 90 }) {
                step.op.map_mut()?.insert(key, *dice.pick(map.values())?);
            }
        }
        Some(step)
    }
}

fn has_spread_graph(net: &Net) -> bool {
    net.live().filter(|(_, node)| node.kind == Kind::Graph).any(|(id, graph)| {
        let below = net.ids_below(id).into_iter().map(|id| &net.nodes[id]);
        let mut devices = below.filter(|node| node.has_tensors()).map(|node| node.runs_on);
        devices.any(|device| device != graph.runs_on)
    })
}
