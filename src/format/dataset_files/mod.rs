//! The simple formats that datasets come in: a short header, or none, and then elements.

pub(super) mod megatron;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

use super::detect::{Evidence, Probe};
use super::{Catalog, Entry, Format, Input, Placement, UNNAMED};
use crate::dtype::{ByteOrder, DType, element_count};
use crate::error::{Error, ErrorKind, Result, bail, error};

pub(super) fn detect_idx(file: &Probe<'_>) -> Option<Evidence> {
    let (_, rank) = idx_header(&file.head)?;
    // Bare elements can start with these bytes by chance, and are then no damaged IDX file.
    let may_be_bare = rank == 0 || ["bin", "raw", "dat"].contains(&&*file.extension());
    (!may_be_bare || parse_idx(file).is_ok()).then_some(Evidence::ShortMagic)
}

/// IDX, the format of MNIST: two zeros, a type, a rank, the shape and the elements, big-endian.
pub(super) fn parse_idx(Probe { input, head, .. }: &Probe<'_>) -> Result<Catalog> {
    let Some((dtype, rank)) = idx_header(head) else { bail!(UnknownFormat, "it is not IDX") };
    let lengths = input.source.read_vec(4, 4 * rank)?;
    let shape: Vec<u64> =
        lengths.as_chunks().0.iter().map(|&len| u32::from_be_bytes(len).into()).collect();
    let run = Run { name: UNNAMED, dtype, shape: &shape };
    push_runs(Catalog::new(Format::Idx, input), input, 4 + 4 * rank, &[run], ByteOrder::Big)
}

fn idx_header(head: &[u8]) -> Option<(DType, u64)> {
    let &[0, 0, code, rank] = head.first_chunk()? else { return None };
    let dtype = match code {
        0x08 => DType::U8,
        0x09 => DType::I8,
        0x0B => DType::I16,
        0x0C => DType::I32,
        0x0D => DType::F32,
        0x0E => DType::F64,
        _ => return None,
    };
    Some((dtype, rank.into()))
}

pub(super) fn detect_llmc(file: &Probe<'_>) -> Option<Evidence> {
    let magic = u32::from_le_bytes(*file.head.first_chunk()?);
    matches!(magic, 20240326..=20240328 | 20240520 | 20240522 | 20240801 | 20240803)
        .then_some(Evidence::ShortMagic)
}

/// The token files of llm.c: 256 words, of which three are used, then the tokens.
pub(super) fn parse_llmc(Probe { input, .. }: &Probe<'_>) -> Result<Catalog> {
    const HEADER_LEN: u64 = 1024;
    let word = |index: u64| input.source.read_array(4 * index).map(u32::from_le_bytes);
    let holds =
        |what| bail!(Unsupported, "this llm.c file holds {what}; only its token files can be read");
    let (known_version, dtype) = match word(0)? {
        20240520 => (1, DType::U16),
        20240801 => (7, DType::U32),
        20240327 => return holds("debug state"),
        20240328 => return holds("a tokenizer"),
        20240522 => return holds("an evaluation set"),
        _ => return holds("model weights"),
    };
    input.source.check_range(0, HEADER_LEN)?;
    let (version, count) = (word(1)?, word(2)?);
    if version != known_version {
        bail!(Unsupported, "llm.c tokens of version {version} cannot be read; {known_version} can");
    }
    let run = Run { name: UNNAMED, dtype, shape: &[count.into()] };
    push_runs(Catalog::new(Format::Llmc, input), input, HEADER_LEN, &[run], ByteOrder::Little)
}

/// The files of vector search benchmarks have no magic number, and only the extension gives a type.
fn vector_dtype(file: &Probe<'_>) -> DType {
    match &*file.extension() {
        "ivecs" | "ibin" => DType::I32,
        "bvecs" | "u8bin" => DType::U8,
        "i8bin" => DType::I8,
        "f16bin" => DType::F16,
        _ => DType::F32,
    }
}

/// Each row is its dimension, then that many elements.
pub(super) fn parse_vecs(file: &Probe<'_>) -> Result<Catalog> {
    /// Checking every row's dimension would read the whole file.
    const SAMPLED_ROWS: u64 = 32;
    let (input, dtype) = (file.input, vector_dtype(file));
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
    if let Some(cache) = input.source.as_header_cache() {
        cache.expect(sample.clone().map(|row| row * row_len..row * row_len + 4));
    }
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
pub(super) fn parse_fbin(file: &Probe<'_>) -> Result<Catalog> {
    const HEADER_LEN: u64 = 8;
    let (input, dtype) = (file.input, vector_dtype(file));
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

/// Takes bare elements from `offset`. Without a shape, it has one axis over the rest of the file.
pub(crate) fn parse_headerless(
    input: &Input<'_>,
    dtype: DType,
    shape: Option<&[usize]>,
    offset: u64,
    order: ByteOrder,
) -> Result<Catalog> {
    let (file_len, block) = (input.source.len(), dtype.block_bytes() as u64);
    let Some(rest) = file_len.checked_sub(offset) else {
        bail!(OffsetOutsideBuffer, "offset {offset} lies outside the file of {file_len} bytes");
    };
    let shape = match shape {
        Some(shape) => shape,
        None if block == 0 => bail!(InvalidInput, "{dtype} has no size, so it needs a shape"),
        None if rest % block != 0 => bail!(
            PartialElement,
            "the {rest} bytes after offset {offset} are no multiple of {block}, the size of {dtype}"
        ),
        None => &[axis_len(rest / block).saturating_mul(dtype.block_elements())],
    };
    let len = dtype.byte_len(element_count(shape)?)?;
    if len > rest {
        bail!(
            CountTooLarge,
            "{dtype} {shape:?} needs {len} bytes, but only {rest} follow offset {offset}"
        );
    }
    let mut catalog = Catalog::new(Format::Headerless, input);
    let placement = Some(&in_order(dtype, order));
    catalog.push(Entry { name: UNNAMED, dtype, shape, stored: offset..offset + len, placement })?;
    catalog.push_unread(0..offset, "before the given offset")?;
    catalog.push_unread(offset + len..file_len, "after the given shape")?;
    Ok(catalog)
}

/// A tensor whose elements lie in order, right after those of the one before.
struct Run<'a> {
    name: &'a str,
    dtype: DType,
    shape: &'a [u64],
}

impl Run<'_> {
    /// Saturates, since no file is that long.
    fn byte_len(&self) -> u64 {
        let size = self.dtype.block_bytes() as u64;
        self.shape.iter().fold(size, |bytes, &len| bytes.saturating_mul(len))
    }
}

fn end_of(start: u64, runs: &[Run<'_>]) -> u64 {
    runs.iter().fold(start, |end, run| end.saturating_add(run.byte_len()))
}

/// Adds tensors that must fill the file from `start` on. With so little header, the length is the
/// only check that the file is what it seems.
fn push_runs(
    mut catalog: Catalog,
    input: &Input<'_>,
    mut start: u64,
    runs: &[Run<'_>],
    byte_order: ByteOrder,
) -> Result<Catalog> {
    let (needed, found) = (end_of(start, runs), input.source.len());
    match needed.cmp(&found) {
        Ordering::Equal => {}
        Ordering::Greater => return Err(Error::truncated(needed, found)),
        Ordering::Less => bail!(
            Malformed,
            "the header describes a file of {needed} bytes, but it has {found}; to read it anyway, \
             give its dtype, shape and offset"
        ),
    }
    for run @ &Run { name, dtype, shape } in runs {
        let stored = start..start + run.byte_len();
        start = stored.end;
        let shape: Vec<_> = shape.iter().copied().map(axis_len).collect();
        let placement = Some(&in_order(dtype, byte_order));
        catalog.push(Entry { name, dtype, shape: &shape, stored, placement })?;
    }
    Ok(catalog)
}

fn in_order(dtype: DType, order: ByteOrder) -> Placement {
    let byte_order = if dtype.has_byte_order() { order } else { ByteOrder::Little };
    Placement { byte_order, ..Placement::default() }
}

/// A length that does not fit becomes one that is refused as too long to address.
fn axis_len(len: u64) -> usize {
    usize::try_from(len).unwrap_or(usize::MAX)
}
