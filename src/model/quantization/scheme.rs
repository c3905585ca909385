//! A model's `quantization_config`: which scheme it uses, and how each module is encoded.

use std::cell::Cell;
use std::collections::HashMap;

use indexmap::IndexMap;
use regex_lite::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::computed::WHOLE;
use crate::error::{Quoted, Result, bail, error};
use crate::limits::AllocBudget;

pub(super) const PER_TENSOR: [usize; 2] = [WHOLE, WHOLE];
pub(super) const PER_ROW: [usize; 2] = [1, WHOLE];
pub(super) const PER_COLUMN: [usize; 2] = [WHOLE, 1];

/// A JSON object whose members are parsed when they are asked for, so that the ones that do not
/// concern us cannot spoil it.
#[derive(Clone, Default, Deserialize)]
pub(super) struct Object<'j>(#[serde(borrow)] IndexMap<String, &'j RawValue>);

impl<'j> Object<'j> {
    pub fn parse(text: &'j str) -> Result<Self> {
        serde_json::from_str(text).map_err(|why| error!(Malformed, "it is no JSON object: {why}"))
    }

    /// The text of a member's value. `None` if it is absent or null.
    fn raw(&self, key: &str) -> Option<&'j str> {
        self.0.get(key).map(|&value| value.get()).filter(|text| *text != "null")
    }

    pub fn get<T: Deserialize<'j>>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.raw(key) else { return Ok(None) };
        serde_json::from_str(value)
            .map_err(|_| error!(Malformed, "{} cannot be {}", Quoted(key), Quoted(value)))
    }

    pub fn require<T: Deserialize<'j>>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| error!(Malformed, "{} is missing", Quoted(key)))
    }

    /// A name, in lower case.
    fn word(&self, key: &str) -> Result<Option<String>> {
        Ok(self.get::<String>(key)?.map(|word| word.to_lowercase()))
    }

    fn has(&self, key: &str) -> bool {
        self.raw(key).is_some()
    }

    fn is_set(&self, key: &str) -> bool {
        matches!(self.get(key), Ok(Some(true)))
    }

    /// The members of the object at `key`, which are objects themselves.
    fn objects(&self, key: &str) -> Result<IndexMap<String, Self>> {
        Ok(self.get(key)?.unwrap_or_default())
    }

    fn bits(&self, key: &str) -> Result<Option<usize>> {
        match self.get(key)? {
            Some(bits @ (0 | 9..)) => bail!(Unsupported, "{key} is {bits}, but must be 1 to 8"),
            bits => Ok(bits),
        }
    }

    /// The columns that share a scale.
    fn group(&self, key: &str) -> Result<Option<usize>> {
        let len = |len: i64| match len {
            -1 => Ok(WHOLE),
            1.. => Ok(usize::try_from(len).unwrap_or(WHOLE)),
            _ => bail!(Malformed, "{key} is {len}, but must be positive or -1"),
        };
        self.get(key)?.map(len).transpose()
    }

    /// The rows and columns that share a scale: `[128, 128]`, or in old files `"128x128"`.
    fn block(&self, key: &str) -> Result<Option<[usize; 2]>> {
        let spelled = self.get::<&str>(key).ok().flatten().and_then(|text| {
            let (rows, columns) = text.split_once('x')?;
            Some([rows.parse().ok()?, columns.parse().ok()?])
        });
        match spelled.map_or_else(|| self.get(key), |block| Ok(Some(block)))? {
            Some(block) if block.contains(&0) => bail!(Malformed, "{key} cannot be {block:?}"),
            block => Ok(block),
        }
    }
}

/// How one weight is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    /// Eight-bit floats, with a scale for each of one of these kinds of block.
    Fp8(Vec<[usize; 2]>),
    Mxfp4,
    /// ModelOpt's, in groups of this size.
    Nvfp4(usize),
    Compressed(Compressed),
    Gptq {
        bits: usize,
        group: usize,
        zeros_lack_one: bool,
    },
    Awq {
        group: usize,
        has_zeros: bool,
    },
    /// `nf4` or `fp4`, if the config says.
    BitsAndBytes(Option<String>),
}

/// One of compressed-tensors' config groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Compressed {
    pub bits: usize,
    pub is_float: bool,
    pub is_symmetric: bool,
    pub block: [usize; 2],
    pub has_global_scale: bool,
    /// The weights were saved before they were compressed, and are plain numbers.
    pub is_dense: bool,
}

/// Whose names the tensors have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    /// A weight keeps its name, and has scales beside it.
    Scaled,
    Mxfp4,
    Compressed,
    /// GPTQ and AWQ.
    QWeight,
    BitsAndBytes,
}

pub(super) struct Scheme {
    pub family: Family,
    /// Whether attention has scales for a quantized cache of keys and values.
    pub has_cache_scales: bool,
    /// These are tried in turn. A name stands for the modules within it too.
    by_name: HashMap<String, Encoding>,
    by_pattern: Vec<(Regex, Encoding)>,
    of_embeddings: Option<Encoding>,
    default: Option<Encoding>,
    /// Patterns and modules both come from files, and each pair costs time.
    matches_left: Cell<usize>,
    budget: AllocBudget,
}

/// The method that a config names, and its variant if it has several that differ in their tensors.
pub(super) fn name(config: &Object<'_>) -> Result<(String, Option<String>)> {
    let is_bitsandbytes = config.is_set("load_in_4bit") || config.is_set("load_in_8bit");
    // Old files of some libraries name no method.
    let method = match config.word("quant_method")? {
        Some(method) => method,
        None if is_bitsandbytes => "bitsandbytes".into(),
        None if config.has("quant_algo") || config.has("quantization") => "modelopt".into(),
        None if config.has("config_groups") => "compressed-tensors".into(),
        None if config.has("desc_act") || config.has("damp_percent") => "gptq".into(),
        None if config.has("w_bit") => "awq".into(),
        None if config.has("bits") && config.has("group_size") => "mlx".into(),
        None => bail!(Malformed, "its quantization config has no quant_method"),
    };
    let variant = match &*method {
        "bitsandbytes" if config.is_set("load_in_8bit") => Some("int8".into()),
        "bitsandbytes" => config.word("bnb_4bit_quant_type")?,
        "compressed-tensors" => config.word("format")?,
        "awq" => config.word("version")?.or(config.word("format")?),
        "gptq" => config.word("checkpoint_format")?.or(config.word("format")?),
        _ if method.starts_with("modelopt") => modelopt_part(config)?.word("quant_algo")?,
        _ => None,
    };
    let variant = variant.filter(|variant| *variant != method);
    Ok((method, variant))
}

/// `hf_quant_config.json` nests what `config.json` does not.
fn modelopt_part<'j>(config: &Object<'j>) -> Result<Object<'j>> {
    Ok(config.get("quantization")?.unwrap_or_else(|| config.clone()))
}

fn unknown<T>(what: &str, name: &str, known: &str) -> Result<T> {
    bail!(Unsupported, "{what} {} cannot be dequantized; {known} can", Quoted(name))
}

impl Scheme {
    pub fn parse(config: &Object<'_>) -> Result<Self> {
        let (method, variant) = name(config)?;
        let mut scheme = match (&*method, variant.as_deref()) {
            ("fp8" | "mxfp8", _) => {
                let blocks = match config.block("weight_block_size")? {
                    Some(block) => vec![block, PER_TENSOR],
                    None => vec![PER_TENSOR, PER_ROW],
                };
                Self::new(Family::Scaled, Some(Encoding::Fp8(blocks)))
            }
            // Llama 4's experts are stored transposed.
            ("fbgemm_fp8", _) => {
                Self::new(Family::Scaled, Some(Encoding::Fp8(vec![PER_ROW, PER_COLUMN])))
            }
            ("mxfp4", _) => Self::new(Family::Mxfp4, Some(Encoding::Mxfp4)),
            ("compressed-tensors", format) => Self::compressed_tensors(config, format)?,
            ("gptq", format @ (None | Some("gptq_v2"))) => Self::gptq(config, format.is_none())?,
            ("gptq", Some(other)) => return unknown("GPTQ's format", other, "gptq and gptq_v2"),
            ("awq", None | Some("gemm")) => Self::awq(config)?,
            ("awq", Some(other)) => return unknown("AWQ's version", other, "gemm"),
            ("bitsandbytes", None | Some("nf4" | "fp4")) => {
                Self::new(Family::BitsAndBytes, Some(Encoding::BitsAndBytes(variant)))
            }
            ("bitsandbytes", Some(other)) => {
                return unknown("bitsandbytes' type", other, "nf4 and fp4");
            }
            _ if method.starts_with("modelopt") => Self::modelopt(&modelopt_part(config)?)?,
            _ => {
                const KNOWN: &str = "fp8, fbgemm_fp8, mxfp4, modelopt, compressed-tensors, gptq, \
                                     awq and bitsandbytes";
                return unknown("the quantization scheme", &method, KNOWN);
            }
        };
        scheme.has_cache_scales |= config.has("kv_cache_scheme");
        Ok(scheme)
    }

    /// The encoding of a module whose tensors show it to be quantized.
    pub fn encoding(&self, module: &str) -> Result<&Encoding> {
        let parents = module.rmatch_indices('.').map(|(dot, _)| &module[..dot]).take(4);
        if let Some(named) = [module].into_iter().chain(parents).find_map(|m| self.by_name.get(m)) {
            return Ok(named);
        }
        for (pattern, encoding) in &self.by_pattern {
            let cost = pattern.as_str().len().saturating_mul(module.len() + 1);
            let Some(left) = self.matches_left.get().checked_sub(cost) else {
                bail!(LimitExceeded, "the quantization config has too many patterns to match");
            };
            self.matches_left.set(left);
            if pattern.is_match(module) {
                return Ok(encoding);
            }
        }
        // A file does not record the classes that targets name, so the module's name has to tell.
        let own_name = module.rsplit('.').next().unwrap_or(module);
        let is_embedding = own_name.contains("embed") || matches!(own_name, "wte" | "wpe");
        let by_class =
            self.of_embeddings.as_ref().filter(|_| is_embedding).or(self.default.as_ref());
        by_class.ok_or_else(|| error!(Malformed, "no part of the quantization config covers it"))
    }

    fn new(family: Family, default: Option<Encoding>) -> Self {
        Self {
            family,
            has_cache_scales: false,
            by_name: HashMap::new(),
            by_pattern: Vec::new(),
            of_embeddings: None,
            default,
            matches_left: Cell::new(u32::MAX as usize),
            budget: AllocBudget::default(),
        }
    }

    /// As with Python's `re.match`, a pattern must match at the start of a name.
    fn add_pattern(&mut self, pattern: &str, encoding: Encoding) -> Result<()> {
        // This keeps the cost of a match in step with the pattern's length, despite `{1000}`.
        let most_bytes = 4096 + 128 * pattern.len();
        self.budget.claim(most_bytes)?;
        let regex = RegexBuilder::new(&format!("^(?:{pattern})")).size_limit(most_bytes).build();
        let unusable =
            |why| error!(Unsupported, "cannot use the pattern {}: {why}", Quoted(pattern));
        self.by_pattern.push((regex.map_err(unusable)?, encoding));
        Ok(())
    }

    fn modelopt(config: &Object<'_>) -> Result<Self> {
        let encoding = |layer: &Object<'_>| {
            let groups = layer.objects("config_groups")?;
            let weights: Option<Object<'_>> =
                groups.first().map_or(Ok(None), |g| g.1.get("weights"))?;
            let group = || -> Result<_> {
                Ok(layer
                    .group("group_size")?
                    .or(weights.unwrap_or_default().group("group_size")?))
            };
            Ok(match &*layer.require::<String>("quant_algo")?.to_uppercase() {
                "FP8" => Encoding::Fp8(vec![PER_TENSOR]),
                "FP8_PER_CHANNEL_PER_TOKEN" => Encoding::Fp8(vec![PER_ROW]),
                "FP8_PB_WO" => Encoding::Fp8(vec![[group()?.unwrap_or(128); 2]]),
                "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8" => {
                    Encoding::Nvfp4(group()?.unwrap_or(16))
                }
                other => return unknown("ModelOpt's algorithm", other, "plain FP8 and NVFP4"),
            })
        };
        let mut scheme = Self::new(Family::Scaled, None);
        scheme.has_cache_scales = config.has("kv_cache_quant_algo");
        match config.word("quant_algo")?.as_deref() {
            Some("mixed_precision") => {
                for (name, layer) in config.objects("quantized_layers")? {
                    scheme.by_name.insert(name, encoding(&layer)?);
                }
            }
            Some(_) => scheme.default = Some(encoding(config)?),
            // Only the cache is quantized.
            None => {}
        }
        Ok(scheme)
    }

    fn compressed_tensors(config: &Object<'_>, format: Option<&str>) -> Result<Self> {
        let sparsity: Object<'_> = config.get("sparsity_config")?.unwrap_or_default();
        if let Some(format) = sparsity.word("format")?.filter(|format| format != "dense") {
            return unknown("compressed-tensors' sparse format", &format, "dense weights");
        }
        let transforms: Object<'_> = config.get("transform_config")?.unwrap_or_default();
        for (name, transform) in transforms.objects("config_groups")? {
            for step in transform.get::<Vec<Object<'_>>>("apply")?.unwrap_or_default() {
                if !step.require::<String>("location")?.starts_with("weight_") {
                    return unknown(
                        "a model with the transform",
                        &name,
                        "those fused into weights",
                    );
                }
            }
        }

        let mut targets = Vec::new();
        for (_, group) in config.objects("config_groups")? {
            let Some(weights) = group.get::<Object<'_>>("weights")? else { continue };
            let own_format = group.word("format")?;
            let encoding = Compressed::parse(&weights, own_format.as_deref().or(format))?;
            let names = group.get::<Vec<String>>("targets")?.unwrap_or(vec!["Linear".into()]);
            targets.extend(names.into_iter().map(|name| (name, Encoding::Compressed(encoding))));
        }
        let mut scheme = Self::new(Family::Compressed, None);
        if targets.windows(2).all(|pair| pair[0].1 == pair[1].1) {
            scheme.default = targets.pop().map(|(_, encoding)| encoding);
            return Ok(scheme);
        }
        // The library takes a target's last group, and tries patterns in the order of their text.
        for (target, encoding) in std::collections::BTreeMap::from_iter(targets) {
            let is_class = target.starts_with(char::is_uppercase) && !target.contains('.');
            match target.strip_prefix("re:") {
                Some(pattern) => scheme.add_pattern(pattern, encoding)?,
                None if !is_class => drop(scheme.by_name.insert(target, encoding)),
                None if target.contains("Embedding") => scheme.of_embeddings = Some(encoding),
                None if scheme.default.as_ref().is_some_and(|other| *other != encoding) => {
                    bail!(Unsupported, "the files do not say which modules are {}", Quoted(&target))
                }
                None => scheme.default = Some(encoding),
            }
        }
        Ok(scheme)
    }

    fn gptq(config: &Object<'_>, zeros_lack_one: bool) -> Result<Self> {
        if config.is_set("is_marlin_format") {
            return unknown("GPTQ's format", "marlin", "gptq and gptq_v2");
        }
        let bits = config.bits("bits")?.ok_or_else(|| error!(Malformed, "\"bits\" is missing"))?;
        let group = config.group("group_size")?.unwrap_or(128);
        let mut scheme =
            Self::new(Family::QWeight, Some(Encoding::Gptq { bits, group, zeros_lack_one }));
        // GPTQModel's exceptions. Those with a minus name modules that are not quantized.
        for (pattern, own) in config.objects("dynamic")? {
            if !pattern.starts_with("-:") {
                let bits = own.bits("bits")?.unwrap_or(bits);
                let group = own.group("group_size")?.unwrap_or(group);
                let pattern = pattern.strip_prefix("+:").unwrap_or(&pattern);
                scheme.add_pattern(pattern, Encoding::Gptq { bits, group, zeros_lack_one })?;
            }
        }
        Ok(scheme)
    }

    fn awq(config: &Object<'_>) -> Result<Self> {
        if let Some(backend) = config.word("backend")?.filter(|backend| backend == "llm-awq") {
            return unknown("AWQ's backend", &backend, "autoawq");
        }
        if let Some(bits) = config.bits("bits")?.or(config.bits("w_bit")?).filter(|&bits| bits != 4)
        {
            bail!(Unsupported, "AWQ of {bits} bits cannot be dequantized; that of 4 can");
        }
        let group = config.group("group_size")?.or(config.group("q_group_size")?).unwrap_or(128);
        let has_zeros = config.get("zero_point")?.unwrap_or(true);
        Ok(Self::new(Family::QWeight, Some(Encoding::Awq { group, has_zeros })))
    }
}

impl Compressed {
    fn parse(weights: &Object<'_>, format: Option<&str>) -> Result<Self> {
        let is_dense = match format.unwrap_or("naive-quantized") {
            "dense" | "fakequant" => true,
            "int-quantized"
            | "float-quantized"
            | "naive-quantized"
            | "pack-quantized"
            | "nvfp4-pack-quantized"
            | "mxfp4-pack-quantized"
            | "mxfp8-quantized"
            | "mixed-precision" => false,
            other => {
                let known = "those of integers, fp8 and fp4";
                return unknown("compressed-tensors' format", other, known);
            }
        };
        let bits = weights.bits("num_bits")?.unwrap_or(8);
        let is_float = match (weights.word("type")?.as_deref().unwrap_or("int"), bits) {
            ("int", _) => false,
            ("float", 4 | 8) => true,
            (kind, _) => {
                let known = "integers, float4 and float8";
                return unknown("compressed-tensors' type", &format!("{kind}{bits}"), known);
            }
        };
        let (strategy, group) = (weights.word("strategy")?, weights.group("group_size"));
        let missing = |key| error!(Malformed, "{key} is missing, and the strategy needs it");
        let block = match strategy.as_deref() {
            Some("tensor") => PER_TENSOR,
            Some("channel") => PER_ROW,
            Some("group" | "tensor_group") => [1, group?.ok_or_else(|| missing("group_size"))?],
            Some("block") => {
                weights.block("block_structure")?.ok_or_else(|| missing("block_structure"))?
            }
            None => group?.map_or(PER_TENSOR, |group| [1, group]),
            Some(other) => {
                let known = "tensor, channel, group, tensor_group and block";
                return unknown("compressed-tensors' strategy", other, known);
            }
        };
        let is_symmetric = weights.get("symmetric")?.unwrap_or(true);
        let has_global_scale = strategy.as_deref() == Some("tensor_group");
        Ok(Self { bits, is_float, is_symmetric, block, has_global_scale, is_dense })
    }
}
