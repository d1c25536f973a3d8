//! `report.html`: one page, with no scripts and nothing to fetch.

mod diagram;
mod race;

use std::{fs, path::Path};

use minijinja::{Environment, Value, context, value::Serde};
use offcheck_protocol::Invariant;

use super::{Finding, Report, Standing, by_cause, models, text};
use crate::support::error::Exit;

/// A case that could not be reduced may be a whole imported model, which belongs in its own file.
const MOST_QUOTED_BYTES: usize = 32 << 10;

pub fn render(report: &Report) -> String {
    let causes = |findings, known| -> Vec<_> {
        by_cause(findings).filter(|group| group[0].known == known).map(|group| cause(report, group)).collect()
    };
    let tone = match report.exit() {
        Exit::Violated => "violated",
        Exit::Clean if report.findings.is_empty() => "held",
        Exit::Clean => "known-to-fail",
        Exit::Usage | Exit::Error => "no-verdict",
    };
    let page = context! {
        tone,
        report => Serde(report),
        title => text::title(&report.library),
        hardware => text::hardware(&report.library, report.devices),
        verdict => text::verdict(report),
        effort => text::effort(report),
        caveats => text::caveats(&report.library),
        omissions => Serde(text::omissions(report)),
        grid => Serde(models::table(&report.models, true)),
        tally => models::tally(&report.models),
        change => report.change.as_ref().map(|it| it.headline()),
        coverage => report.coverage.as_ref().map(|it| context! { headline => it.headline(), gaps => Serde(it.gaps()) }),
        unstarted => text::UNSTARTED,
        untaken => text::UNTAKEN,
        stale_advice => text::STALE,
        invariants => report.invariants.keys().map(|each| invariant(report, *each)).collect::<Vec<_>>(),
        new => causes(&report.findings, false),
        known => causes(&report.findings, true),
        advisories => causes(&report.advisories, false),
    };
    let mut environment = Environment::new();
    // The endings of these names are what switches escaping on.
    let html = environment
        .add_template("style.html", include_str!("style.css"))
        .and_then(|()| environment.add_template("cause.html", include_str!("cause.html")))
        .and_then(|()| environment.render_named_str("page.html", include_str!("page.html"), page))
        .expect("the templates are valid");
    // Escaping leaves control characters in.
    text::indented(&html, "")
}

fn badge(standing: Standing) -> Value {
    context! { class => Serde(standing), word => standing.to_string() }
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
        gaps => report.gaps(invariant),
        clauses => clauses.collect::<Vec<_>>(),
    }
}

fn cause(report: &Report, group: &[Finding]) -> Value {
    let first = &group[0];
    let quoted = |file: &Path| {
        fs::read_to_string(report.folder.join(file)).ok().filter(|text| text.len() <= MOST_QUOTED_BYTES)
    };
    context! {
        first => Serde(first),
        others => Serde(&group[1..]),
        promise => first.clause.promise(),
        cases => text::count(first.count as usize, "case"),
        caveat => first.shows.caveat(),
        whereabouts => Serde(models::whereabouts(first)),
        diagram => Serde(diagram::lay_out(&first.tree)),
        race => first.evidence.as_ref().and_then(|it| it.race()).map(race::lanes),
        case => quoted(&first.case),
        script => first.script.as_deref().and_then(quoted),
    }
}
