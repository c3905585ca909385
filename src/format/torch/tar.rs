//! The tar form of the earliest PyTorch releases, which torchvision's first ResNets have.
//!
//! Its members `storages` and `tensors` each give a count and then that many records, partly
//! pickled and partly raw. The member `pickle` refers to the records by their keys.

use std::ops::Range;

use hashbrown::HashMap;

use super::inline::Inline;
use super::pickle::{self, Graph, Kind, Object, Reader};
use super::storage::{Container, Location, StorageId, View, too_large};
use super::walk::Listing;
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::{Catalog, Format, Input};
use crate::limits::{AllocBudget, within};

const BLOCK: u64 = 512;
const MEMBERS: [&str; 4] = ["sys_info", "pickle", "tensors", "storages"];

/// Storages and tensors, by key.
pub type Saved = HashMap<i64, View>;

/// Whether the start of a tar names one of a checkpoint's members.
pub fn is_checkpoint(head: &[u8]) -> bool {
    head.chunks(BLOCK as usize).any(|block| block.starts_with(b"sys_info\0"))
}

pub fn parse(input: &Input<'_>) -> Result<Catalog> {
    let mut listing = Listing::new(Format::Torch, input);
    let [_, pickle, tensors, storages] = find_members(input, listing.catalog_mut())?;
    let reader = |member: Option<Range<u64>>, name| match member {
        Some(bytes) => Ok(Reader::new(input.source, bytes, input.limits)),
        None => bail!(
            Malformed,
            "the tar looks like a checkpoint, but has no member {name:?}; if it is cut short, \
             download it again, and otherwise load it in PyTorch and save it again"
        ),
    };
    let mut saved = Saved::new();
    read_storages(&mut reader(storages, "storages")?, &mut saved)?;
    read_tensors(&mut reader(tensors, "tensors")?, &mut saved)?;

    let graph = pickle::load(&mut reader(pickle, "pickle")?)?;
    let inline = Inline::new(&graph, input.source, Location::plain(0..input.source.len()))?;
    let container = Container { saved: Some(&saved), ..Container::new(inline) };
    listing.add(&graph, graph.root(), &container, None)?;
    Ok(listing.finish())
}

/// The storage or tensor that a persistent id stands for. A tuple stands for a module's class.
pub fn lookup(saved: &Saved, id: Object<'_>) -> Option<Result<View>> {
    id.sequence().is_none().then(|| get(saved, id).cloned())
}

fn get<'s>(saved: &'s Saved, id: Object<'_>) -> Result<&'s View> {
    let key = key(id)?;
    saved.get(&key).ok_or_else(|| error!(Malformed, "nothing is saved under the key {key}"))
}

fn key(object: Object<'_>) -> Result<i64> {
    let key = match object.kind() {
        Kind::Int(key) => Some(key),
        _ => object.text().filter(|text| text.len() <= 20).and_then(|text| text.parse().ok()),
    };
    key.ok_or_else(|| error!(Malformed, "a key of a storage or a tensor is not a number"))
}

/// Where each of [`MEMBERS`] is. Other members, and whatever follows the tar, are noted as unread.
fn find_members(input: &Input<'_>, catalog: &mut Catalog) -> Result<[Option<Range<u64>>; 4]> {
    // Writers pad a tar with zeros, to a multiple of this.
    const RECORD: u64 = 20 * BLOCK;
    let (mut found, mut at, len) = ([const { None }; 4], 0, input.source.len());
    while at < len {
        let header: [u8; BLOCK as usize] = input.source.read_array(at)?;
        if header == [0; BLOCK as usize] {
            let end = (at + 2 * BLOCK).next_multiple_of(RECORD);
            catalog.push_unread(end..len, "after the tar")?;
            break;
        }
        let field = |range: Range<usize>| {
            let bytes = header[range].split(|&byte| byte == 0).next().unwrap_or_default();
            String::from_utf8_lossy(bytes)
        };
        let (name, size) = (field(0..100), field(124..136));
        let size = u64::from_str_radix(size.trim(), 8).or_else(|_| match size.trim() {
            "" => Ok(0),
            _ => bail!(Malformed, "the tar has no member's header at byte {at}"),
        })?;
        let bytes = at + BLOCK..at + BLOCK + size;
        input.source.check_range(bytes.start, size)?;
        at = bytes.end.next_multiple_of(BLOCK);
        let unused = match MEMBERS.iter().position(|known| *known == name) {
            // The next member's extended attributes.
            _ if matches!(header[156], b'x' | b'g') => None,
            Some(position) => found[position].replace(bytes),
            None => Some(bytes),
        };
        if let Some(bytes) = unused {
            catalog.push_unread(bytes, &format!("in the tar member {}", Quoted(&name)))?;
        }
    }
    Ok(found)
}

/// Each is a key, a device and a class, then a count of elements and the elements. A list of the
/// storages that are parts of others follows.
fn read_storages(reader: &mut Reader<'_>, saved: &mut Saved) -> Result<()> {
    let mut budget = AllocBudget::default();
    for _ in 0..count(reader)? {
        let record = pickle::load(reader)?;
        let [id, _device, class] = fields(record.root())?;
        let (_module, class) = class.global().ok_or_else(bad_record)?;
        let elements = u64::from_le_bytes(reader.array()?);
        let storage = StorageId { key: "", class, elements, window: None };
        let location = Location::plain(reader.skip(storage.byte_len(elements)?)?);
        budget.claim(size_of::<View>() + AllocBudget::ITEM)?;
        saved.insert(key(id)?, View::new(location, storage.dtype()?, vec![narrow(elements)?]));
    }
    let parts: Graph = pickle::load(reader)?;
    for part in parts.root().sequence().ok_or_else(bad_record)?.iter() {
        let [id, whole, start, len] = fields(part)?;
        let [start, len] = [start, len].map(|number| number.count().ok_or_else(bad_record));
        let part = get(saved, whole)?.clone().strided(start?, vec![narrow(len?)?], vec![1])?;
        budget.claim(size_of::<View>() + AllocBudget::ITEM)?;
        saved.insert(key(id)?, part);
    }
    Ok(())
}

/// Each is a key, a storage's key and a class, then a rank, the shape, the strides and an offset.
fn read_tensors(reader: &mut Reader<'_>, saved: &mut Saved) -> Result<()> {
    let (limits, mut budget) = (reader.limits, AllocBudget::default());
    for _ in 0..count(reader)? {
        let record = pickle::load(reader)?;
        let [id, storage] = fields(record.root())?;
        // The rank is written as eight bytes, of which only four mean anything.
        let rank = u64::from_le_bytes(reader.array()?) & u64::from(u32::MAX);
        within!(limits.rank, rank, "axes")?;
        let mut number = || reader.array().map(u64::from_le_bytes);
        let mut axes = || (0..rank).map(|_| narrow(number()?)).collect::<Result<Vec<_>>>();
        let (mut shape, mut strides) = (axes()?, axes()?);
        // There were no scalars yet: no axes meant no elements.
        if shape.is_empty() {
            (shape, strides) = (vec![0], vec![1]);
        }
        budget.claim(size_of::<View>() + AllocBudget::ITEM + 2 * size_of_val(&*shape))?;
        let tensor = get(saved, storage)?.clone().strided(number()?, shape, strides)?;
        saved.insert(key(id)?, tensor);
    }
    Ok(())
}

fn count(reader: &mut Reader<'_>) -> Result<u64> {
    let (count, limits) = (pickle::load(reader)?.root().count(), reader.limits);
    let count = count.ok_or_else(bad_record)?;
    within!(limits.tensors, count, "tensors").map(|()| count)
}

fn fields<const N: usize>(record: Object<'_>) -> Result<[Object<'_>; N]> {
    record.sequence().and_then(|items| items.first()).ok_or_else(bad_record)
}

fn narrow(number: u64) -> Result<usize> {
    usize::try_from(number).map_err(|_| too_large())
}

fn bad_record() -> Error {
    error!(Malformed, "the checkpoint's list of storages or tensors has a record of unknown form")
}
