//! Sharded safetensors: ordinary files whose metadata says where in the whole each tensor starts.

use hashbrown::HashMap;
use serde::Deserialize;

use super::{Chunk, ChunkIndex, ChunkedTensor, Framing, Item, Location, in_elements, ranges};
use crate::error::{Result, bail, error};
use crate::format::json::{Pairs, expect_room_to_parse};
use crate::format::{Catalog, Value};

const SHARDING_INFO: &str = "DCP_SHARDING_INFO";
const VERSION: &str = "DCP_VERSION";

#[derive(Deserialize)]
struct Sharding {
    saved_offsets: Vec<usize>,
}

/// Whether a key of a shard's metadata is about the shard, and so untrue of the whole.
pub(crate) fn is_sharding_key(key: &str) -> bool {
    matches!(key, SHARDING_INFO | VERSION | super::manifest::SHARD_ID)
}

impl ChunkIndex {
    /// Adds the chunks of `shard`, the safetensors file called `name`, which is new to the index.
    pub fn add_shard(&mut self, name: &str, shard: &Catalog) -> Result<()> {
        let Some(json) = shard.metadata.get(SHARDING_INFO).and_then(Value::as_str) else {
            bail!(Malformed, "it is named as a shard, but its metadata has no {SHARDING_INFO}");
        };
        expect_room_to_parse(json.as_bytes())?;
        let Pairs::<String, Sharding>(pairs) = serde_json::from_str(json)
            .map_err(|cause| error!(Malformed, "its {SHARDING_INFO} is not valid: {cause}"))?;
        let mut corners: HashMap<_, _> = pairs?.into_iter().collect();
        let file = self.files.insert_full(name.to_owned()).0;
        for index in 0..shard.len() {
            let entry = shard.entry(index);
            let (name, dtype) = (entry.name, entry.dtype);
            let Some(Sharding { saved_offsets }) = corners.remove(name) else {
                return Err(error!(Malformed, "{SHARDING_INFO} leaves it out").in_tensor(name));
            };
            let ranges = ranges(&in_elements(dtype, saved_offsets), entry.shape);
            let chunk = Chunk {
                ranges: ranges.map_err(|error| error.in_tensor(name))?,
                location: Location { file, bytes: entry.stored },
                framing: Framing::Bare { crc32: shard.checksum(index).map(|it| it.crc32) },
            };
            let shape = None;
            self.add(name, Item::Tensor(ChunkedTensor { dtype, shape, chunks: vec![chunk] }))?;
        }
        shard.unreadable().try_for_each(|(name, why)| self.add(name, Item::Unreadable(why)))
    }
}
