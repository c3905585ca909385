//! The form that `torch.save` wrote before PyTorch 1.6: five pickles, then the storages.

use hashbrown::HashMap;

use super::numpy;
use super::pickle::{self, Graph, Kind, Reader};
use super::storage::{Container, Location, StorageId};
use super::walk::Listing;
use crate::dtype::ByteOrder;
use crate::error::{Quoted, Result, bail, error};
use crate::format::{Catalog, Input};
use crate::limits::AllocBudget;

const VERSION: i64 = 1001;

/// Whether `head`, the first 24 bytes of a file or more, begins with the pickled magic number.
pub(crate) fn is_legacy(head: &[u8]) -> bool {
    const BINARY: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
    match head {
        [0x80, 4..=5, 0x95, framed @ ..] => {
            framed.get(8..).is_some_and(|it| it.starts_with(BINARY))
        }
        [0x80, 2..=5, rest @ ..] => rest.starts_with(BINARY),
        // Protocols 0 and 1 write the number out, and these are its first digits.
        _ => head.starts_with(b"L11954703714603880133335"),
    }
}

/// Reads a file for which [`is_legacy`] holds.
pub(crate) fn parse_legacy(input: &Input<'_>) -> Result<Catalog> {
    let len = input.source.len();
    let mut stream = input.source.reader(0..len);
    let mut reader = Reader::new(&mut stream, len, input.limits);
    let _magic = pickle::load(&mut reader)?;
    match pickle::load(&mut reader)?.root().kind() {
        Kind::Int(VERSION) => {}
        Kind::Int(other) => bail!(Unsupported, "its version is {other}; only {VERSION} is known"),
        _ => bail!(Malformed, "no version follows the magic number"),
    }
    // This tells of the machine that saved it, which wrote little-endian storages whatever it was.
    let _system = pickle::load(&mut reader)?;
    let graph = pickle::load(&mut reader)?;
    let keys = pickle::load(&mut reader)?;

    let storages = locate_storages(input, &graph, &keys, reader.position())?;
    let storage = |key: &str| {
        let missing = || error!(Malformed, "its storage, {}, is not in the file", Quoted(key));
        storages.get(key).cloned().ok_or_else(missing)
    };
    let (pickle, arrays) = (Location::plain(0..reader.position()), numpy::arrays_in_text(&graph)?);
    let container = Container { pickle, arrays, storage: &storage, byte_order: ByteOrder::Little };
    let mut listing = Listing::new(input);
    listing.add(&graph, &container, None)?;
    Ok(listing.finish())
}

/// Storages follow each other in the order of `keys`, each after a count of its elements. Only the
/// references in `graph` say how large an element is.
fn locate_storages<'k>(
    input: &Input<'_>,
    graph: &Graph,
    keys: &'k Graph,
    start: u64,
) -> Result<HashMap<&'k str, Location>> {
    let (mut declared, mut budget) = (HashMap::new(), AllocBudget::default());
    for id in graph.persistent_ids() {
        if let Some(storage) = StorageId::parse(id)? {
            budget.claim(AllocBudget::ITEM)?;
            declared.entry(storage.key).or_insert(storage);
        }
    }

    let not_keys = || error!(Malformed, "the last pickle is not a list of storage keys");
    let mut laid_out = Vec::new();
    let mut end = start;
    for key in keys.root().sequence().ok_or_else(not_keys)?.iter() {
        let key = key.text().ok_or_else(not_keys)?;
        let Some(storage) = declared.remove(key) else {
            bail!(Malformed, "storage {} is listed twice, or is never used", Quoted(key));
        };
        let start = end.saturating_add(8);
        end = start.saturating_add(storage.byte_len(storage.elements)?);
        laid_out.push((key, storage.elements, start..end));
    }
    input.source.check_range(0, end)?;

    let checked = laid_out.into_iter().map(|(key, elements, stored)| {
        let found = u64::from_le_bytes(input.source.read_array(stored.start - 8)?);
        if found != elements {
            bail!(
                Malformed,
                "storage {} should have {elements} elements and has {found}",
                Quoted(key)
            );
        }
        Ok((key, Location::plain(stored)))
    });
    checked.collect()
}
