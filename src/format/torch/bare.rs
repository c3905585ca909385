//! Pickles outside a checkpoint: `.pkl` files, and the arrays of objects that NumPy saves.

use std::ops::Range;

use super::inline::Inline;
use super::numpy;
use super::pickle::{self, Graph, Kind, Object, Reader};
use super::storage::{Container, Location};
use super::walk::Listing;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::format::detect::{Evidence, Probe};
use crate::format::zip::Member;
use crate::format::{Catalog, Format, Input};
use crate::storage::ReadAt;

pub(in crate::format) fn detect_pickle(file: &Probe<'_>) -> Option<Evidence> {
    // Protocols 0 and 1 have no magic number. This is how they start a dict, a list or an array.
    const OLD: [&[u8]; 9] = [
        b"(dp0\n",
        b"(dp1\n",
        b"(lp0\n",
        b"(lp1\n",
        b"}q\0",
        b"]q\0",
        b"cnumpy.",
        b"ctorch.",
        b"ccollections\n",
    ];
    let starts_well = match file.head[..] {
        [0x80, 2..=5, first, ..] => b"\x95}](cX".contains(&first),
        _ => OLD.iter().any(|start| file.head.starts_with(start)),
    };
    file.has_extension_of(Format::Pickle).or(starts_well.then_some(Evidence::ShortMagic))
}

/// Reads every pickle of the file, since `pickle.dump` is often called more than once.
pub(in crate::format) fn parse_pickle(Probe { input, head, .. }: &Probe<'_>) -> Result<Catalog> {
    const JOBLIB: &[u8] = b"joblib.numpy_pickle";
    let len = input.source.len();
    let mut reader = Reader::new(input.source, 0..len, input.limits);
    let (mut listing, mut end, mut has_lists) = (Listing::new(Format::Pickle, input), 0, false);
    while end < len {
        let graph = match pickle::load(&mut reader) {
            Ok(graph) => graph,
            Err(error) if end > 0 && !is_system_failure(&error) => break,
            Err(_) if head.windows(JOBLIB.len()).any(|bytes| bytes == JOBLIB) => bail!(
                Unsupported,
                "joblib wrote this file, which is no plain pickle; save it with `pickle.dump`"
            ),
            Err(error) => return Err(error),
        };
        add(&mut listing, &graph, graph.root(), input.source, Location::plain(0..len), None)?;
        has_lists |= nests_numbers(graph.root());
        end = reader.position();
    }
    let mut catalog = listing.finish();
    if catalog.members() == 0 && !has_lists && !has_numbers(&catalog) {
        bail!(UnknownFormat, "this is a pickle with no arrays, tensors or numbers in it");
    }
    catalog.push_unread(end..len, "after the last pickle")?;
    Ok(catalog)
}

/// Reads the pickle that follows the header of an npy file of objects, from `start`. Gives `None`
/// unless it holds arrays of numbers, or dicts or lists with numbers in them.
pub(in crate::format) fn parse_objects(input: &Input<'_>, start: u64) -> Result<Option<Catalog>> {
    let len = input.source.len();
    let mut reader = Reader::new(input.source, start..len, input.limits);
    let graph = pickle::load(&mut reader)?;
    let lone = numpy::lone_object(graph.root());
    let (mut listing, root) = (Listing::new(Format::Pickle, input), lone.unwrap_or(graph.root()));
    add(&mut listing, &graph, root, input.source, Location::plain(0..len), None)?;
    let mut catalog = listing.finish();
    catalog.push_unread(reader.position()..len, "after the last array")?;
    let has_lists = graph.root().record().and_then(numpy::objects).is_some_and(nests_numbers);
    let is_useful = catalog.len() > 0 || has_lists || lone.is_some() && has_numbers(&catalog);
    Ok(is_useful.then_some(catalog))
}

/// The arrays of objects in one npz file, which share one allowance of time and memory.
pub(in crate::format) struct ZippedObjects<'a> {
    input: &'a Input<'a>,
    listing: Listing<'a>,
    bytes_left: u64,
}

impl<'a> ZippedObjects<'a> {
    pub fn new(input: &'a Input<'a>) -> Self {
        let listing = Listing::new(Format::Npz, input);
        Self { input, listing, bytes_left: input.limits.header_bytes }
    }

    /// Adds to `catalog`, under `name`, the arrays in the pickle at `start` of a member. Says
    /// whether it could be read and had any.
    pub fn add_to(
        &mut self,
        catalog: &mut Catalog,
        name: &str,
        member: &Member,
        start: u64,
    ) -> Result<bool> {
        let unreadable_before = self.listing.catalog().unreadable().len();
        let added = match self.list(name, member, start) {
            Ok(added) if !added.is_empty() => added,
            Err(error) if is_system_failure(&error) => return Err(error),
            _ => return Ok(false),
        };
        let found = self.listing.catalog();
        for index in added {
            catalog.adopt(found, index, 0)?;
        }
        // From the back, so that a member costs no more than it adds.
        let new = found.unreadable().len() - unreadable_before;
        for (name, why) in found.unreadable().rev().take(new).collect::<Vec<_>>().iter().rev() {
            catalog.push_unreadable(name, why)?;
        }
        Ok(true)
    }

    fn list(&mut self, name: &str, member: &Member, start: u64) -> Result<Range<usize>> {
        let Some(left) = self.bytes_left.checked_sub(member.len) else { return Ok(0..0) };
        self.bytes_left = left;
        let bytes = &member.read(self.input)?[..];
        let graph = pickle::load(&mut Reader::new(&bytes, start..member.len, self.input.limits))?;
        let root = numpy::lone_object(graph.root()).unwrap_or(graph.root());
        let first = self.listing.catalog().len();
        add(&mut self.listing, &graph, root, &bytes, Location::of(member)?, Some(name))?;
        Ok(first..self.listing.catalog().len())
    }
}

fn add(
    listing: &mut Listing<'_>,
    graph: &Graph,
    root: Object<'_>,
    source: &dyn ReadAt,
    location: Location,
    prefix: Option<&str>,
) -> Result<()> {
    listing.add(graph, root, &Container::new(Inline::new(graph, source, location)?), prefix)
}

fn has_numbers(catalog: &Catalog) -> bool {
    catalog.metadata.iter().any(|(_, value)| value.as_f64().is_some() || value.as_array().is_some())
}

/// Whether a list or a dict holds others with numbers in them. The catalog cannot tell, since it has
/// nested lists as text. Looks at a bounded number of objects.
fn nests_numbers(root: Object<'_>) -> bool {
    const MOST_OBJECTS: usize = 4096;
    let (mut found, mut next) = (vec![(root, 0)], 0);
    while let Some(&(object, depth)) = found.get(next) {
        let room = MOST_OBJECTS - found.len();
        let deeper = |item| (item, depth + 1);
        match object.kind() {
            Kind::Int(_) | Kind::Float(_) if depth > 1 => return true,
            Kind::Sequence(items) => found.extend(items.iter().take(room.div_ceil(2)).map(deeper)),
            Kind::Dict(items) => {
                found.extend(items.pairs().take(room.div_ceil(2)).map(|[_, value]| deeper(value)));
            }
            _ => {}
        }
        next += 1;
    }
    false
}

/// Such an error says nothing about the file, so it is no reason to pass over a pickle.
fn is_system_failure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Io | ErrorKind::OutOfMemory)
}
