//! Outside open scopes, every offloaded tensor is a meta placeholder.

use offcheck_protocol::Clause;

use super::{Moment, Verdicts};

pub fn judge(moment: &Moment<'_>, verdicts: &mut Verdicts) {
    moment.drift.meta.parameters.report(Clause::MetaParameters, verdicts);
    moment.drift.meta.buffers.report(Clause::MetaBuffers, verdicts);
}
