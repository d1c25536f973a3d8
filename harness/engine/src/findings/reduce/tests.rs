use std::convert::Infallible;

use offcheck_protocol::{Feature, Operation};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{module_count, reduce, without};
use crate::{
    Case,
    case::{Capabilities, Tag},
    oracle::exact::survey,
    source::generate,
};

fn reduced(case: &Case, needs: &[Tag]) -> Case {
    let fails =
        |case: &Case| Ok::<_, Infallible>(survey(case).expect("only valid cases are tried").has_all(needs));
    reduce(case, &Capabilities::everything(2), fails).unwrap()
}

#[test]
fn a_tangled_case_comes_down_to_what_its_bug_needs() {
    let case: Case = r#"
        format = 1
        dtype = "bf16"
        modules = [
          { path = "", io = "dict", residual = true },
          { path = "layers", kind = "module-list" },
          { path = "layers.0.attn", kind = "conv1d" },
          { path = "layers.1", kind = "sequential" },
          { path = "layers.1.0", kind = "conv1d" },
          { path = "layers.1.1", kind = "embedding" },
          { path = "lm_head", kind = "linear" },
        ]
        tensors = [{ path = "lm_head.scale", role = "buffer", dtype = "int8" }]
        ties = [["layers.0.attn.weight", "layers.1.0.weight"]]
        steps = [
          { op = "forward" },
          { op = "dispatch", map = { layers = "disk", lm_head = 1 }, buffers = true },
          { op = "update", tensor = "lm_head.bias" },
        ]"#
    .parse()
    .unwrap();
    let small = reduced(&case, &[Feature::DiskTie.into()]);
    let layers: Vec<_> =
        small.modules.iter().map(|spec| (spec.kind.to_string(), spec.path.len(), spec.bias)).collect();
    assert_eq!(layers, vec![("linear".to_owned(), 1, false); 2], "{small}");
    assert_eq!((small.tensors.len(), small.ties.len(), small.steps.len()), (0, 1, 1), "{small}");
    assert!(!small.to_string().contains("bf16"));
}

#[test]
fn an_error_from_the_test_ends_the_reduction() {
    let case: Case = "format = 1\nmodules = [{ path = 'a', kind = 'linear' }]".parse().unwrap();
    assert_eq!(reduce(&case, &Capabilities::everything(2), |_| Err("stop")), Err("stop"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_result_is_small_and_a_fixed_point(case in generate::cases(&Capabilities::everything(2))) {
        let operations: Vec<_> = survey(&case).unwrap().iter().filter(|item| matches!(item, Tag::Operation(_))).collect();
        let needs = &operations[operations.len().saturating_sub(1)..];
        let small = reduced(&case, needs);
        prop_assert!(module_count(&small) <= 3 && small.steps.len() <= 3, "{}", small);
        prop_assert_eq!(reduced(&small, needs), small);
    }

    #[test]
    fn any_tag_can_be_taken_out(case in generate::cases(&Capabilities::everything(2)), which: prop::sample::Index) {
        let tags: Vec<_> = survey(&case).unwrap().iter().collect();
        let unwanted = *which.get(&tags);
        let rest = without(&case, unwanted, &Capabilities::everything(2));
        prop_assert!(rest.is_some_and(|rest| !survey(&rest).unwrap().has(unwanted)), "{} in\n{}", unwanted, case);
    }
}

#[test]
fn taking_a_feature_out_leaves_the_rest() {
    let case: Case = r#"
        format = 1
        modules = [{ path = "a", kind = "linear" }, { path = "b", kind = "linear" }]
        tensors = [{ path = "a.twin" }]
        ties = [["a.bias", "a.twin"], ["a.weight", "b.weight"]]
        steps = [{ op = "dispatch", map = { "" = "disk" } }, { op = "forward" }]"#
        .parse()
        .unwrap();
    for unwanted in [Feature::SameModuleTie, Feature::RootKey] {
        let rest = survey(&without(&case, unwanted.into(), &Capabilities::everything(2)).unwrap()).unwrap();
        assert!(
            !rest.has(unwanted) && rest.has(Feature::DiskTie) && rest.has(Operation::Forward),
            "{unwanted}"
        );
    }
}

#[test]
fn taking_a_feature_out_brings_no_other_oddity_in() {
    let case: Case = r#"
        format = 1
        modules = [{ path = "a.b", kind = "linear", bias = false }]
        steps = [{ op = "offload", to = "cpu", preload = ["Block"] }, { op = "read-state" }]"#
        .parse()
        .unwrap();
    let before = survey(&case).unwrap();
    let rest = without(&case, Feature::AncestorHook.into(), &Capabilities::everything(2)).unwrap();
    let rest = survey(&rest).unwrap();
    assert!(rest.has(Operation::ReadState));
    assert_eq!(rest.iter().find(|tag| tag.is_unusual() && !before.has(*tag)), None);
}

/// A need would otherwise be laid at a feature that only went along with another.
#[rstest::rstest]
#[case::a_name(Feature::OverlappingNames, &[Feature::RootTensor, Feature::Buffer])]
#[case::a_role(Feature::Buffer, &[Feature::RootTensor, Feature::OverlappingNames])]
#[case::an_owner(Feature::RootTensor, &[Feature::Buffer])]
fn one_feature_of_a_tensor_goes_without_the_others(#[case] unwanted: Feature, #[case] kept: &[Feature]) {
    let case: Case = r#"
        format = 1
        modules = [{ path = "a", kind = "linear", bias = false }]
        tensors = [{ path = "scale", role = "buffer" }]
        steps = [{ op = "offload", to = "cpu" }, { op = "forward" }]"#
        .parse()
        .unwrap();
    let rest = survey(&without(&case, unwanted.into(), &Capabilities::everything(2)).unwrap()).unwrap();
    assert!(!rest.has(unwanted) && kept.iter().all(|it| rest.has(*it)), "{rest:?}");
}

#[rstest::rstest]
#[case::a_tie_on_the_root(&[Feature::BufferTie], &["buffer", "tie", "buffer-tie"])]
#[case::a_root_that_is_a_layer(&[Feature::RootTensor], &["root-tensor"])]
fn nothing_unusual_stays_for_want_of_another_owner(#[case] needs: &[Feature], #[case] left: &[&str]) {
    let case: Case = r#"
        format = 1
        modules = [{ path = "", kind = "linear" }]
        tensors = [{ path = "0", role = "buffer" }, { path = "1", role = "buffer" }]
        ties = [["0", "1"]]
        steps = [{ op = "dispatch", map = { "" = "disk" } }]"#
        .parse()
        .unwrap();
    let small = reduced(&case, &Vec::from_iter(needs.iter().copied().map(Tag::from)));
    let tags = survey(&small).unwrap();
    assert_eq!(Vec::from_iter(tags.iter().filter(|it| it.is_unusual()).map(String::from)), left, "{small}");
}

#[test]
fn two_tensors_that_need_one_name_get_a_plain_one() {
    let case: Case = r#"
        format = 1
        modules = [{ path = "a", kind = "linear", bias = false }]
        tensors = [{ path = "10", role = "buffer" }, { path = "a.10" }]"#
        .parse()
        .unwrap();
    let small = reduced(&case, &[Feature::ShadowedName.into()]);
    assert!(!survey(&small).unwrap().has(Feature::NumericName), "{small}");
}
