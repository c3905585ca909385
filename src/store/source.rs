//! What a store can be opened from.

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{IoContext, Result, bail};
use crate::storage::remote::{Blob, Folder, RemoteFolder};
use crate::storage::{FileSystem, Memory};

/// Where a store's bytes come from. Any path converts into one.
///
/// ```no_run
/// use tensorfile::{Source, Store};
///
/// let piped = Source::reader(std::io::stdin()).named("base.fvecs");
/// let store = Store::open_unmapped(piped)?;
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub struct Source<'s> {
    pub(super) place: Place<'s>,
    pub(super) name: Option<OsString>,
}

pub(super) enum Place<'s> {
    Path(PathBuf),
    File(File),
    Bytes(Memory<'static>),
    Reader(Box<dyn Read + 's>),
    Blob(Arc<dyn Blob>),
    /// With a name in it, which is empty for the folder itself.
    Folder(Arc<dyn Folder>, String),
}

impl<'s> Source<'s> {
    /// The whole of a file that is already open, wherever its cursor is. It is never locked.
    pub fn file(file: File) -> Self {
        Self { place: Place::File(file), name: None }
    }

    /// Bytes in memory, which are used where they are.
    pub fn bytes(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { place: Place::Bytes(Memory::from_owner(owner)), name: None }
    }

    /// A stream, which is read to its end and into memory when the store is opened.
    pub fn reader(reader: impl Read + 's) -> Self {
        Self { place: Place::Reader(Box::new(reader)), name: None }
    }

    /// One file that is read through `blob`, as far as it is needed. A file that names others, as an
    /// index does, needs [`in_folder`](Self::in_folder).
    pub fn blob(blob: Arc<dyn Blob>) -> Self {
        Self { place: Place::Blob(blob), name: None }
    }

    /// The model in `folder`, found as it would be in a local one.
    pub fn folder(folder: Arc<dyn Folder>) -> Self {
        Self::in_folder(folder, "")
    }

    /// The file or the index called `name` in `folder`, or else the model in that sub-folder.
    pub fn in_folder(folder: Arc<dyn Folder>, name: impl Into<String>) -> Self {
        Self { place: Place::Folder(folder, name.into()), name: None }
    }

    /// Gives the source a file name, for formats such as `.fvecs` that only a name can tell.
    pub fn named(self, name: impl Into<OsString>) -> Self {
        Self { name: Some(name.into()), ..self }
    }
}

impl Source<'_> {
    /// The path, if this is a local one.
    pub(crate) fn path(&self) -> Option<&Path> {
        if let Place::Path(path) = &self.place { Some(path) } else { None }
    }

    /// Where this is, if it is a path or a name in a folder.
    pub(crate) fn location(&self) -> Result<Option<(FileSystem, PathBuf)>> {
        let Place::Folder(folder, name) = &self.place else {
            return Ok(self.path().map(|path| (FileSystem::Local, path.to_owned())));
        };
        let folder = RemoteFolder::new(folder.clone());
        let path = folder.path_of(name)?;
        Ok(Some((FileSystem::Remote(folder.into()), path)))
    }

    /// The reverse of [`location`](Self::location).
    pub(crate) fn at(file_system: &FileSystem, path: &Path) -> Self {
        match file_system {
            FileSystem::Local => path.into(),
            FileSystem::Remote(folder) => {
                let (folder, name) = folder.parts_of(path);
                Self::in_folder(folder, name)
            }
        }
    }

    pub(crate) fn into_maker(self) -> SourceMaker {
        let place: Box<dyn Fn() -> Result<Place<'static>> + Send + Sync> = match self.place {
            Place::Path(path) => Box::new(move || Ok(Place::Path(path.clone()))),
            Place::File(file) => {
                Box::new(move || file.try_clone().while_trying("open the file").map(Place::File))
            }
            Place::Bytes(bytes) => Box::new(move || Ok(Place::Bytes(bytes.clone()))),
            Place::Reader(_) => Box::new(|| {
                bail!(Unsupported, "a stream can be read only once; open it as a store first")
            }),
            Place::Blob(blob) => Box::new(move || Ok(Place::Blob(blob.clone()))),
            Place::Folder(folder, name) => {
                Box::new(move || Ok(Place::Folder(folder.clone(), name.clone())))
            }
        };
        let name = self.name;
        Arc::new(move || Ok(Source { place: place()?, name: name.clone() }))
    }
}

/// Makes the same source again each time, on any thread.
pub(crate) type SourceMaker = Arc<dyn Fn() -> Result<Source<'static>> + Send + Sync>;

impl<P: AsRef<Path>> From<P> for Source<'_> {
    fn from(path: P) -> Self {
        Self { place: Place::Path(path.as_ref().to_owned()), name: None }
    }
}

impl fmt::Debug for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Path(path) => write!(f, "Source({path:?})"),
            Place::File(file) => write!(f, "Source({file:?})"),
            Place::Bytes(bytes) => write!(f, "Source({} bytes)", bytes.len()),
            Place::Reader(_) => f.write_str("Source(a reader)"),
            Place::Blob(blob) => write!(f, "Source(a blob of {} bytes)", blob.len()),
            Place::Folder(folder, name) => write!(f, "Source({name:?} in {:?})", folder.location()),
        }
    }
}
