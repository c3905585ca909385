//! Locks that outlast descriptors, and models with more shards than the process may keep open.

use std::fs;
use std::path::Path;

use tensorfile::ErrorKind::{Conflict, Locked};
use tensorfile::{Edit, OpenOptions, Store, StoreMut};

use crate::support::*;

/// Writes shards by hand, which needs no syncs. Shard `n` holds the tensor `tn`.
fn write_shards(folder: &Folder, count: usize) {
    let mut weight_map = serde_json::Map::new();
    for n in 0..count {
        let header = format!(r#"{{"t{n}":{{"dtype":"U16","shape":[1],"data_offsets":[0,2]}}}}"#);
        let bytes = safetensors_file(&format!("{header:80}"), &(n as u16).to_le_bytes());
        folder.write(&format!("{n:04}.safetensors"), bytes);
        weight_map.insert(format!("t{n}"), format!("{n:04}.safetensors").into());
    }
    let index = serde_json::json!({ "weight_map": weight_map }).to_string();
    folder.write("model.safetensors.index.json", index);
}

pub fn limit_descriptors(most: u64) {
    let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
    // SAFETY: `limit` outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

fn check_values(store: &Store) -> Outcome {
    for n in 0..store.len() {
        assert_eq!(store.tensor(&format!("t{n}"))?.to_vec::<u16>()?, [n as u16]);
    }
    Ok(())
}

pub fn is_on_overlayfs(path: &Path) -> bool {
    rustix::fs::statfs(path).unwrap().f_type == 0x794c_7630
}

#[test]
fn a_view_of_any_shard_keeps_updaters_out() -> Outcome {
    let folder = Folder::new();
    write_shards(&folder, 17);
    let view = Backing::Mapped.open(folder.path())?.tensor("t16")?.view_strict::<u16>()?;
    fails(StoreMut::open_unmapped(folder.join("0016.safetensors")), Locked, &[]);
    drop(view);
    StoreMut::open_unmapped(folder.join("0016.safetensors"))?;
    Ok(())
}

#[test]
fn the_last_of_too_many_shards_is_unlocked_with_its_store() -> Outcome {
    alone(|| {
        let folder = Folder::new();
        write_shards(&folder, 100);
        limit_descriptors(64);
        let (store, last) = (Backing::Mapped.open(folder.path())?, folder.join("0099.safetensors"));
        fails(StoreMut::open_unmapped(&last), Locked, &[]);
        StoreMut::open_unmapped(folder.model())?;
        drop(store);
        StoreMut::open_unmapped(&last)?;
        Ok(())
    })
}

#[test]
fn more_shards_than_descriptors_are_read_unmapped_edited_and_copied_on_write() -> Outcome {
    alone(|| {
        let folder = Folder::new();
        write_shards(&folder, 100);
        limit_descriptors(64);
        let mut scratch = Backing::Mapped.copy_on_write(folder.path())?;
        scratch.tensor_mut("t99")?.view_mut_strict::<u16>()?.fill(0);
        drop(scratch);

        let store = Store::open_unmapped(folder.path())?;
        check_values(&store)?;
        let mut edit = Edit::open(folder.path())?;
        edit.set("t99", tensor(&[7u16]));
        edit.commit()?;
        assert_eq!(stored::<u16>(folder.path(), "t99"), [7]);
        // It could not keep the old shard open, and must not read the new one in its place.
        fails(store.tensor("t99")?.to_vec::<u16>(), Conflict, &["limit on open files"]);
        Ok(())
    })
}

#[test]
fn a_mapped_store_holds_no_descriptor_where_the_file_system_allows() -> Outcome {
    alone(|| {
        let folder = Folder::new();
        let (path, mut options) = (folder.model(), OpenOptions::new());
        if is_on_overlayfs(&path) {
            // SAFETY: nothing writes the file.
            options = unsafe { options.without_locks() };
        }
        let before = fs::read_dir("/proc/self/fd")?.count();
        let _reader = Backing::Mapped.open_with(options.clone(), &path)?;
        let _scratch = Backing::Mapped.open_mut_with(options.copy_on_write(true), &path)?;
        assert_eq!(fs::read_dir("/proc/self/fd")?.count(), before);
        Ok(())
    })
}
