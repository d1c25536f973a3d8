//! The case of a real model: which one, how it is offloaded, and the steps that it and its twin take.

mod told;
pub mod traits;
pub mod words;

use std::sync::Arc;

use offcheck_protocol::{
    AddressReuse, Chosen, Device, DeviceMap, Feature, Target,
    real::{Cure, Layout, Model, Outline},
};
use serde::{Deserialize, Serialize};

use super::{Case, FaultKind, Tag, Tags, is_default};
use crate::support::path;

pub const FORWARD: &str = "forward";
pub const SURGERY: &str = "surgery";
/// What reports call step 0.
pub const LOADING: &str = "loading";
/// The one step of a program that is no suite of tests.
pub const PROGRAM: &str = "program";
/// The way in which a program's own placement is left as it is.
pub const AS_WRITTEN: &str = "own";
pub const REMOVE: &str = "remove";
/// The step that makes a model plain, and then offloads it as before.
pub const AGAIN: &str = "remove offload_again";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RealCase {
    /// A file has these two at the top, as it has for a tree.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ranks: Option<usize>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reuse: AddressReuse,
    /// Whether `reuse` is only for what an edit or a program frees.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reuse_only_in_edits: bool,
    pub layout: Layout,
    /// The function that the step `surgery` calls.
    pub surgery: Option<String>,
    #[serde(default)]
    pub steps: Vec<String>,
    /// Those of the adapter, for every step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Chosen,
    /// What goes wrong in the last step, and at which of its points.
    pub fault: Option<FaultKind>,
    pub at: Option<u64>,
    pub model: Model,
    #[serde(skip)]
    pub context: Context,
}

/// What is known about a case from making it or running it. No file holds it.
#[derive(Clone, Debug, Default)]
pub struct Context {
    /// The model that the layout was made for.
    pub outline: Option<Arc<Outline>>,
    /// The layout's name in the report.
    pub column: Option<String>,
    /// The map that a planner has made.
    pub planned: Option<DeviceMap>,
    /// The tensor that its failure is about.
    pub culprit: Option<String>,
    /// Whether the twin has a weight with odd strides, so that both sides must sum row by row.
    pub row_by_row: bool,
    /// Whether the seed chose its steps, so that many are not valid.
    pub random: bool,
    /// What is tried against its failure.
    pub cure: Option<Cure>,
    /// The one of its processes that is looked at.
    pub rank: usize,
}

/// It never makes a case another case.
impl PartialEq for Context {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// What a step does, which decides how it is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Place,
    Run,
    Read,
    Save,
    Remove,
    /// A user's surgery, or a step of the adapter's own.
    Edit,
    /// A user's program, or one of its tests, which does any of those.
    Program,
}

impl Purpose {
    pub fn of(step: &str) -> Self {
        match words::name(step) {
            _ if step == AGAIN => Self::Place,
            FORWARD | "decode" | "generate" | "execution-device" => Self::Run,
            "read-state" => Self::Read,
            "save" | "save-pretrained" => Self::Save,
            REMOVE => Self::Remove,
            _ if step == PROGRAM || words::is_test(step) => Self::Program,
            _ => Self::Edit,
        }
    }
}

/// Placing is step 0, so the listed steps count from 1.
impl RealCase {
    pub fn name(&self, step: usize) -> &str {
        if step == 0 { &self.layout.way } else { words::name(self.written(step)) }
    }

    /// With its options.
    pub fn written(&self, step: usize) -> &str {
        step.checked_sub(1).map_or(&self.layout.way, |index| &self.steps[index])
    }

    /// The step that a failure is laid at: the last edit, if there is one.
    pub fn blamed(&self, step: usize) -> &str {
        match self.last_edit(step) {
            Some(edit) => self.name(edit),
            None if step == 0 => LOADING,
            None => self.written(step),
        }
    }

    pub fn is_program(&self) -> bool {
        self.model.program.is_some()
    }

    pub fn reuses(&self) -> bool {
        self.reuse == AddressReuse::Immediate
    }

    pub fn without_reuse(&self) -> Self {
        Self { reuse: AddressReuse::Never, reuse_only_in_edits: false, ..self.clone() }
    }

    /// Whether the model runs in a step.
    pub fn runs(&self, step: usize) -> bool {
        matches!(self.purpose(step), Purpose::Run | Purpose::Program)
    }

    /// Whether the user's own edit has run by this step.
    pub fn follows_surgery(&self, step: usize) -> bool {
        self.last_edit(step).is_some_and(|edit| self.name(edit) == SURGERY)
    }

    pub fn purpose(&self, step: usize) -> Purpose {
        if step == 0 { Purpose::Place } else { Purpose::of(self.written(step)) }
    }

    /// The last step up to this one that edits the model.
    pub fn last_edit(&self, step: usize) -> Option<usize> {
        (1..=step).rev().find(|step| self.purpose(*step) == Purpose::Edit)
    }

    /// Without what follows a step.
    pub fn up_to(&self, step: usize) -> Self {
        match step < self.steps.len() {
            true => Self { steps: self.steps[..step].to_vec(), fault: None, at: None, ..self.clone() },
            false => self.clone(),
        }
    }

    /// What can still be tried if a step fails, or cannot be taken. Nothing can without a plain forward.
    pub fn without(&self, step: usize) -> Option<Self> {
        let mut rest = (step > 0 && self.written(step) != FORWARD).then(|| self.clone())?;
        rest.steps.remove(step - 1);
        (!self.is_program() || !rest.steps.is_empty()).then_some(rest)
    }

    pub fn tags(&self) -> Tags {
        let mut tags = Tags::default();
        tags.add_if(self.ranks.is_some(), Feature::Ranks);
        tags.add_if(self.reuses(), Feature::AddressReuse);
        self.fault.into_iter().for_each(|fault| tags.add(fault.feature()));
        self.options.iter().flat_map(|(name, value)| Tag::of_option(name, value)).for_each(|it| tags.add(it));
        // Those of a generated model's way are among its traits.
        let of_way = self.layout.options.iter().filter(|_| !self.is_generated());
        let of_steps = self.steps.iter().flat_map(|step| words::options(step));
        let chosen = of_way.chain(&self.model.options).map(String::as_str).chain(of_steps);
        chosen.flat_map(Tag::of_word).for_each(|it| tags.add(it));
        self.implied_traits().iter().for_each(|word| tags.add(Tag::of_trait(word)));
        tags
    }

    /// The program, or the file or module of a model that a user's function gives.
    pub fn own_code(&self) -> Option<&str> {
        let program = self.model.program.as_ref().map(|it| it.run.trim_start_matches("./"));
        program.or(Self::own_code_of(&self.model))
    }

    /// All of a user's that running it runs.
    pub fn named_code(&self) -> Vec<&str> {
        let function = Self::own_code_of(&self.model).map(|_| self.model.source.as_str());
        let program = self.model.program.as_ref().map(|it| it.run.as_str());
        program.into_iter().chain(function).chain(self.surgery.as_deref()).collect()
    }

    pub fn own_code_of(model: &Model) -> Option<&str> {
        let (place, _) = model.source.rsplit_once(':').filter(|(place, _)| *place != "type")?;
        Some(place.trim_start_matches("./"))
    }

    /// Whether what a map sends here is offloaded, and not resident.
    pub fn offloads(&self, target: Target) -> bool {
        target == Target::Disk || (target == Target::CPU && self.layout.device != Device::Cpu)
    }

    /// What is wrong with a case as it was written.
    pub fn problem(&self) -> Option<&'static str> {
        let Layout { map, budgets, to, .. } = &self.layout;
        if [map.is_some(), budgets.is_some(), to.is_some()].iter().filter(|given| **given).count() > 1 {
            Some("a layout has at most one of `map`, `budgets` and `to`")
        } else if self.steps.iter().any(|step| step.trim().is_empty()) {
            Some("a step is a name and then its options, such as \"generate num_beams=3\"")
        } else if self.steps.iter().any(|step| (Purpose::of(step) == Purpose::Program) != self.is_program())
            || (self.is_program()
                && (self.steps.is_empty() || self.steps[1..].iter().any(|it| it == PROGRAM)))
        {
            Some("a case with a `program`, and only that, has steps = [\"program\"] or the ids of its tests")
        } else if self.ranks.is_some() && (self.is_program() || self.fault.is_some() || self.reuses()) {
            Some("a case with `ranks` has no `program`, no `fault` and no `reuse`")
        } else if self.reuse_only_in_edits && !self.reuses() {
            Some("`reuse_only_in_edits` needs reuse = \"immediate\" at the top of the file")
        } else if self.surgery.is_none() && self.steps.iter().any(|step| step == SURGERY) {
            Some("the step `surgery` needs its function: add surgery = \"FILE.py:FUNCTION\"")
        } else if !matches!(self.fault, None | Some(FaultKind::Forward | FaultKind::OutOfMemory)) {
            Some("a real model's `fault` is \"forward\" or \"out-of-memory\"")
        } else if self.fault.map_or(self.at.is_some(), |_| self.purpose(self.steps.len()) != Purpose::Run) {
            Some("`at` needs a `fault`, and that needs a last step which runs the model")
        } else if !self.is_generated()
            && (self.model.blocks > 0 || traits::kinds(&self.model).next().is_some())
        {
            Some("`host`, `blocks`, `block` and `after` are for source = \"generated\"")
        } else {
            None
        }
    }
}

impl From<RealCase> for Case {
    fn from(real: RealCase) -> Self {
        Self { real: Some(real), ..Self::default() }
    }
}

/// Where a map sends a module or tensor.
pub fn target_of(map: &DeviceMap, name: &str) -> Option<Target> {
    path::ancestors(name).find_map(|key| map.get(key)).copied()
}
