//! From the lists of a case to a [`Net`], refusing whatever no worker could build.

use std::collections::HashSet;

use indexmap::IndexMap;
use offcheck_protocol::{Container, DType, Device, Join, Kind, Program, Role, WIDTH};

use super::{
    Invalid, ensure,
    net::{Cell, CellId, Hooks, Net, Node, NodeId, Policy, Rest, Slot, is_layer},
};
use crate::{
    case::{Case, ModuleSpec, Place, TensorSpec, suggest},
    dice::Dice,
    path, values,
};

/// Twenty times the largest mixtures of experts, counting each path to a shared module.
pub const MAX_MODULES: usize = 1_000_000;
/// Real models are about ten deep. Python's recursion limit is not far above this.
pub const MAX_DEPTH: usize = 64;
/// Cases need tensors only large enough to be told from activations.
const MAX_ELEMENTS: usize = 1 << 20;
const MAX_DIMENSIONS: usize = 8;
/// All values cross a pipe as text at every step.
const MAX_BYTES: u64 = 512 << 20;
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

pub type Located<T> = Result<T, (Place, Invalid)>;

/// `number` tells two models of one case apart, so that their values differ.
pub fn build(case: &Case, number: usize) -> Located<Net> {
    let at = |key, index| move |invalid| (Place(key, index), invalid);
    check_compute_dtype(case.dtype).map_err(at("dtype", 0))?;
    let mut builder =
        Builder { net: Net::empty(case), dice: Dice::new(number as u64), listed: HashSet::new(), bytes: 0 };
    for (index, spec) in case.modules.iter().enumerate() {
        builder.module(spec).map_err(at("modules", index))?;
    }
    builder.check_size().map_err(at("modules", 0))?;
    for (index, spec) in case.tensors.iter().enumerate() {
        builder.tensor(spec).map_err(at("tensors", index))?;
    }
    let mut tied = HashSet::new();
    for (index, names) in case.ties.iter().enumerate() {
        builder.tie(names, &mut tied).map_err(at("ties", index))?;
    }
    for (index, spec) in case.modules.iter().enumerate() {
        builder.check_contents(spec).map_err(at("modules", index))?;
    }
    Ok(builder.net)
}

pub fn check_compute_dtype(dtype: DType) -> Result<(), Invalid> {
    ensure!(
        dtype.is_float() && dtype != DType::Fp8,
        "layers compute in f32, f16, bf16 or f64, not in {dtype}"
    );
    Ok(())
}

pub fn check_shape(shape: &[usize]) -> Result<(), Invalid> {
    let elements = shape.iter().try_fold(1usize, |count, size| count.checked_mul((*size).max(1)));
    ensure!(
        shape.len() <= MAX_DIMENSIONS && elements.is_some_and(|count| count <= MAX_ELEMENTS),
        "a tensor may have at most {MAX_DIMENSIONS} dimensions and {MAX_ELEMENTS} elements: sizes do not matter to a case, so use a small one"
    );
    Ok(())
}

pub fn wrapped_name(kind: Kind) -> &'static str {
    if kind == Kind::Compiled { "_orig_mod" } else { "module" }
}

fn default_class(kind: Kind) -> &'static str {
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
        Self {
            kind,
            class: default_class(kind).to_owned(),
            slots: Vec::new(),
            children: IndexMap::new(),
            program: Program::default(),
            hooks: Vec::new(),
            ever_hooked: false,
            runs_on,
            policy: Some(Policy::RESIDENT),
            loader: None,
        }
    }
}

impl Net {
    fn empty(case: &Case) -> Self {
        Self {
            nodes: vec![Node { class: "Model".into(), ..Node::new(Kind::Block, case.device) }],
            cells: Vec::new(),
            root: 0,
            dtype: case.dtype,
            frozen: case.frozen,
            hooks: Hooks::None(case.device),
            scopes: Vec::new(),
            read_only: false,
            converted: false,
            self_placed: false,
            loosely_placed: false,
            restored: false,
            edition: 0,
        }
    }

    fn check_free(&self, parent: NodeId, name: &str) -> Result<(), Invalid> {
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
    pub fn attach(&mut self, parent: NodeId, name: &str, child: Option<NodeId>) -> Result<(), Invalid> {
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
    pub fn add_child(&mut self, parent: NodeId, name: &str, kind: Kind) -> Result<NodeId, Invalid> {
        let (id, Node { runs_on, policy, loader, .. }) = (self.nodes.len(), &self.nodes[parent]);
        let node = Node { policy: *policy, loader: *loader, ..Node::new(kind, *runs_on) };
        self.attach(parent, name, Some(id))?;
        self.nodes.push(node);
        Ok(id)
    }

    /// The module at `at`, which is made of blocks as far as it is missing.
    pub fn ensure_module(&mut self, at: &str) -> Result<NodeId, Invalid> {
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
    pub fn add_slot(
        &mut self,
        id: NodeId,
        spec: &TensorSpec,
        dice: &mut Dice,
    ) -> Result<Option<CellId>, Invalid> {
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
        let cell = (!spec.none).then(|| {
            self.cells.push(Cell {
                value: if spec.cargo {
                    values::cargo(dtype, shape, dice)
                } else {
                    values::integers(dtype, shape, dice)
                },
                requires_grad: spec.role == Role::Parameter
                    && dtype.is_float()
                    && !spec.frozen
                    && !self.frozen,
                contiguous: spec.contiguous,
                packed: spec.packed,
                cargo: spec.cargo,
                lost: false,
                writes: 0,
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

struct Builder {
    net: Net,
    dice: Dice,
    listed: HashSet<String>,
    bytes: u64,
}

impl Builder {
    fn module(&mut self, spec: &ModuleSpec) -> Result<(), Invalid> {
        ensure!(self.listed.insert(spec.path.clone()), "`{}` is listed twice", spec.path);
        ensure!(self.net.nodes.len() < MAX_MODULES, "a case may have at most {MAX_MODULES} modules");
        ensure!(!spec.path.starts_with('.'), "a path does not start with a dot");
        let (parent, name) = path::split(&spec.path);
        let parent = self.net.ensure_module(parent)?;
        if spec.none || spec.same_as.is_some() {
            let bare = ModuleSpec::new(&spec.path, Kind::Block);
            let alone = if spec.none {
                ModuleSpec { none: true, ..bare }
            } else {
                ModuleSpec { same_as: spec.same_as.clone(), ..bare }
            };
            ensure!(*spec == alone, "`none` and `same_as` go with `path` alone");
            let original = spec.same_as.as_deref().map(|original| self.net.module(original)).transpose()?;
            return self.net.attach(parent, name, original);
        }
        let id = match self.net.descend(self.net.root, &spec.path) {
            Some(id) => id,
            None => self.net.add_child(parent, name, spec.kind)?,
        };
        self.describe(id, spec)
    }

    fn describe(&mut self, id: NodeId, spec: &ModuleSpec) -> Result<(), Invalid> {
        let node = &mut self.net.nodes[id];
        let kind = spec.kind;
        let holds_any =
            !is_layer(kind) && !matches!(kind, Kind::ParameterList | Kind::DataParallel | Kind::Compiled);
        ensure!(
            node.slots.is_empty() && (holds_any || node.children.is_empty()),
            "list a {kind} before what is below it"
        );
        if kind != Kind::Block {
            (node.kind, node.class) = (kind, default_class(kind).to_owned());
        }
        let for_blocks =
            spec.class.is_some() || spec.calls.is_some() || !spec.reads.is_empty() || spec.residual;
        ensure!(
            kind == Kind::Block || !for_blocks,
            "only a block has `class`, `calls`, `reads` or `residual`"
        );
        ensure!(
            node.computes() || (spec.io == Container::Tensor && !spec.keyword),
            "only a layer or block has `io` or `keyword`"
        );
        ensure!(kind == Kind::Graph || spec.join == Join::Positional, "only a graph has `join`");
        ensure!(spec.bias || is_layer(kind), "only a layer has `bias`");
        if let Some(class) = &spec.class {
            let word = class.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            ensure!(
                word && class.starts_with(|c: char| !c.is_ascii_digit()),
                "`{class}` is not a class name"
            );
            node.class.clone_from(class);
        }
        let ModuleSpec { residual, join, io, keyword, .. } = *spec;
        node.program =
            Program { calls: spec.calls.clone(), reads: spec.reads.clone(), residual, join, io, keyword };
        if is_layer(kind) {
            self.net.fill_layer(id, spec.bias, &self.dice.clone().with(&spec.path));
        }
        Ok(())
    }

    /// Walks every path, which is what ends on a module that contains itself.
    fn check_size(&self) -> Result<(), Invalid> {
        let (mut paths, mut pending) = (0, vec![(self.net.root, 0)]);
        while let Some((id, depth)) = pending.pop() {
            paths += 1;
            ensure!(depth <= MAX_DEPTH, "a module contains itself, or is more than {MAX_DEPTH} deep");
            ensure!(paths <= MAX_MODULES, "a case may have at most {MAX_MODULES} paths to modules");
            pending.extend(self.net.nodes[id].child_ids().map(|child| (child, depth + 1)));
        }
        Ok(())
    }

    fn tensor(&mut self, spec: &TensorSpec) -> Result<(), Invalid> {
        ensure!(self.listed.insert(spec.path.clone()), "`{}` is listed twice", spec.path);
        ensure!(!spec.path.starts_with('.'), "a path does not start with a dot");
        let (parent, name) = path::split(&spec.path);
        let id = self.net.module(parent)?;
        let node = &self.net.nodes[id];
        if let Some(cell) = node
            .slot(name)
            .and_then(|slot| slot.cell)
            .filter(|_| node.is_layer() && matches!(name, "weight" | "bias"))
        {
            let TensorSpec { contiguous, frozen, packed, .. } = *spec;
            let allowed = TensorSpec { contiguous, frozen, packed, ..TensorSpec::new(&spec.path) };
            ensure!(
                *spec == allowed,
                "a layer's {name} can only be made `frozen`, `packed` or not `contiguous`"
            );
            let cell = &mut self.net.cells[cell];
            (cell.contiguous, cell.requires_grad, cell.packed) =
                (contiguous, cell.requires_grad && !frozen, packed);
            return Ok(());
        }
        let cell = self.net.add_slot(id, spec, &mut self.dice.clone().with(&spec.path))?;
        self.bytes += cell.map_or(0, |cell| self.net.cells[cell].bytes());
        ensure!(self.bytes <= MAX_BYTES, "the tensors of a case may take at most {} MiB", MAX_BYTES >> 20);
        Ok(())
    }

    fn tie(&mut self, names: &[String], tied: &mut HashSet<(NodeId, usize)>) -> Result<(), Invalid> {
        ensure!(names.len() > 1, "a tie needs at least two names");
        let (first_node, first_slot, kept) = self.net.tensor(&names[0])?;
        let role = self.net.nodes[first_node].slots[first_slot].role;
        for name in names {
            let (node, index, cell) = self.net.tensor(name)?;
            ensure!(
                tied.insert((node, index)),
                "`{name}` is tied twice: put all names of one tensor in one list"
            );
            let describe = |cell: &Cell, role: Role| {
                let cargo = if cell.cargo { "cargo " } else { "" };
                format!("{cargo}{role} {}", values::type_of(cell.value.dtype, &cell.value.shape))
            };
            let slot = &mut self.net.nodes[node].slots[index];
            let (first, this) =
                (describe(&self.net.cells[kept], role), describe(&self.net.cells[cell], slot.role));
            ensure!(
                first == this,
                "`{}` is a {first} but `{name}` is a {this}: give tied tensors one role, dtype and shape",
                names[0]
            );
            slot.cell = Some(kept);
        }
        Ok(())
    }

    fn check_contents(&self, spec: &ModuleSpec) -> Result<(), Invalid> {
        let Some(id) = self.net.descend(self.net.root, &spec.path) else { return Ok(()) };
        let node = &self.net.nodes[id];
        for name in spec.calls.iter().flatten() {
            ensure!(
                node.children.contains_key(name),
                "`calls` has no child `{name}`{}",
                suggest(name, node.children.keys())
            );
        }
        for name in &spec.reads {
            let (_, _, cell) = self.net.tensor(&path::join(&spec.path, name))?;
            ensure!(
                name.contains('.') && !self.net.cells[cell].cargo,
                "`reads` names tensors of descendants, and no cargo"
            );
        }
        let callable =
            |child: &Option<NodeId>| child.is_some_and(|child| self.net.nodes[child].is_callable());
        let calls_all = node.is_wrapper() || matches!(node.kind, Kind::Sequential | Kind::Graph);
        ensure!(
            !calls_all || node.children.values().all(callable),
            "a {} calls each child, so none is None, a list or a dict",
            node.kind
        );
        ensure!(
            !node.is_wrapper() || node.children.len() == 1,
            "a wrapper needs its child `{}`",
            wrapped_name(node.kind)
        );
        Ok(())
    }
}
