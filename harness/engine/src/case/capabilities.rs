//! What a backend lets cases contain, and what it promises of them.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{Clause, Declaration, Feature, Operation, adapter::Offered};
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
    pub(crate) options: Vec<Offered>,
    /// Whether a stored case may have options that were not declared.
    any_option: bool,
}

impl Capabilities {
    /// Every operation and feature, on a machine with so many accelerators.
    pub fn everything(accelerators: u8) -> Self {
        let stances = Clause::VARIANTS.iter().map(|clause| (*clause, Stance::Claimed)).collect();
        Self { allowed: Tag::all().collect(), stances, accelerators, options: Vec::new(), any_option: true }
            .within_machine()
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
        let accelerators = declaration.accelerators;
        Ok(Self { allowed, stances, accelerators, options: Vec::new(), any_option: false }.within_machine())
    }

    pub(crate) fn offer(&mut self, options: Vec<Offered>) {
        self.options = options;
        self.allowed.extend(self.option_tags(false));
    }

    /// The tags of the declared options, or of only those that cases are generated with.
    pub(crate) fn option_tags(&self, generated: bool) -> Vec<Tag> {
        let options = self.options.iter().filter(|option| option.generated || !generated);
        options.flat_map(|it| it.values.iter().flat_map(|value| Tag::of_option(&it.name, value))).collect()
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

    pub(crate) fn with_every_opt_in(&self) -> Self {
        let mut widened = self.clone();
        widened.allowed.extend(Feature::VARIANTS.iter().filter(|it| it.is_opt_in()).map(|it| Tag::from(*it)));
        widened.within_machine()
    }

    pub(crate) fn forbid(&mut self, tag: Tag) {
        self.allowed.remove(&tag);
    }

    pub(crate) fn allows(&self, tag: impl Into<Tag>) -> bool {
        let tag = tag.into();
        self.allowed.contains(&tag) || (self.any_option && matches!(tag, Tag::Option(_)))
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
            option @ Tag::Option(_) => {
                let declared = self.option_tags(false).into_iter().map(String::from);
                format!("the backend does not declare `{option}`{}", suggest(&option.to_string(), declared))
            }
        })
    }

    pub(crate) fn advisories(&self) -> impl Iterator<Item = Clause> {
        self.stances.iter().filter(|(_, stance)| **stance == Stance::Advisory).map(|(clause, _)| *clause)
    }

    pub(crate) fn stance(&self, clause: Clause) -> Stance {
        self.stances.get(&clause).copied().unwrap_or(Stance::NotClaimed)
    }
}
