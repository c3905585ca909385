//! Runs a conversion over consecutive blocks, on one thread.

use bytemuck::Zeroable;

use super::cache::{LINE_BYTES, Stores, Streamer, prefetch, prefetch_line};
use super::conversion::{Conversion, Step};
use super::cpu::Misfit;
use crate::error::Result;

/// Holds the largest block in the widest type. A few of these fit the fastest cache together.
pub(super) const STAGE_BYTES: usize = 4096;

/// Streaming goes in pieces this small, in and out, so that reading and writing overlap.
const STREAMED_PIECE_BYTES: usize = 1024;
const PREFETCH_DISTANCE: usize = 2048;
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
}

impl<'a> Converter<'a> {
    #[inline(always)]
    pub fn new(conversion: &'a Conversion, stores: Stores) -> Self {
        Self {
            conversion,
            between_steps: [Stage::new(), Stage::new()],
            streamer: (stores == Stores::Streaming).then(Streamer::new),
            before_streaming: Stage::new(),
        }
    }

    pub fn conversion(&self) -> &'a Conversion {
        self.conversion
    }

    /// Like [`convert`](Self::convert), and meanwhile fetches the start of `later`.
    #[inline(always)]
    pub fn convert_and_fetch(&mut self, src: &[u8], out: &'a mut [u8], later: &[u8]) -> Result<()> {
        if !self.conversion.is_identity() || src.len() > LONG_BYTES / 2 || later.len() != src.len()
        {
            prefetch(&later[..later.len().min(LONG_BYTES / 4)]);
            return self.convert(src, out);
        }
        // With a line fetched for each line written, reading and writing never wait for each other.
        let ((lines, rest), (outs, out_rest)) = (src.as_chunks(), out.as_chunks_mut());
        let mut streamer = self.streamer.as_mut().filter(|_| rest.is_empty());
        for ((line, out), later) in lines.iter().zip(outs).zip(later.as_chunks::<LINE_BYTES>().0) {
            prefetch_line(&later[LINE_BYTES - 1]);
            match &mut streamer {
                Some(streamer) => streamer.copy_line(line, out),
                None => *out = *line,
            }
        }
        if !rest.is_empty() {
            prefetch_line(&later[later.len() - 1]);
            out_rest.copy_from_slice(rest);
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
        if conversion.is_identity() {
            streamer.copy(src, out);
            return Ok(());
        }
        let block_bytes = conversion.input_block_bytes().max(conversion.output_block_bytes());
        let blocks = (STREAMED_PIECE_BYTES / block_bytes).max(1);
        let piece_bytes = blocks * conversion.input_block_bytes();
        let mut ahead = src.get(PREFETCH_DISTANCE..).unwrap_or_default().chunks(piece_bytes);
        let outs = out.chunks_mut(blocks * conversion.output_block_bytes());
        for (src, out) in src.chunks(piece_bytes).zip(outs) {
            if let Some(later) = ahead.next() {
                prefetch(later);
            }
            let staged = self.before_streaming.first(out.len());
            run(conversion, src, staged, &mut self.between_steps)?;
            streamer.copy(staged, out);
        }
        Ok(())
    }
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
