//! The judge, against a backend that is perfect but for one flaw at a time.

mod scene;

use std::{collections::BTreeSet, rc::Rc};

use offcheck_protocol::{
    Answer, Clause,
    Clause::*,
    Container, DType, Device, FunctionCall, Refusal, Rest, Status, Target,
    race::{Access, AccessKind, Accesses, Race, Stream, Wait},
};
use proptest::{prelude::*, test_runner::RngSeed};
use scene::Scene;
use strum::VariantArray;

use super::judge_reopened;
use crate::{case::Capabilities, report::wording::words, source::generate};

/// Three layers, of which `a` and `b` are tied, a pair of tied buffers, and a block.
const TREE: &str = r#"
    modules = [
      { path = "", class = "Top", io = "tuple" },
      { path = "a", kind = "linear" }, { path = "b", kind = "linear" }, { path = "c.d", kind = "linear" },
    ]
    tensors = [{ path = "a.z", role = "buffer" }, { path = "b.z", role = "buffer" }]
    ties = [["a.weight", "b.weight"], ["a.z", "b.z"]]
"#;
const NESTED_TIE: &str = r#"
    modules = [{ path = "a", kind = "linear" }]
    tensors = [{ path = "big", shape = [64, 64], cargo = true }, { path = "a.big", shape = [64, 64], cargo = true }]
    ties = [["big", "a.big"]]
"#;
const GRAPH: &str = r#"modules = [{ path = "", kind = "graph" }, { path = "a", kind = "linear" }]"#;

const DISK: &str = r#"{ op = "offload", to = "disk", device = 0, buffers = true }"#;
const MIXED: &str = r#"{ op = "dispatch", map = { a = 0, b = 0, c = "disk" } }"#;
const ONE_DEVICE: &str = r#"{ op = "dispatch", map = { "" = 0 } }"#;
const FORWARD: &str = r#"{ op = "forward" }"#;
const CHECKOUT: &str = r#"{ op = "checkout", tensor = "a.weight" }"#;
const COMMIT: &str = r#"{ op = "commit", tensor = "a.weight" }"#;
const MISSHAPEN: &str = r#"{ op = "commit", tensor = "a.weight", shape = [1] }"#;
const ROLLBACK: &str = r#"{ op = "rollback", tensor = "a.weight" }"#;
const UPDATE: &str = r#"{ op = "update", tensor = "b.weight" }"#;
const SCOPE: &str = r#"{ op = "load-module", module = "a" }"#;
const REMOVE: &str = r#"{ op = "remove" }"#;
const INFER: &str = r#"{ op = "infer-map" }"#;
const PLAN: &str = r#"{ op = "plan", budgets = { 0 = 400, cpu = 0 }, no_split = ["Block"] }"#;
const SAVE: &str = r#"{ op = "save" }"#;
const LOAD: &str = r#"{ op = "load", map = { "" = "disk" } }"#;

/// A tree, its steps, a flaw in the last of them, and exactly what the flaw breaks.
type Flaw = (&'static str, &'static [&'static str], fn(&mut Scene), &'static [Clause]);

const FLAWS: &[Flaw] = &[
    (TREE, &[DISK, FORWARD], |s| s.race(AccessKind::Read, true), &[RaceStreams]),
    (TREE, &[DISK, FORWARD], |s| s.race(AccessKind::Reuse, true), &[RaceReuse]),
    (TREE, &[DISK, FORWARD], |s| s.race(AccessKind::Read, false), &[RaceHost]),
    (TREE, &[DISK], |s| s.seen("b.bias").device = Some(Device::Cpu), &[MetaParameters]),
    (TREE, &[DISK], |s| s.seen("b.z").device = Some(Device::Cpu), &[MetaBuffers]),
    (TREE, &[DISK, INFER], |s| s.now.cost.traffic.get_or_insert_default().to_devices = 4, &[MemoryMoved]),
    (TREE, &[DISK, FORWARD], |s| s.now.cost.traffic.get_or_insert_default().to_host = 9999, &[MemoryMoved]),
    (
        TREE,
        &[DISK, UPDATE],
        |s| s.now.cost.traffic.get_or_insert_default().allocated = 9999,
        &[MemoryAllocated],
    ),
    (TREE, &[DISK, INFER], |s| s.now.cost.opened = Some(vec![256]), &[MemoryRead]),
    (TREE, &[DISK, SCOPE], |s| s.seen("c.d.bias").device = Some(Device::Cpu), &[]),
    (TREE, &[DISK, CHECKOUT], |s| s.spoil("a.weight"), &[CommitIsolated, StateValues]),
    (
        TREE,
        &[DISK, CHECKOUT],
        |s| s.outcome.answer = s.seen("c.d.weight").value.clone().map(Answer::Value),
        &[CommitIsolated],
    ),
    (TREE, &[DISK, CHECKOUT, COMMIT], |s| s.keep_old("b.weight"), &[CommitApplied, StateValues, TiesWrite]),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT],
        |s| ["a.weight", "b.weight"].into_iter().for_each(|name| s.keep_old(name)),
        &[CommitApplied, StateValues],
    ),
    (TREE, &[DISK, CHECKOUT, MISSHAPEN], |s| s.spoil("a.weight"), &[CommitNoTrace, ClosedUnchanged]),
    (
        TREE,
        &[DISK, SCOPE, CHECKOUT, COMMIT],
        |s| s.seen("a.weight").loaded = s.earlier.models[0].tensors["a.weight"].value.clone(),
        &[CommitInScope, StateValues],
    ),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT, ROLLBACK],
        |s| s.keep_old("b.weight"),
        &[RollbackBytes, StateValues, TiesWrite],
    ),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT, ROLLBACK],
        |s| s.seen("a.weight").rest = Rest::Cpu,
        &[RollbackLayout, PlacementParameters],
    ),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT, ROLLBACK, ROLLBACK],
        |s| s.spoil("a.weight"),
        &[RollbackIdempotent, StateValues],
    ),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT, UPDATE, ROLLBACK],
        |s| s.outcome.status = Status::Done,
        &[RollbackStale, ClosedRefused],
    ),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT, UPDATE, ROLLBACK],
        |s| s.spoil("b.weight"),
        &[RollbackNoTrace, ClosedUnchanged],
    ),
    (TREE, &[INFER], |s| s.answer_map(&[("a", "cpu"), ("b", "cpu"), ("c", "cpu")]), &[CollapseInferred]),
    (
        TREE,
        &[r#"{ op = "plan", budgets = { cpu = 9000 } }"#],
        |s| s.answer_map(&[("", "disk")]),
        &[CollapsePlanned],
    ),
    (
        TREE,
        &[r#"{ op = "plan", budgets = { cpu = 640 } }"#],
        |s| s.answer_map(&[("", "disk")]),
        &[CollapsePlannedTight],
    ),
    (TREE, &[r#"{ op = "plan", budgets = { cpu = 639 } }"#], |s| s.answer_map(&[("", "disk")]), &[]),
    (TREE, &[ONE_DEVICE], |s| s.hook("a"), &[CollapseNoHooks]),
    (TREE, &[DISK, FORWARD], |s| scene::flip(s.output().0), &[OutputValues]),
    (
        TREE,
        &[DISK, FORWARD],
        |s| *s.output().0 = crate::support::values::cast(s.output().0, DType::F16),
        &[OutputDtype],
    ),
    (TREE, &[DISK, FORWARD], |s| *s.output().1 = Some(Container::List), &[OutputContainers]),
    (TREE, &[DISK, FORWARD], |s| s.outcome.trace.calls[0].container = None, &[OutputContainers]),
    (TREE, &[DISK], |s| drop(Rc::make_mut(&mut s.now.models)[0].tensors.remove("a.bias")), &[StateNames]),
    (TREE, &[DISK], |s| s.seen("a.bias").shape = vec![1, 8], &[StateMetadata]),
    (TREE, &[DISK], |s| s.seen("a.bias").requires_grad = false, &[StateRequiresGrad]),
    (TREE, &[DISK], |s| s.seen("a.bias").value = None, &[StateValues]),
    (TREE, &[MIXED], |s| s.seen("b.weight").storage = Some(999), &[TiesStorage]),
    (TREE, &[MIXED], |s| s.seen("b.z").storage = Some(999), &[TiesBuffers]),
    (TREE, &[MIXED], |s| s.seen("b.bias").storage = s.seen("a.bias").storage, &[TiesSeparate]),
    (
        TREE,
        &[DISK, UPDATE],
        |s| s.seen("c.d.weight").value = s.seen("a.weight").value.clone(),
        &[StateValues, TiesSeparate],
    ),
    (TREE, &[MIXED], |s| s.seen("c.d.bias").rest = Rest::Cpu, &[PlacementParameters]),
    (TREE, &[DISK], |s| s.seen("a.z").rest = Rest::Cpu, &[PlacementBuffers]),
    (TREE, &[MIXED, FORWARD], |s| s.outcome.trace.calls[1].device = Device::Cpu, &[PlacementExecution]),
    (TREE, &[DISK, SCOPE], |s| s.seen("a.bias").device = None, &[PlacementScope]),
    (
        TREE,
        &[DISK, r#"{ op = "usable-device", module = "a" }"#],
        |s| s.outcome.answer = Some(Answer::Device(Device::Cpu)),
        &[PlacementAnswers],
    ),
    (GRAPH, &[DISK, FORWARD], |s| s.outcome.trace.functions.push(function([1, 1], [0, 1])), &[]),
    (
        GRAPH,
        &[DISK, FORWARD],
        |s| s.outcome.trace.functions.push(function([0, 0], [0, 1])),
        &[PlacementFunctions],
    ),
    (
        GRAPH,
        &[DISK, FORWARD],
        |s| s.outcome.trace.functions.push(function([1, 1], [1, 1])),
        &[PlacementFunctions],
    ),
    (TREE, &[DISK], |s| s.raise(None), &[ValidNoError]),
    (TREE, &[CHECKOUT, MISSHAPEN], |s| s.outcome.status = Status::Done, &[ClosedRefused]),
    (TREE, &[CHECKOUT, MISSHAPEN], |s| s.raise(Some(Refusal::ReadOnly)), &[ClosedTyped]),
    (
        TREE,
        &[r#"{ op = "dispatch", map = { a = "disk" }, bad_map = true }"#],
        |s| s.hook("a"),
        &[ClosedUnchanged],
    ),
    (TREE, &[PLAN], |s| s.answer_map(&[("a", "disk"), ("b", "disk")]), &[MapCovers]),
    (TREE, &[PLAN], |s| s.answer_map(&[("", "disk"), ("a", "0")]), &[MapTies]),
    (TREE, &[PLAN], |s| s.answer_map(&[("", "0"), ("c", "disk")]), &[]),
    (TREE, &[PLAN], |s| s.answer_map(&[("", "0")]), &[MapBudgets]),
    (TREE, &[PLAN], |s| s.answer_map(&[("", "disk"), ("c.d.bias", "0")]), &[MapNoSplit]),
    (TREE, &[MIXED, INFER], |s| s.answer_map(&[("", "0")]), &[MapMatches]),
    (TREE, &[PLAN, r#"{ op = "dispatch" }"#, FORWARD], |s| s.raise(None), &[MapRuns]),
    (
        TREE,
        &[DISK, r#"{ op = "read-state" }"#],
        |s| s.outcome.answer = Some(Answer::State([].into())),
        &[TripState],
    ),
    (TREE, &[DISK, SAVE], |s| drop(s.saved().remove("a.z")), &[TripSaved]),
    (TREE, &[DISK, SAVE], |s| scene::flip(s.saved().get_mut("a.bias").unwrap()), &[TripSaved]),
    (TREE, &[DISK, SAVE], |s| s.save_as("a.weight", "stray"), &[TripSaved]),
    (TREE, &[DISK, SAVE], |s| s.save_as("a.weight", "b.weight"), &[TripTiesOnce]),
    (TREE, &[LOAD], |s| s.keep_old("a.z"), &[TripLoaded, StateValues]),
    (TREE, &[LOAD, FORWARD], |s| s.now.tampered = Some(Some("model.safetensors".into())), &[TripUntouched]),
    (TREE, &[DISK, REMOVE], |s| s.hook("c"), &[RemovalPlain]),
    (TREE, &[DISK, REMOVE], |s| s.seen("a.bias").device = None, &[RemovalPlain, PlacementParameters]),
    (TREE, &[DISK, REMOVE], |s| s.seen("b.weight").storage = Some(999), &[RemovalTies, TiesStorage]),
    (
        TREE,
        &[DISK, r#"{ op = "add-hook", module = "a" }"#, REMOVE, FORWARD],
        |s| s.outcome.trace.hooks.clear(),
        &[RemovalHooks],
    ),
    (TREE, &[MIXED], |s| s.device().peak += 256, &[MemoryTieOnce]),
    (NESTED_TIE, &[DISK, FORWARD], |s| s.device().peak = 2 * 16384, &[MemoryLoadedTieOnce]),
    (TREE, &[DISK, FORWARD], |s| s.device().peak = 16384, &[MemoryPeak]),
    (TREE, &[DISK, FORWARD], |s| (s.device().live, s.device().peak) = (32, 32), &[MemoryLeak]),
    (TREE, &[DISK], |s| s.now.memory.as_mut().unwrap().host.as_mut().unwrap().live = 32, &[MemoryHost]),
    (TREE, &[DISK, FORWARD], |s| s.now.disk += 1, &[MemoryDisk]),
    (TREE, &[DISK, REMOVE], |s| s.now.disk = 1, &[MemoryDiskFreed]),
    (TREE, &[DISK, FORWARD], |s| s.fault(), &[]),
    (
        TREE,
        &[DISK, FORWARD],
        |s| s.fault_leaving(|s| s.seen("a.bias").device = Some(Device::Cuda(0))),
        &[RecoversForward],
    ),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT],
        |s| s.fault_leaving(|s| s.spoil("b.weight")),
        &[CommitNoTrace, RecoversSurgery],
    ),
    (TREE, &[MIXED], |s| s.fault_leaving(|s| s.hook("a")), &[RecoversLayout]),
    (TREE, &[DISK], |s| s.fault_leaving(|s| s.now.disk += 1), &[RecoversMemory]),
    (TREE, &[DISK], |s| s.fail_again(), &[RecoversNextStep]),
];

const SHARED: &str = r#"modules = [{ path = "a", kind = "linear" }, { path = "b", same_as = "a" }]"#;
const CACHE: &str = r#"
    modules = [{ path = "a", kind = "linear" }]
    tensors = [{ path = "a.cache", role = "non-persistent" }, { path = "a.big", shape = [64, 64], cargo = true }]
"#;
const HOOK: &str = r#"{ op = "add-hook", module = "a" }"#;

/// Flaws next to a clause, of which its sentence says nothing.
const NEAR_MISSES: &[Flaw] = &[
    (TREE, &[DISK, CHECKOUT, COMMIT, ROLLBACK], |s| s.spoil("c.d.bias"), &[StateValues]),
    (
        TREE,
        &[DISK, CHECKOUT, COMMIT, ROLLBACK],
        |s| s.seen("a.weight").requires_grad = false,
        &[StateRequiresGrad],
    ),
    (
        TREE,
        &[DISK, CHECKOUT, MISSHAPEN],
        |s| {
            s.spoil("c.d.bias");
            (s.earlier.models, s.earlier.damaged) = (s.now.models.clone(), true);
        },
        &[],
    ),
    (
        TREE,
        &[MIXED, ONE_DEVICE],
        |s| {
            s.hook("a");
            Rc::make_mut(&mut s.earlier.models)[0].hooked = s.now.models[0].hooked.clone();
        },
        &[],
    ),
    (
        TREE,
        &[DISK, r#"{ op = "read-state" }"#],
        |s| {
            let Some(Answer::State(state)) = &mut s.outcome.answer else { panic!("no state") };
            state.insert("a._extra_state".into(), state["a.bias"].clone());
        },
        &[],
    ),
    (SHARED, &[DISK, SAVE], |s| s.save_as("a.weight", "b.weight"), &[]),
    (CACHE, &[LOAD], |s| s.spoil("a.cache"), &[StateValues]),
    (
        TREE,
        &[r#"{ op = "build" }"#, r#"{ op = "load", model = 1, map = { "" = "cpu" } }"#],
        |s| {
            s.spoil("a.bias");
            s.seen("b.weight").storage = Some(999);
        },
        &[StateValues, TiesStorage],
    ),
    (TREE, &[DISK, REMOVE, HOOK, FORWARD], |s| s.outcome.trace.hooks.clear(), &[]),
    (TREE, &[MIXED], |s| s.device().live += 4, &[]),
    (TREE, &[DISK, FORWARD], |s| s.earlier.disk = 0, &[]),
    (CACHE, &[LOAD], |s| s.now.disk *= 2, &[]),
    (CACHE, &[DISK, FORWARD], |s| (s.earlier.disk, s.now.disk) = (99_999, 99_999), &[]),
];

/// A function that was given one tensor on the CPU (0) and one on an accelerator (1).
fn function(received: [u8; 2], after: [u8; 2]) -> FunctionCall {
    let devices =
        |codes: [u8; 2]| codes.map(|code| [Device::Cpu, Device::Cuda(0)][usize::from(code)]).to_vec();
    FunctionCall { given: devices([0, 1]), received: devices(received), after: devices(after) }
}

fn broken(verdicts: super::Verdicts) -> BTreeSet<Clause> {
    verdicts
        .clauses
        .into_iter()
        .filter(|(_, mismatch)| mismatch.is_some())
        .map(|(clause, _)| clause)
        .collect()
}

#[test]
fn each_flaw_breaks_its_clauses_and_no_other() {
    for (index, (tree, steps, flaw, expected)) in FLAWS.iter().enumerate() {
        let mut scene = Scene::parse(tree, steps);
        assert_eq!(
            broken(scene.judge()),
            BTreeSet::new(),
            "flaw {index} is accused before it is made: {steps:?}"
        );
        flaw(&mut scene);
        assert_eq!(broken(scene.judge()), expected.iter().copied().collect(), "flaw {index}: {steps:?}");
    }
}

#[test]
fn a_clause_demands_no_more_than_its_sentence() {
    for (index, (tree, steps, flaw, expected)) in NEAR_MISSES.iter().enumerate() {
        let mut scene = Scene::parse(tree, steps);
        flaw(&mut scene);
        assert_eq!(broken(scene.judge()), expected.iter().copied().collect(), "flaw {index}: {steps:?}");
    }
}

#[test]
fn every_clause_can_be_broken() {
    let broken: BTreeSet<_> = FLAWS.iter().flat_map(|(_, _, _, clauses)| clauses.iter().copied()).collect();
    let rest: Vec<_> = Clause::VARIANTS.iter().copied().filter(|clause| !broken.contains(clause)).collect();
    // These need a process that dies: see the next test, and the suite of misbehaving workers. The last
    // two need several processes, and the command's tests of ranks break them.
    assert_eq!(rest, [CommitDurable, ValidNoCrash, ValidNoHang, MemoryShared, MemorySharedFreed]);
}

#[test]
fn a_reopened_store_is_all_old_or_all_new() {
    let scene = Scene::parse(TREE, &[DISK, CHECKOUT, COMMIT]);
    let store = |observation: &super::Observation| {
        observation.models[0]
            .tensors
            .iter()
            .map(|(name, seen)| (name.clone(), seen.value.clone().unwrap()))
            .collect::<std::collections::BTreeMap<_, _>>()
    };
    let judge = |store| {
        judge_reopened(&scene.before.nets[0], &scene.taken.nets[0], &store)
            .map(|mismatch| words(CommitDurable, &mismatch)[0].clone())
    };
    let (old, new) = (store(&scene.earlier), store(&scene.now));
    assert_eq!((judge(Ok(old.clone())), judge(Ok(new.clone()))), (None, None));

    let half = new.clone().into_iter().chain([("b.weight".to_owned(), old["b.weight"].clone())]).collect();
    assert_eq!(judge(Ok(half)).unwrap(), "b.weight, against the new value");
    assert_eq!(judge(Ok(new.into_iter().filter(|(name, _)| name != "a.bias").collect())).unwrap(), "a.bias");
    assert_eq!(judge(Err("truncated".into())).unwrap(), "the store");
}

#[test]
fn what_follows_from_an_unclaimed_breach_is_not_held_against_a_backend() {
    let judged = |claims: &[&str]| {
        let mut scene = Scene::parse(TREE, &[DISK, REMOVE]);
        scene.seen("b.weight").storage = Some(999);
        scene.hook("c");
        let claimed = |clause| claims.iter().flat_map(|name| Clause::named(name)).any(|each| each == clause);
        let mut verdicts = scene.judge();
        (verdicts.excuse(claimed), broken(verdicts))
    };
    assert_eq!(judged(&["ties-hold", "clean-removal.plain"]), (true, [RemovalPlain, RemovalTies].into()));
    assert_eq!(
        judged(&["ties-hold", "clean-removal"]),
        (false, [RemovalPlain, RemovalTies, TiesStorage].into())
    );
}

#[test]
fn a_step_is_not_blamed_for_damage_that_nobody_looked_for_before_it() {
    let mut scene = Scene::parse(TREE, &[DISK, CHECKOUT]);
    scene.earlier.values = false;
    scene.spoil("a.bias");
    assert_eq!(broken(scene.judge()), [StateValues].into());
}

#[test]
fn a_race_is_ruled_out_only_where_there_could_have_been_one() {
    let judged = |side_stream, non_blocking| {
        let mut scene = Scene::parse(TREE, &[DISK, FORWARD]);
        (scene.now.order.side_stream, scene.now.order.non_blocking) = (side_stream, non_blocking);
        Vec::from_iter(scene.judge().clauses.into_keys().filter(|clause| *clause >= RaceStreams))
    };
    assert_eq!(judged(false, false), []);
    assert_eq!(judged(true, false), [RaceStreams, RaceReuse]);
    assert_eq!(judged(false, true), [RaceHost]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_perfect_backend_is_never_accused(mut case in generate::cases(&Capabilities::everything(4)), length in 1..12usize) {
        case.steps.truncate(length);
        prop_assume!(!case.steps.is_empty());
        prop_assert_eq!(broken(Scene::of(case).judge()), BTreeSet::new());
    }
}

impl Scene {
    /// A side stream writes a tensor, and then the default stream or the host does this to it.
    fn race(&mut self, kind: AccessKind, on_stream: bool) {
        let [default, side] = [0, 1].map(|number| Stream { device: Device::Cuda(0), number });
        let access = |kind, stream| Access { kind, operator: "copy_".into(), stream, lines: Vec::new() };
        let waiter = on_stream.then_some(default);
        let (first, second) = (access(AccessKind::Write, Some(side)), access(kind, waiter));
        self.now.order.races.push(Race {
            tensor: None,
            device: side.device,
            shape: vec![8],
            accesses: Accesses { first, second, freed_at: Vec::new() },
            missing: Wait { waiter, awaited: side, or_record_stream: false },
        });
    }

    fn answer_map(&mut self, entries: &[(&str, &str)]) {
        let map = entries.iter().map(|(key, target)| (key.to_string(), target.parse::<Target>().unwrap()));
        self.outcome.answer = Some(Answer::Map(map.collect()));
    }
}
