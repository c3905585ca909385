//! A store that counts, stalls and goes down, and a cache for it.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, fs, io, thread};

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::stream::BoxStream;
use tempfile::TempDir;
use tensorfile::Blob;
use tensorfile_remote::object_store::client::{HttpError, HttpErrorKind};
use tensorfile_remote::object_store::memory::InMemory;
use tensorfile_remote::object_store::path::Path;
use tensorfile_remote::object_store::*;
use tensorfile_remote::{Cache, Remote};

pub const MIB: usize = 1 << 20;

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn blob(remote: &Remote) -> tensorfile::Result<Arc<dyn Blob>> {
    remote.folder().and_then(|(folder, name)| folder.open(&name))
}

/// Checks that `blob` is cached, and gives `bytes` in `range`.
pub fn assert_holds(blob: &dyn Blob, range: Range<usize>, bytes: &[u8]) {
    let mut out = vec![0; range.len()];
    blob.read_at(range.start as u64, &mut out).unwrap();
    assert!(blob.local_file().is_some() && out == bytes[range]);
}

pub fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed().as_secs() < 30, "it never came about");
        thread::sleep(Duration::from_millis(2));
    }
}

pub struct Bench {
    pub server: Arc<Server>,
    folder: TempDir,
    /// Tests run one at a time, since a forked child would keep another test's files open.
    _turn: MutexGuard<'static, ()>,
}

impl Bench {
    pub fn new<const N: usize>(files: [(&str, Vec<u8>); N]) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let bench = Self { server: Arc::default(), folder: TempDir::new().unwrap(), _turn };
        files.into_iter().for_each(|(name, bytes)| bench.put(name, bytes));
        bench
    }

    pub fn put(&self, name: &str, bytes: Vec<u8>) {
        self.server.files.put(&name.into(), bytes.into()).now_or_never().unwrap().unwrap();
    }

    pub fn cache(&self) -> Cache {
        Cache::new(self.folder.path())
    }

    pub fn remote(&self, name: &str) -> Remote {
        Remote::with_store(self.server.clone(), name).unwrap().cache(self.cache())
    }

    pub fn blob(&self, name: &str) -> Arc<dyn Blob> {
        blob(&self.remote(name)).unwrap()
    }

    /// The bytes sent to this process since the last call.
    pub fn take_sent(&self) -> usize {
        self.server.sent.swap(0, SeqCst)
    }

    /// The cache's files that have this extension.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let list = |name| fs::read_dir(self.folder.path().join(name)).unwrap();
        let paths = list("remote-v1").chain(list("remote-v1/names")).map(|it| it.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
    }
}

#[derive(Debug, Default)]
pub struct Server {
    files: InMemory,
    sent: AtomicUsize,
    /// The requests that have been kept waiting.
    pub stalls: AtomicUsize,
    pub is_stalled: AtomicBool,
    pub is_down: AtomicBool,
    pub hides_versions: AtomicBool,
}

impl Server {
    fn connect(&self) -> Result<()> {
        let refused = io::Error::from(io::ErrorKind::ConnectionRefused);
        let source = Box::new(HttpError::new(HttpErrorKind::Connect, refused));
        if self.is_down.load(SeqCst) {
            Err(Error::Generic { store: "test", source })
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Server")
    }
}

#[async_trait]
impl ObjectStore for Server {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.connect()?;
        self.stalls.fetch_add(self.is_stalled.load(SeqCst).into(), SeqCst);
        while self.is_stalled.load(SeqCst) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        let mut got = self.files.get_opts(path, options).await?;
        self.sent.fetch_add((got.range.end - got.range.start) as usize, SeqCst);
        got.meta.last_modified = Default::default();
        got.meta.e_tag.take_if(|_| self.hides_versions.load(SeqCst));
        Ok(got)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.connect()?;
        self.files.list_with_delimiter(prefix).await
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        unreachable!("nothing is written")
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("nothing is written")
    }

    fn delete_stream(
        &self,
        _: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        unreachable!("nothing is written")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("nothing is written")
    }
}
