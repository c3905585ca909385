//! Listing and clearing the files that were fetched from URLs.

use std::sync::Arc;

use serde_json::{Value as Json, json};
use tensorfile::Store;
use tensorfile_remote::object_store::ObjectStoreExt;
use tensorfile_remote::object_store::memory::InMemory;
use tensorfile_remote::{Cache, Remote};

use crate::Shell;

#[test]
fn cache_lists_and_clears_fetched_files() {
    let (shell, server) = (Shell::new(), Arc::new(InMemory::new()));
    let bytes = std::fs::read(shell.path("model.safetensors")).unwrap();
    let (len, path) = (bytes.len(), "m.safetensors".into());
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    assert!(std::pin::pin!(server.put(&path, bytes.into())).poll(&mut context).is_ready());
    let remote = Remote::with_store(server.clone(), "m.safetensors").unwrap();
    Store::open_unmapped(remote.cache(Cache::new(shell.path("kept"))).source().unwrap()).unwrap();

    let run = |line| {
        let output = shell.command(line).env("TENSORFILE_CACHE", "kept").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let listed: Json = serde_json::from_str(&run("cache --list --json")).unwrap();
    assert_eq!(listed["files"][0]["location"], "InMemory/m.safetensors");
    assert_eq!(listed["files"][0]["cached_bytes"], json!(len));
    assert!(run("cache --list").contains("InMemory/m.safetensors"));
    assert_eq!(run("cache --clear"), "removed 4.0 KiB\n");
    assert!(run("cache --list").starts_with("0 B cached in "));
    shell.expect(2, "cache");
    shell.expect(2, "cache model.safetensors --list");
}
