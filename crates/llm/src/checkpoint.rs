//! Finds the tensors in a folder's safetensors files, and reads their bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use smalti_kernels::DType;

use crate::{Error, Result};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// Of a header, as the format has it, and of any JSON file.
const LONGEST_TEXT: u64 = 100_000_000;

struct Shard {
    path: PathBuf,
    file: File,
}

/// A row-major array in a file.
#[derive(Clone)]
pub struct Stored {
    shard: Arc<Shard>,
    offset: u64,
    pub element: DType,
    pub shape: Vec<u64>,
}

pub struct Checkpoint {
    /// Those of a type that no model has are errors once they are asked for.
    tensors: BTreeMap<String, Result<Stored, Dtype>>,
}

fn fault(path: &Path, reason: impl Display) -> Error {
    Error::Model(format!("{}: {reason}", path.display()))
}

fn open(path: &Path) -> Result<(File, u64)> {
    // Opening a pipe would wait for its writer.
    let metadata = path.metadata().map_err(|error| fault(path, error))?;
    if !metadata.is_file() {
        return Err(fault(path, "it is not a file"));
    }
    Ok((File::open(path).map_err(|error| fault(path, error))?, metadata.len()))
}

pub fn read_text(path: &Path) -> Result<String> {
    let ((mut file, length), mut text) = (open(path)?, String::new());
    if length > LONGEST_TEXT {
        return Err(fault(path, "it is over 100 MB"));
    }
    file.read_to_string(&mut text).map_err(|error| fault(path, error))?;
    Ok(text)
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    let index = folder.join(INDEX);
    if folder.join(SINGLE).exists() {
        return Ok([SINGLE.into()].into());
    }
    if !index.exists() {
        return Err(fault(folder, format!("it has neither {SINGLE} nor {INDEX}; only safetensors can be read")));
    }
    let json: serde_json::Value = serde_json::from_str(&read_text(&index)?).map_err(|error| fault(&index, error))?;
    let files = json["weight_map"].as_object().ok_or_else(|| fault(&index, "it has no weight_map"))?;
    let is_inside = |name: &&str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    let checked = |name: &serde_json::Value| {
        let inside = name.as_str().filter(is_inside).map(String::from);
        inside.ok_or_else(|| fault(&index, format!("{:.80} is not a file in the model's folder", name.to_string())))
    };
    files.values().map(checked).collect()
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for name in shard_names(folder)? {
            let path = folder.join(name);
            let (file, length) = open(&path)?;
            let (metadata, start) = header(&file, length).map_err(|reason| fault(&path, reason))?;
            let shard = Arc::new(Shard { path, file });
            for (name, info) in metadata.tensors() {
                let element = match info.dtype {
                    Dtype::F32 => Ok(DType::FP32),
                    Dtype::F16 => Ok(DType::FP16),
                    Dtype::BF16 => Ok(DType::BF16),
                    Dtype::F8_E4M3 => Ok(DType::FP8E4NV),
                    other => Err(other),
                };
                let (offset, shape) = (start + info.data_offsets.0 as u64, info.shape.iter().map(|&size| size as u64));
                let stored =
                    element.map(|element| Stored { shard: shard.clone(), offset, element, shape: shape.collect() });
                if tensors.insert(name.clone(), stored).is_some() {
                    return Err(fault(&shard.path, format!("{name} is in another shard too")));
                }
            }
        }
        Ok(Self { tensors })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// `shape` is what `config.json` implies.
    pub fn get(&self, name: &str, shape: &[u64]) -> Result<Stored> {
        match self.tensors.get(name) {
            None => Err(Error::Model(format!("the checkpoint has no tensor {name}"))),
            Some(Err(element)) => Err(Error::Unsupported(format!("{name} is {element:?}, which is not supported"))),
            Some(Ok(stored)) if stored.shape == shape => Ok(stored.clone()),
            Some(Ok(stored)) => {
                Err(Error::Model(format!("{name} has the shape {:?}, but config.json implies {shape:?}", stored.shape)))
            }
        }
    }
}

/// With the offset of the data.
fn header(file: &File, length: u64) -> Result<(Metadata, u64), String> {
    let foreign = |reason: &dyn Display| format!("it is not a whole safetensors file: {reason}");
    let mut size = [0; 8];
    file.read_exact_at(&mut size, 0).map_err(|error| foreign(&error))?;
    if size == *b"version " {
        return Err("it is a Git LFS pointer; fetch the weights with `git lfs pull`".into());
    }
    let size = u64::from_le_bytes(size);
    if size > LONGEST_TEXT || 8 + size > length {
        return Err(foreign(&format!("its header claims {size} bytes")));
    }
    let mut text = vec![0; size as usize];
    file.read_exact_at(&mut text, 8).map_err(|error| foreign(&error))?;
    let metadata: Metadata = serde_json::from_slice(&text).map_err(|error| foreign(&error))?;
    let (present, wanted) = (length - 8 - size, metadata.data_len() as u64);
    if present != wanted {
        return Err(foreign(&format!("it has {present} bytes of data, and its header describes {wanted}")));
    }
    Ok((metadata, 8 + size))
}

impl Stored {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * u64::from(self.element.bits() / 8)
    }

    /// Of a matrix, or of a stack of them, as if they were one below another.
    pub fn rows(&self, start: u64, count: u64) -> Self {
        let columns = self.shape[self.shape.len() - 1];
        let offset = self.offset + start * columns * u64::from(self.element.bits() / 8);
        Self { shard: self.shard.clone(), offset, element: self.element, shape: vec![count, columns] }
    }

    /// Fills `bytes` with its own from `start` on.
    pub fn read(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        self.shard.file.read_exact_at(bytes, self.offset + start).map_err(|error| fault(&self.shard.path, error))
    }
}
