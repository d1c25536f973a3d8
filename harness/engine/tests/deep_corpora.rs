//! Proves the corpora against real releases, which the first run installs into the cache.
//!
//! A worker takes seconds to start, so there is one test for each release, with all of its cases.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use libtest_mimic::{Arguments, Failed, Trial};
use offcheck::{
    Case, Replay, Report, Subject,
    case::About,
    protocol::{Clause, Devices},
    report::{Finding, Replayed},
};

/// What a corpus case says of one release.
struct Claim {
    file: PathBuf,
    about: About,
    clause: Clause,
    has_the_bug: bool,
}

struct Release {
    backend: String,
    devices: Devices,
    claims: Vec<Claim>,
}

fn main() -> ExitCode {
    let trials = releases().into_iter().map(|(name, release)| Trial::test(name, move || prove(&release)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn corpus_files() -> Vec<PathBuf> {
    let entries = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let corpora = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join("corpora");
    let files = entries(&corpora).filter(|path| path.is_dir()).flat_map(|library| entries(&library));
    let mut files: Vec<_> = files.filter(|file| file.extension().is_some_and(|end| end == "toml")).collect();
    files.sort();
    files
}

/// Every release that a case names, by the name of its test.
fn releases() -> BTreeMap<String, Release> {
    let mut releases = BTreeMap::new();
    for file in corpus_files() {
        let about = Case::read(&file).unwrap_or_else(|error| panic!("{error}")).about;
        let Some(bad) = &about.bad else { continue };
        let (Some(library), Some(clause)) = (&about.library, about.clause) else {
            panic!("{}: `bad` needs `library` and `clause` beside it", file.display());
        };
        let devices = about.devices.unwrap_or(Devices::Sim);
        let good = about.good.iter().map(|good| (good, false));
        for (version, has_the_bug) in good.chain([(bad, true)]) {
            let backend = format!("{library}=={version}");
            let release = releases.entry(format!("{backend}::{devices}")).or_insert_with(|| Release {
                backend,
                devices,
                claims: Vec::new(),
            });
            release.claims.push(Claim { file: file.clone(), about: about.clone(), clause, has_the_bug });
        }
    }
    assert!(!releases.is_empty(), "no case in corpora/ names a release");
    releases
}

fn prove(release: &Release) -> Result<(), Failed> {
    let out = tempfile::tempdir()?;
    let mut subject = Subject::new(&release.backend);
    subject.devices = release.devices;
    let mut replay = Replay::new(subject, release.claims.iter().map(|claim| claim.file.clone()).collect());
    (replay.out, replay.no_scripts) = (Some(out.path().to_owned()), true);
    let report = offcheck::replay(&replay)?;

    let mut problems = report.errors.clone();
    for claim in &release.claims {
        problems.extend(objection(claim, &report).map(|why| format!("{}: {why}", claim.file.display())));
    }
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\n").into()) }
}

/// Why the replay does not bear the claim out.
fn objection(claim: &Claim, report: &Report) -> Option<String> {
    let (replayed, clause) = (report.replays.iter().find(|each| each.file == claim.file), claim.clause);
    let held = match replayed {
        None => return Some("it did not run".into()),
        Some(Replayed { skipped: Some(reason), .. }) => return Some(format!("it was skipped: {reason}")),
        Some(Replayed { held, .. }) => held.contains(&clause),
    };
    // A finding's copy of the case keeps its `about`, which tells the cases of one replay apart.
    let is_its_own = |finding: &&Finding| {
        Case::read(&report.folder.join(&finding.case)).is_ok_and(|case| case.about == claim.about)
    };
    let findings: Vec<_> = report.findings.iter().chain(&report.advisories).filter(is_its_own).collect();
    let seen: Vec<_> = findings.iter().map(|each| format!("{}: {}", each.clause, each.message)).collect();
    if claim.has_the_bug {
        let error = &claim.about.error;
        let shows = findings.iter().any(|finding| finding.clause == clause && finding.error == *error);
        let with = error.as_deref().unwrap_or("no error");
        (!shows).then(|| format!("it should break {clause} with {with}, but broke {seen:?}"))
    } else {
        (!held).then(|| format!("{clause} should be exercised and hold, but was not. Broken: {seen:?}"))
    }
}
