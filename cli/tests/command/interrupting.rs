//! Signals that arrive while the command writes, and locks in its way.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};

use crate::{Shell, vector};

const SHARDS: usize = 40;

fn names(shell: &Shell) -> Vec<String> {
    let entries = fs::read_dir(shell.path("out")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn send(child: &Child, signal: i32) {
    // SAFETY: the call takes no pointers, and the child has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

/// Starts a sharded conversion with this `action` for `signal`, and sends that once a shard is done.
fn interrupt(shell: &Shell, signal: i32, action: libc::sighandler_t) -> Child {
    let tensors = (0..SHARDS).map(|n| (n.to_string(), vector([n as u8])));
    tensorfile::save(shell.path("many.safetensors"), tensors).unwrap();
    let mut command = shell.command("convert many.safetensors out --max-shard-size 1");
    // SAFETY: `signal` may be called between `fork` and `exec`.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, action);
            Ok(())
        })
    };
    loop {
        fs::create_dir(shell.path("out")).unwrap();
        let folder = File::open(shell.path("out")).unwrap();
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        while !names(shell).iter().any(|name| name.contains("-of-")) {
            assert!(child.try_wait().unwrap().is_none_or(|status| status.success()));
        }
        // The folder's lock holds the writer up, so that the signal finds it at work.
        folder.lock().unwrap();
        if names(shell).len() < SHARDS - 1 {
            send(&child, signal);
            return child;
        }
        folder.unlock().unwrap();
        child.wait().unwrap();
        fs::remove_dir_all(shell.path("out")).unwrap();
    }
}

#[test]
fn a_signal_removes_the_finished_shards_and_gives_the_usual_status() {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let shell = Shell::new();
        let output = interrupt(&shell, signal, libc::SIG_DFL).wait_with_output().unwrap();
        assert_eq!((output.status.signal(), &*output.stderr), (Some(signal), &b""[..]));
        assert_eq!(names(&shell), [""; 0]);
    }
}

#[test]
fn a_signal_that_is_ignored_stays_ignored() {
    let shell = Shell::new();
    assert!(interrupt(&shell, libc::SIGHUP, libc::SIG_IGN).wait().unwrap().success());
    assert_eq!(shell.open("out").len(), SHARDS);
}

#[test]
fn a_write_waits_for_its_target_until_the_timeout_or_a_signal() {
    let shell = Shell::new();
    fs::create_dir(shell.path("out")).unwrap();
    for write in ["convert model.safetensors", "edit model.safetensors --output"] {
        shell.save("out/m.safetensors", [("old", vector([1u8]))]);
        let updater = tensorfile::StoreMut::open_unmapped(shell.path("out/m.safetensors")).unwrap();
        let line = format!("{write} out/m.safetensors");
        crate::assert_has(&shell.error(&format!("{line} --lock-timeout 0.2")), "open for update");
        let start_waiting = || {
            let mut child = shell.command(&format!("{line} --wait")).spawn().unwrap();
            while names(&shell).len() < 2 {
                assert!(child.try_wait().unwrap().is_none());
            }
            child
        };

        let mut child = start_waiting();
        send(&child, libc::SIGTERM);
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
        assert_eq!(names(&shell), ["m.safetensors"]);

        let mut child = start_waiting();
        drop(updater);
        assert!(child.wait().unwrap().success());
        assert!(shell.open("out/m.safetensors").contains("weight"));
    }
}
