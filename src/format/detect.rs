//! Telling what a file is: by its content, then by its name.

use super::zip::Archive;
use super::{Catalog, Input, ShardIndex, dataset_files, gguf, npy, npz, safetensors, torch};
use crate::error::{Error, Result, bail, error};

const HEAD_BYTES: u64 = 4096;

/// What a file turned out to be.
pub(crate) enum Parsed {
    Tensors(Box<Catalog>),
    Index(ShardIndex),
    /// It must be inflated, and then parsed again.
    Gzip,
}

pub(crate) fn parse(input: &Input<'_>) -> Result<Parsed> {
    let head = &input.source.read_vec(0, input.source.len().min(HEAD_BYTES))?[..];
    let tensors = |catalog: Result<Catalog>| catalog.map(Box::new).map(Parsed::Tensors);
    match head {
        [] => bail!(Truncated, "the file is empty"),
        _ if head.starts_with(npy::MAGIC) => return tensors(npy::parse(input)),
        _ if head.starts_with(gguf::MAGIC) => return tensors(gguf::parse(input)),
        _ if torch::is_legacy(head) => return tensors(torch::parse_legacy(input)),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] if !safetensors::is_likely(head) => {
            return tensors(parse_zip(input));
        }
        _ => {}
    }

    // The rest have short magic numbers or none, so one may look like another until it is parsed.
    let as_safetensors = safetensors::is_likely(head).then(|| safetensors::parse(input));
    if let Some(Ok(catalog)) = as_safetensors {
        return tensors(Ok(catalog));
    }
    let as_dataset = dataset_files::parse(input, head);
    if let Some(Ok(catalog)) = as_dataset {
        return tensors(Ok(catalog));
    }
    match (as_safetensors, impostor(head), as_dataset) {
        (Some(failure), ..) => tensors(failure),
        _ if head.starts_with(&[0x1f, 0x8b, 8]) => Ok(Parsed::Gzip),
        (_, Some(what), _) => bail!(UnknownFormat, "this is {what}"),
        (.., Some(failure)) => tensors(failure),
        _ if ShardIndex::is_likely(head) => ShardIndex::parse(input).map(Parsed::Index),
        // Nothing else wants it, so it is safetensors whose length is damaged.
        _ if head.get(8..10) == Some(b"{\"") => tensors(safetensors::parse(input)),
        _ => Err(unknown(input, head)),
    }
}

fn parse_zip(input: &Input<'_>) -> Result<Catalog> {
    let archive = Archive::read(input)?;
    match torch::is_checkpoint(&archive) {
        true => torch::parse(input, &archive),
        false => npz::parse(input, &archive),
    }
}

/// Names the things that turn up where tensors were expected.
fn impostor(head: &[u8]) -> Option<&'static str> {
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    let starts =
        |prefix: &[u8]| text.get(..prefix.len()).is_some_and(|s| s.eq_ignore_ascii_case(prefix));
    let is_tar = head.get(257..262) == Some(b"ustar");
    Some(match head {
        _ if starts(b"version https://git-lfs") => {
            "a Git LFS pointer, not the data that it points to; run `git lfs pull`"
        }
        _ if [&b"<!doctype html"[..], b"<html", b"<head", b"<body"].into_iter().any(starts) => {
            "an HTML page, not tensors; a download may have saved a login or error page"
        }
        _ if starts(b"<?xml") => "an XML document, not tensors; a download may have saved an error",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file, which cannot be read",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "compressed with zstd; decompress it first",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "compressed with xz; decompress it first",
        _ if is_tar && head.chunks(512).any(|block| block.starts_with(b"sys_info\0")) => {
            "a checkpoint in the tar form of the earliest PyTorch releases, which cannot be read; \
             load it in PyTorch and save it again"
        }
        _ if is_tar => "a tar archive; unpack it first",
        _ => return None,
    })
}

fn unknown(input: &Input<'_>, head: &[u8]) -> Error {
    // A file cut before its ninth byte shows nothing but its name.
    if head.len() <= 8 && input.file_name.and_then(super::Format::for_path).is_some() {
        return error!(
            Truncated,
            "the file is cut short: its {} bytes end inside the header",
            head.len()
        );
    }
    let start = match head.iter().all(|&byte| byte == 0) {
        true => format!("{} zeros, as an unfinished download may", head.len()),
        false => format!("\"{}\"", head[..head.len().min(16)].escape_ascii()),
    };
    error!(
        UnknownFormat,
        "no known format starts with {start}; if the file is bare elements with no header, give \
         its dtype and shape"
    )
}
