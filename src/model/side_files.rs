//! The files that a model needs beside its weights: its config, its tokenizer, small sub-folders.

use std::path::{Path, PathBuf};

use super::names::{ADAPTER, WeightsName};
use crate::error::Result;
use crate::format::distributed::manifest::MANIFEST;
use crate::storage::FileSystem;

/// A file or a sub-folder of more bytes or more files than this is data, and no side file.
const MOST_BYTES: u64 = 256 << 20;
const MOST_FILES: usize = 1000;

/// A file with one of these holds a whole model, for another runtime.
const EXPORT_EXTENSIONS: &[&str] =
    &["gguf", "ggml", "onnx", "onnx_data", "h5", "keras", "ot", "tflite", "mlmodel", "nemo"];

/// A file with one of these may be the weights, or else something small that goes with them.
const TENSOR_EXTENSIONS: &[&str] = &["safetensors", "bin", "pt", "pth", "ckpt", "msgpack", "npz"];

/// Stems of the weights, or of a trainer's state, beyond those that we write.
const OTHER_STEMS: &[&str] =
    &["consolidated", "flax_model", "diffusion_flax_model", "openvino_model", "optimizer"];

/// Sub-folders that are known to hold other copies of the weights, by how their names start.
const EXPORT_FOLDERS: &[&str] = &["onnx", "openvino", "coreml", "original", "checkpoint"];

/// What is looked for in a folder that cannot be listed.
const USUAL_FILES: &str = "config.json generation_config.json adapter_config.json model_index.json \
    tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json added_tokens.json \
    vocab.json vocab.txt merges.txt spiece.model sentencepiece.bpe.model chat_template.jinja \
    chat_template.json preprocessor_config.json processor_config.json hf_quant_config.json \
    quantize_config.json quant_config.json README.md LICENSE";

/// What of a folder to copy, and what is left out although it may be needed.
#[derive(Default)]
pub(crate) struct SideFiles {
    /// Relative to the folder, in order.
    pub files: Vec<PathBuf>,
    pub left_out: Vec<PathBuf>,
    /// Whether the folder could not be listed, so that there may be more.
    pub are_guessed: bool,
    pub file_system: FileSystem,
}

/// The weights that are being written, whose other copies are not side files.
pub(crate) struct Weights {
    pub name: Option<WeightsName>,
    pub bytes: u64,
}

impl SideFiles {
    /// Looks through `folder`, but for hidden files and whatever is or holds a `skipped` path.
    pub fn find(
        file_system: &FileSystem,
        folder: &Path,
        weights: &Weights,
        skipped: &[&Path],
    ) -> Result<Self> {
        let skipped: Vec<_> =
            skipped.iter().filter_map(|path| file_system.canonical(path)).collect();
        let mut found = Self { file_system: file_system.clone(), ..Self::default() };
        let usual = || {
            found.are_guessed = true;
            USUAL_FILES.split(' ').map(String::from).collect()
        };
        for entry in entries_or(file_system, folder, usual)? {
            let Some(name) = entry.file_name().map(PathBuf::from) else { continue };
            if file_system
                .canonical(&entry)
                .is_some_and(|real| skipped.iter().any(|it| it.starts_with(&real)))
            {
                continue;
            }
            let (mut files, mut visits, text) = (Vec::new(), 0, name.to_string_lossy());
            walk(file_system, &entry, &mut files, &mut visits)?;
            // The numbered folders of sentence-transformers are further layers of the model.
            let is_layer = file_system.is_dir(&entry)?
                && text.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok());
            let has_copy = files.iter().any(|(file, _)| weights.are_named_by(file));
            let has_weights = !is_layer
                && (has_copy || files.iter().any(|(file, len)| weights.may_be_in(file, *len)));
            let bytes = files.iter().fold(0, |sum: u64, (_, len)| sum.saturating_add(*len));
            let is_known_copy = (file_system.is_file(&entry)? && has_copy)
                || EXPORT_FOLDERS.iter().any(|s| text.starts_with(s));
            if !has_weights && bytes <= MOST_BYTES && visits <= MOST_FILES {
                let relative =
                    |(file, _): &(PathBuf, _)| Some(file.strip_prefix(folder).ok()?.into());
                found.files.extend(files.iter().filter_map(relative));
            } else if !(has_weights && is_known_copy) {
                found.left_out.push(name);
            }
        }
        Ok(found)
    }
}

impl Weights {
    /// Whether its name says that a file is these weights in some form, or the index of such.
    fn are_named_by(&self, file: &Path) -> bool {
        if file.file_name().is_some_and(|name| name == MANIFEST) {
            return true;
        }
        let Some(name) = WeightsName::of(file) else { return false };
        let has_our_stem = self.name.as_ref().is_some_and(|ours| ours.stem() == name.stem());
        // An adapter beside a whole model is loaded on top of it.
        let is_other_model = || {
            let is_known = name.rank().is_some() || OTHER_STEMS.contains(&name.stem());
            name.stem() != ADAPTER && (is_known || name.is_shard)
        };
        name.is_index
            || matches!(&*name.extension, "distcp" | "metadata")
            || EXPORT_EXTENSIONS.contains(&&*name.extension)
            || (TENSOR_EXTENSIONS.contains(&&*name.extension) && (has_our_stem || is_other_model()))
    }

    /// Whether a file of `len` bytes, whose name does not tell, could hold these weights.
    fn may_be_in(&self, file: &Path, len: u64) -> bool {
        let holds_tensors = |name: WeightsName| {
            TENSOR_EXTENSIONS.contains(&&*name.extension)
                && !matches!(name.stem(), ADAPTER | "training_args")
        };
        // Four bits for each 32 is as small as a copy gets.
        len >= self.bytes / 8 && WeightsName::of(file).is_some_and(holds_tensors)
    }
}

/// Adds the regular files at or under `path`, with their lengths. Links are followed, since a cache
/// is made of them, so the count of `visits` is what ends a loop.
fn walk(
    file_system: &FileSystem,
    path: &Path,
    files: &mut Vec<(PathBuf, u64)>,
    visits: &mut usize,
) -> Result<()> {
    *visits += 1;
    if let Some(len) = file_system.file_len(path)? {
        files.push((path.to_owned(), len));
    } else if *visits <= MOST_FILES && file_system.is_dir(path)? {
        match entries_or(file_system, path, Vec::new) {
            // One that cannot be listed, such as `lost+found`, is left out like one too large.
            Err(_) if file_system.is_local() => *visits += MOST_FILES,
            entries => entries?.iter().try_for_each(|it| walk(file_system, it, files, visits))?,
        }
    }
    Ok(())
}

/// What `folder` holds, in order. Hidden files include the `._name` that macOS leaves beside others.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    entries_or(&FileSystem::Local, folder, Vec::new)
}

/// Like [`entries`], for a folder that may be remote. If it cannot be listed, those of the `likely`
/// files that it has.
pub(crate) fn entries_or(
    files: &FileSystem,
    folder: &Path,
    likely: impl FnOnce() -> Vec<String>,
) -> Result<Vec<PathBuf>> {
    let probe = |name: &String| Ok(files.is_file(&folder.join(name))?.then(|| folder.join(name)));
    let mut paths = match files.list(folder)? {
        Some(paths) => paths,
        None => files.map(&likely(), probe)?.into_iter().flatten().collect(),
    };
    paths
        .retain(|path| path.file_name().is_some_and(|it| !it.as_encoded_bytes().starts_with(b".")));
    paths.sort();
    Ok(paths)
}
