//! Passing over every byte of a file: to read it, and to verify it.

use std::path::Path;
use std::thread;

use tensorfile::ops::{self, Integrity, VerifyOptions};

use crate::files::{self, GIB};
use crate::race::{Race, Result};

pub fn run(folder: &Path) -> Result {
    let path = &folder.join("model.safetensors");
    files::write_model(path, GIB)?;

    let evict = || Result::Ok(ops::evict(&files::open(path)?)?);
    Race::new("cold mapped load in Rust with prefetch, 1 GiB", |clock| {
        evict()?;
        let store = clock.time(|| files::open(path))?;
        clock.time(|| store.prefetch())?;
        clock.time(|| files::sum_store(&store))
    })
    .against("a bare mmap scan", None, |clock| {
        evict()?;
        let map = clock.time(|| files::map(path))?;
        Ok(clock.time(|| files::sum(files::after_header(&map))))
    })
    .run(7)?;

    Race::new("warm mapped load in Rust, 1 GiB", |clock| {
        let store = clock.time(|| files::open(path))?;
        clock.time(|| files::sum_store(&store))
    })
    .against("a bare mmap scan", 0.95, |clock| {
        let map = clock.time(|| files::map(path))?;
        Ok(clock.time(|| files::sum(files::after_header(&map))))
    })
    .run(15)?;

    let true_sum = files::sum(files::after_header(&files::map(path)?));
    Race::new("verify a cached file, 1 GiB", |clock| {
        let store = clock.time(|| files::open(path))?;
        let found = clock.time(|| ops::verify(&store, &VerifyOptions::new()))?;
        Ok(found.tensors.iter().all(|tensor| matches!(tensor.integrity, Integrity::Sound)))
    })
    .against("a bare mmap scan on as many threads", 0.7, |clock| {
        let map = clock.time(|| files::map(path))?;
        Ok(clock.time(|| sum_on_threads(files::after_header(&map))) == true_sum)
    })
    .run(15)
}

fn sum_on_threads(bytes: &[u8]) -> u64 {
    let shares = bytes.chunks(bytes.len().div_ceil(tensorfile::threads()).next_multiple_of(8));
    thread::scope(|scope| {
        let threads: Vec<_> = shares.map(|share| scope.spawn(|| files::sum(share))).collect();
        let sums = threads.into_iter().map(|thread| thread.join().expect("summing cannot fail"));
        sums.fold(0, u64::wrapping_add)
    })
}
