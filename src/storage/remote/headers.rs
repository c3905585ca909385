//! What a parser reads a remote file through, so that its many small reads take few requests.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::wanted::merge;
use super::{Assumption, RemoteFile};
use crate::error::{Error, Result};
use crate::storage::ReadAt;

/// How much is read at a file's start, and at its end. Most headers and zip directories fit.
const END_WINDOW: u64 = 256 << 10;

/// How much more than was asked for is read anywhere else.
const SLACK: u64 = 16 << 10;

/// Reading on from a window doubles what has been read, up to this much at a time.
const LARGEST_WINDOW: u64 = 16 << 20;

/// A parser that streams a whole file has everything forgotten at this size.
const MOST_KEPT: u64 = 4 * LARGEST_WINDOW;

pub(crate) struct HeaderCache {
    file: Arc<RemoteFile>,
    /// Only the parser's thread takes it.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By their starts. None overlap.
    windows: BTreeMap<u64, Window>,
    kept: u64,
    /// Ranges that will be read: apart, and in order.
    expected: Vec<Range<u64>>,
    failure: Option<Error>,
}

struct Window {
    bytes: Vec<u8>,
    /// The bytes that were read in order, up to its end.
    streak: u64,
}

impl HeaderCache {
    pub fn new(file: Arc<RemoteFile>) -> Self {
        Self { file, state: Mutex::default() }
    }

    /// Says that these ranges will be read, so that the first brings in many of the others.
    pub fn expect(&self, ranges: impl IntoIterator<Item = Range<u64>>) {
        let within = ranges.into_iter().map(|range| range.start..range.end.min(self.len()));
        let mut ranges = within.filter(|range| !range.is_empty()).collect();
        merge(&mut ranges);
        self.state().expected = ranges;
    }

    /// See [`RemoteFile::assume`].
    pub fn assume(&self, assumption: Assumption, end: u64) {
        self.file.assume(assumption, end);
    }

    /// The outcome of parsing, unless a read failed. A parser may have taken that for a fault of the
    /// file, or of one member.
    pub fn unless_failed<T>(&self, parsed: Result<T>) -> Result<T> {
        self.state().failure.take().map_or(parsed, Err)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read(&self, state: &mut State, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let end = offset + out.len() as u64;
        self.file.confirm(offset..end)?;
        while !out.is_empty() {
            let window = state.windows.range(..=offset).next_back();
            let rest = window
                .and_then(|(start, it)| it.bytes.get(usize::try_from(offset - start).ok()?..));
            match rest.map_or(0, |rest| rest.len().min(out.len())) {
                0 => self.load(state, offset..end)?,
                len => {
                    out[..len].copy_from_slice(&rest.unwrap_or_default()[..len]);
                    (offset, out) = (offset + len as u64, &mut out[len..]);
                }
            }
        }
        Ok(())
    }

    /// Reads at least the start of `missing`.
    fn load(&self, state: &mut State, missing: Range<u64>) -> Result<()> {
        let before = state.windows.range(..=missing.start).next_back();
        let before = before.map(|(start, it)| (start + it.bytes.len() as u64, it.streak));
        let streak = before.filter(|(end, _)| missing.start - end < SLACK / 4).map_or(0, |it| it.1);
        let first = state.expected.partition_point(|range| range.end <= missing.start);
        let (expected, tail) = (&state.expected[first..], self.len().saturating_sub(END_WINDOW));

        let mut ranges = vec![missing.clone()];
        if expected.first().is_some_and(|range| range.start <= missing.start) {
            let mut room = LARGEST_WINDOW;
            ranges.extend(expected.iter().map_while(|range| {
                let is_long = range.end - range.start > LARGEST_WINDOW;
                let start = if is_long { range.start.max(missing.start) } else { range.start };
                let len = (room > 0).then(|| room.min(range.end - start))?;
                room -= len;
                Some(start..start + len)
            }));
        } else if missing.end <= END_WINDOW {
            ranges.push(0..END_WINDOW.min(self.len()));
        } else if missing.start >= tail {
            ranges.push(tail..self.len());
        } else {
            // A little before it too, as a zip's last small members come before its directory.
            ranges[0].start = missing.start.saturating_sub(SLACK / 4);
            let doubled = missing.start.saturating_add(streak.min(LARGEST_WINDOW));
            ranges[0].end = doubled.max(missing.end.saturating_add(SLACK)).min(self.len());
        }
        merge(&mut ranges);

        if state.kept > MOST_KEPT {
            (state.windows, state.kept) = Default::default();
        }
        let ranges: Vec<_> = ranges.into_iter().flat_map(|range| state.gaps_in(range)).collect();
        for (range, bytes) in ranges.iter().zip(self.file.read_unchecked(&ranges)?) {
            let len = bytes.len() as u64;
            let streak = if range.contains(&missing.start) { streak + len } else { len };
            state.windows.insert(range.start, Window { bytes, streak });
            state.kept += len;
        }
        Ok(())
    }
}

impl State {
    /// The parts of `range` that no window has.
    fn gaps_in(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let first = self.windows.range(..=range.start).next_back().map_or(0, |(start, _)| *start);
        let (mut gaps, mut next) = (Vec::new(), range.start);
        for (&start, window) in self.windows.range(first..range.end) {
            gaps.push(next..start);
            next = next.max(start + window.bytes.len() as u64);
        }
        gaps.push(next..range.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

impl ReadAt for HeaderCache {
    fn len(&self) -> u64 {
        self.file.len()
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let state = &mut *self.state();
        if state.failure.is_none() {
            state.failure = self.read(state, offset, out).err();
        }
        state
            .failure
            .as_ref()
            .map_or(Ok(()), |error| Err(Error::new(error.kind(), error.message())))
    }

    fn as_header_cache(&self) -> Option<&HeaderCache> {
        Some(self)
    }
}
