//! What needs no server: URLs, and a caller's own store in memory.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tensorfile::{ErrorKind, Store, Tensor};
use tensorfile_remote::Remote;
use tensorfile_remote::object_store::memory::InMemory;
use tensorfile_remote::object_store::throttle::{ThrottleConfig, ThrottledStore};
use tensorfile_remote::object_store::{ObjectStore, ObjectStoreExt};

const COUNT: u32 = 1 << 19;

fn values(first: u32) -> Vec<u32> {
    (first..first + COUNT).collect()
}

fn put(store: &InMemory, path: &str, bytes: Vec<u8>) {
    store.put(&path.into(), bytes.into()).now_or_never().unwrap().unwrap();
}

fn put_model(store: &InMemory, first: u32) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let tensor = Tensor::from_vec(values(first), &[COUNT as usize]).unwrap();
    tensorfile::save(&path, [("w", tensor)]).unwrap();
    put(store, "models/a/weights.safetensors", std::fs::read(&path).unwrap());
}

fn model() -> Arc<InMemory> {
    let store = Arc::new(InMemory::new());
    put_model(&store, 0);
    store
}

fn remote(store: Arc<dyn ObjectStore>, path: &str) -> Remote {
    Remote::with_store(store, path).unwrap().cache(None)
}

fn open(remote: &Remote) -> Store {
    Store::open_unmapped(remote.source().unwrap()).unwrap()
}

fn read(store: &Store) -> tensorfile::Result<Vec<u32>> {
    store.tensor("w")?.to_vec()
}

#[test]
fn a_path_names_a_file_or_a_prefix() {
    let store = model();
    for path in ["models/a/weights.safetensors", "models/a", "/models/a/"] {
        assert!(read(&open(&remote(store.clone(), path))).unwrap() == values(0), "{path}");
    }
    let missing = Store::open_unmapped(remote(store, "models/b").source().unwrap());
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::FileNotFound);
}

#[test]
fn ranges_may_overlap_and_come_in_any_order() {
    let (store, mut random) = (Arc::new(InMemory::new()), fastrand::Rng::with_seed(1));
    let mut bytes = vec![0; 5 << 20];
    random.fill(&mut bytes);
    put(&store, "bytes", bytes.clone());
    put(&store, "empty", Vec::new());
    let (folder, _) = remote(store, "").connections(3).folder().unwrap();
    assert_eq!(folder.open("empty").unwrap().len(), 0);

    let blob = folder.open("bytes").unwrap();
    for longest in [10, 100_000, 3 << 20] {
        let mut pick = || {
            let start = random.usize(..bytes.len());
            (start, vec![0; random.usize(1..=longest).min(bytes.len() - start)])
        };
        let mut wanted: Vec<_> = (0..40).map(|_| pick()).collect();
        let mut reads: Vec<_> =
            wanted.iter_mut().map(|(at, out)| (*at as u64, &mut out[..])).collect();
        blob.read_ranges(&mut reads).unwrap();
        assert!(wanted.iter().all(|(at, out)| *out == bytes[*at..][..out.len()]));
    }
    assert_eq!(
        blob.read_at(blob.len() - 1, &mut [0; 2]).unwrap_err().kind(),
        ErrorKind::OutOfBounds
    );
}

#[test]
fn a_store_is_one_version() {
    let objects = model();
    let remote = remote(objects.clone(), "models/a");
    let store = open(&remote);
    put_model(&objects, 1);
    assert_eq!(read(&store).unwrap_err().kind(), ErrorKind::Conflict);
    assert!(read(&open(&remote)).unwrap() == values(1));
}

#[test]
fn progress_comes_on_the_waiting_thread_and_can_cancel() {
    let slow = Arc::new(ThrottledStore::new(model(), ThrottleConfig::default()));
    let (stops, reports) = (Arc::new(AtomicBool::new(false)), Arc::new(Mutex::new(Vec::new())));
    let (should_stop, seen) = (stops.clone(), reports.clone());
    let remote =
        remote(slow.clone(), "models/a/weights.safetensors").progress(move |fetched, wanted| {
            seen.lock().unwrap().push((std::thread::current().id(), fetched, wanted));
            if should_stop.load(Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
    let store = open(&remote);
    assert!(read(&store).unwrap() == values(0));
    let (thread, fetched, wanted) = *reports.lock().unwrap().last().unwrap();
    assert_eq!((thread, fetched), (std::thread::current().id(), wanted));
    assert!(fetched >= u64::from(COUNT) * 3);

    slow.config_mut(|config| config.wait_get_per_call = Duration::from_secs(3600));
    stops.store(true, Relaxed);
    assert_eq!(read(&store).unwrap_err().kind(), ErrorKind::Cancelled);

    slow.config_mut(|config| config.wait_get_per_call = Duration::ZERO);
    stops.store(false, Relaxed);
    assert!(read(&store).unwrap() == values(0));
}

#[test]
fn it_opens_reads_and_drops_inside_a_runtime() {
    use tokio::runtime::Builder;
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let remote = remote(model(), "models/a");
        let runtime = builder.build().unwrap();
        let task = runtime.spawn(async move { read(&open(&remote)).unwrap() });
        assert!(runtime.block_on(task).unwrap() == values(0));
    }
}

#[test]
fn a_url_prints_with_no_secret() {
    for (url, shown) in [
        ("HTTPS://me:secret@host:8443/a%20b?sig=secret#secret", "https://host:8443/a%20b"),
        ("az://box/a?sig=secret", "az://box/a"),
        ("s3://bucket/why? not%20", "s3://bucket/why? not%20"),
        ("hf://datasets/me/data@v1/a", "hf://datasets/me/data@v1/a"),
    ] {
        let remote = Remote::new(url).unwrap().token("secret");
        assert_eq!(format!("{remote} {remote:?}"), format!("{shown} Remote({shown})"));
    }
}

#[test]
fn bad_urls_and_options_are_refused_without_being_repeated() {
    let urls = "model.gguf ftp://secret/a http:// http://me:secret@/a s3:// s3://me:secret@bucket/a \
        s3://bucket/../secret gs://bucket/a?key=secret hf://secret hf://me/model//secret";
    let option = |key, value| Remote::new("s3://bucket/a").unwrap().option(key, value);
    let options =
        [option("secret_acces_key", "s3cr3t"), option("connections", "0"), option("timeout", "-1")];
    for error in urls.split(' ').map(|url| Remote::new(url).unwrap_err()) {
        assert!(error.kind() == ErrorKind::InvalidInput && !error.to_string().contains("secret"));
    }
    for error in options.map(Result::unwrap_err) {
        assert!(error.kind() == ErrorKind::InvalidInput && !error.to_string().contains("s3cr3t"));
    }
}
