//! Deciding whether a failure is new, and if so, confirming and reducing it.

use std::time::{Duration, Instant};

use itertools::Itertools;
use offcheck_protocol::Clause;

use super::{
    cause::{Cause, Shows, possible_needs},
    reduce,
};
use crate::{
    case::{Case, Tag, Tags},
    oracle::tags_of,
    support::error::{Result, unless_broken},
    worker::{
        Worker,
        execute::{self, Failure},
    },
};

/// Fresh processes in which a failure must show every time to count as reliable.
pub const CONFIRMATIONS: usize = 3;
/// A step that overran its deadline gets this many times as long before it counts as a hang.
const PATIENCE: u32 = 3;
/// An edit of a tree may lead to a hang, which is not the failure that is being reduced. So a step then gets only
/// this long, and so many times as long as the whole case took.
const STRAY_HANG: (Duration, u32) = (Duration::from_secs(2), 20);

#[derive(strum::EnumIs)]
pub enum Explanation {
    /// The index of the cause.
    Old(usize),
    New(Box<Failure>),
}

/// Finds the cause that explains a failure. Symptoms alone never do: the case must also have all
/// that the cause needs, and stop failing when any one of those is taken out.
///
/// `trusted` says of a cause that its symptoms and needs may be taken for enough this time.
pub fn explain(
    worker: &mut Worker,
    mut failure: Failure,
    causes: &[Cause],
    trusted: impl Fn(&Cause) -> bool,
) -> Result<Explanation> {
    // Every round takes a tag out, but an edit may bring another in.
    for _ in 0..16 {
        let mut survivor = None;
        for (index, cause) in causes.iter().enumerate().filter(|(_, cause)| cause.describes(&failure)) {
            if !failure.tags.has_all(&cause.needs) {
                continue;
            }
            match if trusted(cause) { None } else { fails_without(worker, &failure, &cause.needs)? } {
                None => return Ok(Explanation::Old(index)),
                still => survivor = survivor.or(still),
            }
        }
        let Some(survivor) = survivor else { break };
        failure = survivor;
    }
    Ok(Explanation::New(Box::new(failure)))
}

/// The same case with every step probed, if that fails too. Damage that went unseen for a few
/// steps is then laid at the step that did it, and one bug has one symptom.
pub fn at_its_source(worker: &mut Worker, failure: Failure) -> Result<Failure> {
    let mut case = failure.case.clone();
    if case.steps.iter().take(failure.step + 1).all(|step| step.probe) {
        return Ok(failure);
    }
    case.steps.iter_mut().for_each(|step| step.probe = true);
    Ok(attempt(worker, &case)?.unwrap_or(failure))
}

/// The failure that remains once one of the `needs` is gone, if any does.
fn fails_without(worker: &mut Worker, failure: &Failure, needs: &[Tag]) -> Result<Option<Failure>> {
    let case = up_to_failure(failure);
    // What only a planned map brought cannot be taken out, and no edit of the case would.
    let given = tags_of(&case);
    for need in needs.iter().filter(|need| given.has(**need)) {
        let Some(variant) =
            reduce::without(&case, *need, &worker.capabilities).filter(|variant| variant.step_count() > 0)
        else {
            continue;
        };
        if let Some(still) = attempt(worker, &variant)?
            .filter(|still| failure.clauses().any(|clause| still.resembles(failure, clause)))
        {
            return Ok(Some(still));
        }
    }
    Ok(None)
}

/// Without the steps that never ran, and with its fault free to move to another point.
pub fn up_to_failure(failure: &Failure) -> Case {
    failure.case.up_to(failure.step).unpinned()
}

/// An adapter that trips over a case of our making has not failed it.
pub fn attempt(worker: &mut Worker, case: &Case) -> Result<Option<Failure>> {
    Ok(unless_broken(execute::run(worker, case))?.and_then(|trial| trial.failure))
}

/// Runs cases in a fresh process, and returns the failure of the last if it is like this one.
pub fn recurs(worker: &mut Worker, earlier: &[Case], like: &Failure) -> Result<Option<Failure>> {
    worker.refresh()?;
    for case in earlier {
        attempt(worker, case)?;
    }
    Ok(attempt(worker, &like.case)?.filter(|again| again.resembles(like, like.breaches[0].0)))
}

/// Does something with a longer deadline for each step.
pub fn patiently<T>(worker: &mut Worker, work: impl FnOnce(&mut Worker) -> Result<T>) -> Result<T> {
    worker.with_step_limit(PATIENCE * worker.limits.step, work)
}

/// Finds out when a failure shows. Returns nothing for a hang or crash that was the machine's.
///
/// `history` is what ran before it in its process.
pub fn confirm(worker: &mut Worker, failure: Failure, history: &[Case]) -> Result<Option<Cause>> {
    let hang = failure.breaks(Clause::ValidNoHang);
    let tries = if hang { 1 } else { CONFIRMATIONS };
    let confirmed: Vec<_> =
        patiently(worker, |worker| (0..tries).map(|_| recurs(worker, &[], &failure)).collect())?;
    let shows = if confirmed.iter().all(Option::is_some) { Shows::Always } else { Shows::Sometimes };
    if let Some(again) = confirmed.into_iter().flatten().next() {
        return Ok(Some(Cause { shows, ..Cause::new(again) }));
    }
    if hang {
        return Ok(None);
    }
    let twice = |worker: &mut Worker, earlier: &[Case]| -> Result<bool> {
        Ok(recurs(worker, earlier, &failure)?.is_some() && recurs(worker, earlier, &failure)?.is_some())
    };
    if history.is_empty() || !twice(worker, history)? {
        return Ok((!failure.breaks(Clause::ValidNoCrash))
            .then(|| Cause { shows: Shows::Sometimes, ..Cause::new(failure) }));
    }
    let mut earlier = history;
    while earlier.len() > 1 {
        let (older, newer) = earlier.split_at(earlier.len() / 2);
        earlier = match () {
            () if twice(worker, newer)? => newer,
            () if twice(worker, older)? => older,
            () => break,
        };
    }
    Ok(Some(Cause { shows: Shows::AfterEarlierCases, earlier: earlier.to_vec(), ..Cause::new(failure) }))
}

/// Reduces a confirmed cause, keeping one of its clauses broken.
pub fn shrink(worker: &mut Worker, mut cause: Cause, kept: Clause) -> Result<Cause> {
    cause.failure.breaches.sort_by_key(|(clause, _)| *clause != kept);
    if cause.shows != Shows::Always {
        return Ok(cause);
    }
    let started = Instant::now();
    // Sharing a process is much faster, and right unless the library keeps state between cases.
    for isolated in [false, true] {
        let (failure, finished) =
            smallest(worker, &cause.failure, Goal { isolated, ..Goal::by(started + reduce::TIME) })?;
        let confirmed =
            if failure.breaks(Clause::ValidNoHang) { Some(failure) } else { recurs(worker, &[], &failure)? };
        if let Some(failure) = confirmed {
            return Ok(Cause {
                found_after: cause.found_after,
                ..cause_of(worker, failure, started, finished)?
            });
        }
    }
    Ok(Cause { shows: Shows::Sometimes, ..cause })
}

/// A failure reduced in the process at hand, with its true needs.
pub fn reduced(worker: &mut Worker, failure: &Failure) -> Result<Cause> {
    let started = Instant::now();
    let (small, finished) = smallest(worker, failure, Goal::by(started + reduce::TIME))?;
    cause_of(worker, small, started, finished)
}

fn cause_of(worker: &mut Worker, small: Failure, started: Instant, finished: bool) -> Result<Cause> {
    let cause =
        Cause { reduced: finished, reduce_seconds: started.elapsed().as_secs_f64(), ..Cause::new(small) };
    if finished { with_true_needs(worker, cause) } else { Ok(cause) }
}

/// A failure reduced until it has nothing more than one of these `forms`, and without gaining the needs of any.
/// Says whether there was time for that.
pub fn apart_from(worker: &mut Worker, failure: &Failure, forms: &[Cause]) -> Result<(Failure, bool)> {
    let deadline = Instant::now() + reduce::TIME;
    let fitting = forms.iter().filter(|form| failure.tags.has_all(&form.needs));
    let mut failure = failure.clone();
    // It mostly is the nearest of them, which the few edits that take out the rest will show.
    if let Some(nearest) = fitting.min_by_key(|form| form.extras(&failure.tags).len()) {
        failure = smallest(worker, &failure, Goal { forms, towards: Some(nearest), ..Goal::by(deadline) })?.0;
    }
    smallest(worker, &failure, Goal { forms, ..Goal::by(deadline) })
}

/// The first of these forms whose needs a reduced failure has, with no other feature or option that it needs.
pub fn same_form(worker: &mut Worker, small: &Failure, forms: &[Cause]) -> Result<Option<usize>> {
    let fitting = forms.iter().enumerate().filter(|(_, form)| small.tags.has_all(&form.needs));
    for (nth, form) in fitting.sorted_by_key(|(_, form)| form.extras(&small.tags).len()) {
        if !needs_more(worker, small, form)? {
            return Ok(Some(nth));
        }
    }
    Ok(None)
}

/// Whether a case passes once a feature is taken out, though it then still has all that is unusual among the cause's needs.
fn needs_more(worker: &mut Worker, failure: &Failure, cause: &Cause) -> Result<bool> {
    // Where a model is placed may follow from the feature, as an accelerator does from starting on one.
    let unusual = cause.needs.iter().copied().filter(|need| !need.is_setting()).collect_vec();
    let is_enough = |case: &Case| tags_of(case).has_all(&unusual);
    for extra in cause.extras(&failure.tags) {
        let variant = reduce::without(&failure.case, extra, &worker.capabilities).filter(is_enough);
        if let Some(variant) = variant.filter(|it| it.step_count() == failure.case.step_count())
            && attempt(worker, &variant)?.is_none()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Keeps the needs without which the failure goes away. Any small case is placed somewhere, and a cause
/// that claimed to need that place would not explain its own case.
pub fn with_true_needs(worker: &mut Worker, cause: Cause) -> Result<Cause> {
    let (failure, mut others) = (&cause.failure, Vec::new());
    let case = up_to_failure(failure);
    let alike = |it: &Failure| it.step == failure.step && it.resembles(failure, failure.breaches[0].0);
    for case in reduce::offloaded_otherwise(&case, &worker.capabilities) {
        others.extend(attempt(worker, &case)?.filter(alike));
    }
    // An option's value is not needed if every other one fails too.
    for cases in reduce::other_values(&case, &worker.capabilities) {
        let failures: Vec<_> = cases.iter().map(|case| attempt(worker, case)).try_collect()?;
        others.extend(
            failures.into_iter().map(|it| it.filter(alike)).collect::<Option<Vec<_>>>().into_iter().flatten(),
        );
    }
    for possible in possible_needs(failure) {
        let mut needs = Vec::new();
        for need in possible.into_iter().filter(|need| others.iter().all(|other| other.tags.has(*need))) {
            needs.extend(fails_without(worker, failure, &[need])?.is_none().then_some(need));
        }
        if !needs.is_empty() {
            return Ok(Cause { needs, ..cause });
        }
    }
    Ok(cause)
}

/// How far a reduction goes, and by which edits.
#[derive(Clone, Copy)]
struct Goal<'a> {
    /// It never gains all the needs of one of these, and stops as soon as it has nothing more than one of them.
    forms: &'a [Cause],
    /// Only edits are run that keep what this form needs, and take out some of the rest.
    towards: Option<&'a Cause>,
    /// Whether each run gets a fresh process.
    isolated: bool,
    deadline: Instant,
}

impl Goal<'_> {
    fn by(deadline: Instant) -> Self {
        Self { forms: &[], towards: None, isolated: false, deadline }
    }

    fn is_reached(&self, tags: &Tags) -> bool {
        self.forms.iter().any(|form| tags.has_all(&form.needs) && form.extras(tags).is_empty())
    }

    fn is_worth_a_run(&self, from: &Case, to: &Case) -> bool {
        self.towards.is_none_or(|form| {
            let (from, to) = (tags_of(from), tags_of(to));
            let rest = |tags: &Tags| form.extras(tags).into_iter().map(|it| tags.count(it)).sum::<usize>();
            rest(&to) < rest(&from) && form.needs.iter().all(|need| to.has(*need) || !from.has(*need))
        })
    }
}

/// The smallest form of a failure, and whether the reduction came to its end.
fn smallest(worker: &mut Worker, original: &Failure, goal: Goal<'_>) -> Result<(Failure, bool)> {
    let (mut best, capabilities, usual) = (original.clone(), worker.capabilities.clone(), worker.limits.step);
    let (Goal { forms: others, isolated, deadline, .. }, shortened) = (goal, up_to_failure(original));
    let mut fails = |case: &Case, limit: Duration| {
        if Instant::now() > deadline || goal.is_reached(&best.tags) {
            return Err(None);
        }
        if *case != shortened && !goal.is_worth_a_run(&best.case, case) {
            return Ok(None);
        }
        if isolated {
            worker.refresh()?;
        }
        let again = worker.with_step_limit(limit, |worker| attempt(worker, case))?;
        let again = again.filter(|again| again.resembles(original, original.breaches[0].0));
        let gains =
            |tags: &Tags| others.iter().any(|it| tags.has_all(&it.needs) && !best.tags.has_all(&it.needs));
        let again = again.filter(|again| !gains(&again.tags));
        Ok(again.map(|again| best = again).map(|()| best.case.clone()))
    };
    let started = Instant::now();
    let start = if matches!(fails(&shortened, usual), Ok(Some(_))) { &shortened } else { &original.case };
    let is_quick = original.net.is_some() && !original.breaks(Clause::ValidNoHang);
    let limit = if is_quick { usual.min(STRAY_HANG.0 + STRAY_HANG.1 * started.elapsed()) } else { usual };
    match reduce::reduce_along(start, &capabilities, |case| fails(case, limit)) {
        Ok(_) => Ok((best, true)),
        Err(None) => Ok((best, Instant::now() <= deadline)),
        Err(Some(error)) => Err(error),
    }
}
