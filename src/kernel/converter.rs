//! Runs a conversion over consecutive blocks, on one thread.

use bytemuck::Zeroable;

use super::cache::{LINE_BYTES, Stores, Streamer, prefetch, prefetch_beyond, prefetch_line};
use super::conversion::{Conversion, Step};
use super::cpu::{Misfit, is_amd};
use crate::error::Result;

/// Holds the largest block in the widest type. A few of these fit the fastest cache together.
pub(super) const STAGE_BYTES: usize = 4096;

/// Streaming goes in pieces this small, in and out, so that reading and writing overlap.
const STREAMED_PIECE_BYTES: usize = 512;
/// A long run is streamed in this many lanes, which take turns. The processor reads ahead in each,
/// so one core keeps more of the memory busy: about twice as much on Intel's servers. AMD's cores
/// are a tenth faster with one lane.
const LANES: usize = 4;
const PREFETCH_DISTANCE: usize = 1024;
/// Within a run this long, the processor's own prefetcher catches on, and its ends hardly count.
const LONG_BYTES: usize = 4096;

/// Room on the stack for blocks on their way, cleared only if it turns out to be needed.
pub(super) struct Stage(Option<Aligned>);

#[derive(Zeroable)]
#[repr(align(64))]
struct Aligned([u8; STAGE_BYTES]);

impl Stage {
    #[inline(always)]
    pub fn new() -> Self {
        Self(None)
    }

    #[inline]
    pub fn first(&mut self, bytes: usize) -> &mut [u8] {
        &mut self.0.get_or_insert_with(Aligned::zeroed).0[..bytes]
    }
}

/// One task's means of converting. Its output is complete once it has been dropped.
pub(super) struct Converter<'a> {
    conversion: &'a Conversion,
    between_steps: [Stage; 2],
    streamer: Option<Streamer<'a>>,
    before_streaming: Stage,
    uses_lanes: bool,
}

impl<'a> Converter<'a> {
    #[inline(always)]
    pub fn new(conversion: &'a Conversion, stores: Stores) -> Self {
        Self {
            conversion,
            between_steps: [Stage::new(), Stage::new()],
            streamer: (stores == Stores::Streaming).then(Streamer::new),
            before_streaming: Stage::new(),
            uses_lanes: stores == Stores::Streaming && !is_amd(),
        }
    }

    pub fn conversion(&self) -> &'a Conversion {
        self.conversion
    }

    /// Like [`convert`](Self::convert), and meanwhile fetches the start of `later`.
    #[inline(always)]
    pub fn convert_and_fetch(&mut self, src: &[u8], out: &'a mut [u8], later: &[u8]) -> Result<()> {
        let is_short_copy = self.conversion.is_identity() && src.len() <= LONG_BYTES / 2;
        let is_whole_lines = src.len().is_multiple_of(LINE_BYTES) && later.len() == src.len();
        let Some(streamer) = self.streamer.as_mut().filter(|_| is_short_copy && is_whole_lines)
        else {
            prefetch_start(later);
            if !is_short_copy {
                return self.convert(src, out);
            }
            out.copy_from_slice(src);
            return Ok(());
        };
        // With a line fetched for each line written, reading and writing never wait for each other.
        let (lines, outs) = (src.as_chunks().0, out.as_chunks_mut().0);
        for ((line, out), later) in lines.iter().zip(outs).zip(later.as_chunks::<LINE_BYTES>().0) {
            prefetch_line(&later[LINE_BYTES - 1]);
            streamer.copy_line(line, out);
        }
        Ok(())
    }

    /// Converts all the blocks of `src` into `out`.
    #[inline]
    pub fn convert(&mut self, src: &[u8], out: &'a mut [u8]) -> Result<()> {
        let conversion = self.conversion;
        // A line that is streamed in part, with the rest coming later, is slow to write.
        let is_worth_streaming = match out.len() {
            len @ ..LONG_BYTES => (out.as_ptr().addr() | len).is_multiple_of(LINE_BYTES),
            _ => out.as_ptr().addr().is_multiple_of(Streamer::ALIGNMENT),
        };
        let Some(streamer) = self.streamer.as_mut().filter(|_| is_worth_streaming) else {
            return run(conversion, src, out, &mut self.between_steps);
        };
        let mut stream = |src: &[u8], out: &'a mut [u8]| {
            if conversion.is_identity() {
                streamer.copy(src, out);
            } else {
                let staged = self.before_streaming.first(out.len());
                run(conversion, src, staged, &mut self.between_steps)?;
                streamer.copy(staged, out);
            }
            Ok(())
        };
        match out.len() {
            ..LONG_BYTES => stream(src, out),
            _ => in_pieces(conversion, self.uses_lanes, src, out, stream),
        }
    }
}

/// Asks for as much of a run as the processor needs to catch on.
#[inline(always)]
pub(super) fn prefetch_start(run: &[u8]) {
    prefetch(&run[..run.len().min(LONG_BYTES / 4)]);
}

/// Passes all of `src` and `out` to `stream` in small pieces, fetching ahead of them.
#[inline(always)]
fn in_pieces<'a>(
    conversion: &Conversion,
    uses_lanes: bool,
    mut src: &[u8],
    mut out: &'a mut [u8],
    mut stream: impl FnMut(&[u8], &'a mut [u8]) -> Result<()>,
) -> Result<()> {
    let (src_block, out_block) = (conversion.input_block_bytes(), conversion.output_block_bytes());
    let blocks = (STREAMED_PIECE_BYTES / src_block.max(out_block)).max(1);
    let (src_piece, out_piece) = (blocks * src_block, blocks * out_block);
    // A lane must not leave a cache line half written while the others take their turns.
    let skew = out.as_ptr().addr().wrapping_neg() % LINE_BYTES;
    if skew.is_multiple_of(out_block) && out_piece.is_multiple_of(LINE_BYTES) {
        let turns = if uses_lanes { (out.len() - skew) / out_piece / LANES } else { 0 };
        let mut split_off = |blocks: usize| {
            let src = src.split_off(..blocks * src_block);
            src.zip(out.split_off_mut(..blocks * out_block)).expect("they are there")
        };
        let (src_head, out_head) = split_off(skew / out_block);
        stream(src_head, out_head)?;
        let mut lanes: [_; LANES] = std::array::from_fn(|_| {
            let (src, out) = split_off(turns * blocks);
            src.chunks_exact(src_piece).zip(out.chunks_exact_mut(out_piece))
        });
        for _ in 0..turns {
            for (src, out) in lanes.iter_mut().filter_map(Iterator::next) {
                prefetch_beyond(src, PREFETCH_DISTANCE);
                stream(src, out)?;
            }
        }
    }
    src.chunks(src_piece).zip(out.chunks_mut(out_piece)).try_for_each(|(src, out)| {
        prefetch_beyond(src, LANES * PREFETCH_DISTANCE);
        stream(src, out)
    })
}

#[inline]
fn run(conversion: &Conversion, src: &[u8], out: &mut [u8], stages: &mut [Stage; 2]) -> Result<()> {
    match conversion.steps() {
        [] => {
            out.copy_from_slice(src);
            Ok(())
        }
        [only] => (only.run)(src, out),
        [first, middle @ .., last] => {
            run_chain(conversion.input_block_bytes(), (first, middle, last), src, out, stages)
        }
    }
    .map_err(|misfit| conversion.explain(misfit))
}

/// Takes as many blocks as fit a stage through every step before it starts on the next ones.
fn run_chain(
    src_block_bytes: usize,
    (first, middle, last): (&Step, &[Step], &Step),
    src: &[u8],
    out: &mut [u8],
    [one, other]: &mut [Stage; 2],
) -> Result<(), Misfit> {
    let widest = middle.iter().map(|step| step.block_bytes).fold(first.block_bytes, usize::max);
    let at_once = STAGE_BYTES / widest;
    let outs = out.chunks_mut(at_once * last.block_bytes);
    for (src, out) in src.chunks(at_once * src_block_bytes).zip(outs) {
        let blocks = src.len() / src_block_bytes;
        let (mut full, mut spare) = (&mut *one, &mut *other);
        let mut len = blocks * first.block_bytes;
        (first.run)(src, full.first(len))?;
        for step in middle {
            (step.run)(full.first(len), spare.first(blocks * step.block_bytes))?;
            (full, spare, len) = (spare, full, blocks * step.block_bytes);
        }
        (last.run)(full.first(len), out)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::{ByteOrder, DType};

    #[test]
    fn streaming_in_lanes_gives_what_plain_stores_do() {
        let mut random = fastrand::Rng::with_seed(0);
        let src: Vec<u8> = (0..50_000).map(|_| random.u8(..)).collect();
        let pairs = [
            (DType::U8, DType::U8),
            (DType::BF16, DType::F32),
            (DType::F32, DType::F16),
            (DType::Q8_0, DType::Q8_0),
            (DType::Q8_0, DType::F32),
        ];
        for (from, to) in pairs {
            let conversion =
                Conversion::new(from, ByteOrder::NATIVE, to, ByteOrder::NATIVE).unwrap();
            for skew in [0, 1, 16, 32, 48].repeat(8) {
                let src =
                    &src[..random.usize(..src.len() / from.block_bytes()) * from.block_bytes()];
                let ways = [
                    (Stores::Cached, false),
                    (Stores::Streaming, false),
                    (Stores::Streaming, true),
                ];
                let [plain, streamed, in_lanes] = ways.map(|(stores, uses_lanes)| {
                    let len = conversion.output_len(src.len());
                    let mut buffer = vec![0; 2 * LINE_BYTES + len];
                    let start = buffer.as_ptr().addr().wrapping_neg() % LINE_BYTES + skew;
                    let out = &mut buffer[start..start + len];
                    Converter { uses_lanes, ..Converter::new(&conversion, stores) }
                        .convert(src, out)
                        .unwrap();
                    buffer[start..start + len].to_vec()
                });
                assert!(
                    plain == streamed && plain == in_lanes,
                    "{from} to {to}, {} bytes at {skew}",
                    src.len()
                );
            }
        }
    }
}
