//! Forking while other threads are inside the library.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensorfile::{ErrorKind, OpenOptions};

use crate::support::*;

/// Runs `work` in 250 children, each forked while two threads repeat it.
fn fork_beside(work: impl Fn() + Sync) {
    let done = AtomicBool::new(false);
    let repeat = || {
        while !done.load(Relaxed) {
            work();
        }
    };
    let status_of_a_child = |_| {
        // SAFETY: the child calls only the library, whose fitness for that is under test, and the
        // calls take no pointer but to `status`.
        unsafe {
            let (child, mut status) = (libc::fork(), 0);
            if child == 0 {
                // A child that hangs is killed, and so fails.
                libc::alarm(60);
                libc::_exit(catch_unwind(AssertUnwindSafe(&work)).is_err().into());
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
            status
        }
    };
    let failure = std::thread::scope(|threads| {
        (0..2).for_each(|_| drop(threads.spawn(repeat)));
        let failure = (0..250).map(status_of_a_child).find(|&status| status != 0);
        done.store(true, Relaxed);
        failure
    });
    assert_eq!(failure, None);
}

#[test]
fn a_child_finds_no_lock_taken() -> Outcome {
    alone(|| {
        let folder = Folder::new();
        let (path, checked) = (folder.model(), OpenOptions::new().verify(true));

        let reader = Backing::Mapped.open_with(checked.clone(), &path)?;
        fork_beside(|| assert_eq!(reader.tensor("w").unwrap().to_vec::<f32>().unwrap(), W));
        drop(reader);

        for backing in Backing::BOTH {
            let scratch = backing.open_mut_with(checked.clone().copy_on_write(true), &path)?;
            let scratch = scratch.into_raw();
            fork_beside(|| scratch.tensor_mut("b").unwrap().scatter(&[0], &[1i16]).unwrap());
        }

        let writer = Backing::Mapped.update(&path)?.into_raw();
        fork_beside(|| {
            assert_eq!(writer.tensor("w").unwrap().as_tensor().to_vec::<f32>().unwrap(), W);
            let refusal = writer.tensor_mut("b").err();
            assert!(refusal.is_none_or(|error| error.kind() == ErrorKind::ReadOnly));
        });
        Ok(())
    })
}
