//! Stores that are read through a caller's `Blob` and `Folder`.

#![cfg(not(target_family = "wasm"))]
#![allow(unsafe_code)]

mod bucket;
mod datasets;
mod folders;
mod reading;
mod requests;
#[allow(dead_code)]
#[path = "../dataset/sample.rs"]
mod sample;
#[allow(dead_code)]
#[path = "../limits/samples.rs"]
mod samples;

type Outcome = Result<(), Box<dyn std::error::Error>>;

#[track_caller]
fn fails<T>(outcome: tensorfile::Result<T>, kind: tensorfile::ErrorKind, words: &str) {
    let error = outcome.map(drop).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Rows of 256 `f32`, with no two elements alike.
fn rows(seed: usize, rows: usize) -> tensorfile::Tensor {
    let elements = (0..rows * 256).map(|at| (seed + at) as f32).collect();
    tensorfile::Tensor::from_vec(elements, &[rows, 256]).unwrap()
}

fn tensors(count: usize, rows_each: usize) -> impl Iterator<Item = (String, tensorfile::Tensor)> {
    (0..count).map(move |number| (format!("w{number}"), rows(7 * number, rows_each)))
}
