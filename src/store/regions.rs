//! The writable memory behind a `StoreMut`: a mapping for each file, or copies of what is touched.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::decode::Recipe;
use super::{Inventory, Store};
use crate::error::{IoContext, Result};
use crate::storage::{
    Buffer, BytesMut, DiskFile, FileCopy, MapPermit, MemoryMut, OpenFile, RawMemory,
};
use crate::tensor::CopyReason;

/// Names a stretch of writable memory. Entries that share bytes are in the same one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum RegionKey {
    Mapped { file: usize },
    Copied { file: usize, range: Range<u64> },
    Decoded(Recipe),
}

impl RegionKey {
    /// What to take from an entry's offset to find it in this region.
    pub fn start(&self) -> u64 {
        if let Self::Copied { range, .. } = self { range.start } else { 0 }
    }

    pub fn copy_reason(&self) -> Option<CopyReason> {
        match self {
            Self::Mapped { .. } => None,
            Self::Copied { .. } => Some(CopyReason::Unmapped),
            Self::Decoded(recipe) => Some(recipe.copy_reason()),
        }
    }
}

pub(super) enum Region {
    Memory(MemoryMut),
    Copy(FileCopy),
}

impl Region {
    pub fn lend(&self) -> Buffer<'_> {
        match self {
            Self::Memory(memory) => Buffer::Memory(memory.lend()),
            Self::Copy(copy) => copy.lend(),
        }
    }

    pub fn lend_mut(&mut self) -> BytesMut<'_> {
        match self {
            Self::Memory(memory) => BytesMut::Slice(memory.bytes_mut()),
            Self::Copy(copy) => BytesMut::Paged(copy.lend_mut()),
        }
    }

    pub fn share(&mut self, writable: bool) -> RawMemory {
        match self {
            Self::Memory(memory) if writable => memory.share(),
            Self::Memory(memory) => memory.share().into_read_only(),
            Self::Copy(copy) => copy.share(writable),
        }
    }
}

pub(super) struct Regions {
    pub loaded: HashMap<RegionKey, Region>,
    /// For each unmapped file, its entries' bytes with overlaps merged, in order.
    extents: Vec<Option<Vec<Range<u64>>>>,
    pub has_other_writers: bool,
    pub can_grow: bool,
}

impl Regions {
    /// `mappings` has a place for each of the store's files.
    pub fn new(store: &Store, mappings: Vec<Option<MemoryMut>>) -> Result<Self> {
        let mut extents: Vec<_> = mappings.iter().map(|map| map.is_none().then(Vec::new)).collect();
        for index in 0..store.len() {
            if let Some(Some(extents)) = extents.get_mut(store.catalog().file(index))
                && Recipe::of(store.catalog(), index).is_none()
            {
                extents.push(store.inventory.layout(index)?.span());
            }
        }
        extents.iter_mut().flatten().for_each(merge_overlaps);
        let mapped = mappings.into_iter().enumerate().filter_map(|(file, memory)| {
            Some((RegionKey::Mapped { file }, Region::Memory(memory?)))
        });
        Ok(Self { loaded: mapped.collect(), extents, has_other_writers: false, can_grow: false })
    }

    /// The region that holds `span` of an entry.
    pub fn key(&self, store: &Store, index: usize, span: Range<u64>) -> RegionKey {
        let file = store.catalog().file(index);
        match (Recipe::of(store.catalog(), index), &self.extents[file]) {
            (Some(recipe), _) => RegionKey::Decoded(recipe),
            (None, None) => RegionKey::Mapped { file },
            (None, Some(_)) if span.is_empty() => RegionKey::Copied { file, range: span },
            (None, Some(extents)) => {
                let holder = extents.partition_point(|extent| extent.end <= span.start);
                RegionKey::Copied { file, range: extents[holder].clone() }
            }
        }
    }

    /// Makes the region, unless that has been done. Only one that must be decoded is read now.
    pub fn load(&mut self, store: &Store, index: usize, key: &RegionKey) -> Result<&mut Region> {
        if !self.loaded.contains_key(key) {
            let source = &store.parts[store.catalog().file(index)].buffer;
            let region = match key {
                RegionKey::Mapped { .. } => unreachable!("mappings are made at opening, and kept"),
                RegionKey::Copied { range, .. } => Region::Copy(FileCopy::new(
                    source.clone(),
                    range.clone(),
                    if range.is_empty() || !self.can_grow { 0 } else { room_to_grow(store) },
                    self.has_other_writers,
                )?),
                RegionKey::Decoded(recipe) => Region::Memory(recipe.decode(source)?),
            };
            self.loaded.insert(key.clone(), region);
        }
        Ok(self.loaded.get_mut(key).expect("it was just loaded"))
    }

    pub fn mapping(&self, file: usize) -> Option<&MemoryMut> {
        match self.loaded.get(&RegionKey::Mapped { file })? {
            Region::Memory(memory) => Some(memory),
            Region::Copy(_) => None,
        }
    }

    /// Writes what has changed in the copies to their files, going on past a failure so as to lose
    /// the least.
    pub fn write_back(&self, files: &[DiskFile]) -> Result<()> {
        let written = self.loaded.keys().map(|key| self.write_back_in(key, 0..u64::MAX, files));
        written.fold(Ok(()), Result::and)
    }

    /// Like [`write_back`](Self::write_back), for some of a file's bytes that lie in one region.
    pub fn write_back_in(
        &self,
        key: &RegionKey,
        bytes: Range<u64>,
        files: &[DiskFile],
    ) -> Result<()> {
        match (key, self.loaded.get(key)) {
            (RegionKey::Copied { file, .. }, Some(Region::Copy(copy))) => {
                copy.write_back(bytes, |offset, changed| files[*file].write_at(offset, changed))
            }
            _ => Ok(()),
        }
    }

    /// Like [`write_back`](Self::write_back), for the copies that start at `offset` of `file` or later.
    pub fn write_back_from(&self, file: usize, offset: u64, files: &[DiskFile]) -> Result<()> {
        let mut keys = self.copies_of(file).filter(|(range, _)| range.start >= offset);
        keys.try_for_each(|(_, copy)| {
            copy.write_back(0..u64::MAX, |at, new| files[file].write_at(at, new))
        })
    }

    /// Lowers `offset` to the start of any copy of `file` that has no room for its length in `next`.
    pub fn intact_until(&self, next: &Inventory, file: usize, offset: u64) -> Result<u64> {
        let extents = extents_of(next, file)?;
        let is_outgrown = |(range, copy): &(&Range<u64>, &FileCopy)| {
            starting_at(&extents, range.start)
                .is_none_or(|new| new.end - new.start > copy.capacity())
        };
        let copies = self.copies_of(file).filter(|(range, _)| !range.is_empty());
        Ok(copies.filter(is_outgrown).map(|(range, _)| range.start).fold(offset, u64::min))
    }

    /// A mapping for file `number` once it is `len` long, if it has one and that will not do.
    pub fn make_room(
        &self,
        number: usize,
        file: &Arc<OpenFile>,
        len: u64,
        permit: Option<MapPermit>,
    ) -> Result<Option<MemoryMut>> {
        let permit = permit.filter(|_| self.mapping(number).is_some_and(|it| it.capacity() < len));
        permit
            .map(|permit| permit.map_mut_with_room(file, len).while_trying("map the file"))
            .transpose()
    }

    pub fn unmap(&mut self, file: usize) {
        self.loaded.remove(&RegionKey::Mapped { file });
    }

    /// Follows a change to `file`, which `store` now describes, and which may be a new one. Copies
    /// that start before `intact_until` are kept. A mapping is, unless a new one is given.
    pub fn follow(
        &mut self,
        store: &Store,
        file: usize,
        intact_until: u64,
        mapping: Option<MemoryMut>,
    ) -> Result<()> {
        let (source, extents) = (&store.parts[file].buffer, extents_of(&store.inventory, file)?);
        let is_ours = |key: &RegionKey, _: &mut Region| matches!(key, RegionKey::Copied { file: its, .. } if *its == file);
        for (key, region) in self.loaded.extract_if(is_ours).collect::<Vec<_>>() {
            if let (RegionKey::Copied { range, .. }, Region::Copy(mut copy)) = (key, region)
                && !range.is_empty()
                && range.start < intact_until
                && let Some(range) = starting_at(&extents, range.start).cloned()
            {
                copy.resize(source.clone(), (range.end - range.start) as usize);
                self.loaded.insert(RegionKey::Copied { file, range }, Region::Copy(copy));
            }
        }
        self.loaded
            .extend(mapping.map(|memory| (RegionKey::Mapped { file }, Region::Memory(memory))));
        self.extents.resize(store.parts.len(), None);
        self.extents[file] = match self.loaded.get_mut(&RegionKey::Mapped { file }) {
            Some(Region::Memory(memory)) => {
                memory.resize(source.reader()?.len());
                None
            }
            _ => Some(extents),
        };
        Ok(())
    }

    fn copies_of(&self, file: usize) -> impl Iterator<Item = (&Range<u64>, &FileCopy)> {
        self.loaded.iter().filter_map(move |entry| match entry {
            (RegionKey::Copied { file: its, range }, Region::Copy(copy)) if *its == file => {
                Some((range, copy))
            }
            _ => None,
        })
    }

    /// Frees the copies, which the files now match.
    pub fn drop_copies(&mut self) {
        self.loaded.retain(|key, _| matches!(key, RegionKey::Mapped { .. }));
    }
}

/// The address space that a copy sets aside, so that pointers into it outlast its growth.
fn room_to_grow(store: &Store) -> u64 {
    const FOR_ONE: u64 = 64 << 30;
    const FOR_ALL: u64 = 1 << 40;
    FOR_ONE.min(FOR_ALL / store.len() as u64)
}

/// The bytes of a file's entries, with overlaps merged, in order.
fn extents_of(inventory: &Inventory, file: usize) -> Result<Vec<Range<u64>>> {
    let entries = (0..inventory.catalog.len()).filter(|&i| inventory.catalog.file(i) == file);
    let mut extents = entries.map(|i| Ok(inventory.layout(i)?.span())).collect::<Result<_>>()?;
    merge_overlaps(&mut extents);
    Ok(extents)
}

fn starting_at(extents: &[Range<u64>], start: u64) -> Option<&Range<u64>> {
    extents.binary_search_by_key(&start, |extent| extent.start).ok().map(|at| &extents[at])
}

fn merge_overlaps(ranges: &mut Vec<Range<u64>>) {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, merged| {
        let overlaps = next.start < merged.end;
        if overlaps {
            merged.end = merged.end.max(next.end);
        }
        overlaps
    });
}
