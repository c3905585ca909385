//! Converting runs of bytes that lie far apart.
//!
//! The processor cannot guess where the next run is, and finding its page takes longer than copying
//! it. It looks for several pages at once only if the requests come close together. So runs go in
//! groups: ask for the first line of each, then fetch the rest while the group before is copied.

use smallvec::SmallVec;

use super::cache::prefetch_line;
use super::converter::Converter;
use crate::error::Result;

const GROUP: usize = 16;

type Group<'s> = SmallVec<[&'s [u8]; GROUP]>;

/// Converts the run of `run_bytes` at each of `starts` into the next of `outs`.
pub(super) fn convert_runs<'a, 's>(
    src: &'s [u8],
    starts: impl Iterator<Item = u64>,
    run_bytes: usize,
    mut outs: impl Iterator<Item = &'a mut [u8]>,
    converter: &mut Converter<'a>,
) -> Result<()> {
    let mut runs = starts.map(|start| &src[start as usize..][..run_bytes]);
    let mut refill = |group: &mut Group<'s>| {
        group.clear();
        group.extend(runs.by_ref().take(GROUP));
        group.iter().for_each(|run| prefetch_line(run.as_ptr()));
    };
    let (mut group, mut next) = (&mut Group::new(), &mut Group::new());
    refill(group);
    while !group.is_empty() {
        refill(next);
        for (place, (run, out)) in group.iter().zip(&mut outs).enumerate() {
            converter.convert_and_fetch(run, out, next.get(place).unwrap_or(run))?;
        }
        std::mem::swap(&mut group, &mut next);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Conversion;
    use crate::kernel::cache::Stores;

    #[test]
    fn every_run_lands_in_its_place_whatever_its_length_and_alignment() {
        let mut random = fastrand::Rng::with_seed(0);
        let src: Vec<u8> = (0..10_000).map(|_| random.u8(..)).collect();
        let conversion = Conversion::identity(1);
        for stores in [Stores::Cached, Stores::Streaming] {
            for run_bytes in [1, 63, 64, 65, 400, 512, 2048, 2049, 4112] {
                for (count, skip) in [0, 1, GROUP, 3 * GROUP + 5].into_iter().zip([0, 1, 16, 32]) {
                    let starts: Vec<usize> = (0..count).map(|_| random.usize(..5000)).collect();
                    let mut buffer = vec![0; 64 + skip + count * run_bytes];
                    let aligned = buffer.as_ptr().addr().wrapping_neg() % 64;
                    let out = &mut buffer[aligned + skip..][..count * run_bytes];
                    let (at, outs) =
                        (starts.iter().map(|&at| at as u64), out.chunks_mut(run_bytes));
                    convert_runs(
                        &src,
                        at,
                        run_bytes,
                        outs,
                        &mut Converter::new(&conversion, stores),
                    )
                    .unwrap();
                    assert!(out.iter().eq(starts.iter().flat_map(|&at| &src[at..][..run_bytes])));
                }
            }
        }
    }
}
