//! Finding the weights that a path means, when it names a model's folder or a pipeline's.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::names::{WeightsName, index_beside};
use super::side_files::entries;
use crate::error::{Error, ErrorKind, Result, bail, suggest};
use crate::format::shard_index::stays_inside;
use crate::format::{Format, INDEX_SUFFIX, strip_suffix};
use crate::storage::{folder_of, hub_cache};

/// The names that `transformers` and `diffusers` look for, in their order.
const USUAL_NAMES: &[&str] = &["model.safetensors", "diffusion_pytorch_model.safetensors"];

/// Lists the components of a diffusers pipeline.
const PIPELINE_INDEX: &str = "model_index.json";

pub(crate) fn is_index_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The file or the index that `path` stands for. A `variant` chooses among a folder's weights.
pub(crate) fn resolve(path: &Path, variant: Option<&str>) -> Result<PathBuf> {
    match (path.is_dir(), variant) {
        (true, None) => model_in(&current_snapshot(path)),
        (true, Some(variant)) => variant_in(&current_snapshot(path), variant),
        (false, _) => Ok(file_or_index(path).unwrap_or(path.to_owned())),
    }
}

/// The folders of a diffusers pipeline that hold weights, each with whether it has the `variant`.
/// Anything else has none.
pub(crate) fn components(path: &Path, variant: Option<&str>) -> Result<Vec<(PathBuf, bool)>> {
    let root = current_snapshot(path);
    let Some(index) = Config::read(&root.join(PIPELINE_INDEX)) else { return Ok(Vec::new()) };
    let names = index.keys().filter(|name| stays_inside(name) && !name.contains('/'));
    let mut found = Vec::new();
    for folder in names.map(|name| root.join(name)).filter(|folder| folder.is_dir()) {
        let has_variant = variant.is_some_and(|variant| variant_in(&folder, variant).is_ok());
        let is_weights = |file: &PathBuf| WeightsName::of(file).is_some_and(|n| is_weights(&n));
        if has_variant || entries(&folder)?.iter().any(is_weights) {
            found.push((folder, has_variant));
        }
    }
    match (variant, found.first()) {
        (Some(variant), Some((first, _))) if found.iter().all(|(_, has_variant)| !has_variant) => {
            variant_in(first, variant).map(|_| found).map_err(|error| error.in_file(path))
        }
        _ => Ok(found),
    }
}

/// `path` if it is there, or else its index if that is.
pub(crate) fn file_or_index(path: &Path) -> Option<PathBuf> {
    [path.to_owned(), index_beside(path)].into_iter().find(|path| path.exists())
}

/// `path`, or if that is not there, a file whose name differs only in the case of its extension.
pub(crate) fn with_extension_in_any_case(path: PathBuf) -> PathBuf {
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

/// Whether links lead from `file` to somewhere that is not the `model`'s: its folder, the folder
/// that it is a link into, or the blobs of its cache. A missing file leads nowhere.
pub(crate) fn links_away_from(model: &Path, file: &Path) -> bool {
    let Ok(file) = fs::canonicalize(file) else { return false };
    let in_folder =
        |folder: PathBuf| file.starts_with(&folder) || hub_cache::is_blob_of(&folder, &file);
    !fs::canonicalize(folder_of(model)).is_ok_and(in_folder)
        && !fs::canonicalize(model).is_ok_and(|model| file.starts_with(folder_of(&model)))
}

/// The snapshot that a repository's folder in a Hugging Face cache points to, or else `folder`.
pub(crate) fn current_snapshot(folder: &Path) -> PathBuf {
    let commit = fs::read_to_string(folder.join("refs/main")).ok();
    let commit = commit.as_deref().map(str::trim).filter(|commit| stays_inside(commit));
    let snapshot = commit.map(|commit| folder.join("snapshots").join(commit));
    snapshot.filter(|snapshot| snapshot.is_dir()).unwrap_or_else(|| folder.to_owned())
}

/// The file, or the index, of the model in `folder`.
fn model_in(folder: &Path) -> Result<PathBuf> {
    if let Some(found) = USUAL_NAMES.iter().find_map(|name| file_or_index(&folder.join(name))) {
        return Ok(found);
    }
    let files = entries(folder)?;
    let names: Vec<OsString> = files.iter().filter_map(|f| Some(f.file_name()?.into())).collect();
    // The shards of a variant would pass for several models.
    let indexes =
        files.iter().filter_map(|file| WeightsName::of(file)).filter(|name| name.is_index);
    if let [only] = &Vec::from_iter(indexes)[..]
        && let Some(variant) = only.variant()
        && files
            .iter()
            .filter_map(|file| WeightsName::of(file))
            .filter(is_weights)
            .all(|name| name.base == only.base)
    {
        return variant_in(folder, variant);
    }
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
    if folder.join(PIPELINE_INDEX).is_file() {
        bail!(
            FileNotFound,
            "the folder holds no model of its own, but a diffusers pipeline; name a component's \
             folder, or convert the pipeline to a folder"
        );
    }
    bail!(
        FileNotFound,
        "the folder holds no model: no safetensors, GGUF, PyTorch, NumPy or ONNX file"
    )
}

/// Like [`model_in`], for weights such as `model.fp16.safetensors`.
fn variant_in(folder: &Path, variant: &str) -> Result<PathBuf> {
    let files =
        entries(folder)?.into_iter().filter_map(|file| Some((WeightsName::of(&file)?, file)));
    let files: Vec<_> = files.filter(|(name, _)| is_weights(name) && !name.is_shard).collect();
    let is_it =
        |name: &WeightsName| name.base.rsplit_once('.').is_some_and(|(_, end)| end == variant);
    let best = files.iter().filter(|(name, _)| is_it(name)).min_by_key(|(name, _)| {
        (name.extension != "safetensors", name.rank().unwrap_or(usize::MAX), name.is_index)
    });
    best.map(|(_, file)| file.clone()).ok_or_else(|| {
        let advice = suggest(variant, files.iter().filter_map(|(name, _)| name.variant()));
        Error::new(
            ErrorKind::FileNotFound,
            format!("the folder has no variant {variant:?}; {advice}"),
        )
    })
}

fn is_weights(name: &WeightsName) -> bool {
    matches!(&*name.extension, "safetensors" | "bin")
}

/// `stem` of `stem-00001-of-00003.extension`.
fn shard_stem(name: &str) -> Option<&str> {
    let (stem, number) = name.rsplit_once("-of-")?.0.rsplit_once('-')?;
    number.parse::<u32>().ok().map(|_| stem)
}

fn is_one_of_several(name: &str) -> bool {
    shard_stem(name).is_some() && !name.contains("-of-00001.")
}
