//! Arrow IPC, as a stream or as a file. Each column becomes a tensor with a chunk in every batch,
//! and a ragged one gets offsets, as in a converted dataset.

mod batch;
mod flatbuffer;
mod schema;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use batch::Batch;
use flatbuffer::{Table, little_endian};
use schema::{Column, Plan, Schema, Step, Values};

use super::detect::{Evidence, Probe};
use super::{
    Catalog, Chunk, Computed, Encoding, Entry, Format, Formula, Input, KIND_PREFIX, OFFSETS_SUFFIX,
    Placement,
};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::limits::{AllocBudget, within};

/// A file starts and ends with this. A stream has no magic number.
const MAGIC: &[u8] = b"ARROW1";

/// Comes before each message's length, except in streams from before Arrow 0.15.
const CONTINUATION: u64 = 0xffff_ffff;

const SCHEMA: u64 = 1;
const DICTIONARY_BATCH: u64 = 2;
const RECORD_BATCH: u64 = 3;

pub(super) fn detect(file: &Probe<'_>) -> Option<Evidence> {
    let is_stream = match file.head.as_chunks().0 {
        [first, len, root, ..] => {
            let [first, len, root] = [first, len, root].map(|word| u32::from_le_bytes(*word));
            u64::from(first) == CONTINUATION && len < 1 << 31 && (4..len.min(256)).contains(&root)
        }
        _ => false,
    };
    let structure = is_stream.then_some(Evidence::Structure);
    file.has_magic(b"ARROW1\0\0").or(structure).or(file.has_extension_of(Format::Arrow))
}

pub(super) fn parse(probe: &Probe<'_>) -> Result<Catalog> {
    let input = probe.input;
    let mut catalog = Catalog::new(Format::Arrow, input);
    let mut file = Reader { input, window: Vec::new(), window_start: 0, header_bytes: 0 };
    let columns = match &probe.head[..] {
        [b'F', b'E', b'A', b'1', ..] => {
            bail!(Unsupported, "version 1 of Feather cannot be read; write it again with pyarrow")
        }
        head if head.starts_with(MAGIC) => read_file(&mut file)?,
        _ => {
            let (columns, end) = read_stream(&mut file)?;
            catalog.push_unread(end..input.source.len(), "after the end of the Arrow stream")?;
            columns
        }
    };
    columns.list(&mut catalog)?;
    Ok(catalog)
}

/// The columns, and where the stream ends.
fn read_stream(file: &mut Reader<'_>) -> Result<(Columns, u64)> {
    let (header, mut at) = file.header_at(0)?;
    let first = Message::parse(&header, at, file)?;
    if first.kind != SCHEMA {
        bail!(Malformed, "an Arrow stream must start with its schema");
    }
    let mut columns = Columns::new(Schema::parse(first.header, file.input.limits)?);
    at = first.body.end;
    // A writer may leave out the mark that ends a stream.
    for count in 1.. {
        if at >= file.input.source.len() {
            break;
        }
        file.read_through_if_dense(at, count);
        let (header, body_start) = file.header_at(at)?;
        if header.is_empty() {
            return Ok((columns, body_start));
        }
        let message = Message::parse(&header, body_start, file)?;
        at = message.body.end;
        columns.add(message, file)?;
    }
    Ok((columns, at))
}

/// Goes by the footer, which has the schema and says where each batch is.
fn read_file(file: &mut Reader<'_>) -> Result<Columns> {
    let len = file.input.source.len();
    let tail = len.saturating_sub(4 + MAGIC.len() as u64);
    if tail < 8 || file.bytes(tail + 4, MAGIC.len())? != MAGIC {
        bail!(Truncated, "the Arrow file is cut short: it has no footer");
    }
    let footer_len = file.number(tail, 4)?;
    let Some(footer_start) = tail.checked_sub(footer_len) else {
        bail!(Malformed, "the Arrow footer claims {footer_len} bytes, in a file of {len}");
    };
    let footer = file.header(footer_start, footer_len)?;
    let footer = Table::root(&footer)?;
    let Some(schema) = footer.table(1)? else { bail!(Malformed, "the Arrow file has no schema") };
    let (mut columns, mut room) = (Columns::new(Schema::parse(schema, file.input.limits)?), len);
    let blocks = footer.structs::<24>(3)?;
    let starts = || blocks.iter().map(|block| little_endian(&block[..8]));
    if let Some(cache) = file.input.source.as_header_cache() {
        let window = |start: u64| start..start.saturating_add(2 * Reader::WINDOW_BYTES as u64);
        cache.expect(starts().map(window));
    }
    for (count, start) in (1..).zip(starts()) {
        file.read_through_if_dense(start, count);
        let (header, body_start) = file.header_at(start)?;
        let message = Message::parse(&header, body_start, file)?;
        let Some(left) = room.checked_sub(message.body.end - start) else {
            bail!(Malformed, "the Arrow file's batches overlap");
        };
        room = left;
        columns.add(message, file)?;
    }
    Ok(columns)
}

struct Message<'a> {
    version: u64,
    kind: u64,
    header: Table<'a>,
    body: Range<u64>,
}

impl<'a> Message<'a> {
    fn parse(bytes: &'a [u8], body_start: u64, file: &Reader<'_>) -> Result<Self> {
        let message = Table::root(bytes)?;
        let (version, kind) = (message.number::<2>(0)?, message.number::<1>(1)?);
        if !(3..=4).contains(&version) {
            bail!(
                Unsupported,
                "it has version {} of Arrow's format; 4 and 5 are read",
                version + 1
            );
        }
        let Some(header) = message.table(2)? else { bail!(Malformed, "an Arrow message is empty") };
        let body_len = message.number::<8>(3)?;
        file.input.source.check_range(body_start, body_len)?;
        Ok(Self { version, kind, header, body: body_start..body_start + body_len })
    }
}

/// Reads through a small window, so that a header and the offsets near it take one system call.
struct Reader<'a> {
    input: &'a Input<'a>,
    window: Vec<u8>,
    window_start: u64,
    /// Of all the headers so far. What is kept of a batch is in proportion to its header.
    header_bytes: u64,
}

impl Reader<'_> {
    const WINDOW_BYTES: usize = 2048;

    /// Each header of a remote file takes a request. If `start` is that of batch number `count`,
    /// and those before were small, it is quicker to read what lies between the next ones too.
    fn read_through_if_dense(&self, start: u64, count: u64) {
        const SMALL_MESSAGE: u64 = 256 << 10;
        if let Some(cache) = self.input.source.as_header_cache()
            && count > 2
            && start / (count - 1) < SMALL_MESSAGE
        {
            cache.expect(std::iter::once(start..start.saturating_mul(4)));
        }
    }

    /// The header of the message at `start`, which is empty at the end of a stream, and where the
    /// body starts.
    fn header_at(&mut self, start: u64) -> Result<(Vec<u8>, u64)> {
        let (start, len) = match self.number(start, 4)? {
            CONTINUATION => (start + 8, self.number(start + 4, 4)?),
            len => (start + 4, len),
        };
        Ok((self.header(start, len)?, start + len))
    }

    fn header(&mut self, start: u64, len: u64) -> Result<Vec<u8>> {
        let Input { source, limits, .. } = self.input;
        source.check_range(start, len)?;
        self.header_bytes += len;
        within!(limits.header_bytes, self.header_bytes, "bytes of Arrow headers")?;
        match len > Self::WINDOW_BYTES as u64 {
            true => source.read_vec(start, len),
            false => Ok(self.bytes(start, len as usize)?.to_vec()),
        }
    }

    fn number(&mut self, start: u64, width: usize) -> Result<u64> {
        self.bytes(start, width).map(little_endian)
    }

    /// No more than the window holds.
    fn bytes(&mut self, start: u64, len: usize) -> Result<&[u8]> {
        let source = self.input.source;
        source.check_range(start, len as u64)?;
        let window_end = self.window_start + self.window.len() as u64;
        if start < self.window_start || start + len as u64 > window_end {
            self.window.resize((source.len() - start).min(Self::WINDOW_BYTES as u64) as usize, 0);
            self.window_start = start;
            source.read_at(start, &mut self.window)?;
        }
        Ok(&self.window[(start - self.window_start) as usize..][..len])
    }
}

/// The columns, with what the batches so far have of each.
struct Columns {
    schema: Schema,
    /// By column, the chunks of its values and those of its offsets.
    chunks: Vec<[Vec<Chunk>; 2]>,
    rows: usize,
    budget: AllocBudget,
}

impl Columns {
    fn new(schema: Schema) -> Self {
        let chunks = vec![Default::default(); schema.columns.len()];
        Self { schema, chunks, rows: 0, budget: AllocBudget::default() }
    }

    fn add(&mut self, message: Message<'_>, file: &mut Reader<'_>) -> Result<()> {
        let Message { version, kind, header, body } = message;
        match kind {
            RECORD_BATCH => {}
            DICTIONARY_BATCH => return Ok(()),
            _ => bail!(Malformed, "an Arrow message of kind {kind} is where a batch should be"),
        }
        self.budget.claim(2 * size_of::<Chunk>() * self.schema.columns.len())?;
        let batch = Batch::new(header, version, body, &self.schema.buffers)?;
        if batch.rows == 0 {
            return Ok(());
        }
        self.rows = sum([self.rows, batch.rows])?;
        for (column, [values, offsets]) in self.schema.columns.iter_mut().zip(&mut self.chunks) {
            let Ok(plan) = &column.plan else { continue };
            match batch.locate(plan, file) {
                Ok((of_values, of_offsets)) => {
                    values.extend((of_values.len > 0).then_some(of_values));
                    offsets.extend(of_offsets);
                }
                Err(why) if why.kind() == ErrorKind::Unsupported => column.plan = Err(why),
                Err(error) => return Err(error.in_tensor(&column.name)),
            }
        }
        Ok(())
    }

    fn list(self, catalog: &mut Catalog) -> Result<()> {
        let Schema { columns, metadata, .. } = self.schema;
        let is_ours = |key: &str| key.starts_with(KIND_PREFIX);
        catalog.metadata.extend(metadata.into_iter().filter(|(key, _)| !is_ours(key)));
        let mut taken = HashSet::new();
        for (Column { name, plan }, [values, offsets]) in columns.into_iter().zip(self.chunks) {
            let offsets_name = format!("{name}{OFFSETS_SUFFIX}");
            let plan = plan.and_then(|plan| {
                match taken.contains(&name) || plan.kind.is_some() && taken.contains(&offsets_name)
                {
                    true => Err(error!(Unsupported, "an earlier column has taken its name")),
                    false => Ok(plan),
                }
            });
            let plan = match plan {
                Ok(plan) => plan,
                Err(why) => {
                    catalog.push_unreadable(&name, &why)?;
                    continue;
                }
            };
            let mut items = self.rows;
            if let Some(kind) = plan.kind {
                items = sum(offsets.iter().map(|chunk| chunk.items))?;
                catalog.metadata.insert(format!("{KIND_PREFIX}{name}"), kind);
            }
            let (dtype, shape) = (plan.dtype(), [&[items], &plan.shape[..]].concat());
            let encoding = if dtype == DType::Bool { Encoding::Bits } else { Encoding::Plain };
            push(catalog, &name, dtype, &shape, encoding, values)?;
            if plan.kind.is_some() {
                let (shape, encoding) = ([self.rows + 1], offsets_encoding(&plan));
                push(catalog, &offsets_name, DType::I64, &shape, encoding, offsets)?;
                taken.insert(offsets_name);
            }
            taken.insert(name);
        }
        Ok(())
    }
}

fn offsets_encoding(plan: &Plan) -> Encoding {
    let of_list = |(_, step): &(usize, Step)| match *step {
        Step::List { width, len: None } => Some(Encoding::Offsets { width }),
        _ => None,
    };
    match plan.values {
        Values::Strings { width } => Encoding::Offsets { width },
        _ => plan.steps.iter().find_map(of_list).unwrap_or(Encoding::EvenOffsets),
    }
}

fn push(
    catalog: &mut Catalog,
    name: &str,
    dtype: DType,
    shape: &[usize],
    encoding: Encoding,
    chunks: Vec<Chunk>,
) -> Result<()> {
    let spans = chunks.iter().map(|chunk| chunk.bytes(encoding, dtype, 0..chunk.len));
    let stored = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
    let placement = (encoding != Encoding::Plain || chunks.len() > 1).then(|| {
        let formula = Formula::Chunks { encoding, chunks: Arc::new(chunks) };
        let computed = Some(Arc::new(Computed { formula, operands: Vec::new() }));
        Placement { computed, ..Placement::default() }
    });
    crate::tensor::Layout::contiguous(dtype, shape).map_err(|_| too_large().in_tensor(name))?;
    catalog.push(Entry { name, dtype, shape, stored, placement: placement.as_ref() }).map(drop)
}

fn sum(counts: impl IntoIterator<Item = usize>) -> Result<usize> {
    let total = counts.into_iter().try_fold(0, isize::checked_add_unsigned);
    total.map(|total| total as usize).ok_or_else(too_large)
}

fn too_large() -> Error {
    error!(Unsupported, "there are more rows or items than can be addressed")
}
