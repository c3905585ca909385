//! A caller's blob, open for reading.

use std::sync::Arc;

use crate::error::Result;
use crate::storage;

pub(crate) struct RemoteFile(pub Arc<dyn super::Blob>);

impl storage::Blob for RemoteFile {
    fn len(&self) -> u64 {
        self.0.len()
    }

    fn read_within(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        if out.is_empty() { Ok(()) } else { self.0.read_at(offset, out) }
    }
}
