//! Opening a file of 100,000 tensors and getting one of them.

use std::path::Path;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::files;
use crate::race::{Clock, Race, Result};

const TENSORS: usize = 100_000;

fn name(number: usize) -> String {
    format!("model.layers.{}.experts.{}.weight", number / 100, number % 100)
}

pub fn run(folder: &Path) -> Result {
    let (path, zt_path) = (folder.join("many.safetensors"), folder.join("many.zt"));
    let values = files::random_floats(TENSORS * 16);
    let views = values.chunks(16).map(|values| {
        TensorView::new(safetensors::Dtype::F32, vec![4, 4], bytemuck::cast_slice(values))
    });
    let views = views.collect::<std::result::Result<Vec<_>, _>>()?;
    safetensors::serialize_to_file((0..).map(name).zip(views), None, &path)?;

    // Its canonical form would pad these small tensors to gigabytes.
    let mut writer = ztensor::Writer::options().canonical(false).align(4096).create(&zt_path)?;
    writer.ingest(&ztensor_compat::open(&path)?)?;
    writer.finish()?;

    let wanted = &name(TENSORS / 2);
    let with_ztensor = |clock: &mut Clock, path: &Path| {
        let source = clock.time(|| ztensor_compat::open(path))?;
        clock.time(|| Ok(source.tensor(wanted)?.data()?.map()?.to_vec()))
    };
    Race::new("open 100,000 tensors, get one", |clock| {
        let store = clock.time(|| files::open(&path))?;
        clock.time(|| Ok(store.tensor(wanted)?.view_bytes()?.to_vec()))
    })
    .against("the safetensors crate", 4.0, |clock| {
        let map = clock.time(|| files::map(&path))?;
        let tensors = clock.time(|| SafeTensors::deserialize(&map))?;
        clock.time(|| Ok(tensors.tensor(wanted)?.data().to_vec()))
    })
    .against("ztensor, on the same file", 8.0, |clock| with_ztensor(clock, &path))
    .against("ztensor, on its own format", 8.0, |clock| with_ztensor(clock, &zt_path))
    .run(11)
}
