//! The traits of a generated model's case: the words that its site and an adapter's conditions are made of.

use std::collections::BTreeSet;

use offcheck_protocol::{Device, Target, Tier, real::Model};

use super::{FORWARD, RealCase};

/// The `source` of a generated model.
pub const GENERATED: &str = "generated";
/// The layer that has no trait.
pub const PLAIN: &str = "plain";
const BEFORE: &str = "before-";
const WITH: &str = ", with ";

pub type Traits = BTreeSet<String>;

impl RealCase {
    pub fn is_generated(&self) -> bool {
        self.model.source == GENERATED
    }

    /// Up to and with a step.
    pub fn traits(&self, step: usize) -> Traits {
        let layout = &self.layout;
        let targets = || layout.map.iter().flat_map(|map| map.values());
        let placing = [
            ("disk", layout.to == Some(Tier::Disk) || targets().any(|target| *target == Target::Disk)),
            ("cuda", layout.device != Device::Cpu),
            ("later-cuda", matches!(layout.device, Device::Cuda(1..))),
            ("resident", layout.map.is_some() && !targets().any(|target| self.offloads(*target))),
            ("preload", layout.preload),
        ];
        let placing = placing.into_iter().filter_map(|(name, has)| has.then_some(name));
        let steps = self.steps.iter().take(step).filter(|step| *step != FORWARD);
        let named = steps.chain(&layout.options).chain([&layout.way]).map(String::as_str);
        let before = layout.before.iter().map(|step| format!("{BEFORE}{step}"));
        kinds(&self.model).chain(named).chain(placing).map(str::to_owned).chain(before).collect()
    }

    /// Its traits, and the simpler kinds that those are forms of. Only a generated model has any.
    pub(super) fn implied_traits(&self) -> Traits {
        let simpler = |word: &String| {
            let (prefix, kind) = word.strip_prefix(BEFORE).map_or(("", word.as_str()), |kind| (BEFORE, kind));
            Some(format!("{prefix}{}", self.context.outline.as_ref()?.simpler.get(kind)?))
        };
        let own = self.traits(usize::MAX).into_iter().filter(|_| self.is_generated());
        own.flat_map(|word| std::iter::successors(Some(word), simpler)).collect()
    }
}

fn layer_words(model: &Model) -> impl Iterator<Item = &str> {
    let block = model.block.iter().filter(|_| model.blocks > 0);
    block.chain(&model.after).flat_map(|layer| layer.split_whitespace()).filter(|word| *word != PLAIN)
}

/// Of its layers, their attributes and its host.
pub fn kinds(model: &Model) -> impl Iterator<Item = &str> {
    layer_words(model).chain(model.host.as_deref())
}

/// Replaces a kind or an attribute in every layer.
pub fn replace(model: &mut Model, old: &str, new: &str) {
    for layer in model.block.iter_mut().chain(&mut model.after) {
        let mut words: Vec<_> = layer.split_whitespace().map(|it| if it == old { new } else { it }).collect();
        words.retain(|word| !word.is_empty());
        words.dedup();
        *layer = words.join(" ");
    }
}

/// The key of a site. Once its case is reduced, the traits are those that the bug needs.
pub fn key(symptom: &str, traits: &Traits) -> String {
    let with = if traits.is_empty() { "" } else { WITH };
    format!("{symptom}{with}{}", Vec::from_iter(traits.iter().map(String::as_str)).join(" "))
}

/// The symptom and the traits in a key.
pub fn parts(key: &str) -> (&str, Traits) {
    let (symptom, traits) = key.rsplit_once(WITH).unwrap_or((key, ""));
    (symptom, traits.split_whitespace().map(str::to_owned).collect())
}

/// Whether every word of a condition holds. `a|b` is either, `a*` any that starts so, and `!a` its absence.
pub fn meets(condition: &str, traits: &Traits) -> bool {
    condition.split_whitespace().all(|word| match word.strip_prefix('!') {
        Some(word) => !traits.iter().any(|each| names(word, each)),
        None => traits.iter().any(|each| names(word, each)),
    })
}

/// Whether a word of a condition asks for a trait.
pub fn names(word: &str, each: &str) -> bool {
    !word.starts_with('!')
        && word.split('|').any(|it| it.strip_suffix('*').map_or(it == each, |start| each.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn case() -> RealCase {
        let text = r#"
            layout = { way = "offload", to = "disk", before = ["run"] }
            steps = ["forward", "save", "remove"]
            model = { source = "generated", blocks = 2, block = ["tie +note", "plain"], after = ["tie"] }"#;
        toml::from_str(text).unwrap()
    }

    #[test]
    fn a_key_holds_the_traits_up_to_its_step() {
        let key = key("an error, with commas", &case().traits(2));
        assert_eq!(key, "an error, with commas, with +note before-run disk offload save tie");
        assert_eq!(parts(&key), ("an error, with commas", case().traits(2)));
    }

    #[test]
    fn every_word_of_a_condition_must_hold() {
        let conditions = ["tie disk", "view-*|tie +* !cuda", "tie cuda", "ti", "tie !cuda|disk"];
        assert_eq!(conditions.map(|it| meets(it, &case().traits(3))), [true, true, false, false, false]);
    }
}
