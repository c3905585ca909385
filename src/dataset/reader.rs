//! The reader, and the ways to make one.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::remote::{Need, runs_of};
use super::source::{RowSource, SourceKind};
use super::table::{Selection, Table, Windows};
use super::{Batch, Blocks, Order, Reference, Row, Schema};
use crate::dtype::{DType, Element};
use crate::error::{Error, Result, bail};
use crate::format::Format;
use crate::storage::{MapPermit, zeroed_vec};
use crate::store::{OpenOptions, Source, Store};

/// Rows to read: from a dataset's folder, from any store whose tensors share their first axis,
/// from Megatron's files, from Arrow files, or from several of these joined end to end.
///
/// It has the rows that were committed when it was opened or last refreshed. It is `Send + Sync`,
/// and cheap to clone.
///
/// ```
/// use tensorfile::dataset::Dataset;
/// use tensorfile::Tensor;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("points.npz");
/// let points = Tensor::from_vec(vec![0i16, 1, 10, 11, 20, 21], &[3, 2])?;
/// tensorfile::save(&path, [("point", points), ("label", Tensor::from_vec(vec![7u8, 8, 9], &[3])?)])?;
///
/// // SAFETY: no other program changes this file.
/// let dataset = unsafe { Dataset::open(&path)? };
/// let mut out = [0f32; 4];
/// dataset.gather_into("point", &[2, 0], &mut out)?;
/// assert_eq!(out, [20.0, 21.0, 0.0, 1.0]);
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone)]
pub struct Dataset {
    pub(super) table: Arc<Table>,
    /// Never empty.
    pub(super) sources: Arc<[RowSource]>,
    selection: Arc<Selection>,
}

/// One run of a dataset's rows: a part, or all of a plain folder or a store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part<'a> {
    /// The name that its writer gave it, if it is a part.
    pub name: Option<&'a str>,
    /// The numbers of its rows, before any windows are cut.
    pub rows: Range<usize>,
    /// The state that was committed with those rows.
    pub state: Option<&'a str>,
}

/// # Opening
impl Dataset {
    /// Opens a dataset's folder, one of Hugging Face `datasets`, anything that [`Store::open`]
    /// opens, or a [`Reference`]. Reads manifests or headers, and no rows. Parts are mapped when
    /// they are first read. Warns of Arrow columns that are [`unreadable`](Self::unreadable).
    ///
    /// A [`Source`] opens any of these in a caller's [`Folder`](crate::Folder), such as a bucket.
    ///
    /// # Safety
    ///
    /// Nothing that bypasses this crate changes or truncates committed bytes while they are viewed.
    /// On Windows and SMB, where columns are not locked, that includes updating a column's file.
    #[allow(unsafe_code)]
    pub unsafe fn open(what: impl Into<Reference>) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe { OpenOptions::new().open_dataset(what) }
    }

    /// Like [`open`](Self::open), but maps nothing: each call reads just the bytes that it needs.
    pub fn open_unmapped(what: impl Into<Reference>) -> Result<Self> {
        OpenOptions::new().open_dataset_unmapped(what)
    }

    /// Takes a store's tensors as columns. Megatron's files give one ragged column, `tokens`, and
    /// a store that came from [`to_store`](Self::to_store) gets its ragged columns back.
    pub fn from_store(store: &Store) -> Result<Self> {
        Self::new([RowSource::from_store(store)?].into(), Selection::default())
    }

    /// Joins datasets that have the same columns, in any order, end to end. Reads nothing.
    pub fn join(datasets: impl IntoIterator<Item = Self>) -> Result<Self> {
        let datasets: Vec<Self> = datasets.into_iter().collect();
        let Some(first) = datasets.first() else { bail!(InvalidInput, "there is nothing to join") };
        for dataset in &datasets {
            if dataset.selection.windows.is_some() {
                bail!(Unsupported, "windows cannot be joined; join the datasets, then cut windows");
            }
            let checked = first.schema().expect_same(dataset.schema());
            checked.map_err(|error| error.in_file(dataset.path()))?;
        }
        let sources = datasets.iter().flat_map(|dataset| dataset.sources.iter().cloned());
        Self::new(sources.collect(), Selection::clone(&first.selection))
    }

    /// The same rows with just these columns, in this order. Reads nothing.
    pub fn select(&self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let name = |column: &str| self.position(column).map(|_| column.to_owned());
        let names = columns.into_iter().map(|column| name(column.as_ref()));
        let columns = Some(names.collect::<Result<_>>()?);
        Self::new(self.sources.clone(), Selection { columns, windows: self.selection.windows })
    }

    /// Takes `column` as one stream, and gives a dataset whose row `i` is the `length` items from
    /// `i * stride`. Reads nothing.
    ///
    /// The stream is a ragged column's items or a fixed column's rows. Windows run across rows and
    /// parts, and what is too short for another at the end is left out.
    pub fn windows(&self, column: &str, length: usize, stride: usize) -> Result<Self> {
        if self.selection.windows.is_some() {
            bail!(Unsupported, "these rows are windows already");
        }
        let columns = Some(vec![self.position(column).map(|_| column.to_owned())?]);
        let windows = Some(Windows { length, stride });
        Self::new(self.sources.clone(), Selection { columns, windows })
    }

    /// Takes in the rows and parts that have been committed since, and says how many rows it gained.
    /// Reads every manifest. Rows, batches and clones from before stay as they were.
    ///
    /// Rows keep their numbers, unless a part or a joined folder before theirs has grown.
    pub fn refresh(&mut self) -> Result<usize> {
        let sources = self.sources.iter().map(RowSource::refreshed).collect::<Result<_>>()?;
        let before =
            std::mem::replace(self, Self::new(sources, Selection::clone(&self.selection))?);
        Ok(self.len().saturating_sub(before.len()))
    }

    /// Names these very rows, for another process to [`open`](Self::open). Fails if they come from
    /// a store that its path alone does not open.
    pub fn reference(&self) -> Result<Reference> {
        Reference::to(&self.sources, &self.selection)
    }

    /// The dataset in a folder of ours or of Hugging Face's, if `source` is such a folder.
    pub(crate) fn in_folder(
        source: &Source<'_>,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<Option<Self>> {
        let found = RowSource::in_folder(source, options, permit)?;
        found.map(|found| Self::new([found].into(), Selection::default())).transpose()
    }

    pub(crate) fn open_with(
        what: &Reference,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<Self> {
        Self::new(what.open(options, permit)?.into(), what.selection.clone())
    }

    fn open_and_warn(
        what: &Reference,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<Self> {
        let dataset = Self::open_with(what, options, permit)?;
        for (_, why) in dataset.unreadable().filter(|_| what.is_path() && dataset.has_arrow()) {
            log::warn!(target: "tensorfile::loss", "a column is left out: {why}");
        }
        Ok(dataset)
    }

    pub(super) fn has_arrow(&self) -> bool {
        self.sources.iter().any(|source| match &source.kind {
            SourceKind::Folder { .. } => false,
            SourceKind::Store(format) => *format == Format::Arrow,
            SourceKind::RemoteStore { store, .. } => store.format() == Format::Arrow,
            SourceKind::Arrow { .. } => true,
        })
    }

    /// The number of a column, or why it is not there.
    fn position(&self, column: &str) -> Result<usize> {
        self.schema().position(column).map_err(|unknown| {
            self.unreadable().find(|(name, _)| *name == column).map_or(unknown, |(_, why)| why)
        })
    }

    fn new(sources: Arc<[RowSource]>, selection: Selection) -> Result<Self> {
        let table = Arc::new(Table::new(&sources, &selection)?);
        Ok(Self { table, sources, selection: Arc::new(selection) })
    }
}

/// # Datasets
impl OpenOptions {
    /// Like [`Dataset::open`]. With [`verify`](Self::verify), each column's file is compared with
    /// its checksum when it is first read.
    ///
    /// # Safety
    ///
    /// As for [`Dataset::open`].
    #[allow(unsafe_code)]
    pub unsafe fn open_dataset(&self, what: impl Into<Reference>) -> Result<Dataset> {
        // SAFETY: the contract is the same, and only committed bytes are mapped.
        Dataset::open_and_warn(&what.into(), self, Some(unsafe { MapPermit::new() }))
    }

    /// Like [`Dataset::open_unmapped`].
    pub fn open_dataset_unmapped(&self, what: impl Into<Reference>) -> Result<Dataset> {
        Dataset::open_and_warn(&what.into(), self, None)
    }
}

/// # Contents
///
/// These answer from what was read at opening.
impl Dataset {
    /// The columns.
    pub fn schema(&self) -> &Schema {
        &self.table.schema
    }

    /// The columns that the files have but the schema lacks, such as an Arrow column with nulls, each
    /// with the reason. A dataset whose columns were [selected](Self::select) has none.
    pub fn unreadable(&self) -> impl Iterator<Item = (&str, Error)> {
        let mut seen = HashSet::new();
        let sources = self.sources.iter().filter(|_| self.selection.columns.is_none());
        let all = sources.flat_map(|source| {
            let errors = source.unreadable.iter().map(|(name, why)| (&**name, why.to_error(name)));
            errors.map(|(name, why)| (name, why.in_file(source.path())))
        });
        all.filter(move |(name, _)| seen.insert(*name))
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.table.len
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The absolute path of the folder or file, or of the first of several. That of a remote one
    /// starts with its folder's [location](crate::Folder::location).
    pub fn path(&self) -> Option<&Path> {
        self.sources[0].path()
    }

    /// Whether any of the rows are read through a [`Blob`](crate::Blob), so that reading one may
    /// wait for a network.
    pub fn is_remote(&self) -> bool {
        self.table.is_remote()
    }

    /// Sizes for [`Order::shuffled_in_blocks`]: blocks of up to 2 MiB, and 32 of them in a window.
    /// They are the same for any copy of the same rows and columns.
    pub fn blocks(&self) -> Blocks {
        self.table.blocks()
    }

    /// A shuffle of the rows that suits where they are, to be [split](Order::split) among so many
    /// `ranks`. It is in [`blocks`](Self::blocks) if they are remote, and is otherwise
    /// [`Order::shuffled`].
    pub fn shuffled(&self, seed: u64, epoch: u64, ranks: usize) -> Result<Order> {
        let blocks = self.blocks().for_ranks(ranks)?;
        Ok(match self.is_remote() {
            true => Order::shuffled_in_blocks(self.len(), seed, epoch, blocks),
            false => Order::shuffled(self.len(), seed, epoch),
        })
    }

    /// The runs of rows that the dataset is made of, in order.
    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        self.sources.iter().flat_map(|source| &source.groups).scan(0, |end, group| {
            let rows = *end..*end + group.rows;
            *end = rows.end;
            Some(Part { name: group.part.as_deref(), rows, state: group.state.as_deref() })
        })
    }
}

/// # Reading
///
/// These block on the disk for bytes that are not cached. Those that take many rows ask for all
/// their pages at once, and for no others, and copy on several threads when there is much to copy.
/// Remote rows are asked for all at once too, and a [block](Self::blocks) whole once several places
/// in it have been read.
impl Dataset {
    /// One row. In a mapped, local dataset its tensors alias the files, and nothing is copied.
    pub fn row(&self, row: usize) -> Result<Row> {
        let table = &self.table;
        table.check_rows(&[row])?;
        let _fetched = table.fetch(Need::AllColumns, &[row])?;
        let values = table.map_columns(|position| {
            let items =
                table.columns[position].values.alias_or_copy(&table.items(position, &[row])?)?;
            if table.is_direct(position) { items.select(0, 0) } else { Ok(items) }
        })?;
        Ok(Row { schema: table.schema.clone(), values })
    }

    /// Copies the given rows, in the order given.
    pub fn batch(&self, rows: &[usize]) -> Result<Batch> {
        self.table.check_rows(rows)?;
        let _fetched = self.table.fetch(Need::AllColumns, rows)?;
        self.gather(rows)
    }

    /// Like [`batch`](Self::batch), for rows that have been asked for.
    pub(super) fn gather(&self, rows: &[usize]) -> Result<Batch> {
        self.table.check_rows(rows)?;
        let columns = self.table.map_columns(|column| self.table.gather(column, rows))?;
        Ok(Batch { schema: self.schema().clone(), indices: rows.to_vec(), columns })
    }

    /// Fills `out` with the given rows of one column, end to end, converting them as
    /// [`TensorRef::read_into`](crate::TensorRef::read_into) does. For a ragged column,
    /// [`lengths`](Self::lengths) tells how long `out` must be.
    pub fn gather_into<T: Element>(
        &self,
        column: &str,
        rows: &[usize],
        out: &mut [T],
    ) -> Result<()> {
        let gather = |bytes: &mut [u8]| {
            let out = (bytes, Some(size_of::<T>()));
            self.with_column(column, Need::Column, rows, |at| {
                self.table.gather_into(at, rows, T::DTYPE, out)
            })
        };
        if let Some(bytes) = T::plain_bytes_mut(out) {
            return gather(bytes);
        }
        // Not every byte is a valid `bool`.
        let mut bytes = zeroed_vec(out.len())?;
        gather(&mut bytes)?;
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        out.copy_from_slice(bytemuck::checked::cast_slice(&bytes));
        Ok(())
    }

    /// Like [`gather_into`](Self::gather_into) for a dtype known only at run time. `out` need not
    /// be aligned, and receives native-order bytes.
    pub fn gather_bytes_into(
        &self,
        column: &str,
        rows: &[usize],
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        self.with_column(column, Need::Column, rows, |at| {
            self.table.gather_into(at, rows, dtype, (out, None))
        })
    }

    /// Whether the memory that holds a column has any of `addresses`, so that a buffer there must not
    /// be gathered into. Only a caller with raw pointers can have such a buffer. Reads nothing.
    pub fn overlaps(&self, column: &str, addresses: Range<usize>) -> Result<bool> {
        let parts = &self.table.columns[self.schema().position(column)?].values.parts;
        Ok(parts.iter().flatten().any(|part| part.overlaps(&addresses)))
    }

    /// How many items each of the given rows has in a ragged column. Reads only offsets.
    pub fn lengths(&self, column: &str, rows: &[usize]) -> Result<Vec<usize>> {
        self.with_column(column, Need::Lengths, rows, |position| {
            if !self.schema().columns()[position].is_ragged() {
                bail!(ShapeMismatch, "the column is not ragged");
            }
            Ok(self.table.items(position, rows)?.iter().map(Range::len).collect())
        })
    }

    /// Starts reading the given rows from the disk. Waits only for ragged columns' offsets.
    pub fn prefetch(&self, rows: &[usize]) -> Result<()> {
        self.table.check_rows(rows)?;
        if self.is_remote() {
            return self.table.start_fetching(&runs_of(rows)).map(drop);
        }
        self.table.map_columns(|column| self.table.prefetch(column, rows)).map(drop)
    }

    fn with_column<T>(
        &self,
        column: &str,
        need: fn(usize) -> Need,
        rows: &[usize],
        read: impl FnOnce(usize) -> Result<T>,
    ) -> Result<T> {
        self.table.check_rows(rows)?;
        let position = self.position(column)?;
        let fetched = self.table.fetch(need(position), rows);
        fetched.and_then(|_kept_meanwhile| read(position)).map_err(|error| error.in_tensor(column))
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset")
            .field("path", &self.path())
            .field("len", &self.len())
            .field("schema", self.schema())
            .finish_non_exhaustive()
    }
}
