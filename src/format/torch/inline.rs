//! Elements that lie in the pickle itself: as bytes, or as text in protocols 0 to 2.

use std::borrow::Cow;
use std::ops::Range;

use encoding_rs::mem::{convert_utf8_to_latin1_lossy, encode_latin1_lossy, is_str_latin1};
use hashbrown::HashMap;

use super::pickle::{Graph, Id, Kind, Object};
use super::storage::{Location, View};
use super::{numpy, rebuild};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::Extracted;
use crate::storage::ReadAt;

/// Enough for any element.
const ALIGNMENT: usize = 16;

/// The most bytes of a scalar that are decoded. Only text comes near it.
const LONGEST_SCALAR: usize = 1024;

/// Finds the bytes of one pickle's arrays and pickled storages.
pub struct Inline<'a> {
    /// What the pickle was read from, and where in the file that is.
    source: &'a dyn ReadAt,
    location: Location,
    /// What had to be decoded. A text is there once, however often it is used.
    decoded: Extracted,
    /// Where each text's bytes are among those, unless it is not Latin-1.
    places: HashMap<Id, Option<Range<u64>>>,
}

/// Some of the bytes of a pickle, or of those that were decoded from it.
pub struct Bytes {
    pub range: Range<u64>,
    is_decoded: bool,
}

impl<'a> Inline<'a> {
    /// Decodes, into memory, the elements that `graph` holds as text.
    pub fn new(graph: &Graph, source: &'a dyn ReadAt, location: Location) -> Result<Self> {
        let (mut decoded, mut places) = (Vec::new(), HashMap::new());
        let data =
            graph.records().filter_map(|it| numpy::data(it).or(rebuild::pickled_storage(it)));
        for data in data.filter(|data| data.place().is_none()) {
            let (object, is_latin1) = latin1_text(data).map_or((data, false), |text| (text, true));
            let Some(written) = held(object).filter(|_| !places.contains_key(&object.id())) else {
                continue;
            };
            let start = decoded.len().next_multiple_of(ALIGNMENT);
            let end = start + written.len();
            decoded
                .try_reserve(end - decoded.len())
                .map_err(|_| Error::out_of_memory(end as u64))?;
            decoded.resize(end, 0);
            let out = &mut decoded[start..];
            let len = match is_latin1 {
                true => (object.text().filter(|text| is_str_latin1(text)))
                    .map(|text| convert_utf8_to_latin1_lossy(text.as_bytes(), out)),
                false => {
                    out.copy_from_slice(written);
                    Some(written.len())
                }
            };
            decoded.truncate(start + len.unwrap_or(0));
            places.insert(object.id(), len.map(|len| start as u64..(start + len) as u64));
        }
        Ok(Self { source, location, decoded: Extracted::new(decoded), places })
    }

    /// The bytes that `data` stands for.
    pub fn find(&self, data: Object<'_>) -> Option<Bytes> {
        // Empty bytes are pickled as a call of their class, which dill looks up by its name.
        let is_empty = data.record().filter(|call| call.args.is_empty()).is_some_and(|call| {
            let looked_up = || call.callee.record()?.args.get(0)?.text();
            call.callee.global().map(|(_, class)| class).or_else(looked_up) == Some("bytes")
        });
        if let Some(range) = data.place().or(is_empty.then_some(0..0)) {
            return Some(Bytes { range, is_decoded: false });
        }
        let range = self.places.get(&latin1_text(data).unwrap_or(data).id())?.clone()?;
        Some(Bytes { range, is_decoded: true })
    }

    /// Copies the first `most` bytes, or all if there are fewer.
    pub fn read_start(&self, Bytes { range, is_decoded }: &Bytes, most: u64) -> Result<Vec<u8>> {
        let source = if *is_decoded { &self.decoded.as_ref() } else { self.source };
        source.read_vec(range.start, most.min(range.end - range.start))
    }

    /// The bytes as little-endian, row-major elements.
    pub fn view(
        &self,
        Bytes { range, is_decoded }: Bytes,
        dtype: DType,
        shape: Vec<usize>,
    ) -> View {
        let Location { stored, deflated, crc32 } = &self.location;
        if !is_decoded && deflated.is_none() && crc32.is_none() {
            let own = stored.start + range.start..stored.start + range.end;
            return View::new(Location::plain(own), dtype, shape);
        }
        let extracted = is_decoded.then(|| self.decoded.clone());
        View { extracted, skip: range.start, ..View::new(self.location.clone(), dtype, shape) }
    }
}

/// The bytes that `data` stands for, if they are few.
pub fn short_bytes(data: Object<'_>) -> Option<Cow<'_, [u8]>> {
    let Some(text) = latin1_text(data) else {
        return held(data).filter(|&bytes| bytes.len() <= LONGEST_SCALAR).map(Cow::from);
    };
    let is_short = |text: &&str| text.len() <= LONGEST_SCALAR && is_str_latin1(text);
    text.text().filter(is_short).map(encode_latin1_lossy)
}

/// Whether `object` is bytes, in any protocol.
pub fn is_bytes(object: Object<'_>) -> bool {
    matches!(object.kind(), Kind::Bytes) || latin1_text(object).is_some()
}

/// Python 3 pickles bytes in protocols 0 to 2 as a call that encodes this text in Latin-1.
pub fn latin1_text(object: Object<'_>) -> Option<Object<'_>> {
    let call = object.record().filter(|it| it.callee.global() == Some(("_codecs", "encode")))?;
    let [text, encoding] = call.args.first()?;
    matches!(encoding.text()?, "latin1" | "latin-1").then_some(text)
}

/// A string of Python 2 is bytes, even if they happen to be UTF-8.
fn held(object: Object<'_>) -> Option<&[u8]> {
    object.bytes().or_else(|| object.text().map(str::as_bytes))
}
