//! Where in a real model a failure lies, and what tells its cause from others.

use std::collections::BTreeSet;

use offcheck_protocol::{
    Clause, DeviceMap, Invariant, Line, Status, Tier,
    real::{Seen, Spot},
};
use serde::{Deserialize, Serialize};

use super::{Party, SCALES, Sides, Slip, blame, by_name, program, saved, tensor, values};
use crate::{
    case::real::{Purpose, RealCase, SURGERY},
    oracle::evidence::{Fact, Mismatch, Topic},
    support::path,
};

/// Where in a real model a failure lies. docs/reference/reports.md describes the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(
    missing_docs,
    reason = "docs/reference/reports.md describes every field, for files and for code alike"
)]
pub struct Site {
    pub key: String,
    pub architecture: String,
    pub offloaded: Vec<String>,
    pub module: Option<String>,
    pub tensor: Option<String>,
    pub line: Option<Line>,
    pub step: Option<String>,
    pub setting: Option<String>,
    pub at_fault: Option<Party>,
    pub slip: Option<Slip>,
}

impl Site {
    /// What the case alone says. `planned` is the map that a planner has made for it.
    pub(crate) fn bare(
        architecture: &str,
        case: &RealCase,
        step: usize,
        planned: Option<&DeviceMap>,
    ) -> Self {
        let map = case.layout.map.as_ref().or(planned);
        let offloaded = map.into_iter().flatten().filter(|(_, target)| case.offloads(**target));
        Self {
            architecture: architecture.to_owned(),
            offloaded: offloaded.map(|(key, _)| key.clone()).collect(),
            step: Some(case.blamed(step).to_owned()),
            setting: Some(case.setting(map)),
            at_fault: Some(if case.follows_surgery(step) { Party::Edit } else { Party::Library }),
            ..Self::default()
        }
    }

    /// For a failure that needs a freed address to be used again. It shows wherever that address lands, so neither
    /// its line nor its symptom says anything of its cause. The library or an edit may be what goes by addresses.
    pub(crate) fn at_reused_address(self, case: &RealCase, step: usize, has_ties: bool) -> Self {
        let ties = if has_ties && !case.is_generated() { " in a model that has ties" } else { "" };
        let users = case.surgery.as_deref().filter(|_| case.follows_surgery(step));
        let editor = users.or(case.own_code().filter(|_| case.is_program())).unwrap_or(case.blamed(step));
        let (key, when, at_fault) = match case.reuse_only_in_edits {
            true => (
                format!("{editor}: an address that it has freed is used again"),
                "two tensors have had the same `data_ptr()`",
                // Nothing tells a program's own code from the library's.
                (!case.is_program()).then(|| if users.is_some() { Party::Edit } else { Party::Library }),
            ),
            false => (
                format!("a freed address is used again{ties}"),
                "a freed address is used again",
                Some(Party::Library),
            ),
        };
        Self {
            key,
            setting: self.setting.map(|setting| format!("{setting}, once {when}")),
            at_fault,
            line: None,
            slip: None,
            ..self
        }
    }

    /// `close` is the same case, looked at closely. Architectures copy each other's code, so a key holds the
    /// text of a line, and not its file.
    pub(crate) fn of(
        architecture: &str,
        breach: &(Clause, Mismatch),
        sides: Sides<'_>,
        close: Sides<'_>,
    ) -> Self {
        let (case, step, (_, seen)) = (sides.case, sides.step(), sides.now());
        let touch = close.offloaded.iter().find_map(|seen| seen.touch.as_ref());
        let touch = touch.filter(|_| case.runs(step) && !is_enough(breach.0));
        let differing = first_difference(close);
        let spot = touch.or(seen.raised_at.as_ref()).or(differing);
        let lost = lost_value(close);
        let named = [&breach.1].into_iter().chain(&lost).find_map(|it| tensor_of(&it.subject));
        let tensor = touch.and_then(|it| it.tensor.clone()).or(named).or_else(|| spot?.tensor.clone());
        let map = case.layout.map.as_ref().or(sides.planned());
        let mixing = map.and_then(|map| mixing(seen, map));
        let of_checkpoint =
            seen.flaws.as_ref().and_then(|_| saved::symptom(architecture, breach.0, &breach.1));
        let symptom = match (&seen.status, differing) {
            _ if of_checkpoint.is_some() => of_checkpoint.unwrap_or_default(),
            _ if breach.0 == Clause::TripUntouched => "it writes to the checkpoint".to_owned(),
            _ if is_enough(breach.0) => breach.0.to_string(),
            _ if mixing.is_some() => mixing.clone().unwrap_or_default(),
            (Status::Raised { error, origin, .. }, _) => {
                let line =
                    seen.raised_at.as_ref().filter(|_| case.runs(step) && case.last_edit(step).is_none());
                let line = line.map_or(String::new(), |spot| format!(", at `{}`", spot.line.text));
                format!("{error} in {}{line}", origin.as_deref().unwrap_or(case.name(step)))
            }
            _ if case.last_edit(step).is_some() && matches!(breach.1.observed, Fact::Unreadable(_)) => {
                let name = tensor.as_deref().unwrap_or("an output");
                let slots = sides.twin[step].slots.iter().flatten();
                let is_tied = slots
                    .filter(|it| it.tie != it.tensor.name)
                    .any(|it| [&it.tie, &it.tensor.name].iter().any(|it| *it == name));
                format!("no value behind {}", if is_tied { "a tied tensor" } else { last_names(name) })
            }
            _ if case.last_edit(step).is_some() && !is_of_values(breach.0) => breach.0.to_string(),
            _ if case.last_edit(step).is_some() => "other values than the twin's".to_owned(),
            _ if case.purpose(step) == Purpose::Remove => breach.0.to_string(),
            (_, None) if is_cast(&breach.1) => format!("{} of a tensor that is cast", breach.0),
            (_, Some(spot)) => format!("{} in {}", breach.0, spot.class),
            _ if tensor.as_ref().is_some_and(|it| !it.contains('.')) => {
                format!("{} of a tensor of the root", breach.0)
            }
            // The layers of one stack are alike.
            _ => format!("{} of {}", breach.0, tensor.as_deref().map_or(architecture, last_names)),
        };
        // What is silently wrong has little else to be told apart by. A map is left out, as reducing ends in one.
        let whole = case.layout.map.is_none() && case.layout.budgets.is_none();
        let symptom = match case.layout.to {
            _ if !whole || seen.status != Status::Done || case.last_edit(step).is_some() => symptom,
            Some(Tier::Disk) => format!("{symptom}, under {} to disk", case.layout.way),
            _ => format!("{symptom}, under {}", case.layout.way),
        };
        let has_own_key =
            |spot: &Spot| map.zip(spot.tensor.as_ref()).is_some_and(|(map, it)| map.contains_key(it));
        let unedited =
            lost.iter().filter(|it| it.observed == Fact::Unedited).find_map(|it| tensor_of(&it.subject));
        let users = blame::in_users_code(close, unedited.as_deref());
        let key = match (case.last_edit(step).map(|edit| case.name(edit)), touch) {
            _ if case.is_generated() => nameless(breach, sides),
            (None, _) if users.is_some() => users.map(blame::key).unwrap_or_default(),
            (Some(SURGERY), _) => format!("{}: {symptom}", case.surgery.as_deref().unwrap_or(SURGERY)),
            (Some(edit), _) => format!("{edit}: {symptom}"),
            (None, Some(spot)) if has_own_key(spot) => {
                "a placeholder that has its own key in the map".to_owned()
            }
            // Such as the attention layer, which reads its child's weight in whatever model it is.
            (None, Some(spot))
                if spot.in_torch
                    && spot.tensor.as_ref().is_some_and(|it| path::split(it).0 != spot.module) =>
            {
                format!("a placeholder in torch's {}", spot.class)
            }
            (None, Some(spot)) if spot.tensor.is_none() && spot.line.text.contains("self.device") => {
                "`self.device` is meta".to_owned()
            }
            (None, Some(spot)) => format!("a placeholder in `{}`", spot.line.text),
            (None, None) => symptom,
        };
        let bare = Self::bare(architecture, case, step, map);
        let (spot, slip, at_fault) = users.unwrap_or_else(|| match case.follows_surgery(step) {
            true => blame::in_edit(close, tensor.as_deref()),
            false => blame::in_model(sides, close, spot, touch.is_some(), mixing.is_some()),
        });
        let spot = spot.or(seen.called_at.as_ref());
        let tensor = spot.filter(|_| slip.is_some()).and_then(|it| it.tensor.clone()).or(tensor);
        Self {
            key,
            module: spot
                .map(|spot| spot.module.clone())
                .or_else(|| Some(path::split(tensor.as_ref()?).0.into())),
            tensor,
            line: spot.map(|spot| spot.line.clone()),
            at_fault,
            slip,
            ..bare
        }
    }
}

/// Where a model has raised because its tensors are on two accelerators. A layer that is cut can do so in
/// many of its lines.
fn mixing(seen: &Seen, map: &DeviceMap) -> Option<String> {
    let Status::Raised { message, origin, .. } = &seen.status else { return None };
    let Spot { module, line, .. } =
        seen.raised_at.as_ref().filter(|_| message.matches("cuda:").count() > 1)?;
    let is_cut = |layer: &str| {
        let inside = map.iter().filter(|(key, _)| path::within(key, layer));
        path::split(layer).1.parse::<usize>().is_ok()
            && BTreeSet::from_iter(inside.map(|(_, to)| to)).len() > 1
    };
    if path::ancestors(module).any(is_cut) {
        return Some("tensors on two accelerators in a layer that the map cuts".into());
    }
    let is_the_models = origin.as_ref().is_none_or(|origin| origin.ends_with(&line.function));
    is_the_models.then(|| format!("tensors on two accelerators in `{}`", line.text))
}

/// Whether what broke is the library's own doing, in whatever model and line it shows.
fn is_enough(clause: Clause) -> bool {
    matches!(clause.invariant(), Invariant::NoRace | Invariant::Recovers)
        || matches!(clause, Clause::MemoryPeak | Clause::PlacementExecution)
}

/// Whether it is about what the model holds or computes, and not about where that rests.
pub fn is_of_values(clause: Clause) -> bool {
    matches!(
        clause.invariant(),
        Invariant::AcceptsValid
            | Invariant::CleanRemoval
            | Invariant::SameOutput
            | Invariant::SameState
            | Invariant::RoundTrip
    )
}

/// What went wrong in a generated model, whose names and lines say nothing of the cause.
fn nameless((clause, mismatch): &(Clause, Mismatch), sides: Sides<'_>) -> String {
    match (&sides.now().1.status, &mismatch.subject) {
        (Status::Raised { error, origin, .. }, _) => {
            let origin = origin.as_deref().unwrap_or(sides.case.name(sides.step()));
            // The compiler names the rest of a function after the line at which it broke off.
            match origin.split_once("torch_dynamo_resume_in_") {
                Some((owner, rest)) => {
                    format!("{error} in {owner}{}", rest.split("_at_").next().unwrap_or(rest))
                }
                None => format!("{error} in {origin}"),
            }
        }
        (_, Topic::OutputPart { path }) if path == "compiled blocks" => format!("{clause} of {path}"),
        (_, Topic::Tensor(name)) if name.path.ends_with(SCALES) => format!("{clause} of scales"),
        _ => clause.to_string(),
    }
}

fn is_cast(mismatch: &Mismatch) -> bool {
    matches!((&mismatch.expected, &mismatch.observed), (Fact::Shape { dtype, .. }, Fact::Shape { dtype: other, .. }) if dtype != other)
}

fn tensor_of(topic: &Topic) -> Option<String> {
    match topic {
        Topic::Tensor(name) => Some(name.path.clone()),
        Topic::SavedKey { path } | Topic::StateKey { path } => Some(program::without_place(path).to_owned()),
        _ => None,
    }
}

/// What follows the last number in a path.
fn last_names(name: &str) -> &str {
    let numbered = path::ancestors(name).find(|above| path::split(above).1.parse::<usize>().is_ok());
    numbered.and_then(|above| path::relative(name, above)).filter(|rest| !rest.is_empty()).unwrap_or(name)
}

/// The first module that returned something else than its twin did.
fn first_difference(close: Sides<'_>) -> Option<&Spot> {
    let (twin, seen) = close.now();
    let differs = twin.calls.iter().zip(&seen.calls).find(|(twin, call)| twin.digests != call.digests);
    differs.map(|(_, call)| &call.spot)
}

/// The first tensor whose value is not the twin's, in a case that was looked at with its values.
pub fn lost_value(close: Sides<'_>) -> Option<Mismatch> {
    let last = close.offloaded.iter().rposition(|seen| seen.slots.is_some())?;
    let first = close.twin[last].as_loaded.as_ref().or(close.twin[0].slots.as_ref());
    let (now, first) = (by_name(close.offloaded[last].slots.as_ref()?), by_name(first?));
    close.twin[last].slots.iter().flatten().find_map(|twin| {
        let name = twin.tensor.name.as_str();
        let slot = now.get(name).filter(|slot| {
            slot.tensor.digest.is_some() || (!slot.stored && close.case.last_edit(last).is_some())
        })?;
        let mismatch = values(tensor(slot), &twin.tensor, &slot.tensor)?;
        let unedited = first.get(name).is_some_and(|first| first.tensor.digest == slot.tensor.digest);
        Some(if unedited { Mismatch { observed: Fact::Unedited, ..mismatch } } else { mismatch })
    })
}
