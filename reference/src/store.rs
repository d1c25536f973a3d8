//! The disk store: one safetensors file per logical tensor, and an index of their names.
//!
//! Each change takes effect by one rename. A write renames a new file over the tensor's, which all
//! of its names share. A change of names renames a new index over the old one.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    path::{Path, PathBuf},
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use rustix::fs::{FlockOperation, flock};
use serde_json::json;
use tch::{Device, Tensor};
use tempfile::TempDir;

use crate::error::{InFile, malformed};
use crate::format::{Mapped, OwnedFile, read_json, sync_folder, weight_map};
use crate::{AtPath, ErrorKind, Meta, Result};

const FORMAT: u64 = 1;
const PREFIX: &str = "offcheck-store-";
const INDEX: &str = "index.json";
/// The name of the one tensor in each file.
const KEY: &str = "value";
/// Half of Linux's default limit on mappings per process. Further files are mapped on each read.
const MAX_CACHED_MAPPINGS: usize = 32_768;
static CACHED_MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// One model's subfolder of an offload folder. Its files keep it alive, and it goes with the last.
pub(crate) struct Store {
    pub parent: PathBuf,
    folder: TempDir,
    /// Locked, which tells `recover` that the owner is alive.
    handle: File,
    next_file: Cell<u64>,
    published: RefCell<BTreeMap<String, String>>,
}

impl Store {
    pub fn create(parent: &Path) -> Result<Rc<Self>> {
        let folder = TempDir::with_prefix_in(PREFIX, parent).in_file(parent)?;
        let handle = File::open(&folder).in_file(folder.path())?;
        // Where the file system has no locks, `recover` cannot take one either, and deletes nothing.
        let _ = flock(&handle, FlockOperation::LockExclusive);
        sync_folder(parent)?;
        let (parent, next_file, published) = (parent.to_owned(), Cell::new(0), RefCell::default());
        Ok(Rc::new(Self { parent, folder, handle, next_file, published }))
    }

    /// Writes a new file, which is not part of the store on disk until an index names it.
    pub fn add(self: &Rc<Self>, meta: &Meta, tensor: &Tensor) -> Result<StoredFile> {
        let name = format!("{}.safetensors", self.next_file.replace(self.next_file.get() + 1));
        let file = write_value(self.folder.path().join(&name), meta, tensor)?;
        Ok(StoredFile { name, file, mapping: RefCell::new(None), store: self.clone() })
    }

    /// Replaces the index with this one, from tensor names to file names.
    pub fn publish(&self, names: BTreeMap<String, String>) -> Result<()> {
        if names != *self.published.borrow() {
            let index = self.folder.path().join(INDEX);
            let json = json!({ "format": FORMAT, "weight_map": names });
            let staged = OwnedFile::json(index.with_extension("tmp"), &json)?;
            // The files must be durable before an index that names them is.
            self.handle.sync_all().in_file(self.folder.path())?;
            self.switch(staged, &index)?;
            self.published.replace(names);
        }
        Ok(())
    }

    /// Deletes the index ahead of the files, so that a kill cannot leave it naming missing ones.
    pub fn retire(&self) {
        let _ = fs::remove_file(self.folder.path().join(INDEX));
    }

    fn switch(&self, staged: OwnedFile, target: &Path) -> Result<()> {
        staged.rename_to(target)?;
        // The change has happened, so an error from here on would be a false report. All that a
        // failed sync risks is that a power cut brings back the earlier state.
        let _ = self.handle.sync_all();
        Ok(())
    }
}

fn write_value(path: PathBuf, meta: &Meta, tensor: &Tensor) -> Result<OwnedFile> {
    OwnedFile::tensors(path, &[(KEY, meta)], |_| Ok(tensor.shallow_clone()))
}

/// The file of one logical tensor.
pub(crate) struct StoredFile {
    pub name: String,
    file: OwnedFile,
    mapping: RefCell<Option<CachedMapping>>,
    store: Rc<Store>,
}

impl StoredFile {
    pub fn is_in(&self, store: &Rc<Store>) -> bool {
        Rc::ptr_eq(&self.store, store)
    }

    pub fn exists(&self) -> bool {
        self.file.path.exists()
    }

    /// A view of the mapped file. The mapping is kept, as remapping would fault in every page again.
    pub fn read(&self) -> Result<Tensor> {
        if let Some(CachedMapping(tensor)) = &*self.mapping.borrow() {
            return Ok(tensor.shallow_clone());
        }
        let mapped = Mapped::open(&self.file.path);
        let tensor =
            mapped.map_err(|error| if self.exists() { error } else { ErrorKind::NoBacking.into() })?;
        let tensor = tensor.tensor(KEY)?;
        self.mapping.replace(CachedMapping::new(&tensor));
        Ok(tensor)
    }

    pub fn replace(&self, meta: &Meta, tensor: &Tensor) -> Result<()> {
        let staged = write_value(self.file.path.with_extension("tmp"), meta, tensor)?;
        self.store.switch(staged, &self.file.path)?;
        self.mapping.take();
        Ok(())
    }
}

struct CachedMapping(Tensor);

impl CachedMapping {
    fn new(tensor: &Tensor) -> Option<Self> {
        let (count, mapping) = (CACHED_MAPPINGS.fetch_add(1, Relaxed), Self(tensor.shallow_clone()));
        (count < MAX_CACHED_MAPPINGS).then_some(mapping)
    }
}

impl Drop for CachedMapping {
    fn drop(&mut self) {
        CACHED_MAPPINGS.fetch_sub(1, Relaxed);
    }
}

/// Reads the stores in an offload folder, as after a crash: for each, every name with its value.
///
/// What an interrupted change left behind is deleted, unless the store's model is still alive.
pub fn recover(folder: impl AsRef<Path>) -> Result<Vec<BTreeMap<String, Tensor>>> {
    let mut stores = Vec::new();
    for path in list(folder.as_ref())? {
        if path.is_dir() && path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX)) {
            stores.extend(recover_store(&path)?);
        }
    }
    Ok(stores)
}

fn recover_store(folder: &Path) -> Result<Option<BTreeMap<String, Tensor>>> {
    let handle = File::open(folder).in_file(folder)?;
    let abandoned = flock(&handle, FlockOperation::NonBlockingLockExclusive).is_ok();
    let index = folder.join(INDEX);
    if !index.try_exists().in_file(&index)? {
        if abandoned {
            fs::remove_dir_all(folder).in_file(folder)?;
        }
        return Ok(None);
    }
    let json = read_json(&index)?;
    let files = match json["format"].as_u64() {
        Some(FORMAT) => weight_map(&json, &index)?,
        Some(found) if found > FORMAT => return Err(ErrorKind::NewerFormat(index, found).into()),
        _ => return Err(malformed(&index, "no known format version")),
    };
    let mut values = BTreeMap::new();
    for (name, file) in &files {
        let tensor = Mapped::open(file).and_then(|mapped| mapped.tensor(KEY)).at(name)?;
        values.insert(name.clone(), tensor.f_to_device_(Device::Cpu, tensor.kind(), false, true).at(name)?);
    }
    let wanted: HashSet<_> = files.values().chain([&index]).collect();
    for leftover in list(folder)?.iter().filter(|path| abandoned && !wanted.contains(path)) {
        fs::remove_file(leftover).in_file(leftover)?;
    }
    Ok(Some(values))
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).in_file(folder)?;
    let mut paths = entries.map(|entry| Ok(entry.in_file(folder)?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
