//! Naming a dataset's exact rows, so that another process can open the same ones.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::folder;
use super::manifest::id_text;
use super::order::mix;
use super::source::{Segment, Source, SourceKind};
use super::table::{Selection, Windows};
use crate::error::{Result, bail, error};
use crate::format::Format;
use crate::storage::MapPermit;
use crate::store::OpenOptions;

const VERSION: u64 = 1;

/// The most parts whose lengths are listed, which keeps a reference under a kilobyte.
const LISTED_PARTS: usize = 16;

/// What [`Dataset::open`](super::Dataset::open) opens: any path, or the very rows that a dataset
/// had when it gave its [`reference`](super::Dataset::reference).
///
/// Opening the latter fails with [`Conflict`](crate::ErrorKind::Conflict) if the dataset has been
/// replaced. Rows committed since are left out until a refresh. Only where a dataset of more than
/// 16 parts has grown elsewhere than at its end is that a conflict too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    sources: Vec<(PathBuf, Option<Pin>)>,
    pub(super) selection: Selection,
}

/// How a source stood.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Pin {
    id: String,
    rows: usize,
    /// Of the identity and the length of each segment that has rows.
    digest: u64,
    /// The same in full, if they are few.
    listed: Option<Vec<(u32, usize)>>,
}

impl<P: AsRef<Path>> From<P> for Reference {
    fn from(path: P) -> Self {
        Self { sources: vec![(path.as_ref().to_owned(), None)], selection: Selection::default() }
    }
}

type EncodedPin = (String, usize, u64, Option<Vec<(u32, usize)>>);
type EncodedSource = (String, Vec<u8>, Option<EncodedPin>);
type Encoded = (u64, Vec<EncodedSource>, Option<Vec<String>>, Option<(usize, usize)>);

impl Reference {
    /// Bytes to send to another process: the paths, and some hundreds more for each at most.
    pub fn to_bytes(&self) -> Vec<u8> {
        let encode = |(path, pin): &(PathBuf, Option<Pin>)| -> EncodedSource {
            let pin = pin.clone().map(|pin| (pin.id, pin.rows, pin.digest, pin.listed));
            match path.to_str() {
                Some(text) => (text.to_owned(), Vec::new(), pin),
                None => (String::new(), path.as_os_str().as_encoded_bytes().to_vec(), pin),
            }
        };
        let sources: Vec<_> = self.sources.iter().map(encode).collect();
        let windows = self.selection.windows.map(|Windows { length, stride }| (length, stride));
        json!([VERSION, sources, self.selection.columns, windows]).to_string().into_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave. Touches no file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (version, sources, columns, windows): Encoded = serde_json::from_slice(bytes)
            .map_err(|why| error!(Malformed, "this is not a reference to a dataset: {why}"))?;
        if version != VERSION {
            bail!(
                Unsupported,
                "the reference has version {version}; version {VERSION} can be read"
            );
        }
        if sources.is_empty() {
            bail!(Malformed, "the reference names no dataset");
        }
        let decode = |(text, bytes, pin): EncodedSource| {
            let path = if bytes.is_empty() { text.into() } else { path_from_bytes(bytes)? };
            Ok((path, pin.map(|(id, rows, digest, listed)| Pin { id, rows, digest, listed })))
        };
        let windows = windows.map(|(length, stride)| Windows { length, stride });
        let sources = sources.into_iter().map(decode).collect::<Result<_>>()?;
        Ok(Self { sources, selection: Selection { columns, windows } })
    }

    pub(super) fn to(sources: &[Source], selection: &Selection) -> Result<Self> {
        let pinned = |source: &Source| match (source.path(), &source.kind) {
            (None, _) | (_, SourceKind::Store(Format::Headerless | Format::Dataset)) => bail!(
                Unsupported,
                "this dataset was made from a store that a path alone does not open; pass the \
                 store itself to the other process"
            ),
            (Some(path), _) => Ok((path.to_owned(), Some(Pin::of(source)))),
        };
        let sources = sources.iter().map(pinned).collect::<Result<_>>()?;
        Ok(Self { sources, selection: selection.clone() })
    }

    pub(super) fn open(
        &self,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<Vec<Source>> {
        let open = |(path, pin): &(PathBuf, Option<Pin>)| {
            let source = Source::open(path, options, permit)?;
            match pin {
                Some(pin) => pin.rewind(source).map_err(|error| error.in_file(&**path)),
                None => Ok(source),
            }
        };
        self.sources.iter().map(open).collect()
    }
}

impl Pin {
    fn of(source: &Source) -> Self {
        let filled = source.segments.iter().filter(|segment| segment.rows > 0);
        let digest =
            |digest, segment: &Segment| mix(mix(digest ^ tag(segment)) ^ segment.rows as u64);
        let listed = filled.clone().map(|segment| (tag(segment) as u32, segment.rows));
        Self {
            id: id_text(source.id),
            rows: filled.clone().map(|segment| segment.rows).sum(),
            digest: filled.clone().fold(0, digest),
            listed: (filled.count() <= LISTED_PARTS).then(|| listed.collect()),
        }
    }

    /// Leaves out the rows that have been committed since.
    fn rewind(&self, mut source: Source) -> Result<Source> {
        let path = source.path().unwrap_or(Path::new("")).to_owned();
        if id_text(source.id) != self.id {
            return Err(folder::replaced(&path));
        }
        let mut left = self.rows;
        if let SourceKind::Folder { .. } = source.kind {
            for segment in &mut source.segments {
                let rows = self.listed.as_ref().map_or(left, |listed| {
                    let entry = listed.iter().find(|(known, _)| *known == tag(segment) as u32);
                    entry.map_or(0, |&(_, rows)| rows.min(left))
                });
                *segment = segment.prefix(rows.min(segment.rows))?;
                left -= segment.rows;
            }
        }
        if Self::of(&source) != *self {
            bail!(
                Conflict,
                "the dataset's parts have changed since the reference was made, so its rows would \
                 not be the same; refresh the dataset and make a new one"
            );
        }
        Ok(source)
    }
}

/// Tells a segment from the others, and from any that may take its place.
fn tag(segment: &Segment) -> u64 {
    let name = segment.part.as_deref().unwrap_or_default();
    name.bytes().fold(segment.id as u64, |tag, byte| mix(tag ^ u64::from(byte)))
}

#[cfg(unix)]
fn path_from_bytes(bytes: Vec<u8>) -> Result<PathBuf> {
    Ok(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes).into())
}

#[cfg(not(unix))]
fn path_from_bytes(_: Vec<u8>) -> Result<PathBuf> {
    bail!(Unsupported, "on this platform a reference can only hold paths that are valid Unicode")
}
