//! Making a failing case as small as it can be while it fails in the same way.

mod devices;
pub mod real;
mod steps;
mod tree;

use std::{collections::HashSet, path::Path, time::Duration};

use crate::{
    case::{Capabilities, Case, Tag, Tags},
    oracle::exact::{self, World},
};

/// After this long, the smallest case so far will do.
pub const TIME: Duration = Duration::from_secs(30);

/// One way to change a case. Most make it simpler, and the rest are never tried.
type Edit = Box<dyn Fn(&mut Case)>;

type Pass = fn(&Case) -> Vec<Edit>;

/// The families that keep every module.
const GENTLE: [Pass; 4] = [steps::simplify, tree::drop_tensors, tree::simplify, tree::rename];
/// The families of edits, the most drastic first.
const PASSES: [Pass; 7] = [
    steps::drop_steps,
    tree::drop_modules,
    tree::drop_tensors,
    tree::hoist,
    steps::simplify,
    tree::simplify,
    tree::rename,
];

/// A valid case, and what the reducer knows of it.
struct Candidate {
    case: Case,
    tags: Tags,
    text: String,
    /// Steps, unusual features, modules, tensors, all features, tight budgets and letters, in order of
    /// importance.
    size: [usize; 7],
}

impl Candidate {
    /// Drops the steps that have lost their meaning, and gives up if the tree has.
    fn new(mut case: Case, capabilities: &Capabilities) -> Option<Self> {
        let steps = std::mem::take(&mut case.steps);
        let mut world = World::new(&case, Path::new("")).ok()?;
        let (mut tags, mut kept) = (world.initial_tags(), Vec::new());
        let (modules, tensors) = (world.nets[0].modules().len(), world.nets[0].names().len());
        for step in steps {
            if let Ok((next, plan)) = world.after(&step) {
                world = next;
                tags.extend(&plan.tags);
                kept.push(step);
            }
        }
        case.steps = kept;
        let text = case.to_string();
        let unusual = tags.iter().filter(|tag| tag.is_unusual()).count();
        let size = [
            case.steps.len(),
            unusual,
            modules,
            tensors,
            tags.total(),
            steps::tight_budgets(&case),
            text.len(),
        ];
        capabilities.objection(&tags).is_none().then_some(Self { case, tags, text, size })
    }

    /// Smaller, and with nothing unusual that the other lacks, which is how one bug turns into another.
    fn improves_on(&self, other: &Self) -> bool {
        self.size < other.size && self.is_as_usual_as(other)
    }

    fn is_as_usual_as(&self, other: &Self) -> bool {
        self.tags.iter().all(|tag| !tag.is_unusual() || other.tags.has(tag))
    }

    fn edited(&self, edit: &Edit, capabilities: &Capabilities) -> Option<Self> {
        let mut case = self.case.clone();
        edit(&mut case);
        (case != self.case).then(|| Self::new(case, capabilities)).flatten()
    }
}

/// Reduces a case to a fixed point: no single edit gives a smaller case that `fails`.
///
/// Only valid cases within `capabilities` are tried. `fails` may end the reduction early with an error.
pub fn reduce<E>(
    case: &Case,
    capabilities: &Capabilities,
    mut fails: impl FnMut(&Case) -> Result<bool, E>,
) -> Result<Case, E> {
    let Some(mut best) = Candidate::new(case.clone(), capabilities) else { return Ok(case.clone()) };
    let mut tried = HashSet::new();
    loop {
        let before = best.size;
        for pass in PASSES {
            // After a success the list is made again, and the search goes on from where it was.
            let (mut edits, mut index) = (pass(&best.case), 0);
            while let Some(edit) = edits.get(index) {
                let smaller = best
                    .edited(edit, capabilities)
                    .filter(|next| next.improves_on(&best) && tried.insert(next.text.clone()));
                match smaller {
                    Some(next) if fails(&next.case)? => (edits, best) = (pass(&next.case), next),
                    _ => index += 1,
                }
            }
        }
        if best.size == before {
            return Ok(best.case);
        }
    }
}

/// The case without one tag, and with as much of the rest as the gentlest edits leave.
pub(crate) fn without(case: &Case, unwanted: Tag, capabilities: &Capabilities) -> Option<Case> {
    let mut current = Candidate::new(case.clone(), capabilities)?;
    while current.tags.has(unwanted) {
        let lessens = |next: &Candidate| next.tags.count(unwanted) < current.tags.count(unwanted);
        // An edit that trades one oddity for another may trade one bug for another, and tell nothing.
        let plain = |next: &Candidate| next.tags.iter().all(|tag| !tag.is_unusual() || current.tags.has(tag));
        let kept = |next: &Candidate| {
            (plain(next), next.size[0], next.tags.iter().count(), next.size[2], next.size[3])
        };
        let best_of = |pass: &Pass| {
            let edited =
                pass(&current.case).into_iter().filter_map(|edit| current.edited(&edit, capabilities));
            edited.filter(lessens).max_by_key(kept)
        };
        let whole =
            GENTLE.iter().filter_map(best_of).find(|next| plain(next) && next.size[0] == current.size[0]);
        current = whole.or_else(|| PASSES.iter().filter_map(best_of).max_by_key(kept))?;
    }
    Some(current.case)
}

/// The cases that one edit makes of this one, those of the gentlest edits first.
pub(crate) fn neighbours(case: &Case, capabilities: &Capabilities) -> Vec<Case> {
    let Some(case) = Candidate::new(case.clone(), capabilities) else { return Vec::new() };
    let edits = GENTLE.into_iter().chain(PASSES).flat_map(|pass| pass(&case.case));
    let mut seen = HashSet::new();
    let edited = edits.filter_map(|edit| case.edited(&edit, capabilities));
    let mut edited: Vec<_> = edited.filter(|next| seen.insert(next.text.clone())).collect();
    edited.sort_by_key(|next| case.size[0] - next.size[0]);
    edited.into_iter().map(|next| next.case).collect()
}

/// The same case, offloaded in each other way that brings nothing unusual in.
pub(crate) fn offloaded_otherwise(case: &Case, capabilities: &Capabilities) -> Vec<Case> {
    let Some(case) = Candidate::new(case.clone(), capabilities) else { return Vec::new() };
    let edited =
        steps::offload_otherwise(&case.case).into_iter().filter_map(|edit| case.edited(&edit, capabilities));
    edited
        .filter(|next| next.size[0] == case.size[0] && next.is_as_usual_as(&case))
        .map(|next| next.case)
        .collect()
}

/// The modules of a case, not counting a root that only holds them.
pub(crate) fn module_count(case: &Case) -> usize {
    exact::build(case, 0).map_or(0, |net| (net.modules().len() - 1).max(1))
}

#[cfg(test)]
mod tests;
