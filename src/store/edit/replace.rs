//! Committing an edit by writing new files and renaming them into place.

use std::collections::BTreeSet;
use std::path::Path;

use super::Edit;
use crate::error::{Result, bail};
use crate::format::{Catalog, Format, Input, Metadata, ShardIndex, safetensors};
use crate::limits::{Limits, within};
use crate::store::save::pending::{Pending, merge_tied};
use crate::store::save::plan::{FilePlan, WritePlan, data_len, stored_totals, total_parameters};
use crate::store::save::target::{Caller, Target, is_sharded};
use crate::store::save::warn::Warn;
use crate::store::{Fallback, SaveOptions, Store};

/// Commits to `path`, or else over the source.
pub(super) fn commit(edit: Edit<'_>, path: Option<&Path>) -> Result<()> {
    let (omits_checksums, touched) = (!edit.keeps_checksums(), edit.touched_files());
    let Edit { source, tensors, metadata, tree, progress, options, .. } = edit;
    let mut options = SaveOptions { tree, omits_checksums, ..options };
    (options.metadata, options.progress) = (metadata, progress);
    // A file with no metadata loads anywhere, and must go on doing so.
    options.names_format = source.metadata().is_empty();
    let target = match path {
        Some(path) => Target::choose(path, Caller::Edit, Some(&source), &options, &mut Warn::Log)?,
        None => check_replaceable(&source).and_then(|()| Target::replacing(&source))?,
    };
    // A checksum that cannot be carried over is checked, since a new one would call damage sound.
    options.trusts_source = [source.format(), target.format] == [Format::Safetensors; 2];
    let tensors = tensors.into_iter().flatten().collect();
    match is_sharded(&source) && target.is_index && options.max_shard_size.is_none() {
        true => {
            plan_same_shards(&source, &options, target, tensors, touched)?.commit(&mut Warn::Log)
        }
        false => WritePlan::new(&options, target, tensors)?.commit(&mut Warn::Log),
    }
}

fn check_replaceable(source: &Store) -> Result<()> {
    const ADVICE: &str = "commit to another path, or `convert` it first";
    let format = source.format();
    match (&source.inventory().index, source.fallback()) {
        _ if is_sharded(source) => Ok(()),
        _ if !Format::WRITABLE.contains(&format) => {
            bail!(Unsupported, "{format} files cannot be written; {ADVICE}")
        }
        (_, Some(why @ (Fallback::Compressed | Fallback::Stream))) => {
            bail!(Unsupported, "the file cannot be replaced, because {why}; {ADVICE}")
        }
        (None, _) if source.parts().len() == 1 => Ok(()),
        _ => bail!(Unsupported, "a split {format} cannot be replaced all at once; {ADVICE}"),
    }
}

/// Leaves each tensor in the shard that it is in. Only the `touched` shards are written, or all of
/// them if the model is going elsewhere.
fn plan_same_shards<'p, 'a>(
    source: &Store,
    options: &'p SaveOptions,
    mut target: Target<'p>,
    tensors: Vec<Pending<'a>>,
    touched: BTreeSet<usize>,
) -> Result<WritePlan<'p, 'a>> {
    let (_, old_index) = source.inventory().index.as_ref().expect("the model is in shards");
    let (old_names, mut index) = (old_index.shards(), old_index.clone());
    let (count, limits, stays) = (old_names.len(), Limits::default(), target.is_source);
    within!(limits.tensors, tensors.len(), "tensors")?;
    let mut touched = if stays { touched } else { (0..count).collect() };

    let mut headers =
        (0..count).map(|file| read_header(source, file)).collect::<Result<Vec<_>>>()?;
    let (old, new) = (source.metadata(), &options.metadata);
    let notes_changed = spread_metadata(old, new, &mut index, &mut headers, &mut touched);
    if options.tree != source.catalog().tree {
        for (number, header) in headers.iter_mut().enumerate().filter(|(_, h)| h.tree.is_some()) {
            header.tree.clone_from(&options.tree);
            touched.insert(number);
        }
    }
    let mut members: Vec<Vec<Pending<'_>>> = (0..count).map(|_| Vec::new()).collect();
    merge_tied(tensors).into_iter().for_each(|tensor| members[tensor.file].push(tensor));
    let is_renamed = |tensor: &&Pending<'_>| {
        tensor.entry().is_some_and(|at| source.catalog().name(at) != tensor.spec.name)
    };
    touched.extend(members.iter().flatten().filter(is_renamed).map(|tensor| tensor.file));
    touched.extend(keep_orphaned_metadata(&mut headers, |file| !members[file].is_empty())?);
    // What the index omits has been given up by now, and goes when its shard is rewritten.
    let has_strays = |&file: &usize| headers[file].names().any(|name| !source.contains(name));
    touched.extend((0..count).filter(has_strays));

    let (mut files, mut weights) = (Vec::new(), BTreeSet::new());
    for (number, (members, header)) in members.into_iter().zip(headers).enumerate() {
        let (Catalog { metadata, tree, .. }, name) = (header, old_names[number].to_owned());
        weights.extend(members.iter().map(|tensor| (tensor.spec.name.clone(), name.clone())));
        let options = SaveOptions { metadata, tree, ..options.clone() };
        files.push(FilePlan::new(&options, Format::Safetensors, members)?);
        files[number].kept_as = (!touched.contains(&number)).then_some(name);
    }
    let tensors = || files.iter().flat_map(|file| &file.tensors);
    // A count that the edit itself set or removed is left as it is.
    let parameters = index.total_parameters().and(total_parameters(source, tensors()));
    parameters.into_iter().for_each(|count| index.set_total_parameters(count));
    let keeps_index = stays
        && parameters == old_index.total_parameters()
        && touched.len() == 1
        && !notes_changed
        && weights == old_index.weight_map.iter().cloned().collect()
        && stored_totals(source.catalog()).0 == data_len(tensors());
    if let Some(&only) = touched.first().filter(|_| keeps_index) {
        target.file = target.index.with_file_name(old_names[only]);
        files = vec![files.swap_remove(only)];
    }
    let index = (!keeps_index).then_some(index);
    Ok(WritePlan { options, target, files, index, supersedes: !stays })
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

/// A shard with no tensors is dropped, so the metadata that only it holds moves to the first shard
/// that survives. Returns that one's number, if it changed.
fn keep_orphaned_metadata(
    shards: &mut [Catalog],
    survives: impl Fn(usize) -> bool,
) -> Result<Option<usize>> {
    let Some(first) = (0..shards.len()).find(|&file| survives(file)) else {
        bail!(Unsupported, "an index finds shards through their tensors, and there would be none");
    };
    // Of shards that disagree, readers believe the first.
    let joined = |counts: &dyn Fn(usize) -> bool| {
        let counted = || (0..shards.len()).filter(|&file| counts(file)).map(|file| &shards[file]);
        let pairs = counted().rev().flat_map(|shard| shard.metadata.iter());
        let metadata: Metadata = pairs.map(|(key, value)| (key, value.clone())).collect();
        (metadata, counted().find_map(|shard| shard.tree.clone()))
    };
    let ((before, tree), (after, tree_after)) = (joined(&|_| true), joined(&survives));
    let lost = || before.iter().filter(|&(key, value)| after.get(key) != Some(value));
    let changes = lost().next().is_some() || tree != tree_after;
    if changes {
        shards[first].metadata.extend(lost().map(|(key, value)| (key, value.clone())));
        shards[first].tree = tree;
    }
    Ok(changes.then_some(first))
}
