//! What a case with several processes may have. Every rank takes every step, and must then have the same model.

use offcheck_protocol::{Action, AddressReuse, DType, Device, Feature, Tree};

use super::{Expectation, Invalid, Located, Place, StepPlan, Valid, World, ensure};
use crate::case::{Case, Op, Placeholders, Step};

pub fn check_case(case: &Case) -> Located<()> {
    let problem = match case.ranks {
        None if case.placeholders.is_some() => ("placeholders", "`placeholders` needs `ranks = 2` or more"),
        None if case.sliced => ("sliced", "`sliced` needs `ranks = 2` or more"),
        Some(_) if case.reuse != AddressReuse::Never => ("reuse", "a case with `ranks` has no `reuse`"),
        Some(_) if case.sliced && case.device != Device::Cpu => {
            ("sliced", "a sliced model is built on the CPU")
        }
        _ => return Ok(()),
    };
    Err((Place(problem.0, 0), Invalid(problem.1.into())))
}

impl World<'_> {
    pub(super) fn check_ranks(&self, step: &Step, plan: &mut StepPlan) -> Valid<()> {
        let ranks = self.case.processes();
        ensure!(ranks > 1 || step.late.is_none(), "`late` needs `ranks = 2` or more");
        if ranks == 1 {
            return Ok(());
        }
        ensure!(step.late.is_none_or(|late| late < ranks), "`late` is a rank, from 0 to {}", ranks - 1);
        ensure!(
            step.fault.is_none() && plan.expectation == Expectation::Accept && plan.model == 0,
            "a case with `ranks` has one model, no fault, and no step that is to be refused"
        );
        let places_all = matches!(&step.op, Op::Dispatch { .. })
            || matches!(&step.op, Op::Offload { module, .. } if module.is_empty());
        ensure!(
            !self.has_placeholders() || places_all,
            "with `placeholders`, the first step is a `dispatch`, or an `offload` of the whole model"
        );
        plan.tags.add_if(step.late.is_some(), Feature::LateRank);
        Ok(())
    }

    /// Whether only the first rank has values so far.
    pub fn has_placeholders(&self) -> bool {
        self.clock == 0 && self.case.placeholders.is_some()
    }

    /// What a rank builds before the first step.
    pub fn first_build(&self, rank: usize) -> Action {
        let net = &self.nets[0];
        let mut tree: Tree = net.to_wire(net.root, false);
        for tensor in tree.tensors.iter_mut().filter(|_| rank > 0 && self.has_placeholders()) {
            let value = &mut tensor.value;
            (tensor.meta, value.bytes) = (true, Default::default());
            if self.case.placeholders == Some(Placeholders::OtherDtype) && value.dtype.is_float() {
                value.dtype = if value.dtype == DType::F32 { DType::Bf16 } else { DType::F32 };
            }
        }
        Action::Build { tree, device: self.case.device }
    }
}
