//! The zip container, which npz files and PyTorch checkpoints share.

mod remote;
#[cfg(test)]
mod tests;
mod write;

use std::hash::BuildHasher;
use std::io::{self, Read};
use std::mem;
use std::ops::Range;

use hashbrown::{DefaultHashBuilder, HashTable, hash_table};
use rawzip::{CompressionMethod, ZipArchive, ZipFileHeaderRecord, ZipLocator};
pub(super) use write::Layout;

use super::{Catalog, Deflated, Input};
use crate::error::{Error, ErrorKind, IoContext, Quoted, Result, bail, error};
use crate::limits::{AllocBudget, within};
use crate::storage::{self, ReadAt};

/// The most bytes that a streaming writer puts after a member, to give its checksum and lengths.
const DESCRIPTOR_LEN: u64 = 24;
const END_RECORD_LEN: u64 = 22;

/// The members of a zip, no two of which share a byte or a name.
#[derive(Debug, Default)]
pub(crate) struct Archive {
    members: Vec<Member>,
    by_name: HashTable<usize>,
    hasher: DefaultHashBuilder,
    /// Bytes that are neither one of the members nor the zip's own records, and what they are.
    unread: Vec<(Range<u64>, String)>,
}

/// One file in a zip.
#[derive(Debug)]
pub(crate) struct Member {
    pub name: String,
    /// Its length, once inflated.
    pub len: u64,
    /// `None` where the writer left it 0, as PyTorch can be told to.
    pub crc32: Option<u32>,
    /// Present when the stored bytes are a raw deflate stream.
    pub deflated: Option<Deflated>,
    stored: Result<Range<u64>, (ErrorKind, String)>,
    /// Its header and stored bytes, readable or not. Empty if they were not found.
    extent: Range<u64>,
}

impl Archive {
    /// Reads the directory and each member's header, but no member's contents.
    pub fn read(input: &Input<'_>) -> Result<Self> {
        let limits = input.limits;
        let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
        let zip = locate(input.source, &mut buffer)?;
        let directory = zip.directory_offset();
        within!(limits.header_bytes, zip.eocd_offset() - directory, "bytes of zip directory")?;

        let cache = input.source.as_header_cache();
        let starts = cache.map(|cache| remote::implied_starts(&zip, cache, &mut buffer));
        let starts = starts.transpose()?.unwrap_or_default();

        let mut archive = Self::default();
        let (mut extents, mut claimed) = (Vec::new(), Vec::new());
        let mut records = zip.entries(&mut buffer);
        let (mut count, mut budget) = (0u64, AllocBudget::default());
        while let Some(record) = records.next_entry().map_err(unreadable_directory)? {
            count += 1;
            let member = Member::new(&zip, &record, starts.get(&record.local_header_offset()))?;
            budget.claim(AllocBudget::ITEM + member.name.len())?;
            if let Ok(stored) = &member.stored {
                extents.push(record.local_header_offset()..stored.end);
            }
            let descriptor = if record.flags().has_data_descriptor() { DESCRIPTOR_LEN } else { 0 };
            claimed.push(member.extent.start..member.extent.end + descriptor);
            if !record.is_dir() {
                archive.insert(member);
            }
        }
        extents.sort_unstable_by_key(|extent| extent.start);

        // A directory that reaches neither end of the file is that of a zip stored in this one.
        let first = extents.first().map_or(directory, |extent| extent.start);
        if first > 0 && zip.end_offset() < input.source.len() {
            return Err(cut_short(input.source));
        }
        // Writers that know no zip64 let the count wrap at 16 bits, so it may only be too low.
        if count < zip.entries_hint() {
            bail!(Malformed, "the zip's directory lists {count} of {} members", zip.entries_hint());
        }
        // Shared bytes are how a small zip inflates to many times what deflate alone allows.
        if let Some(pair) = extents.windows(2).find(|pair| pair[0].end > pair[1].start) {
            bail!(Malformed, "two members of the zip overlap, at {:?} and {:?}", pair[0], pair[1]);
        }

        claimed.push(directory..zip.eocd_offset() + END_RECORD_LEN);
        claimed.sort_unstable_by_key(|extent| extent.start);
        let mut end = 0;
        for extent in claimed {
            if end < extent.start {
                let what = if end == 0 { "before the zip" } else { "between the zip's members" };
                archive.unread.push((end..extent.start, what.to_owned()));
            }
            end = extent.end.max(end);
        }
        archive.unread.push((end..zip.end_offset(), "in the zip's comment".to_owned()));
        archive.unread.push((zip.end_offset()..input.source.len(), "after the zip".to_owned()));
        Ok(archive)
    }

    /// Notes the bytes that are no member, and the members that the format does not use. Neighbours
    /// among those make one note, since TorchScript has a member for each class.
    pub fn note_unread(
        &self,
        catalog: &mut Catalog,
        is_used: impl Fn(&Member) -> bool,
    ) -> Result<()> {
        let mut members: Vec<_> = self.members.iter().map(|it| (it, is_used(it))).collect();
        members.sort_by_key(|(member, _)| member.extent.start);
        for run in members.chunk_by(|a, b| a.1 == b.1).filter(|run| !run[0].1) {
            let (first, last) = (run[0].0, run[run.len() - 1].0);
            let what = match run.len() - 1 {
                0 => format!("in the zip member {}", Quoted(&first.name)),
                more => format!("in the zip member {} and {more} more", Quoted(&first.name)),
            };
            catalog.push_unread(first.extent.start..last.extent.end, &what)?;
        }
        self.unread.iter().try_for_each(|(bytes, what)| catalog.push_unread(bytes.clone(), what))
    }

    /// In the order of the directory, without the entries that stand for folders.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn find(&self, name: &str) -> Option<&Member> {
        let found =
            self.by_name.find(self.hasher.hash_one(name), |&i| self.members[i].name == name);
        found.map(|&index| &self.members[index])
    }

    /// Appending to a zip is how a member is replaced, so the last of a name wins, as in Python.
    fn insert(&mut self, member: Member) {
        let Self { members, by_name, hasher, unread } = self;
        let hash = |name: &str| hasher.hash_one(name);
        let is_same = |&i: &usize| members[i].name == member.name;
        match by_name.entry(hash(&member.name), is_same, |&i| hash(&members[i].name)) {
            hash_table::Entry::Occupied(earlier) => {
                let Member { name, extent, .. } =
                    mem::replace(&mut members[*earlier.get()], member);
                unread.push((extent, format!("in an earlier zip member called {}", Quoted(&name))));
            }
            hash_table::Entry::Vacant(slot) => {
                slot.insert(members.len());
                members.push(member);
            }
        }
    }
}

impl Member {
    /// Reads the member's header, unless it is known where its bytes `start`.
    fn new(
        zip: &ZipArchive<ZipSource<'_>>,
        record: &ZipFileHeaderRecord<'_>,
        start: Option<&u64>,
    ) -> Result<Self> {
        let len = record.uncompressed_size_hint();
        let crc32 = Some(record.crc32()).filter(|&crc32| crc32 != 0);
        let method = record.compression_method();
        let deflated = (method == CompressionMethod::DEFLATE).then_some(Deflated { len, crc32 });
        let range = match start.ok_or_else(|| zip.get_entry(record.wayfinder())) {
            Ok(&start) => Some((start, start.saturating_add(record.compressed_size_hint()))),
            Err(Ok(entry)) => Some(entry.compressed_data_range()),
            Err(Err(error)) => failed_read(error).map_or(Ok(None), Err)?,
        };
        let fault = |kind, why: &str| Err((kind, why.to_owned()));
        let range = range.filter(|&(_, end)| end <= zip.directory_offset());
        let extent = range.map_or(0..0, |(_, end)| record.local_header_offset()..end);
        let stored = match range {
            None => fault(ErrorKind::Malformed, "is not where the zip's directory says"),
            _ if record.flags().is_encrypted() => fault(ErrorKind::Unsupported, "is encrypted"),
            Some((start, end)) if deflated.is_some() => Ok(start..end),
            _ if method != CompressionMethod::STORE => fault(
                ErrorKind::Unsupported,
                &format!("uses compression method {method}; only deflate can be read"),
            ),
            Some((start, end)) if end - start == len => Ok(start..end),
            Some((start, end)) => fault(
                ErrorKind::Malformed,
                &format!("is not compressed, yet takes {} bytes for {len}", end - start),
            ),
        };
        Ok(Self {
            name: decode_name(record.file_path().as_ref()),
            len,
            crc32,
            deflated,
            stored,
            extent,
        })
    }

    /// The bytes of the file that hold the member, or why it cannot be read.
    pub fn stored(&self) -> Result<Range<u64>> {
        self.stored.clone().map_err(|(kind, why)| {
            Error::new(kind, format!("the zip member {} {why}", Quoted(&self.name)))
        })
    }

    /// Streams the contents, up to [`len`](Self::len) bytes. The checksum is not checked.
    pub fn reader<'a>(&self, input: &Input<'a>) -> Result<impl Read + use<'a>> {
        // The first read is short, or inflating a header would fetch far beyond it.
        let Range { start, end } = self.stored()?;
        let cut = end.min(start + remote::START_BYTES);
        let stored = input.source.reader(start..cut).chain(input.source.reader(cut..end));
        let contents: Box<dyn Read + 'a> = match self.deflated {
            Some(_) => Box::new(Inflating(storage::inflate(stored)?)),
            None => Box::new(stored),
        };
        Ok(contents.take(self.len))
    }

    /// The first `most` bytes, or all if there are fewer.
    pub fn read_start(&self, input: &Input<'_>, most: u64) -> Result<Vec<u8>> {
        let (name, wanted) = (Quoted(&self.name), most.min(self.len));
        if self.deflated.is_none() {
            return input.source.read_vec(self.stored()?.start, wanted);
        }
        let limits = input.limits;
        within!(limits.inflated_bytes, wanted, format_args!("inflated bytes of {name}"))?;
        // The buffer grows with what arrives, since the length is only a claim.
        let mut bytes = Vec::new();
        self.reader(input)?.take(wanted).read_to_end(&mut bytes).while_trying("read the zip")?;
        if (bytes.len() as u64) < wanted {
            bail!(Damaged, "the zip member {name} inflates to {} of {wanted} bytes", bytes.len());
        }
        Ok(bytes)
    }

    /// The whole of a member that counts as a header, such as a pickle, checked against its CRC.
    pub fn read(&self, input: &Input<'_>) -> Result<Vec<u8>> {
        let (name, limits) = (Quoted(&self.name), input.limits);
        within!(limits.header_bytes, self.len, format_args!("bytes of {name}"))?;
        let bytes = self.read_start(input, self.len)?;
        if self.crc32.is_some_and(|recorded| recorded != crc32fast::hash(&bytes)) {
            bail!(Damaged, "the zip member {name} does not match its checksum");
        }
        Ok(bytes)
    }
}

/// Fails if the directory and a member's own header disagree about its name. No checksum covers
/// either. Opening does not look, since that takes another read for each member.
pub(super) fn check_names(source: &dyn ReadAt) -> Result<()> {
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let mut header_buffer = buffer.clone();
    let zip = locate(source, &mut buffer)?;
    if let Some(cache) = source.as_header_cache() {
        remote::expect_headers(&zip, cache, &mut buffer)?;
    }
    let mut records = zip.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(unreadable_directory)? {
        let entry = zip.get_entry(record.wayfinder());
        let own = match entry.and_then(|entry| entry.local_header(&mut header_buffer)) {
            Ok(header) => decode_name(header.file_path().as_ref()),
            Err(error) => match failed_read(error) {
                Some(error) => return Err(error),
                // The member is listed as unreadable, if the format uses it.
                None => continue,
            },
        };
        let listed = decode_name(record.file_path().as_ref());
        if own != listed {
            let (own, listed) = (Quoted(&own), Quoted(&listed));
            bail!(
                Damaged,
                "the zip's directory calls a member {listed}, but its header says {own}"
            );
        }
    }
    Ok(())
}

fn locate<'a>(source: &'a dyn ReadAt, buffer: &mut [u8]) -> Result<ZipArchive<ZipSource<'a>>> {
    let buffer = &mut buffer[..rawzip::RECOMMENDED_BUFFER_SIZE];
    let mut end = source.len();
    // A size or an offset within the end record can happen to spell its signature.
    for _ in 0..4 {
        let error = match ZipLocator::new().locate_in_reader(ZipSource(source), buffer, end) {
            Ok(zip) => return Ok(zip),
            Err((_, error)) => error,
        };
        let false_start = error.eocd_offset();
        failed_read(error).map_or(Ok(()), Err)?;
        let Some(false_start) = false_start else { break };
        end = false_start;
    }
    Err(cut_short(source))
}

fn cut_short(source: &dyn ReadAt) -> Error {
    error!(
        Truncated,
        "the zip is cut short: the directory that should end it is missing after {} bytes; was a \
         download interrupted?",
        source.len()
    )
}

fn unreadable_directory(error: rawzip::Error) -> Error {
    let malformed = error!(Malformed, "the zip's directory cannot be read: {error}");
    failed_read(error).unwrap_or(malformed)
}

/// The source's own error, if it is the reading that failed and not the bytes that are wrong.
fn failed_read(error: rawzip::Error) -> Option<Error> {
    match error.into_kind() {
        rawzip::ErrorKind::IO(cause) => cause.downcast().ok(),
        _ => None,
    }
}

/// Many writers use UTF-8 without saying so. What is not UTF-8 is in the format's own code page.
fn decode_name(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| yore::code_pages::CP437.decode(bytes).into(), Into::into)
}

struct ZipSource<'a>(&'a dyn ReadAt);

impl rawzip::ReaderAt for ZipSource<'_> {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.reader(offset..u64::MAX).read(out)
    }
}

/// Reports a bad deflate stream as damage, which it is, and not as the system's failure.
struct Inflating<R>(R);

impl<R: Read> Read for Inflating<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|cause| {
            let damage = |cause| error!(Damaged, "a zip member cannot be inflated: {cause}");
            cause.downcast::<Error>().unwrap_or_else(damage).wrapped()
        })
    }
}
