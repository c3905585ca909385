//! Tensors and views: where elements are, and the ways to get at them.

pub(crate) mod ahead;
mod construct;
mod cursor;
mod display;
mod geometry;
mod interop;
mod layout;
mod mutable;
mod paging;
#[allow(unsafe_code)]
mod raw;
mod read;
mod remote;
mod subscript;
mod tiled;
mod view;
mod whole_rows;
pub(crate) mod window;

use std::fmt;
use std::sync::Arc;

pub(crate) use construct::raw_extent;
pub use cursor::ByteCursor;
pub(crate) use layout::Layout;
pub use mutable::TensorMut;
pub use raw::RawTensor;
pub use subscript::Subscript;
pub(crate) use tiled::Compute;
pub use view::{CopyReason, PodView, View, ViewMut};
pub use whole_rows::WholeRows;

use crate::error::{Error, Result};
use crate::format::TensorSpec;
use crate::storage::Buffer;

/// A tensor that borrows nothing. It is `Send + Sync`, and outlives the store that it came from.
pub type Tensor = TensorRef<'static>;

/// Says where elements are: a dtype, a shape, strides and a byte order over some bytes.
///
/// Cloning, slicing and transposing a tensor read nothing and copy nothing. To get at the elements,
/// [`view`](Self::view) them in place or [`read_into`](Self::read_into) a buffer.
/// A tensor that is spread over several files opens one of them when it is sliced down to that file.
///
/// ```
/// use tensorfile::Tensor;
///
/// let matrix = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[2, 3])?;
/// assert_eq!(matrix.select(0, 1)?.view::<i32>()?[..], [4, 5, 6]);
/// assert_eq!(matrix.transpose(0, 1)?.to_vec::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone)]
pub struct TensorRef<'a> {
    buffer: Buffer<'a>,
    /// Lies wholly within `buffer`.
    layout: Layout,
    provenance: Provenance,
}

/// What is known of a tensor besides where its elements are.
#[derive(Clone, Default)]
pub(crate) struct Provenance {
    /// The store that it came from, and its number there.
    pub listed: Option<(Arc<dyn Listing>, usize)>,
    /// Why its buffer is not the bytes that the user has in mind, but a copy or a way to make one.
    pub detached: Option<CopyReason>,
    /// For an opaque dtype, NumPy's `descr` as a Python literal.
    pub numpy_descr: Option<Arc<str>>,
}

/// Knows tensors by number, so that a tensor can be named in errors without owning its name.
pub(crate) trait Listing: Send + Sync {
    fn name(&self, index: usize) -> &str;

    fn blame(&self, index: usize, error: Error) -> Error;
}

impl Provenance {
    fn blame<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match &self.listed {
            Some((listing, index)) => listing.blame(*index, error),
            None => error,
        })
    }
}

/// Equal for two live tensors exactly when they are the same elements of the same bytes.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct TieKey((usize, u64), Layout);

impl<'a> TensorRef<'a> {
    /// The caller has checked that `layout` lies within `buffer`.
    #[inline]
    pub(crate) fn new(buffer: Buffer<'a>, layout: Layout, provenance: Provenance) -> Self {
        let tensor = Self { buffer, layout, provenance };
        match &tensor.buffer {
            Buffer::Tiled(tiled) => tensor.within_one_tile(tiled).unwrap_or(tensor),
            _ => tensor,
        }
    }

    /// The name in its store of the tensor that this is, or is a part of.
    pub fn name(&self) -> Option<&str> {
        self.provenance.listed.as_ref().map(|(listing, index)| listing.name(*index))
    }

    /// The address of the first element, if the elements are in memory or mapped.
    pub fn as_ptr(&self) -> Option<*const u8> {
        let start = match &self.buffer {
            Buffer::Raw(raw) => raw.expose(self.layout.byte_span()).ok()?.cast_const(),
            buffer => buffer.address()?,
        };
        Some(start.wrapping_add(self.layout.offset() as usize))
    }

    /// Whether the elements are in memory or mapped. If not, [`as_ptr`](Self::as_ptr) gives `None`,
    /// or for a [raw tensor](RawTensor) reads them in.
    pub fn is_in_memory(&self) -> bool {
        self.buffer.address().is_some()
    }

    /// For an opaque dtype from NumPy, its `descr` as a Python literal, such as `'<U3'`.
    pub fn numpy_descr(&self) -> Option<&str> {
        self.provenance
            .numpy_descr
            .as_deref()
            .filter(|_| self.dtype().kind() == crate::DTypeKind::Opaque)
    }

    /// Says what an opaque dtype is to NumPy, so that `.npy` and `.npz` files record it.
    pub fn with_numpy_descr(mut self, descr: &str) -> Self {
        self.provenance.numpy_descr = Some(descr.into());
        self
    }

    /// Declares a tensor of this dtype and shape, for a [`Writer`](crate::Writer).
    pub fn spec(&self, name: impl Into<String>) -> TensorSpec {
        let numpy_descr = self.numpy_descr().map(Arc::from);
        TensorSpec { numpy_descr, ..TensorSpec::new(name, self.dtype(), self.shape()) }
    }

    /// `None` for a tensor with no bytes, which is tied to nothing.
    pub(crate) fn tie_key(&self) -> Option<TieKey> {
        let start = self.buffer.identify(self.layout.offset());
        (self.byte_len() > 0).then(|| TieKey(start, self.layout.clone().at(0)))
    }

    fn relayout(&self, change: impl FnOnce(&Layout) -> Result<Layout>) -> Result<Self> {
        let layout = self.provenance.blame(change(&self.layout))?;
        Ok(Self::new(self.buffer.clone(), layout, self.provenance.clone()))
    }

    pub(crate) fn buffer(&self) -> &Buffer<'a> {
        &self.buffer
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }
}

impl fmt::Debug for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.describe("Tensor", f)
    }
}
