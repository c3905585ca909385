//! Saves a small model, maps it, reads it in three ways and changes it in place.
//!
//! ```sh
//! cargo run --example quickstart
//! ```

use std::error::Error;

use tensorfile::{DType, Store, StoreMut, Tensor};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");

    let embedding = Tensor::from_vec((0..4000).map(|n| n as f32 / 4.0).collect(), &[1000, 4])?;
    let bias = Tensor::from_vec(vec![0f32; 4], &[4])?;
    tensorfile::save(&path, [("embedding", embedding), ("bias", bias)])?;
    println!("saved {} bytes", path.metadata()?.len());

    // The store and its tensors lock the file against updates until this block ends.
    {
        // SAFETY: no other program knows of this file.
        let store = unsafe { Store::open(&path)? };
        for (name, tensor) in store.tensors()? {
            println!("{name}: {tensor}");
        }

        let embedding = store.tensor("embedding")?;
        let rows = embedding.slice(0, 10..12)?.view::<f32>()?;
        match rows.copy_reason() {
            None => println!("rows 10 and 11, viewed in place: {:?}", &rows[..]),
            Some(why) => println!("rows 10 and 11, copied because {why}: {:?}", &rows[..]),
        }

        let mut batch = [0f32; 8];
        embedding.gather_into(&[999, 0], &mut batch)?;
        println!("rows 999 and 0, gathered: {batch:?}");
        println!("converted: {}", embedding.to_dtype(DType::BF16)?);
    }

    // SAFETY: as above.
    let mut store = unsafe { StoreMut::open(&path)? };
    store.tensor_mut("bias")?.view_mut::<f32>()?.fill(1.0);
    store.close()?;
    println!("bias, written through a view: {}", Store::open_unmapped(&path)?.tensor("bias")?);
    Ok(())
}
