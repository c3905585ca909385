//! Which bytes of a store's files its raw tensors can reach, and so must stay where they are.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

/// Every raw tensor holds one, as do its clones and slices.
pub(in crate::store) type Claim = Arc<dyn Any + Send + Sync>;

/// By the number of a file and the end of a tensor there: that tensor's name, and its claim.
#[derive(Default)]
pub(super) struct Claims(HashMap<(usize, u64), (String, Weak<dyn Any + Send + Sync>)>);

impl Claims {
    /// The claim on the bytes of `file` up to `end`. A new one holds what `keep` gives.
    pub fn claim(
        &mut self,
        file: usize,
        end: u64,
        name: &str,
        keep: impl FnOnce() -> Claim,
    ) -> Claim {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (_, claim)| claim.strong_count() > 0);
        }
        self.0.get(&(file, end)).and_then(|(_, claim)| claim.upgrade()).unwrap_or_else(|| {
            let claim: Claim = Arc::new(keep());
            self.0.insert((file, end), (name.to_owned(), Arc::downgrade(&claim)));
            claim
        })
    }

    /// The end of the last claimed bytes of `file`.
    pub fn end_in(&self, file: usize) -> u64 {
        self.held_in(file).map(|(end, _)| end).max().unwrap_or(0)
    }

    /// The name of a tensor that is claimed and has bytes of `file` from `offset` on.
    pub fn holder_from(&self, file: usize, offset: u64) -> Option<&str> {
        self.held_in(file).filter(|&(end, _)| end > offset).min().map(|(_, name)| name)
    }

    fn held_in(&self, file: usize) -> impl Iterator<Item = (u64, &str)> {
        let held =
            self.0.iter().filter(move |(key, (_, it))| key.0 == file && it.strong_count() > 0);
        held.map(|(&(_, end), (name, _))| (end, &**name))
    }
}
