//! Tags: the features, operations and options that a case contains.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use offcheck_protocol::{Feature, Operation, Property, Setting};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::support::suggest::suggest;

const OPTION: &str = "option:";

/// A feature, an operation or an option of a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Tag {
    Feature(Feature),
    Operation(Operation),
    /// `name`, or `name=value`.
    Option(Spelling),
    /// A word that describes a generated model's case.
    Trait(Spelling),
}

/// Text that is kept once for the whole process, so that a tag can be copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spelling(&'static str);

impl Spelling {
    fn of(text: &str) -> Self {
        static KEPT: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let mut kept = KEPT.lock();
        let text = kept.get(text).copied().unwrap_or_else(|| text.to_owned().leak());
        kept.insert(text);
        Self(text)
    }
}

impl Tag {
    fn option(text: &str) -> Self {
        Self::Option(Spelling::of(text))
    }

    pub fn of_trait(word: &str) -> Self {
        Self::Trait(Spelling::of(word))
    }

    /// A bug may need an option at all, or one value of it. A switch that is on has only its name.
    pub fn of_option(name: &str, value: &Setting) -> impl Iterator<Item = Self> + use<> {
        let valued = match value {
            Setting::Flag(true) => None,
            Setting::Flag(false) => Some(format!("{name}=false")),
            Setting::Number(number) => Some(format!("{name}={number}")),
            Setting::Text(text) => Some(format!("{name}={text}")),
        };
        [Self::option(name)].into_iter().chain(valued.as_deref().map(Self::option))
    }

    /// The same for an option of a real model, which is `NAME` or `NAME=VALUE`.
    pub fn of_word(word: &str) -> impl Iterator<Item = Self> + use<> {
        word.split_once('=').map(|(name, _)| Self::option(name)).into_iter().chain([Self::option(word)])
    }

    /// The `NAME` or `NAME=VALUE` of an option.
    pub fn as_option(self) -> Option<&'static str> {
        if let Self::Option(Spelling(text)) = self { Some(text) } else { None }
    }

    /// Whether a small case would only have this if its bug needed it. Nearly any has one or
    /// another of the rest, whatever its bug.
    pub fn is_unusual(self) -> bool {
        match self {
            Self::Feature(feature) => !feature.is_usual(),
            Self::Operation(operation) => !operation.is(Property::Usual),
            Self::Option(_) => true,
            Self::Trait(_) => false,
        }
    }

    /// Options count as features here.
    pub fn is_unusual_feature(self) -> bool {
        !matches!(self, Self::Operation(_)) && self.is_unusual()
    }

    /// Whether it may be what sets a small case apart, if nothing unusual does.
    pub fn is_setting(self) -> bool {
        matches!(self, Self::Trait(_)) || matches!(self, Self::Feature(feature) if feature.is_placement())
    }

    /// Every feature and operation. Options are whatever an adapter declares.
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
            Self::Option(Spelling(text)) => write!(f, "{OPTION}{text}"),
            Self::Trait(Spelling(word)) => word.fmt(f),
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
        if let Some(text) = name.strip_prefix(OPTION) {
            return Ok(Self::option(text));
        }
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

    pub fn remove(&mut self, tag: impl Into<Tag>) {
        self.0.remove(&tag.into());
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
