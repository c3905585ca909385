//! Naming the version of a store's files, for another process or machine to compare.

use std::fmt;
use std::str::FromStr;

use super::Store;
use crate::error::{Error, Quoted, Result, error};
use crate::storage::remote::Wanted;
use crate::storage::{Origin, stable_hash as hash};

/// A store this small is read whole. Of a larger one, about this much is sampled.
const SAMPLED_BYTES: u64 = 1 << 20;
const SAMPLE_BYTES: u64 = 16 << 10;

/// The version of a store's files, in a form that holds across machines. It prints as text, and
/// parses from that.
///
/// ```
/// use tensorfile::{Store, StoreVersion, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let (path, copy) = (folder.path().join("a.npy"), folder.path().join("b.npy"));
/// tensorfile::save(&path, [("data", Tensor::from_vec(vec![1u8, 2], &[2])?)])?;
/// let sent = Store::open_unmapped(&path)?.version()?.to_string();
///
/// std::fs::copy(&path, &copy)?;
/// assert!(Store::open_unmapped(&copy)?.has_version(&sent.parse::<StoreVersion>()?)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StoreVersion {
    /// Of which files these are, on this machine.
    files: u64,
    /// Of that, and of their lengths and times.
    fingerprint: u64,
    /// Of what they hold.
    contents: u64,
}

impl Store {
    /// A number that another process on this machine will compute for the same version of the same
    /// files, and for no other. It is made from their inode numbers, lengths and times; no tensor is
    /// read. For a [`Blob`](crate::Blob) it is made from its version, and with none it is never the
    /// same twice. Across machines, use [`version`](Self::version).
    pub fn fingerprint(&self) -> u64 {
        hash(self.stamps().flatten().flat_map(u128::to_le_bytes))
    }

    /// The version of the store's files. It reads about a megabyte of them, and at least 48 KiB of
    /// each.
    pub fn version(&self) -> Result<StoreVersion> {
        let (files, fingerprint) = (self.hash_of_files(), self.fingerprint());
        Ok(StoreVersion { files, fingerprint, contents: self.hash_of_contents()? })
    }

    /// Whether the store is at `version`. The very same files must not have been written since.
    /// Other files, such as another machine's copies, must have the same tensors, checksums and
    /// lengths, and the same bytes wherever they are sampled. So without checksums, a small change
    /// to a large copy can go unseen.
    pub fn has_version(&self, version: &StoreVersion) -> Result<bool> {
        match self.inventory.all_origins().next() {
            Some(_) if self.fingerprint() == version.fingerprint => Ok(true),
            Some(_) if self.hash_of_files() == version.files => Ok(false),
            _ => Ok(self.hash_of_contents()? == version.contents),
        }
    }

    fn stamps(&self) -> impl Iterator<Item = [u128; 4]> {
        self.inventory.all_origins().map(Origin::stamp)
    }

    fn hash_of_files(&self) -> u64 {
        hash(
            self.stamps().flat_map(|[inode, _, born, _]| [inode, born]).flat_map(u128::to_le_bytes),
        )
    }

    fn hash_of_contents(&self) -> Result<u64> {
        let (catalog, mut numbers) = (self.catalog(), Vec::new());
        let parts = self.files();
        for index in 0..catalog.len() {
            let entry = catalog.entry(index);
            let shape = entry.shape.iter().flat_map(|&len| (len as u64).to_le_bytes());
            numbers
                .push(hash(entry.name.bytes().chain(entry.dtype.to_string().bytes()).chain(shape)));
            numbers.extend(catalog.checksum(index).map(|checksum| u64::from(checksum.crc32)));
        }
        let samples = (SAMPLED_BYTES / SAMPLE_BYTES / parts.len().max(1) as u64).max(3);
        let samples_of = |len: u64| {
            let (size, last) = (len.min(SAMPLE_BYTES), len.saturating_sub(SAMPLE_BYTES));
            let step = last.div_ceil(samples - 1).max(SAMPLE_BYTES);
            let starts = (0..=last.div_ceil(step)).map(move |number| last.min(number * step));
            starts.map(move |start| start..start + size)
        };
        let mut wanted = Wanted::default();
        for part in parts.iter().filter(|part| part.buffer.may_be_remote()) {
            samples_of(part.buffer.reader()?.len()).for_each(|it| wanted.add(&part.buffer, it));
        }
        let _held = wanted.fetch()?;
        for part in parts {
            let (file, mut crc) = (part.buffer.reader()?, crc32fast::Hasher::new());
            for sample in samples_of(file.len()) {
                crc.update(&file.read_vec(sample.start, sample.end - sample.start)?);
            }
            numbers.extend([file.len(), crc.finalize().into()]);
        }
        Ok(hash(numbers.into_iter().flat_map(u64::to_le_bytes)))
    }
}

impl fmt::Display for StoreVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1-{:x}-{:x}-{:x}", self.files, self.fingerprint, self.contents)
    }
}

impl FromStr for StoreVersion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split('-').map(|number| u64::from_str_radix(number, 16));
        match numbers.collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[1, files, fingerprint, contents]) => Ok(Self { files, fingerprint, contents }),
            Ok(&[2..=u64::MAX, ..]) => {
                Err(error!(Unsupported, "a later release made this version; upgrade tensorfile"))
            }
            _ => Err(error!(Malformed, "{} is not the version of a store", Quoted(text))),
        }
    }
}
