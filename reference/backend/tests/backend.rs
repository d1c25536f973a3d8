//! The backend on simulated devices, without the engine: its arithmetic, memory counts and faults.

use std::{
    io::Write,
    process::{Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
};

use offcheck_protocol::{
    Action, AddressReuse, Answer, Backend, Child, Container, DType, Device, Devices, Fault, Invariant, Join,
    Kind, Layout, Module, Outcome, PROTOCOL, Program, Reply, Request, Role, Slot, Snapshot, Status, Tensor,
    Tree, Value,
};
use offcheck_reference_backend::ReferenceBackend;
use strum::VariantArray;
use tempfile::TempDir;

const WEIGHT_BYTES: u64 = 8 * 8 * 4;

/// The simulator's counters are the process's, and `cargo test` runs tests side by side.
fn simulated() -> (MutexGuard<'static, ()>, ReferenceBackend) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (turn, mut backend) =
        (ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner), ReferenceBackend::default());
    assert_eq!(backend.hello(Devices::Sim).unwrap().accelerators, 4);
    backend.begin(AddressReuse::Immediate).unwrap();
    (turn, backend)
}

fn value(shape: &[usize], element: impl Fn(usize) -> f32) -> Value {
    let bytes: Vec<_> = (0..shape.iter().product()).flat_map(|i| element(i).to_le_bytes()).collect();
    Value { dtype: DType::F32, shape: shape.to_vec(), bytes: bytes.into() }
}

fn diagonal(factor: f32) -> Value {
    value(&[8, 8], |i| if i % 9 == 0 { factor } else { 0.0 })
}

fn tensor(value: Value) -> Tensor {
    Tensor { value, requires_grad: true, contiguous: false, packed: false, meta: false }
}

/// A residual block that calls `a`, and then a graph of `b` and `c`. `a` and `c` are tied.
fn tree() -> Tree {
    let slot =
        |name: &str, role, index, folded| Slot { name: name.into(), role, tensor: Some(index), folded };
    let weight = |index| vec![slot("weight", Role::Parameter, index, false)];
    let child = |name: &str, index| Child { name: name.into(), module: Some(index) };
    let module = |id, kind: Kind, slots, children, program| Module {
        id,
        kind,
        class: kind.to_string(),
        slots,
        children,
        program,
    };
    let root = Program { residual: true, io: Container::Dict, keyword: true, ..Program::default() };
    let graph = Program { join: Join::Nested, ..Program::default() };
    let modules = vec![
        module(
            0,
            Kind::Block,
            vec![slot("shift", Role::Buffer, 2, true)],
            vec![child("a", 1), child("g", 2)],
            root,
        ),
        module(
            1,
            Kind::Linear,
            weight(0),
            vec![],
            Program { io: Container::NamedTuple, ..Program::default() },
        ),
        module(2, Kind::Graph, vec![], vec![child("b", 3), child("c", 4)], graph),
        module(3, Kind::Embedding, weight(1), vec![], Program::default()),
        module(4, Kind::Linear, weight(0), vec![], Program::default()),
    ];
    let tensors = [diagonal(2.0), value(&[8, 8], |i| (i / 8) as f32 - 2.0), value(&[4], |_| 1.0)];
    Tree { modules, tensors: tensors.map(tensor).to_vec() }
}

fn build() -> Action {
    Action::Build { tree: tree(), device: Device::Cpu }
}

fn dispatch(entries: &[(&str, &str)], folder: &TempDir) -> Action {
    let map = entries.iter().map(|(key, target)| ((*key).to_owned(), target.parse().unwrap())).collect();
    let layout = Layout { buffers: false, preload: Vec::new(), folder: folder.path().to_owned() };
    Action::Dispatch { map, main: Device::Cuda(0), force: false, layout }
}

fn forward() -> Action {
    Action::Forward { input: value(&[2, 8], |_| 1.0), device: Device::Cpu }
}

fn done(backend: &mut ReferenceBackend, action: &Action) -> Outcome {
    let outcome = backend.act(0, action, None).unwrap();
    assert_eq!(outcome.status, Status::Done, "{action:?}");
    outcome
}

fn live(outcome: &Outcome) -> Vec<u64> {
    let memory = outcome.memory.as_ref().unwrap();
    memory.devices.iter().chain(&memory.host).map(|usage| usage.live).collect()
}

#[test]
fn a_forward_across_simulated_devices_computes_what_the_protocol_says() {
    let ((_turn, mut backend), folder) = (simulated(), TempDir::new().unwrap());
    // Modulo 13: the fold adds 7, so x = 8. `a` gives 3, so x = 11. In the graph, `b` gives 8 times
    // row 3, so x = 6, and `c` gives 12, so x = 5. The root adds that to 11.
    let expected = Some(Answer::Output { value: value(&[2, 8], |_| 3.0), container: Some(Container::Dict) });
    done(&mut backend, &build());
    assert_eq!(done(&mut backend, &forward()).answer, expected);

    let placed = done(&mut backend, &dispatch(&[("", "0"), ("g.b", "1"), ("g.c", "disk")], &folder));
    assert_eq!(live(&placed), [WEIGHT_BYTES + 16, WEIGHT_BYTES, 0, 0, 0]);
    let ran = done(&mut backend, &forward());
    assert_eq!((&ran.answer, live(&ran)), (&expected, live(&placed)));
    let (first, second) = (Device::Cuda(0), Device::Cuda(1));
    let calls: Vec<_> = ran.trace.calls.iter().map(|call| (call.module, call.device)).collect();
    assert_eq!(calls, [(0, first), (1, first), (3, second), (4, first)]);
    let join = &ran.trace.functions[0];
    assert_eq!(
        [&join.given, &join.received, &join.after],
        [&[first, second], &[first, first], &[first, second]]
    );

    let scope = done(&mut backend, &Action::LoadModule { module: "g.c".into() });
    assert_eq!((scope.points.allocations, live(&scope)), (0, live(&placed)), "its alias is already there");
    assert_eq!(backend.reopen(folder.path()).unwrap(), [("g.c.weight".to_owned(), diagonal(2.0))].into());
}

#[test]
fn every_fault_in_a_models_life_changes_nothing_and_leaks_nothing() {
    let ((_turn, mut backend), folder) = (simulated(), TempDir::new().unwrap());
    let mut before = done(&mut backend, &build());
    let files = || {
        std::fs::read_dir(&folder)
            .unwrap()
            .flat_map(|store| store.unwrap().path().read_dir().unwrap())
            .count()
    };
    let actions = [
        dispatch(&[("", "disk"), ("a", "1"), ("g.b", "cpu"), ("shift", "0")], &folder),
        forward(),
        Action::LoadModule { module: "g.c".into() },
        Action::Checkout { txn: 0, tensor: "a.weight".into() },
        Action::Commit { txn: 0, value: Some(diagonal(1.0)) },
        Action::KeepLoaded,
        Action::Convert,
        forward(),
        Action::Rollback { txn: 0 },
        Action::Replace { tensor: "g.c.weight".into(), new: tensor(diagonal(-1.0)) },
        Action::AddModule { module: "a.inner".into(), tree: tree() },
        dispatch(&[("", "0")], &folder),
    ];
    for action in &actions {
        let state: (Vec<Snapshot>, _) = (backend.look(true).unwrap(), files());
        let calls = if matches!(action, Action::Forward { .. }) { 0..4 } else { 0..0 };
        let faults = calls.map(Fault::Forward).chain((0..).map(Fault::OutOfMemory));
        for (tried, fault) in faults.enumerate() {
            let outcome = backend.act(0, action, Some(fault)).unwrap();
            if !outcome.fired {
                assert_eq!(outcome.status, Status::Done, "{action:?}");
                assert_eq!(outcome.points.allocations + outcome.points.forwards, tried as u64, "{action:?}");
                before = outcome;
                break;
            }
            assert!(
                matches!(outcome.status, Status::Raised { refusal: None, .. }),
                "{fault:?} in {action:?}"
            );
            assert_eq!(live(&outcome), live(&before), "{fault:?} in {action:?}");
            assert_eq!((backend.look(true).unwrap(), files()), state, "{fault:?} in {action:?}");
        }
    }
    let mut ended = Outcome::default();
    ended.memory = backend.end().unwrap();
    assert_eq!((live(&ended), files()), (vec![0; 5], 0));
}

#[test]
fn the_worker_declares_itself_and_serves_from_a_fork() {
    let worker = env!("CARGO_BIN_EXE_offcheck-reference-worker");
    let mut command = Command::new(worker);
    let mut worker =
        command.env_remove("LD_LIBRARY_PATH").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let requests = [
        Request::Hello { protocol: PROTOCOL, devices: Devices::Cpu },
        Request::Begin { reuse: AddressReuse::Never },
        Request::Act { model: 0, action: build(), fault: None, options: Default::default() },
        Request::Act { model: 1, action: forward(), fault: None, options: Default::default() },
    ];
    for request in &requests {
        writeln!(worker.stdin.as_ref().unwrap(), "{}", serde_json::to_string(request).unwrap()).unwrap();
    }
    drop(worker.stdin.take());
    let output = worker.wait_with_output().unwrap();
    let replies = serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap);
    let replies: Vec<Reply> = replies.collect();
    let [Reply::Hello(declaration), Reply::Ready {}, Reply::Acted(built), Reply::Error { message }, ..] =
        &replies[..]
    else {
        panic!("{replies:?}");
    };
    assert!(declaration.forks && declaration.torch.is_some());
    assert_eq!(declaration.claims.len(), Invariant::VARIANTS.len());
    assert_eq!((&built.status, message.as_str()), (&Status::Done, "model 1 was never built"));
}
