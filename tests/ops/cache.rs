use tensorfile::{ErrorKind, Progress, Store, ops};

use crate::{Folder, vector};

#[cfg(target_os = "linux")]
#[path = "../../src/storage/page_cache/test_folder.rs"]
mod page_cache;

#[test]
#[cfg(target_os = "linux")]
fn warming_undoes_evicting() {
    let Some(folder) = page_cache::folder_on_disk().map(Folder) else { return };
    let tensors = [("a", vector(vec![1u8; 40 << 20])), ("b", vector([1u8; 100]))];
    let mapped = folder.save("a.safetensors", tensors);
    let unmapped = Store::open_unmapped(folder.path("a.safetensors")).unwrap();
    for store in [unmapped, mapped] {
        ops::evict(&store).unwrap();
        assert_eq!(ops::residency(&store).unwrap().files.resident_bytes, 0);
        ops::warm(&store, &Progress::default()).unwrap();
        let found = ops::residency(&store).unwrap();
        let resident: Vec<_> = found.tensors.iter().map(|tensor| tensor.resident_bytes).collect();
        assert_eq!(resident, [40 << 20, 100]);
        assert_eq!(found.files.resident_bytes, found.files.total_bytes);
    }
}

#[test]
fn a_stream_has_no_pages() {
    let folder = Folder::new();
    folder.save("a.npy", [("data", vector([1u8]))]);
    let store = Store::from_reader(std::fs::File::open(folder.path("a.npy")).unwrap()).unwrap();
    assert_eq!(ops::warm(&store, &Progress::default()).unwrap_err().kind(), ErrorKind::Unsupported);
}
