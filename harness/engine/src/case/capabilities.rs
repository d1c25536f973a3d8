//! What a backend lets cases contain, and what it promises of them.

use std::collections::{BTreeMap, BTreeSet};

use offcheck_protocol::{AddressReuse, Clause, Declaration, Feature, Invariant, Offered, Operation};
use strum::VariantArray;

use super::tags::{Tag, Tags};
use crate::support::suggest::suggest;

/// The accelerators that a case may use. The feature `many-devices` takes a machine with all of them.
pub(crate) const MOST_ACCELERATORS: u8 = 4;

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
    /// The shapes of case that the backend would decline, and those with a step that it does not promise.
    pub(crate) declines: Vec<Vec<Tag>>,
    pub(crate) seldom: Vec<Vec<Tag>>,
    /// Whether a stored case may have options that were not declared.
    any_option: bool,
    /// Whether it accepts `many-devices`, even if its machine is too small for that.
    wants_many: bool,
}

impl Capabilities {
    /// Every operation and feature, on a machine with so many accelerators.
    pub fn everything(accelerators: u8) -> Self {
        let stances = Clause::VARIANTS.iter().map(|clause| (*clause, Stance::Claimed)).collect();
        Self::within_machine(Tag::all().collect(), stances, accelerators, true)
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
        let mut declared = Self::within_machine(allowed, stances, declaration.accelerators, false);
        declared.options.clone_from(&declaration.options);
        let shapes = |shapes: &[Vec<String>]| -> Result<Vec<Vec<Tag>>, String> {
            let shape = |words: &Vec<String>| words.iter().cloned().map(Tag::try_from).collect();
            shapes.iter().filter(|words| !words.is_empty()).map(shape).collect()
        };
        (declared.declines, declared.seldom) = (shapes(&declaration.declines)?, shapes(&declaration.seldom)?);
        declared.allowed.extend(declared.option_tags(false));
        Ok(declared)
    }

    /// The tags of the declared options, or of only those that cases are generated with.
    pub(crate) fn option_tags(&self, generated: bool) -> Vec<Tag> {
        let options = self.options.iter().filter(|option| !(generated && option.stored_only));
        options.flat_map(|it| it.values.iter().flat_map(|value| Tag::of_option(&it.name, value))).collect()
    }

    fn within_machine(
        mut allowed: BTreeSet<Tag>,
        stances: BTreeMap<Clause, Stance>,
        accelerators: u8,
        any_option: bool,
    ) -> Self {
        use Feature::*;
        let needs: [(u8, &[Feature]); 3] = [
            (1, &[Accelerator, StartOnDevice, OutOfMemory, AddressReuse, Scattered, PartElsewhere]),
            (2, &[SeveralDevices, DeviceGap]),
            (MOST_ACCELERATORS, &[ManyDevices]),
        ];
        let wants_many = allowed.contains(&ManyDevices.into());
        for feature in needs.iter().filter(|(least, _)| accelerators < *least).flat_map(|(_, all)| *all) {
            allowed.remove(&(*feature).into());
        }
        let (options, declines, seldom) = Default::default();
        let mut within =
            Self { allowed, stances, accelerators, options, declines, seldom, any_option, wants_many };
        if !within.allows(Ranks) {
            within.allowed.retain(|tag| !matches!(tag, Tag::Feature(feature) if feature.is_of_ranks()));
        }
        within
    }

    pub(crate) fn with_every_opt_in(&self) -> Self {
        let features = Feature::VARIANTS.iter().filter(|it| it.is_opt_in()).map(|it| Tag::from(*it));
        // These operations come with their features, as two more simulated devices do with `many-devices`.
        let preparing = [Operation::MoveModule, Operation::BindView, Operation::Retrace, Operation::SetCalls]
            .map(Tag::from);
        let accelerators = if self.accelerators == 2 { MOST_ACCELERATORS } else { self.accelerators };
        let allowed = self.allowed.iter().copied().chain(features).chain(preparing).collect();
        let widened = Self::within_machine(allowed, self.stances.clone(), accelerators, self.any_option);
        Self { options: self.options.clone(), ..widened }
    }

    /// Takes back what was claimed of an invariant that cannot be judged here.
    pub(crate) fn waive(&mut self, invariant: Invariant) {
        self.stances.retain(|clause, _| clause.invariant() != invariant);
    }

    pub(crate) fn forbid(&mut self, tag: Tag) {
        self.allowed.remove(&tag);
    }

    pub(crate) fn allows(&self, tag: impl Into<Tag>) -> bool {
        let tag = tag.into();
        matches!(tag, Tag::Trait(_))
            || self.allowed.contains(&tag)
            || (self.any_option && matches!(tag, Tag::Option(_)))
    }

    /// For the cases of real models. Real allocators do hand a freed address out again.
    pub(crate) fn reuse(&self) -> AddressReuse {
        if self.allows(Feature::AddressReuse) { AddressReuse::Immediate } else { AddressReuse::Never }
    }

    /// The first of these tags that cases may not have.
    pub(crate) fn objection(&self, tags: &Tags) -> Option<Tag> {
        let avoidable = |tag: &Tag| matches!(tag, Tag::Feature(feature) if feature.is_avoidable());
        // The options of a real model depend on the model, so they are checked once that is built.
        let has_operations = tags.iter().any(|tag| matches!(tag, Tag::Operation(_)));
        let is_checked = |tag: &Tag| has_operations || !matches!(tag, Tag::Option(_));
        tags.iter().find(|tag| !self.allows(*tag) && !avoidable(tag) && is_checked(tag))
    }

    /// Whether a generated case may have all of these tags.
    pub(crate) fn invites(&self, tags: &Tags) -> bool {
        tags.iter().all(|tag| self.allows(tag))
    }

    /// Why a backend cannot run a case.
    pub(crate) fn obstacle(&self, tags: &Tags) -> Option<String> {
        let everywhere = Self::everything(self.accelerators);
        Some(match self.objection(tags)? {
            tag if !everywhere.allows(tag) && (self.wants_many || tag != Feature::ManyDevices.into()) => {
                format!("it needs more accelerators than there are, for `{tag}`: try --devices sim")
            }
            Tag::Feature(Feature::Ranks) => "the backend does not run in several processes here".into(),
            Tag::Operation(operation) => format!("the backend does not offer `{operation}`"),
            Tag::Feature(feature) => format!("the backend does not accept `{feature}`"),
            option => {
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
