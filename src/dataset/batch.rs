//! Rows on their way out.

use super::rows::Rows;
use super::schema::{Column, ColumnKind, Schema};
use crate::error::{Result, bail, error};
use crate::tensor::Tensor;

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
