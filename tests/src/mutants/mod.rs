//! The table of mutants, in one file per subject.

mod checkpoints;
mod faults;
mod maps;
mod memory;
mod placing;
mod refusals;
mod running;
mod shapes;
mod structure;
mod transactions;

use offcheck_protocol::{Clause, Devices, Feature};

use crate::turn::Act;

/// One bug.
pub struct Mutant {
    /// What `offcheck-mutant` calls it.
    pub name: &'static str,
    /// The clause that must catch it. Others may break with it.
    pub clause: Clause,
    /// What it does wrong.
    pub description: &'static str,
    /// The least that it needs to show: the CPU alone, or simulated accelerators.
    pub devices: Devices,
    /// Whether it only edits an observation, because the reference cannot be made to do the deed.
    /// A wrong answer or error is not doctored: that is what the library's user would get.
    pub doctored: bool,
    /// The later opt-in feature without which it does not show. It accepts no other of those.
    pub needs: Option<Feature>,
    pub(crate) act: Act,
}

impl Mutant {
    /// Every mutant.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        let tables = [
            placing::MUTANTS,
            running::MUTANTS,
            transactions::MUTANTS,
            refusals::MUTANTS,
            structure::MUTANTS,
            maps::MUTANTS,
            checkpoints::MUTANTS,
            memory::MUTANTS,
            faults::MUTANTS,
            shapes::MUTANTS,
        ];
        tables.into_iter().flatten()
    }

    /// The mutant of this name.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|mutant| mutant.name == name)
    }

    const fn needing(self, feature: Feature) -> Self {
        Self { needs: Some(feature), ..self }
    }

    const fn doctored(self) -> Self {
        Self { doctored: true, ..self }
    }
}

/// A mutant that shows without accelerators.
const fn cpu(name: &'static str, clause: Clause, description: &'static str, act: Act) -> Mutant {
    Mutant { name, clause, description, devices: Devices::Cpu, doctored: false, needs: None, act }
}

/// A mutant that needs accelerators, or the simulator's memory counters.
const fn sim(name: &'static str, clause: Clause, description: &'static str, act: Act) -> Mutant {
    Mutant { devices: Devices::Sim, ..cpu(name, clause, description, act) }
}
