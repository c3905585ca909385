//! Lists the tensors at a URL, and prints the sum of each one that is named.
//!
//! `cargo run --example fetch -- URL [TENSOR...] [OPTION=VALUE...]`

use tensorfile::{Result, Store};
use tensorfile_remote::Remote;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let url = arguments.next().unwrap_or_default();
    let (options, names): (Vec<_>, Vec<_>) = arguments.partition(|argument| argument.contains('='));

    let remote =
        Remote::new(url)?.options(options.iter().filter_map(|option| option.split_once('=')))?;
    let store = Store::open_unmapped(remote.source()?)?;
    for name in store.names() {
        let tensor = store.tensor(name)?;
        println!("{name} {} {:?}", tensor.dtype(), tensor.shape());
    }
    for name in names {
        let sum: f64 = store.tensor(&name)?.to_vec::<f64>()?.iter().sum();
        println!("{name} sums to {sum}");
    }
    Ok(())
}
