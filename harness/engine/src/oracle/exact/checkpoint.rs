//! Steps that read and write checkpoints.

use std::{collections::BTreeMap, path::PathBuf};

use offcheck_protocol::{Action, Answer, DType, Device, DeviceMap, Feature, Refusal, Role, Value, WIDTH};

use super::{
    CellId, Invalid, Named, Net, StepPlan, Valid, World, build::check_compute_dtype, ensure,
    placement::Hooking,
};
use crate::{case::StoredTies, support::values};

/// Small enough that a layer's weight and the next do not share a shard.
const SHARD_BYTES: u64 = 300;

/// A checkpoint for a step to load.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub folder: PathBuf,
    /// What to write into each file. Empty if the backend saved the checkpoint itself.
    pub shards: Vec<BTreeMap<String, Value>>,
}

/// What the backend last saved.
#[derive(Clone, Debug)]
pub struct Saved {
    model: usize,
    edition: usize,
    folder: PathBuf,
    values: BTreeMap<CellId, Value>,
}

impl Net {
    /// The names of each tensor that a checkpoint holds.
    pub fn persistent(&self) -> impl Iterator<Item = (CellId, Vec<Named<'_>>)> {
        self.aliases().into_iter().filter(|(_, names)| names[0].slot.role != Role::NonPersistent)
    }
}

impl World<'_> {
    pub(super) fn read_state(&self, model: usize) -> Valid<StepPlan> {
        let net = &self.nets[model];
        let names = net.persistent().flat_map(|(_, names)| names);
        let state = names.map(|named| (named.path, Some(net.cells[named.cell].value.clone()))).collect();
        Ok(StepPlan::new(Action::ReadState)
            .answering(Answer::State(state))
            .refused_if([(net.any_lost(), Refusal::NoBacking)]))
    }

    pub(super) fn save(&mut self, model: usize, &sharded: &bool) -> Valid<StepPlan> {
        let (net, folder) = (&self.nets[model], self.checkpoint_folder());
        let values: BTreeMap<_, _> =
            net.persistent().map(|(cell, _)| (cell, net.cells[cell].value.clone())).collect();
        // With nothing in it there is no file, or one that means nothing.
        self.saved = (!values.is_empty()).then(|| Saved {
            model,
            edition: net.edition,
            folder: folder.clone(),
            values,
        });
        Ok(StepPlan::new(Action::Save { folder, shard_bytes: sharded.then_some(SHARD_BYTES) })
            .refused_if([(net.any_lost(), Refusal::NoBacking)])
            .with(true, if sharded { Feature::Sharded } else { Feature::SingleFile }))
    }

    #[expect(clippy::too_many_arguments, reason = "one for each key of the step")]
    pub(super) fn load(
        &mut self,
        model: usize,
        given: &Option<DeviceMap>,
        buffers: &bool,
        preload: &[String],
        dtype: &Option<DType>,
        saved: &bool,
        stored: &Option<DType>,
        sharded: &bool,
        ties: &StoredTies,
        extra_key: &bool,
    ) -> Valid<StepPlan> {
        let (map, how) = (
            self.choose_map(model, given.as_ref())?,
            Hooking { force: false, buffers: *buffers, preload, main: self.main },
        );
        let net = &self.nets[model];
        ensure!(net.map_faults(&map).is_empty(), "`load` needs a valid map");
        ensure!(net.persistent().next().is_some(), "the model has nothing to load");
        let whole = |node: &super::Node| {
            node.slot("weight").is_some_and(|slot| slot.cell.is_some())
                && !node.slots.iter().any(|slot| slot.deleted)
        };
        ensure!(
            net.live().all(|(_, node)| !node.is_layer() || whole(node)),
            "a layer that has lost a tensor has no skeleton"
        );
        dtype.iter().chain(stored).try_for_each(|dtype| check_compute_dtype(*dtype))?;
        let skeleton = Action::Build { tree: net.to_wire(net.root, true), device: Device::Cpu };
        let tied = net.persistent().any(|(_, names)| names.len() > 1);
        let meta_tie = net.ties().iter().any(|tie| tie[0].1.role == Role::Parameter);

        let checkpoint = if *saved {
            let plain =
                dtype.is_none() && stored.is_none() && !sharded && *ties == StoredTies::All && !extra_key;
            ensure!(plain, "a `saved` checkpoint is loaded as it is");
            self.restore_saved(model)?
        } else {
            self.make_checkpoint(model, *dtype, *stored, *ties, *extra_key, *sharded)
        };
        self.nets[model].nodes.iter_mut().for_each(|node| node.hooks.clear());
        self.nets[model].cells.iter_mut().for_each(|cell| cell.view_of = None);
        let tags = self.place(model, &map, &how, given.is_none())?;

        // The executor completes the path, since only it can see which files a backend saved.
        let action = Action::Load {
            checkpoint: checkpoint.folder.clone(),
            main: how.main_device(&map),
            map,
            dtype: *dtype,
            layout: self.layout(&how),
        };
        Ok(StepPlan { load: Some((skeleton, checkpoint)), tags, ..StepPlan::new(action) }
            .with(*saved, Feature::Reload)
            .with(!saved, if *sharded { Feature::Sharded } else { Feature::SingleFile })
            .with(tied && (*saved || *ties != StoredTies::All), Feature::TieStoredOnce)
            .with(tied && *ties == StoredTies::Last, Feature::TieStoredLate)
            .with(meta_tie, Feature::MetaTie)
            .with(*extra_key, Feature::ExtraKey)
            .with(dtype.is_some(), Feature::Cast)
            .with([dtype, stored].contains(&&Some(DType::Bf16)), Feature::Bf16)
            .with([dtype, stored].contains(&&Some(DType::F16)), Feature::F16)
            .with([dtype, stored].contains(&&Some(DType::F64)), Feature::F64)
            .with(dtype.is_none() && stored.is_some(), Feature::ForeignDtype))
    }

    fn restore_saved(&mut self, model: usize) -> Valid<Checkpoint> {
        let net = &mut self.nets[model];
        let saved = self.saved.as_ref().filter(|saved| (saved.model, saved.edition) == (model, net.edition));
        let saved = saved.ok_or_else(|| {
            Invalid("`saved` needs a `save` of the model with the names and dtypes that it has now".into())
        })?;
        for (cell, value) in &saved.values {
            net.cells[*cell].value = value.clone();
        }
        Ok(Checkpoint { folder: saved.folder.clone(), shards: Vec::new() })
    }

    /// Gives every persistent tensor a new value, and returns the checkpoint that holds them.
    fn make_checkpoint(
        &mut self,
        model: usize,
        dtype: Option<DType>,
        stored: Option<DType>,
        ties: StoredTies,
        extra_key: bool,
        sharded: bool,
    ) -> Checkpoint {
        let net = &self.nets[model];
        let (mut entries, mut loaded) = (Vec::new(), Vec::new());
        for (id, names) in net.persistent() {
            let (cell, first) = (&net.cells[id], &names[0].path);
            let Value { dtype: own, shape, .. } = &cell.value;
            let cast = own.is_float() && dtype.or(stored).is_some();
            let value = match cast {
                true => values::integers(stored.unwrap_or(*own), shape, &mut self.dice().with(first)),
                false => self.fresh(cell, first),
            };
            loaded.push((id, values::cast(&value, dtype.filter(|_| cast).unwrap_or(*own))));
            let kept = match ties {
                StoredTies::All => &names[..],
                StoredTies::First => &names[..1],
                StoredTies::Last => &names[names.len() - 1..],
            };
            entries.extend(kept.iter().map(|named| (named.path.clone(), value.clone())));
        }
        if extra_key {
            entries.push((
                "not_in_the_model.weight".into(),
                values::integers(DType::F32, &[WIDTH], &mut self.dice()),
            ));
        }
        let net = &mut self.nets[model];
        loaded.into_iter().for_each(|(id, value)| net.cells[id].value = value);
        if let Some(dtype) = dtype {
            (net.dtype, net.edition) = (dtype, net.edition + 1);
        }
        let per_shard = if sharded { entries.len().div_ceil(3) } else { entries.len() };
        let shards = entries.chunks(per_shard).map(|chunk| chunk.iter().cloned().collect()).collect();
        Checkpoint { folder: self.checkpoint_folder(), shards }
    }
}
