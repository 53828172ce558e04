//! Reads one layer of a safetensors checkpoint, and of its experts only those that a rank holds.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;
use tenon::{Float, bf16, f16};

use crate::hub::Hub;
use crate::layer::{Block, Shape};

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

pub(crate) struct Model {
    files: Files,
    config: Value,
}

impl Model {
    pub(crate) fn open(name: &str) -> Result<Self> {
        let files = match Path::new(name).is_dir() {
            true => Files::Folder(name.into()),
            false => Files::Hub(Hub::new(name)?),
        };
        Ok(Self { config: files.json("config.json")?, files })
    }

    pub(crate) fn shape(&self, layer: usize) -> Result<Shape> {
        let number = |key: &str| {
            let number = self.config[key].as_u64().filter(|number| (1..1 << 20).contains(number));
            let problem =
                || format!("config.json has no valid `{key}`: is this a Granite MoE model?");
            number.map(|number| number as usize).with_context(problem)
        };
        let (experts, top_k) = (number("num_local_experts")?, number("num_experts_per_tok")?);
        ensure!(top_k <= experts, "config.json picks {top_k} of only {experts} experts");
        let last = number("num_hidden_layers")? - 1;
        ensure!(layer <= last, "there is no layer {layer}: the model has layers 0 to {last}");
        Ok(Shape {
            hidden: number("hidden_size")?,
            inner: number("intermediate_size")?,
            experts,
            top_k,
        })
    }

    pub(crate) fn block(&self, layer: usize, local: &[u32]) -> Result<Block> {
        let shape @ Shape { hidden, inner, experts, .. } = self.shape(layer)?;
        let tensor = |part: &str, due: &[usize]| {
            let name = format!("model.layers.{layer}.block_sparse_moe.{part}.weight");
            let tensor = self.tensor(&name)?;
            let found = tensor.shape();
            ensure!(found == due, "`{name}` has the shape {found:?}, but config.json says {due:?}");
            Ok(tensor)
        };
        Ok(Block {
            shape,
            router: tensor("router.layer", &[experts, hidden])?.read()?,
            up: tensor("input_linear", &[experts, 2 * inner, hidden])?.read_experts(local)?,
            down: tensor("output_linear", &[experts, hidden, inner])?.read_experts(local)?,
        })
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.files.tensor("model.safetensors", name).or_else(|error| {
            let index = self.files.json("model.safetensors.index.json").map_err(|_| error)?;
            let shard = index["weight_map"][name].as_str();
            self.files.tensor(shard.with_context(|| format!("no shard has `{name}`"))?, name)
        })
    }
}

enum Files {
    Folder(PathBuf),
    Hub(Hub),
}

impl Files {
    /// A file that stands at the start of `bytes`, or at its own start.
    fn open(&self, name: &str, bytes: Option<Range<u64>>) -> Result<File> {
        let (path, start) = match self {
            Self::Folder(folder) => (folder.join(name), bytes.map_or(0, |bytes| bytes.start)),
            Self::Hub(hub) => hub.fetch(name, bytes)?,
        };
        let mut file =
            File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        file.seek(SeekFrom::Start(start))?;
        Ok(file)
    }

    fn json(&self, name: &str) -> Result<Value> {
        let text = std::io::read_to_string(self.open(name, None)?)?;
        serde_json::from_str(&text).with_context(|| format!("{name} is not JSON"))
    }

    fn tensor(&self, file: &str, name: &str) -> Result<Tensor> {
        let invalid = || format!("{file} is not a safetensors file");
        let mut length = [0; 8];
        self.open(file, Some(0..8))?.read_exact(&mut length).with_context(invalid)?;
        let length = u64::from_le_bytes(length);
        ensure!((1..=LONGEST_HEADER).contains(&length), invalid());
        let mut header = vec![0; length as usize];
        self.open(file, Some(8..8 + length))?.read_exact(&mut header).with_context(invalid)?;
        // Parsing it checks that shapes and offsets agree.
        let header: Metadata = serde_json::from_slice(&header).with_context(invalid)?;

        let info = header.info(name).with_context(|| format!("{file} has no tensor `{name}`"))?;
        let place = |offset: usize| (offset as u64).saturating_add(8 + length);
        let (start, end) = (place(info.data_offsets.0), place(info.data_offsets.1));
        let mut data = self.open(file, Some(start..end))?;
        let position = data.stream_position()?;
        ensure!(
            data.metadata()?.len().saturating_sub(position) >= end - start,
            "{file} is cut short"
        );
        Ok(Tensor { name: name.into(), info: info.clone(), data, position })
    }
}

/// A tensor that is still in its file.
pub(crate) struct Tensor {
    name: String,
    info: TensorInfo,
    data: File,
    position: u64,
}

impl Tensor {
    pub(crate) fn in_file(path: &Path, name: &str) -> Result<Self> {
        Files::Folder(PathBuf::new()).tensor(path.to_str().context("a path is not UTF-8")?, name)
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub(crate) fn read<T: Float>(&self) -> Result<Vec<T>> {
        self.read_part(0, 1)
    }

    fn read_experts<T: Float>(&self, experts: &[u32]) -> Result<Vec<T>> {
        let mut values = Vec::new();
        for &expert in experts {
            values.append(&mut self.read_part(expert as usize, self.shape()[0])?);
        }
        Ok(values)
    }

    fn read_part<T: Float>(&self, part: usize, parts: usize) -> Result<Vec<T>> {
        let mut bytes = vec![0; (self.info.data_offsets.1 - self.info.data_offsets.0) / parts];
        (&self.data).seek(SeekFrom::Start(self.position + (part * bytes.len()) as u64))?;
        (&self.data).read_exact(&mut bytes)?;
        Ok(match self.info.dtype {
            Dtype::F32 => convert::<f32, T>(&bytes),
            Dtype::F16 => convert::<f16, T>(&bytes),
            Dtype::BF16 => convert::<bf16, T>(&bytes),
            other => bail!("`{}` is {other:?}, but must be F32, F16 or BF16", self.name),
        })
    }
}

fn convert<Stored: Float, T: Float>(bytes: &[u8]) -> Vec<T> {
    let values =
        bytes.chunks_exact(size_of::<Stored>()).map(bytemuck::pod_read_unaligned::<Stored>);
    values.map(|value| T::from_f32(value.to_f32())).collect()
}
