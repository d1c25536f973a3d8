//! From the lists of a case to a [`Net`], refusing whatever no worker could build.

use offcheck_protocol::{Container, DType, Join, Kind, Program, Role};
use rustc_hash::FxHashSet;

use super::{
    Invalid, Valid, ensure,
    grow::{MAX_DEPTH, default_class, wrapped_name},
    net::{Cell, Net, NodeId, is_layer},
};
use crate::{
    case::{Case, ModuleSpec, TensorSpec},
    support::{dice::Dice, path, suggest::suggest, values},
};

/// Twenty times the largest mixtures of experts, counting each path to a shared module.
pub const MAX_MODULES: usize = 1_000_000;
/// All values cross a pipe as text at every step.
const MAX_BYTES: u64 = 512 << 20;

/// A top-level key of a case, and an index into its array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(pub &'static str, pub usize);

pub type Located<T> = Result<T, (Place, Invalid)>;

/// `number` tells two models of one case apart, so that their values differ.
pub fn build(case: &Case, number: usize) -> Located<Net> {
    let at = |key, index| move |invalid| (Place(key, index), invalid);
    check_compute_dtype(case.dtype).map_err(at("dtype", 0))?;
    let mut builder = Builder {
        net: Net::empty(case),
        dice: Dice::new(number as u64),
        listed: FxHashSet::default(),
        bytes: 0,
    };
    for (index, spec) in case.modules.iter().enumerate() {
        builder.module(spec).map_err(at("modules", index))?;
    }
    builder.check_size().map_err(at("modules", 0))?;
    for (index, spec) in case.tensors.iter().enumerate() {
        builder.tensor(spec).map_err(at("tensors", index))?;
    }
    let mut tied = FxHashSet::default();
    for (index, names) in case.ties.iter().enumerate() {
        builder.tie(names, &mut tied).map_err(at("ties", index))?;
    }
    for (index, spec) in case.modules.iter().enumerate() {
        builder.check_contents(spec).map_err(at("modules", index))?;
    }
    Ok(builder.net)
}

pub fn check_compute_dtype(dtype: DType) -> Valid<()> {
    ensure!(
        dtype.is_float() && dtype != DType::Fp8,
        "layers compute in f32, f16, bf16 or f64, not in {dtype}"
    );
    Ok(())
}

struct Builder {
    net: Net,
    dice: Dice,
    listed: FxHashSet<String>,
    bytes: u64,
}

impl Builder {
    fn module(&mut self, spec: &ModuleSpec) -> Valid<()> {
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

    fn describe(&mut self, id: NodeId, spec: &ModuleSpec) -> Valid<()> {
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
        ensure!(is_layer(kind) || (spec.bias && !spec.reentrant), "only a layer has `bias` or `reentrant`");
        if let Some(class) = &spec.class {
            let word = class.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            ensure!(
                word && class.starts_with(|c: char| !c.is_ascii_digit()),
                "`{class}` is not a class name"
            );
            node.class.clone_from(class);
        }
        let ModuleSpec { calls, reads, residual, join, io, keyword, reentrant, .. } = spec.clone();
        node.program = Program { calls, reads, residual, join, io, keyword, reentrant };
        if is_layer(kind) {
            self.net.fill_layer(id, spec.bias, &self.dice.clone().with(&spec.path));
        }
        Ok(())
    }

    /// Walks every path, which is what ends on a module that contains itself.
    fn check_size(&self) -> Valid<()> {
        let (mut paths, mut pending) = (0, vec![(self.net.root, 0)]);
        while let Some((id, depth)) = pending.pop() {
            paths += 1;
            ensure!(depth <= MAX_DEPTH, "a module contains itself, or is more than {MAX_DEPTH} deep");
            ensure!(paths <= MAX_MODULES, "a case may have at most {MAX_MODULES} paths to modules");
            pending.extend(self.net.nodes[id].child_ids().map(|child| (child, depth + 1)));
        }
        Ok(())
    }

    fn tensor(&mut self, spec: &TensorSpec) -> Valid<()> {
        ensure!(self.listed.insert(spec.path.clone()), "`{}` is listed twice", spec.path);
        ensure!(!spec.path.starts_with('.'), "a path does not start with a dot");
        let (parent, name) = path::split(&spec.path);
        let id = self.net.module(parent)?;
        let node = &self.net.nodes[id];
        let core = node.is_layer() && matches!(name, "weight" | "bias");
        if let Some(cell) = node.slot(name).and_then(|slot| slot.cell).filter(|_| core) {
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

    fn tie(&mut self, names: &[String], tied: &mut FxHashSet<(NodeId, usize)>) -> Valid<()> {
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

    fn check_contents(&self, spec: &ModuleSpec) -> Valid<()> {
        let Some(id) = self.net.descend(self.net.root, &spec.path) else { return Ok(()) };
        let node = &self.net.nodes[id];
        for name in spec.calls.iter().flatten() {
            ensure!(
                self.net.call_position(id, name).is_some(),
                "`calls` has no child, and no member of a list or dict, `{name}`{}",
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
