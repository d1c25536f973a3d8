//! What a library can take credit for.

use offcheck_protocol::{Clause, Invariant, Operation, Property};

/// The most that the library has had to do with the models of a case so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contact {
    None,
    /// It has answered questions about them.
    Asked,
    Changed,
}

impl Contact {
    pub fn of(operation: Operation) -> Self {
        match operation {
            _ if operation.is(Property::Untouched) => Self::None,
            _ if operation.is(Property::OnlyAsks) => Self::Asked,
            _ => Self::Changed,
        }
    }

    /// Whether it counts as an exercise that this clause held. A model that was only asked about
    /// runs and rests as it was built, which shows no more than that asking changed nothing.
    pub fn earns(self, clause: Clause) -> bool {
        match self {
            // A fault that fired put the backend to the test, whatever it had done before.
            _ if clause.invariant() == Invariant::Recovers => true,
            Self::None => false,
            Self::Asked => {
                !clause.is_general()
                    || clause.invariant() == Invariant::SameState
                    || clause == Clause::PlacementAnswers
            }
            Self::Changed => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_that_was_never_placed_earns_nothing_for_its_output_or_placement() {
        let earned = |operation| {
            [Clause::OutputValues, Clause::PlacementParameters, Clause::MapCovers]
                .map(|clause| Contact::of(operation).earns(clause))
        };
        assert_eq!(earned(Operation::Forward), [false; 3]);
        assert_eq!(earned(Operation::Plan), [false, false, true]);
        assert_eq!(earned(Operation::Dispatch), [true; 3]);
    }
}
