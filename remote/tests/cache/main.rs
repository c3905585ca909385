//! The cache, over a store in memory that counts what it sends.

#![expect(clippy::single_range_in_vec_init, reason = "they are lists of ranges")]

#[cfg(unix)]
mod processes;
mod server;

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use server::{Bench, MIB, assert_holds, noise};
use tensorfile::{ErrorKind, Store, Tensor};
use tensorfile_remote::{Cache, Remote};

fn model(tensors: usize, rows: usize) -> Vec<u8> {
    let tensor = |index| Tensor::from_vec(noise(index as u64, rows * 1024), &[rows, 1024]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.safetensors");
    tensorfile::save(&path, (0..tensors).map(|index| (format!("t{index}"), tensor(index))))
        .unwrap();
    fs::read(path).unwrap()
}

fn open(remote: &Remote) -> tensorfile::Result<Store> {
    // SAFETY: nothing changes the cache's files while a store is open.
    unsafe { Store::open(remote.source()?) }
}

#[test]
fn views_alias_the_cache_and_a_second_load_fetches_no_payload() {
    let bytes = model(4, 1024);
    let bench = Bench::new([("m.safetensors", bytes.clone())]);
    for expected in [bytes.len(), 1] {
        let store = open(&bench.remote("m.safetensors")).unwrap();
        for index in 0..4 {
            let tensor = store.tensor(&format!("t{index}")).unwrap();
            let (view, again) = (tensor.view::<u8>().unwrap(), tensor.view::<u8>().unwrap());
            assert!(*view == *noise(index, MIB));
            assert_eq!(view.as_ptr(), again.as_ptr());
        }
        assert_eq!(bench.take_sent(), expected);
    }
}

#[test]
fn a_quarter_of_every_tensor_fetches_little_more() {
    let bench = Bench::new([("m.safetensors", model(32, 512))]);
    let store = open(&bench.remote("m.safetensors")).unwrap();
    for index in 0..32 {
        let rows = store.tensor(&format!("t{index}")).unwrap().slice(0, 256..384).unwrap();
        assert!(rows.to_vec::<u8>().unwrap() == noise(index, MIB / 2)[MIB / 4..][..MIB / 8]);
    }
    let sent = bench.take_sent();
    assert!(sent <= 16 * MIB * 3 / 10, "{sent}");
}

#[test]
fn threads_and_prefetches_fetch_each_byte_once() {
    let bytes = noise(0, 6 * MIB + 17);
    let bench = Bench::new([("f", bytes.clone())]);
    let blob = bench.blob("f");
    blob.prefetch(&[0..blob.len()]);
    std::thread::scope(|scope| {
        for start in [0, 1, MIB - 1, 3 * MIB + 5] {
            let (blob, bytes) = (&*blob, &bytes);
            scope.spawn(move || assert_holds(blob, start..bytes.len(), bytes));
        }
    });
    assert_eq!(bench.take_sent(), bytes.len());
}

#[test]
fn whatever_happens_to_its_files_the_cache_fetches_again() {
    fn change(path: &Path) -> File {
        File::options().write(true).open(path).unwrap()
    }
    let harms: [fn(&Path); 5] = [
        |path| fs::remove_file(path).unwrap(),
        |path| change(path).set_len(path.metadata().unwrap().len() / 2).unwrap(),
        |path| fs::write(path, vec![0; path.metadata().unwrap().len() as usize]).unwrap(),
        |path| fs::write(path, noise(9, path.metadata().unwrap().len() as usize)).unwrap(),
        |path| {
            let mut file = change(path);
            file.seek(SeekFrom::End(-9)).unwrap();
            file.write_all(b"harm").unwrap();
        },
    ];
    let bytes = noise(0, MIB + 100);
    let bench = Bench::new([("f", bytes.clone())]);
    assert_holds(&*bench.blob("f"), 0..bytes.len(), &bytes);
    for (index, harm) in harms.iter().enumerate() {
        for extension in ["data", "blocks", "json"] {
            bench.take_sent();
            bench.files(extension).iter().for_each(|path| harm(path));
            assert_holds(&*bench.blob("f"), 0..bytes.len(), &bytes);
            if (index, extension) == (4, "data") {
                assert_eq!(bench.take_sent(), 1 + 100, "only the damaged block is fetched");
            }
        }
    }
}

#[test]
fn a_new_version_is_fetched_and_one_with_no_version_is_not_kept() {
    let bench = Bench::new([("f", noise(0, MIB))]);
    let old = bench.blob("f");
    assert_holds(&*old, 0..MIB, &noise(0, MIB));
    bench.put("f", noise(1, MIB));
    assert_holds(&*bench.blob("f"), 0..MIB, &noise(1, MIB));
    assert_holds(&*old, 0..MIB, &noise(0, MIB));

    bench.server.hides_versions.store(true, SeqCst);
    assert!(bench.blob("f").local_file().is_none());
    assert!(server::blob(&bench.remote("f").offline(true)).is_err());
}

#[test]
fn a_sharded_model_opens_offline_and_says_what_it_lacks() {
    let shard = |name: &str, seed| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("s.safetensors");
        tensorfile::save(&path, [(name, Tensor::from_vec(noise(seed, MIB), &[MIB]).unwrap())])
            .unwrap();
        fs::read(path).unwrap()
    };
    let index = br#"{"weight_map": {"a": "model-00001-of-00002.safetensors",
        "b": "model-00002-of-00002.safetensors"}}"#;
    let bench = Bench::new([
        ("llm/model.safetensors.index.json", index.to_vec()),
        ("llm/model-00001-of-00002.safetensors", shard("a", 1)),
        ("llm/model-00002-of-00002.safetensors", shard("b", 2)),
    ]);
    let read = |store: &Store, name| store.tensor(name)?.to_vec::<u8>();
    read(&open(&bench.remote("llm")).unwrap(), "a").unwrap();
    bench.take_sent();

    let check = |remote: Remote| {
        let store = open(&remote).unwrap();
        assert!(read(&store, "a").unwrap() == noise(1, MIB));
        let error = read(&store, "b").unwrap_err().to_string();
        assert!(error.contains("not in the cache"), "{error}");
        assert_eq!(bench.take_sent(), 0);
    };
    check(bench.remote("llm").offline(true));
    let error = open(&bench.remote("other").offline(true)).unwrap_err().to_string();
    assert!(error.contains("offline"), "{error}");
    bench.server.is_down.store(true, SeqCst);
    check(bench.remote("llm").retries(0));
}

#[test]
fn the_least_recently_used_files_go_but_not_open_ones() {
    let names = ["a", "b", "c", "d"];
    let bench = Bench::new(names.map(|name| (name, noise(0, MIB))));
    let load = |name| {
        let blob = server::blob(&bench.remote(name).cache_limit(3 * MIB as u64 + 1000)).unwrap();
        assert_holds(&*blob, 0..MIB, &noise(0, MIB));
        blob
    };
    let _open = load("a");
    for name in ["b", "c", "b", "d"] {
        load(name);
    }
    let listed = || {
        let files = bench.cache().list().unwrap().into_iter();
        files.map(|file| file.location.chars().last().unwrap()).collect::<String>()
    };
    server::eventually(|| listed() == "dba");

    let too_large = server::blob(&bench.remote("c").cache_limit(MIB as u64 - 1)).unwrap();
    assert!(too_large.local_file().is_none());
    assert_eq!(listed(), "dba");
}

#[test]
fn clearing_spares_other_files_and_open_stores() {
    let bytes = noise(0, 2 * MIB);
    let bench = Bench::new([("f", bytes.clone())]);
    let (blob, cache) = (bench.blob("f"), bench.cache());
    assert_holds(&*blob, 0..MIB, &bytes);
    let [file] = &cache.list().unwrap()[..] else { panic!() };
    assert_eq!((&*file.location, file.cached, file.len), ("Server/f", 1 << 20, 2 << 20));

    let others = ["mine.data", "remote-v1/notes.json"].map(|name| cache.path().join(name));
    others.iter().for_each(|path| fs::write(path, "mine").unwrap());
    let freed = cache.clear().unwrap();
    assert!(others.iter().all(|path| path.exists()));
    assert_holds(&*blob, 0..2 * MIB, &bytes);
    if cfg!(unix) {
        assert!(freed >= 1 << 20);
        assert_eq!(cache.list().unwrap(), []);
    }
}

#[test]
fn with_no_cache_or_one_that_cannot_be_made_reads_go_to_the_server() {
    let bench = Bench::new([("f", noise(0, MIB))]);
    let blocked = bench.cache().path().join("file");
    fs::write(&blocked, "").unwrap();
    let remote = || bench.remote("f");
    let off = remote().option("cache", "off").unwrap();
    for remote in [off, remote().cache(None), remote().cache(Cache::new(blocked))] {
        let (blob, mut out) = (server::blob(&remote).unwrap(), vec![0; MIB]);
        blob.read_at(0, &mut out).unwrap();
        assert!(blob.local_file().is_none() && out == noise(0, MIB));
    }
    assert_eq!(fs::read_dir(bench.cache().path()).unwrap().count(), 1);
}

#[test]
fn a_wait_can_be_cancelled_and_tried_again() {
    let bytes = noise(0, 2 * MIB);
    let bench = Bench::new([("f", bytes.clone())]);
    let server = bench.server.clone();
    let stop = move |_, _| match server.is_stalled.load(SeqCst) {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    let blob = server::blob(&bench.remote("f").progress(stop)).unwrap();
    bench.server.is_stalled.store(true, SeqCst);
    blob.prefetch(&[0..blob.len()]);
    assert_eq!(blob.fetch(&[0..blob.len()]).unwrap_err().kind(), ErrorKind::Cancelled);
    bench.server.is_stalled.store(false, SeqCst);
    assert_holds(&*blob, 0..bytes.len(), &bytes);
}

#[test]
fn version_1_still_opens() {
    let bench = Bench::new([]);
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cache/fixtures");
    for folder in ["remote-v1", "remote-v1/names"] {
        let copy = bench.cache().path().join(folder);
        fs::create_dir(&copy).unwrap();
        let files = fs::read_dir(fixture.join(folder)).unwrap().map(|file| file.unwrap().path());
        for file in files.filter(|path| path.is_file()) {
            fs::copy(&file, copy.join(file.file_name().unwrap())).unwrap();
        }
    }
    let store = open(&bench.remote("llm").offline(true)).unwrap();
    let values = store.tensor("w").unwrap().to_vec::<u32>().unwrap();
    assert_eq!(values, (0..3000).collect::<Vec<_>>());
    assert_eq!(bench.cache().list().unwrap()[0].location, "Server/llm/model.safetensors");
}
