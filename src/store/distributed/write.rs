//! Writing one rank's shard, and the hidden names that a save works under.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde_json::json;

use crate::error::{Result, bail};
use crate::format::distributed::manifest::{SHARD_ID, is_id};
use crate::format::{Format, Metadata, TensorSpec};
use crate::storage::disk;
use crate::store::{SaveOptions, Writer};

/// Begins one file of a rank in `folder`, and gives its id for [`Commit::finish`](super::Commit::finish). It stays hidden
/// until then.
///
/// Each chunk is a box of the tensor that it is named after, and comes with the position of its first
/// element. A file holds one chunk of a name, so a rank that has several writes several files.
pub fn shard_writer(
    folder: impl AsRef<Path>,
    chunks: impl IntoIterator<Item = (TensorSpec, Vec<usize>)>,
) -> Result<(String, Writer)> {
    let (folder, id) = (folder.as_ref(), new_id());
    if !folder.is_dir() {
        bail!(FileNotFound, "this rank has no folder {folder:?}; all ranks must share it");
    }
    let (mut specs, mut sharding) = (Vec::new(), serde_json::Map::new());
    for (spec, offsets) in chunks {
        sharding.insert(spec.name.clone(), json!({"saved_offsets": offsets}));
        specs.push(spec);
    }
    let metadata = Metadata::from_iter([
        ("DCP_SHARDING_INFO", json!(sharding).to_string()),
        ("DCP_VERSION", "1.0".to_owned()),
        ("format", "pt".to_owned()),
        (SHARD_ID, id.clone()),
    ]);
    let options = SaveOptions::new().format(Format::Safetensors).metadata(metadata);
    let writer = options.writer(PART.path(folder, &id), specs)?;
    Ok((id, writer))
}

/// A kind of hidden name, with an id in it.
pub(super) struct Hidden {
    suffix: &'static str,
}

/// A shard that its rank has finished, and that no commit has taken yet.
pub(super) const PART: Hidden = Hidden { suffix: ".part" };

/// The folder in which a commit gathers the shards.
pub(super) const STAGING: Hidden = Hidden { suffix: ".staging" };

impl Hidden {
    const PREFIX: &str = ".tensorfile-";

    pub(super) fn path(&self, folder: &Path, id: &str) -> PathBuf {
        folder.join(format!("{}{id}{}", Self::PREFIX, self.suffix))
    }

    pub(super) fn id_in<'n>(&self, name: &'n str) -> Option<&'n str> {
        name.strip_prefix(Self::PREFIX)?.strip_suffix(self.suffix).filter(|id| is_id(id))
    }
}

pub(super) fn new_id() -> String {
    let draw = || RandomState::new().hash_one((SystemTime::now(), disk::process_id()));
    format!("{:016x}{:016x}", draw(), draw())
}
