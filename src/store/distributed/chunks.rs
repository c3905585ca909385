//! One tensor's chunks: checked against each other at opening, and opened when they are first read.

use std::borrow::Cow;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::distributed::{Chunk, ChunkedTensor, Framing, Location, parse_saved};
use crate::format::{Input, Placement};
use crate::kernel::pool;
use crate::limits::Limits;
use crate::storage::remote::Wanted;
use crate::storage::{Buffer, Extent, ReadAt, Tiles, Tiling, VisitInput, addressable, fork};
use crate::store::{Inventory, Meter, Part, Store, check_crc32, crc32_of};
use crate::tensor::{Layout, Provenance, Tensor};

/// The files that chunks lie in.
pub(super) struct DataFiles {
    pub files: Vec<DataFile>,
    pub limits: Limits,
}

pub(super) struct DataFile {
    pub name: String,
    pub path: PathBuf,
    pub buffer: Buffer<'static>,
}

impl DataFiles {
    /// Fails if the file is too short.
    pub fn check(&self, Location { file, bytes }: &Location) -> Result<()> {
        let DataFile { path, buffer, .. } = &self.files[*file];
        let checked = buffer.reader()?.check_range(bytes.start, bytes.end - bytes.start);
        checked.map_err(|error| error.in_file(&**path))
    }

    fn describe(&self, chunk: &Chunk) -> String {
        format!("the chunk {:?} in {}", chunk.ranges, Quoted(&self.files[chunk.location.file].name))
    }
}

/// Opens a file of `torch.save`.
pub(super) fn open_saved(buffer: Buffer<'static>, limits: &Limits) -> Result<Store> {
    let catalog = parse_saved(&Input { source: buffer.reader()?, file_name: None, limits })?;
    let part = Part { buffer, fallback: None };
    Ok(Store::new(Inventory::new(catalog, vec![None]), vec![part], false))
}

pub(crate) struct Chunks {
    dtype: DType,
    files: Arc<DataFiles>,
    /// None is empty. They are in row-major order of their corners.
    tiles: Vec<Chunk>,
    /// Further copies, each with the number of its tile.
    replicas: Vec<(usize, Chunk)>,
    /// For each tile, if they are zips.
    opened: Vec<OnceLock<Box<Elements>>>,
}

/// Where the elements in a chunk's zip are.
enum Elements {
    /// Row-major and little-endian, from `start` of the file. The checksum is the zip `member`'s.
    Plain {
        start: u64,
        member: Range<u64>,
        crc32: Option<u32>,
    },
    Other(Box<Tensor>),
}

impl Chunks {
    /// Checks that the chunks tile the tensor and lie within their files. Reads nothing.
    pub(super) fn assemble(
        ChunkedTensor { dtype, shape, mut chunks }: ChunkedTensor,
        files: &Arc<DataFiles>,
    ) -> Result<(Tensor, Arc<Self>)> {
        let is_empty = |chunk: &Chunk| chunk.ranges.iter().any(Range::is_empty);
        if !chunks.iter().all(is_empty) {
            chunks.retain(|chunk| !is_empty(chunk));
        }
        let shape = shape.unwrap_or_else(|| reach(&chunks));
        chunks.retain(|chunk| !is_empty(chunk));
        // Of equal boxes the lowest rank's stays first.
        chunks.sort_by(|a, b| bounds(a).cmp(bounds(b)));

        let (mut tiles, mut replicas) = (Vec::<Chunk>::with_capacity(chunks.len()), Vec::new());
        for chunk in chunks {
            files.check(&chunk.location)?;
            match tiles.last().filter(|last| last.ranges == chunk.ranges) {
                Some(last) if crc32(last).zip(crc32(&chunk)).is_some_and(|(a, b)| a != b) => {
                    return Err(no_replica(files, last, &chunk));
                }
                Some(_) => replicas.push((tiles.len() - 1, chunk)),
                None => tiles.push(chunk),
            }
        }
        // Only a file can have chosen a shape that is too large.
        Layout::contiguous(dtype, &shape).map_err(|why| error!(Malformed, "{}", why.message()))?;
        let tiling = Tiling::boxes(dtype, &shape, &tiles, |tile| files.describe(&tiles[tile]))?;
        let zips = tiles.iter().filter(|tile| matches!(tile.framing, Framing::Zip));
        let opened = zips.map(|_| OnceLock::new()).collect();
        let chunks = Arc::new(Self { dtype, files: files.clone(), tiles, replicas, opened });
        Ok((Tensor::tiled(dtype, &shape, tiling, chunks.clone())?, chunks))
    }

    /// The checksum of the whole, if the tiles are whole rows and each has one.
    pub(super) fn crc32(&self) -> Option<u32> {
        let mut whole = crc32fast::Hasher::new();
        for tile in &self.tiles {
            tile.ranges.iter().skip(1).all(|range| range.start == 0).then_some(())?;
            let Range { start, end } = tile.location.bytes;
            whole.combine(&crc32fast::Hasher::new_with_initial_len(crc32(tile)?, end - start));
        }
        Some(whole.finalize())
    }

    /// The bytes that [`verify`](Self::verify) reports to its meter.
    pub fn checked_len(&self) -> u64 {
        self.tiles.iter().map(checked_len).fold(0, u64::saturating_add)
    }

    /// Compares each tile with its checksum, on several threads. Says whether all have one.
    pub fn verify(&self, meter: &Meter) -> Result<bool> {
        let lacks_one = OnceLock::new();
        pool::try_for_each(self.checked_len(), self.tiles.iter().enumerate(), |(number, tile)| {
            if !self.verify_chunk(tile, self.elements(number)?)? {
                _ = lacks_one.set(());
            }
            meter.advance(checked_len(tile))
        })?;
        Ok(lacks_one.get().is_none())
    }

    /// Reads the copies that are not used. A copy that differs is a fault, unless the ranks saved
    /// with no plan in common: each may then keep its own state under one name, which gets a note.
    pub fn verify_replicas(&self) -> Result<Option<Error>> {
        let mut note = None;
        for copies in self.replicas.chunk_by(|a, b| a.0 == b.0) {
            let tile = &self.tiles[copies[0].0];
            let expected = self.crc32_of(tile)?;
            for (_, copy) in copies {
                self.verify_chunk(copy, None)?;
                match (self.crc32_of(copy)? == expected, copy.framing) {
                    (true, _) => {}
                    (false, Framing::Zip) => {
                        note = note.or(Some(no_replica(&self.files, tile, copy)))
                    }
                    (false, Framing::Bare { .. }) => {
                        return Err(no_replica(&self.files, tile, copy));
                    }
                }
            }
        }
        Ok(note)
    }

    /// `elements` spares parsing a zip again.
    fn verify_chunk(&self, chunk: &Chunk, elements: Option<&Elements>) -> Result<bool> {
        let silent = &Meter::silent();
        let check = |bytes, crc32: Option<u32>| {
            let check = |crc32| check_crc32(&self.bytes(chunk, bytes)?, crc32, silent);
            Ok(crc32.map(check).transpose()?.is_some())
        };
        let verified = match (chunk.framing, elements) {
            (Framing::Bare { crc32 }, _) => check(&chunk.location.bytes, crc32),
            (_, Some(Elements::Plain { member, crc32, .. })) => check(member, *crc32),
            _ => self.open_zip(chunk).and_then(|zip| zip.verify_at(0, silent)),
        };
        verified.map_err(|error| self.blame(chunk, error))
    }

    /// The CRC-32 of a chunk's row-major elements, as they are now.
    fn crc32_of(&self, chunk: &Chunk) -> Result<u32> {
        let tensor = match chunk.framing {
            Framing::Zip => self.open_zip(chunk).and_then(|zip| zip.tensor_at(0)),
            Framing::Bare { .. } => self.bytes(chunk, &chunk.location.bytes),
        };
        let found = tensor.and_then(|tensor| crc32_of(&tensor, &Meter::silent()));
        found.map_err(|error| self.blame(chunk, error))
    }

    /// A store of one tensor, which is what the metadata says it is.
    fn open_zip(&self, chunk: &Chunk) -> Result<Store> {
        let (file, range) = (self.file(chunk).buffer.clone(), chunk.location.bytes.clone());
        let ends = || zip_bytes(&range, &[]).into_iter();
        let _held = Wanted::of(|wanted| ends().for_each(|it| wanted.add(&file, it))).fetch()?;
        let window = Buffer::Assembled(Arc::new(Window { file, range }));
        let zip = open_saved(window, &self.files.limits)?;
        if let Some((_, why)) = zip.unreadable().next() {
            return Err(why);
        }
        if zip.is_empty() {
            bail!(Malformed, "it holds no tensor");
        }
        let found = zip.catalog().entry(0);
        let shape: Vec<usize> = chunk.ranges.iter().map(Range::len).collect();
        if (found.dtype, found.shape) != (self.dtype, &shape) {
            let (dtype, saved) = (self.dtype, format!("{} {:?}", found.dtype, found.shape));
            bail!(Malformed, "it is {saved}, but the metadata says {dtype} {shape:?}");
        }
        Ok(zip)
    }

    /// Where a tile's elements are, if it is a zip. That is parsed once.
    fn elements(&self, tile: usize) -> Result<Option<&Elements>> {
        let (chunk, Some(slot)) = (&self.tiles[tile], self.opened.get(tile)) else {
            return Ok(None);
        };
        if let Some(elements) = slot.get() {
            return Ok(Some(elements));
        }
        // Racing threads may each parse it. Making one wait could deadlock the thread pool.
        let elements = self.find_elements(chunk).map_err(|error| self.blame(chunk, error))?;
        let _no_fork = fork::Section::enter();
        Ok(Some(slot.get_or_init(|| elements.into())))
    }

    fn find_elements(&self, chunk: &Chunk) -> Result<Elements> {
        let zip = self.open_zip(chunk)?;
        let (tensor, entry) = (zip.tensor_at(0)?, zip.catalog().entry(0));
        let is_plain = |it: &Placement| !it.needs_decoding() && it.byte_order == ByteOrder::Little;
        if !(entry.placement.is_none_or(is_plain) && tensor.is_contiguous()) {
            // Errors are to name the whole tensor, and not the zip's.
            let (buffer, layout) = (tensor.buffer().clone(), tensor.layout().clone());
            return Ok(Elements::Other(Tensor::new(buffer, layout, Provenance::default()).into()));
        }
        let base = chunk.location.bytes.start;
        Ok(Elements::Plain {
            start: base + tensor.layout().offset(),
            member: base + entry.stored.start..base + entry.stored.end,
            crc32: zip.catalog().checksum(0).map(|checksum| checksum.crc32),
        })
    }

    fn bytes(&self, chunk: &Chunk, Range { start, end }: &Range<u64>) -> Result<Tensor> {
        let layout = Layout::contiguous(DType::U8, &[addressable(end - start)?])?.at(*start);
        Ok(Tensor::new(self.file(chunk).buffer.clone(), layout, Provenance::default()))
    }

    fn file(&self, chunk: &Chunk) -> &DataFile {
        &self.files.files[chunk.location.file]
    }

    fn blame(&self, chunk: &Chunk, error: Error) -> Error {
        error.in_chunk(&self.files.describe(chunk)).in_file(&*self.file(chunk).path)
    }
}

impl Tiles for Arc<Chunks> {
    fn extent(&self, tile: usize) -> Result<Extent<'_>> {
        let chunk = &self.tiles[tile];
        let in_file = |start| Ok(Extent::new(Cow::Borrowed(&self.file(chunk).buffer), start));
        match self.elements(tile)? {
            None => in_file(chunk.location.bytes.start),
            Some(Elements::Plain { start, .. }) => in_file(*start),
            Some(Elements::Other(tensor)) => tensor.extent(),
        }
    }

    fn guess(
        &self,
        tile: usize,
        ranges: &[Range<u64>],
    ) -> Option<(&Buffer<'static>, Vec<Range<u64>>)> {
        let (chunk, slot) = (&self.tiles[tile], self.opened.get(tile)?);
        let buffer = &self.file(chunk).buffer;
        let is_far = matches!(buffer, Buffer::Remote(_)) && slot.get().is_none();
        is_far.then(|| (buffer, zip_bytes(&chunk.location.bytes, ranges)))
    }
}

/// The bytes of a chunk's `zip` that parsing it takes, and probably reading `ranges` of its elements.
fn zip_bytes(zip: &Range<u64>, ranges: &[Range<u64>]) -> Vec<Range<u64>> {
    // The elements start within the head, and the tail is searched for the directory.
    const HEAD: u64 = 4 << 10;
    const TAIL: u64 = rawzip::RECOMMENDED_BUFFER_SIZE as u64;
    let at = |offset: u64| zip.start.saturating_add(offset).min(zip.end);
    let elements = ranges.iter().map(|range| at(range.start)..at(range.end + HEAD));
    let (head, tail) = (zip.start..at(HEAD), zip.end.saturating_sub(TAIL).max(zip.start)..zip.end);
    [head].into_iter().chain(elements).chain([tail]).collect()
}

/// The shape that chunks fill, if none is missing at the far end.
fn reach(chunks: &[Chunk]) -> Vec<usize> {
    let mut shape = vec![0; chunks.first().map_or(0, |chunk| chunk.ranges.len())];
    for chunk in chunks {
        shape.iter_mut().zip(&chunk.ranges).for_each(|(len, range)| *len = range.end.max(*len));
    }
    shape
}

fn bounds(chunk: &Chunk) -> impl Iterator<Item = (usize, usize)> {
    chunk.ranges.iter().map(|range| (range.start, range.end))
}

fn crc32(chunk: &Chunk) -> Option<u32> {
    if let Framing::Bare { crc32 } = chunk.framing { crc32 } else { None }
}

fn checked_len(Chunk { framing, location, .. }: &Chunk) -> u64 {
    match framing {
        Framing::Bare { crc32: None } => 0,
        _ => location.bytes.end - location.bytes.start,
    }
}

fn no_replica(files: &DataFiles, used: &Chunk, other: &Chunk) -> Error {
    let (used, other) = (files.describe(used), files.describe(other));
    error!(Malformed, "{other} overlaps {used}, and has other elements")
}

/// A range of a file.
struct Window {
    file: Buffer<'static>,
    range: Range<u64>,
}

impl ReadAt for Window {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.reader()?.read_at(self.range.start + offset, out)
    }

    fn for_each_input(&self, range: Range<u64>, visit: VisitInput<'_>) -> Result<()> {
        visit(&self.file, self.range.start + range.start..self.range.start + range.end)
    }
}
