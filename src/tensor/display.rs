//! A line that shows a tensor's first and last values.

use std::fmt;
use std::io::Read;

use super::{Layout, RawTensor, TensorMut, TensorRef};
use crate::dtype::{ByteOrder, C64, C128, DType, DTypeKind, Element};
use crate::error::{IoContext, Result};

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
        let (len, text) = (self.len(), |index| self.value_text(index, "…"));
        if len <= 2 * EDGE {
            return (0..len).map(text).collect();
        }
        let first = (0..EDGE).map(text);
        let last = (len - EDGE..len).map(text);
        first.chain([Ok("...".to_owned())]).chain(last).collect()
    }

    /// The element at a row-major `index`. A long opaque one is cut short with `ellipsis`.
    pub(crate) fn value_text(&self, index: usize, ellipsis: &str) -> Result<String> {
        Ok(match (self.dtype(), self.dtype().kind()) {
            (DType::F64, _) => format!("{:?}", self.value::<f64>(index)?),
            (DType::C64, _) => self.value::<C64>(index)?.to_string(),
            (DType::C128, _) => self.value::<C128>(index)?.to_string(),
            (_, DTypeKind::Bool) => (self.value::<u8>(index)? != 0).to_string(),
            (_, DTypeKind::Unsigned) => self.value::<u64>(index)?.to_string(),
            (_, DTypeKind::Signed) => self.value::<i64>(index)?.to_string(),
            (_, DTypeKind::Opaque) => self.hex(index, ellipsis)?,
            _ => format!("{:?}", self.value::<f32>(index)?),
        })
    }

    fn value<T: Element + bytemuck::Pod>(&self, index: usize) -> Result<T> {
        let per_block = self.dtype().block_elements();
        let mut block = vec![T::zeroed(); per_block];
        let piece = self.layout.grid().piece(index / per_block, 1);
        let conversion = self.conversion(T::DTYPE, ByteOrder::NATIVE)?;
        self.read_grid(&piece, conversion, bytemuck::cast_slice_mut(&mut block))?;
        Ok(block[index % per_block])
    }

    fn hex(&self, index: usize, ellipsis: &str) -> Result<String> {
        const MOST: usize = 16;
        let (dtype, offset) = (self.dtype(), self.layout.grid().piece(index, 1).offset);
        let element = self.relayout(|_| Ok(Layout::contiguous(dtype, &[])?.at(offset)))?;
        let size = element.byte_len();
        let mut bytes = vec![0; size.min(MOST)];
        element.cursor().read_exact(&mut bytes).while_trying("read")?;
        Ok(format!("0x{}{}", hex::encode(bytes), if size > MOST { ellipsis } else { "" }))
    }
}
