//! What a file holds and where, checked against the file's length.

use std::ffi::OsString;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashTable, hash_table};

use super::{Computed, Format, Input, Metadata, Operand, TensorSpec};
use crate::dtype::{ByteOrder, DType, element_count};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::limits::{AllocBudget, Limits, within};

/// One tensor, as a parser declares it and as the catalog gives it back.
#[derive(Clone, Debug)]
pub(crate) struct Entry<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
    /// The bytes of the file that hold the tensor, and perhaps others too.
    pub stored: Range<u64>,
    /// `None` for little-endian, row-major elements that start where `stored` does.
    pub placement: Option<&'a Placement>,
}

impl Entry<'_> {
    pub fn spec(&self) -> TensorSpec {
        let numpy_descr = self.placement.and_then(|placement| placement.numpy_descr.clone());
        TensorSpec { numpy_descr, ..TensorSpec::new(self.name, self.dtype, self.shape) }
    }
}

/// How elements lie in their stored bytes, for files that do more than list them in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Placement {
    pub byte_order: ByteOrder,
    /// Bytes from the start of the stored bytes, once inflated or extracted, to the first element.
    pub skip: u64,
    /// In bytes. `None` is row-major, the only choice for packed and quantized dtypes.
    pub strides: Option<Vec<isize>>,
    /// Present when the stored bytes are a raw deflate stream.
    pub deflated: Option<Deflated>,
    /// Present when the elements are in these bytes, which the parser made from those stored.
    pub extracted: Option<Extracted>,
    /// Present when the elements are computed, and the stored bytes are only one of the operands.
    pub computed: Option<Arc<Computed>>,
    /// The stored values must be conjugated to give the true ones.
    pub conjugated: bool,
    /// The stored values must be negated to give the true ones.
    pub negated: bool,
    /// For an opaque dtype, NumPy's `descr` as a Python literal, such as `'<U3'`.
    pub numpy_descr: Option<Arc<str>>,
}

impl Placement {
    /// Whether the true elements are anywhere but in the file's own bytes.
    pub fn needs_decoding(&self) -> bool {
        self.deflated.is_some()
            || self.extracted.is_some()
            || self.computed.is_some()
            || self.conjugated
            || self.negated
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            byte_order: ByteOrder::Little,
            skip: 0,
            strides: None,
            deflated: None,
            extracted: None,
            computed: None,
            conjugated: false,
            negated: false,
            numpy_descr: None,
        }
    }
}

/// What a deflate stream must inflate to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Deflated {
    pub len: u64,
    pub crc32: Option<u32>,
}

/// Bytes that a parser had to decode. Clones share them, and only clones are equal.
#[derive(Clone)]
pub(crate) struct Extracted(Arc<Vec<u8>>);

impl Extracted {
    pub fn new(mut bytes: Vec<u8>) -> Self {
        bytes.shrink_to_fit();
        Self(Arc::new(bytes))
    }
}

impl AsRef<[u8]> for Extracted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl PartialEq for Extracted {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Extracted {}

impl Hash for Extracted {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}

impl fmt::Debug for Extracted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Extracted({} bytes)", self.0.len())
    }
}

/// A CRC-32 that the file records for an entry's stored bytes, once inflated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checksum {
    pub crc32: u32,
    /// Where one byte of the file can mark this checksum unknown, in formats that allow it.
    pub flag_offset: Option<u64>,
}

/// Other files, in the same folder, that belong to the one parsed.
#[derive(Clone, Debug, Default)]
pub(crate) enum Companions {
    #[default]
    None,
    /// The file is one of these, which share a format and are joined in this order.
    Splits(Vec<OsString>),
    /// These tensors, which are listed after the file's own, lie in files with no header.
    External(Vec<External>),
}

/// A tensor whose little-endian, row-major elements lie in another file.
#[derive(Clone, Debug)]
pub(crate) struct External {
    /// Relative to the folder of the file that was parsed. Opening refuses one that leaves it.
    pub file: OsString,
    pub spec: TensorSpec,
    pub offset: u64,
    /// Whether it is an error for any bytes to follow the tensor.
    pub ends_file: bool,
    /// Whether a link must stay inside the folder too, as when the file chose the name.
    pub confines_links: bool,
}

/// Bytes of a file that its reader passed over, and that a rewrite of the file would lose.
///
/// The format's own padding does not count, and neither does a member that is listed as
/// [unreadable](crate::Store::unreadable).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unread {
    /// The file or the shard, if it has a path.
    pub file: Option<PathBuf>,
    /// Where they are in that file. For a gzipped file, where they are once it is inflated.
    pub bytes: Range<u64>,
    /// Where or what they are, in words, such as `after the last tensor`.
    pub what: String,
}

impl fmt::Display for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, bytes: Range { start, end }, what } = self;
        if let Some(file) = file {
            write!(f, "{}: ", file.display())?;
        }
        let unit = if end - start == 1 { "byte" } else { "bytes" };
        write!(f, "{} unread {unit} at offset {start}, {what}", end - start)
    }
}

/// An entry in the form that is kept: a model may have a million, so it allocates nothing.
#[derive(Debug)]
struct Record {
    name: Range<u32>,
    shape: Range<u32>,
    dtype: DType,
    file: u32,
    stored: Range<u64>,
    placement: Option<Box<Placement>>,
}

/// The tensors and metadata of a file, or of several files joined.
///
/// Every entry has passed [`push`](Self::push), so its layout can be used without further checks.
#[derive(Debug)]
pub(crate) struct Catalog {
    pub format: Format,
    pub metadata: Metadata,
    pub companions: Companions,
    /// The shape of the nested tree that the tensors were saved from.
    pub tree: Option<String>,
    /// Entries that are further names for earlier ones, and those earlier ones; in order.
    pub aliases: Vec<(usize, usize)>,
    pub limits: Limits,
    file_len: u64,
    records: Vec<Record>,
    names: String,
    shapes: Vec<usize>,
    by_name: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// By entry number; shorter than `records` when the last entries have none.
    checksums: Vec<Option<Checksum>>,
    unreadable: Vec<(String, ErrorKind, String)>,
    /// The number of the file, its bytes that were not read, and what they are.
    unread: Vec<(usize, Range<u64>, String)>,
    /// For what is allocated piece by piece.
    budget: AllocBudget,
}

impl Catalog {
    /// An empty catalog of the file that is being parsed.
    pub fn new(format: Format, input: &Input<'_>) -> Self {
        Self::of_len(format, input.source.len(), input.limits)
    }

    /// An empty catalog of a file of `file_len` bytes.
    pub fn of_len(format: Format, file_len: u64, limits: &Limits) -> Self {
        Self {
            format,
            metadata: Metadata::new(),
            companions: Companions::None,
            tree: None,
            aliases: Vec::new(),
            limits: *limits,
            file_len,
            records: Vec::new(),
            names: String::new(),
            shapes: Vec::new(),
            by_name: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            checksums: Vec::new(),
            unreadable: Vec::new(),
            unread: Vec::new(),
            budget: AllocBudget::default(),
        }
    }

    /// Makes room for `entries` more. The number must be bounded by bytes that really exist.
    pub fn reserve(&mut self, entries: usize) -> Result<()> {
        let entries = entries.min(usize::try_from(self.limits.tensors).unwrap_or(usize::MAX));
        // Growing would copy the names and shapes; what is reserved and never touched costs nothing.
        self.make_room(entries, entries.saturating_mul(32), entries.saturating_mul(2))
    }

    /// Validates an entry and adds it, returning its number.
    pub fn push(&mut self, entry: Entry<'_>) -> Result<usize> {
        self.push_in_file(entry, 0)
    }

    /// Like [`push`](Self::push) for an entry in file number `file`.
    #[inline]
    pub fn push_in_file(&mut self, entry: Entry<'_>, file: usize) -> Result<usize> {
        let checked = self.validate(&entry).and_then(|()| self.insert(&entry, file as u32));
        checked.map_err(|error| error.in_tensor(entry.name))
    }

    /// Adds an entry that `other`, the catalog of file number `file`, has validated.
    pub fn adopt(&mut self, other: &Self, index: usize, file: usize) -> Result<usize> {
        let entry = other.entry(index);
        let adopted = self.insert(&entry, file as u32).map_err(|e| e.in_tensor(entry.name))?;
        if let Some(checksum) = other.checksum(index) {
            self.set_checksum(adopted, checksum)?;
        }
        Ok(adopted)
    }

    /// Notes a member that exists but cannot be given as a tensor, without spoiling the others.
    pub fn push_unreadable(&mut self, name: &str, why: &Error) -> Result<()> {
        let limits = &self.limits;
        within!(limits.tensors, self.members() + 1, "tensors")?;
        self.budget.claim(AllocBudget::ITEM + name.len() + why.message().len())?;
        self.unreadable.push((name.to_owned(), why.kind(), why.message().to_owned()));
        Ok(())
    }

    /// Notes bytes that the parser passed over, if there are any. See [`Unread`].
    pub fn push_unread(&mut self, bytes: Range<u64>, what: &str) -> Result<()> {
        if !bytes.is_empty() {
            self.budget.claim(AllocBudget::ITEM + what.len())?;
            self.unread.push((0, bytes, what.to_owned()));
        }
        Ok(())
    }

    /// Takes in what was not read of `other`, the catalog of file number `file`.
    pub fn adopt_unread(&mut self, other: &Self, file: usize) {
        self.unread.extend(other.unread().map(|(_, bytes, what)| (file, bytes, what.to_owned())));
    }

    /// Takes in what was not read of `other`, a catalog of the same files.
    pub fn copy_unread(&mut self, other: &Self) {
        self.unread.extend_from_slice(&other.unread);
    }

    /// The number of each file that has unread bytes, those bytes, and what they are.
    pub fn unread(&self) -> impl ExactSizeIterator<Item = (usize, Range<u64>, &str)> {
        self.unread.iter().map(|(file, bytes, what)| (*file, bytes.clone(), &**what))
    }

    pub fn set_checksum(&mut self, index: usize, checksum: Checksum) -> Result<()> {
        let Self { checksums, records, .. } = self;
        if checksums.len() <= index {
            let reserved = checksums.try_reserve(records.len() - checksums.len());
            reserved.map_err(|_| out_of_memory(records.len()))?;
            checksums.resize(records.len(), None);
        }
        checksums[index] = Some(checksum);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// The entries, and the members that are unreadable.
    pub fn members(&self) -> usize {
        self.records.len() + self.unreadable.len()
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        let found =
            self.by_name.find(self.hasher.hash_one(name), |&i| self.name(i as usize) == name);
        found.map(|&index| index as usize)
    }

    /// Like [`find`](Self::find), but says why a name is absent.
    pub fn lookup(&self, name: &str) -> Result<usize> {
        self.find(name).ok_or_else(|| match self.unreadable().find(|(known, _)| *known == name) {
            Some((_, why)) => why,
            None => Error::unknown_name("tensor", name, self.names()),
        })
    }

    pub fn name(&self, index: usize) -> &str {
        &self.names[widen(&self.records[index].name)]
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        (0..self.len()).map(|index| self.name(index))
    }

    pub fn entry(&self, index: usize) -> Entry<'_> {
        let record = &self.records[index];
        Entry {
            name: self.name(index),
            dtype: record.dtype,
            shape: &self.shapes[widen(&record.shape)],
            stored: record.stored.clone(),
            placement: record.placement.as_deref(),
        }
    }

    /// The number of the file that holds an entry.
    pub fn file(&self, index: usize) -> usize {
        self.records[index].file as usize
    }

    /// The entry that `index` is another name for, if it is one.
    pub fn alias_target(&self, index: usize) -> Option<usize> {
        let found = self.aliases.binary_search_by_key(&index, |&(alias, _)| alias);
        found.ok().map(|position| self.aliases[position].1)
    }

    pub fn checksum(&self, index: usize) -> Option<Checksum> {
        self.checksums.get(index).copied().flatten()
    }

    pub fn unreadable(&self) -> impl ExactSizeIterator<Item = (&str, Error)> + DoubleEndedIterator {
        let rebuilt = |name, kind, why| Error::new(kind, why).in_tensor(name);
        self.unreadable.iter().map(move |(name, kind, why)| (&**name, rebuilt(name, *kind, why)))
    }

    #[inline]
    fn validate(&self, entry: &Entry<'_>) -> Result<()> {
        let limits = &self.limits;
        within!(limits.rank, entry.shape.len(), "axes")?;
        let malformed = |error: Error| Error::new(ErrorKind::Malformed, error.message());
        let elements = element_count(entry.shape).map_err(malformed)?;
        let dense_len = entry.dtype.byte_len(elements).map_err(malformed)?;
        let Range { start, end } = entry.stored;
        if start > end {
            bail!(Malformed, "its bytes start at {start}, after their end at {end}");
        }
        if end > self.file_len {
            return Err(Error::truncated(end, self.file_len));
        }

        let mut available = end - start;
        let mut needed = 0..i128::from(dense_len);
        if let Some(placement) = entry.placement {
            if let Some(computed) = &placement.computed {
                let check = |operand: &Operand| self.validate(&operand.entry(entry.name));
                return computed.operands.iter().try_for_each(check);
            }
            if let Some(deflated) = placement.deflated {
                within!(limits.inflated_bytes, deflated.len, "inflated bytes")?;
                // Deflate cannot shrink anything by more, so the claim is false: allocate nothing.
                if deflated.len / 1032 > available {
                    bail!(Malformed, "{available} bytes cannot inflate to {}", deflated.len);
                }
                available = deflated.len;
            }
            if let Some(extracted) = &placement.extracted {
                available = extracted.as_ref().len() as u64;
            }
            if let Some(strides) = &placement.strides {
                needed = strided_reach(entry, strides, elements)?;
                if i128::from(dense_len) > needed.end - needed.start {
                    within!(limits.broadcast_elements, elements, "repeated elements")?;
                }
            }
            if !needed.is_empty() {
                let skip = i128::from(placement.skip);
                needed = needed.start + skip..needed.end + skip;
            }
        }
        if needed.start < 0 || needed.end > i128::from(available) {
            let Entry { dtype, shape, .. } = entry;
            bail!(Malformed, "{dtype} {shape:?} needs bytes {needed:?} of the {available} stored");
        }
        Ok(())
    }

    #[inline]
    fn insert(&mut self, entry: &Entry<'_>, file: u32) -> Result<usize> {
        let (limits, index) = (&self.limits, self.records.len());
        within!(limits.tensors, self.members() + 1, "tensors")?;
        within!(limits.header_bytes, self.names.len() + entry.name.len(), "bytes of names")?;
        let placement = entry.placement.filter(|&placement| *placement != Placement::default());
        if placement.is_some() {
            self.budget.claim(AllocBudget::ITEM + size_of_val(entry.shape))?;
        }
        self.make_room(1, entry.name.len(), entry.shape.len())?;

        let Self { records, names, shapes, by_name, hasher, .. } = self;
        let name = narrow(names.len(), entry.name.len())?;
        let shape = narrow(shapes.len(), entry.shape.len())?;
        let name_of = |&i: &u32| &names[widen(&records[i as usize].name)];
        let hash = hasher.hash_one(entry.name);
        match by_name.entry(hash, |i| name_of(i) == entry.name, |i| hasher.hash_one(name_of(i))) {
            hash_table::Entry::Occupied(_) => bail!(Malformed, "the name is used twice"),
            hash_table::Entry::Vacant(slot) => slot.insert(narrow(index, 1)?.start),
        };
        names.push_str(entry.name);
        shapes.extend_from_slice(entry.shape);
        records.push(Record {
            name,
            shape,
            dtype: entry.dtype,
            file,
            stored: entry.stored.clone(),
            placement: placement.cloned().map(Box::new),
        });
        Ok(index)
    }

    #[inline]
    fn make_room(&mut self, entries: usize, name_bytes: usize, axes: usize) -> Result<()> {
        let Self { records, names, shapes, by_name, hasher, .. } = self;
        let hash = |&i: &u32| hasher.hash_one(&names[widen(&records[i as usize].name)]);
        let fits = by_name.try_reserve(entries, hash).is_ok()
            && records.try_reserve(entries).is_ok()
            && names.try_reserve(name_bytes).is_ok()
            && shapes.try_reserve(axes).is_ok();
        if fits { Ok(()) } else { Err(out_of_memory(records.len().saturating_add(entries))) }
    }
}

#[cold]
fn out_of_memory(entries: usize) -> Error {
    error!(OutOfMemory, "cannot allocate a list of {entries} tensors")
}

/// The bytes that a strided entry touches, counted from its first element.
fn strided_reach(entry: &Entry<'_>, strides: &[isize], elements: usize) -> Result<Range<i128>> {
    let Entry { dtype, shape, .. } = entry;
    let (Some(size), true) = (dtype.size(), strides.len() == shape.len()) else {
        bail!(Malformed, "{dtype} {shape:?} cannot have the strides {strides:?}");
    };
    if elements == 0 {
        return Ok(0..0);
    }
    // The lengths multiply to less than 2^63, so they sum to less, and this stays under 2^127.
    let mut reach = 0..size as i128;
    for (&len, &stride) in shape.iter().zip(strides) {
        let distance = (len as i128 - 1) * stride as i128;
        if distance < 0 { reach.start += distance } else { reach.end += distance }
    }
    Ok(reach)
}

fn narrow(start: usize, len: usize) -> Result<Range<u32>> {
    let end = u32::try_from(start + len);
    let end = end.map_err(|_| error!(Unsupported, "the list of tensors is larger than 4 GiB"))?;
    Ok(start as u32..end)
}

fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}
