//! Who keeps whom out: within a process, between processes and across a fork.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tensorfile::ErrorKind::Locked;
use tensorfile::{OpenOptions, Source, StoreMut};

use crate::support::*;

on_both_backings!(
    readers_share_and_a_writer_is_alone,
    a_tensor_holds_the_lock_after_its_store,
    a_callers_file_is_never_locked,
    a_waiting_reader_gets_the_file_that_the_path_leads_to_by_then,
    another_process_holds_its_lock_until_it_is_killed,
);

#[test]
fn a_reader_that_waits_for_a_folders_model_does_not_hold_up_saves_beside_it() -> Outcome {
    let folder = Folder::new();
    let writer = StoreMut::open_unmapped(folder.model())?;
    std::thread::scope(|threads| {
        let waiting = || OpenOptions::new().wait_for_lock(true).open_unmapped(folder.path());
        let reader = threads.spawn(waiting);
        // Long enough for the reader to be waiting, not a bound on anything.
        std::thread::sleep(Duration::from_millis(300));
        let saved = tensorfile::save(folder.join("other.npy"), [("data", tensor(&B))]);
        drop(writer);
        assert!(reader.join().unwrap()?.contains("w"));
        Ok(saved?)
    })
}

#[cfg(unix)]
#[test]
fn two_shard_names_for_one_file_do_not_wait_on_each_other() -> Outcome {
    let folder = Folder::new();
    fs::hard_link(folder.model(), folder.join("twin.safetensors"))?;
    let index = r#"{"weight_map": {"w": "model.safetensors", "b": "twin.safetensors"}}"#;
    let index = folder.write("model.safetensors.index.json", index);
    let opened = OpenOptions::new().wait_for_lock(true).open_mut_unmapped(index);
    fails(opened, tensorfile::ErrorKind::Overlap, &["twin.safetensors", "same file"]);
    Ok(())
}

fn readers_share_and_a_writer_is_alone(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let (reader, scratch) = (backing.open(&path)?, backing.copy_on_write(&path)?);
    drop(reader);
    fails(backing.update(&path), Locked, &["model.safetensors", "live views", "forked workers"]);
    drop(scratch);

    let writer = backing.update(&path)?;
    fails(backing.open(&path), Locked, &["open for update"]);
    fails(backing.update(&path), Locked, &["in use"]);
    fails(tensorfile::save(&path, [("b", tensor(&B))]), Locked, &["model.safetensors"]);
    assert_eq!(folder.names(), ["model.safetensors"]);
    writer.close()?;
    assert_eq!(stored::<f32>(&path, "w"), W);
    Ok(())
}

fn a_tensor_holds_the_lock_after_its_store(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let w = backing.open(&path)?.tensor("w")?;
    fails(backing.update(&path), Locked, &[]);
    let view = w.view::<f32>()?;
    drop(w);
    assert_eq!(backing.update(&path).is_ok(), view.copy_reason().is_some());
    drop(view);
    backing.update(&path)?;
    Ok(())
}

fn a_callers_file_is_never_locked(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let _reader = backing.open(Source::file(File::open(&path)?))?;
    backing.update(&path)?;
    Ok(())
}

fn a_waiting_reader_gets_the_file_that_the_path_leads_to_by_then(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let (path, newer) = (folder.model(), folder.join("newer"));
    tensorfile::save(&newer, [("new", tensor(&B))])?;
    let (writer, (sender, receiver)) = (backing.update(&path)?, mpsc::channel());
    let (options, awaited) = (OpenOptions::new().wait_for_lock(true), path.clone());
    std::thread::spawn(move || sender.send(backing.open_with(options, awaited)).unwrap());
    // Longer than a reader that does not wait takes to give up.
    let early = receiver.recv_timeout(Duration::from_millis(300));
    assert_eq!(early.err(), Some(RecvTimeoutError::Timeout));
    fs::rename(newer, &path)?;
    drop(writer);
    assert!(receiver.recv()??.contains("new"));
    Ok(())
}

fn another_process_holds_its_lock_until_it_is_killed(backing: Backing) -> Outcome {
    if let Some(path) = role().as_deref().and_then(|role| role.strip_prefix("hold ")) {
        let mut store = backing.update(path)?;
        store.tensor_mut("b")?.view_mut::<i16>()?.fill(1);
        store.flush()?;
        println!("holding");
        return Ok(std::io::stdin().read_exact(&mut [0])?);
    }
    alone(|| {
        let folder = Folder::new();
        let path = folder.model();
        let mut holder = this_test_as(&format!("hold {}", path.display())).spawn()?;
        let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("holding")));
        fails(backing.open(&path), Locked, &["another process"]);
        holder.kill()?;
        holder.wait()?;
        assert_eq!(stored::<i16>(&path, "b"), [1; 3]);
        Ok(())
    })
}

#[cfg(unix)]
mod forks {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use tensorfile::ErrorKind::ReadOnly;
    use tensorfile::{DType, TensorSpec, Writer};

    use super::*;

    on_both_backings!(
        a_child_neither_writes_nor_frees_its_parents_lock,
        a_child_keeps_a_readers_lock_after_its_parent_lets_go,
    );

    /// Runs `work` on a forked child's copy of `state`. Gives back the parent's, and the child.
    fn fork<T>(state: T, work: impl FnOnce(T) -> Outcome) -> (T, libc::pid_t) {
        // SAFETY: the test is alone in its process, and the harness's thread only waits for it.
        let child = unsafe { libc::fork() };
        assert!(child >= 0);
        if child == 0 {
            let failed = catch_unwind(AssertUnwindSafe(|| work(state).unwrap())).is_err();
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(failed.into()) }
        }
        (state, child)
    }

    fn join(child: libc::pid_t) {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    }

    fn a_child_neither_writes_nor_frees_its_parents_lock(backing: Backing) -> Outcome {
        alone(|| {
            let folder = Folder::new();
            let path = folder.model();
            let mut store = backing.update(&path)?;
            store.tensor_mut("b")?.view_mut::<i16>()?.fill(1);
            let before = fs::read(&path)?;
            let (store, child) = fork(store, |mut store| {
                assert_eq!(store.tensor("b")?.to_vec::<i16>()?, [1; 3]);
                fails(store.tensor_mut("b"), ReadOnly, &["forked child"]);
                fails(store.close(), ReadOnly, &["forked child"]);
                Ok(())
            });
            join(child);
            assert_eq!(fs::read(&path)?, before);
            fails(backing.open(&path), Locked, &[]);
            store.close()?;
            assert_eq!(stored::<i16>(&path, "b"), [1; 3]);
            Ok(())
        })
    }

    fn a_child_keeps_a_readers_lock_after_its_parent_lets_go(backing: Backing) -> Outcome {
        alone(|| {
            let folder = Folder::new();
            let path = folder.model();
            let state = (backing.open(&path)?, std::io::pipe()?);
            let ((store, (_, release)), child) = fork(state, |(store, (mut released, writer))| {
                drop(writer);
                released.read_to_end(&mut Vec::new())?;
                assert_eq!(store.tensor("w")?.to_vec::<f32>()?, W);
                Ok(())
            });
            drop(store);
            fails(backing.update(&path), Locked, &["forked workers"]);
            drop(release);
            join(child);
            backing.update(&path)?;
            Ok(())
        })
    }

    #[test]
    fn a_child_does_not_discard_its_parents_new_file() -> Outcome {
        alone(|| {
            let folder = Folder::new();
            let path = folder.join("a.npy");
            let mut writer = Writer::create(&path, [TensorSpec::new("data", DType::I16, &[3])])?;
            writer.write("data", &tensor(&B))?;
            let (writer, child) = fork(writer, |writer| {
                fails(writer.finish(), ReadOnly, &["forked child"]);
                Ok(())
            });
            join(child);
            writer.finish()?;
            assert_eq!(stored::<i16>(&path, "data"), B);
            Ok(())
        })
    }
}
