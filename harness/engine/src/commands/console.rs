//! What the user sees while a run goes on.

use std::{
    fmt::Display,
    io::{IsTerminal, Write},
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::{
    report::{Report, View, text},
    support::{
        error::{Exit, Result},
        files::write_and_keep,
    },
};

const BAR_STEPS: u64 = 1000;
/// A log gets a line of progress after this long, and again each time that the time has doubled.
const FIRST_LOGGED: Duration = Duration::from_secs(60);

/// Whether `--verbose` was given.
pub static VERBOSE: AtomicBool = AtomicBool::new(false);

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

/// Prints the answer of a report, and returns its exit status.
pub fn conclude(report: &Report) -> Exit {
    let view = View::of(report);
    say(if VERBOSE.load(Relaxed) { view.whole() } else { view.screen() }.trim_end());
    report.exit()
}

/// Shows progress on standard error: as a bar in a terminal, and else as a few lines. The default shows nothing.
#[derive(Default)]
pub struct Console {
    /// It clears itself when it is dropped.
    bar: Option<ProgressBar>,
    cases: Option<u64>,
    time: Option<Duration>,
    of_models: bool,
    started: OnceLock<Instant>,
    findings: AtomicUsize,
    logged: AtomicU32,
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
        self.bar.iter().for_each(|bar| bar.suspend(|| say(text::setting_and_seed(report))));
    }

    /// Stored cases name this code of a user's.
    pub fn note_code(&self, named: &[&str]) {
        for bar in self.bar.iter().filter(|_| !named.is_empty()) {
            bar.suspend(|| say(text::plain(&format!("This runs the code of {}.", named.join(", ")))));
        }
    }

    /// So many cases have run.
    pub fn counted(&self, done: u64) {
        if !self.of_models {
            let by_cases = self.cases.map_or(0.0, |cases| done as f64 / cases as f64);
            let by_time = self.time.map_or(0.0, |time| self.elapsed().div_duration_f64(time));
            self.show(by_cases.max(by_time), &text::count(done as usize, "case"));
        }
    }

    /// So many real models are done, with a part of this one.
    pub fn modelled(&self, done: f64, all: usize, source: &str) {
        let among =
            if all > 1 { format!(", after {} of {all} models", done as usize) } else { String::new() };
        self.show(done / all as f64, &(text::plain(source) + &among));
    }

    /// A new cause has been confirmed and reduced.
    pub fn found(&self) {
        self.findings.fetch_add(1, Relaxed);
    }

    /// The last case has run.
    pub fn searched(&self) {
        self.bar.iter().for_each(|bar| bar.set_message("trying cures and writing scripts"));
    }

    fn elapsed(&self) -> Duration {
        self.started.get_or_init(Instant::now).elapsed()
    }

    fn show(&self, share: f64, doing: &str) {
        let Some(bar) = &self.bar else { return };
        let (elapsed, logged) = (self.elapsed(), self.logged.load(Relaxed));
        let message = status(doing, self.findings.load(Relaxed), share, elapsed);
        let is_due = elapsed > FIRST_LOGGED * (1 << logged) && !std::io::stderr().is_terminal();
        if is_due && self.logged.compare_exchange(logged, logged + 1, Relaxed, Relaxed).is_ok() {
            eprintln!("Running: {message}");
        }
        bar.set_position((share * BAR_STEPS as f64) as u64);
        bar.set_message(message);
    }
}

fn status(doing: &str, findings: usize, share: f64, elapsed: Duration) -> String {
    /// Before this share is done, an estimate would be wild.
    const LEAST_SHARE: f64 = 0.02;
    let found = (findings > 0).then(|| format!("{} so far", text::count(findings, "finding")));
    let left = (LEAST_SHARE..1.0).contains(&share).then(|| elapsed.mul_f64((1.0 - share) / share));
    let left = left.map(|left| format!("about {} left", HumanDuration(left)));
    Vec::from_iter([doing.to_owned()].into_iter().chain(found).chain(left)).join(", ")
}

fn progress(has_end: bool) -> ProgressBar {
    let template = if has_end { "{spinner} {bar:20} {wide_msg}" } else { "{spinner} {msg} ({elapsed})" };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(BAR_STEPS).with_style(style).with_message("starting the backend");
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_has_the_time_left_once_that_can_be_told() {
        let minute = Duration::from_secs(60);
        assert_eq!(status("9 cases", 2, 0.25, minute), "9 cases, 2 findings so far, about 3 minutes left");
        assert_eq!(status("1 case", 0, 0.0, minute), "1 case");
    }
}
