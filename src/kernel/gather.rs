//! Converting runs of bytes that lie far apart.
//!
//! The processor cannot guess where the next run is, and finding its page takes longer than copying
//! it. It looks for several pages at once only if the requests come close together. So runs go in
//! groups: ask for the first line of each, then fetch the rest while the group before is copied.

use smallvec::SmallVec;

use super::cache::{Stores, prefetch_line};
use super::conversion::Conversion;
use super::converter::{Converter, prefetch_start};
use crate::error::Result;

const GROUP: usize = 16;

type RunGroup<'s> = SmallVec<[&'s [u8]; GROUP]>;

/// Converts the run of `run_bytes` at each of `starts` into the next of `outs`.
pub(super) fn convert_runs<'a>(
    src: &[u8],
    starts: impl Iterator<Item = u64>,
    run_bytes: usize,
    outs: impl Iterator<Item = &'a mut [u8]>,
    converter: &mut Converter<'a>,
) -> Result<()> {
    convert_in_groups(starts.map(|start| &src[start as usize..][..run_bytes]), outs, converter)
}

/// Converts each of `runs`, which may differ in length, into the next of `outs`, on this thread.
pub(crate) fn convert_slices<'s, 'o>(
    runs: impl Iterator<Item = &'s [u8]>,
    outs: impl Iterator<Item = &'o mut [u8]>,
    conversion: Conversion,
) -> Result<()> {
    let outs = outs.map(|out| &mut *out);
    convert_in_groups(runs, outs, &mut Converter::new(&conversion, Stores::Cached))
}

fn convert_in_groups<'a, 's>(
    mut runs: impl Iterator<Item = &'s [u8]>,
    mut outs: impl Iterator<Item = &'a mut [u8]>,
    converter: &mut Converter<'a>,
) -> Result<()> {
    let mut refill = |group: &mut RunGroup<'s>| {
        group.clear();
        group.extend(runs.by_ref().take(GROUP));
        group.iter().for_each(|run| prefetch_line(run.as_ptr()));
    };
    let (mut group, mut next) = (&mut RunGroup::new(), &mut RunGroup::new());
    refill(group);
    refill(next);
    // A small batch is mostly its start, where there is nothing to copy meanwhile.
    group.iter().for_each(|run| prefetch_start(run));
    while !group.is_empty() {
        for (place, (run, out)) in group.iter().zip(&mut outs).enumerate() {
            converter.convert_and_fetch(run, out, next.get(place).copied().unwrap_or_default())?;
        }
        std::mem::swap(&mut group, &mut next);
        refill(next);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::{ByteOrder, DType};

    /// Takes runs of random bytes to `dtype`, `skip` bytes after the start of a cache line.
    fn check(dtype: DType, stores: Stores, run_bytes: usize, count: usize, skip: usize) {
        let mut random = fastrand::Rng::with_seed(0);
        let src: Vec<u8> = (0..5000).map(|_| random.u8(..)).collect();
        let starts: Vec<usize> = (0..count).map(|_| random.usize(..800)).collect();
        let bytes = starts.iter().flat_map(|&at| &src[at..][..run_bytes]);
        let wanted: Vec<u8> = match dtype {
            DType::U8 => bytes.copied().collect(),
            _ => bytes.flat_map(|&byte| f32::from(byte).to_ne_bytes()).collect(),
        };

        let mut buffer = vec![0; 64 + skip + wanted.len()];
        let aligned = buffer.as_ptr().addr().wrapping_neg() % 64;
        let out = &mut buffer[aligned + skip..][..wanted.len()];
        let conversion = Conversion::new(DType::U8, ByteOrder::NATIVE, dtype, ByteOrder::NATIVE);
        let (conversion, starts) = (conversion.unwrap(), starts.iter().map(|&at| at as u64));
        let outs = out.chunks_mut(run_bytes * conversion.output_block_bytes());
        convert_runs(&src, starts, run_bytes, outs, &mut Converter::new(&conversion, stores))
            .unwrap();
        assert!(*out == wanted, "{dtype}, {stores:?}, {count} of {run_bytes}, at {skip}");
    }

    #[test]
    fn every_run_lands_in_its_place_whatever_its_length_and_alignment() {
        for dtype in [DType::U8, DType::F32] {
            for run_bytes in [1, 63, 64, 65, 400, 512, 2048, 2049, 4112] {
                for (count, skip) in [(0, 0), (1, 32), (GROUP, 1), (GROUP + 1, 16), (37, 0)] {
                    check(dtype, Stores::Cached, run_bytes, count, skip);
                    check(dtype, Stores::Streaming, run_bytes, count, skip);
                }
            }
        }
    }
}
