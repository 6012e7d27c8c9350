//! Checkpoints, laid out by hand and read and written through the public API.

mod comfy;
mod companions;
mod damage;
mod experts;
mod folders;
mod gguf;
mod loaders;
mod producers;
mod reading;
mod transposed;
mod writer;
mod writing;

use lowbit::{DType, Device};
use lowbit_checkpoint::{Checkpoint, Output, Result};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// A name, a type, a shape and bytes.
type Stored<'a> = (&'a str, &'a str, &'a [usize], Vec<u8>);

fn safetensors_with(metadata: Value, tensors: &[Stored]) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": metadata}), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn safetensors(tensors: &[Stored]) -> Vec<u8> {
    safetensors_with(json!({"format": "pt"}), tensors)
}

fn singles(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// The header of a file, and the bytes of one tensor.
fn stored(path: &Path, name: &str) -> (Value, Vec<u8>) {
    let bytes = std::fs::read(path).unwrap();
    let length = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..][..length]).unwrap();
    let offset = |end: usize| header[name]["data_offsets"][end].as_u64().unwrap() as usize;
    let data = bytes[8 + length..][offset(0)..offset(1)].to_vec();
    (header, data)
}

struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// A folder with one file of tensors, and a config with this `quantization_config`.
    fn model(&self, quantization: Value, tensors: &[Stored]) -> PathBuf {
        self.put("model/config.json", json!({"quantization_config": quantization}).to_string());
        self.put("model/model.safetensors", safetensors(tensors));
        self.path("model")
    }
}

/// The values of a quantized weight. Loading it whole and converting it in pieces must agree.
fn values(path: &Path, name: &str) -> Result<Vec<f32>> {
    let (input, host, scratch) = (Checkpoint::open(path)?, Device::host(), Scratch::new());
    let whole = input.contents()?.weight(name)?.load(&host)?.dequantize(DType::F32)?;
    lowbit_checkpoint::dequantize(&input, Output::new(&scratch.path("out")), &host, DType::F32)?;
    let pieces = Checkpoint::open(scratch.path("out"))?.entry(name)?.load(&host)?;
    assert!(whole.shape() == pieces.shape() && whole.to_bytes()? == pieces.to_bytes()?);
    Ok(whole.to_vec()?)
}

/// Writes `input` as f32, and gives the number of tensors that were quantized.
fn dequantize(input: &Path, output: &Path) -> Result<usize> {
    let (input, host) = (Checkpoint::open(input)?, Device::host());
    Ok(lowbit_checkpoint::dequantize(&input, Output::new(output), &host, DType::F32)?.0)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, causes: &[&str]) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(causes.iter().all(|cause| message.contains(cause)), "{message}");
    assert!(!message.contains('\n'), "{message}");
}
