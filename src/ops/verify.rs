//! Checking a store against its checksums, and its shards against their index.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::scan::{Numbers, byte_len, fetch_and_map, fold_windows, is_whole, total, window};
use super::statistics::count;
use crate::dataset::{self, Findings, Leftover};
use crate::error::{Error, ErrorKind, Result, error};
use crate::format::{self, Catalog, Format, Input, Parsed, safetensors};
use crate::limits::Limits;
use crate::storage::{Buffer, FileSystem, ReadAt};
use crate::store::{Fallback, Meter, OpenOptions, Progress, Source, Store, shadow};

/// The choices of a [`verify`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VerifyOptions {
    finite: bool,
    progress: Progress,
}

impl VerifyOptions {
    /// Checks what the files record, and leaves the values alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also counts NaN and infinite values, in every tensor that can be converted to numbers.
    pub fn finite(self, finite: bool) -> Self {
        Self { finite, ..self }
    }

    /// Reports the bytes read.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }
}

/// What a [`verify`] found.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Every tensor in the store's order, then the members that are not among them.
    pub tensors: Vec<TensorCheck>,
    /// What is wrong with the files as a whole.
    pub faults: Vec<Error>,
    /// Oddities that are no damage: [unread](Store::unread) bytes, a second copy of a tensor in
    /// another shard, or what a dataset's interrupted appender left.
    pub notes: Vec<String>,
}

/// What is known of one tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct TensorCheck {
    /// Its name.
    pub name: String,
    /// Whether its bytes are those that were written.
    pub integrity: Integrity,
    /// How many of its values are NaN and how many infinite, if they were counted.
    pub non_finite: Option<(u64, u64)>,
}

/// Whether a tensor's bytes are those that were written.
#[derive(Debug)]
#[non_exhaustive]
pub enum Integrity {
    /// They match their checksum.
    Sound,
    /// They are all there, but nothing records what they should be.
    NoChecksum,
    /// They do not match their checksum, cannot be read, or are not where the index says.
    Damaged(Error),
    /// The member is of a kind that this crate does not read.
    Unreadable(Error),
}

impl Integrity {
    /// A short name in lower case, such as `no_checksum`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Sound => "sound",
            Self::NoChecksum => "no_checksum",
            Self::Damaged(_) => "damaged",
            Self::Unreadable(_) => "unreadable",
        }
    }
}

impl Verification {
    /// Takes the reason why a store would not open as a finding, if it is damage: a file that is
    /// cut short or malformed, or a shard that is missing. Any other error is given back.
    pub fn from_open_error(error: Error) -> Result<Self> {
        // An index that is there blames itself for a shard that is not.
        let lacks_a_part = error.kind() == ErrorKind::FileNotFound
            && error.path().is_some_and(|path| path.is_file());
        match is_damage(&error) || lacks_a_part {
            true => Ok(Self::of_fault(error)),
            false => Err(error),
        }
    }

    /// Whether nothing was found: no damage, and no NaN or infinity if those were counted.
    /// Tensors that could not be checked do not count against it.
    pub fn passes(&self) -> bool {
        let passes = |tensor: &TensorCheck| {
            !matches!(tensor.integrity, Integrity::Damaged(_))
                && tensor.non_finite.is_none_or(|counts| counts == (0, 0))
        };
        self.faults.is_empty() && self.tensors.iter().all(passes)
    }

    fn of_fault(fault: Error) -> Self {
        Self { faults: vec![fault], ..Self::default() }
    }
}

/// Reads every tensor that has a checksum, on several threads, and goes on past damage. Bytes that
/// several tensors share are read once.
///
/// ```
/// use tensorfile::ops::{self, Integrity, VerifyOptions};
/// use tensorfile::{Store, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// tensorfile::save(&path, [("w", Tensor::from_vec(vec![1f32, 2.0], &[2])?)])?;
///
/// let found = ops::verify(&Store::open_unmapped(&path)?, &VerifyOptions::new())?;
/// assert!(found.passes() && matches!(found.tensors[0].integrity, Integrity::Sound));
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn verify(store: &Store, options: &VerifyOptions) -> Result<Verification> {
    let mut groups = Group::all(store.catalog(), 0..store.len());
    for group in &mut groups {
        group.bytes = store.chunks(group.entries[0]).map_or(group.bytes, |it| it.checked_len());
    }
    let scanned = |&index: &usize| if options.finite { byte_len(store, index) } else { 0 };
    let bytes = |group: &Group| total(group.entries.iter().map(scanned).chain([group.bytes]));
    let meter = options.progress.start(total(groups.iter().map(bytes)));
    let want = |group: &Group, wanted: &mut _| {
        if group.bytes > 0 || options.finite || store.is_derived() {
            group.entries.iter().for_each(|&index| store.want(index, wanted));
        }
    };
    let checked = fetch_and_map(&groups, want, bytes, |group| group.check(store, options, &meter))?;

    let mut checked: Vec<_> = checked.into_iter().flatten().collect();
    checked.sort_by_key(|&(index, _)| index);
    let unreadable = store.unreadable().map(|(name, why)| {
        let why = why.in_file(store.path());
        let integrity =
            if is_damage(&why) { Integrity::Damaged(why) } else { Integrity::Unreadable(why) };
        TensorCheck { name: name.to_owned(), integrity, non_finite: None }
    });
    let tensors = checked.into_iter().map(|(_, check)| check).chain(unreadable).collect();
    let notes = store.unread().map(|unread| unread.to_string()).collect();
    let mut found = Verification { tensors, faults: Vec::new(), notes };
    let stored = store.stored();
    for (file, part) in stored.parts().iter().enumerate() {
        part.read_headers(|source| check_file(stored, file, source, &mut found))?;
    }
    (0..stored.len()).try_for_each(|index| check_replicas(stored, index, &mut found))?;
    found.faults.extend(shadow::conflict(stored).map(|why| Error::new(ErrorKind::Conflict, why)));
    let stray = |shard: &PathBuf| format!("{}: no index names this shard", shard.display());
    found.notes.extend(shadow::stray_shards(store).iter().map(stray));
    Ok(found)
}

/// Opens a path with `open`, which is [`ops::open`](super::open()) or
/// [`open_unmapped`](super::open_unmapped), and [verifies](verify) it. Damage that keeps it from
/// opening is a finding and not an error. A dataset is checked a file at a time, so that the
/// findings name its parts.
///
/// ```no_run
/// use tensorfile::OpenOptions;
/// use tensorfile::ops::{self, VerifyOptions};
///
/// let open = |path: &_, options: &_| ops::open_unmapped(path, options);
/// let found = ops::verify_path("model", &OpenOptions::new(), open, &VerifyOptions::new())?;
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn verify_path(
    path: impl AsRef<Path>,
    opening: &OpenOptions,
    open: impl FnOnce(&Path, &OpenOptions) -> Result<Store>,
    options: &VerifyOptions,
) -> Result<Verification> {
    let path = path.as_ref();
    match open(path, opening) {
        opened if dataset::is_dataset(path) => {
            verify_dataset(path, opened, &opening.limits, options).or_else(|error| {
                match error.kind() {
                    ErrorKind::FileNotFound => Ok(Verification::of_fault(error)),
                    _ => Verification::from_open_error(error),
                }
            })
        }
        Ok(store) => verify(&store, options),
        Err(error) => Verification::from_open_error(error),
    }
}

/// Like [`verify_path`], for any [`Source`].
pub fn verify_source<'s>(
    source: impl Into<Source<'s>>,
    opening: &OpenOptions,
    open: impl FnOnce(Source<'_>, &OpenOptions) -> Result<Store>,
    options: &VerifyOptions,
) -> Result<Verification> {
    let source = source.into();
    let file_system = match source.location()? {
        Some((FileSystem::Local, path)) => {
            return verify_path(path, opening, |_, opening| open(source, opening), options);
        }
        location => location.map(|(file_system, _)| file_system),
    };
    let error = match open(source, opening) {
        Ok(store) => return verify(&store, options),
        Err(error) => error,
    };
    let is_there = |(files, path): (FileSystem, _)| files.is_file(path).unwrap_or(false);
    let lacks_a_part = error.kind() == ErrorKind::FileNotFound
        && file_system.zip(error.path()).is_some_and(is_there);
    if lacks_a_part || is_damage(&error) { Ok(Verification::of_fault(error)) } else { Err(error) }
}

fn verify_dataset(
    path: &Path,
    opened: Result<Store>,
    limits: &Limits,
    options: &VerifyOptions,
) -> Result<Verification> {
    let Findings { damage, leftovers, .. } = dataset::verify(path, limits, &options.progress)?;
    let note = |Leftover { path, kind }| format!("{path:?}: {kind}; `repair` mends that");
    let notes = leftovers.into_iter().map(note).collect();
    let store = match opened {
        Ok(store) => store,
        Err(error) if damage.is_empty() => return Err(error),
        Err(_) => return Ok(Verification { tensors: Vec::new(), faults: damage, notes }),
    };

    let sound = |name: &str| TensorCheck {
        name: name.to_owned(),
        integrity: Integrity::Sound,
        non_finite: None,
    };
    let (mut tensors, mut faults): (Vec<_>, _) = (store.names().map(sound).collect(), Vec::new());
    for error in damage {
        let column = error.tensor_name().and_then(|name| store.catalog().find(name));
        match column.map(|index| &mut tensors[index].integrity) {
            Some(integrity @ Integrity::Sound) => *integrity = Integrity::Damaged(error),
            _ => faults.push(error),
        }
    }
    if options.finite {
        let meter =
            options.progress.start(total((0..store.len()).map(|index| byte_len(&store, index))));
        for (index, tensor) in tensors.iter_mut().enumerate() {
            if matches!(tensor.integrity, Integrity::Sound) {
                tensor.non_finite = count_non_finite(&store, index, &meter)?;
            }
        }
    }
    Ok(Verification { tensors, faults, notes })
}

/// Looks for what our readers overlook in one file of a store, and others may not.
fn check_file(
    store: &Store,
    file: usize,
    source: &dyn ReadAt,
    found: &mut Verification,
) -> Result<()> {
    let (all, part) = (store.catalog(), &store.parts()[file]);
    if matches!(all.format, Format::Dataset | Format::Distributed) {
        return Ok(());
    }
    let path = store.inventory().file_path(file);
    // The joined catalog keeps only what the index chose. The header is within the caller's limits.
    let limits =
        &Limits { header_bytes: u64::MAX, tensors: u64::MAX, rank: u64::MAX, ..Limits::default() };
    let input = Input { source, file_name: None, limits };
    if matches!(all.format, Format::Npz | Format::Torch) || store.inventory().index.is_some() {
        match format::check_container(&input) {
            Err(error) if is_damage(&error) => found.faults.push(error.in_file(path)),
            checked => checked?,
        }
    }
    if all.format != Format::Safetensors {
        return Ok(());
    }
    let parse = |_| format::parse(&input);
    let shard = store.inventory().index.as_ref().map(parse).transpose()?;
    let own = match &shard {
        Some(Parsed::Tensors(own)) if own.format == Format::Safetensors => own,
        Some(_) => return Ok(()),
        None => all,
    };

    const UNTIL_REPAIRED: &str = "other readers refuse the file until `repair` has run";
    let ends = (0..own.len()).map(|index| own.entry(index).stored.end);
    let tail = source.len() - ends.fold(safetensors::data_start(source)?, u64::max);
    let fault = match part.fallback == Some(Fallback::InterruptedEdit) {
        true => Some(error!(Damaged, "an edit was interrupted; {UNTIL_REPAIRED}")),
        false => (tail > 0 && all.unread().all(|(unread, ..)| unread != file))
            .then(|| error!(Damaged, "{tail} zero bytes follow the tensors; {UNTIL_REPAIRED}")),
    };
    found.faults.extend(fault.map(|fault| fault.in_file(path)));

    let is_elsewhere = |name: &&str| all.find(name).is_some_and(|index| all.file(index) != file);
    let note = |name| {
        let note = error!(Malformed, "this copy is not used, since the index names another shard");
        note.in_tensor(name).in_file(path).to_string()
    };
    found.notes.extend(own.names().filter(is_elsewhere).map(note));
    Ok(())
}

/// Reads the further copies that a distributed checkpoint has of an entry's chunks.
fn check_replicas(store: &Store, index: usize, found: &mut Verification) -> Result<()> {
    let blame = |error| store.inventory().blame(index, error);
    match store.chunks(index).map_or(Ok(None), |chunks| chunks.verify_replicas()) {
        Ok(note) => found.notes.extend(note.map(|note| blame(note).to_string())),
        Err(error) if is_damage(&error) => found.faults.push(blame(error)),
        Err(error) => return Err(blame(error)),
    }
    Ok(())
}

fn is_damage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Truncated | ErrorKind::Malformed)
}

/// The entries that one checksum covers, or else one entry that has none.
pub(super) struct Group {
    pub entries: Vec<usize>,
    /// How many bytes the checksum covers.
    pub bytes: u64,
}

impl Group {
    pub fn all(catalog: &Catalog, entries: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let (mut groups, mut numbers) = (Vec::new(), HashMap::new());
        for index in entries {
            let (entry, checksum) = (catalog.entry(index), catalog.checksum(index));
            let Some(checksum) = checksum else {
                groups.push(Self { entries: vec![index], bytes: 0 });
                continue;
            };
            let deflated = entry.placement.and_then(|placement| placement.deflated);
            let bytes = deflated.map_or(entry.stored.end - entry.stored.start, |member| member.len);
            let key = (catalog.file(index), entry.stored, checksum.crc32);
            let number = *numbers.entry(key).or_insert(groups.len());
            match groups.get_mut(number) {
                Some(Self { entries, .. }) => entries.push(index),
                None => groups.push(Self { entries: vec![index], bytes }),
            }
        }
        groups
    }

    fn check(
        &self,
        store: &Store,
        options: &VerifyOptions,
        meter: &Meter,
    ) -> Result<Vec<(usize, TensorCheck)>> {
        // Holding the bytes keeps them inflated for the tensors that follow.
        let _held = store.checksummed_bytes(self.entries[0])?;
        // A disk that fails to read is damaged, but a request that fails says nothing of the file.
        let buffer = &store.parts()[store.catalog().file(self.entries[0])].buffer;
        let is_local =
            store.inventory().file_system.is_local() && !matches!(buffer, Buffer::Remote(_));
        let is_bad_disk = |error: &Error| is_local && error.kind() == ErrorKind::Io;
        let verified = match store.verify_at(self.entries[0], meter) {
            Err(error) if !is_damage(&error) && !is_bad_disk(&error) => return Err(error),
            verified => verified,
        };
        let check = |&index: &usize| {
            let part = &store.parts()[store.catalog().file(index)];
            let verified = match &verified {
                Ok(found) => check_operands(store, index).map(|()| *found),
                Err(error) => Err(anonymous(error)),
            };
            let integrity = match &verified {
                Ok(true) => Integrity::Sound,
                // Opening checked gzip's own checksum.
                Ok(false) if part.fallback == Some(Fallback::Compressed) => Integrity::Sound,
                Ok(false) => Integrity::NoChecksum,
                Err(error) => Integrity::Damaged(store.inventory().blame(index, anonymous(error))),
            };
            let non_finite = match options.finite && verified.is_ok() {
                true => count_non_finite(store, index, meter)?,
                false => None,
            };
            let name = store.catalog().name(index).to_owned();
            Ok((index, TensorCheck { name, integrity, non_finite }))
        };
        self.entries.iter().map(check).collect()
    }
}

/// Computing one block checks all of a tensor's scales, sparse indices or varints.
fn check_operands(store: &Store, index: usize) -> Result<()> {
    if store.catalog().entry(index).placement.is_none_or(|it| it.computed.is_none()) {
        return Ok(());
    }
    let tensor = store.tensor_at(index)?;
    window(&tensor, 0..tensor.len().min(tensor.dtype().block_elements()))?
        .to_dtype(tensor.dtype())
        .map(drop)
}

/// A copy of an error that names no tensor yet.
fn anonymous(error: &Error) -> Error {
    match error.io_error() {
        Some(cause) => Error::new(error.kind(), format!("{}: {cause}", error.message())),
        None => Error::new(error.kind(), error.message()),
    }
}

fn count_non_finite(store: &Store, index: usize, meter: &Meter) -> Result<Option<(u64, u64)>> {
    let tensor = store.tensor_at(index)?;
    let is_whole = is_whole(tensor.dtype());
    if is_whole || Numbers::check(&tensor).is_err() {
        meter.advance(tensor.byte_len() as u64)?;
        return Ok(is_whole.then_some((0, 0)));
    }
    let _held = tensor.read_ahead()?;
    let count = |range| {
        let window = window(&tensor, range)?;
        let numbers = Numbers::read(&window)?.into_real();
        meter.advance(window.byte_len() as u64)?;
        Ok((count(&numbers, f64::is_nan), count(&numbers, f64::is_infinite)))
    };
    let counts = fold_windows(tensor.len(), count, |a, b| (a.0 + b.0, a.1 + b.1))?;
    Ok(counts.or(Some((0, 0))))
}
