//! What a case contains, and what a backend lets cases contain.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use offcheck_protocol::{Clause, Declaration, Feature, Operation};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::case::suggest;

/// A feature or an operation of a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Trait {
    Feature(Feature),
    Operation(Operation),
}

impl Trait {
    /// Whether a small case would only have this if its bug needed it. Nearly any has one or
    /// another of the rest, whatever its bug.
    pub fn is_unusual(self) -> bool {
        use {
            Feature::*,
            Operation::{Dispatch, Forward, Offload},
        };
        match self {
            Self::Feature(feature) => {
                !self.is_placement()
                    && !matches!(
                        feature,
                        ExtraTensor
                            | LeafHook
                            | PrefixedStore
                            | BlockKey
                            | LeafKey
                            | SingleFile
                            | OffloadedTie
                            | DiskTie
                            | DeviceTie
                            | MetaTie
                            | OneDevice
                            | AllDisk
                            | Trainable
                    )
            }
            Self::Operation(operation) => !matches!(operation, Dispatch | Offload | Forward),
        }
    }

    /// Whether it says where a model was put, which tells causes apart when nothing unusual does.
    pub fn is_placement(self) -> bool {
        use Feature::*;
        matches!(self, Self::Feature(Accelerator | SeveralDevices | HostOffload | Disk | RootKey))
    }

    fn all() -> impl Iterator<Item = Self> {
        let features = Feature::VARIANTS.iter().copied().map(Self::Feature);
        features.chain(Operation::VARIANTS.iter().copied().map(Self::Operation))
    }
}

impl From<Feature> for Trait {
    fn from(feature: Feature) -> Self {
        Self::Feature(feature)
    }
}

impl From<Operation> for Trait {
    fn from(operation: Operation) -> Self {
        Self::Operation(operation)
    }
}

impl fmt::Display for Trait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Feature(feature) => feature.fmt(f),
            Self::Operation(operation) => operation.fmt(f),
        }
    }
}

impl From<Trait> for String {
    fn from(item: Trait) -> Self {
        item.to_string()
    }
}

impl TryFrom<String> for Trait {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known =
            Feature::from_str(&name).map(Self::Feature).or_else(|_| name.parse().map(Self::Operation));
        known.map_err(|_| {
            format!("`{name}` is no feature or operation{}", suggest(&name, Self::all().map(String::from)))
        })
    }
}

/// How often each trait occurs. The counts let an edit be seen to remove one occurrence of two.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traits(BTreeMap<Trait, usize>);

impl Traits {
    pub fn add(&mut self, item: impl Into<Trait>) {
        *self.0.entry(item.into()).or_default() += 1;
    }

    pub fn add_if(&mut self, present: bool, feature: Feature) {
        if present {
            self.add(feature);
        }
    }

    pub fn extend(&mut self, other: &Self) {
        for (item, count) in &other.0 {
            *self.0.entry(*item).or_default() += count;
        }
    }

    pub fn count(&self, item: impl Into<Trait>) -> usize {
        self.0.get(&item.into()).copied().unwrap_or(0)
    }

    pub fn has(&self, item: impl Into<Trait>) -> bool {
        self.count(item) > 0
    }

    pub fn has_all(&self, items: &[Trait]) -> bool {
        items.iter().all(|item| self.has(*item))
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = Trait> + '_ {
        self.0.keys().copied()
    }
}

/// What a backend says of a clause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stance {
    Claimed,
    Advisory,
    NotClaimed,
}

/// What cases may contain, and what is promised of them.
#[derive(Clone, Debug)]
pub struct Scope {
    allowed: BTreeSet<Trait>,
    stances: BTreeMap<Clause, Stance>,
    pub(crate) accelerators: u8,
}

impl Scope {
    /// Every operation and feature, on a machine with so many accelerators.
    pub fn everything(accelerators: u8) -> Self {
        let stances = Clause::VARIANTS.iter().map(|clause| (*clause, Stance::Claimed)).collect();
        Self { allowed: Trait::all().collect(), stances, accelerators }.within_machine()
    }

    /// What a backend declared, or what is wrong with its declaration.
    pub fn declared(declaration: &Declaration) -> Result<Self, String> {
        let features = Feature::VARIANTS.iter().copied().filter(|feature| {
            (!feature.is_opt_in() || declaration.accepts.contains(feature))
                && !declaration.rejects.contains(feature)
        });
        let operations = declaration.operations.iter().copied().chain([Operation::Build]);
        let allowed = features.map(Trait::from).chain(operations.map(Trait::from)).collect();
        let mut stances = BTreeMap::new();
        for (names, stance) in
            [(&declaration.claims, Stance::Claimed), (&declaration.advisories, Stance::Advisory)]
        {
            for name in names {
                if Clause::named(name).next().is_none() {
                    let known =
                        Clause::VARIANTS.iter().flat_map(|c| [c.to_string(), c.invariant().to_string()]);
                    return Err(format!("`{name}` is no invariant or clause{}", suggest(name, known)));
                }
                stances.extend(Clause::named(name).map(|clause| (clause, stance)));
            }
        }
        Ok(Self { allowed, stances, accelerators: declaration.accelerators }.within_machine())
    }

    fn within_machine(mut self) -> Self {
        use Feature::{Accelerator, AddressReuse, OutOfMemory, SeveralDevices, StartOnDevice};
        let missing: &[Feature] = match self.accelerators {
            0 => &[Accelerator, StartOnDevice, SeveralDevices, OutOfMemory, AddressReuse],
            1 => &[SeveralDevices],
            _ => &[],
        };
        for feature in missing {
            self.forbid((*feature).into());
        }
        self
    }

    pub(crate) fn forbid(&mut self, item: Trait) {
        self.allowed.remove(&item);
    }

    pub(crate) fn allows(&self, item: impl Into<Trait>) -> bool {
        self.allowed.contains(&item.into())
    }

    /// The first of these traits that cases may not have.
    pub(crate) fn objection(&self, traits: &Traits) -> Option<Trait> {
        traits.iter().find(|item| !self.allows(*item))
    }

    pub(crate) fn stance(&self, clause: Clause) -> Stance {
        self.stances.get(&clause).copied().unwrap_or(Stance::NotClaimed)
    }
}
