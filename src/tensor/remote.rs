//! Tensors whose bytes are on another machine.

use std::ops::Range;

use super::{Tensor, TensorRef};
use crate::error::Result;
use crate::storage::remote::{Held, Wanted};
use crate::storage::{Buffer, ReadAt};

/// A tensor that can be mapped privately is fetched in multiples of this. A write copies a whole
/// page, and the copy would keep a neighbour's hole for good.
pub(super) const LARGEST_PAGE: u64 = 64 << 10;

/// # Remote tensors
///
/// Every read and view of a tensor from a [`Blob`](crate::Blob) fetches what it needs. These are for
/// a caller that wants to choose when to wait, or needs a pointer.
impl<'a> TensorRef<'a> {
    /// Waits until the elements are in their blob's [local file](crate::Blob::local_file). If that is
    /// mapped, the result [is in memory](Self::is_in_memory), and has a [pointer](Self::as_ptr) as a
    /// local tensor does. Otherwise it is a clone, as it is for any tensor that is not remote.
    pub fn fetch(&self) -> Result<Self> {
        if let Some(fetched) = self.in_local_file(LARGEST_PAGE)? {
            return Ok(fetched);
        }
        self.provenance.blame(self.wanted().fill_local_files()).map(|()| self.clone())
    }

    /// If this lies in a remote file with a mapped copy, fetches its span, widened to multiples of
    /// `unit`, and gives the same tensor over just the span.
    pub(super) fn in_local_file(&self, unit: u64) -> Result<Option<Self>> {
        let (Buffer::Remote(file), false) = (&self.buffer, self.is_empty()) else {
            return Ok(None);
        };
        let (span, wide) = (self.layout.span(), self.span_in_units(unit));
        let wide = wide.start..wide.end.min(file.len());
        Ok(self.provenance.blame(file.borrow(wide.clone()))?.map(|memory| {
            let own = (span.start - wide.start) as usize..(span.end - wide.start) as usize;
            let layout = self.layout.clone().skipping(span.start);
            Self::new(Buffer::Memory(memory.part(own)), layout, self.provenance.clone())
        }))
    }

    fn span_in_units(&self, unit: u64) -> Range<u64> {
        let span = self.layout.span();
        span.start / unit * unit..span.end.next_multiple_of(unit)
    }

    /// Adds the remote bytes that reading all the elements takes.
    pub(crate) fn want(&self, wanted: &mut Wanted) {
        wanted.add_grid(&self.buffer, &self.layout.grid());
    }

    /// For a caller that will read all the elements, a few at a time and in order.
    pub(crate) fn read_ahead(&self) -> Result<Held> {
        self.provenance.blame(self.wanted().fetch())
    }

    /// Tells blobs to start on the elements, and says whether any of them are remote.
    pub(super) fn start_fetching(&self) -> bool {
        let wanted = self.wanted();
        wanted.prefetch();
        !wanted.is_empty()
    }

    fn wanted(&self) -> Wanted {
        Wanted::of(|wanted| self.want(wanted))
    }
}

impl Tensor {
    /// Like [`fetch`](Self::fetch) for each tensor, with the requests of many in flight at once.
    pub fn fetch_all(tensors: &[Self]) -> Result<Vec<Self>> {
        let want = |tensor: &Self, wanted: &mut Wanted| match tensor.buffer.is_mapped() {
            true => wanted.add(&tensor.buffer, tensor.span_in_units(LARGEST_PAGE)),
            false => tensor.want(wanted),
        };
        let with_bytes = tensors.iter().filter(|tensor| !tensor.is_empty());
        Wanted::of(|wanted| with_bytes.for_each(|tensor| want(tensor, wanted)))
            .fill_local_files()?;
        tensors.iter().map(Self::fetch).collect()
    }
}
