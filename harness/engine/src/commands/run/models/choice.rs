//! Which layouts a model gets.

use std::path::Path;

use offcheck_protocol::real::Outline;

use super::causes::Causes;
use crate::{
    source::layouts::{self, Named},
    support::{
        dice::Dice,
        error::{Error, Result},
    },
};

/// The layouts that the seed chooses for a model that the user named, unless `--cases` says otherwise.
const RANDOM_LAYOUTS: usize = 4;

pub fn layouts_for(causes: &Causes<'_>, outline: &Outline) -> Result<Vec<Named>> {
    let Causes { survey, source, named, .. } = *causes;
    if let Some(map) = &survey.plan.map {
        return match layouts::misfit(map, outline) {
            Some(problem) => Err(Error::Usage(format!("--map does not fit {source}: {problem}"))),
            None => Ok(layouts::given(outline, map)),
        };
    }
    let accelerator = causes.worker.capabilities.accelerators > 0;
    let mut all = layouts::fixed(outline, accelerator);
    // Without --model, the model is the sample, and --cases counts trees.
    let is_sample = survey.search.model.is_empty();
    let (few, cases) = (
        !named || survey.search.full_size || (survey.plan.only_edits && survey.search.surgery.is_none()),
        survey.search.cases.filter(|_| !is_sample),
    );
    all.retain(|it| it.core || !few || cases.is_some() || (named && it.layout.relative));
    // The user's own way comes first.
    let is_relative = Path::new(source).is_relative() && Path::new(source).is_dir();
    all.sort_by_key(|it| !(is_relative && it.layout.relative));
    let usual = all.len() + if few { 0 } else { RANDOM_LAYOUTS };
    let wanted = cases.map_or(usual, |cases| cases.min(10_000) as usize);
    let mut dice = Dice::new(survey.seed).with(source);
    let random = std::iter::from_fn(|| layouts::random(outline, accelerator, &mut dice));
    Ok(all.into_iter().chain(random).take(wanted).collect())
}
