//! The table of invariants, and of the clauses that they consist of.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

macro_rules! clauses {
    ($($invariant:ident $([$($shared:ident),*])? $topic:literal {
        $($clause:ident $name:literal $([$($mark:ident),*])? $symptom:literal: $promise:literal)*
    })*) => {
        /// A property of offloading. Libraries promise parts of one, so it consists of [`Clause`]s.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[derive(strum::Display, strum::EnumString, strum::VariantArray)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        #[non_exhaustive]
        #[expect(missing_docs, reason = "each is the sum of its clauses")]
        pub enum Invariant { $($invariant,)* }

        /// One promise, such as `clean-removal.ties`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[derive(strum::Display, strum::EnumString, strum::VariantArray)]
        #[non_exhaustive]
        pub enum Clause {
            $($(#[doc = $promise] #[serde(rename = $name)] #[strum(serialize = $name)] $clause,)*)*
        }

        impl Invariant {
            /// What it is about, in a few plain words.
            pub fn topic(self) -> &'static str {
                match self { $(Self::$invariant => $topic,)* }
            }
        }

        impl Clause {
            /// What a step that breaks it does, in a few plain words.
            pub fn symptom(self) -> &'static str {
                match self { $($(Self::$clause => $symptom,)*)* }
            }

            /// The invariant that it is part of.
            pub fn invariant(self) -> Invariant {
                match self {
                    $($(Self::$clause)|* => Invariant::$invariant,)*
                }
            }

            /// What it says, in a sentence.
            pub fn promise(self) -> &'static str {
                match self {
                    $($(Self::$clause => $promise,)*)*
                }
            }

            fn has(self, mark: Mark) -> bool {
                let own: &[Mark] = match self { $($(Self::$clause => &[$($(Mark::$mark),*)?],)*)* };
                let shared: &[Mark] =
                    match self.invariant() { $(Invariant::$invariant => &[$($(Mark::$shared),*)?],)* };
                own.contains(&mark) || shared.contains(&mark)
            }
        }
    };
}

/// Each is explained at the method that asks for it. The mark of an invariant is on all of its clauses.
#[derive(PartialEq)]
enum Mark {
    Derails,
    General,
    OptIn,
}

// After a change, run `ci/generate`.
clauses! {
    StaysMeta [General] "weights staying offloaded" {
        MetaParameters "stays-meta.parameters" "leaves an offloaded parameter loaded":
            "Outside open scopes, every offloaded parameter is a meta placeholder."
        MetaBuffers "stays-meta.buffers" "leaves an offloaded buffer loaded":
            "Outside open scopes, every offloaded buffer is a meta placeholder."
    }
    AtomicCommit "committing an edit" {
        CommitIsolated "atomic-commit.isolated" [Derails] "changes the model before any commit":
            "A check-out returns the value, and neither it nor an edit of that value changes the model."
        CommitApplied "atomic-commit.applied" "does not apply an edit as it should":
            "A commit changes every alias, cast to the stored dtype, and nothing else."
        CommitNoTrace "atomic-commit.no-trace" [Derails] "fails and still changes the model":
            "A commit that is refused or fails changes nothing."
        CommitInScope "atomic-commit.in-scope" [Derails] "misses the loaded copy":
            "A commit inside a scope reaches the loaded copy too."
        CommitDurable "atomic-commit.durable" "leaves a half-written store when it is killed":
            "After a kill during a write, the store has all of the old value or all of the new, under every alias."
    }
    RollbackRestores [Derails] "undoing an edit" {
        RollbackBytes "rollback-restores.bytes" "does not restore the old values":
            "Rollback restores the bytes under every alias."
        RollbackLayout "rollback-restores.layout" "changes ties or where a tensor rests":
            "Rollback leaves ties and storage tier as they were."
        RollbackIdempotent "rollback-restores.idempotent" "changes the model with nothing to undo":
            "A second rollback, or one without a commit, does nothing."
        RollbackStale "rollback-restores.stale" "undoes a later write":
            "After a later write or a replacement, rollback is refused."
        RollbackNoTrace "rollback-restores.no-trace" "fails and still changes the model":
            "A rollback that is refused or fails changes nothing."
    }
    SingleDeviceCollapse "maps of one device" {
        CollapseInferred "single-device-collapse.inferred" "gives a needless map for a model on one device":
            r#"The map inferred from a model on one device is exactly `{"": device}`."#
        CollapsePlanned "single-device-collapse.planned" "splits a model that fits on one device":
            "A planned map is just the first device, if that has room for the model twice over."
        CollapsePlannedTight "single-device-collapse.planned-tight" "splits a model that just fits on one device":
            "A planned map is just the first device, even if the model only just fits there."
        CollapseNoHooks "single-device-collapse.no-hooks" "adds hooks to a model on one device":
            "Unforced dispatch on one device adds no hooks or wrappers."
    }
    SameOutput [General] "outputs" {
        OutputValues "same-output.values" "silently gives wrong results":
            "Forward gives the values of the plain model."
        OutputDtype "same-output.dtype" "gives the wrong dtype or shape":
            "Forward gives the dtype and shape of the plain model."
        OutputContainers "same-output.containers" "changes the type of an input or output":
            "Inputs and outputs keep their container types."
    }
    SameState [General] "tensors' values" {
        StateNames "same-state.names" "loses or adds a tensor, or changes its kind":
            "The model has the tensor names that it should have, each as the right kind of parameter or buffer."
        StateMetadata "same-state.metadata" "changes a tensor's dtype, shape or class":
            "Every tensor has the dtype and shape that it should have."
        StateRequiresGrad "same-state.requires-grad" "changes requires_grad":
            "Every parameter has the `requires_grad` that it should have."
        StateValues "same-state.values" "silently leaves a tensor with wrong values":
            "Every tensor has the value that it should have, byte for byte."
    }
    TiesHold [General] "tied weights" {
        TiesStorage "ties-hold.storage" "unties tied parameters":
            "Tied parameters that are resident on one device share storage."
        TiesBuffers "ties-hold.buffers" [Derails] "unties tied buffers":
            "Tied buffers that are resident on one device share storage."
        TiesWrite "ties-hold.write" "writes to only one name of a tied tensor":
            "A write is seen through all aliases."
        TiesSeparate "ties-hold.separate" "makes separate tensors share memory":
            "Tensors that are not tied share no storage, and a write is seen through no other name."
    }
    Placement [General] "where tensors rest" {
        PlacementParameters "placement.parameters" "puts a parameter in the wrong place":
            "Parameters rest where the map says."
        PlacementBuffers "placement.buffers" "puts a buffer in the wrong place":
            "Buffers rest where the map says, or where their module runs if they are not offloaded."
        PlacementExecution "placement.execution" "runs on the wrong device":
            "Modules with tensors run on their execution device."
        PlacementScope "placement.scope" "does not load a tensor to its device":
            "Inside a scope that loads a module, its tensors are on its execution device."
        PlacementAnswers "placement.answers" "gives a wrong answer":
            "Questions about a module's device and offloading get true answers."
        PlacementFunctions "placement.functions" "gives a function its arguments on the wrong device":
            "A graph's function or method gets its arguments on the first accelerator among them; the originals stay put."
    }
    AcceptsValid [Derails] "errors in valid calls" {
        ValidNoError "accepts-valid.no-error" "raises":
            "A valid step does not raise."
        ValidNoCrash "accepts-valid.no-crash" "crashes the process":
            "No step ends the process."
        ValidNoHang "accepts-valid.no-hang" "hangs":
            "Every step returns."
    }
    FailsClosed "refusing invalid calls" {
        ClosedRefused "fails-closed.refused" [Derails] "accepts invalid input":
            "An invalid step is refused."
        ClosedUnchanged "fails-closed.unchanged" [Derails] "is refused and still changes the model":
            "A refused step changes nothing."
        ClosedTyped "fails-closed.typed" "is refused with the wrong type of error":
            "The type of the error says why the step was refused."
    }
    MapValid "planned maps" {
        MapCovers "map-valid.covers" [Derails] "makes a map that does not cover the model":
            "A planned or inferred map covers every tensor, with names and devices that exist."
        MapTies "map-valid.ties" [Derails] "makes a map that splits tied tensors":
            "A planned map keeps ties, views and shared modules together."
        MapBudgets "map-valid.budgets" "makes a map that exceeds a budget":
            "A planned map respects the budgets in real bytes."
        MapNoSplit "map-valid.no-split" "makes a map that splits a no-split module":
            "A planned map gives each module of a no-split class one target."
        MapMatches "map-valid.matches" "makes a map that is not where the tensors are":
            "An inferred map says where each parameter rests, and in a scattered model each persistent buffer."
        MapRuns "map-valid.runs" [Derails] "fails on a map that the library made":
            "A planned or inferred map can be dispatched and run."
    }
    RoundTrip "saving and loading" {
        TripState "round-trip.state" "gives a wrong or incomplete state":
            "The state read from a model has every parameter and persistent buffer, with its value, under each name."
        TripSaved "round-trip.saved" "silently writes a wrong checkpoint":
            "A saved checkpoint has every parameter and persistent buffer, with its value, and nothing else."
        TripTiesOnce "round-trip.ties-once" "saves a tied tensor twice":
            "A saved checkpoint has each tie once."
        TripLoaded "round-trip.loaded" "silently loads wrong values or ties":
            "A loaded model has the checkpoint's values and the skeleton's ties."
        TripUntouched "round-trip.untouched" "changes the checkpoint that was loaded":
            "A checkpoint that was loaded is never modified."
    }
    CleanRemoval [Derails] "removing the hooks" {
        RemovalPlain "clean-removal.plain" "does not leave a plain model":
            "Removal leaves every tensor resident on the CPU with its value, and no hook or wrapper of the library's."
        RemovalTies "clean-removal.ties" "unties tied parameters":
            "Removal leaves tied parameters tied."
        RemovalHooks "clean-removal.hooks" "removes the user's own hooks":
            "Removal leaves the user's own hooks in place."
    }
    BoundedMemory [General] "memory use" {
        MemoryTieOnce "bounded-memory.tie-once" "holds a tied parameter twice on a device":
            "A parameter with several names is on a device once: between steps, and at every moment of placing."
        MemoryLoadedTieOnce "bounded-memory.loaded-tie-once" "loads a tied tensor twice":
            "An offloaded tie is loaded on a device once at a time."
        MemoryPeak "bounded-memory.peak" "loads too much at once":
            "During a forward, a device holds only resident tensors, those of running modules, and activations."
        MemoryLeak "bounded-memory.leak" "leaks GPU memory":
            "Between steps, a device holds only resident tensors, open scopes and open transactions."
        MemoryHost "bounded-memory.host" "leaks host memory":
            "Between steps, the host holds only its own tensors, open scopes and open transactions."
        MemoryDisk "bounded-memory.disk" "writes too much to disk":
            "A step writes to the offload folders only what is offloaded to disk."
        MemoryDiskFreed "bounded-memory.disk-freed" "leaves unused files on disk":
            "What is no longer offloaded to disk is deleted from there."
        MemoryMoved "bounded-memory.moved" [OptIn] "copies too much between devices":
            "A step copies between devices only the tensors that it works on, and each no more often than it must."
        MemoryRead "bounded-memory.read" [OptIn] "reads too much from disk":
            "A step reads from disk only the tensors that it works on."
        MemoryAllocated "bounded-memory.allocated" [OptIn] "allocates too much":
            "In all, a step allocates no more than a few copies of the tensors that it works on."
        MemoryShared "bounded-memory.shared" [OptIn] "holds an offloaded tensor once for each process":
            "What several processes offload to host memory or to disk is held there once, for all of them."
        MemorySharedFreed "bounded-memory.shared-freed" [OptIn] "leaks shared memory":
            "Once several processes have dropped their models, no shared memory is left."
    }
    Recovers [Derails] "recovery from errors" {
        RecoversForward "recovers.forward" "leaves the model changed after an error":
            "After a fault in a forward, the state is as before."
        RecoversSurgery "recovers.surgery" "leaves the model changed after an error":
            "After a fault in a check-out, commit, rollback or update, the state is as before."
        RecoversLayout "recovers.layout" "leaves the model changed after an error":
            "After a fault in any other step, the state is as before."
        RecoversMemory "recovers.memory" "leaks memory after an error":
            "After a fault, nothing is leaked on a device or on disk."
        RecoversNextStep "recovers.next-step" "no longer works after an error":
            "After a fault, the same step works when it is tried again."
    }
    NoRace [General] "races between streams" {
        RaceStreams "no-race.streams" "lets two CUDA streams race":
            "Two streams use a live tensor only in an order that CUDA guarantees, unless both just read it."
        RaceReuse "no-race.reuse" "frees memory that another CUDA stream still uses":
            "Freed device memory cannot go to a new tensor while another stream still uses it."
        RaceHost "no-race.host" "lets the host race with a copy":
            "The host neither reads what a copy has yet to write, nor changes what one still uses."
    }
}

impl Clause {
    /// The clauses that a claim names: one, or those of an invariant that are not opt-in. None if the name is unknown.
    pub fn named(name: &str) -> impl Iterator<Item = Self> {
        let (clause, invariant) = (name.parse().ok(), name.parse().ok());
        Self::VARIANTS.iter().copied().filter(move |each| {
            Some(*each) == clause || (Some(each.invariant()) == invariant && !each.is_opt_in())
        })
    }

    /// Whether a backend takes it on only by its own name, and not by that of its invariant.
    pub fn is_opt_in(self) -> bool {
        self.has(Mark::OptIn)
    }

    /// Whether a library may define this in its own way, and then hold another state than the oracle's.
    #[doc(hidden)]
    pub fn derails(self) -> bool {
        self.has(Mark::Derails)
    }

    /// Whether it is about the state after any step, and so says less about a cause than the others.
    #[doc(hidden)]
    pub fn is_general(self) -> bool {
        self.has(Mark::General)
    }
}
