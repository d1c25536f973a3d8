//! The table of invariants, and of the clauses that they consist of.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

macro_rules! clauses {
    ($($invariant:ident $([$($shared:ident),*])? {
        $($clause:ident $name:literal $([$($mark:ident),*])?: $promise:literal)*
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

        impl Clause {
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
    StaysMeta [General] {
        MetaParameters "stays-meta.parameters":
            "Outside open scopes, every offloaded parameter is a meta placeholder."
        MetaBuffers "stays-meta.buffers": "Outside open scopes, every offloaded buffer is a meta placeholder."
    }
    AtomicCommit {
        CommitIsolated "atomic-commit.isolated" [Derails]:
            "A check-out returns the value, and neither it nor an edit of that value changes the model."
        CommitApplied "atomic-commit.applied":
            "A commit changes every alias, cast to the stored dtype, and nothing else."
        CommitNoTrace "atomic-commit.no-trace" [Derails]: "A commit that is refused or fails changes nothing."
        CommitInScope "atomic-commit.in-scope" [Derails]:
            "A commit inside a scope reaches the loaded copy too."
        CommitDurable "atomic-commit.durable":
            "After a kill during a write, the store has all of the old value or all of the new, under every alias."
    }
    RollbackRestores [Derails] {
        RollbackBytes "rollback-restores.bytes": "Rollback restores the bytes under every alias."
        RollbackLayout "rollback-restores.layout": "Rollback leaves ties and storage tier as they were."
        RollbackIdempotent "rollback-restores.idempotent":
            "A second rollback, or one without a commit, does nothing."
        RollbackStale "rollback-restores.stale": "After a later write or a replacement, rollback is refused."
        RollbackNoTrace "rollback-restores.no-trace": "A rollback that is refused or fails changes nothing."
    }
    SingleDeviceCollapse {
        CollapseInferred "single-device-collapse.inferred":
            r#"The map inferred from a model on one device is exactly `{"": device}`."#
        CollapsePlanned "single-device-collapse.planned":
            "A planned map is just the first device, if that has room for the model twice over."
        CollapsePlannedTight "single-device-collapse.planned-tight":
            "A planned map is just the first device, even if the model only just fits there."
        CollapseNoHooks "single-device-collapse.no-hooks":
            "Unforced dispatch on one device adds no hooks or wrappers."
    }
    SameOutput [General] {
        OutputValues "same-output.values": "Forward gives the values of the plain model."
        OutputDtype "same-output.dtype": "Forward gives the dtype and shape of the plain model."
        OutputContainers "same-output.containers": "Inputs and outputs keep their container types."
    }
    SameState [General] {
        StateNames "same-state.names":
            "The model has the tensor names that it should have, each as the right kind of parameter or buffer."
        StateMetadata "same-state.metadata": "Every tensor has the dtype and shape that it should have."
        StateRequiresGrad "same-state.requires-grad":
            "Every parameter has the `requires_grad` that it should have."
        StateValues "same-state.values": "Every tensor has the value that it should have, byte for byte."
    }
    TiesHold [General] {
        TiesStorage "ties-hold.storage": "Tied parameters that are resident on one device share storage."
        TiesBuffers "ties-hold.buffers" [Derails]:
            "Tied buffers that are resident on one device share storage."
        TiesWrite "ties-hold.write": "A write is seen through all aliases."
        TiesSeparate "ties-hold.separate":
            "Tensors that are not tied share no storage, and a write is seen through no other name."
    }
    Placement [General] {
        PlacementParameters "placement.parameters": "Parameters rest where the map says."
        PlacementBuffers "placement.buffers":
            "Buffers rest where the map says, or where their module runs if they are not offloaded."
        PlacementExecution "placement.execution": "Modules with tensors run on their execution device."
        PlacementScope "placement.scope":
            "Inside a scope that loads a module, its tensors are on its execution device."
        PlacementAnswers "placement.answers":
            "Questions about a module's device and offloading get true answers."
        PlacementFunctions "placement.functions":
            "A graph's function or method gets its arguments on the first accelerator among them; the originals stay put."
    }
    AcceptsValid [Derails] {
        ValidNoError "accepts-valid.no-error": "A valid step does not raise."
        ValidNoCrash "accepts-valid.no-crash": "No step ends the process."
        ValidNoHang "accepts-valid.no-hang": "Every step returns."
    }
    FailsClosed {
        ClosedRefused "fails-closed.refused" [Derails]: "An invalid step is refused."
        ClosedUnchanged "fails-closed.unchanged" [Derails]: "A refused step changes nothing."
        ClosedTyped "fails-closed.typed": "The type of the error says why the step was refused."
    }
    MapValid {
        MapCovers "map-valid.covers" [Derails]:
            "A planned or inferred map covers every tensor, with names and devices that exist."
        MapTies "map-valid.ties" [Derails]: "A planned map keeps ties, views and shared modules together."
        MapBudgets "map-valid.budgets": "A planned map respects the budgets in real bytes."
        MapNoSplit "map-valid.no-split": "A planned map gives each module of a no-split class one target."
        MapMatches "map-valid.matches": "An inferred map says where each parameter rests, and in a scattered model each persistent buffer."
        MapRuns "map-valid.runs" [Derails]: "A planned or inferred map can be dispatched and run."
    }
    RoundTrip {
        TripState "round-trip.state":
            "The state read from a model has every parameter and persistent buffer, with its value, under each name."
        TripSaved "round-trip.saved":
            "A saved checkpoint has every parameter and persistent buffer, with its value, and nothing else."
        TripTiesOnce "round-trip.ties-once": "A saved checkpoint has each tie once."
        TripLoaded "round-trip.loaded": "A loaded model has the checkpoint's values and the skeleton's ties."
        TripUntouched "round-trip.untouched": "A checkpoint that was loaded is never modified."
    }
    CleanRemoval [Derails] {
        RemovalPlain "clean-removal.plain":
            "Removal leaves every tensor resident on the CPU with its value, and no hook or wrapper of the library's."
        RemovalTies "clean-removal.ties": "Removal leaves tied parameters tied."
        RemovalHooks "clean-removal.hooks": "Removal leaves the user's own hooks in place."
    }
    BoundedMemory [General] {
        MemoryTieOnce "bounded-memory.tie-once":
            "A parameter with several names is on a device once: between steps, and at every moment of placing."
        MemoryLoadedTieOnce "bounded-memory.loaded-tie-once":
            "An offloaded tie is loaded on a device once at a time."
        MemoryPeak "bounded-memory.peak":
            "During a forward, a device holds only resident tensors, those of running modules, and activations."
        MemoryLeak "bounded-memory.leak":
            "Between steps, a device holds only resident tensors, open scopes and open transactions."
        MemoryHost "bounded-memory.host":
            "Between steps, the host holds only its own tensors, open scopes and open transactions."
        MemoryDisk "bounded-memory.disk":
            "A step writes to the offload folders only what is offloaded to disk."
        MemoryDiskFreed "bounded-memory.disk-freed":
            "What is no longer offloaded to disk is deleted from there."
        MemoryMoved "bounded-memory.moved" [OptIn]:
            "A step copies between devices only the tensors that it works on, and each no more often than it must."
        MemoryRead "bounded-memory.read" [OptIn]: "A step reads from disk only the tensors that it works on."
        MemoryAllocated "bounded-memory.allocated" [OptIn]:
            "In all, a step allocates no more than a few copies of the tensors that it works on."
    }
    Recovers [Derails] {
        RecoversForward "recovers.forward": "After a fault in a forward, the state is as before."
        RecoversSurgery "recovers.surgery":
            "After a fault in a check-out, commit, rollback or update, the state is as before."
        RecoversLayout "recovers.layout": "After a fault in any other step, the state is as before."
        RecoversMemory "recovers.memory": "After a fault, nothing is leaked on a device or on disk."
        RecoversNextStep "recovers.next-step": "After a fault, the same step works when it is tried again."
    }
    NoRace [General] {
        RaceStreams "no-race.streams":
            "Two streams use a live tensor only in an order that CUDA guarantees, unless both just read it."
        RaceReuse "no-race.reuse": "Freed device memory cannot go to a new tensor while another stream still uses it."
        RaceHost "no-race.host": "The host neither reads what a copy has yet to write, nor changes what one still uses."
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
