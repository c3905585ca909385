//! Segments joined end to end: from row numbers to the runs of items that they stand for.

use std::ops::Range;

use super::array::Array;
use super::lane::{Lane, Span, total_items};
use super::schema::{Column, Item, Schema};
use super::source::{Source, Stored};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail, error};
use crate::storage::zeroed_vec;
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

/// Where each segment starts among all the rows or items, and where the last one ends.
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

    pub fn of(&self, segment: usize) -> usize {
        self.0[segment]
    }

    pub fn total(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    /// `count` places from `first`, in the segment that has it.
    #[inline]
    fn span(&self, first: usize, count: usize) -> Span {
        let segment = self.0.partition_point(|&start| start <= first) - 1;
        let start = first - self.0[segment];
        Span { segment, items: start..start + count }
    }

    /// Cuts `range` where it passes from one segment to the next.
    pub fn split(&self, mut range: Range<usize>) -> impl Iterator<Item = Span> {
        std::iter::from_fn(move || {
            let Span { segment, items } = (!range.is_empty()).then(|| self.span(range.start, 0))?;
            let count = range.end.min(self.0[segment + 1]) - range.start;
            range.start += count;
            Some(Span { segment, items: items.start..items.start + count })
        })
    }
}

/// One column, over all segments. See [`Stored`] for the lanes.
pub(super) struct Lanes {
    pub values: Lane,
    pub item_starts: Starts,
    pub offsets: Option<Lane>,
    megatron: Option<(Lane, Lane)>,
}

impl Lanes {
    fn new(column: &Column, stored: &[&Stored]) -> Result<Self> {
        // To us, seconds and milliseconds are both eight opaque bytes.
        let mut described = stored.iter().filter_map(|stored| stored.values.numpy_descr());
        if let Some(first) = described.next()
            && let Some(other) = described.find(|&other| other != first)
        {
            let (first, other) = (Quoted(first), Quoted(other));
            bail!(
                DTypeMismatch,
                "its NumPy type is {first} in one dataset, but {other} in another"
            );
        }
        let lane = |item, pick: fn(&Stored) -> Option<&Array>| Lane {
            item,
            arrays: stored.iter().map(|stored| pick(stored).cloned()).collect(),
        };
        let numbers = |dtype, pick| {
            Some(lane(Item::number(dtype), pick)).filter(|l| l.arrays.iter().any(Option::is_some))
        };
        let starts = numbers(DType::I64, |stored| Some(&stored.megatron.as_ref()?[0]));
        Ok(Self {
            values: lane(Item::of(column), |stored| Some(&stored.values)),
            item_starts: Starts::new(stored.iter().map(|stored| stored.values.items()))?,
            offsets: numbers(DType::I64, |stored| stored.offsets.as_ref()),
            megatron: starts.zip(numbers(DType::I32, |stored| Some(&stored.megatron.as_ref()?[1]))),
        })
    }

    /// The lanes that say where rows lie, each with how many of its numbers a row needs.
    pub fn indexes(&self) -> impl Iterator<Item = (&Lane, usize)> {
        let megatron =
            self.megatron.iter().flat_map(|(starts, lengths)| [(starts, 1), (lengths, 1)]);
        self.offsets.iter().map(|offsets| (offsets, 2)).chain(megatron)
    }
}

pub(super) struct Table {
    pub schema: Schema,
    pub len: usize,
    pub columns: Vec<Lanes>,
    pub row_starts: Starts,
    pub windows: Option<Windows>,
}

impl Table {
    /// There is at least one source, and each has the selected columns of the first.
    pub fn new(sources: &[Source], selection: &Selection) -> Result<Self> {
        let first = &sources[0].schema;
        let mut schema = match &selection.columns {
            Some(names) => {
                let columns = names.iter().map(|name| first.column(name).cloned());
                Schema::new(columns.collect::<Result<Vec<_>>>()?)?
            }
            None => first.clone(),
        };
        let segments = || {
            let all =
                sources.iter().flat_map(|s| s.segments.iter().map(move |segment| (s, segment)));
            all.filter(|(_, segment)| segment.rows > 0)
        };
        let lanes = |column: &Column| {
            let stored = segments().map(|(source, segment)| {
                let position = source.schema.position(column.name())?;
                if source.schema.columns()[position] != *column {
                    bail!(ShapeMismatch, "the column is not {column} in every joined dataset");
                }
                Ok(&segment.columns[position])
            });
            let lanes = Lanes::new(column, &stored.collect::<Result<Vec<_>>>()?);
            lanes.map_err(|error| error.in_tensor(column.name()))
        };
        let columns: Vec<Lanes> = schema.columns().iter().map(lanes).collect::<Result<_>>()?;
        let row_starts = Starts::new(segments().map(|(_, segment)| segment.rows))?;

        let mut len = row_starts.total();
        if let Some(Windows { length, stride }) = selection.windows {
            let ([column], 1.., 1..) = (schema.columns(), length, stride) else {
                bail!(InvalidInput, "windows need one column, and a length and a stride above 0");
            };
            let Lanes { values: Lane { item, .. }, item_starts, .. } = &columns[0];
            len = item_starts.total().checked_sub(length).map_or(0, |last| last / stride + 1);
            schema =
                Schema::new([Column::fixed(column.name(), item.dtype, &item.stacked(length))])?;
        }
        Ok(Self { schema, len, columns, row_starts, windows: selection.windows })
    }

    pub fn check_rows(&self, rows: &[usize]) -> Result<()> {
        match rows.iter().find(|&&row| row >= self.len) {
            Some(row) => {
                bail!(OutOfBounds, "row {row} is outside the dataset, of length {}", self.len)
            }
            None => Ok(()),
        }
    }

    /// Whether each row of a column is one item of its lane.
    fn is_direct(&self, column: usize) -> bool {
        self.windows.is_none() && !self.schema.columns()[column].is_ragged()
    }

    /// The items of these rows: a span for each, or several for a window that crosses segments.
    pub fn spans(&self, column: usize, rows: &[usize]) -> Result<Vec<Span>> {
        let lanes = &self.columns[column];
        if let Some(Windows { length, stride }) = self.windows {
            let window =
                |&row: &usize| lanes.item_starts.split(row * stride..row * stride + length);
            return Ok(rows.iter().flat_map(window).collect());
        }
        let mut spans: Vec<Span> = rows.iter().map(|&row| self.row_starts.span(row, 1)).collect();
        if self.is_direct(column) {
            return Ok(spans);
        }

        let numbers = |lane: Option<&Lane>, width: usize| -> Result<Vec<i64>> {
            let Some(lane) = lane else { return Ok(Vec::new()) };
            let mut numbers = zeroed_vec(rows.len() * width)?;
            let span = |index: usize| {
                let Span { segment, ref items } = spans[index];
                Span { segment, items: items.start..items.start + width }
            };
            lane.copy_even(rows.len(), span, DType::I64, bytemuck::cast_slice_mut(&mut numbers))?;
            Ok(numbers)
        };
        let pairs = numbers(lanes.offsets.as_ref(), 2)?;
        let starts = numbers(lanes.megatron.as_ref().map(|(starts, _)| starts), 1)?;
        let lengths = numbers(lanes.megatron.as_ref().map(|(_, lengths)| lengths), 1)?;

        let item_bytes = lanes.values.item.bytes() as i64;
        for (index, Span { segment, items }) in spans.iter_mut().enumerate() {
            let offsets = lanes.offsets.as_ref().and_then(|lane| lane.arrays[*segment].as_ref());
            let (start, end) = match offsets {
                Some(_) => (pairs[2 * index], pairs[2 * index + 1]),
                None if starts[index] % item_bytes != 0 => {
                    bail!(Malformed, "the index starts row {} inside a token", rows[index])
                }
                None => {
                    let start = starts[index] / item_bytes;
                    (start, start.saturating_add(lengths[index]))
                }
            };
            let count = lanes.item_starts.of(*segment + 1) - lanes.item_starts.of(*segment);
            if start < 0 || start > end || end > count as i64 {
                let row = rows[index];
                let error = error!(
                    Malformed,
                    "the offsets are damaged: they put row {row} at items {start}..{end} of {count}"
                );
                return Err(error.in_file(offsets.and_then(Array::path).as_deref()));
            }
            *items = start as usize..end as usize;
        }
        Ok(spans)
    }

    /// Fills `out` with the rows, end to end, as `dtype`. Errors measure it in `unit_bytes`.
    pub fn gather_into(
        &self,
        column: usize,
        rows: &[usize],
        dtype: DType,
        (out, unit_bytes): (&mut [u8], Option<usize>),
    ) -> Result<()> {
        let values = &self.columns[column].values;
        let item_bytes = values.output_bytes(dtype)?;
        let spans = (!self.is_direct(column)).then(|| self.spans(column, rows)).transpose()?;
        let wanted = spans.as_deref().map_or(rows.len(), total_items).saturating_mul(item_bytes);
        if wanted != out.len() {
            let (size, unit) = unit_bytes.map_or((1, "bytes"), |size| (size, "elements"));
            let (wanted, given) = (wanted / size, out.len() / size);
            bail!(ShapeMismatch, "the buffer must hold {wanted} {unit}, but it holds {given}");
        }
        match (spans, &values.arrays[..]) {
            (Some(spans), _) => values.copy(&spans, dtype, out),
            (None, [Some(only)]) => only.open()?.tensor.gather_bytes_into(rows, dtype, out),
            (None, _) => {
                values.copy_even(rows.len(), |i| self.row_starts.span(rows[i], 1), dtype, out)
            }
        }
    }

    /// Copies the rows into a tensor, which for a ragged column comes with offsets.
    pub fn gather(&self, column: usize, rows: &[usize]) -> Result<(Tensor, Option<Vec<usize>>)> {
        let values = &self.columns[column].values;
        let dtype = values.item.dtype;
        if self.is_direct(column) {
            let fill = |out: &mut [u8]| self.gather_into(column, rows, dtype, (out, None));
            return Ok((values.collect(rows.len(), fill)?, None));
        }
        let spans = self.spans(column, rows)?;
        let items = values.collect(total_items(&spans), |out| values.copy(&spans, dtype, out))?;
        self.as_rows(column, items, &spans, rows.len())
    }

    /// Gives the items of so many rows the form that a batch has.
    pub fn as_rows(
        &self,
        column: usize,
        items: Tensor,
        spans: &[Span],
        rows: usize,
    ) -> Result<(Tensor, Option<Vec<usize>>)> {
        let column = &self.schema.columns()[column];
        if !column.is_ragged() {
            return Ok((items.reshape(&Item::of(column).stacked(rows))?, None));
        }
        Ok((items, Some(Starts::new(spans.iter().map(|span| span.items.len()))?.0)))
    }

    /// Starts reading where the rows lie, so that [`prefetch`](Self::prefetch) need not wait for it.
    pub fn prefetch_indexes(&self, rows: &[usize]) -> Result<()> {
        let indexes = self.columns.iter().flat_map(Lanes::indexes);
        indexes.filter(|_| self.windows.is_none()).try_for_each(|(lane, width)| {
            lane.read_ahead_if_cold(rows.len(), |index| self.row_starts.span(rows[index], width))
        })
    }

    pub fn prefetch(&self, column: usize, rows: &[usize]) -> Result<()> {
        let values = &self.columns[column].values;
        if self.is_direct(column) {
            return values.read_ahead_if_cold(rows.len(), |i| self.row_starts.span(rows[i], 1));
        }
        let spans = self.spans(column, rows)?;
        values.read_ahead_if_cold(spans.len(), |index| spans[index].clone())
    }

    /// Runs `work` for each column, and names that column in its errors.
    pub fn map_columns<T>(&self, mut work: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
        let columns = self.schema.columns().iter().enumerate();
        columns.map(|(at, column)| work(at).map_err(|e| e.in_tensor(column.name()))).collect()
    }
}
