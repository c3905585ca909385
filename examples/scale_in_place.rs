//! Multiplies an `f32` tensor by a factor, writing through a view of the mapped file.
//!
//! ```sh
//! cargo run --example scale_in_place -- model.safetensors wte.weight 0.5
//! ```

use std::error::Error;

use tensorfile::StoreMut;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, name, factor] = &arguments[..] else {
        return Err("usage: scale_in_place PATH NAME FACTOR".into());
    };
    let factor: f32 = factor.parse()?;

    // SAFETY: the user promises that no other program changes the file meanwhile.
    let mut store = unsafe { StoreMut::open(path)? };
    match store.fallback() {
        None => println!("mapped"),
        Some(why) => println!("working on a copy, because {why}"),
    }
    store.tensor_mut(name)?.view_mut::<f32>()?.iter_mut().for_each(|value| *value *= factor);
    Ok(store.close()?)
}
