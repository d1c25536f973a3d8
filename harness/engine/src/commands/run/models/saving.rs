//! The cases of a step that saves a checkpoint. Its options are a recipe, so each is tried alone, and then
//! several at once, in every layout and with the embeddings tied the other way too.

use std::time::Instant;

use itertools::Itertools;
use offcheck_protocol::{
    Device, Target, Tier,
    real::{Layout, OwnStep},
};

use super::{
    choice::{self, Chooser},
    model::{NO_PLACE, Stop, Visit},
};
use crate::{
    case::{Case, real::words},
    commands::run::{campaign::Source, job::Tally},
    source::layouts::{self, Named, Origin, RANDOM, RETIED},
    support::{dice::Dice, error::Result, interrupt},
    worker::execute::{Decline, real::open},
};

/// The recipes of several options that each form of the model gets in a round. `--time` adds rounds.
const RECIPES: usize = 6;
const MOST_OPTIONS: usize = 5;
/// What there is time for with every architecture, or with real weights.
const FEW_LAYOUTS: usize = 2;

/// An error is the reason to leave the model.
type Going<T = ()> = std::result::Result<T, String>;

/// Passes that on, as `?` does for an error.
macro_rules! or_leave {
    ($going:expr) => {
        match $going? {
            Ok(value) => value,
            Err(why) => return Ok(Err(why)),
        }
    };
}

/// One step on one model.
struct Saving<'a> {
    step: &'a OwnStep,
    /// The options that have held alone in some layout. Any other would hide the bugs of those beside it.
    usable: Vec<String>,
    dice: Dice,
    /// The cases so far, of all shards.
    count: usize,
    most: usize,
    /// The end of this model's share of `--time`.
    until: Option<Instant>,
}

impl Saving<'_> {
    fn is_over(&self) -> bool {
        self.count >= self.most || self.until.is_some_and(|until| Instant::now() >= until)
    }
}

impl Visit<'_, '_> {
    pub fn save_in_all_ways(&mut self, chooser: &Chooser<'_>) -> Result<Stop> {
        let (search, plan) = (self.models.search, self.models.plan);
        let applies = |step: &&OwnStep| step.saves && chooser.outline.steps.contains_key(&step.name);
        let steps =
            Vec::from_iter(plan.own_steps.iter().filter(applies).filter(|_| search.surgery.is_none()));
        let models_left = plan.sources.len().saturating_sub(self.job.ledger().base.models.len()).max(1);
        for (done, step) in steps.iter().enumerate() {
            let (now, shares) = (Instant::now(), (models_left * (steps.len() - done)) as u32);
            let mut saving = Saving {
                step,
                usable: chooser.outline.steps[&step.name].clone(),
                dice: chooser.dice(&step.name),
                count: 0,
                most: search.cases.map_or(usize::MAX, |cases| cases as usize),
                until: self.job.deadline.map(|end| now + end.saturating_duration_since(now) / shares),
            };
            // What the user has fixed is in every case anyway.
            saving.usable.retain(|option| !plan.pins.fixes(option));
            if let Err(stop) = self.all_passes(chooser, &mut saving)? {
                return Ok(Some(stop));
            }
        }
        Ok(None)
    }

    /// Each option on the model as it is, and then on the retied one beside the first that the step crosses with
    /// all. A round of recipes follows. If there is time, the other pairings and more rounds take turns.
    fn all_passes(&mut self, usual: &Chooser<'_>, saving: &mut Saving<'_>) -> Result<Going> {
        let (search, plan) = (self.models.search, self.models.plan);
        or_leave!(self.each_option(usual, saving, None));
        if saving.count == 0 && !self.judged {
            return Ok(Err(NO_PLACE.into()));
        } else if !self.named || search.full_size {
            return Ok(Ok(()));
        }
        let forms = [&choice::in_form(usual.model, RETIED, usual.outline), usual.model];
        let crossed = saving.step.crossed.iter().filter(|it| saving.usable.contains(it));
        let partners = Vec::from_iter(crossed.map(|it| Some(it.as_str())).chain([None]));
        let mut passes =
            partners.into_iter().cartesian_product(forms).filter(|(it, form)| it.is_some() || form.retie);
        let goes_on = saving.until.is_some() || search.cases.is_some();
        // Of the adapter's own models, the first will do for more than a round.
        let has_passes = goes_on || !search.model.is_empty() || plan.sources[0].0 == usual.model.source;
        loop {
            let before = saving.count;
            let pass = passes.next().filter(|_| has_passes).map(|(partner, form)| (form, Some(partner)));
            for (model, partner) in pass.into_iter().chain(forms.map(|form| (form, None))) {
                if saving.is_over() || self.job.is_over() {
                    return Ok(Ok(()));
                } else if let Ok(outline) = &open::open(&mut self.job.worker, model)? {
                    let chooser = &Chooser { model, outline, ..*usual };
                    or_leave!(match partner {
                        Some(partner) => self.each_option(chooser, saving, partner),
                        None => self.round(chooser, saving),
                    });
                }
            }
            if !goes_on || saving.count == before {
                return Ok(Ok(()));
            }
        }
    }

    /// The step with at most its `partner`, in every layout. Then each option too, in a layout that has held and has
    /// most on disk. If it fails there, it is tried in one without the disk.
    fn each_option(
        &mut self,
        chooser: &Chooser<'_>,
        saving: &mut Saving<'_>,
        partner: Option<&str>,
    ) -> Result<Going> {
        let (mut all, is_first) = (self.layouts_for(chooser)?, saving.count == 0);
        let name = &partner.into_iter().fold(saving.step.name.clone(), |step, it| words::with(&step, it));
        all.truncate(if self.named && !chooser.model.full_size { usize::MAX } else { FEW_LAYOUTS });
        all.retain(|it| it.core || it.layout.to.is_some() || is_first || !self.is_free());
        // What is not valid in a later pass is no gap to report.
        all.iter_mut()
            .filter(|_| !is_first)
            .for_each(|it| (it.name, it.origin) = (RANDOM.into(), Origin::Random));
        let mut sound = Vec::new();
        for named in &all {
            sound.extend(or_leave!(self.save(chooser, saving, named, name)).then_some(named));
        }
        // Another recipe may work where the usual one never does.
        let pool = if sound.is_empty() { Vec::from_iter(&all) } else { sound };
        let two = [true, false].map(|on_disk| pool.iter().find(|it| has_disk(&it.layout) == on_disk));
        let is_other =
            |option: &&String| self.named && partner.is_none_or(|it| words::key(it) != words::key(option));
        for option in Vec::from_iter(saving.usable.iter().filter(is_other).cloned()) {
            let (step, mut held) = (words::with(name, &option), false);
            for named in two.into_iter().flatten() {
                held = or_leave!(self.save(chooser, saving, named, &step));
                if held || self.result.untested.contains_key(&step) {
                    break;
                }
            }
            saving.usable.retain(|other| held || *other != option || !is_first);
        }
        Ok(Ok(()))
    }

    /// Recipes that the seed chooses, each in layouts that it chooses.
    fn round(&mut self, chooser: &Chooser<'_>, saving: &mut Saving<'_>) -> Result<Going> {
        let (fixed, outline) = (self.layouts_for(chooser)?, chooser.outline);
        for _ in 0..RECIPES {
            let dice = &mut saving.dice;
            let count = 2 + dice.below(MOST_OPTIONS - 1);
            let chosen = (0..count).filter_map(|_| dice.pick(&saving.usable));
            let step = chosen.fold(saving.step.name.clone(), |step, it| words::with(&step, it));
            let random = layouts::random(outline, chooser.accelerators(), dice).filter(|_| self.is_free());
            let Some(Named { layout: first, .. }) = random.or_else(|| dice.pick(&fixed).cloned()) else {
                break;
            };
            // This one has the same twin.
            let is_like = |it: &&Named| (&it.layout.way, it.layout.device) == (&first.way, first.device);
            let second = dice.pick(fixed.iter().filter(is_like)).filter(|it| it.layout.budgets.is_none());
            let second = second.map(|it| Layout { dtype: first.dtype, ..it.layout.clone() });
            for layout in [first].into_iter().chain(second).dedup() {
                or_leave!(self.save(
                    chooser,
                    saving,
                    &Named { origin: Origin::Random, ..Named::new(RANDOM.into(), layout) },
                    &step
                ));
            }
        }
        Ok(Ok(()))
    }

    /// Whether the user has left the layouts to us.
    fn is_free(&self) -> bool {
        self.models.plan.map.is_none() && !self.models.plan.planned
    }

    /// Those on an accelerator come first, and of them one that has all on disk and one that has all on the CPU.
    fn layouts_for(&mut self, chooser: &Chooser<'_>) -> Result<Vec<Named>> {
        let mut all = match chooser.given(&mut self.job.worker)? {
            Some(given) => given,
            None => layouts::fixed(chooser.outline, chooser.accelerators()),
        };
        let is_asked = |it: &Named| self.models.plan.budgets.is_some() || it.layout.budgets.is_some();
        all.retain(|it| it.form.is_none() && (!self.models.plan.planned || is_asked(it)));
        all.sort_by_key(|Named { layout, .. }| {
            (layout.device == Device::Cpu, layout.to.is_none(), layout.to != Some(Tier::Disk))
        });
        Ok(all)
    }

    /// Takes one case, after the steps that it needs. Returns whether it has held, or was not for this run.
    fn save(
        &mut self,
        chooser: &Chooser<'_>,
        saving: &mut Saving<'_>,
        named: &Named,
        step: &str,
    ) -> Result<Going<bool>> {
        interrupt::check()?;
        let models = self.models;
        let earlier = |name: &String| models.plan.own_steps.iter().find(|it| it.name == *name)?.after.clone();
        let mut steps = Vec::from_iter(std::iter::successors(saving.step.after.clone(), earlier));
        steps.reverse();
        steps.push(step.to_owned());
        let is_over = (saving.is_over() || self.job.is_over()) && (self.judged || saving.count > 0);
        let Some(case) = chooser.case_of(named, steps).filter(|_| !is_over) else { return Ok(Ok(true)) };
        saving.count += 1;
        // A shard must have a verdict, so it takes the cases of others until it has one.
        if self.judged && !models.is_shared_out() && !models.has(saving.count - 1) {
            return Ok(Ok(true));
        }
        let whole = Case::from(case.clone());
        let trial = self.job.run(&whole)?;
        // The seed proposes any options in any layout, and many of those are not valid.
        if case.context.random && trial.declined.is_some() && trial.declined_by != Decline::Model {
            return self.job.judge(&whole, &trial, Tally::Case(&case.tags())).map(|()| Ok(false));
        }
        // A model is not failed for the known bug of a recipe that nobody asked for.
        let excuses = self.job.excuses;
        self.job.excuses |= words::options(step).next().is_some();
        let stop = self.note(&case, &trial);
        self.job.excuses = excuses;
        Ok(stop?.map_or(Ok(trial.is_clean()), Err))
    }
}

fn has_disk(layout: &Layout) -> bool {
    layout.to == Some(Tier::Disk) || layout.map.iter().flatten().any(|(_, to)| *to == Target::Disk)
}
