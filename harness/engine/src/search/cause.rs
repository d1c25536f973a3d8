//! A group of failures that have one explanation, and the example that stands for it.

use std::{
    env,
    path::{Path, PathBuf},
};

use offcheck_protocol::Devices;

use super::ledger::fingerprint;
use crate::{
    case::Case,
    execute::Failure,
    known::Entry,
    options::Subject,
    reduce::module_count,
    report::{Finding, Shows, draw},
    traits::Trait,
};

#[derive(Clone, Debug)]
pub struct Cause {
    pub failure: Failure,
    /// What a case must have to fail for this reason.
    pub needs: Vec<Trait>,
    pub known: Option<Entry>,
    pub advisory: bool,
    /// The cases that failed for this reason.
    pub count: u64,
    pub reduced: bool,
    pub reduce_seconds: f64,
    /// The cases run, and the seconds gone, when it was first seen.
    pub found_after: (u64, f64),
    pub shows: Shows,
    /// What must run before it in the same process.
    pub earlier: Vec<Case>,
    /// The file that it was replayed from.
    pub source: Option<PathBuf>,
    /// A plain script that has been seen to show it.
    pub script: Option<String>,
}

impl Cause {
    pub fn new(failure: Failure) -> Self {
        let needs = needs_of(&failure);
        Self {
            failure,
            needs,
            known: None,
            advisory: false,
            count: 1,
            reduced: false,
            reduce_seconds: 0.0,
            found_after: (0, 0.0),
            shows: Shows::Always,
            earlier: Vec::new(),
            source: None,
            script: None,
        }
    }

    pub fn id(&self) -> String {
        match &self.known {
            Some(entry) => entry.id.clone(),
            None if self.advisory => self.failure.breaches[0].0.to_string(),
            None => format!("{}-{:06x}", self.failure.breaches[0].0, fingerprint(&self.failure.case) >> 40),
        }
    }

    /// A new finding is named by its contents, so that no run overwrites that of another.
    pub fn file(&self) -> PathBuf {
        let name = self.id().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let folder = match self.known {
            Some(_) => "known",
            None if self.advisory => "advisories",
            None => "findings",
        };
        Path::new(folder).join(name + ".toml")
    }

    pub fn earlier_folder(&self) -> PathBuf {
        self.file().with_extension("earlier")
    }

    /// Whether a failure has this cause's symptoms.
    pub fn describes(&self, failure: &Failure) -> bool {
        match &self.known {
            Some(entry) => entry.describes(failure),
            None => failure.raised == self.failure.raised && self.failure.breaks(failure.breaches[0].0),
        }
    }

    /// Takes in another reduced cause if both raise the very same error and need a feature in
    /// common. What only one of them needs is then just one of several ways to that error.
    pub fn absorb(&mut self, other: &Self) -> bool {
        let same_error = other.failure.raised.is_some()
            && self.describes(&other.failure)
            && self.failure.breaches[0] == other.failure.breaches[0];
        let common: Vec<_> = self.needs.iter().copied().filter(|need| other.needs.contains(need)).collect();
        let absorbed = self.known.is_none() && same_error && common.iter().copied().any(is_unusual_feature);
        if absorbed {
            (self.needs, self.count) = (common, self.count + other.count);
        }
        absorbed
    }

    pub fn findings(&self, subject: &Subject, out: &Path) -> Vec<Finding> {
        let Failure { case, step, breaches, raised, stderr, net, .. } = &self.failure;
        let finding =
            |(clause, mismatch): &(offcheck_protocol::Clause, crate::invariants::Mismatch)| Finding {
                invariant: clause.invariant(),
                clause: *clause,
                message: format!(
                    "{}: expected {}, observed {}",
                    mismatch.subject, mismatch.expected, mismatch.observed
                ),
                known: self.known.is_some(),
                case: self.file(),
                cause: self.id(),
                reason: self.known.as_ref().map(|entry| entry.reason.clone()),
                count: self.count,
                subject: mismatch.subject.clone(),
                expected: mismatch.expected.clone(),
                observed: mismatch.observed.clone(),
                error: raised.as_ref().map(|raised| raised.error.clone()),
                origin: raised.as_ref().and_then(|raised| raised.origin.clone()),
                steps: case.steps.iter().map(ToString::to_string).collect(),
                step: step + 1,
                modules: module_count(case),
                tree: draw(net),
                needs: self.needs.iter().map(ToString::to_string).collect(),
                reduced: self.reduced,
                reduce_seconds: self.reduce_seconds,
                found_after_cases: self.found_after.0,
                found_after_seconds: self.found_after.1,
                shows: self.shows,
                stderr: stderr.clone(),
                replay: self.replay_command(subject, out),
                script: self.script.as_ref().map(|_| self.file().with_extension("py")),
            };
        breaches.iter().map(finding).collect()
    }

    fn replay_command(&self, subject: &Subject, out: &Path) -> String {
        let text = |path: &Path| path.display().to_string();
        let mut words = vec![
            env::var("OFFCHECK_COMMAND").unwrap_or_else(|_| "offcheck".into()),
            "replay".into(),
            subject.backend.clone(),
        ];
        if !self.earlier.is_empty() {
            words.extend(["--same-process".into(), text(&out.join(self.earlier_folder()))]);
        }
        words.push(text(&self.source.clone().unwrap_or_else(|| out.join(self.file()))));
        if subject.devices != Devices::Sim {
            words.extend(["--devices".into(), subject.devices.to_string()]);
        }
        words.extend(subject.python.iter().flat_map(|python| ["--python".into(), text(python)]));
        let quote =
            |word: &String| match word.chars().all(|c| c.is_ascii_alphanumeric() || "=./-_".contains(c)) {
                true => word.clone(),
                false => shlex::try_quote(word).map_or_else(|_| word.clone(), Into::into),
            };
        words.iter().map(quote).collect::<Vec<_>>().join(" ")
    }
}

/// What sets a reduced case apart: what is unusual in it, and if no feature is, where it was placed.
fn needs_of(failure: &Failure) -> Vec<Trait> {
    let traits = &failure.traits;
    let distinctive = traits.iter().any(is_unusual_feature);
    let needs: Vec<_> =
        traits.iter().filter(|item| item.is_unusual() || (!distinctive && item.is_placement())).collect();
    if needs.is_empty() {
        traits.iter().filter(|item| matches!(item, Trait::Operation(_))).collect()
    } else {
        needs
    }
}

fn is_unusual_feature(item: Trait) -> bool {
    matches!(item, Trait::Feature(_)) && item.is_unusual()
}
