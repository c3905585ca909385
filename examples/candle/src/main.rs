//! Loads any model that tensorfile can open into candle tensors.
//!
//! ```text
//! cargo run --release -- path/to/model.gguf
//! ```

use std::collections::HashMap;
use std::error::Error;
use std::path::Path;

use candle_core::{Device, Tensor, WithDType};
use tensorfile::{DType, DTypeKind, Element, Store, bf16, f16};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).ok_or("give the path of a model")?;
    let mut tensors = Vec::from_iter(load(path.as_ref(), &Device::Cpu)?);
    tensors.sort_by(|(a, _), (b, _)| a.cmp(b));
    for (name, tensor) in tensors {
        println!("{name:?}: {:?} {:?}", tensor.dtype(), tensor.dims());
    }
    Ok(())
}

/// Gives what `candle_nn::VarBuilder::from_tensors` takes.
fn load(path: &Path, device: &Device) -> Result<HashMap<String, Tensor>> {
    // candle owns its memory, so there is a copy either way and the safe constructor serves.
    let store = Store::open_unmapped(path)?;
    for (_, why) in store.unreadable() {
        eprintln!("left out: {why}");
    }
    let named = |name: &str| Ok((name.to_owned(), to_candle(&store.tensor(name)?, device)?));
    store.names().map(named).collect()
}

/// Keeps the dtype where candle computes in it, and otherwise takes one that holds the same values.
fn to_candle(tensor: &tensorfile::Tensor, device: &Device) -> Result<Tensor> {
    match tensor.dtype() {
        DType::F16 => copy::<f16>(tensor, device),
        DType::BF16 => copy::<bf16>(tensor, device),
        DType::F64 => copy::<f64>(tensor, device),
        DType::Bool | DType::U8 => copy::<u8>(tensor, device),
        DType::I8 | DType::I16 => copy::<i16>(tensor, device),
        DType::U16 | DType::U32 => copy::<u32>(tensor, device),
        DType::I32 => copy::<i32>(tensor, device),
        // A `u64` that does not fit is an error.
        DType::I64 | DType::U64 => copy::<i64>(tensor, device),
        // The real and imaginary parts become a last axis, as with `torch.view_as_real`.
        dtype if dtype.kind() == DTypeKind::Complex => {
            let part = if dtype == DType::C64 { DType::F32 } else { DType::F64 };
            let pairs = tensor.to_dtype(dtype)?.reshape(&[tensor.shape(), &[1]].concat())?;
            to_candle(&pairs.reinterpret(part)?, device)
        }
        // `f32`, the small floats and the quantized types.
        _ => copy::<f32>(tensor, device),
    }
}

/// Converts, swaps and de-strides in one pass, into a vector that candle then takes over.
fn copy<T: Element + WithDType>(tensor: &tensorfile::Tensor, device: &Device) -> Result<Tensor> {
    Ok(Tensor::from_vec(tensor.to_vec::<T>()?, tensor.shape(), device)?)
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
    use tensorfile::C64;

    use super::*;

    #[test]
    fn values_and_shapes_arrive_whatever_the_dtype() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        let bytes = tensorfile::Tensor::from_vec(vec![-3i8, -2, -1, 0, 1, 2], &[2, 3])?;
        let tensors = [
            ("brain", bytes.to_dtype(DType::BF16)?),
            ("small", bytes.to_dtype(DType::F8E5M2)?),
            ("bytes", bytes),
            ("mask", tensorfile::Tensor::from_vec(vec![true, false], &[2])?),
            ("wave", tensorfile::Tensor::from_vec(vec![C64 { re: 1.0, im: -2.0 }], &[1])?),
        ];
        tensorfile::save(&path, tensors)?;

        let loaded = load(&path, &Device::Cpu)?;
        let values = [[-3.0, -2.0, -1.0], [0.0, 1.0, 2.0]];
        assert_eq!(loaded["brain"].to_vec2::<bf16>()?, values.map(|row| row.map(bf16::from_f32)));
        assert_eq!(loaded["small"].to_vec2::<f32>()?, values);
        assert_eq!(loaded["bytes"].to_vec2::<i16>()?, [[-3, -2, -1], [0, 1, 2]]);
        assert_eq!(loaded["mask"].to_vec1::<u8>()?, [1, 0]);
        assert_eq!(loaded["wave"].to_vec2::<f32>()?, [[1.0, -2.0]]);
        Ok(())
    }

    #[test]
    fn a_gguf_that_candle_wrote_loads_as_candle_dequantizes_it() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.gguf");
        let weights = Tensor::arange(0f32, 1024.0, &Device::Cpu)?.sin()?.reshape((2, 512))?;
        let quantized = QTensor::quantize(&weights, GgmlDType::Q4K)?;
        gguf_file::write(&mut File::create(&path)?, &[], &[("weights", &quantized)])?;

        let loaded = load(&path, &Device::Cpu)?;
        let expected = quantized.dequantize(&Device::Cpu)?;
        assert_eq!(loaded["weights"].to_vec2::<f32>()?, expected.to_vec2::<f32>()?);
        Ok(())
    }
}
