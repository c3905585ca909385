//! Committing an edit through a journal in the file itself.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::Edit;
use super::original::Original;
use crate::error::{Quoted, Result, bail};
use crate::format::safetensors::{self, Header, PREFIX_LEN, Slot};
use crate::format::{Format, TensorSpec};
use crate::storage::{Buffer, DiskFile, OpenFile, ReadAt};
use crate::store::align::{self, CHEAP_MOVE, Placeable};
use crate::store::journal::{self, Payload};
use crate::store::save::check_specs;
use crate::store::save::pending::{Chunk, Pending, merge_tied};
use crate::store::save::plan::listing;
use crate::store::{SaveOptions, Store};

const INSTEAD: &str = "edit it by replacement instead";

/// A file that is being edited in place.
pub(super) struct InPlace {
    file: DiskFile,
    original: Arc<Original>,
}

impl InPlace {
    /// Takes over the source's file, which the source reads through an [`Original`] from now on.
    pub fn new(source: &mut Store) -> Result<Self> {
        let file = editable_file(source)?.clone();
        let original = Arc::new(Original::new(file.clone()));
        Arc::make_mut(&mut source.parts)[0].buffer = Buffer::Assembled(original.clone());
        Ok(Self { file: DiskFile::new(file), original })
    }
}

fn editable_file(source: &Store) -> Result<&Arc<OpenFile>> {
    match (source.format(), &source.inventory().index) {
        (Format::Safetensors, None) => match source.parts()[0].file() {
            Some(file) => Ok(file),
            None => bail!(Unsupported, "a gzipped file cannot be edited in place"),
        },
        (Format::Safetensors, _) => {
            bail!(Unsupported, "a model in shards cannot be edited in place; {INSTEAD}")
        }
        (format, _) => {
            bail!(Unsupported, "only safetensors can be edited in place, not {format}; {INSTEAD}")
        }
    }
}

pub(super) fn commit(edit: Edit<'_>, InPlace { file, original }: &InPlace) -> Result<()> {
    let (keeps_checksums, adds_checksums) = (edit.keeps_checksums(), edit.adds_checksums);
    let Edit { source, tensors, metadata, tree, progress, .. } = edit;
    let (old_len, data_start) = (file.file().len(), safetensors::data_start(&**file.file())?);

    let tensors = merge_tied(tensors.into_iter().flatten().collect());
    let (specs, aliases) = listing(&tensors);
    check_specs(&specs, aliases.len())?;
    let aliases =
        aliases.into_iter().map(|(name, target)| (name, specs[target].name.clone())).collect();
    let mut placed = place(&source, tensors, data_start);
    let new_len = placed.last().map_or(data_start, |last| last.start + last.tensor.len());
    refuse_long_moves(&source, &placed, old_len.saturating_sub(new_len))?;
    let disturbs =
        new_len < old_len || placed.iter().any(|it| it.home.is_some_and(|home| home != it.start));
    let no_live_readers = disturbs.then(|| file.file().exclude_live_readers());
    if let Some(None) = no_live_readers {
        bail!(Locked, "a live reader has bytes that would move or be cut; {INSTEAD}");
    }

    for Placed { tensor, needs_crc32, .. } in &mut placed {
        *needs_crc32 = adds_checksums || (keeps_checksums && tensor.verbatim(&source).is_none());
    }
    let options = SaveOptions { metadata, tree, ..SaveOptions::new() };
    let slots = placed.iter().map(|placed| placed.slot(&source, data_start)).collect();
    let mut header = Header::new(slots, aliases, &options.metadata_for(Format::Safetensors)?)?;
    let room = data_start - PREFIX_LEN;
    if let Err(needed) = header.encode(room) {
        bail!(
            Unsupported,
            "the new header needs {needed} bytes, but the file has room for {room}; {INSTEAD}"
        );
    }

    let mut extents: Vec<_> = placed.iter().flat_map(|placed| placed.extents(&source)).collect();
    extents.push(0..data_start);
    let meter = progress.start(extents.iter().map(|extent| extent.end - extent.start).sum());
    let sealed = journal::seal(file, new_len, extents, meter, |payload| {
        for (placed, slot) in placed.iter_mut().zip(&mut header.slots) {
            slot.crc32 = placed.write(&source, payload)?;
        }
        payload.push(&header.encode(room).expect("checksums have a fixed width"))
    })?;
    original.expire();
    sealed.apply()?;
    if let Some(warning) = align::misalignment(&placed, data_start) {
        log::warn!(target: "tensorfile", "{warning}");
    }
    Ok(())
}

/// A tensor and where in the file it will start.
struct Placed<'a> {
    tensor: Pending<'a>,
    start: u64,
    /// Where it starts now, if it is in the file.
    home: Option<u64>,
    needs_crc32: bool,
}

impl Placeable for Placed<'_> {
    fn spec(&self) -> &TensorSpec {
        &self.tensor.spec
    }

    fn len(&self) -> u64 {
        self.tensor.len()
    }

    fn home(&self) -> Option<u64> {
        self.home
    }
}

impl Placed<'_> {
    fn stays(&self, source: &Store) -> bool {
        self.tensor.verbatim(source).is_some_and(|old| old.start == self.start)
    }

    fn slot(&self, source: &Store, data_start: u64) -> Slot {
        let start = self.start - data_start;
        let crc32 = self.tensor.old_crc32(source).or(self.needs_crc32.then_some(0));
        Slot { spec: self.tensor.spec.clone(), bytes: start..start + self.tensor.len(), crc32 }
    }

    /// The ranges of the file that [`write`](Self::write) gives new bytes for.
    fn extents(&self, source: &Store) -> Vec<Range<u64>> {
        let whole = (self.tensor.len() > 0).then(|| 0..self.tensor.len());
        let ranges =
            if self.stays(source) { self.tensor.changed(source) } else { Vec::from_iter(whole) };
        ranges.into_iter().map(|range| self.start + range.start..self.start + range.end).collect()
    }

    fn write(&mut self, source: &Store, payload: &mut Payload<'_>) -> Result<Option<u32>> {
        let stays = self.stays(source);
        let written = self.tensor.emit(source, self.needs_crc32, |_, chunk| match chunk {
            Chunk::New(bytes) => payload.push(bytes),
            Chunk::Kept(_) if stays => Ok(()),
            Chunk::Kept(range) => payload.push_stored(range),
        });
        written.map_err(|error| error.in_tensor(&self.tensor.spec.name))
    }
}

/// Lays the tensors end to end, leaving as many as it can where they are. A new tensor takes the
/// place of one of its size that went, and otherwise goes last, or as late as keeps it aligned.
fn place<'a>(source: &Store, mut tensors: Vec<Pending<'a>>, data_start: u64) -> Vec<Placed<'a>> {
    let home = |tensor: &Pending<'_>| tensor.verbatim(source).filter(|old| !old.is_empty());
    let last_home = tensors.iter().filter_map(home).map(|old| old.start).max();

    // Of tensors that began as the same bytes, an unchanged one has the first claim on them.
    tensors.sort_by_key(|tensor| tensor.unchanged_entry().is_none());
    let (mut settled, mut loose) = (HashMap::new(), Vec::new());
    for tensor in tensors {
        let fitting_home = home(&tensor).filter(|old| old.end - old.start == tensor.len());
        match fitting_home.filter(|old| !settled.contains_key(old)) {
            Some(old) => drop(settled.insert(old, tensor)),
            None => loose.push(tensor),
        }
    }
    loose.sort_by_key(|tensor| Reverse(tensor.spec.dtype.size()));
    let mut by_len: HashMap<u64, Vec<usize>> = HashMap::new();
    for (number, tensor) in loose.iter().enumerate().rev() {
        by_len.entry(tensor.len()).or_default().push(number);
    }
    let mut loose: Vec<_> = loose.into_iter().map(Some).collect();

    let mut order = Vec::new();
    for slot in old_slots(source) {
        if let Some(tensor) = settled.remove(&slot) {
            order.push(tensor);
        } else if Some(slot.start) < last_home {
            let newcomer = by_len.get_mut(&(slot.end - slot.start)).and_then(Vec::pop);
            order.extend(newcomer.and_then(|number| loose[number].take()));
        }
    }
    // A tensor that has grown stays too, if all that came after it has gone.
    let end = data_start + order.iter().map(Pending::len).sum::<u64>();
    let starts_here = |tensor: &mut Pending<'_>| home(tensor).is_some_and(|old| old.start == end);
    order.extend(loose.iter_mut().find_map(|tensor| tensor.take_if(starts_here)));
    order.extend(loose.into_iter().flatten());

    let placed = order.into_iter().map(|tensor| {
        let home = home(&tensor).map(|old| old.start);
        Placed { tensor, start: 0, home, needs_crc32: false }
    });
    let (mut placed, mut next) = (placed.collect::<Vec<_>>(), data_start);
    align::realign(&mut placed, data_start, 0);
    for placed in &mut placed {
        placed.start = next;
        next += placed.tensor.len();
    }
    placed
}

/// The ranges that the source's tensors fill, each once and in order.
fn old_slots(source: &Store) -> Vec<Range<u64>> {
    let catalog = source.catalog();
    let mut slots: Vec<_> = (0..catalog.len()).map(|index| catalog.entry(index).stored).collect();
    slots.retain(|slot| !slot.is_empty());
    slots.sort_unstable_by_key(|slot| slot.start);
    slots.dedup();
    slots
}

/// Keeps the promise that the cost follows the change.
fn refuse_long_moves(source: &Store, placed: &[Placed<'_>], removed: u64) -> Result<()> {
    let (mut moved, mut changed, mut first_moved) = (0, removed, None);
    for placed in placed {
        let new: u64 =
            placed.tensor.changed(source).iter().map(|range| range.end - range.start).sum();
        changed += new;
        if !placed.stays(source) && new < placed.tensor.len() {
            moved += placed.tensor.len() - new;
            first_moved = first_moved.or(Some(&placed.tensor.spec.name));
        }
    }
    match first_moved {
        Some(name) if moved > changed.max(CHEAP_MOVE) => bail!(
            Unsupported,
            "safetensors allows no holes, so {moved} bytes from {} on would have to move; {INSTEAD}",
            Quoted(name)
        ),
        _ => Ok(()),
    }
}
