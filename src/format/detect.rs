//! Telling what a file is: by its content, then by its name.

use std::cell::OnceCell;
use std::path::Path;
use std::str::FromStr;

use super::table::TABLE;
use super::zip::{self, Archive};
use super::{Catalog, Format, Input, ShardIndex, safetensors};
use crate::error::{Error, Result, bail, error};
use crate::text::parse_name;

const HEAD_BYTES: u64 = 4096;

/// What a file turned out to be.
pub(crate) enum Parsed {
    Tensors(Box<Catalog>),
    Index(ShardIndex),
    /// It must be inflated, and then parsed again.
    Gzip,
}

/// What says that a file is of some format, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// A few bytes that other files may start with by chance.
    ShortMagic,
    Extension,
    /// A plausible header with no magic number. If it does not parse, weaker evidence is tried.
    Structure,
    /// The magic number of a container, such as a zip, that other formats use too.
    Container,
    Magic,
}

/// A file that is to be recognized and parsed.
pub(super) struct Probe<'a> {
    pub input: &'a Input<'a>,
    /// Its first 4,096 bytes, or all if it has fewer.
    pub head: Vec<u8>,
    zip: OnceCell<Archive>,
}

impl<'a> Probe<'a> {
    pub fn new(input: &'a Input<'a>) -> Result<Self> {
        let head = input.source.read_vec(0, input.source.len().min(HEAD_BYTES))?;
        Ok(Self { input, head, zip: OnceCell::new() })
    }

    pub fn has_magic(&self, magic: &[u8]) -> Option<Evidence> {
        self.head.starts_with(magic).then_some(Evidence::Magic)
    }

    pub fn has_extension_of(&self, format: Format) -> Option<Evidence> {
        let named = Format::named_by(Path::new(self.input.file_name?));
        (named == Some(format)).then_some(Evidence::Extension)
    }

    /// The file's extension in lower case, or nothing.
    pub fn extension(&self) -> String {
        let extension = self.input.file_name.and_then(|name| Path::new(name).extension()?.to_str());
        extension.unwrap_or_default().to_ascii_lowercase()
    }

    /// The length of a safetensors header can spell a zip's magic number.
    pub fn is_zip(&self) -> bool {
        matches!(self.head[..], [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..])
            && !safetensors::is_likely(&self.head)
    }

    /// A tar has its magic number after a name, where a small file of another format has data.
    pub fn is_tar(&self) -> bool {
        self.head.get(257..262) == Some(b"ustar")
            && !self.is_zip()
            && !safetensors::is_likely(&self.head)
    }

    /// The zip's directory, which is read once for all the formats that ask.
    pub fn zip(&self) -> Result<&Archive> {
        match self.zip.get() {
            Some(archive) => Ok(archive),
            None => Archive::read(self.input).map(|archive| self.zip.get_or_init(|| archive)),
        }
    }

    /// The format with the strongest evidence, of at most `most`.
    pub fn best_match(&self, most: Evidence) -> Option<(Evidence, Format)> {
        let found = TABLE.iter().filter_map(|(format, row)| Some(((row.detect)(self)?, *format)));
        found.filter(|&(evidence, _)| evidence <= most).max_by_key(|&(evidence, _)| evidence)
    }
}

pub(crate) fn parse(input: &Input<'_>) -> Result<Parsed> {
    let file = Probe::new(input)?;
    let head = &file.head[..];
    if head.is_empty() {
        bail!(Truncated, "the file is empty");
    }
    let parse_as = |format: Format| (format.row().parse)(&file).map(Box::new).map(Parsed::Tensors);
    let weak_failure = match file.best_match(Evidence::Magic) {
        Some((Evidence::Magic | Evidence::Container, format)) => return parse_as(format),
        Some((Evidence::Structure, format)) => {
            return parse_as(format).or_else(|failure| {
                let weaker = file.best_match(Evidence::Extension);
                weaker.and_then(|(_, format)| parse_as(format).ok()).ok_or(failure)
            });
        }
        Some((_, format)) => match parse_as(format) {
            Ok(parsed) => return Ok(parsed),
            Err(failure) => Some(failure),
        },
        None => None,
    };
    match (other_file_type(&file), weak_failure) {
        _ if head.starts_with(&[0x1f, 0x8b, 8]) => Ok(Parsed::Gzip),
        (Some(what), _) => bail!(UnknownFormat, "this is {what}"),
        (_, Some(failure)) => Err(failure),
        _ if ShardIndex::is_likely(head) => ShardIndex::parse(input).map(Parsed::Index),
        // Nothing else wants it, so it is safetensors whose length is damaged.
        _ if head.get(8..10) == Some(b"{\"") => parse_as(Format::Safetensors),
        _ => Err(unknown(input, head)),
    }
}

/// Like [`parse`], but bytes after the last tensor of safetensors are only noted as unread.
pub(crate) fn salvage(input: &Input<'_>) -> Result<Parsed> {
    parse(input).or_else(|error| {
        safetensors::salvage(input).map(Box::new).map(Parsed::Tensors).map_err(|_| error)
    })
}

/// Looks for damage in what holds a file's tensors, which neither parsing nor checksums show.
pub(crate) fn check_container(input: &Input<'_>) -> Result<()> {
    if Probe::new(input)?.is_zip() { zip::check_names(input.source) } else { Ok(()) }
}

/// Names the things that turn up where tensors were expected.
fn other_file_type(file: &Probe<'_>) -> Option<&'static str> {
    let head = &file.head[..];
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    let starts =
        |prefix: &[u8]| text.get(..prefix.len()).is_some_and(|s| s.eq_ignore_ascii_case(prefix));
    Some(match head {
        _ if starts(b"version https://git-lfs") => {
            "a Git LFS pointer, not the data that it points to; run `git lfs pull`"
        }
        _ if starts(b"# xet version") => {
            "a Xet pointer, not the data that it points to; download it"
        }
        _ if starts(b"/annex/objects/") => {
            "a git-annex pointer, not the data that it points to; run `git annex get`"
        }
        _ if starts(b"outs:") && text.windows(4).any(|bytes| bytes == b"md5:") => {
            "a DVC pointer, not the data that it points to; run `dvc pull`"
        }
        _ if head.starts_with(b"XSym\n") || head.starts_with(b"!<symlink>") || is_path(head) => {
            "a symbolic link that was saved as text, not the file that it points to; copy that \
             file, or check it out again with `core.symlinks` on"
        }
        _ if [&b"<!doctype html"[..], b"<html", b"<head", b"<body"].into_iter().any(starts) => {
            "an HTML page, not tensors; a download may have saved a login or error page"
        }
        _ if starts(b"<?xml") => "an XML document, not tensors; a download may have saved an error",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file, which cannot be read",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "compressed with zstd; decompress it first",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "compressed with xz; decompress it first",
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, ..] => {
            "compressed with bzip2; decompress it first"
        }
        [0x04, 0x22, 0x4d, 0x18, ..] => "compressed with LZ4; decompress it first",
        [b'7', b'z', 0xbc, 0xaf, 0x27, 0x1c, ..] => "a 7z archive; unpack it first",
        [b'R', b'a', b'r', b'!', 0x1a, 7, ..] => "a RAR archive; unpack it first",
        [b'P', b'A', b'R', b'1' | b'E', ..] => {
            "a Parquet file, which cannot be read; load it with pyarrow, and give its batches to \
             `Dataset.from_batches`"
        }
        _ if file.is_tar() => "a tar archive; unpack it first",
        _ => return None,
    })
}

/// Whether a whole file is one line that spells a path, which is how Git checks out a link where it
/// may not make one.
fn is_path(head: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(head.trim_ascii_end()) else { return false };
    let names_a_file = text.contains('/') || Format::named_by(Path::new(text)).is_some();
    let is_stray = |c: char| c.is_control() || "\"<>{}".contains(c);
    head.len() < 1024 && names_a_file && !text.contains(is_stray) && !text.contains(": ")
}

fn unknown(input: &Input<'_>, head: &[u8]) -> Error {
    // A file cut before its ninth byte shows nothing but its name.
    if head.len() <= 8 && input.file_name.and_then(Format::for_path).is_some() {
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

/// Reads a format's [`name`](Self::name), in any case.
impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_name("format", text, TABLE.iter().map(|(format, row)| (row.name, *format)))
    }
}
