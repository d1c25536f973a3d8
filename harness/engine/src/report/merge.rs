//! Joining the reports of the shards of one run.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Component, Path, PathBuf},
};

use itertools::Itertools;

use super::{Attempt, Finding, Fixed, Report, Status, Tally, by_cause, finding::symptom_of, text};
use crate::{
    source::Shard,
    support::{
        counts::add_counts,
        error::{Error, Exit, Result},
    },
};

/// Joins reports and writes the result, with the files that it names. None of that is written until all
/// has been read and found to belong together.
pub fn merge(mut reports: Vec<Report>, attempt: &mut Attempt) -> Result<Report> {
    reports.sort_by_key(|report| report.shard);
    let shards = reports.iter().map(shard_of).collect::<Result<Vec<_>>>()?;
    check_same_run(&reports)?;
    check_distinct(&reports)?;
    let errors = problems(&reports, &shards);
    let complete = reports.len() == shards[0].count as usize
        && reports.iter().all(|report| unfit(report).is_none() && cut_short(report).is_none());
    let (reports, shards): (Vec<_>, Vec<_>) =
        reports.into_iter().zip(shards).filter(|(report, _)| report.started).unzip();
    let Some(first) = reports.first() else { return Err(Error::Backend(errors.join("\n"))) };
    reports.iter().try_for_each(|report| check_same_declaration(report, first))?;
    check_same_known(&reports)?;
    let mut merged = Report { shard: None, errors, complete, ..first.clone() };
    reports[1..].iter().try_for_each(|report| add_tallies(&mut merged, report))?;

    let mut files = BTreeMap::new();
    merged.findings = join_causes(&reports, |report| &report.findings, explains, &mut files)?;
    merged.advisories = join_causes(&reports, |report| &report.advisories, same_advisory, &mut files)?;
    if let Some(baseline) = &mut merged.baseline {
        baseline.fixed = join_fixed(&reports, &mut files)?;
    }
    for (report, shard) in reports.iter().zip(&shards) {
        for (name, text) in read_cases(&report.folder.join("errors"))? {
            files.insert(Path::new("errors").join(format!("shard-{}", shard.index)).join(name), text);
        }
    }

    let out = attempt.folder(&format!("{}-merged", merged.seed.unwrap_or_default()))?;
    files.iter().try_for_each(|(file, text)| out.write(file, text))?;
    merged.findings.iter_mut().chain(&mut merged.advisories).for_each(|finding| relocate(finding, &out.path));
    merged.folder.clone_from(&out.path);
    out.save(&merged).map(|()| merged)
}

fn refuse(report: &Report, problem: &str) -> Error {
    Error::Usage(format!("{}: {problem}", report.folder.join("report.json").display()))
}

fn shard_of(report: &Report) -> Result<Shard> {
    let shard = report.shard.filter(|shard| (1..=shard.count).contains(&shard.index));
    shard.ok_or_else(|| refuse(report, "not the report of a run with --shard"))
}

/// What the shards of one run agree in, as far as this report records it.
fn identity(report: &Report) -> Vec<(&str, String)> {
    fn or_none(value: Option<impl ToString>) -> String {
        value.map_or("none".into(), |value| value.to_string())
    }
    let (library, baseline) = (&report.library, report.baseline.as_ref());
    let mut facts = vec![
        ("seed", or_none(report.seed)),
        ("number of shards", or_none(report.shard.map(|shard| shard.count))),
        ("--cases", or_none(report.cases_asked)),
        ("offcheck", report.offcheck.clone()),
        ("backend", report.backend.clone()),
    ];
    if report.started {
        facts.extend([
            ("--model or --from", or_none(report.from_digest.as_ref())),
            ("the backend", library.name.clone()),
            ("version", library.version.clone()),
            ("devices", text::hardware(library, report.devices)),
            ("--baseline", or_none(baseline.map(|it| &it.name))),
            ("baseline version", or_none(baseline.map(|it| &it.version))),
            ("torch", or_none(library.torch.as_ref())),
        ]);
        facts.extend(report.settings.iter().map(|(what, value)| (what.as_str(), value.clone())));
    }
    facts
}

fn check_same_run(reports: &[Report]) -> Result<()> {
    let mut seen = BTreeMap::new();
    for report in reports.iter().sorted_by_key(|report| !report.started) {
        for (what, ours) in identity(report) {
            let (other, theirs) = seen.entry(what).or_insert((report.folder.display(), ours.clone()));
            if ours != *theirs {
                let problem = format!("not of one run with {other}: it has {what} {ours}, not {theirs}");
                return Err(refuse(report, &problem));
            }
        }
    }
    Ok(())
}

/// What a backend declares decides its cases and what fails them, and may differ from machine to machine.
fn check_same_declaration(report: &Report, first: &Report) -> Result<()> {
    fn names(items: impl IntoIterator<Item = impl ToString>) -> Option<BTreeSet<String>> {
        Some(items.into_iter().map(|item| item.to_string()).collect())
    }
    let declared = |Report { clauses, library, features, options, .. }: &Report| {
        let claimed = clauses.iter().filter(|(_, tally)| tally.status != Status::NotClaimed);
        [
            ("claims", names(claimed.map(|(clause, _)| clause))),
            ("has the advisory", library.advisories.as_ref().and_then(names)),
            ("offers", names(&library.operations)),
            ("has its adapter add", names(&library.added_by_adapter)),
            ("accepts", names(features.keys())),
            ("declares", names(options.keys())),
            ("makes", names(library.self_observed.then_some("its own observations"))),
        ]
    };
    let other = first.folder.display();
    for ((verb, ours), (_, theirs)) in declared(report).into_iter().zip(declared(first)) {
        let Some((ours, theirs)) = ours.zip(theirs) else { continue };
        if let Some(name) = ours.symmetric_difference(&theirs).next() {
            let whose = if ours.contains(name) { "its backend" } else { "the backend there" };
            return Err(refuse(report, &format!("not of one run with {other}: only {whose} {verb} {name}")));
        }
    }
    Ok(())
}

fn check_distinct(reports: &[Report]) -> Result<()> {
    match reports.windows(2).find(|pair| pair[0].shard == pair[1].shard) {
        Some(pair) => Err(refuse(&pair[1], &format!("the same shard as {}", pair[0].folder.display()))),
        None => Ok(()),
    }
}

/// The known failures whose witnesses failed steer the cases, so shards in which other ones did so did not divide
/// one run.
fn check_same_known(reports: &[Report]) -> Result<()> {
    let known = |report: &Report| -> BTreeMap<String, Option<Vec<String>>> {
        let confirmed = report.findings.iter().filter(|finding| finding.known && finding.reason.is_some());
        // Those of real models steer nothing, and a shard has only the ones that its models show.
        let confirmed = confirmed.filter(|finding| finding.site.is_none());
        let of_trees = report.models.values().all(|model| model.generated.is_some());
        let stale = report.stale.iter().filter(|_| of_trees);
        let confirmed = confirmed.map(|finding| (finding.cause.clone(), Some(finding.needs.clone())));
        confirmed.chain(stale.map(|id| (id.clone(), None))).collect()
    };
    // Of a stale entry a report has only the id.
    let differ = |ours: BTreeMap<_, _>, theirs: BTreeMap<_, _>| {
        !ours.keys().eq(theirs.keys())
            || ours.values().zip(theirs.values()).any(|pair| matches!(pair, (Some(a), Some(b)) if a != b))
    };
    let mut pairs = reports.iter().filter(|report| report.complete).tuple_windows();
    pairs.find(|(a, b)| differ(known(a), known(b))).map_or(Ok(()), |(other, report)| {
        Err(refuse(report, &format!("it ran with other known failures than {}", other.folder.display())))
    })
}

fn problems(reports: &[Report], shards: &[Shard]) -> Vec<String> {
    /// Enough to see the pattern, however large the count.
    const MOST_NAMED: usize = 50;
    let count = shards[0].count;
    let missing = (1..=count).filter(|index| shards.iter().all(|shard| shard.index != *index));
    let mut problems: Vec<_> =
        missing.take(MOST_NAMED).map(|index| format!("shard {index}/{count} is missing")).collect();
    for (report, Shard { index, .. }) in reports.iter().zip(shards) {
        problems.extend(unfit(report).map(|why| format!("shard {index}/{count} {why}")));
        problems.extend(report.errors.iter().map(|error| format!("shard {index}/{count}: {error}")));
    }
    problems
}

/// Why a shard does not stand for its share of the run. The other shards cannot make up for that.
fn unfit(report: &Report) -> Option<String> {
    match report.exit() {
        _ if !report.started => Some("did not start".into()),
        _ if !report.complete => Some("is incomplete".into()),
        Exit::Error => Some(format!("has {}", text::verdict(report))),
        // As with `--fail-fast`, what it left out could not change the verdict.
        Exit::Violated => None,
        _ => cut_short(report)
            .map(|share| format!("is incomplete: it ran {} of its {share} cases", report.cases)),
    }
}

/// The number of cases that fell to a shard, if it ran fewer.
fn cut_short(report: &Report) -> Option<u64> {
    let Shard { index, count } = report.shard?;
    let share = report.cases_asked?.saturating_sub(u64::from(index) - 1).div_ceil(count.into());
    (report.cases < share).then_some(share)
}

fn add_tallies(sum: &mut Report, report: &Report) -> Result<()> {
    fn tallies<K: Ord + Copy>(sum: &mut BTreeMap<K, Tally>, more: &BTreeMap<K, Tally>) {
        for (key, tally) in more {
            let sum = sum.entry(*key).or_insert(Tally { exercised: 0, ..*tally });
            *sum = Tally { status: sum.status.max(tally.status), exercised: sum.exercised + tally.exercised };
        }
    }
    let digest = |report: &Report| {
        u64::from_str_radix(&report.cases_digest, 16)
            .map_err(|_| refuse(report, "its `cases_digest` is damaged"))
    };
    sum.cases_digest = format!("{:016x}", digest(sum)?.wrapping_add(digest(report)?));
    sum.cases += report.cases;
    sum.modules += report.modules;
    sum.seconds = sum.seconds.max(report.seconds);
    tallies(&mut sum.invariants, &report.invariants);
    tallies(&mut sum.clauses, &report.clauses);
    add_counts(&mut sum.operations, &report.operations);
    add_counts(&mut sum.features, &report.features);
    add_counts(&mut sum.options, &report.options);
    sum.coverage = sum.coverage.take().zip(report.coverage.as_ref()).map(|(ours, more)| ours.joined(more));
    sum.change = sum.change.take().zip(report.change.as_ref()).map(|(ours, more)| ours.joined(more));
    // Reports do not say which ran, so the shard that ran the most stands for all.
    sum.combinations = sum.combinations.max(report.combinations);
    add_counts(&mut sum.faults, &report.faults);
    add_counts(&mut sum.declined, &report.declined);
    sum.declined_cases = sum.declined_cases.zip(report.declined_cases).map(|(ours, more)| ours + more);
    add_counts(&mut sum.unpromised, &report.unpromised);
    sum.stale = union([&sum.stale, &report.stale]);
    sum.skipped_known.extend(report.skipped_known.clone());
    sum.unchecked_excuses = union([&sum.unchecked_excuses, &report.unchecked_excuses]);
    for (source, model) in &report.models {
        sum.models.entry(source.clone()).and_modify(|ours| ours.join(model)).or_insert_with(|| model.clone());
    }
    sum.replays.extend(report.replays.iter().cloned());
    Ok(())
}

fn union<'a>(lists: impl IntoIterator<Item = &'a Vec<String>>) -> Vec<String> {
    lists.into_iter().flatten().sorted().dedup().cloned().collect()
}

/// Whether one whole run would have counted `later` with `earlier`, as it has the symptom of that
/// and all that it needs.
fn explains(earlier: &[Finding], later: &[Finding]) -> bool {
    let (old, new) = (&earlier[0], &later[0]);
    let alike = symptom_of(earlier).may_explain(&symptom_of(later))
        && old.reason == new.reason
        && old.passes_on == new.passes_on
        && old.needs.iter().all(|need| new.needs.contains(need));
    old.known == new.known && (old.cause == new.cause || (!old.known && alike))
}

fn same_advisory(a: &[Finding], b: &[Finding]) -> bool {
    match a[0].site.is_some() || b[0].site.is_some() {
        true => a[0].cause == b[0].cause,
        false if a[0].reduced || b[0].reduced => explains(a, b),
        false => (a[0].clause, &a[0].reason) == (b[0].clause, &b[0].reason),
    }
}

/// Takes the causes in the order of their cases' numbers, and keeps the best example of each that
/// no earlier one explains. Adds the files that those name to `files`.
fn join_causes(
    reports: &[Report],
    list: fn(&Report) -> &Vec<Finding>,
    explains: fn(&[Finding], &[Finding]) -> bool,
    files: &mut BTreeMap<PathBuf, String>,
) -> Result<Vec<Finding>> {
    let all = reports.iter().flat_map(|report| by_cause(list(report)).map(move |group| (report, group)));
    let all = all.sorted_by_key(|(report, group)| (group[0].found_after_cases, report.shard)).collect_vec();
    let rank =
        |each: &Finding| (each.shows, !each.reduced, each.modules + each.steps.len(), each.script.is_none());
    let mut kept: Vec<(&Report, &[Finding], u64)> = Vec::new();
    for &(report, group) in &all {
        match kept.iter_mut().find(|(_, best, _)| explains(best, group)) {
            Some((owner, best, count)) => {
                *count += group[0].count;
                if explains(group, best) && rank(&group[0]) < rank(&best[0]) {
                    (*owner, *best) = (report, group);
                }
            }
            None => kept.push((report, group, group[0].count)),
        }
    }
    let mut joined = Vec::new();
    for (report, group, count) in kept {
        for finding in group[..1].iter().chain(&group[0].alike) {
            read_files(report, finding, files)?;
        }
        let same = all.iter().filter(|(_, other)| explains(group, other)).map(|(_, other)| &other[0]);
        let (models, layouts) = (union(same.clone().map(|it| &it.models)), union(same.map(|it| &it.layouts)));
        let whole = |it| Finding { count, models: models.clone(), layouts: layouts.clone(), ..it };
        joined.push(group.iter().cloned().map(whole).collect_vec());
    }
    joined.sort_by_key(|group| group[0].weight());
    Ok(joined.concat())
}

fn join_fixed(reports: &[Report], files: &mut BTreeMap<PathBuf, String>) -> Result<Vec<Fixed>> {
    let mut joined = BTreeMap::new();
    for report in reports {
        for fixed in report.baseline.iter().flat_map(|baseline| &baseline.fixed) {
            files.insert(fixed.case.clone(), read_named(report, &fixed.case)?);
            joined.insert(&fixed.id, fixed.clone());
        }
    }
    Ok(joined.into_values().collect())
}

fn read_named(report: &Report, file: &Path) -> Result<String> {
    let wrong = |problem: &str| refuse(report, &format!("it names {}, {problem}", file.display()));
    if !file.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(wrong("which is outside its folder"));
    }
    fs::read_to_string(report.folder.join(file))
        .map_err(|error| wrong(&format!("which cannot be read ({error}): keep each shard's whole folder")))
}

fn read_files(report: &Report, finding: &Finding, files: &mut BTreeMap<PathBuf, String>) -> Result<()> {
    for file in [&finding.case].into_iter().chain(&finding.script) {
        files.insert(file.clone(), read_named(report, file)?);
    }
    let earlier = finding.case.with_extension("earlier");
    files.extend(
        read_cases(&report.folder.join(&earlier))?.into_iter().map(|(name, text)| (earlier.join(name), text)),
    );
    Ok(())
}

/// The names and contents of the files in a folder that need not exist.
fn read_cases(folder: &Path) -> Result<Vec<(PathBuf, String)>> {
    let read = |entry: io::Result<fs::DirEntry>| {
        entry.and_then(|entry| Ok((entry.file_name().into(), fs::read_to_string(entry.path())?)))
    };
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(read).collect()).map_err(Error::io("read", folder)),
    }
}

/// Points the replay command, which names the shard's folder on its machine, at the merged folder.
fn relocate(finding: &mut Finding, out: &Path) {
    finding.alike.iter_mut().for_each(|other| relocate(other, out));
    let moved = [finding.case.clone(), finding.case.with_extension("earlier")];
    let Some(words) = shlex::split(&finding.replay) else { return };
    let relocated = |word: String| match moved.iter().find(|file| Path::new(&word).ends_with(file)) {
        Some(file) => out.join(file).display().to_string(),
        None => word,
    };
    let words: Vec<_> = words.into_iter().map(relocated).collect();
    if let Ok(command) = shlex::try_join(words.iter().map(String::as_str)) {
        finding.replay = command;
    }
}
