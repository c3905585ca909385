//! Finding a column's values in one record batch.

use std::ops::Range;

use super::Reader;
use super::flatbuffer::{Table, little_endian};
use super::schema::{BufferCount, Plan, Step, Values};
use crate::dtype::DType;
use crate::error::{Result, bail, error};
use crate::format::Chunk;

/// The number that stands for version 5 of the format.
const V5: u64 = 4;

pub(super) struct Batch<'a> {
    pub rows: usize,
    /// A length and a count of nulls for each field.
    nodes: &'a [[u8; 16]],
    /// An offset in the body and a length.
    buffers: &'a [[u8; 16]],
    /// By node. Between two fields of unknown types there is no telling.
    first_buffers: Vec<Option<usize>>,
    body: Range<u64>,
    codec: Option<u64>,
}

impl<'a> Batch<'a> {
    pub fn new(
        header: Table<'a>,
        version: u64,
        body: Range<u64>,
        counts: &[BufferCount],
    ) -> Result<Self> {
        let (nodes, buffers) = (header.structs(1)?, header.structs(2)?);
        if nodes.len() != counts.len() {
            let (found, wanted) = (nodes.len(), counts.len());
            bail!(Malformed, "a batch has {found} fields, but the schema has {wanted}");
        }
        let mut variadic = header.structs::<8>(4)?.iter().map(|count| little_endian(count));
        let (mut first_buffers, mut next) = (Vec::with_capacity(nodes.len()), 0usize);
        for count in counts {
            first_buffers.push(Some(next));
            next = next.saturating_add(match *count {
                BufferCount::Exactly(count) => count,
                BufferCount::Union(count) => count + usize::from(version < V5),
                BufferCount::Variadic => narrow(variadic.next().unwrap_or(0))?.saturating_add(2),
                BufferCount::Unknown => 0,
            });
        }
        let is_unknown = |count: &BufferCount| *count == BufferCount::Unknown;
        let unknown = counts.iter().position(is_unknown).zip(counts.iter().rposition(is_unknown));
        match (buffers.len().checked_sub(next), unknown) {
            (Some(0), _) => {}
            (Some(spare), Some((first, last))) => {
                first_buffers[first..last].fill(None);
                first_buffers[last..].iter_mut().flatten().for_each(|first| *first += spare);
            }
            _ => bail!(Malformed, "a batch has {} buffers, but needs {next}", buffers.len()),
        }
        let codec = header.table(3)?.map(|compression| compression.number::<1>(0)).transpose()?;
        let rows = narrow(header.number::<8>(0)?)?;
        Ok(Self { rows, nodes, buffers, first_buffers, body, codec })
    }

    /// The column's values, and its offsets unless it is fixed. An error of the kind `Unsupported`
    /// concerns this column alone.
    pub fn locate(&self, plan: &Plan, file: &mut Reader<'_>) -> Result<(Chunk, Option<Chunk>)> {
        if let Some(codec) = self.codec {
            let codec = ["LZ4", "zstd"].get(codec as usize).unwrap_or(&"an unknown codec");
            bail!(Unsupported, "it is compressed with {codec}; write the file uncompressed");
        }
        // The wanted slots of each node in turn.
        let (mut slots, mut offsets) = (0..self.rows as u64, None);
        for &(node, step) in &plan.steps {
            self.check_node(node, &slots)?;
            slots = match step {
                Step::Struct => slots,
                Step::FixedList(len) => scaled(&slots, len),
                Step::List { width, len } => {
                    let (start, items) = self.offsets(node, &slots, width, file)?;
                    match len {
                        None => offsets = Some((start, items.clone())),
                        Some(len) if count(&slots).saturating_mul(len as u64) == count(&items) => {}
                        Some(_) => bail!(Unsupported, "its rows lack the shape that it declares"),
                    }
                    items
                }
            };
        }
        self.check_node(plan.node, &slots)?;
        let mut skip = 0;
        let start = match plan.values {
            Values::Numbers(DType::Bool) => {
                skip = slots.start % 8;
                self.place(plan.node, 1, slots.start / 8..slots.end.div_ceil(8))?
            }
            Values::Numbers(dtype) => {
                self.place(plan.node, 1, scaled(&slots, dtype.block_bytes()))?
            }
            Values::Strings { width } => {
                let (start, bytes) = self.offsets(plan.node, &slots, width, file)?;
                (offsets, slots) = (Some((start, bytes.clone())), bytes.clone());
                self.place(plan.node, 2, bytes)?
            }
            Values::FixedStrings { len } => {
                slots = scaled(&slots, len);
                offsets = Some((0, slots.clone()));
                self.place(plan.node, 1, slots.clone())?
            }
        };
        let offsets = offsets.map(|(start, items)| {
            let (skip, items) = (items.start, narrow(count(&items))?);
            Ok::<_, crate::Error>(Chunk { start, len: self.rows, skip, items })
        });
        Ok((Chunk { start, len: narrow(count(&slots))?, skip, items: 0 }, offsets.transpose()?))
    }

    fn check_node(&self, node: usize, slots: &Range<u64>) -> Result<()> {
        let [len, nulls] = pair(&self.nodes[node]);
        if slots.end > len || len > i64::MAX as u64 {
            bail!(Malformed, "a batch needs {} of its values, but has {}", slots.end, len as i64);
        }
        if nulls > 0 && !slots.is_empty() {
            bail!(Unsupported, "it has nulls, which cannot be read; fill or drop them");
        }
        Ok(())
    }

    /// Where in the file the offsets of these lists are, and the items that they span.
    fn offsets(
        &self,
        node: usize,
        lists: &Range<u64>,
        width: usize,
        file: &mut Reader<'_>,
    ) -> Result<(u64, Range<u64>)> {
        if lists.is_empty() {
            return Ok((0, 0..0));
        }
        let bytes = scaled(&(lists.start..lists.end + 1), width);
        let start = self.place(node, 1, bytes.clone())?;
        let first = file.number(start, width)?;
        let last = file.number(start + count(&bytes) - width as u64, width)?;
        if first > last || last >> (8 * width - 1) > 0 {
            bail!(Malformed, "a batch's offsets are damaged: they run from {first} to {last}");
        }
        Ok((start, first..last))
    }

    /// Where in the file these bytes of one of a node's buffers start.
    fn place(&self, node: usize, buffer: usize, bytes: Range<u64>) -> Result<u64> {
        let Some(first) = self.first_buffers[node] else {
            bail!(Unsupported, "it lies between columns of unknown types, and cannot be found");
        };
        if bytes.end == 0 {
            return Ok(self.body.start);
        }
        let ([offset, len], body_len) = (pair(&self.buffers[first + buffer]), count(&self.body));
        if offset.saturating_add(len) > body_len {
            bail!(Malformed, "a buffer of {len} bytes at {offset} leaves its batch of {body_len}");
        }
        if bytes.end > len {
            bail!(Malformed, "a batch needs {} bytes of a buffer that has {len}", bytes.end);
        }
        Ok(self.body.start + offset + bytes.start)
    }
}

fn pair(bytes: &[u8; 16]) -> [u64; 2] {
    [little_endian(&bytes[..8]), little_endian(&bytes[8..])]
}

/// A product that overflows is too large for any node or buffer, and is refused there.
fn scaled(range: &Range<u64>, factor: usize) -> Range<u64> {
    range.start.saturating_mul(factor as u64)..range.end.saturating_mul(factor as u64)
}

fn count(range: &Range<u64>) -> u64 {
    range.end - range.start
}

fn narrow(count: u64) -> Result<usize> {
    let narrowed = isize::try_from(count).map(|count| count as usize);
    narrowed.map_err(|_| error!(Malformed, "a batch cannot have the count {}", count as i64))
}
