//! The hidden list of the shards that a commit adds and replaces. After a crash it leads to those
//! that no index names, which can then be removed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::names;
use crate::error::{ErrorKind, IoContext, Result, check_version};
use crate::format::json::expect_room_to_parse;
use crate::format::{Input, ShardIndex};
use crate::limits::Limits;
use crate::storage::{OpenFile, Temporary, disk, folder_of, read_stream};

const SUFFIX: &str = ".shards";
const VERSION: u64 = 1;

/// Writes a list durably. While it is locked, `repair` leaves the shards that it names alone.
pub(super) fn create(index_path: &Path, shards: &[&String]) -> Result<Temporary> {
    let json = serde_json::json!({ "version": VERSION, "files": shards }).to_string();
    let mut list = Temporary::create(folder_of(index_path), SUFFIX, false)?;
    let written = list.file().write_at(0, json.as_bytes()).and_then(|()| list.sync());
    written.map_err(|error| error.instead_of(list.path(), index_path))?;
    disk::sync_folder(folder_of(index_path))?;
    Ok(list)
}

/// Whether a file has a name that only our lists have.
pub(crate) fn is_list(name: &OsStr) -> bool {
    Temporary::is_name(name, SUFFIX)
}

/// The shards that a list names. One that was torn by a crash was never acted on, and names none.
pub(crate) fn read(list: &File) -> Result<Vec<String>> {
    let bytes = read_stream(list, Limits::default().header_bytes)?;
    expect_room_to_parse(&bytes)?;
    let list: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
    check_version("this list of shards has", list["version"].as_u64().unwrap_or(0), VERSION)?;
    let names = list["files"].as_array().into_iter().flatten().filter_map(|name| name.as_str());
    Ok(names.map(str::to_owned).collect())
}

/// Durably removes those of `shards` that no index in `folder` names, and returns their paths.
pub(crate) fn remove_unused(folder: &Path, shards: &[String]) -> Result<Vec<PathBuf>> {
    let mut in_use = HashSet::new();
    for index in indexes_in(folder)? {
        in_use.extend(shards_of(&index)?);
    }
    // Indexes and lists come from anywhere, so they get nothing removed that is not a shard.
    let unused = shards.iter().filter(|name| names::is_shard(name) && !in_use.contains(*name));
    let mut removed: Vec<_> = unused.map(|name| folder.join(name)).collect();
    removed.retain(|path| path.exists());
    removed.sort();
    removed.dedup();
    removed.iter().try_for_each(|path| disk::remove(path))?;
    if !removed.is_empty() {
        disk::sync_folder(folder)?;
    }
    Ok(removed)
}

pub(crate) fn indexes_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|list| list.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.while_trying("list the folder")?;
    paths.retain(|path: &PathBuf| names::is_index(path));
    Ok(paths)
}

/// The shards that an index names. Other JSON names none.
pub(crate) fn shards_of(index_path: &Path) -> Result<Vec<String>> {
    let index = read_index(index_path)?.map(|(_, index)| index).unwrap_or_default();
    Ok(index.shards().into_iter().map(str::to_owned).collect())
}

/// The index at `path`, with its file, unless there is no file or it holds other JSON.
pub(super) fn read_index(path: &Path) -> Result<Option<(OpenFile, ShardIndex)>> {
    let file = match File::open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => OpenFile::new(file.while_trying("open the index")?, Some(path))?,
    };
    match ShardIndex::parse(&Input { source: &file, file_name: None, limits: &Limits::default() }) {
        Ok(index) => Ok(Some((file, index))),
        Err(error) if error.kind() == ErrorKind::UnknownFormat => Ok(None),
        Err(error) => Err(error.in_file(path)),
    }
}
