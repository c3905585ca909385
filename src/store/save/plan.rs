//! The one way to new files. `save`, `Edit` and `convert` each build a [`WritePlan`] and commit it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::commit::ShardCommit;
use super::pending::{Pending, merge_tied};
use super::target::{Sharding, Target};
use super::{SaveOptions, Writer, check_specs};
use crate::error::{Result, bail};
use crate::format::{Format, Plan, ShardIndex, TensorSpec};
use crate::kernel::pool;
use crate::storage::{Access, FolderLock, Replacement, Staged, disk, folder_of};
use crate::store::{Meter, Store};

/// Everything that a write will do. Making it refuses whatever cannot be written, and changes
/// nothing on the disk.
pub(crate) struct WritePlan<'p, 'a> {
    pub options: &'p SaveOptions,
    pub target: Target<'p>,
    pub output: Output<'a>,
}

/// The files that a write makes.
pub(crate) enum Output<'a> {
    File(FilePlan<'a>),
    /// One shard of the source, under this name. The index stays as it is.
    OneShard(String, FilePlan<'a>),
    /// Shards, and an index whose map of weights is yet to be filled in.
    Shards(Vec<Shard<'a>>, ShardIndex),
}

pub(crate) struct Shard<'a> {
    pub file: FilePlan<'a>,
    /// The name of the source's shard, if that holds these very tensors and stays.
    pub kept_as: Option<String>,
}

impl<'p, 'a> WritePlan<'p, 'a> {
    /// Gives the tensors their dtypes, stores tied ones once, and divides them into shards by size.
    pub fn new(
        options: &'p SaveOptions,
        target: Target<'p>,
        mut tensors: Vec<Pending<'a>>,
    ) -> Result<Self> {
        super::refuse_repeats(tensors.iter().map(|tensor| tensor.spec.name()))?;
        if target.format == Format::Safetensors && !options.duplicate_tied {
            tensors = merge_tied(tensors);
        }
        tensors.iter_mut().try_for_each(|tensor| tensor.convert(options.float_dtype))?;

        let most = options.max_shard_size.unwrap_or(u64::MAX);
        let in_shards = match target.sharding {
            Sharding::IfNeeded => data_len(&tensors) > most || target.index.exists(),
            sharding => sharding == Sharding::Always,
        };
        let mut index = ShardIndex::default();
        if let Some(count) = target.source.and_then(|source| total_parameters(source, &tensors)) {
            index.set_total_parameters(count);
        }
        let output = match in_shards {
            true => Output::Shards(divide(options, tensors, most)?, index),
            false => Output::File(FilePlan::new(options, target.format, tensors)?),
        };
        Ok(Self { options, target, output })
    }

    /// The tensors that will be written.
    pub fn tensors(&self) -> impl Iterator<Item = &Pending<'a>> {
        let (file, shards) = match &self.output {
            Output::File(file) | Output::OneShard(_, file) => (Some(file), &[][..]),
            Output::Shards(shards, _) => (None, &shards[..]),
        };
        let shards = shards.iter().filter(|shard| shard.kept_as.is_none()).map(|shard| &shard.file);
        file.into_iter().chain(shards).flat_map(|file| &file.tensors)
    }

    /// Writes the files beside the target, syncs them, and renames them into place.
    pub fn commit(self) -> Result<()> {
        let source = self.target.source.filter(|_| self.options.verifies_source);
        let checked = source.map_or(Vec::new(), |source| checksummed(source, self.tensors()));
        let checked_len = checked.iter().fold(0, |sum: u64, &(_, len)| sum.saturating_add(len));
        let total = checked_len.saturating_add(data_len(self.tensors()));
        let meter = &Arc::new(self.options.progress.start(total));
        if let Some(source) = source {
            let verify = |&(entry, _): &(usize, u64)| source.verify_at(entry, meter).map(drop);
            pool::try_for_each(checked_len, checked.iter(), verify)?;
        }

        let Self { target, output, .. } = self;
        if let Some(folder) = target.folder.as_ref().filter(|folder| !folder.exists()) {
            disk::create_folder(folder)?;
            disk::sync_folder(folder_of(folder))?;
        }
        match output {
            Output::File(file) => {
                file.write(&target.file, &target, meter)?.commit_if(|| target.check())
            }
            Output::OneShard(name, file) => {
                let shard = file.write(&target.index.with_file_name(name), &target, meter)?;
                let shard_folder = shard.folder().to_owned();
                let lock = FolderLock::take(folder_of(&target.index), Access::Update)?;
                target.check()?;
                shard.install(&lock)?;
                disk::sync_folder(&shard_folder)
            }
            Output::Shards(shards, index) => commit_shards(shards, index, &target, meter),
        }
    }
}

/// Fills shards of at most `most` bytes, in the order given.
fn divide<'a>(
    options: &SaveOptions,
    tensors: Vec<Pending<'a>>,
    most: u64,
) -> Result<Vec<Shard<'a>>> {
    if tensors.is_empty() {
        bail!(Unsupported, "an index finds shards through their tensors, and there are none");
    }
    let (specs, aliases) = listing(&tensors);
    check_specs(&specs, aliases.len())?;
    let (mut groups, mut filled) = (Vec::<Vec<_>>::new(), 0);
    for tensor in tensors {
        if groups.is_empty() || (filled > 0 && filled + tensor.len() > most) {
            groups.push(Vec::new());
            filled = 0;
        }
        filled += tensor.len();
        groups.last_mut().expect("one was pushed").push(tensor);
    }
    let without_tree = SaveOptions { tree: None, ..options.clone() };
    let shard = |(number, tensors)| {
        let options = if number == 0 { options } else { &without_tree };
        Ok(Shard { file: FilePlan::new(options, Format::Safetensors, tensors)?, kept_as: None })
    };
    groups.into_iter().enumerate().map(shard).collect()
}

fn commit_shards(
    shards: Vec<Shard<'_>>,
    mut index: ShardIndex,
    target: &Target<'_>,
    meter: &Arc<Meter>,
) -> Result<()> {
    // Readers prefer a plain file, so it goes, unless it is the index alone that is being edited.
    let superseded = (!target.is_edited_index).then_some(&*target.file);
    superseded.map(Replacement::target_of).transpose()?;
    index.total_size = Some(data_len(shards.iter().flat_map(|shard| &shard.file.tensors)));
    let is_written = |shard: &Shard<'_>| shard.kept_as.is_none() && !shard.file.tensors.is_empty();
    let numbers = (0..shards.len()).filter(|&number| is_written(&shards[number]));
    let mut commit = ShardCommit::begin(&target.index, numbers.collect(), shards.len())?;
    index.weight_map.clear();
    let shards = shards.into_iter().enumerate().filter(|(_, shard)| !shard.file.tensors.is_empty());
    for (number, Shard { file, kept_as }) in shards {
        let name = kept_as.clone().unwrap_or_else(|| commit.name(number).to_owned());
        index.weight_map.extend(file.tensors.iter().map(|t| (t.spec.name.clone(), name.clone())));
        if kept_as.is_none() {
            commit.add(number, file.write(&target.index.with_file_name(name), target, meter)?)?;
        }
    }
    commit.finish(&index.to_json()?, superseded, || target.check())
}

/// The source's entries to check against their checksums, each range once, with their lengths.
/// Inflating checks a deflated one.
fn checksummed<'t>(
    source: &Store,
    tensors: impl Iterator<Item = &'t Pending<'t>>,
) -> Vec<(usize, u64)> {
    let (catalog, mut seen) = (source.catalog(), HashSet::new());
    let to_check = |index| {
        let (entry, checksum) = (catalog.entry(index), catalog.checksum(index)?);
        let is_deflated = entry.placement.is_some_and(|placement| placement.deflated.is_some());
        let is_new = seen.insert((catalog.file(index), entry.stored.clone(), checksum.crc32));
        (is_new && !is_deflated).then(|| (index, entry.stored.end - entry.stored.start))
    };
    tensors.filter_map(Pending::entry).filter_map(to_check).collect()
}

pub(crate) fn data_len<'t, 'a: 't>(tensors: impl IntoIterator<Item = &'t Pending<'a>>) -> u64 {
    tensors.into_iter().map(Pending::len).fold(0, u64::saturating_add)
}

/// The count of parameters in the index of `source`, if it has one, were these its `tensors`.
///
/// The count is adjusted and not taken anew, since it leaves out buffers and unpacks quantized codes.
pub(crate) fn total_parameters<'t, 'a: 't>(
    source: &Store,
    tensors: impl IntoIterator<Item = &'t Pending<'a>>,
) -> Option<u64> {
    let recorded = source.inventory().index.as_ref()?.1.total_parameters()?;
    let elements = |shape: &[usize]| shape.iter().fold(1, |n: u64, &k| n.saturating_mul(k as u64));
    let catalog = source.catalog();
    let stored = (0..catalog.len()).filter(|&index| catalog.alias_target(index).is_none());
    let before = stored.map(|i| elements(catalog.entry(i).shape)).fold(0, u64::saturating_add);
    let after = tensors.into_iter().map(|tensor| elements(&tensor.spec.shape));
    Some(after.fold(recorded, u64::saturating_add).saturating_sub(before))
}

/// The tensors' specs, and their further names by position.
pub(crate) fn listing(tensors: &[Pending<'_>]) -> (Vec<TensorSpec>, Vec<(String, usize)>) {
    let aliases = tensors.iter().enumerate().flat_map(|(position, tensor)| {
        tensor.aliases.iter().map(move |name| (name.clone(), position))
    });
    (tensors.iter().map(|tensor| tensor.spec.clone()).collect(), aliases.collect())
}

/// One file that has been laid out, and so is known to be able to hold its tensors.
pub(crate) struct FilePlan<'a> {
    pub tensors: Vec<Pending<'a>>,
    specs: Vec<TensorSpec>,
    layout: Plan,
}

impl<'a> FilePlan<'a> {
    pub fn new(options: &SaveOptions, format: Format, tensors: Vec<Pending<'a>>) -> Result<Self> {
        let (specs, aliases) = listing(&tensors);
        Ok(Self { layout: options.plan(format, &specs, &aliases)?, tensors, specs })
    }

    fn write(self, path: &Path, target: &Target<'_>, meter: &Arc<Meter>) -> Result<Staged> {
        let mut tensors: Vec<_> = self.tensors.into_iter().enumerate().collect();
        tensors.sort_by_key(|&(index, _)| self.layout.offsets[index]);
        let mut checksums = vec![0; tensors.len()];
        let mut writer = Writer::new(path, target.format, self.specs, self.layout, meter.clone())?;
        // Each is dropped once written, which frees whatever had to be inflated for it.
        for (index, mut tensor) in tensors {
            let written = tensor.write(target.source, &mut writer, index);
            checksums[index] = written.map_err(|error| error.in_tensor(&tensor.spec.name))?;
        }
        writer.stage_with(&checksums)
    }
}
