//! Which pairs and triples of features, operations and options have met in one case.

use std::collections::BTreeMap;

use offcheck_protocol::Operation;

use crate::case::{Capabilities, Tag, Tags};

/// An adapter may declare any number of options, and the triples grow with the cube.
const MOST_TAGS: usize = 400;

#[derive(Clone)]
pub struct Combinations {
    numbers: BTreeMap<Tag, usize>,
    /// For each two numbers in their order, a bit for each number from the second on. That of the second itself
    /// stands for the pair, and where both are one, for the tag.
    met: Vec<u64>,
    /// How many tags, pairs and triples have met.
    counts: [u64; 3],
}

impl Combinations {
    /// Of the tags that say something about a case, and that the backend's cases may have.
    pub fn new(capabilities: &Capabilities) -> Self {
        let is_telling = |tag: &Tag| match tag {
            Tag::Operation(operation) => !matches!(operation, Operation::Build | Operation::Forward),
            _ => tag.is_unusual() || tag.is_setting(),
        };
        let options = capabilities.options.iter().filter(|option| !option.stored_only);
        let values =
            options.flat_map(|it| it.values.iter().flat_map(|value| Tag::of_option(&it.name, value).last()));
        let tags = Tag::all().filter(|tag| is_telling(tag) && capabilities.allows(*tag)).chain(values);
        let mut numbers = BTreeMap::new();
        for tag in tags.take(MOST_TAGS) {
            let next = numbers.len();
            numbers.entry(tag).or_insert(next);
        }
        Self { met: vec![0; numbers.len().pow(3).div_ceil(64)], numbers, counts: [0; 3] }
    }

    /// Calls `each` with the number of tags, less one, and the bit of every combination among these.
    fn visit(numbers: &BTreeMap<Tag, usize>, tags: &Tags, mut each: impl FnMut(usize, usize, u64)) {
        let mut present: Vec<_> = tags.iter().filter_map(|tag| numbers.get(&tag).copied()).collect();
        present.sort_unstable();
        let mut at = |size, [a, b, c]: [usize; 3]| {
            let bit = (a * numbers.len() + b) * numbers.len() + c;
            each(size, bit / 64, 1 << (bit % 64));
        };
        for (first, &a) in present.iter().enumerate() {
            at(0, [a, a, a]);
            for (second, &b) in present.iter().enumerate().skip(first + 1) {
                at(1, [a, b, b]);
                present[second + 1..].iter().for_each(|&c| at(2, [a, b, c]));
            }
        }
    }

    /// How many tags, pairs and triples among these have not met yet.
    pub fn unmet(&self, tags: &Tags) -> [u64; 3] {
        let mut unmet = [0; 3];
        Self::visit(&self.numbers, tags, |size, word, bit| {
            unmet[size] += u64::from(self.met[word] & bit == 0)
        });
        unmet
    }

    pub fn note(&mut self, tags: &Tags) {
        Self::visit(&self.numbers, tags, |size, word, bit| {
            self.counts[size] += u64::from(self.met[word] & bit == 0);
            self.met[word] |= bit;
        });
    }

    /// The pairs and the triples that have met, each with how many there are of the tags that came up at all.
    pub fn tally(&self) -> [(u64, u64); 2] {
        let [tags, pairs, triples] = self.counts;
        let all_pairs = tags * tags.saturating_sub(1) / 2;
        [(pairs, all_pairs), (triples, all_pairs * tags.saturating_sub(2) / 3)]
    }
}

#[cfg(test)]
mod tests {
    use offcheck_protocol::Feature::{self, *};

    use super::*;

    #[test]
    fn each_combination_counts_once_and_usual_features_in_none() {
        let tags = |features: &[Feature]| {
            let mut tags = Tags::default();
            features.iter().for_each(|feature| tags.add(*feature));
            tags
        };
        let mut combinations = Combinations::new(&Capabilities::everything(2));
        combinations.note(&tags(&[Tie, Buffer, Disk, Trainable]));
        assert_eq!(combinations.unmet(&tags(&[Tie, Buffer, Disk])), [0, 0, 0]);
        assert_eq!(combinations.unmet(&tags(&[Tie, Buffer, Disk, Bool])), [1, 3, 3]);
        combinations.note(&tags(&[Tie, Buffer, Bool]));
        assert_eq!(combinations.tally(), [(5, 6), (2, 4)]);
    }
}
