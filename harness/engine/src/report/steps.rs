//! What works and what does not on a real model, step by step.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Model, Outcome, phrases::count};
use crate::case::real::{FORWARD, LOADING, PROGRAM, Purpose, SURGERY, words};

/// The order in which people take them. Any other step comes after these.
const ORDER: [&str; 4] = [LOADING, FORWARD, "decode", "generate"];

const MOST_FAILING: usize = 6;

/// Lines of a label and a text: one for each step that fails, and one for all that work.
pub fn account(model: &Model) -> Vec<(&'static str, String)> {
    let names = model.results.keys().map(|step| words::name(step)).unique();
    let names = names.sorted_by_key(|name| ORDER.iter().position(|it| it == name).unwrap_or(ORDER.len()));
    let (mut lines, mut working, mut unpromised) = (Vec::new(), Vec::new(), Vec::new());
    let mut hidden = "";
    for name in names {
        let forms = model.results.iter().filter(|(step, _)| words::name(step) == name).collect_vec();
        let shown = match name {
            SURGERY => "your edit",
            PROGRAM => "your program",
            _ => name,
        };
        match forms.iter().flat_map(|(_, counts)| counts.keys()).max() {
            Some(Outcome::Held)
                if Purpose::of(name) == Purpose::Edit && model.untested.contains_key(name) => {}
            Some(Outcome::Held) => working.push(shown),
            Some(Outcome::Advisory) => unpromised.push(shown),
            Some(Outcome::Unjudged) | None => {}
            Some(_) => {
                lines.push(("fails", format!("{shown} {}", failing(name, &forms))));
                hidden =
                    if name == FORWARD && model.results.get(name).is_some_and(fails) { name } else { hidden };
            }
        }
    }
    let more = lines.len().saturating_sub(MOST_FAILING);
    lines.truncate(MOST_FAILING);
    lines.extend((more > 0).then(|| ("fails", format!("and {more} more"))));
    let tests = count(working.iter().filter(|it| words::is_test(it)).count(), "test");
    let working = if working.iter().any(|it| words::is_test(it)) { vec![&*tests] } else { working };
    let only = if hidden.is_empty() { String::new() } else { format!(" (tried where {hidden} works)") };
    lines.extend((!working.is_empty()).then(|| ("works", working.join(", ") + &only)));
    let why = ", in ways that the library does not promise";
    lines.extend((!unpromised.is_empty()).then(|| ("breaks", unpromised.join(", ") + why)));
    lines
}

/// A layout in which all held, as Python would give it.
pub fn held_layout(model: &Model) -> Option<&String> {
    let held = model.maps.iter().filter(|(layout, _)| model.layouts.get(*layout) == Some(&Outcome::Held));
    held.max_by_key(|(layout, map)| (map.contains("disk"), std::cmp::Reverse(layout.len()))).map(|it| it.1)
}

type Counts = BTreeMap<Outcome, u64>;

fn fails(counts: &Counts) -> bool {
    counts.keys().any(|outcome| *outcome > Outcome::Advisory)
}

fn failing(name: &str, forms: &[(&String, &Counts)]) -> String {
    let all = || forms.iter().flat_map(|(_, counts)| counts.iter());
    let verbs = all().filter_map(|(outcome, _)| match outcome {
        Outcome::Raises => Some("raises"),
        Outcome::Wrong => Some("silently goes wrong"),
        Outcome::Lost => Some(if name == SURGERY { "is silently lost" } else { "silently loses its edit" }),
        _ => None,
    });
    let verbs = verbs.sorted().dedup().join(" or ");
    let broken = forms.iter().filter(|(_, counts)| fails(counts));
    let options = broken.map(|(step, _)| BTreeSet::from_iter(words::options(step))).collect_vec();
    let least = options.iter().filter(|it| !options.iter().any(|other| other != *it && other.is_subset(it)));
    let least = least.map(|it| it.iter().join(" and ")).join(", or ");
    let has_held = forms.iter().any(|(step, counts)| *step == name && counts.contains_key(&Outcome::Held));
    let sum = |from| all().filter(|(outcome, _)| **outcome >= from).map(|(_, count)| count).sum::<u64>();
    match (least.is_empty(), has_held) {
        (true, _) => format!("{verbs} in {} of {} tries", sum(Outcome::Raises), sum(Outcome::Held)),
        (false, true) => format!("{verbs} with {least}, and works without"),
        (false, false) => format!("{verbs} with {least}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_fails_only_with_an_option_says_so() {
        let mut model = Model::default();
        for (step, outcome) in [
            ("save", Outcome::Wrong),
            ("save", Outcome::Held),
            ("generate", Outcome::Held),
            ("generate num_beams=3", Outcome::Raises),
            ("generate do_sample num_beams=3", Outcome::Raises),
            (FORWARD, Outcome::Held),
            (LOADING, Outcome::Held),
        ] {
            model.count_step(step, outcome);
        }
        assert_eq!(
            account(&model).iter().map(|(label, text)| format!("{label} {text}")).collect_vec(),
            [
                "fails generate raises with num_beams=3, and works without",
                "fails save silently goes wrong in 1 of 2 tries",
                "works loading, forward",
            ]
        );
    }
}
