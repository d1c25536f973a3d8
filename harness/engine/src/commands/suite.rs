//! A Rust backend as a suite of tests, for nextest or `cargo test`.

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use offcheck_protocol::{Backend, Devices};

use super::run::{
    Search,
    search::{self, Extras},
};
use crate::{report::Report, source::stored, support::error::Exit, worker::base::cargo::build_test};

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
/// `cuda` is listed as ignored on a machine without a GPU. The seed is 0 and a test runs 500 cases,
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

/// The `main` of [`conformance!`]. Only the worker makes a backend, so listing starts nothing.
pub fn run_suite<B: Backend>(
    backend: impl FnOnce() -> B,
    devices: &[Devices],
    adjust: fn(&mut Search),
    out: &str,
) -> ExitCode {
    if env::args_os().nth(1).is_some_and(|argument| argument == WORKER) {
        return offcheck_protocol::serve(backend());
    }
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
    trials.push(Trial::ignorable_test("corpus", move || corpus.replay()).with_ignored_flag(ignored(richest)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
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
    fn replay(&self) -> Result<Completion, Failed> {
        let extras = Extras { corpus: stored::corpus()?, enough: Some(&|_| true) };
        let report = search::run_watched(&self.options()?, &extras, &())?;
        if report.exit() == Exit::Error && report.complete && report.errors.is_empty() {
            return Ok(Completion::ignored_with("no case of the corpus applies to this backend"));
        }
        judge(&report).map(|()| Completion::Completed)
    }

    fn options(&self) -> Result<Search, Failed> {
        let program = env::current_exe()?;
        let mut search = Search::new(&worker_in(&program)?);
        search.subject.devices = self.devices;
        // The test runner already keeps the cores busy.
        (search.seed, search.cases, search.jobs, search.out) =
            (Some(0), Some(CASES), Some(1), Some(self.out.clone()));
        (self.adjust)(&mut search);
        search.seed = number("OFFCHECK_SEED")?.or(search.seed);
        search.cases = number("OFFCHECK_CASES")?.or(search.cases);
        let base = env::var("OFFCHECK_BASELINE").ok().filter(|base| !base.is_empty()).or(search.baseline);
        search.baseline = base.map(|base| older_worker(base, &program)).transpose()?;
        Ok(search)
    }
}

fn worker_in(program: &Path) -> Result<String, Failed> {
    Ok(format!("cmd:{} {WORKER}", shlex::try_quote(&program.to_string_lossy())?))
}

/// The worker of this same test, as it is in the baseline.
fn older_worker(base: String, program: &Path) -> Result<String, Failed> {
    if base.starts_with("cmd:") {
        return Ok(base);
    }
    let folder =
        env::var_os("CARGO_MANIFEST_DIR").ok_or("a baseline is built only under cargo or nextest")?;
    let file = program.file_name().unwrap_or_default().to_string_lossy();
    let test = file.rsplit_once('-').map_or(&*file, |(test, _hash)| test);
    worker_in(&build_test(&base, Path::new(&folder), test)?)
}

fn number(variable: &str) -> Result<Option<u64>, String> {
    let text = env::var(variable).ok().filter(|text| !text.is_empty());
    text.map(|text| text.parse().map_err(|_| format!("{variable} must be a number, not `{text}`")))
        .transpose()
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
