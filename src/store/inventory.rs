//! What a store holds and which files it came from: the part that its tensors share with it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::distributed::Checkpoint;
use crate::dtype::ByteOrder;
use crate::error::{Error, Result};
use crate::format::{Catalog, ShardIndex};
use crate::model::locate;
use crate::storage::{FileSystem, Origin};
use crate::tensor::{Layout, Listing, Provenance};

#[derive(Debug)]
pub(crate) struct Inventory {
    pub catalog: Catalog,
    /// By file number. Bytes and streams have none.
    pub origins: Vec<Option<Origin>>,
    /// For a model in shards.
    pub index: Option<(Origin, ShardIndex)>,
    /// The absolute path that was opened, if that was not the file itself but led to it. A remote
    /// one is kept only if it is a folder.
    pub located_from: Option<PathBuf>,
    /// The variant that was asked for.
    pub variant: Option<String>,
    /// What the paths are in.
    pub file_system: FileSystem,
    pub checkpoint: Option<Arc<Checkpoint>>,
}

impl Inventory {
    pub fn new(catalog: Catalog, origins: Vec<Option<Origin>>) -> Self {
        let (index, located_from, variant, file_system, checkpoint) = Default::default();
        Self { catalog, origins, index, located_from, variant, file_system, checkpoint }
    }

    /// The same files, holding `catalog`.
    pub fn with_catalog(&self, catalog: Catalog) -> Self {
        let (origins, index) = (self.origins.clone(), self.index.clone());
        Self {
            catalog,
            origins,
            index,
            located_from: self.located_from.clone(),
            variant: self.variant.clone(),
            file_system: self.file_system.clone(),
            checkpoint: self.checkpoint.clone(),
        }
    }

    /// The checkpoint, the index, or else the first file.
    pub fn path(&self) -> Option<&Path> {
        match &self.checkpoint {
            Some(checkpoint) => Some(&checkpoint.path),
            None => self.all_origins().next()?.path(),
        }
    }

    /// `None` for a remote store.
    pub fn absolute_path(&self) -> Option<&Path> {
        self.all_origins().next()?.absolute_path()
    }

    /// Where the index or the first file is in the [file system](Self::file_system).
    pub fn location(&self) -> Option<&Path> {
        if self.file_system.is_local() {
            self.absolute_path()
        } else {
            self.all_origins().next()?.path()
        }
    }

    /// The folder that holds the weights, if it was as a folder that they were opened.
    pub fn folder(&self) -> Option<&Path> {
        self.located_from.as_ref().filter(|path| !self.file_system.is_local() || path.is_dir())?;
        match &self.checkpoint {
            Some(checkpoint) => Some(&checkpoint.folder),
            None => self.location()?.parent(),
        }
    }

    pub fn file_path(&self, file: usize) -> Option<&Path> {
        self.origins[file].as_ref()?.path()
    }

    pub fn lookup(&self, name: &str) -> Result<usize> {
        self.catalog.lookup(name).map_err(|error| error.in_file(self.path()))
    }

    /// Names an entry and its file in an error.
    pub fn blame(&self, index: usize, error: Error) -> Error {
        error.in_tensor(self.catalog.name(index)).in_file(self.file_path(self.catalog.file(index)))
    }

    /// Where an entry's elements are in its file or, if it must be decoded, in the decoded bytes.
    pub fn layout(&self, index: usize) -> Result<Layout> {
        let entry = self.catalog.entry(index);
        let layout =
            Layout::contiguous(entry.dtype, entry.shape).map_err(|e| self.blame(index, e))?;
        let Some(placement) = entry.placement else {
            return Ok(layout.with_byte_order(ByteOrder::Little).at(entry.stored.start));
        };
        let start = if placement.needs_decoding() { 0 } else { entry.stored.start };
        // Nothing has checked where an empty tensor claims to be.
        let skip = if layout.byte_len() == 0 { 0 } else { placement.skip };
        let layout = layout.with_byte_order(placement.byte_order).at(start + skip);
        Ok(match &placement.strides {
            Some(strides) => layout.with_strides(strides),
            None => layout,
        })
    }

    pub fn provenance(self: &Arc<Self>, index: usize) -> Provenance {
        let numpy_descr = self.catalog.entry(index).placement.and_then(|p| p.numpy_descr.clone());
        Provenance { listed: Some((self.clone(), index)), detached: None, numpy_descr }
    }

    pub fn is_stale(&self) -> bool {
        if let FileSystem::Remote(folder) = &self.file_system {
            let origins = Vec::from_iter(self.all_origins());
            let changed = self.file_system.map(&origins, |origin| Ok(folder.has_changed(origin)));
            return changed.is_ok_and(|changed| changed.contains(&true));
        }
        self.leads_elsewhere() || self.all_origins().any(Origin::is_stale)
    }

    /// A file that is still at its path, and has been written in place.
    pub fn written_file(&self) -> Option<&Origin> {
        self.all_origins().find(|file| file.is_changed_in_place())
    }

    /// Like [`is_stale`](Self::is_stale), but a file that was written in place does not count.
    pub fn is_replaced(&self) -> bool {
        self.leads_elsewhere() || self.all_origins().any(Origin::is_replaced)
    }

    /// Whether the folder that was opened now stands for another file.
    pub fn leads_elsewhere(&self) -> bool {
        if !self.file_system.is_local() {
            return false;
        }
        let is_ours = |now: PathBuf| self.all_origins().any(|it| it.absolute_path() == Some(&now));
        self.located_from.as_ref().is_some_and(|path| match &self.checkpoint {
            Some(checkpoint) => checkpoint.leads_elsewhere(path),
            None => !locate::resolve(path, self.variant.as_deref()).is_ok_and(is_ours),
        })
    }

    pub fn describe(&self, what: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(what)
            .field("path", &self.path())
            .field("format", &self.catalog.format)
            .field("tensors", &self.catalog.len())
            .finish_non_exhaustive()
    }

    pub fn all_origins(&self) -> impl Iterator<Item = &Origin> {
        self.index.iter().map(|(origin, _)| origin).chain(self.origins.iter().flatten())
    }
}

impl Listing for Inventory {
    fn name(&self, index: usize) -> &str {
        self.catalog.name(index)
    }

    fn blame(&self, index: usize, error: Error) -> Error {
        self.blame(index, error)
    }
}

/// Gives a type that has an `inventory()` the methods that every kind of store shares.
macro_rules! listing_methods {
    ($store:ty) => {
        /// # Contents
        ///
        /// These answer from the headers, which were read at opening.
        impl $store {
            /// The tensors' names, in the order in which the file lists them.
            pub fn names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
                self.inventory().catalog.names()
            }

            /// The number of tensors.
            pub fn len(&self) -> usize {
                self.inventory().catalog.len()
            }

            /// Whether there are no tensors.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Whether a tensor is called `name`.
            pub fn contains(&self, name: &str) -> bool {
                self.inventory().catalog.find(name).is_some()
            }

            /// The name, dtype and shape of a tensor, without touching it.
            pub fn spec(&self, name: &str) -> $crate::Result<$crate::TensorSpec> {
                Ok(self.inventory().catalog.entry(self.inventory().lookup(name)?).spec())
            }

            /// The keys and values that the file carries beside its tensors.
            pub fn metadata(&self) -> &$crate::Metadata {
                &self.inventory().catalog.metadata
            }

            /// The format of the file, or of its shards.
            pub fn format(&self) -> $crate::Format {
                self.inventory().catalog.format
            }

            /// The file that was opened, which for a model in shards is its index. For a distributed
            /// checkpoint, it is the path that was given.
            pub fn path(&self) -> Option<&std::path::Path> {
                self.inventory().path()
            }

            /// Members that cannot be given as tensors, such as a pickled object in an `.npz`,
            /// each with the reason. They are not among the [`names`](Self::names).
            pub fn unreadable(&self) -> impl ExactSizeIterator<Item = (&str, $crate::Error)> {
                self.inventory().catalog.unreadable()
            }

            /// Bytes of the files that belong to no tensor and were not read, such as a tail after
            /// the last tensor or the other members of a checkpoint's zip.
            pub fn unread(&self) -> impl ExactSizeIterator<Item = $crate::Unread> {
                self.inventory().catalog.unread().map(|(file, bytes, what)| $crate::Unread {
                    file: self.inventory().file_path(file).map(Into::into),
                    bytes,
                    what: what.to_owned(),
                })
            }
        }
    };
}

pub(super) use listing_methods;
