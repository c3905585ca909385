//! A model's `config.json`: what it declares, and the few keys that must follow the weights.

use std::ops::Range;
use std::path::Path;

use serde_json::value::RawValue;

use crate::dtype::DType;
use crate::error::Result;
use crate::format::json::{Pairs, decode_text, expect_room_to_parse};
use crate::storage::FileSystem;

pub(crate) const CONFIG: &str = "config.json";

/// Real ones with thousands of labels reach a few megabytes.
const LONGEST: u64 = 64 << 20;

/// A JSON object that can be changed with its layout, its order and its other values left alone.
pub(crate) struct Config {
    text: String,
    members: Vec<Member>,
}

/// A member of the object, or of one of its sub-configs, such as `text_config`.
struct Member {
    /// The sub-config's key, or else empty.
    parent: String,
    key: String,
    value: Range<usize>,
    /// The key, the value, and the comma between this member and the one before, if there is one.
    whole: Range<usize>,
}

/// What a write makes untrue in a config. Keys that the config lacks are not added.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ConfigChanges {
    pub dtype: Option<DType>,
    /// The rows that the token embedding had, and those that it has now.
    pub vocabulary: Option<(usize, usize)>,
    pub removed_keys: Vec<&'static str>,
}

impl Config {
    /// `None` unless the file is a JSON object.
    pub fn read(path: &Path) -> Option<Self> {
        Self::read_in(&FileSystem::Local, path).ok()?
    }

    /// Like [`read`](Self::read), but fails if a remote file cannot be reached.
    pub fn read_in(file_system: &FileSystem, path: &Path) -> Result<Option<Self>> {
        if file_system.file_len(path)?.is_none_or(|len| len > LONGEST) {
            return Ok(None);
        }
        let read = file_system.open(path).and_then(|file| {
            let file = file.reader()?;
            file.read_vec(0, file.len().min(LONGEST))
        });
        let bytes = if file_system.is_local() { read.ok() } else { Some(read?) };
        let bytes = bytes.filter(|bytes| expect_room_to_parse(bytes).is_ok());
        Ok(bytes.and_then(|bytes| Self::parse(decode_text(&bytes).into_owned())))
    }

    fn parse(text: String) -> Option<Self> {
        // Python writes these two, which are not JSON. Numbers as long keep every position.
        let json = text.replace("Infinity", "0.000000").replace("NaN", "0.0");
        let mut members = members(&json, 0..json.len(), "")?;
        let is_sub_config = |key: &str| key.ends_with("_config") && key != "quantization_config";
        let nested = members.iter().filter(|member| is_sub_config(&member.key));
        let nested = nested.filter_map(|sub| self::members(&json, sub.value.clone(), &sub.key));
        members.extend(nested.flatten().collect::<Vec<_>>());
        Some(Self { text, members })
    }

    /// The object's own keys, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.members.iter().filter(|member| member.parent.is_empty()).map(|member| &*member.key)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text of each value that `key` has: the object's own, and then those of its sub-configs.
    pub fn values<'c>(&'c self, key: &'c str) -> impl Iterator<Item = &'c str> {
        self.members.iter().filter(move |member| member.key == key).map(|member| self.value(member))
    }

    /// Whether transformers will tie the output layer to the token embedding.
    pub fn ties_embeddings(&self) -> bool {
        let is_it = |member: &&Member| member.is_of_text() && member.key == "tie_word_embeddings";
        match self.members.iter().find(is_it) {
            Some(member) => self.value(member) == "true",
            // Before its version 5, transformers left the key out when it had its default, true.
            None => self.keys().any(|key| key == "architectures"),
        }
    }

    /// The text with `changes` made, if that is another text.
    pub fn changed(&self, changes: &ConfigChanges) -> Option<String> {
        // No model can be built in a narrower float, so loaders must go on widening those.
        let dtype = changes.dtype.and_then(|dtype| match dtype {
            DType::F16 => Some("\"float16\""),
            DType::BF16 => Some("\"bfloat16\""),
            DType::F32 => Some("\"float32\""),
            DType::F64 => Some("\"float64\""),
            _ => None,
        });
        let new_value = |member: &Member| match (&*member.key, self.value(member)) {
            ("dtype" | "torch_dtype", old) if old.contains("float") => dtype.map(str::to_owned),
            ("vocab_size", old) if member.is_of_text() => {
                let (_, rows) = changes.vocabulary.filter(|&(had, _)| old.parse() == Ok(had))?;
                Some(rows.to_string())
            }
            _ => None,
        };
        let (mut edits, mut is_first) = (Vec::new(), false);
        for member in &self.members {
            let lead = &self.text[member.whole.clone()];
            let comma = lead.trim_start().strip_prefix(',').map(|rest| lead.len() - rest.len());
            is_first |= comma.is_none();
            if changes.removed_keys.contains(&&*member.key) {
                edits.push((member.whole.clone(), String::new()));
                continue;
            }
            // A member that has become the first of its object loses the comma before it.
            let comma =
                comma.filter(|_| is_first).map(|len| member.whole.start..member.whole.start + len);
            edits.extend(comma.map(|comma| (comma, String::new())));
            edits.extend(new_value(member).map(|new| (member.value.clone(), new)));
            is_first = false;
        }
        edits.sort_by_key(|(range, _)| range.start);
        let (mut text, mut done) = (String::new(), 0);
        for (range, new) in edits {
            // What lies within a removed sub-config has gone with it.
            if range.start >= done {
                text.extend([&self.text[done..range.start], &new]);
                done = range.end;
            }
        }
        text.push_str(&self.text[done..]);
        (text != self.text).then_some(text)
    }

    fn value(&self, member: &Member) -> &str {
        &self.text[member.value.clone()]
    }
}

impl Member {
    fn is_of_text(&self) -> bool {
        matches!(&*self.parent, "" | "text_config")
    }
}

/// The members of the object at `range` of `json`.
fn members(json: &str, range: Range<usize>, parent: &str) -> Option<Vec<Member>> {
    let mut end = range.start + json[range.clone()].find('{')? + 1;
    let Pairs::<String, &RawValue>(pairs) = serde_json::from_str(&json[range]).ok()?;
    let member = |(key, value): (String, &RawValue)| {
        let start = value.get().as_ptr().addr() - json.as_ptr().addr();
        let value = start..start + value.get().len();
        let whole = std::mem::replace(&mut end, value.end)..value.end;
        Member { parent: parent.to_owned(), key, value, whole }
    };
    Some(pairs.ok()?.into_iter().map(member).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(text: &str, changes: &ConfigChanges) -> Option<String> {
        Config::parse(text.to_owned()).unwrap().changed(changes)
    }

    #[test]
    fn only_the_values_that_went_stale_change() {
        let text = r#"{ "z": [0.0, -Infinity, NaN], "torch_dtype":"OLD", "vocab_size": ROWS,
            "text_config": {"dtype": "OLD", "vocab_size": ROWS}, "é": {"dtype": "float32"},
            "audio_config": {"dtype": null, "vocab_size": 10},
            "quantization_config": {"dtype": "float32"} }"#;
        let fill = |dtype, rows| text.replace("OLD", dtype).replace("ROWS", rows);
        let changes = ConfigChanges {
            dtype: Some(DType::BF16),
            vocabulary: Some((10, 128)),
            ..ConfigChanges::default()
        };
        assert_eq!(changed(&fill("float32", "10"), &changes), Some(fill("bfloat16", "128")));
        assert_eq!(changed(&fill("bfloat16", "11"), &changes), None);
    }

    #[test]
    fn a_key_is_removed_wherever_it_stands() {
        let changes = ConfigChanges { removed_keys: vec!["q"], ..ConfigChanges::default() };
        for (text, wanted) in [
            (r#"{"q": {"a": 1}}"#, "{}"),
            ("{\n \"q\": 1,\n \"a\": 2\n}", "{\n \"a\": 2\n}"),
            (r#"{"a": 1, "q": 2, "b": 3}"#, r#"{"a": 1, "b": 3}"#),
            (r#"{"text_config": {"a": 1, "q": 2}, "q": 3}"#, r#"{"text_config": {"a": 1}}"#),
        ] {
            assert_eq!(changed(text, &changes).as_deref(), Some(wanted));
        }
    }

    #[test]
    fn a_tie_is_declared_or_is_the_old_default() {
        for (text, ties) in [
            (r#"{"tie_word_embeddings": true}"#, true),
            (r#"{"text_config": {"tie_word_embeddings": true}}"#, true),
            (r#"{"architectures": ["GPT2LMHeadModel"]}"#, true),
            (r#"{"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": false}"#, false),
            ("{}", false),
        ] {
            assert_eq!(Config::parse(text.to_owned()).unwrap().ties_embeddings(), ties, "{text}");
        }
    }
}
