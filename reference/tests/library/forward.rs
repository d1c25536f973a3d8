use offcheck_reference::{Arg, Args, ErrorKind, Model, Module, Order, Scheme, Scope};
use tch::Device;

use crate::fixture::*;

#[test]
fn hooks_run_in_chain_order_and_outlast_offloading() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    model.add_hook("a", "add", Order::Last, |args| args.map(|x| Ok(x + 1))).unwrap();
    model.add_hook("a", "times", Order::First, |args| args.map(|x| Ok(x * 10))).unwrap();
    assert_eq!(output(model), 11.0 * OUTPUT);
    model.remove_offload().unwrap();
    assert_eq!(output(model), 11.0 * OUTPUT);
    model.remove_hook("a", "times").unwrap();
    assert_eq!(output(model), 2.0 * OUTPUT);
    refused!(model.remove_hook("a", "times"), ErrorKind::NotFound(_), "a");
}

#[test]
fn both_schemes_give_one_output_and_refuse_a_lost_value() {
    for scheme in [Scheme::BeforeForward, Scheme::OnRead] {
        let Fixture { model, .. } = &mut Fixture::new(Setup::Ancestor);
        model.convert(scheme);
        assert_eq!(output(model), OUTPUT);
        model.discard("block.b.weight").unwrap();
        refused!(model.forward(number(1.0)), ErrorKind::NoBacking, "block.b.weight");
    }
}

#[test]
fn an_error_names_the_module_that_raised_it() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    model.add_hook("block.b", "fail", Order::Last, |_| Err(ErrorKind::User("no".into()).into())).unwrap();
    assert_eq!(model.forward(number(1.0)).unwrap_err().to_string(), "`block.b`: no");
}

#[test]
fn arguments_keep_their_containers() {
    let echo = Module::new("Echo").forward(|_, args| Ok(Arg::Dict(args.map(|x| Ok(x + 1))?.keyword)));
    let nested = |x| {
        Arg::Named("Pair".into(), vec![("x".into(), Arg::Tuple(vec![Arg::List(vec![number(x).into()])]))])
    };
    let args = Args { positional: Vec::new(), keyword: vec![("key".into(), nested(1.0))] };
    let output = Model::new(echo, Device::Cpu).unwrap().forward(args).unwrap();
    assert_eq!(format!("{output:?}"), format!("{:?}", Arg::Dict(vec![("key".into(), nested(2.0))])));
}

#[test]
fn a_scope_keeps_its_module_loaded_through_forwards_writes_and_inner_scopes() {
    let Fixture { model, .. } = &mut Fixture::new(Setup::Disk);
    let result = model.scoped(Scope::Load("a"), |model| {
        model.scoped(Scope::Load("c"), |model| {
            assert!(share_storage(model, "a.weight", "c.weight"));
            model.scoped(Scope::Load("a"), |model| model.update("c.weight", &number(5.0)))
        })?;
        assert_eq!(output(model), 75.0);
        assert!(in_slot(model, "c.weight").is_none());
        assert_eq!(in_slot(model, "a.weight").unwrap().double_value(&[0]), 5.0);
        model.delete_tensor("a.missing")
    });
    refused!(result, ErrorKind::NotFound(_), "a.missing");
    assert!(in_slot(model, "a.weight").is_none());
    assert!(model.close_scope().is_err());
}
