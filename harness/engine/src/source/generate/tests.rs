use std::collections::BTreeMap;

use offcheck_protocol::{Declaration, Feature, Operation};
use proptest::{prelude::*, sample::subsequence, test_runner::RngSeed};
use strum::VariantArray;

use super::*;
use crate::{case::Op, oracle::exact::survey};

#[test]
fn every_feature_and_operation_is_in_at_least_one_case_in_a_hundred() {
    const CASES: u64 = 5000;
    let (capabilities, mut counts) = (Capabilities::everything(4), BTreeMap::<Tag, u64>::new());
    for index in 0..CASES {
        let tags = survey(&Choices::numbered(1, index).resolve(&capabilities)).unwrap();
        tags.iter().for_each(|tag| *counts.entry(tag).or_default() += 1);
    }
    let all = Feature::VARIANTS
        .iter()
        .copied()
        .map(Tag::from)
        .chain(Operation::VARIANTS.iter().copied().map(Tag::from));
    let rare: Vec<_> = all
        .map(|tag| (tag, counts.get(&tag).copied().unwrap_or(0)))
        .filter(|(_, count)| *count < CASES / 100)
        .collect();
    assert_eq!(rare, []);
}

#[test]
fn small_cases_have_under_two_thirds_of_the_modules_and_two_of_a_kind_more_often() {
    let capabilities = Capabilities::everything(2);
    let measure = |prepare: fn(Choices) -> Choices| {
        let cases: Vec<_> =
            (0..1000).map(|index| prepare(Choices::numbered(1, index)).resolve(&capabilities)).collect();
        let has_pair = |case: &&Case| matches!(&case.tensors[..], [first, second] if first.shape.is_some() && first.shape == second.shape);
        (cases.iter().map(|case| case.modules.len()).sum::<usize>(), cases.iter().filter(has_pair).count())
    };
    let (usual, small) = (measure(|choices| choices), measure(Choices::small));
    assert!(3 * small.0 < 2 * usual.0 && small.1 > usual.1, "{usual:?} and {small:?}");
}

#[test]
fn a_backend_with_one_operation_gets_it_in_every_case() {
    for operation in [Operation::InferMap, Operation::Plan, Operation::Offload, Operation::CheckMap] {
        let mut declaration = Declaration::default();
        declaration.operations = vec![operation];
        let capabilities = Capabilities::declared(&declaration).unwrap();
        let with_it = (0..200)
            .filter(|index| {
                survey(&Choices::numbered(1, *index).resolve(&capabilities)).unwrap().has(operation)
            })
            .count();
        assert!(with_it >= 180, "{operation}: {with_it} of 200");
    }
}

/// Any subset of the operations and features, on any machine.
fn any_capabilities() -> impl Strategy<Value = Capabilities> {
    let (operations, features) = (Operation::VARIANTS, Feature::VARIANTS);
    let parts = (
        subsequence(operations, 1..operations.len()),
        subsequence(features, 0..features.len()),
        subsequence(features, 0..12),
        0..5u8,
    );
    parts.prop_map(|(operations, accepts, rejects, accelerators)| {
        let mut declaration = Declaration::default();
        // Every parameter is one or the other.
        declaration.rejects = rejects.into_iter().filter(|feature| *feature != Feature::Frozen).collect();
        (declaration.operations, declaration.accepts) = (operations, accepts);
        (declaration.accelerators, declaration.claims) = (accelerators, vec!["recovers".to_owned()]);
        Capabilities::declared(&declaration).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn cases_are_valid_and_within_the_capabilities((capabilities, case) in any_capabilities().prop_flat_map(|capabilities| (Just(capabilities.clone()), cases(&capabilities)))) {
        prop_assert!(capabilities.invites(&survey(&case).unwrap()), "{}", case);
    }

    #[test]
    fn small_cases_are_valid_and_within_the_capabilities(capabilities in any_capabilities(), choices in Choices::strategy()) {
        let case = choices.small().resolve(&capabilities);
        prop_assert!(capabilities.invites(&survey(&case).unwrap()), "{}", case);
    }

    #[test]
    fn the_strategies_for_parts_fit_together(
        (mut case, map, layout, sequence) in trees(&Capabilities::everything(2))
            .prop_flat_map(|tree| ties(&tree, &Capabilities::everything(2)))
            .prop_flat_map(|tree| {
                let capabilities = Capabilities::everything(2);
                (Just(tree.clone()), device_maps(&tree, &capabilities), hook_layouts(&tree, &capabilities), step_sequences(&tree, &capabilities))
            })
    ) {
        prop_assert_eq!(exact::build(&case, 0).unwrap().map_faults(&map), []);
        let hooks = |step: &Step| matches!(step.op, Op::Dispatch { .. } | Op::Offload { .. } | Op::AddHook { .. });
        prop_assert!(layout.iter().all(hooks));
        for steps in [layout, sequence] {
            case.steps = steps;
            prop_assert!(survey(&case).is_ok());
        }
    }
}
