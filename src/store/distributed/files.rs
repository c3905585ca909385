//! Which files of a folder are a checkpoint, going by their names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::has_current_manifest;
use crate::error::{ErrorKind, Result, bail};
use crate::format::distributed::manifest::MANIFEST;
use crate::storage::{FileSystem, folder_of};

pub(super) const METADATA: &str = ".metadata";

/// Where torch puts the shards that it means to consolidate.
pub(super) const SHARDED: &str = "sharded";

/// The files that describe a checkpoint, by rank.
#[derive(PartialEq, Eq)]
pub(super) enum Layout {
    /// `.metadata`, or each rank's own.
    Native(Vec<String>),
    /// Sharded safetensors.
    Sharded(Vec<String>),
    /// Sharded safetensors, which our manifest lists.
    Manifest([String; 1]),
}

/// The folder and the layout of the checkpoint that `path` means, if it means one. A model that was
/// `resolved` there comes before torch's checkpoint, and after ours.
pub(super) fn find(
    file_system: &FileSystem,
    path: &Path,
    resolved: &Result<PathBuf>,
) -> Result<Option<(PathBuf, Layout)>> {
    if path.file_name().is_some_and(|name| name == METADATA) && file_system.is_file(path)? {
        return Ok(Some((folder_of(path).to_owned(), Layout::Native(vec![METADATA.to_owned()]))));
    }
    let ours =
        |folder: &Path| Ok(Some((folder.to_owned(), Layout::Manifest([MANIFEST.to_owned()]))));
    if path.file_name().is_some_and(|name| name == MANIFEST) && file_system.is_file(path)? {
        return ours(folder_of(path));
    }
    let lone_shard = match resolved {
        Ok(file) if file == path => return Ok(None),
        Ok(file) => file.file_name().and_then(|name| ShardName::of(name.to_str()?)),
        Err(why) if matches!(why.kind(), ErrorKind::FileNotFound | ErrorKind::InvalidInput) => None,
        Err(_) => return Ok(None),
    };
    // A remote model is not worth a further request.
    let may_be_ours = file_system.is_local() || resolved.is_err() || lone_shard.is_some();
    if may_be_ours && has_current_manifest(file_system, path)? {
        return ours(path);
    }
    // The lone file of a later rank is no model, but what is left of a checkpoint. So is one of ours
    // that torch has saved over.
    let may_be_checkpoint = match lone_shard {
        Some(shard) => shard.rank != 1 || file_system.is_file(&path.join(MANIFEST))?,
        None => resolved.is_err(),
    };
    if !may_be_checkpoint {
        return Ok(None);
    }
    let list = |name: &str| {
        let folder = if name.is_empty() { path.to_owned() } else { path.join(name) };
        let Some(entries) = file_system.list(&folder)? else { return probe(file_system, &folder) };
        Ok(entries.iter().filter_map(|it| Some(it.file_name()?.to_str()?.to_owned())).collect())
    };
    Ok(Layout::find(list)?.map(|layout| (path.to_owned(), layout)))
}

/// Looks for a checkpoint's files by their usual names, in a folder that cannot be listed.
fn probe(file_system: &FileSystem, folder: &Path) -> Result<Vec<String>> {
    // So many ranks are asked for at once. The search ends when all are absent, and not at a gap.
    const STEP: u32 = 16;
    // A server may claim to have any file.
    const MOST_RANKS: u32 = 1 << 16;
    let is_there = |name: &String| file_system.is_file(&folder.join(name));
    if is_there(&METADATA.to_owned())? {
        return Ok(vec![METADATA.to_owned()]);
    }
    let shard = |rank| ShardName { rank: rank + 1, number: 1, count: 1 }.to_string();
    for name_of in [metadata_of_rank, shard] {
        let mut found = Vec::new();
        let ranks = if is_there(&name_of(0))? { 0..MOST_RANKS } else { 0..0 };
        for first in ranks.step_by(STEP as usize) {
            let names: Vec<_> = (first..first + STEP).map(name_of).collect();
            let present = file_system.map(&names, is_there)?;
            if !present.contains(&true) {
                return Ok(found);
            }
            found
                .extend(names.into_iter().zip(present).filter_map(|(name, is)| is.then_some(name)));
        }
    }
    Ok(Vec::new())
}

impl Layout {
    /// `list` gives the names in a sub-folder, or for an empty name in the folder itself.
    fn find(list: impl Fn(&str) -> Result<Vec<String>>) -> Result<Option<Self>> {
        let names = list("")?;
        if names.iter().any(|name| name == METADATA) {
            return Ok(Some(Self::Native(vec![METADATA.to_owned()])));
        }
        if let Some(ranks) = sorted_by(&names, rank_of_metadata) {
            return Ok(Some(Self::Native(ranks)));
        }
        let mut shards = sorted_by(&names, ShardName::of);
        if shards.is_none() && names.iter().any(|name| name == SHARDED) {
            let names: Vec<_> = list(SHARDED)?.iter().map(|it| format!("{SHARDED}/{it}")).collect();
            shards = sorted_by(&names, ShardName::of);
        }
        if shards.is_none() && names.iter().any(|name| name.ends_with(".distcp")) {
            bail!(
                FileNotFound,
                "the checkpoint's {METADATA:?} is missing; was its save interrupted?"
            );
        }
        Ok(shards.map(Self::Sharded))
    }

    pub fn names(&self) -> &[String] {
        match self {
            Self::Native(names) | Self::Sharded(names) => names,
            Self::Manifest(name) => name,
        }
    }

    /// Fails if the numbers in the names show that a file is missing.
    pub fn check_complete(&self) -> Result<()> {
        let missing = match self {
            Self::Manifest(_) => None,
            Self::Native(names) => {
                let ranks = names.iter().filter_map(|name| rank_of_metadata(name)).collect();
                first_gap(&ranks, 0, 0).map(metadata_of_rank)
            }
            Self::Sharded(names) => {
                let all: Vec<_> = names.iter().filter_map(|name| ShardName::of(name)).collect();
                let Some(&first) = all.first() else { return Ok(()) };
                if let Some(other) = all.iter().find(|shard| shard.count != first.count) {
                    bail!(Malformed, "\"{first}\" and \"{other}\" are of different checkpoints");
                }
                let gap = |of: fn(&ShardName) -> u32, last| {
                    first_gap(&all.iter().map(of).collect(), 1, last)
                };
                let rank = gap(|it| it.rank, 1).map(|rank| ShardName { rank, ..first });
                let number = gap(|it| it.number, first.count);
                rank.or(number.map(|number| ShardName { number, ..first })).map(|it| it.to_string())
            }
        };
        match missing {
            Some(name) => bail!(
                FileNotFound,
                "the checkpoint's {name:?} is missing; if nothing was saved there, `tensorfile \
                 convert --no-verify` merges the rest"
            ),
            None => Ok(()),
        }
    }
}

/// The names that have a key, in its order, if any has.
fn sorted_by<K: Ord>(names: &[String], key: fn(&str) -> Option<K>) -> Option<Vec<String>> {
    let mut found: Vec<_> = names.iter().filter(|name| key(name).is_some()).cloned().collect();
    found.sort_by_cached_key(|name| (key(name), name.clone()));
    (!found.is_empty()).then_some(found)
}

/// The lowest number from `first` on that is absent, up to `last` or the highest that is present.
fn first_gap(numbers: &BTreeSet<u32>, first: u32, last: u32) -> Option<u32> {
    (first..=last.max(*numbers.last()?)).find(|number| !numbers.contains(number))
}

fn metadata_of_rank(rank: u32) -> String {
    format!("__{rank}{METADATA}")
}

fn rank_of_metadata(name: &str) -> Option<u32> {
    name.strip_prefix("__")?.strip_suffix(METADATA)?.parse().ok()
}

/// `shard-00003-model-00001-of-00002.safetensors`. Each number counts from one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ShardName {
    rank: u32,
    number: u32,
    count: u32,
}

impl ShardName {
    fn of(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next()?.strip_prefix("shard-")?.strip_suffix(".safetensors")?;
        let (rank, rest) = name.split_once("-model-")?;
        let (number, count) = rest.split_once("-of-")?;
        let [rank, number, count] = [rank, number, count].map(|digits| digits.parse().ok());
        Some(Self { rank: rank?, number: number?, count: count? })
    }
}

impl std::fmt::Display for ShardName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { rank, number, count } = self;
        write!(f, "shard-{rank:05}-model-{number:05}-of-{count:05}.safetensors")
    }
}
