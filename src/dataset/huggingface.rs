//! The folders of Arrow files that Hugging Face `datasets` writes: with `save_to_disk`, and as its cache.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::folder;
use super::lazy::LazyTensor;
use super::schema::{Item, Schema};
use super::source::{ColumnChunk, RowGroup, RowSource, SourceKind, files_at_once};
use super::table::{Selection, Table};
use crate::dtype::DType;
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::Format;
use crate::format::json::expect_room_to_parse;
use crate::format::shard_index::stays_inside;
use crate::limits::{AllocBudget, Limits, expect_room, within};
use crate::model::locate;
use crate::storage::remote::is_safe;
use crate::storage::{Extent, FileSystem, MapPermit, Origin, Tiles, Tiling, folder_of};
use crate::store::{Fallback, OpenOptions, Source, Store, StoreBuilder};
use crate::tensor::{Layout, Provenance, Tensor};

/// Lists the files of `save_to_disk`.
const STATE: &str = "state.json";
/// Lists the splits of a `DatasetDict`, each of which is a folder.
const DICT: &str = "dataset_dict.json";
/// Lists the splits of a cache, whose files share one folder.
const INFO: &str = "dataset_info.json";

/// Whether `path` is such a folder, its `state.json`, or a split of a cache, as `folder/train`.
/// A folder that also holds a model stands for the model.
pub(super) fn is_arrow_folder(files: &FileSystem, path: &Path) -> Result<bool> {
    let has_arrow = |folder: &Path| arrow_files(files, folder).is_ok_and(|it| !it.is_empty());
    let has = |folder: &Path, name| files.is_file(&folder.join(name));
    let is_cache = |folder: &Path| Ok::<_, Error>(has(folder, INFO)? && has_arrow(folder));
    if files.is_dir(path)? {
        let is_ours = has(path, STATE)? && (has(path, INFO)? || has_arrow(path))
            || has(path, DICT)?
            || is_cache(path)?;
        return Ok(is_ours && locate::resolve_in(files, path, None).is_err());
    }
    let folder = folder_of(path);
    Ok(match path.ends_with(STATE) {
        true => has_arrow(folder) || !files.is_local(),
        false => {
            path.extension().is_none()
                && locate::file_or_index_in(files, path)?.is_none()
                && !files.exists(&folder.join(STATE))?
                && is_cache(folder)?
        }
    })
}

pub(super) fn open(
    files: &FileSystem,
    path: &Path,
    options: &OpenOptions,
    permit: Option<MapPermit>,
) -> Result<RowSource> {
    let path = folder::absolute_in(files, path)?;
    let opened = Listing::read(files, &path, &options.limits)
        .and_then(|listing| listing.open(files, path.clone(), options, permit));
    opened.map_err(|error| error.in_file(&*path))
}

/// The files of one split.
struct Listing {
    folder: PathBuf,
    /// The JSON file that this was learned from.
    origin: Origin,
    data: Vec<String>,
    /// Their one column says which rows of the data the dataset has.
    indices: Vec<String>,
    /// How many rows the data should have, if that is recorded.
    rows: Option<u64>,
}

impl Listing {
    fn read(files: &FileSystem, path: &Path, limits: &Limits) -> Result<Self> {
        let (folder, name) = match files.is_dir(path)? {
            true => (path, None),
            false => (folder_of(path), path.file_name().and_then(|name| name.to_str())),
        };
        if files.is_file(&folder.join(STATE))? {
            return Self::of_saved(files, folder, limits);
        }
        if files.is_file(&folder.join(DICT))? {
            let (dict, _) = read_json(files, &folder.join(DICT), limits)?;
            let splits = dict["splits"].as_array().into_iter().flatten().filter_map(Value::as_str);
            return Err(name_a_split(folder, &splits.collect::<Vec<_>>()));
        }
        Self::of_cache(files, folder, name, limits)
    }

    fn of_saved(files: &FileSystem, folder: &Path, limits: &Limits) -> Result<Self> {
        let (state, origin) = read_json(files, &folder.join(STATE), limits)?;
        let name = |file: &Value| match file["filename"].as_str() {
            Some(name) if stays_inside(name) && (files.is_local() || is_safe(name)) => {
                Ok(name.to_owned())
            }
            Some(name) => bail!(Malformed, "{STATE} names {}, outside the folder", Quoted(name)),
            None => bail!(Malformed, "{STATE} lists a file with no name"),
        };
        let names =
            |key| state[key].as_array().into_iter().flatten().map(name).collect::<Result<_>>();
        let (data, indices) = (names("_data_files")?, names("_indices_data_files")?);
        Ok(Self { folder: folder.to_owned(), origin, data, indices, rows: None })
    }

    fn of_cache(
        files: &FileSystem,
        folder: &Path,
        split: Option<&str>,
        limits: &Limits,
    ) -> Result<Self> {
        let (info, origin) = read_json(files, &folder.join(INFO), limits)?;
        let splits = info["splits"].as_object().into_iter().flat_map(|splits| splits.keys());
        let splits: Vec<&str> = splits.map(String::as_str).collect();
        let split = match (split, &splits[..]) {
            (Some(split), _) if splits.contains(&split) => split,
            (Some(split), _) => return Err(Error::unknown_name("split", split, splits)),
            (None, [only]) => only,
            (None, _) => return Err(name_a_split(folder, &splits)),
        };
        let mut data = arrow_files(files, folder)?;
        data.retain(|name| split_of(name) == Some(split));
        let rows = info["splits"][split]["num_examples"].as_u64();
        Ok(Self { folder: folder.to_owned(), origin, data, indices: Vec::new(), rows })
    }

    fn open(
        self,
        file_system: &FileSystem,
        path: PathBuf,
        options: &OpenOptions,
        permit: Option<MapPermit>,
    ) -> Result<RowSource> {
        // Each file's bytes as a tensor, which gives the files one fingerprint and one version.
        let mut files = StoreBuilder::new(Format::Arrow, &Limits::default(), Fallback::Requested);
        let (mut origins, mut budget) = (Vec::new(), AllocBudget::default());
        let open =
            |name: &String| open_arrow(file_system, &self.folder.join(name), options, permit);
        let mut add = |name: &String, store: Store| {
            budget.claim((store.catalog().members() + 1) * 4 * AllocBudget::ITEM)?;
            let buffer = store.parts()[0].buffer.clone();
            let len = crate::storage::addressable(buffer.reader()?.len())?;
            let layout = Layout::contiguous(DType::U8, &[len])?;
            files.push(name, &Tensor::new(buffer, layout, Provenance::default()), None)?;
            origins.extend(store.inventory().all_origins().cloned());
            Ok::<_, crate::Error>(store)
        };
        let mut sources = Vec::new();
        for names in self.data.chunks(files_at_once(file_system)) {
            for (name, store) in names.iter().zip(file_system.map(names, open)?) {
                sources.push(RowSource::from_store(&add(name, store)?)?);
            }
        }
        let mut source = join(sources)?;
        let found: u64 =
            source.groups.iter().map(|group| group.rows as u64).fold(0, u64::saturating_add);
        if let Some(recorded) = self.rows.filter(|&recorded| recorded != found) {
            bail!(Truncated, "its files have {found} rows, but {INFO} records {recorded}");
        }
        if !self.indices.is_empty() {
            let mut rows = Vec::new();
            for name in &self.indices {
                rows.push(add(name, open(name)?)?.tensor("indices")?.to_vec::<u64>()?);
            }
            source.groups = vec![take(&source, rows.into_iter().flatten())?];
        }
        let files = Arc::new(files.finish(None, origins));
        let id = files.fingerprint().into();
        Ok(RowSource {
            origin: Some(self.origin),
            id,
            kind: SourceKind::Arrow { path, files },
            files: file_system.clone(),
            ..source
        })
    }
}

fn open_arrow(
    files: &FileSystem,
    path: &Path,
    options: &OpenOptions,
    permit: Option<MapPermit>,
) -> Result<Store> {
    // Opening a pipe would wait for ever.
    if files.is_local() && !path.is_file() {
        let error = error!(FileNotFound, "the file is missing; was a download interrupted?");
        return Err(error.in_file(path));
    }
    let mut store = options.open_with(Source::at(files, path), permit)?;
    store.close_scarce(options.locking);
    match store.format() {
        Format::Arrow => Ok(store),
        other => Err(error!(Malformed, "it should be Arrow, but is {other}").in_file(path)),
    }
}

/// A row group for each file, with the columns that can be read in all of them.
fn join(sources: Vec<RowSource>) -> Result<RowSource> {
    let Some(first) = sources.first() else { bail!(FileNotFound, "it has no Arrow files to read") };
    let mut unreadable = indexmap::IndexMap::new();
    for (name, why) in sources.iter().flat_map(|source| source.unreadable.iter()) {
        unreadable.entry(name.clone()).or_insert_with(|| why.clone());
    }
    // A name can be both, in a file that uses it twice.
    let is_lost = |name: &&str| !sources.iter().all(|source| source.schema.contains(name));
    let lost: HashSet<&str> = unreadable.keys().map(String::as_str).filter(is_lost).collect();
    let readable = |source: &RowSource| {
        let kept = source.schema.columns().iter().filter(|column| !lost.contains(column.name()));
        match (kept.clone().next(), unreadable.first()) {
            (None, Some((name, why))) => Err(why.to_error(name)),
            _ => Schema::new(kept.cloned()),
        }
    };
    let (schema, mut groups) = (readable(first)?, Vec::new());
    for source in &sources {
        schema.expect_same(&readable(source)?).map_err(|error| error.in_file(source.path()))?;
        let (group, positions) = (&source.groups[0], schema.columns().iter());
        let columns =
            positions.map(|it| Ok(group.columns[source.schema.position(it.name())?].clone()));
        let columns = columns.collect::<Result<_>>()?;
        groups.push(RowGroup { columns, manifest: source.origin.clone(), ..group.clone() });
    }
    Ok(RowSource { schema, groups, unreadable: unreadable.into_iter().collect(), ..first.clone() })
}

/// The given rows of `source`, where they lie. Reads the offsets of each.
fn take(source: &RowSource, rows: impl Iterator<Item = u64> + Clone) -> Result<RowGroup> {
    let table = Table::new(std::slice::from_ref(source), &Selection::default())?;
    expect_room(
        (rows.clone().count() as u64).saturating_mul(64 + 32 * table.columns.len() as u64),
    )?;
    let rows: Vec<usize> = rows.map(|row| row.try_into().unwrap_or(usize::MAX)).collect();
    table
        .check_rows(&rows)
        .map_err(|why| error!(Malformed, "in its indices, {}", why.message()))?;
    let columns = table.map_columns(|position| {
        let (column, ranges) = (&table.schema.columns()[position], table.items(position, &rows)?);
        let (item, mut offsets) = (Item::of(column), vec![0i64]);
        for range in &ranges {
            offsets.push(offsets[offsets.len() - 1].saturating_add(range.len() as i64));
        }
        let layout = item.layout(offsets[rows.len()].try_into().unwrap_or(usize::MAX))?;
        let tiling = Tiling::rows(item.bytes(), ranges.iter().map(Range::len));
        let all = table.columns[position].values.whole()?;
        let tiles = Taken { all, ranges, item_bytes: item.bytes() as u64 };
        let values = LazyTensor::of(Tensor::tiled(item.dtype, layout.shape(), tiling, tiles)?);
        Ok(match column.is_ragged() {
            true => ColumnChunk::ragged(
                values,
                LazyTensor::of(Tensor::from_vec(offsets, &[rows.len() + 1])?),
            ),
            false => ColumnChunk::fixed(values),
        })
    })?;
    Ok(RowGroup { rows: rows.len(), columns: columns.into(), ..source.groups[0].clone() })
}

/// A tile for each of some ranges of a column's items.
struct Taken {
    all: Tensor,
    ranges: Vec<Range<usize>>,
    item_bytes: u64,
}

impl Tiles for Taken {
    fn extent(&self, tile: usize) -> Result<Extent<'_>> {
        let all = self.all.extent()?;
        Ok(Extent { start: all.start + self.ranges[tile].start as u64 * self.item_bytes, ..all })
    }
}

fn name_a_split(folder: &Path, splits: &[&str]) -> Error {
    let Some(first) = splits.first() else { return error!(FileNotFound, "it lists no splits") };
    let names: Vec<_> = splits.iter().take(100).map(|split| Quoted(split).to_string()).collect();
    let (names, example) = (names.join(", "), folder.join(first));
    error!(InvalidInput, "the folder holds the splits {names}; name one, as in {example:?}")
}

/// `train` of `name-train.arrow` and of `name-train-00000-of-00002.arrow`.
fn split_of(file: &str) -> Option<&str> {
    let is_number = |text: &str| text.len() >= 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    match file.strip_suffix(".arrow")?.rsplitn(5, '-').collect::<Vec<_>>()[..] {
        [count, "of", number, split, _] if is_number(count) && is_number(number) => Some(split),
        [split, _, ..] => Some(split),
        _ => None,
    }
}

/// In the order of their names.
fn arrow_files(files: &FileSystem, folder: &Path) -> Result<Vec<String>> {
    let names = folder::list_in(files, folder)?
        .into_iter()
        .flatten()
        .filter_map(|name| name.into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.ends_with(".arrow")).collect();
    names.sort();
    Ok(names)
}

fn read_json(files: &FileSystem, path: &Path, limits: &Limits) -> Result<(Value, Origin)> {
    let (file, origin) = folder::open_to_read(files, path)?;
    let read = || {
        within!(limits.header_bytes, file.len(), "bytes of JSON")?;
        let text = file.read_vec(0, file.len())?;
        expect_room_to_parse(&text)?;
        serde_json::from_slice(&text).map_err(|why| error!(Malformed, "it is not JSON: {why}"))
    };
    Ok((read().map_err(|error| error.in_file(path))?, origin))
}
