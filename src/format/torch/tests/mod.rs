//! What PyTorch itself writes is tested against PyTorch, in `tests/interop`. Here are the files
//! that it cannot write today: old ones, odd ones and broken ones.

mod hostile;
mod names;
mod tensors;
mod write;

use crate::error::{ErrorKind, Result};
use crate::format::detect::Probe;
use crate::format::{Catalog, Input};
use crate::limits::Limits;

fn parse_within(file: &[u8], limits: &Limits) -> Result<Catalog> {
    let input = Input { source: &file, file_name: None, limits };
    super::parse(&Probe::new(&input)?)
}

fn parse(file: &[u8]) -> Result<Catalog> {
    parse_within(file, &Limits::default())
}

fn read(object: &[u8]) -> Catalog {
    parse(&write::checkpoint(object)).unwrap()
}

fn names(catalog: &Catalog) -> Vec<&str> {
    catalog.names().collect()
}

#[track_caller]
fn assert_refused(parsed: Result<Catalog>, kind: ErrorKind, words: &str) {
    let error = parsed.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
