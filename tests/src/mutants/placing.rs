//! Bugs in dispatching, offloading, converting and removing.

use offcheck_protocol::{self as wire, Action, Clause::*, Target};
use offcheck_reference::{Dispatch, Layout, Tier, Weight};
use tch::Kind;

use super::{Mutant, cpu, sim};
use crate::{entry::Entry, turn::raise};

pub const MUTANTS: &[Mutant] = &[
    sim("dispatch-unties", TiesStorage, "Each name of a tie is moved to an accelerator alone.", |turn| {
        if turn.placed() {
            turn.each(|each| each.is_alias && each.is_parameter() && each.on_accelerator(), Entry::untie)?;
        }
        Ok(())
    }),
    cpu("dispatch-unties-buffers", TiesBuffers, "Placing keeps only the ties of parameters.", |turn| {
        if turn.placed() {
            turn.each(|each| each.is_alias && !each.is_parameter() && !each.is_offloaded(), Entry::untie)?;
        }
        Ok(())
    }),
    cpu("offload-thaws", StateRequiresGrad, "A frozen parameter is trainable once offloaded.", |turn| {
        let frozen = |each: &Entry| each.is_parameter() && !each.meta.requires_grad;
        if turn.placed() {
            turn.each(
                |each| frozen(each) && each.is_offloaded() && each.meta.kind == Kind::Float,
                |each, model| {
                    model.replace_tensor(&each.name, Weight::new(each.read(model)?).requires_grad(true))
                },
            )?;
        }
        Ok(())
    }),
    cpu("disk-reshapes-scalars", StateMetadata, "A scalar comes back from disk with shape [1].", |turn| {
        if turn.placed() {
            turn.each(
                |each| each.on_disk() && each.meta.shape.is_empty(),
                |each, model| each.rebind(model, each.read(model)?.f_reshape([1])?),
            )?;
        }
        Ok(())
    }),
    cpu("disk-rounds-doubles", StateValues, "An f64 tensor goes to disk by way of f32.", |turn| {
        if turn.placed() {
            turn.each(
                |each| each.on_disk() && each.meta.kind == Kind::Double,
                |each, model| model.update(&each.name, &each.read(model)?.f_to_kind(Kind::Float)?),
            )?;
        }
        Ok(())
    }),
    cpu("disk-ignores-strides", StateValues, "A transposed tensor is written in storage order.", |turn| {
        if !turn.is_placing() {
            return Ok(());
        }
        let mut scrambled = Vec::new();
        for each in turn.entries(|each| each.meta.shape.len() == 2 && !each.is_offloaded()) {
            if let Some(tensor) = turn.model().tensor(&each.name)?.in_slot()?.filter(|it| !it.is_contiguous())
            {
                let value = each.read(turn.model())?.f_transpose(0, 1)?.f_reshape(tensor.size())?;
                scrambled.push((each.name, value));
            }
        }
        if turn.run() {
            let on_disk = turn.entries(Entry::on_disk);
            scrambled.retain(|(name, _)| on_disk.iter().any(|each| each.name == *name));
            scrambled.iter().try_for_each(|(name, value)| turn.model().update(name, value))?;
        }
        Ok(())
    }),
    cpu("disk-rejects-empty", ValidNoError, "A tensor with no elements cannot go to disk.", |turn| {
        if turn.placed() && !turn.entries(|each| each.on_disk() && each.meta.bytes() == 0).is_empty() {
            raise("cannot map an empty file")?;
        }
        Ok(())
    }),
    cpu(
        "tensor-keys-miss-disk",
        PlacementParameters,
        "Only a module's key sends anything to disk.",
        |turn| {
            let Action::Dispatch { .. } = turn.action else { return Ok(()) };
            let parameters = turn.entries(Entry::is_parameter);
            turn.run_edited(|action| {
                let Action::Dispatch { map, .. } = action else { return };
                for (key, target) in map {
                    if *target == Target::Disk && parameters.iter().any(|each| each.name == *key) {
                        *target = Target::CPU;
                    }
                }
            })
        },
    ),
    cpu("offload-skips-buffers", PlacementBuffers, "Forced offload ignores the buffers option.", |turn| {
        turn.run_edited(|action| {
            if let Action::Offload { layout, .. } = action {
                layout.buffers = false;
            }
        })
    }),
    sim("runs-on-first-device", PlacementExecution, "With no buffer to go by, cuda:0 is assumed.", |turn| {
        let Action::Offload { module, device: wire::Device::Cuda(1), .. } = turn.action else {
            return Ok(());
        };
        let guesses = module.is_empty() && turn.entries(|each| !each.is_parameter()).is_empty();
        turn.run_edited(|action| {
            if let (Action::Offload { device, .. }, true) = (action, guesses) {
                *device = wire::Device::Cuda(0);
            }
        })
    }),
    cpu("one-device-gets-hooks", CollapseNoHooks, "Only a map with one key counts as one device.", |turn| {
        turn.run_edited(|action| {
            if let Action::Dispatch { map, force, .. } = action {
                *force |= map.len() > 1;
            }
        })
    }),
    cpu("second-dispatch-ignored", PlacementParameters, "An offloaded model keeps its old map.", |turn| {
        if let Action::Dispatch { map, .. } = turn.action
            && !turn.entries(|each| each.is_parameter() && each.is_offloaded()).is_empty()
        {
            turn.run_instead(&Action::CheckMap { map: map.clone() });
        }
        Ok(())
    }),
    cpu("convert-leaves-disk", PlacementParameters, "Converting reads the disk store into memory.", |turn| {
        if *turn.action == Action::Convert && turn.run() {
            turn.each(
                |each| each.on_disk() && each.is_parameter(),
                |each, model| model.offload(each.module(), Tier::Memory, each.runs_on, &Layout::default()),
            )?;
        }
        Ok(())
    }),
    cpu(
        "removal-leaves-hooks",
        RemovalPlain,
        "Removal brings the tensors back but keeps the hooks.",
        |turn| {
            if *turn.action == Action::Remove && !turn.entries(Entry::is_offloaded).is_empty() && turn.run() {
                let map = [(String::new(), offcheck_reference::Target::CPU)].into();
                turn.model().dispatch(&Dispatch { map, force: true, ..Dispatch::default() })?;
            }
            Ok(())
        },
    ),
    cpu("removal-unties", RemovalTies, "Removal reads each name of a tie from disk alone.", |turn| {
        if *turn.action != Action::Remove {
            return Ok(());
        }
        let aliases = turn.entries(|each| each.is_alias && each.is_parameter() && each.on_disk());
        if turn.run() {
            aliases.iter().try_for_each(|each| each.untie(turn.model()))?;
        }
        Ok(())
    }),
];
