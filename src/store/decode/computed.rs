//! The elements of entries that are computed from others: PyTorch's quantized and sparse tensors,
//! and ONNX's typed fields.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use half::{bf16, f16};

use crate::dtype::DType;
use crate::error::{Error, Result, bail};
use crate::format::{Catalog, Computed, Format, Formula, onnx};
use crate::limits::Limits;
use crate::storage::{Buffer, fork, zeroed_vec};
use crate::store::{Inventory, Meter, Part, Store};
use crate::tensor::{Compute, Tensor};

/// Reads nothing until an element is asked for. Then it reads the scales or indices whole, and
/// keeps them. Of the codes or values, it reads only those that are needed.
pub(super) struct Evaluator {
    computed: Arc<Computed>,
    shape: Vec<usize>,
    file: Buffer<'static>,
    prepared: OnceLock<Prepared>,
}

enum Prepared {
    Quantized(Quantized),
    Sparse(Sparse),
    Protobuf(onnx::Decoder),
}

impl Evaluator {
    pub fn new(computed: Arc<Computed>, shape: Vec<usize>, file: Buffer<'static>) -> Self {
        Self { computed, shape, file, prepared: OnceLock::new() }
    }

    fn prepared(&self) -> Result<&Prepared> {
        if let Some(prepared) = self.prepared.get() {
            return Ok(prepared);
        }
        // Racing threads may each do the work. Making one wait could deadlock the thread pool.
        let prepared = self.prepare()?;
        let _no_fork = fork::Section::enter();
        Ok(self.prepared.get_or_init(|| prepared))
    }

    fn prepare(&self) -> Result<Prepared> {
        let store = self.operands()?;
        // The first operand's checksum is the entry's own, which the caller may choose to check.
        let checked = |index| store.verify_at(index, &Meter::silent()).and(store.tensor_at(index));
        let (first, shape) = (store.tensor_at(0)?, &self.shape[..]);
        Ok(match self.computed.formula {
            Formula::PerTensor { bits, scale_bits, zero } => {
                let (scales, zeros) = (vec![f32::from_bits(scale_bits).into()], vec![zero as f64]);
                Prepared::Quantized(Quantized {
                    codes: first,
                    bits,
                    scales,
                    zeros,
                    run: usize::MAX,
                })
            }
            Formula::PerChannel { bits, axis } => {
                let (scales, zeros) = (checked(1)?.to_vec()?, checked(2)?.to_vec()?);
                let run = shape[axis + 1..].iter().product();
                Prepared::Quantized(Quantized { codes: first, bits, scales, zeros, run })
            }
            Formula::Coordinates => Prepared::Sparse(Sparse::new(first, &checked(1)?, shape)?),
            Formula::Compressed { block, by_column } => {
                let lists = [checked(1)?, checked(2)?];
                Prepared::Sparse(Sparse::compressed(first, lists, shape, block, by_column)?)
            }
            Formula::Protobuf(field) => {
                let (message, elements) =
                    (&self.computed.operands[0].stored, shape.iter().product());
                Prepared::Protobuf(field.index(self.file.reader()?, message, elements)?)
            }
            Formula::Chunks { .. } => unreachable!("chunks have no operands to evaluate"),
        })
    }

    /// The operands as a store of their own, which inflates and decodes them as it would any entry.
    fn operands(&self) -> Result<Store> {
        // They were held to the caller's limits when the file was parsed.
        let (mut limits, most) = (Limits::default(), u64::MAX);
        (limits.rank, limits.inflated_bytes, limits.broadcast_elements) = (most, most, most);
        let mut catalog = Catalog::of_len(Format::Torch, u64::MAX, &limits);
        for (operand, name) in self.computed.operands.iter().zip(["0", "1", "2"]) {
            operand.add_to(&mut catalog, name)?;
        }
        let part = Part { buffer: self.file.clone(), fallback: None };
        Ok(Store::new(Inventory::new(catalog, vec![None]), vec![part], false))
    }
}

impl Compute for Evaluator {
    fn compute(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let computed = self.prepared().and_then(|prepared| match prepared {
            Prepared::Quantized(quantized) => quantized.read(elements, out),
            Prepared::Sparse(sparse) => sparse.read(elements, out),
            Prepared::Protobuf(decoder) => decoder.read(self.file.reader()?, elements, out),
        });
        // An operand's name would mean nothing to the caller, who names the tensor.
        computed.map_err(|error| match error.io_error() {
            Some(_) => error,
            None => Error::new(error.kind(), error.message()),
        })
    }

    /// Only for a remote file, where each of the many small reads would otherwise be a request.
    fn inputs(&self, elements: Range<usize>) -> Result<Vec<Tensor>> {
        let Buffer::Remote(_) = self.file else { return Ok(Vec::new()) };
        let (store, is_prepared) = (self.operands()?, self.prepared.get().is_some());
        let unread = if is_prepared { 1 } else { store.len() };
        let mut inputs =
            (0..unread).map(|index| store.checksummed_bytes(index)).collect::<Result<Vec<_>>>()?;
        if let Formula::PerTensor { bits, .. } | Formula::PerChannel { bits, .. } =
            self.computed.formula
            && let codes = store.tensor_at(0)?
            && let Ok(codes) = codes.reshape(&[codes.len()])
        {
            let each = (8 / bits).max(1);
            inputs[0] = codes.slice(0, elements.start / each..elements.end.div_ceil(each))?;
        }
        Ok(inputs)
    }
}

struct Quantized {
    codes: Tensor,
    /// Of a code. Those under 8 are packed, the first in the low bits.
    bits: usize,
    scales: Vec<f64>,
    zeros: Vec<f64>,
    /// How many neighbouring elements belong to one channel.
    run: usize,
}

impl Quantized {
    fn read(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        const CHUNK: usize = 16 << 10;
        let Self { codes, bits, scales, zeros, run } = self;
        // An element's code is in stored code number `element >> shift`.
        let shift = (8 / bits).max(1).ilog2();
        let mut stored: Vec<[u8; 4]> = Vec::new();
        for (start, out) in elements.step_by(CHUNK).zip(out.as_chunks_mut().0.chunks_mut(CHUNK)) {
            let first = start >> shift;
            stored.resize(((start + out.len() - 1) >> shift) + 1 - first, [0; 4]);
            codes.read_at(DType::I32, 4 * first as u64, stored.as_flattened_mut())?;
            let (mut channel, mut left) = (start / run % scales.len(), run - start % run);
            for (element, out) in (start..).zip(out) {
                if left == 0 {
                    (channel, left) = ((channel + 1) % scales.len(), *run);
                }
                left -= 1;
                let mut code = i32::from_le_bytes(stored[(element >> shift) - first]);
                if shift > 0 {
                    code = code >> (element % (1 << shift) * bits) & ((1 << bits) - 1);
                }
                // PyTorch rounds the difference to f32 before it scales.
                let difference = (f64::from(code) - zeros[channel]) as f32;
                *out = ((f64::from(difference) * scales[channel]) as f32).to_le_bytes();
            }
        }
        Ok(())
    }
}

/// Values in runs of equal length, each of which is added to a run of the dense tensor.
struct Sparse {
    values: Tensor,
    run: usize,
    /// The number of each run among the dense tensor's and among the values', in that order.
    places: Vec<[usize; 2]>,
}

impl Sparse {
    /// `indices` has a row for each sparse axis, and a column for each entry.
    fn new(values: Tensor, indices: &Tensor, shape: &[usize]) -> Result<Self> {
        let (sparse, dense) = shape.split_at(indices.shape()[0]);
        let mut places: Vec<[usize; 2]> = zeroed_vec(indices.shape()[1])?;
        for (axis, &len) in sparse.iter().enumerate() {
            let indices = indices.select(0, axis)?.to_vec::<i64>()?;
            for (entry, (place, &index)) in places.iter_mut().zip(&indices).enumerate() {
                *place = [place[0] * len + within(index, len)?, entry];
            }
        }
        places.sort_unstable();
        Ok(Self { values, run: dense.iter().product(), places })
    }

    /// For each matrix of a batch, `starts` says where each line of blocks starts among `indices`,
    /// which say where in that line each block is. A run is a row of a block.
    fn compressed(
        values: Tensor,
        [starts, indices]: [Tensor; 2],
        shape: &[usize],
        [height, width]: [usize; 2],
        by_column: bool,
    ) -> Result<Self> {
        let batch_axes = starts.shape().len() - 1;
        let (lines, entries) = (starts.shape()[batch_axes], indices.shape()[batch_axes]);
        let (rows, columns) = (shape[batch_axes] / height, shape[batch_axes + 1] / width);
        let (starts, indices) = (starts.to_vec::<i64>()?, indices.to_vec::<i64>()?);
        let mut places: Vec<[usize; 2]> = zeroed_vec(indices.len() * height)?;
        for (matrix, starts) in starts.chunks_exact(lines).enumerate() {
            if (starts[0], starts[lines - 1]) != (0, entries as i64) || !starts.is_sorted() {
                bail!(Malformed, "its compressed indices do not rise from 0 to {entries}");
            }
            for (line, bounds) in starts.windows(2).enumerate() {
                let [start, end] = [0, 1].map(|side| matrix * entries + bounds[side] as usize);
                for (entry, &index) in (start..).zip(&indices[start..end]) {
                    let (row, column) = match by_column {
                        true => (within(index, rows)?, line),
                        false => (line, within(index, columns)?),
                    };
                    for inner in 0..height {
                        let place = ((matrix * rows + row) * height + inner) * columns + column;
                        places[entry * height + inner] = [place, entry * height + inner];
                    }
                }
            }
        }
        places.sort_unstable();
        let run = width * shape[batch_axes + 2..].iter().product::<usize>();
        Ok(Self { values, run, places })
    }

    fn read(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let Self { values, run, places } = self;
        let (dtype, size) = (values.dtype(), values.dtype().block_bytes());
        let first = places.partition_point(|[place, _]| (place + 1) * run <= elements.start);
        let end = places.partition_point(|[place, _]| place * run < elements.end);
        // The wanted part of a run, counted from the run's start.
        let wanted = |place: usize| {
            elements.start.saturating_sub(place * run)..(elements.end - place * run).min(*run)
        };
        out.fill(0);
        // Values that are neighbours are read at once, and are never more than `out` holds.
        for batch in places[first..end].chunk_by(|a, b| a[0] < b[0] && a[1] + 1 == b[1]) {
            let len: usize = batch.iter().map(|&[place, _]| wanted(place).len()).sum();
            let mut bytes = zeroed_vec(len * size)?;
            let [place, entry] = batch[0];
            values.read_at(
                dtype,
                ((entry * run + wanted(place).start) * size) as u64,
                &mut bytes,
            )?;
            let mut rest = &bytes[..];
            for &[place, _] in batch {
                let (part, terms);
                part = wanted(place);
                (terms, rest) = rest.split_at(part.len() * size);
                add(dtype, &mut out[(place * run + part.start - elements.start) * size..], terms);
            }
        }
        Ok(())
    }
}

fn within(index: i64, len: usize) -> Result<usize> {
    match usize::try_from(index) {
        Ok(index) if index < len => Ok(index),
        _ => bail!(Malformed, "it has the sparse index {index} on an axis of length {len}"),
    }
}

/// Adds little-endian elements to those at the start of `sums`. An index may be given twice.
fn add(dtype: DType, sums: &mut [u8], terms: &[u8]) {
    macro_rules! each {
        ($type:ty, $add:expr) => {
            for (sum, &term) in sums.as_chunks_mut().0.iter_mut().zip(terms.as_chunks().0) {
                let add: fn($type, $type) -> $type = $add;
                *sum =
                    add(<$type>::from_le_bytes(*sum), <$type>::from_le_bytes(term)).to_le_bytes();
            }
        };
    }
    match (dtype, dtype.block_bytes()) {
        (DType::F16, _) => each!(f16, |a, b| a + b),
        (DType::BF16, _) => each!(bf16, |a, b| a + b),
        (DType::F32 | DType::C64, _) => each!(f32, |a, b| a + b),
        (DType::F64 | DType::C128, _) => each!(f64, |a, b| a + b),
        (DType::Bool, _) => each!(u8, |a, b| a | b),
        (_, 1) => each!(u8, u8::wrapping_add),
        (_, 2) => each!(u16, u16::wrapping_add),
        (_, 4) => each!(u32, u32::wrapping_add),
        _ => each!(u64, u64::wrapping_add),
    }
}
