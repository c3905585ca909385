//! A folder for tests of the page cache, here and in `tests/`.

use std::io::Write;

/// A folder whose files can be evicted. Without one, the test fails in CI and says so elsewhere.
pub fn folder_on_disk() -> Option<tempfile::TempDir> {
    let beside_the_tests = std::env::current_exe().unwrap().with_file_name("");
    let is_on_disk = |place: &std::path::PathBuf| {
        const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
        rustix::fs::statfs(place).is_ok_and(|it| !TMPFS_AND_RAMFS.contains(&(it.f_type as u32)))
    };
    let places = [std::env::temp_dir(), beside_the_tests].into_iter().filter(is_on_disk);
    let folder = places.filter_map(|place| tempfile::tempdir_in(place).ok()).next();
    if folder.is_none() {
        assert!(std::env::var_os("CI").is_none(), "this test needs a file system on a disk");
        // The harness would hide `eprintln!`.
        std::io::stderr().write_all(b"skipped: no file system here can evict pages\n").unwrap();
    }
    folder
}
