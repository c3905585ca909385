//! Megatron's indexed dataset: an `.idx` that says where each sequence lies in a `.bin` of tokens.
//!
//! fairseq's index has the same magic and version but no documents. Its length tells it apart.

use std::ffi::OsString;
use std::path::Path;

use super::{Run, axis_len, end_of, push_runs};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Result, bail, error};
use crate::format::detect::Probe;
use crate::format::{Catalog, Companions, External, Format, Input, TensorSpec};

pub const MAGIC: &[u8] = b"MMIDIDX\0\0";
pub const OLD_MAGIC: &[u8] = b"TNTIDX\0\0";
const VERSION_AT: u64 = 9;
const DTYPE_AT: u64 = 17;
const SEQUENCES_AT: u64 = 18;
const DOCUMENTS_AT: u64 = 26;

/// How many sequences are checked to lie end to end.
const SAMPLED_SEQUENCES: u64 = 1024;

pub(in crate::format) fn parse(Probe { input, head, .. }: &Probe<'_>) -> Result<Catalog> {
    if head.starts_with(OLD_MAGIC) {
        bail!(
            Unsupported,
            "this is the older TNTIDX index of fairseq and Megatron; only MMIDIDX can be read"
        );
    }
    let number = |offset| input.source.read_array(offset).map(u64::from_le_bytes);
    let version = number(VERSION_AT)?;
    if version != 1 {
        bail!(Unsupported, "a Megatron index of version {version} cannot be read; version 1 can");
    }
    let sequences = &[number(SEQUENCES_AT)?];
    let documents;
    let mut runs = vec![
        Run { name: "lengths", dtype: DType::I32, shape: sequences },
        Run { name: "offsets", dtype: DType::I64, shape: sequences },
    ];
    let mut start = DOCUMENTS_AT;
    let is_fairseq = end_of(start, &runs) == input.source.len();
    if !is_fairseq {
        (documents, start) = ([number(DOCUMENTS_AT)?], DOCUMENTS_AT + 8);
        runs.push(Run { name: "documents", dtype: DType::I64, shape: &documents });
        // Nothing but the length says that a set is multimodal.
        if end_of(start, &runs) < input.source.len() {
            runs.push(Run { name: "modes", dtype: DType::I8, shape: sequences });
        }
    }
    let catalog = Catalog::new(Format::Megatron, input);
    let mut catalog = push_runs(catalog, input, start, &runs, ByteOrder::Little)?;

    let [code] = input.source.read_array(DTYPE_AT)?;
    let index = Index { input, start, count: sequences[0] };
    let tokens = index.tokens(meanings(code, is_fairseq)?)?;
    let tokens = External {
        file: tokens_file(input)?,
        spec: tokens,
        offset: 0,
        ends_file: true,
        confines_links: false,
    };
    catalog.companions = Companions::External(vec![tokens]);
    Ok(catalog)
}

/// The dtypes that a code has stood for, today's first.
fn meanings(code: u8, is_fairseq: bool) -> Result<&'static [DType]> {
    Ok(match code {
        1 => &[DType::U8],
        2 => &[DType::I8],
        3 => &[DType::I16],
        4 => &[DType::I32],
        5 => &[DType::I64],
        7 if !is_fairseq => &[DType::F32, DType::F64],
        6 | 7 => &[DType::F64, DType::F32],
        8 => &[DType::U16],
        9 => &[DType::U32],
        10 => &[DType::U64],
        _ => bail!(Malformed, "{code} is not a Megatron dtype code (1 to 10)"),
    })
}

fn tokens_file(input: &Input<'_>) -> Result<OsString> {
    let name = Path::new(input.file_name.unwrap_or_default());
    match name.extension() {
        Some(idx) if idx == "IDX" => Ok(name.with_extension("BIN").into()),
        Some(idx) if idx.eq_ignore_ascii_case("idx") => Ok(name.with_extension("bin").into()),
        _ => bail!(
            FileNotFound,
            "this is a Megatron index, and its tokens in NAME.bin can be found only if it is opened \
             as NAME.idx"
        ),
    }
}

/// The lengths and offsets, which are known to lie within the file.
struct Index<'a> {
    input: &'a Input<'a>,
    start: u64,
    count: u64,
}

impl Index<'_> {
    /// The length in tokens and the offset in bytes of `count` sequences from `first`.
    fn sequences(&self, first: u64, count: u64) -> Result<Vec<(i128, i128)>> {
        let source = self.input.source;
        let lengths = source.read_vec(self.start + 4 * first, 4 * count)?;
        let offsets = source.read_vec(self.start + 4 * self.count + 8 * first, 8 * count)?;
        let lengths = lengths.as_chunks().0.iter().map(|&len| i32::from_le_bytes(len).into());
        let offsets = offsets.as_chunks().0.iter().map(|&at| i64::from_le_bytes(at).into());
        Ok(lengths.zip(offsets).collect())
    }

    /// Describes the `.bin`, with the first of `dtypes` whose size the offsets bear out.
    fn tokens(&self, dtypes: &[DType]) -> Result<TensorSpec> {
        let sample = self.sequences(0, self.count.min(SAMPLED_SEQUENCES))?;
        let last = self.sequences(self.count.saturating_sub(1), self.count.min(1))?;
        let (last_len, last_offset) = last.first().copied().unwrap_or_default();
        let described = |&dtype: &DType| {
            let size = dtype.block_bytes() as i128;
            let follows = |end, &(len, at)| (at == end && len >= 0).then_some(end + len * size);
            let sample_end = sample.iter().try_fold(0, follows)?;
            let end = last_offset + last_len * size;
            let len =
                u64::try_from(end / size).ok().filter(|_| end % size == 0 && end >= sample_end)?;
            Some(TensorSpec::new("tokens", dtype, &[axis_len(len)]))
        };
        dtypes.iter().find_map(described).ok_or_else(|| {
            error!(
                Malformed,
                "the index's offsets are not those of its sequences of {} laid end to end; it is \
                 damaged, cut short, or from a fork with other dtype codes",
                dtypes[0]
            )
        })
    }
}
