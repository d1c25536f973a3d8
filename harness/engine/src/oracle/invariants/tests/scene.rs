//! The last step of a case as a perfect backend would report it, and ways to spoil that report.

use std::{collections::BTreeMap, path::Path, rc::Rc};

use offcheck_protocol::{
    self as wire, Action, Answer, Call, Container, Device, Memory, Operation, Outcome, Refusal, Seen,
    Snapshot, Status, Target, Tier, Usage, Value,
};

use crate::{
    Case,
    oracle::{
        exact::{Expectation, Named, Net, OpenScope, Rest, StepPlan, World},
        invariants::{Ending, Observation, StateDiff, StepRecord, Verdicts, judge},
    },
};

pub struct Scene {
    pub before: World<'static>,
    pub taken: World<'static>,
    pub outcome: Outcome,
    pub earlier: Observation,
    pub now: Observation,
    plan: StepPlan,
    operation: Operation,
    retry: bool,
}

impl Scene {
    pub fn parse(tree: &str, steps: &[&str]) -> Self {
        Self::of(format!("format = 1\n{tree}\nsteps = [{}]", steps.join(",")).parse().unwrap())
    }

    pub fn of(case: Case) -> Self {
        let case = &*Box::leak(Box::new(case));
        let (last, others) = case.steps.split_last().unwrap();
        let before = others
            .iter()
            .fold(World::new(case, Path::new("")).unwrap(), |world, step| world.after(step).unwrap().0);
        let (taken, plan) = before.after(last).unwrap();
        let (net, mut now) = (&taken.nets[plan.model.min(taken.nets.len() - 1)], observation(&taken));
        if matches!(plan.action, Action::Save { .. }) && !plan.is_refused() {
            now.saved = Some(Ok(net
                .persistent()
                .map(|(cell, names)| (names[0].path.clone(), net.cells[cell].value.clone()))
                .collect()));
        }
        let (outcome, earlier) = (outcome(net, &plan), observation(&before));
        Self { before, taken, outcome, earlier, now, plan, operation: last.op.operation(), retry: false }
    }

    pub fn judge(&self) -> Verdicts {
        let Self { before, outcome, earlier, now, plan, operation, retry, .. } = self;
        let ending = Ending::of(plan, outcome);
        let after = if ending == Ending::Taken { &self.taken } else { before };
        judge(&StepRecord {
            operation: *operation,
            plan,
            outcome,
            ending,
            retry: *retry,
            before,
            after,
            earlier,
            now,
            diff: StateDiff::between(after, now),
        })
    }

    pub fn seen(&mut self, name: &str) -> &mut Seen {
        Rc::make_mut(&mut self.now.models)[0].tensors.get_mut(name).unwrap()
    }

    pub fn spoil(&mut self, name: &str) {
        flip(self.seen(name).value.as_mut().unwrap());
    }

    pub fn keep_old(&mut self, name: &str) {
        self.seen(name).value = self.earlier.models[0].tensors[name].value.clone();
    }

    pub fn hook(&mut self, module: &str) {
        Rc::make_mut(&mut self.now.models)[0].hooked.insert(module.into(), "a hook".into());
    }

    pub fn output(&mut self) -> (&mut Value, &mut Option<Container>) {
        let Some(Answer::Output { value, container }) = &mut self.outcome.answer else {
            panic!("no forward")
        };
        (value, container)
    }

    pub fn saved(&mut self) -> &mut BTreeMap<String, Value> {
        self.now.saved.as_mut().unwrap().as_mut().unwrap()
    }

    pub fn save_as(&mut self, name: &str, also: &str) {
        let value = self.saved()[name].clone();
        self.saved().insert(also.into(), value);
    }

    pub fn device(&mut self) -> &mut Usage {
        &mut self.now.memory.as_mut().unwrap().devices[0]
    }

    pub fn raise(&mut self, refusal: Option<Refusal>) {
        self.outcome.status = raised(refusal);
    }

    /// Makes the step fail cleanly after a fault.
    pub fn fault(&mut self) {
        self.raise(None);
        (self.outcome.fired, self.now) = (true, self.earlier.clone());
    }

    pub fn fault_leaving(&mut self, damage: fn(&mut Self)) {
        self.fault();
        damage(self);
    }

    pub fn fail_again(&mut self) {
        self.raise(None);
        self.retry = true;
    }
}

/// Changes the lowest bit of the last element, which is the least that can be wrong.
pub fn flip(value: &mut Value) {
    let mut bytes = value.bytes.to_vec();
    let last = bytes.len() - value.dtype.size();
    bytes[last] ^= 1;
    value.bytes = bytes.into();
}

fn raised(refusal: Option<Refusal>) -> Status {
    Status::Raised { error: "Error".into(), message: "no".into(), origin: None, refusal }
}

fn outcome(net: &Net, plan: &StepPlan) -> Outcome {
    let mut outcome = Outcome::default();
    outcome.answer.clone_from(&plan.answer);
    if let Expectation::Refuse(reasons) = &plan.expectation {
        outcome.status = raised(Some(reasons[0]));
    }
    if let Some(pass) = &plan.pass {
        outcome.answer = Some(Answer::Output { value: pass.output.clone(), container: Some(pass.container) });
        let call = |(module, container): &(usize, Container)| Call {
            module: *module,
            device: net.nodes[*module].runs_on,
            container: Some(*container),
        };
        (outcome.trace.calls, outcome.trace.hooks) =
            (pass.calls.iter().map(call).collect(), pass.hooks.clone());
    }
    let whole = |target| Some(Answer::Map([(String::new(), target)].into()));
    match &plan.action {
        Action::Plan { budgets, .. } => {
            let (bytes, (first, budget)): (u64, _) = (
                net.aliases().keys().map(|cell| net.cells[*cell].bytes()).sum(),
                budgets.first_key_value().unwrap_or((&Device::Cpu, &u64::MAX)),
            );
            outcome.answer = whole(if bytes <= *budget { Target::Device(*first) } else { Target::Disk });
        }
        Action::InferMap => {
            let names = net.names();
            outcome.answer = match names.first() {
                Some(first) if names.iter().all(|named| named.slot.rest == first.slot.rest) => {
                    whole(target(first.slot.rest))
                }
                _ => Some(Answer::Map(
                    names.into_iter().map(|named| (named.path, target(named.slot.rest))).collect(),
                )),
            };
        }
        _ => {}
    }
    outcome
}

fn target(rest: Rest) -> Target {
    match rest {
        Rest::Resident(device) => Target::Device(device),
        Rest::Offloaded(Tier::Cpu) => Target::CPU,
        Rest::Offloaded(Tier::Disk) => Target::Disk,
    }
}

fn observation(world: &World<'_>) -> Observation {
    let snapshot = |(model, net): (usize, &Net)| {
        let mut snapshot = Snapshot::default();
        snapshot
            .tensors
            .extend(net.names().iter().map(|named| (named.path.clone(), seen(model, net, named))));
        snapshot
    };
    let usage = |device| Usage { live: world.held(device).per_tensor, peak: world.held(device).per_tensor };
    let memory =
        Memory { devices: (0..4).map(Device::Cuda).map(usage).collect(), host: Some(usage(Device::Cpu)) };
    let slots = world
        .nets
        .iter()
        .flat_map(|net| net.slots().map(|(_, slot, cell)| (slot.rest, net.cells[cell].bytes())));
    let disk = slots.filter(|(rest, _)| *rest == Rest::Offloaded(Tier::Disk)).map(|(_, bytes)| bytes).sum();
    Observation {
        models: Rc::new(world.nets.iter().enumerate().map(snapshot).collect()),
        values: true,
        memory: Some(memory),
        disk,
        ..Observation::default()
    }
}

fn seen(model: usize, net: &Net, named: &Named<'_>) -> Seen {
    let (cell, open) = (&net.cells[named.cell], net.scopes.contains(&OpenScope::Load(named.node)));
    let (rest, device) = match named.slot.rest {
        Rest::Resident(device) => (wire::Rest::Resident, Some(device)),
        Rest::Offloaded(tier) => (
            if tier == Tier::Cpu { wire::Rest::Cpu } else { wire::Rest::Disk },
            open.then_some(net.nodes[named.node].runs_on),
        ),
    };
    let mut seen = Seen::default();
    (seen.role, seen.device, seen.rest) = (named.slot.role, device, rest);
    (seen.dtype, seen.shape) = (cell.value.dtype, cell.value.shape.clone());
    seen.requires_grad = cell.requires_grad;
    seen.storage = device.map(|_| (model * 10_000 + named.cell) as u64);
    seen.value = Some(cell.value.clone());
    seen.loaded = (open && rest != wire::Rest::Resident).then(|| cell.value.clone());
    seen
}
