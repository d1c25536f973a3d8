//! A job's dealings with baselines: which failures are old, which are regressions, and what was fixed.

use std::{path::Path, sync::Arc};

use offcheck_protocol::Clause;

use super::job::{Job, Pursuit};
use crate::{
    case::Case,
    findings::{
        baseline::{Answer, Baseline},
        triage,
    },
    oracle::tags_of,
    report::Fixed,
    source::stored::Stored,
    support::error::{Result, unless_broken},
    worker::execute::{self, Failure, Lens, Ran, Trial},
};

/// The advisory clause whose breach is taken for the failure, if any is.
type Advisory = Option<Clause>;

impl Job<'_> {
    /// Deals with what a case broke.
    pub(super) fn weigh(&mut self, case: &Case, trial: &Trial) -> Result<()> {
        let Some(baseline) = self.baselines.chosen.clone() else {
            let Some(failure) = trial.failure.clone() else { return Ok(()) };
            // An aimed case is not steered, and so meets old bugs in more ways than any list describes.
            return match self.aimed_from.clone() {
                Some(release) if release.ask(&failure)? == Answer::FailsAlike => {
                    self.ledger().note_old(&failure)
                }
                _ => self.check_excuse(failure),
            };
        };
        trial.declined.iter().try_for_each(|reason| self.check_decline(case, reason))?;
        // What the library does not promise is still a regression if it used to hold.
        let advisories = trial.advisories.iter().map(|advisory| (advisory, Some(advisory.breaches[0].0)));
        let (failures, clauses): (Vec<_>, Vec<_>) =
            trial.failure.iter().map(|failure| (failure, None)).chain(advisories).unzip();
        for (index, answer) in baseline.ask_all(&failures)?.into_iter().enumerate() {
            let (failure, advisory) = (failures[index].clone(), clauses[index]);
            self.through(lens(&[], advisory), Pursuit::Failure, |job| {
                job.compare(&baseline, failure, answer, advisory)
            })?;
        }
        Ok(())
    }

    /// It is an error if the baseline takes a declined case to its end. The other cases are still judged.
    pub(super) fn check_decline(&mut self, case: &Case, reason: &str) -> Result<()> {
        let Some(baseline) = self.baselines.chosen.clone() else { return Ok(()) };
        let lost = baseline.lost(reason);
        if self.ledger().base.errors.iter().any(|error| error.starts_with(&format!("{lost}\n"))) {
            return Ok(());
        }
        self.outlive(baseline.check_decline(case, reason), Some(case)).map(drop)
    }

    /// Lists what a case has broken without failing. With a baseline or `--fail-fast` that is beside the question,
    /// and a real model has a site to tell causes by, so neither waits for a reduction.
    pub(super) fn advise(&mut self, advisory: &Failure) -> Result<()> {
        if advisory.net.is_none() || self.baselines.chosen.is_some() || self.search.fail_fast {
            return self.ledger().note_advisory(advisory);
        }
        advisory.each_advisory().try_for_each(|one| {
            let (clause, why) = (one.breaches[0].0, one.unpromised.clone());
            let lens = Arc::new(move |trial: &mut Trial| {
                let mut all = trial.advisories.iter().flat_map(Failure::each_advisory);
                trial.failure = all.find(|it| it.breaks(clause) && it.unpromised == why);
                Ok(())
            });
            self.through(lens, Pursuit::Advisory, |job| job.investigate_advisory(one))
        })
    }

    /// Adds to what a case has run of the change each function that did something else in the older code.
    pub(super) fn contrast(&mut self, case: &Case, trial: &mut Trial) -> Result<()> {
        let (Some(older), Some(watch)) = (self.older.clone(), self.worker.watch.clone()) else {
            return Ok(());
        };
        if !trial.effects.is_empty() && older.offers(&tags_of(case)) && !self.is_over() {
            let differing = unless_broken(watch.contrast(&mut *older.worker()?, case, trial))?;
            trial.ran.extend(differing.into_iter().flatten());
            self.ran.extend(&trial.ran);
        }
        Ok(())
    }

    fn compare(
        &mut self,
        baseline: &Arc<Baseline>,
        mut failure: Failure,
        mut answer: Answer,
        advisory: Advisory,
    ) -> Result<()> {
        if answer != Answer::FailsAlike && !self.has_finding_like(&failure) {
            if answer == Answer::Differs && advisory.is_none() {
                baseline.check_usable(&mut self.worker)?;
            }
            if answer == Answer::Differs {
                (answer, failure) = baseline.settle(&mut self.worker, failure)?;
            }
            if answer != Answer::FailsAlike
                && baseline.has_by_chance(&mut self.worker, &failure, &self.history)?
            {
                answer = Answer::FailsAlike;
            }
        }
        match answer {
            Answer::Passes => self.pursue(std::slice::from_ref(baseline), failure, advisory),
            _ if advisory.is_some() => Ok(()),
            Answer::FailsAlike => self.ledger().note_old(&failure),
            Answer::Differs => {
                let asked = baseline.clone();
                let unlike = move |failure: &Failure| Ok(asked.ask(failure)? != Answer::FailsAlike);
                self.through(keeping(unlike, None), Pursuit::Failure, |job| {
                    job.investigate(failure, Some(baseline))
                })
            }
        }
    }

    /// A known failure is a claim about its release, and excuses no case that the release passes.
    fn check_excuse(&mut self, failure: Failure) -> Result<()> {
        self.admit(&failure)?;
        let releases = self.baselines.releases_for(&failure, &self.ledger().causes);
        let mut regression = !releases.is_empty() && all_pass(&releases, &failure)?;
        for release in &releases {
            let doubt = regression && !self.has_finding_like(&failure);
            regression &= !(doubt && release.has_by_chance(&mut self.worker, &failure, &self.history)?);
        }
        if !regression {
            let release = self.baselines.sole(&self.ledger().causes);
            return self.investigate(failure, release.as_deref());
        }
        let excuses = std::mem::replace(&mut self.excuses, false);
        let ending = self.pursue(&releases, failure, None);
        self.excuses = excuses;
        ending
    }

    /// Investigates a regression along cases that the baselines pass, so that it cannot turn into an old bug.
    fn pursue(&mut self, baselines: &[Arc<Baseline>], failure: Failure, advisory: Advisory) -> Result<()> {
        let pursuit = Pursuit::Regression(baselines[0].name.clone());
        self.through(lens(baselines, advisory), pursuit, |job| job.investigate(failure, Some(&baselines[0])))
    }

    fn has_finding_like(&self, failure: &Failure) -> bool {
        self.ledger().causes.iter().any(|cause| cause.is_new() && cause.describes(failure))
    }

    fn through(
        &mut self,
        lens: Lens,
        pursuit: Pursuit,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let outer = (self.worker.lens.replace(lens), std::mem::replace(&mut self.pursuit, pursuit));
        let ending = work(self);
        (self.worker.lens, self.pursuit) = outer;
        ending
    }

    /// Runs a stored case, which the search does not count, to see whether the change broke or fixed it.
    pub(super) fn survey(&mut self, Stored { file, case, tags }: &Stored) -> Result<()> {
        if self.worker.capabilities.objection(tags).is_some() {
            return Ok(());
        }
        let bare = Case { about: Default::default(), ..case.clone() };
        let contrasts = std::mem::take(&mut self.contrasts);
        let ending = self.run(&bare).and_then(|trial| self.weigh(&bare, &trial).map(|()| trial));
        (self.ran, self.contrasts) = (Ran::new(), contrasts);
        // The generated cases will meet a broken backend too, and count it.
        let passed = unless_broken(ending)?.is_some_and(|trial| trial.is_clean());
        if passed { self.look_for_fix(case, Some(file)) } else { Ok(()) }
    }

    /// Notes a case that has passed, if it fails on the baseline every time.
    pub(super) fn look_for_fix(&mut self, case: &Case, file: Option<&Path>) -> Result<()> {
        let runs_it = |baseline: &Arc<Baseline>| baseline.offers(&tags_of(case));
        let Some(baseline) = self.baselines.chosen.clone().filter(runs_it) else {
            return Ok(());
        };
        let theirs = unless_broken(execute::run(&mut *baseline.worker()?, case))?;
        let Some(theirs) = theirs else { return baseline.check_usable(&mut self.worker) };
        let Some(old) = theirs.failure else { return Ok(()) };
        for _ in 0..triage::CONFIRMATIONS {
            let still_fails = triage::recurs(&mut *baseline.worker()?, &[], &old)?.is_some();
            if !still_fails || triage::attempt(&mut self.worker, case)?.is_some() {
                return Ok(());
            }
        }
        let id = file.and_then(Path::file_stem).map(|stem| stem.display().to_string());
        // The title of another library's bug would say what never happened here.
        let own = case.about.library.as_ref() == Some(&self.worker.declaration.name);
        let title = case.about.title.clone().filter(|_| own);
        self.ledger().note_fixed(Fixed::new(id, title, &old), &old.case)
    }
}

fn all_pass(baselines: &[Arc<Baseline>], failure: &Failure) -> Result<bool> {
    baselines.iter().try_fold(true, |all, baseline| Ok(all && baseline.ask(failure)? == Answer::Passes))
}

fn lens(baselines: &[Arc<Baseline>], advisory: Advisory) -> Lens {
    let baselines = baselines.to_vec();
    keeping(move |failure| all_pass(&baselines, failure), advisory)
}

/// Shows only the failures that are `wanted`.
fn keeping(wanted: impl Fn(&Failure) -> Result<bool> + Send + Sync + 'static, advisory: Advisory) -> Lens {
    Arc::new(move |trial: &mut Trial| {
        let failure = match advisory {
            Some(clause) => trial.advisories.iter().find(|it| it.breaks(clause)).cloned(),
            None => trial.failure.take(),
        };
        match failure {
            Some(failure) if !wanted(&failure)? => {
                (trial.failure, trial.declined) = (None, Some("the baseline fails too".into()));
            }
            failure => trial.failure = failure,
        }
        Ok(())
    })
}
