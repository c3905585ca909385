//! Rows and batches: as readers give them out, and as appenders check them on their way in.

use super::schema::{Column, ColumnKind, Schema};
use crate::error::{Quoted, Result, bail, error};
use crate::tensor::{Tensor, TensorRef};

/// One row: a tensor for each column. Text and bytes are tensors of `u8`.
///
/// It stays valid, and the same, whatever then happens to the dataset.
#[derive(Clone, Debug)]
pub struct Row {
    pub(super) schema: Schema,
    pub(super) values: Vec<Tensor>,
}

impl Row {
    /// The row's value in `column`.
    pub fn tensor(&self, column: &str) -> Result<&Tensor> {
        Ok(&self.values[self.schema.position(column)?])
    }

    /// Copies out the row's value in a text column.
    pub fn text(&self, column: &str) -> Result<String> {
        let described = self.schema.column(column)?;
        let text = match described.kind() {
            ColumnKind::Text => String::from_utf8(self.tensor(column)?.to_vec()?)
                .map_err(|why| error!(Malformed, "the text is damaged: {why}")),
            _ => Err(error!(DTypeMismatch, "the column holds {described}, not text")),
        };
        text.map_err(|error| error.in_tensor(column))
    }

    /// Each column with its value.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Column, &Tensor)> {
        self.schema.columns().iter().zip(&self.values)
    }
}

/// Several rows, a column at a time.
///
/// A fixed column is one tensor whose first axis counts the rows. A ragged, text or bytes column is
/// one tensor of all its items, with [`offsets`](Self::offsets) that say which are whose.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(super) schema: Schema,
    pub(super) indices: Vec<usize>,
    pub(super) columns: Vec<(Tensor, Option<Vec<usize>>)>,
}

impl Batch {
    /// The number of rows.
    pub fn len(&self) -> usize {
        self.indices.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.indices.is_empty()
    }

    /// Each row's number in the dataset.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// All the rows of `column`, end to end.
    pub fn tensor(&self, column: &str) -> Result<&Tensor> {
        Ok(&self.columns[self.schema.position(column)?].0)
    }

    /// For a ragged column, the item at which each row starts, and then where the last one ends.
    pub fn offsets(&self, column: &str) -> Result<&[usize]> {
        let offsets = self.columns[self.schema.position(column)?].1.as_deref();
        offsets.ok_or_else(|| error!(ShapeMismatch, "the column is not ragged").in_tensor(column))
    }

    /// One of the rows, counted within the batch. Copies nothing.
    pub fn row(&self, index: usize) -> Result<Row> {
        if index >= self.len() {
            bail!(OutOfBounds, "row {index} is outside the batch, of length {}", self.len());
        }
        let values = self.columns.iter().map(|(tensor, offsets)| match offsets {
            Some(offsets) => tensor.slice(0, offsets[index]..offsets[index + 1]),
            None => tensor.select(0, index),
        });
        Ok(Row { schema: self.schema.clone(), values: values.collect::<Result<_>>()? })
    }

    /// Each column with its tensor and, if it is ragged, its offsets.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Column, &Tensor, Option<&[usize]>)> {
        let columns = self.schema.columns().iter().zip(&self.columns);
        columns.map(|(column, (tensor, offsets))| (column, tensor, offsets.as_deref()))
    }

    /// The batch as [`Appender::append`](super::Appender::append) takes it.
    pub fn to_rows(&self) -> impl ExactSizeIterator<Item = (&str, Rows<'static>)> {
        self.iter().map(|(column, tensor, offsets)| match offsets {
            Some(offsets) => (column.name(), Rows::Joined(tensor.clone(), offsets.to_vec())),
            None => (column.name(), Rows::Stacked(tensor.clone())),
        })
    }
}

/// One column's share of a batch for [`Appender::append`](super::Appender::append).
///
/// Tensors may have any strides and byte order, but must have the column's dtype.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Rows<'a> {
    /// One tensor whose first axis counts the rows.
    Stacked(TensorRef<'a>),
    /// A tensor for each row.
    Each(Vec<TensorRef<'a>>),
    /// For a ragged column: all its items, and where each row starts followed by where the last
    /// one ends. This is the form that a [`Batch`] has.
    Joined(TensorRef<'a>, Vec<usize>),
    /// A string for each row.
    Text(Vec<&'a str>),
    /// Bytes for each row.
    Bytes(Vec<&'a [u8]>),
}

macro_rules! rows_from {
    ($($variant:ident($type:ty)),+) => {$(
        impl<'a> From<$type> for Rows<'a> {
            fn from(rows: $type) -> Self {
                Self::$variant(rows)
            }
        }
    )+};
}

rows_from!(
    Stacked(TensorRef<'a>),
    Each(Vec<TensorRef<'a>>),
    Text(Vec<&'a str>),
    Bytes(Vec<&'a [u8]>)
);

/// Rows that fit their column.
pub(super) struct Checked<'a> {
    pub rows: usize,
    /// Their elements, one piece after another, are those of the rows.
    pub pieces: Vec<TensorRef<'a>>,
    /// The items in each row. Empty for a fixed column.
    pub lengths: Vec<usize>,
}

/// Checks a whole batch, and puts it in the schema's order.
pub(super) fn check_batch<'a>(
    schema: &Schema,
    batch: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Rows<'a>>)>,
) -> Result<Vec<Checked<'a>>> {
    let mut given: Vec<Option<Checked<'a>>> = schema.columns().iter().map(|_| None).collect();
    for (name, rows) in batch {
        let (name, position) = (name.as_ref(), schema.position(name.as_ref())?);
        let checked = check(&schema.columns()[position], rows.into());
        if given[position].replace(checked.map_err(|error| error.in_tensor(name))?).is_some() {
            return Err(error!(InvalidInput, "the batch gives this column twice").in_tensor(name));
        }
    }
    let mut all: Vec<Checked<'a>> = Vec::with_capacity(given.len());
    for (column, checked) in schema.columns().iter().zip(given) {
        let error = match (checked, all.first()) {
            (None, _) => error!(InvalidInput, "the batch lacks this column"),
            (Some(Checked { rows, .. }), Some(first)) if rows != first.rows => error!(
                ShapeMismatch,
                "the batch has {rows} rows of this column, but {} of {}",
                first.rows,
                Quoted(schema.columns()[0].name())
            ),
            (Some(checked), _) => {
                all.push(checked);
                continue;
            }
        };
        return Err(error.in_tensor(column.name()));
    }
    Ok(all)
}

fn check<'a>(column: &Column, rows: Rows<'a>) -> Result<Checked<'a>> {
    let may_not_be_text = column.kind() == ColumnKind::Text && !matches!(rows, Rows::Text(_));
    let of_bytes = |bytes: &'a [u8]| TensorRef::from_slice(bytes, &[bytes.len()]);
    let checked = match rows {
        Rows::Stacked(tensor) => {
            let (rows, length) = match expect_items(column, &tensor, "the batch", 1)? {
                [rows, length] => (*rows, Some(*length)),
                outer => (outer[0], None),
            };
            let mut lengths = crate::storage::zeroed_vec(length.map_or(0, |_| rows))?;
            lengths.fill(length.unwrap_or(0));
            Checked { rows, pieces: vec![tensor], lengths }
        }
        Rows::Each(tensors) => each(column, tensors)?,
        Rows::Joined(items, offsets) => joined(column, items, &offsets)?,
        Rows::Text(texts) if column.kind() == ColumnKind::Text => each(
            column,
            texts.iter().map(|text| of_bytes(text.as_bytes())).collect::<Result<_>>()?,
        )?,
        Rows::Text(_) => bail!(DTypeMismatch, "the column holds {column}, but the batch has text"),
        Rows::Bytes(rows) => each(column, rows.into_iter().map(of_bytes).collect::<Result<_>>()?)?,
    };
    if may_not_be_text {
        expect_utf8(&checked)?;
    }
    Ok(checked)
}

fn each<'a>(column: &Column, tensors: Vec<TensorRef<'a>>) -> Result<Checked<'a>> {
    let mut lengths = Vec::new();
    for (row, tensor) in tensors.iter().enumerate() {
        lengths.extend(expect_items(column, tensor, format_args!("row {row} of the batch"), 0)?);
    }
    Ok(Checked { rows: tensors.len(), pieces: tensors, lengths })
}

fn joined<'a>(column: &Column, items: TensorRef<'a>, offsets: &[usize]) -> Result<Checked<'a>> {
    if !column.is_ragged() {
        bail!(ShapeMismatch, "the column holds {column}, but the batch is ragged");
    }
    let count = expect_items(column, &items, "the batch", 0)?[0];
    if offsets.first() != Some(&0) || offsets.last() != Some(&count) || !offsets.is_sorted() {
        bail!(ShapeMismatch, "the offsets must rise from 0 to {count}, the number of items");
    }
    let lengths: Vec<usize> = offsets.windows(2).map(|pair| pair[1] - pair[0]).collect();
    Ok(Checked { rows: lengths.len(), pieces: vec![items], lengths })
}

/// Checks a tensor that has `row_axes` axes before a row's own, and gives those before an item's.
fn expect_items<'t>(
    column: &Column,
    tensor: &'t TensorRef<'_>,
    what: impl std::fmt::Display,
    row_axes: usize,
) -> Result<&'t [usize]> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    if dtype != column.dtype() {
        bail!(DTypeMismatch, "the column holds {column}, but {what} is {dtype}");
    }
    match shape.split_at_checked(row_axes + usize::from(column.is_ragged())) {
        Some((outer, item)) if item == column.shape() => Ok(outer),
        _ => {
            let advice = if row_axes > 0 { ", whose first axis must count the rows" } else { "" };
            bail!(ShapeMismatch, "each row must be {column}, but {what} is {shape:?}{advice}")
        }
    }
}

fn expect_utf8(checked: &Checked<'_>) -> Result<()> {
    let mut bytes = Vec::new();
    checked.pieces.iter().try_for_each(|piece| piece.write_to(piece.dtype(), &mut bytes))?;
    let mut rest = &bytes[..];
    for (row, &length) in checked.lengths.iter().enumerate() {
        let (text, after) = rest.split_at(length);
        if let Err(why) = str::from_utf8(text) {
            bail!(InvalidValue, "the column holds text, but row {row} of the batch is not: {why}");
        }
        rest = after;
    }
    Ok(())
}
