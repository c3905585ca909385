//! The writable memory behind a `StoreMut`: a mapping for each file, or copies of what is touched.

use std::collections::HashMap;
use std::ops::Range;

use super::Store;
use super::decode::Recipe;
use crate::error::Result;
use crate::storage::{Buffer, BytesMut, DiskFile, FileCopy, MemoryMut, RawMemory};
use crate::tensor::CopyReason;

/// Names a stretch of writable memory. Entries that share bytes are in the same one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Mapped { file: usize },
    Copied { file: usize, range: Range<u64> },
    Decoded(Recipe),
}

impl Key {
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
    pub loaded: HashMap<Key, Region>,
    /// For each unmapped file, its entries' bytes with overlaps merged, in order.
    extents: Vec<Option<Vec<Range<u64>>>>,
    has_other_writers: bool,
}

impl Regions {
    /// `mappings` has a place for each of the store's files.
    pub fn new(
        store: &Store,
        mappings: Vec<Option<MemoryMut>>,
        has_other_writers: bool,
    ) -> Result<Self> {
        let mut extents: Vec<_> = mappings.iter().map(|map| map.is_none().then(Vec::new)).collect();
        for index in 0..store.len() {
            if let Some(extents) = &mut extents[store.catalog().file(index)]
                && Recipe::of(store.catalog(), index).is_none()
            {
                extents.push(store.inventory.layout(index)?.span());
            }
        }
        extents.iter_mut().flatten().for_each(merge_overlaps);
        let mapped = mappings
            .into_iter()
            .enumerate()
            .filter_map(|(file, memory)| Some((Key::Mapped { file }, Region::Memory(memory?))));
        Ok(Self { loaded: mapped.collect(), extents, has_other_writers })
    }

    /// The region that holds `span` of an entry.
    pub fn key(&self, store: &Store, index: usize, span: Range<u64>) -> Key {
        let file = store.catalog().file(index);
        match (Recipe::of(store.catalog(), index), &self.extents[file]) {
            (Some(recipe), _) => Key::Decoded(recipe),
            (None, None) => Key::Mapped { file },
            (None, Some(_)) if span.is_empty() => Key::Copied { file, range: span },
            (None, Some(extents)) => {
                let holder = extents.partition_point(|extent| extent.end <= span.start);
                Key::Copied { file, range: extents[holder].clone() }
            }
        }
    }

    /// Makes the region, unless that has been done. Only one that must be decoded is read now.
    pub fn load(&mut self, store: &Store, index: usize, key: &Key) -> Result<&mut Region> {
        if !self.loaded.contains_key(key) {
            let source = &store.parts[store.catalog().file(index)].buffer;
            let region = match key {
                Key::Mapped { .. } => unreachable!("mappings are made at opening, and kept"),
                Key::Copied { range, .. } => Region::Copy(FileCopy::new(
                    source.clone(),
                    range.clone(),
                    0,
                    self.has_other_writers,
                )?),
                Key::Decoded(recipe) => Region::Memory(recipe.decode(source)?),
            };
            self.loaded.insert(key.clone(), region);
        }
        Ok(self.loaded.get_mut(key).expect("it was just loaded"))
    }

    pub fn mapping(&self, file: usize) -> Option<&MemoryMut> {
        match self.loaded.get(&Key::Mapped { file })? {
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
    pub fn write_back_in(&self, key: &Key, bytes: Range<u64>, files: &[DiskFile]) -> Result<()> {
        match (key, self.loaded.get(key)) {
            (Key::Copied { file, .. }, Some(Region::Copy(copy))) => {
                copy.write_back(bytes, |offset, changed| files[*file].write_at(offset, changed))
            }
            _ => Ok(()),
        }
    }

    /// Frees the copies, which the files now match.
    pub fn drop_copies(&mut self) {
        self.loaded.retain(|key, _| matches!(key, Key::Mapped { .. }));
    }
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
