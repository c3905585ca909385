//! One file with a tensor resized or added: where everything will be, and three ways to get there.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::{Quoted, Result, bail, error};
use crate::format::safetensors::{self, Header, PREFIX_LEN, Slot};
use crate::format::{self, Catalog, Format, Input, Parsed, TensorSpec, npy};
use crate::limits::Limits;
use crate::storage::{DiskFile, OpenFile, ReadAt};
use crate::store::align::{self, Placeable};
use crate::store::{Meter, SaveOptions, journal, recover};

/// The most that a disk is trusted to write whole or not at all.
const SECTOR: u64 = 512;

/// The next version of a file. Bytes that it says nothing of are zero.
pub(super) struct Change {
    header: Vec<u8>,
    /// Bytes of the old file, and where each run of them goes.
    runs: Vec<(Range<u64>, u64)>,
    /// The new rows, or the new tensor.
    added: Range<u64>,
    pub len: u64,
    /// What a reader will find.
    pub catalog: Catalog,
    /// The old file's tensors are neither moved nor cut before this offset. `u64::MAX` if none are.
    pub intact_until: u64,
    /// The bytes of the header that differ, if they can be written over the old ones.
    patch: Option<Range<u64>>,
    pub warning: Option<String>,
}

/// A tensor of the next version.
struct PlannedTensor {
    spec: TensorSpec,
    len: u64,
    /// Those of its bytes that it keeps, in the old file.
    kept: Range<u64>,
    crc32: Option<u32>,
    /// Its line in the header.
    position: usize,
}

impl Placeable for PlannedTensor {
    fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn home(&self) -> Option<u64> {
        (!self.kept.is_empty()).then_some(self.kept.start)
    }
}

impl Change {
    /// Gives the tensor that `spec` names that shape, or adds it. To keep tensors aligned it may
    /// move others, but none that start before `pinned_until`.
    pub fn plan(
        file: &OpenFile,
        spec: &TensorSpec,
        pinned_until: u64,
        limits: &Limits,
    ) -> Result<Self> {
        // The header is read afresh, as writing marks checksums unknown there.
        let old = parse(file, limits)?;
        match old.format {
            Format::Npy => Self::of_npy(file, &old, spec),
            Format::Safetensors => Self::of_safetensors(file, &old, spec, pinned_until),
            format => Err(cannot_grow(format)),
        }
    }

    /// A file that does not exist yet.
    pub fn new_file(format: Format, specs: &[TensorSpec], spare_lines: usize) -> Result<Self> {
        // This refuses whatever the format cannot hold.
        let plan = SaveOptions::new().checksums(false).plan(format, specs, &[])?;
        let mut tensors = Vec::new();
        for (position, spec) in specs.iter().enumerate() {
            let (spec, len) = (spec.clone(), spec.byte_len()?);
            tensors.push(PlannedTensor { spec, len, kept: 0..0, crc32: None, position });
        }
        tensors.sort_by_key(|tensor| plan.offsets[tensor.position]);
        let header = match format {
            Format::Npy => npy::header_for(&specs[0])?,
            _ => roomy(
                &Header::new(slots(&tensors), BTreeMap::new(), &Default::default())?,
                spare_lines,
            ),
        };
        let len = header.len() as u64 + tensors.iter().map(|tensor| tensor.len).sum::<u64>();
        let catalog = parse(&HeaderOverZeros { header: &header, len }, &Limits::default())?;
        let (runs, added) = (Vec::new(), header.len() as u64..len);
        Ok(Self { header, runs, added, len, catalog, intact_until: 0, patch: None, warning: None })
    }

    fn of_npy(file: &OpenFile, old: &Catalog, spec: &TensorSpec) -> Result<Self> {
        let entry = old.entry(0);
        if old.len() > 1 {
            bail!(Unsupported, "a file of several arrays cannot be resized; `convert` it");
        }
        if entry.placement.is_some_and(|placement| placement.strides.is_some()) {
            bail!(Unsupported, "it is in Fortran order, so its rows are interleaved; `convert` it");
        }
        // An interrupted resize leaves whole rows.
        let (stored, tail) = (entry.stored.clone(), file.len() - entry.stored.end);
        let row = TensorSpec::new("", entry.dtype, &entry.shape[1..]).byte_len()?;
        if !tail.is_multiple_of(row) {
            bail!(Unsupported, "{tail} bytes follow the array, and resizing would destroy them");
        }
        let old_header = file.read_vec(0, stored.start)?;
        let unusual = || error!(Unsupported, "its header is spelled too unusually to be changed");
        let header = npy::with_rows(&old_header, spec.shape[0]).ok_or_else(unusual)?;
        let len = spec.byte_len()?;
        let kept = stored.start..stored.end.min(stored.start.saturating_add(len));
        let tensor = PlannedTensor { spec: spec.clone(), len, kept, crc32: None, position: 0 };
        let mut change = Self::new(old, &old_header, header, &[tensor], stored)?;
        if change.catalog.entry(0).shape != spec.shape {
            return Err(unusual());
        }
        change.patch.take_if(|patch| patch.start / SECTOR != (patch.end - 1) / SECTOR);
        change.warning = (tail > 0).then(|| {
            format!("dropped {tail} bytes after the array, as an interrupted resize leaves")
        });
        Ok(change)
    }

    fn of_safetensors(
        file: &OpenFile,
        old: &Catalog,
        spec: &TensorSpec,
        pinned_until: u64,
    ) -> Result<Self> {
        let stored = (0..old.len()).filter(|&index| old.alias_target(index).is_none());
        let tensors = stored.enumerate().map(|(position, index)| {
            let (entry, crc32) = (old.entry(index), old.checksum(index).map(|it| it.crc32));
            let (spec, len) = (entry.spec(), entry.stored.end - entry.stored.start);
            PlannedTensor { spec, len, kept: entry.stored, crc32, position }
        });
        let mut tensors: Vec<_> = tensors.collect();
        let position = match old.find(&spec.name) {
            Some(index) => old.alias_target(index).unwrap_or(index),
            None => tensors.len(),
        };
        let (len, was) =
            (spec.byte_len()?, tensors.get(position).map_or(0..0, |it| it.kept.clone()));
        let name = tensors.get(position).map_or(&spec.name, |it| &it.spec.name).clone();
        let kept = was.start..was.end.min(was.start.saturating_add(len));
        let tensor = PlannedTensor {
            spec: TensorSpec { name, ..spec.clone() },
            len,
            kept,
            crc32: None,
            position,
        };
        tensors.splice(position..tensors.len().min(position + 1), [tensor]);
        // One that has no bytes yet can go last, where it moves no other.
        tensors.sort_by_key(|tensor| tensor.home().unwrap_or(u64::MAX));
        if tensors
            .iter()
            .try_fold(len, |sum, it| sum.checked_add(it.len))
            .is_none_or(|sum| sum >= 1 << 62)
        {
            bail!(Unsupported, "the tensors are too large for any file");
        }

        let data_start = safetensors::data_start(file)?;
        align::realign(&mut tensors, data_start, pinned_until);
        let name = |index| old.name(index).to_owned();
        let aliases = old.aliases.iter().map(|&(alias, target)| (name(alias), name(target)));
        let (metadata, tree) = (old.metadata.clone(), old.tree.clone());
        let metadata =
            SaveOptions { metadata, tree, ..SaveOptions::new() }.metadata_for(old.format)?;
        let header = Header::new(slots(&tensors), aliases.collect(), &metadata)?;
        let header = header
            .encode(data_start - PREFIX_LEN)
            .unwrap_or_else(|_| roomy(&header, tensors.len()));
        let warning = align::misalignment(&tensors, header.len() as u64);
        let change = Self::new(old, &file.read_vec(0, data_start)?, header, &tensors, was)?;
        Ok(Self { warning, ..change })
    }

    /// `tensors` are in the order of their bytes, and the one that changes used to be `was`.
    fn new(
        old: &Catalog,
        old_header: &[u8],
        header: Vec<u8>,
        tensors: &[PlannedTensor],
        was: Range<u64>,
    ) -> Result<Self> {
        let (mut runs, mut added, mut len) = (Vec::new(), 0..0, header.len() as u64);
        let mut intact_until = u64::MAX;
        for (start, tensor) in align::starts(tensors, header.len() as u64) {
            let kept = tensor.kept.clone();
            len = start + tensor.len;
            if kept.end - kept.start < tensor.len {
                added = start + (kept.end - kept.start)..len;
            }
            if !kept.is_empty() {
                intact_until =
                    intact_until.min(if kept.start == start { u64::MAX } else { kept.start });
                runs.push((kept, start));
            }
        }
        let kept_of_it = runs.iter().map(|(kept, _)| kept).find(|kept| kept.start == was.start);
        match kept_of_it.map_or(was.start, |kept| kept.end) {
            cut if cut < was.end => intact_until = intact_until.min(cut),
            _ => {}
        }
        let differs = |at: &usize| header[*at] != old_header[*at];
        let patch = (header.len() == old_header.len()).then(|| {
            let first = (0..header.len()).find(differs).unwrap_or(0);
            first as u64..(0..header.len()).rfind(differs).unwrap_or(0) as u64 + 1
        });
        let catalog = parse(&HeaderOverZeros { header: &header, len }, &old.limits)?;
        Ok(Self { header, runs, added, len, catalog, intact_until, patch, warning: None })
    }

    /// Whether [`apply`](Self::apply) can make the change. If not, the file must be replaced.
    pub fn fits_in_place(&self) -> bool {
        self.patch.is_some()
    }

    /// Changes the file itself, durably. Unless an error says that the change is committed, the
    /// file is as it was.
    pub fn apply(&self, file: &DiskFile, sparse: bool) -> Result<()> {
        let patch = self.patch.clone().expect("the change fits in place");
        let bytes = &self.header[patch.start as usize..patch.end as usize];
        match self.catalog.format {
            Format::Npy => self.apply_to_npy(file, (patch.start, bytes), sparse),
            _ => self.apply_through_journal(file, (patch.start, bytes), sparse),
        }
    }

    /// The rows are there before the header counts them, and until it no longer does.
    fn apply_to_npy(&self, file: &DiskFile, (at, patch): (u64, &[u8]), sparse: bool) -> Result<()> {
        if !self.added.is_empty() {
            let end = self.added.start;
            let extend = || {
                if file.file().len() > end {
                    recover::cut(file, end)?;
                }
                if !sparse {
                    file.reserve(self.added.clone())?;
                }
                file.set_len(self.len)?;
                file.reserve_overwrite(at..at + patch.len() as u64)?;
                file.sync()?;
                file.write_at(at, patch)
            };
            extend().inspect_err(|_| drop(recover::cut(file, end)))?;
        } else {
            file.write_at(at, patch)?;
        }
        let cut = || if self.added.is_empty() { recover::cut(file, self.len) } else { Ok(()) };
        file.sync().and_then(|()| cut()).map_err(crate::Error::after_commit)
    }

    fn apply_through_journal(
        &self,
        file: &DiskFile,
        (at, patch): (u64, &[u8]),
        sparse: bool,
    ) -> Result<()> {
        let old_len = file.file().len();
        let moves = || self.runs.iter().filter(|(from, to)| from.start != *to);
        // What lies past the old end is zero already.
        let cleared = self.added.start.min(old_len)..self.added.end.min(old_len);
        let mut extents: Vec<_> =
            moves().map(|(from, to)| *to..to + (from.end - from.start)).collect();
        extents.extend([cleared.clone(), at..at + patch.len() as u64]);
        extents.retain(|extent| !extent.is_empty());
        journal::seal(file, self.len, extents, Meter::silent(), |payload| {
            if !sparse {
                file.reserve(self.added.clone())?;
            }
            moves().try_for_each(|(from, _)| payload.push_stored(from.clone()))?;
            payload.push_zeros(cleared.end - cleared.start)?;
            payload.push(patch)
        })?
        .apply()
    }

    /// Writes the next version into an empty file, taking the tensors from `old`.
    pub fn write(&self, new: &DiskFile, old: Option<&OpenFile>, sparse: bool) -> Result<()> {
        if !sparse {
            new.reserve(0..self.len)?;
        }
        new.set_len(self.len)?;
        new.write_at(0, &self.header)?;
        let mut runs = old.into_iter().flat_map(|old| self.runs.iter().map(move |run| (old, run)));
        runs.try_for_each(|(old, (from, to))| new.copy_from(old, from.clone(), *to))
    }
}

pub(super) fn cannot_grow(format: Format) -> crate::Error {
    let format = Quoted(format.name());
    error!(Unsupported, "only safetensors and npy files can grow, not {format}; `convert` it")
}

/// The header's lines, for tensors that are in the order of their bytes.
fn slots(tensors: &[PlannedTensor]) -> Vec<Slot> {
    let mut placed: Vec<_> = align::starts(tensors, 0).collect();
    placed.sort_by_key(|(_, tensor)| tensor.position);
    let slot = |(start, tensor): (u64, &PlannedTensor)| Slot {
        spec: tensor.spec.clone(),
        bytes: start..start + tensor.len,
        crc32: tensor.crc32,
    };
    placed.into_iter().map(slot).collect()
}

/// Encodes a header with room for every number in it to grow, and for `spare_lines` more tensors.
fn roomy(header: &Header, spare_lines: usize) -> Vec<u8> {
    const PAGE: u64 = 4096;
    const MORE_DIGITS: u64 = 48;
    const LINE: u64 = 192;
    let needed = header.encode(0).err().unwrap_or(0);
    let room = (header.slots.len() as u64 + 1) * MORE_DIGITS + spare_lines as u64 * LINE;
    let len = (PREFIX_LEN + needed + room).next_multiple_of(PAGE) - PREFIX_LEN;
    header.encode(len).expect("it has room to spare")
}

fn parse(source: &dyn ReadAt, limits: &Limits) -> Result<Catalog> {
    match format::parse(&Input { source, file_name: None, limits })? {
        Parsed::Tensors(catalog) => Ok(*catalog),
        _ => bail!(Conflict, "the file was overwritten while it was open for update"),
    }
}

/// A file of zeros under a header. Parsing it shows that the real one will open.
struct HeaderOverZeros<'h> {
    header: &'h [u8],
    len: u64,
}

impl ReadAt for HeaderOverZeros<'_> {
    fn len(&self) -> u64 {
        self.len
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let header = usize::try_from(offset).ok().and_then(|at| self.header.get(at..));
        out.fill(0);
        out.iter_mut().zip(header.unwrap_or_default()).for_each(|(out, byte)| *out = *byte);
        Ok(())
    }
}
