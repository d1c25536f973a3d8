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
fn small_cases_have_under_half_the_modules_and_two_of_a_kind_more_often() {
    let capabilities = Capabilities::everything(2);
    let measure = |prepare: fn(Choices) -> Choices| {
        let cases: Vec<_> =
            (0..1000).map(|index| prepare(Choices::numbered(1, index)).resolve(&capabilities)).collect();
        let has_pair = |case: &&Case| matches!(&case.tensors[..], [first, second] if first.shape.is_some() && first.shape == second.shape);
        (cases.iter().map(|case| case.modules.len()).sum::<usize>(), cases.iter().filter(has_pair).count())
    };
    let (usual, small) = (measure(|choices| choices), measure(Choices::small));
    assert!(2 * small.0 < usual.0 && small.1 > usual.1, "{usual:?} and {small:?}");
}

#[test]
fn a_backend_with_one_operation_gets_it_in_every_case() {
    for operation in [Operation::InferMap, Operation::Plan, Operation::Offload, Operation::CheckMap] {
        let capabilities =
            Capabilities::declared(&Declaration { operations: vec![operation], ..Declaration::default() })
                .unwrap();
        let with_it = (0..200)
            .filter(|index| {
                survey(&Choices::numbered(1, *index).resolve(&capabilities)).unwrap().has(operation)
            })
            .count();
        assert!(with_it >= 180, "{operation}: {with_it} of 200");
    }
}

/// Users pin a seed in CI, so a backend that declares the same must get the same cases. The digests are
/// those of the release 3193c86, whose last operation is `unwrap` and whose last feature is `kill`.
#[test]
fn a_seed_gives_the_cases_of_the_last_release() {
    use Operation::*;
    let all = &Operation::VARIANTS[..=Unwrap as usize];
    let features = &Feature::VARIANTS[..=Feature::Kill as usize];
    let surgery = [Forward, Dispatch, Checkout, Edit, Commit, Rollback, Update, Load, Save];
    for (operations, accepts, accelerators, expected) in [
        (all, features, 2, 0xa7ac_f761_aa5a_daed),
        (all, &[], 0, 0xd16d_b075_3f28_1386),
        (&[Forward, Offload, Remove], features, 1, 0x93c5_8f53_c3a2_fd06),
        (&surgery, features, 2, 0x0cb3_5981_5d98_e31a),
    ] {
        let (operations, accepts) = (operations.to_vec(), accepts.to_vec());
        let claims = vec!["recovers".to_owned()];
        let declaration = Declaration { operations, accepts, accelerators, claims, ..Declaration::default() };
        let capabilities = Capabilities::declared(&declaration).unwrap();
        let text: String =
            (0..300).map(|index| Choices::numbered(1, index).resolve(&capabilities).to_string()).collect();
        let digest =
            text.bytes().fold(0, |sum: u64, byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        assert_eq!(digest, expected, "{declaration:?}");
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
        // Every parameter is one or the other.
        let rejects = rejects.into_iter().filter(|feature| *feature != Feature::Frozen).collect();
        let claims = vec!["recovers".to_owned()];
        Capabilities::declared(&Declaration {
            operations,
            accepts,
            rejects,
            accelerators,
            claims,
            ..Declaration::default()
        })
        .unwrap()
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
