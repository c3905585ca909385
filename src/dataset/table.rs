//! Row groups joined end to end: each column as a tiled tensor, and the items of each row in it.

use std::ops::Range;
use std::sync::Arc;

use crc32fast::Hasher;

use super::lazy::LazyTensor;
use super::remote::Recent;
use super::schema::{Column, Item, Schema};
use super::source::{ColumnChunk, RowSource};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail, error};
use crate::storage::remote::Wanted;
use crate::storage::{Buffer, Extent, Tiles, Tiling, zeroed_vec};
use crate::tensor::Tensor;

/// What a dataset shows of its sources.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Selection {
    /// `None` for all of them.
    pub columns: Option<Vec<String>>,
    /// Over the one column that is then selected.
    pub windows: Option<Windows>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Windows {
    pub length: usize,
    pub stride: usize,
}

/// Where each row group starts among all the rows or items, and where the last one ends.
pub(super) struct Starts(Vec<usize>);

impl Starts {
    fn new(lengths: impl Iterator<Item = usize>) -> Result<Self> {
        let (mut starts, mut end) = (vec![0], 0isize);
        for length in lengths {
            end = end.checked_add_unsigned(length).ok_or_else(|| {
                error!(Unsupported, "the dataset has more rows or items than can be addressed")
            })?;
            starts.push(end as usize);
        }
        Ok(Self(starts))
    }

    pub fn total(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    /// The row group that has `place`, and the place within it.
    #[inline]
    pub fn locate(&self, place: usize) -> (usize, usize) {
        let group = self.0.partition_point(|&start| start <= place) - 1;
        (group, place - self.0[group])
    }

    /// Cuts `range` where row groups meet, and gives each piece with its group.
    pub fn pieces(&self, mut range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        std::iter::from_fn(move || {
            let (group, _) = (!range.is_empty()).then(|| self.locate(range.start))?;
            let end = self.of(group).end.min(range.end);
            Some((group, std::mem::replace(&mut range.start, end)..end))
        })
    }

    #[inline]
    fn of(&self, group: usize) -> Range<usize> {
        self.0[group]..self.0[group + 1]
    }
}

/// A tensor from each row group, or from some of them, joined along the first axis.
pub(super) struct Joined {
    pub parts: Arc<[Option<LazyTensor>]>,
    pub starts: Starts,
    tensor: Tensor,
}

impl Tiles for Arc<[Option<LazyTensor>]> {
    fn extent(&self, tile: usize) -> Result<Extent<'_>> {
        self[tile].as_ref().expect("an empty tile is never opened").extent()
    }
}

impl Joined {
    fn new(item: &Item, parts: Arc<[Option<LazyTensor>]>) -> Result<Self> {
        let lengths = parts.iter().map(|part| part.as_ref().map_or(0, LazyTensor::items));
        let starts = Starts::new(lengths.clone())?;
        let layout = item.layout(starts.total())?;
        let mut tensor = match &parts[..] {
            [Some(LazyTensor::Ready(only))] => Tensor::clone(only),
            _ => Tensor::tiled(
                item.dtype,
                layout.shape(),
                Tiling::rows(item.bytes(), lengths),
                parts.clone(),
            )?,
        };
        // To us, seconds and milliseconds are both eight opaque bytes.
        let mut described = parts.iter().flatten().filter_map(LazyTensor::numpy_descr);
        if let Some(first) = described.next() {
            if let Some(other) = described.find(|&other| other != first) {
                let (first, other) = (Quoted(first), Quoted(other));
                bail!(
                    DTypeMismatch,
                    "its NumPy type is {first} in one dataset, but {other} in another"
                );
            }
            tensor = tensor.with_numpy_descr(first);
        }
        Ok(Self { parts, starts, tensor })
    }

    /// So many items from a place in a row group, or none if that group has no such tensor.
    #[inline]
    pub fn range(&self, (group, place): (usize, usize), count: usize) -> Range<usize> {
        let all = self.starts.of(group);
        if all.is_empty() { all } else { all.start + place..all.start + place + count }
    }

    pub fn byte_len(&self) -> usize {
        self.tensor.byte_len()
    }

    /// Adds the remote bytes of these items.
    pub fn want(&self, items: impl Iterator<Item = Range<usize>>, to: &mut Wanted) -> Result<()> {
        let Extent { buffer, start, .. } = self.tensor.extent()?;
        let item_bytes = (self.byte_len() / self.starts.total().max(1)) as u64;
        let byte = |item: usize| start + item as u64 * item_bytes;
        items.for_each(|items| to.add(&buffer, byte(items.start)..byte(items.end)));
        Ok(())
    }

    /// All the items. If they are in one local file, this opens it.
    pub fn whole(&self) -> Result<Tensor> {
        if let [Some(only)] = &self.parts[..] {
            (!only.is_remote_file()).then(|| only.extent()).transpose()?;
        }
        self.tensor.slice(0, ..)
    }

    /// The checksum of [`whole`](Self::whole), if every part records its own.
    pub fn crc32(&self) -> Option<u32> {
        let item_bytes = self.tensor.byte_len() / self.starts.total().max(1);
        let mut whole = Hasher::new();
        for part in self.parts.iter().flatten() {
            whole.combine(&Hasher::new_with_initial_len(
                part.crc32()?,
                (part.items() * item_bytes) as u64,
            ));
        }
        Some(whole.finalize())
    }

    /// The ranges as one tensor: in place if they lie together in memory, and otherwise copied.
    pub fn alias_or_copy(&self, ranges: &[Range<usize>]) -> Result<Tensor> {
        if let (Some(first), Some(last)) = (ranges.first(), ranges.last())
            && ranges.is_sorted_by(|a, b| a.end == b.start)
            && let items = self.tensor.slice(0, first.start..last.end)?
            // Any other would be copied later, and would need its file until then.
            && let Buffer::Memory(_) | Buffer::Deferred(_) = items.buffer()
        {
            return Ok(items);
        }
        self.tensor.gather_ranges(ranges)
    }

    /// Takes the items' pages out of this process.
    pub fn release(&self, items: Range<usize>) {
        // A fault also maps the pages around it, some of which had been released before.
        const FAULT_AROUND_BYTES: usize = 2 << 20;
        let item_bytes = self.tensor.byte_len() / self.starts.total().max(1);
        let start = items.start.saturating_sub(FAULT_AROUND_BYTES.div_ceil(item_bytes.max(1)));
        let _only_a_hint = self.tensor.slice(0, start..items.end).and_then(|all| all.release());
    }
}

/// One column, over all row groups. [`ColumnChunk`] says what its tensors hold.
pub(super) struct JoinedColumn {
    pub values: Joined,
    pub offsets: Option<Joined>,
    megatron: [Option<Joined>; 2],
}

impl JoinedColumn {
    fn new(column: &Column, chunks: &[&ColumnChunk]) -> Result<Self> {
        let index = |dtype, pick: fn(&ColumnChunk) -> Option<&LazyTensor>| {
            let parts = chunks.iter().map(|chunk| pick(chunk).cloned());
            let is_used = chunks.iter().any(|chunk| pick(chunk).is_some());
            is_used.then(|| Joined::new(&Item::number(dtype), parts.collect())).transpose()
        };
        let values = chunks.iter().map(|chunk| Some(chunk.values.clone()));
        Ok(Self {
            values: Joined::new(&Item::of(column), values.collect())?,
            offsets: index(DType::I64, |chunk| chunk.offsets.as_ref())?,
            megatron: [
                index(DType::I64, |chunk| Some(&chunk.megatron.as_ref()?[0]))?,
                index(DType::I32, |chunk| Some(&chunk.megatron.as_ref()?[1]))?,
            ],
        })
    }

    /// The values, and then the [`indexes`](Self::indexes).
    pub fn tensors(&self) -> impl Iterator<Item = &Joined> {
        [&self.values].into_iter().chain(self.indexes().map(|(index, _)| index))
    }

    /// The tensors that say where rows lie, each with how many of its numbers a row needs.
    pub fn indexes(&self) -> impl Iterator<Item = (&Joined, usize)> {
        let megatron = self.megatron.iter().flatten().map(|index| (index, 1));
        self.offsets.iter().map(|offsets| (offsets, 2)).chain(megatron)
    }
}

pub(super) struct Table {
    pub schema: Schema,
    pub len: usize,
    pub columns: Vec<JoinedColumn>,
    pub row_starts: Starts,
    pub windows: Option<Windows>,
    /// Present if any of the rows are remote.
    pub recent: Option<Recent>,
}

impl Table {
    /// There is at least one source, and each has the selected columns of the first.
    pub fn new(sources: &[RowSource], selection: &Selection) -> Result<Self> {
        let first = &sources[0].schema;
        let mut schema = match &selection.columns {
            Some(names) => {
                let columns = names.iter().map(|name| first.column(name).cloned());
                Schema::new(columns.collect::<Result<Vec<_>>>()?)?
            }
            None => first.clone(),
        };
        let groups = || {
            let all = sources.iter().flat_map(|s| s.groups.iter().map(move |group| (s, group)));
            all.filter(|(_, group)| group.rows > 0)
        };
        let join = |column: &Column| {
            let chunks = groups().map(|(source, group)| {
                let position = source.schema.position(column.name())?;
                if source.schema.columns()[position] != *column {
                    bail!(ShapeMismatch, "the column is not {column} in every joined dataset");
                }
                Ok(&group.columns[position])
            });
            let joined = JoinedColumn::new(column, &chunks.collect::<Result<Vec<_>>>()?);
            joined.map_err(|error| error.in_tensor(column.name()))
        };
        let columns: Vec<JoinedColumn> =
            schema.columns().iter().map(join).collect::<Result<_>>()?;
        let row_starts = Starts::new(groups().map(|(_, group)| group.rows))?;

        let mut len = row_starts.total();
        if let Some(Windows { length, stride }) = selection.windows {
            let ([column], 1.., 1..) = (schema.columns(), length, stride) else {
                bail!(InvalidInput, "windows need one column, and a length and a stride above 0");
            };
            let (item, items) = (Item::of(column), columns[0].values.starts.total());
            len = items.checked_sub(length).map_or(0, |last| last / stride + 1);
            schema =
                Schema::new([Column::fixed(column.name(), item.dtype, &item.stacked(length))])?;
        }
        let recent = sources.iter().any(|source| source.is_remote).then(Recent::default);
        Ok(Self { schema, len, columns, row_starts, windows: selection.windows, recent })
    }

    pub fn is_remote(&self) -> bool {
        self.recent.is_some()
    }

    pub fn check_rows(&self, rows: &[usize]) -> Result<()> {
        match rows.iter().find(|&&row| row >= self.len) {
            Some(row) => {
                bail!(OutOfBounds, "row {row} is outside the dataset, of length {}", self.len)
            }
            None => Ok(()),
        }
    }

    /// Whether each row of a column is one item of its values.
    pub fn is_direct(&self, column: usize) -> bool {
        self.windows.is_none() && !self.schema.columns()[column].is_ragged()
    }

    /// The items of each of these rows, among the column's values.
    pub fn items(&self, column: usize, rows: &[usize]) -> Result<Vec<Range<usize>>> {
        if !self.schema.columns()[column].is_ragged() {
            return Ok(rows.iter().map(|&row| self.fixed_items(row)).collect());
        }
        let JoinedColumn { values, offsets, megatron: [starts, lengths] } = &self.columns[column];
        let places: Vec<_> = rows.iter().map(|&row| self.row_starts.locate(row)).collect();
        let numbers = |index: &Option<Joined>, width: usize| -> Result<_> {
            let Some(index) = index else { return Ok(Vec::new().into_iter()) };
            let range = |at: usize| index.range(places[at], width);
            let mut numbers = zeroed_vec::<i64>((0..rows.len()).map(|at| range(at).len()).sum())?;
            let out = bytemuck::cast_slice_mut(&mut numbers);
            index.tensor.gather_ranges_into(rows.len(), range, DType::I64, out)?;
            Ok(numbers.into_iter())
        };
        let mut offset_pairs = numbers(offsets, 2)?;
        let mut megatron_pairs = numbers(starts, 1)?.zip(numbers(lengths, 1)?);

        let token_bytes = values.tensor.dtype().block_bytes() as i64;
        let mut ranges = Vec::with_capacity(rows.len());
        for (row, &(group, _)) in rows.iter().zip(&places) {
            let offsets = offsets.as_ref().and_then(|offsets| offsets.parts[group].as_ref());
            let pair = match offsets {
                Some(_) => offset_pairs.next().zip(offset_pairs.next()),
                None => megatron_pairs.next(),
            };
            let (mut start, mut end) = pair.expect("two numbers were read for each row");
            if offsets.is_none() {
                if start % token_bytes != 0 {
                    bail!(Malformed, "the index starts row {row} inside a token");
                }
                start /= token_bytes;
                end = end.saturating_add(start);
            }
            let all = values.starts.of(group);
            if start < 0 || start > end || end > all.len() as i64 {
                let count = all.len();
                let error = error!(
                    Malformed,
                    "the offsets are damaged: they put row {row} at items {start}..{end} of {count}"
                );
                return Err(error.in_file(offsets.and_then(LazyTensor::path).as_deref()));
            }
            ranges.push(all.start + start as usize..all.start + end as usize);
        }
        Ok(ranges)
    }

    /// The items of a window, or of a row of a fixed column.
    pub fn fixed_items(&self, row: usize) -> Range<usize> {
        let Windows { length, stride } = self.windows.unwrap_or(Windows { length: 1, stride: 1 });
        row * stride..row * stride + length
    }

    /// Fills `out` with the rows, end to end, as `dtype`. Errors measure it in `unit_bytes`.
    pub fn gather_into(
        &self,
        column: usize,
        rows: &[usize],
        dtype: DType,
        (out, unit_bytes): (&mut [u8], Option<usize>),
    ) -> Result<()> {
        let values = &self.columns[column].values.tensor;
        let item_bytes = values.row_bytes_as(dtype)?;
        let ranges = (!self.is_direct(column)).then(|| self.items(column, rows)).transpose()?;
        let total = |ranges: &Vec<_>| ranges.iter().map(Range::len).fold(0, usize::saturating_add);
        let wanted = ranges.as_ref().map_or(rows.len(), total).saturating_mul(item_bytes);
        if wanted != out.len() {
            let (size, unit) = unit_bytes.map_or((1, "bytes"), |size| (size, "elements"));
            let (wanted, given) = (wanted / size, out.len() / size);
            bail!(ShapeMismatch, "the buffer must hold {wanted} {unit}, but it holds {given}");
        }
        match ranges {
            Some(ranges) => {
                values.gather_ranges_into(rows.len(), |at| ranges[at].clone(), dtype, out)
            }
            None => values.gather_bytes_into(rows, dtype, out),
        }
    }

    /// Copies the rows into a tensor, which for a ragged column comes with offsets.
    pub fn gather(&self, column: usize, rows: &[usize]) -> Result<(Tensor, Option<Vec<usize>>)> {
        let values = &self.columns[column].values.tensor;
        if self.is_direct(column) {
            return Ok((values.gather(rows)?, None));
        }
        let ranges = self.items(column, rows)?;
        self.as_rows(column, values.gather_ranges(&ranges)?, &ranges)
    }

    /// Gives the items of some rows the form that a batch has.
    pub fn as_rows(
        &self,
        column: usize,
        items: Tensor,
        rows: &[Range<usize>],
    ) -> Result<(Tensor, Option<Vec<usize>>)> {
        let column = &self.schema.columns()[column];
        if !column.is_ragged() {
            return Ok((items.reshape(&Item::of(column).stacked(rows.len()))?, None));
        }
        Ok((items, Some(Starts::new(rows.iter().map(Range::len))?.0)))
    }

    /// Starts reading where the rows lie, so that [`prefetch`](Self::prefetch) need not wait for it.
    pub fn prefetch_indexes(&self, rows: &[usize]) -> Result<()> {
        let indexes = self.columns.iter().flat_map(JoinedColumn::indexes);
        indexes.filter(|_| self.windows.is_none()).try_for_each(|(index, width)| {
            let range = |at: usize| index.range(self.row_starts.locate(rows[at]), width);
            index.tensor.prefetch_ranges(rows.len(), range)
        })
    }

    pub fn prefetch(&self, column: usize, rows: &[usize]) -> Result<()> {
        let values = &self.columns[column].values.tensor;
        if !self.schema.columns()[column].is_ragged() {
            return values.prefetch_ranges(rows.len(), |at| self.fixed_items(rows[at]));
        }
        let ranges = self.items(column, rows)?;
        values.prefetch_ranges(rows.len(), |at| ranges[at].clone())
    }

    /// Runs `work` for each column, and names that column in its errors.
    pub fn map_columns<T>(&self, mut work: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
        let columns = self.schema.columns().iter().enumerate();
        columns.map(|(at, column)| work(at).map_err(|e| e.in_tensor(column.name()))).collect()
    }
}
