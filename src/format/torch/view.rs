//! A tensor as PyTorch and NumPy describe it, and its translation into a catalog entry.

use super::pickle::Object;
use super::storage::Location;
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Error, Result, bail, error};
use crate::format::{Catalog, Checksum, Entry, Extracted, Placement};
use crate::limits::{Limits, within};

/// Elements within some stored bytes. For `F4`, an element here is a byte that holds two.
pub struct View {
    pub location: Location,
    pub extracted: Option<Extracted>,
    pub dtype: DType,
    pub byte_order: ByteOrder,
    /// In bytes.
    pub skip: u64,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    pub conjugated: bool,
    pub negated: bool,
}

impl View {
    /// Little-endian, row-major elements that start where `location` does.
    pub fn new(location: Location, dtype: DType, shape: Vec<usize>) -> Self {
        Self {
            location,
            extracted: None,
            dtype,
            byte_order: ByteOrder::Little,
            skip: 0,
            strides: row_major(&shape),
            shape,
            conjugated: false,
            negated: false,
        }
    }

    pub fn add_to(mut self, catalog: &mut Catalog, name: &str) -> Result<()> {
        let placement = self.placement()?;
        if self.dtype == DType::F4 {
            let pairs = self.shape.pop().unwrap_or(1);
            self.shape.push(pairs.checked_mul(2).ok_or_else(too_large)?);
        }
        let Self { location: Location { stored, crc32, .. }, dtype, shape, .. } = self;
        let entry = Entry { name, dtype, shape: &shape, stored, placement: Some(&placement) };
        let index = catalog.push(entry)?;
        if let Some(crc32) = crc32 {
            catalog.set_checksum(index, Checksum { crc32, flag_offset: None })?;
        }
        Ok(())
    }

    fn placement(&self) -> Result<Placement> {
        let Self { dtype, conjugated, negated, .. } = *self;
        let is_swapped = self.byte_order == ByteOrder::Big && dtype.block_bytes() > 1;
        let is_opaque = dtype.kind() == DTypeKind::Opaque;
        if (is_opaque || dtype == DType::F4) && (is_swapped || conjugated || negated) {
            bail!(Unsupported, "its {dtype} elements are stored swapped, conjugated or negated");
        }
        let strides = match self.is_row_major() {
            true => None,
            false if dtype == DType::F4 => bail!(
                Unsupported,
                "its 4-bit elements are strided; call `.contiguous()` on it before saving"
            ),
            false => {
                let in_bytes = |stride: &usize| {
                    let bytes = stride.checked_mul(dtype.block_bytes());
                    bytes.and_then(|bytes| isize::try_from(bytes).ok()).ok_or_else(too_large)
                };
                Some(self.strides.iter().map(in_bytes).collect::<Result<_>>()?)
            }
        };
        Ok(Placement {
            byte_order: if is_swapped { ByteOrder::Big } else { ByteOrder::Little },
            // An empty tensor may begin anywhere, even past the end of its storage.
            skip: if self.shape.contains(&0) { 0 } else { self.skip },
            strides,
            deflated: self.location.deflated,
            extracted: self.extracted.clone(),
            conjugated: conjugated && dtype.kind() == DTypeKind::Complex,
            negated,
            ..Placement::default()
        })
    }

    fn is_row_major(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).zip(row_major(&self.shape));
        self.shape.contains(&0) || axes.all(|((&len, &stride), dense)| len == 1 || stride == dense)
    }
}

/// Strides saturate, since the catalog refuses any shape that makes them overflow.
fn row_major(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// Reads a shape or strides: one number for each axis.
pub fn axes(object: Object<'_>, limits: &Limits) -> Result<Vec<usize>> {
    // `torch.Size` is pickled as a call with the tuple for its argument.
    let tuple = object.record().and_then(|size| size.args.get(0)).unwrap_or(object);
    let not_counts = || error!(Malformed, "its shape or strides are not a tuple of whole numbers");
    let items = tuple.sequence().ok_or_else(not_counts)?;
    within!(limits.rank, items.len(), "axes")?;
    let narrow = |count: u64| usize::try_from(count).map_err(|_| too_large());
    items.iter().map(|item| narrow(item.count().ok_or_else(not_counts)?)).collect()
}

pub fn too_large() -> Error {
    error!(Malformed, "its shape, strides or offset reach further than can be addressed")
}
