//! `model.safetensors.index.json` and its kin, which say which shard holds each tensor.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path};

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::json::{Pairs, decode_text, expect_room_to_parse};
use super::{Input, Metadata};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::limits::{Limits, within};

pub(crate) const INDEX_SUFFIX: &str = ".index.json";

pub(crate) const TOTAL_SIZE: &str = "total_size";
const TOTAL_PARAMETERS: &str = "total_parameters";

#[derive(Clone, Debug, Default)]
pub(crate) struct ShardIndex {
    /// Each tensor's name and its shard's, which is known not to leave the index's folder.
    pub weight_map: Vec<(String, String)>,
    /// The bytes of all the tensors.
    pub total_size: Option<u64>,
    /// What is under `metadata`, but for the total size, as it was written.
    notes: BTreeMap<String, Box<RawValue>>,
    /// Whatever else the index holds, as it was written.
    others: BTreeMap<String, Box<RawValue>>,
}

impl ShardIndex {
    pub fn is_likely(head: &[u8]) -> bool {
        decode_text(head).trim_start().starts_with('{')
    }

    pub fn parse(input: &Input<'_>) -> Result<Self> {
        let (limits, len) = (input.limits, input.source.len());
        within!(limits.header_bytes, len, "bytes of index")?;
        let bytes = input.source.read_vec(0, len)?;
        expect_room_to_parse(&bytes)?;
        let malformed = |cause: serde_json::Error| match cause.is_eof() {
            true => error!(Truncated, "the shard index is cut short: {cause}"),
            false => error!(Malformed, "the shard index is not valid: {cause}"),
        };
        let mut others: BTreeMap<String, Box<RawValue>> =
            serde_json::from_str(&decode_text(&bytes)).map_err(malformed)?;
        let Some(weight_map) = others.remove("weight_map") else {
            bail!(UnknownFormat, "this is JSON, but not a shard index: it has no \"weight_map\"");
        };
        let Pairs::<String, String>(pairs) =
            serde_json::from_str(weight_map.get()).map_err(malformed)?;
        let mut weight_map = pairs?;
        within!(limits.tensors, weight_map.len(), "tensors")?;
        if let Some((_, shard)) = weight_map.iter().find(|(_, shard)| !stays_inside(shard)) {
            bail!(Malformed, "the shard name {} would leave the model's folder", Quoted(shard));
        }
        // Under two spellings a shard would be opened twice, and be locked against itself.
        for (_, shard) in weight_map.iter_mut().filter(|(_, shard)| shard.contains('/')) {
            let parts = shard.split('/').filter(|part| !matches!(*part, "" | "."));
            *shard = parts.collect::<Vec<_>>().join("/");
        }
        let notes =
            others.remove("metadata").and_then(|notes| serde_json::from_str(notes.get()).ok());
        let mut notes: BTreeMap<_, Box<RawValue>> = notes.unwrap_or_default();
        let total_size = notes.remove(TOTAL_SIZE).and_then(|size| size.get().parse().ok());
        Ok(Self { weight_map, total_size, notes, others })
    }

    /// The shards' names, each once and in order.
    pub fn shards(&self) -> Vec<&str> {
        let mut shards: Vec<&str> = self.weight_map.iter().map(|(_, shard)| &**shard).collect();
        shards.sort_unstable();
        shards.dedup();
        shards
    }

    /// If the names in the index's folder lack one of its shards, yet include every shard of another
    /// set of the same model, says that the index is stale.
    pub fn stale_among(&self, names: &HashSet<String>) -> Option<Error> {
        let missing = self.shards().into_iter().find(|shard| !names.contains(*shard))?;
        let (stem, _, own_count, extension) = numbered(missing)?;
        let mut sets = BTreeMap::<u32, BTreeMap<u32, &str>>::new();
        for name in names {
            if let Some((other_stem, number, count, other_extension)) = numbered(name)
                && (other_stem, other_extension) == (stem, extension)
                && (count != own_count && number <= count)
            {
                sets.entry(count).or_default().insert(number, name);
            }
        }
        // Most writers count from 1, and a few from 0.
        let is_complete = |(count, set): &(u32, BTreeMap<u32, &str>)| {
            set.range(1..).count() == *count as usize
                || set.range(..count).count() == *count as usize
        };
        let (count, set) = sets.into_iter().find(is_complete)?;
        Some(error!(
            FileNotFound,
            "the index is stale: the shard {} is missing, but the folder has a complete set of \
             {count}, from {}; get the index that goes with them",
            Quoted(missing),
            Quoted(set.values().next()?)
        ))
    }

    /// Text stays text, and anything else is given as its JSON.
    pub fn metadata(&self) -> Metadata {
        let text = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
        self.notes.iter().map(|(key, value)| (key, text(value.get()))).collect()
    }

    /// Sets or removes a key of the metadata.
    pub fn set_note(&mut self, key: &str, text: Option<&str>) {
        match text {
            Some(text) => self.notes.insert(key.to_owned(), to_raw(&text)),
            None => self.notes.remove(key),
        };
    }

    /// The count of parameters, which `transformers` records.
    pub fn total_parameters(&self) -> Option<u64> {
        self.notes.get(TOTAL_PARAMETERS)?.get().parse().ok()
    }

    pub fn set_total_parameters(&mut self, count: u64) {
        self.notes.insert(TOTAL_PARAMETERS.to_owned(), to_raw(&count));
    }

    /// Fails if the default limits would refuse the result.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        #[derive(serde::Serialize)]
        #[serde(untagged)]
        enum Field<'a> {
            Raw(&'a RawValue),
            Notes(&'a BTreeMap<String, Box<RawValue>>),
            Weights(IndexMap<&'a String, &'a String>),
        }
        let mut notes = self.notes.clone();
        notes.extend(self.total_size.map(|size| (TOTAL_SIZE.to_owned(), to_raw(&size))));
        let others = self.others.iter().map(|(key, value)| (&**key, Field::Raw(value)));
        let weights = Field::Weights(self.weight_map.iter().map(|(k, v)| (k, v)).collect());
        let ours = [("metadata", Field::Notes(&notes)), ("weight_map", weights)];
        let index: BTreeMap<_, _> = others.chain(ours).collect();
        let mut json = serde_json::to_vec_pretty(&index).expect("the keys are text");
        json.push(b'\n');
        let limits = Limits::default();
        within!(limits.header_bytes, json.len(), "bytes of index")?;
        Ok(json)
    }
}

/// The stem, number, count and extension of `stem-00001-of-00003.extension`.
fn numbered(name: &str) -> Option<(&str, u32, u32, &str)> {
    let (start, end) = name.rsplit_once("-of-")?;
    let ((stem, number), (count, extension)) = (start.rsplit_once('-')?, end.split_once('.')?);
    Some((stem, number.parse().ok()?, count.parse().ok()?, extension))
}

fn to_raw(value: &impl serde::Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("text and integers are JSON")
}

/// Judges the name alone. Where a link leads is no concern: a cache's shards are all links.
pub(crate) fn stays_inside(name: &str) -> bool {
    let mut parts =
        Path::new(name).components().filter(|part| *part != Component::CurDir).peekable();
    parts.peek().is_some()
        && parts.all(|part| matches!(part, Component::Normal(_)))
        && !name.contains('\\')
}
