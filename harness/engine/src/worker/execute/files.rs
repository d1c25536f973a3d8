//! The files of a case. We write and read checkpoints ourselves, so no backend grades its own.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use offcheck_protocol::{DType, Value};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use walkdir::{DirEntry, WalkDir};

use crate::{
    oracle::exact::Checkpoint,
    support::error::{Error, Result},
};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::F64, Dtype::F64),
    (DType::Fp8, Dtype::F8_E4M3),
    (DType::Int64, Dtype::I64),
    (DType::Int8, Dtype::I8),
    (DType::Bool, Dtype::BOOL),
];

/// A case's folder, which goes when this does.
pub struct Files {
    pub folder: PathBuf,
    /// The files of the checkpoints that were loaded, as they were then.
    loaded: Vec<(PathBuf, Vec<u8>)>,
}

impl Files {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, loaded: Vec::new() }
    }

    /// Writes a checkpoint unless the backend did, and returns the path to load.
    pub fn provide(&mut self, checkpoint: &Checkpoint) -> Result<PathBuf> {
        let Checkpoint { folder, shards } = checkpoint;
        create(folder)?;
        let mut index = BTreeMap::new();
        for (number, shard) in (1..).zip(shards) {
            let name = if shards.len() == 1 {
                SINGLE.to_owned()
            } else {
                format!("model-{number:05}-of-{:05}.safetensors", shards.len())
            };
            write(&folder.join(&name), &serialize(shard))?;
            index.extend(shard.keys().map(|key| (key, name.clone())));
        }
        if shards.len() > 1 {
            write(
                &folder.join(INDEX),
                serde_json::json!({ "metadata": {}, "weight_map": index }).to_string().as_bytes(),
            )?;
        }
        for file in files_below(folder) {
            let contents = fs::read(&file).map_err(Error::io("read", &file))?;
            self.loaded.push((file, contents));
        }
        Ok(folder.join(if folder.join(INDEX).exists() { INDEX } else { SINGLE }))
    }

    /// Absent until a checkpoint is loaded. Then the first of its files that has changed, if any.
    pub fn tampered(&self) -> Option<Option<String>> {
        let changed =
            self.loaded.iter().find(|(file, contents)| fs::read(file).ok().as_ref() != Some(contents));
        let name = changed.map(|(file, _)| file.file_name().unwrap_or_default().display().to_string());
        (!self.loaded.is_empty()).then_some(name)
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        // Whatever stays goes with the worker's scratch folder.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

pub fn create(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(Error::io("create", folder))
}

fn write(file: &Path, contents: &[u8]) -> Result<()> {
    fs::write(file, contents).map_err(Error::io("write", file))
}

fn serialize(shard: &BTreeMap<String, Value>) -> Vec<u8> {
    let views = shard.iter().map(|(name, value)| {
        let (_, dtype) =
            DTYPES.into_iter().find(|(ours, _)| *ours == value.dtype).expect("every dtype is listed");
        (
            name,
            TensorView::new(dtype, value.shape.clone(), &value.bytes).expect("the oracle sizes its values"),
        )
    });
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    safetensors::serialize(views, Some(metadata)).expect("valid views serialize")
}

/// What a backend saved in a folder, found as a user would: by the index, or else the single file.
pub fn read_saved(folder: &Path) -> Result<BTreeMap<String, Value>, String> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Ok(index) = fs::read(folder.join(INDEX)) else {
        return if files_below(folder).next().is_none() {
            Ok(BTreeMap::new())
        } else {
            read_shard(folder, SINGLE)
        };
    };
    let Index { weight_map } = serde_json::from_slice(&index).map_err(|error| format!("{INDEX}: {error}"))?;
    let mut saved = BTreeMap::new();
    for file in weight_map.values().collect::<std::collections::BTreeSet<_>>() {
        saved.extend(
            read_shard(folder, file)?.into_iter().filter(|(name, _)| weight_map.get(name) == Some(file)),
        );
    }
    Ok(saved)
}

fn read_shard(folder: &Path, file: &str) -> Result<BTreeMap<String, Value>, String> {
    let bytes = fs::read(folder.join(file)).map_err(|error| format!("{file}: {error}"))?;
    let tensors = SafeTensors::deserialize(&bytes).map_err(|error| format!("{file}: {error}"))?;
    let value = |(name, view): (String, TensorView<'_>)| match DTYPES
        .into_iter()
        .find(|(_, theirs)| *theirs == view.dtype())
    {
        Some((dtype, _)) => {
            Ok((name, Value { dtype, shape: view.shape().to_vec(), bytes: view.data().to_vec().into() }))
        }
        None => {
            Err(format!("{file}: {name} has the dtype {}, which no tensor of the model has", view.dtype()))
        }
    };
    tensors.tensors().into_iter().map(value).collect()
}

/// The bytes of the files below a folder. A file with two names counts once.
pub fn bytes_below(folder: &Path) -> u64 {
    use std::os::unix::fs::MetadataExt;
    // This runs after every step, and an entry of `read_dir` spares the kernel its whole path.
    let (mut sizes, mut folders) = (BTreeMap::new(), vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => folders.push(entry.path()),
                _ => sizes.extend(entry.metadata().map(|file| (file.ino(), file.len()))),
            }
        }
    }
    sizes.values().sum()
}

fn files_below(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = WalkDir::new(folder).min_depth(1).into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(DirEntry::into_path)
}

/// The folders directly in `parent` that hold any file.
pub fn folders_in_use(parent: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
    folders.filter(|folder| files_below(folder).next().is_some()).collect()
}
