//! Making one catalog of those of a store's files.

use std::collections::{HashMap, HashSet};

use crate::error::{Quoted, Result, error};
use crate::format::{Catalog, ShardIndex};

/// Joins the catalogs of files 0, 1 and so on, of which there is at least one.
///
/// With an `index`, that decides which tensors there are and where. Of files that disagree about
/// the metadata, the first is believed.
pub(super) fn join(mut files: Vec<Catalog>, index: Option<&ShardIndex>) -> Result<Catalog> {
    if let ([_], None) = (&files[..], index) {
        return Ok(files.remove(0));
    }
    let mut all = Catalog::of_len(files[0].format, 0, &files[0].limits);
    let shards = index.map(ShardIndex::shards);
    if let Some((index, shards)) = index.zip(shards.as_ref()) {
        adopt_indexed(&mut all, &files, index, shards)?;
    }
    for (number, file) in files.iter().enumerate() {
        for (entry, name) in file.names().enumerate() {
            let target = file.alias_target(entry).and_then(|target| all.find(file.name(target)));
            match (target.filter(|&target| all.file(target) == number), &shards) {
                (_, Some(_)) if all.find(name).is_some() => {}
                (None, Some(shards)) => {
                    let shard = Quoted(shards[number]);
                    let why = error!(Malformed, "it is in {shard}, but not in the index");
                    all.push_unreadable(name, &why)?;
                }
                (target, _) => {
                    let adopted = all.adopt(file, entry, number)?;
                    all.aliases.extend(target.map(|target| (adopted, target)));
                }
            }
        }
        file.unreadable().try_for_each(|(name, why)| all.push_unreadable(name, &why))?;
        all.adopt_unread(file, number);
    }
    for file in files {
        let new = file.metadata.iter().filter(|(key, _)| all.metadata.get(key).is_none());
        all.metadata.extend(new.map(|(key, value)| (key, value.clone())).collect::<Vec<_>>());
        all.tree = all.tree.or(file.tree);
    }
    let notes = index.map(ShardIndex::metadata).unwrap_or_default();
    all.metadata.extend(notes.iter().map(|(key, value)| (key, value.clone())));
    Ok(all)
}

fn adopt_indexed(
    all: &mut Catalog,
    files: &[Catalog],
    index: &ShardIndex,
    shards: &[&str],
) -> Result<()> {
    all.reserve(index.weight_map.len())?;
    let numbers: HashMap<&str, usize> = shards.iter().copied().zip(0..).collect();
    let unreadable_in = |number: usize| files[number].unreadable().map(move |it| (number, it.0));
    let unreadable: HashSet<_> = (0..files.len()).flat_map(unreadable_in).collect();
    for (name, shard) in &index.weight_map {
        let number = numbers[&**shard];
        match files[number].find(name) {
            Some(entry) => drop(all.adopt(&files[number], entry, number)?),
            None if unreadable.contains(&(number, name)) => {}
            None => {
                let error =
                    error!(Malformed, "the index puts it in {}, which lacks it", Quoted(shard));
                return Err(error.in_tensor(name));
            }
        }
    }
    Ok(())
}
