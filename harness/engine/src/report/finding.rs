//! A cause as a report gives it.

use std::{
    cmp::Reverse,
    env,
    path::{Path, PathBuf},
};

use offcheck_protocol::{Clause, Devices, Feature, Invariant, Line};
use serde::{Deserialize, Serialize};

use super::{
    drawing::{Row, draw},
    title::title,
    wording::words,
};
use crate::{
    case::real::traits,
    findings::{Cause, ChangedLine, Cure, Shows, reduce::module_count},
    oracle::{
        evidence::Mismatch,
        twin::{Party, Site},
    },
    worker::{
        Subject,
        execute::{Failure, Raised, Symptom},
    },
};

/// A longer list is no help in finding the line at fault.
const MOST_SUSPECTS: usize = 8;

/// One broken clause. Those that one step of one case broke share a `cause`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    pub invariant: Invariant,
    pub clause: Clause,
    pub title: Option<String>,
    pub message: String,
    pub cure: Option<Cure>,
    pub link: Option<String>,
    pub known: bool,
    pub case: PathBuf,
    pub cause: String,
    pub reason: Option<String>,
    pub real_models: Option<bool>,
    pub count: u64,
    pub subject: String,
    pub expected: String,
    pub observed: String,
    pub evidence: Option<Mismatch>,
    pub error: Option<String>,
    pub origin: Option<String>,
    pub passes_on: Option<String>,
    #[serde(default)]
    pub changed: Vec<ChangedLine>,
    #[serde(default)]
    pub suspects: Vec<Line>,
    #[serde(default)]
    pub models: Vec<String>,
    #[serde(default)]
    pub layouts: Vec<String>,
    #[serde(default)]
    pub max_memory: Option<Vec<String>>,
    pub site: Option<Site>,
    pub steps: Vec<String>,
    pub step: usize,
    pub modules: usize,
    pub tree: Vec<Row>,
    pub needs: Vec<String>,
    pub reduced: bool,
    pub reduce_seconds: f64,
    pub found_after_cases: u64,
    pub found_after_seconds: f64,
    pub shows: Shows,
    pub stderr: String,
    pub replay: String,
    pub script: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alike: Vec<Finding>,
}

impl Finding {
    /// A report from an older offcheck has no titles.
    pub(crate) fn heading(&self) -> &str {
        self.title.as_ref().or(self.reason.as_ref()).unwrap_or(&self.message)
    }

    /// The text of its bug report.
    pub(crate) fn bug_report(&self) -> Option<PathBuf> {
        let is_users = self.site.as_ref().is_some_and(|site| site.at_fault == Some(Party::Edit));
        (!self.known && !is_users).then(|| self.case.with_extension("md"))
    }

    /// The least comes first: what is new, what people meet, and then what does the most harm.
    pub(crate) fn weight(&self) -> impl Ord + use<> {
        let named = self.models.iter().filter(|it| *it != traits::GENERATED).count();
        let is_rare = self.known && named == 0 && self.real_models != Some(true);
        let is_met = self.max_memory.as_ref().is_some_and(|budgets| !budgets.is_empty());
        let harm = match self.clause {
            Clause::OutputValues | Clause::StateValues | Clause::TripSaved | Clause::TripLoaded => 0,
            Clause::TripUntouched | Clause::TiesWrite | Clause::CommitApplied => 0,
            _ if self.error.is_some()
                || matches!(self.invariant, Invariant::AcceptsValid | Invariant::NoRace) =>
            {
                1
            }
            _ => 2,
        };
        // What several processes need is usual wherever there are several.
        let is_narrow = self.needs.len() > 1 && !self.needs.contains(&Feature::Ranks.to_string());
        let reach = (!is_met, Reverse(named), Reverse(self.layouts.len()), is_narrow);
        (self.known, is_rare, self.passes_on.is_none(), reach, harm, self.needs.len(), self.cause.clone())
    }
}

/// One finding for each clause that a cause breaks.
pub fn findings_of(cause: &Cause, subject: &Subject, out: &Path) -> Vec<Finding> {
    let Failure { case, step, breaches, raised, stderr, net, site, rank, .. } = &cause.failure;
    let unpromised = cause.failure.unpromised.clone().filter(|_| cause.advisory);
    let alike = |other: &Cause| {
        findings_of(&Cause { new_since: cause.new_since.clone(), ..other.clone() }, subject, out)
    };
    let finding = |(clause, mismatch): &(Clause, Mismatch)| {
        let [what, expected, observed] = words(*clause, mismatch);
        let what = rank.map_or(what.clone(), |rank| format!("{what} {rank}"));
        Finding {
            invariant: clause.invariant(),
            clause: *clause,
            title: Some(title(cause)),
            cure: cause
                .cure
                .clone()
                .or_else(|| Some(Cure { advice: cause.known.as_ref()?.cure.clone()?, ..Cure::default() })),
            link: cause.entry().and_then(|entry| entry.link.clone()).or(case.about.link.clone()),
            message: format!("{what}: expected {expected}, observed {observed}"),
            known: !cause.is_new() && !cause.advisory,
            case: cause.file(),
            cause: cause.id(),
            reason: cause.entry().map(|entry| entry.reason.clone()).or(unpromised.clone()),
            real_models: cause.entry().and_then(|entry| entry.real_models),
            count: cause.count,
            subject: what,
            expected,
            observed,
            evidence: Some(mismatch.clone()),
            error: raised.as_ref().map(|raised| raised.error.clone()),
            origin: raised.as_ref().and_then(|raised| raised.origin.clone()),
            passes_on: cause.passes_on.clone(),
            changed: cause.changed.clone(),
            suspects: cause.suspects.iter().take(MOST_SUSPECTS).cloned().collect(),
            models: cause.models.iter().cloned().collect(),
            layouts: cause.layouts.iter().cloned().collect(),
            max_memory: cause.max_memory.clone(),
            site: site.clone().zip(cause.site()).map(|(site, key)| Site { key, ..site }),
            steps: case.listed(),
            step: step + 1,
            modules: module_count(case),
            tree: net.as_ref().map(draw).unwrap_or_default(),
            needs: cause.needs.iter().map(ToString::to_string).collect(),
            reduced: cause.reduced,
            reduce_seconds: cause.reduce_seconds,
            found_after_cases: cause.found_after.0,
            found_after_seconds: cause.found_after.1,
            shows: cause.shows,
            stderr: stderr.clone(),
            replay: replay_command(cause, subject, out),
            script: cause.script.as_ref().map(|_| cause.file().with_extension("py")),
            alike: match *clause == breaches[0].0 {
                true => cause.alike.iter().flat_map(alike).collect(),
                false => Vec::new(),
            },
        }
    };
    breaches.iter().map(finding).collect()
}

fn replay_command(cause: &Cause, subject: &Subject, out: &Path) -> String {
    let text = |path: &Path| path.display().to_string();
    let mut words = vec![
        env::var("OFFCHECK_COMMAND").unwrap_or_else(|_| "offcheck".into()),
        "replay".into(),
        subject.backend.clone(),
    ];
    if !cause.earlier.is_empty() {
        words.extend(["--same-process".into(), text(&out.join(cause.earlier_folder()))]);
    }
    words.push(text(&cause.source.clone().unwrap_or_else(|| out.join(cause.file()))));
    words.extend(cause.new_since.iter().flat_map(|older| ["--baseline".into(), older.clone()]));
    if subject.devices != Devices::Sim {
        words.extend(["--devices".into(), subject.devices.to_string()]);
    }
    words.extend(subject.python.iter().flat_map(|python| ["--python".into(), text(python)]));
    let quote = |word: &String| match word.chars().all(|c| c.is_ascii_alphanumeric() || "=./-_".contains(c)) {
        true => word.clone(),
        false => shlex::try_quote(word).map_or_else(|_| word.clone(), Into::into),
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// That of the findings of one cause.
pub fn symptom_of(group: &[Finding]) -> Symptom<'_> {
    let Finding { error, origin, site, models, .. } = &group[0];
    let raised = error.clone().map(|error| Raised { error, origin: origin.clone() });
    let place = site.as_ref().map(|site| site.key.as_str());
    let place = place.map(|key| if *models == [traits::GENERATED] { traits::parts(key).0 } else { key });
    let evidence = group.iter().flat_map(|it| &it.evidence);
    Symptom::new(group.iter().map(|it| it.clause).collect(), raised, place, evidence)
}

/// Findings by cause, each group with its most telling clause first.
pub fn by_cause(findings: &[Finding]) -> impl Iterator<Item = &[Finding]> {
    findings.chunk_by(|a, b| a.cause == b.cause)
}
