//! A finding in one plain sentence.

use itertools::Itertools;
use offcheck_protocol::Clause;

use crate::{
    case::{
        Tag,
        real::{PROGRAM, SURGERY, words},
    },
    findings::Cause,
    oracle::twin::{Party, Site, Slip},
    worker::execute::Failure,
};

/// A title names no more of what its case needs.
const MOST_NEEDS: usize = 3;

pub fn title(cause: &Cause) -> String {
    if let Some(entry) = cause.entry() {
        return entry.reason.clone();
    }
    let failure = &cause.failure;
    match &failure.site {
        Some(site) if failure.case.real.as_ref().is_some_and(|it| !it.is_generated()) => {
            in_model(failure, site)
        }
        site => {
            let own = failure.case.steps.get(failure.step).map(|step| step.op.operation().to_string());
            let step = own.or_else(|| site.as_ref()?.step.clone()).unwrap_or("dropping the model".into());
            // An option with its value says all that its name does.
            let is_said = |need: &str| {
                need == step || cause.needs.iter().any(|it| it.to_string().starts_with(&format!("{need}=")))
            };
            let needs =
                cause.needs.iter().filter(|need| !is_said(&need.to_string())).take(MOST_NEEDS).map(condition);
            let needs = Some(needs.format("; ").to_string()).filter(|it| !it.is_empty());
            format!("{step} {}{}", symptom(failure), needs.map_or(String::new(), |it| format!(" ({it})")))
        }
    }
}

fn in_model(failure: &Failure, site: &Site) -> String {
    let (step, setting) =
        (site.step.as_deref().unwrap_or_default(), site.setting.as_deref().unwrap_or_default());
    let code = site.line.as_ref().map(|line| match site.at_fault {
        Some(Party::Edit) | None => format!("{}:{}", line.file, line.line),
        _ => line.function.clone(),
    });
    match (code, site.slip, &site.tensor) {
        (Some(code), Some(Slip::WritesCopy), Some(tensor)) => {
            format!("{code} writes to {tensor} while that is offloaded, so the edit is lost")
        }
        (Some(code), Some(Slip::UsesPlaceholder), Some(tensor)) => {
            format!("{code} computes with {tensor} while that is offloaded")
        }
        (Some(code), Some(Slip::UsesPlaceholder), None) => {
            format!("{code} computes on the meta device, which it takes from an offloaded tensor")
        }
        (Some(code), Some(Slip::MixesDevices), _) => format!("{code} computes with tensors from two GPUs"),
        (Some(code), None, _)
            if matches!(site.at_fault, Some(Party::Edit) | None) && failure.raised.is_some() =>
        {
            format!("{code} {} {setting}", symptom(failure))
        }
        _ if step == PROGRAM || words::is_test(step) => {
            format!("{} {} {setting}", if step == PROGRAM { "The program" } else { step }, symptom(failure))
        }
        _ if step == SURGERY => format!("The edit {} {setting}", symptom(failure)),
        _ => {
            let options = words::options(step).map(|option| format!(", {option}")).join("");
            format!("{} of {} {} {setting}{options}", words::name(step), site.architecture, symptom(failure))
        }
    }
}

fn symptom(failure: &Failure) -> String {
    match (failure.breaches[0].0, &failure.raised) {
        (Clause::ValidNoError, Some(raised)) => format!("raises {}", raised.error),
        (clause, _) => clause.symptom().to_owned(),
    }
}

fn condition(need: &Tag) -> String {
    match need {
        Tag::Feature(feature) => {
            let meaning = feature.description().1;
            let ends =
                [", which", ", so", ", such as", ", other than", ", like", ". "].map(|it| meaning.find(it));
            let first =
                meaning[..ends.into_iter().flatten().min().unwrap_or(meaning.len())].trim_end_matches('.');
            first[..1].to_lowercase() + &first[1..]
        }
        Tag::Operation(operation) => format!("after {operation}"),
        _ => need.as_option().map_or_else(|| need.to_string(), |option| format!("with {option}")),
    }
}
