//! Tags: the features and operations that a case contains.

use std::{collections::BTreeMap, fmt, str::FromStr};

use offcheck_protocol::{Feature, Operation, Property};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::support::suggest::suggest;

/// A feature or an operation of a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Tag {
    Feature(Feature),
    Operation(Operation),
}

impl Tag {
    /// Whether a small case would only have this if its bug needed it. Nearly any has one or
    /// another of the rest, whatever its bug.
    pub fn is_unusual(self) -> bool {
        match self {
            Self::Feature(feature) => !feature.is_usual(),
            Self::Operation(operation) => !operation.is(Property::Usual),
        }
    }

    pub fn is_placement(self) -> bool {
        matches!(self, Self::Feature(feature) if feature.is_placement())
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let features = Feature::VARIANTS.iter().copied().map(Self::Feature);
        features.chain(Operation::VARIANTS.iter().copied().map(Self::Operation))
    }
}

impl From<Feature> for Tag {
    fn from(feature: Feature) -> Self {
        Self::Feature(feature)
    }
}

impl From<Operation> for Tag {
    fn from(operation: Operation) -> Self {
        Self::Operation(operation)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Feature(feature) => feature.fmt(f),
            Self::Operation(operation) => operation.fmt(f),
        }
    }
}

impl From<Tag> for String {
    fn from(tag: Tag) -> Self {
        tag.to_string()
    }
}

impl TryFrom<String> for Tag {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known =
            Feature::from_str(&name).map(Self::Feature).or_else(|_| name.parse().map(Self::Operation));
        known.map_err(|_| {
            format!("`{name}` is no feature or operation{}", suggest(&name, Self::all().map(String::from)))
        })
    }
}

/// How often each tag occurs. The counts let an edit be seen to remove one occurrence of two.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tags(BTreeMap<Tag, usize>);

impl Tags {
    pub fn add(&mut self, tag: impl Into<Tag>) {
        *self.0.entry(tag.into()).or_default() += 1;
    }

    pub fn add_if(&mut self, present: bool, feature: Feature) {
        if present {
            self.add(feature);
        }
    }

    pub fn extend(&mut self, other: &Self) {
        for (tag, count) in &other.0 {
            *self.0.entry(*tag).or_default() += count;
        }
    }

    pub fn count(&self, tag: impl Into<Tag>) -> usize {
        self.0.get(&tag.into()).copied().unwrap_or(0)
    }

    pub fn has(&self, tag: impl Into<Tag>) -> bool {
        self.count(tag) > 0
    }

    pub fn has_all(&self, tags: &[Tag]) -> bool {
        tags.iter().all(|tag| self.has(*tag))
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = Tag> + '_ {
        self.0.keys().copied()
    }
}
