//! The manifest of a distributed checkpoint: what torch's sharded layout does not record.
//!
//! `docs/distributed.md` describes the format.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Quoted, Result, bail, check_version, error};
use crate::format::json::expect_room_to_parse;
use crate::limits::{Limits, within};
use crate::storage::ReadAt;

pub(crate) const MANIFEST: &str = "tensorfile-checkpoint.json";

/// The key of a shard's metadata that holds its id.
pub(crate) const SHARD_ID: &str = "TENSORFILE_SHARD_ID";

const FORMAT: &str = "tensorfile.checkpoint";
const VERSION: u64 = 1;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Manifest {
    /// Drawn anew for each save.
    pub id: String,
    /// Each shard's file name and id.
    pub files: IndexMap<String, String>,
    /// The whole shape of each tensor.
    pub shapes: IndexMap<String, Vec<usize>>,
    /// Whether the folder had a model that torch saved, which is then not a later save.
    pub beside_model: bool,
    /// A saved tree, with the plain values.
    pub state: Box<RawValue>,
}

/// What every version has.
#[derive(Deserialize, Serialize)]
struct Envelope {
    format: String,
    version: u64,
    /// Of the text of the state. The rest is checked against the shards.
    state_crc32: Option<u32>,
}

impl Manifest {
    pub fn parse(source: &dyn ReadAt, limits: &Limits) -> Result<Self> {
        within!(limits.header_bytes, source.len(), "bytes of manifest")?;
        let bytes = source.read_vec(0, source.len())?;
        expect_room_to_parse(&bytes)?;
        let malformed = |cause: serde_json::Error| match cause.is_eof() {
            true => error!(Truncated, "the checkpoint's manifest is cut short: {cause}"),
            false => error!(Malformed, "the checkpoint's manifest is not valid: {cause}"),
        };
        let envelope: Envelope = serde_json::from_slice(&bytes).map_err(malformed)?;
        if envelope.format != FORMAT || envelope.version == 0 {
            bail!(UnknownFormat, "this is JSON, but not the manifest of a checkpoint");
        }
        check_version("the checkpoint is of", envelope.version, VERSION)?;

        let manifest: Self = serde_json::from_slice(&bytes).map_err(malformed)?;
        within!(limits.tensors, manifest.shapes.len(), "tensors")?;
        // Both become paths, so they must be no more than names.
        if let Some(name) = manifest.files.keys().find(|name| !is_shard_name(name)) {
            bail!(Malformed, "{} is not the name of a shard", Quoted(name));
        }
        if !is_id(&manifest.id) {
            bail!(Malformed, "{} is not the id of a save", Quoted(&manifest.id));
        }
        if envelope.state_crc32 != Some(manifest.state_crc32()) {
            bail!(Damaged, "the checkpoint's plain values do not match their checksum");
        }
        Ok(manifest)
    }

    pub fn to_json(&self) -> Vec<u8> {
        #[derive(Serialize)]
        struct Document<'m> {
            #[serde(flatten)]
            envelope: Envelope,
            #[serde(flatten)]
            manifest: &'m Manifest,
        }
        let state_crc32 = Some(self.state_crc32());
        let envelope = Envelope { format: FORMAT.to_owned(), version: VERSION, state_crc32 };
        let document = Document { envelope, manifest: self };
        let mut json = serde_json::to_vec(&document).expect("the keys are text");
        json.push(b'\n');
        json
    }

    fn state_crc32(&self) -> u32 {
        crc32fast::hash(self.state.get().as_bytes())
    }
}

/// Whether `text` is 32 hexadecimal digits.
pub(crate) fn is_id(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Torch's name for one of the `count` files of a rank. Both are counted from zero.
pub(crate) fn shard_name(rank: usize, file: usize, count: usize) -> String {
    format!("shard-{:05}-model-{:05}-of-{count:05}.safetensors", rank + 1, file + 1)
}

pub(crate) fn is_shard_name(name: &str) -> bool {
    matches_pattern(name, "shard-#-model-#-of-#.safetensors")
}

/// Whether `name` is `pattern`, with a number in place of each `#`.
pub(crate) fn matches_pattern(name: &str, pattern: &str) -> bool {
    let mut literals = pattern.split('#');
    let rest = literals.next().and_then(|first| name.strip_prefix(first));
    let rest = literals.fold(rest, |rest, literal| {
        let after = rest?.trim_start_matches(|digit: char| digit.is_ascii_digit());
        after.strip_prefix(literal).filter(|_| Some(after) != rest)
    });
    rest == Some("")
}
