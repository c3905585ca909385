//! Reading a safetensors header, with no allocation for each tensor.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::compact::Compact;
use super::{DTYPES, LONGEST_HEADER, METADATA_KEY, PREFIX_LEN, extras};
use crate::dtype::{DType, element_count};
use crate::error::{Error, Quoted, Result, bail, error, suggest};
use crate::format::json::Pairs;
use crate::format::{Catalog, Entry, Format, Input};
use crate::limits::{AllocBudget, Limits, expect_room, within};
use crate::storage::ReadAt;

/// There is no magic number, only a plausible length and then a brace.
pub(crate) fn is_likely(head: &[u8]) -> bool {
    let Some((len, json)) = head.split_first_chunk() else { return false };
    (2..1 << 32).contains(&u64::from_le_bytes(*len)) && json.trim_ascii_start().starts_with(b"{")
}

pub(crate) fn parse(input: &Input<'_>) -> Result<Catalog> {
    let catalog = salvage(input)?;
    if let Some((_, tail, _)) = catalog.unread().next() {
        bail!(
            Malformed,
            "{} bytes that belong to no tensor follow the last one; `tensorfile convert \
             --no-verify` can salvage the tensors",
            tail.end - tail.start
        );
    }
    Ok(catalog)
}

/// Like [`parse`], but bytes after the last tensor are only noted as unread.
pub(crate) fn salvage(input: &Input<'_>) -> Result<Catalog> {
    let Input { source, limits, .. } = *input;
    let header_len = u64::from_le_bytes(source.read_array(0)?);
    within!(limits.header_bytes, header_len, "bytes of header")?;
    if header_len > LONGEST_HEADER {
        bail!(Malformed, "a header of {header_len} bytes is past safetensors' {LONGEST_HEADER}");
    }
    let data_start = PREFIX_LEN + header_len;
    if data_start > source.len() {
        let missing = data_start - source.len();
        bail!(
            Truncated,
            "the file is cut short: {missing} bytes of its header are missing, and all the tensors \
             after; was a download interrupted?"
        );
    }
    let header = source.read_vec(PREFIX_LEN, header_len)?;
    let header =
        str::from_utf8(&header).map_err(|e| error!(Malformed, "the header is not UTF-8: {e}"))?;

    let json = header.trim_end_matches(' ');
    let reader = || Reader::new(input, data_start, json);
    let quick = reader()?.read_compact(json);
    quick.map_or_else(|| reader()?.read_any(json), Ok)?.finish(source, header)
}

struct Reader<'h> {
    catalog: Catalog,
    metadata: Option<Pairs<Text<'h>, AnyText<'h>>>,
    limits: Limits,
    file_len: u64,
    data_start: u64,
    data_end: u64,
    /// Whether each tensor so far began where the one before it ended.
    in_order: bool,
    /// Reused for each tensor.
    shape: Vec<usize>,
    /// Our own error, which cannot pass through serde's.
    failure: Option<Error>,
}

impl<'h> Reader<'h> {
    fn new(input: &Input<'_>, data_start: u64, json: &str) -> Result<Self> {
        let mut catalog = Catalog::new(Format::Safetensors, input);
        // Few entries are shorter than this, and the guess is bounded by the header.
        catalog.reserve(json.len() / 64)?;
        // serde copies a text that has escapes, and the whole header may be one.
        expect_room(3 * json.len() as u64)?;
        Ok(Self {
            catalog,
            metadata: None,
            limits: *input.limits,
            file_len: input.source.len(),
            data_start,
            data_end: data_start,
            in_order: true,
            shape: Vec::new(),
            failure: None,
        })
    }

    /// `None` if the header is spelled in an unusual way, or if anything is wrong with it.
    fn read_compact(mut self, json: &'h str) -> Option<Self> {
        let mut json = Compact(json);
        json.skip("{")?;
        loop {
            match json.key()? {
                METADATA_KEY if self.metadata.is_some() => return None,
                METADATA_KEY => self.metadata = Some(json.value()?),
                name => {
                    let (dtype, offsets) = json.entry(&mut self.shape, self.limits.rank)?;
                    self.push(name, dtype, offsets).ok()?;
                }
            }
            if json.skip(",").is_none() {
                return (json.0 == "}").then_some(self);
            }
        }
    }

    fn read_any(mut self, json: &'h str) -> Result<Self> {
        let mut json = serde_json::Deserializer::from_str(json);
        let Err(cause) = json.deserialize_map(&mut self).and_then(|()| json.end()) else {
            return Ok(self);
        };
        Err(self.failure.unwrap_or_else(|| error!(Malformed, "the header is not valid: {cause}")))
    }

    /// Counts the axes first, so that a header cannot make the shape take much memory.
    fn read_shape(&mut self, json: &str) -> Result<()> {
        let limits = &self.limits;
        within!(limits.rank, json.split(',').count() - usize::from(json == "[]"), "axes")?;
        let invalid = |cause| error!(Malformed, "its shape is not valid: {cause}");
        serde_json::from_str(json).map(|shape| self.shape = shape).map_err(invalid)
    }

    fn push(&mut self, name: &str, dtype: &str, [begin, end]: [u64; 2]) -> Result<()> {
        let dtype = parse_dtype(dtype)?;
        let (shape, limits) = (&self.shape, &self.limits);
        within!(limits.rank, shape.len(), "axes")?;
        // An entry that contradicts itself is no sign of a half download, wherever it ends.
        let Some(len) = end.checked_sub(begin) else {
            bail!(Malformed, "its bytes start at {begin}, after their end at {end}");
        };
        let needed = element_count(shape).and_then(|elements| dtype.byte_len(elements));
        let needed = needed.map_err(|error| error!(Malformed, "{}", error.message()))?;
        if needed != len {
            bail!(Malformed, "{dtype} {shape:?} takes {needed} bytes, but {len} are stored");
        }
        let stored = self.data_start.saturating_add(begin)..self.data_start.saturating_add(end);
        self.in_order &= stored.start == self.data_end;
        self.data_end = self.data_end.max(stored.end);
        // Past the end, read on, to learn how much is missing in all.
        if self.data_end <= self.file_len {
            self.catalog.push(Entry { name, dtype, shape, stored, placement: None })?;
        }
        Ok(())
    }

    fn finish(mut self, source: &dyn ReadAt, header: &str) -> Result<Catalog> {
        if self.data_end > self.file_len {
            return Err(Error::truncated(self.data_end, self.file_len));
        }
        if !self.in_order {
            check_tiling(&self.catalog, self.data_start)?;
        }
        // Zeros are what an in-place edit leaves if the power fails just as it starts.
        if !is_zeros(source, self.data_end..self.file_len)? {
            self.catalog.push_unread(self.data_end..self.file_len, "after the last tensor")?;
        }

        let metadata = self.metadata.map_or(Ok(Vec::new()), |Pairs(pairs)| pairs)?;
        let (mut found, mut budget) = (Vec::new(), AllocBudget::default());
        for (Text(key), AnyText(value)) in &metadata {
            budget.claim(AllocBudget::ITEM + key.len() + value.len())?;
            if key.starts_with(extras::PREFIX) {
                let place = || PREFIX_LEN + (value.as_ptr().addr() - header.as_ptr().addr()) as u64;
                found.push(extras::Found {
                    key,
                    value,
                    offset: matches!(value, Cow::Borrowed(_)).then(place),
                });
            } else {
                self.catalog.metadata.insert(&**key, &**value);
            }
        }
        extras::apply(&mut self.catalog, &found, header.len() as u64)?;
        Ok(self.catalog)
    }
}

fn parse_dtype(name: &str) -> Result<DType> {
    let found = DTYPES.iter().find(|(known, _)| *known == name).map(|&(_, dtype)| dtype);
    found.ok_or_else(|| {
        let advice = suggest(name, DTYPES.map(|(known, _)| known));
        error!(Unsupported, "safetensors has no dtype {}; {advice}", Quoted(name))
    })
}

fn check_tiling(catalog: &Catalog, data_start: u64) -> Result<()> {
    let range = |index| catalog.entry(index).stored;
    expect_room(catalog.len() as u64 * size_of::<(u64, u64, usize)>() as u64)?;
    let mut ranges: Vec<_> =
        (0..catalog.len()).map(|i| (range(i).start, range(i).end, i)).collect();
    ranges.sort_unstable();
    let mut expected = data_start;
    for (start, end, index) in ranges {
        if start != expected {
            let fault =
                if start < expected { "overlaps the tensor before it" } else { "leaves a hole" };
            let (start, expected) = (start - data_start, expected - data_start);
            let error =
                error!(Malformed, "it starts at {start} instead of {expected}, which {fault}");
            return Err(error.in_tensor(catalog.name(index)));
        }
        expected = end;
    }
    Ok(())
}

fn is_zeros(source: &dyn ReadAt, tail: Range<u64>) -> Result<bool> {
    const CHUNK: u64 = 1 << 20;
    for start in tail.clone().step_by(CHUNK as usize) {
        if source.read_vec(start, CHUNK.min(tail.end - start))?.iter().any(|&byte| byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

impl<'h> Visitor<'h> for &mut Reader<'h> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'h>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(Text(name)) = members.next_key()? {
            if name == METADATA_KEY {
                let pairs = members.next_value::<Option<Pairs<_, _>>>()?;
                if self.metadata.replace(pairs.unwrap_or(Pairs(Ok(Vec::new())))).is_some() {
                    return Err(de::Error::duplicate_field(METADATA_KEY));
                }
                continue;
            }
            let pushed = match members.next_value_seed(Fields) {
                Ok((Text(dtype), shape, offsets)) => {
                    self.read_shape(shape.get()).and_then(|()| self.push(&name, &dtype, offsets))
                }
                Err(cause) => {
                    Err(error!(Malformed, "its entry in the header is not valid: {cause}"))
                }
            };
            if let Err(error) = pushed {
                self.failure = Some(error.in_tensor(&name));
                return Err(de::Error::custom("see the failure"));
            }
        }
        Ok(())
    }
}

/// Reads a tensor's dtype, its shape as it is written, and its offsets.
struct Fields;

impl<'h> de::DeserializeSeed<'h> for Fields {
    type Value = (Text<'h>, &'h RawValue, [u64; 2]);

    fn deserialize<D: Deserializer<'h>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_map(self)
    }
}

impl<'h> Visitor<'h> for Fields {
    type Value = (Text<'h>, &'h RawValue, [u64; 2]);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with a dtype, a shape and data_offsets")
    }

    fn visit_map<A: MapAccess<'h>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let (mut dtype, mut shape, mut offsets) = (None, None, None);
        while let Some(Text(key)) = members.next_key()? {
            let repeated = match &*key {
                "dtype" => dtype.replace(members.next_value()?).is_some(),
                "shape" => shape.replace(members.next_value()?).is_some(),
                "data_offsets" => offsets.replace(members.next_value()?).is_some(),
                _ => members.next_value().map(|IgnoredAny| false)?,
            };
            if repeated {
                return Err(de::Error::custom(format_args!("`{key}` is given twice")));
            }
        }
        let missing = de::Error::missing_field;
        Ok((
            dtype.ok_or_else(|| missing("dtype"))?,
            shape.ok_or_else(|| missing("shape"))?,
            offsets.ok_or_else(|| missing("data_offsets"))?,
        ))
    }
}

/// A string that borrows from the header unless it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'h>(#[serde(borrow)] Cow<'h, str>);

/// A value of the metadata. It should be a string, but some writers put numbers and lists there,
/// which are taken as their JSON.
struct AnyText<'h>(Cow<'h, str>);

impl<'h> Deserialize<'h> for AnyText<'h> {
    fn deserialize<D: Deserializer<'h>>(input: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(input)?.get();
        match json.starts_with('"') {
            true => {
                serde_json::from_str(json).map(|Text(text)| Self(text)).map_err(de::Error::custom)
            }
            false => Ok(Self(json.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::Limits;

    const USUAL: &str = concat!(
        r#"{"__metadata__":{"k": "a\"b"},"layers.10.wéight":{"dtype":"F32","shape":[2,10],"#,
        r#""data_offsets":[0,80]},"":{"dtype":"U8","shape":[],"data_offsets":[80,81]},"#,
        r#""z":{"dtype":"BF16","shape":[0],"data_offsets":[81,81]}}"#,
    );

    /// What the quick way and the general way each make of a header.
    fn both_ways(json: &str) -> [Option<String>; 2] {
        let input = Input { source: &&[0; 4096][..], file_name: None, limits: &Limits::default() };
        let describe = |Reader { catalog, metadata, data_end, in_order, .. }: Reader<'_>| {
            let entries: Vec<_> = (0..catalog.len()).map(|index| catalog.entry(index)).collect();
            let pairs = metadata.iter().flat_map(|pairs| pairs.0.as_ref().unwrap());
            let pairs: Vec<_> = pairs.map(|(k, v)| (&k.0, &v.0)).collect();
            format!("{entries:?} {pairs:?} {data_end} {in_order}")
        };
        let reader = || Reader::new(&input, 0, json).unwrap();
        [reader().read_compact(json), reader().read_any(json).ok()].map(|way| way.map(describe))
    }

    #[test]
    fn the_quick_way_takes_the_usual_spelling() {
        let [quick, general] = both_ways(USUAL);
        assert!(quick.as_ref().is_some_and(|found| found.contains("layers.10.wéight")));
        assert_eq!(quick, general);
    }

    #[test]
    fn whatever_the_quick_way_takes_it_reads_as_serde_does() {
        let marks = r#"0 1 - . e , : " \ \n [ ] { } é 18446744073709551616 "__metadata__":{},"#;
        let mut taken = 0;
        for (at, old) in USUAL.char_indices() {
            let (before, after) = (&USUAL[..at], &USUAL[at + old.len_utf8()..]);
            for mark in marks.split(' ').chain(["", " ", "\n", "\0", "\x1f"]) {
                for json in
                    [format!("{before}{mark}{after}"), format!("{before}{old}{mark}{after}")]
                {
                    let [quick, general] = both_ways(&json);
                    assert!(quick.is_none() || quick == general, "{json}");
                    taken += usize::from(quick.is_some());
                }
            }
        }
        assert!(taken > 2 * USUAL.len(), "{taken}");
    }
}
