//! Edits that take out all of one kind at once. Most of a generated case plays no part in its failure, and each
//! thing would otherwise cost a run of its own.

use offcheck_protocol::{AddressReuse, Container, DType, Device};

use super::{Edit, edit, tree};
use crate::case::Case;

const SWEEPS: [fn(&mut Case); 5] = [
    |case| case.steps.iter_mut().for_each(|step| step.options.clear()),
    |case| {
        for spec in &mut case.modules {
            (spec.calls, spec.residual, spec.keyword, spec.reentrant) = (None, false, false, false);
            (spec.io, spec.reads) = (Container::Tensor, Vec::new());
        }
        (case.dtype, case.device, case.reuse) = (DType::F32, Device::Cpu, AddressReuse::Never);
        case.shared_folder = false;
    },
    |case| case.ties.clear(),
    |case| tree::remove(case, &Vec::from_iter(case.tensors.iter().map(|spec| spec.path.clone()))),
    |case| tree::rename(case).iter().rev().for_each(|rename| rename(case)),
];

pub fn all(case: &Case) -> Vec<Edit> {
    let last = case.steps.len().saturating_sub(1);
    let between = edit(move |case| drop(case.steps.drain(last.min(1)..last)));
    [between].into_iter().chain(SWEEPS.map(edit)).collect()
}
