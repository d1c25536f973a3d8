//! What offcheck asks its own Python worker about real models. No other worker is asked, so this is not
//! part of the protocol that stays fixed.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use crate::{
    AddressReuse, Chosen, DType, Device, DeviceMap, Fault, FaultPoints, Line, Operation, Status, Tier,
    race::Order,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ask {
    /// For the adapter's own steps.
    Offer {},
    /// Import what generated models need. From then on `refresh` keeps that, and is answered as this is.
    Warm {},
    /// Check what the user gave, and list the library's architectures if `every_type` is set.
    Read {
        sources: Vec<String>,
        every_type: bool,
        /// The library's files that differ from a baseline's.
        changed: Vec<String>,
        map: Option<String>,
        surgery: Option<String>,
        program: Option<Program>,
    },
    /// Build a model. Its checkpoint goes to `checkpoint` in the folder, and the files of a case to `case`. A
    /// program is run once, with so many `seconds` for each of its steps.
    Open { model: Model, folder: PathBuf, seconds: f64 },
    /// For the map that the library's planner makes of a layout's budgets, without loading anything.
    Plan {
        layout: Layout,
        /// For the model as it would be had it not been shrunk.
        full_size: bool,
    },
    /// For the changes that may cure the open model's failures in a layout, the most modest first.
    Cures { clues: Vec<Clue>, way: String, accelerators: usize },
    /// Write the open model's checkpoint again.
    Restore {},
    /// Start a case with a new copy of the open model: the twin if `plain` is set, and else the offloaded one.
    Place {
        layout: Layout,
        options: Chosen,
        plain: bool,
        /// The rule, and whether it is only for what an edit or a program frees.
        reuse: (AddressReuse, bool),
        /// Whether its sums are kept from depending on strides.
        row_by_row: bool,
        cure: Option<Cure>,
        /// Those that will follow. A program has to know its tests before it starts.
        steps: Vec<String>,
        look: Look,
    },
    Step {
        /// As a case has it.
        step: String,
        surgery: Option<String>,
        /// Whether it edits the model.
        edits: bool,
        fault: Option<Fault>,
        look: Look,
    },
    /// Compare two outputs of the open model, given their digests.
    Gap { twin: String, offloaded: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Told {
    Offer(Offer),
    Warm(Vec<Kind>),
    Read {
        types: Vec<String>,
        map: Option<DeviceMap>,
    },
    Opened(Outline),
    /// None if there is no planner to ask, or it fails.
    Planned(Option<Planned>),
    Cures(Vec<Cure>),
    Restored {},
    /// Why the model cannot be had.
    Unbuilt(String),
    BadInput(String),
    Seen(Box<Seen>),
    /// The largest difference between two elements, unless it is not finite.
    Gap(Option<f64>),
}

/// What an adapter has for real models. An option is a word: `NAME` or `NAME=VALUE`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub steps: Vec<OwnStep>,
    /// The model to try them on if the user names none.
    pub sample: Option<String>,
    /// The models to try if the user names none.
    #[serde(default)]
    pub models: Vec<String>,
    /// False for a library that only edits what another has offloaded.
    pub offloads: bool,
    /// Whether the adapter opts in to generated models.
    pub generated: bool,
    /// Those of all steps.
    pub names: Vec<String>,
    /// Those of all ways and steps, and those of a checkpoint.
    pub options: Vec<String>,
    pub forms: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Planned {
    pub map: DeviceMap,
    /// The bytes of the model.
    pub size: u64,
}

/// Where a failure lies, as far as that is known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clue {
    pub module: Option<String>,
    pub tensor: Option<String>,
    /// The text of the line.
    pub line: Option<String>,
}

/// A change that the worker makes as it places a model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cure {
    /// Later clues give a cure of the same kind, which covers those too.
    pub kind: String,
    pub advice: String,
    /// Python that is run on the placed `model`.
    pub lines: String,
    /// The classes that are loaded whole.
    pub whole: Vec<String>,
    /// Another that is worth a mention, if it works too.
    pub also: Option<Box<Cure>>,
}

/// Which real model. docs/reference/cases.md describes the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    pub source: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub full_size: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retie: bool,
    /// How its checkpoint is written.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Vec<String>,
    pub recipe: Option<String>,
    /// What loads it and takes the steps. If this brings its own model, `source` is what it runs.
    pub program: Option<Program>,
    /// The rest describe a generated model, as docs/reference/generated-models.md says.
    pub host: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub blocks: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub block: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<String>,
}

/// A user's script, module or pytest suite.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub run: String,
    /// They may hold `{model}` and `{out}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
}

/// Something that a generated model can have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kind {
    pub name: String,
    pub role: Role,
    pub cpu_only: bool,
    /// Why it cannot be had here.
    pub missing: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Layer,
    Attribute,
    Host,
    Compile,
}

/// How it is offloaded. A way takes at most one of `map`, `budgets` and `to`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub way: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub device: Device,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dtype: DType,
    /// Whether the library is told to load each block whole.
    #[serde(default, skip_serializing_if = "is_default")]
    pub preload: bool,
    /// Whether it is given the checkpoint by a relative path.
    #[serde(default, skip_serializing_if = "is_default")]
    pub relative: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub map: Option<DeviceMap>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budgets: Option<BTreeMap<Device, u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<Tier>,
    /// The steps that a generated model takes before it is offloaded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before: Vec<String>,
    /// Those of its way.
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: Vec<String>,
}

impl Layout {
    /// The accelerators that it may use.
    pub fn accelerators(&self) -> BTreeSet<Device> {
        let mapped = self.map.iter().flat_map(|map| map.values()).filter_map(|to| to.accelerator());
        let planned = self.budgets.iter().flat_map(|budgets| budgets.keys().copied());
        mapped.chain(planned).chain([self.device]).filter(|device| *device != Device::Cpu).collect()
    }
}

impl Outline {
    pub fn way(&self, layout: &Layout) -> Option<&Way> {
        self.ways.iter().find(|way| way.name == layout.way)
    }

    /// The bytes of the model, were it loaded in this dtype.
    pub fn size(&self, dtype: DType) -> u64 {
        self.units.iter().map(|unit| unit.bytes).sum::<u64>() * dtype.size() as u64 / self.dtype.size() as u64
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What to report besides the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Look {
    pub slots: bool,
    /// The digests of the slots too.
    pub values: bool,
    /// `touch`, `calls`, `writes` and `handled`, which slow a step down.
    pub closely: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OwnStep {
    pub name: String,
    pub after: Option<String>,
    pub promised: bool,
    pub built_in: bool,
    /// Whether it uses the model up, and its result is a checkpoint.
    #[serde(default)]
    pub saves: bool,
    /// If so, the options that are tried beside each of its others.
    #[serde(default)]
    pub crossed: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub architecture: String,
    /// The model's own.
    pub dtype: DType,
    /// A generated model has none.
    pub recipe: Option<String>,
    pub units: Vec<Unit>,
    /// The paths of its modules.
    pub modules: Vec<String>,
    /// The path of each tensor, and the first path of its tie.
    pub tensors: BTreeMap<String, String>,
    /// The steps that it can take in some way, each with its options.
    pub steps: BTreeMap<String, Vec<String>>,
    /// The options that its checkpoint can have.
    pub forms: Vec<String>,
    /// Whether it cannot run on this machine's accelerators.
    pub cpu_only: bool,
    /// Why the backend cannot test it.
    pub obstacle: Option<String>,
    /// Whether the library can be told to load a block whole.
    pub preloads: bool,
    pub ways: Vec<Way>,
    /// For a generated model: each reason why something is not promised, with its condition.
    pub unpromised: Vec<(String, String)>,
    /// For a generated model: what a reducer tries in place of a kind.
    pub simpler: BTreeMap<String, String>,
    /// For a program: its steps, which are itself or its tests, and why any other test is left out.
    #[serde(default)]
    pub run: Vec<String>,
    #[serde(default)]
    pub left_out: BTreeMap<String, String>,
}

/// A part of the model that a map may not split.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub path: String,
    pub kind: UnitKind,
    pub bytes: u64,
    /// For a layer whose weight is computed from several tensors, the bytes of all but the last of them.
    pub lead: Option<u64>,
    /// Units that share a tensor have one number.
    pub group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnitKind {
    /// Of a class that the model says must not be split.
    Block,
    /// Outside the blocks, and without children.
    Layer,
    /// Outside the blocks, of a module that has children.
    Tensor,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Way {
    pub name: String,
    pub takes: Takes,
    /// Those that save the model, read it or make it plain.
    pub steps: Vec<String>,
    /// Whether it can offload a model again once that is plain.
    pub repeats: bool,
    /// False if it leaves every parameter on the device.
    pub offloads: bool,
    /// Whether the twin goes through a function of this way's.
    #[serde(default)]
    pub shapes_twin: bool,
    pub needs_accelerator: bool,
    /// Whether `preload` makes a difference to it.
    pub preloads: bool,
    pub promised: bool,
    /// Whether it loads from a checkpoint.
    pub loads: bool,
    /// The adapter's operations that it and its steps call, whose options a case may set.
    pub operations: Vec<Operation>,
    /// What a layout may choose from.
    pub before: Vec<String>,
    pub options: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Takes {
    Map,
    Budgets,
    Tier,
    #[default]
    Nothing,
}

/// What came of placing a model, or of a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Seen {
    pub status: Status,
    pub unpromised: Vec<Unpromised>,
    /// The type of the result, and its tensors.
    pub class: String,
    pub output: Vec<Summary>,
    /// Whether any of those is on an accelerator.
    pub on_accelerator: bool,
    pub slots: Option<Vec<Slot>>,
    /// For a program, whose models come in the middle of a step: the slots as they were loaded.
    pub as_loaded: Option<Vec<Slot>>,
    /// For a program: the tensors that it has saved, and if it has computed nothing either, those that it holds.
    pub saved: Vec<Summary>,
    pub held: Vec<Summary>,
    /// Of the twin: whether any of them does not lie in memory row by row.
    pub odd_strides: bool,
    /// The bytes on all accelerators.
    pub live: Option<u64>,
    /// The most by which the step has raised them.
    pub rise: Option<u64>,
    /// Where a fault could have struck, and whether one did.
    pub points: FaultPoints,
    pub fired: bool,
    pub order: Option<Order>,
    /// The map that a planner made.
    pub map: Option<DeviceMap>,
    pub raised_at: Option<Spot>,
    /// Where the model's code first computed with a placeholder.
    pub touch: Option<Spot>,
    /// The modules that ran, in the order in which they returned.
    pub calls: Vec<Returned>,
    /// After a step that saves a checkpoint, whose contents are the `output`.
    pub flaws: Option<Flaws>,
    /// Where the user's own code first wrote to each tensor, and its lines that wrote to one with no name.
    pub writes: Vec<Spot>,
    /// Where that code first computed with a placeholder, and its last line before an error.
    pub handled: Option<Spot>,
    pub called_at: Option<Spot>,
    /// If the model has a checkpoint, its files that have changed, come or gone. The engine sees to this.
    #[serde(skip)]
    pub written: Option<Vec<String>>,
}

impl Seen {
    /// What must be the same if the step is taken again.
    pub fn results(&self) -> (bool, [&[Summary]; 3]) {
        (self.status == Status::Done, [&self.output, &self.saved, &self.held])
    }
}

/// What a checkpoint shows by itself. The twin's is not looked at.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flaws {
    /// A tensor that has gained a NaN, or a pattern of the step's under which no tensor is new.
    pub unwritten: Option<String>,
    /// Why it was not loaded, if it was not.
    pub unloaded: Option<String>,
    /// A tensor that the loaded model lacks, one that it has no use for, and two that it should have tied.
    pub missing: Option<String>,
    pub unexpected: Option<String>,
    pub untied: Option<(String, String)>,
    /// If the step should keep the outputs of the source model.
    pub drift: Option<Drift>,
}

/// The median difference of an output from the source model's, and how much of it rounding may explain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    pub name: String,
    pub by: f64,
    pub margin: f64,
}

/// As [`crate::Reply::Unpromised`], with the names of clauses or invariants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unpromised {
    pub reason: String,
    pub clauses: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    /// None if it has no value, or that was not asked for.
    pub digest: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    #[serde(flatten)]
    pub tensor: Summary,
    pub parameter: bool,
    /// None for a meta placeholder.
    pub device: Option<Device>,
    /// Whether the adapter says that its value rests elsewhere.
    pub stored: bool,
    /// The first name that has its storage.
    pub tie: String,
    /// In a generated model: its class and attributes, and the digest of the scales that lie beside it.
    pub class: Option<String>,
    pub scales: Option<String>,
}

/// A place in a model's source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spot {
    /// The path and the class of the innermost module that runs.
    pub module: String,
    pub class: String,
    /// Whether that module's code is torch's, in which case `line` is the one that called it.
    #[serde(default)]
    pub in_torch: bool,
    pub tensor: Option<String>,
    pub line: Line,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Returned {
    pub spot: Spot,
    pub digests: Vec<Option<String>>,
}
