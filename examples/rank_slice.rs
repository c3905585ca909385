//! Loads one rank's share of a model for tensor parallelism, and reads none of the other shares.
//!
//! ```sh
//! cargo run --example rank_slice -- path/to/model 1 4
//! ```

use std::error::Error;

use tensorfile::Store;

/// These layers take inputs that are already split, so their weights are cut by column.
const SPLIT_BY_COLUMN: [&str; 2] = ["o_proj.weight", "down_proj.weight"];

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, rank, ranks] = &arguments[..] else {
        return Err("usage: rank_slice MODEL RANK RANKS".into());
    };
    let (rank, ranks) = (rank.parse()?, ranks.parse()?);

    // SAFETY: the user promises that no other program changes the files meanwhile.
    let store = unsafe { Store::open(path)? };
    let (mut loaded, mut total) = (0, 0);
    for (name, whole) in store.tensors()? {
        let by_column = SPLIT_BY_COLUMN.iter().any(|ending| name.ends_with(ending));
        let share = match whole.shape() {
            [_, _] => whole.split(usize::from(by_column), rank, ranks)?,
            _ => whole.clone(),
        };
        // Only this touches the elements. An engine would `read_into` its own buffer instead.
        let owned = share.to_dtype(share.dtype())?;
        println!("{name}: {owned}");
        loaded += owned.byte_len();
        total += whole.byte_len();
    }
    println!("rank {rank} of {ranks} loaded {loaded} of {total} bytes");
    Ok(())
}
