//! The zip form, which `torch.save` writes today and TorchScript shares.

use super::numpy;
use super::pickle::{self, Reader};
use super::storage::{Container, Location};
use super::walk::Listing;
use crate::dtype::ByteOrder;
use crate::error::{Quoted, Result, bail};
use crate::format::zip::{Archive, Member};
use crate::format::{Catalog, Input};

/// Whether a zip is a checkpoint.
pub(crate) fn is_checkpoint(archive: &Archive) -> bool {
    folders(archive).next().is_some()
}

/// Reads a zip for which [`is_checkpoint`] holds.
pub(crate) fn parse(input: &Input<'_>, archive: &Archive) -> Result<Catalog> {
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

    let mut listing = Listing::new(input);
    // TorchScript keeps the tensors of frozen and traced code in a second pickle.
    for (stem, prefix) in [("data", None), ("constants", Some("constants"))] {
        let Some(member) = find(&format!("{stem}.pkl")) else { continue };
        let graph = {
            let bytes = member.read(input)?;
            pickle::load(&mut Reader::new(&mut &bytes[..], member.len, input.limits))?
        };
        let storage = |key: &str| match find(&format!("{stem}/{key}")) {
            Some(member) => location(member),
            None => bail!(Malformed, "its storage, {}, is not in the zip", Quoted(key)),
        };
        let (pickle, arrays) = (location(member)?, numpy::arrays_in_text(&graph)?);
        let container = Container { pickle, arrays, storage: &storage, byte_order };
        listing.add(&graph, &container, prefix)?;
    }
    Ok(listing.finish())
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

fn location(member: &Member) -> Result<Location> {
    Ok(Location { stored: member.stored()?, deflated: member.deflated, crc32: member.crc32 })
}
