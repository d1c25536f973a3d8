//! The parts in which one model is searched, so that two jobs can share it, and the verdict that they come to.

use super::{Plan, TOO_LATE};
use crate::{
    case::real::RealCase,
    commands::run::Search,
    report::{Model, ModelStatus, Outcome},
    source::layouts::{Named, Origin},
};

/// The layouts of one turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Whole,
    /// The fixed layouts of the model as it is, with the options, faults and edits that follow them.
    Fixed,
    /// The planner's other maps, the layouts that the seed chooses, and the model's other forms.
    Others,
}

impl Part {
    /// Only a lone model with many layouts is divided, and only if it is shrunk, since each job builds it.
    /// The number of jobs has no say, so that it does not change the cases.
    pub fn all_of(search: &Search) -> &'static [Self] {
        let is_shrunk = |source: &String| {
            let model = offcheck_protocol::real::Model { source: super::tidy(source), ..Default::default() };
            !search.full_size && model.source != super::EVERY_TYPE && RealCase::own_code_of(&model).is_none()
        };
        let is_free = search.map.is_none() && search.max_memory.is_none() && search.cases.is_none();
        let is_divided = is_free && search.shard.is_none() && !search.is_about_users_code();
        match &search.model[..] {
            [source] if is_divided && is_shrunk(source) => &[Self::Fixed, Self::Others],
            _ => &[Self::Whole],
        }
    }

    pub fn has(self, named: &Named) -> bool {
        let is_fixed = named.origin == Origin::Listed && named.form.is_none();
        self == Self::Whole || is_fixed == (self == Self::Fixed)
    }
}

/// What came of some parts of a model.
#[derive(Default)]
pub struct Visited {
    pub parts: Vec<Part>,
    pub result: Model,
    /// Whether any case has answered the user's question.
    pub judged: bool,
    /// Why the model was left before its last layout.
    pub stop: Option<String>,
}

impl Visited {
    /// Which of the two ended first makes no difference.
    pub fn join(self, other: Self) -> Self {
        let (mut first, second) = if self.parts == [Part::Others] { (other, self) } else { (self, other) };
        first.result.join(&second.result);
        first.parts.extend(second.parts);
        Self { judged: first.judged || second.judged, stop: first.stop.or(second.stop), ..first }
    }

    /// The model's row. What has kept it from a verdict is its reason.
    pub fn conclude(self, plan: &Plan) -> Model {
        let Self { parts, mut result, judged, stop } = self;
        if parts.len() < plan.parts.len() && stop.is_none() {
            result.untested.insert("the planner's maps and random layouts".into(), TOO_LATE.into());
        }
        let why = result.untested.values().next().map_or("no layout fell to it", String::as_str);
        let lead = if plan.only_edits { "in no layout could an edit be judged: " } else { "" };
        // What the user asked for must not be left out of a model that is then said to hold.
        let is_missed = |step: &str| plan.pins.asks_for(step) && result.steps.iter().all(|it| it != step);
        let missed = result.untested.iter().find(|(step, _)| is_missed(step));
        let missed = missed.filter(|_| result.layouts.values().all(|it| *it < Outcome::Raises));
        let stop = stop.or(missed.map(|(step, why)| format!("{step}: {why}")));
        result.reason = stop.or_else(|| (!judged).then(|| format!("{lead}{why}")));
        // The report marks it as violated if a finding lists it.
        result.status = if result.reason.is_none() { ModelStatus::Held } else { ModelStatus::Skipped };
        result
    }
}
