//! The answer of a run, in one screen. All that it leaves out is in the report.

use itertools::Itertools;
use offcheck_protocol::Devices;

use crate::{
    report::{
        Finding, Model, ModelStatus, Replayed, Report, Standing, by_cause, models,
        phrases::{count, cut, indented, plain},
        steps, text,
    },
    support::error::Exit,
};

/// The lines of a run that passes, and of one that does not. Each leaves room for those that came before.
const PASSING_LINES: usize = 9;
const FAILING_LINES: usize = 47;
/// After the findings that are shown in full, so many lines are kept for the titles of the rest.
const KEPT_FOR_TITLES: usize = 6;
/// With more models, stored cases or errors than this, the rest are only counted.
const MOST_LISTED: usize = 3;
const ERROR_LINES: usize = 12;
const WIDTH: usize = 160;

/// `card` lays out one finding under its number.
pub fn screen(report: &Report, card: impl Fn(usize, &[Finding]) -> String) -> String {
    let end = [counts(report), place(report), last_line(report)];
    let mut rest = [models(report), replays(report), errors(report), untested(report)].concat();
    let (headline, unreached) = change(report);
    rest.extend(headline);
    if report.exit() == Exit::Clean {
        let room = PASSING_LINES - end.len();
        // A model's lines come first, and matter less than what was left out.
        rest.drain(..rest.len().saturating_sub(room));
        rest.extend(unreached.into_iter().take(room - rest.len()));
        return [&rest[..], &end].concat().join("\n") + "\n";
    }
    let (top, notes) = rest.split_at(models(report).len());
    let room = FAILING_LINES.saturating_sub(rest.len() + end.len() + 3);
    let parts = [top.to_vec(), findings(report, room, card), [notes, &end].concat()];
    parts.iter().filter(|part| !part.is_empty()).map(|part| format!("\n{}\n", part.join("\n"))).join("")
}

pub fn place(report: &Report) -> String {
    format!("Report: {}", report.folder.join("report.html").display())
}

pub fn last_line(report: &Report) -> String {
    let word = match report.exit() {
        Exit::Clean => "PASSED",
        Exit::Violated => "FAILED",
        _ => "ERROR",
    };
    let cases = count(report.cases as usize, "case");
    format!("{word}: {} ({cases} in {:.1} s).", text::answer(report), report.seconds)
}

/// As many as fit in full, and then titles.
fn findings(report: &Report, room: usize, card: impl Fn(usize, &[Finding]) -> String) -> Vec<String> {
    let new = by_cause(&report.findings).filter(|group| !group[0].known).collect_vec();
    let (mut lines, mut shown) = (Vec::new(), 0);
    while let Some(group) = new.get(shown) {
        let (card, kept) = (card(shown + 1, group), (new.len() - shown - 1).min(KEPT_FOR_TITLES));
        if shown > 0 && lines.len() + card.lines().count() + 1 + kept > room {
            break;
        }
        lines.extend(card.lines().take(room.saturating_sub(kept + 1).max(1)).chain([""]).map(str::to_owned));
        shown += 1;
    }
    let left = room.saturating_sub(lines.len());
    let titled = if new.len() - shown > left { shown + left.saturating_sub(1) } else { new.len() };
    lines.extend((shown..titled).map(|at| cut(&format!("{}. {}", at + 1, new[at][0].heading()), WIDTH)));
    lines.extend((titled < new.len()).then(|| format!("And {} more.", new.len() - titled)));
    lines.pop_if(|line| line.is_empty());
    lines
}

fn models(report: &Report) -> Vec<String> {
    let named = report.models.iter().filter(|(_, model)| model.generated.is_none()).collect_vec();
    let is_green = report.exit() == Exit::Clean;
    let of_one = |(source, model): &(&String, &Model)| {
        let account = steps::account(model);
        let layout = steps::held_layout(model).filter(|_| named.len() == 1);
        let layout = layout.map(|layout| ("holds", format!("in one tested layout, {layout}")));
        let account = account
            .into_iter()
            .map(|(label, text)| (if is_green && label == "fails" { "known" } else { label }, text));
        let rows = account.chain(layout).map(|(label, text)| format!("  {label:7}{}", plain(&text)));
        let name = model.architecture.as_ref().map_or(plain(source), |it| plain(&format!("{source} ({it})")));
        [format!("{name} with offloading:")].into_iter().chain(rows).collect_vec()
    };
    let lines = named.iter().filter(|(_, model)| !model.results.is_empty()).flat_map(of_one).collect_vec();
    let fits = named.len() <= MOST_LISTED && lines.len() <= if is_green { 4 } else { 12 };
    match fits || named.is_empty() {
        true => lines,
        false => vec![models::named_tally(&report.models).unwrap_or_default() + "."],
    }
}

fn replays(report: &Report) -> Vec<String> {
    let passed = |it: &&Replayed| it.outcome().0 == "passed";
    let all = report.replays.iter().filter(|_| report.seed.is_none()).collect_vec();
    let tally = all.iter().map(|it| it.outcome().0).counts().into_iter().sorted();
    let tally = tally.map(|(word, times)| format!("{times} {word}")).join(", ");
    let tally = (all.len() > MOST_LISTED).then(|| format!("{}: {tally}.", count(all.len(), "stored case")));
    let listed = all.iter().copied().filter(|it| tally.is_none() || !passed(it));
    let listed = listed.sorted_by_key(|it| it.broken.is_empty()).take(MOST_LISTED).map(Replayed::line);
    listed.collect_vec().into_iter().chain(tally).collect()
}

/// A traceback says the most at its two ends.
fn errors(report: &Report) -> Vec<String> {
    let distinct = report.errors.iter().unique_by(|error| error.lines().next()).collect_vec();
    let mut lines = Vec::new();
    for (index, error) in distinct.iter().take(MOST_LISTED).enumerate() {
        let mut own = indented(&format!("Error: {error}"), "  ").lines().map(str::to_owned).collect_vec();
        own[0] = own[0].trim_start().to_owned();
        match own.len().checked_sub(ERROR_LINES) {
            _ if index > 0 => own.truncate(1),
            Some(more @ 1..) => drop(own.splice(2..3 + more, ["  ...".to_owned()])),
            _ => {}
        }
        lines.extend(own);
    }
    let stale = report.stale.iter().map(|id| format!("Stale known failure {}: {}", plain(id), text::STALE));
    lines.into_iter().chain(stale.take(MOST_LISTED)).collect()
}

fn untested(report: &Report) -> Vec<String> {
    let with = |standing| report.invariants.keys().filter(move |it| report.standing(**it) == standing);
    let named = report.models.values().filter(|model| model.generated.is_none()).collect_vec();
    let mut gaps = Vec::from_iter((report.devices != Devices::Cuda).then(|| "real GPUs".to_owned()));
    let skipped = named.iter().filter(|model| model.status == ModelStatus::Skipped).count();
    match &named[..] {
        [] if report.seed.is_none() => {}
        [] => {
            let idle = with(Standing::NotExercised).chain(with(Standing::NotClaimed));
            gaps.extend(idle.map(|invariant| invariant.topic().to_owned()));
        }
        [only] if skipped == 0 => {
            let is_layout = |what: &&String| only.layouts.contains_key(*what);
            gaps.extend(only.untested.keys().filter(|it| !is_layout(it)).map(|what| plain(what)));
            let layouts = only.untested.keys().filter(is_layout).count();
            gaps.extend((layouts > 0).then(|| count(layouts, "layout")));
        }
        _ => gaps.extend((skipped > 0).then(|| count(skipped, "model"))),
    }
    let declined = report.declined_cases.unwrap_or_else(|| report.declined.values().sum());
    let declined = (declined > 0 && named.is_empty()).then(|| count(declined as usize, "declined case"));
    let stored = report.replays.iter().filter(|it| it.skipped.is_some() && report.seed.is_some()).count();
    let counted = declined.into_iter().chain((stored > 0).then(|| count(stored, "stored case")));
    let gaps = gaps.iter().take(1).cloned().chain(counted).chain(gaps.iter().skip(1).cloned()).join("; ");
    let gaps = (report.started && !gaps.is_empty()).then(|| cut(&format!("Not tested: {gaps}."), 2 * WIDTH));
    let unchecked =
        report.unchecked_excuses.first().map(|why| format!("{}: {}", text::UNCHECKED, plain(why)));
    gaps.into_iter().chain(unchecked).chain(report.coverage.as_ref().map(|it| it.headline())).collect()
}

fn change(report: &Report) -> (Option<String>, Vec<String>) {
    let lines =
        report.change.iter().flat_map(|change| change.shown()).map(|it| cut(&format!("- {it}"), WIDTH));
    (report.change.as_ref().map(|change| change.headline(report.exit() == Exit::Violated)), lines.collect())
}

fn counts(report: &Report) -> String {
    let advisories = by_cause(&report.advisories).count();
    let advisories = (advisories > 0).then(|| count(advisories, "unpromised flaw"));
    let standings = report.invariants.keys().map(|invariant| report.standing(*invariant)).counts();
    let of = |which: &[Standing]| which.iter().filter_map(|it| standings.get(it)).sum::<usize>();
    let held = of(&[Standing::Held, Standing::PartlyClaimed]);
    let broken = of(&[Standing::Violated, Standing::KnownToFail]);
    let untested = report.invariants.len() - held - broken;
    let held = format!("and of the properties {held} held, {broken} broke and {untested} went untested");
    let all = text::excused(report).into_iter().chain(advisories).chain([held]).join(", ");
    let all = all.trim_start_matches("and ");
    format!("In the report, and with --verbose: {all}.")
}
