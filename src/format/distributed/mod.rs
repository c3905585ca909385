//! The checkpoints of `torch.distributed.checkpoint`, in which each rank saves chunks of tensors.
//!
//! [`native`] reads the pickled metadata of torch's own layout, and [`sharded`] the headers of its
//! sharded safetensors. Both add to one [`ChunkIndex`].

pub(crate) mod manifest;
mod native;
mod sharded;
mod typed;
mod value;

use std::fmt;
use std::ops::Range;

use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

pub(crate) use sharded::is_sharding_key;
pub(crate) use typed::{TYPE, VALUE, parse_typed};
pub(crate) use value::{Plain, parse_plain, parse_saved};

use crate::dtype::DType;
use crate::error::{Error, Quoted, Result, bail};
use crate::limits::{AllocBudget, Limits, within};

/// Where every chunk and plain value of a checkpoint is. Nothing has checked that chunks tile.
pub(crate) struct ChunkIndex {
    /// Relative to the checkpoint's folder, which none leaves.
    pub files: IndexSet<String>,
    pub items: IndexMap<String, Item>,
    /// By an item's name, where it was in the nested state dict.
    pub paths: IndexMap<String, Vec<Step>>,
    pub limits: Limits,
    budget: AllocBudget,
}

pub(crate) enum Item {
    Tensor(ChunkedTensor),
    /// Anything else, as `torch.save` wrote it.
    Value(Location),
    Unreadable(Error),
}

pub(crate) struct ChunkedTensor {
    pub dtype: DType,
    /// `None` if it is recorded nowhere, and so is as far as the chunks reach.
    pub shape: Option<Vec<usize>>,
    pub chunks: Vec<Chunk>,
}

pub(crate) struct Chunk {
    /// Its box: a range of each axis.
    pub ranges: SmallVec<[Range<usize>; 2]>,
    pub location: Location,
    pub framing: Framing,
}

#[derive(Clone)]
pub(crate) struct Location {
    /// A position in [`ChunkIndex::files`].
    pub file: usize,
    pub bytes: Range<u64>,
}

/// What a chunk's bytes are.
#[derive(Clone, Copy)]
pub(crate) enum Framing {
    /// A whole file of `torch.save`.
    Zip,
    /// Row-major, little-endian elements.
    Bare { crc32: Option<u32> },
}

pub(crate) enum Step {
    Key(String),
    Position(usize),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(key) => key.fmt(f),
            Self::Position(position) => position.fmt(f),
        }
    }
}

impl AsRef<[Range<usize>]> for Chunk {
    fn as_ref(&self) -> &[Range<usize>] {
        &self.ranges
    }
}

impl ChunkIndex {
    pub fn new(limits: &Limits) -> Self {
        let (files, items, paths) = Default::default();
        Self { files, items, paths, limits: *limits, budget: AllocBudget::default() }
    }

    /// Adds an item, or more of one that another rank has added. The first rank's plain value stays.
    fn add(&mut self, name: &str, item: Item) -> Result<()> {
        let chunks = if let Item::Tensor(tensor) = &item { tensor.chunks.len() } else { 0 };
        self.budget.claim(chunks * size_of::<Chunk>())?;
        let Some(known) = self.items.get_mut(name) else {
            let limits = &self.limits;
            within!(limits.tensors, self.items.len() + 1, "tensors")?;
            self.budget.claim(AllocBudget::ITEM + name.len())?;
            self.items.insert(name.to_owned(), item);
            return Ok(());
        };
        match (known, item) {
            (Item::Tensor(known), Item::Tensor(more)) => {
                known.extend(more, &self.files).map_err(|error| error.in_tensor(name))?;
            }
            (Item::Value(_), Item::Value(_)) | (Item::Unreadable(_), _) => {}
            (known, unreadable @ Item::Unreadable(_)) => *known = unreadable,
            _ => bail!(Malformed, "{} is a tensor on one rank, but not on another", Quoted(name)),
        }
        Ok(())
    }
}

impl ChunkedTensor {
    fn extend(&mut self, more: Self, files: &IndexSet<String>) -> Result<()> {
        let place = |tensor: &Self| match tensor.chunks.first() {
            Some(chunk) => format!("in {}", Quoted(&files[chunk.location.file])),
            None => "on a rank that has none of it".to_owned(),
        };
        if self.dtype != more.dtype {
            let (here, there) = (place(&more), place(self));
            bail!(Malformed, "it is {} {here}, but {} {there}", more.dtype, self.dtype);
        }
        if let (Some(known), Some(new)) = (&self.shape, &more.shape)
            && known != new
        {
            bail!(
                Malformed,
                "its shape is {new:?} {}, but {known:?} {}",
                place(&more),
                place(self)
            );
        }
        self.chunks.extend(more.chunks);
        Ok(())
    }
}

/// The box that has a corner at `offsets`.
fn ranges(offsets: &[usize], sizes: &[usize]) -> Result<SmallVec<[Range<usize>; 2]>> {
    let range = |(&start, &len): (&usize, &usize)| Some(start..start.checked_add(len)?);
    match offsets.iter().zip(sizes).map(range).collect() {
        Some(ranges) if offsets.len() == sizes.len() => Ok(ranges),
        _ => bail!(Malformed, "a chunk of shape {sizes:?} cannot start at {offsets:?}"),
    }
}

/// PyTorch counts the last axis of 4-bit floats in pairs, and we count it in elements.
fn in_elements(dtype: DType, mut axes: Vec<usize>) -> Vec<usize> {
    if let (DType::F4, Some(last)) = (dtype, axes.last_mut()) {
        *last = last.saturating_mul(2);
    }
    axes
}
