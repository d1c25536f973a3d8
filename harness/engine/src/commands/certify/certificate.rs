//! What a certificate says, as JSON and as Markdown.

use std::{collections::BTreeMap, path::Path};

use offcheck_protocol::{Clause, Devices, Invariant};
use serde::Serialize;
use strum::VariantArray;

use super::{Level, Quota};
use crate::{
    report::{
        CERTIFICATE, Library, OutFolder, READABLE_CERTIFICATE, Report, Standing, Status, by_cause, markdown,
        text,
    },
    support::error::Result,
};

const FORMAT: u32 = 1;

/// The contents of `certificate.json`, which docs/reference/reports.md describes.
#[derive(Serialize)]
pub struct Certificate<'a> {
    format: u32,
    /// No known failures.
    clean: bool,
    pub level: Option<Level>,
    /// For each level, the clauses that keep it from being reached, and why.
    unmet: BTreeMap<Level, BTreeMap<Clause, Standing>>,
    offcheck: &'a str,
    backend: &'a str,
    library: &'a Library,
    devices: Devices,
    seed: Option<u64>,
    cases: u64,
    cases_digest: &'a str,
    corpus: Corpus,
    required_per_invariant: u64,
    required_per_clause: u64,
    claims: Vec<Clause>,
    invariants: BTreeMap<Invariant, Outcome>,
    clauses: BTreeMap<Clause, Outcome>,
    known_failures: Vec<KnownFailure<'a>>,
    #[serde(skip)]
    report: &'a Report,
}

#[derive(Serialize)]
struct Corpus {
    replayed: usize,
    skipped: usize,
}

#[derive(Serialize)]
struct Outcome {
    outcome: Standing,
    exercised: u64,
}

#[derive(Serialize)]
struct KnownFailure<'a> {
    id: &'a str,
    reason: Option<&'a str>,
    clauses: Vec<Clause>,
    witness: &'a Path,
}

impl<'a> Certificate<'a> {
    /// For a complete run that met its quota and found nothing new.
    pub fn new(report: &'a Report, quota: Quota) -> Self {
        let unmet: BTreeMap<_, _> =
            Level::VARIANTS.iter().map(|level| (*level, unmet(report, *level, quota))).collect();
        let skipped = report.replays.iter().filter(|replay| replay.skipped.is_some()).count();
        let claimed = report.clauses.iter().filter(|(_, tally)| tally.status != Status::NotClaimed);
        let known_failures = by_cause(&report.findings).map(|group| KnownFailure {
            id: &group[0].cause,
            reason: group[0].reason.as_deref(),
            clauses: group.iter().map(|finding| finding.clause).collect(),
            witness: &group[0].case,
        });
        let invariants = report.invariants.iter().map(|(name, tally)| {
            (*name, Outcome { outcome: report.standing(*name), exercised: tally.exercised })
        });
        let clauses = report.clauses.iter().map(|(name, tally)| {
            (*name, Outcome { outcome: report.clause_standing(*name), exercised: tally.exercised })
        });
        Self {
            format: FORMAT,
            clean: report.findings.is_empty(),
            level: unmet.iter().filter(|(_, clauses)| clauses.is_empty()).map(|(level, _)| *level).max(),
            unmet,
            offcheck: &report.offcheck,
            backend: &report.backend,
            library: &report.library,
            devices: report.devices,
            seed: report.seed,
            cases: report.cases,
            cases_digest: &report.cases_digest,
            corpus: Corpus { replayed: report.replays.len() - skipped, skipped },
            required_per_invariant: quota.0,
            required_per_clause: quota.per_clause(),
            claims: claimed.map(|(clause, _)| *clause).collect(),
            invariants: invariants.collect(),
            clauses: clauses.collect(),
            known_failures: known_failures.collect(),
            report,
        }
    }

    /// Such as "level offload, 2 known failures, 29 of 66 clauses claimed, after 329 cases with --exercises 200".
    pub fn headline(&self) -> String {
        let level = self.level.map_or("no level".into(), |level| format!("level {level}"));
        let known = match self.known_failures.len() {
            0 => "no known failures".into(),
            known => text::count(known, "known failure"),
        };
        let (claimed, all) = (self.claims.len(), self.clauses.len());
        let (cases, quota) = (text::count(self.cases as usize, "case"), self.required_per_invariant);
        format!(
            "{level}, {known}, {claimed} of {all} clauses claimed, after {cases} with --exercises {quota}"
        )
    }

    /// Each level, and either "reached" or what is in its way beyond what blocks the levels below.
    pub fn levels(&self) -> Vec<(Level, String)> {
        let mut below = &BTreeMap::new();
        let mut lines = Vec::new();
        for (level, unmet) in &self.unmet {
            let because = |standing: Standing| {
                let own =
                    unmet.iter().filter(|(clause, why)| **why == standing && !below.contains_key(*clause));
                let names: Vec<_> = own.map(|(clause, _)| clause.to_string()).collect();
                let word = if standing == Standing::NotExercised {
                    "too seldom exercised".into()
                } else {
                    standing.to_string()
                };
                (!names.is_empty()).then(|| format!("{word}: {}", names.join(", ")))
            };
            let mut reasons: Vec<_> =
                (!below.is_empty()).then(|| "needs the level before".to_owned()).into_iter().collect();
            reasons.extend(
                [Standing::KnownToFail, Standing::NotClaimed, Standing::NotExercised]
                    .into_iter()
                    .filter_map(because),
            );
            lines.push((
                *level,
                if unmet.is_empty() {
                    "reached".into()
                } else {
                    format!("not reached ({})", reasons.join("; "))
                },
            ));
            below = unmet;
        }
        lines
    }

    fn markdown(&self) -> String {
        let mut levels = vec![vec!["Level".to_owned(), "Outcome".to_owned()]];
        levels.extend(self.levels().into_iter().map(|(level, outcome)| vec![format!("`{level}`"), outcome]));
        format!(
            "## Certificate for {}: {}\n\n{}\
             - Every claimed invariant was exercised in at least {}. A level needs {} for each of its clauses.\n\
             - Of the corpus, {} ran and {} did not apply.\n\n{}\n{}{}",
            markdown::code(&text::title(self.library)),
            self.headline(),
            markdown::facts(self.report),
            text::count(self.required_per_invariant as usize, "case"),
            self.required_per_clause,
            text::count(self.corpus.replayed, "case"),
            self.corpus.skipped,
            markdown::table(&levels),
            markdown::invariants(self.report),
            markdown::known_failures(self.report),
        )
    }

    /// Writes both forms beside the report.
    pub fn save(&self) -> Result<()> {
        let out = OutFolder::open(&self.report.folder)?;
        let json = serde_json::to_string_pretty(self).expect("its report was written as JSON");
        out.write(Path::new(READABLE_CERTIFICATE), &self.markdown())?;
        out.write(Path::new(CERTIFICATE), &(json + "\n"))
    }
}

fn unmet(report: &Report, level: Level, quota: Quota) -> BTreeMap<Clause, Standing> {
    let obstacle = |clause| match report.clause_standing(clause) {
        Standing::Held if report.clauses[&clause].exercised >= quota.per_clause() => None,
        Standing::Held => Some((clause, Standing::NotExercised)),
        standing => Some((clause, standing)),
    };
    level.clauses().filter_map(obstacle).collect()
}
