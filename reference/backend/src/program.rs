//! The forward pass that the protocol specifies for each kind of module, and its trace.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
};

use offcheck_protocol::{
    self as wire, Container, Fault, FunctionCall, Join, Kind, MODULUS, Program, Trace, WIDTH,
};
use offcheck_reference::{Arg, Args, Call, ErrorKind, ModuleRef, Result};
use tch::Tensor;

use crate::convert::wire_device;

const NAMED_TUPLE: &str = "namedtuple";
const DEFAULT_DICT: &str = "defaultdict";

/// What a module's forward needs to know of itself. It is kept as the module's config.
#[derive(Clone)]
pub struct Spec {
    id: usize,
    kind: Kind,
    program: Program,
    pub folded: BTreeSet<String>,
}

impl Spec {
    pub fn of(module: &wire::Module) -> Self {
        let folded = module.slots.iter().filter(|slot| slot.folded).map(|slot| slot.name.clone()).collect();
        Self { id: module.id, kind: module.kind, program: module.program.clone(), folded }
    }
}

/// Collects the trace of one action, and fails the forward that a fault names.
#[derive(Default)]
pub struct Recorder {
    trace: RefCell<Trace>,
    failing_call: Cell<Option<u64>>,
    /// Whether a layer has just called itself.
    reentered: Cell<bool>,
}

impl Recorder {
    pub fn arm(&self, fault: Option<Fault>) {
        self.trace.take();
        self.reentered.set(false);
        self.failing_call.set(if let Some(Fault::Forward(nth)) = fault { Some(nth) } else { None });
    }

    /// The trace, and whether the fault fired.
    pub fn finish(&self) -> (Trace, bool) {
        let trace = self.trace.take();
        let fired = self.failing_call.take().is_some_and(|nth| nth < trace.calls.len() as u64);
        (trace, fired)
    }

    fn enter(&self, module: usize, args: &Args) -> Result<()> {
        let (device, container) =
            (wire_device(args.tensor()?.device())?, args.iter().next().and_then(container));
        let calls = &mut self.trace.borrow_mut().calls;
        calls.push(wire::Call { module, device, container });
        if self.failing_call.get() == Some(calls.len() as u64 - 1) {
            return Err(ErrorKind::User("an injected fault".into()).into());
        }
        Ok(())
    }
}

/// A hook of the user's, which adds `shift` to the input.
pub fn hook(number: usize, shift: i64, recorder: Rc<Recorder>) -> impl Fn(Args) -> Result<Args> {
    move |args| {
        recorder.trace.borrow_mut().hooks.push(number);
        args.map(|x| add(x, &scalar(shift)))
    }
}

/// The arguments that `module` asks its callers for.
pub fn arguments(module: ModuleRef, x: Tensor) -> Args {
    match module.config::<Spec>().map(|spec| &spec.program) {
        Some(Program { io, keyword: true, .. }) => {
            Args { positional: Vec::new(), keyword: field("x", pack(*io, x)) }
        }
        Some(Program { io, .. }) => pack(*io, x).into(),
        None => x.into(),
    }
}

fn field(name: &str, arg: impl Into<Arg>) -> Vec<(String, Arg)> {
    vec![(name.to_owned(), arg.into())]
}

fn pack(container: Container, x: Tensor) -> Arg {
    match container {
        Container::Tensor => x.into(),
        Container::Tuple => Arg::Tuple(vec![x.into()]),
        Container::List => Arg::List(vec![x.into()]),
        Container::Dict => Arg::Dict(field("x", x)),
        Container::NamedTuple => Arg::Named(NAMED_TUPLE.to_owned(), field("x", x)),
        Container::DefaultDict => Arg::Named(DEFAULT_DICT.to_owned(), field("x", x)),
    }
}

pub fn container(arg: &Arg) -> Option<Container> {
    match arg {
        Arg::Tensor(_) => Some(Container::Tensor),
        Arg::Tuple(_) => Some(Container::Tuple),
        Arg::List(_) => Some(Container::List),
        Arg::Dict(_) => Some(Container::Dict),
        Arg::Named(class, _) if class == NAMED_TUPLE => Some(Container::NamedTuple),
        Arg::Named(class, _) if class == DEFAULT_DICT => Some(Container::DefaultDict),
        Arg::Named(..) | Arg::Opaque(_) => None,
    }
}

/// The forward of every callable kind but the wrappers, which the library provides.
pub fn run(call: &Call, args: Args, recorder: &Recorder) -> Result<Arg> {
    let spec: &Spec = call.module().config().ok_or(ErrorKind::NotFound("program"))?;
    if spec.kind == Kind::Sequential {
        return sequential(call, args);
    }
    let mut x = args.tensor()?.shallow_clone();
    if spec.kind != Kind::Graph {
        recorder.enter(spec.id, &args)?;
    }
    drop(args);
    for path in spec.folded.iter().chain(&spec.program.reads) {
        if let Some(tensor) = call.optional(path)? {
            x = add(&x, &fold(&tensor)?.f_to_device(x.device())?.f_to_kind(x.kind())?)?;
        }
    }
    let y = match spec.kind {
        Kind::Linear => linear(call, &x, call.tensor("weight")?)?,
        Kind::Conv1d => linear(call, &x, call.tensor("weight")?.f_squeeze_dim(-1)?)?,
        Kind::Embedding => embedding(&x, &call.tensor("weight")?)?,
        _ => call_children(call, spec, x, recorder)?,
    };
    recorder.reentered.set(spec.program.reentrant && !recorder.reentered.get());
    if recorder.reentered.get() {
        return call.child("", arguments(call.module(), y));
    }
    Ok(pack(spec.program.io, y))
}

/// A scalar operand. A tch call that takes a `Scalar` panics if it fails, as when memory runs out,
/// even in its `f_` form: the scalar's destructor meets the error first.
fn scalar(value: i64) -> Tensor {
    Tensor::from(value)
}

fn add(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    Ok(x.f_add(y)?.f_remainder_tensor(&scalar(MODULUS))?)
}

fn fold(tensor: &Tensor) -> Result<Tensor> {
    let factors: Vec<f32> = [1.0, 2.0, 3.0].into_iter().cycle().take(tensor.numel()).collect();
    let factors = Tensor::f_from_slice(&factors)?.f_to_device(tensor.device())?;
    let sum = tensor.f_reshape([-1])?.f_to_kind(tch::Kind::Float)?.f_dot(&factors)?;
    Ok(sum.f_remainder_tensor(&scalar(MODULUS))?.f_reshape([1])?)
}

fn linear(call: &Call, x: &Tensor, weight: Tensor) -> Result<Tensor> {
    Ok(x.f_linear(&weight, call.optional("bias")?)?.f_remainder_tensor(&scalar(MODULUS))?)
}

fn embedding(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let indices = x.f_to_kind(tch::Kind::Int64)?.f_remainder_tensor(&scalar(WIDTH as i64))?;
    let rows = Tensor::f_embedding(weight, &indices, -1, false, false)?;
    Ok(rows.f_sum_dim_intlist(1, false, weight.kind())?.f_remainder_tensor(&scalar(MODULUS))?)
}

fn sequential(call: &Call, args: Args) -> Result<Arg> {
    let input = args.positional.into_iter().chain(args.keyword.into_iter().map(|(_, arg)| arg)).next();
    let input = input.ok_or(ErrorKind::Usage("a Sequential needs an input"))?;
    call.module().children().try_fold(input, |arg, (name, _)| call.child(name, arg))
}

fn call_children(call: &Call, spec: &Spec, mut x: Tensor, recorder: &Recorder) -> Result<Tensor> {
    let (module, mut callees) = (call.module(), Vec::new());
    match &spec.program.calls {
        None => module.children().for_each(|(name, child)| expand(name.to_owned(), child, &mut callees)),
        Some(names) => {
            let present = names.iter().filter_map(|name| Some((name, module.get(name)?)));
            present.for_each(|(name, child)| expand(name.clone(), child, &mut callees));
        }
    }
    for (path, callee) in callees {
        let y = call.child(&path, arguments(callee, x.shallow_clone()))?.tensor()?.shallow_clone();
        x = match spec.kind {
            Kind::Graph => function_node(call, spec.program.join, &x, &y, recorder)?,
            _ if spec.program.residual => add(&x.f_to_device(y.device())?, &y)?,
            _ => y,
        };
    }
    Ok(x)
}

/// The modules that run when a block calls `module`, which may be a container.
fn expand<'a>(path: String, module: ModuleRef<'a>, callees: &mut Vec<(String, ModuleRef<'a>)>) {
    match module.config::<Spec>().map(|spec| spec.kind) {
        Some(Kind::ModuleList | Kind::ModuleDict) => {
            module.children().for_each(|(name, child)| expand(format!("{path}.{name}"), child, callees));
        }
        Some(Kind::ParameterList) => {}
        _ => callees.push((path, module)),
    }
}

fn function_node(call: &Call, join: Join, x: &Tensor, y: &Tensor, recorder: &Recorder) -> Result<Tensor> {
    let devices =
        |tensors: &[&Tensor]| tensors.iter().map(|each| wire_device(each.device())).collect::<Result<_>>();
    let (first, other) = (Arg::from(x.shallow_clone()), Arg::from(y.shallow_clone()));
    let args = match join {
        Join::Positional => Args { positional: vec![first, other], keyword: Vec::new() },
        Join::Keyword => Args { positional: vec![first], keyword: field("other", other) },
        Join::Nested => Arg::List(vec![first, Arg::Dict(field("other", Arg::Tuple(vec![other])))]).into(),
    };
    let (given, mut received) = (devices(&[x, y])?, Vec::new());
    let result = call.function(args, |args| {
        let tensors = args.tensors();
        received = devices(&tensors)?;
        Ok(add(tensors[0], tensors[1])?.into())
    })?;
    recorder.trace.borrow_mut().functions.push(FunctionCall { given, received, after: devices(&[x, y])? });
    Ok(result.tensor()?.shallow_clone())
}
