//! Merges a LoRA adapter into a model, `W += scale * B A`, as one transaction.
//!
//! Each weight streams through a function some rows at a time, so the model need not fit in
//! memory. With no arguments, this makes a small model and adapter to work on.
//!
//! ```sh
//! cargo run --release --example merge_lora -- MODEL adapter_model.safetensors SCALE
//! ```

use std::error::Error;
use std::path::Path;

use tensorfile::{DType, Edit, Store, Tensor};

fn main() -> Result<(), Box<dyn Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => demonstrate(),
        [model, adapter, scale] => merge(model.as_ref(), adapter.as_ref(), scale.parse()?),
        _ => Err("usage: merge_lora [MODEL ADAPTER SCALE], where SCALE is lora_alpha / r".into()),
    }
}

fn merge(model: &Path, adapter: &Path, scale: f32) -> Result<(), Box<dyn Error>> {
    let adapter = Store::open_unmapped(adapter)?;
    let mut edit = Edit::open(model)?;
    for layer in adapter.names().filter_map(|name| name.strip_suffix(".lora_A.weight")) {
        let name = format!("{}.weight", layer.trim_start_matches("base_model.model."));
        let a = adapter
            .tensor(&format!("{layer}.lora_A.weight"))?
            .to_dtype(DType::F32)?
            .view::<f32>()?;
        let b = adapter
            .tensor(&format!("{layer}.lora_B.weight"))?
            .to_dtype(DType::F32)?
            .view::<f32>()?;
        let inputs = match (edit.original().spec(&name)?.shape(), b.shape(), a.shape()) {
            (&[outputs, inputs], &[o, rank], &[r, i]) if (o, r, i) == (outputs, rank, inputs) => {
                inputs
            }
            (w, b, a) => return Err(format!("{name} is {w:?}, but B A is {b:?} x {a:?}").into()),
        };
        edit.map(&name, move |first_row, rows: &mut [f32]| {
            for (row, factors) in rows.chunks_mut(inputs).zip(b.rows().skip(first_row)) {
                for (factor, direction) in factors.iter().zip(a.rows()) {
                    row.iter_mut().zip(direction).for_each(|(w, d)| *w += scale * factor * d);
                }
            }
            Ok(())
        })?;
        println!("merging into {name}");
    }
    Ok(edit.commit()?)
}

fn demonstrate() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let [model, adapter] =
        ["model", "adapter"].map(|stem| folder.path().join(format!("{stem}.safetensors")));
    let ones = Tensor::from_vec(vec![1f32; 6], &[2, 3])?.to_dtype(DType::BF16)?;
    tensorfile::save(&model, [("proj.weight", ones)])?;
    let a = Tensor::from_vec(vec![1f32, 2.0, 3.0], &[1, 3])?;
    let b = Tensor::from_vec(vec![2f32, 4.0], &[2, 1])?;
    tensorfile::save(&adapter, [("proj.lora_A.weight", a), ("proj.lora_B.weight", b)])?;

    merge(&model, &adapter, 0.5)?;

    let merged = Store::open_unmapped(&model)?.tensor("proj.weight")?;
    assert_eq!(merged.to_vec::<f32>()?, [2.0, 3.0, 4.0, 3.0, 5.0, 7.0]);
    println!("{merged}");
    Ok(())
}
