//! Serves embedding rows from a mapped file over HTTP on loopback, and takes up new versions of the
//! file while its own clients keep it busy and check every answer.
//!
//! ```sh
//! cargo run --example embedding_service
//! ```
//!
//! `GET /rows/3,17` answers with those rows as little-endian `f32`.
//!
//! Touching a mapped page can stall a thread on the disk, and with it every task on that thread.
//! So the async side never holds a tensor. Blocking threads open the file, copy rows out of it and
//! unmap it, and hand over only owned bytes.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use tensorfile::{DType, ErrorKind, Metadata, SaveOptions, Store, Tensor, Value};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
type Connection = BufReader<TcpStream>;

const ROWS: usize = 2048;
const WIDTH: usize = 32;
const LAST_VERSION: u64 = 4;
const CLIENTS: u64 = 4;
const REQUESTS_PER_VERSION: usize = 40;
const LONGEST_HEAD: u64 = 8192;

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("embeddings.safetensors");
    let first = path.clone();
    let table = spawn_blocking(move || publish(&first, 1).and_then(|()| Table::open(first)));
    let table = Arc::new(table.await??);

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    println!("serving on http://{address}");
    tokio::spawn(watch(table.clone()));
    tokio::spawn(serve(listener, table));

    let mut answers = 0;
    for version in 2..=LAST_VERSION {
        let mut clients = JoinSet::new();
        for client in 0..CLIENTS {
            clients.spawn(ask_until(address, version, version * CLIENTS + client));
        }
        let path = path.clone();
        spawn_blocking(move || publish(&path, version)).await??;
        for asked in timeout(Duration::from_secs(60), clients.join_all()).await? {
            answers += asked?;
        }
        println!("every client has reached version {version}");
    }
    println!("every answer was right, of {answers}");
    Ok(())
}

/// The current version of the file. Each method blocks.
struct Table {
    path: PathBuf,
    store: RwLock<Arc<Store>>,
}

impl Table {
    fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { store: RwLock::new(map(&path)?), path })
    }

    /// The version, and the rows as it has them.
    fn look_up(&self, rows: &[usize]) -> tensorfile::Result<(String, Vec<u8>)> {
        let store = self.current();
        let embeddings = store.tensor("embeddings")?;
        let mut values = vec![0f32; rows.len() * embeddings.shape()[1..].iter().product::<usize>()];
        embeddings.gather_into(rows, &mut values)?;
        let version = store.metadata().get("version").map(Value::to_string).unwrap_or_default();
        Ok((version, values.into_iter().flat_map(f32::to_le_bytes).collect()))
    }

    /// Look-ups under way keep the old mapping, and the last of them unmaps it.
    fn reload_if_stale(&self) -> Result<()> {
        if self.current().is_stale() {
            let new = map(&self.path)?;
            let _old = std::mem::replace(&mut *self.store.write().expect("no holder panics"), new);
        }
        Ok(())
    }

    fn current(&self) -> Arc<Store> {
        // Tokio panics at this on an async thread, so no such thread ever gets at the mapping.
        tokio::runtime::Handle::current().block_on(async {});
        self.store.read().expect("no holder panics").clone()
    }
}

fn map(path: &Path) -> Result<Arc<Store>> {
    // SAFETY: the file is only ever replaced, which leaves the mapped bytes as they are.
    let store = unsafe { Store::open(path)? };
    store.tensor("embeddings")?.prefetch()?;
    Ok(Arc::new(store))
}

async fn watch(table: Arc<Table>) {
    loop {
        sleep(Duration::from_millis(10)).await;
        let table = table.clone();
        if let Ok(Err(error)) = spawn_blocking(move || table.reload_if_stale()).await {
            eprintln!("still serving the old version: {error}");
        }
    }
}

async fn serve(listener: TcpListener, table: Arc<Table>) -> Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        tokio::spawn(converse(BufReader::new(stream), table.clone()));
    }
}

async fn converse(mut connection: Connection, table: Arc<Table>) -> Result<()> {
    while let Some(head) = read_head(&mut connection).await? {
        let table = table.clone();
        let (status, version, body) = match requested_rows(&head) {
            None => ("400 Bad Request", String::new(), b"try GET /rows/3,17".to_vec()),
            Some(rows) => match spawn_blocking(move || table.look_up(&rows)).await? {
                Ok((version, body)) => ("200 OK", version, body),
                Err(error) if error.kind() == ErrorKind::OutOfBounds => {
                    ("404 Not Found", String::new(), b"there is no such row".to_vec())
                }
                Err(error) => return Err(error.into()),
            },
        };
        let length = body.len();
        let head =
            format!("HTTP/1.1 {status}\r\nVersion: {version}\r\nContent-Length: {length}\r\n\r\n");
        connection.write_all(&[head.as_bytes(), &body].concat()).await?;
    }
    Ok(())
}

fn requested_rows(head: &str) -> Option<Vec<usize>> {
    let (rows, _) = head.strip_prefix("GET /rows/")?.split_once(' ')?;
    rows.split(',').map(|row| row.parse().ok()).collect()
}

/// A message up to its blank line, or `None` if the peer has left or goes on for too long.
async fn read_head(connection: &mut Connection) -> Result<Option<String>> {
    let (mut head, mut limited) = (String::new(), connection.take(LONGEST_HEAD));
    while !head.ends_with("\r\n\r\n") {
        if limited.read_line(&mut head).await? == 0 {
            return Ok(None);
        }
    }
    Ok(Some(head))
}

/// A small integer, which `f16` holds exactly.
fn expected(version: u64, row: usize, column: usize) -> f32 {
    ((version as usize * 501 + row + column * 7) % 2048) as f32
}

/// Saving is atomic: the service finds the old file or the new one, and never a mixture.
fn publish(path: &Path, version: u64) -> Result<()> {
    let values = (0..ROWS * WIDTH).map(|at| expected(version, at / WIDTH, at % WIDTH)).collect();
    let mut metadata = Metadata::new();
    metadata.insert("version", version.to_string());
    let options = SaveOptions::new().metadata(metadata).float_dtype(DType::F16);
    Ok(options.save(path, [("embeddings", Tensor::from_vec::<f32>(values, &[ROWS, WIDTH])?)])?)
}

/// Asks for random rows until `wanted` has answered often enough, and says how often it asked.
async fn ask_until(address: SocketAddr, wanted: u64, seed: u64) -> Result<usize> {
    let mut connection = BufReader::new(TcpStream::connect(address).await?);
    let (mut random, mut versions) = (fastrand::Rng::with_seed(seed), Vec::new());
    while !versions.ends_with(&[wanted; REQUESTS_PER_VERSION]) {
        let rows: Vec<usize> = (0..random.usize(1..=8)).map(|_| random.usize(..ROWS)).collect();
        let list: Vec<String> = rows.iter().map(usize::to_string).collect();
        let (head, body) = get(&mut connection, &format!("/rows/{}", list.join(","))).await?;
        let version = header(&head, "Version")?;
        let values =
            rows.iter().flat_map(|&row| (0..WIDTH).map(move |at| expected(version, row, at)));
        assert!(values.flat_map(f32::to_le_bytes).eq(body), "rows {rows:?} are wrong");
        assert!(versions.last().is_none_or(|&last| last <= version), "an old version came back");
        versions.push(version);
        sleep(Duration::from_millis(1)).await;
    }
    let (head, _) = get(&mut connection, &format!("/rows/{ROWS}")).await?;
    assert!(head.starts_with("HTTP/1.1 404"), "{head}");
    Ok(versions.len() + 1)
}

async fn get(connection: &mut Connection, target: &str) -> Result<(String, Vec<u8>)> {
    connection
        .write_all(format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
        .await?;
    let head = read_head(connection).await?.ok_or("the service hung up")?;
    let mut body = vec![0; header(&head, "Content-Length")? as usize];
    connection.read_exact(&mut body).await?;
    Ok((head, body))
}

fn header(head: &str, name: &str) -> Result<u64> {
    let value = head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.ok_or_else(|| format!("there is no {name} in {head:?}"))?.parse()?)
}
