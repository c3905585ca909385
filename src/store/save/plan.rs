//! The one way to new files. `save`, `Edit` and `convert` each build a [`WritePlan`] and commit it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::commit::{ShardCommit, names, rename_shards, shards_of};
use super::file_writer::FileWriter;
use super::lossy::Overflow;
use super::pending::{Pending, merge_tied};
use super::target::Target;
use super::warn::Warn;
use super::{SaveOptions, check_specs};
use crate::error::{Result, bail};
use crate::format::{Catalog, Format, Plan, ShardIndex, TensorSpec};
use crate::kernel::pool;
use crate::storage::remote::Groups;
use crate::storage::{Locking, Replacement, Staged, folder_of};
use crate::store::{Meter, Store};

/// Everything that a write will do. Making it refuses whatever cannot be written, and changes
/// nothing on the disk.
pub(crate) struct WritePlan<'p, 'a> {
    pub options: &'p SaveOptions,
    pub target: Target<'p>,
    /// The shards of `index`, or else one file, which may be a shard of an index that stays.
    pub files: Vec<FilePlan<'a>>,
    /// Its map of weights is filled in as the shards are named.
    pub index: Option<ShardIndex>,
    /// Whether shards supersede a plain file of the same name, which readers would prefer.
    pub supersedes: bool,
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
        for tensor in &mut tensors {
            tensor.convert(options.float_dtype_for(target.format, &tensor.spec))?;
        }

        let most = options.max_shard_size.unwrap_or(u64::MAX);
        let may_shard = target.is_folder || options.max_shard_size.is_some();
        let in_shards = may_shard && (data_len(&tensors) > most || target.index.exists());
        let mut index = (in_shards || target.is_index).then(ShardIndex::default);
        let count = target.source.and_then(|source| total_parameters(source, &tensors));
        index.iter_mut().zip(count).for_each(|(index, count)| index.set_total_parameters(count));
        let files = match index {
            Some(_) => divide(options, tensors, most)?,
            None => {
                let options = options.adapted(target.format, target.source);
                vec![FilePlan::new(&options, target.format, tensors)?]
            }
        };
        Ok(Self { options, target, files, index, supersedes: true })
    }

    /// The tensors that will be written.
    pub fn tensors(&self) -> impl Iterator<Item = &Pending<'a>> {
        self.files.iter().filter(|file| file.kept_as.is_none()).flat_map(|file| &file.tensors)
    }

    /// The bytes that [`commit`](Self::commit) will report.
    pub fn work_len(&self) -> u64 {
        self.checked()
            .iter()
            .map(|&(_, len)| len)
            .fold(data_len(self.tensors()), u64::saturating_add)
    }

    /// Checks the source, writes the files beside the target, syncs them, and renames them into place.
    pub fn commit(self, warn: &mut Warn<'_>) -> Result<()> {
        self.check()?;
        self.warn_of_losses(warn);
        let checked = self.checked();
        let checked_len = checked.iter().fold(0, |sum: u64, &(_, len)| sum.saturating_add(len));
        let total = checked_len.saturating_add(data_len(self.tensors()));
        let meter = &Arc::new(self.options.progress.start(total));
        if let Some(source) = self.target.source {
            let verify = |&(entry, _): &(usize, u64)| source.verify_at(entry, meter).map(drop);
            Groups::new(checked.len(), |at, wanted| source.want(checked[at].0, wanted))
                .try_for_each(|group| {
                    pool::try_for_each(checked_len, checked[group].iter(), verify)
                })?;
        }

        let warn_of_other_models = self.other_models();
        let folder = self.target.update_folder(self.options, warn)?;
        folder.finish(self.commit_weights(meter, warn))?;
        warn_of_other_models(warn);
        Ok(())
    }

    fn checked(&self) -> Vec<(usize, u64)> {
        let source = self.target.source.filter(|_| !self.options.trusts_source);
        source.map_or(Vec::new(), |source| checksummed(source, self.tensors()))
    }

    fn commit_weights(mut self, meter: &Arc<Meter>, warn: &mut Warn<'_>) -> Result<()> {
        let (target, folder) = (&self.target, folder_of(&self.target.index));
        if let Some(index) = self.index.take() {
            return self.commit_shards(index, meter, warn);
        }
        let locking = self.options.locking;
        let staged = self.files.remove(0).write(&target.file, target, meter, locking, warn)?;
        if !target.is_index {
            return staged.commit_if(|| target.check());
        }
        // A shard may lie in another folder than its index, whose lock is the one that counts.
        staged.commit_under(folder, || target.check())?;
        if shards_of(&target.index).is_ok_and(|shards| names::any_tagged(&shards)) {
            rename_shards(&target.index, &meter.lock_wait(locking));
        }
        Ok(())
    }

    fn commit_shards(
        self,
        mut index: ShardIndex,
        meter: &Arc<Meter>,
        warn: &mut Warn<'_>,
    ) -> Result<()> {
        let Self { target, files, supersedes, options: &SaveOptions { locking, .. }, .. } = self;
        let superseded = supersedes.then_some(&*target.file);
        superseded.map(Replacement::target_of).transpose()?;
        index.total_size = Some(data_len(files.iter().flat_map(|file| &file.tensors)));
        let count = files.len();
        let files = Vec::from_iter((0..).zip(files).filter(|(_, file)| !file.tensors.is_empty()));
        let new =
            files.iter().filter(|(_, file)| file.kept_as.is_none()).map(|&(number, _)| number);
        let mut commit =
            ShardCommit::begin(&target.index, new.collect(), count, meter.lock_wait(locking))?;
        index.weight_map.clear();
        for (number, file) in files {
            let name = file.kept_as.clone().unwrap_or_else(|| commit.name(number).to_owned());
            index
                .weight_map
                .extend(file.specs.iter().map(|spec| (spec.name.clone(), name.clone())));
            if file.kept_as.is_none() {
                let path = target.index.with_file_name(name);
                commit.add(number, file.write(&path, &target, meter, locking, warn)?)?;
            }
        }
        commit.finish(&index.to_json()?, superseded, || target.check())
    }
}

/// Fills shards of at most `most` bytes, in the order given.
fn divide<'a>(
    options: &SaveOptions,
    tensors: Vec<Pending<'a>>,
    most: u64,
) -> Result<Vec<FilePlan<'a>>> {
    let (specs, aliases) = listing(&tensors);
    check_specs(&specs, aliases.len())?;
    let lengths = shard_lengths(tensors.iter().map(Pending::len), most)?;
    let mut tensors = tensors.into_iter();
    let groups = lengths.into_iter().map(|length| tensors.by_ref().take(length).collect());
    let without_tree = SaveOptions { tree: None, ..options.clone() };
    let options = std::iter::once(options).chain(std::iter::repeat(&without_tree));
    let plan = |(options, tensors)| FilePlan::new(options, Format::Safetensors, tensors);
    options.zip(groups).map(plan).collect()
}

/// How many tensors of these `sizes` go into each shard of at most `most` bytes.
pub(super) fn shard_lengths(sizes: impl IntoIterator<Item = u64>, most: u64) -> Result<Vec<usize>> {
    let (mut lengths, mut filled) = (Vec::new(), 0);
    for size in sizes {
        match lengths.last_mut().filter(|_| filled == 0 || filled + size <= most) {
            Some(length) => (*length, filled) = (*length + 1, filled + size),
            None => {
                lengths.push(1);
                filled = size;
            }
        }
    }
    if lengths.is_empty() {
        bail!(Unsupported, "an index finds shards through their tensors, and there are none");
    }
    Ok(lengths)
}

/// The source's entries to check against their checksums, each range once, with their lengths.
/// Inflating checks a deflated one.
fn checksummed<'t>(
    source: &Store,
    tensors: impl Iterator<Item = &'t Pending<'t>>,
) -> Vec<(usize, u64)> {
    let (catalog, mut seen) = (source.catalog(), HashSet::new());
    let to_check = |index| {
        if let Some(chunks) = source.chunks(index) {
            return Some((index, chunks.checked_len()));
        }
        let (entry, Some(checksum)) = (catalog.entry(index), catalog.checksum(index)) else {
            // What it is computed from may have checksums.
            return source.is_derived().then_some((index, 0));
        };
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
    let (_, before) = stored_totals(source.catalog());
    let after = tensors.into_iter().map(|tensor| elements(&tensor.spec.shape));
    Some(after.fold(recorded, u64::saturating_add).saturating_sub(before))
}

/// The bytes and the elements that are stored, counting tied tensors once.
pub(crate) fn stored_totals(catalog: &Catalog) -> (u64, u64) {
    let stored = (0..catalog.len()).filter(|&index| catalog.alias_target(index).is_none());
    stored.map(|index| catalog.entry(index)).fold((0, 0), |(bytes, count), entry| {
        let len = entry.stored.end - entry.stored.start;
        (bytes.saturating_add(len), count.saturating_add(elements(entry.shape)))
    })
}

fn elements(shape: &[usize]) -> u64 {
    shape.iter().fold(1, |count, &len| count.saturating_mul(len as u64))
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
    /// The name of the source's shard, if that holds these very tensors and is not written again.
    pub kept_as: Option<String>,
    /// The extras that were given up, to make the header fit.
    pub omitted: Option<&'static str>,
    pub specs: Vec<TensorSpec>,
    pub layout: Plan,
}

impl<'a> FilePlan<'a> {
    pub fn new(options: &SaveOptions, format: Format, tensors: Vec<Pending<'a>>) -> Result<Self> {
        let (specs, aliases) = listing(&tensors);
        let (mut planned, mut omitted) = (options.plan(format, &specs, &aliases), None);
        // Our extras must not overfill a header that the stock library could write.
        if planned.is_err() && format == Format::Safetensors {
            let mut lean = options.clone();
            let mut retry = |lean: &SaveOptions, extras| {
                if planned.is_err()
                    && let Ok(layout) = lean.plan(format, &specs, &aliases)
                {
                    (planned, omitted) = (Ok(layout), Some(extras));
                }
            };
            if lean.tree.take_if(|_| options.tree_is_flat).is_some() {
                retry(&lean, "the order of the keys");
            }
            if !options.omits_checksums && !options.needs_checksums {
                let both = "checksums or the order of the keys";
                retry(
                    &lean.checksums(false),
                    if options.tree_is_flat { both } else { "checksums" },
                );
            }
        }
        Ok(Self { layout: planned?, tensors, kept_as: None, omitted, specs })
    }

    fn write(
        self,
        path: &Path,
        target: &Target<'_>,
        meter: &Arc<Meter>,
        locking: Locking,
        warn: &mut Warn<'_>,
    ) -> Result<Staged> {
        let mut tensors: Vec<_> = self.tensors.into_iter().enumerate().collect();
        tensors.sort_by_key(|&(index, _)| self.layout.offsets[index]);
        let mut checksums = vec![0; tensors.len()];
        let mut writer =
            FileWriter::new(path, target.format, self.specs, self.layout, meter.clone(), locking)?;
        // Each is dropped once written, which frees whatever had to be inflated for it.
        let want = |at: usize, wanted: &mut _| tensors[at].1.want(target.source, wanted);
        let (groups, mut tensors) = (Groups::new(tensors.len(), want), tensors.into_iter());
        groups.try_for_each(|group| {
            tensors.by_ref().take(group.len()).try_for_each(|(index, mut tensor)| {
                let written = tensor.write(target.source, &mut writer, index);
                checksums[index] = written.map_err(|error| error.in_tensor(&tensor.spec.name))?;
                Ok(())
            })
        })?;
        Overflow::warn(writer.overflowed.iter().map(|&index| writer.specs[index].name()), warn);
        writer.stage_with(&checksums)
    }
}
