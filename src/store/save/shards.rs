//! Dividing a model into shards.

use super::commit::{ShardCommit, plain_file_of};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Batch, SaveOptions, check_specs, total_len};
use crate::error::{Result, bail};
use crate::format::{Format, INDEX_SUFFIX, ShardIndex, strip_suffix};
use crate::storage::{Replacement, disk, folder_of};
use crate::store::{Meter, locate};

/// The file that `path` means when it may be a folder, which is made if need be.
pub(crate) fn model_path(path: &Path) -> Result<PathBuf> {
    if Format::for_path(path).is_some() && !path.is_dir() {
        return Ok(path.to_owned());
    }
    if !path.exists() {
        disk::create_folder(path)?;
        disk::sync_folder(folder_of(path))?;
    }
    Ok(if path.is_dir() { path.join("model.safetensors") } else { path.to_owned() })
}

/// The index to write, unless one plain file will do.
pub(super) fn index_to_write(
    options: &SaveOptions,
    path: &Path,
    format: Format,
    batch: &Batch<'_>,
) -> Result<Option<PathBuf>> {
    let names_index =
        path.file_name().is_some_and(|name| strip_suffix(name, INDEX_SUFFIX).is_some());
    match (options.max_shard_size, format) {
        (None, _) if !names_index => Ok(None),
        (_, Format::Safetensors) if names_index => Ok(Some(path.to_owned())),
        (Some(most), Format::Safetensors) => {
            // Checked first, so that no folder is made for a save that cannot happen.
            batch.specs.iter().try_for_each(crate::format::safetensors::check_holds)?;
            let index = locate::index_beside(&model_path(path)?);
            Ok((total_len(&batch.specs)? > most || index.exists()).then_some(index))
        }
        _ => bail!(Unsupported, "only safetensors can be saved in shards, not {format}"),
    }
}

pub(super) fn save(
    options: &SaveOptions,
    index_path: &Path,
    batch: Batch<'_>,
    meter: &Arc<Meter>,
) -> Result<()> {
    check_specs(&batch.specs, batch.aliases.len())?;
    let total_size = total_len(&batch.specs)?;
    let batches = divide(batch, options.max_shard_size.unwrap_or(u64::MAX))?;
    if batches[0].specs.is_empty() {
        bail!(Unsupported, "an index finds shards through their tensors, and there are none");
    }
    let without_tree = SaveOptions { tree: None, ..options.clone() };
    let plans = batches.iter().enumerate().map(|(number, batch)| {
        let options = if number == 0 { options } else { &without_tree };
        options.plan(Format::Safetensors, &batch.specs, &batch.aliases)
    });
    let plans = plans.collect::<Result<Vec<_>>>()?;

    let single = plain_file_of(index_path);
    Replacement::target_of(&single)?;

    let mut commit = ShardCommit::begin(index_path, (0..batches.len()).collect(), batches.len())?;
    let mut index = ShardIndex::default();
    for (number, (batch, plan)) in batches.into_iter().zip(plans).enumerate() {
        let name = commit.name(number).to_owned();
        index.weight_map.extend(batch.specs.iter().map(|spec| (spec.name.clone(), name.clone())));
        let staged =
            batch.write(&index_path.with_file_name(&name), Format::Safetensors, plan, meter)?;
        commit.add(number, staged)?;
    }
    commit.finish(&index.to_json(total_size)?, Some(&single), || options.check_source(&single))
}

/// Fills shards in the order given. There is always at least one.
fn divide(batch: Batch<'_>, most: u64) -> Result<Vec<Batch<'_>>> {
    let (mut shards, mut places, mut filled) = (vec![Batch::default()], Vec::new(), 0);
    for (spec, tensor) in batch.specs.into_iter().zip(batch.tensors) {
        let len = spec.byte_len()?;
        if filled > 0 && filled + len > most {
            shards.push(Batch::default());
            filled = 0;
        }
        filled += len;
        let number = shards.len() - 1;
        places.push((number, shards[number].specs.len()));
        shards[number].specs.push(spec);
        shards[number].tensors.push(tensor);
    }
    for (name, target) in batch.aliases {
        let (number, position) = places[target];
        shards[number].aliases.push((name, position));
    }
    Ok(shards)
}
