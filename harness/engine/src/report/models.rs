//! How each real model fared, and the table of models by layouts.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    Finding,
    phrases::{columns, count, plain},
};
use crate::{
    case::real::traits::GENERATED,
    oracle::twin::Party,
    support::{counts::add_counts, path},
};

/// With more models than this, a terminal's table has only those in which something broke.
const MOST_ROWS: usize = 40;
const MOST_REASONS: usize = 5;
/// The report has all of them.
const MOST_NAMED: usize = 24;
/// The reason of a kind until a model has it.
pub const UNMET: &str = "no model had it";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Model {
    pub status: ModelStatus,
    pub reason: Option<String>,
    pub architecture: Option<String>,
    pub layouts: BTreeMap<String, Outcome>,
    pub steps: Vec<String>,
    pub untested: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub results: BTreeMap<String, BTreeMap<Outcome, u64>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub maps: BTreeMap<String, String>,
    /// Set if this stands for all the generated models that have one kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generated: Option<Counts>,
}

/// How many generated models had a kind, in how many a case was judged, and in how many one held to its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    pub models: u64,
    pub judged: u64,
    pub held: u64,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum ModelStatus {
    #[default]
    Skipped,
    Held,
    Violated,
}

/// What came of one layout. The later a variant, the more it matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    Unjudged,
    Held,
    Advisory,
    Raises,
    Wrong,
    Lost,
}

impl Model {
    pub(crate) fn skipped(reason: String) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }

    /// The name of a kind's entry. That of no kind is for all generated models.
    pub(crate) fn of_kind(kind: &str) -> String {
        format!("{GENERATED} {kind}").trim_end().to_owned()
    }

    /// Adds generated models, with why they went unjudged if they did.
    pub(crate) fn count(&mut self, more: Counts, skipped: Option<&str>) {
        let sum = self.generated.get_or_insert_default();
        *sum = Counts {
            models: sum.models + more.models,
            judged: sum.judged + more.judged,
            held: sum.held + more.held,
        };
        if self.status == ModelStatus::Skipped && sum.judged > 0 {
            (self.status, self.reason) = (ModelStatus::Held, None);
        } else if self.status == ModelStatus::Skipped && more.models > 0 {
            self.reason = Some(skipped.unwrap_or("its cases failed before they came to it").to_owned());
        }
    }

    pub(crate) fn note(&mut self, layout: &str, outcome: Outcome) {
        let cell = self.layouts.entry(layout.to_owned()).or_insert(outcome);
        *cell = outcome.max(*cell);
    }

    pub(crate) fn count_step(&mut self, step: &str, outcome: Outcome) {
        *self.results.entry(step.to_owned()).or_default().entry(outcome).or_default() += 1;
    }

    /// Takes in the layouts of another shard.
    pub(crate) fn join(&mut self, other: &Self) {
        if other.status > self.status {
            (self.status, self.reason) = (other.status, other.reason.clone());
        }
        other.generated.into_iter().for_each(|more| self.count(more, other.reason.as_deref()));
        self.architecture = self.architecture.take().or(other.architecture.clone());
        other.layouts.iter().for_each(|(layout, outcome)| self.note(layout, *outcome));
        other.steps.iter().for_each(|step| self.took(step));
        self.untested.extend(other.untested.clone());
        for (step, counts) in &other.results {
            add_counts(self.results.entry(step.clone()).or_default(), counts);
        }
        self.maps.extend(other.maps.clone());
    }

    pub(crate) fn took(&mut self, step: &str) {
        if !self.steps.iter().any(|other| other == step) {
            self.steps.push(step.to_owned());
        }
    }
}

/// Marks the models that a finding lists, and the kinds of generated model that it needs.
pub fn mark_broken(models: &mut BTreeMap<String, Model>, findings: &[Finding]) {
    for finding in findings.iter().flat_map(|finding| [finding].into_iter().chain(&finding.alike)) {
        let kinds = finding.needs.iter().filter(|_| finding.site.is_some()).map(|need| Model::of_kind(need));
        for name in finding.models.iter().filter(|name| *name != GENERATED).cloned().chain(kinds) {
            if let Some(model) = models.get_mut(&name).filter(|it| it.status != ModelStatus::Violated) {
                (model.status, model.reason) =
                    (ModelStatus::Violated, finding.site.as_ref().map(|it| it.key.clone()));
            }
        }
    }
}

/// The header and a row for each model that has layouts. `all` keeps the rows that a terminal has no room for.
pub fn table(models: &BTreeMap<String, Model>, all: bool) -> Vec<Vec<String>> {
    let layouts = models.values().flat_map(|model| model.layouts.keys()).sorted().dedup().collect_vec();
    let shown = |model: &Model| match all || model.generated.is_some() || models.len() <= MOST_ROWS {
        true => !model.layouts.is_empty(),
        false => model.status == ModelStatus::Violated,
    };
    let row = |(source, model): (&String, &Model)| {
        let cells =
            layouts.iter().map(|layout| model.layouts.get(*layout).map_or("-".into(), Outcome::to_string));
        [plain(source)].into_iter().chain(cells).collect()
    };
    let rows: Vec<Vec<String>> = models.iter().filter(|(_, model)| shown(model)).map(row).collect();
    let header = ["model".to_owned()].into_iter().chain(layouts.iter().map(|layout| plain(layout))).collect();
    if rows.is_empty() { rows } else { [header].into_iter().chain(rows).collect() }
}

/// The table as a terminal shows it. If it has more layouts than models, those are the rows.
pub fn aligned(models: &BTreeMap<String, Model>) -> String {
    let mut rows = table(models, false);
    if rows.first().is_some_and(|header| header.len() > rows.len()) {
        rows =
            (0..rows[0].len()).map(|column| rows.iter().map(|row| row[column].clone()).collect()).collect();
        rows[0][0] = "layout".into();
    }
    columns(&rows, "  ")
}

/// Such as "3 models: 1 held, 1 violated, 1 skipped".
pub fn named_tally(models: &BTreeMap<String, Model>) -> Option<String> {
    let named: Vec<_> = models.values().filter(|model| model.generated.is_none()).collect();
    let of = |status| format!("{} {status}", named.iter().filter(|model| model.status == status).count());
    let counts = [ModelStatus::Held, ModelStatus::Violated, ModelStatus::Skipped].map(of);
    (!named.is_empty()).then(|| format!("{}: {}", count(named.len(), "model"), counts.join(", ")))
}

/// That, and the same of generated models by kind.
pub fn tally(models: &BTreeMap<String, Model>) -> String {
    let named = named_tally(models);
    let generated = models.get(GENERATED).and_then(|all| all.generated).map(|all| {
        let by_kind = models.iter().filter_map(|(name, model)| {
            let Counts { judged, held, .. } = model.generated.filter(|it| it.judged > 0)?;
            Some(format!("{} {held}/{judged}", plain(name.strip_prefix(GENERATED)?.strip_prefix(' ')?)))
        });
        let by_kind = Vec::from_iter(by_kind).join(", ");
        let (made, skipped) = (count(all.models as usize, "generated model"), all.models - all.judged);
        format!("{made}, {skipped} skipped. Of those judged, by kind, so many held in some layout: {by_kind}")
    });
    Vec::from_iter(named.into_iter().chain(generated)).join(". ")
}

/// What went untested, each with a reason that may be a library's own text.
pub fn omissions(models: &BTreeMap<String, Model>) -> Vec<(String, String)> {
    let skipped = models.iter().filter(|(_, model)| model.status == ModelStatus::Skipped);
    let skipped = skipped.map(|(source, model)| (source, model.reason.as_deref().unwrap_or_default()));
    if models.values().filter(|model| model.generated.is_none()).count() <= MOST_ROWS {
        // In a short run there are many of these, and each says the same.
        let (unmet, skipped): (Vec<_>, Vec<_>) = skipped.partition(|(_, why)| *why == UNMET);
        let unmet = Vec::from_iter(
            unmet.iter().map(|(name, _)| name.trim_start_matches(GENERATED).trim().to_owned()),
        );
        let unmet = some_of(&unmet).map(|kinds| ("No generated model had".into(), kinds));
        let untested = models.iter().flat_map(|(source, model)| {
            model
                .untested
                .iter()
                .map(move |(what, why)| ("Untested".into(), format!("{source}, {what}: {why}")))
        });
        return skipped
            .into_iter()
            .map(|(source, why)| ("Skipped".into(), format!("{source}: {why}")))
            .chain(untested)
            .chain(unmet)
            .collect();
    }
    let reasons = skipped.map(|(_, why)| why.split(':').next().unwrap_or(why)).counts();
    let reasons = reasons.into_iter().sorted_by_key(|(why, times)| (std::cmp::Reverse(*times), *why));
    let line = |(why, times): (&str, usize)| (format!("Skipped {}", count(times, "model")), why.to_owned());
    reasons.take(MOST_REASONS).map(line).collect()
}

/// Where a finding lies in a real model, as labels and their texts. Empty for any other finding.
pub fn whereabouts(finding: &Finding) -> Vec<(&'static str, String)> {
    let Some(site) = &finding.site else { return Vec::new() };
    let line = site.line.as_ref();
    let rows = [
        ("architecture", Some(site.architecture.clone())),
        ("at fault", site.at_fault.map(|party| whose(party).to_owned())),
        ("offloaded", some_of(&Vec::from_iter(site.offloaded.iter().map(|it| path::shown(it).to_owned())))),
        ("module", site.module.as_deref().map(|module| path::shown(module).to_owned())),
        ("tensor", site.tensor.clone()),
        ("source", line.map(|line| format!("{}:{}, in {}", line.file, line.line, line.function))),
        ("", line.map(|line| line.text.clone())),
        ("models", some_of(&finding.models)),
        ("layouts", some_of(&finding.layouts)),
        ("at full size", finding.max_memory.as_deref().map(at_full_size)),
    ];
    rows.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

pub fn at_full_size(budgets: &[String]) -> String {
    match budgets {
        [] => "the planner did not meet it with eight budgets from 10% to 100% of the model".into(),
        [only] => format!("the planner meets it with --max-memory {only}"),
        [first, .., last] => format!(
            "the planner meets it with {} budgets, from --max-memory {first} to {last}",
            budgets.len()
        ),
    }
}

pub fn whose(party: Party) -> &'static str {
    match party {
        Party::Library => "the library",
        Party::Model => "the model's own code",
        Party::Edit => "your code",
    }
}

/// The first of some names, and how many more there are.
pub fn some_of(names: &[String]) -> Option<String> {
    let shown = names.iter().take(MOST_NAMED).join(", ");
    match names.len().saturating_sub(MOST_NAMED) {
        _ if names.is_empty() => None,
        0 => Some(shown),
        more => Some(format!("{shown} and {more} more")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shards_of_a_kind_add_up_and_one_that_was_never_judged_says_why() {
        let shard = |judged, why| {
            let mut model = Model::skipped(UNMET.into());
            model.count(Counts { models: 2, judged, held: 0 }, why);
            model
        };
        let mut joined = shard(0, Some("it cannot run"));
        let omitted = |model: &Model| omissions(&[(Model::of_kind("tie"), model.clone())].into());
        assert_eq!(omitted(&joined), [("Skipped".into(), "generated tie: it cannot run".into())]);
        joined.join(&shard(1, None));
        assert_eq!(
            (joined.generated, omitted(&joined)),
            (Some(Counts { models: 4, judged: 1, held: 0 }), vec![])
        );
    }
}
