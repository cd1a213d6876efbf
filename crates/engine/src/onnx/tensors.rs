//! Reads a model's tensors, from its own bytes or from files beside it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

use prost::bytes::Bytes;

use super::proto;
use crate::array::{bytes_of, count, dtype_of};
use crate::{Array, DType, Error, Result};

/// The parts of other files that a model names, each under `location:offset:length`.
pub type Externals = BTreeMap<String, Bytes>;

/// The file of each part.
pub fn locations(externals: &Externals) -> impl Iterator<Item = &str> {
    externals.keys().filter_map(|key| key.rsplitn(3, ':').last())
}

pub struct Reader<'a> {
    /// Where to look for what `externals` lacks.
    pub folder: Option<&'a Path>,
    pub externals: &'a mut Externals,
}

impl Reader<'_> {
    pub fn tensor(&mut self, tensor: &proto::Tensor) -> Result<Array> {
        self.read(tensor).map_err(|error| error.about(format!("the tensor {:?}", tensor.name)))
    }

    fn read(&mut self, tensor: &proto::Tensor) -> Result<Array> {
        let (dtype, shape) =
            (dtype_of(tensor.element.into())?, Vec::from_iter(tensor.shape.iter().map(|&size| size as u64)));
        if tensor.is_external {
            return Array::new(dtype, &shape, self.external(tensor, count(&shape)? * bytes_of(dtype))?);
        } else if !tensor.raw.is_empty() {
            return Array::new(dtype, &shape, tensor.raw.clone());
        }
        match dtype {
            DType::FP32 => Array::of_bits(dtype, &shape, tensor.floats.iter().map(|x| x.to_bits().into())),
            DType::FP64 => Array::of_bits(dtype, &shape, tensor.doubles.iter().map(|x| x.to_bits())),
            DType::INT64 => Array::of_bits(dtype, &shape, tensor.int64s.iter().map(|&x| x as u64)),
            DType::UINT32 | DType::UINT64 => Array::of_bits(dtype, &shape, tensor.uint64s.iter().copied()),
            _ => Array::of_bits(dtype, &shape, tensor.int32s.iter().map(|&x| x as u64)),
        }
    }

    fn external(&mut self, tensor: &proto::Tensor, bytes: u64) -> Result<Bytes> {
        let entry =
            |key: &str| tensor.external.iter().rfind(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key, default| entry(key).map_or(Ok(default), str::parse::<u64>);
        let (Some(location), Ok(offset), Ok(length)) =
            (entry("location"), number("offset", 0), number("length", bytes))
        else {
            bail!("its external data has no location, or an offset or a length that is no number");
        };
        ensure!(length == bytes, "its shape needs {bytes} bytes, and its external data has {length}");
        let key = format!("{location}:{offset}:{length}");
        if !self.externals.contains_key(&key) {
            let Some(folder) = self.folder else { bail!("its data is in the file {location:?}, which is not at hand") };
            self.externals.insert(key.clone(), read_part(folder, location, offset, length)?);
        }
        Ok(self.externals[&key].clone())
    }
}

fn read_part(folder: &Path, location: &str, offset: u64, length: u64) -> Result<Bytes> {
    let outside = || Error::Model(format!("its external data, {location:?}, lies outside the model's folder"));
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let named = folder.join(location);
    let (path, folder) =
        (named.canonicalize().map_err(Error::io(&named))?, folder.canonicalize().map_err(Error::io(folder))?);
    // A link may lead out. Opening a pipe would wait for ever.
    path.starts_with(folder).then_some(()).ok_or_else(outside)?;
    let metadata = path.metadata().map_err(Error::io(&path))?;
    let fits = metadata.is_file() && offset.checked_add(length).is_some_and(|end| end <= metadata.len());
    ensure!(fits, "{location:?} does not hold {length} bytes from offset {offset} on");
    let mut bytes = vec![0; length as usize];
    File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset)).map_err(Error::io(&path))?;
    Ok(bytes.into())
}
