//! Bytes that are somewhere else: the traits through which a caller brings them, and their reader.

mod file;
mod folder;
mod headers;
mod wanted;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

pub(crate) use file::{Assumption, RemoteFile, any_open};
pub(crate) use folder::{RemoteFolder, is_safe};
pub(crate) use headers::HeaderCache;
pub(crate) use wanted::{Groups, Held, Wanted};

use crate::error::Result;

/// One version of a file that is not on this machine's disk, such as an object in a bucket. Open
/// it with [`Source::blob`](crate::Source::blob).
///
/// Each call is taken to be slow, so a store reads headers in large windows, and asks for many
/// ranges at once. Merging those and spreading them over connections is left to the blob. No range
/// is empty or reaches beyond [`len`](Self::len). Calls come from any thread, several at a time.
///
/// If the bytes change, fail with [`Conflict`](crate::ErrorKind::Conflict). Errors reach the
/// store's caller with their kind.
#[expect(clippy::len_without_is_empty, reason = "nothing would call it")]
pub trait Blob: Send + Sync {
    /// The length in bytes. It never changes, and does not block.
    fn len(&self) -> u64;

    /// Fills `out` with the bytes from `offset` on.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// Fills each buffer with the bytes from the offset beside it. The ranges may come in any order,
    /// and may overlap. By default they are read one after another.
    fn read_ranges(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        reads.iter_mut().try_for_each(|(offset, out)| self.read_at(*offset, out))
    }

    /// Text that is the same for the same version of the same file, in any process, and differs for
    /// any other: a URL and an ETag, say. It must hold no secret. It does not block.
    fn version(&self) -> Option<String> {
        None
    }

    /// A local file of the same length, which [`fetch`](Self::fetch) fills. If there is one, every
    /// read is a `fetch` and then a read of this file, and views can alias its mapping. It is asked
    /// for once, when the blob is opened.
    fn local_file(&self) -> Option<&File> {
        None
    }

    /// Returns once the [local file](Self::local_file) has these ranges, which must then never
    /// change, even after the blob is dropped. No other part of the file is read. This comes
    /// before every read, so it should be quick for ranges that are there already.
    fn fetch(&self, _ranges: &[Range<u64>]) -> Result<()> {
        Ok(())
    }

    /// Says that these ranges are about to be [fetched](Self::fetch), in about this order. It may
    /// start on them, and does not wait.
    fn prefetch(&self, _ranges: &[Range<u64>]) {}
}

/// Files that belong together, such as the objects under one prefix of a bucket. Open the model in
/// it with [`Source::folder`](crate::Source::folder).
///
/// Names are relative to the folder, with `/` between their parts. No part is empty, `.` or `..`, or
/// has a backslash or a control character, whatever an index may say. A name is not
/// escaped, so encode its `%`, `?` and `#` before it goes into a URL.
pub trait Folder: Send + Sync {
    /// What errors and [`Store::path`](crate::Store::path) call the folder, such as its URL with no
    /// secret in it. A file is called this, a `/` and its name.
    fn location(&self) -> String;

    /// Opens a file as it is now. If there is none, or `name` is a sub-folder, the error is
    /// [`FileNotFound`](crate::ErrorKind::FileNotFound).
    fn open(&self, name: &str) -> Result<Arc<dyn Blob>>;

    /// What is directly in the sub-folder `name`, or in this folder if `name` is empty. One that does
    /// not exist has no entries. The default, `None`, means that the folder cannot be listed: the
    /// usual names of a model's files are then tried.
    fn list(&self, _name: &str) -> Result<Option<Vec<FolderEntry>>> {
        Ok(None)
    }
}

/// A file or a sub-folder that [`Folder::list`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FolderEntry {
    name: String,
    /// `None` for a sub-folder.
    len: Option<u64>,
}

impl FolderEntry {
    /// A file of `len` bytes. Its name has no `/`.
    pub fn file(name: impl Into<String>, len: u64) -> Self {
        Self { name: name.into(), len: Some(len) }
    }

    /// A sub-folder. Its name has no `/`.
    pub fn folder(name: impl Into<String>) -> Self {
        Self { name: name.into(), len: None }
    }

    /// Its name within the folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A file's length in bytes, or `None` for a sub-folder.
    pub fn file_len(&self) -> Option<u64> {
        self.len
    }
}

/// Maps `items`, which wait for requests, on threads of their own, however many cores there are. The
/// caller is one of them. The error is that of the earliest item that failed.
pub(crate) fn side_by_side<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    const MOST_THREADS: usize = if cfg!(feature = "parallel") { 32 } else { 1 };
    let next = AtomicUsize::new(0);
    let take_items = || {
        let done = std::iter::from_fn(|| {
            let number = next.fetch_add(1, Relaxed);
            let outcome = work(items.get(number)?);
            Some((number, outcome.inspect_err(|_| next.store(items.len(), Relaxed))))
        });
        done.collect::<Vec<_>>()
    };
    let mut done = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_items).ok();
        let threads: Vec<_> = (1..items.len().min(MOST_THREADS)).map_while(spawn).collect();
        let mut done = take_items();
        for thread in threads {
            done.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_unstable_by_key(|&(number, _)| number);
    done.into_iter().map(|(_, outcome)| outcome).collect()
}
