//! A line that shows a tensor's first and last values.

use std::fmt;

use super::{RawTensor, TensorMut, TensorRef};
use crate::dtype::{ByteOrder, C64, C128, DType, DTypeKind, Element};
use crate::error::Result;
use crate::kernel::Conversion;

/// How many values are shown from each end.
const EDGE: usize = 3;

/// Shows the first and last three values as they are now, reading only those.
///
/// ```
/// let tensor = tensorfile::Tensor::from_vec((0..10u8).collect(), &[2, 5])?;
/// assert_eq!(tensor.to_string(), "tensor([0, 1, 2, ..., 7, 8, 9], dtype=u8, shape=[2, 5])");
/// # Ok::<(), tensorfile::Error>(())
/// ```
impl fmt::Display for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dtype, shape) = (self.dtype(), self.shape());
        match self.edge_values() {
            Ok(values) => {
                write!(f, "tensor([{}], dtype={dtype}, shape={shape:?})", values.join(", "))
            }
            // `to_string` would panic on an error.
            Err(error) => {
                write!(f, "tensor(<{}>, dtype={dtype}, shape={shape:?})", error.message())
            }
        }
    }
}

impl fmt::Display for TensorMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_tensor().fmt(f)
    }
}

impl fmt::Display for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_tensor().fmt(f)
    }
}

impl TensorRef<'_> {
    fn edge_values(&self) -> Result<Vec<String>> {
        let len = self.len();
        if len <= 2 * EDGE {
            return (0..len).map(|index| self.value_text(index)).collect();
        }
        let first = (0..EDGE).map(|index| self.value_text(index));
        let last = (len - EDGE..len).map(|index| self.value_text(index));
        first.chain([Ok("...".to_owned())]).chain(last).collect()
    }

    fn value_text(&self, index: usize) -> Result<String> {
        Ok(match (self.dtype(), self.dtype().kind()) {
            (DType::F64, _) => format!("{:?}", self.value::<f64>(index)?),
            (DType::C64, _) => self.value::<C64>(index)?.to_string(),
            (DType::C128, _) => self.value::<C128>(index)?.to_string(),
            (_, DTypeKind::Bool) => (self.value::<u8>(index)? != 0).to_string(),
            (_, DTypeKind::Unsigned) => self.value::<u64>(index)?.to_string(),
            (_, DTypeKind::Signed) => self.value::<i64>(index)?.to_string(),
            (_, DTypeKind::Opaque) => hex(&self.block(index, self.dtype())?),
            _ => format!("{:?}", self.value::<f32>(index)?),
        })
    }

    fn value<T: Element + bytemuck::Pod>(&self, index: usize) -> Result<T> {
        let per_block = self.dtype().block_elements();
        let block = self.block(index / per_block, T::DTYPE)?;
        Ok(bytemuck::pod_read_unaligned(
            &block[index % per_block * size_of::<T>()..][..size_of::<T>()],
        ))
    }

    fn block(&self, number: usize, dtype: DType) -> Result<Vec<u8>> {
        let conversion: Conversion = self.conversion(dtype, ByteOrder::NATIVE)?;
        let mut bytes = crate::storage::zeroed_vec(conversion.output_block_bytes())?;
        if !bytes.is_empty() {
            self.read_grid(&self.layout.grid().piece(number, 1), conversion, &mut bytes)?;
        }
        Ok(bytes)
    }
}

fn hex(bytes: &[u8]) -> String {
    const MOST: usize = 16;
    let digits: String = bytes.iter().take(MOST).map(|byte| format!("{byte:02x}")).collect();
    format!("0x{digits}{}", if bytes.len() > MOST { "…" } else { "" })
}
