//! A change of dtype and byte order, planned as a short chain of loops.

use super::cpu::{Cpu, Loop, Misfit};
use super::{dequantize, elementwise};
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Error, Result, bail, error};

/// The longest chains are like this one: swap, `f16` to `f32`, to `f64`, to `c128`, swap.
const MOST_STEPS: usize = 5;

/// How to turn blocks of one dtype and byte order into another. Making one allocates nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conversion {
    from: DType,
    to: DType,
    steps: [Step; MOST_STEPS],
    step_count: usize,
    output_block_bytes: usize,
    job_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub run: Loop,
    /// What one source block has become after this step.
    pub block_bytes: usize,
}

impl Conversion {
    /// Fails, and says why, if there is no such conversion.
    pub fn new(from: DType, from_order: ByteOrder, to: DType, to_order: ByteOrder) -> Result<Self> {
        Self::for_cpu(Cpu::detect(), from, from_order, to, to_order)
    }

    /// Copies blocks of any size unchanged.
    pub fn identity(block_bytes: usize) -> Self {
        let steps = [Step { run: |_, _| Ok(()), block_bytes }; MOST_STEPS];
        Self {
            from: DType::U8,
            to: DType::U8,
            steps,
            step_count: 0,
            output_block_bytes: block_bytes,
            job_bytes: 0,
        }
    }

    /// Says that each output is one of many, `bytes` in all, which together will not stay cached.
    pub fn in_job_of(self, bytes: usize) -> Self {
        Self { job_bytes: bytes, ..self }
    }

    pub(super) fn job_bytes(&self) -> usize {
        self.job_bytes
    }

    pub(super) fn for_cpu(
        cpu: Cpu,
        from: DType,
        from_order: ByteOrder,
        to: DType,
        to_order: ByteOrder,
    ) -> Result<Self> {
        let mut plan = Self { from, to, ..Self::identity(from.block_bytes()) };
        if from == to {
            plan.reorder(from, from_order, to_order, cpu)?;
            return Ok(plan);
        }
        let is_possible = to.size().is_some() && to.kind() != DTypeKind::Opaque;
        if !is_possible || next_hop(from, to, cpu).is_none() {
            return Err(unsupported(from, to));
        }
        plan.reorder(from, from_order, ByteOrder::NATIVE, cpu)?;
        let mut here = from;
        while here != to {
            let (next, run) = next_hop(here, to, cpu).ok_or_else(|| unsupported(from, to))?;
            plan.push(run, from.block_elements() * next.block_bytes());
            here = next;
        }
        plan.reorder(to, ByteOrder::NATIVE, to_order, cpu)?;
        Ok(plan)
    }

    fn reorder(&mut self, dtype: DType, from: ByteOrder, to: ByteOrder, cpu: Cpu) -> Result<()> {
        if from != to && dtype.has_byte_order() {
            let Some(swap) = elementwise::swap(dtype, cpu).or_else(|| dequantize::swap(dtype))
            else {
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

    /// The bytes of each block of input.
    pub fn input_block_bytes(&self) -> usize {
        if self.is_identity() { self.output_block_bytes } else { self.from.block_bytes() }
    }

    /// The bytes of output for so many bytes of whole blocks.
    #[inline]
    pub fn output_len(&self, input_len: usize) -> usize {
        match self.is_identity() {
            true => input_len,
            false => input_len / self.from.block_bytes() * self.output_block_bytes,
        }
    }

    pub(super) fn steps(&self) -> &[Step] {
        &self.steps[..self.step_count]
    }

    #[cold]
    pub(super) fn explain(&self, misfit: Misfit) -> Error {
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

fn next_hop(from: DType, to: DType, cpu: Cpu) -> Option<(DType, Loop)> {
    match from.kind() {
        DTypeKind::Quantized => Some((DType::F32, dequantize::to_f32(from, cpu)?)),
        _ => elementwise::next_hop(from, to, cpu),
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

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;
