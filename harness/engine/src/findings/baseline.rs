//! Asking older code whether a failure is new: it is old only if the same case fails there in the same way.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use offcheck_protocol::{Clause, Feature};
use parking_lot::{Mutex, MutexGuard};

use super::{reduce, triage};
use crate::{
    case::{Capabilities, Case, Tags},
    oracle::{
        evidence::{Fact, Mismatch},
        tags_of,
    },
    source,
    support::error::{Error, Result, unless_broken},
    worker::{
        Worker,
        base::Source,
        execute::{self, Failure, Trial},
    },
};

/// Cases in one process of the baseline, which bounds what its failures leave behind.
const BATCH: usize = 250;
/// How often the baseline must pass before a failure counts as a regression: if it shows every time,
/// and if it does not. An old bug that shows by chance must not be laid at the change's door.
const TRIES: (usize, usize) = (10, 100);

/// The cases that show whether the adapter works on the baseline.
const USABLE_SAMPLE: u64 = 60;
/// It does not if so many of them fail in a row, or if so many end in an error, each of which costs a restart.
const UNUSABLE_AFTER: (usize, usize) = (12, 2);

/// What the baseline does with the case of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    FailsAlike,
    /// It takes the steps up to that failure, and breaks nothing.
    Passes,
    /// It fails in another way, or cannot run the case.
    Differs,
}

pub struct Baseline {
    /// As the user named it.
    pub name: String,
    pub source: Source,
    pub version: String,
    /// What it can run. Its workers judge by the claims of the code under test.
    own: Capabilities,
    workers: Vec<Mutex<Worker>>,
    /// How often each has been used.
    runs: Vec<AtomicUsize>,
    /// Whether it has been seen to offload with the adapter as it is now.
    usable: AtomicBool,
}

impl Baseline {
    /// There is at least one worker.
    pub fn new(source: Source, mut workers: Vec<Worker>, tested: &Capabilities) -> Arc<Self> {
        let (name, version) = (workers[0].launch.name.clone(), workers[0].declaration.version.clone());
        let own = workers[0].capabilities.clone();
        workers.iter_mut().for_each(|worker| worker.capabilities = tested.clone());
        let (workers, runs) = workers.into_iter().map(|it| (Mutex::new(it), AtomicUsize::new(0))).unzip();
        Arc::new(Self { name, source, version, own, workers, runs, usable: AtomicBool::new(false) })
    }

    pub fn worker(&self) -> Result<MutexGuard<'_, Worker>> {
        let free = self.workers.iter().zip(&self.runs).find_map(|(it, runs)| Some((it.try_lock()?, runs)));
        let (mut worker, runs) = free.unwrap_or_else(|| (self.workers[0].lock(), &self.runs[0]));
        if runs.fetch_add(1, Relaxed) % BATCH == BATCH - 1 && worker.declaration.forks {
            worker.refresh()?;
        }
        Ok(worker)
    }

    pub fn offers(&self, tags: &Tags) -> bool {
        self.own.objection(tags).is_none()
    }

    /// An error if the baseline fails every offload that the code under test passes. Each old bug would
    /// then look new.
    pub fn check_usable(&self, tested: &mut Worker) -> Result<()> {
        if self.usable.load(Relaxed) {
            return Ok(());
        }
        let source = source::Source::new(0, tested.capabilities.clone(), None, Vec::new())?;
        let mut problems = Vec::new();
        for (case, tags) in (0..USABLE_SAMPLE).map(|index| source.case(index)) {
            let offloads = tags.has(Feature::HostOffload) || tags.has(Feature::Disk);
            if !offloads || !self.offers(&tags) || !execute::run(tested, &case).is_ok_and(|it| it.is_clean())
            {
                continue;
            }
            let theirs = execute::run(&mut *self.worker()?, &case).map(|trial| trial.failure);
            let most = if theirs.is_ok() { UNUSABLE_AFTER.0 } else { UNUSABLE_AFTER.1 };
            problems.push(match theirs {
                Ok(None) => break,
                Ok(Some(Failure { raised: Some(raised), .. })) => format!("it raises {}", raised.error),
                Ok(Some(failure)) => format!("it breaks {}", failure.breaches[0].0),
                Err(Error::Backend(message)) => message,
                Err(error) => return Err(error),
            });
            if problems.len() >= most {
                return Err(Error::Usage(format!(
                    "the baseline {} passes none of {most} offloads that the code under test passes. Make the \
                     adapter work with both, or run without --baseline. On the first: {}",
                    self.name, problems[0]
                )));
            }
        }
        self.usable.store(true, Relaxed);
        Ok(())
    }

    /// An error if the code under test declined a case that the baseline takes to its end.
    pub fn check_decline(&self, case: &Case, reason: &str) -> Result<()> {
        let taken = self.offers(&tags_of(case))
            && execute::run(&mut *self.worker()?, case).is_ok_and(|theirs| theirs.is_clean());
        if taken { Err(Error::Backend(self.lost(reason))) } else { Ok(()) }
    }

    /// The words of that error.
    pub fn lost(&self, reason: &str) -> String {
        format!("a regression: a case that the baseline {} passes is now declined: {reason}", self.name)
    }

    pub fn ask(&self, failure: &Failure) -> Result<Answer> {
        self.ask_on(&mut *self.worker()?, failure)
    }

    /// Leaves in a trial, as its failure, only what is new. Returns the failure that it had, if that is old.
    pub fn sift(&self, trial: &mut Trial) -> Result<Option<Failure>> {
        let is_old = trial.failure.as_ref().map(|it| self.ask(it)).transpose()? == Some(Answer::FailsAlike);
        let old = trial.failure.take_if(|_| is_old);
        trial.checked.retain(|clause| old.as_ref().is_none_or(|old| !old.breaks(*clause)));
        if trial.failure.is_none() {
            let answers = self.ask_all(&Vec::from_iter(&trial.advisories))?;
            let used_to_hold = answers.iter().position(|answer| *answer == Answer::Passes);
            trial.failure = used_to_hold.map(|index| trial.advisories.remove(index));
        }
        Ok(old)
    }

    /// Where both sides fail at one step, puts first what only the code under test breaks.
    pub fn lead_with_news(&self, failure: &mut Failure) -> Result<()> {
        let theirs = self.at_step_of(failure)?;
        failure.breaches.sort_by_key(|(clause, _)| theirs.as_ref().is_some_and(|it| it.breaks(*clause)));
        Ok(())
    }

    /// Whether a tree that is not broken alike on both sides has all that is wrong on the baseline, and so more.
    fn is_worse(&self, failure: &Failure) -> Result<bool> {
        Ok(failure.net.is_some()
            && self.at_step_of(failure)?.is_some_and(|theirs| fails_alike(&theirs, failure)))
    }

    fn at_step_of(&self, failure: &Failure) -> Result<Option<Failure>> {
        let runs = self.offers(&tags_of(&failure.case));
        let theirs = runs.then(|| triage::attempt(&mut *self.worker()?, &shortened(failure))).transpose()?;
        Ok(theirs.flatten().filter(|theirs| theirs.step == failure.step))
    }

    /// The answers for several breaches of one trial. Mostly one run shows them all to be old.
    pub fn ask_all(&self, failures: &[&Failure]) -> Result<Vec<Answer>> {
        let last = failures.iter().max_by_key(|failure| failure.step).filter(|_| failures.len() > 1);
        let Some(last) = last.filter(|last| self.offers(&tags_of(&last.case))) else {
            return failures.iter().map(|failure| self.ask(failure)).collect();
        };
        let theirs = unless_broken(self.worker().and_then(|mut it| execute::run(&mut it, &shortened(last))))?;
        let ask = |failure: &&Failure| match theirs.as_ref().filter(|_| last.case == failure.case) {
            Some(theirs) if compare(failure, theirs) == Answer::FailsAlike => Ok(Answer::FailsAlike),
            _ => self.ask(failure),
        };
        failures.iter().map(ask).collect()
    }

    fn ask_on(&self, worker: &mut Worker, failure: &Failure) -> Result<Answer> {
        if !self.offers(&tags_of(&failure.case)) {
            return Ok(Answer::Differs);
        }
        let mut answer = |case: &Case| -> Result<Answer> {
            let theirs = unless_broken(execute::run(worker, case))?;
            Ok(theirs.map_or(Answer::Differs, |theirs| compare(failure, &theirs)))
        };
        let pinned = shortened(failure);
        let free = pinned.clone().unpinned();
        let first = answer(&pinned)?;
        if first == Answer::FailsAlike || free == pinned {
            return Ok(first);
        }
        // With one allocation more or less, the same fault has another number.
        Ok(Some(answer(&free)?).filter(|swept| *swept != Answer::Passes).unwrap_or(first))
    }

    /// Whether a failure whose case the baseline has just passed shows there too, given more chances.
    /// `history` is what ran before it in its process.
    pub fn has_by_chance(&self, tested: &mut Worker, failure: &Failure, history: &[Case]) -> Result<bool> {
        let mut steady = true;
        for _ in 0..if failure.breaks(Clause::ValidNoHang) { 0 } else { triage::CONFIRMATIONS } {
            steady &= triage::recurs(tested, &[], failure)?.is_some();
        }
        let mut worker = self.worker()?;
        worker.refresh()?;
        for case in history.iter().filter(|_| !steady) {
            triage::attempt(&mut worker, case)?;
        }
        for _ in 0..if steady { TRIES.0 } else { TRIES.1 } {
            if self.ask_on(&mut worker, failure)? == Answer::FailsAlike {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// For a case that fails differently on the two sides: reduces it until the baseline passes, or else fails
    /// alike. Curing one bug lets cases run on into another, and that must not look like a regression.
    pub fn settle(&self, tested: &mut Worker, failure: Failure) -> Result<(Answer, Failure)> {
        let (capabilities, mut settled, mut smallest) = (tested.capabilities.clone(), None, failure.clone());
        let ending = reduce::reduce_along(&triage::up_to_failure(&failure), &capabilities, |case| {
            let again = triage::attempt(tested, case)?;
            let Some(again) = again.filter(|again| again.resembles(&failure, failure.breaches[0].0)) else {
                return Ok(None);
            };
            match self.ask(&again)? {
                Answer::Differs => {
                    smallest = again;
                    Ok(Some(smallest.case.clone()))
                }
                // The edit may have taken out a new bug and left the old one. Another may do the opposite.
                Answer::FailsAlike if again.net.is_some() => {
                    settled.get_or_insert((Answer::FailsAlike, again));
                    Ok(None)
                }
                answer => {
                    settled = Some((answer, again));
                    Err(None)
                }
            }
        });
        match ending {
            Err(Some(error)) => Err(error),
            Ok(_) if self.is_worse(&smallest)? => Ok((Answer::Differs, smallest)),
            _ => Ok(settled.unwrap_or((Answer::Differs, failure))),
        }
    }
}

/// The step after the failure stays, as it decides how closely the one that failed is looked at.
fn shortened(failure: &Failure) -> Case {
    failure.case.up_to(failure.step + 1)
}

/// Whether two versions of a library fail in the same way. Observed values play no part, since uninitialised
/// memory changes them. A rename may change where a failure lies, or what it is about, but not both.
fn fails_alike(ours: &Failure, theirs: &Failure) -> bool {
    let error = |it: &Failure| it.raised.as_ref().map(|raised| raised.error.clone());
    let place = |it: &Failure| it.place().map(str::to_owned).or(it.raised.clone().and_then(|it| it.origin));
    let function = |it: &Failure| Some(it.site.as_ref()?.line.as_ref()?.function.clone());
    let message = |it: &Failure| match &it.breaches[0].1.observed {
        Fact::Error(thrown) => thrown.as_ref().map(|it| it.message.clone()),
        _ => function(it),
    };
    let has = |with_subject: bool| {
        ours.breaches.iter().all(|(clause, mismatch)| {
            let is_it = |(its, evidence): &(_, Mismatch)| {
                its == clause && (!with_subject || evidence.subject == mismatch.subject)
            };
            theirs.breaches.iter().any(is_it)
        })
    };
    let same_place = place(ours) == place(theirs);
    (ours.step, error(ours)) == (theirs.step, error(theirs))
        && ours.damaged.iter().all(|subject| theirs.damaged.contains(subject))
        && ((has(true) && (same_place || message(ours) == message(theirs)))
            || (has(false) && same_place && ours.site.is_some()))
}

fn compare(ours: &Failure, theirs: &Trial) -> Answer {
    let alike = |other: &Failure| fails_alike(ours, other);
    let so_far = |other: &&Failure| other.step <= ours.step;
    // A trial keeps only the first advisory of each clause.
    let in_the_way = |other: &&Failure| other.clauses().any(|each| ours.breaks(each));
    let stopped = theirs.failure.iter().chain(theirs.advisories.iter().filter(in_the_way)).find(so_far);
    if theirs.failure.iter().chain(&theirs.advisories).any(alike) {
        Answer::FailsAlike
    } else if stopped.is_some() || theirs.cut_at.is_some_and(|step| step <= ours.step) {
        Answer::Differs
    } else {
        Answer::Passes
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;
    use crate::{oracle::evidence::Topic, worker::Subject};

    /// Its load breaks one advisory if its values go unread, and another if they are read.
    const UNPROBED: &str = r#"
        format = 1
        modules = [{ path = "b" }, { path = "a", kind = "linear", bias = false }]
        tensors = [{ path = "a.d", role = "buffer" }, { path = "b.e", role = "buffer" }]
        ties = [["a.d", "b.e"]]
        steps = [{ op = "load", map = { "" = "disk" }, ties = "first", probe = false }, { op = "remove" }]"#;

    #[rstest]
    #[case::of_another_clause(Clause::MetaParameters, None, Answer::Passes)]
    #[case::of_the_same_clause(Clause::StateValues, None, Answer::Differs)]
    #[case::that_ends_the_case(Clause::MetaParameters, Some(0), Answer::Differs)]
    fn an_earlier_advisory_counts_only_if_it_could_hide_the_failure(
        #[case] advised: Clause,
        #[case] cut_at: Option<usize>,
        #[case] answer: Answer,
    ) {
        let case = UNPROBED.parse().unwrap();
        let breach = |step, clause| {
            let breaches = vec![(clause, Topic::Output.missing())];
            Failure::new(&case, step, Tags::default(), breaches)
        };
        let mut theirs = Trial::default();
        (theirs.advisories, theirs.cut_at) = (vec![breach(0, advised)], cut_at);
        assert_eq!(compare(&breach(1, Clause::StateValues), &theirs), answer);
    }

    #[test]
    fn deep_the_code_under_test_passes_nothing_that_it_fails() {
        let subject = Subject::new("accelerate");
        let start = || Worker::start(&subject.launch().unwrap(), subject.devices, subject.limits()).unwrap();
        let mut tested = start();
        let same =
            Source { launch: tested.launch.clone(), folders: Vec::new(), tested: Vec::new(), commit: None };
        let baseline = Baseline::new(same, vec![start()], &tested.capabilities);
        let source = source::Source::new(1, tested.capabilities.clone(), None, Vec::new()).unwrap();
        let mut asked = 0;
        for case in (0..200).map(|index| source.case(index).0).chain([UNPROBED.parse().unwrap()]) {
            let trial = execute::run(&mut tested, &case).unwrap();
            for failure in trial.failure.iter().chain(&trial.advisories) {
                assert_eq!(baseline.ask(failure).unwrap(), Answer::FailsAlike, "{case}");
                asked += 1;
            }
        }
        assert!(asked > 20, "{asked}");
    }
}
