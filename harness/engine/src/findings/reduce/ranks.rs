//! Edits that give a case fewer processes, or fewer differences between them.

use super::{Edit, edit};
use crate::case::{Case, Placeholders};

pub fn fewer(case: &Case) -> Vec<Edit> {
    if case.ranks.is_none() {
        return Vec::new();
    }
    let mut edits = vec![
        edit(Case::run_alone),
        edit(|case| {
            case.ranks = Some(2);
            case.steps.iter_mut().for_each(|step| step.late = step.late.map(|late| late.min(1)));
        }),
        edit(|case| case.placeholders = None),
        edit(|case| case.placeholders = case.placeholders.and(Some(Placeholders::Meta))),
        edit(|case| case.sliced = false),
    ];
    edits.extend((0..case.steps.len()).map(|index| edit(move |case| case.steps[index].late = None)));
    edits
}
