//! A report as people read it: in a terminal, as Markdown, and as one page with no scripts and nothing to fetch.
//!
//! Its facts are gathered once, here, and a template lays them out for each.

mod diagram;
mod race;
mod screen;
mod templates;

use std::{
    collections::{BTreeMap, HashMap},
    fmt, fs,
};

use itertools::Itertools;
use minijinja::{Value, context, value::Serde};
use offcheck_protocol::Invariant;

use super::{Finding, Replayed, Report, Standing, Status, by_cause, drawing, markdown, models, steps, text};
use crate::support::error::Exit;

/// A case that could not be reduced may be a whole imported model, which belongs in its own file.
const MOST_QUOTED_BYTES: usize = 32 << 10;

pub struct View<'a> {
    report: &'a Report,
    facts: Value,
}

impl<'a> View<'a> {
    pub fn of(report: &'a Report) -> Self {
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
        let facts = context! {
            tone,
            report => Serde(report),
            title => text::title(&report.library),
            hardware => text::hardware(&report.library, report.devices),
            verdict => text::verdict(report),
            last_lines => [screen::place(report), screen::last_line(report)].join("\n"),
            excused => text::excused(report),
            replays => report.replays.iter().filter(|_| report.seed.is_none()).map(Replayed::line).collect_vec(),
            effort => text::effort(report),
            caveats => text::caveats(&report.library),
            omissions => Serde(text::omissions(report)),
            models => context! {
                grid => Serde(models::table(&report.models, true)),
                aligned => models::aligned(&report.models),
                accounts => Serde(BTreeMap::from_iter(report.models.iter().map(|(name, it)| (name, steps::account(it))))),
                findings => Serde(numbers_by_model(report)),
                tally => models::tally(&report.models),
                omissions => Serde(models::omissions(&report.models)),
            },
            change => report.change.as_ref().map(|it| context! { headline => it.headline(report.exit() == Exit::Violated), unreached => it.shown() }),
            combinations => report.combinations.map(|it| it.sentence()),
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
        };
        Self { report, facts }
    }

    /// The answer, as a terminal shows it.
    pub fn screen(&self) -> String {
        screen::screen(self.report, |number, group| {
            self.with("brief.txt", context! { number, cause => cause(group) })
        })
    }

    /// All that a terminal can show.
    pub fn whole(&self) -> String {
        templates::render("summary.txt", self.facts.clone())
    }

    pub fn markdown(&self) -> String {
        templates::render("summary.md", self.facts.clone())
    }

    pub fn page(&self) -> String {
        // Escaping leaves control characters in.
        text::indented(&templates::render("page.html", self.facts.clone()), "")
    }

    /// What a user can send to the library's maintainers about the findings of one cause.
    pub fn bug_report(&self, group: &[Finding]) -> String {
        self.with("bug.md", context! { cause => cause(group) })
    }

    /// `own` has what a certificate says beyond its report.
    pub fn certificate(&self, own: &serde_json::Value) -> String {
        self.with("certificate.md", Value::from(Serde(own)))
    }

    fn with(&self, template: &str, more: Value) -> String {
        templates::render(template, context! { ..self.facts.clone(), ..more })
    }
}

/// The findings of one cause in full, as plain text.
pub fn show_cause(group: &[Finding]) -> String {
    templates::render("cause.txt", context! { cause => cause(group) })
}

/// What the command prints. `{:#}` gives what it prints with `--verbose`.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let view = View::of(self);
        write!(
            f,
            "{}\n{}",
            text::setting_and_seed(self),
            if f.alternate() { view.whole() } else { view.screen() }
        )
    }
}

/// For each model, the numbers that its findings have on the page.
fn numbers_by_model(report: &Report) -> HashMap<&String, Vec<usize>> {
    let numbered = by_cause(&report.findings).sorted_by_key(|group| group[0].known).zip(1..);
    numbered.flat_map(|(group, number)| group[0].models.iter().map(move |it| (it, number))).into_group_map()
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
        title => first.heading(),
        promise => first.clause.promise(),
        at_fault => first.site.as_ref().and_then(|site| site.at_fault).map(models::whose),
        at_full_size => first.max_memory.as_deref().map(models::at_full_size),
        bug_report => first.bug_report().map(|file| file.display().to_string()),
        cases => text::count(first.count as usize, "case"),
        caveat => first.shows.caveat(),
        whereabouts => Serde(models::whereabouts(first)),
        drawing => drawing::as_text(&first.tree),
        diagram => Serde(diagram::lay_out(&first.tree)),
        race => first.evidence.as_ref().and_then(|it| it.race()).map(race::lanes),
    }
}
