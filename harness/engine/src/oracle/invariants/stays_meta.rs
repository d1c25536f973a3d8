//! Outside open scopes, every offloaded tensor is a meta placeholder.

use offcheck_protocol::Clause;

use super::{StepRecord, Verdicts};

pub fn judge(record: &StepRecord<'_>, verdicts: &mut Verdicts) {
    record.diff.meta.parameters.report(Clause::MetaParameters, verdicts);
    record.diff.meta.buffers.report(Clause::MetaBuffers, verdicts);
}
