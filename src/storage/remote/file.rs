//! A caller's blob, open for reading.
//!
//! Its local file has holes, so nothing outside this module can reach that file's bytes. Every way
//! to them is a method that fetches a range first, and gives just that range.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::wanted::Batches;
use crate::error::{Error, IoContext, Result, bail};
use crate::storage::fork::Mutex;
use crate::storage::{MapPermit, Memory, OpenFile, Origin, Pages, ReadAt, addressable, zeroed_vec};

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

/// Whether the process has a remote file open. If not, no tensor need be searched for one.
#[inline]
pub(crate) fn any_open() -> bool {
    OPEN_FILES.load(Relaxed) > 0
}

pub(crate) struct RemoteFile {
    blob: Arc<dyn super::Blob>,
    len: u64,
    origin: Origin,
    local: Option<LocalCopy>,
    /// By the end of the bytes that each is about.
    assumptions: Mutex<BTreeMap<u64, Assumption>>,
    has_assumptions: AtomicBool,
    pub(super) batches: Batches,
}

struct LocalCopy {
    file: Arc<OpenFile>,
    /// Of the whole file, so it must never be dereferenced.
    mapping: Option<Memory<'static>>,
}

struct Lent(Memory<'static>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Says that some bytes are where a parser expects them, if a header that it has not read is sound.
#[derive(Clone)]
pub(crate) struct Assumption {
    /// It ends where those bytes start.
    pub header: Range<u64>,
    pub check: fn(&[u8]) -> Result<()>,
}

impl RemoteFile {
    /// Maps the blob's local file if it can. Errors name `path`, which is no local one.
    pub fn new(
        blob: Arc<dyn super::Blob>,
        path: Option<&Path>,
        permit: Option<MapPermit>,
    ) -> Result<Arc<Self>> {
        let len = blob.len();
        let open = |file: &std::fs::File| {
            let file = OpenFile::new(file.try_clone().while_trying("open the local copy")?, None)?;
            if file.len() < len {
                bail!(Truncated, "its local copy has {} of {len} bytes", file.len());
            }
            let file = Arc::new(file);
            let mapping = permit.and_then(|it| it.with_private(false).map(&file, 0..len).ok());
            Ok(LocalCopy { file, mapping })
        };
        let local = blob.local_file().map(open).transpose().map_err(|error| error.in_file(path))?;
        let origin = Origin::remote(path, len, blob.version().as_deref());
        let (assumptions, has_assumptions, batches) = Default::default();
        OPEN_FILES.fetch_add(1, Relaxed);
        Ok(Arc::new(Self { blob, len, origin, local, assumptions, has_assumptions, batches }))
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn has_local_file(&self) -> bool {
        self.local.is_some()
    }

    pub fn is_mapped(&self) -> bool {
        self.mapping().is_some()
    }

    /// Fetches `range` and lends it from the mapping. If there is none, it does nothing.
    pub fn borrow(&self, range: Range<u64>) -> Result<Option<Memory<'static>>> {
        let Some(mapping) = self.mapping() else { return Ok(None) };
        self.check_range(range.start, range.end - range.start)?;
        self.fetch(std::slice::from_ref(&range))?;
        let part = mapping.part(range.start as usize..range.end as usize);
        // Only Linux is known to show a private mapping what is written to its file later. Elsewhere
        // the bytes must not pass for a mapping, of which private ones could be made.
        Ok(Some(if cfg!(target_os = "linux") { part } else { Memory::from_owner(Lent(part)) }))
    }

    /// The page cache's side of `range` in the local file, for hints.
    pub fn pages(&self, range: Range<u64>) -> Option<Pages<'_>> {
        match self.mapping() {
            Some(mapping) => mapping.pages(range),
            None => Some(Pages::Unmapped(&self.local.as_ref()?.file, range)),
        }
    }

    /// Has `assumption` checked before any byte from its header's end to `end` is first read.
    pub fn assume(&self, assumption: Assumption, end: u64) {
        self.assumptions.lock().insert(end, assumption);
        self.has_assumptions.store(true, Release);
    }

    /// Waits until the local file, which must exist, has `ranges`.
    pub(super) fn fetch(&self, ranges: &[Range<u64>]) -> Result<()> {
        let unchecked = self.assumptions_about(ranges);
        if unchecked.is_empty() {
            return self.fetch_unchecked(ranges);
        }
        self.fetch_unchecked(&with_headers(ranges, &unchecked))?;
        unchecked.iter().try_for_each(|(end, assumption)| {
            let mut header = zeroed(&assumption.header)?;
            self.read_fetched(assumption.header.start, &mut header)?;
            self.settle(*end, assumption, &header)
        })
    }

    pub(super) fn prefetch(&self, ranges: &[Range<u64>]) {
        self.blob.prefetch(&with_headers(ranges, &self.assumptions_about(ranges)));
    }

    /// Reads ranges that are not empty, all at once.
    pub(super) fn read_many(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let mut all = ranges.iter().map(zeroed).collect::<Result<Vec<_>>>()?;
        self.read_checked(ranges, all.iter_mut().map(|bytes| &mut bytes[..]))?;
        Ok(all)
    }

    /// Like [`read_many`](Self::read_many), for a caller that calls [`confirm`](Self::confirm) for
    /// the parts that it uses.
    pub(super) fn read_unchecked(&self, ranges: &[Range<u64>]) -> Result<Vec<Vec<u8>>> {
        let mut all = ranges.iter().map(zeroed).collect::<Result<Vec<_>>>()?;
        let reads = ranges.iter().zip(&mut all).map(|(range, out)| (range.start, &mut out[..]));
        self.transfer(reads.collect())?;
        Ok(all)
    }

    /// Checks what has been assumed about `range`.
    pub(super) fn confirm(&self, range: Range<u64>) -> Result<()> {
        self.read_checked(&[range], [])
    }

    /// Checks what has been assumed about `ranges`, and reads as many as there are `outs`.
    fn read_checked<'o>(
        &self,
        ranges: &[Range<u64>],
        outs: impl IntoIterator<Item = &'o mut [u8]>,
    ) -> Result<()> {
        let unchecked = self.assumptions_about(ranges);
        let headers = unchecked.iter().map(|(_, assumption)| zeroed(&assumption.header));
        let mut headers = headers.collect::<Result<Vec<_>>>()?;
        let starts = unchecked.iter().map(|(_, assumption)| assumption.header.start);
        let mut reads: Vec<_> =
            starts.zip(&mut headers).map(|(at, out)| (at, &mut out[..])).collect();
        reads.extend(ranges.iter().zip(outs).map(|(range, out)| (range.start, &mut *out)));
        self.transfer(reads)?;
        let mut headers = unchecked.iter().zip(&headers);
        headers.try_for_each(|((end, assumption), header)| self.settle(*end, assumption, header))
    }

    fn transfer(&self, mut reads: Vec<(u64, &mut [u8])>) -> Result<()> {
        reads.sort_by_key(|&(offset, _)| offset);
        if self.has_local_file() {
            let range = |(offset, out): &(u64, &mut [u8])| *offset..offset + out.len() as u64;
            self.fetch_unchecked(&Vec::from_iter(reads.iter().map(range)))?;
            return reads.into_iter().try_for_each(|(offset, out)| self.read_fetched(offset, out));
        }
        self.blame(match &mut reads[..] {
            [] => Ok(()),
            [(offset, out)] => self.blob.read_at(*offset, out),
            reads => self.blob.read_ranges(reads),
        })
    }

    fn fetch_unchecked(&self, ranges: &[Range<u64>]) -> Result<()> {
        if ranges.iter().all(Range::is_empty) {
            Ok(())
        } else {
            self.blame(self.blob.fetch(ranges))
        }
    }

    fn read_fetched(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match self.local.as_ref().expect("only a local file is fetched") {
            LocalCopy { mapping: Some(mapping), .. } => {
                out.copy_from_slice(&mapping.part(offset as usize..offset as usize + out.len()));
                Ok(())
            }
            LocalCopy { file, .. } => self.blame(file.read_at(offset, out)),
        }
    }

    fn assumptions_about(&self, ranges: &[Range<u64>]) -> Vec<(u64, Assumption)> {
        if !self.has_assumptions.load(Acquire) {
            return Vec::new();
        }
        let all = self.assumptions.lock();
        let about = |range: &Range<u64>| {
            let end = range.end;
            all.range(range.start + 1..).take_while(move |(_, it)| it.header.end < end)
        };
        let found: BTreeMap<_, _> =
            ranges.iter().filter(|it| !it.is_empty()).flat_map(about).collect();
        found.into_iter().map(|(end, assumption)| (*end, assumption.clone())).collect()
    }

    fn settle(&self, end: u64, assumption: &Assumption, header: &[u8]) -> Result<()> {
        self.blame((assumption.check)(header))?;
        let mut all = self.assumptions.lock();
        all.remove(&end);
        self.has_assumptions.store(!all.is_empty(), Release);
        Ok(())
    }

    fn mapping(&self) -> Option<&Memory<'static>> {
        self.local.as_ref()?.mapping.as_ref()
    }

    fn blame(&self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|error: Error| error.in_file(self.origin.path()))
    }
}

impl ReadAt for RemoteFile {
    fn len(&self) -> u64 {
        self.len
    }

    fn read_within(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let end = offset + out.len() as u64;
        if self.has_local_file() {
            self.fetch(std::slice::from_ref(&(offset..end)))?;
            return self.read_fetched(offset, out);
        }
        while !out.is_empty() {
            let Some(copied) = self.batches.copy(offset, out)? else {
                return self.read_checked(std::slice::from_ref(&(offset..end)), [out]);
            };
            (offset, out) = (offset + copied as u64, &mut out[copied..]);
        }
        Ok(())
    }
}

impl Drop for RemoteFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Relaxed);
    }
}

/// Puts each header just before the first range that needs it, so that a blob can merge them.
fn with_headers(ranges: &[Range<u64>], unchecked: &[(u64, Assumption)]) -> Vec<Range<u64>> {
    let mut headers: BTreeMap<_, _> =
        unchecked.iter().map(|(end, it)| (*end, &it.header)).collect();
    let mut all = Vec::with_capacity(ranges.len() + headers.len());
    for range in ranges.iter().filter(|range| !range.is_empty()) {
        while let Some((&end, &header)) = headers.range(range.start + 1..).next()
            && header.end < range.end
        {
            all.extend((header.start < range.start).then(|| header.clone()));
            headers.remove(&end);
        }
        all.push(range.clone());
    }
    all
}

fn zeroed(range: &Range<u64>) -> Result<Vec<u8>> {
    zeroed_vec(addressable(range.end - range.start)?)
}
