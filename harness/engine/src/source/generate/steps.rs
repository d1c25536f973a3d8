//! Sequences of steps. Each is proposed freely, and kept if the oracle and the capabilities allow it.

use std::path::Path;

use offcheck_protocol::{Clause, Device, Feature, Operation, Property, Role};
use strum::VariantArray;

use super::{Swarm, propose::Proposer};
use crate::{
    case::{Case, FaultKind, Op, Stance, Step},
    oracle::{
        exact::{Hooks, Net, World, accelerators_of},
        invariants::recovery_clause,
    },
    support::dice::Dice,
};

/// Proposals for one choice before it is given up.
const TRIES: usize = 8;
/// A case with a fault runs once for each of its points, so few cases get one.
const FAULTY_CASES: usize = 8;
/// How likely an operation is that has no weight of its own.
const DEFAULT_WEIGHT: usize = 3;
/// What is added to the weight of a small case's favourite operation.
const FAVOUR: usize = 80;

pub struct Sequence<'a> {
    pub world: World<'a>,
    pub swarm: &'a Swarm<'a>,
    pub steps: Vec<Step>,
    /// Whether a fault is still to be placed.
    pub owes_fault: bool,
    shared_folder: bool,
}

pub fn resolve(tree: &Case, swarm: &Swarm<'_>, choices: &[u64]) -> Vec<Step> {
    let Some(mut sequence) = Sequence::new(tree, swarm) else { return Vec::new() };
    let mut dice = Dice::new(swarm.seed).with("steps");
    sequence.owes_fault = dice.percent(FAULTY_CASES) && !swarm.small;
    if tree.placeholders.is_some() || (!sequence.open_with_shapes() && dice.percent(85)) {
        sequence.add(
            &mut dice,
            &[(6, Operation::Dispatch), (4, Operation::Offload), (3, Operation::Plan), (3, Operation::Load)],
        );
    }
    for choice in choices.iter().chain(sequence.steps.is_empty().then_some(&swarm.seed)) {
        let weights = sequence.weights();
        let mut dice = Dice::new(*choice);
        sequence.add(&mut dice, &weights);
        sequence.fill_scope(&mut dice);
    }
    while sequence.world.nets.iter().any(|net| !net.scopes.is_empty())
        && sequence.add(&mut dice, &[(1, Operation::ExitScope)])
    {}
    // Reading values back is the adapter's work, so the last word goes to a forward.
    if sequence.steps.last().is_some_and(|step| step.op != Op::Forward {}) {
        for model in 0..sequence.world.nets.len() {
            sequence.push(model, vec![Op::Forward {}], &mut dice);
        }
    }
    sequence.steps
}

pub fn hook_layout(tree: &Case, swarm: &Swarm<'_>, choice: u64) -> Vec<Step> {
    let (Some(mut sequence), mut dice) = (Sequence::new(tree, swarm), Dice::new(choice)) else {
        return Vec::new();
    };
    let hook = [(usize::from(swarm.wants(Operation::AddHook)), Operation::AddHook)];
    for weights in [&hook[..], &[(1, Operation::Dispatch), (1, Operation::Offload)], &hook] {
        sequence.add(&mut dice, weights);
    }
    sequence.steps
}

impl<'a> Sequence<'a> {
    fn new(tree: &'a Case, swarm: &'a Swarm<'a>) -> Option<Self> {
        Some(Self {
            world: World::new(tree, Path::new("")).ok()?,
            swarm,
            steps: Vec::new(),
            owes_fault: false,
            shared_folder: tree.shared_folder,
        })
    }

    /// A scope that was just opened tests little unless something happens in it.
    fn fill_scope(&mut self, dice: &mut Dice) {
        use Operation::*;
        if self.steps.last().is_some_and(|step| matches!(step.op.operation(), LoadModule | KeepLoaded)) {
            for _ in 0..dice.below(4) {
                self.add(dice, &[(4, Forward), (4, Update), (2, Commit), (1, LoadModule), (1, KeepLoaded)]);
            }
        }
    }

    /// How likely each operation is now. One that carries on what was begun is always switched on.
    fn weights(&self) -> Vec<(usize, Operation)> {
        use Operation::*;
        let nets = &self.world.nets;
        let plain = nets.iter().any(|net| matches!(net.hooks, Hooks::None(_)));
        let begun = usize::from((0..nets.len()).any(|model| self.world.transactions(model).next().is_some()));
        let scopes = usize::from(nets.iter().any(|net| !net.scopes.is_empty()));
        let offloaded = usize::from(nets.iter().any(|net| net.has(|node| node.has_offloaded())));
        let lonely = usize::from(self.shared_folder && nets.len() == 1);
        let user_hooks = usize::from(nets.iter().any(|net| net.has(|node| !node.hooks.is_empty())));
        let buffers = usize::from(
            nets.iter()
                .flat_map(Net::slots)
                .any(|(_, slot, _)| slot.role != Role::Parameter && slot.rest.is_offloaded()),
        );
        let placing = if plain { 10 } else { 1 };
        let always = [
            (4, Forward),
            (placing, Dispatch),
            (placing, Offload),
            (6 * begun + 6 * scopes * offloaded, Commit),
            (8 * begun, Rollback),
            (3 * begun, Edit),
            (4 * scopes, ExitScope),
            (6 * user_hooks * offloaded, Remove),
            (4 * buffers, ReadState),
            (2 * buffers, Save),
            // A shared folder tests nothing until a second model uses it.
            (20 * lonely * offloaded, Build),
            // These only open a case.
            (0, MoveModule),
            (0, BindView),
            (0, Retrace),
            (0, SetCalls),
        ];
        let mut swarmed = vec![
            (6, Remove),
            (2, Convert),
            (4, InferMap),
            (placing / 2, Plan),
            (3, CheckMap),
            (5, Checkout),
            (12, Commit),
            (3, Edit),
            (6, Rollback),
            (2, Validate),
            (2, UsableDevice),
            (2 + 2 * offloaded, IsOffloaded),
            (2, Protect),
            (2, Lose),
            (5, Update),
            (2 + 4 * begun, Replace),
            (3, AddTensor),
            (3, DeleteTensor),
            (2, SetNone),
            (3, AddModule),
            (2, DeleteModule),
            (5, LoadModule),
            (3, KeepLoaded),
            (4, AddHook),
            (3, RemoveHook),
            (3, Load),
            (2 + 6 * offloaded, ReadState),
            (4, Save),
            (2, Wrap),
            (3, Unwrap),
            (2, Copy),
            (2, Build),
        ];
        for operation in Operation::VARIANTS {
            if !always.iter().chain(&swarmed).any(|(_, listed)| listed == operation) {
                swarmed.push((DEFAULT_WEIGHT, *operation));
            }
        }
        // A backend with few operations needs all of them in every case.
        let offered = swarmed.iter().map(|it| it.1).filter(|it| self.swarm.capabilities.allows(*it));
        let few = offered.clone().count() <= 4;
        // Each small case favours one, so that none is rare.
        let favourite = Dice::new(self.swarm.seed).with("favourite").pick(offered);
        always
            .into_iter()
            .chain(swarmed.into_iter().filter(|(_, operation)| few || self.swarm.wants(*operation)))
            .map(|(weight, operation)| {
                // A small case has few steps, and gains more from a new operation. It ends with a forward anyway.
                let is_spent =
                    operation == Forward || self.steps.iter().any(|it| it.op.operation() == operation);
                match self.swarm.small && !is_spent {
                    true if Some(operation) == favourite => (3 * weight + FAVOUR, operation),
                    true => (3 * weight, operation),
                    false => (weight, operation),
                }
            })
            .collect()
    }

    pub fn add(&mut self, dice: &mut Dice, weights: &[(usize, Operation)]) -> bool {
        (0..TRIES).any(|_| {
            let offered =
                weights.iter().copied().filter(|(_, operation)| self.swarm.capabilities.allows(*operation));
            let (Some(operation), model) = (dice.weighted(offered), dice.below(self.world.nets.len())) else {
                return false;
            };
            let proposal = Proposer { world: &self.world, model, swarm: self.swarm, dice }.propose(operation);
            proposal.is_some_and(|ops| self.push(model, ops, dice))
        })
    }

    /// Takes the step as it is, if that is allowed.
    pub fn push_step(&mut self, step: Step) {
        if let Ok((next, plan)) = self.world.after(&step)
            && self.swarm.capabilities.invites(&plan.tags)
        {
            self.world = next;
            self.steps.push(step);
        }
    }

    /// Takes all of the steps or none, except that a last one which only follows up may be left off.
    pub fn push(&mut self, model: usize, ops: Vec<Op>, dice: &mut Dice) -> bool {
        let (mut world, mut steps, count) = (None::<World<'a>>, Vec::new(), ops.len());
        for op in ops {
            let mut step = Step { model, probe: dice.percent(80), ..op.into() };
            let now = world.as_ref().unwrap_or(&self.world);
            step.bad_map = step.op.map().is_some_and(|map| !now.nets[model].map_faults(map).is_empty());
            step.main = self.later_main(&step);
            step = self.with_absent_keys(&step, &now.nets[model]).unwrap_or(step);
            let allowed = |step: &Step| {
                now.after(step).ok().filter(|(_, plan)| self.swarm.capabilities.invites(&plan.tags))
            };
            step.fault = self
                .fault(&step, &now.nets[model], dice)
                .filter(|_| steps.iter().all(|step: &Step| step.fault.is_none()));
            let next = allowed(&step).or_else(|| step.fault.take().and_then(|_| allowed(&step)));
            match next {
                Some((next, _)) => world = Some(next),
                None if count > 1 && steps.len() == count - 1 => break,
                None => return false,
            }
            steps.push(step);
        }
        self.owes_fault &= steps.iter().all(|step| step.fault.is_none());
        self.steps.append(&mut steps);
        world.map(|world| self.world = world).is_some()
    }

    /// This has dice of its own, so that accepting the feature changes nothing else in a case.
    fn later_main(&self, step: &Step) -> Option<Device> {
        let map = step.op.map().filter(|_| step.op.operation().is(Property::Places) && !step.bad_map)?;
        let wanted = self.swarm.capabilities.allows(Feature::LaterMain)
            && Dice::new(self.swarm.seed).with("main").percent(50);
        accelerators_of(map).into_iter().nth(1).filter(|_| wanted)
    }

    fn fault(&self, step: &Step, net: &Net, dice: &mut Dice) -> Option<FaultKind> {
        use FaultKind::*;
        use Operation as Of;
        let (operation, capabilities) = (step.op.operation(), self.swarm.capabilities);
        let (chance, kinds): (_, &[_]) = match operation {
            Of::Commit | Of::Rollback | Of::Update if net.has_on_disk() => {
                (90, &[OutOfMemory, DiskFull, ShortWrite, Kill, Kill])
            }
            Of::Commit | Of::Rollback | Of::Update => (90, &[OutOfMemory]),
            Of::Forward => (45, &[OutOfMemory, Forward, Forward]),
            Of::Dispatch | Of::Offload | Of::Load => (12, &[OutOfMemory, DiskFull, ShortWrite]),
            Of::Copy
            | Of::Replace
            | Of::AddTensor
            | Of::AddModule
            | Of::DeleteTensor
            | Of::SetNone
            | Of::DeleteModule => (30, &[OutOfMemory, DiskFull]),
            Of::LoadModule => (50, &[OutOfMemory]),
            Of::Save => (30, &[DiskFull, ShortWrite]),
            _ => return None,
        };
        let own_clause = match operation {
            Of::Commit => Clause::CommitNoTrace,
            Of::Rollback => Clause::RollbackNoTrace,
            _ => recovery_clause(operation),
        };
        let judged = [recovery_clause(operation), own_clause]
            .iter()
            .any(|clause| capabilities.stance(*clause) != Stance::NotClaimed);
        // Writes are rare steps with few points, and the ones that faults matter most to.
        let due = self.owes_fault
            || (chance == 90 && dice.percent(20) && self.steps.iter().all(|step| step.fault.is_none()));
        dice.pick(kinds.iter().copied().filter(|kind| capabilities.allows(kind.feature())))
            .filter(|_| due && judged && dice.percent(chance))
    }
}
