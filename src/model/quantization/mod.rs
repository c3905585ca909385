//! Scaled and packed weights: models whose `config.json` says how to turn their tensors into numbers.

mod computed;
mod scheme;
#[cfg(test)]
mod tests;
mod weights;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use self::scheme::{Family, Object, Scheme};
use self::weights::{is_code, is_fp8, module_of, own_name, weight_at};
use super::config::{CONFIG, Config};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail, error};
use crate::format::{Entry, Format};
use crate::limits::AllocBudget;
use crate::storage::FileSystem;
use crate::store::Store;

/// The keys under which `config.json` has the scheme.
pub(crate) const KEYS: [&str; 2] = ["quantization_config", "compression_config"];

/// Where ModelOpt, AutoGPTQ and AutoAWQ write the scheme too, and once wrote it alone.
pub(crate) const OWN_FILES: [&str; 3] =
    ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];

/// The quantization config of a model, and the file that has it.
struct Declared {
    path: PathBuf,
    text: String,
    /// GPT-2's layers keep their weights as `[in, out]`, and quantizers store them transposed.
    has_conv1d: bool,
}

impl Store {
    /// The quantization scheme that the model's `config.json` names, such as `fp8`, `gptq` or
    /// `bitsandbytes nf4`, whether or not it can be [dequantized](crate::OpenOptions::dequantize)
    /// or has been. It reads that file, and fails if it is malformed.
    pub fn quantization(&self) -> Result<Option<String>> {
        let Some(Declared { path, text, .. }) = Declared::beside(self)? else { return Ok(None) };
        match Object::parse(&text).and_then(|config| scheme::name(&config)) {
            Ok((method, Some(variant))) => Ok(Some(format!("{method} {variant}"))),
            Ok((method, None)) => Ok(Some(method)),
            Err(error) => Err(error.in_file(&*path)),
        }
    }
}

impl Declared {
    fn beside(store: &Store) -> Result<Option<Self>> {
        let Some(weights) = store.inventory().location().filter(|_| is_model(store)) else {
            return Ok(None);
        };
        let read = |path: &Path| read(&store.inventory().file_system, path);
        let path = weights.with_file_name(CONFIG);
        let model = read(&path)?;
        let value = |key| model.as_ref()?.values(key).find(|text| !matches!(*text, "null" | "{}"));
        let has_conv1d = value("model_type").is_some_and(|kind| {
            matches!(kind.trim_matches('"'), "gpt2" | "openai-gpt" | "imagegpt")
        });
        if let Some(text) = KEYS.into_iter().find_map(value) {
            return Ok(Some(Self { path, text: text.to_owned(), has_conv1d }));
        }
        for path in OWN_FILES.map(|name| weights.with_file_name(name)) {
            if let Some(own) = read(&path)? {
                return Ok(Some(Self { path, text: own.text().to_owned(), has_conv1d }));
            }
        }
        // Early MLX models have only this key, which other configs use for other things.
        let is_mlx = |text: &&str| text.contains("\"bits\"") && text.contains("\"group_size\"");
        let mlx = value("quantization").filter(is_mlx);
        Ok(mlx.map(|text| Self { path, text: text.to_owned(), has_conv1d }))
    }

    fn is_conv1d(&self, module: &str) -> bool {
        self.has_conv1d && matches!(own_name(module), "c_attn" | "q_attn" | "c_proj" | "c_fc")
    }
}

/// `None` if there is no such file.
fn read(file_system: &FileSystem, path: &Path) -> Result<Option<Config>> {
    let unusable = || error!(Malformed, "it cannot be read as a JSON object").in_file(path);
    let read = || Config::read_in(file_system, path)?.ok_or_else(unusable);
    file_system.is_file(path)?.then(read).transpose()
}

/// The model as it would be unquantized. One that is not quantized is given back as it is.
pub(crate) fn dequantize(store: Store) -> Result<Store> {
    let Some(config) = Declared::beside(&store)? else {
        return check_unquantized(&store).map(|()| store);
    };
    let scheme = Object::parse(&config.text).and_then(|config| Scheme::parse(&config));
    let scheme = scheme.map_err(|error| error.in_file(&*config.path))?;
    let blame = |index| {
        let inventory = store.inventory();
        move |error| inventory.blame(index, error)
    };

    let (mut weights, mut budget) = (Vec::new(), AllocBudget::default());
    for index in 0..store.len() {
        let Some(mut weight) = weight_at(&store, &scheme, index).map_err(blame(index))? else {
            continue;
        };
        budget.claim(16 * AllocBudget::ITEM + weight.name.len())?;
        if matches!(scheme.family, Family::QWeight | Family::BitsAndBytes)
            && config.is_conv1d(module_of(&weight.name))
        {
            weight.tensor = weight.tensor.transpose(0, 1).map_err(blame(index))?;
        }
        weights.push(weight);
    }

    let used: HashSet<usize> = weights.iter().flat_map(|weight| &weight.inputs).copied().collect();
    let modules: HashSet<&str> = weights.iter().map(|weight| module_of(&weight.name)).collect();
    let mut kept = Vec::new();
    for index in (0..store.len()).filter(|index| !used.contains(index)) {
        let entry = store.catalog().entry(index);
        let is_quantized = modules.contains(module_of(entry.name));
        if !is_for_activations(entry.name, is_quantized, scheme.has_cache_scales) {
            check_plain(entry.name, entry.dtype, scheme.family).map_err(blame(index))?;
            kept.push(index);
        }
    }
    let path = store.path().map(Path::to_owned);
    store.with_derived(&kept, weights).map_err(|error| error.in_file(path.as_deref()))
}

/// Fails if a model with no scheme has codes, which its user would take for weights.
fn check_unquantized(store: &Store) -> Result<()> {
    const SCALES: [&str; 5] = ["scale", "scales", "scale_weight", "qscale_weight", "SCB"];
    let holds_codes = |&index: &usize| {
        let Entry { name, dtype, .. } = store.catalog().entry(index);
        let has = |stem: &str, ending: &str| store.contains(&format!("{stem}{ending}"));
        let own = own_name(name);
        let has_scales = || {
            ["_scale_inv", "_scale", ".absmax"].iter().any(|ending| has(name, ending))
                || name.strip_suffix("blocks").is_some_and(|stem| has(stem, "scales"))
                || own == "weight"
                    && SCALES.iter().any(|it| has(&name[..name.len() - own.len()], it))
        };
        matches!(own, "qweight" | "weight_packed") || is_code(dtype) && has_scales()
    };
    let Some(index) = (0..store.len()).filter(|_| is_model(store)).find(holds_codes) else {
        return Ok(());
    };
    let error = error!(
        Unsupported,
        "it is quantized, but no {CONFIG} beside the weights has a quantization_config to say how"
    );
    Err(store.inventory().blame(index, error))
}

fn is_model(store: &Store) -> bool {
    matches!(store.format(), Format::Safetensors | Format::Torch)
}

/// Whether a tensor only says how to quantize activations, or the cache of keys and values.
fn is_for_activations(name: &str, module_is_quantized: bool, has_cache_scales: bool) -> bool {
    match own_name(name) {
        "q_scale" | "k_scale" | "v_scale" | "kv_scale" | "q_zero_point" | "k_zero_point"
        | "v_zero_point" => module_is_quantized || has_cache_scales,
        "input_scale" | "input_zero_point" | "input_global_scale" | "input_scale_ub"
        | "output_scale" | "output_zero_point" | "qscale_act" | "k_bias" | "v_bias" => {
            module_is_quantized
        }
        own => module_is_quantized && own.ends_with("activation_scale"),
    }
}

/// Fails for a tensor that belongs to no weight and cannot pass as one of the unquantized model.
fn check_plain(name: &str, dtype: DType, family: Family) -> Result<()> {
    let own = own_name(name);
    if is_fp8(dtype) && !own.contains("scale") || is_code(dtype) && own == "weight" {
        let scales = match family {
            Family::BitsAndBytes => ".absmax",
            Family::Scaled => "_scale_inv or _scale",
            _ => "_scale",
        };
        bail!(Malformed, "it is {dtype}, but has no scales: no tensor has its name with {scales}");
    }
    let is_orphan = match family {
        Family::Scaled | Family::Compressed => {
            let endings = ["_scale_inv", "weight_scale", "weight_scale_2", "qscale_weight"];
            endings.iter().any(|ending| own.ends_with(ending)) || own == "pre_quant_scale"
        }
        Family::Mxfp4 => own.ends_with("proj_scales") || own == "weight_scales",
        Family::QWeight => matches!(own, "qzeros" | "g_idx"),
        Family::BitsAndBytes => matches!(own, "absmax" | "quant_map" | "nested_absmax" | "SCB"),
    };
    if is_orphan || matches!(own, "qweight" | "weight_packed") {
        bail!(Malformed, "it belongs to no weight that the config's scheme can dequantize");
    }
    if family == Family::QWeight && own == "scales" {
        log::warn!(
            target: "tensorfile",
            "{} is kept: it scales an activation, and the unquantized model has no place for it",
            Quoted(name)
        );
    }
    Ok(())
}
