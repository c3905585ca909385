//! Committing an edit by writing new files and renaming them into place.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::pending::{Pending, Piece};
use super::{Edit, tie};
use crate::error::{Result, bail, error};
use crate::format::{Catalog, Format, Input, Metadata, Plan, ShardIndex, safetensors};
use crate::limits::{Limits, within};
use crate::storage::{Access, FolderLock, Staged, disk, folder_of};
use crate::store::save::commit::{self, ShardCommit};
use crate::store::save::shards;
use crate::store::{Fallback, Meter, SaveOptions, Store, Writer, locate};

pub(super) fn commit(edit: Edit<'_>) -> Result<()> {
    const ADVICE: &str = "commit to another path, or `convert` it first";
    let source = &edit.source;
    let (format, path) = (source.format(), own_path(source)?.to_owned());
    match (&source.inventory().index, source.fallback()) {
        (Some(_), _) if format == Format::Safetensors => commit_shards(edit, &path, true),
        _ if !Format::WRITABLE.contains(&format) => {
            bail!(Unsupported, "{format} files cannot be written; {ADVICE}")
        }
        (_, Some(why @ (Fallback::Compressed | Fallback::Stream))) => {
            bail!(Unsupported, "the file cannot be replaced, because {why}; {ADVICE}")
        }
        (None, _) if source.parts().len() == 1 => commit_file(edit, &path, format, true),
        _ => bail!(Unsupported, "a split {format} cannot be replaced all at once; {ADVICE}"),
    }
}

pub(super) fn commit_to(edit: Edit<'_>, path: &Path) -> Result<()> {
    let source = &edit.source;
    let is_source = |path: &Path| {
        let real = |path: &Path| std::fs::canonicalize(path).ok();
        real(path).is_some_and(|path| own_path(source).ok().and_then(real) == Some(path))
    };
    let is_sharded = source.inventory().index.is_some() && source.format() == Format::Safetensors;
    if is_sharded && (locate::is_index_name(path) || Format::for_path(path).is_none()) {
        let index = match locate::is_index_name(path) {
            true => path.to_owned(),
            false => locate::index_beside(&shards::model_path(path)?),
        };
        let replaces_source = is_source(&index);
        return commit_shards(edit, &index, replaces_source);
    }
    if locate::is_index_name(path) {
        bail!(Unsupported, "an edit does not make shards of one file; `convert` does");
    }
    let own_format = Some(source.format()).filter(|format| Format::WRITABLE.contains(format));
    let format = SaveOptions::new()
        .format_for(path)
        .map(|default| Format::for_path(path).or(own_format).unwrap_or(default))?;
    // A plain file takes the place of the index beside it, since readers look for it first.
    let replaces_source = is_source(path) || is_source(&locate::index_beside(path));
    commit_file(edit, path, format, replaces_source)
}

fn own_path(source: &Store) -> Result<&Path> {
    let inventory = source.inventory();
    let origin =
        inventory.index.as_ref().map(|(origin, _)| origin).or(inventory.origins[0].as_ref());
    origin
        .and_then(|origin| origin.absolute_path())
        .ok_or_else(|| error!(Unsupported, "the file has no path"))
}

/// Run under the folder's lock, just before the rename.
fn check_unchanged(source: &Store, replaces_source: bool) -> Result<()> {
    if replaces_source && source.is_stale() {
        bail!(
            Conflict,
            "another writer changed the file after this edit began, so it was not committed"
        );
    }
    Ok(())
}

fn commit_file(edit: Edit<'_>, path: &Path, format: Format, replaces_source: bool) -> Result<()> {
    let checksums = edit.keeps_checksums();
    let Edit { source, tensors, metadata, progress, .. } = edit;
    let options = SaveOptions {
        metadata,
        checksums,
        tree: source.catalog().tree.clone(),
        ..SaveOptions::new()
    };
    let file = NewFile::plan(tensors.into_iter().flatten().collect(), &options, format)?;
    if (source.format(), format) != (Format::Safetensors, Format::Safetensors) {
        refuse_damage(&source, &file.tensors)?;
    }
    let meter = progress.start(file.data_len()).into();
    file.write(&source, path, &meter)?.commit_if(|| check_unchanged(&source, replaces_source))
}

/// Checks the checksums that cannot be carried over, since a new one would call damage sound.
fn refuse_damage(source: &Store, tensors: &[Pending<'_>]) -> Result<()> {
    let (catalog, mut checked) = (source.catalog(), HashSet::new());
    for index in tensors.iter().filter_map(Pending::entry) {
        let entry = catalog.entry(index);
        let is_checked_by_inflating = entry.placement.is_some_and(|p| p.deflated.is_some());
        if !is_checked_by_inflating && checked.insert((catalog.file(index), entry.stored)) {
            source.verify_at(index, &Meter::silent())?;
        }
    }
    Ok(())
}

/// Rewrites the shards that changed, or all of them if the model is going elsewhere.
fn commit_shards(edit: Edit<'_>, index_path: &Path, replaces_source: bool) -> Result<()> {
    let (checksums, mut touched) = (edit.keeps_checksums(), edit.touched_files());
    let Edit { source, tensors, metadata, progress, .. } = edit;
    let (_, old_index) = source.inventory().index.as_ref().expect("the model is in shards");
    let (old_names, mut index) = (old_index.shards(), old_index.clone());
    let (count, limits) = (old_names.len(), Limits::default());
    within!(limits.tensors, tensors.iter().flatten().count(), "tensors")?;
    if !replaces_source {
        touched.extend(0..count);
    }

    let mut headers =
        (0..count).map(|file| read_header(&source, file)).collect::<Result<Vec<_>>>()?;
    let notes_changed =
        spread_metadata(source.metadata(), &metadata, &mut index, &mut headers, &mut touched);
    let mut members: Vec<Vec<Pending<'_>>> = (0..count).map(|_| Vec::new()).collect();
    tensors.into_iter().flatten().for_each(|tensor| members[tensor.file].push(tensor));
    touched.extend(bequeath(&mut headers, |file| !members[file].is_empty())?);
    // What the index omits has been given up by now, and goes when its shard is rewritten.
    let has_strays = |&file: &usize| headers[file].names().any(|name| !source.contains(name));
    touched.extend((0..count).filter(has_strays));

    let (mut files, mut weights, mut total_size) = (Vec::new(), Vec::new(), 0);
    for (number, (members, header)) in members.into_iter().zip(headers).enumerate() {
        let options = SaveOptions {
            metadata: header.metadata,
            tree: header.tree,
            checksums,
            ..SaveOptions::new()
        };
        let file = NewFile::plan(members, &options, Format::Safetensors)?;
        weights.extend(file.tensors.iter().map(|tensor| (tensor.spec.name.clone(), number)));
        total_size += file.data_len();
        if touched.contains(&number) && !file.tensors.is_empty() {
            files.push((number, file));
        }
    }
    let meter = progress.start(files.iter().map(|(_, file)| file.data_len()).sum()).into();
    let old_path = |number: usize| index_path.with_file_name(old_names[number]);

    let old_weights: BTreeSet<_> =
        old_index.weight_map.iter().map(|(name, shard)| (&**name, &**shard)).collect();
    let same_weights =
        old_weights == weights.iter().map(|(name, number)| (&**name, old_names[*number])).collect();
    if replaces_source
        && same_weights
        && !notes_changed
        && total_size == stored_len(&source)
        && files.len() == 1
    {
        let (number, file) = files.remove(0);
        let shard = file.write(&source, &old_path(number), &meter)?;
        let shard_folder = shard.folder().to_owned();
        let lock = FolderLock::take(folder_of(index_path), Access::Update)?;
        check_unchanged(&source, true)?;
        shard.install(&lock)?;
        return disk::sync_folder(&shard_folder);
    }

    let mut commit =
        ShardCommit::begin(index_path, files.iter().map(|&(number, _)| number).collect(), count)?;
    let mut names: Vec<String> = old_names.iter().map(|&name| name.to_owned()).collect();
    for (number, file) in files {
        names[number] = commit.name(number).to_owned();
        commit.add(
            number,
            file.write(&source, &index_path.with_file_name(&names[number]), &meter)?,
        )?;
    }
    index.weight_map =
        weights.into_iter().map(|(name, number)| (name, names[number].clone())).collect();
    let superseded = (!replaces_source).then(|| commit::plain_file_of(index_path));
    commit.finish(&index.to_json(total_size)?, superseded.as_deref(), || {
        check_unchanged(&source, replaces_source)
    })
}

/// A shard's own catalog, which has the metadata that joining the shards merged.
fn read_header(source: &Store, file: usize) -> Result<Catalog> {
    let input = Input {
        source: source.parts()[file].buffer.reader()?,
        file_name: None,
        limits: &source.catalog().limits,
    };
    safetensors::parse(&input).map_err(|error| error.in_file(source.inventory().file_path(file)))
}

/// Changes each key where it is kept, and puts new ones in the index, which costs no shard.
/// Says whether the index changed.
fn spread_metadata(
    old: &Metadata,
    new: &Metadata,
    index: &mut ShardIndex,
    shards: &mut [Catalog],
    touched: &mut BTreeSet<usize>,
) -> bool {
    let (notes, mut index_changed) = (index.metadata(), false);
    let keys =
        old.iter().chain(new.iter()).map(|(key, _)| key).filter(|key| old.get(key) != new.get(key));
    for key in keys.collect::<BTreeSet<_>>() {
        let (text, mut in_a_shard) = (new.get(key).map(ToString::to_string), false);
        for (number, shard) in shards.iter_mut().enumerate() {
            if shard.metadata.remove(key).is_some() {
                shard.metadata.extend(text.as_deref().map(|text| (key, text)));
                touched.insert(number);
                in_a_shard = true;
            }
        }
        if !in_a_shard || notes.get(key).is_some() {
            index.set_note(key, text.as_deref());
            index_changed = true;
        }
    }
    index_changed
}

/// A shard with no tensors is dropped, so what only it says about the model passes to the first
/// that survives. Returns that one's number, if it changed.
fn bequeath(shards: &mut [Catalog], survives: impl Fn(usize) -> bool) -> Result<Option<usize>> {
    let Some(heir) = (0..shards.len()).find(|&file| survives(file)) else {
        bail!(Unsupported, "an index finds shards through their tensors, and there would be none");
    };
    // Of shards that disagree, readers believe the first.
    let joined = |counts: &dyn Fn(usize) -> bool| {
        let (mut metadata, mut tree) = (Metadata::new(), None);
        for (_, shard) in shards.iter().enumerate().rev().filter(|&(file, _)| counts(file)) {
            metadata.extend(shard.metadata.iter().map(|(key, value)| (key, value.clone())));
            tree = shard.tree.clone().or(tree);
        }
        (metadata, tree)
    };
    let ((before, tree), (after, tree_after)) = (joined(&|_| true), joined(&survives));
    let lost: Vec<_> =
        before.iter().filter(|&(key, value)| after.get(key) != Some(value)).collect();
    if lost.is_empty() && tree == tree_after {
        return Ok(None);
    }
    shards[heir].metadata.extend(lost.into_iter().map(|(key, value)| (key, value.clone())));
    shards[heir].tree = tree;
    Ok(Some(heir))
}

/// The bytes of the source's tensors, counting tied ones once.
fn stored_len(source: &Store) -> u64 {
    let catalog = source.catalog();
    let stored = (0..catalog.len()).filter(|&index| catalog.alias_target(index).is_none());
    stored.map(|index| catalog.entry(index).stored).map(|range| range.end - range.start).sum()
}

/// A file that has been laid out, and is known to be able to hold its tensors.
struct NewFile<'a> {
    format: Format,
    tensors: Vec<Pending<'a>>,
    plan: Plan,
}

impl<'a> NewFile<'a> {
    fn plan(tensors: Vec<Pending<'a>>, options: &SaveOptions, format: Format) -> Result<Self> {
        let (tensors, aliases) =
            if format == Format::Safetensors { tie(tensors) } else { (tensors, Vec::new()) };
        let specs: Vec<_> = tensors.iter().map(|tensor| tensor.spec.clone()).collect();
        Ok(Self { format, tensors, plan: options.plan(format, &specs, &aliases)? })
    }

    fn data_len(&self) -> u64 {
        self.tensors.iter().map(Pending::len).sum()
    }

    fn write(self, source: &Store, path: &Path, meter: &Arc<Meter>) -> Result<Staged> {
        let Self { format, mut tensors, plan } = self;
        let (specs, needs_checksums) =
            (tensors.iter().map(|t| t.spec.clone()).collect(), plan.needs_checksums);
        let mut writer = Writer::new(path, format, specs, plan, meter.clone())?;
        let mut checksums = Vec::with_capacity(tensors.len());
        for (index, tensor) in tensors.iter_mut().enumerate() {
            let part = &source.parts()[tensor.file];
            let emitted = tensor.emit(source, needs_checksums, |offset, piece| match piece {
                Piece::New(bytes) => writer.put(index, offset, bytes),
                Piece::Kept(range) => writer.put_copy(index, offset, part, range),
            });
            checksums
                .push(emitted.map_err(|error| error.in_tensor(&tensor.spec.name))?.unwrap_or(0));
        }
        writer.stage_with(&checksums)
    }
}
