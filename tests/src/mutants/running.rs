//! Bugs in forwards, scopes, the user's hooks, and questions about a module.

use offcheck_protocol::{Action, Answer, Clause::*, DType, Device};
use offcheck_reference::{Arg, Args, Order, Result, Scope};
use offcheck_reference_backend::convert;
use tch::Kind;

use super::{Mutant, cpu, sim};
use crate::{
    entry::{self, Entry},
    turn::Turn,
};

pub const MUTANTS: &[Mutant] = &[
    cpu("last-module-stays-loaded", MetaParameters, "A forward does not unload its last module.", |turn| {
        if matches!(turn.action, Action::Forward { .. })
            && turn.scopes().is_empty()
            && turn.run()
            && let Some(last) = turn.entries(|each| each.is_parameter() && each.is_offloaded()).pop()
        {
            turn.model().open_scope(Scope::Load(last.module()))?;
        }
        Ok(())
    }),
    cpu("error-skips-unloading", MetaParameters, "A module's scope stays open after an error.", |turn| {
        if *turn.action == (Action::ExitScope { error: true })
            && matches!(turn.scopes()[..], [Action::LoadModule { .. }])
        {
            turn.succeed();
        }
        Ok(())
    }),
    cpu("load-module-skips-disk", PlacementScope, "A scope does not load a module from disk.", |turn| {
        if let Action::LoadModule { module } = turn.action
            && !turn.entries(|each| each.on_disk() && each.module() == module).is_empty()
            && turn.run()
        {
            turn.model().close_scope()?;
            turn.model().open_scope(Scope::KeepLoaded)?;
        }
        Ok(())
    }),
    cpu(
        "forward-reads-stale-cache",
        OutputValues,
        "Forwards miss an update of an offloaded tensor.",
        |turn| {
            match turn.action {
                Action::Update { .. } => {
                    if let Some(subject) = turn.subject().filter(Entry::is_offloaded) {
                        let old = convert::value(&subject.read(turn.model())?)?;
                        turn.notes.stale = vec![(turn.number, subject.name, old)];
                    }
                }
                Action::Forward { .. } => return forward_with_stale_value(turn),
                _ => turn.notes.stale.clear(),
            }
            Ok(())
        },
    ),
    cpu("output-is-upcast", OutputDtype, "An offloaded bf16 model returns f32.", |turn| {
        if matches!(turn.action, Action::Forward { .. })
            && !turn.entries(Entry::is_offloaded).is_empty()
            && turn.run()
            && let Some(Answer::Output { value, .. }) = &mut turn.outcome.answer
            && value.dtype == DType::Bf16
        {
            *value = convert::value(&convert::tensor(value)?.f_to_kind(Kind::Float)?)?;
        }
        Ok(())
    }),
    cpu("hook-flattens-records", OutputContainers, "A hook rebuilds a named tuple as a plain one.", |turn| {
        let Action::Forward { .. } = turn.action else { return Ok(()) };
        let hooked = turn.model().modules().filter(|(_, module)| module.hook().is_some());
        let hooked: Vec<_> = hooked.map(|(path, _)| path).collect();
        hooked.iter().try_for_each(|path| turn.model().add_hook(path, "flatten", Order::Last, flatten))?;
        turn.run();
        hooked.iter().try_for_each(|path| turn.model().remove_hook(path, "flatten"))
    }),
    sim("function-moves-in-place", PlacementFunctions, "Aligning moves the caller's tensors too.", |turn| {
        turn.run();
        turn.outcome.trace.functions.iter_mut().for_each(|call| call.after.clone_from(&call.received));
        Ok(())
    })
    .doctored(),
    cpu("added-hook-never-runs", OutputValues, "A hook that is added after offloading is skipped.", |turn| {
        if let Action::AddHook { module, hook, .. } = turn.action
            && turn.model().module(module)?.is_offloaded()
        {
            turn.model().add_hook(module, &hook.to_string(), Order::Last, Ok)?;
            turn.succeed();
        }
        Ok(())
    }),
    cpu("remove-hook-takes-all", OutputValues, "Removing one hook removes the module's others.", |turn| {
        if let Action::RemoveHook { module, .. } = turn.action
            && turn.run()
        {
            silence_hooks(turn, |owner| owner == module)?;
        }
        Ok(())
    }),
    cpu("removal-takes-user-hooks", RemovalHooks, "Removing offload removes the user's hooks too.", |turn| {
        if *turn.action == Action::Remove && turn.run() {
            silence_hooks(turn, |_| true)?;
        }
        Ok(())
    }),
    cpu("is-offloaded-by-weight", PlacementAnswers, "A module counts as offloaded by its weight.", |turn| {
        if let Action::IsOffloaded { module } = turn.action
            && turn.run()
        {
            let weights = turn.entries(|each| entry::split(&each.name) == (module, "weight"));
            turn.answer(Answer::Flag(weights.iter().any(Entry::is_offloaded)));
        }
        Ok(())
    }),
    sim("usable-device-says-cpu", PlacementAnswers, "A meta module is said to run on the CPU.", |turn| {
        if let Action::UsableDevice { module } = turn.action
            && turn.run()
            && turn.model().module(module)?.is_offloaded()
        {
            turn.answer(Answer::Device(Device::Cpu));
        }
        Ok(())
    }),
];

/// The store is right before and after, so only the output can give this away.
fn forward_with_stale_value(turn: &mut Turn) -> Result<()> {
    let Some((_, name, old)) = turn.notes.stale.pop().filter(|(model, ..)| *model == turn.number) else {
        return Ok(());
    };
    let new = convert::value(&turn.model().tensor(&name)?.read()?)?;
    if turn.model().update(&name, &convert::tensor(&old)?).is_ok() {
        turn.run();
        turn.model().update(&name, &convert::tensor(&new)?)?;
    }
    Ok(())
}

fn flatten(args: Args) -> Result<Args> {
    let plain = |arg| match arg {
        Arg::Named(class, fields) if class == "namedtuple" => {
            Arg::Tuple(fields.into_iter().map(|(_, field)| field).collect())
        }
        other => other,
    };
    Ok(Args { positional: args.positional.into_iter().map(plain).collect(), ..args })
}

/// Their handles stay valid, as torch's do, so removing one later is no error.
fn silence_hooks(turn: &mut Turn, of: impl Fn(&str) -> bool) -> Result<()> {
    let added = turn.past().filter_map(|past| match past {
        Action::AddHook { module, hook, .. } if of(module) => Some((module.clone(), hook.to_string())),
        _ => None,
    });
    for (module, hook) in added.collect::<Vec<_>>() {
        if turn.model().remove_hook(&module, &hook).is_ok() {
            turn.model().add_hook(&module, &hook, Order::Last, Ok)?;
        }
    }
    Ok(())
}
