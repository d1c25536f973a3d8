//! The module tree that a worker builds, and the forward pass that it computes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Value;

/// Features per row. Eight products of a weight in -2..=2 and an input below 13 are exact in bf16.
pub const WIDTH: usize = 8;
/// Every sum in a forward is reduced modulo this prime, to a result in `0..MODULUS`.
pub const MODULUS: i64 = 13;

/// A module tree. Two slots with one tensor index are a tie; two children with one module index
/// are one module under two names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tree {
    /// The modules, root first.
    pub modules: Vec<Module>,
    /// The distinct tensors.
    pub tensors: Vec<Tensor>,
}

/// One module.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Module {
    /// Identifies the module in a trace. It survives renaming and copying.
    pub id: usize,
    /// What the module is.
    pub kind: Kind,
    /// The class name, which `preload` and `no_split` select by. Only a block's is a free choice.
    pub class: String,
    /// Its own tensors, in declaration order, a layer's `weight` and `bias` included.
    pub slots: Vec<Slot>,
    /// Its children, in declaration order.
    pub children: Vec<Child>,
    /// How its forward goes.
    pub program: Program,
}

/// What a module is, and so what its forward does to `x`, a tensor of shape `[rows, 8]`.
///
/// Layers (`linear`, `embedding`, `conv1d`) and blocks first unpack `x` from whatever container it
/// came in, then add their `folded` slots and their `reads`, then do what is written below, and
/// last pack the result as their `io` says. Adding a tensor `t` means `x = (x + fold(t)) mod 13`,
/// where `fold(t)` is the sum of `t.flatten()[i] * (i mod 3 + 1)`, modulo 13, computed in f32 on the
/// device of `t`, with shape `[1]`, and cast to the dtype of `x`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    /// `nn.Linear(8, 8)`: `(x @ weight.T + bias) mod 13`.
    Linear,
    /// `nn.Embedding(8, 8)`: `weight[x mod 8]` summed over dimension 1, modulo 13.
    Embedding,
    /// `nn.Conv1d(8, 8, 1)` on `x` with a last dimension of 1, which computes what `linear` does.
    Conv1d,
    /// A user's own module. For each callee: pack `x` as the callee's program asks, call it, and
    /// unpack the result `y`. Then `x = y`, or with `residual`, `x = (x.to(y.device) + y) mod 13`.
    #[default]
    Block,
    /// A traced graph, with no tensors or containers of its own. For each callee: `y = callee(x)`,
    /// then `x = f(x, y)`, where `f` is a free function that returns `(x + y) mod 13` and moves
    /// nothing. Its callees take and return plain tensors.
    Graph,
    /// `nn.Sequential`: hands each child's result to the next as it is.
    Sequential,
    /// `nn.ModuleList`. Not callable: a block that calls it calls its children in turn.
    ModuleList,
    /// `nn.ModuleDict`. Called as a list is.
    ModuleDict,
    /// `nn.ParameterList`. Not callable: a block that calls it does nothing.
    ParameterList,
    /// A data-parallel wrapper: hands its argument to its one child, `module`.
    DataParallel,
    /// A compiled-style wrapper: hands its argument to its one child, `_orig_mod`.
    Compiled,
}

/// The free choices of a forward. Kinds other than layers, blocks and graphs have the default, so
/// callers hand them a plain positional tensor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Program {
    /// The children to call, by name. If absent, all that the module has at that time, in order.
    /// A name that is missing or `None` at that time is skipped. A member of a list or dict may be
    /// named by its path, such as `blocks.1`.
    pub calls: Option<Vec<String>>,
    /// Tensors of descendants, by relative path, that are read without calling their owner. Their
    /// fold is moved to the device of `x`.
    pub reads: Vec<String>,
    /// Whether a block adds each callee's input to its output.
    pub residual: bool,
    /// How a graph hands arguments to its free functions.
    pub join: Join,
    /// What callers pack the input in, and what the module packs its output in.
    pub io: Container,
    /// Whether callers pass the input as the keyword argument `x`.
    pub keyword: bool,
    /// Whether a layer hands its result to one more call of itself, and returns what that does.
    #[serde(default)]
    pub reentrant: bool,
}

/// How a function node gets its arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Join {
    /// `f(x, y)`
    #[default]
    Positional,
    /// `f(x, other=y)`
    Keyword,
    /// `f([x, {"other": (y,)}])`
    Nested,
}

/// What holds the one tensor that passes between modules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Container {
    /// Nothing.
    #[default]
    Tensor,
    /// `(x,)`
    Tuple,
    /// `[x]`
    List,
    /// `{"x": x}`
    Dict,
    /// A named tuple with the field `x`.
    NamedTuple,
    /// A `collections.defaultdict` with the key `"x"`.
    DefaultDict,
}

/// A named child.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Child {
    /// The attribute name.
    pub name: String,
    /// An index into the tree's modules, or nothing for a child registered as `None`.
    pub module: Option<usize>,
}

/// A named tensor of a module.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Slot {
    /// The attribute name.
    pub name: String,
    /// How it is registered.
    pub role: Role,
    /// An index into the tree's tensors, or nothing for a slot registered as `None`.
    pub tensor: Option<usize>,
    /// Whether forward adds it to `x`, for as long as the module has a tensor of this name.
    pub folded: bool,
}

/// How a tensor is registered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    /// A parameter.
    #[default]
    Parameter,
    /// A buffer that checkpoints hold.
    Buffer,
    /// A buffer that checkpoints leave out.
    NonPersistent,
}

/// A tensor to create.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tensor {
    /// Its contents.
    pub value: Value,
    /// Its `requires_grad`.
    pub requires_grad: bool,
    /// If false, it is dense with its strides in reverse order, as after a transpose.
    pub contiguous: bool,
    /// Whether it is marked as quantized or packed, so that its elements are not its weights.
    pub packed: bool,
    /// Whether to create only a meta placeholder of this dtype and shape.
    pub meta: bool,
}
