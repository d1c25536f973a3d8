//! Loading and saving safetensors checkpoints, whole or in shards, one tensor at a time.

use std::{
    collections::{BTreeMap, HashMap, HashSet, hash_map::Entry},
    path::Path,
    rc::Rc,
};

use serde_json::json;
use tch::{Kind, Tensor};

use crate::format::{Mapped, OwnedFile, read_json, sync_folder, weight_map};
use crate::value::is_float;
use crate::{AtPath, Dispatch, Meta, Model, Replica, Result, Role, Tree, Value};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

type Named<'a> = (String, &'a Rc<Value>);
type Sourced = (Rc<Value>, Rc<Replica>);

impl Model {
    /// Fills the model, usually a skeleton, from a `.safetensors` file or the `.json` index of
    /// several, and places it as [`dispatch`](Self::dispatch) would.
    ///
    /// Floats are cast to `kind`, or else to the model's dtype. Unknown keys are skipped, a tie may
    /// be stored under any of its names, and a tensor that the checkpoint lacks must have a value
    /// already. The files are only read, and are not needed afterwards.
    pub fn load(&mut self, file: impl AsRef<Path>, kind: Option<Kind>, dispatch: &Dispatch) -> Result<()> {
        self.check_map(&dispatch.map)?;
        let files = open(file.as_ref())?;
        let mut loaded = HashMap::new();
        for (name, old) in persistent(&self.tree) {
            if let (Some(file), Entry::Vacant(entry)) = (files.get(&name), loaded.entry(Rc::as_ptr(old))) {
                entry.insert(value_from(file, &name, &old.meta, kind).at(&name)?);
            }
        }
        let mut draft = self.tree.clone();
        for slot in draft.all_slots_mut() {
            if let Some((value, source)) = loaded.get(&Rc::as_ptr(&slot.value)) {
                (slot.value, slot.home) = (value.clone(), Some(source.clone()));
            }
        }
        self.place(draft, dispatch)
    }

    /// A copy on the CPU of each parameter and persistent buffer, under every name. Ties stay tied.
    pub fn state(&self) -> Result<BTreeMap<String, Tensor>> {
        let (mut state, mut copies) = (BTreeMap::new(), HashMap::new());
        for (name, value) in persistent(&self.tree) {
            let copy = match copies.entry(Rc::as_ptr(value)) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(value.detached().at(&name)?),
            };
            state.insert(name, copy.shallow_clone());
        }
        Ok(state)
    }

    /// Saves the parameters and persistent buffers in an existing folder, each tie under its first
    /// name. No file is ever overwritten.
    ///
    /// They go to `model.safetensors`, unless they exceed `shard_bytes`. Then they go to numbered
    /// shards with a `model.safetensors.index.json`, as transformers writes them.
    pub fn save(&self, folder: impl AsRef<Path>, shard_bytes: Option<u64>) -> Result<()> {
        let (folder, mut seen) = (folder.as_ref(), HashSet::new());
        let values: Vec<_> =
            persistent(&self.tree).filter(|(_, value)| seen.insert(Rc::as_ptr(value))).collect();
        let total: u64 = values.iter().map(|(_, value)| value.meta.bytes()).sum();
        let shards = shard(values, shard_bytes.unwrap_or(u64::MAX));
        let (mut written, mut files) = (Vec::new(), BTreeMap::new());
        for (number, shard) in (1..).zip(&shards) {
            let file = match shards.len() {
                1 => SINGLE_FILE.to_owned(),
                count => format!("model-{number:05}-of-{count:05}.safetensors"),
            };
            let entries: Vec<_> = shard.iter().map(|(name, value)| (name.as_str(), &value.meta)).collect();
            let read = |index: usize| shard[index].1.read().at(&shard[index].0);
            written.push(OwnedFile::tensors(folder.join(&file), &entries, read)?);
            files.extend(shard.iter().map(|(name, _)| (name, file.clone())));
        }
        if shards.len() > 1 {
            let index = json!({ "metadata": { "total_size": total }, "weight_map": files });
            written.push(OwnedFile::json(folder.join(INDEX_FILE), &index)?);
        }
        sync_folder(folder)?;
        written.into_iter().for_each(OwnedFile::keep);
        Ok(())
    }
}

fn persistent(tree: &Tree) -> impl Iterator<Item = Named<'_>> {
    tree.all_slots()
        .filter(|(_, _, slot)| slot.role != Role::NonPersistent)
        .map(|(path, _, slot)| (path, &slot.value))
}

/// The file that has each key.
fn open(checkpoint: &Path) -> Result<HashMap<String, Rc<Mapped>>> {
    if checkpoint.extension().is_none_or(|extension| extension != "json") {
        let file = Rc::new(Mapped::open(checkpoint)?);
        return Ok(file.header.offset_keys().into_iter().map(|name| (name, file.clone())).collect());
    }
    let (mut files, mut shards) = (HashMap::new(), HashMap::new());
    for (name, path) in weight_map(&read_json(checkpoint)?, checkpoint)? {
        let shard = match shards.entry(path.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Rc::new(Mapped::open(&path)?)),
        };
        files.insert(name, shard.clone());
    }
    Ok(files)
}

/// A value that is read from `file` when it is placed, so that the model is never in memory whole.
fn value_from(file: &Rc<Mapped>, name: &str, meta: &Meta, kind: Option<Kind>) -> Result<Sourced> {
    let (bytes, stored, shape) = file.raw(name)?;
    meta.require_shape(shape)?;
    let kind = kind.filter(|_| is_float(meta.kind)).unwrap_or(meta.kind);
    let value = Value::new(Meta { kind, ..meta.clone() });
    let (file, name) = (file.clone(), name.to_owned());
    let read = Box::new(move || Ok(file.tensor(&name)?.f_to_kind(kind)?));
    let source = value.adopt(Replica::Source(read, (stored == kind).then_some(bytes)));
    Ok((value, source))
}

fn shard(values: Vec<Named>, limit: u64) -> Vec<Vec<Named>> {
    let (mut shards, mut current, mut size) = (Vec::new(), Vec::new(), 0);
    for (name, value) in values {
        if !current.is_empty() && size + value.meta.bytes() > limit {
            shards.push(std::mem::take(&mut current));
            size = 0;
        }
        size += value.meta.bytes();
        current.push((name, value));
    }
    shards.push(current);
    shards
}
