//! Where a dataset's rows come from: folders and stores, as runs of rows.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::lazy::{ColumnOpener, LazyTensor};
use super::manifest::Manifest;
use super::schema::{Column, ColumnKind, Schema};
use super::{folder, huggingface};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::format::{Format, KIND_PREFIX, OFFSETS_SUFFIX, Value};
use crate::limits::AllocBudget;
use crate::model::locate;
use crate::storage::{FileSystem, MapPermit, Origin};
use crate::store::{OpenOptions, Source, Store};
use crate::tensor::Tensor;

/// One folder or store.
#[derive(Clone)]
pub(super) struct RowSource {
    pub schema: Schema,
    pub groups: Vec<RowGroup>,
    /// The file that is opened to get here. Bytes and streams have none.
    pub origin: Option<Origin>,
    /// A folder's own identity, or a store's fingerprint.
    pub id: u128,
    pub kind: SourceKind,
    /// What its [`path`](Self::path) is in.
    pub files: FileSystem,
    pub is_remote: bool,
    /// The columns that it has, but that are not in the schema.
    pub unreadable: Arc<[(String, Reason)]>,
}

/// Why a column cannot be read.
#[derive(Clone)]
pub(super) struct Reason(ErrorKind, String);

impl Reason {
    pub fn to_error(&self, column: &str) -> Error {
        Error::new(self.0, &*self.1).in_tensor(column)
    }
}

#[derive(Clone)]
pub(super) enum SourceKind {
    Folder {
        path: PathBuf,
        options: OpenOptions,
        permit: Option<MapPermit>,
    },
    Store(Format),
    /// A store that was opened at `path` in a caller's folder.
    RemoteStore {
        path: PathBuf,
        store: Arc<Store>,
    },
    /// A folder of Hugging Face `datasets`. `files` has the bytes of each of its Arrow files.
    Arrow {
        path: PathBuf,
        files: Arc<Store>,
    },
}

/// A run of rows that lie together: a part, or all of a plain folder or a store.
#[derive(Clone)]
pub(super) struct RowGroup {
    pub id: u128,
    pub rows: usize,
    /// In the order of the source's schema.
    pub columns: Arc<[ColumnChunk]>,
    pub part: Option<Arc<str>>,
    pub state: Option<Arc<str>>,
    pub manifest: Option<Origin>,
}

/// One column of one row group.
#[derive(Clone)]
pub(super) struct ColumnChunk {
    pub values: LazyTensor,
    /// The item at which each row starts, and the one at which the last ends.
    pub offsets: Option<LazyTensor>,
    /// Megatron's way: the byte at which each row starts, and its length in items.
    pub megatron: Option<[LazyTensor; 2]>,
}

impl RowSource {
    pub fn open(
        source: Source<'_>,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<Self> {
        let remote = source.location()?.filter(|(files, _)| !files.is_local());
        // Each look for a folder's files is a request, which a file's name makes unlikely to pay.
        let names_a_file = remote.as_ref().is_some_and(|(_, it)| locate::names_a_file(it));
        if !names_a_file && let Some(found) = Self::in_folder(&source, options, permit)? {
            return Ok(found);
        }
        let opened = options.open_with(source, permit);
        let Some((files, path)) = remote else { return Self::from_store(&opened?) };
        let store = match opened {
            Err(error) if names_a_file && error.may_mean_a_dataset() => {
                return Self::in_folder(&Source::at(&files, &path), options, permit)?.ok_or(error);
            }
            opened => Arc::new(opened?),
        };
        let source = Self::from_store(&store)?;
        Ok(match source.origin.is_none() || store.format() == Format::Headerless {
            true => source,
            false => Self { kind: SourceKind::RemoteStore { path, store }, files, ..source },
        })
    }

    /// `None` unless `source` is a folder of ours or of Hugging Face's.
    pub fn in_folder(
        source: &Source<'_>,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<Option<Self>> {
        let Some((files, path)) = source.location()? else { return Ok(None) };
        let found = if folder::is_dataset_in(&files, &path)? {
            let root = folder::absolute_in(&files, folder::root_in(&files, &path))?;
            Self::from_folder(&files, root, options, permit, &[])?
        } else if huggingface::is_arrow_folder(&files, &path)? {
            huggingface::open(&files, &path, options, permit)?
        } else {
            return Ok(None);
        };
        if let FileSystem::Remote(folder) = files {
            folder.close_probed();
        }
        Ok(Some(found))
    }

    /// The same source with the rows that have been committed since.
    pub fn refreshed(&self) -> Result<Self> {
        let SourceKind::Folder { path, options, permit } = &self.kind else {
            return Ok(self.clone());
        };
        let (files, known) = match &self.files {
            FileSystem::Local => (FileSystem::Local, &self.groups[..]),
            // An open file stays at its version, which the server may no longer have.
            FileSystem::Remote(folder) => (FileSystem::Remote(folder.anew().into()), &[][..]),
        };
        folder::expect_id_in(&files, path, self.id, &options.limits)?;
        let now = Self::from_folder(&files, path.clone(), options, *permit, known)?;
        let rows: HashMap<_, _> = now.groups.iter().map(|s| (s.key(), s.rows)).collect();
        let is_kept = |old: &RowGroup| rows.get(&old.key()).copied().unwrap_or(0) >= old.rows;
        if now.id != self.id || now.schema != self.schema || !self.groups.iter().all(is_kept) {
            return Err(folder::replaced(path));
        }
        Ok(now)
    }

    pub fn path(&self) -> Option<&Path> {
        match &self.kind {
            SourceKind::Folder { path, .. }
            | SourceKind::RemoteStore { path, .. }
            | SourceKind::Arrow { path, .. } => Some(path),
            SourceKind::Store(_) => self.origin.as_ref()?.absolute_path(),
        }
    }

    /// Row groups among `known` keep their open files.
    fn from_folder(
        files: &FileSystem,
        path: PathBuf,
        options: &OpenOptions,
        permit: Option<MapPermit>,
        known: &[RowGroup],
    ) -> Result<Self> {
        let (root, origin) = folder::read_manifest_in(files, &path, &options.limits)?;
        let mut options = options.clone();
        if files.is_local() {
            options.locking = folder::column_locking(&path, options.locking);
        }
        let options = &options;
        let known: HashMap<_, _> = known.iter().map(|group| (group.key(), group)).collect();
        let group = |folder: &Path, part: Option<&str>, manifest: &Manifest, origin| {
            let Manifest { id, rows, state, .. } = manifest;
            let columns = match known.get(&(*id, part)) {
                Some(same) if same.rows == *rows => same.columns.clone(),
                known => {
                    let earlier =
                        known.filter(|it| it.rows < *rows).map_or(&[][..], |it| &it.columns);
                    columns(
                        &ColumnOpener::new(files, folder, *id, options, permit),
                        manifest,
                        &root.schema,
                        earlier,
                    )?
                }
            };
            let (part, state) = (part.map(Arc::from), state.as_deref().map(Arc::from));
            Ok(RowGroup { id: *id, rows: *rows, columns, part, state, manifest: Some(origin) })
        };

        let mut groups = Vec::new();
        if root.has_parts {
            let mut budget = AllocBudget::default();
            let read = |name: &String| {
                let folder = folder::part_folder(&path, name)?;
                let part = folder::read_part(files, &folder, &options.limits)?;
                Ok(part.map(|(manifest, origin)| (name.clone(), folder, manifest, origin)))
            };
            for names in folder::part_names(files, &path)?.chunks(files_at_once(files)) {
                for (name, folder, manifest, origin) in
                    files.map(names, read)?.into_iter().flatten()
                {
                    // The part counts as a few items, and so does each of its files.
                    let state_len = manifest.state.as_ref().map_or(0, String::len);
                    budget.claim((manifest.files.len() + 1) * 4 * AllocBudget::ITEM + state_len)?;
                    let checked = root.schema.expect_same(&manifest.schema);
                    checked.map_err(|error| error.in_file(&*folder))?;
                    groups.push(group(&folder, Some(&name), &manifest, origin)?);
                }
            }
        } else {
            let only: Result<RowGroup> = group(&path, None, &root, origin.clone());
            groups.push(only?);
            // A fault in a plain, local folder shows at once. Checksums wait until a column is used.
            if !options.verify && files.is_local() {
                groups[0].open_files(&root.schema)?;
            }
        }
        let kind = SourceKind::Folder { path, options: options.clone(), permit };
        let (origin, unreadable) = (Some(origin), [].into());
        let (id, files, is_remote) = (root.id, files.clone(), !files.is_local());
        Ok(Self { schema: root.schema, groups, origin, id, kind, files, is_remote, unreadable })
    }

    pub fn from_store(store: &Store) -> Result<Self> {
        let described = match store.format() {
            Format::Megatron => megatron_columns(store),
            _ => tensor_columns(store),
        };
        let joined = described.and_then(|described| {
            if let ([], Format::Arrow, Some((_, why))) =
                (&described[..], store.format(), store.unreadable().next())
            {
                return Err(why);
            }
            let rows = common_rows(&described)?;
            let (columns, chunk): (Vec<_>, Vec<_>) = described.into_iter().unzip();
            Ok((Schema::new(columns)?, rows, chunk.into()))
        });
        let (schema, rows, columns) = joined.map_err(|error| error.in_file(store.path()))?;
        let (id, inventory) = (store.fingerprint().into(), store.inventory());
        let index = inventory.index.as_ref().map(|(origin, _)| origin.clone());
        let origin = index.or_else(|| inventory.origins.first()?.clone());
        Ok(Self {
            schema,
            groups: vec![RowGroup { id, rows, columns, part: None, state: None, manifest: None }],
            // Its path alone would open the codes in place of the weights.
            origin: origin.filter(|_| !store.is_derived() && !store.is_distributed()),
            id,
            kind: SourceKind::Store(store.format()),
            files: FileSystem::Local,
            is_remote: inventory.all_origins().any(Origin::is_remote),
            unreadable: store
                .unreadable()
                .map(|(name, why)| (name.to_owned(), Reason(why.kind(), why.message().to_owned())))
                .collect(),
        })
    }
}

impl RowGroup {
    /// The group as it was when it had just so many rows.
    pub fn prefix(&self, rows: usize) -> Result<Self> {
        if rows == self.rows {
            return Ok(self.clone());
        }
        let shorten = |chunk: &ColumnChunk| {
            let Some(offsets) = &chunk.offsets else {
                return Ok(ColumnChunk::fixed(chunk.values.prefix(rows)?));
            };
            let end = offset_at(&offsets.open()?, rows)?;
            let items = end.filter(|&items| items <= chunk.values.items()).ok_or_else(|| {
                error!(Malformed, "row {rows} starts outside its column")
                    .in_file(offsets.path().as_deref())
            })?;
            Ok(ColumnChunk::ragged(chunk.values.prefix(items)?, offsets.prefix(rows + 1)?))
        };
        let columns = self.columns.iter().map(shorten).collect::<Result<_>>()?;
        Ok(Self { rows, columns, state: None, ..self.clone() })
    }

    /// A part that was copied under another name has the identity of the first.
    fn key(&self) -> (u128, Option<&str>) {
        (self.id, self.part.as_deref())
    }

    fn open_files(&self, schema: &Schema) -> Result<()> {
        self.columns.iter().zip(schema.columns()).try_for_each(|(chunk, column)| {
            let mut arrays = [&chunk.values].into_iter().chain(&chunk.offsets);
            let opened = arrays.try_for_each(|array| array.open().map(drop));
            opened.map_err(|error| error.in_tensor(column.name()))
        })
    }
}

impl ColumnChunk {
    pub fn fixed(values: LazyTensor) -> Self {
        Self { values, offsets: None, megatron: None }
    }

    pub fn ragged(values: LazyTensor, offsets: LazyTensor) -> Self {
        Self { values, offsets: Some(offsets), megatron: None }
    }

    fn rows(&self) -> usize {
        match (&self.offsets, &self.megatron) {
            (Some(offsets), _) => offsets.items() - 1,
            (_, Some([starts, _])) => starts.items(),
            _ => self.values.items(),
        }
    }
}

/// How many files to open before any is counted against the limits.
pub(super) fn files_at_once(files: &FileSystem) -> usize {
    if files.is_local() { 1 } else { 256 }
}

/// A folder's columns, in the order that `schema` has them.
fn columns(
    opener: &Arc<ColumnOpener>,
    manifest: &Manifest,
    schema: &Schema,
    earlier: &[ColumnChunk],
) -> Result<Arc<[ColumnChunk]>> {
    let of_column: Vec<_> = manifest.files.chunk_by(|a, b| a.column == b.column).collect();
    let chunk = |(position, column): (usize, &Column)| {
        let (files, earlier) =
            (of_column[manifest.schema.position(column.name())?], earlier.get(position));
        let values = LazyTensor::in_file(opener, &files[0], earlier.map(|it| &it.values))?;
        let offsets =
            |file| LazyTensor::in_file(opener, file, earlier.and_then(|it| it.offsets.as_ref()));
        Ok(ColumnChunk { values, offsets: files.get(1).map(offsets).transpose()?, megatron: None })
    };
    schema.columns().iter().enumerate().map(chunk).collect()
}

fn megatron_columns(store: &Store) -> Result<Vec<(Column, ColumnChunk)>> {
    let (tokens, array) = (store.tensor("tokens")?, |name| store.tensor(name).map(LazyTensor::of));
    let column = Column::ragged("tokens", tokens.dtype(), &[]);
    let megatron = Some([array("offsets")?, array("lengths")?]);
    let mut columns =
        vec![(column, ColumnChunk { megatron, ..ColumnChunk::fixed(LazyTensor::of(tokens)) })];
    if store.contains("modes") {
        columns.push((Column::fixed("modes", DType::I8, &[]), ColumnChunk::fixed(array("modes")?)));
    }
    Ok(columns)
}

/// Takes each tensor as a column, except that `x.offsets` makes `x` ragged, as it does in a
/// dataset that was converted.
fn tensor_columns(store: &Store) -> Result<Vec<(Column, ColumnChunk)>> {
    let tensors = store.tensors()?;
    if let Some((name, _)) = tensors.iter().find(|(_, tensor)| tensor.shape().is_empty()) {
        return Err(error!(ShapeMismatch, "a scalar has no rows to read").in_tensor(name));
    }
    // Ragged columns can be as long as their offsets, but then no fixed column is.
    let is_paired = |name: &str| {
        store.contains(&format!("{name}{OFFSETS_SUFFIX}"))
            || name.strip_suffix(OFFSETS_SUFFIX).is_some_and(|values| store.contains(values))
    };
    let is_table = tensors.windows(2).all(|pair| pair[0].1.shape()[0] == pair[1].1.shape()[0])
        && !tensors.iter().all(|(name, _)| is_paired(name));
    // Arrow declares every ragged column.
    let is_table = is_table || store.format() == Format::Arrow;
    let (mut columns, mut used_as_offsets) = (Vec::new(), HashSet::new());
    for (name, tensor) in &tensors {
        let key = store.metadata().get(&format!("{KIND_PREFIX}{name}"));
        let declared = key.and_then(Value::as_str).and_then(ColumnKind::named);
        let (offsets_name, values) =
            (format!("{name}{OFFSETS_SUFFIX}"), LazyTensor::of(tensor.clone()));
        let offsets = match store.contains(&offsets_name) && (declared.is_some() || !is_table) {
            true => as_offsets(store.tensor(&offsets_name)?, values.items())?,
            false => None,
        };
        let (kind, chunk) = match offsets {
            Some(offsets) => {
                used_as_offsets.insert(offsets_name);
                let kind = declared.filter(|&kind| kind != ColumnKind::Fixed);
                (kind.unwrap_or(ColumnKind::Ragged), ColumnChunk::ragged(values, offsets))
            }
            None => (ColumnKind::Fixed, ColumnChunk::fixed(values)),
        };
        columns.push((Column::new(*name, kind, tensor.dtype(), &tensor.shape()[1..]), chunk));
    }
    columns.retain(|(column, _)| !used_as_offsets.contains(column.name()));
    Ok(columns)
}

/// The tensor, if it could be the offsets of so many items.
fn as_offsets(tensor: Tensor, items: usize) -> Result<Option<LazyTensor>> {
    let (DType::I64, &[len @ (1..)]) = (tensor.dtype(), tensor.shape()) else { return Ok(None) };
    let fits = offset_at(&tensor, 0)? == Some(0) && offset_at(&tensor, len - 1)? == Some(items);
    Ok(fits.then(|| LazyTensor::of(tensor)))
}

fn offset_at(offsets: &Tensor, row: usize) -> Result<Option<usize>> {
    let mut offset = [0i64];
    offsets.select(0, row)?.read_into(&mut offset)?;
    Ok(offset[0].try_into().ok())
}

fn common_rows(columns: &[(Column, ColumnChunk)]) -> Result<usize> {
    let Some((first, chunk)) = columns.first() else {
        bail!(InvalidInput, "there are no tensors to read as columns");
    };
    let rows = chunk.rows();
    match columns.iter().find(|(_, other)| other.rows() != rows) {
        None => Ok(rows),
        Some((column, other)) => Err(error!(
            ShapeMismatch,
            "it has {} rows, but {} has {rows}; columns must share their first axis",
            other.rows(),
            Quoted(first.name())
        )
        .in_tensor(column.name())),
    }
}
