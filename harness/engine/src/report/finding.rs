//! A cause as a report gives it.

use std::{
    env,
    path::{Path, PathBuf},
};

use offcheck_protocol::{Clause, Devices, Invariant, Line};
use serde::{Deserialize, Serialize};

use super::{
    drawing::{Row, draw},
    wording::words,
};
use crate::{
    case::real::traits,
    findings::{Cause, ChangedLine, Shows, reduce::module_count},
    oracle::{evidence::Mismatch, twin::Site},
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
    pub message: String,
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

/// One finding for each clause that a cause breaks.
pub fn findings_of(cause: &Cause, subject: &Subject, out: &Path) -> Vec<Finding> {
    let Failure { case, step, breaches, raised, stderr, net, site, .. } = &cause.failure;
    let unpromised = cause.failure.unpromised.clone().filter(|_| cause.advisory);
    let finding = |(clause, mismatch): &(Clause, Mismatch)| {
        let [what, expected, observed] = words(*clause, mismatch);
        Finding {
            invariant: clause.invariant(),
            clause: *clause,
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
                true => cause.alike.iter().flat_map(|other| findings_of(other, subject, out)).collect(),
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
