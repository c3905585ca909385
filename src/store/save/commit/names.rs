//! The names of shards and of their indexes.
//!
//! A shard's usual name is `model-00001-of-00003.safetensors`. While the old version holds that
//! name, the new shard has a tagged one: `model-00001-of-00003.0123456789ab.safetensors`.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use crate::format::shard_index::stays_inside;
use crate::format::{INDEX_SUFFIX, strip_suffix};
use crate::storage::disk;

const SUFFIX: &str = ".safetensors";
const TAG_LEN: usize = 12;

/// The file that an index stands for. Whoever looks for the model finds that first, if it exists.
pub(crate) fn plain_file_of(index_path: &Path) -> PathBuf {
    index_path.with_file_name(plain_name(index_path).unwrap_or_default())
}

pub(crate) fn is_index(path: &Path) -> bool {
    plain_name(path).is_some()
}

/// `model.safetensors` for its index, and `model.fp16.safetensors` for the variant's
/// `model.safetensors.index.fp16.json`. The `._name` that macOS leaves beside a file is no index.
fn plain_name(index_path: &Path) -> Option<OsString> {
    let name = index_path.file_name().filter(|name| !name.as_encoded_bytes().starts_with(b"._"))?;
    strip_suffix(name, INDEX_SUFFIX).map(OsStr::to_owned).or_else(|| {
        let (file, variant) = name.to_str()?.strip_suffix(".json")?.rsplit_once(".index.")?;
        let (stem, extension) = file.rsplit_once('.')?;
        Some(format!("{stem}.{variant}.{extension}").into())
    })
}

/// The name of shard `number`, counted from zero, of the `count` that an index has.
pub(super) fn usual(index_path: &Path, number: usize, count: usize) -> String {
    let plain = plain_name(index_path).unwrap_or_default();
    let stem = strip_suffix(&plain, SUFFIX).unwrap_or(&plain);
    let stem = stem.to_str().filter(|stem| stays_inside(stem)).unwrap_or("model");
    format!("{stem}-{:05}-of-{count:05}{SUFFIX}", number + 1)
}

/// Whether `name` is that of a safetensors file directly in the index's folder.
pub(super) fn is_shard(name: &str) -> bool {
    stays_inside(name) && !name.contains('/') && strip_suffix(name.as_ref(), SUFFIX).is_some()
}

pub(crate) fn new_tag() -> String {
    format!("{:0TAG_LEN$x}", RandomState::new().hash_one(disk::process_id()) >> 16)
}

pub(super) fn tagged(name: &str, tag: &str) -> String {
    format!("{}.{tag}{SUFFIX}", name.strip_suffix(SUFFIX).unwrap_or(name))
}

pub(crate) fn any_tagged(shards: &[String]) -> bool {
    shards.iter().any(|name| Numbered::parse(name).is_some_and(|parsed| parsed.untagged != *name))
}

/// A name of the form `stem-N-of-COUNT.safetensors`, perhaps with a variant or a tag at the end.
pub(super) struct Numbered {
    pub untagged: String,
    count: usize,
}

impl Numbered {
    pub fn parse(name: &str) -> Option<Self> {
        let stem = name.strip_suffix(SUFFIX).filter(|_| is_shard(name))?;
        let (head, tail) = stem.rsplit_once("-of-")?;
        head.rsplit_once('-')?.1.parse::<usize>().ok()?;
        let count = tail.split('.').next()?.parse().ok()?;
        let is_tag = |text: &str| {
            text.len() == TAG_LEN && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
        };
        let tail = tail.rsplit_once('.').filter(|(_, tag)| is_tag(tag)).map_or(tail, |(t, _)| t);
        Some(Self { untagged: format!("{head}-of-{tail}{SUFFIX}"), count })
    }
}

/// Those of an index's `shards`, which are in order, that lack their usual names, each with that.
///
/// Tags go. If a shard has been dropped, the rest are numbered anew. Other names are their owner's
/// choice, and stay.
pub(super) fn renames(index_path: &Path, shards: &[&str]) -> Vec<(String, String)> {
    let parsed = shards.iter().filter_map(|&name| Some((name, Numbered::parse(name)?)));
    let parsed: Vec<_> = parsed.collect();
    let untagged: BTreeSet<_> = parsed.iter().map(|(_, name)| &name.untagged).collect();
    let counts: BTreeSet<_> = parsed.iter().map(|(_, name)| name.count).collect();
    // Some models number their shards from zero, and give the last number as the count.
    let is_complete = counts.len() == 1
        && counts.first() <= Some(&shards.len())
        && untagged.len() == parsed.len();
    if is_complete || (parsed.len() < shards.len() && untagged.len() == parsed.len()) {
        let tagged = parsed.into_iter().filter(|(name, parsed)| parsed.untagged != *name);
        return tagged.map(|(name, parsed)| (name.to_owned(), parsed.untagged)).collect();
    }
    let wanted: BTreeSet<_> =
        (0..shards.len()).map(|number| usual(index_path, number, shards.len())).collect();
    let free = wanted.iter().filter(|name| shards.binary_search(&name.as_str()).is_err());
    let misnamed = parsed.iter().map(|&(name, _)| name).filter(|&name| !wanted.contains(name));
    misnamed.map(str::to_owned).zip(free.cloned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names that `shards` end on. All are given without their extension.
    fn renamed(shards: &str) -> String {
        let names = shards.split(' ').map(|name| name.replace('*', ".0123456789ab") + SUFFIX);
        let names: Vec<_> = names.collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let renames = renames(Path::new("m.safetensors.index.json"), &names);
        let end = |name: &str| {
            renames.iter().find(|(old, _)| old == name).map_or(name, |(_, new)| new).to_owned()
        };
        names.into_iter().map(end).collect::<Vec<_>>().join(" ").replace(SUFFIX, "")
    }

    #[test]
    fn tags_go_and_gaps_close() {
        for shards in [
            "m-00001-of-00002 m-00002-of-00002",
            "m-00001-of-00002* m-00002-of-00002",
            "m-00002-of-00003 m-00003-of-00003*",
            "m-00001-of-00002* m-00003-of-00003",
            "m-00002-of-00002* m-00002-of-00002",
        ] {
            let names = renamed(shards);
            assert_eq!(names, "m-00001-of-00002 m-00002-of-00002", "{shards}");
        }
    }

    #[test]
    fn other_schemes_are_kept() {
        assert_eq!(renamed("x-0-of-1* x-1-of-1"), "x-0-of-1 x-1-of-1");
        assert_eq!(renamed("x-1-of-2.fp16* x-2-of-2.fp16"), "x-1-of-2.fp16 x-2-of-2.fp16");
        assert_eq!(renamed("a* m-00002-of-00003*"), "a.0123456789ab m-00002-of-00003");
    }

    #[test]
    fn a_variant_is_part_of_the_stem() {
        let index = Path::new("unet.safetensors.index.fp16.json");
        assert_eq!(plain_file_of(index), Path::new("unet.fp16.safetensors"));
        assert_eq!(usual(index, 0, 2), "unet.fp16-00001-of-00002.safetensors");
    }
}
