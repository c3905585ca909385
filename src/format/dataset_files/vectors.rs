//! The files of vector search benchmarks, which have no magic and are known by their extensions.

use super::{Run, axis_len, end_of, extension, push_runs};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::format::{Catalog, Entry, Format, Input, Placement, UNNAMED};

/// Checking every row's dimension would read the whole file.
const SAMPLED_ROWS: u64 = 32;

pub(super) fn parse(input: &Input<'_>) -> Option<Result<Catalog>> {
    Some(match &*extension(input) {
        "fvecs" => read_vecs(input, DType::F32),
        "ivecs" => read_vecs(input, DType::I32),
        "bvecs" => read_vecs(input, DType::U8),
        "fbin" => read_bin(input, DType::F32),
        "f16bin" => read_bin(input, DType::F16),
        "ibin" => read_bin(input, DType::I32),
        "u8bin" => read_bin(input, DType::U8),
        "i8bin" => read_bin(input, DType::I8),
        _ => return None,
    })
}

/// Each row is its dimension, then that many elements.
fn read_vecs(input: &Input<'_>, dtype: DType) -> Result<Catalog> {
    let dimension_at = |offset| input.source.read_array(offset).map(i32::from_le_bytes);
    let dimension = dimension_at(0)?;
    if dimension <= 0 {
        bail!(Malformed, "the first row should start with its dimension, not with {dimension}");
    }
    let (file_len, size) = (input.source.len(), dtype.block_bytes());
    let row_len = 4 + dimension as u64 * size as u64;
    // The last row whose dimension is there, even if its elements are not.
    let last = (file_len - 4) / row_len;
    let sample = (0..last).step_by(axis_len(last.div_ceil(SAMPLED_ROWS)).max(1)).chain([last]);
    for row in sample {
        let found = dimension_at(row * row_len)?;
        if found != dimension {
            bail!(
                Malformed,
                "the rows should all have {dimension} elements, as the first has, but where row \
                 {row} should start, the dimension is {found}"
            );
        }
    }
    if file_len % row_len != 0 {
        return Err(Error::truncated(file_len.next_multiple_of(row_len), file_len));
    }
    let row_stride = isize::try_from(row_len).map_err(|_| Error::out_of_memory(row_len))?;
    let strides = Some(vec![row_stride, size as isize]);
    let mut catalog = Catalog::new(Format::Vecs, input);
    catalog.push(Entry {
        name: UNNAMED,
        dtype,
        shape: &[axis_len(file_len / row_len), dimension as usize],
        stored: 0..file_len,
        placement: Some(&Placement { skip: 4, strides, ..Placement::default() }),
    })?;
    Ok(catalog)
}

/// The shape, then the elements. Ground truth has the neighbours' distances after their ids.
fn read_bin(input: &Input<'_>, dtype: DType) -> Result<Catalog> {
    const HEADER_LEN: u64 = 8;
    let word = |offset| input.source.read_array(offset).map(u32::from_le_bytes);
    let shape = &[word(0)?.into(), word(4)?.into()];
    let plain = [Run { name: UNNAMED, dtype, shape }];
    let ground_truth =
        [Run { name: "ids", dtype, shape }, Run { name: "distances", dtype: DType::F32, shape }];
    let has_distances = dtype == DType::I32 && end_of(HEADER_LEN, &plain) < input.source.len();
    let runs = if has_distances { &ground_truth[..] } else { &plain };

    let catalog = Catalog::new(Format::Fbin, input);
    push_runs(catalog, input, HEADER_LEN, runs, ByteOrder::Little).map_err(|error| {
        match error.kind() {
            // People fetch just the start of a billion rows on purpose.
            ErrorKind::Truncated => error!(
                Truncated,
                "{} The header says {dtype} {shape:?}; to read fewer rows, give their dtype and \
                 shape, and an offset of {HEADER_LEN}",
                error.message()
            ),
            _ => error,
        }
    })
}
