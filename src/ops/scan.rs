//! Reading tensors of any size, layout and dtype as plain numbers, a window at a time.

use std::ops::Range;

use crate::dtype::{ByteOrder, C128, DType, DTypeKind};
use crate::error::Result;
use crate::kernel::pool;
use crate::storage::remote::{Groups, Wanted};
use crate::storage::{Memory, zeroed_vec};
use crate::store::Store;
use crate::tensor::{Layout, TensorRef};

/// Elements in a window: a multiple of every dtype's block.
const WINDOW: usize = 1 << 17;

/// Numbers in a type that holds them exactly.
pub(super) enum Numbers {
    Whole(Vec<i128>),
    Real(Vec<f64>),
    Complex(Vec<C128>),
}

impl Numbers {
    /// Fails, without reading anything, for a tensor whose elements have no known values.
    pub fn check(tensor: &TensorRef<'_>) -> Result<()> {
        let dtype = match tensor.dtype().kind() {
            DTypeKind::Complex => DType::C128,
            _ => DType::F64,
        };
        tensor.conversion(dtype, ByteOrder::NATIVE).map(drop)
    }

    pub fn read(tensor: &TensorRef<'_>) -> Result<Self> {
        fn whole<T: Into<i128>>(numbers: Vec<T>) -> Numbers {
            Numbers::Whole(numbers.into_iter().map(T::into).collect())
        }
        Ok(match tensor.dtype().kind() {
            DTypeKind::Bool | DTypeKind::Unsigned => whole(tensor.to_vec::<u64>()?),
            DTypeKind::Signed => whole(tensor.to_vec::<i64>()?),
            DTypeKind::Complex => Self::Complex(tensor.to_vec()?),
            _ => Self::Real(tensor.to_vec()?),
        })
    }

    /// Whole numbers are rounded, and complex ones give their magnitudes.
    pub fn into_real(self) -> Vec<f64> {
        match self {
            Self::Whole(numbers) => numbers.into_iter().map(|number| number as f64).collect(),
            Self::Real(numbers) => numbers,
            Self::Complex(numbers) => numbers.into_iter().map(magnitude).collect(),
        }
    }
}

/// NaN if either part is, even when the other is infinite.
pub(super) fn magnitude(C128 { re, im }: C128) -> f64 {
    if re.is_nan() || im.is_nan() { f64::NAN } else { re.hypot(im) }
}

/// A range of whole blocks of the row-major elements, as one axis. Copies if they are strided.
pub(super) fn window<'t>(tensor: &TensorRef<'t>, range: Range<usize>) -> Result<TensorRef<'t>> {
    if tensor.is_contiguous() {
        return tensor.reshape(&[tensor.len()])?.slice(0, range);
    }
    let layout = Layout::contiguous(tensor.dtype(), &[range.len()])?;
    let mut bytes = zeroed_vec(layout.byte_len())?;
    tensor.read_at(tensor.dtype(), tensor.dtype().byte_len(range.start)?, &mut bytes)?;
    Ok(TensorRef::over(Memory::from_owner(bytes), layout.with_byte_order(ByteOrder::Little)))
}

/// Runs `measure` on each window of `len` elements, on several threads, and merges the results in
/// order, so that the outcome does not depend on the threads.
pub(super) fn fold_windows<T: Send>(
    len: usize,
    measure: impl Fn(Range<usize>) -> Result<T> + Sync,
    merge: impl Fn(T, T) -> T,
) -> Result<Option<T>> {
    const ROUND: usize = 1024;
    let mut windows = (0..len).step_by(WINDOW).map(|start| start..len.min(start + WINDOW));
    // The first goes alone, or else each thread would inflate a compressed tensor for itself.
    let Some(mut merged) = windows.next().map(&measure).transpose()? else { return Ok(None) };
    while windows.len() > 0 {
        let round: Vec<_> = windows.by_ref().take(ROUND).collect();
        let bytes = |range: &Range<usize>| (range.len() * size_of::<f64>()) as u64;
        let measured = map_on_threads(&round, bytes, |range| measure(range.clone()))?;
        merged = measured.into_iter().fold(merged, &merge);
    }
    Ok(Some(merged))
}

/// Maps `items` on several threads, in batches where they are small.
pub(super) fn map_on_threads<T: Sync, R: Send>(
    items: &[T],
    bytes: impl Fn(&T) -> u64,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    const BATCH_BYTES: u64 = 256 << 10;
    // Getting at a tensor costs about as much as reading this many bytes of it.
    const OVERHEAD_BYTES: u64 = 1 << 10;
    let (mut batches, mut start, mut filled, mut total) = (Vec::new(), 0, 0u64, 0u64);
    for (position, item) in items.iter().enumerate() {
        filled = filled.saturating_add(bytes(item)).saturating_add(OVERHEAD_BYTES);
        if filled >= BATCH_BYTES || position + 1 == items.len() {
            batches.push((&items[start..=position], Vec::new()));
            (start, total, filled) = (position + 1, total.saturating_add(filled), 0);
        }
    }
    pool::try_for_each(total, batches.iter_mut(), |(items, results)| {
        *results = items.iter().map(&work).collect::<Result<_>>()?;
        Ok(())
    })?;
    Ok(batches.into_iter().flat_map(|(_, results)| results).collect())
}

/// Like [`map_on_threads`]. The remote bytes that `want` names are fetched first, for many items at
/// a time.
pub(super) fn fetch_and_map<T: Sync, R: Send>(
    items: &[T],
    want: impl Fn(&T, &mut Wanted),
    bytes: impl Fn(&T) -> u64,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut results = Vec::new();
    let want = |item: usize, wanted: &mut _| want(&items[item], wanted);
    Groups::new(items.len(), want).try_for_each(|group| {
        map_on_threads(&items[group], &bytes, &work).map(|group| results.extend(group))
    })?;
    Ok(results)
}

/// The bytes of an entry's elements, for a meter.
pub(super) fn byte_len(store: &Store, index: usize) -> u64 {
    store.inventory().layout(index).map_or(0, |layout| layout.byte_len() as u64)
}

/// Whether a dtype's values are integers or bools.
pub(super) fn is_whole(dtype: DType) -> bool {
    matches!(dtype.kind(), DTypeKind::Bool | DTypeKind::Signed | DTypeKind::Unsigned)
}

/// Adds sizes that a file chose.
pub(super) fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_window_splits_a_block() {
        assert!(DType::ALL.iter().all(|dtype| WINDOW.is_multiple_of(dtype.block_elements())));
    }
}
