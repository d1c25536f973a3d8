//! Reports as a terminal shows them.

use std::fmt::{self, Display, Formatter};

use offcheck_protocol::Devices;

use super::{Finding, Library, Report, Row, Shows, Status, by_cause};
use crate::error::Exit;

/// The longest that a line from a backend is shown. The report has all of it.
const LINE: usize = 300;

/// Text from a backend, made safe for a terminal: one line, with no control characters.
pub fn plain(text: &str) -> String {
    let words: Vec<_> =
        text.split(|c: char| c.is_control()).filter(|part| !part.trim().is_empty()).map(str::trim).collect();
    let line = words.join(" ");
    if line.chars().count() > LINE { line.chars().take(LINE).chain("...".chars()).collect() } else { line }
}

/// Several lines from a backend, each made safe and indented.
pub fn indented(text: &str, indent: &str) -> String {
    text.lines().map(|line| format!("{indent}{}\n", line.replace(|c: char| c.is_control(), " "))).collect()
}

/// Such as "accelerate 1.16.0 on 2 simulated CUDA devices".
pub fn setting(library: &Library, devices: Devices) -> String {
    let devices = match (devices, library.accelerators) {
        (Devices::Cpu, _) => "the CPU".to_owned(),
        (Devices::Sim, count) => format!("{count} simulated CUDA devices"),
        (Devices::Cuda, count) => format!("{count} real CUDA device{}", if count == 1 { "" } else { "s" }),
    };
    let torch = library.torch.as_ref().map_or(String::new(), |torch| format!(" with torch {torch}"));
    plain(&format!("{} {}{torch} on {devices}", library.name, library.version))
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The findings of one cause.
pub struct Cause<'a>(pub &'a [Finding]);

impl Display for Cause<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let first = &self.0[0];
        writeln!(f, "FAILED {}: {}", first.clause, first.clause.promise())?;
        write!(f, "\n{}\n", Tree(&first.tree))?;
        for (index, step) in first.steps.iter().enumerate() {
            writeln!(f, "  {} {}. {step}", if index + 1 == first.step { '>' } else { ' ' }, index + 1)?;
        }
        if first.step > first.steps.len() {
            writeln!(f, "  > the models are dropped")?;
        }
        writeln!(f, "\n    {}", plain(&first.subject))?;
        writeln!(
            f,
            "      expected  {}\n      observed  {}",
            plain(&first.expected),
            plain(&first.observed)
        )?;
        first.origin.iter().try_for_each(|origin| writeln!(f, "      raised in {}", plain(origin)))?;
        self.0[1..]
            .iter()
            .try_for_each(|other| writeln!(f, "    also {}: {}", other.clause, plain(&other.message)))?;
        match first.shows {
            Shows::Always => {}
            Shows::Sometimes => writeln!(f, "    It shows only sometimes.")?,
            Shows::AfterEarlierCases => {
                writeln!(f, "    It shows only after earlier cases in the same process.")?
            }
        }
        if !first.stderr.is_empty() {
            write!(f, "    The worker's standard error ends:\n{}", indented(&first.stderr, "      "))?;
        }
        writeln!(f, "\n    replay: {}", first.replay)
    }
}

pub struct Tree<'a>(pub &'a [Row]);

impl Display for Tree<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let label = |row: &Row| {
            format!("{}{}{}", "  ".repeat(row.depth), if row.tensor { "." } else { "" }, row.name)
        };
        let widest =
            |of: &dyn Fn(&Row) -> String| self.0.iter().map(|row| of(row).chars().count()).max().unwrap_or(0);
        let (names, kinds) = (widest(&label), widest(&|row| row.what.clone()));
        for row in self.0 {
            let hooks = row.hooks.iter().map(|hook| format!("hook: {hook}"));
            let ties = (!row.tied_to.is_empty()).then(|| format!("tied to {}", row.tied_to.join(" and ")));
            let notes: Vec<_> = row.placement.iter().cloned().chain(hooks).chain(ties).collect();
            writeln!(
                f,
                "{}",
                format!("    {:names$}  {:kinds$}  {}", label(row), row.what, notes.join(", ")).trim_end()
            )?;
        }
        Ok(())
    }
}

/// What follows the findings: the tallies and the verdict.
pub struct Summary<'a>(pub &'a Report);

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        for (invariant, tally) in &report.invariants {
            let only_known = !report.new_findings().any(|finding| finding.invariant == *invariant);
            let status = if tally.status == Status::Violated && only_known {
                "known to fail".to_owned()
            } else {
                tally.status.to_string()
            };
            let cases = if tally.status >= Status::Held {
                format!("{:>6} exercised", tally.exercised)
            } else {
                String::new()
            };
            let clauses: Vec<_> =
                report.clauses.iter().filter(|(clause, _)| clause.invariant() == *invariant).collect();
            let claimed = clauses.iter().filter(|(_, tally)| tally.status != Status::NotClaimed).count();
            let part = if (1..clauses.len()).contains(&claimed) {
                format!("  ({claimed} of {} clauses claimed)", clauses.len())
            } else {
                String::new()
            };
            writeln!(f, "{}", format!("  {:24}{status:14}{cases}{part}", invariant.to_string()).trim_end())?;
        }
        writeln!(f)?;
        for cause in by_cause(&report.findings).map(|group| &group[0]) {
            let label = if cause.known { "known" } else { "NEW" };
            let about = cause.reason.as_ref().map_or_else(|| cause.message.clone(), Clone::clone);
            writeln!(
                f,
                "  {label:9}{} ({}): {}",
                plain(&cause.cause),
                count(cause.count as usize, "case"),
                plain(&about)
            )?;
            cause.script.iter().try_for_each(|script| {
                writeln!(f, "           script: {}", report.folder.join(script).display())
            })?;
        }
        for advisory in &report.advisories {
            writeln!(
                f,
                "  advisory {} ({}): {}",
                advisory.clause,
                count(advisory.count as usize, "case"),
                plain(&advisory.message)
            )?;
        }
        for id in &report.stale {
            writeln!(
                f,
                "  STALE    {}: its witness no longer fails that way. Remove the entry, or narrow its versions.",
                plain(id)
            )?;
        }
        report.errors.iter().try_for_each(|error| write!(f, "  ERROR\n{}", indented(error, "    ")))?;
        if !(report.findings.is_empty()
            && report.advisories.is_empty()
            && report.stale.is_empty()
            && report.errors.is_empty())
        {
            writeln!(f)?;
        }
        writeln!(
            f,
            "{} in {:.1} s: {}.",
            count(report.cases as usize, "case"),
            report.seconds,
            verdict(report)
        )
    }
}

/// The new findings and the summary, as the command prints them.
impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", setting(&self.library, self.devices))?;
        by_cause(&self.findings)
            .filter(|group| !group[0].known)
            .try_for_each(|group| writeln!(f, "{}", Cause(group)))?;
        Summary(self).fmt(f)
    }
}

pub fn verdict(report: &Report) -> String {
    let causes = |known| by_cause(&report.findings).filter(|group| group[0].known == known).count();
    let mut parts = vec![match (report.exit(), causes(false)) {
        (Exit::Error, _) if !report.errors.is_empty() => {
            format!("no verdict, after {}", count(report.errors.len(), "error"))
        }
        (Exit::Error, _) if report.complete => "no verdict, as nothing was exercised".to_owned(),
        (Exit::Error, _) => "no verdict".to_owned(),
        (_, 0) => "no new findings".to_owned(),
        (_, new) => count(new, "new finding"),
    }];
    parts.extend((causes(true) > 0).then(|| count(causes(true), "known failure")));
    parts.extend((!report.stale.is_empty()).then(|| format!("{} stale", report.stale.len())));
    parts.extend((!report.complete).then(|| "incomplete".to_owned()));
    parts.join(", ")
}
