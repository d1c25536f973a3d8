//! The running totals and findings of a run, which all of its jobs share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use itertools::Itertools;
use offcheck_protocol::{Clause, Feature, Invariant, Operation};
use strum::VariantArray;

use crate::{
    case::{Capabilities, Case, Stance, Tag, Tags},
    findings::{Cause, known::Entry},
    report::{Change, Finding, Fixed, Library, OutFolder, Replayed, Report, Status, Tally, findings_of},
    support::{
        counts::add_counts,
        error::{Error, Result},
    },
    worker::{
        Subject, Worker,
        execute::{Failure, Trial},
        watch::Watch,
    },
};

/// Reasons are free text, and a report must not grow with the length of a run.
const MOST_REASONS: usize = 50;
const MOST_ADVISORIES: usize = 4 * MOST_REASONS;

/// A search waits this many times as long as writing its report took, before it does that again.
const PAUSE_BETWEEN_SAVES: u32 = 30;

/// Fewer may all have met a known bug by chance.
const MOST_STUCK: u64 = 20;
const NEVER_MOVED: &str = "no step was seen to offload or move a tensor, so nothing was put to the test. \
                           If the library does offload, the adapter's `stored` must say where the values rest.";

pub struct Ledger {
    /// Its tallies are kept current. Its findings and statuses are derived by [`Self::report`].
    pub base: Report,
    /// Those of known failures, of new findings, and of the advisories that were reduced.
    pub causes: Vec<Cause>,
    /// Confirmed, and being reduced.
    pub drafts: Vec<Cause>,
    /// One example for each symptom that the baseline has too.
    old: BTreeMap<String, Cause>,
    /// Of the others: one example for each clause, each reason why a claimed one was not promised, and each place.
    advisories: BTreeMap<(Clause, Option<String>, Option<String>), Cause>,
    pub out: OutFolder,
    pub started: Instant,
    pub stopped: Option<Instant>,
    /// The change from older code, and how many variations were aimed at it.
    pub watch: Option<Arc<Watch>>,
    pub variations: u64,
    subject: Subject,
    capabilities: Capabilities,
    digest: u64,
    /// If any step should have put tensors elsewhere, whether any was seen to.
    moved: Option<bool>,
    /// The cases that failed where they should have moved a tensor, and moved none.
    stuck: u64,
    /// When the report may next be written, and whether it has findings that the one on disk lacks.
    next_save: Instant,
    pub has_news: bool,
    /// The files of drafts that have been reduced. The report on disk may still name them.
    pub spent: Vec<PathBuf>,
}

impl Ledger {
    pub fn new(subject: &Subject, worker: &Worker, out: OutFolder) -> Self {
        let (declared, capabilities) = (&worker.declaration, worker.capabilities.clone());
        let tally = |claimed: bool| Tally {
            status: if claimed { Status::NotExercised } else { Status::NotClaimed },
            exercised: 0,
        };
        let claimed = |clause: &Clause| capabilities.stance(*clause) == Stance::Claimed;
        let of_invariant = |invariant: &Invariant| {
            tally(Clause::VARIANTS.iter().any(|clause| clause.invariant() == *invariant && claimed(clause)))
        };
        let library = Library {
            name: declared.name.clone(),
            version: declared.version.clone(),
            torch: declared.torch.clone(),
            accelerators: capabilities.accelerators,
            operations: declared.operations.clone(),
            added_by_adapter: declared.added.clone(),
            advisories: Some(capabilities.advisories().collect()),
            self_observed: worker.launch.python.is_none(),
        };
        let judged = Invariant::VARIANTS.iter().filter(|invariant| worker.can_judge(**invariant));
        // An invariant is claimed whole without its opt-in clauses.
        let clauses = Clause::VARIANTS
            .iter()
            .filter(|it| worker.can_judge(it.invariant()) && (!it.is_opt_in() || claimed(it)));
        let base = Report {
            started: true,
            library,
            invariants: judged.map(|invariant| (*invariant, of_invariant(invariant))).collect(),
            clauses: clauses.map(|clause| (*clause, tally(claimed(clause)))).collect(),
            operations: zeros(declared.operations.iter().copied().filter(|it| *it != Operation::Build)),
            features: zeros(Feature::VARIANTS.iter().copied().filter(|it| capabilities.allows(*it))),
            options: zeros(capabilities.option_tags(true).into_iter().map(String::from)),
            folder: out.path.clone(),
            ..Report::unstarted(&subject.backend, subject.devices)
        };
        Self {
            base,
            causes: Vec::new(),
            drafts: Vec::new(),
            advisories: BTreeMap::new(),
            old: BTreeMap::new(),
            out,
            started: Instant::now(),
            stopped: None,
            watch: None,
            variations: 0,
            subject: subject.clone(),
            capabilities,
            digest: 0,
            moved: None,
            stuck: 0,
            next_save: Instant::now(),
            has_news: false,
            spent: Vec::new(),
        }
    }

    /// The cases run, and the seconds gone.
    pub fn progress(&self) -> (u64, f64) {
        (self.base.cases, self.started.elapsed().as_secs_f64())
    }

    /// Counts a case that has run.
    pub fn count(&mut self, case: &Case, tags: &Tags, trial: &Trial) {
        let base = &mut self.base;
        base.cases += 1;
        base.modules += case.modules.iter().filter(|spec| !spec.path.is_empty()).count() as u64 + 1;
        // A sum does not depend on the order in which jobs or shards finish.
        self.digest = self.digest.wrapping_add(case.fingerprint());
        *base.declined_cases.get_or_insert(0) += u64::from(trial.declined.is_some());
        note_reason(&mut base.declined, &trial.declined);
        note_reason(&mut base.unpromised, &trial.unpromised);
        self.credit(tags, trial);
    }

    /// Counts what a case has put to the test.
    pub fn credit(&mut self, tags: &Tags, trial: &Trial) {
        let base = &mut self.base;
        if trial.failure.is_none() && trial.unpromised.is_none() || trial.moved == Some(true) {
            self.moved = self.moved.max(trial.moved);
        }
        self.stuck += u64::from(trial.failure.is_some() && trial.moved == Some(false));
        base.checked.extend(&trial.checked);
        let credited = if base.seed.is_some() { &trial.exercised } else { &trial.checked };
        let claimed = credited.iter().filter(|clause| self.capabilities.stance(**clause) == Stance::Claimed);
        claimed.clone().for_each(|clause| exercise(base.clauses.get_mut(clause)));
        for invariant in claimed.map(|clause| clause.invariant()).dedup() {
            exercise(base.invariants.get_mut(&invariant));
        }
        add_counts(&mut base.operations, &trial.operations);
        add_counts(&mut base.faults, &trial.faults);
        for tag in tags.iter() {
            match tag {
                Tag::Feature(feature) => *base.features.entry(feature).or_default() += 1,
                Tag::Option(_) => *base.options.entry(tag.to_string()).or_default() += 1,
                Tag::Operation(_) | Tag::Trait(_) => {}
            }
        }
    }

    /// Notes a stored case that the backend cannot run.
    pub fn note_skipped(&mut self, file: &Path, reason: String) {
        let (file, skipped) = (file.to_owned(), Some(reason));
        self.base.replays.push(Replayed { file, skipped, ..Replayed::default() });
    }

    /// Notes what came of a stored case.
    pub fn note_replayed(&mut self, file: &Path, trial: &Trial) {
        let broken: Vec<_> = trial.failure.iter().flat_map(Failure::clauses).collect();
        let holds = |clause: &Clause| {
            self.capabilities.stance(*clause) == Stance::Claimed && !broken.contains(clause)
        };
        let held = trial.checked.iter().copied().filter(holds).collect();
        let skipped = trial.declined.as_ref().map(|reason| format!("the adapter declined a step: {reason}"));
        let (file, caveat) = (file.to_owned(), trial.caveat.clone());
        self.base.replays.push(Replayed { file, skipped, caveat, held, broken });
    }

    /// Keeps the smallest example of each advisory clause, where those are not reduced.
    pub fn note_advisory(&mut self, advisory: &Failure) -> Result<()> {
        for one in advisory.each_advisory() {
            let key = (one.breaches[0].0, one.unpromised.clone(), one.place().map(str::to_owned));
            let earlier = self.advisories.remove(&key);
            if earlier.is_some() || key.1.is_none() || self.advisories.len() < MOST_ADVISORIES {
                let example =
                    self.smaller(earlier, advisory, || Cause { advisory: true, ..Cause::new(one) })?;
                self.advisories.insert(key, example);
            }
        }
        Ok(())
    }

    /// Lists the cause of an advisory, unless another job has just done that.
    pub fn keep_advisory(&mut self, cause: Cause) -> Result<()> {
        let count = self.causes.iter().filter(|it| it.advisory).count();
        match self.causes.iter_mut().find(|it| it.has_file(&cause.file())) {
            Some(same) => same.join(&cause),
            None if cause.failure.unpromised.is_none() || count < MOST_ADVISORIES => self.keep(cause)?,
            None => {}
        }
        Ok(())
    }

    /// Keeps the smallest example of each symptom that the baseline has too.
    pub fn note_old(&mut self, failure: &Failure) -> Result<()> {
        let cause = Cause { old: true, ..Cause::new(failure.clone()) };
        let earlier = self.old.remove(&cause.id());
        let example = self.smaller(earlier, failure, || cause)?;
        self.old.insert(example.id(), example);
        Ok(())
    }

    /// The smaller of an earlier example and a failure's own, with the count of both.
    fn smaller(
        &self,
        earlier: Option<Cause>,
        failure: &Failure,
        own: impl FnOnce() -> Cause,
    ) -> Result<Cause> {
        match earlier {
            Some(mut earlier) if size(&earlier.failure) <= size(failure) => {
                earlier.meet(failure);
                Ok(earlier)
            }
            _ => {
                let mut own = own();
                earlier.iter().for_each(|earlier| own.join(earlier));
                self.store(&own).map(|()| own)
            }
        }
    }

    /// Lists a known failure among the causes, with a failure of its kind as the example.
    pub fn admit(&mut self, entry: &Entry, failure: &Failure) -> Result<()> {
        if self.causes.iter().flat_map(|cause| &cause.known).all(|known| known.name() != entry.name()) {
            let (needs, known) = (entry.needs.clone(), Some(entry.clone()));
            let (models, layouts) = Default::default();
            let example = Cause::new(failure.clone());
            self.keep(Cause { needs, known, count: 0, reduced: true, models, layouts, ..example })?;
        }
        Ok(())
    }

    /// Notes a case that fails only on the baseline. A generated one may add nothing to those before it.
    pub fn note_fixed(&mut self, fixed: Fixed, case: &Case) -> Result<()> {
        let Some(baseline) = &mut self.base.baseline else { return Ok(()) };
        let generated = fixed.id == fixed.clause.to_string();
        if !(generated && baseline.fixed.iter().any(|other| other.clause == fixed.clause)) {
            self.out.write(&fixed.case, &case.to_string())?;
            baseline.fixed.push(fixed);
            baseline.fixed.sort_by(|a, b| a.id.cmp(&b.id));
        }
        Ok(())
    }

    /// Lists a cause as it is, with its files.
    pub fn keep(&mut self, mut cause: Cause) -> Result<()> {
        // Real models are named by their site, which the cases of several models may have.
        let is_taken = |cause: &Cause| self.causes.iter().any(|it| it.has_file(&cause.file()));
        while cause.failure.site.is_some() && cause.entry().is_none() && is_taken(&cause) {
            cause.namesakes += 1;
        }
        self.store(&cause).map(|()| self.causes.push(cause))
    }

    /// Adds a cause, and joins it and its `kin` to the earliest finding among them.
    pub fn add(&mut self, cause: Cause, kin: &[usize]) {
        let heads: Vec<_> = kin.iter().map(|index| self.causes[*index].face_of.unwrap_or(*index)).collect();
        let first = heads.iter().copied().min();
        for (index, other) in self.causes.iter_mut().enumerate() {
            if heads.contains(&other.face_of.unwrap_or(index)) && Some(index) != first {
                other.face_of = first;
            }
        }
        self.causes.push(Cause { face_of: first, ..cause });
    }

    pub fn findings(&self, cause: &Cause) -> Vec<Finding> {
        findings_of(cause, &self.subject, &self.out.path)
    }

    /// Writes a cause's files. Until then no report may name it.
    pub fn store(&self, cause: &Cause) -> Result<()> {
        let file = cause.file();
        for (index, earlier) in cause.earlier.iter().enumerate() {
            self.out.write(&cause.earlier_folder().join(format!("{index:03}.toml")), &earlier.to_string())?;
        }
        cause.script.iter().try_for_each(|script| self.out.write(&file.with_extension("py"), script))?;
        self.out.write(&file, &cause.failure.case.to_string())
    }

    pub fn report(&self) -> Report {
        let mut report = Report {
            seconds: (self.stopped.unwrap_or_else(Instant::now) - self.started).as_secs_f64(),
            cases_digest: format!("{:016x}", self.digest),
            change: self.watch.as_ref().map(|watch| Change::of(watch, self.variations)),
            ..self.base.clone()
        };
        let mut joined = self.causes.clone();
        // A real model's known failure is admitted before it is known to explain anything.
        let is_idle = |cause: &Cause| cause.count == 0 && cause.failure.site.is_some();
        for (index, face) in self.causes.iter().enumerate().filter(|(_, it)| !is_idle(it)) {
            // The forms of a known failure are one cause.
            let is_form = |it: &Cause| !is_idle(it) && (it.id(), it.is_new()) == (face.id(), face.is_new());
            let first_form = face.entry().and_then(|_| self.causes[..index].iter().position(is_form));
            joined[index].face_of = face.face_of.or(first_form);
            if let Some(head) = joined[index].face_of.map(|head| &mut joined[head]) {
                head.join(face);
                head.alike.push(Cause { alike: Vec::new(), ..face.clone() });
                head.alike.extend(face.alike.iter().cloned());
            }
        }
        joined.retain(|cause| cause.face_of.is_none() && !is_idle(cause));
        let (advisories, joined): (Vec<_>, Vec<_>) = joined.into_iter().partition(|cause| cause.advisory);
        let causes = joined.iter().chain(&self.drafts).chain(self.old.values()).map(|it| self.findings(it));
        report.findings = causes.sorted_by_key(|group| group[0].weight()).concat();
        let advisories = advisories.iter().chain(self.advisories.values()).flat_map(|it| self.findings(it));
        report.advisories =
            advisories.sorted_by_key(|it| (it.clause, it.reason.clone(), it.cause.clone())).collect();
        crate::report::models::mark_broken(&mut report.models, &report.findings);
        for finding in &report.findings {
            let tallies =
                [report.clauses.get_mut(&finding.clause), report.invariants.get_mut(&finding.invariant)];
            tallies.into_iter().flatten().for_each(|tally| tally.status = Status::Violated);
        }
        report
    }

    /// Writes the last report, which says how the work ended.
    pub fn finish(mut self, ending: Result<()>) -> Result<Report> {
        self.base.complete = ending.is_ok();
        let excused = self.causes.iter().chain(&self.drafts).all(|cause| !cause.is_new());
        let moved = self.moved.or((excused && self.stuck >= MOST_STUCK).then_some(false));
        if moved == Some(false) && self.base.complete && self.base.seed.is_some() {
            let tallies = self.base.clauses.values_mut().chain(self.base.invariants.values_mut());
            for tally in tallies.filter(|tally| tally.status == Status::Held) {
                *tally = Tally { status: Status::NotExercised, exercised: 0 };
            }
            self.base.errors.push(NEVER_MOVED.to_owned());
        }
        match ending {
            Ok(()) | Err(Error::Interrupted) => {}
            Err(error) => self.base.errors.push(error.to_string()),
        }
        self.save()
    }

    pub fn save(&mut self) -> Result<Report> {
        let report = self.report();
        self.out.save(&report)?;
        for file in std::mem::take(&mut self.spent) {
            if !self.causes.iter().chain(&self.drafts).any(|cause| cause.has_file(&file)) {
                let _ = std::fs::remove_file(self.out.path.join(file));
            }
        }
        Ok(report)
    }

    /// Keeps the report on disk nearly current, so that a run which is killed has left its findings.
    pub fn save_news(&mut self) -> Result<()> {
        let started = Instant::now();
        if self.has_news && started >= self.next_save {
            self.save()?;
            (self.has_news, self.next_save) = (false, started + PAUSE_BETWEEN_SAVES * started.elapsed());
        }
        Ok(())
    }
}

/// A real model lists no modules, but is larger than any tree.
fn size(failure: &Failure) -> (bool, usize, usize, usize) {
    let unusual = failure.tags.iter().filter(|tag| tag.is_unusual()).count();
    (failure.net.is_none(), unusual, failure.step, failure.case.modules.len() + failure.case.tensors.len())
}

fn zeros<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, u64> {
    keys.map(|key| (key, 0)).collect()
}

fn note_reason(reasons: &mut BTreeMap<String, u64>, reason: &Option<String>) {
    if let Some(reason) =
        reason.as_ref().filter(|it| reasons.len() < MOST_REASONS || reasons.contains_key(*it))
    {
        *reasons.entry(reason.clone()).or_default() += 1;
    }
}

fn exercise(tally: Option<&mut Tally>) {
    if let Some(tally) = tally {
        *tally = Tally { status: Status::Held, exercised: tally.exercised + 1 };
    }
}
