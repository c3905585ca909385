//! The names that weights go by, such as `model.fp16-00001-of-00002.safetensors`.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::format::INDEX_SUFFIX;
use crate::storage::FileSystem;

/// The stems that some library looks for, best first, each with its stem as safetensors.
const STEMS: &[(&str, &str)] = &[
    ("model", "model"),
    ("diffusion_pytorch_model", "diffusion_pytorch_model"),
    ("pytorch_model", "model"),
    (ADAPTER, ADAPTER),
    ("pytorch_lora_weights", "pytorch_lora_weights"),
    ("learned_embeds", "learned_embeds"),
    ("open_clip_model", "open_clip_model"),
    ("open_clip_pytorch_model", "open_clip_model"),
];

/// The stem of a peft adapter's weights.
pub(crate) const ADAPTER: &str = "adapter_model";

/// The name of a file of weights, of a shard or of an index, taken apart.
pub(crate) struct WeightsName {
    /// What the file, its shards and its index share, such as `model.fp16`.
    pub base: String,
    /// That of the weights, in lower case.
    pub extension: String,
    pub is_index: bool,
    pub is_shard: bool,
}

impl WeightsName {
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let index = name.strip_suffix("json").and_then(|name| name.rsplit_once(".index."));
        let (file, variant) = index.unwrap_or((name, ""));
        let (base, extension) = file.rsplit_once('.')?;
        let shard = without_number(base);
        let is_shard = shard.is_some();
        let base = shard.unwrap_or_else(|| match variant.trim_end_matches('.') {
            "" => base.to_owned(),
            variant => format!("{base}.{variant}"),
        });
        let extension = extension.to_ascii_lowercase();
        Some(Self { base, extension, is_index: index.is_some(), is_shard })
    }

    /// The base up to its first dot.
    pub fn stem(&self) -> &str {
        self.base.split('.').next().unwrap_or_default()
    }

    pub fn variant(&self) -> Option<&str> {
        self.rank().and(self.base.split_once('.')).map(|(_, variant)| variant)
    }

    /// The stem's place among those that libraries look for.
    pub fn rank(&self) -> Option<usize> {
        STEMS.iter().position(|&(stem, _)| stem == self.stem())
    }

    /// The name under which their consumer looks for these weights as safetensors.
    pub fn as_safetensors(&self) -> Option<String> {
        let variant = &self.base[self.stem().len()..];
        self.rank().map(|rank| format!("{}{variant}.safetensors", STEMS[rank].1))
    }

    /// Whether these are the weights that a `config.json` beside them describes.
    pub fn is_configured(&self) -> bool {
        matches!(self.stem(), "model" | "pytorch_model" | "diffusion_pytorch_model")
    }
}

/// `base` without its `-00001-of-00003`, if it has one.
fn without_number(base: &str) -> Option<String> {
    let (head, tail) = base.rsplit_once("-of-")?;
    let (stem, number) = head.rsplit_once('-')?;
    let rest = tail.trim_start_matches(|c: char| c.is_ascii_digit());
    (number.parse::<u32>().is_ok() && rest.len() < tail.len()).then(|| format!("{stem}{rest}"))
}

/// The names that weights usually have, of a `variant` if one is given, best first.
pub(crate) fn usual_names(variant: Option<&str>) -> Vec<String> {
    let variant = variant.map(|variant| format!(".{variant}")).unwrap_or_default();
    let files = STEMS.iter().map(|&(stem, as_safetensors)| match stem == as_safetensors {
        true => (stem, "safetensors"),
        false => (stem, "bin"),
    });
    let files = files.chain([("diffusion_pytorch_model", "bin"), (ADAPTER, "bin")]);
    let names = files.flat_map(|(stem, extension)| {
        let index = format!("{stem}.{extension}.index{variant}.json");
        let is_sharded = stem == "model" || stem.ends_with("pytorch_model");
        [Some(format!("{stem}{variant}.{extension}")), is_sharded.then_some(index)]
    });
    names.flatten().collect()
}

/// The index that stands for `file` when it is in shards. A variant's is like
/// `model.safetensors.index.fp16.json`, unless it is there already under the plain form of name.
pub(crate) fn index_beside(file: &Path) -> PathBuf {
    index_of(file, is_usual_variant)
}

/// Like [`index_beside`], for a file that may be remote.
pub(crate) fn index_beside_in(files: &FileSystem, file: &Path) -> Result<PathBuf> {
    index_in(files, file, is_usual_variant)
}

/// In a path that the caller chose, only these are taken for variants: `model.v2` is just a name.
pub(crate) fn is_usual_variant(text: &str) -> bool {
    matches!(text, "fp8" | "fp16" | "bf16" | "fp32" | "ema" | "non_ema")
}

/// Like [`index_beside`], for a caller that knows what is a variant.
pub(crate) fn index_of(file: &Path, is_variant: impl Fn(&str) -> bool) -> PathBuf {
    index_in(&FileSystem::Local, file, is_variant).expect("a local file is there or not")
}

fn index_in(files: &FileSystem, file: &Path, is_variant: impl Fn(&str) -> bool) -> Result<PathBuf> {
    let plain = file.with_added_extension(&INDEX_SUFFIX[1..]);
    if let Some(name) = WeightsName::of(file).filter(|name| !name.is_shard)
        && let Some(variant) = name.variant()
    {
        let (stem, extension) = (name.stem(), &name.extension);
        let index = file.with_file_name(format!("{stem}.{extension}.index.{variant}.json"));
        if files.exists(&index)? || (is_variant(variant) && !files.exists(&plain)?) {
            return Ok(index);
        }
    }
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_name_leads_to_the_same_weights() {
        for (name, wanted) in [
            ("pytorch_model.bin.index.json", Some("model.safetensors")),
            ("pytorch_model.bin.index.fp16.json", Some("model.fp16.safetensors")),
            ("model.fp16-00001-of-00002.safetensors", Some("model.fp16.safetensors")),
            ("model-00001-of-00002.fp16.safetensors", Some("model.fp16.safetensors")),
            ("adapter_model.bin", Some("adapter_model.safetensors")),
            ("llama-3.1.safetensors", None),
        ] {
            assert_eq!(WeightsName::of(name.as_ref()).unwrap().as_safetensors().as_deref(), wanted);
        }
    }

    #[test]
    fn only_a_variant_moves_in_the_name_of_an_index() {
        for (file, index) in [
            ("model.fp16.safetensors", "model.safetensors.index.fp16.json"),
            ("model.v2.safetensors", "model.v2.safetensors.index.json"),
            ("run.fp16.safetensors", "run.fp16.safetensors.index.json"),
        ] {
            assert_eq!(index_beside(file.as_ref()), Path::new(index));
        }
    }
}
