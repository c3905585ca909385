//! What readers and writers do with a file whose in-place edit was interrupted.

use std::sync::Arc;

use super::{Fallback, Part};
use crate::error::Result;
use crate::format::safetensors::journal::{Journal, Trailer};
use crate::format::{Catalog, Format, Input, safetensors};
use crate::limits::Limits;
use crate::storage::{Buffer, DiskFile, ReadAt};

/// What an interrupted edit left at the end of a file.
pub(super) enum Interruption {
    /// It had not committed, so the file's own bytes are untouched.
    Begun(Trailer),
    Committed(Journal),
}

impl Interruption {
    pub fn find(source: &dyn ReadAt, limits: &Limits) -> Result<Option<Self>> {
        let input = Input { source, file_name: None, limits };
        let Some(trailer) = Trailer::find(&input)? else { return Ok(None) };
        Ok(Some(trailer.committed(&input)?.map_or(Self::Begun(trailer), Self::Committed)))
    }

    /// The file as one whole version, without changing it.
    pub fn read_past(self, file: Buffer<'static>) -> Part {
        let buffer = Buffer::Assembled(Arc::new(WholeVersion { file, interruption: self }));
        Part { buffer, fallback: Some(Fallback::InterruptedEdit) }
    }

    /// The length of that version, if all its tensors are in the file where it has them.
    pub fn len_if_only_the_header_changes(&self, file: &dyn ReadAt) -> Result<Option<u64>> {
        let data_start = safetensors::data_start(file)?;
        Ok(match self {
            Self::Begun(trailer) => Some(trailer.old_len),
            Self::Committed(Journal { trailer, writes }) => {
                writes.iter().all(|(extent, _)| extent.end <= data_start).then_some(trailer.new_len)
            }
        })
    }

    /// Finishes or discards the edit. The caller holds the file's exclusive lock.
    pub fn resolve(&self, file: &DiskFile) -> Result<()> {
        match self {
            Self::Begun(trailer) => cut(file, trailer.old_len),
            Self::Committed(journal) => {
                // The journal may be only in the page cache. If its writer's sync failed it is not
                // even marked dirty there, so it is written again before it is relied on.
                let whole = journal.trailer.start..journal.trailer.file_len();
                file.write_from(&**file.file(), whole.clone(), whole.start)?;
                file.sync()?;
                apply(file, journal)
            }
        }
    }
}

/// Carries out a journal that is durable, and removes it.
pub(super) fn apply(file: &DiskFile, journal: &Journal) -> Result<()> {
    let source = file.file().duplicate()?;
    for (extent, from) in &journal.writes {
        file.write_from(&source, *from..from + (extent.end - extent.start), extent.start)?;
    }
    file.sync()?;
    cut(file, journal.trailer.new_len)
}

/// The cut is synced, because a journal that came back would undo whatever is written next.
pub(super) fn cut(file: &DiskFile, len: u64) -> Result<()> {
    file.set_len(len)?;
    file.sync()
}

/// Where a safetensors file should end, if zeros follow that. Its parser allows no other tail.
pub(super) fn start_of_zero_tail(catalog: &Catalog, source: &dyn ReadAt) -> Result<Option<u64>> {
    if catalog.format != Format::Safetensors {
        return Ok(None);
    }
    let ends = (0..catalog.len()).map(|index| catalog.entry(index).stored.end);
    let end = ends.fold(safetensors::data_start(source)?, u64::max);
    Ok((end < source.len()).then_some(end))
}

struct WholeVersion {
    file: Buffer<'static>,
    interruption: Interruption,
}

impl ReadAt for WholeVersion {
    fn len(&self) -> u64 {
        match &self.interruption {
            Interruption::Begun(trailer) => trailer.old_len,
            Interruption::Committed(journal) => journal.trailer.new_len,
        }
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match &self.interruption {
            Interruption::Begun(_) => self.file.reader()?.read_at(offset, out),
            Interruption::Committed(journal) => {
                journal.read_through(self.file.reader()?, offset, out)
            }
        }
    }
}
