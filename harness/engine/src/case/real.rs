//! The case of a real model: which one, how it is offloaded, and the steps that it and its twin take.

pub mod traits;

use offcheck_protocol::{
    Device, DeviceMap, Target,
    real::{Layout, Model},
};
use serde::{Deserialize, Serialize};

use super::Case;
use crate::support::path;

pub const FORWARD: &str = "forward";
pub const SURGERY: &str = "surgery";
pub const REMOVE: &str = "remove";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RealCase {
    pub layout: Layout,
    /// The function that the step `surgery` calls.
    pub surgery: Option<String>,
    #[serde(default)]
    pub steps: Vec<String>,
    pub model: Model,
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
}

impl Purpose {
    pub fn of(step: &str) -> Self {
        match step {
            FORWARD | "decode" | "generate" | "execution-device" => Self::Run,
            "read-state" => Self::Read,
            "save" | "save-pretrained" => Self::Save,
            REMOVE => Self::Remove,
            _ => Self::Edit,
        }
    }
}

/// Placing is step 0, so the listed steps count from 1.
impl RealCase {
    pub fn name(&self, step: usize) -> &str {
        step.checked_sub(1).map_or(&self.layout.way, |index| &self.steps[index])
    }

    pub fn purpose(&self, step: usize) -> Purpose {
        if step == 0 { Purpose::Place } else { Purpose::of(self.name(step)) }
    }

    /// The last step up to this one that edits the model.
    pub fn last_edit(&self, step: usize) -> Option<usize> {
        (1..=step).rev().find(|step| self.purpose(*step) == Purpose::Edit)
    }

    /// Whether what a map sends here is offloaded, and not resident.
    pub fn offloads(&self, target: Target) -> bool {
        target == Target::Disk || (target == Target::CPU && self.layout.device != Device::Cpu)
    }

    /// Every step, as a report lists them.
    pub fn listed(&self) -> Vec<String> {
        let mut layout = toml::Value::try_from(&self.layout).map(|it| it.to_string()).unwrap_or_default();
        if let Some(model) = toml::Value::try_from(&self.model).ok().filter(|_| self.is_generated()) {
            layout = format!("{layout} on {model}");
        }
        let shown = |step: &String| match &self.surgery {
            Some(function) if step == SURGERY => format!("{step} {function}"),
            _ => step.clone(),
        };
        [layout].into_iter().chain(self.steps.iter().map(shown)).collect()
    }

    /// What is wrong with a case as it was written.
    pub fn problem(&self) -> Option<&'static str> {
        let Layout { map, budgets, to, .. } = &self.layout;
        if [map.is_some(), budgets.is_some(), to.is_some()].iter().filter(|given| **given).count() > 1 {
            Some("a layout has at most one of `map`, `budgets` and `to`")
        } else if self.surgery.is_none() && self.steps.iter().any(|step| step == SURGERY) {
            Some("the step `surgery` needs its function: add surgery = \"FILE.py:FUNCTION\"")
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
