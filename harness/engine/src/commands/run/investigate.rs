//! Finding the cause of a job's failure or advisory among those of the search, or else listing a new one.

use itertools::Itertools;

use super::job::{Job, Pursuit};
use crate::{
    case::Tag,
    findings::{
        Cause, Shows,
        baseline::Baseline,
        changed, full_size, neighbour,
        triage::{self, Explanation},
    },
    support::error::Result,
    worker::execute::Failure,
};

/// Causes with one symptom that are reported apart. Any more are listed with one of them.
const CAUSES_PER_SYMPTOM: usize = 8;
/// The other forms that are listed with one cause.
const MOST_ALIKE: usize = 24;
/// Taking a failure apart costs many runs, so it is done to only some of those that a new cause seems to explain:
/// of real models to one in so many, and of trees to a number that grows with the square root of the cause's count
/// and of its other forms. It always is for a known failure, since there the exit status depends on it.
const CHECK_EVERY: u64 = 8;
/// A tree with no more modules is quick to reduce, in one process.
const SMALL_MODULES: usize = 6;

/// Whether a tree's failure is compared with this cause only after it has been reduced.
fn is_own_tree(cause: &Cause) -> bool {
    cause.known.is_none() && cause.reduced && cause.shows == Shows::Always && cause.failure.site.is_none()
}

impl Job<'_> {
    /// Lists the untried known failures that may explain a failure.
    pub(super) fn admit(&self, failure: &Failure) -> Result<()> {
        let mut fitting = self.untried.iter().filter(|known| known.covers(failure));
        fitting.try_for_each(|known| self.ledger().admit(&known.entry, failure))
    }

    /// What the first cause that may explain a failure needs. The known ones come first.
    pub(super) fn needs_of(&self, failure: &Failure) -> Vec<Tag> {
        let ledger = self.ledger();
        let forms = ledger.causes.iter().flat_map(|cause| std::iter::once(cause).chain(&cause.alike));
        let mut fitting = forms.filter(|it| it.describes(failure) && failure.tags.has_all(&it.needs));
        fitting.find(|it| !it.advisory).map(|cause| cause.needs.clone()).unwrap_or_default()
    }

    pub(super) fn investigate(&mut self, failure: Failure, against: Option<&Baseline>) -> Result<()> {
        let failure = triage::at_its_source(&mut self.worker, failure)?;
        let Some(failure) = self.unexplained(failure)? else { return Ok(()) };
        let history = std::mem::take(&mut self.history);
        let earlier = &history[..history.len().saturating_sub(1)];
        let Some(mut cause) = triage::confirm(&mut self.worker, failure.clone(), earlier)? else {
            self.was_fluke = true;
            return Ok(());
        };
        let draft = {
            let mut ledger = self.ledger();
            cause.found_after = ledger.progress();
            // Saved before it is reduced, so that an interruption does not lose it.
            ledger.store(&cause)?;
            ledger.drafts.push(cause.clone());
            ledger.has_news = true;
            ledger.save_news()?;
            cause.file()
        };
        let mut reduced = self.reduce(&cause)?;
        reduced.iter_mut().for_each(|reduced| reduced.keep_example(&failure));
        if let Some((cause, baseline)) = reduced.as_mut().zip(against) {
            changed::trace(&mut self.worker, baseline, cause)?;
        }
        if let Some(cause) = reduced.as_mut().filter(|cause| !self.excuses && cause.passes_on.is_none()) {
            let mut entries = self.untried.iter().map(|known| &known.entry);
            cause.explained_by = entries.find(|entry| entry.explains(&cause.failure)).cloned();
        }
        let mut kin = Vec::new();
        if let Some(cause) = reduced.as_mut().filter(|cause| cause.reduced) {
            neighbour::locate(&mut self.worker, cause)?;
            cause.max_memory = full_size::budgets_that_show(&mut self.worker, &cause.failure)?;
            kin = self.kin_of(cause)?;
        }
        self.worker.refresh()?;
        let mut ledger = self.ledger();
        ledger.drafts.retain(|other| other.file() != draft);
        let file = reduced.as_ref().map(Cause::file).unwrap_or_default();
        // Another job may have got there first.
        if let Some((same, cause)) =
            ledger.causes.iter_mut().find(|it| it.has_file(&file)).zip(reduced.as_ref())
        {
            same.join(cause);
        } else if let Some(cause) = reduced {
            ledger.store(&cause)?;
            if let Some(index) = ledger.causes.iter_mut().position(|other| other.absorb(&cause)) {
                // A real model's file is named after its needs, of which it may now have fewer.
                ledger.store(&ledger.causes[index])?;
            } else {
                if kin.is_empty() {
                    self.console.found();
                }
                ledger.add(cause, &kin);
            }
        }
        ledger.spent.push(draft);
        ledger.has_news = true;
        ledger.save_news()
    }

    /// The new findings so far that are this cause too: it would have explained them had it come first,
    /// or just the same lines of the library set both apart from the cases that pass.
    fn kin_of(&mut self, cause: &Cause) -> Result<Vec<usize>> {
        let (earlier, mut kin) = (self.ledger().causes.clone(), Vec::new());
        let alone = std::slice::from_ref(cause);
        for (index, other) in earlier.into_iter().enumerate().filter(|(_, it)| it.is_new() && it.reduced) {
            let same_lines = !cause.signature.is_empty()
                && cause.signature == other.signature
                && cause.failure.symptom().race == other.failure.symptom().race;
            if same_lines || triage::explain(&mut self.worker, other.failure, alone, |_| false)?.is_old() {
                kin.push(index);
            }
        }
        Ok(kin)
    }

    /// Gives an advisory its cause. It fails nothing, so it is not confirmed in fresh processes.
    pub(super) fn investigate_advisory(&mut self, advisory: Failure) -> Result<()> {
        let Some(advisory) = self.unexplained(advisory)? else { return Ok(()) };
        let found_after = self.ledger().progress();
        let small = triage::reduced(&mut self.worker, &advisory)?;
        self.ledger().keep_advisory(Cause { advisory: true, found_after, ..small })
    }

    /// With the rest stripped away a cause may turn out to be an old one after all. That explains
    /// only the clauses which that one breaks, so the case is reduced again for each of the others.
    fn reduce(&mut self, cause: &Cause) -> Result<Option<Cause>> {
        let mut explained = Vec::new();
        for clause in cause.failure.clauses() {
            if !explained.contains(&clause) {
                let reduced = triage::shrink(&mut self.worker, cause.clone(), clause)?;
                // Two old bugs can strike in one step, and each has its own clauses.
                let mut rest = reduced.failure.clone();
                rest.breaches.retain(|(clause, _)| !explained.contains(clause));
                if self.uncounted(rest, |_| true)?.is_some() {
                    return Ok(Some(reduced));
                }
                explained.extend(reduced.failure.clauses());
            }
        }
        Ok(None)
    }

    /// Counts a failure with its cause, or returns it, perhaps without what old causes need.
    ///
    /// A generated tree has by chance much of what several causes need. So it is reduced before it is taken for one
    /// of the search's own, and if it then needs something else, it is listed with that one as another form.
    fn unexplained(&mut self, failure: Failure) -> Result<Option<Failure>> {
        let Some(failure) = self.uncounted(failure, |cause| !is_own_tree(cause))? else { return Ok(None) };
        let (indices, forms) = self.forms_like(&failure, is_own_tree);
        if forms.is_empty() {
            return Ok(Some(failure));
        }
        let found_after = self.ledger().progress();
        let is_quick = failure.case.modules.len() <= SMALL_MODULES && failure.case.ranks.is_none();
        if let Some(nth) = forms.iter().position(|form| failure.tags.has_all(&form.needs)) {
            let cause = &mut self.ledger().causes[indices[nth]];
            let keenness = if cause.advisory { 1 } else { 2 + 3 * cause.alike.len() as u64 };
            if cause.second_looks.pow(2) >= keenness * cause.count || !is_quick {
                cause.meet(&failure);
                return Ok(None);
            }
            cause.second_looks += 1;
        }
        let (small, in_time) = triage::apart_from(&mut self.worker, &failure, &forms)?;
        if let Some(nth) = triage::same_form(&mut self.worker, &small, &forms)? {
            self.ledger().causes[indices[nth]].meet(&failure);
            return Ok(None);
        }
        // It has been kept from slipping to an old cause. If it does so now, it may still be another bug.
        let (smallest, _) = triage::apart_from(&mut self.worker, &small, &[])?;
        match self.count(smallest, |_| true)? {
            Ok(index) if in_time => self.list_with(index, small, found_after).map(|()| None),
            Ok(_) => Ok(None),
            Err(rest) => Ok(Some(*rest)),
        }
    }

    fn list_with(&mut self, index: usize, small: Failure, found_after: (u64, f64)) -> Result<()> {
        let has_room = |cause: &Cause| cause.known.is_none() && cause.alike.len() < MOST_ALIKE;
        if !has_room(&self.ledger().causes[index]) {
            return Ok(());
        }
        let passes_on = if let Pursuit::Regression(name) = &self.pursuit { Some(name.clone()) } else { None };
        let advisory = self.pursuit.is_advisory();
        let other = Cause { advisory, passes_on, reduced: true, found_after, ..Cause::new(small) };
        let other = triage::with_true_needs(&mut self.worker, other)?;
        let mut ledger = self.ledger();
        if !ledger.causes.iter().any(|cause| cause.has_file(&other.file())) {
            ledger.store(&other)?;
            ledger.causes[index].alike.push(other);
            ledger.has_news = true;
        }
        Ok(())
    }

    /// The causes that have the symptom of a failure, and then their other forms, each with the index of its cause.
    fn forms_like(&self, failure: &Failure, wanted: fn(&Cause) -> bool) -> (Vec<usize>, Vec<Cause>) {
        let is_of_kind = |cause: &Cause| match self.pursuit.is_advisory() {
            true => cause.advisory && cause.failure.unpromised == failure.unpromised,
            false => !cause.advisory && (self.excuses || cause.known.is_none()),
        };
        let ledger = self.ledger();
        // A case that the baseline passes says more than one that it fails too, and so is not lost behind that.
        let is_weaker =
            |it: &Cause| self.pursuit.is_regression() && is_own_tree(it) && it.passes_on.is_none();
        let fits = |(_, it): &(usize, &Cause)| wanted(it) && it.describes(failure) && !is_weaker(it);
        let causes = ledger.causes.iter().enumerate().filter(|(_, it)| is_of_kind(it));
        let others = causes.clone().flat_map(|(index, cause)| cause.alike.iter().map(move |it| (index, it)));
        let form = |(index, it): (usize, &Cause)| (index, it.form(ledger.causes[index].count));
        causes.chain(others).filter(fits).map(form).unzip()
    }

    fn uncounted(&mut self, failure: Failure, among: fn(&Cause) -> bool) -> Result<Option<Failure>> {
        Ok(self.count(failure, among)?.err().map(|rest| *rest))
    }

    /// The index of the cause that a failure has been counted with, or else what is left of the failure.
    pub(super) fn count(
        &mut self,
        failure: Failure,
        among: fn(&Cause) -> bool,
    ) -> Result<Result<usize, Box<Failure>>> {
        self.admit(&failure)?;
        let (indices, forms) = self.forms_like(&failure, among);
        let trusted = |cause: &Cause| {
            let is_common = cause.count > CHECK_EVERY && !cause.count.is_multiple_of(CHECK_EVERY);
            cause.known.is_none() && (cause.shows != Shows::Always || !cause.reduced || is_common)
        };
        let new = indices.iter().zip(&forms).filter(|(_, it)| it.known.is_none());
        // One that could not be reduced has no needs worth the name, so its symptoms must do.
        let vague = new.clone().find(|(_, it)| !it.reduced).map(|(index, _)| *index);
        let new = new.map(|(index, _)| *index).unique().collect_vec();
        let emptiest = new.iter().copied().min_by_key(|index| self.ledger().causes[*index].alike.len());
        let index = match triage::explain(&mut self.worker, failure.clone(), &forms, trusted)? {
            Explanation::Old(nth) => indices[nth],
            Explanation::New(rest) => {
                if let Some(index) = self.count_as_luck(&rest)? {
                    return Ok(Ok(index));
                }
                match emptiest.filter(|_| new.len() >= CAUSES_PER_SYMPTOM).or(vague) {
                    Some(index) => index,
                    None => return Ok(Err(rest)),
                }
            }
        };
        self.ledger().causes[index].meet(&failure);
        Ok(Ok(index))
    }
}
