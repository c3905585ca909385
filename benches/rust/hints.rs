//! Cold bulk reads and cold random reads of one store: neither may slow the other.

use std::path::Path;

use tensorfile::{DType, Store, ops};

use crate::files::{self, GIB, LAYER_BYTES};
use crate::race::{Clock, Race, Result};

type Read = fn(&Store) -> Result<u64>;

/// The speeds should be equal, and this leaves room for noise.
const TARGET: f64 = 0.9;

pub fn run(folder: &Path) -> Result {
    let path = &folder.join("model.safetensors");
    files::write_model(path, GIB / 4)?;

    let turn = |clock: &mut Clock, earlier: Option<Read>, timed: Read| {
        let store = files::open(path)?;
        ops::evict(&store)?;
        earlier.map(|read| read(&store)).transpose()?;
        ops::evict(&store)?;
        clock.time(|| timed(&store))
    };
    let pairs: [(&str, Read, Read); 3] = [
        ("cold random reads after a prefetch", prefetched, at_random),
        ("cold random reads after a bulk read", in_bulk, at_random),
        ("a cold bulk read after random reads", at_random, in_bulk),
    ];
    pairs.into_iter().try_for_each(|(work, earlier, timed)| {
        Race::new(work, |clock| turn(clock, Some(earlier), timed))
            .against("the same in a new store", TARGET, |clock| turn(clock, None, timed))
            .run(9)
    })
}

fn in_bulk(store: &Store) -> Result<u64> {
    store.load(Some(DType::BF16))?.iter().try_fold(0, |total: u64, (_, tensor)| {
        Ok(total.wrapping_add(files::sum(&tensor.view_bytes()?)))
    })
}

fn prefetched(store: &Store) -> Result<u64> {
    store.prefetch()?;
    files::sum_store(store)
}

/// Gathers rows of every other tensor, and reads single rows of the rest through a view.
fn at_random(store: &Store) -> Result<u64> {
    let (mut random, mut total) = (fastrand::Rng::with_seed(0), 0u64);
    for (number, name) in store.names().enumerate() {
        let (tensor, mut row) = (store.tensor(name)?, || random.usize(..LAYER_BYTES / 4096));
        let rows = match number % 2 {
            0 => tensor.gather(&[(); 64].map(|()| row()))?,
            _ => tensor.select(0, row())?,
        };
        total = total.wrapping_add(files::sum(&rows.view_bytes()?));
    }
    Ok(total)
}
