//! Aiming a search at a change: a case is followed by variations if it runs a rare part of a changed function, or
//! is one of the few in which that returns or alters something else than it did.
//!
//! What is rare is judged by the first cases alone, so the variations do not depend on which job ran what.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::worker::execute::Ran;

/// The number of those first cases, and the most variations of one case.
const SAMPLE: usize = 40;
/// A comparison takes longer than two cases, so after the sample only one turn in so many has one.
const CONTRAST_EVERY: u64 = 4;
/// The weight of a case that runs what no other case of the sample does.
const WHOLE: usize = 1 << 20;

#[derive(Default)]
pub struct Aim(Mutex<State>);

#[derive(Default)]
struct State {
    sample: Vec<Ran>,
    /// How many cases of the sample ran each statement.
    counts: BTreeMap<usize, usize>,
    /// Whether the source has ended, though the sample may be short.
    closed: bool,
    /// The sum of the sample's weights, once it is complete.
    weights: usize,
    /// Cases that have run part of a changed function: by index, whether each is in the sample, and what it ran.
    waiting: BTreeMap<u64, (bool, Ran)>,
}

/// A case that is worth varying.
#[derive(Debug, PartialEq)]
pub struct Lead {
    pub index: u64,
    pub variations: usize,
    /// The rarest statements that it ran. The next variation starts from the last that ran one of them.
    pub rarest: Ran,
}

impl Aim {
    /// Whether what the changed functions do in this turn is compared with the older code.
    pub fn contrasts(turn: u64) -> bool {
        turn < SAMPLE as u64 || turn % CONTRAST_EVERY == 1
    }

    /// `turn` counts the cases of this shard.
    pub fn note(&self, turn: u64, index: u64, ran: Ran) {
        let (mut state, sampled) = (self.0.lock(), turn < SAMPLE as u64);
        if sampled {
            ran.iter().for_each(|at| *state.counts.entry(*at).or_default() += 1);
            state.sample.push(ran.clone());
            state.weights = state.sample.iter().map(|ran| state.rarity(ran, true).0).sum();
        }
        state.waiting.extend((!ran.is_empty()).then_some((index, (sampled, ran))));
    }

    pub fn close(&self) {
        self.0.lock().closed = true;
    }

    pub fn next(&self) -> Option<Lead> {
        let mut state = self.0.lock();
        while state.sample.len() == SAMPLE || state.closed {
            let (index, (sampled, ran)) = state.waiting.pop_first()?;
            let (weight, rarest) = state.rarity(&ran, sampled);
            // So that there is about one variation for each case of the search.
            let variations = SAMPLE * weight / state.weights.max(WHOLE);
            if variations > 0 {
                return Some(Lead { index, variations, rarest });
            }
        }
        None
    }
}

impl State {
    /// A case's weight, and its rarest statements. What half of all cases run needs no help.
    fn rarity(&self, ran: &Ran, sampled: bool) -> (usize, Ran) {
        let others = |at: &usize| self.counts.get(at).map_or(0, |count| count - usize::from(sampled));
        match ran.iter().map(others).min().filter(|least| 2 * least < self.sample.len()) {
            Some(least) => {
                (WHOLE / (least + 1), ran.iter().copied().filter(|at| others(at) == least).collect())
            }
            None => (0, Ran::new()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The leads of 400 cases, which all run statement 0, and every `nth` of which runs 1 too.
    fn leads(nth: u64, order: impl Iterator<Item = u64>) -> Vec<Lead> {
        let (aim, mut leads) = (Aim::default(), Vec::new());
        for index in order {
            aim.note(index, index, [0].into_iter().chain(((index + 1) % nth == 0).then_some(1)).collect());
            leads.extend(std::iter::from_fn(|| aim.next()));
        }
        leads.sort_by_key(|lead| lead.index);
        leads
    }

    #[test]
    fn the_rarer_a_statement_the_more_its_cases_are_varied_within_one_variation_a_case() {
        let counts = |nth| {
            let leads = leads(nth, 0..400);
            assert!(leads.iter().all(|lead| lead.rarest == Ran::from([1])));
            (leads.len(), leads.iter().map(|lead| lead.variations).sum::<usize>())
        };
        assert_eq!([1, 10, 100].map(counts), [(0, 0), (40, 292), (4, 160)]);
    }

    #[test]
    fn the_order_in_which_cases_end_changes_nothing() {
        assert_eq!(leads(10, 0..400), leads(10, (0..400).rev()));
    }
}
