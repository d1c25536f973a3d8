//! Making a failing case as small as it can be while it fails in the same way.

mod devices;
mod owners;
mod ranks;
mod real;
mod steps;
mod sweeps;
mod tree;

use std::{cell::OnceCell, collections::HashSet, path::Path, time::Duration};

use itertools::Itertools;
use offcheck_protocol::Setting;

use crate::{
    case::{Capabilities, Case, Tag, Tags, real::RealCase},
    oracle::exact::{self, World},
};

/// After this long, the smallest case so far will do.
pub const TIME: Duration = Duration::from_secs(30);

/// One way to change a case. Most make it simpler, and the rest are never tried.
type Edit = Box<dyn Fn(&mut Case)>;

fn edit(change: impl Fn(&mut Case) + 'static) -> Edit {
    Box::new(change)
}

type Pass = fn(&Case) -> Vec<Edit>;

/// A case's tags, and its sizes in order of importance.
type Measures = Option<(Tags, [usize; 6])>;

/// What can be done to one kind of case.
struct Edits {
    /// The families of edits, the most drastic first.
    passes: &'static [Pass],
    /// Those that may take a need out, and of them those that keep the most.
    removals: &'static [Pass],
    gentle: &'static [Pass],
    /// Those that give a case's neighbours, and other ways to offload it.
    nearby: &'static [Pass],
    otherwise: &'static [Pass],
    /// Makes an edited case valid, if it can be.
    measure: fn(&mut Case) -> Measures,
}

const TREE_PASSES: &[Pass] = &[
    ranks::fewer,
    sweeps::all,
    steps::drop_steps,
    tree::drop_modules,
    tree::drop_tensors,
    tree::hoist,
    steps::simplify,
    tree::simplify,
    owners::all,
    tree::rename,
];
const TREE: Edits = Edits {
    passes: TREE_PASSES,
    removals: TREE_PASSES,
    gentle: &[ranks::fewer, steps::simplify, owners::all, tree::drop_tensors, tree::simplify, tree::rename],
    nearby: &[
        ranks::fewer,
        steps::simplify,
        tree::drop_tensors,
        tree::simplify,
        tree::rename,
        steps::drop_steps,
        tree::drop_modules,
        tree::hoist,
    ],
    otherwise: &[steps::offload_otherwise],
    measure: measure_tree,
};

impl Edits {
    fn of(case: &Case) -> &'static Self {
        match &case.real {
            Some(real) if real.is_generated() => &real::GENERATED,
            Some(_) => &real::NAMED,
            None => &TREE,
        }
    }
}

/// Drops the steps that have lost their meaning, and gives up if the tree has. The sizes are of its steps,
/// unusual features, modules, tensors, all features and tight budgets.
fn measure_tree(case: &mut Case) -> Measures {
    let steps = std::mem::take(&mut case.steps);
    let mut world = World::new(case, Path::new("")).ok()?;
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
    let unusual = tags.iter().filter(|tag| tag.is_unusual()).count();
    let size = [
        case.steps.len(),
        unusual,
        modules,
        tensors,
        tags.total() + case.processes(),
        steps::tight_budgets(case),
    ];
    Some((tags, size))
}

/// A valid case, and what the reducer knows of it.
struct Candidate {
    case: Case,
    tags: Tags,
    text: OnceCell<String>,
    size: [usize; 6],
}

impl Candidate {
    fn new(mut case: Case, capabilities: &Capabilities) -> Option<Self> {
        let (tags, size) = (Edits::of(&case).measure)(&mut case)?;
        capabilities.objection(&tags).is_none().then(|| Self { text: OnceCell::new(), case, tags, size })
    }

    /// Writing a case takes longer than checking it, and most are dropped for their size.
    fn text(&self) -> &str {
        self.text.get_or_init(|| self.case.to_string())
    }

    fn rank(&self) -> impl Ord + use<> {
        (self.size, self.text().len())
    }

    /// What each edit of these families makes of it.
    fn edits<'a>(&'a self, passes: &'a [Pass], capabilities: &'a Capabilities) -> impl Iterator<Item = Self> {
        passes.iter().flat_map(|pass| pass(&self.case)).filter_map(|edit| self.edited(&edit, capabilities))
    }

    /// Smaller, and with nothing unusual that the other lacks, which is how one bug turns into another.
    fn improves_on(&self, other: &Self) -> bool {
        self.is_as_usual_as(other) && self.size <= other.size && self.rank() < other.rank()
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
    reduce_along(case, capabilities, |case| Ok(fails(case)?.then(|| case.clone())))
}

/// As [`reduce`], where `fails` returns the case as it ran. A real model's layout is fitted to it only then.
pub(crate) fn reduce_along<E>(
    case: &Case,
    capabilities: &Capabilities,
    mut fails: impl FnMut(&Case) -> Result<Option<Case>, E>,
) -> Result<Case, E> {
    let Some(mut best) = Candidate::new(case.clone(), capabilities) else { return Ok(case.clone()) };
    let mut tried = HashSet::new();
    loop {
        let before = best.rank();
        for pass in Edits::of(case).passes {
            // After a success the list is made again, and the search goes on from where it was.
            let (mut edits, mut index) = (pass(&best.case), 0);
            while let Some(edit) = edits.get(index) {
                let smaller = best
                    .edited(edit, capabilities)
                    .filter(|next| next.improves_on(&best) && tried.insert(next.text().to_owned()));
                let ran = smaller.as_ref().map(|next| fails(&next.case)).transpose()?.flatten();
                match smaller.zip(ran) {
                    Some((next, ran)) => {
                        let real = ran.real.map(|real| RealCase { at: None, ..real });
                        best = Candidate { case: Case { real, ..next.case }, ..next };
                        edits = pass(&best.case);
                    }
                    None => index += 1,
                }
            }
        }
        if best.rank() == before {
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
        let plain = |next: &Candidate| next.is_as_usual_as(&current);
        let kept = |next: &Candidate| {
            (plain(next), next.size[0], next.tags.iter().count(), next.size[2], next.size[3])
        };
        let best_of = |pass: &Pass| current.edits(&[*pass], capabilities).filter(lessens).max_by_key(kept);
        let Edits { gentle, removals, .. } = Edits::of(case);
        let is_whole = |next: &Candidate| plain(next) && next.size[0] == current.size[0];
        let whole = gentle.iter().rev().filter_map(best_of).filter(is_whole).max_by_key(kept);
        current = whole.or_else(|| removals.iter().filter_map(best_of).max_by_key(kept))?;
    }
    Some(current.case)
}

/// The cases that one edit makes of this one, those of the gentlest edits first.
pub(crate) fn neighbours(case: &Case, capabilities: &Capabilities) -> Vec<Case> {
    let Some(case) = Candidate::new(case.clone(), capabilities) else { return Vec::new() };
    let edited =
        case.edits(Edits::of(&case.case).nearby, capabilities).unique_by(|next| next.text().to_owned());
    edited.sorted_by_key(|next| case.size[0] - next.size[0]).map(|next| next.case).collect()
}

/// The same case, offloaded in each other way that brings nothing unusual in.
pub(crate) fn offloaded_otherwise(case: &Case, capabilities: &Capabilities) -> Vec<Case> {
    let Some(case) = Candidate::new(case.clone(), capabilities) else { return Vec::new() };
    case.edits(Edits::of(&case.case).otherwise, capabilities)
        .filter(|next| next.size[0] == case.size[0] && next.is_as_usual_as(&case))
        .map(|next| next.case)
        .collect()
}

/// For each option of a tree's steps, the case with every other value that is generated for it.
pub(crate) fn other_values(case: &Case, capabilities: &Capabilities) -> Vec<Vec<Case>> {
    let mut all = Vec::new();
    for (index, step) in case.steps.iter().enumerate() {
        let offered = capabilities.options.iter().filter(|it| it.operation == step.op.operation());
        for (option, own) in offered.filter_map(|it| Some((it, step.options.get(&it.name)?))) {
            let with = |value: &Setting| {
                let mut other = case.clone();
                other.steps[index].options.insert(option.name.clone(), value.clone());
                other
            };
            all.push(option.values.iter().filter(|value| *value != own).map(with).collect());
        }
    }
    all
}

/// The modules of a case, not counting a root that only holds them.
pub(crate) fn module_count(case: &Case) -> usize {
    exact::build(case, 0).map_or(0, |net| (net.modules().len() - 1).max(1))
}

#[cfg(test)]
mod tests;
