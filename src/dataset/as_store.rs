//! A dataset seen as a store of whole columns.

use std::sync::Arc;

use crc32fast::Hasher;

use super::Dataset;
use super::array::Array;
use super::lane::{Lane, Span};
use super::manifest::OFFSET_BYTES;
use super::schema::Item;
use super::source::KIND_PREFIX;
use super::table::Table;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::format::{Catalog, Checksum, Entry, Format, Input};
use crate::limits::Limits;
use crate::storage::{Blob, Buffer};
use crate::store::{Fallback, Inventory, Part, Store};

impl Dataset {
    /// The rows as a store with a tensor for each column. A ragged column `x` gives all its items
    /// as `x`, and as `x.offsets` the `i64` item at which each row starts and the last one ends.
    ///
    /// Reads no rows. The tensors of a single mapped folder alias its files. Those that span parts
    /// are pieced together as they are read, so their views are copies.
    pub fn to_store(&self) -> Result<Store> {
        let table = &self.table;
        if table.windows.is_some() {
            bail!(Unsupported, "windows cannot be a store; the dataset that they are cut from can");
        }
        let mut store = Builder { catalog: empty_catalog(&&[][..]), parts: Vec::new() };
        store.catalog.metadata.insert("dataset.rows", table.len as u64);
        table.map_columns(|position| {
            let (column, lanes) = (&table.schema.columns()[position], &table.columns[position]);
            let joined = Values { table: table.clone(), column: position };
            let (values, items) = (&lanes.values, lanes.item_starts.total());
            store.add(
                column.name(),
                &values.item,
                items,
                only(values),
                combined_crc32(values),
                joined,
            )?;
            if column.is_ragged() {
                let only = lanes.offsets.as_ref().and_then(only);
                let joined = Offsets { table: table.clone(), column: position };
                let (name, item) = (column.offsets_name(), Item::number(DType::I64));
                store.add(
                    &name,
                    &item,
                    table.len + 1,
                    only,
                    only.and_then(Array::crc32),
                    joined,
                )?;
                let key = format!("{KIND_PREFIX}{}", column.name());
                store.catalog.metadata.insert(key, column.kind().name());
            }
            Ok(())
        })?;

        // Every tensor is credited to the first manifest. The others let the store tell it is stale.
        let mut origins = vec![self.sources[0].origin.clone(); store.parts.len()];
        for source in self.sources.iter() {
            origins.push(source.origin.clone());
            origins.extend(source.segments.iter().map(|segment| segment.manifest.clone()));
        }
        Ok(Store::new(Inventory::new(store.catalog, origins), store.parts, false))
    }
}

struct Builder {
    catalog: Catalog,
    parts: Vec<Part>,
}

impl Builder {
    /// Adds a tensor that lies in the file of `only` if it has one, and otherwise in `joined`.
    fn add(
        &mut self,
        name: &str,
        item: &Item,
        items: usize,
        only: Option<&Array>,
        crc32: Option<u32>,
        joined: impl Blob + 'static,
    ) -> Result<()> {
        let len = item.layout(items)?.byte_len() as u64;
        let open = only.map(Array::open).transpose()?;
        let (part, start) = match open.as_ref().and_then(|open| open.file.as_ref()) {
            Some((Part { buffer, fallback }, start)) => {
                (Part { buffer: buffer.clone(), fallback: *fallback }, *start)
            }
            None => {
                let fallback = (len > 0).then_some(Fallback::Joined);
                (Part { buffer: Buffer::Assembled(Arc::new(joined)), fallback }, 0)
            }
        };
        let mut own = empty_catalog(part.buffer.reader()?);
        let (dtype, shape, stored) = (item.dtype, &item.stacked(items), start..start + len);
        let index = own.push(Entry { name, dtype, shape, stored, placement: None })?;
        if let Some(crc32) = crc32 {
            own.set_checksum(index, Checksum { crc32, flag_offset: None })?;
        }
        self.catalog.adopt(&own, index, self.parts.len())?;
        self.parts.push(part);
        Ok(())
    }
}

fn empty_catalog(source: &dyn Blob) -> Catalog {
    Catalog::new(Format::Dataset, &Input { source, file_name: None, limits: &Limits::default() })
}

fn only(lane: &Lane) -> Option<&Array> {
    if let [only] = &lane.arrays[..] { only.as_ref() } else { None }
}

fn combined_crc32(lane: &Lane) -> Option<u32> {
    let mut whole = Hasher::new();
    for array in lane.arrays.iter().flatten() {
        let len = array.items() as u64 * lane.item.bytes() as u64;
        whole.combine(&Hasher::new_with_initial_len(array.crc32()?, len));
    }
    Some(whole.finalize())
}

/// The bytes of a column's items, over all segments.
struct Values {
    table: Arc<Table>,
    column: usize,
}

impl Blob for Values {
    fn len(&self) -> u64 {
        let lanes = &self.table.columns[self.column];
        lanes.item_starts.total() as u64 * lanes.values.item.bytes() as u64
    }

    fn read_within(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let lanes = &self.table.columns[self.column];
        let (offset, item_bytes) = (offset as usize, lanes.values.item.bytes());
        let mut skip = offset % item_bytes;
        let covering = offset / item_bytes..(offset + out.len()).div_ceil(item_bytes);
        for Span { segment, items } in lanes.item_starts.split(covering) {
            let len = out.len().min(items.len() * item_bytes - skip);
            let out = out.split_off_mut(..len).expect("the length is within the output");
            let open =
                lanes.values.arrays[segment].as_ref().expect("values are always there").open()?;
            match &open.file {
                Some((part, start)) => {
                    let within = (items.start * item_bytes + skip) as u64;
                    part.buffer.reader()?.read_at(start + within, out)?;
                }
                None => {
                    out.copy_from_slice(&open.tensor.slice(0, items)?.view_bytes()?[skip..][..len])
                }
            }
            skip = 0;
        }
        Ok(())
    }
}

/// The bytes of a ragged column's offsets, counted over all segments.
struct Offsets {
    table: Arc<Table>,
    column: usize,
}

impl Blob for Offsets {
    fn len(&self) -> u64 {
        (self.table.len as u64 + 1) * OFFSET_BYTES as u64
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (table, offset) = (&self.table, offset as usize);
        let starts = &table.columns[self.column].item_starts;
        let (first, end) = (offset / OFFSET_BYTES, (offset + out.len()).div_ceil(OFFSET_BYTES));
        let rows: Vec<usize> = (first..end.min(table.len)).collect();
        let (mut bytes, mut last_end) = (Vec::with_capacity(out.len() + 2 * OFFSET_BYTES), None);
        for (row, Span { segment, items }) in rows.iter().zip(table.spans(self.column, &rows)?) {
            let start = starts.of(segment) + items.start;
            if last_end.replace(start + items.len()).is_some_and(|last_end| last_end != start) {
                bail!(Malformed, "row {row} does not start where the one before it ends");
            }
            bytes.extend((start as u64).to_le_bytes());
        }
        bytes.extend((starts.total() as u64).to_le_bytes());
        out.copy_from_slice(&bytes[offset % OFFSET_BYTES..][..out.len()]);
        Ok(())
    }
}
