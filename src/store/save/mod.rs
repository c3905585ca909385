//! Writing new files. None appears under its name until it is whole and on the disk.

mod checks;
pub(crate) mod commit;
mod draft;
mod file_writer;
pub(crate) mod folder;
mod gguf;
pub(crate) mod lossy;
pub(crate) mod pending;
pub(crate) mod plan;
mod shard_writer;
mod snapshot;
mod stream;
pub(crate) mod target;
pub(crate) mod warn;
mod writer;

use std::borrow::Borrow;
use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

pub use draft::Draft;
pub use snapshot::Snapshot;
pub use stream::save_to;
pub use writer::Writer;

use self::pending::Pending;
use self::plan::WritePlan;
use self::target::{Caller, Target, blame};
use self::warn::Warn;
use super::{Progress, converted_dtype};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail, error};
use crate::format::safetensors::extras;
use crate::format::{Contents, Format, Metadata, Plan, TensorSpec};
use crate::limits::{Limits, within};
use crate::model::config::ConfigChanges;
use crate::storage::{Locking, MapPermit};
use crate::tensor::TensorRef;

/// Saves named tensors in the format that the extension names: `.npy`, `.npz`, `.gguf`, or
/// otherwise safetensors, with checksums. An extension such as `.onnx`, which names none of these,
/// gets a warning through the `log` crate. [`SaveOptions`] offers more.
///
/// The file is written beside `path`, synced, and renamed over it, so a crash or an error leaves
/// the old file whole, and its readers keep the old bytes. This blocks until the new one is durable.
/// It fails if the old one is open for update.
///
/// **Ties.** Tensors over the very same bytes, such as clones of one, are tied: safetensors stores them
/// once, so a write to one through [`StoreMut`](crate::StoreMut) changes them all, and other readers
/// see only one name. [`SaveOptions::duplicate_tied`] stores each.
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
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    pub(crate) format: Option<Format>,
    pub(crate) metadata: Metadata,
    pub(crate) omits_checksums: bool,
    pub(crate) float_dtype: Option<DType>,
    pub(crate) max_shard_size: Option<u64>,
    pub(crate) duplicate_tied: bool,
    pub(crate) progress: Progress,
    pub(crate) locking: Locking,
    /// The shape of the tree that the tensors came from.
    pub(crate) tree: Option<String>,
    /// Whether that is a flat map, of which the shape gives only the order.
    pub(crate) tree_is_flat: bool,
    /// Whether checksums were asked for by name, and so are never given up.
    pub(crate) needs_checksums: bool,
    /// Whether tensors that come from a store go unchecked against their checksums.
    pub(crate) trusts_source: bool,
    /// Whether the tensors of the source are within llama.cpp's limits, if it is a GGUF file.
    pub(crate) source_fits_llama_cpp: Option<bool>,
    /// Whether a store may be replaced although it has unread bytes.
    pub(crate) drops_unread: bool,
    pub(crate) no_clobber: bool,
    /// Whether side files are neither copied nor changed.
    pub(crate) weights_only: bool,
    /// What the write makes untrue in the model's `config.json`.
    pub(crate) config: ConfigChanges,
    /// Whether safetensors' metadata must name a format even if we have no other extras to add.
    pub(crate) names_format: bool,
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
        Self { omits_checksums: !checksums, ..self }
    }

    /// Converts floating-point and quantized tensors as they are saved, and leaves others alone.
    ///
    /// In a GGUF file with `general.architecture`, norms, biases and the other small tensors that
    /// llama.cpp needs as `f32` get that in place of a 16-bit dtype. `general.file_type` is updated.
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
    /// safetensors holds them once, under the name given first, or that of a token embedding; this
    /// crate reads them back under every name, but other readers see only that one.
    pub fn duplicate_tied(self, duplicate_tied: bool) -> Self {
        Self { duplicate_tied, ..self }
    }

    /// Fails with [`AlreadyExists`](std::io::ErrorKind::AlreadyExists) rather than replace a file,
    /// or the shards that stand for it. A [`Writer`] or a [`Draft`] looks only when it is created.
    pub fn no_clobber(self, no_clobber: bool) -> Self {
        Self { no_clobber, ..self }
    }

    /// Blocks at the commit until the old file is no longer open for update, where by default that
    /// is an error. [`progress`](Self::progress) can cancel the wait.
    pub fn wait_for_lock(self, wait: bool) -> Self {
        Self { locking: if wait { Locking::Wait(Duration::MAX) } else { Locking::Try }, ..self }
    }

    /// Like [`wait_for_lock`](Self::wait_for_lock), but fails with
    /// [`Locked`](crate::ErrorKind::Locked) once a wait has lasted for `timeout`.
    pub fn lock_timeout(self, timeout: Duration) -> Self {
        Self { locking: Locking::Wait(timeout), ..self }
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
        let (path, tensors) = (path.as_ref(), self.pending(tensors));
        Target::choose(path, Caller::Save, None, self, &mut Warn::Log)
            .and_then(|target| WritePlan::new(self, target, tensors)?.commit(&mut Warn::Log))
            .map_err(|error| blame(error, path))
    }

    /// Like [`Writer::create`].
    pub fn writer(
        &self,
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Writer> {
        Writer::new(self, path.as_ref(), specs.into_iter().collect())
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
        Draft::new(
            self,
            path.as_ref(),
            specs.into_iter().collect(),
            Some(unsafe { MapPermit::new() }),
        )
    }

    /// Like [`Draft::create_unmapped`].
    pub fn draft_unmapped(
        &self,
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Draft> {
        Draft::new(self, path.as_ref(), specs.into_iter().collect(), None)
    }

    /// Finds the ties among `tensors`, and warns of what their conversion will lose.
    fn pending<'t>(
        &self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<TensorRef<'t>>)>,
    ) -> Vec<Pending<'t>> {
        let owned = tensors.into_iter().map(|(name, t)| (name.as_ref().into(), t.borrow().clone()));
        let tensors = Pending::all_given(owned.collect());
        let specs = tensors.iter().map(|tensor| (tensor.spec.name(), tensor.spec.dtype));
        let casts =
            specs.clone().map(|(name, from)| (name, from, converted_dtype(from, self.float_dtype)));
        lossy::warn_of_casts(casts, specs.map(|(name, _)| name), &mut Warn::Log);
        tensors
    }

    /// Lays out one file. It refuses whatever our own default limits would refuse to read.
    pub(crate) fn plan(
        &self,
        format: Format,
        specs: &[TensorSpec],
        aliases: &[(String, usize)],
    ) -> Result<Plan> {
        check_specs(specs, aliases.len())?;
        if format == Format::Gguf {
            self.check_llama_limits(specs)?;
        }
        let (metadata, checksums) = (&self.metadata_for(format)?, !self.omits_checksums);
        format.plan(&Contents { tensors: specs, aliases, metadata, checksums })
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
        let lacks_format = !metadata.is_empty() && metadata.get(extras::FORMAT.0).is_none();
        if self.names_format && lacks_format && format == Format::Safetensors {
            metadata.insert(extras::FORMAT_IS_OURS, "");
        }
        metadata.extend(self.tree.as_deref().map(|tree| (extras::TREE, tree)));
        Ok(metadata)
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

fn total_len(specs: &[TensorSpec]) -> Result<u64> {
    specs.iter().try_fold(0, |total: u64, spec| {
        let total = total.checked_add(spec.byte_len()?).filter(|&total| total < 1 << 62);
        total.ok_or_else(|| error!(Unsupported, "the tensors are too large for any file"))
    })
}
