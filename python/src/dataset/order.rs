//! Orders of rows. Python keeps how one is made, which pickles, and it is made anew for each use.

use pyo3::prelude::*;
use tensorfile::dataset::{Blocks, Order};

use crate::error::{OrRaise, raise};
use crate::gil;
use crate::imports::from_attributes;
use crate::limits::PerAxis;

from_attributes! {
    struct Recipe {
        length: usize,
        seed: Option<u64>,
        epoch: u64,
        steps: Py<PyAny>,
    }
}

/// Taken from a `tensorfile.Order`.
pub(super) struct OrderArg(pub Order);

impl FromPyObject<'_, '_> for OrderArg {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Recipe { length, seed, epoch, steps } = object.extract()?;
        let mut order = match seed {
            Some(seed) => Order::shuffled(length, seed, epoch),
            None => Order::sequential(length),
        };
        for (number, step) in steps.bind(object.py()).try_iter()?.enumerate() {
            let (step, PerAxis(numbers)): (String, _) = step?.extract()?;
            order = match (&*step, &numbers[..]) {
                ("resume", &[position]) => order.resume(position),
                ("split", &[rank, ranks]) => order.split(rank, ranks).or_raise()?,
                ("whole_multiple_of", &[count]) => order.whole_multiple_of(count),
                ("in_blocks", &[rows, window, ranks]) => {
                    let (Some(seed), 0) = (seed, number) else {
                        raise!(PyValueError, "in_blocks needs a seed, and must be the first step");
                    };
                    let blocks = Blocks::new(rows, window).and_then(|it| it.for_ranks(ranks));
                    Order::shuffled_in_blocks(length, seed, epoch, blocks.or_raise()?)
                }
                _ => raise!(PyValueError, "an order has no step {step}{numbers:?}"),
            };
        }
        Ok(Self(order))
    }
}

#[pyfunction]
pub(super) fn order_len(order: OrderArg) -> usize {
    order.0.len()
}

/// At most `count` rows, from the one at `position`.
#[pyfunction]
pub(super) fn order_rows(
    py: Python<'_>,
    order: OrderArg,
    position: usize,
    count: usize,
) -> PyResult<Vec<usize>> {
    let rows = order.0.resume(position).take(count);
    gil::released_if_large(py, rows.len().saturating_mul(8), || Ok(rows.collect()))
}
