//! Finding the file that a path means, when it names a model's folder.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result, bail};
use crate::format::shard_index::stays_inside;
use crate::format::{Format, INDEX_SUFFIX, strip_suffix};
use crate::storage::folder_of;

/// The names that `transformers` and `diffusers` look for, in their order.
const USUAL_NAMES: &[&str] = &["model.safetensors", "diffusion_pytorch_model.safetensors"];

/// The index that stands for `path` when it has been saved in shards.
pub(super) fn index_beside(path: &Path) -> PathBuf {
    let mut index = path.as_os_str().to_owned();
    index.push(INDEX_SUFFIX);
    index.into()
}

pub(super) fn is_index_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The file or the index that `path` stands for.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    match path.is_dir() {
        true => model_in(&current_snapshot(path)),
        false => Ok(file_or_index(path).unwrap_or(path.to_owned())),
    }
}

/// `path` if it is there, or else its index if that is.
pub(super) fn file_or_index(path: &Path) -> Option<PathBuf> {
    [path.to_owned(), index_beside(path)].into_iter().find(|path| path.exists())
}

/// `path`, or if that is not there, a file whose name differs only in the case of its extension.
pub(super) fn with_extension_in_any_case(path: PathBuf) -> PathBuf {
    if path.exists() {
        return path;
    }
    let parts = |path: &Path| {
        (path.file_stem().map(OsStr::to_owned), path.extension().map(OsStr::to_ascii_lowercase))
    };
    let siblings = fs::read_dir(folder_of(&path)).into_iter().flatten().flatten();
    let matches = siblings.map(|entry| entry.path()).filter(|other| parts(other) == parts(&path));
    matches.min().unwrap_or(path)
}

/// The snapshot that a repository's folder in a Hugging Face cache points to, or else `folder`.
pub(super) fn current_snapshot(folder: &Path) -> PathBuf {
    let commit = fs::read_to_string(folder.join("refs/main")).ok();
    let commit = commit.as_deref().map(str::trim).filter(|commit| stays_inside(commit));
    let snapshot = commit.map(|commit| folder.join("snapshots").join(commit));
    snapshot.filter(|snapshot| snapshot.is_dir()).unwrap_or_else(|| folder.to_owned())
}

/// The file, or the index, of the model in `folder`.
pub(super) fn model_in(folder: &Path) -> Result<PathBuf> {
    if let Some(found) = USUAL_NAMES.iter().find_map(|name| file_or_index(&folder.join(name))) {
        return Ok(found);
    }
    let entries = fs::read_dir(folder).while_trying("list the folder")?;
    let mut names: Vec<OsString> = entries.flatten().map(|entry| entry.file_name()).collect();
    // Hidden files include the `._name` that macOS leaves beside each real one.
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    // Only a lone match is taken.
    for ending in Format::model_endings() {
        let lower = |name: &OsString| name.to_string_lossy().to_ascii_lowercase();
        let mut found: Vec<_> = names.iter().filter(|name| lower(name).ends_with(ending)).collect();
        // The files of a split GGUF are one model, and any of them leads to the rest.
        if ending == ".gguf" {
            found.dedup_by_key(|name| shard_stem(&lower(name)).map_or(lower(name), str::to_owned));
        }
        match found[..] {
            [] => {}
            [only] if ending == ".safetensors" && is_one_of_several(&lower(only)) => {
                bail!(FileNotFound, "the folder has the shard {only:?}, but not its index")
            }
            [only] => {
                let single = strip_suffix(only, INDEX_SUFFIX).map(|single| folder.join(single));
                return Ok(single.filter(|single| single.exists()).unwrap_or(folder.join(only)));
            }
            [first, second, ..] => bail!(
                InvalidInput,
                "the folder holds {} files such as {first:?} and {second:?}, and no index that \
                 joins them; name the one you mean",
                found.len()
            ),
        }
    }
    bail!(FileNotFound, "the folder holds no model: no safetensors, GGUF, PyTorch or NumPy file")
}

/// `stem` of `stem-00001-of-00003.extension`.
fn shard_stem(name: &str) -> Option<&str> {
    let (stem, number) = name.rsplit_once("-of-")?.0.rsplit_once('-')?;
    number.parse::<u32>().ok().map(|_| stem)
}

fn is_one_of_several(name: &str) -> bool {
    shard_stem(name).is_some() && !name.contains("-of-00001.")
}
