//! What a backend lets cases contain, and what it promises of them.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{Clause, Declaration, Feature, Operation};
use strum::VariantArray;

use super::tags::{Tag, Tags};
use crate::support::suggest::suggest;

/// What a backend says of a clause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stance {
    Claimed,
    Advisory,
    NotClaimed,
}

/// What cases may contain, and what is promised of them.
#[derive(Clone, Debug)]
pub struct Capabilities {
    allowed: BTreeSet<Tag>,
    stances: BTreeMap<Clause, Stance>,
    pub(crate) accelerators: u8,
}

impl Capabilities {
    /// Every operation and feature, on a machine with so many accelerators.
    pub fn everything(accelerators: u8) -> Self {
        let stances = Clause::VARIANTS.iter().map(|clause| (*clause, Stance::Claimed)).collect();
        Self { allowed: Tag::all().collect(), stances, accelerators }.within_machine()
    }

    /// What a backend declared, or what is wrong with its declaration.
    pub fn declared(declaration: &Declaration) -> Result<Self, String> {
        let features = Feature::VARIANTS.iter().copied().filter(|feature| {
            (!feature.is_opt_in() || declaration.accepts.contains(feature))
                && !declaration.rejects.contains(feature)
        });
        let operations = declaration.operations.iter().copied().chain([Operation::Build]);
        let allowed = features.map(Tag::from).chain(operations.map(Tag::from)).collect();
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

    pub(crate) fn forbid(&mut self, tag: Tag) {
        self.allowed.remove(&tag);
    }

    pub(crate) fn allows(&self, tag: impl Into<Tag>) -> bool {
        self.allowed.contains(&tag.into())
    }

    /// The first of these tags that cases may not have.
    pub(crate) fn objection(&self, tags: &Tags) -> Option<Tag> {
        let avoidable = |tag: &Tag| matches!(tag, Tag::Feature(feature) if feature.is_avoidable());
        tags.iter().find(|tag| !self.allows(*tag) && !avoidable(tag))
    }

    /// Whether a generated case may have all of these tags.
    pub(crate) fn invites(&self, tags: &Tags) -> bool {
        tags.iter().all(|tag| self.allows(tag))
    }

    /// Why a backend cannot run a case.
    pub(crate) fn obstacle(&self, tags: &Tags) -> Option<String> {
        let everywhere = Self::everything(self.accelerators);
        Some(match self.objection(tags)? {
            tag if !everywhere.allows(tag) => {
                format!("it needs more accelerators than there are, for `{tag}`: try --devices sim")
            }
            Tag::Operation(operation) => format!("the backend does not offer `{operation}`"),
            Tag::Feature(feature) => format!("the backend does not accept `{feature}`"),
        })
    }

    pub(crate) fn advisories(&self) -> impl Iterator<Item = Clause> {
        self.stances.iter().filter(|(_, stance)| **stance == Stance::Advisory).map(|(clause, _)| *clause)
    }

    pub(crate) fn stance(&self, clause: Clause) -> Stance {
        self.stances.get(&clause).copied().unwrap_or(Stance::NotClaimed)
    }
}
