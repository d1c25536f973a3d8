//! Reading safetensors files without a copy, and writing files that vanish unless they are kept.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fs::{self, File},
    io::{BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use tch::{Device, Kind, Tensor};

use crate::error::{InFile, malformed};
use crate::{AtPath, ErrorKind, Meta, Result};

/// Data starts at torch's own alignment. Kernels choose their code path by alignment, so a mapped
/// tensor could otherwise give other bits than a resident one.
const ALIGNMENT: usize = 64;
/// The safetensors format's limit, which keeps a corrupt length from exhausting memory.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Tensors are written in pieces, so that a large one is not held twice.
const CHUNK_ELEMENTS: i64 = 1 << 18;

const DTYPES: [(Kind, Dtype); 15] = [
    (Kind::Bool, Dtype::BOOL),
    (Kind::Uint8, Dtype::U8),
    (Kind::Int8, Dtype::I8),
    (Kind::Int16, Dtype::I16),
    (Kind::Int, Dtype::I32),
    (Kind::Int64, Dtype::I64),
    (Kind::Float8e4m3fn, Dtype::F8_E4M3),
    (Kind::Float8e5m2, Dtype::F8_E5M2),
    (Kind::Float8e4m3fnuz, Dtype::F8_E4M3FNUZ),
    (Kind::Float8e5m2fnuz, Dtype::F8_E5M2FNUZ),
    (Kind::Half, Dtype::F16),
    (Kind::BFloat16, Dtype::BF16),
    (Kind::Float, Dtype::F32),
    (Kind::Double, Dtype::F64),
    (Kind::ComplexFloat, Dtype::C64),
];

/// A safetensors file in a private mapping, which lasts as long as any tensor that views it.
pub(crate) struct Mapped {
    path: PathBuf,
    pub header: Metadata,
    bytes: Tensor,
    data_start: usize,
}

impl Mapped {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).in_file(path)?;
        let size = file.metadata().in_file(path)?.len();
        let mut length = [0; 8];
        file.read_exact(&mut length).in_file(path)?;
        let length = u64::from_le_bytes(length);
        if length > size.min(MAX_HEADER_BYTES) {
            return Err(malformed(path, "not a safetensors file"));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header).in_file(path)?;
        let data_start = size_of::<u64>() + header.len();
        let header: Metadata = serde_json::from_slice(&header).in_file(path)?;
        if data_start.checked_add(header.data_len()) != Some(size as usize) {
            return Err(malformed(path, "the file does not have the size that its header gives"));
        }
        let name = path.to_str().ok_or_else(|| malformed(path, "torch can only map paths that are UTF-8"))?;
        let bytes = Tensor::f_from_file(name, false, size as i64, (Kind::Uint8, Device::Cpu))?;
        Ok(Self { path: path.to_owned(), header, bytes, data_start })
    }

    /// The bytes of a tensor, as they lie in the file, with its dtype and shape.
    pub fn raw(&self, name: &str) -> Result<(Tensor, Kind, Vec<i64>)> {
        let info = self.header.info(name).ok_or_else(|| malformed(&self.path, format!("no `{name}`")))?;
        let Some(&(kind, _)) = DTYPES.iter().find(|(_, dtype)| *dtype == info.dtype) else {
            return Err(malformed(&self.path, format!("tch has no dtype {}", info.dtype)));
        };
        let (start, end) = info.data_offsets;
        let bytes = self.bytes.f_narrow(0, (self.data_start + start) as i64, (end - start) as i64)?;
        Ok((bytes, kind, info.shape.iter().map(|&size| size as i64).collect()))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let (mut bytes, kind, shape) = self.raw(name)?;
        if bytes.numel() == 0 {
            return Ok(Tensor::f_empty(shape, (kind, Device::Cpu))?);
        }
        // Other writers need not align their data.
        if !bytes.data_ptr().addr().is_multiple_of(kind.elt_size_in_bytes()) {
            bytes = bytes.f_to_device_(Device::Cpu, Kind::Uint8, false, true)?;
        }
        Ok(bytes.f_view_dtype(kind)?.f_reshape(shape)?)
    }
}

/// A file that we created, complete and synced. It is deleted when this is dropped.
pub(crate) struct OwnedFile {
    pub path: PathBuf,
    kept: bool,
}

impl OwnedFile {
    /// Never overwrites a file.
    fn create(path: PathBuf, fill: impl FnOnce(&mut dyn Write, &Path) -> Result<()>) -> Result<Self> {
        let file = File::create_new(&path).in_file(&path)?;
        let owned = Self { path, kept: false };
        let mut writer = BufWriter::new(&file);
        fill(&mut writer, &owned.path)?;
        writer.flush().and_then(|()| file.sync_all()).in_file(&owned.path)?;
        Ok(owned)
    }

    pub fn json(path: PathBuf, json: &serde_json::Value) -> Result<Self> {
        Self::create(path, |writer, path| writeln!(writer, "{json}").in_file(path))
    }

    /// Writes a safetensors file, asking `read` for one entry's tensor at a time, by its position.
    pub fn tensors(
        path: PathBuf,
        entries: &[(&str, &Meta)],
        read: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<Self> {
        // With the widest elements first, every tensor is aligned.
        let mut order: Vec<_> = (0..entries.len()).collect();
        order.sort_by_key(|&index| Reverse(entries[index].1.kind.elt_size_in_bytes()));
        let header = header(&path, order.iter().map(|&index| entries[index]))?;
        Self::create(path, |writer, path| {
            writer.write_all(&header).in_file(path)?;
            order.iter().try_for_each(|&index| write_elements(writer, path, &read(index)?))
        })
    }

    pub fn keep(mut self) {
        self.kept = true;
    }

    /// Takes the place of `target` in one atomic step.
    pub fn rename_to(self, target: &Path) -> Result<()> {
        fs::rename(&self.path, target).in_file(target)?;
        self.keep();
        Ok(())
    }
}

impl Drop for OwnedFile {
    fn drop(&mut self) {
        if !self.kept {
            // There is no one to tell, and removing or recovering the store tries again.
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(crate) fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|handle| handle.sync_all()).in_file(folder)
}

pub(crate) fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_slice(&fs::read(path).in_file(path)?).in_file(path)
}

/// The names and files in an index's `weight_map`. An index cannot point outside its own folder.
pub(crate) fn weight_map(index: &serde_json::Value, path: &Path) -> Result<HashMap<String, PathBuf>> {
    let names = index["weight_map"].as_object().ok_or_else(|| malformed(path, "no `weight_map`"))?;
    let locate = |file: &serde_json::Value| match file.as_str() {
        Some(file) if Path::new(file).file_name() == Some(file.as_ref()) => Ok(path.with_file_name(file)),
        _ => Err(malformed(path, format!("{file} is not a file name"))),
    };
    names.iter().map(|(name, file)| Ok((name.clone(), locate(file).at(name)?))).collect()
}

fn header<'a>(path: &Path, entries: impl Iterator<Item = (&'a str, &'a Meta)>) -> Result<Vec<u8>> {
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, meta) in entries {
        let dtype = DTYPES.iter().find(|(kind, _)| *kind == meta.kind);
        let &(_, dtype) = dtype.ok_or(ErrorKind::Usage("safetensors cannot hold the tensor's dtype"))?;
        let shape = meta.shape.iter().map(|&size| size as usize).collect();
        let data_offsets = (end, end + meta.bytes() as usize);
        end = data_offsets.1;
        infos.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets }));
    }
    let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let header = Metadata::new(Some(notes), infos).map_err(|error| malformed(path, error))?;
    let mut json = serde_json::to_vec(&header).in_file(path)?;
    json.resize((size_of::<u64>() + json.len()).next_multiple_of(ALIGNMENT) - size_of::<u64>(), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

fn write_elements(writer: &mut dyn Write, path: &Path, tensor: &Tensor) -> Result<()> {
    let flat = tensor.f_to_device(Device::Cpu)?.f_reshape([-1])?;
    let (count, mut bytes) = (flat.numel() as i64, Vec::new());
    for start in (0..count).step_by(CHUNK_ELEMENTS as usize) {
        let chunk = flat.f_narrow(0, start, CHUNK_ELEMENTS.min(count - start))?;
        bytes.resize(chunk.numel() * chunk.kind().elt_size_in_bytes(), 0);
        chunk.f_copy_data_u8(&mut bytes, chunk.numel())?;
        writer.write_all(&bytes).in_file(path)?;
    }
    Ok(())
}
