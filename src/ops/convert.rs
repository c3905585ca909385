//! Writing a store's tensors to another format, dtype or set of shards.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use super::glob;
use super::scan::{map_on_threads, total};
use super::verify::Group;
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Error, Quoted, Result, bail, error, suggest};
use crate::format::safetensors::extras;
use crate::format::{Format, Metadata, TensorSpec};
use crate::store::save::total_len;
use crate::store::{Meter, Progress, SaveOptions, Store, converted_dtype};
use crate::tensor::Tensor;

/// The choices of a [`convert`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConvertOptions {
    only: Vec<String>,
    exclude: Vec<String>,
    trust_source: bool,
    save: SaveOptions,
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
        Self { trust_source: !verify, ..self }
    }

    /// Reports the bytes checked and written.
    pub fn progress(self, progress: Progress) -> Self {
        Self { save: self.save.progress(progress), ..self }
    }
}

/// Saves the tensors and the metadata of `source` in the format that the extension of `target`
/// names. A folder takes a safetensors model. The target appears whole or not at all, as with
/// [`save`](crate::save), and may be the source's own file, unless another writer has changed
/// that since it was opened.
///
/// Before anything is written, a tensor that is unreadable or that the format cannot hold is an
/// error, and `warn` is told of whatever else will be lost.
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
    let (target, mut save) = (target.as_ref(), options.save.clone());
    let format = choose_format(target, &mut save).map_err(|error| error.in_file(target))?;
    let kept = select(source, options).map_err(|error| error.in_file(source.path()))?;
    let tensors =
        kept.iter().map(|&index| Ok((source.catalog().name(index), source.tensor_at(index)?)));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;

    let mut warnings = Vec::new();
    save.metadata = carried_metadata(source, format, save.float_dtype, &mut warnings);
    save.tree = carried_tree(source, format, kept.len(), &mut warnings);
    save.source = Some(source.inventory().clone());
    let specs = stored_specs(&tensors, format, &save, &mut warnings)?;
    check_holds(format, &specs, &save).map_err(|error| error.in_file(target))?;
    warnings.iter().for_each(|warning| warn(warning));

    let checked = if options.trust_source { Vec::new() } else { checksummed(source, kept) };
    let bytes = total(checked.iter().map(|group| group.bytes).chain([total_len(&specs)?]));
    let meter = save.progress.start(bytes);
    map_on_threads(
        &checked,
        |group| group.bytes,
        |group| source.verify_at(group.entries[0], &meter),
    )?;
    save.progress(continuing(meter)).save(target, tensors)
}

/// Counts another job's bytes on a meter that is already running.
fn continuing(meter: Meter) -> Progress {
    let counted = AtomicU64::new(0);
    Progress::new(move |done, _| {
        let more = done.saturating_sub(counted.fetch_max(done, Ordering::Relaxed));
        meter.advance(more).map_or(ControlFlow::Break(()), ControlFlow::Continue)
    })
}

fn choose_format(target: &Path, save: &mut SaveOptions) -> Result<Format> {
    if let Some(dtype) = save.float_dtype.filter(|dtype| dtype.kind() != DTypeKind::Float) {
        bail!(
            InvalidInput,
            "floats can be converted to a float dtype such as bf16, not to {dtype}"
        );
    }
    let ends_in_slash = target.to_string_lossy().ends_with(std::path::is_separator);
    let takes_shards = save.max_shard_size.is_some() && target.extension().is_none();
    let format = if target.is_dir() || ends_in_slash || takes_shards {
        save.max_shard_size.get_or_insert(u64::MAX);
        Format::Safetensors
    } else {
        Format::for_path(target).ok_or_else(|| {
            error!(
                Unsupported,
                "the extension names no format that can be written; use .safetensors, .npy, .npz \
                 or .gguf, or end a folder's name with a slash"
            )
        })?
    };
    if save.max_shard_size.is_some() && format != Format::Safetensors {
        bail!(Unsupported, "only safetensors can be saved in shards, not {format}");
    }
    Ok(*save.format.insert(format))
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
    if kept.is_empty() && only.len() + exclude.len() > 0 {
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

/// The first few names, and how many more there are. `None` if there are none.
fn few<'n>(mut names: impl Iterator<Item = &'n str>) -> Option<String> {
    let first: Vec<_> = names.by_ref().take(5).map(|name| Quoted(name).to_string()).collect();
    (!first.is_empty()).then(|| match names.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    })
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

    // llama.cpp's number for the type that most tensors have must not outlive that type.
    const FILE_TYPE: &str = "general.file_type";
    if let Some(dtype) = float_dtype.filter(|_| metadata.get(FILE_TYPE).is_some()) {
        match dtype {
            DType::F32 => metadata.insert(FILE_TYPE, 0u32),
            DType::F16 => metadata.insert(FILE_TYPE, 1u32),
            DType::BF16 => metadata.insert(FILE_TYPE, 32u32),
            _ => metadata.remove(FILE_TYPE),
        };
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

/// What the target will hold. Fails for tensors that cannot be given the dtype that was asked for.
fn stored_specs(
    tensors: &[(&str, Tensor)],
    format: Format,
    save: &SaveOptions,
    warnings: &mut Vec<String>,
) -> Result<Vec<TensorSpec>> {
    let stores_ties_once = format == Format::Safetensors && !save.duplicate_tied;
    let (mut specs, mut refusals) = (Vec::new(), Vec::new());
    let (mut seen, mut tied) = (HashSet::new(), Vec::new());
    for (name, tensor) in tensors {
        let dtype = converted_dtype(tensor.dtype(), save.float_dtype);
        refusals.extend(tensor.conversion(dtype, ByteOrder::Little).err());
        match stores_ties_once && tensor.tie_key().is_some_and(|key| !seen.insert(key)) {
            true => tied.push(*name),
            false => specs.push(TensorSpec { dtype, ..tensor.spec(*name) }),
        }
    }
    if let Some(names) = few(tied.into_iter()) {
        warnings.push(format!(
            "tied weights are stored once; unless they are duplicated, other readers miss {names}"
        ));
    }
    summarize(refusals.into_iter()).map_or(Ok(specs), Err)
}

/// Lays the file out and throws the layout away, to learn of every refusal before any long work.
fn check_holds(format: Format, specs: &[TensorSpec], save: &SaveOptions) -> Result<()> {
    let Err(refusal) = save.plan(format, specs, &[]) else { return Ok(()) };
    let alone = |spec: &TensorSpec| {
        let refusal = SaveOptions::new().plan(format, slice::from_ref(spec), &[]).err();
        refusal.map(|error| error.in_tensor(spec.name()))
    };
    match summarize(specs.iter().filter_map(alone)) {
        Some(error) => Err(error),
        // Shards may hold what one file cannot.
        None if save.max_shard_size.is_some() => Ok(()),
        None => Err(refusal),
    }
}

/// The checksums over the kept tensors, but for those of deflated members, which inflating checks.
fn checksummed(source: &Store, kept: Vec<usize>) -> Vec<Group> {
    let catalog = source.catalog();
    let needs_checking = |&index: &usize| {
        let deflated = catalog.entry(index).placement.and_then(|placement| placement.deflated);
        catalog.checksum(index).is_some() && deflated.is_none()
    };
    Group::all(catalog, kept.into_iter().filter(needs_checking))
}
