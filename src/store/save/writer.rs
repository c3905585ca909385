//! Streaming tensors into a new file, or into shards.

use std::fmt;
use std::path::{Path, PathBuf};

use super::file_writer::FileWriter;
use super::folder::FolderUpdate;
use super::shard_writer::ShardWriter;
use super::target::{Caller, Target, blame};
use super::warn::Warn;
use super::{SaveOptions, total_len};
use crate::error::{Error, Result};
use crate::format::{Format, TensorSpec};
use crate::store::shadow;
use crate::tensor::TensorRef;

/// Writes a file larger than memory: declare its tensors, then append to each in any order.
///
/// The file appears under its name at [`finish`](Self::finish), as with [`save`](crate::save).
/// Dropping the writer discards it.
///
/// With [`SaveOptions::max_shard_size`] it writes shards, which appear together. Each is created at
/// its first write, and is synced and closed at its last.
///
/// ```
/// use tensorfile::{DType, Store, TensorRef, TensorSpec, Writer};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("table.safetensors");
/// let mut writer = Writer::create(&path, [TensorSpec::new("table", DType::F16, &[1000, 8])])?;
/// for row in 0..1000 {
///     writer.write("table", &TensorRef::from_slice(&[row as f32; 8], &[8])?)?;
/// }
/// writer.finish()?;
///
/// let last = Store::open_unmapped(&path)?.tensor("table")?.select(0, 999)?;
/// assert_eq!(last.to_vec::<f32>()?, [999.0; 8]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub struct Writer {
    output: Output,
    /// Removes the folders that were made, after the output is dropped, unless that was committed.
    folder: Option<FolderUpdate>,
    path: PathBuf,
}

enum Output {
    File(Box<FileWriter>),
    Shards(Box<ShardWriter>),
}

impl Writer {
    /// Creates a temporary file beside `path` and reserves all of its space.
    pub fn create(
        path: impl AsRef<Path>,
        specs: impl IntoIterator<Item = TensorSpec>,
    ) -> Result<Self> {
        SaveOptions::new().writer(path, specs)
    }

    /// Appends the elements of `part`, in row-major order, to the tensor called `name`, converting
    /// them to its dtype. Blocks while it writes.
    ///
    /// A part that does not fit is refused whole. After any other failure the writer is useless.
    pub fn write(&mut self, name: &str, part: &TensorRef<'_>) -> Result<()> {
        let written = match &mut self.output {
            Output::File(file) => file.write(name, part).map(drop),
            Output::Shards(shards) => shards.write(name, part),
        };
        written.map_err(|error| error.in_file(&*self.path))
    }

    /// Checks that every tensor is complete, then syncs the file and renames it into place.
    ///
    /// If the target is [`Locked`](crate::ErrorKind::Locked), the new file is kept beside it as
    /// `NAME.*.unsaved`, or new shards under `NAME.*.unsaved.index.json`, and the error names that.
    /// See also [`SaveOptions::wait_for_lock`].
    pub fn finish(mut self) -> Result<()> {
        self.try_finish()
    }

    /// Like [`finish`](Self::finish), but can be called again if a tensor was incomplete, the
    /// target was locked, or a wait was cancelled.
    pub fn try_finish(&mut self) -> Result<()> {
        let outcome = match &mut self.output {
            Output::File(file) => file.try_finish(),
            Output::Shards(shards) => shards.try_finish(),
        };
        let outcome = outcome.map_err(|error| error.in_file(&*self.path));
        match self.folder.take_if(|_| outcome.as_ref().err().is_none_or(Error::is_committed)) {
            Some(folder) => folder.finish(outcome),
            None => outcome,
        }
    }

    /// Like dropping the writer, but also deletes what was kept because of a lock.
    pub fn discard(self) {
        match self.output {
            Output::File(file) => file.out.discard(),
            Output::Shards(shards) => shards.discard(),
        }
    }

    pub(super) fn new(options: &SaveOptions, path: &Path, specs: Vec<TensorSpec>) -> Result<Self> {
        let Some(most) = options.max_shard_size else {
            let output = Output::File(options.file_writer(path, specs)?.into());
            return Ok(Self { output, folder: None, path: path.to_owned() });
        };
        let create = |target: Target<'static>| {
            target.check()?;
            let folder = Some(target.update_folder(options, &mut Warn::Log)?);
            let output = match total_len(&specs)? > most || target.is_index || target.index.exists()
            {
                true => Output::Shards(ShardWriter::new(options, target, specs, most)?.into()),
                false => Output::File(options.begin_file(&target.file, &target, specs)?.into()),
            };
            Ok(Self { output, folder, path: path.to_owned() })
        };
        let target = Target::choose(path, Caller::Save, None, options, &mut Warn::Log);
        target.and_then(create).map_err(|error| blame(error, path))
    }
}

impl SaveOptions {
    /// Begins the one file at `path`.
    pub(super) fn file_writer(&self, path: &Path, specs: Vec<TensorSpec>) -> Result<FileWriter> {
        let create = |target: Target<'_>| {
            target.check()?;
            self.begin_file(path, &target, specs)
        };
        let target = Target::choose(path, Caller::Save, None, self, &mut Warn::Log);
        target.and_then(create).map_err(|error| error.in_file(path))
    }

    fn begin_file(
        &self,
        path: &Path,
        target: &Target<'_>,
        specs: Vec<TensorSpec>,
    ) -> Result<FileWriter> {
        let (plan, total) = (self.plan(target.format, &specs, &[])?, total_len(&specs)?);
        if target.format == Format::Safetensors && !target.is_index && target.index.exists() {
            Warn::Log.replace(shadow::describe(&target.file, &target.index));
        }
        let meter = self.progress.start(total).into();
        FileWriter::new(path, target.format, specs, plan, meter, self.locking)
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("path", &self.path).finish_non_exhaustive()
    }
}
