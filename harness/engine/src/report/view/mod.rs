//! A report as people read it: in a terminal, as Markdown, and as one page with no scripts and nothing to fetch.
//!
//! Its facts are gathered once, here, and a template lays them out for each.

mod diagram;
mod race;
mod templates;

use std::{fmt, fs};

use itertools::Itertools;
use minijinja::{Value, context, value::Serde};
use offcheck_protocol::Invariant;

use super::{Finding, Report, Standing, Status, by_cause, drawing, markdown, models, text};
use crate::support::error::Exit;

/// A case that could not be reduced may be a whole imported model, which belongs in its own file.
const MOST_QUOTED_BYTES: usize = 32 << 10;

pub struct View(Value);

impl View {
    pub fn of(report: &Report) -> Self {
        let causes = |findings, known| {
            by_cause(findings).filter(|group| group[0].known == known).map(cause).collect_vec()
        };
        let tone = match report.exit() {
            Exit::Violated => "violated",
            Exit::Clean if report.findings.is_empty() => "held",
            Exit::Clean => "known-to-fail",
            Exit::Usage | Exit::Error => "no-verdict",
        };
        // One mistake of an adapter's comes up in case after case.
        let errors = report.errors.iter().dedup_by_with_count(|a, b| a.lines().next() == b.lines().next());
        let folder = report.folder.clone();
        let located = move |file: &str| folder.join(file).display().to_string();
        let folder = report.folder.clone();
        let quoted = move |file: &str| {
            fs::read_to_string(folder.join(file)).ok().filter(|text| text.len() <= MOST_QUOTED_BYTES)
        };
        Self(context! {
            tone,
            report => Serde(report),
            title => text::title(&report.library),
            hardware => text::hardware(&report.library, report.devices),
            verdict => text::verdict(report),
            effort => text::effort(report),
            caveats => text::caveats(&report.library),
            omissions => Serde(text::omissions(report)),
            models => context! {
                grid => Serde(models::table(&report.models, true)),
                aligned => models::aligned(&report.models),
                tally => models::tally(&report.models),
                omissions => Serde(models::omissions(&report.models)),
            },
            change => report.change.as_ref().map(|it| context! { headline => it.headline(), unreached => it.shown() }),
            coverage => report.coverage.as_ref().map(|it| context! { headline => it.headline(), gaps => Serde(it.gaps()) }),
            unstarted => "The run did not start, so nothing was tested.",
            untaken => "Not tested, as the backend has not opted in",
            skipped_advice => "this known failure excuses nothing here, for its witness does not apply",
            stale_advice => text::STALE,
            invariants => report.invariants.keys().map(|each| invariant(report, *each)).collect_vec(),
            new => causes(&report.findings, false),
            known => causes(&report.findings, true),
            advisories => causes(&report.advisories, false),
            fixed => Serde(report.baseline.iter().flat_map(|baseline| &baseline.fixed).collect_vec()),
            errors => Serde(errors.collect_vec()),
            located => Value::from_function(located),
            quoted => Value::from_function(quoted),
        })
    }

    /// What follows the findings in a terminal.
    pub fn terminal(&self) -> String {
        templates::render("summary.txt", self.0.clone())
    }

    pub fn markdown(&self) -> String {
        templates::render("summary.md", self.0.clone())
    }

    pub fn page(&self) -> String {
        // Escaping leaves control characters in.
        text::indented(&templates::render("page.html", self.0.clone()), "")
    }

    /// `own` has what a certificate says beyond its report.
    pub fn certificate(&self, own: &serde_json::Value) -> String {
        templates::render("certificate.md", context! { ..self.0.clone(), ..Value::from(Serde(own)) })
    }
}

/// The findings of one cause, as a terminal shows them.
pub fn show_cause(group: &[Finding]) -> String {
    templates::render("cause.txt", context! { cause => cause(group) })
}

/// The new findings and the summary, as the command prints them.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", text::setting(&self.library, self.devices))?;
        for group in by_cause(&self.findings).filter(|group| !group[0].known) {
            writeln!(f, "{}", show_cause(group))?;
        }
        f.write_str(&View::of(self).terminal())
    }
}

fn badge(standing: Standing) -> Value {
    context! { class => Serde(standing), word => standing.to_string(), markdown => markdown::standing(standing) }
}

fn invariant(report: &Report, invariant: Invariant) -> Value {
    let clauses = report.clauses_of(invariant).map(|(clause, tally)| {
        context! {
            name => clause.to_string(),
            promise => clause.promise(),
            standing => badge(report.clause_standing(clause)),
            exercised => tally.exercised,
        }
    });
    context! {
        name => invariant.to_string(),
        standing => badge(report.standing(invariant)),
        exercised => report.invariants[&invariant].exercised,
        tested => report.invariants[&invariant].status >= Status::Held,
        gaps => report.gaps(invariant),
        clauses => clauses.collect::<Vec<_>>(),
    }
}

fn cause(group: &[Finding]) -> Value {
    let first = &group[0];
    context! {
        first => Serde(first),
        others => Serde(&group[1..]),
        promise => first.clause.promise(),
        cases => text::count(first.count as usize, "case"),
        caveat => first.shows.caveat(),
        whereabouts => Serde(models::whereabouts(first)),
        drawing => drawing::as_text(&first.tree),
        diagram => Serde(diagram::lay_out(&first.tree)),
        race => first.evidence.as_ref().and_then(|it| it.race()).map(race::lanes),
    }
}
