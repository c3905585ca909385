//! What we add to a safetensors file, under `tensorfile.*` keys of its metadata.
//!
//! Other tools copy metadata when they rewrite a file, so the extras record the length of the
//! header that they were written for, and are ignored in any other.

use std::fmt::Write as _;

use crate::error::{Quoted, Result, bail, check_version, error};
use crate::format::json::{Pairs, expect_room_to_parse};
use crate::format::{Catalog, Checksum, Entry};

pub(crate) const PREFIX: &str = "tensorfile.";
pub(super) const VERSION: &str = "tensorfile.version";
pub(super) const HEADER_LEN: &str = "tensorfile.header_bytes";
/// For each tensor in the header's order: a flag, then its CRC-32 as eight hexadecimal digits.
pub(super) const CHECKSUMS: &str = "tensorfile.crc32";
/// A JSON object from each further name to the stored tensor that it stands for.
pub(super) const ALIASES: &str = "tensorfile.aliases";
/// Owned by the tree layer, which passes it in with the rest of the metadata.
pub(crate) const TREE: &str = "tensorfile.tree";
/// The key and value that we add to the extras if the metadata lacks that key.
pub(crate) const FORMAT: (&str, &str) = ("format", "pt");
/// Present when [`FORMAT`] was our addition, and so is not shown as the user's.
pub(crate) const FORMAT_IS_OURS: &str = "tensorfile.added_format";

pub(super) const CURRENT_VERSION: u64 = 1;

const KNOWN: u8 = b'=';
/// Written over a checksum's flag before its tensor is changed in place.
pub(crate) const UNKNOWN: u8 = b'?';
const CHECKSUM_LEN: usize = 9;

/// One of the extras as it was found.
pub(super) struct Found<'h> {
    pub key: &'h str,
    pub value: &'h str,
    /// Where the value lies in the file, if it is written there without escapes.
    pub offset: Option<u64>,
}

pub(super) fn encode_checksums(checksums: impl Iterator<Item = Option<u32>>) -> String {
    checksums.fold(String::new(), |mut text, checksum| {
        let flag = char::from(if checksum.is_some() { KNOWN } else { UNKNOWN });
        let _infallible = write!(text, "{flag}{:08x}", checksum.unwrap_or(0));
        text
    })
}

/// Adds the extras to a catalog that holds the header's tensors, if they were written for it.
pub(super) fn apply(catalog: &mut Catalog, found: &[Found<'_>], header_len: u64) -> Result<()> {
    let get = |key| found.iter().rfind(|extra| extra.key == key);
    let number = |key| get(key).and_then(|extra| extra.value.parse::<u64>().ok());
    let (Some(version), true) = (number(VERSION), number(HEADER_LEN) == Some(header_len)) else {
        return Ok(());
    };
    check_version("the file has tensorfile extras of", version, CURRENT_VERSION)?;
    if let Some(&Found { value, offset: Some(offset), .. }) = get(CHECKSUMS) {
        // Another count means that the header was rewritten, and is as long only by chance.
        if value.len() != catalog.len() * CHECKSUM_LEN {
            return Ok(());
        }
        apply_checksums(catalog, value, offset)?;
    }
    if let Some(aliases) = get(ALIASES) {
        apply_aliases(catalog, aliases.value)?;
    }
    if get(FORMAT_IS_OURS).is_some() {
        catalog.metadata.remove(FORMAT.0);
    }
    catalog.tree = get(TREE).map(|tree| tree.value.to_owned());
    Ok(())
}

fn apply_checksums(catalog: &mut Catalog, text: &str, offset: u64) -> Result<()> {
    for (index, [flag, digits @ ..]) in
        text.as_bytes().as_chunks::<CHECKSUM_LEN>().0.iter().enumerate()
    {
        let crc32 = digits
            .iter()
            .try_fold(0, |crc, &digit| Some(crc << 4 | char::from(digit).to_digit(16)?));
        let flag_offset = Some(offset + (index * CHECKSUM_LEN) as u64);
        match (*flag, crc32) {
            (KNOWN, Some(crc32)) => catalog.set_checksum(index, Checksum { crc32, flag_offset })?,
            (UNKNOWN, _) => {}
            _ => {
                return Err(
                    error!(Damaged, "its checksum is garbled").in_tensor(catalog.name(index))
                );
            }
        }
    }
    Ok(())
}

fn apply_aliases(catalog: &mut Catalog, json: &str) -> Result<()> {
    expect_room_to_parse(json.as_bytes())?;
    let Pairs::<String, String>(aliases) = serde_json::from_str(json)
        .map_err(|cause| error!(Malformed, "{ALIASES} is not valid: {cause}"))?;
    let stored_tensors = catalog.len();
    for (name, target) in &aliases? {
        let Some(index) = catalog.find(target).filter(|&index| index < stored_tensors) else {
            bail!(
                Malformed,
                "{} is an alias of {}, which is not stored",
                Quoted(name),
                Quoted(target)
            );
        };
        let Entry { dtype, shape, stored, .. } = catalog.entry(index);
        let shape = &shape.to_vec();
        let alias = catalog.push(Entry { name, dtype, shape, stored, placement: None })?;
        catalog.aliases.push((alias, index));
        if let Some(checksum) = catalog.checksum(index) {
            catalog.set_checksum(alias, checksum)?;
        }
    }
    Ok(())
}
