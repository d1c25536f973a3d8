use offcheck_protocol::{Target, real::Layout};
use rstest::rstest;

use super::*;

fn summary(name: &str) -> Summary {
    Summary { name: name.into(), dtype: "float32".into(), shape: vec![2], digest: Some(name[..1].into()) }
}

/// A twin whose `a` and `a2` are tied, and a correct library that has put `b` on disk.
fn sides(step: &str) -> (RealCase, Vec<Seen>, Vec<Seen>) {
    let slot = |name: &str| Slot {
        tensor: summary(name),
        parameter: true,
        device: Some(Device::Cpu),
        stored: false,
        tie: name[..1].into(),
        class: Some("Parameter".into()),
        scales: Some("scales".into()),
    };
    let names = ["a", "a2", "b.w"];
    let plain = Seen {
        output: names.map(summary).into(),
        slots: Some(names.map(slot).into()),
        live: Some(8),
        ..Seen::default()
    };
    let mut offloaded = plain.clone();
    offloaded.slots.as_mut().unwrap()[2] = Slot { device: None, stored: true, ..slot("b.w") };
    let map = [(String::new(), Target::CPU), ("b".into(), Target::Disk)].into();
    let layout = Layout { map: Some(map), ..Layout::default() };
    let after = if step == "remove" { plain.clone() } else { offloaded.clone() };
    (
        RealCase { layout, steps: vec![step.into()], ..RealCase::default() },
        vec![plain.clone(), plain],
        vec![offloaded, after],
    )
}

fn broken(step: &str, flaw: fn(&mut Seen)) -> Vec<Clause> {
    let (case, twin, mut offloaded) = sides(step);
    flaw(&mut offloaded[1]);
    let verdicts = Sides { case: &case, twin: &twin, offloaded: &offloaded }.judge();
    verdicts.into_iter().filter_map(|(clause, mismatch)| mismatch.map(|_| clause)).collect()
}

fn slot(seen: &mut Seen, index: usize) -> &mut Slot {
    &mut seen.slots.as_mut().unwrap()[index]
}

fn raise(seen: &mut Seen) {
    seen.status = Status::Raised { error: "E".into(), message: String::new(), origin: None, refusal: None };
}

#[rstest]
#[case("forward", raise, Clause::ValidNoError)]
#[case("forward", |it: &mut Seen| it.output[2].digest = Some("other".into()), Clause::OutputValues)]
#[case("generate", |it: &mut Seen| it.output[0].digest = None, Clause::OutputValues)]
#[case("decode", |it: &mut Seen| it.output[0].dtype = "float16".into(), Clause::OutputDtype)]
#[case("forward", |it: &mut Seen| it.class = "tuple".into(), Clause::OutputContainers)]
#[case("forward", |it: &mut Seen| it.output.truncate(2), Clause::OutputContainers)]
#[case("forward", |it: &mut Seen| it.slots.as_mut().unwrap().truncate(2), Clause::StateNames)]
#[case("forward", |it: &mut Seen| slot(it, 2).tensor.shape = vec![3], Clause::StateMetadata)]
#[case("forward", |it: &mut Seen| slot(it, 1).tie = "a2".into(), Clause::TiesStorage)]
#[case("forward", |it: &mut Seen| slot(it, 2).device = Some(Device::Cpu), Clause::MetaParameters)]
#[case("forward", |it: &mut Seen| slot(it, 0).device = None, Clause::PlacementParameters)]
#[case("forward", |it: &mut Seen| it.live = Some(9), Clause::MemoryLeak)]
#[case("save", |it: &mut Seen| it.output.truncate(2), Clause::TripSaved)]
#[case("save", |it: &mut Seen| it.output.push(summary("c")), Clause::TripSaved)]
#[case("save-pretrained", |it: &mut Seen| it.output[1].digest = Some("other".into()), Clause::TripSaved)]
#[case("read-state", |it: &mut Seen| drop(it.output.remove(1)), Clause::TripState)]
#[case("remove", |it: &mut Seen| slot(it, 2).tensor.digest = Some("other".into()), Clause::RemovalPlain)]
#[case("remove", |it: &mut Seen| slot(it, 1).tie = "a2".into(), Clause::RemovalTies)]
#[case("forward", |it: &mut Seen| slot(it, 0).class = Some("Tensor".into()), Clause::StateMetadata)]
#[case("forward", |it: &mut Seen| slot(it, 0).scales = Some("other".into()), Clause::StateValues)]
#[case("remove", |it: &mut Seen| slot(it, 2).scales = None, Clause::RemovalPlain)]
fn each_flaw_breaks_its_own_clause_and_no_other(
    #[case] step: &str,
    #[case] flaw: fn(&mut Seen),
    #[case] clause: Clause,
) {
    assert_eq!(broken(step, |_| ()), []);
    assert_eq!(broken(step, flaw), [clause]);
}

#[test]
fn after_an_edit_the_values_that_can_be_read_are_compared() {
    assert_eq!(
        broken("surgery", |it| slot(it, 2).tensor.digest = Some("other".into())),
        [Clause::StateValues]
    );
    assert_eq!(broken("surgery", |it| slot(it, 2).tensor.digest = None), []);
}

#[test]
fn a_placeholder_may_be_of_any_class_and_have_no_scales() {
    assert_eq!(
        broken("forward", |it| (slot(it, 2).class, slot(it, 2).scales) = (Some("Tensor".into()), None)),
        []
    );
}

#[test]
fn a_write_to_the_checkpoint_is_a_breach_unless_the_twin_writes_too() {
    assert_eq!(broken("forward", |it| it.written = Some(Vec::new())), []);
    assert_eq!(broken("forward", |it| it.written = Some(vec!["a".into()])), [Clause::TripUntouched]);
    let written = Seen { written: Some(vec!["a".into()]), ..Seen::default() };
    assert_eq!(untouched(&written, &written), None);
}

#[test]
fn a_checkpoint_needs_one_name_of_a_tie() {
    assert_eq!(broken("save", |it| drop(it.output.remove(0))), []);
    assert_eq!(broken("save", |it| drop(it.output.drain(..2))), [Clause::TripSaved]);
}

#[test]
fn after_an_edit_only_a_tensor_that_it_has_touched_may_have_a_new_place() {
    let load = |it: &mut Seen| (slot(it, 2).device, slot(it, 2).stored) = (Some(Device::Cpu), false);
    assert_eq!(broken("surgery", load), [Clause::MetaParameters, Clause::PlacementParameters]);
    assert_eq!(broken("surgery", |it| slot(it, 1).tie = "a2".into()), [Clause::TiesStorage]);
    let (case, mut twin, mut offloaded) = sides("surgery");
    load(&mut offloaded[1]);
    [&mut twin[1], &mut offloaded[1]]
        .into_iter()
        .for_each(|it| slot(it, 2).tensor.digest = Some("edited".into()));
    let verdicts = Sides { case: &case, twin: &twin, offloaded: &offloaded }.judge();
    assert!(verdicts.iter().all(|(_, mismatch)| mismatch.is_none()), "{verdicts:?}");
}

#[test]
fn a_tie_that_is_not_resident_is_not_put_to_the_test() {
    let (case, twin, mut offloaded) = sides("forward");
    slot(&mut offloaded[1], 1).device = None;
    let verdicts = Sides { case: &case, twin: &twin, offloaded: &offloaded }.judge();
    assert!(verdicts.iter().all(|(clause, _)| *clause != Clause::TiesStorage));
}

#[test]
fn a_library_that_leaves_everything_in_place_has_offloaded_nothing() {
    let (case, twin, offloaded) = sides("forward");
    assert!(Sides { case: &case, twin: &twin, offloaded: &offloaded }.offloaded_something());
    assert!(!Sides { case: &case, twin: &twin, offloaded: &twin }.offloaded_something());
}
