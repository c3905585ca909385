//! A file for tests of the page cache.

use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::storage::{Access, Buffer, Locking, MapPermit, OpenFile, Pages};

pub const LEN: u64 = 8 << 20;

/// Open and locked for reading. It is not cached.
pub struct ColdFile {
    pub file: Arc<OpenFile>,
    pub name: NamedTempFile,
    pub _folder: tempfile::TempDir,
}

impl ColdFile {
    pub fn new() -> Option<Self> {
        let _folder = super::test_folder::folder_on_disk()?;
        let name = NamedTempFile::new_in(&_folder).unwrap();
        std::fs::write(&name, vec![1; LEN as usize]).unwrap();
        name.as_file().sync_all().unwrap();
        let file = Arc::new(OpenFile::open(name.path(), Access::Read, Locking::default()).unwrap());
        Pages::Unmapped(&file, 0..LEN).evict().unwrap();
        Some(Self { file, name, _folder })
    }

    pub fn map(&self) -> Buffer<'static> {
        // SAFETY: nothing writes the file any more.
        Buffer::Memory(unsafe { MapPermit::new() }.map(&self.file, 0..LEN).unwrap())
    }
}
