//! Adding rows to a dataset, and committing them.

use std::fmt;
use std::path::{Path, PathBuf};

use super::batch::{Checked, Rows, check_batch};
use super::column_writer::ColumnWriter;
use super::folder::AppendLock;
use super::manifest::Manifest;
use super::{Schema, folder, recovery};
use crate::error::{Error, Result, error};
use crate::limits::Limits;
use crate::storage::addressable;

/// The one writer of a dataset, or of one of its parts.
///
/// Rows exist for readers once they are [committed](Self::commit). Dropping the appender, or a
/// crash, discards those that are not. It does nothing in a forked child.
///
/// ```
/// use tensorfile::dataset::{Appender, Column, Rows, Schema};
/// use tensorfile::{DType, TensorRef};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("reviews");
/// let schema = Schema::new([Column::text("review"), Column::fixed("stars", DType::U8, &[])])?;
/// let mut appender = Appender::create(&path, &schema)?;
/// appender.append([
///     ("review", Rows::Text(vec!["dull", "superb"])),
///     ("stars", TensorRef::from_slice(&[2u8, 5], &[2])?.into()),
/// ])?;
/// appender.commit_with_state("page 1")?;
/// drop(appender);
///
/// let appender = Appender::open(&path)?;
/// assert_eq!((appender.committed(), appender.state()), (2, Some("page 1")));
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub struct Appender {
    folder: PathBuf,
    /// As last committed.
    manifest: Manifest,
    /// One for each of the manifest's files.
    writers: Vec<ColumnWriter>,
    rows: usize,
    /// Set while what is on disk is in doubt, and left set if the doubt is never lifted.
    is_broken: bool,
    lock: AppendLock,
}

/// # Opening
///
/// These block until the folder is on disk, and fail with [`Locked`](crate::ErrorKind::Locked) if
/// it has another appender. Opening first clears away what an interrupted appender left.
impl Appender {
    /// Creates an empty dataset, and any folders above it. Fails if `path` is a dataset already,
    /// or has a file that a column would need.
    pub fn create(path: impl AsRef<Path>, schema: &Schema) -> Result<Self> {
        let folder = folder::absolute(path.as_ref())?;
        folder::create(&folder, &Manifest::new(schema, false)?)?;
        Self::open(folder)
    }

    /// Opens a dataset to add more rows.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let folder = folder::absolute(folder::root(path.as_ref()))?;
        let read_manifest =
            || Ok::<_, Error>(folder::read_manifest(&folder, &Limits::default())?.0);
        if read_manifest()?.has_parts {
            let error = error!(InvalidInput, "the dataset is made of parts; name one to append to");
            return Err(error.in_file(&*folder));
        }
        let lock = AppendLock::take(&folder)?;
        let manifest = read_manifest()?;
        for recovery::Leftover { path, kind } in recovery::recover(&folder, &manifest)? {
            log::info!(target: "tensorfile", "recovered {path:?}, which had {kind}");
        }
        let writers = manifest.files.iter().map(|file| ColumnWriter::open(&folder, file));
        let writers = writers.collect::<Result<_>>()?;
        Ok(Self { folder, rows: manifest.rows, manifest, writers, is_broken: false, lock })
    }

    /// Opens a dataset, which must have this schema, or creates it if it is not there. A job that may
    /// be run again starts with this, and skips the work that [`state`](Self::state) or
    /// [`committed`](Self::committed) shows done.
    pub fn resume(path: impl AsRef<Path>, schema: &Schema) -> Result<Self> {
        let folder = folder::absolute(folder::root(path.as_ref()))?;
        create_if_absent(&folder, &Manifest::new(schema, false)?)?;
        let appender = Self::open(&folder)?;
        schema.expect_same(appender.schema()).map_err(|error| error.in_file(&*folder))?;
        Ok(appender)
    }

    /// Creates a new part of the dataset at `path`, and that dataset too if no other writer has.
    ///
    /// A part's name has ASCII letters, digits, `-` and `_`. Readers join the parts in the order of
    /// their names, in which numbers go by value.
    pub fn create_part(path: impl AsRef<Path>, part: &str, schema: &Schema) -> Result<Self> {
        Self::create(prepare_root(path.as_ref(), part, schema)?, schema)
    }

    /// Opens a part to add more rows.
    pub fn open_part(path: impl AsRef<Path>, part: &str) -> Result<Self> {
        Self::open(folder::part_folder(folder::root(path.as_ref()), part)?)
    }

    /// Like [`resume`](Self::resume), for a part.
    pub fn resume_part(path: impl AsRef<Path>, part: &str, schema: &Schema) -> Result<Self> {
        Self::resume(prepare_root(path.as_ref(), part, schema)?, schema)
    }
}

impl Appender {
    /// The columns that each batch must give.
    pub fn schema(&self) -> &Schema {
        &self.manifest.schema
    }

    /// The number of rows, committed or not.
    pub fn len(&self) -> usize {
        self.rows
    }

    /// Whether there are no rows, committed or not.
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// The number of committed rows.
    pub fn committed(&self) -> usize {
        self.manifest.rows
    }

    /// The state that was last committed, if any was.
    pub fn state(&self) -> Option<&str> {
        self.manifest.state.as_deref()
    }

    /// Adds a batch, which gives the same number of rows for every column. Copies it, and may write.
    ///
    /// After any error, a full disk included, none of the batch has been added, and the appender
    /// can go on.
    pub fn append<'a>(
        &mut self,
        batch: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Rows<'a>>)>,
    ) -> Result<()> {
        self.check_usable()?;
        let batch = check_batch(self.schema(), batch)?;
        let marks: Vec<_> = self.writers.iter().map(ColumnWriter::mark).collect();
        if let Err(error) = self.write(&batch) {
            self.writers.iter_mut().zip(marks).for_each(|(writer, mark)| writer.go_back(mark));
            return Err(error);
        }
        self.rows += batch[0].rows;
        Ok(())
    }

    /// Makes the appended rows durable and visible, all at once, and keeps the earlier state.
    /// Blocks on the disk, for a time that does not depend on the rows committed before.
    ///
    /// If a sync fails, or any step after the first sync, the commit may or may not stand, and the
    /// appender refuses further work. Open it again to learn which.
    pub fn commit(&mut self) -> Result<()> {
        self.commit_as(self.manifest.state.clone())
    }

    /// Like [`commit`](Self::commit), and in the same step records `state`: any text that will tell
    /// a later writer where to resume. Every reader loads it, so keep it small.
    pub fn commit_with_state(&mut self, state: &str) -> Result<()> {
        self.commit_as(Some(state.to_owned()))
    }

    fn write(&mut self, batch: &[Checked<'_>]) -> Result<()> {
        let mut items_before = 0;
        for (writer, file) in self.writers.iter_mut().zip(&self.manifest.files) {
            let Checked { pieces, lengths, .. } = &batch[file.column];
            let written = if file.is_offsets {
                let mut end = items_before;
                lengths.iter().try_for_each(|&length| {
                    end += length as u64;
                    writer.push(&end.to_le_bytes())
                })
            } else {
                items_before = writer.data_len() / file.item.bytes() as u64;
                let mut push = |bytes: &[u8]| writer.push(bytes);
                pieces.iter().try_for_each(|piece| piece.for_each_chunk(piece.dtype(), &mut push))
            };
            written.map_err(|error| error.in_tensor(self.manifest.column_name(file)))?;
        }
        Ok(())
    }

    fn commit_as(&mut self, state: Option<String>) -> Result<()> {
        self.check_usable()?;
        if self.rows == self.manifest.rows && state == self.manifest.state {
            return Ok(());
        }
        let mut next = Manifest { rows: self.rows, state, ..self.manifest.clone() };
        for (writer, file) in self.writers.iter_mut().zip(&mut next.files) {
            writer.flush()?;
            file.items = addressable(writer.data_len() / file.item.bytes() as u64)?;
            file.crc32 = writer.crc32();
            file.item.layout(file.items)?;
        }
        let draft = folder::draft_manifest(&self.folder, &next)?;

        self.is_broken = true;
        self.writers.iter().try_for_each(|writer| writer.file.sync())?;
        // Had the folder been replaced, this manifest would describe another dataset's files.
        let is_still_ours = || folder::expect_id(&self.folder, next.id, &Limits::default());
        self.lock.commit(draft, is_still_ours)?;
        self.manifest = next;
        for (writer, file) in self.writers.iter().zip(&self.manifest.files) {
            let written = file.header().and_then(|header| writer.file.write_at(0, &header));
            written.map_err(Error::after_commit)?;
        }
        self.is_broken = false;
        Ok(())
    }

    fn check_usable(&self) -> Result<()> {
        if self.is_broken {
            let error = error!(
                Io,
                "an earlier commit failed, so what is on disk is unknown; open the appender anew"
            );
            return Err(error.in_file(&*self.folder));
        }
        self.writers[0].file.check_usable().and_then(|()| self.lock.check())
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        // After a failed commit, the manifest on disk may count more rows than ours does.
        if self.check_usable().is_ok() {
            for (writer, file) in self.writers.iter().zip(&self.manifest.files) {
                let _left_for_the_next_appender = writer.discard(file);
            }
        }
    }
}

impl fmt::Debug for Appender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Appender")
            .field("path", &self.folder)
            .field("len", &self.rows)
            .field("committed", &self.committed())
            .finish_non_exhaustive()
    }
}

/// Sees that `path` is a dataset of parts with this schema, and gives the folder for `part`.
fn prepare_root(path: &Path, part: &str, schema: &Schema) -> Result<PathBuf> {
    let root = folder::absolute(path)?;
    let part = folder::part_folder(&root, part)?;
    create_if_absent(&root, &Manifest::new(schema, true)?)?;
    let (manifest, _) = folder::read_manifest(&root, &Limits::default())?;
    let checked = match manifest.has_parts {
        true => manifest.schema.expect_same(schema),
        false => Err(error!(InvalidInput, "the dataset has rows of its own, so it takes no parts")),
    };
    checked.map_err(|error| error.in_file(&*root))?;
    Ok(part)
}

fn create_if_absent(folder: &Path, manifest: &Manifest) -> Result<()> {
    match folder::create(folder, manifest) {
        Err(error) if folder::already_exists(&error) && folder::has_manifest(folder) => Ok(()),
        outcome => outcome,
    }
}
