//! A dataset seen as a store of whole columns.

use std::ops::Range;
use std::sync::Arc;

use super::Dataset;
use super::manifest::OFFSET_BYTES;
use super::source::SourceKind;
use super::table::Table;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::format::{Format, KIND_PREFIX};
use crate::limits::Limits;
use crate::store::{Fallback, Store, StoreBuilder};
use crate::tensor::{Compute, Tensor};

impl Dataset {
    /// The rows as a store with a tensor for each column. A ragged column `x` gives all its items
    /// as `x`, and as `x.offsets` the `i64` item at which each row starts and the last one ends.
    ///
    /// Reads no rows. In a mapped dataset, a column or a slice of one that lies within one part
    /// aliases its file. One that spans parts is pieced together as it is read, so views copy it.
    pub fn to_store(&self) -> Result<Store> {
        let table = &self.table;
        if table.windows.is_some() {
            bail!(Unsupported, "windows cannot be a store; the dataset that they are cut from can");
        }
        let unmapped = match self.sources[0].kind {
            SourceKind::Folder { permit: Some(_), .. } => Fallback::Unmappable,
            _ => Fallback::Requested,
        };
        let mut store = StoreBuilder::new(Format::Dataset, &Limits::default(), unmapped);
        store.catalog.metadata.insert("dataset.rows", table.len as u64);
        table.map_columns(|position| {
            let (column, joined) = (&table.schema.columns()[position], &table.columns[position]);
            store.push(column.name(), &joined.values.whole()?, joined.values.crc32())?;
            if column.is_ragged() {
                let (offsets, crc32) = match &joined.offsets {
                    Some(only) if only.parts.len() == 1 => (only.whole()?, only.crc32()),
                    _ => {
                        let offsets = JoinedOffsets { table: table.clone(), column: position };
                        (Tensor::computed(DType::I64, &[table.len + 1], 1, offsets)?, None)
                    }
                };
                store.push(&column.offsets_name(), &offsets, crc32)?;
                let key = format!("{KIND_PREFIX}{}", column.name());
                store.catalog.metadata.insert(key, column.kind().name());
            }
            Ok(())
        })?;
        for (name, why) in self.unreadable().filter(|_| self.has_arrow()) {
            store.catalog.push_unreadable(name, &why)?;
        }
        let manifests = self.sources.iter().flat_map(|source| {
            source.origin.iter().chain(source.groups.iter().flat_map(|group| &group.manifest))
        });
        Ok(store.finish(self.sources[0].origin.clone(), manifests.cloned()))
    }
}

/// A ragged column's offsets, counted over all row groups.
struct JoinedOffsets {
    table: Arc<Table>,
    column: usize,
}

impl Compute for JoinedOffsets {
    fn compute(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let rows: Vec<usize> = (elements.start..elements.end.min(self.table.len)).collect();
        let items = self.table.items(self.column, &rows)?;
        if let Some(before) = items.windows(2).position(|pair| pair[0].end != pair[1].start) {
            bail!(
                Malformed,
                "row {} does not start where the one before it ends",
                rows[before + 1]
            );
        }
        let total = self.table.columns[self.column].values.starts.total();
        let starts = items.iter().map(|items| items.start).chain([total]);
        for (start, out) in starts.zip(out.chunks_exact_mut(OFFSET_BYTES)) {
            out.copy_from_slice(&(start as i64).to_ne_bytes());
        }
        Ok(())
    }
}
