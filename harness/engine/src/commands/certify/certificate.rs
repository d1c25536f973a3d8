//! What a certificate says, as JSON and as Markdown.

use std::{collections::BTreeMap, path::Path};

use itertools::Itertools;
use offcheck_protocol::Clause;
use serde_json::{Value, json};
use strum::VariantArray;

use super::{Level, Quota};
use crate::{
    report::{CERTIFICATE, OutFolder, READABLE_CERTIFICATE, Report, Standing, Status, View, by_cause, text},
    support::error::Result,
};

const FORMAT: u32 = 1;
const OBSTACLES: [(Standing, &str); 3] = [
    (Standing::KnownToFail, "known to fail"),
    (Standing::NotClaimed, "not claimed"),
    (Standing::NotExercised, "too seldom exercised"),
];

pub struct Certificate<'a> {
    report: &'a Report,
    quota: Quota,
    pub level: Option<Level>,
    /// For each level, the clauses that keep it from being reached, and why.
    unmet: BTreeMap<Level, BTreeMap<Clause, Standing>>,
}

impl<'a> Certificate<'a> {
    /// For a complete run that met its quota and found nothing new.
    pub fn new(report: &'a Report, quota: Quota) -> Self {
        let unmet: BTreeMap<_, _> =
            Level::VARIANTS.iter().map(|level| (*level, unmet(report, *level, quota))).collect();
        let level = unmet.iter().filter(|(_, clauses)| clauses.is_empty()).map(|(level, _)| *level).max();
        Self { report, quota, level, unmet }
    }

    fn claims(&self) -> Vec<Clause> {
        let claimed = self.report.clauses.iter().filter(|(_, tally)| tally.status != Status::NotClaimed);
        claimed.map(|(clause, _)| *clause).collect()
    }

    /// The contents of `certificate.json`, which docs/reference/reports.md describes.
    fn json(&self) -> Value {
        let report = self.report;
        let skipped = report.replays.iter().filter(|replay| replay.skipped.is_some()).count();
        let outcome = |standing, exercised| json!({ "outcome": standing, "exercised": exercised });
        let invariants = report.invariants.iter();
        let invariants = invariants.map(|(it, tally)| (it, outcome(report.standing(*it), tally.exercised)));
        let clauses = report.clauses.iter();
        let clauses = clauses.map(|(it, tally)| (it, outcome(report.clause_standing(*it), tally.exercised)));
        let known_failures = by_cause(&report.findings).map(|group| {
            let (first, clauses) = (&group[0], group.iter().map(|finding| finding.clause).collect_vec());
            json!({ "id": first.cause, "reason": first.reason, "clauses": clauses, "witness": first.case })
        });
        json!({
            "format": FORMAT,
            "clean": report.findings.is_empty(),
            "level": self.level,
            "unmet": self.unmet,
            "offcheck": report.offcheck,
            "backend": report.backend,
            "library": report.library,
            "devices": report.devices,
            "seed": report.seed,
            "cases": report.cases,
            "cases_digest": report.cases_digest,
            "corpus": { "replayed": report.replays.len() - skipped, "skipped": skipped },
            "required_per_invariant": self.quota.0,
            "required_per_clause": self.quota.per_clause(),
            "claims": self.claims(),
            "invariants": BTreeMap::from_iter(invariants),
            "clauses": BTreeMap::from_iter(clauses),
            "known_failures": known_failures.collect_vec(),
        })
    }

    /// Such as "level offload, 2 known failures, 29 of 66 clauses claimed, after 329 cases with --exercises 200".
    pub fn headline(&self) -> String {
        let level = self.level.map_or("no level".into(), |level| format!("level {level}"));
        let known = match by_cause(&self.report.findings).count() {
            0 => "no known failures".into(),
            known => text::count(known, "known failure"),
        };
        let (claimed, all) = (self.claims().len(), self.report.clauses.len());
        let (cases, quota) = (text::count(self.report.cases as usize, "case"), self.quota.0);
        format!(
            "{level}, {known}, {claimed} of {all} clauses claimed, after {cases} with --exercises {quota}"
        )
    }

    /// Each level, and either "reached" or what is in its way beyond what blocks the levels below.
    pub fn levels(&self) -> Vec<(Level, String)> {
        let (mut below, mut lines) = (&BTreeMap::new(), Vec::new());
        for (level, unmet) in &self.unmet {
            let mut reasons =
                Vec::from_iter((!below.is_empty()).then(|| "needs the level before".to_owned()));
            for (standing, words) in OBSTACLES {
                let own =
                    unmet.keys().filter(|it| unmet[*it] == standing && !below.contains_key(*it)).join(", ");
                reasons.extend((!own.is_empty()).then(|| format!("{words}: {own}")));
            }
            let unreached = format!("not reached ({})", reasons.join("; "));
            lines.push((*level, if unmet.is_empty() { "reached".into() } else { unreached }));
            below = unmet;
        }
        lines
    }

    /// Writes both forms beside the report.
    pub fn save(&self) -> Result<()> {
        let out = OutFolder::open(&self.report.folder)?;
        let own = json!({ "certificate": self.json(), "headline": self.headline(), "levels": self.levels() });
        out.write(Path::new(READABLE_CERTIFICATE), &View::of(self.report).certificate(&own))?;
        out.write(Path::new(CERTIFICATE), &format!("{:#}\n", own["certificate"]))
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
