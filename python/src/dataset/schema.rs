//! Columns, to and from `tensorfile._columns.Column`.

use pyo3::prelude::*;
use tensorfile::dataset::{Column, Schema};

use crate::dtype::{DTypeArg, PyDType};
use crate::error::{OrRaise, raise};

/// A column's name, its kind, its dtype, and the axes that are the same in every row.
pub(super) type Described<D> = (String, String, D, Vec<usize>);

pub(super) fn describe(column: &Column, dtype: PyDType) -> Described<PyDType> {
    (column.name().into(), column.kind().name().into(), dtype, column.shape().into())
}

pub(super) fn parse(columns: Vec<Described<DTypeArg>>) -> PyResult<Schema> {
    let column = |(name, kind, dtype, shape): Described<DTypeArg>| {
        Ok(match &*kind {
            "fixed" => Column::fixed(name, dtype.element.dtype, &shape),
            "ragged" => Column::ragged(name, dtype.element.dtype, &shape),
            "text" => Column::text(name),
            "bytes" => Column::bytes(name),
            _ => raise!(PyValueError, "there is no kind of column called {kind:?}"),
        })
    };
    Schema::new(columns.into_iter().map(column).collect::<PyResult<Vec<_>>>()?).or_raise()
}
