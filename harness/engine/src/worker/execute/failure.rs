//! What one step broke, and what tells that from other failures.

use offcheck_protocol::{Clause, Feature, Invariant, Status};
use serde::{Deserialize, Serialize};

use super::Rank;
use crate::{
    case::{Case, Tags},
    oracle::{
        evidence::{Mismatch, Topic},
        exact::Net,
        twin::Site,
    },
};

/// The clauses that one step broke.
#[derive(Clone, Debug, Default)]
pub struct Failure {
    /// The case, with the point of any fault fixed.
    pub case: Case,
    /// The index of the step. One past the last means the end, when the models are dropped.
    pub step: usize,
    /// The most telling first.
    pub breaches: Vec<(Clause, Mismatch)>,
    /// A breach names the first tensor that is wrong. These are all that are wrong in those ways.
    pub damaged: Vec<Topic>,
    pub raised: Option<Raised>,
    pub stderr: String,
    /// The tree as it should be after that step.
    pub net: Option<Net>,
    /// What the case contained up to that step, with the features of maps that the backend made.
    pub tags: Tags,
    /// Why the backend does not promise this here, if it does elsewhere.
    pub unpromised: Option<String>,
    /// Where it lies in a real model.
    pub site: Option<Site>,
    /// Which of several processes showed it.
    pub rank: Option<Rank>,
}

/// The type of an error, and the function that raised it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Raised {
    pub error: String,
    pub origin: Option<String>,
}

impl Raised {
    pub fn by(status: &Status) -> Option<Self> {
        let Status::Raised { error, origin, .. } = status else { return None };
        Some(Self { error: error.clone(), origin: origin.clone() })
    }
}

impl Failure {
    pub fn new(case: &Case, step: usize, tags: Tags, mut breaches: Vec<(Clause, Mismatch)>) -> Self {
        // Wrong values and memory follow from nearly every other breach.
        let follows =
            |clause: Clause| clause == Clause::StateValues || clause.invariant() == Invariant::BoundedMemory;
        breaches.sort_by_key(|(clause, _)| (clause.is_general(), follows(*clause), *clause));
        Self { case: case.clone(), step, breaches, tags, ..Self::default() }
    }

    pub fn place(&self) -> Option<&str> {
        self.site.as_ref().map(|site| site.key.as_str())
    }

    pub fn clauses(&self) -> impl Iterator<Item = Clause> + '_ {
        self.breaches.iter().map(|(clause, _)| *clause)
    }

    pub fn breaks(&self, clause: Clause) -> bool {
        self.clauses().any(|each| each == clause)
    }

    /// Of an advisory: one for each clause. What else an unpromised step breaks only follows from the first.
    pub fn each_advisory(&self) -> impl Iterator<Item = Self> + '_ {
        let telling = self.breaches.iter().take(if self.unpromised.is_some() { 1 } else { usize::MAX });
        telling.map(|breach| Self { breaches: vec![breach.clone()], ..self.clone() })
    }

    /// Of a real model: whether it goes away if no freed address is used again.
    pub fn needs_reuse(&self) -> bool {
        self.site.is_some() && self.tags.has(Feature::AddressReuse)
    }

    /// Whether the worker crashed or hung.
    pub fn is_breakdown(&self) -> bool {
        self.breaks(Clause::ValidNoHang) || self.breaks(Clause::ValidNoCrash)
    }

    pub fn symptom(&self) -> Symptom<'_> {
        let evidence = self.breaches.iter().map(|(_, mismatch)| mismatch);
        Symptom::new(self.clauses().collect(), self.raised.clone(), self.place(), evidence)
    }

    /// Whether this breaks `clause` in the way that `other` does.
    pub fn resembles(&self, other: &Self, clause: Clause) -> bool {
        self.breaks(clause) && self.symptom().repeats(&other.symptom())
    }
}

/// How a failure looks, apart from its case. A run and its merged shards group findings by this.
pub struct Symptom<'a> {
    /// The most telling first.
    clauses: Vec<Clause>,
    raised: Option<Raised>,
    /// What the failures of real models that have one cause have in common.
    place: Option<&'a str>,
    /// The function and text of the library's two lines that race. Releases number a line differently.
    pub race: Option<[Option<(&'a str, &'a str)>; 2]>,
}

impl<'a> Symptom<'a> {
    pub fn new(
        clauses: Vec<Clause>,
        raised: Option<Raised>,
        place: Option<&'a str>,
        mut evidence: impl Iterator<Item = &'a Mismatch>,
    ) -> Self {
        let race = evidence.find_map(Mismatch::race).map(|race| {
            // After a careless free, whichever tensor comes next is the second.
            let second = if race.freed_at.is_empty() { &race.second.lines } else { &race.freed_at };
            [race.first.lines.first(), second.first()].map(|line| line.map(|it| (&*it.function, &*it.text)))
        });
        Self { clauses, raised, place, race }
    }

    /// Whether it is the same failure again.
    fn repeats(&self, other: &Self) -> bool {
        (&self.raised, self.place, self.race) == (&other.raised, other.place, other.race)
    }

    /// Whether a later failure may have the same cause, if its case has what this one needs.
    pub fn may_explain(&self, later: &Self) -> bool {
        // One error breaks either of these, depending on who made the map.
        let raises =
            |it: &Self| it.clauses.iter().any(|it| matches!(it, Clause::ValidNoError | Clause::MapRuns));
        match self.place {
            // One line of a model can raise in one layout, and be silently wrong in another.
            Some(_) => (self.place, self.race) == (later.place, later.race),
            None => {
                self.repeats(later)
                    && (self.clauses.contains(&later.clauses[0]) || (raises(self) && raises(later)))
            }
        }
    }
}
