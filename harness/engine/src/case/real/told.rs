//! A real model's case, as reports tell of it.

use itertools::Itertools;
use offcheck_protocol::{Device, DeviceMap, Target, Tier, real::Layout};

use super::{AS_WRITTEN, RealCase, SURGERY};
use crate::support::path;

/// More parts than this are only counted.
const MOST_PARTS: usize = 3;

impl RealCase {
    /// Every step.
    pub fn listed(&self) -> Vec<String> {
        let mut layout = toml::Value::try_from(&self.layout).map(|it| it.to_string()).unwrap_or_default();
        if let Some(model) = toml::Value::try_from(&self.model).ok().filter(|_| self.is_generated()) {
            layout = format!("{layout} on {model}");
        }
        if let Some(options) = toml::Value::try_from(&self.options).ok().filter(|_| !self.options.is_empty())
        {
            layout = format!("{layout} with {options}");
        }
        let shown = |step: &String| match &self.surgery {
            Some(function) if step == SURGERY => format!("{step} {function}"),
            _ => step.clone(),
        };
        let mut listed = Vec::from_iter([layout].into_iter().chain(self.steps.iter().map(shown)));
        if let Some(fault) = self.fault {
            let at = self.at.map_or(String::new(), |at| format!(" at {at}"));
            listed[self.steps.len()] += &format!(", with the fault {fault}{at}");
        }
        listed
    }

    /// Such as "with h.2 on disk". `map` is its own, or the planner's.
    pub fn setting(&self, map: Option<&DeviceMap>) -> String {
        let Layout { way, to, budgets, .. } = &self.layout;
        let at = |target: Target, place: &str| {
            let keys = map.into_iter().flatten().filter(|(_, to)| **to == target && self.offloads(target));
            match &Vec::from_iter(keys.map(|(key, _)| path::shown(key)))[..] {
                [] => None,
                few if few.len() <= MOST_PARTS => Some(format!("{} {place}", few.join(", "))),
                all => Some(format!("{} parts {place}", all.len())),
            }
        };
        let split = (self.layout.accelerators().len() > 1).then(|| "the model split over GPUs".to_owned());
        let parts = [split, at(Target::CPU, "offloaded to the CPU"), at(Target::Disk, "on disk")];
        let place = match (parts.into_iter().flatten().join(" and "), to) {
            (parts, _) if !parts.is_empty() => format!("with {parts}"),
            _ if budgets.is_some() => "with a planned map".into(),
            _ if map.is_some() => "with nothing offloaded".into(),
            _ if way == AS_WRITTEN => "as it places the model itself".into(),
            (_, Some(Tier::Disk)) => format!("under `{way}` to disk"),
            _ => format!("under `{way}`"),
        };
        [place].into_iter().chain(self.chosen()).join(", ")
    }

    /// Its layout as Python would give it, with a planner's map if there is one.
    pub fn in_python(&self, planned: Option<&DeviceMap>) -> String {
        let entry = |(key, to): (&String, &Target)| match to {
            Target::Device(Device::Cuda(index)) => format!("{key:?}: {index}"),
            _ => format!("{key:?}: \"{to}\""),
        };
        match self.layout.map.as_ref().or(planned) {
            Some(map) => {
                let map = format!("with device_map={{{}}}", map.iter().map(entry).join(", "));
                [map].into_iter().chain(self.chosen()).join(", ")
            }
            None => format!("{}, running on {}", self.setting(None), self.layout.device),
        }
    }

    /// What sets it apart from the usual way to load the model.
    fn chosen(&self) -> impl Iterator<Item = String> {
        let is_recast = self.context.outline.as_ref().is_some_and(|it| it.dtype != self.layout.dtype);
        let dtype = is_recast.then(|| format!("dtype={}", self.layout.dtype));
        let retied = self.model.retie.then(|| "tie_word_embeddings flipped".to_owned());
        let of_adapter =
            self.options.iter().map(|(name, value)| format!("{name}={}", serde_json::json!(value)));
        let words = self.layout.options.iter().chain(&self.model.options).cloned();
        dtype.into_iter().chain(retied).chain(words).chain(of_adapter)
    }
}
