//! Writing new files. None appears under its name until it is whole and on the disk.

pub(crate) mod commit;
mod draft;
pub(crate) mod shards;
mod writer;

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

pub use draft::Draft;
pub use writer::Writer;

use super::{Inventory, Meter, Progress, converted_dtype};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Quoted, Result, bail, error};
use crate::format::safetensors::extras;
use crate::format::{Contents, Format, Metadata, Plan, TensorSpec};
use crate::limits::{Limits, within};
use crate::storage::{MapPermit, Staged};
use crate::tensor::TensorRef;

/// Extensions that promise a format which we read but do not write.
const READ_ONLY_EXTENSIONS: &[&str] = &[
    "pt", "pth", "ckpt", "bin", "idx", "gz", "fvecs", "ivecs", "bvecs", "fbin", "f16bin", "ibin",
    "u8bin", "i8bin",
];

/// Saves named tensors in the format that the extension names: `.npy`, `.npz`, `.gguf`, or
/// otherwise safetensors, with checksums. [`SaveOptions`] offers more.
///
/// The file is written beside `path`, synced, and renamed over it, so a crash or an error leaves
/// the old file whole, and its readers keep the old bytes. This blocks until the new one is durable.
/// It fails if the old one is open for update.
///
/// ```
/// use tensorfile::{Store, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// tensorfile::save(&path, [("bias", Tensor::from_vec(vec![0f32; 6], &[2, 3])?)])?;
/// assert_eq!(Store::open_unmapped(&path)?.tensor("bias")?.shape(), [2, 3]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn save<'t>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<TensorRef<'t>>)>,
) -> Result<()> {
    SaveOptions::new().save(path, tensors)
}

/// Writes files with other than the usual settings.
#[derive(Clone, Debug)]
#[must_use]
pub struct SaveOptions {
    pub(crate) format: Option<Format>,
    pub(crate) metadata: Metadata,
    pub(crate) checksums: bool,
    pub(crate) float_dtype: Option<DType>,
    pub(crate) max_shard_size: Option<u64>,
    pub(crate) duplicate_tied: bool,
    pub(crate) progress: Progress,
    /// The shape of the tree that the tensors came from.
    pub(crate) tree: Option<String>,
    /// The store that the tensors are all from, which may be the one that they replace.
    pub(crate) source: Option<Arc<Inventory>>,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self {
            format: None,
            metadata: Metadata::new(),
            checksums: true,
            float_dtype: None,
            max_shard_size: None,
            duplicate_tied: false,
            progress: Progress::default(),
            tree: None,
            source: None,
        }
    }
}

impl SaveOptions {
    /// The settings that [`save`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes this format, whatever the extension.
    pub fn format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// Stores these keys and values too. safetensors holds only text, so other values become their
    /// JSON. For a format that [holds none](Format::holds_metadata), it is an error to give any.
    pub fn metadata(self, metadata: Metadata) -> Self {
        Self { metadata, ..self }
    }

    /// Whether a safetensors file records each tensor's CRC-32, as it does by default.
    pub fn checksums(self, checksums: bool) -> Self {
        Self { checksums, ..self }
    }

    /// Converts floating-point and quantized tensors as they are saved, and leaves others alone.
    pub fn float_dtype(self, dtype: DType) -> Self {
        Self { float_dtype: Some(dtype), ..self }
    }

    /// Saves safetensors in shards of at most this many bytes of tensors, unless all fit in one or
    /// one alone is larger. `model.safetensors` is then replaced by `model.safetensors.index.json`
    /// and its shards. The path may also be that index, or a folder.
    pub fn max_shard_size(self, bytes: u64) -> Self {
        Self { max_shard_size: Some(bytes), ..self }
    }

    /// Writes tied tensors, those that are the very same bytes, once for each name. By default
    /// safetensors holds them once, under the name given first; this crate reads them back under
    /// every name, but other readers see only that one.
    pub fn duplicate_tied(self, duplicate_tied: bool) -> Self {
        Self { duplicate_tied, ..self }
    }

    /// Reports the bytes written.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    /// Like [`save`]. The tensors are streamed, so they need not fit in memory, and whatever the
    /// format cannot hold is refused before anything is written.
    pub fn save<'t>(
        &self,
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<TensorRef<'t>>)>,
    ) -> Result<()> {
        let owned =
            tensors.into_iter().map(|(name, t)| (name.as_ref().to_owned(), t.borrow().clone()));
        self.save_all(path.as_ref(), owned.collect()).map_err(|error| error.in_file(path.as_ref()))
    }

    /// Like [`Writer::create`].
    pub fn writer(
        &self,
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Writer> {
        let (path, specs) = (path.as_ref(), specs.into_iter().collect::<Vec<_>>());
        let created = self.format_for(path).and_then(|format| {
            if self.max_shard_size.is_some() {
                bail!(Unsupported, "a writer makes one file; only `save` makes shards");
            }
            let plan = self.plan(format, &specs, &[])?;
            let meter = self.progress.start(total_len(&specs)?);
            Writer::new(path, format, specs, plan, meter.into())
        });
        created.map_err(|error| error.in_file(path))
    }

    /// Like [`Draft::create`].
    ///
    /// # Safety
    ///
    /// As for [`Draft::create`].
    #[allow(unsafe_code)]
    pub unsafe fn draft(
        &self,
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Draft> {
        // SAFETY: the contract is the same.
        Draft::new(self.writer(path, specs)?, Some(unsafe { MapPermit::new() }))
    }

    /// Like [`Draft::create_unmapped`].
    pub fn draft_unmapped(
        &self,
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Draft> {
        Draft::new(self.writer(path, specs)?, None)
    }

    fn save_all(&self, path: &Path, tensors: Vec<(String, TensorRef<'_>)>) -> Result<()> {
        let format = self.format_for(path)?;
        let batch = self.batch(format, tensors)?;
        let meter = self.progress.start(total_len(&batch.specs)?).into();
        if let Some(index) = shards::index_to_write(self, path, format, &batch)? {
            return shards::save(self, &index, batch, &meter);
        }
        let path =
            if self.max_shard_size.is_some() { shards::model_path(path)? } else { path.to_owned() };
        let plan = self.plan(format, &batch.specs, &batch.aliases)?;
        batch.write(&path, format, plan, &meter)?.commit_if(|| self.check_source(&path))
    }

    /// Run under the folder's lock, just before the model at `path` is replaced.
    fn check_source(&self, path: &Path) -> Result<()> {
        self.source.iter().try_for_each(|source| source.check_replaceable(path))
    }

    pub(crate) fn format_for(&self, path: &Path) -> Result<Format> {
        let extension = path.extension().unwrap_or_default();
        match self.format.or_else(|| Format::for_path(path)) {
            Some(format) => Ok(format),
            None if READ_ONLY_EXTENSIONS
                .iter()
                .any(|known| extension.eq_ignore_ascii_case(known)) =>
            {
                bail!(
                    Unsupported,
                    "{extension:?} files can be read but not written; use .safetensors, .npy, .npz or .gguf"
                )
            }
            None => Ok(Format::Safetensors),
        }
    }

    fn batch<'t>(
        &self,
        format: Format,
        tensors: Vec<(String, TensorRef<'t>)>,
    ) -> Result<Batch<'t>> {
        refuse_repeats(tensors.iter().map(|(name, _)| &**name))?;
        let finds_ties = format == Format::Safetensors && !self.duplicate_tied;
        let (mut batch, mut firsts) = (Batch::default(), HashMap::new());
        for (name, tensor) in tensors {
            let next = batch.specs.len();
            let key = finds_ties.then(|| tensor.tie_key()).flatten();
            match key.map_or(next, |key| *firsts.entry(key).or_insert(next)) {
                first if first == next => {
                    let dtype = converted_dtype(tensor.dtype(), self.float_dtype);
                    tensor.conversion(dtype, ByteOrder::Little).map_err(|e| e.in_tensor(&name))?;
                    batch.specs.push(TensorSpec { dtype, ..tensor.spec(name) });
                    batch.tensors.push(tensor);
                }
                first => batch.aliases.push((name, first)),
            }
        }
        Ok(batch)
    }

    /// Lays out one file. It refuses whatever our own default limits would refuse to read.
    pub(crate) fn plan(
        &self,
        format: Format,
        specs: &[TensorSpec],
        aliases: &[(String, usize)],
    ) -> Result<Plan> {
        check_specs(specs, aliases.len())?;
        let metadata = &self.metadata_for(format)?;
        format.plan(&Contents { tensors: specs, aliases, metadata, checksums: self.checksums })
    }

    /// The metadata with the tree's shape added, if `format` can hold them.
    pub(crate) fn metadata_for(&self, format: Format) -> Result<Metadata> {
        if let Some((key, _)) =
            self.metadata.iter().find(|(key, _)| key.starts_with(extras::PREFIX))
        {
            bail!(
                InvalidInput,
                "the metadata key {} is reserved, as are all under {:?}",
                Quoted(key),
                extras::PREFIX
            );
        }
        if !self.metadata.is_empty() && !format.holds_metadata() {
            bail!(Unsupported, "{format} files cannot hold metadata; safetensors and gguf can");
        }
        if self.tree.is_some() && format != Format::Safetensors {
            bail!(Unsupported, "{format} files cannot hold the shape of a tree; safetensors can");
        }
        let mut metadata = self.metadata.clone();
        metadata.extend(self.tree.as_deref().map(|tree| (extras::TREE, tree)));
        Ok(metadata)
    }
}

/// The tensors bound for one file.
#[derive(Default)]
pub(crate) struct Batch<'t> {
    specs: Vec<TensorSpec>,
    tensors: Vec<TensorRef<'t>>,
    aliases: Vec<(String, usize)>,
}

impl Batch<'_> {
    fn write(self, path: &Path, format: Format, plan: Plan, meter: &Arc<Meter>) -> Result<Staged> {
        let mut tensors: Vec<_> = self.tensors.into_iter().enumerate().collect();
        tensors.sort_by_key(|&(index, _)| plan.offsets[index]);
        let mut writer = Writer::new(path, format, self.specs, plan, meter.clone())?;
        // Each is dropped once written, which frees whatever had to be inflated for it.
        tensors.into_iter().try_for_each(|(index, tensor)| writer.append(index, &tensor))?;
        writer.stage()
    }
}

pub(crate) fn check_specs(specs: &[TensorSpec], aliases: usize) -> Result<()> {
    let limits = Limits::default();
    refuse_repeats(specs.iter().map(TensorSpec::name))?;
    within!(limits.tensors, specs.len() + aliases, "tensors")?;
    for spec in specs {
        within!(limits.rank, spec.shape.len(), "axes")
            .map_err(|error| error.in_tensor(&spec.name))?;
    }
    total_len(specs).map(drop)
}

fn refuse_repeats<'n>(mut names: impl Iterator<Item = &'n str>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => bail!(InvalidInput, "the name {} is given twice", Quoted(name)),
        None => Ok(()),
    }
}

pub(crate) fn total_len(specs: &[TensorSpec]) -> Result<u64> {
    specs.iter().try_fold(0, |total: u64, spec| {
        let total = total.checked_add(spec.byte_len()?).filter(|&total| total < 1 << 62);
        total.ok_or_else(|| error!(Unsupported, "the tensors are too large for any file"))
    })
}
