//! Adding modules and tensors to a [`Net`], for a case's tree and for its steps alike.

use offcheck_protocol::{Device, Kind, Role, WIDTH};

use super::{
    Invalid, Valid, ensure,
    net::{Cell, CellId, Hooks, Net, Node, NodeId, Policy, Rest, Slot},
};
use crate::{
    case::{Case, TensorSpec},
    support::{dice::Dice, path, values},
};

/// Real models are about ten deep. Python's recursion limit is not far above this.
pub const MAX_DEPTH: usize = 64;
/// Cases need tensors only large enough to be told from activations.
const MAX_ELEMENTS: usize = 1 << 20;
const MAX_DIMENSIONS: usize = 8;
/// Attributes of torch's modules, which `add_module` and `register_parameter` refuse to shadow.
const RESERVED: [&str; 33] = [
    "forward",
    "training",
    "parameters",
    "buffers",
    "modules",
    "children",
    "to",
    "cpu",
    "cuda",
    "xpu",
    "float",
    "half",
    "double",
    "bfloat16",
    "type",
    "train",
    "eval",
    "apply",
    "compile",
    "state_dict",
    "load_state_dict",
    "zero_grad",
    "append",
    "extend",
    "insert",
    "pop",
    "keys",
    "values",
    "items",
    "update",
    "clear",
    "graph",
    "code",
];

pub fn wrapped_name(kind: Kind) -> &'static str {
    if kind == Kind::Compiled { "_orig_mod" } else { "module" }
}

pub fn default_class(kind: Kind) -> &'static str {
    match kind {
        Kind::Linear => "Linear",
        Kind::Embedding => "Embedding",
        Kind::Conv1d => "Conv1d",
        Kind::Block => "Block",
        Kind::Graph => "GraphModule",
        Kind::Sequential => "Sequential",
        Kind::ModuleList => "ModuleList",
        Kind::ModuleDict => "ModuleDict",
        Kind::ParameterList => "ParameterList",
        Kind::DataParallel => "DataParallel",
        Kind::Compiled => "OptimizedModule",
    }
}

impl Node {
    pub fn new(kind: Kind, runs_on: Device) -> Self {
        let (class, policy) = (default_class(kind).to_owned(), Some(Policy::RESIDENT));
        Self { kind, class, runs_on, policy, ..Self::default() }
    }
}

impl Net {
    pub fn empty(case: &Case) -> Self {
        Self {
            nodes: vec![Node { class: "Model".into(), ..Node::new(Kind::Block, case.device) }],
            dtype: case.dtype,
            frozen: case.frozen,
            hooks: Hooks::None(case.device),
            ..Self::default()
        }
    }

    fn check_free(&self, parent: NodeId, name: &str) -> Valid<()> {
        let node = &self.nodes[parent];
        let plain = name.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'));
        ensure!(
            plain && (1..=100).contains(&name.len()),
            "`{name}` is not a name: use up to 100 letters, digits, _ and -"
        );
        ensure!(
            !RESERVED.contains(&name),
            "`{name}` is an attribute of torch's own modules: choose another name"
        );
        let core = node.is_layer() && matches!(name, "weight" | "bias");
        ensure!(
            !core && !node.children.contains_key(name) && node.slot(name).is_none(),
            "the name `{name}` is taken"
        );
        Ok(())
    }

    /// Registers a child of `parent`, or `None`.
    pub fn attach(&mut self, parent: NodeId, name: &str, child: Option<NodeId>) -> Valid<()> {
        self.check_free(parent, name)?;
        let node = &mut self.nodes[parent];
        ensure!(!node.is_layer() && node.kind != Kind::ParameterList, "a {} has no children", node.kind);
        ensure!(
            !node.is_wrapper() || name == wrapped_name(node.kind),
            "the one child of a {} wrapper is called `{}`",
            node.kind,
            wrapped_name(node.kind)
        );
        node.children.insert(name.to_owned(), child);
        Ok(())
    }

    /// Adds a child that is placed as its parent is.
    pub fn add_child(&mut self, parent: NodeId, name: &str, kind: Kind) -> Valid<NodeId> {
        let (id, Node { runs_on, policy, loader, .. }) = (self.nodes.len(), &self.nodes[parent]);
        let node = Node { policy: *policy, loader: *loader, ..Node::new(kind, *runs_on) };
        self.attach(parent, name, Some(id))?;
        self.nodes.push(node);
        Ok(id)
    }

    /// The module at `at`, which is made of blocks as far as it is missing.
    pub fn ensure_module(&mut self, at: &str) -> Valid<NodeId> {
        ensure!(path::depth(at) < MAX_DEPTH, "modules may be at most {MAX_DEPTH} deep");
        at.split('.').filter(|_| !at.is_empty()).try_fold(self.root, |id, name| {
            match self.nodes[id].children.get(name) {
                Some(Some(child)) => Ok(*child),
                Some(None) => Err(Invalid(format!("`{name}` is None, so nothing is below it"))),
                None => self.add_child(id, name, Kind::Block),
            }
        })
    }

    /// Gives a layer its weight and bias.
    pub fn fill_layer(&mut self, id: NodeId, bias: bool, dice: &Dice) {
        let kind = self.nodes[id].kind;
        let weight: &[usize] = if kind == Kind::Conv1d { &[WIDTH, WIDTH, 1] } else { &[WIDTH, WIDTH] };
        let wanted = [("weight", weight, true), ("bias", &[WIDTH][..], bias)];
        for (name, shape, present) in &wanted[..if kind == Kind::Embedding { 1 } else { 2 }] {
            let spec = TensorSpec { shape: Some(shape.to_vec()), none: !present, ..TensorSpec::new(*name) };
            self.push_slot(id, name, &spec, false, &mut dice.clone().with(name));
        }
    }

    /// Registers the tensor of `spec` on a module, placed as that module says.
    pub fn add_slot(&mut self, id: NodeId, spec: &TensorSpec, dice: &mut Dice) -> Valid<Option<CellId>> {
        let (name, node) = (path::split(&spec.path).1, &self.nodes[id]);
        self.check_free(id, name)?;
        check_shape(spec.shape.as_deref().unwrap_or_default())?;
        ensure!(!node.is_wrapper() && node.kind != Kind::Graph, "a {} has no tensors of its own", node.kind);
        ensure!(
            node.kind != Kind::ParameterList
                || (spec.role == Role::Parameter && !spec.none && name == node.slots.len().to_string()),
            "a parameter-list holds parameters named 0, 1, 2 and so on"
        );
        ensure!(
            spec.role == Role::Parameter || !(spec.packed || spec.frozen),
            "only a parameter is packed or frozen"
        );
        let elements: usize = spec.shape.as_ref().map_or(WIDTH, |shape| shape.iter().product());
        ensure!(
            spec.cargo || elements <= WIDTH * WIDTH,
            "a tensor of more than {} elements must be cargo",
            WIDTH * WIDTH
        );
        let folded = node.computes() && !spec.cargo;
        Ok(self.push_slot(id, name, spec, folded, dice))
    }

    fn push_slot(
        &mut self,
        id: NodeId,
        name: &str,
        spec: &TensorSpec,
        folded: bool,
        dice: &mut Dice,
    ) -> Option<CellId> {
        let (dtype, shape) = (spec.dtype.unwrap_or(self.dtype), spec.shape.as_deref().unwrap_or(&[WIDTH]));
        let make = if spec.cargo { values::cargo } else { values::integers };
        let frozen = spec.frozen || self.frozen;
        let cell = (!spec.none).then(|| {
            self.cells.push(Cell {
                value: make(dtype, shape, dice),
                requires_grad: spec.role == Role::Parameter && dtype.is_float() && !frozen,
                contiguous: spec.contiguous,
                packed: spec.packed,
                cargo: spec.cargo,
                lost: false,
                writes: 0,
                view_of: None,
            });
            self.cells.len() - 1
        });
        let node = &mut self.nodes[id];
        let rest =
            node.policy.map_or(Rest::Resident(node.runs_on), |policy| policy.rest(spec.role, node.runs_on));
        node.slots.push(Slot { name: name.to_owned(), role: spec.role, cell, folded, rest, deleted: false });
        cell
    }
}

pub fn check_shape(shape: &[usize]) -> Valid<()> {
    let elements = shape.iter().try_fold(1usize, |count, size| count.checked_mul((*size).max(1)));
    ensure!(
        shape.len() <= MAX_DIMENSIONS && elements.is_some_and(|count| count <= MAX_ELEMENTS),
        "a tensor may have at most {MAX_DIMENSIONS} dimensions and {MAX_ELEMENTS} elements: sizes do not matter to a case, so use a small one"
    );
    Ok(())
}
