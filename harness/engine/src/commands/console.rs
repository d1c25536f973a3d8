//! What the user sees while a run goes on.

use std::{
    fmt::Display,
    io::Write,
    path::Path,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    report::{Finding, Report, View, show_cause, text},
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

/// Writes a case to `out`, or else to standard output.
pub fn hand_over(case: &str, out: Option<&Path>) -> Result<Exit> {
    match out {
        Some(out) => write_for_user(out, case)?,
        None => say(case.trim_end()),
    }
    Ok(Exit::Clean)
}

/// Prints the summary of a report, and returns its exit status.
pub fn conclude(report: &Report) -> Exit {
    say(format_args!(
        "{}Report: {}, with report.json, junit.xml and summary.md beside it",
        View::of(report).terminal(),
        report.folder.join("report.html").display()
    ));
    report.exit()
}

/// Shows findings as they come, above a progress bar if standard error is a terminal. The default shows nothing.
#[derive(Default)]
pub struct Console {
    /// It clears itself when it is dropped.
    bar: Option<ProgressBar>,
    cases: Option<u64>,
    time: Option<Duration>,
    of_models: bool,
    started: std::sync::OnceLock<Instant>,
}

impl Console {
    pub fn new(cases: Option<u64>, time: Option<Duration>) -> Self {
        Self { bar: Some(progress(cases.is_some() || time.is_some())), cases, time, ..Self::default() }
    }

    /// The bar counts models, and not cases.
    pub fn for_models() -> Self {
        Self { bar: Some(progress(true)), of_models: true, ..Self::default() }
    }

    /// The backend has started and passed its smoke check.
    pub fn started(&self, report: &Report) {
        let Some(bar) = &self.bar else { return };
        bar.suspend(|| say(format_args!("{}\n", text::setting(&report.library, report.devices))));
    }

    /// So many cases have run.
    pub fn counted(&self, done: u64) {
        let Some(bar) = self.bar.as_ref().filter(|_| !self.of_models) else { return };
        let elapsed = self.started.get_or_init(Instant::now).elapsed();
        let by_cases = self.cases.map_or(0.0, |cases| done as f64 / cases as f64);
        let by_time = self.time.map_or(0.0, |time| elapsed.div_duration_f64(time));
        bar.set_position((by_cases.max(by_time) * BAR_STEPS as f64) as u64);
        bar.set_message(text::count(done as usize, "case"));
    }

    /// A real model is begun, with so many of them done.
    pub fn modelled(&self, done: usize, all: usize, source: &str) {
        let Some(bar) = &self.bar else { return };
        bar.set_position(done as u64 * BAR_STEPS / all as u64);
        bar.set_message(format!("{done} of {}, now {}", text::count(all, "model"), text::plain(source)));
    }

    /// A new cause has been confirmed and reduced.
    pub fn found(&self, findings: &[Finding]) {
        let Some(bar) = &self.bar else { return };
        bar.suspend(|| say(show_cause(findings)));
    }
}

fn progress(has_end: bool) -> ProgressBar {
    let template =
        if has_end { "{spinner} {bar:30} {msg} ({elapsed})" } else { "{spinner} {msg} ({elapsed})" };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(BAR_STEPS).with_style(style).with_message("starting the backend");
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}
