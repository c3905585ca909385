//! A change of dtype and byte order, planned as a short chain of loops.

use super::cpu::{Cpu, Loop, Misfit};
use super::elementwise;
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Error, Result, bail, error};

/// The longest chains are like this one: swap, `f16` to `f32`, to `f64`, to `c128`, swap.
const MOST_STEPS: usize = 5;

/// Holds the largest block in the widest type. A few of these fit the fastest cache together.
const STAGE_BYTES: usize = 4096;

/// How to turn blocks of one dtype and byte order into another. Making one allocates nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conversion {
    from: DType,
    to: DType,
    steps: [Step; MOST_STEPS],
    step_count: usize,
    output_block_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    run: Loop,
    /// What one source block has become after this step.
    block_bytes: usize,
}

#[repr(align(64))]
struct Stage([u8; STAGE_BYTES]);

/// Room for values between the steps of a conversion, cleared only if it turns out to be needed.
#[derive(Default)]
pub(super) struct Scratch(Option<[Stage; 2]>);

impl Conversion {
    pub fn new(from: DType, from_order: ByteOrder, to: DType, to_order: ByteOrder) -> Result<Self> {
        Self::for_cpu(Cpu::detect(), from, from_order, to, to_order)
    }

    pub(super) fn for_cpu(
        cpu: Cpu,
        from: DType,
        from_order: ByteOrder,
        to: DType,
        to_order: ByteOrder,
    ) -> Result<Self> {
        let steps = [Step { run: |_, _| Ok(()), block_bytes: 0 }; MOST_STEPS];
        let output_block_bytes = from.block_bytes();
        let mut plan = Self { from, to, steps, step_count: 0, output_block_bytes };
        if from == to {
            plan.reorder(from, from_order, to_order, cpu)?;
            return Ok(plan);
        }
        let is_possible = to.size().is_some() && to.kind() != DTypeKind::Opaque;
        if !is_possible || elementwise::next_hop(from, to, cpu).is_none() {
            return Err(unsupported(from, to));
        }
        plan.reorder(from, from_order, ByteOrder::NATIVE, cpu)?;
        let mut here = from;
        while here != to {
            let (next, run) =
                elementwise::next_hop(here, to, cpu).ok_or_else(|| unsupported(from, to))?;
            plan.push(run, from.block_elements() * next.block_bytes());
            here = next;
        }
        plan.reorder(to, ByteOrder::NATIVE, to_order, cpu)?;
        Ok(plan)
    }

    fn reorder(&mut self, dtype: DType, from: ByteOrder, to: ByteOrder, cpu: Cpu) -> Result<()> {
        if from != to && dtype.has_byte_order() {
            let Some(swap) = elementwise::swap(dtype, cpu) else {
                bail!(Unsupported, "cannot change the byte order of {dtype} blocks; {RAW_BYTES}");
            };
            self.push(swap, self.output_block_bytes);
        }
        Ok(())
    }

    fn push(&mut self, run: Loop, block_bytes: usize) {
        self.steps[self.step_count] = Step { run, block_bytes };
        self.step_count += 1;
        self.output_block_bytes = block_bytes;
    }

    /// Whether the output is the input, byte for byte.
    pub fn is_identity(&self) -> bool {
        self.step_count == 0
    }

    /// The bytes of output for each block of input.
    pub fn output_block_bytes(&self) -> usize {
        self.output_block_bytes
    }

    /// Converts the consecutive blocks in `src` on this thread.
    #[inline]
    pub(super) fn apply(&self, src: &[u8], out: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        match &self.steps[..self.step_count] {
            [] => {
                out.copy_from_slice(src);
                Ok(())
            }
            [only] => (only.run)(src, out),
            [first, middle @ .., last] => self.chain(first, middle, last, src, out, scratch),
        }
        .map_err(|misfit| self.explain(misfit))
    }

    fn chain(
        &self,
        first: &Step,
        middle: &[Step],
        last: &Step,
        src: &[u8],
        out: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<(), Misfit> {
        let [a, b] = scratch.0.get_or_insert_with(|| [const { Stage([0; STAGE_BYTES]) }; 2]);
        let widest = middle.iter().map(|step| step.block_bytes).fold(first.block_bytes, usize::max);
        let (at_once, src_block_bytes) = (STAGE_BYTES / widest, self.from.block_bytes());
        let outs = out.chunks_mut(at_once * last.block_bytes);
        for (src, out) in src.chunks(at_once * src_block_bytes).zip(outs) {
            let blocks = src.len() / src_block_bytes;
            let (mut full, mut spare) = (&mut a.0, &mut b.0);
            let mut len = blocks * first.block_bytes;
            (first.run)(src, &mut full[..len])?;
            for step in middle {
                (step.run)(&full[..len], &mut spare[..blocks * step.block_bytes])?;
                (full, spare, len) = (spare, full, blocks * step.block_bytes);
            }
            (last.run)(&full[..len], out)?;
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, misfit: Misfit) -> Error {
        let Self { from, to, .. } = *self;
        let value = match misfit {
            Misfit::Signed(value) => value.to_string(),
            Misfit::Unsigned(value) => value.to_string(),
            Misfit::Float(value) if from == DType::F64 => format!("{value:?}"),
            Misfit::Float(value) => format!("{:?}", value as f32),
        };
        let values = 1i128 << (8 * to.block_bytes());
        let min = if to.kind() == DTypeKind::Signed { -values / 2 } else { 0 };
        let max = min + values - 1;
        error!(
            InvalidValue,
            "the {from} value {value} does not fit {to}, which holds {min} to {max}"
        )
    }
}

const RAW_BYTES: &str = "the raw bytes are still available";

#[cold]
fn unsupported(from: DType, to: DType) -> Error {
    let reason = match (from.kind(), to.kind()) {
        (DTypeKind::Opaque, _) => format!("its elements are not interpreted; {RAW_BYTES}"),
        (_, DTypeKind::Opaque) => "opaque elements have no values".to_owned(),
        (_, DTypeKind::Quantized) => "quantizing is not supported".to_owned(),
        _ if to.size().is_none() => {
            "packing several elements to a byte is not supported".to_owned()
        }
        (DTypeKind::Complex, _) => "the imaginary parts would be lost".to_owned(),
        (DTypeKind::Quantized, _) => format!("there is no dequantizer for it; {RAW_BYTES}"),
        _ => format!("no standard says how its bits are packed; {RAW_BYTES}"),
    };
    error!(Unsupported, "cannot convert {from} to {to}: {reason}")
}
