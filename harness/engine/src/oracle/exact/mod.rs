//! The exact oracle: what each step means, and what should be true after it.
//!
//! Each entry in the protocol's table of operations names a method of [`World`]. That method gets the
//! model's number and a reference to each key of the step, changes the world as the step should, and
//! returns its [`StepPlan`]. The invariants over state then cover the step.

mod absent;
mod build;
mod calls;
mod checkpoint;
pub mod cost;
mod devices;
mod features;
mod forward;
mod grow;
mod layout;
mod memory;
mod net;
mod placement;
mod prepare;
mod ranks;
mod structure;
mod surgery;

use std::path::{Path, PathBuf};

use offcheck_protocol::{
    Action, Answer, Device, DeviceMap, Feature, Operation, Property, Refusal, Tier, with_operations,
};

pub use build::{Located, Place, build};
pub use calls::TENSOR_MARK;
pub use checkpoint::Checkpoint;
pub use devices::budget_features;
pub use features::{SPECIAL_NAMES, largest_whole, map_features, placement_features, tree_features};
pub use forward::Pass;
pub use grow::wrapped_name;
pub use net::{CellId, Hooks, Named, Net, Node, NodeId, OpenScope, Rest, Slot, is_layer};
pub use placement::{ABSENT_DEVICE, accelerators_of, only_device, target_of};

use crate::{
    case::{Case, FaultKind, Op, Step, Tag, Tags},
    support::{dice::Dice, suggest::suggest},
};

/// Why a case or a step lies outside what any library promises.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid(pub String);

pub type Valid<T> = Result<T, Invalid>;

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::oracle::exact::Invalid(format!($($message)*)));
        }
    };
}
use ensure;

/// The state of a case between steps.
#[derive(Clone, Debug)]
pub struct World<'a> {
    case: &'a Case,
    /// Where the case keeps its files.
    folder: &'a Path,
    pub nets: Vec<Net>,
    txns: Vec<surgery::Txn>,
    /// The last map that the backend made, with the model and the edition that it is for.
    own_map: Option<(usize, usize, DeviceMap)>,
    saved: Option<checkpoint::Saved>,
    /// The number of steps so far, which names their folders, hooks and values.
    clock: usize,
    /// The main device that the step under way names.
    main: Option<Device>,
    /// Whether the library has changed or made a model.
    touched: bool,
}

/// How to take a step, and what should come of it.
#[derive(Clone, Debug)]
pub struct StepPlan {
    /// The model that the action goes to.
    pub model: usize,
    pub action: Action,
    pub expectation: Expectation,
    /// The answer, where only one is right.
    pub answer: Option<Answer>,
    pub pass: Option<Pass>,
    /// The logical tensor that the step writes, or would if it were not refused.
    pub written: Option<CellId>,
    /// A skeleton to build and a checkpoint to write before the action.
    pub load: Option<(Action, Checkpoint)>,
    pub tags: Tags,
}

/// Whether a backend must take a step. One that refuses must give one of the reasons.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expectation {
    Accept,
    Refuse(Vec<Refusal>),
    Either(Vec<Refusal>),
}

impl StepPlan {
    fn new(action: Action) -> Self {
        Self {
            model: 0,
            action,
            expectation: Expectation::Accept,
            answer: None,
            pass: None,
            written: None,
            load: None,
            tags: Tags::default(),
        }
    }

    fn answering(self, answer: Answer) -> Self {
        Self { answer: Some(answer), ..self }
    }

    /// Must be refused if any of the reasons holds.
    fn refused_if<const N: usize>(self, reasons: [(bool, Refusal); N]) -> Self {
        let reasons: Vec<_> =
            reasons.into_iter().filter_map(|(holds, reason)| holds.then_some(reason)).collect();
        if reasons.is_empty() { self } else { Self { expectation: Expectation::Refuse(reasons), ..self } }
    }

    /// Lets a backend take the step, where it would have had to refuse.
    fn leniently(self) -> Self {
        let Expectation::Refuse(reasons) = &self.expectation else { return self };
        Self { expectation: Expectation::Either(reasons.clone()), ..self }
    }

    fn with(mut self, present: bool, feature: Feature) -> Self {
        self.tags.add_if(present, feature);
        self
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.expectation, Expectation::Refuse(_))
    }
}

macro_rules! take {
    ($(
        $(#[$doc:meta])+ $name:ident $method:ident $properties:tt
        $(step { $($key:ident: $type:ty $(= $default:ident)? => $about:literal,)* })? $(action $action:tt)?
    )*) => {
        /// Calls the method that the table names for this step.
        fn take(&mut self, model: usize, op: &Op) -> Valid<StepPlan> {
            match op { $(Op::$name { $($($key,)*)? } => self.$method(model $($(, $key)*)?),)* }
        }
    };
}

impl<'a> World<'a> {
    pub fn new(case: &'a Case, folder: &'a Path) -> Located<Self> {
        ranks::check_case(case)?;
        Ok(Self {
            case,
            folder,
            nets: vec![build(case, 0)?],
            txns: Vec::new(),
            own_map: None,
            saved: None,
            clock: 0,
            main: None,
            touched: false,
        })
    }

    /// The tags of the case before its first step.
    pub fn initial_tags(&self) -> Tags {
        let mut tags = tree_features(&self.nets[0]);
        tags.extend(&self.case.tags_of_ranks());
        let on_device = self.case.device != Device::Cpu;
        tags.add_if(on_device, Feature::StartOnDevice);
        tags.add_if(on_device, Feature::Accelerator);
        tags.add_if(self.case.device > Device::Cuda(0) && on_device, Feature::SeveralDevices);
        tags.add_if(self.case.device > Device::Cuda(1) && on_device, Feature::ManyDevices);
        tags.add_if(self.case.reuse == offcheck_protocol::AddressReuse::Immediate, Feature::AddressReuse);
        tags.add_if(self.case.shared_folder, Feature::SharedFolder);
        tags.add_if(self.nets[0].has_tower(), Feature::Tower);
        tags.add_if(features::has_compiled(&self.nets[0]), Feature::WorkOnCompiled);
        tags
    }

    /// The state after a step, if the backend does as it should, and how to take that step.
    pub fn after(&self, step: &Step) -> Valid<(Self, StepPlan)> {
        ensure!(
            step.model < self.nets.len(),
            "there is no model {}: `copy` or `build` makes model 1",
            step.model
        );
        let (net, whole_map) = (&self.nets[step.model], step.op.map());
        let present = net.without_absent_keys(step);
        let step = present.as_ref().unwrap_or(step);
        self.check_state(step)?;
        self.check_intent(step)?;
        let later_main = names_later_main(step)?;
        let mut next = Self { main: step.main, ..self.unmoved() };
        let mut plan = next.take(step.model, &step.op)?;
        net.check_prepared(&step.op, &plan)?;
        if let Some(map) = whole_map.filter(|_| present.is_some()) {
            net.restore_absent_keys(map, &mut plan)?;
        }
        if step.again {
            net.mark_again(&next.nets[step.model], &mut plan)?;
        }
        next.touched |=
            ![Property::Untouched, Property::OnlyAsks].iter().any(|it| step.op.operation().is(*it));
        plan.model = if matches!(step.op, Op::Copy {} | Op::Build {}) { 1 } else { step.model };
        plan.tags.add(step.op.operation());
        plan.tags.extend(&features::state_features(net, step.op.operation()));
        plan.tags.add_if(later_main, Feature::LaterMain);
        let options = step.options.iter().flat_map(|(name, value)| Tag::of_option(name, value));
        options.for_each(|tag| plan.tags.add(tag));
        if plan.is_refused() {
            next = self.unmoved();
        }
        self.check_fault(step, &mut plan)?;
        self.check_ranks(step, &mut plan)?;
        Ok((next, plan))
    }

    /// The state after a step that changed nothing.
    pub fn unmoved(&self) -> Self {
        Self { clock: self.clock + 1, ..self.clone() }
    }

    /// Takes a map that the backend planned or inferred for use by a later step.
    pub fn adopt_map(&mut self, model: usize, map: DeviceMap) {
        self.own_map = Some((model, self.nets[model].edition, map));
    }

    with_operations!(take);

    /// A model in an unusual state takes only the steps whose meaning there is clear.
    fn check_state(&self, step: &Step) -> Valid<()> {
        use Property::*;
        let (net, op) = (&self.nets[step.model], step.op.operation());
        ensure!(net.scopes.is_empty() || op.is(InScope), "`{op}` cannot happen inside a scope");
        ensure!(!net.read_only || op.is(WhileReadOnly), "`{op}` is not defined on a read-only store");
        ensure!(!net.any_lost() || op.is(WhileLost), "`{op}` is not defined while a value is lost");
        ensure!(!net.converted || op.is(WhileConverted), "convert the model back before `{op}`");
        ensure!(
            !net.loosely_placed || op == Operation::Forward,
            "only `forward` is defined under a planned map with tensor keys"
        );
        // Some libraries keep their scopes in process-wide state.
        let other_scope =
            self.nets.iter().enumerate().any(|(other, net)| other != step.model && !net.scopes.is_empty());
        ensure!(!other_scope, "close the scopes of the other model first");
        Ok(())
    }

    /// A map that must be refused says so, or a typo would turn a case into a test of refusal.
    fn check_intent(&self, step: &Step) -> Valid<()> {
        let net = &self.nets[step.model];
        let fault = step.op.map().and_then(|map| net.map_faults(map).into_iter().next());
        let problem = match (fault, step.bad_map) {
            (None, false) | (Some(_), true) => return Ok(()),
            (None, true) => {
                return Err(Invalid("`bad_map` is set, but the step has no map with a fault".into()));
            }
            (Some((Feature::UnknownKey, key)), _) => {
                let modules = net.modules().into_iter().map(|(at, _)| at);
                let names = modules.chain(net.names().into_iter().map(|named| named.path));
                format!("there is no module or tensor `{key}`{}", suggest(&key, names))
            }
            (Some((Feature::IncompleteMap, name)), _) => format!("the map leaves out `{name}`"),
            (Some((_, key)), _) => format!("the device of `{key}` does not exist"),
        };
        Err(Invalid(format!("{problem} (to test that the backend refuses this map, set bad_map = true)")))
    }

    fn check_fault(&self, step: &Step, plan: &mut StepPlan) -> Valid<()> {
        let Some(fault) = step.fault else {
            ensure!(step.at.is_none(), "`at` needs a `fault`");
            return Ok(());
        };
        let op = step.op.operation();
        ensure!(plan.expectation == Expectation::Accept, "a fault needs a step that would otherwise work");
        ensure!(!op.is(Property::NoFault), "`{op}` is not a step that can take a fault");
        ensure!(
            fault != FaultKind::Forward || op == Operation::Forward,
            "only `forward` has a forward fault"
        );
        if fault == FaultKind::Kill {
            let net = &self.nets[0];
            let on_disk =
                |cell| net.slots_of(cell).iter().any(|slot| slot.rest == Rest::Offloaded(Tier::Disk));
            ensure!(
                self.nets.len() == 1 && plan.written.is_some_and(on_disk) && !net.has(Node::is_wrapper),
                "`kill` needs a write to a tensor on disk, in a case with one model and no wrapper"
            );
        }
        plan.tags.add(fault.feature());
        Ok(())
    }

    /// Randomness for the values of the current step.
    fn dice(&self) -> Dice {
        Dice::new(self.clock as u64).with("step")
    }

    /// The folder that holds every offload folder of the case.
    pub fn stores(&self) -> PathBuf {
        self.folder.join("offload")
    }

    fn offload_folder(&self) -> PathBuf {
        self.stores().join(if self.case.shared_folder { "shared".to_owned() } else { self.clock.to_string() })
    }

    fn checkpoint_folder(&self) -> PathBuf {
        self.folder.join(format!("checkpoint-{}", self.clock))
    }
}

/// Whether the step names another main device than the one that its map would have anyway.
fn names_later_main(step: &Step) -> Valid<bool> {
    let Some(main) = step.main else { return Ok(false) };
    let placing = step.op.map().filter(|_| step.op.operation().is(Property::Places));
    let accelerators = placing.map(accelerators_of).unwrap_or_default();
    ensure!(accelerators.contains(&main), "`main` is an accelerator in the `map` of a `dispatch` or `load`");
    Ok(accelerators.first() != Some(&main))
}

/// Checks a case without a backend, and returns what it contains.
pub fn survey(case: &Case) -> Located<Tags> {
    let mut world = World::new(case, Path::new(""))?;
    let mut tags = world.initial_tags();
    for (index, step) in case.steps.iter().enumerate() {
        let (next, plan) = world.after(step).map_err(|invalid| (Place("steps", index), invalid))?;
        tags.extend(&plan.tags);
        world = next;
    }
    Ok(tags)
}
