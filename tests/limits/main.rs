//! What a file may cost: each limit, and memory that runs out.

// An emulator does not pass a limit on the address space on.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod capped;
mod refusals;
// Only the capped processes need a sample's usual size.
#[allow(dead_code)]
mod samples;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A folder in memory where there is such a place, since these tests make many files.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
