//! The bytes that an in-place edit began with, which last only until it commits.

use std::sync::{Arc, PoisonError, RwLock};

use crate::error::{Result, bail};
use crate::storage::fork::Section;
use crate::storage::{OpenFile, ReadAt};

/// Stands between a file and the tensors taken from it, which can outlive the edit.
pub(super) struct Original {
    file: RwLock<Option<Arc<OpenFile>>>,
    len: u64,
}

impl Original {
    pub fn new(file: Arc<OpenFile>) -> Self {
        Self { len: file.len(), file: RwLock::new(Some(file)) }
    }

    /// Waits for the reads under way, fails all later ones, and lets go of the file and its lock.
    pub fn expire(&self) {
        let _no_fork = Section::enter();
        *self.file.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl ReadAt for Original {
    fn len(&self) -> u64 {
        self.len
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let _no_fork = Section::enter();
        match &*self.file.read().unwrap_or_else(PoisonError::into_inner) {
            Some(file) => file.read_within(offset, out),
            None => bail!(Conflict, "the file has since been edited in place; open it anew"),
        }
    }
}
