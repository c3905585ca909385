//! Replacing 1 MiB of a 1 GiB file, durably.

use std::cell::Cell;
use std::fs::{self, File};
use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use tensorfile::{Edit, TensorRef};

use crate::files::{self, GIB, MIB};
use crate::race::{Clock, Race, Result};

const SHAPE: [usize; 2] = [MIB / 4 / 1024, 1024];

pub fn run(folder: &Path) -> Result {
    let (ours, theirs) = (folder.join("ours.safetensors"), folder.join("theirs.safetensors"));
    files::write_model(&ours, GIB)?;
    files::write_model(&theirs, GIB)?;

    // Each turn writes values that the file has not had, and looks for them afterwards.
    let turns = Cell::new(0.0);
    let turn = |clock: &mut Clock, path: &Path, replace: fn(&Path, &[f32]) -> Result| {
        let values = vec![turns.replace(turns.get() + 1.0); MIB / 4];
        clock.time(|| replace(path, &values))?;
        let layer = files::open(path)?.tensor(&layer())?.to_vec::<f32>()?;
        assert!(layer.starts_with(&values), "{path:?} lacks the new values");
        Ok(files::sum(bytemuck::cast_slice(&layer[values.len()..])))
    };
    Race::new("replace 1 MiB of 1 GiB in place, durably", |clock| turn(clock, &ours, in_place))
        .against("the safetensors crate: load, save and fsync", 50.0, |clock| {
            turn(clock, &theirs, by_rewriting)
        })
        .run(5)
}

fn layer() -> String {
    files::layer_name(7)
}

pub fn in_place(path: &Path, values: &[f32]) -> Result {
    let mut edit = Edit::open_in_place(path)?;
    edit.overwrite(&layer(), &[0], TensorRef::from_slice(values, &SHAPE)?)?;
    Ok(edit.commit()?)
}

fn by_rewriting(path: &Path, values: &[f32]) -> Result {
    let map = files::map(path)?;
    let (old, layer) = (SafeTensors::deserialize(&map)?, layer());
    let before = old.tensor(&layer)?;
    let bytes = [bytemuck::cast_slice(values), &before.data()[MIB..]].concat();
    let after = TensorView::new(before.dtype(), before.shape().to_vec(), &bytes)?;
    let others = old.iter().filter(|(name, _)| *name != layer);

    let new_path = path.with_extension("new");
    safetensors::serialize_to_file(others.chain([(&*layer, after)]), None, &new_path)?;
    File::options().write(true).open(&new_path)?.sync_all()?;
    Ok(fs::rename(new_path, path)?)
}
