//! A Rust backend as a suite of tests, for nextest or `cargo test`.

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
};

use libtest_mimic::{Arguments, Failed, Trial};
use offcheck_protocol::{Backend, Devices};

use super::{
    run::{
        Search,
        search::{self, Extras},
    },
    start::start_worker,
};
use crate::{
    case::Stance,
    report::{Report, is_telling},
    source::stored,
    support::error::{Error, Exit},
    worker::{base::cargo::build_test, execute},
};

/// The argument with which the test binary starts itself as the worker.
const WORKER: &str = "--offcheck-worker";
/// A few seconds' worth: these run on every commit.
const CASES: u64 = 500;

/// Turns a [`Backend`](crate::protocol::Backend) into the tests `cpu`, `sim`, `cuda` and `corpus`.
///
/// It defines `main`, so its file needs `harness = false` in `Cargo.toml`:
///
/// ```text
/// offcheck::conformance!(MyBackend::default());
/// ```
///
/// After the backend, `devices` leaves out tests that it cannot run, and `search` adjusts the
/// [`Search`](crate::Search) of each:
///
/// ```text
/// offcheck::conformance!(
///     MyBackend::default(),
///     devices = [Cpu, Cuda],
///     search = |search| search.known = Some("known.toml".into()),
/// );
/// ```
///
/// `cuda` is listed as ignored on a machine without a GPU, and `corpus` if none of its cases applies to the
/// backend. The seed is 0 and a test runs 500 cases,
/// unless `OFFCHECK_SEED` or `OFFCHECK_CASES` says otherwise. With `OFFCHECK_BASELINE` set to `git:REF` or to
/// a folder with an older copy of the crate, a test fails only on what that code passes.
#[macro_export]
macro_rules! conformance {
    ($backend:expr $(, search = $adjust:expr)? $(,)?) => {
        $crate::conformance!($backend, devices = [Cpu, Sim, Cuda] $(, search = $adjust)?);
    };
    ($backend:expr, devices = [$($devices:ident),+] $(,)?) => {
        $crate::conformance!($backend, devices = [$($devices),+], search = |_| {});
    };
    ($backend:expr, devices = [$($devices:ident),+], search = $adjust:expr $(,)?) => {
        fn main() -> ::std::process::ExitCode {
            let out = concat!(env!("CARGO_TARGET_TMPDIR"), "/", env!("CARGO_PKG_NAME"), "-", module_path!());
            $crate::run_suite(|| $backend, &[$($crate::protocol::Devices::$devices),+], $adjust, out)
        }
    };
}

/// The `main` of [`conformance!`]. Only the worker makes a backend, so its crash spares the list of tests.
pub fn run_suite<B: Backend>(
    backend: impl FnOnce() -> B,
    devices: &[Devices],
    adjust: fn(&mut Search),
    out: &str,
) -> ExitCode {
    if env::args_os().nth(1).is_some_and(|argument| argument == WORKER) {
        return offcheck_protocol::serve(backend());
    }
    let arguments = Arguments::from_args();
    libtest_mimic::run(&arguments, trials(&arguments, devices, adjust, out)).exit_code()
}

fn trials(arguments: &Arguments, devices: &[Devices], adjust: fn(&mut Search), out: &str) -> Vec<Trial> {
    let test = |name: String, devices| Test { out: folder(out).join(&name), name, devices, adjust };
    let ignored = |devices| devices == Devices::Cuda && !has_gpu();
    let mut trials = Vec::new();
    for &devices in devices {
        let test = test(devices.to_string(), devices);
        trials
            .push(Trial::test(test.name.clone(), move || test.search()).with_ignored_flag(ignored(devices)));
    }
    let richest = if devices.contains(&Devices::Sim) { Devices::Sim } else { devices[0] };
    let corpus = test("corpus".into(), richest);
    let replayed = corpus.clone();
    let trial = Trial::test("corpus", move || replayed.replay()).with_ignored_flag(true);
    // nextest shows a test that gives up while it runs as passed, so the list has to know.
    // A backend that cannot be asked is left to fail the test.
    let idle =
        ignored(richest) || (!arguments.is_filtered_out(&trial) && corpus.applies().is_ok_and(|any| !any));
    trials.push(trial.with_ignored_flag(idle));
    trials
}

/// A test that runs from a nextest archive has no target folder where it was built.
fn folder(in_target: &str) -> PathBuf {
    let in_target = Path::new(in_target);
    match in_target.parent().is_some_and(Path::is_dir) {
        true => in_target.to_owned(),
        false => Path::new("offcheck-out").join(in_target.file_name().unwrap_or_default()),
    }
}

/// Looks for the driver's device, on Linux or WSL, because asking CUDA would start it.
fn has_gpu() -> bool {
    let hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty() || list == "-1");
    !hidden && ["/dev/nvidiactl", "/dev/dxg"].iter().any(|device| Path::new(device).exists())
}

#[derive(Clone)]
struct Test {
    name: String,
    devices: Devices,
    adjust: fn(&mut Search),
    out: PathBuf,
}

impl Test {
    fn search(&self) -> Result<(), Failed> {
        judge(&search::run(&self.options()?)?)
    }

    /// As a search that ends after the corpus, so that known failures excuse what they should.
    fn replay(&self) -> Result<(), Failed> {
        let extras = Extras { corpus: stored::corpus()?, enough: Some(&|_| true) };
        let report = search::run_watched(&self.options()?, &extras, &Default::default())?;
        if report.exit() == Exit::Error && report.complete && report.errors.is_empty() {
            // The corpus is not made for this backend, which may well decline most of it.
            return report
                .tested_anything()
                .then_some(())
                .ok_or("no case of the corpus applies to this backend".into());
        }
        judge(&report)
    }

    /// Whether any case of the corpus puts the backend to the test. One of the first usually does.
    fn applies(&self) -> Result<bool, Error> {
        let subject = self.adjusted()?.subject;
        let mut worker = start_worker(&subject, &subject.launch()?)?;
        for stored::Stored { case, tags, .. } in stored::corpus()? {
            if worker.capabilities.obstacle(&tags).is_none() {
                let trial = execute::run(&mut worker, &case)?;
                let counts = |clause: &_| {
                    is_telling(*clause) && worker.capabilities.stance(*clause) == Stance::Claimed
                };
                if trial.failure.is_some() || trial.exercised.iter().any(counts) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The options as the test's own file sets them.
    fn adjusted(&self) -> Result<Search, Error> {
        let mut search = Search::new(&worker_in(&this_program()?)?);
        search.subject.devices = self.devices;
        // The test runner already keeps the cores busy.
        (search.seed, search.cases, search.jobs, search.out) =
            (Some(0), Some(CASES), Some(1), Some(self.out.clone()));
        (self.adjust)(&mut search);
        Ok(search)
    }

    fn options(&self) -> Result<Search, Error> {
        let mut search = self.adjusted()?;
        search.attempt().make(|_| {
            search.seed = number("OFFCHECK_SEED")?.or(search.seed);
            search.cases = number("OFFCHECK_CASES")?.or(search.cases);
            let base = env::var("OFFCHECK_BASELINE").ok().filter(|base| !base.is_empty()).or(search.baseline);
            search.baseline = base.map(older_worker).transpose()?;
            Ok(search)
        })
    }
}

fn this_program() -> Result<PathBuf, Error> {
    env::current_exe().map_err(|source| Error::Io { action: "find the test's program".into(), source })
}

fn worker_in(program: &Path) -> Result<String, Error> {
    let program = program.to_string_lossy();
    let quoted = shlex::try_quote(&program).map_err(|error| Error::Usage(format!("{program}: {error}")))?;
    Ok(format!("cmd:{quoted} {WORKER}"))
}

/// The worker of this same test, as it is in the baseline.
fn older_worker(base: String) -> Result<String, Error> {
    if base.starts_with("cmd:") {
        return Ok(base);
    }
    let folder = env::var_os("CARGO_MANIFEST_DIR")
        .ok_or_else(|| Error::Usage("a baseline is built only under cargo or nextest".into()))?;
    let program = this_program()?;
    let file = program.file_name().unwrap_or_default().to_string_lossy();
    let test = file.rsplit_once('-').map_or(&*file, |(test, _hash)| test);
    worker_in(&build_test(&base, Path::new(&folder), test)?)
}

fn number(variable: &str) -> Result<Option<u64>, Error> {
    let text = env::var(variable).ok().filter(|text| !text.is_empty());
    let wrong = |text| Error::Usage(format!("{variable} must be a number, not `{text}`"));
    text.map(|text| text.parse().map_err(|_| wrong(text))).transpose()
}

fn judge(report: &Report) -> Result<(), Failed> {
    let (seed, page) = (report.seed.unwrap_or_default(), report.folder.join("report.html"));
    let account = format!("{report}OFFCHECK_SEED={seed} repeats it. Report: {}", page.display());
    if report.exit() != Exit::Clean {
        return Err(account.into());
    }
    println!("{account}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Serves the toy worker, after replacing the first of the given texts in it by the second.
    fn serve(search: &mut Search, [old, new]: [&str; 2]) {
        let worker = include_str!("../../tests/release_3193c86/worker.py").replace(old, new);
        search.subject.backend = format!("cmd:python3 -c {}", shlex::try_quote(&worker).unwrap());
    }

    #[test]
    fn the_corpus_is_listed_as_ignored_only_if_it_cannot_test_the_backend() {
        type Adjust = fn(&mut Search);
        let backends: [(Adjust, bool); 4] = [
            (|search| serve(search, ["", ""]), false),
            (|search| serve(search, [r#""offload", "remove""#, r#""remove""#]), true),
            (
                |search| {
                    serve(
                        search,
                        [
                            r#""same-state", "stays-meta.parameters", "accepts-valid""#,
                            r#""accepts-valid.no-hang""#,
                        ],
                    )
                },
                true,
            ),
            (|search| serve(search, ["import json", "exit(1)"]), false),
        ];
        // The second is how nextest asks which tests are ignored.
        for line in ["test --list", "test --list --ignored"] {
            for (index, (backend, ignored)) in backends.into_iter().enumerate() {
                let trials =
                    trials(&Arguments::from_iter(line.split(' ')), &[Devices::Cpu], backend, "unused");
                assert_eq!((trials[1].name(), trials[1].has_ignored_flag()), ("corpus", ignored), "{index}");
            }
        }
    }
}
