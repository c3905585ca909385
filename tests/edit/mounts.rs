//! Real file systems on loop devices, for the tests that need root.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{command:?}: {}\n{out}{errors}", output.status);
    out.into_owned()
}

/// Runs the test called `name` again in a private mount namespace, and there calls `test`. So its
/// mounts go when it ends, even by a signal.
pub fn in_private_namespace(name: &str, test: impl FnOnce()) {
    const MARK: &str = "IN_PRIVATE_NAMESPACE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let scratch = TempDir::new().unwrap();
    let mut command = Command::new("unshare");
    command.args(["--mount", "--propagation", "private"]).arg(env::current_exe().unwrap());
    command.args(["--exact", name, "--ignored"]).env(MARK, "1").env("TMPDIR", scratch.path());
    assert!(run(&mut command).contains("1 passed"), "no test is called {name}");
}

/// A new file system, mounted until it is dropped.
pub struct LoopDisk {
    folder: TempDir,
    pub root: PathBuf,
}

impl LoopDisk {
    pub fn new(kind: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let disk = Self { root: folder.path().join("mount"), folder };
        // XFS can be no smaller.
        let megabytes = if kind == "ext4" { 64 } else { 300 };
        fs::File::create(disk.image()).unwrap().set_len(megabytes << 20).unwrap();
        run(Command::new(format!("mkfs.{kind}")).arg("-q").arg(disk.image()));
        fs::create_dir(&disk.root).unwrap();
        disk.mount();
        disk
    }

    pub fn remount(&self) {
        run(Command::new("umount").arg(&self.root));
        self.mount();
    }

    fn mount(&self) {
        run(Command::new("mount").args(["-o", "loop"]).arg(self.image()).arg(&self.root));
    }

    fn image(&self) -> PathBuf {
        self.folder.path().join("disk.img")
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        let _goes_with_the_namespace = Command::new("umount").arg(&self.root).status();
    }
}

/// Copies a file as `cp` does on XFS and Btrfs: the two share their blocks.
pub fn reflink(from: &Path, to: &Path) {
    run(Command::new("cp").arg("--reflink=always").arg(from).arg(to));
}
