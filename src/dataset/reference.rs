//! Naming a dataset's exact rows, so that another process can open the same ones.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

use super::folder;
use super::manifest::id_text;
use super::order::mix;
use super::source::{RowGroup, RowSource, SourceKind};
use super::table::{Selection, Windows};
use crate::error::{Quoted, Result, bail, error};
use crate::format::Format;
use crate::format::json::expect_room_to_parse;
use crate::storage::remote::side_by_side;
use crate::storage::{Locking, MapPermit, Origin};
use crate::store::{OpenOptions, Source, SourceMaker, Store};

const VERSION: u64 = 1;

/// What [`Dataset::open`](super::Dataset::open) opens: any path or [`Source`], or the very rows that a dataset
/// had when it gave its [`reference`](super::Dataset::reference).
///
/// Opening the latter fails with [`Conflict`](crate::ErrorKind::Conflict) if the dataset has been
/// replaced. Rows committed since are left out until a refresh.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    sources: Vec<Entry>,
    pub(super) selection: Selection,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    path: PathBuf,
    /// If so, the path is a folder's location and a name in it. It is never opened as a path.
    is_remote: bool,
    pin: Option<Pin>,
    /// What to open in place of the path. It is not among the reference's bytes.
    given: Option<Given>,
}

struct Given(AssertUnwindSafe<SourceMaker>);

impl Given {
    fn new(source: Source<'_>) -> Self {
        Self(AssertUnwindSafe(source.into_maker()))
    }
}

impl Clone for Given {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.clone()))
    }
}

impl PartialEq for Given {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Given {}

impl fmt::Debug for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a source")
    }
}

/// How a source stood.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Pin {
    /// A store's is followed by `@` and its version, by which another machine knows its own copy.
    id: String,
    /// Of the identity and the length of each group that has rows.
    digest: u64,
    lengths: Lengths,
}

impl<P: AsRef<Path>> From<P> for Reference {
    fn from(path: P) -> Self {
        let entry = Entry { path: path.as_ref().into(), is_remote: false, pin: None, given: None };
        Self { sources: vec![entry], selection: Selection::default() }
    }
}

impl From<Source<'_>> for Reference {
    fn from(source: Source<'_>) -> Self {
        let (files, path) = source.location().ok().flatten().unwrap_or_default();
        let (is_remote, given) = (!files.is_local(), Some(Given::new(source)));
        let entry = Entry { path, is_remote, pin: None, given };
        Self { sources: vec![entry], selection: Selection::default() }
    }
}

type EncodedPin = (String, u64, String);
type EncodedSource = (String, Vec<u8>, Option<EncodedPin>);
type Encoded = (u64, Vec<EncodedSource>, Option<Vec<String>>, Option<(usize, usize)>);

impl Reference {
    /// Bytes to send to another process: for each source its path, about a hundred more, and a few
    /// for each of its parts. Parts with consecutive numbers and equal lengths count as one.
    pub fn to_bytes(&self) -> Vec<u8> {
        let encode = |Entry { path, pin, .. }: &Entry| -> EncodedSource {
            let pin = pin.clone().map(|pin| (pin.id, pin.digest, pin.lengths.to_string()));
            match path.to_str() {
                Some(text) => (text.to_owned(), Vec::new(), pin),
                None => (String::new(), path.as_os_str().as_encoded_bytes().to_vec(), pin),
            }
        };
        let sources: Vec<_> = self.sources.iter().map(encode).collect();
        let windows = self.selection.windows.map(|Windows { length, stride }| (length, stride));
        let are_remote: Vec<bool> = self.sources.iter().map(|entry| entry.is_remote).collect();
        let mut fields =
            vec![json!(VERSION), json!(sources), json!(self.selection.columns), json!(windows)];
        // A release that knows no remote datasets refuses a fifth field.
        fields.extend(are_remote.contains(&true).then(|| json!(are_remote)));
        Value::Array(fields).to_string().into_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave. Touches no file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let malformed = |why| error!(Malformed, "this is not a reference to a dataset: {why}");
        expect_room_to_parse(bytes)?;
        let mut encoded: Value = serde_json::from_slice(bytes).map_err(malformed)?;
        if let Some(version) = encoded[0].as_u64().filter(|&version| version != VERSION) {
            bail!(
                Unsupported,
                "the reference has version {version}, and this release of tensorfile reads version \
                 {VERSION}; upgrade tensorfile"
            );
        }
        let fields = encoded.as_array_mut().filter(|fields| fields.len() == 5);
        let are_remote = fields.and_then(Vec::pop).map(serde_json::from_value::<Vec<bool>>);
        let (_, sources, columns, windows): Encoded =
            serde_json::from_value(encoded).map_err(malformed)?;
        if sources.is_empty() {
            bail!(Malformed, "the reference names no dataset");
        }
        let are_remote = are_remote.transpose().map_err(malformed)?;
        let are_remote = are_remote.unwrap_or_else(|| vec![false; sources.len()]);
        if are_remote.len() != sources.len() {
            bail!(Malformed, "the reference does not say which of its datasets are remote");
        }
        let decode = |((text, bytes, pin), is_remote): (EncodedSource, bool)| {
            let path = if bytes.is_empty() { text.into() } else { path_from_bytes(bytes)? };
            let pin = pin.map(|(id, digest, lengths)| {
                Lengths::parse(&lengths).map(|lengths| Pin { id, digest, lengths })
            });
            Ok(Entry { path, is_remote, pin: pin.transpose()?, given: None })
        };
        let windows = windows.map(|(length, stride)| Windows { length, stride });
        let sources = sources.into_iter().zip(are_remote).map(decode).collect::<Result<_>>()?;
        Ok(Self { sources, selection: Selection { columns, windows } })
    }

    /// Gives each remote dataset that this names the source that `source_at` makes for its
    /// [path](super::Dataset::path). Without one it does not open: a reference holds no credentials,
    /// and makes no request unasked. Local paths are left as they are.
    pub fn with_sources(
        mut self,
        mut source_at: impl FnMut(&str) -> Result<Source<'static>>,
    ) -> Result<Self> {
        for entry in self.sources.iter_mut().filter(|entry| entry.is_remote) {
            entry.given = Some(Given::new(source_at(&entry.path.to_string_lossy())?));
        }
        Ok(self)
    }

    /// Whether this is a path, and not the rows of a dataset that was open before.
    pub(super) fn is_path(&self) -> bool {
        self.sources.iter().all(|entry| entry.pin.is_none())
    }

    pub(super) fn to(sources: &[RowSource], selection: &Selection) -> Result<Self> {
        let pinned = |source: &RowSource| match (source.path(), &source.kind) {
            (None, _) | (_, SourceKind::Store(Format::Headerless | Format::Dataset)) => bail!(
                Unsupported,
                "this dataset was made from a store that a path alone does not open; pass the \
                 store itself to the other process"
            ),
            (Some(path), _) => Ok(Entry {
                path: path.to_owned(),
                is_remote: !source.files.is_local(),
                pin: Some(Pin::portable(source, path)),
                given: None,
            }),
        };
        let sources = sources.iter().map(pinned).collect::<Result<_>>()?;
        Ok(Self { sources, selection: selection.clone() })
    }

    pub(super) fn open(
        &self,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<Vec<RowSource>> {
        let open = |Entry { path, is_remote, pin, given }: &Entry| {
            let source = match given {
                Some(Given(make)) => make.0()?,
                None if *is_remote => {
                    let why = "it is remote; give it a source with `Reference::with_sources`";
                    return Err(error!(InvalidInput, "{why}").in_file(&**path));
                }
                None => path.into(),
            };
            let source = RowSource::open(source, options, permit)?;
            match pin {
                Some(pin) => pin.rewind(source, options).map_err(|error| error.in_file(&**path)),
                None => Ok(source),
            }
        };
        match self.sources.iter().all(|entry| entry.is_remote) {
            true => side_by_side(&self.sources, open),
            false => self.sources.iter().map(open).collect(),
        }
    }
}

impl Pin {
    fn of(source: &RowSource) -> Self {
        let filled = source.groups.iter().filter(|group| group.rows > 0);
        let digest = |digest, group: &RowGroup| mix(mix(digest ^ tag(group)) ^ group.rows as u64);
        Self {
            id: id_text(source.id),
            digest: filled.clone().fold(0, digest),
            lengths: Lengths::of(filled.map(|group| (name(group), group.rows))),
        }
    }

    fn portable(source: &RowSource, path: &Path) -> Self {
        let pin = Self::of(source);
        // The version that a server gave holds on every machine.
        let needs_samples =
            |store: &Arc<Store>| !store.inventory().all_origins().all(Origin::has_remote_version);
        let store = store_of(source, path, &OpenOptions::new()).filter(needs_samples);
        match store.and_then(|store| store.version().ok()) {
            Some(version) => Self { id: format!("{}@{version}", pin.id), ..pin },
            None => pin,
        }
    }

    /// Leaves out the rows that have been committed since.
    fn rewind(&self, mut source: RowSource, options: &OpenOptions) -> Result<RowSource> {
        let path = source.path().unwrap_or(Path::new("")).to_owned();
        if let Some((id, version)) = self.id.split_once('@') {
            let has_version = |store: Arc<Store>| store.has_version(&version.parse()?);
            let is_same = id == id_text(source.id)
                || store_of(&source, &path, options).map_or(Ok(false), has_version)?;
            return if is_same { Ok(source) } else { Err(folder::replaced(&path)) };
        }
        if id_text(source.id) != self.id {
            return Err(folder::replaced(&path));
        }
        if let SourceKind::Folder { .. } = source.kind {
            let shorten = |it: &RowGroup| it.prefix(self.lengths.rows(name(it)).min(it.rows));
            source.groups = source.files.map(&source.groups, shorten)?;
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

/// The store that `source` was made from, opened again, if `path` still leads to it.
fn store_of(source: &RowSource, path: &Path, options: &OpenOptions) -> Option<Arc<Store>> {
    match &source.kind {
        SourceKind::Folder { .. } => return None,
        SourceKind::Arrow { files: store, .. } | SourceKind::RemoteStore { store, .. } => {
            return Some(store.clone());
        }
        SourceKind::Store(_) => {}
    }
    let mut options = options.clone();
    options.locking = Locking::Skip;
    let store = options.open_unmapped(path).ok()?;
    (u128::from(store.fingerprint()) == source.id).then(|| Arc::new(store))
}

/// Tells a group from the others, and from any that may take its place.
fn tag(group: &RowGroup) -> u64 {
    name(group).bytes().fold(group.id as u64, |tag, byte| mix(tag ^ u64::from(byte)))
}

fn name(group: &RowGroup) -> &str {
    group.part.as_deref().unwrap_or_default()
}

#[cfg(unix)]
fn path_from_bytes(bytes: Vec<u8>) -> Result<PathBuf> {
    Ok(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes).into())
}

#[cfg(not(unix))]
fn path_from_bytes(_: Vec<u8>) -> Result<PathBuf> {
    bail!(Unsupported, "on this platform a reference can only hold paths that are valid Unicode")
}

/// The number of rows in each of a dataset's parts, in few bytes.
///
/// A part goes by a key that is made from its name, so that names with consecutive numbers have
/// consecutive keys. As text, `a1:5*3,7` gives 5 rows to the three parts from the key `a1` on, and
/// 7 to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Lengths(
    /// In the order of their keys.
    Vec<Run>,
);

/// Parts with consecutive keys, which each have the same number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    first: u64,
    end: u64,
    rows: usize,
}

impl Lengths {
    pub fn of<'n>(parts: impl Iterator<Item = (&'n str, usize)>) -> Self {
        let mut parts: Vec<_> = parts.map(|(name, rows)| (key(name), rows)).collect();
        parts.sort_unstable();
        let runs = parts.chunk_by(|a, b| (a.0 + 1, a.1) == *b).map(|run| {
            let (first, rows) = run[0];
            Run { first, end: first + run.len() as u64, rows }
        });
        Self(runs.collect())
    }

    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Result<Self> {
        let mut end = 0;
        let run = |text: &str| {
            let (first, text) = match text.split_once(':') {
                Some((key, rest)) => (u64::from_str_radix(key, 16).ok()?, rest),
                None => (end, text),
            };
            let (rows, count) = text.split_once('*').unwrap_or((text, "1"));
            end = first.checked_add(count.parse().ok()?)?;
            Some(Run { first, end, rows: rows.parse().ok()? })
        };
        let runs: Option<_> = text.split_terminator(',').map(run).collect();
        runs.map(Self).ok_or_else(|| error!(Malformed, "{} are no lengths of parts", Quoted(text)))
    }

    /// The rows of the part called `name`, which are none if it is not listed.
    pub fn rows(&self, name: &str) -> usize {
        let key = key(name);
        let run = self.0.get(self.0.partition_point(|run| run.end <= key));
        run.filter(|run| run.first <= key).map_or(0, |run| run.rows)
    }
}

impl fmt::Display for Lengths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut next = None;
        for &Run { first, end, rows } in &self.0 {
            if next.is_some() {
                f.write_str(",")?;
            }
            if next.replace(end) != Some(first) {
                write!(f, "{first:x}:")?;
            }
            match end - first {
                1 => write!(f, "{rows}")?,
                count => write!(f, "{rows}*{count}")?,
            }
        }
        Ok(())
    }
}

/// A 48-bit hash of all but the name's final number, plus that number.
fn key(name: &str) -> u64 {
    const MOST_DIGITS: usize = 9;
    let count = name.bytes().rev().take(MOST_DIGITS).take_while(u8::is_ascii_digit).count();
    let (stem, digits) = name.split_at(name.len() - count);
    // The count of digits tells `7` from `07`.
    let hash = stem.bytes().fold(mix(count as u64), |hash, byte| mix(hash ^ u64::from(byte)));
    (hash >> 16) + digits.parse().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text_of(parts: &[(String, usize)]) -> String {
        let text = Lengths::of(parts.iter().map(|(name, rows)| (&**name, *rows))).to_string();
        let lengths = Lengths::parse(&text).unwrap();
        for (name, rows) in parts {
            assert_eq!((lengths.rows(name), lengths.rows(&format!("{name}x"))), (*rows, 0));
        }
        text
    }

    #[test]
    fn numbered_parts_take_few_bytes() {
        let numbered = |rows: fn(usize) -> usize| {
            text_of(&(0..5000).map(|part| (part.to_string(), rows(part))).collect::<Vec<_>>())
        };
        assert!(numbered(|_| 1 << 20).len() < 128);
        assert!(numbered(|part| 10_000 + part).len() < 5000 * 6 + 64);
    }

    #[test]
    fn names_that_differ_are_told_apart() {
        let names = ["", "7", "07", "a7", "7a", "a", "10000000007", "20000000007", "8"];
        text_of(&names.map(str::to_owned).into_iter().zip(1..).collect::<Vec<_>>());
        assert_eq!(text_of(&[]), "");
    }

    #[test]
    fn other_text_is_refused() {
        for text in [",", "x", "g:1", "1*", "1:2:3", "ffffffffffffffff:1", "-1"] {
            assert!(Lengths::parse(text).is_err(), "{text}");
        }
    }
}
