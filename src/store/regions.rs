//! The writable memory behind a `StoreMut`: a mapping for each file, or copies of what is touched.

use std::collections::HashMap;
use std::ops::Range;

use super::Store;
use super::decode::Recipe;
use crate::error::Result;
use crate::storage::{DiskFile, MemoryMut};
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

pub(super) struct Region {
    pub memory: MemoryMut,
    /// Whether it may differ from what the file durably holds.
    pub dirty: bool,
}

pub(super) struct Regions {
    pub loaded: HashMap<Key, Region>,
    /// For each unmapped file, its entries' bytes with overlaps merged, in order.
    extents: Vec<Option<Vec<Range<u64>>>>,
}

impl Regions {
    /// `mappings` has a place for each of the store's files.
    pub fn new(store: &Store, mappings: Vec<Option<MemoryMut>>) -> Result<Self> {
        let mut extents: Vec<_> = mappings.iter().map(|map| map.is_none().then(Vec::new)).collect();
        for index in 0..store.len() {
            if let Some(extents) = &mut extents[store.catalog().file(index)]
                && Recipe::of(store.catalog(), index).is_none()
            {
                extents.push(store.inventory.layout(index)?.span());
            }
        }
        extents.iter_mut().flatten().for_each(merge_overlaps);
        let mapped = mappings.into_iter().enumerate().filter_map(|(file, memory)| {
            Some((Key::Mapped { file }, Region { memory: memory?, dirty: false }))
        });
        Ok(Self { loaded: mapped.collect(), extents })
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

    /// Reads the region in, unless that has been done.
    pub fn load(&mut self, store: &Store, index: usize, key: &Key) -> Result<&mut Region> {
        if !self.loaded.contains_key(key) {
            let source = &store.parts[store.catalog().file(index)].buffer;
            let memory = match key {
                Key::Mapped { .. } => unreachable!("mappings are made at opening, and kept"),
                Key::Copied { range, .. } => MemoryMut::copied(source.reader()?, range.clone())?,
                Key::Decoded(recipe) => recipe.decode(source)?,
            };
            self.loaded.insert(key.clone(), Region { memory, dirty: false });
        }
        Ok(self.loaded.get_mut(key).expect("it was just loaded"))
    }

    /// Writes changed copies to their files, going on past a failure so as to lose the least.
    pub fn write_back(&self, files: &[DiskFile]) -> Result<()> {
        let written = self.loaded.iter().map(|(key, region)| match key {
            Key::Copied { file, range } if region.dirty => region
                .memory
                .for_each_chunk(|at, bytes| files[*file].write_at(range.start + at, bytes)),
            _ => Ok(()),
        });
        written.fold(Ok(()), Result::and)
    }

    /// Syncs each file that has a changed region, once they have been written back.
    pub fn sync(&self, files: &[DiskFile]) -> Result<()> {
        let mut changed = vec![false; files.len()];
        for (key, region) in &self.loaded {
            if let Key::Mapped { file } | Key::Copied { file, .. } = key {
                changed[*file] |= region.dirty;
            }
        }
        files.iter().enumerate().filter(|&(file, _)| changed[file]).try_for_each(|(file, disk)| {
            let mapped = self.loaded.get(&Key::Mapped { file });
            disk.sync_after(|| mapped.map_or(Ok(()), |region| region.memory.flush()))
        })
    }

    /// Frees the copies, which the files now match.
    pub fn mark_clean(&mut self) {
        self.loaded.retain(|key, region| {
            region.dirty = false;
            matches!(key, Key::Mapped { .. })
        });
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
