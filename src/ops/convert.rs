//! Writing a store's tensors to another format, dtype or set of shards.

use std::cell::LazyCell;
use std::path::Path;
use std::time::Duration;

use super::{glob, pipeline};
use crate::dataset::is_dataset;
use crate::dtype::{DType, DTypeKind};
use crate::error::{Error, Quoted, Result, bail, suggest};
use crate::format::gguf::llama;
use crate::format::safetensors::extras;
use crate::format::{Format, Metadata};
use crate::model::config::{CONFIG, Config};
use crate::model::quantization;
use crate::model::ties::is_embedding_tie;
use crate::store::save::lossy::warn_of_casts;
use crate::store::save::pending::Pending;
use crate::store::save::plan::{FilePlan, WritePlan};
use crate::store::save::target::{Caller, Target, blame, names_folder};
use crate::store::save::warn::{Warn, few};
use crate::store::{OpenOptions, Progress, Renaming, SaveOptions, Source, Store, converted_dtype};
use crate::tree::renamed::renamed;

/// The choices of a [`convert`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConvertOptions {
    only: Vec<String>,
    exclude: Vec<String>,
    renaming: Renaming,
    pub(super) save: SaveOptions,
}

impl ConvertOptions {
    /// Keeps every tensor as it is, in one file.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps only the tensors whose names match this pattern, or another given this way. `*` is any
    /// text, `?` any character, and `[0-3]` or `[!0-3]` one in or not in a set. A pattern that
    /// matches nothing is an error.
    pub fn only(mut self, pattern: impl Into<String>) -> Self {
        self.only.push(pattern.into());
        self
    }

    /// Leaves out the tensors whose names match a pattern like those of [`only`](Self::only).
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.exclude.push(pattern.into());
        self
    }

    /// Renames the tensors that are kept. [`only`](Self::only) and [`exclude`](Self::exclude) see
    /// their old names. Ties stay, and a saved tree's keys change to match.
    pub fn rename(self, renaming: Renaming) -> Self {
        Self { renaming, ..self }
    }

    /// Like [`SaveOptions::float_dtype`].
    pub fn float_dtype(self, dtype: DType) -> Self {
        Self { save: self.save.float_dtype(dtype), ..self }
    }

    /// Like [`SaveOptions::max_shard_size`].
    pub fn max_shard_size(self, bytes: u64) -> Self {
        Self { save: self.save.max_shard_size(bytes), ..self }
    }

    /// Like [`SaveOptions::duplicate_tied`].
    pub fn duplicate_tied(self, duplicate_tied: bool) -> Self {
        Self { save: self.save.duplicate_tied(duplicate_tied), ..self }
    }

    /// Whether the source is checked against its checksums, as it is by default. Otherwise damage
    /// is copied, and gets a checksum that calls it sound.
    ///
    /// Offsets that span a dataset's parts are computed, and have no checksum. To have the files
    /// behind them checked, open the dataset with [`OpenOptions::verify`](crate::OpenOptions::verify).
    pub fn verify(self, verify: bool) -> Self {
        Self { save: SaveOptions { trusts_source: !verify, ..self.save }, ..self }
    }

    /// Like [`SaveOptions::wait_for_lock`].
    pub fn wait_for_lock(self, wait: bool) -> Self {
        Self { save: self.save.wait_for_lock(wait), ..self }
    }

    /// Like [`SaveOptions::lock_timeout`].
    pub fn lock_timeout(self, timeout: Duration) -> Self {
        Self { save: self.save.lock_timeout(timeout), ..self }
    }

    /// Like [`SaveOptions::no_clobber`].
    pub fn no_clobber(self, no_clobber: bool) -> Self {
        Self { save: self.save.no_clobber(no_clobber), ..self }
    }

    /// Copies no side files, and leaves `config.json` alone.
    pub fn weights_only(self, weights_only: bool) -> Self {
        Self { save: SaveOptions { weights_only, ..self.save }, ..self }
    }

    /// Allows the source's own file to be replaced although it has [unread](Store::unread) bytes,
    /// which are then lost.
    pub fn drop_unread(self, drops_unread: bool) -> Self {
        Self { save: SaveOptions { drops_unread, ..self.save }, ..self }
    }

    /// Reports the bytes checked and written.
    pub fn progress(self, progress: Progress) -> Self {
        Self { save: self.save.progress(progress), ..self }
    }

    pub(super) fn has_patterns(&self) -> bool {
        self.only.len() + self.exclude.len() > 0
    }
}

/// Saves the tensors and the metadata of `source` in the format that the extension of `target`
/// names. A folder takes a safetensors model. The target appears whole or not at all, as with
/// [`save`](crate::save), and may be the source's own file, unless another writer has changed
/// that since it was opened.
///
/// In a folder, the weights keep the name that their consumer looks for, and the dtype in
/// `config.json` follows theirs. If `source` was opened as a folder, its side files are copied too.
///
/// Before anything is written, a tensor that is unreadable or that the format cannot hold is an
/// error, and `warn` is told of whatever else will be lost. Those warnings are not logged too.
///
/// ```
/// use tensorfile::ops::{self, ConvertOptions};
/// use tensorfile::{DType, Store, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let (npz, gguf) = (folder.path().join("a.npz"), folder.path().join("a.gguf"));
/// tensorfile::save(&npz, [("w", Tensor::from_vec(vec![0.5f32; 6], &[2, 3])?)])?;
///
/// let options = ConvertOptions::new().float_dtype(DType::F16);
/// ops::convert(&Store::open_unmapped(&npz)?, &gguf, &options, |loss| eprintln!("{loss}"))?;
/// assert_eq!(Store::open_unmapped(&gguf)?.tensor("w")?.dtype(), DType::F16);
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn convert(
    source: &Store,
    target: impl AsRef<Path>,
    options: &ConvertOptions,
    mut warn: impl FnMut(&str),
) -> Result<()> {
    let (target, warn) = (target.as_ref(), &mut Warn::Callback(&mut warn));
    with_plan(source, target, options, warn, |plan, warn| plan.commit(warn))
        .map_err(|error| blame(error, target))
}

/// Opens `source` with `open`, which is [`ops::open`](super::open()) or
/// [`open_unmapped`](super::open_unmapped), and [converts](convert) it. Warnings are logged.
///
/// A diffusers pipeline goes to a folder [component](super::components) by component.
pub fn convert_path(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    opening: &OpenOptions,
    open: impl Fn(&Path, &OpenOptions) -> Result<Store>,
    options: &ConvertOptions,
) -> Result<()> {
    let open = |source: Source<'_>, opening: &OpenOptions| {
        open(source.path().expect("a local pipeline's components are local"), opening)
    };
    convert_source(source.as_ref(), target, opening, open, options)
}

/// Like [`convert_path`], for any [`Source`].
pub fn convert_source<'s>(
    source: impl Into<Source<'s>>,
    target: impl AsRef<Path>,
    opening: &OpenOptions,
    open: impl Fn(Source<'_>, &OpenOptions) -> Result<Store>,
    options: &ConvertOptions,
) -> Result<()> {
    let (source, target) = (source.into(), target.as_ref());
    let to_folder = names_folder(target) || (target.extension().is_none() && !target.exists());
    let components =
        if to_folder { pipeline::components_of(&source, opening)? } else { Vec::new() };
    let converted = if components.is_empty() {
        let opening = opening.clone().salvage(opening.salvage || options.save.trusts_source);
        // Offsets that span a dataset's parts have no checksum, but the files behind them do.
        let checks_files = opening.verify
            || (!options.save.trusts_source && source.path().is_some_and(is_dataset));
        let store = open(source, &opening.verify(checks_files))?;
        with_plan(&store, target, options, &mut Warn::Log, |plan, warn| plan.commit(warn))
    } else {
        pipeline::convert(&components, target, open, options)
    };
    converted.map_err(|error| blame(error, target))
}

/// Plans a conversion, warns of what it loses, and hands the plan to `then`.
pub(super) fn with_plan<T>(
    source: &Store,
    path: &Path,
    options: &ConvertOptions,
    warn: &mut Warn<'_>,
    then: impl FnOnce(WritePlan<'_, '_>, &mut Warn<'_>) -> Result<T>,
) -> Result<T> {
    let mut save = options.save.clone();
    if let Some(dtype) = save.float_dtype.filter(|dtype| dtype.kind() != DTypeKind::Float) {
        bail!(
            InvalidInput,
            "floats can be converted to a float dtype such as bf16, not to {dtype}"
        );
    }
    let target = Target::choose(path, Caller::Convert, Some(source), &save, warn)?;
    let kept = select(source, options).map_err(|error| error.in_file(source.path()))?;
    let old_names = || kept.iter().map(|&index| source.catalog().name(index));
    let names =
        options.renaming.apply(old_names()).map_err(|error| error.in_file(source.path()))?;
    let named =
        names.iter().zip(&kept).map(|(name, &at)| Ok((name.to_string(), source.tensor_at(at)?)));
    let mut tensors = Pending::all_given(named.collect::<Result<_>>()?);
    if !save.trusts_source {
        tensors.iter_mut().zip(&kept).for_each(|(tensor, &index)| tensor.read_from(source, index));
    }

    let (format, mut losses) = (target.format, Vec::new());
    save.metadata = carried_metadata(source, format, save.float_dtype, &mut losses);
    save.tree = carried_tree(source, format, kept.len(), &mut losses);
    if let Some(tree) = save.tree.as_mut().filter(|_| !options.renaming.is_empty()) {
        *tree = renamed(tree, old_names().zip(names.iter().map(|name| &**name)))?;
    }
    save.config.dtype = save.float_dtype;
    if source.is_derived() {
        save.config.removed_keys.extend(quantization::KEYS);
    }
    let plan = WritePlan::new(&save, target, tensors).map_err(|refusal| {
        let bare = SaveOptions { float_dtype: save.float_dtype, ..SaveOptions::new() };
        let bare = bare.adapted(format, Some(source));
        let alone = |&index: &usize| check_holds(source, index, format, &bare).err();
        summarize(kept.iter().filter_map(alone)).unwrap_or(refusal)
    })?;
    let tied = plan.tensors().filter(|tensor| !tensor.aliases.is_empty());
    let is_declared = LazyCell::new(|| declares_tie(&plan.target));
    let missed = tied.filter(|tensor| !(is_embedding_tie(tensor.names()) && *is_declared));
    if let Some(names) = few(missed.flat_map(|tensor| tensor.names().skip(1))) {
        losses.push(format!(
            "tied weights are stored once; unless they are duplicated, other readers miss {names}"
        ));
    }
    plan.check()?;
    losses.into_iter().for_each(|loss| warn.loss(loss));
    let entries = kept.iter().map(|&index| source.catalog().entry(index));
    let casts = entries.map(|it| (it.name, it.dtype, converted_dtype(it.dtype, save.float_dtype)));
    warn_of_casts(casts, source.names(), warn);
    then(plan, warn)
}

/// Whether the config that the new weights will be loaded with ties their embedding.
fn declares_tie(target: &Target<'_>) -> bool {
    let config = Config::read(&target.file.with_file_name(CONFIG)).or_else(|| {
        let source = target.source?.inventory();
        Config::read_in(&source.file_system, &source.location()?.with_file_name(CONFIG)).ok()?
    });
    config.is_some_and(|config| config.ties_embeddings())
}

/// The numbers of the entries that the patterns keep.
fn select(source: &Store, options: &ConvertOptions) -> Result<Vec<usize>> {
    let ConvertOptions { only, exclude, .. } = options;
    let members = || source.names().chain(source.unreadable().map(|(name, _)| name));
    let is_idle = |pattern: &&String| !members().any(|name| glob::matches(pattern, name));
    if let Some(pattern) = only.iter().chain(exclude).find(is_idle) {
        let advice = suggest(pattern, source.names());
        bail!(UnknownName, "no tensor's name matches {}; {advice}", Quoted(pattern));
    }

    let any = |patterns: &[String], name| patterns.iter().any(|p| glob::matches(p, name));
    let keeps = |name| (only.is_empty() || any(only, name)) && !any(exclude, name);
    let unreadable = source.unreadable().filter(|(name, _)| keeps(name));
    if let Some(error) = summarize(unreadable.map(|(_, why)| why)) {
        return Err(error);
    }
    let kept = source.names().enumerate().filter(|(_, name)| keeps(name));
    let kept: Vec<usize> = kept.map(|(index, _)| index).collect();
    if kept.is_empty() && options.has_patterns() {
        bail!(InvalidInput, "the patterns leave no tensor");
    }
    Ok(kept)
}

/// One error for all the tensors that stand in the way: the first's, with the others' names.
fn summarize(mut errors: impl Iterator<Item = Error>) -> Option<Error> {
    let first = errors.next()?;
    let others: Vec<Error> = errors.collect();
    let message = match few(others.iter().filter_map(Error::tensor_name)) {
        None => format!("{}; exclude it to convert the rest", first.message()),
        Some(names) => format!("{}; {names} cannot be converted either", first.message()),
    };
    let error = Error::new(first.kind(), message).in_file(first.path());
    Some(error.in_tensor(first.tensor_name().unwrap_or_default()))
}

fn carried_metadata(
    source: &Store,
    format: Format,
    float_dtype: Option<DType>,
    warnings: &mut Vec<String>,
) -> Metadata {
    let (kept, dropped): (Vec<_>, Vec<_>) = (source.metadata().iter())
        .partition(|(key, _)| format.holds_metadata() && !key.starts_with(extras::PREFIX));
    if let Some(keys) = few(dropped.iter().map(|(key, _)| *key)) {
        warnings.push(format!("metadata is dropped, since {format} cannot hold it: {keys}"));
    }
    let mut metadata: Metadata =
        kept.into_iter().map(|(key, value)| (key, value.clone())).collect();
    if let Some(dtype) = float_dtype {
        llama::set_file_type(&mut metadata, dtype);
    }
    metadata
}

fn carried_tree(
    source: &Store,
    format: Format,
    kept: usize,
    warnings: &mut Vec<String>,
) -> Option<String> {
    let tree = source.catalog().tree.as_ref()?;
    let reason = match format {
        Format::Safetensors if kept == source.len() => return Some(tree.clone()),
        Format::Safetensors => "some of its tensors are left out".to_owned(),
        _ => format!("{format} cannot hold them"),
    };
    warnings.push(format!("the saved tree's shape and plain values are dropped, since {reason}"));
    None
}

/// Fails if a file of `format` could not hold even this one entry.
fn check_holds(source: &Store, index: usize, format: Format, alone: &SaveOptions) -> Result<()> {
    let mut tensor = Pending::stored(source, index);
    tensor.convert(alone.float_dtype).map_err(|error| source.inventory().blame(index, error))?;
    let planned = FilePlan::new(alone, format, vec![tensor]);
    planned.map(drop).map_err(|error| error.in_tensor(source.catalog().name(index)))
}
