//! The steps of a real model's case. Its twin decides which of them are valid: what that cannot take is left out.

use offcheck_protocol::{
    Device,
    real::{Layout, Outline, OwnStep},
};

use crate::{
    case::real::{AGAIN, FORWARD, Purpose, REMOVE, words},
    support::dice::Dice,
};

/// The steps that one model can take in one layout.
pub struct Steps<'a> {
    pub outline: &'a Outline,
    pub layout: &'a Layout,
    pub accelerators: u8,
}

impl Steps<'_> {
    /// Each once and without options, but the forward twice, since the first may change a model for good.
    pub fn usual(&self) -> Vec<String> {
        if !self.outline.run.is_empty() {
            return self.outline.run.clone();
        }
        let decoding =
            ["decode", "generate"].into_iter().filter(|name| self.outline.steps.contains_key(*name));
        let of_way = self.outline.way(self.layout).into_iter().flat_map(|way| &way.steps).map(String::as_str);
        [FORWARD, FORWARD].into_iter().chain(decoding).chain(of_way).map(str::to_owned).collect()
    }

    /// The usual ones, each also with each of its options.
    pub fn thorough(&self) -> Vec<String> {
        let mut steps = vec![FORWARD.to_owned()];
        for step in self.usual().into_iter().skip(1) {
            if step == REMOVE && self.repeats() {
                steps.extend([AGAIN, FORWARD].map(str::to_owned));
            }
            let varied = Vec::from_iter(self.options(&step).map(|option| words::with(&step, option)));
            steps.extend([step].into_iter().chain(varied));
        }
        steps
    }

    /// Some in any order, each with up to two options. A forward comes last, or else the removal.
    pub fn random(&self, dice: &mut Dice) -> Vec<String> {
        let (last, mut free): (Vec<_>, Vec<_>) = self.usual().into_iter().partition(|step| step == REMOVE);
        free.extend(self.repeats().then(|| AGAIN.to_owned()));
        let length = 2 + dice.below(4);
        let some = (0..length).filter_map(|_| dice.pick(&free).map(|step| self.varied(step, dice)));
        some.chain([FORWARD.to_owned()]).chain(last).collect()
    }

    /// Some edits, each after the one that it needs, and each followed by some of the steps that have `held`.
    pub fn with_edits(&self, edits: &[&OwnStep], held: &[String], dice: &mut Dice) -> Vec<String> {
        let mut steps: Vec<String> = Vec::new();
        for _ in 0..3 + dice.below(4) {
            let is_due = |edit: &&&OwnStep| {
                edit.after.iter().all(|it| steps.iter().any(|step| words::name(step) == it))
            };
            let Some(edit) = dice.pick(edits.iter().filter(is_due)) else { break };
            steps.extend([self.varied(&edit.name, dice), FORWARD.to_owned()]);
            steps.extend(
                dice.pick(held).filter(|it| Purpose::of(it) == Purpose::Run && dice.percent(40)).cloned(),
            );
        }
        steps
    }

    fn varied(&self, step: &str, dice: &mut Dice) -> String {
        let count = dice.one_of([0, 1, 1, 2]);
        let chosen = (0..count).filter_map(|_| dice.pick(self.options(step)));
        chosen.fold(step.to_owned(), |step, option| words::with(&step, option))
    }

    fn repeats(&self) -> bool {
        self.outline.way(self.layout).is_some_and(|way| way.repeats)
    }

    pub fn options(&self, step: &str) -> impl Iterator<Item = &str> {
        self.outline.steps.get(step).into_iter().flatten().map(String::as_str).filter(|it| self.suits(it))
    }

    /// Whether an option means anything in the layout, and lets the twin do the same.
    pub fn suits(&self, option: &str) -> bool {
        let on_accelerator = self.layout.device != Device::Cpu;
        match option.split_once('=').map_or(option, |(_, value)| value) {
            "other-gpu" => on_accelerator && self.accelerators > 1,
            "cpu" | "offloaded" => on_accelerator,
            // Each accelerator draws its own dropout.
            "training" => self.layout.accelerators().len() < 2,
            _ => true,
        }
    }
}
