//! Models that are split over files called `STEM-00001-of-00003.gguf` and so on.

use std::ffi::{OsStr, OsString};

use crate::error::{Result, bail};
use crate::format::{Catalog, Companions, Format, Metadata, Value};

/// Counted from 0, though file names count from 1.
const POSITION_KEY: &str = "split.no";
const COUNT_KEY: &str = "split.count";
const TENSORS_KEY: &str = "split.tensors.count";

/// These describe a file rather than its model, so they are not carried into a new one.
pub(super) const KEYS: [&str; 3] = [POSITION_KEY, COUNT_KEY, TENSORS_KEY];

/// The position of a file among its model's and their number, if there are several.
fn place(metadata: &Metadata) -> Result<Option<(u64, u64)>> {
    let number = |key| metadata.get(key).and_then(Value::as_u64);
    match (number(POSITION_KEY), number(COUNT_KEY)) {
        // Merging leaves a count of 0 behind.
        (_, None | Some(0 | 1)) => Ok(None),
        (Some(position), Some(count)) if position < count && count <= u16::MAX.into() => {
            Ok(Some((position, count)))
        }
        (_, Some(count)) => bail!(
            Malformed,
            "{COUNT_KEY} is {count}, but it should fit 16 bits and {POSITION_KEY} should be less"
        ),
    }
}

pub(super) fn companions(metadata: &Metadata, file_name: Option<&OsStr>) -> Result<Companions> {
    let Some((position, count)) = place(metadata)? else { return Ok(Companions::None) };
    let ending = |position: u64| format!("-{:05}-of-{count:05}", position + 1);
    let names = file_name.and_then(|name| {
        let (name, own) = (name.as_encoded_bytes(), ending(position));
        let at = name.windows(own.len()).rposition(|part| part == own.as_bytes())?;
        let (stem, extension) = (&name[..at], &name[at + own.len()..]);
        (0..count).map(|i| os_string([stem, ending(i).as_bytes(), extension].concat())).collect()
    });
    match names {
        Some(names) => Ok(Companions::Splits(names)),
        None => bail!(
            FileNotFound,
            "this is part {} of a model split over {count} files, and the others can be found only \
             if it is opened by a name that ends in {}.gguf",
            position + 1,
            ending(position)
        ),
    }
}

/// Checks that a file is the one that belongs at `position`, from 0, among `count` splits.
pub(crate) fn check_split(catalog: &Catalog, position: usize, count: usize) -> Result<()> {
    let found = match place(&catalog.metadata)?.filter(|_| catalog.format == Format::Gguf) {
        Some(place) if place == (position as u64, count as u64) => return Ok(()),
        Some((position, count)) => format!("part {} of {count}", position + 1),
        None => "no part of one".to_owned(),
    };
    bail!(
        Malformed,
        "it should be part {} of {count} of a split GGUF, but is {found}",
        position + 1
    )
}

/// Checks that the splits, once joined, hold as many tensors as the first says.
pub(crate) fn check_joined(catalog: &Catalog) -> Result<()> {
    let found = catalog.members() as u64;
    match catalog.metadata.get(TENSORS_KEY).and_then(Value::as_u64) {
        Some(promised) if promised != found => bail!(
            Malformed,
            "the parts hold {found} tensors, not {promised}; do they come from different splits?"
        ),
        _ => Ok(()),
    }
}

#[cfg(unix)]
fn os_string(bytes: Vec<u8>) -> Option<OsString> {
    Some(std::os::unix::ffi::OsStringExt::from_vec(bytes))
}

#[cfg(not(unix))]
fn os_string(bytes: Vec<u8>) -> Option<OsString> {
    String::from_utf8(bytes).ok().map(OsString::from)
}
