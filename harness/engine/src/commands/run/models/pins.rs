//! What `--steps` and `--option` fix in every case of a real model.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{DType, Offered, Setting, real::Offer};

use crate::{
    case::real::{RealCase, SURGERY, words},
    source::sequences::Steps,
    support::{
        error::{Error, Result},
        suggest::suggest,
    },
};

const DTYPES: [(&str, DType); 3] =
    [("float32", DType::F32), ("bfloat16", DType::Bf16), ("float16", DType::F16)];

#[derive(Debug, Default)]
pub struct Pins {
    /// With the edits that those need. Empty for all.
    pub steps: Vec<String>,
    pub dtype: Option<DType>,
    /// The options of the checkpoint.
    pub forms: Vec<String>,
    /// Those of ways and steps, and the switches among them that stay off.
    words: Vec<String>,
    off: Vec<String>,
    /// Those of the adapter's methods.
    chosen: Vec<(Offered, Setting)>,
}

impl Pins {
    pub fn new(steps: &[String], options: &[String], offer: &Offer, of_methods: &[Offered]) -> Result<Self> {
        let mut pins = Self::default();
        for step in
            steps.iter().map(|step| step.trim().to_lowercase().replace('_', "-")).filter(|it| !it.is_empty())
        {
            if !offer.names.contains(&step) {
                let (hint, all) = (suggest(&step, &offer.names), offer.names.join(", "));
                return Err(Error::Usage(format!("there is no step `{step}`{hint}\nThe steps are: {all}")));
            }
            let earlier = |name: &String| offer.steps.iter().find(|it| it.name == *name)?.after.clone();
            pins.steps.extend(std::iter::successors(Some(step), earlier));
        }
        let (valid, mut names) = (values_of(offer, of_methods), BTreeSet::new());
        for option in options {
            let (name, value) = option.split_once('=').unwrap_or((option, "true"));
            let (name, value) = (name.trim(), spelt(value));
            let Some(values) = valid.get(name) else {
                let all = valid.iter().map(|(name, values)| {
                    format!("  {name}={}", Vec::from_iter(values.iter().cloned()).join("|"))
                });
                let (hint, all) = (suggest(name, valid.keys()), Vec::from_iter(all).join("\n"));
                return Err(Error::Usage(format!(
                    "there is no option `{name}`{hint}\nThe options are:\n{all}"
                )));
            };
            if !names.insert(name) {
                return Err(Error::Usage(format!("--option sets `{name}` twice: keep one")));
            } else if !pins.set(name, &value, offer, of_methods) {
                let values = Vec::from_iter(values.iter().cloned()).join(", ");
                return Err(Error::Usage(format!("the option `{name}` cannot be `{value}`, only: {values}")));
            }
        }
        Ok(pins)
    }

    /// Returns whether the option can have that value. One that has a number can have any.
    fn set(&mut self, name: &str, value: &str, offer: &Offer, of_methods: &[Offered]) -> bool {
        let word = if value == "true" { name.to_owned() } else { format!("{name}={value}") };
        let is_number = |text: &str| text.parse::<f64>().is_ok_and(f64::is_finite);
        let admits =
            |offered: &String| match offered.strip_prefix(name).and_then(|rest| rest.strip_prefix('=')) {
                Some("NAME") => !value.is_empty() && !value.contains(char::is_whitespace),
                Some(other) if is_number(other) => is_number(value),
                _ => *offered == word,
            };
        let before = self.count();
        let of_methods = of_methods.iter().filter(|option| option.name == name);
        for option in of_methods.clone() {
            self.chosen.extend(
                option.values.iter().find(|it| text_of(it) == value).map(|it| (option.clone(), it.clone())),
            );
        }
        if name == "dtype" {
            self.dtype =
                DTYPES.iter().find(|(long, it)| *long == value || it.to_string() == value).map(|it| it.1);
        }
        self.forms.extend(offer.forms.iter().any(admits).then(|| word.clone()));
        self.words.extend(offer.options.iter().any(admits).then(|| word.clone()));
        // A switch that no case turns on, or off, is as the user wants it.
        let other = if value == "true" { format!("{name}=false") } else { name.to_owned() };
        let is_switch = offer.options.iter().chain(&offer.forms).any(|it| *it == other)
            || of_methods.into_iter().any(|it| matches!(it.values[..], [Setting::Flag(_)]));
        if self.count() == before && is_switch && ["true", "false"].contains(&value) {
            self.off.push(name.to_owned());
        }
        self.count() > before
    }

    fn count(&self) -> usize {
        self.forms.len()
            + self.words.len()
            + self.off.len()
            + self.chosen.len()
            + usize::from(self.dtype.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// Whether the user has named a step, or one of its options.
    pub fn asks_for(&self, step: &str) -> bool {
        self.steps.iter().any(|it| it == step)
            || words::options(step).any(|it| self.words.iter().any(|word| word == it))
    }

    /// Whether the user has given an option of a way or a step any value.
    pub fn fixes(&self, option: &str) -> bool {
        self.words.iter().chain(&self.off).any(|word| words::key(word) == words::key(option))
    }

    pub fn takes(&self, step: &str) -> bool {
        self.steps.is_empty() || step == SURGERY || self.steps.iter().any(|it| it == words::name(step))
    }

    /// The case as the user wants it. None if its way has no place for one of their options.
    pub fn apply(&self, mut case: RealCase, accelerators: u8) -> Option<RealCase> {
        let outline = case.context.outline.clone()?;
        let way = outline.way(&case.layout)?;
        let mut met = BTreeSet::new();
        case.steps.retain(|step| self.takes(step));
        if let Some(dtype) = self.dtype {
            let old = std::mem::replace(&mut case.layout.dtype, dtype).size() as u64;
            case.layout
                .budgets
                .iter_mut()
                .flatten()
                .for_each(|(_, it)| *it = *it * dtype.size() as u64 / old);
        }
        for name in self.words.iter().chain(&self.off).map(|word| words::key(word)) {
            case.options.remove(name);
            case.layout.options.retain(|other| words::key(other) != name);
            case.steps.iter_mut().for_each(|step| *step = words::without(step, name));
        }
        for word in &self.words {
            let has = |offered: &[String]| offered.iter().any(|it| words::key(it) == words::key(word));
            let suits = Steps { outline: &outline, layout: &case.layout, accelerators }.suits(word);
            let takes = |step: &str| suits && outline.steps.get(step).is_some_and(|options| has(options));
            case.steps
                .iter_mut()
                .filter(|it| takes(words::name(it)))
                .for_each(|it| *it = words::with(it, word));
            case.layout.options.extend(has(&way.options).then(|| word.clone()));
            met.extend(
                (has(&way.options) || outline.steps.keys().any(|it| self.takes(it) && takes(it)))
                    .then(|| words::key(word)),
            );
        }
        for (option, value) in self.chosen.iter().filter(|(it, _)| way.operations.contains(&it.operation)) {
            case.options.insert(option.name.clone(), value.clone());
            met.insert(&option.name);
        }
        let mut wanted =
            self.words.iter().map(|it| words::key(it)).chain(self.chosen.iter().map(|it| &*it.0.name));
        wanted.all(|name| met.contains(name)).then_some(case)
    }
}

/// As a case has a value that may be in Python's spelling.
fn spelt(value: &str) -> String {
    match value.trim().trim_matches(['"', '\'']).trim_start_matches("torch.") {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
    .to_owned()
}

fn text_of(value: &Setting) -> String {
    serde_json::json!(value).to_string().trim_matches('"').to_owned()
}

fn values_of(offer: &Offer, of_methods: &[Offered]) -> BTreeMap<String, BTreeSet<String>> {
    let words = offer.options.iter().chain(&offer.forms).map(|it| it.split_once('=').unwrap_or((it, "true")));
    let words = words
        .map(|(name, it)| (name, if it.parse::<f64>().is_ok() { "NUMBER" } else { it }))
        .chain(DTYPES.map(|(name, _)| ("dtype", name)))
        .map(|(name, it)| (name, it.to_owned()));
    let methods = of_methods.iter().flat_map(|it| it.values.iter().map(|value| (&*it.name, text_of(value))));
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, value) in words.chain(methods) {
        all.entry(name.to_owned()).or_default().insert(value);
    }
    all
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use offcheck_protocol::real::{Layout, Outline, OwnStep, Way};
    use rstest::rstest;

    use super::*;

    fn all(words: &[&str]) -> Vec<String> {
        words.iter().map(ToString::to_string).collect()
    }

    fn pins(steps: &[&str], options: &[&str]) -> Result<Pins> {
        let merge = OwnStep {
            name: "merge".into(),
            after: Some("load".into()),
            promised: true,
            ..OwnStep::default()
        };
        let (names, offered) = (all(&["forward", "generate", "load", "merge"]), all(&["beams=3", "stream"]));
        Pins::new(
            &all(steps),
            &all(options),
            &Offer { steps: vec![merge], names, options: offered, ..Offer::default() },
            &[],
        )
    }

    fn case(way: &str) -> RealCase {
        let way_of = |name: &str, options| Way { name: name.into(), options: all(options), ..Way::default() };
        let (ways, steps) = (
            vec![way_of("groups", &["stream"]), way_of("map", &[])],
            [("generate".into(), all(&["beams=3"]))].into(),
        );
        let layout = Layout { way: way.into(), ..Layout::default() };
        let mut case = RealCase {
            layout,
            steps: all(&["forward", "load", "merge", "generate beams=3"]),
            ..RealCase::default()
        };
        case.context.outline = Some(Arc::new(Outline { ways, steps, ..Outline::default() }));
        case
    }

    #[test]
    fn a_case_gets_what_was_pinned_or_is_left_out() {
        let pinned =
            pins(&["Generate", "merge"], &["beams = 5", "stream=True", "dtype=torch.bfloat16"]).unwrap();
        let RealCase { steps, layout, .. } = pinned.apply(case("groups"), 2).unwrap();
        assert_eq!(
            (steps, layout.options, layout.dtype),
            (all(&["load", "merge", "generate beams=5"]), all(&["stream"]), DType::Bf16)
        );
        assert_eq!(pinned.apply(case("map"), 2), None);
        assert_eq!(pins(&["forward"], &["beams=3"]).unwrap().apply(case("map"), 2), None);
        assert_eq!(pins(&[], &["stream=false"]).unwrap().apply(case("map"), 2), Some(case("map")));
    }

    #[rstest]
    #[case(&["genrate"], &[], "forward, generate, load, merge")]
    #[case(&[], &["beam=3"], "beams=NUMBER")]
    #[case(&[], &["beams=many"], "cannot be `many`")]
    #[case(&[], &["dtype=int8"], "bfloat16, float16, float32")]
    #[case(&[], &["beams=2", "beams=3"], "twice")]
    fn what_is_unknown_is_refused_with_what_is_valid(
        #[case] steps: &[&str],
        #[case] options: &[&str],
        #[case] said: &str,
    ) {
        assert!(matches!(pins(steps, options), Err(Error::Usage(problem)) if problem.contains(said)));
    }
}
