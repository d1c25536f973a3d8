use offcheck_reference::{ErrorKind, Model, Role, Weight};
use rstest::rstest;
use tch::{Device, Kind, Tensor};

use crate::fixture::*;

#[rstest]
fn a_commit_reaches_every_alias_and_rolls_back(
    #[values(Setup::Plain, Setup::Memory, Setup::Disk, Setup::Ancestor, Setup::SplitTie)] setup: Setup,
) {
    let Fixture { model, folder } = &mut Fixture::new(setup);
    let before = picture(model);
    let (mut transaction, mut value) = model.checkout("a.weight").unwrap();
    value += 3;
    model.rollback(&mut transaction).unwrap();
    assert_eq!(picture(model), before);

    model.commit(&mut transaction, &value).unwrap();
    value += 100;
    assert_eq!((read(model, "a.weight"), read(model, "c.weight"), output(model)), (5.0, 5.0, 75.0));
    assert_store_is_current(model, folder.path());

    for _ in 0..2 {
        model.rollback(&mut transaction).unwrap();
        assert_eq!(picture(model), before);
    }
    assert_store_is_current(model, folder.path());
}

#[test]
fn a_commit_casts_floats_and_refuses_other_results() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    let (mut transaction, _) = model.checkout("a.weight").unwrap();
    let mut commit = |result| model.commit(&mut transaction, &result);
    refused!(commit(Tensor::from_slice(&[1f32, 2.0])), ErrorKind::WrongShape { .. }, "a.weight");
    refused!(commit(Tensor::from_slice(&[1i64])), ErrorKind::NotFloat(Kind::Int64), "a.weight");
    commit(Tensor::from_slice(&[4f64])).unwrap();
    assert_eq!(model.tensor("c.weight").unwrap().read().unwrap().kind(), Kind::Float);
    assert_eq!(read(model, "c.weight"), 4.0);
}

#[test]
fn packed_and_integer_parameters_cannot_be_checked_out() {
    let module = scale(weight(1.0).packed(true)).parameter("codes", Weight::new(Tensor::from_slice(&[1i8])));
    let model = Model::new(module.tensor("mean", Role::Buffer, Some(weight(1.0))), Device::Cpu).unwrap();
    refused!(model.checkout("weight"), ErrorKind::Packed, "weight");
    refused!(model.checkout("codes"), ErrorKind::Packed, "codes");
    refused!(model.checkout("mean"), ErrorKind::Usage(_), "mean");
}

#[test]
fn a_replacement_ends_only_the_transactions_on_that_name() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    let [(mut through_a, _), (mut through_c, _)] =
        ["a.weight", "c.weight"].map(|name| model.checkout(name).unwrap());
    model.replace_tensor("a.weight", weight(8.0)).unwrap();
    refused!(model.commit(&mut through_a, &number(4.0)), ErrorKind::Replaced, "a.weight");
    model.commit(&mut through_c, &number(5.0)).unwrap();
    assert_eq!((read(model, "a.weight"), read(model, "c.weight")), (8.0, 5.0));
    model.set_none("c.weight").unwrap();
    refused!(model.rollback(&mut through_c), ErrorKind::Replaced, "c.weight");
}

#[test]
fn the_last_commit_wins_and_supersedes_the_first() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Memory);
    let [(mut first, _), (mut second, _)] =
        ["a.weight", "c.weight"].map(|name| model.checkout(name).unwrap());
    model.commit(&mut first, &number(4.0)).unwrap();
    model.commit(&mut second, &number(5.0)).unwrap();
    refused!(model.rollback(&mut first), ErrorKind::Superseded, "a.weight");
    model.rollback(&mut second).unwrap();
    assert_eq!(read(model, "a.weight"), 4.0);
    refused!(model.rollback(&mut first), ErrorKind::Superseded, "a.weight");
}

#[test]
fn a_protected_store_refuses_writes_through_a_resident_alias_too() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::SplitTie);
    let (mut transaction, _) = model.checkout("a.weight").unwrap();
    model.commit(&mut transaction, &number(5.0)).unwrap();
    model.validate().unwrap();
    model.protect();
    refused!(model.commit(&mut transaction, &number(4.0)), ErrorKind::ReadOnly, "a.weight");
    refused!(model.rollback(&mut transaction), ErrorKind::ReadOnly, "a.weight");
    refused!(model.update("c.weight", &number(4.0)), ErrorKind::ReadOnly, "c.weight");
    refused!(model.delete_tensor("c.weight"), ErrorKind::ReadOnly, "c.weight");
    refused!(model.deep_copy().unwrap().validate(), ErrorKind::ReadOnly, "a.weight");
    assert_eq!(output(model), 75.0);
    model.remove_offload().unwrap();
    model.rollback(&mut transaction).unwrap();
    assert_eq!(output(model), OUTPUT);
}

#[rstest]
fn whatever_needs_a_lost_value_is_refused(#[values(Setup::Memory, Setup::Disk)] setup: Setup) {
    let (Fixture { model, folder }, lost) = (&mut Fixture::new(setup), "block.b.weight");
    let (mut transaction, value) = model.checkout(lost).unwrap();
    model.discard(lost).unwrap();
    let before = (picture(model), entries(folder.path()));
    refused!(model.checkout(lost), ErrorKind::NoBacking, lost);
    refused!(model.commit(&mut transaction, &value), ErrorKind::NoBacking, lost);
    refused!(model.validate(), ErrorKind::NoBacking, lost);
    refused!(model.remove_offload(), ErrorKind::NoBacking, lost);
    refused!(model.state(), ErrorKind::NoBacking, lost);
    refused!(model.save(folder.path(), Some(1)), ErrorKind::NoBacking, lost);
    assert_eq!((picture(model), entries(folder.path())), before);
}
