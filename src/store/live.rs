//! Reading a store while it is written and grows.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::save::commit::shards_of;
use super::{Fallback, Inventory, OpenOptions, Part, Store, listing_methods};
use crate::error::{Result, bail, error};
use crate::storage::{Buffer, Identity, Locking, MapPermit, Origin, ReadAt, folder_of};
use crate::tensor::{RawTensor, WholeRows};

/// A store that is read while others write it.
///
/// It keeps no writer out. Its tensors are [raw](RawTensor), and each read sees the writes so far.
/// New rows and tensors appear at [`refresh`](Self::refresh). On a local disk under Linux, writers
/// know of it, and never move or cut the bytes that it has: they replace the file instead.
///
/// ```
/// use tensorfile::{DType, LiveStore, StoreMut, TensorSpec};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("cache");
/// let mut writer = StoreMut::create_unmapped(&path, [TensorSpec::new("k", DType::U8, &[0])])?;
/// let mut reader = LiveStore::open_unmapped(&path)?;
///
/// writer.resize("k", 2)?;
/// writer.tensor_mut("k")?.view_mut::<u8>()?.fill(7);
/// writer.flush()?;
/// assert!(reader.refresh()?);
/// assert_eq!(reader.tensor("k")?.as_tensor().to_vec::<u8>()?, [7, 7]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub struct LiveStore {
    store: Store,
    permit: Option<MapPermit>,
}

listing_methods!(LiveStore);

impl LiveStore {
    /// Opens and maps a file, a shard index or a model's folder.
    ///
    /// # Safety
    ///
    /// Nothing cuts a file short while it is mapped. This crate's writers do not, if the file is on
    /// a local disk under Linux.
    #[allow(unsafe_code)]
    pub unsafe fn open(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the bytes are only ever reached through raw tensors, which tolerate writes.
        Self::open_with(path.as_ref(), Some(unsafe { MapPermit::new() }))
    }

    /// Like [`open`](Self::open), but maps nothing.
    pub fn open_unmapped(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), None)
    }

    /// The tensor called `name`, read-only, with the shape that it had at the last refresh.
    pub fn tensor(&self, name: &str) -> Result<RawTensor> {
        self.store.tensor(name)?.to_raw()
    }

    /// Like [`tensor`](Self::tensor), for reading rows whole. It opens or creates a hidden file.
    pub fn whole_rows(&self, name: &str) -> Result<WholeRows> {
        self.store.whole_rows(name)
    }

    /// Reads the headers again, and says whether a shape or a name has changed or a file has been
    /// replaced. Tensors that were taken before stay as they are.
    pub fn refresh(&mut self) -> Result<bool> {
        let store = Self::options().reopen_with(&self.store, self.permit)?;
        let earlier = std::mem::replace(&mut self.store, store);
        Ok(!self.store.has_layout_of(&earlier))
    }

    /// See [`Store::is_replaced`].
    pub fn is_replaced(&self) -> bool {
        self.store.is_replaced()
    }

    /// Why the store, or a shard of it, is not mapped.
    pub fn fallback(&self) -> Option<Fallback> {
        self.store.fallback()
    }

    fn open_with(path: &Path, permit: Option<MapPermit>) -> Result<Self> {
        Ok(Self { store: Self::options().open_with(path.into(), permit)?, permit })
    }

    fn options() -> OpenOptions {
        let mut options = OpenOptions::new();
        options.locking = Locking::Live;
        options
    }

    fn inventory(&self) -> &Inventory {
        &self.store.inventory
    }
}

impl fmt::Debug for LiveStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inventory().describe("LiveStore", f)
    }
}

impl Store {
    /// Whether the store's path now leads to other files, or to none, so that this store will see
    /// no more writes. Unlike for [`is_stale`](Self::is_stale), files that were written or have
    /// grown do not count. Asks the file system about each.
    pub fn is_replaced(&self) -> bool {
        // Growth rewrites the index, and may add shards and renumber them.
        let has_our_shards = |index: &Path| {
            let shards = shards_of(index).unwrap_or_default();
            let now: HashSet<_> = shards
                .iter()
                .filter_map(|name| Identity::at(&folder_of(index).join(name)))
                .collect();
            self.identities().all(|ours| ours.is_some_and(|ours| now.contains(&ours)))
        };
        let index = self.inventory.index.as_ref().and_then(|(origin, _)| origin.absolute_path());
        self.inventory.is_replaced()
            && (self.inventory.leads_elsewhere() || !index.is_some_and(has_our_shards))
    }

    /// Whether the two are the same files, with the same names and shapes.
    pub fn has_layout_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.catalog(), other.catalog());
        let is_alike = |index| {
            let (a, b) = (ours.entry(index), theirs.entry(index));
            (a.name, a.dtype, a.shape, a.stored) == (b.name, b.dtype, b.shape, b.stored)
        };
        self.identities().eq(other.identities())
            && ours.len() == theirs.len()
            && (0..ours.len()).all(is_alike)
    }

    /// The tensor called `name`, for reading rows whole while they are written, in a store that was
    /// opened [`live`](OpenOptions::live). It opens or creates a hidden file.
    pub fn whole_rows(&self, name: &str) -> Result<WholeRows> {
        let index = self.inventory.lookup(name)?;
        self.inventory.whole_rows(index, self.tensor_at(index)?.to_raw()?)
    }

    fn identities(&self) -> impl Iterator<Item = Option<Identity>> {
        self.inventory.origins.iter().map(|origin| origin.as_ref().and_then(Origin::identity))
    }
}

impl Inventory {
    /// `tensor` is the entry `index`.
    pub(super) fn whole_rows(&self, index: usize, tensor: RawTensor) -> Result<WholeRows> {
        let Some(origin) = &self.origins[self.catalog.file(index)] else {
            return Err(self.blame(index, error!(Unsupported, "whole rows need a file")));
        };
        WholeRows::new(tensor, origin, self.catalog.entry(index).stored.start)
    }
}

impl OpenOptions {
    /// Opens the path of `earlier` again, as [`open`](Self::open) would. A file that is still the
    /// same keeps its mapping if that is long enough, and otherwise gets one with room to grow.
    ///
    /// # Safety
    ///
    /// As for [`Store::open`].
    #[allow(unsafe_code)]
    pub unsafe fn reopen(&self, earlier: &Store) -> Result<Store> {
        // SAFETY: the contract is the same.
        self.reopen_with(
            earlier,
            Some(unsafe { MapPermit::new() }.with_private(self.prepare_private)),
        )
    }

    fn reopen_with(&self, earlier: &Store, permit: Option<MapPermit>) -> Result<Store> {
        let asked = earlier.inventory.located_from.as_deref();
        let Some(path) = asked.or(earlier.inventory.absolute_path()) else {
            bail!(Unsupported, "only a store that was opened by its path can be refreshed");
        };
        if self.dequantize || earlier.is_distributed() {
            // Its tensors hold their files themselves, so none can be mapped afterwards.
            return self.open_with(path.into(), permit);
        }
        let mut store = self.open_with(path.into(), None)?;
        let known: HashMap<_, _> = earlier.identities().zip(earlier.parts()).collect();
        let identities: Vec<_> = store.identities().collect();
        let map = |(part, identity): (Part, Option<Identity>)| {
            let grown = match (permit, part.file(), known.get(&identity).map(|it| &it.buffer)) {
                (Some(permit), Some(file), Some(Buffer::Memory(memory))) => {
                    permit.map_grown(file, 0..file.len(), memory).ok()
                }
                _ => None,
            };
            match grown {
                Some(memory) => Part { buffer: Buffer::Memory(memory), fallback: None },
                None => part.mapped(permit, None),
            }
        };
        store.parts = Arc::new(store.parts.iter().cloned().zip(identities).map(map).collect());
        Ok(store)
    }
}
