//! Every logical tensor has the model's name, shape, dtype, `requires_grad` and bytes.

use offcheck_protocol::Clause;

use super::{Moment, Verdicts};

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    let drift = &moment.drift;
    drift.names.report(Clause::StateNames, verdicts);
    drift.metadata.report(Clause::StateMetadata, verdicts);
    drift.requires_grad.report(Clause::StateRequiresGrad, verdicts);
    if moment.now.values && drift.metadata.made {
        verdicts.check(Clause::StateValues, drift.first_value().or_else(|| drift.loaded.mismatch.clone()));
    }
}
