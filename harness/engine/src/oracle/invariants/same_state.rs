//! Every logical tensor has the expected name, shape, dtype, `requires_grad` and bytes.

use offcheck_protocol::Clause;

use super::{StepRecord, Verdicts};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    let diff = &record.diff;
    diff.names.report(Clause::StateNames, verdicts);
    diff.metadata.report(Clause::StateMetadata, verdicts);
    diff.requires_grad.report(Clause::StateRequiresGrad, verdicts);
    if record.now.values && diff.metadata.made {
        verdicts.check(Clause::StateValues, diff.first_value().or_else(|| diff.loaded.mismatch.clone()));
    }
}
