//! Keeping tensors aligned in a safetensors file that is changed in place, where padding is not
//! allowed and only their order can help.

use std::cmp::Reverse;

use crate::error::Quoted;
use crate::format::TensorSpec;

/// safetensors allows no holes, so a change can move what follows. This much is always cheap.
pub(super) const CHEAP_MOVE: u64 = 64 << 20;

/// A tensor that is being given a place in a file.
pub(super) trait Placeable {
    fn spec(&self) -> &TensorSpec;

    fn len(&self) -> u64;

    /// Where in the file it starts now, if its bytes are there.
    fn home(&self) -> Option<u64>;
}

fn alignment(tensor: &impl Placeable) -> u64 {
    let size = tensor.spec().dtype.size().filter(|_| tensor.len() > 0);
    size.map_or(1, |size| size as u64)
}

/// Where each tensor starts, if they are laid end to end from `start`.
pub(super) fn starts<'t, T: Placeable + 't>(
    tensors: impl IntoIterator<Item = &'t T>,
    start: u64,
) -> impl Iterator<Item = (u64, &'t T)> {
    tensors
        .into_iter()
        .scan(start, |next, tensor| Some((std::mem::replace(next, *next + tensor.len()), tensor)))
}

/// Whether the tensor is misaligned at `start`, and was not before this change.
fn becomes_misaligned(&(start, tensor): &(u64, &impl Placeable)) -> bool {
    let is_aligned = |start: u64| start.is_multiple_of(alignment(tensor));
    !is_aligned(start) && tensor.home().is_none_or(is_aligned)
}

/// If a tensor would become misaligned, sorts the fewest of the last ones that it can, widest
/// first, which aligns them all. It leaves them be if that would move many bytes, or any that lie
/// before `pinned_until`.
pub(super) fn realign<T: Placeable>(tensors: &mut [T], data_start: u64, pinned_until: u64) {
    let placed: Vec<_> = starts(&*tensors, data_start).collect();
    let Some(misaligned) = placed.iter().position(becomes_misaligned) else { return };
    let mut widest = 1;
    let first = placed.iter().enumerate().rev().find_map(|(position, &(start, tensor))| {
        widest = widest.max(alignment(tensor));
        (position <= misaligned && start.is_multiple_of(widest)).then_some(position)
    });
    let Some(first) = first else { return };

    let mut sorted: Vec<_> = tensors.iter().collect();
    sorted[first..].sort_by_key(|&tensor| Reverse(alignment(tensor)));
    let moving = |(start, tensor): (u64, &T)| {
        tensor.home().filter(|&home| home != start).map(|home| (home, tensor.len()))
    };
    let anyway: u64 = placed.iter().copied().filter_map(moving).map(|(_, len)| len).sum();
    let moved: Vec<_> = starts(sorted, data_start).filter_map(moving).collect();
    let is_cheap = moved.iter().map(|&(_, len)| len).sum::<u64>() <= anyway.max(CHEAP_MOVE);
    if is_cheap && moved.iter().all(|&(home, _)| home >= pinned_until) {
        tensors[first..].sort_by_key(|tensor| Reverse(alignment(tensor)));
    }
}

/// What to tell the user of the tensors that [`realign`] could not help, if there are any.
pub(super) fn misalignment<T: Placeable>(tensors: &[T], data_start: u64) -> Option<String> {
    let (start, tensor) = starts(tensors, data_start).find(becomes_misaligned)?;
    let TensorSpec { name, dtype, .. } = tensor.spec();
    Some(format!(
        "{} is misaligned for {dtype} at offset {start}, so its views will be copies; safetensors \
         allows no padding, but `convert` aligns every tensor",
        Quoted(name)
    ))
}
