//! Reports as a terminal shows them.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use offcheck_protocol::Devices;

use super::phrases::unprintable;
pub use super::phrases::{count, indented, plain};
use super::{Baseline, ChangedLine, Finding, Library, Report, Row, Status, by_cause, models};
use crate::support::error::Exit;

/// Such as "accelerate 1.16.0 on 2 simulated CUDA devices".
pub fn setting(library: &Library, devices: Devices) -> String {
    let torch = library.torch.as_ref().map_or(String::new(), |torch| format!(" with torch {}", plain(torch)));
    format!("{}{torch} on {}", title(library), hardware(library, devices))
}

/// Such as "accelerate 1.16.0".
pub fn title(library: &Library) -> String {
    plain(format!("{} {}", library.name, library.version).trim_end())
}

/// Such as "2 simulated CUDA devices".
pub fn hardware(library: &Library, devices: Devices) -> String {
    match (devices, library.accelerators) {
        (Devices::Cpu, _) => "the CPU".to_owned(),
        (Devices::Sim, count) => format!("{count} simulated CUDA devices"),
        (Devices::Cuda, count) => format!("{count} real CUDA device{}", if count == 1 { "" } else { "s" }),
    }
}

/// What a reader must know before trusting the tallies. None of it is the backend's own text.
pub fn caveats(library: &Library) -> Vec<String> {
    let added: Vec<_> = library.added_by_adapter.iter().map(ToString::to_string).collect();
    let observer = match library.self_observed {
        true => "The backend reports its own observations.",
        false => "offcheck's own code made the observations.",
    };
    let adapter = match added.is_empty() {
        true => "The adapter adds no operation to the library.".to_owned(),
        false => format!("The adapter adds these operations to the library: {}.", added.join(", ")),
    };
    vec![observer.to_owned(), adapter]
}

const UNCHECKED: &str =
    "The excuses of known failures went unchecked, and may hide a regression that --baseline would show. Why";
pub const UNSTARTED: &str = "The run did not start, so nothing was tested.";
pub const UNTAKEN: &str = "Not tested, as the backend has not opted in";
const UNCLEAR: &str = "The baseline does not pass this case either, so the change may only have uncovered it";

/// What went unjudged, each with a word on why that may be the backend's own text.
pub fn omissions(report: &Report) -> Vec<(String, &str)> {
    let declined = report.declined.iter().max_by_key(|(_, count)| **count).map(|(reason, _)| {
        let times = report.declined_cases.unwrap_or_else(|| report.declined.values().sum());
        (
            format!(
                "The adapter declined a step of {times} of {}, most often with",
                count(report.cases as usize, "case")
            ),
            reason.as_str(),
        )
    });
    let reasons: Vec<_> = report.replays.iter().filter_map(|replayed| replayed.skipped.as_deref()).collect();
    let skipped = reasons.first().map(|reason| {
        (
            format!(
                "Skipped {} of {}, the first because",
                reasons.len(),
                count(report.replays.len(), "stored case")
            ),
            *reason,
        )
    });
    let unchecked = report.unchecked_excuses.iter().map(|why| (UNCHECKED.to_owned(), why.as_str()));
    let unpromised = report.unpromised.iter().max_by_key(|(_, count)| **count).map(|(reason, _)| {
        let (times, cases) = (report.unpromised.values().sum::<u64>(), count(report.cases as usize, "case"));
        (format!("In {times} of {cases} a step was not promised, most often with"), reason.as_str())
    });
    let unclear =
        report.findings.iter().filter(|it| report.baseline.is_some() && !it.known && it.passes_on.is_none());
    let unclear: BTreeSet<_> = unclear.map(|finding| (UNCLEAR.to_owned(), finding.cause.as_str())).collect();
    declined.into_iter().chain(unpromised).chain(skipped).chain(unchecked).chain(unclear).collect()
}

/// Such as "2000 cases in 12.1 s, seed 7, shard 1/4".
pub fn effort(report: &Report) -> String {
    let seed = report.seed.map_or(String::new(), |seed| format!(", seed {seed}"));
    let shard =
        report.shard.map_or(String::new(), |shard| format!(", shard {}/{}", shard.index, shard.count));
    format!("{} in {:.1} s{seed}{shard}", count(report.cases as usize, "case"), report.seconds)
}

/// The findings of one cause.
pub struct Cause<'a>(pub &'a [Finding]);

impl Display for Cause<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let first = &self.0[0];
        let label = if first.known { "KNOWN" } else { "FAILED" };
        writeln!(f, "{label} {}: {}", first.clause, first.clause.promise())?;
        if first.site.is_some() {
            let rows = models::whereabouts(first)
                .into_iter()
                .map(|(label, text)| format!("{label:14}{}", text.replace('\n', " ")));
            write!(f, "\n{}\n", indented(&rows.collect::<Vec<_>>().join("\n"), "  "))?;
        } else {
            write!(f, "\n  The model as it should be:\n{}\n", Tree(&first.tree))?;
        }
        for (index, step) in first.steps.iter().enumerate() {
            let step = step.replace(unprintable, " ");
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
        if let Some(reason) = &first.reason {
            writeln!(f, "    This is the known bug {}: {}", plain(&first.cause), plain(reason))?;
        }
        write!(f, "{}", Change(first))?;
        if !first.suspects.is_empty() {
            writeln!(f, "    It runs these lines, and the nearest case that passes does not:")?;
        }
        for lines in first.suspects.chunk_by(|a, b| (&a.file, &a.function) == (&b.file, &b.function)) {
            writeln!(f, "      {}", plain(&format!("{}, in {}", lines[0].file, lines[0].function)))?;
            lines.iter().try_for_each(|it| writeln!(f, "      {:>6}  {}", it.line, plain(&it.text)))?;
        }
        first.shows.caveat().iter().try_for_each(|caveat| writeln!(f, "    {caveat}"))?;
        if !first.stderr.is_empty() {
            write!(f, "    The worker's standard error ends:\n{}", indented(&first.stderr, "      "))?;
        }
        write!(f, "\n    replay: {}", indented(&first.replay, ""))
    }
}

/// The baseline that passes a finding's case, if one does, and the changed lines that the case runs.
struct Change<'a>(&'a Finding);

impl Display for Change<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let lead = if self.0.changed.is_empty() { "" } else { " It runs these changed lines:" };
        match &self.0.passes_on {
            Some(baseline) => writeln!(f, "    This case passes on {}.{lead}", plain(baseline))?,
            None if lead.is_empty() => {}
            None => writeln!(f, "    This case ends in another way without the change.{lead}")?,
        }
        self.0.changed.iter().try_for_each(|ChangedLine { removed, line }| {
            let place = plain(&format!("{}:{}, in {}", line.file, line.line, line.function));
            writeln!(f, "      {place}\n        {} {}", if *removed { '-' } else { '+' }, plain(&line.text))
        })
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

pub const SKIPPED: &str = "this known failure excuses nothing here, for its witness does not apply";
pub const STALE: &str = "its witness no longer fails that way. Remove the entry, or narrow its versions.";

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        for (invariant, tally) in &report.invariants {
            let standing = report.standing(*invariant).to_string();
            let cases = if tally.status >= Status::Held {
                format!("{:>6} exercised", tally.exercised)
            } else {
                String::new()
            };
            let gaps = report.gaps(*invariant).map_or(String::new(), |gaps| format!("  ({gaps})"));
            writeln!(
                f,
                "{}",
                format!("  {:24}{standing:14}{cases}{gaps}", invariant.to_string()).trim_end()
            )?;
        }
        writeln!(f, "\n  {}", caveats(&report.library).join(" "))?;
        omissions(report).iter().try_for_each(|(what, why)| writeln!(f, "  {what}: {}", plain(why)))?;
        if !report.could_take_on.is_empty() {
            writeln!(f, "  {UNTAKEN}: {}", plain(&report.could_take_on.join(", ")))?;
        }
        writeln!(f)?;
        if !report.models.is_empty() {
            writeln!(f, "{}\n  {}.", models::aligned(&report.models), models::tally(&report.models))?;
            models::omissions(&report.models)
                .iter()
                .try_for_each(|(what, why)| writeln!(f, "  {what}: {}", plain(why)))?;
            writeln!(f)?;
        }
        report.coverage.iter().try_for_each(|coverage| writeln!(f, "{coverage}"))?;
        if let Some(change) = &report.change {
            writeln!(f, "  {}", change.headline())?;
            change.shown().try_for_each(|line| writeln!(f, "    {line}"))?;
            writeln!(f)?;
        }
        self.remarks(f)?;
        let (cases, hardware) =
            (count(report.cases as usize, "case"), hardware(&report.library, report.devices));
        writeln!(f, "{cases} on {hardware} in {:.1} s: {}.", report.seconds, verdict(report))
    }
}

impl Summary<'_> {
    /// The models that show a cause, the cases that are counted with it, and its script.
    fn pointers(&self, f: &mut Formatter<'_>, cause: &Finding) -> fmt::Result {
        if let Some((site, shown)) = cause.site.as_ref().zip(models::some_of(&cause.models)) {
            write!(
                f,
                "{}",
                indented(&format!("site: {}\nmodels: {shown}", plain(&site.key)), "           ")
            )?;
        }
        for other in by_cause(&cause.alike).map(|group| &group[0]) {
            let (case, needs) = (self.0.folder.join(&other.case), other.needs.join(", "));
            writeln!(f, "           alike: {}", plain(&format!("{} ({needs})", case.display())))?;
        }
        let script = cause.script.as_ref().map(|script| self.0.folder.join(script));
        script.iter().try_for_each(|script| writeln!(f, "           script: {}", script.display()))
    }

    fn remarks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Report { findings, advisories, stale, skipped_known, errors, .. } = self.0;
        let cases = |finding: &Finding| count(finding.count as usize, "case");
        for cause in by_cause(findings).map(|group| &group[0]) {
            let label = match (cause.known, &cause.reason) {
                (true, None) => "old",
                (true, Some(_)) => "known",
                (false, Some(_)) => "BROKEN",
                (false, None) => "NEW",
            };
            let about = plain(cause.reason.as_ref().unwrap_or(&cause.message));
            let real = if cause.real_models == Some(true) { ", in real models" } else { "" };
            writeln!(f, "  {label:9}{} ({}{real}): {about}", plain(&cause.cause), cases(cause))?;
            self.pointers(f, cause)?;
        }
        let fixed = self.0.baseline.as_ref().map_or(&[][..], |baseline| &baseline.fixed);
        fixed
            .iter()
            .try_for_each(|it| writeln!(f, "  fixed    {}: {}", plain(&it.id), plain(&it.message)))?;
        for advisory in advisories {
            writeln!(
                f,
                "  advisory {} ({}): {}",
                advisory.clause,
                cases(advisory),
                plain(&advisory.message)
            )?;
            advisory
                .reason
                .iter()
                .try_for_each(|why| writeln!(f, "           not promised: {}", plain(why)))?;
            self.pointers(f, advisory)?;
        }
        for (id, why) in skipped_known {
            writeln!(f, "  skipped  {}: {SKIPPED}: {}", plain(id), plain(why))?;
        }
        stale.iter().try_for_each(|id| writeln!(f, "  STALE    {}: {STALE}", plain(id)))?;
        // One mistake of an adapter's comes up in case after case.
        for alike in errors.chunk_by(|a, b| a.lines().next() == b.lines().next()) {
            let times = if alike.len() > 1 { format!(", {} times", alike.len()) } else { String::new() };
            write!(f, "  ERROR{times}\n{}", indented(&alike[0], "    "))?;
        }
        if findings.len() + fixed.len() + advisories.len() + stale.len() + skipped_known.len() + errors.len()
            > 0
        {
            writeln!(f)?;
        }
        Ok(())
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
    let explained = by_cause(&report.findings).filter(|it| !it[0].known && it[0].reason.is_some()).count();
    let mut parts = vec![match (report.exit(), causes(false)) {
        (Exit::Error, _) if !report.errors.is_empty() => {
            format!("no verdict, after {}", count(report.errors.len(), "error"))
        }
        (Exit::Error, _) if report.is_mostly_declined() => {
            "no verdict, as the adapter declined most cases".to_owned()
        }
        (Exit::Error, _) if report.complete => "no verdict, as nothing was exercised".to_owned(),
        (Exit::Error, _) => "no verdict".to_owned(),
        (_, 0) => "no new findings".to_owned(),
        (_, new) if explained == 0 => count(new, "new finding"),
        (_, all) => format!("{}, {explained} of them known", count(all, "finding")),
    }];
    let broken = report.new_findings().filter(|it| it.site.is_some()).flat_map(|it| &it.models);
    let is_named = |name: &&String| report.models.get(*name).is_some_and(|it| it.generated.is_none());
    match Vec::from_iter(BTreeSet::from_iter(broken.filter(is_named)))[..] {
        [] => {}
        [only] => parts[0] = format!("{} fails when offloaded, with {}", plain(only), parts[0]),
        ref all => parts[0] = format!("{} models fail when offloaded, with {}", all.len(), parts[0]),
    }
    let old = by_cause(&report.findings).filter(|group| group[0].known && group[0].reason.is_none()).count();
    parts.extend((causes(true) > old).then(|| count(causes(true) - old, "known failure")));
    if let Some(Baseline { name, fixed, .. }) = &report.baseline {
        parts.push(format!("{old} old and {} fixed since {}", fixed.len(), plain(name)));
    }
    parts.extend((!report.stale.is_empty()).then(|| format!("{} stale", report.stale.len())));
    parts.extend((!report.complete).then(|| "incomplete".to_owned()));
    parts.join(", ")
}
