//! `summary.md`, and the pieces that other Markdown is made of.

use std::fmt::{self, Display, Formatter};

use super::{
    Finding, Report, Standing, by_cause, models,
    text::{self, count, indented, plain},
};

/// GitHub drops a summary of more than 1 MiB, and the page has every finding anyway.
const MOST_DETAILED: usize = 20;

/// Text from a backend as a code span. Escapes would not do: GitHub links addresses and @names in
/// spite of them.
pub fn code(text: &str) -> String {
    let text = plain(text);
    let ticks = "`".repeat(longest_run_of_ticks(&text) + 1);
    let pad = if text.is_empty() || text.contains('`') { " " } else { "" };
    format!("{ticks}{pad}{text}{pad}{ticks}")
}

/// Several lines from a backend, in a fence that none of them can close.
fn fenced(text: &str) -> String {
    let fence = "`".repeat((longest_run_of_ticks(text) + 1).max(3));
    format!("{fence}text\n{}{fence}\n", indented(text, ""))
}

fn longest_run_of_ticks(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}

/// A table whose first row is its header. A pipe ends a cell even inside a code span.
pub fn table(rows: &[Vec<String>]) -> String {
    let line = |cells: &Vec<String>| {
        let cells: Vec<_> = cells.iter().map(|cell| cell.replace('|', "\\|")).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let rule = format!("{}|\n", "|---".repeat(rows[0].len()));
    [line(&rows[0]), rule].into_iter().chain(rows[1..].iter().map(line)).collect()
}

/// A standing, in bold if it is bad news.
pub fn standing(standing: Standing) -> String {
    match standing {
        Standing::Violated | Standing::KnownToFail => format!("**{standing}**"),
        _ => standing.to_string(),
    }
}

/// What ran, where and for how long, as a list.
pub fn facts(report: &Report) -> String {
    let Report { library, devices, offcheck, .. } = report;
    let torch = library.torch.as_ref().map_or(String::new(), |torch| format!(" and torch {}", code(torch)));
    let lines = [
        format!("Ran on {}, with offcheck {}{torch}.", text::hardware(library, *devices), code(offcheck)),
        format!("{}.", text::effort(report)),
    ];
    let omissions = text::omissions(report).into_iter().map(|(what, why)| format!("{what}: {}", code(why)));
    lines
        .into_iter()
        .chain(text::caveats(library))
        .chain(omissions)
        .map(|line| format!("- {line}\n"))
        .collect()
}

/// Every invariant, with its standing and count.
pub fn invariants(report: &Report) -> String {
    let mut rows = vec![["Invariant", "Outcome", "Cases", "Note"].map(String::from).to_vec()];
    rows.extend(report.invariants.iter().map(|(invariant, tally)| {
        let (outcome, gaps) = (standing(report.standing(*invariant)), report.gaps(*invariant));
        vec![format!("`{invariant}`"), outcome, tally.exercised.to_string(), gaps.unwrap_or_default()]
    }));
    table(&rows)
}

/// The known failures under a heading, if there are any.
pub fn known_failures(report: &Report) -> String {
    let items = by_cause(&report.findings).map(|group| &group[0]).filter(|cause| cause.known).map(|cause| {
        let reason = code(cause.reason.as_ref().unwrap_or(&cause.message));
        let real = if cause.real_models == Some(true) { " in real models" } else { "" };
        let real =
            models::some_of(&cause.models).map_or(real.into(), |shown| format!(" in {}", code(&shown)));
        format!("{} breaks `{}`{real}: {reason}", code(&cause.cause), cause.clause)
    });
    let skipped = report
        .skipped_known
        .iter()
        .map(|(id, why)| format!("{}: {}: {}", code(id), text::SKIPPED, code(why)));
    section("Known failures", items) + &section("Skipped known failures", skipped)
}

fn real_models(report: &Report) -> String {
    if report.models.is_empty() {
        return String::new();
    }
    let mut rows = models::table(&report.models, true);
    for (index, row) in rows.iter_mut().enumerate() {
        let named = if index == 0 { row.len() } else { 1 };
        row[..named].iter_mut().for_each(|cell| *cell = code(cell));
    }
    let omissions = models::omissions(&report.models).into_iter();
    let notes: String = omissions.map(|(what, why)| format!("- {what}: {}\n", code(&why))).collect();
    let grid = if rows.is_empty() { String::new() } else { table(&rows) };
    format!("\n### Models\n\n- {}.\n{notes}\n{grid}", models::tally(&report.models))
}

fn section(heading: &str, items: impl Iterator<Item = String>) -> String {
    let list: String = items.map(|item| format!("- {item}\n")).collect();
    if list.is_empty() { list } else { format!("\n### {heading}\n\n{list}") }
}

pub struct Summary<'a>(pub &'a Report);

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        writeln!(f, "## offcheck on {}: {}\n", code(&text::title(&report.library)), text::verdict(report))?;
        match report.started {
            true => write!(f, "{}\n{}", facts(report), invariants(report))?,
            false => writeln!(f, "{}", text::UNSTARTED)?,
        }
        write!(f, "{}", real_models(report))?;
        if let Some(change) = &report.change {
            writeln!(f, "\n### The change\n\n{}\n", change.headline())?;
            change.shown().try_for_each(|line| writeln!(f, "- {}", code(&line)))?;
        }
        report.errors.iter().try_for_each(|error| write!(f, "\n### Error\n\n{}", fenced(error)))?;
        let new: Vec<_> = by_cause(&report.findings).filter(|group| !group[0].known).collect();
        new.iter().take(MOST_DETAILED).try_for_each(|group| detail(f, group))?;
        let fixed = report.baseline.iter().flat_map(|baseline| &baseline.fixed);
        let fixed = fixed.map(|fixed| format!("{}: {}", code(&fixed.id), code(&fixed.message)));
        let brief = |finding: &Finding| {
            let why = finding.reason.as_ref().map_or(String::new(), |why| format!(" ({})", code(why)));
            format!("`{}`: {}{why}", finding.clause, code(&finding.message))
        };
        let stale = report.stale.iter().map(|id| format!("{}: {}", code(id), text::STALE));
        write!(
            f,
            "{}{}{}{}{}",
            section("More new findings", new.iter().skip(MOST_DETAILED).map(|group| brief(&group[0]))),
            section("Fixed since the baseline", fixed),
            section("Stale known failures", stale),
            known_failures(report),
            section("Advisories: not promised, so they fail nothing", report.advisories.iter().map(brief)),
        )
    }
}

fn detail(f: &mut Formatter<'_>, group: &[Finding]) -> fmt::Result {
    let first = &group[0];
    writeln!(f, "\n### New: {}, in {}\n", code(&first.cause), count(first.count as usize, "case"))?;
    write!(f, "{}", fenced(&text::Cause(group).to_string()))?;
    first
        .script
        .iter()
        .try_for_each(|script| writeln!(f, "\nPlain script: {}", code(&script.to_string_lossy())))
}
