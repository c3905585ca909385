//! Finding the weights that a path means, when it names a model's folder or a pipeline's.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::names::{WeightsName, index_beside_in, usual_names};
use super::side_files::entries_or;
use crate::error::{Error, ErrorKind, Result, bail, suggest};
use crate::format::shard_index::stays_inside;
use crate::format::{Format, INDEX_SUFFIX, strip_suffix};
use crate::storage::remote::is_safe;
use crate::storage::{FileSystem, folder_of, hub_cache};

/// The names that `transformers` and `diffusers` look for, in their order.
const USUAL_NAMES: &[&str] = &["model.safetensors", "diffusion_pytorch_model.safetensors"];

/// Lists the components of a diffusers pipeline.
const PIPELINE_INDEX: &str = "model_index.json";

pub(crate) fn is_index_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The file or the index that `path` stands for. A `variant` chooses among a folder's weights.
pub(crate) fn resolve(path: &Path, variant: Option<&str>) -> Result<PathBuf> {
    resolve_in(&FileSystem::Local, path, variant)
}

/// Like [`resolve`], for a path that may be remote.
pub(crate) fn resolve_in(
    files: &FileSystem,
    path: &Path,
    variant: Option<&str>,
) -> Result<PathBuf> {
    match (is_folder(files, path)?, variant) {
        (true, None) => model_in(files, &current_snapshot(files, path)),
        (true, Some(variant)) => variant_in(files, &current_snapshot(files, path), variant),
        (false, _) => Ok(file_or_index_in(files, path)?.unwrap_or(path.to_owned())),
    }
}

/// Whether the name is that of a file of tensors, or of an index.
pub(crate) fn names_a_file(path: &Path) -> bool {
    Format::named_by(path).is_some() || is_index_name(path)
}

/// Where nothing can be listed, a remote name that is missing is taken for what it looks like.
pub(crate) fn is_folder(files: &FileSystem, path: &Path) -> Result<bool> {
    Ok(files.is_dir(path)?
        && (files.is_local()
            || files.is_root(path)
            || !names_a_file(path)
            || files.list(path)?.is_some()))
}

/// What `folder` holds. If it cannot be listed, the weights that it has under the usual names.
fn entries(files: &FileSystem, folder: &Path, variant: Option<&str>) -> Result<Vec<PathBuf>> {
    let others = ["model.gguf", "model.onnx", "model.npz", "model.pt", "model.pth", PIPELINE_INDEX];
    let others = others.into_iter().filter(|_| variant.is_none()).map(String::from);
    entries_or(files, folder, || usual_names(variant).into_iter().chain(others).collect())
}

/// The folders of a diffusers pipeline that hold weights, each with whether it has the `variant`.
/// Anything else has none.
pub(crate) fn components(
    files: &FileSystem,
    path: &Path,
    variant: Option<&str>,
) -> Result<Vec<(PathBuf, bool)>> {
    let root = current_snapshot(files, path);
    let index = is_folder(files, path)?.then(|| Config::read_in(files, &root.join(PIPELINE_INDEX)));
    let Some(index) = index.transpose()?.flatten() else { return Ok(Vec::new()) };
    let names = index.keys().filter(|name| stays_inside(name) && !name.contains('/'));
    // Keys such as `_class_name` are not worth a request.
    let names = names.filter(|name| files.is_local() || is_safe(name) && !name.starts_with('_'));
    let mut found = Vec::new();
    for folder in names.map(|name| root.join(name)) {
        if !files.is_dir(&folder)? {
            continue;
        }
        let has_variant = match variant.map(|variant| variant_in(files, &folder, variant)) {
            Some(Err(error)) if error.kind() != ErrorKind::FileNotFound => return Err(error),
            found => found.is_some_and(|found| found.is_ok()),
        };
        let is_weights = |file: &PathBuf| WeightsName::of(file).is_some_and(|n| is_weights(&n));
        if has_variant || entries(files, &folder, None)?.iter().any(is_weights) {
            found.push((folder, has_variant));
        }
    }
    match (variant, found.first()) {
        (Some(variant), Some((first, _))) if found.iter().all(|(_, has_variant)| !has_variant) => {
            variant_in(files, first, variant).map(|_| found).map_err(|error| error.in_file(path))
        }
        _ => Ok(found),
    }
}

/// `path` if it is there, or else its index if that is.
pub(crate) fn file_or_index(path: &Path) -> Option<PathBuf> {
    file_or_index_in(&FileSystem::Local, path).ok()?
}

pub(crate) fn file_or_index_in(files: &FileSystem, path: &Path) -> Result<Option<PathBuf>> {
    if files.exists(path)? {
        return Ok(Some(path.to_owned()));
    }
    let index = index_beside_in(files, path)?;
    Ok(files.exists(&index)?.then_some(index))
}

/// `path`, or if that is not there, a file whose name differs only in the case of its extension.
pub(crate) fn with_extension_in_any_case(files: &FileSystem, path: PathBuf) -> Result<PathBuf> {
    if files.exists(&path)? {
        return Ok(path);
    }
    let parts = |path: &Path| {
        (path.file_stem().map(OsStr::to_owned), path.extension().map(OsStr::to_ascii_lowercase))
    };
    let siblings = files.list(folder_of(&path)).ok().flatten().unwrap_or_default();
    let matches = siblings.into_iter().filter(|other| parts(other) == parts(&path));
    Ok(matches.min().unwrap_or(path))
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
pub(crate) fn current_snapshot(files: &FileSystem, folder: &Path) -> PathBuf {
    let commit =
        files.is_local().then(|| fs::read_to_string(folder.join("refs/main")).ok()).flatten();
    let commit = commit.as_deref().map(str::trim).filter(|commit| stays_inside(commit));
    let snapshot = commit.map(|commit| folder.join("snapshots").join(commit));
    snapshot.filter(|snapshot| snapshot.is_dir()).unwrap_or_else(|| folder.to_owned())
}

/// The file, or the index, of the model in `folder`.
fn model_in(file_system: &FileSystem, folder: &Path) -> Result<PathBuf> {
    for name in USUAL_NAMES {
        if let Some(found) = file_or_index_in(file_system, &folder.join(name))? {
            return Ok(found);
        }
    }
    let files = entries(file_system, folder, None)?;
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
        return variant_in(file_system, folder, variant);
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
                return Ok(match single {
                    Some(single) if file_system.exists(&single)? => single,
                    _ => folder.join(only),
                });
            }
            [first, second, ..] => bail!(
                InvalidInput,
                "the folder holds {} files such as {first:?} and {second:?}, and no index that \
                 joins them; name the one you mean",
                found.len()
            ),
        }
    }
    if file_system.is_file(&folder.join(PIPELINE_INDEX))? {
        bail!(
            FileNotFound,
            "the folder holds no model of its own, but a diffusers pipeline; name a component's \
             folder, or convert the pipeline to a folder"
        );
    }
    if file_system.list(folder)?.is_none() {
        bail!(
            FileNotFound,
            "there is no such file, nor a folder with a model under a usual name such as \
             model.safetensors; the folder cannot be listed, so name the file"
        );
    }
    bail!(
        FileNotFound,
        "the folder holds no model: no safetensors, GGUF, PyTorch, NumPy or ONNX file"
    )
}

/// Like [`model_in`], for weights such as `model.fp16.safetensors`.
fn variant_in(files: &FileSystem, folder: &Path, variant: &str) -> Result<PathBuf> {
    let files = entries(files, folder, Some(variant))?
        .into_iter()
        .filter_map(|file| Some((WeightsName::of(&file)?, file)));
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
