//! Tensors in named shared memory.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::dtype::DType;
use crate::error::Result;
use crate::storage::shared_memory::Segment;
use crate::tensor::{Layout, Provenance, RawTensor};

/// A [`RawTensor`], which it derefs to, in shared memory that other processes attach by name.
///
/// The memory holds bare row-major elements, as Python's `multiprocessing.shared_memory` and
/// portal's `SharedArray` expect. The process that created it removes the name when it drops the
/// last clone, slice or view; an attacher or a forked child never does. The memory itself lasts
/// until nobody has it mapped. Off Unix, creating and attaching fail as
/// [`Unsupported`](crate::ErrorKind::Unsupported).
#[derive(Clone)]
pub struct SharedTensor {
    tensor: Arc<RawTensor>,
    segment: Arc<Segment>,
}

impl SharedTensor {
    /// Allocates a tensor of zeros under a random name, which only this user can attach. All of its
    /// pages are reserved now, so a lack of room is an error here and never a signal later.
    pub fn create(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::create_as(None, Layout::contiguous(dtype, shape)?)
    }

    /// Like [`create`](Self::create), under a name that must not be in use.
    pub fn create_named(name: &str, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::create_as(Some(name), Layout::contiguous(dtype, shape)?)
    }

    /// Maps the shared memory called `name`, for reading and writing. Nothing is copied. The memory
    /// does not record a dtype or a shape, so all that can be checked is that it is large enough.
    ///
    /// # Safety
    ///
    /// Nothing shrinks the memory while it is attached, and this process does not have the same
    /// memory mapped as a [`Store`](crate::Store) or in any other way that lends out its bytes.
    #[allow(unsafe_code)]
    pub unsafe fn attach(name: &str, dtype: DType, shape: &[usize]) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { AttachPermit::new() }.attach(name, Layout::contiguous(dtype, shape)?, None)
    }

    /// The name to attach it by, with no leading slash.
    pub fn name(&self) -> &str {
        self.segment.name()
    }

    /// Whether this handle, in this process, is the one that removes the name.
    pub fn is_creator(&self) -> bool {
        self.segment.is_creator()
    }

    /// Removes the name now, if this [is the creator](Self::is_creator), so that not even a crash
    /// can leak the memory. Those who have attached keep it.
    pub fn unlink(&self) -> Result<()> {
        self.segment.unlink()
    }

    fn create_as(name: Option<&str>, layout: Layout) -> Result<Self> {
        Ok(Self::over(Segment::create(name, layout.byte_len())?, layout, None))
    }

    fn over(segment: Segment, layout: Layout, numpy_descr: Option<Arc<str>>) -> Self {
        let segment = Arc::new(segment);
        let provenance = Provenance { numpy_descr, ..Provenance::default() };
        Self { tensor: Arc::new(RawTensor::new(segment.memory(), layout, provenance)), segment }
    }
}

impl Deref for SharedTensor {
    type Target = RawTensor;

    fn deref(&self) -> &RawTensor {
        &self.tensor
    }
}

impl fmt::Debug for SharedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedTensor")
            .field("name", &self.name())
            .field("dtype", &self.dtype())
            .field("shape", &self.shape())
            .finish_non_exhaustive()
    }
}

/// Proof that the caller of a public `unsafe fn` has accepted the contract of attaching.
#[derive(Clone, Copy, Debug)]
pub(super) struct AttachPermit(());

#[allow(unsafe_code)]
impl AttachPermit {
    /// # Safety
    ///
    /// As for [`SharedTensor::attach`], for whatever is attached with this permit.
    pub unsafe fn new() -> Self {
        Self(())
    }

    /// `layout` is row-major, from byte zero.
    pub fn attach(
        self,
        name: &str,
        layout: Layout,
        numpy_descr: Option<Arc<str>>,
    ) -> Result<SharedTensor> {
        // SAFETY: the permit's contract.
        let segment = unsafe { Segment::attach(name, layout.byte_len()) }?;
        Ok(SharedTensor::over(segment, layout, numpy_descr))
    }
}
