//! Telling that a store's files are no longer the ones that it read.

use std::fs::{self, File};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tensorfile::ErrorKind::Conflict;
use tensorfile::{OpenOptions, SaveOptions, Store, StoreVersion};

use crate::support::*;

#[cfg(unix)]
fn save_shards(folder: &Path, value: u8) -> tensorfile::Result<()> {
    let tensors = ["a", "b", "c", "d"].map(|name| (name, tensor(&[value; 8])));
    SaveOptions::new().max_shard_size(8).save(folder, tensors)
}

/// Does what `cp -p` does with a file of the same length and time.
fn overwrite_keeping_the_time(path: &Path, change: impl FnOnce(&mut [u8])) -> Outcome {
    let (mut bytes, modified) = (fs::read(path)?, fs::metadata(path)?.modified()?);
    change(&mut bytes);
    // File times move in ticks of some milliseconds.
    std::thread::sleep(Duration::from_millis(20));
    fs::write(path, bytes)?;
    Ok(File::options().write(true).open(path)?.set_modified(modified)?)
}

fn flip_the_last_byte(bytes: &mut [u8]) {
    *bytes.last_mut().unwrap() ^= 1;
}

#[test]
fn a_folder_that_now_stands_for_another_file_is_stale() -> Outcome {
    let folder = Folder::new();
    tensorfile::save(folder.join("weights.npz"), [("b", tensor(&B))])?;
    let store = Store::open_unmapped(folder.path())?;
    assert!(!store.is_stale());
    folder.model();
    assert!(store.is_stale());
    Ok(())
}

#[test]
fn a_cache_whose_main_branch_has_moved_is_stale() -> Outcome {
    let folder = Folder::new();
    let model = fs::read(folder.model())?;
    folder.write("repo/snapshots/old/model.safetensors", &model);
    folder.write("repo/snapshots/new/model.safetensors", &model);
    folder.write("repo/refs/main", "old");
    let store = Store::open_unmapped(folder.join("repo"))?;
    assert!(!store.is_stale());
    folder.write("repo/refs/main", "new");
    assert!(store.is_stale());
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_copy_that_keeps_length_and_time_is_seen_but_a_new_link_or_mode_is_no_change() -> Outcome {
    use std::os::unix::fs::PermissionsExt;

    let folder = Folder::new();
    let path = folder.model();
    let store = Store::open_unmapped(&path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640))?;
    fs::hard_link(&path, folder.join("backup"))?;
    assert!(!store.is_stale());
    let store = Store::open_unmapped(&path)?;
    std::thread::sleep(Duration::from_millis(20));
    fs::rename(folder.join("backup"), folder.join("moved"))?;
    assert!(!store.is_stale());
    fs::remove_file(folder.join("moved"))?;

    let store = Store::open_unmapped(&path)?;
    overwrite_keeping_the_time(&path, flip_the_last_byte)?;
    assert!(store.is_stale());
    Ok(())
}

#[cfg(unix)]
#[test]
fn reads_of_an_overwritten_file_can_be_made_conflicts() -> Outcome {
    for options in [OpenOptions::new().verify(true), OpenOptions::new().detect_changes(true)] {
        let folder = Folder::new();
        let path = folder.model();
        let w = options.open_unmapped(&path)?.tensor("w")?;
        overwrite_keeping_the_time(&path, flip_the_last_byte)?;
        fails(w.to_vec::<f32>(), Conflict, &["model.safetensors", "written"]);

        // Neither a rename nor a save touches the bytes that a reader has.
        let w = options.open_unmapped(folder.model())?.tensor("w")?;
        fs::rename(&path, folder.join("old"))?;
        assert_eq!(w.to_vec::<f32>()?, W);
        let w = options.open_unmapped(folder.model())?.tensor("w")?;
        folder.model();
        assert_eq!(w.to_vec::<f32>()?, W);
    }
    Ok(())
}

#[test]
fn a_version_holds_for_a_copy_but_not_for_other_values() -> Outcome {
    let folder = Folder::new();
    let (path, copy) = (folder.join("a.npy"), folder.join("copy.npy"));
    tensorfile::save(&path, [("data", tensor(&vec![7u8; 4 << 20]))])?;
    let version: StoreVersion = Store::open_unmapped(&path)?.version()?.to_string().parse()?;
    let has_it = |path| Store::open_unmapped(path)?.has_version(&version);
    fs::copy(&path, &copy)?;
    assert!(has_it(&path)? && has_it(&copy)?);

    overwrite_keeping_the_time(&copy, flip_the_last_byte)?;
    assert!(!has_it(&copy)?);
    // In the very same file, even a byte that is not sampled counts.
    let mut bytes = fs::read(&path)?;
    bytes[20 << 10] = 0;
    fs::write(&path, bytes)?;
    assert!(!has_it(&path)?);
    Ok(())
}

#[test]
fn a_version_from_this_release_still_holds() -> Outcome {
    let store = Store::from_bytes(npy_file("|u1", false, "(3,)", &[1, 2, 3]))?;
    assert!(store.has_version(&"1-0-0-736b1afd2bd0720b".parse()?)?, "{}", store.version()?);
    assert!(!store.has_version(&"1-0-0-0".parse()?)?);
    Ok(())
}

#[cfg(unix)]
#[test]
fn readers_of_shards_do_not_wait_for_the_folders_lock() -> Outcome {
    let folder = Folder::new();
    save_shards(folder.path(), 1)?;
    let writer = File::open(folder.path())?;
    writer.lock()?;
    assert_eq!(Store::open_unmapped(folder.path())?.len(), 4);
    Ok(())
}

#[cfg(unix)]
#[test]
fn busy_readers_of_shards_see_whole_versions_and_hold_up_no_save() -> Outcome {
    let (folder, done) = (Folder::new(), AtomicBool::new(false));
    save_shards(folder.path(), 0)?;
    let read = || {
        while !done.load(Relaxed) {
            let store = Store::open_unmapped(folder.path()).unwrap();
            let first_of = |name| store.tensor(name).unwrap().to_vec::<u8>().unwrap()[0];
            assert_eq!(["b", "c", "d"].map(first_of), [first_of("a"); 3]);
        }
    };
    std::thread::scope(|threads| {
        (0..8).for_each(|_| drop(threads.spawn(read)));
        let saved = (1..10).try_for_each(|version| {
            save_shards(folder.path(), version)?;
            tensorfile::save(folder.join("other.npy"), [("data", tensor(&B))])
        });
        done.store(true, Relaxed);
        Ok(saved?)
    })
}
