//! Stores whose tensors can be written.

mod change;
mod claims;
#[cfg(test)]
mod crash_tests;
mod create;
mod grow;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::RangeBounds;

use self::claims::{Claim, Claims};
use self::grow::Renumbering;
use super::decode::Recipe;
use super::regions::{Region, RegionKey, Regions};
use super::{Fallback, Inventory, OpenOptions, RawStore, Source, Store, listing_methods};
use crate::error::{Result, bail, error};
use crate::format::safetensors::extras;
use crate::storage::{Access, DiskFile, Locking, MapPermit, MemoryMut, ReadAt, Sharing};
use crate::tensor::{Layout, Provenance, RawTensor, TensorMut, TensorRef};

/// A store whose tensors can be written, in one of two modes.
///
/// In **update mode** writes go to the file, are seen by other processes at once, and are durable
/// after [`flush`](Self::flush). The store holds an exclusive lock. Where the file cannot be
/// mapped, the elements that are viewed are copied into memory, and those that change reach the
/// file at `flush`, [`close`](Self::close) or drop.
///
/// Writes are not transactions: a crash may keep any part of them.
///
/// In **copy-on-write mode**, chosen by [`OpenOptions::copy_on_write`], the file never changes.
///
/// ```
/// use tensorfile::{Store, StoreMut, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// tensorfile::save(&path, [("bias", Tensor::from_vec(vec![0f32; 3], &[3])?)])?;
///
/// // SAFETY: no other program changes this file.
/// let mut store = unsafe { StoreMut::open(&path)? };
/// store.tensor_mut("bias")?.view_mut::<f32>()?.fill(1.0);
/// store.close()?;
///
/// assert_eq!(Store::open_unmapped(&path)?.tensor("bias")?.to_vec::<f32>()?, [1.0; 3]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub struct StoreMut {
    /// It serves whatever has no region.
    pub(super) store: Store,
    pub(super) regions: Regions,
    /// One for each part in update mode, and none in copy-on-write mode.
    files: Vec<DiskFile>,
    /// By entry: whether its blocks are reserved and its checksum is marked unknown.
    prepared: Vec<bool>,
    /// Whether the system could not reserve some of those blocks.
    may_have_holes: bool,
    /// The files that may hold writes which are not durable.
    unsynced: BTreeSet<usize>,
    fallback: Option<Fallback>,
    access: Access,
    options: OpenOptions,
    permit: Option<MapPermit>,
    claims: Claims,
    /// Whether a change was committed and then failed, so that the files are not as they are listed.
    is_out_of_step: bool,
    /// Dropped last, once the files are closed.
    renumbering: Option<Renumbering>,
}

listing_methods!(StoreMut);

impl StoreMut {
    /// Opens and maps a file, a shard index or a model's folder in update mode.
    ///
    /// Fails for what could not be written back: a pipe, a zip, a read-only file.
    ///
    /// # Safety
    ///
    /// Nothing that bypasses this crate's locks changes or truncates the file's bytes while they
    /// are viewed. A [`Source::file`] is not locked, so for one of those nothing at all does.
    #[allow(unsafe_code)]
    pub unsafe fn open<'s>(source: impl Into<Source<'s>>) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { OpenOptions::new().open_mut(source) }
    }

    /// Like [`open`](Self::open), but maps nothing and works on copies.
    pub fn open_unmapped<'s>(source: impl Into<Source<'s>>) -> Result<Self> {
        OpenOptions::new().open_mut_unmapped(source)
    }

    /// The tensor called `name`, with whatever has been written to it. It borrows the store:
    ///
    /// ```compile_fail,E0597
    /// # let store = tensorfile::StoreMut::open_unmapped("model.safetensors")?;
    /// let owned: tensorfile::Tensor = store.tensor("w")?;
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn tensor(&self, name: &str) -> Result<TensorRef<'_>> {
        let index = self.inventory().lookup(name)?;
        self.store.verify_once(index)?;
        let (key, layout, provenance) = self.locate(index)?;
        match self.regions.loaded.get(&key) {
            Some(region) => Ok(TensorRef::new(region.lend(), layout, provenance)),
            None => self.store.tensor_at(index),
        }
    }

    /// The tensor called `name`, for writing.
    ///
    /// The first time for each tensor in update mode, this touches the disk. It reserves the
    /// tensor's blocks, so that a full disk is an error here and not a signal later, and durably
    /// marks its checksum unknown.
    ///
    /// **Ties.** Tensors that were [saved](crate::save) from the very same bytes are stored once, so a
    /// write to one changes them all. [`create`](Self::create) never ties.
    ///
    /// Nothing else of the store can be viewed meanwhile:
    ///
    /// ```compile_fail,E0502
    /// # let mut store = tensorfile::StoreMut::open_unmapped("model.safetensors")?;
    /// let before = store.tensor("w")?.view::<f32>()?;
    /// store.tensor_mut("w")?.view_mut::<f32>()?.fill(0.0);
    /// println!("{before}");
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    ///
    /// Nor can the store be flushed while a view may still have something to write back:
    ///
    /// ```compile_fail,E0499
    /// # let mut store = tensorfile::StoreMut::open_unmapped("model.safetensors")?;
    /// let mut view = store.tensor_mut("w")?.view_mut::<f32>()?;
    /// view.fill(0.0);
    /// store.flush()?;
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn tensor_mut(&mut self, name: &str) -> Result<TensorMut<'_>> {
        let index = self.inventory().lookup(name)?;
        self.prepare(&[index])?;
        let (key, layout, provenance) = self.locate(index)?;
        TensorMut::new(self.regions.load(&self.store, index, &key)?.lend_mut(), layout, provenance)
    }

    /// Several tensors for writing at once. Fails with [`Overlap`](crate::ErrorKind::Overlap) if
    /// any two share bytes, as tied weights do.
    ///
    /// ```no_run
    /// # let mut store = tensorfile::StoreMut::open_unmapped("model.safetensors")?;
    /// let [weight, gradient] = store.disjoint_mut(["weight", "gradient"])?;
    /// let (mut weight, mut gradient) = (weight.view_mut::<f32>()?, gradient.view_mut::<f32>()?);
    /// for (w, g) in weight.iter_mut().zip(&mut gradient) {
    ///     *w -= 0.1 * std::mem::take(g);
    /// }
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn disjoint_mut<const N: usize>(&mut self, names: [&str; N]) -> Result<[TensorMut<'_>; N]> {
        Ok(self.tensors_mut(names)?.try_into().expect("there is one for each name"))
    }

    /// Like [`disjoint_mut`](Self::disjoint_mut), for any number of names.
    pub fn tensors_mut(
        &mut self,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Vec<TensorMut<'_>>> {
        let indices = names.into_iter().map(|name| self.inventory().lookup(name.as_ref()));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        self.prepare(&indices)?;
        let mut wanted: HashMap<RegionKey, (Vec<usize>, Vec<_>)> = HashMap::new();
        for (position, &index) in indices.iter().enumerate() {
            let (key, layout, provenance) = self.locate(index)?;
            let (positions, parts) = wanted.entry(key).or_default();
            positions.push(position);
            parts.push((layout, provenance));
        }
        let mut tensors = Vec::with_capacity(indices.len());
        for (key, region) in &mut self.regions.loaded {
            if let Some((positions, parts)) = wanted.remove(key) {
                tensors.extend(
                    positions.into_iter().zip(TensorMut::disjoint(region.lend_mut(), parts)?),
                );
            }
        }
        tensors.sort_by_key(|&(position, _)| position);
        Ok(tensors.into_iter().map(|(_, tensor)| tensor).collect())
    }

    /// Makes all writes so far durable, and blocks until they are. It frees the copies of an
    /// unmapped store. In copy-on-write mode it does nothing.
    pub fn flush(&mut self) -> Result<()> {
        self.write_and_sync()?;
        if self.writes_back() {
            self.regions.drop_copies();
            self.unsynced.clear();
        }
        Ok(())
    }

    /// Makes the writes to some positions of a tensor's first axis durable, and blocks until they
    /// are. Its cost follows those rows, whatever else has been written.
    pub fn flush_rows(&mut self, name: &str, rows: impl RangeBounds<usize>) -> Result<()> {
        let index = self.inventory().lookup(name)?;
        let flush = || {
            let bounds = (rows.start_bound().cloned(), rows.end_bound().cloned());
            let whole = self.inventory().layout(index)?;
            let (bytes, number) =
                (whole.slice(0, bounds, 1)?.span(), self.store.catalog().file(index));
            let Some(file) = self.files.get(number) else { return Ok(()) };
            file.check_usable()?;
            if bytes.is_empty() || !self.unsynced.contains(&number) {
                return Ok(());
            }
            let key = self.regions.key(&self.store, index, whole.span());
            self.regions.write_back_in(&key, bytes.clone(), &self.files)?;
            self.sync(number, bytes)
        };
        flush().map_err(|error| self.inventory().blame(index, error))
    }

    /// Flushes, then closes. Dropping writes copies back too, but neither syncs nor reports errors.
    pub fn close(mut self) -> Result<()> {
        self.flush()
    }

    /// Whether writes reach the file, as they do in update mode.
    pub fn writes_back(&self) -> bool {
        self.access == Access::Update
    }

    /// Why the store, or a shard of it, is not mapped.
    pub fn fallback(&self) -> Option<Fallback> {
        self.fallback
    }

    /// Turns this into a store that hands out [raw tensors](crate::RawTensor), any number at a time.
    pub fn into_raw(self) -> RawStore {
        RawStore::new(self)
    }

    /// The files of `store` were opened with `access`, and are mapped only if that is for reading.
    pub(super) fn new(store: Store, access: Access, permit: Option<MapPermit>) -> Result<Self> {
        Self::with_options(store, access, permit, OpenOptions::new())
    }

    pub(super) fn with_options(
        store: Store,
        access: Access,
        permit: Option<MapPermit>,
        options: OpenOptions,
    ) -> Result<Self> {
        let files = match access {
            Access::Update => writable_files(&store).map_err(|e| e.in_file(store.path()))?,
            Access::Read => Vec::new(),
        };
        if options.locking == Locking::Live {
            files.iter().for_each(|file| file.file().open_gate());
        }
        let mut new = Self::over(store, Vec::new(), None)?;
        (new.files, new.access, new.options, new.permit) = (files, access, options, permit);
        let mappings = (0..new.store.parts.len()).map(|number| new.map(number)).collect();
        new.regions = Regions::new(&new.store, mappings)?;
        new.regions.can_grow = new.writes_back();
        new.regions.has_other_writers =
            new.writes_back() && matches!(new.options.locking, Locking::Live | Locking::Skip);
        Ok(new)
    }

    /// A copy-on-write store whose files are, where a mapping is given, in that memory.
    pub(super) fn over(
        store: Store,
        mappings: Vec<Option<MemoryMut>>,
        fallback: Option<Fallback>,
    ) -> Result<Self> {
        Ok(Self {
            regions: Regions::new(&store, mappings)?,
            prepared: vec![false; store.len()],
            may_have_holes: false,
            store,
            files: Vec::new(),
            unsynced: BTreeSet::new(),
            fallback,
            access: Access::Read,
            options: OpenOptions::new(),
            permit: None,
            claims: Claims::default(),
            is_out_of_step: false,
            renumbering: None,
        })
    }

    /// Maps file `number`, or else notes why not.
    fn map(&mut self, number: usize) -> Option<MemoryMut> {
        let part = &self.store.parts[number];
        let Some((permit, file)) = self.permit.zip(part.open_file()) else {
            self.fallback = self.fallback.or(part.fallback);
            return None;
        };
        let sharing = if self.writes_back() { Sharing::Shared } else { Sharing::Private };
        let disk = self.files.get(number).filter(|_| !self.options.sparse);
        let mapping = permit.map_mut(&file, 0..file.len(), sharing).ok();
        let mapping = mapping.filter(|_| !disk.is_some_and(DiskFile::could_fault_when_full));
        if mapping.is_none() {
            let path = file.path().unwrap_or("the file".as_ref()).display();
            log::info!(target: "tensorfile", "{path} cannot be mapped for writing, so it is copied");
            self.fallback.get_or_insert(Fallback::Unmappable);
        }
        mapping
    }

    /// Shares an entry's region for good. Only [`RawStore`] may call this, as no loan can follow.
    /// The tensor holds what `keep` gives, and its bytes stay where they are while it lives.
    pub(super) fn share(
        &mut self,
        index: usize,
        writable: bool,
        keep: impl FnOnce() -> Claim,
    ) -> Result<RawTensor> {
        if writable {
            self.prepare(&[index])?
        } else {
            self.store.verify_once(index)?
        }
        let (key, layout, provenance) = self.locate(index)?;
        let region = self.regions.load(&self.store, index, &key);
        let memory =
            region.map_err(|error| self.store.inventory.blame(index, error))?.share(writable);
        let (catalog, span) = (self.store.catalog(), layout.span());
        let end = if span.is_empty() { 0 } else { key.start() + span.end };
        let claim = self.claims.claim(catalog.file(index), end, catalog.name(index), keep);
        Ok(RawTensor::new(memory.guarded_by(claim), layout, provenance))
    }

    pub(super) fn write_and_sync(&self) -> Result<()> {
        if self.writes_back() {
            self.files.iter().try_for_each(DiskFile::check_usable)?;
            self.regions.write_back(&self.files)?;
            for &file in &self.unsynced {
                self.sync(file, 0..u64::MAX)?;
            }
        }
        Ok(())
    }

    /// Makes at least these bytes of a file durable, once they have been written back.
    fn sync(&self, file: usize, bytes: std::ops::Range<u64>) -> Result<()> {
        match self.regions.mapping(file) {
            Some(mapping) => self.files[file].sync_mapped(|| mapping.flush(bytes)),
            None => self.files[file].sync(),
        }
    }

    fn check_in_step(&self) -> Result<()> {
        if self.is_out_of_step {
            bail!(Io, "an earlier change failed after its commit; open the store anew");
        }
        Ok(())
    }

    pub(super) fn inventory(&self) -> &Inventory {
        &self.store.inventory
    }

    /// An entry's region, and its place there.
    fn locate(&self, index: usize) -> Result<(RegionKey, Layout, Provenance)> {
        self.check_in_step()?;
        let layout = self.inventory().layout(index)?;
        let key = self.regions.key(&self.store, index, layout.span());
        let provenance =
            Provenance { detached: key.copy_reason(), ..self.store.inventory.provenance(index) };
        Ok((key.clone(), layout.skipping(key.start()), provenance))
    }

    /// Does everything that can fail before these entries are written.
    fn prepare(&mut self, indices: &[usize]) -> Result<()> {
        let mut to_sync = BTreeSet::new();
        for &index in indices {
            let prepared = self.prepare_entry(index, &mut to_sync);
            prepared.map_err(|error| self.inventory().blame(index, error))?;
        }
        to_sync.into_iter().try_for_each(|file| self.files[file].sync())?;
        for &index in indices {
            self.prepared[index] = true;
            self.unsynced.insert(self.store.catalog().file(index));
        }
        Ok(())
    }

    fn prepare_entry(&mut self, index: usize, to_sync: &mut BTreeSet<usize>) -> Result<()> {
        self.store.verify_once(index)?;
        let key = self.locate(index)?.0;
        let region = self.regions.load(&self.store, index, &key)?;
        let (catalog, number) = (self.store.catalog(), self.store.catalog().file(index));
        let Some(file) = self.files.get(number) else { return Ok(()) };
        file.check_usable()?;
        if !self.prepared[index] {
            if !self.options.sparse {
                let span = self.store.inventory.layout(index)?.span();
                self.may_have_holes |= !file.reserve_mapped(span)?;
            }
            if let Some(offset) = catalog.checksum(index).and_then(|checksum| checksum.flag_offset)
            {
                file.write_at(offset, &[extras::UNKNOWN])?;
                to_sync.insert(number);
            }
        }
        if let (true, Region::Copy(copy)) = (self.may_have_holes, region) {
            copy.fill_holes();
        }
        Ok(())
    }
}

fn writable_files(store: &Store) -> Result<Vec<DiskFile>> {
    const ADVICE: &str = "`convert` it to safetensors, or open it copy-on-write";
    store.format().check_updatable().map_err(|why| error!(ReadOnly, "{why}; {ADVICE}"))?;
    // The format is that of the first shard, and an index may join it with any other.
    let catalog = store.catalog();
    let is_zipped = |&index: &usize| {
        Recipe::of(catalog, index).is_some()
            || catalog.checksum(index).is_some_and(|checksum| checksum.flag_offset.is_none())
    };
    if let Some(index) = (0..catalog.len()).find(is_zipped) {
        let error = error!(ReadOnly, "it is in a zip, which cannot be updated; {ADVICE}");
        return Err(store.inventory.blame(index, error));
    }
    let writable = |part: &super::Part| match (part.file(), part.fallback) {
        (Some(file), _) => Ok(DiskFile::new(file.clone())),
        (None, Some(why)) => bail!(ReadOnly, "writes could not be saved, because {why}; {ADVICE}"),
        (None, None) => bail!(ReadOnly, "shared bytes cannot be updated; open them copy-on-write"),
    };
    store.parts.iter().map(writable).collect()
}

impl Drop for StoreMut {
    fn drop(&mut self) {
        if self.writes_back() {
            let _reported_only_by_close = self.regions.write_back(&self.files);
        }
    }
}

impl fmt::Debug for StoreMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inventory().describe("StoreMut", f)
    }
}
