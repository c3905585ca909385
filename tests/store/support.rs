//! What the tests share: the two backings, files made by hand, and processes of their own.

use std::fmt::Debug;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Condvar, Mutex};

use tensorfile::{
    ByteOrder, CopyReason, DType, Draft, Element, ErrorKind, FileTensor, OpenOptions, Source,
    Store, StoreMut, Tensor, TensorSpec,
};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Makes two tests of each function that takes a [`Backing`].
macro_rules! on_both_backings {
    ($($test:ident),+ $(,)?) => {
        mod mapped {
            $(#[test]
            fn $test() -> crate::support::Outcome {
                super::$test(crate::support::Backing::Mapped)
            })+
        }
        mod unmapped {
            $(#[test]
            fn $test() -> crate::support::Outcome {
                super::$test(crate::support::Backing::Unmapped)
            })+
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    Mapped,
    Unmapped,
}

impl Backing {
    pub const BOTH: [Self; 2] = [Self::Mapped, Self::Unmapped];

    pub fn open<'s>(self, source: impl Into<Source<'s>>) -> tensorfile::Result<Store> {
        self.open_with(OpenOptions::new(), source)
    }

    pub fn update<'s>(self, source: impl Into<Source<'s>>) -> tensorfile::Result<StoreMut> {
        self.open_mut_with(OpenOptions::new(), source)
    }

    pub fn copy_on_write<'s>(self, source: impl Into<Source<'s>>) -> tensorfile::Result<StoreMut> {
        self.open_mut_with(OpenOptions::new().copy_on_write(true), source)
    }

    pub fn open_with<'s>(
        self,
        options: OpenOptions,
        source: impl Into<Source<'s>>,
    ) -> tensorfile::Result<Store> {
        match self {
            // SAFETY: each test has files of its own, and changes none under a view.
            Self::Mapped => unsafe { options.open(source) },
            Self::Unmapped => options.open_unmapped(source),
        }
    }

    pub fn open_mut_with<'s>(
        self,
        options: OpenOptions,
        source: impl Into<Source<'s>>,
    ) -> tensorfile::Result<StoreMut> {
        match self {
            // SAFETY: as for `open_with`.
            Self::Mapped => unsafe { options.open_mut(source) },
            Self::Unmapped => options.open_mut_unmapped(source),
        }
    }

    pub fn draft(self, path: &Path, specs: &[TensorSpec]) -> tensorfile::Result<Draft> {
        match self {
            // SAFETY: as for `open_with`.
            Self::Mapped => unsafe { Draft::create(path, specs.to_vec()) },
            Self::Unmapped => Draft::create_unmapped(path, specs.to_vec()),
        }
    }

    pub fn take(
        self,
        file: &File,
        dtype: DType,
        order: ByteOrder,
        count: Option<usize>,
    ) -> tensorfile::Result<FileTensor> {
        match self {
            // SAFETY: as for `open_with`.
            Self::Mapped => unsafe { FileTensor::from_file(file, dtype, order, count) },
            Self::Unmapped => FileTensor::from_file_unmapped(file, dtype, order, count),
        }
    }

    /// Why a view copies on this backing, given why it would if it were mapped.
    pub fn reason(self, if_mapped: Option<CopyReason>) -> Option<CopyReason> {
        if self == Self::Mapped { if_mapped } else { Some(CopyReason::Unmapped) }
    }
}

/// How many [`Folder`]s exist. A new process borrows every descriptor until it has started, locks
/// included, so none is started while another test may have a file open.
static FOLDERS: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

/// A temporary folder.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        *FOLDERS.0.lock().unwrap() += 1;
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// Makes a file, and the folders above it.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Saves `model.safetensors`: `w` is 0 to 5 in shape `[2, 3]`, and `b` is 7, 8, 9.
    pub fn model(&self) -> PathBuf {
        let (path, w) = (self.join("model.safetensors"), tensor(&W).reshape(&[2, 3]).unwrap());
        tensorfile::save(&path, [("w", w), ("b", tensor(&B))]).unwrap();
        path
    }

    /// Every name in the folder, hidden ones too, in order.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        *FOLDERS.0.lock().unwrap() -= 1;
        FOLDERS.1.notify_all();
    }
}

pub const W: [f32; 6] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
pub const B: [i16; 3] = [7, 8, 9];

pub fn tensor<T: Element>(elements: &[T]) -> Tensor {
    Tensor::from_vec(elements.to_vec(), &[elements.len()]).unwrap()
}

/// The elements that a fresh reader finds in a file.
pub fn stored<T: Element>(path: &Path, name: &str) -> Vec<T> {
    Store::open_unmapped(path).unwrap().tensor(name).unwrap().to_vec().unwrap()
}

pub fn open_for_update(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

pub fn random_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

pub fn safetensors_file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A version 1 `.npy` file. `shape` is a Python tuple.
pub fn npy_file(descr: &str, fortran_order: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if fortran_order { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat()
}

/// Checks that a call failed with `kind` and a message that has each of `words`.
#[track_caller]
pub fn fails<T: Debug>(outcome: tensorfile::Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = outcome.expect_err("the call should have failed");
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

const ROLE: &str = "TENSORFILE_TEST_ROLE";

/// What this process was started to do, if a test started it.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// A command that runs the current test again, in a process that has a [`role`].
pub fn this_test_as(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--nocapture"]).env(ROLE, role);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// Runs `test` in a process of its own, where it may fork, spawn and change process-wide settings.
pub fn alone(test: impl FnOnce() -> Outcome) -> Outcome {
    if role().is_some() {
        return test();
    }
    let no_folders = FOLDERS.1.wait_while(FOLDERS.0.lock().unwrap(), |count| *count > 0).unwrap();
    let child = this_test_as("alone").stderr(Stdio::piped()).spawn();
    drop(no_folders);
    let output = child?.wait_with_output()?;
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
    Ok(())
}

/// The reading end of a pipe that holds a few `bytes` and has no writer left.
#[cfg(unix)]
pub fn pipe_of(bytes: &[u8]) -> File {
    let (reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut writer, bytes).unwrap();
    std::os::fd::OwnedFd::from(reader).into()
}
