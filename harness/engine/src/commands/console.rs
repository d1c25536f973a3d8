//! What the user sees while a run goes on.

use std::{
    fmt::Display,
    io::Write,
    path::Path,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    report::{Finding, Report, text},
    support::{
        error::{Exit, Result},
        files::write_and_keep,
    },
};

const BAR_STEPS: u64 = 1000;

/// Prints to standard output, and carries on if nobody is reading: the report still gets written.
pub fn say(text: impl Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Writes a file that the user named, and says where what it held before has gone.
pub fn write_for_user(file: &Path, contents: &str) -> Result<()> {
    if let Some(copy) = write_and_keep(file, contents)? {
        eprintln!("What {} held before is now in {}", file.display(), copy.display());
    }
    Ok(())
}

/// Prints the summary of a report, and returns its exit status.
pub fn conclude(report: &Report) -> Exit {
    say(format_args!(
        "{}Report: {}, with report.json, junit.xml and summary.md beside it",
        text::Summary(report),
        report.folder.join("report.html").display()
    ));
    report.exit()
}

/// Is told how a run is going.
pub trait Watcher: Sync {
    /// The backend has started and passed its smoke check.
    fn started(&self, _report: &Report) {}
    /// A case has run. Only the tallies of the report are current.
    fn counted(&self, _report: &Report) {}
    /// A real model is begun, with so many of them done.
    fn modelled(&self, _done: usize, _all: usize, _source: &str) {}
    /// A new cause has been confirmed and reduced.
    fn found(&self, _findings: &[Finding]) {}
}

impl Watcher for () {}

/// Shows findings as they come, above a progress bar if standard error is a terminal.
pub struct Console {
    bar: ProgressBar,
    cases: Option<u64>,
    time: Option<Duration>,
    of_models: bool,
    started: std::sync::OnceLock<Instant>,
}

impl Console {
    pub fn new(cases: Option<u64>, time: Option<Duration>) -> Self {
        Self::with_bar(false, cases, time)
    }

    /// The bar counts models, and not cases.
    pub fn for_models() -> Self {
        Self::with_bar(true, None, None)
    }

    fn with_bar(of_models: bool, cases: Option<u64>, time: Option<Duration>) -> Self {
        let template = if of_models || cases.is_some() || time.is_some() {
            "{spinner} {bar:30} {msg} ({elapsed})"
        } else {
            "{spinner} {msg} ({elapsed})"
        };
        let bar = ProgressBar::new(BAR_STEPS)
            .with_style(ProgressStyle::with_template(template).expect("the template is valid"));
        bar.set_message("starting the backend");
        bar.enable_steady_tick(Duration::from_millis(120));
        Self { bar, cases, time, of_models, started: Default::default() }
    }
}

impl Watcher for Console {
    fn started(&self, report: &Report) {
        self.bar.suspend(|| say(format_args!("{}\n", text::setting(&report.library, report.devices))));
    }

    fn counted(&self, report: &Report) {
        if self.of_models {
            return;
        }
        let elapsed = self.started.get_or_init(Instant::now).elapsed();
        let by_cases = self.cases.map_or(0.0, |cases| report.cases as f64 / cases as f64);
        let by_time = self.time.map_or(0.0, |time| elapsed.div_duration_f64(time));
        self.bar.set_position((by_cases.max(by_time) * BAR_STEPS as f64) as u64);
        self.bar.set_message(text::count(report.cases as usize, "case"));
    }

    fn modelled(&self, done: usize, all: usize, source: &str) {
        self.bar.set_position(done as u64 * BAR_STEPS / all as u64);
        self.bar.set_message(format!("{done} of {}, now {}", text::count(all, "model"), text::plain(source)));
    }

    fn found(&self, findings: &[Finding]) {
        self.bar.suspend(|| say(text::Cause(findings)));
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
