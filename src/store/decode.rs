//! Entries whose stored bytes are not their elements: deflated, held as text, sign-flipped,
//! quantized, sparse or in chunks.

mod chunked;
mod computed;

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Weak};

use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::format::{Catalog, Computed, Deflated, Extracted, Formula};
use crate::kernel;
use crate::storage::fork::Mutex;
use crate::storage::remote::Wanted;
use crate::storage::{Buffer, Deferred, Memory, MemoryMut, ReadAt, addressable, inflate};
use crate::tensor::{CopyReason, Tensor};

/// How to turn stored bytes into true ones. Entries with equal recipes share the result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    file: usize,
    stored: Range<u64>,
    deflated: Option<Deflated>,
    extracted: Option<Extracted>,
    flips: Option<Flips>,
    /// With the dtype and shape of the result.
    computed: Option<(Arc<Computed>, DType, Vec<usize>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Flips {
    dtype: DType,
    byte_order: ByteOrder,
    conjugate: bool,
    negate: bool,
}

impl Recipe {
    /// `None` for an entry that can be used as it is stored.
    pub fn of(catalog: &Catalog, index: usize) -> Option<Self> {
        let entry = catalog.entry(index);
        let placement = entry.placement.filter(|placement| placement.needs_decoding())?;
        let (conjugate, negate) = (placement.conjugated, placement.negated);
        let flips =
            Flips { dtype: entry.dtype, byte_order: placement.byte_order, conjugate, negate };
        let flips = (conjugate || negate).then_some(flips);
        Some(Self {
            file: catalog.file(index),
            stored: entry.stored,
            deflated: placement.deflated,
            extracted: placement.extracted.clone(),
            flips,
            computed: placement.computed.clone().map(|it| (it, entry.dtype, entry.shape.to_vec())),
        })
    }

    pub fn inflate_only(self) -> Option<Self> {
        self.deflated.map(|_| Self { extracted: None, flips: None, computed: None, ..self })
    }

    /// The length of the stored bytes, once inflated.
    pub fn len(&self) -> u64 {
        self.deflated.map_or(self.stored.end - self.stored.start, |deflated| deflated.len)
    }

    pub fn copy_reason(&self) -> CopyReason {
        match (&self.extracted, self.deflated) {
            _ if self.computed.is_some() => CopyReason::Computed,
            (Some(_), _) => CopyReason::Encoded,
            (_, Some(_)) => CopyReason::Compressed,
            _ => CopyReason::SignFlipped,
        }
    }

    /// The elements of a computed entry, which are made as they are read.
    fn compute(&self, file: &Buffer<'static>) -> Option<Buffer<'static>> {
        let (computed, dtype, shape) = self.computed.as_ref()?;
        let tensor = if let Formula::Chunks { encoding, chunks } = &computed.formula {
            chunked::tensor((*dtype, shape), *encoding, chunks.clone(), file.clone())
        } else {
            let evaluator = computed::Evaluator::new(computed.clone(), shape.clone(), file.clone());
            Tensor::computed(*dtype, shape, dtype.block_elements(), evaluator)
        };
        Some(tensor.expect("the catalog has checked the shape").buffer().clone())
    }

    pub fn decode(&self, file: &Buffer<'static>) -> Result<MemoryMut> {
        if let Some(computed) = self.compute(file) {
            let elements = computed.reader()?;
            let _held = Wanted::of(|wanted| wanted.add(&computed, 0..elements.len())).fetch()?;
            return MemoryMut::copied(elements, 0..elements.len());
        }
        let _held = Wanted::of(|wanted| wanted.add(file, self.stored.clone())).fetch()?;
        let file = file.reader()?;
        let mut memory = match (self.extracted.as_ref().map(Extracted::as_ref), self.deflated) {
            (Some(bytes), _) => MemoryMut::copied(&bytes, 0..bytes.len() as u64)?,
            (None, Some(deflated)) => inflate_exactly(file, self.stored.clone(), deflated)?,
            (None, None) => MemoryMut::copied(file, self.stored.clone())?,
        };
        if let Some(Flips { dtype, byte_order, conjugate, negate }) = self.flips {
            let bytes = memory.bytes_mut();
            let whole = bytes.len() - bytes.len() % dtype.block_bytes().max(1);
            kernel::flip_signs(&mut bytes[..whole], dtype, byte_order, conjugate, negate)?;
        }
        Ok(memory)
    }
}

fn inflate_exactly(file: &dyn ReadAt, stored: Range<u64>, deflated: Deflated) -> Result<MemoryMut> {
    let mut memory = MemoryMut::zeroed(addressable(deflated.len)?)?;
    inflate(file.reader(stored))?.read_exact(memory.bytes_mut()).map_err(damaged_stream)?;
    let found = kernel::crc32(&memory.lend()).finalize();
    match deflated.crc32 {
        Some(recorded) if recorded != found => {
            bail!(Damaged, "it is damaged: its CRC-32 is {found:08x}, not {recorded:08x}")
        }
        _ => Ok(memory),
    }
}

/// Tells a fault in compressed bytes from a failure to read them, which is an error of ours.
pub(super) fn damaged_stream(cause: std::io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| match cause.kind() {
        std::io::ErrorKind::OutOfMemory => Error::io("inflate", cause),
        std::io::ErrorKind::UnexpectedEof => error!(Truncated, "the compressed data is cut short"),
        _ => Error::new(ErrorKind::Damaged, format!("the compressed data is damaged: {cause}")),
    })
}

/// Lets live tensors share decoded bytes, which are freed with the last of them.
#[derive(Default)]
pub(super) struct Cache {
    deferred: Mutex<HashMap<Recipe, Weak<Deferred>>>,
    computed: Mutex<HashMap<Recipe, Weak<dyn ReadAt>>>,
}

impl Cache {
    pub fn get(&self, recipe: Recipe, file: &Buffer<'static>) -> Buffer<'static> {
        if let Recipe { extracted: Some(bytes), flips: None, .. } = recipe {
            return Buffer::Memory(Memory::from_owner(bytes));
        }
        if let Some(computed) = recipe.compute(file) {
            let Buffer::Assembled(new) = computed else { return computed };
            let mut live = self.computed.lock();
            let elements = live.get(&recipe).and_then(Weak::upgrade).unwrap_or(new);
            live.insert(recipe, Arc::downgrade(&elements));
            return Buffer::Assembled(elements);
        }
        let mut live = self.deferred.lock();
        let slot = live.entry(recipe.clone()).or_default();
        Buffer::Deferred(slot.upgrade().unwrap_or_else(|| {
            let (input, stored) = (file.clone(), recipe.stored.clone());
            let deferred = Deferred::new(move || Ok(recipe.decode(&input)?.freeze()));
            let deferred = Arc::new(deferred.with_input(file.clone(), stored));
            *slot = Arc::downgrade(&deferred);
            deferred
        }))
    }
}
