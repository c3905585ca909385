//! The files around a checkpoint's pickle: the zip, which `torch.save` writes today and TorchScript
//! shares, and the legacy form from before PyTorch 1.6, which is five pickles and then the storages.

use hashbrown::{HashMap, HashSet};

use super::inline::Inline;
use super::pickle::{self, Graph, Kind, Reader};
use super::storage::{Container, Location, StorageId};
use super::tar;
use super::walk::Listing;
use crate::dtype::ByteOrder;
use crate::error::{Quoted, Result, bail, error};
use crate::format::detect::{Evidence, Probe};
use crate::format::zip::{Archive, Member};
use crate::format::{Catalog, Format, Input};
use crate::limits::AllocBudget;

const LEGACY_VERSION: i64 = 1001;

/// The members of a zip that only describe the checkpoint.
const BOOKKEEPING: [&str; 6] = [
    "byteorder",
    "version",
    ".data/version",
    ".data/serialization_id",
    ".format_version",
    ".storage_alignment",
];

pub(in crate::format) fn detect(file: &Probe<'_>) -> Option<Evidence> {
    let is_checkpoint = |archive| folders(archive).next().is_some();
    let is_zip = file.is_zip() && file.zip().is_ok_and(is_checkpoint);
    let is_tar = file.is_tar() && tar::is_checkpoint(&file.head);
    let has_magic = is_zip || is_legacy(&file.head);
    has_magic.then_some(Evidence::Magic).or(is_tar.then_some(Evidence::Container))
}

pub(in crate::format) fn parse(file: &Probe<'_>) -> Result<Catalog> {
    if is_legacy(&file.head) {
        parse_legacy(file.input)
    } else if file.is_tar() {
        tar::parse(file.input)
    } else {
        parse_zip(file.input, file.zip()?)
    }
}

fn parse_zip(input: &Input<'_>, archive: &Archive) -> Result<Catalog> {
    let folder = match folders(archive).take(2).collect::<Vec<_>>()[..] {
        [folder] => folder,
        [first, second] => bail!(
            Unsupported,
            "the zip holds more than one checkpoint, in {} and {}",
            Quoted(first),
            Quoted(second)
        ),
        _ => bail!(Malformed, "the zip has no `data.pkl`"),
    };
    let find = |name: &str| archive.find(&format!("{folder}{name}"));
    let byte_order = find("byteorder").map_or(Ok(ByteOrder::Little), |it| byte_order(input, it))?;

    let mut listing = Listing::new(Format::Torch, input);
    let mut used: HashSet<String> = BOOKKEEPING.map(String::from).into();
    // TorchScript keeps the tensors of frozen and traced code in a second pickle.
    for (stem, prefix) in [("data", None), ("constants", Some("constants"))] {
        let Some(member) = find(&format!("{stem}.pkl")) else { continue };
        let bytes = &member.read(input)?[..];
        let graph = pickle::load(&mut Reader::new(&bytes, 0..member.len, input.limits))?;
        let storage = |key: &str| match find(&format!("{stem}/{key}")) {
            Some(member) => Location::of(member),
            None => bail!(Malformed, "its storage, {}, is not in the zip", Quoted(key)),
        };
        let inline = Inline::new(&graph, &bytes, Location::of(member)?)?;
        let container = Container { storage: &storage, byte_order, ..Container::new(inline) };
        listing.add(&graph, graph.root(), &container, prefix)?;
        let storages = graph.persistent_ids().filter_map(|id| StorageId::parse(id).ok()?);
        let members = storages.map(|storage| format!("{stem}/{}", storage.key));
        used.extend(members.filter(|name| find(name).is_some()).chain([format!("{stem}.pkl")]));
    }
    let mut catalog = listing.finish();
    let is_used = |it: &Member| it.name.strip_prefix(folder).is_some_and(|it| used.contains(it));
    archive.note_unread(&mut catalog, is_used)?;
    Ok(catalog)
}

/// The folders, each with its final slash, that hold a checkpoint.
///
/// PyTorch names the folder for the file as it was first saved. Zipping its contents again can put
/// them deeper or at the top, where a `data.pkl` alone says too little.
fn folders(archive: &Archive) -> impl Iterator<Item = &str> {
    let folders = archive.members().iter().filter_map(|it| it.name.strip_suffix("data.pkl"));
    folders.filter(|folder| match *folder {
        "" => archive.find("version").or_else(|| archive.find(".data/version")).is_some(),
        // TorchScript lets its user add files of any name under `extra`.
        _ => folder.ends_with('/') && !folder.ends_with("/extra/"),
    })
}

fn byte_order(input: &Input<'_>, member: &Member) -> Result<ByteOrder> {
    match &member.read_start(input, 16)?[..] {
        b"little" => Ok(ByteOrder::Little),
        b"big" => Ok(ByteOrder::Big),
        other => {
            let other = String::from_utf8_lossy(other);
            bail!(Malformed, "the byte order is {}, not \"little\" or \"big\"", Quoted(&other))
        }
    }
}

/// Whether `head`, the first 24 bytes of a file or more, begins with the pickled magic number.
pub(super) fn is_legacy(head: &[u8]) -> bool {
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

fn parse_legacy(input: &Input<'_>) -> Result<Catalog> {
    let len = input.source.len();
    let mut reader = Reader::new(input.source, 0..len, input.limits);
    let [graph, keys] = load_legacy(&mut reader)?;
    let storages = locate_storages(input, &graph, &keys, reader.position())?;
    let storage = |key: &str| {
        let missing = || error!(Malformed, "its storage, {}, is not in the file", Quoted(key));
        storages.get(key).cloned().ok_or_else(missing)
    };
    let inline = Inline::new(&graph, input.source, Location::plain(0..reader.position()))?;
    let container = Container { storage: &storage, ..Container::new(inline) };
    let mut listing = Listing::new(Format::Torch, input);
    listing.add(&graph, graph.root(), &container, None)?;
    let mut catalog = listing.finish();
    let end = storages.values().map(|it| it.stored.end).fold(reader.position(), u64::max);
    catalog.push_unread(end..len, "after the checkpoint")?;
    Ok(catalog)
}

/// Reads the five pickles of the legacy form. Gives the object, and the keys of its storages.
pub(super) fn load_legacy(reader: &mut Reader<'_>) -> Result<[Graph; 2]> {
    let _magic = pickle::load(reader)?;
    match pickle::load(reader)?.root().kind() {
        Kind::Int(LEGACY_VERSION) => {}
        Kind::Int(other) => {
            bail!(Unsupported, "its version is {other}; only {LEGACY_VERSION} is known")
        }
        _ => bail!(Malformed, "no version follows the magic number"),
    }
    // This tells of the machine that saved it, which wrote little-endian storages whatever it was.
    let _system = pickle::load(reader)?;
    Ok([pickle::load(reader)?, pickle::load(reader)?])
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
    if let Some(cache) = input.source.as_header_cache() {
        cache.expect(laid_out.iter().map(|(.., stored)| stored.start - 8..stored.start));
    }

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
