//! A small dataset whose every byte follows from its row's id.

use std::ops::Range;

use super::{Appender, Column, Dataset, Rows, Schema};
use crate::{DType, Result, Tensor};

/// Rows of this many bytes straddle the disk's sectors.
const WIDTH: usize = 200;

/// The id whose blob is too large for an appender to hold back until it commits.
pub const HUGE: usize = 1000;

pub fn schema() -> Schema {
    Schema::new([Column::fixed("x", DType::U8, &[WIDTH]), Column::bytes("blob")]).unwrap()
}

fn x(id: usize) -> Vec<u8> {
    vec![id as u8 ^ 0x80; WIDTH]
}

fn blob(id: usize) -> Vec<u8> {
    vec![!(id as u8); if id == HUGE { 270_000 } else { id % 4 * 150 }]
}

pub fn append(appender: &mut Appender, ids: Range<usize>) -> Result<()> {
    let xs =
        Tensor::from_vec(ids.clone().map(x).collect::<Vec<_>>().concat(), &[ids.len(), WIDTH])?;
    let blobs: Vec<_> = ids.map(blob).collect();
    appender
        .append([("x", xs.into()), ("blob", Rows::Bytes(blobs.iter().map(|b| &b[..]).collect()))])
}

/// Whether each row is the one whose id is its number.
pub fn is_intact(dataset: &Dataset) -> Result<bool> {
    let ids: Vec<usize> = (0..dataset.len()).collect();
    let batch = dataset.batch(&ids)?;
    let expected =
        |value: fn(usize) -> Vec<u8>| ids.iter().map(|&id| value(id)).collect::<Vec<_>>();
    let lengths = batch.offsets("blob")?.windows(2).map(|ends| ends[1] - ends[0]);
    Ok(batch.tensor("x")?.view_bytes()?[..] == expected(x).concat()
        && batch.tensor("blob")?.view_bytes()?[..] == expected(blob).concat()
        && lengths.eq(expected(blob).iter().map(Vec::len)))
}
