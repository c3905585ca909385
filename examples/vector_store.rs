//! A vector store in a folder. One process inserts and updates vectors while others search them, and
//! any of them can be killed at any moment.
//!
//! ```sh
//! echo '7 0.5 1 0 0' | cargo run --example vector_store -- write vectors 4
//! echo '0.4 1 0 0' | cargo run --example vector_store -- serve vectors
//! ```
//!
//! `write` takes lines of an id and a vector, and prints each id once its vector is durable. `serve`
//! takes lines of a vector, and prints the nearest one's id and squared distance. It needs Linux.
//!
//! Row `n` of `vectors` belongs to element `n` of `ids`. A new vector is made durable before its id,
//! and rows whose id is zero are free, so a crash never leaves an id without its vector.

use std::collections::HashMap;
use std::error::Error;
use std::io::{BufRead, Write};
use std::num::NonZeroU64;
use std::path::Path;

use tensorfile::{DType, ErrorKind, LiveStore, RawStore, StoreMut, TensorSpec, WholeRows};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (input, output) = (std::io::stdin().lock(), std::io::stdout());
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["write", folder, width] => write(folder.as_ref(), width.parse()?, input, output),
        ["serve", folder] => serve(folder.as_ref(), input, output),
        _ => Err("usage: vector_store write FOLDER WIDTH, or vector_store serve FOLDER".into()),
    }
}

fn write(folder: &Path, width: usize, input: impl BufRead, mut output: impl Write) -> Result {
    let mut writer = Writer::open(folder, width)?;
    for line in input.lines() {
        let line = line?;
        let (id, vector) = line.split_once(' ').ok_or("a line is an id and a vector")?;
        writer.put(id.parse()?, &parse(vector)?)?;
        writeln!(output, "{id}")?;
    }
    Ok(())
}

fn serve(folder: &Path, input: impl BufRead, mut output: impl Write) -> Result {
    let mut server = Server::open(folder)?;
    for line in input.lines() {
        match server.nearest(&parse(&line?)?)? {
            Some((id, distance)) => writeln!(output, "{id} {distance}")?,
            None => writeln!(output, "none")?,
        }
    }
    Ok(())
}

fn parse(vector: &str) -> Result<Vec<f32>> {
    Ok(vector.split_whitespace().map(str::parse).collect::<std::result::Result<_, _>>()?)
}

struct Writer {
    store: RawStore,
    vectors: WholeRows,
    rows: HashMap<u64, usize>,
}

impl Writer {
    fn open(folder: &Path, width: usize) -> Result<Self> {
        let specs = [
            TensorSpec::new("vectors", DType::F32, &[0, width]),
            TensorSpec::new("ids", DType::U64, &[0]),
        ];
        // SAFETY: only this program changes the folder.
        let store = unsafe {
            match StoreMut::open(folder) {
                Err(error) if error.kind() == ErrorKind::FileNotFound => {
                    StoreMut::create(folder, specs)
                }
                opened => opened,
            }
        };
        let store = store?.into_raw();
        let ids = store.tensor("ids")?.as_tensor().to_vec::<u64>()?;
        let rows = ids.into_iter().take_while(|&id| id != 0).zip(0..).collect();
        Ok(Self { vectors: store.whole_rows("vectors")?, store, rows })
    }

    /// Inserts or updates a vector, and returns once it is durable.
    fn put(&mut self, id: NonZeroU64, vector: &[f32]) -> Result {
        let row = self.rows.get(&id.get()).copied().unwrap_or(self.rows.len());
        if row == self.store.spec("ids")?.shape()[0] {
            // `ids` grows last, so that it is never the longer.
            self.store.resize("vectors", 2 * row + 1)?;
            self.store.resize("ids", 2 * row + 1)?;
            self.vectors = self.store.whole_rows("vectors")?;
        }
        self.vectors.scatter(&[row], vector)?;
        self.store.flush_rows("vectors", row..=row)?;
        if self.rows.insert(id.get(), row).is_none() {
            self.store.tensor_mut("ids")?.scatter(&[row], &[id.get()])?;
            self.store.flush_rows("ids", row..=row)?;
        }
        Ok(())
    }
}

struct Server {
    store: LiveStore,
    vectors: WholeRows,
}

impl Server {
    fn open(folder: &Path) -> Result<Self> {
        // SAFETY: only this program changes the folder.
        let store = unsafe { LiveStore::open(folder)? };
        Ok(Self { vectors: store.whole_rows("vectors")?, store })
    }

    /// Visits every id with its vector, as they are now.
    fn scan(&mut self, mut visit: impl FnMut(u64, &[f32])) -> Result {
        const BATCH: usize = 256;
        if self.store.refresh()? {
            self.vectors = self.store.whole_rows("vectors")?;
        }
        let &[len, width] = self.vectors.as_raw().shape() else {
            return Err("the vectors are not a matrix".into());
        };
        let ids = self.store.tensor("ids")?.as_tensor().to_vec::<u64>()?;
        let rows: Vec<usize> = (0..len.min(ids.len())).take_while(|&row| ids[row] != 0).collect();
        for rows in rows.chunks(BATCH) {
            let mut vectors = vec![0f32; rows.len() * width];
            self.vectors.gather_into(rows, &mut vectors)?;
            rows.iter()
                .zip(vectors.chunks(width.max(1)))
                .for_each(|(&row, it)| visit(ids[row], it));
        }
        Ok(())
    }

    fn nearest(&mut self, query: &[f32]) -> Result<Option<(u64, f32)>> {
        if self.vectors.as_raw().shape()[1..] != [query.len()] {
            return Err("the query is not as long as the vectors".into());
        }
        let mut best: Option<(u64, f32)> = None;
        self.scan(|id, vector| {
            let distance = vector.iter().zip(query).map(|(a, b)| (a - b).powi(2)).sum();
            if best.is_none_or(|(_, least)| distance < least) {
                best = Some((id, distance));
            }
        })?;
        Ok(best)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::BufReader;
    use std::process::{Command, Stdio};

    use super::*;

    /// Long enough that a kill often lands within a row.
    const WIDTH: usize = 16_384;
    const FOLDER: &str = "VECTOR_STORE_FOLDER";
    const FIRST: &str = "VECTOR_STORE_FIRST";

    /// Two steps in three update one of two hot vectors, and the third inserts. The vector is the step.
    fn id_at(step: u64) -> u64 {
        if step.is_multiple_of(3) { step } else { step % 3 }
    }

    #[test]
    fn it_is_served_whole_while_its_writers_are_killed() -> Result {
        if let (Ok(folder), Ok(first)) = (std::env::var(FOLDER), std::env::var(FIRST)) {
            let mut writer = Writer::open(folder.as_ref(), WIDTH)?;
            for step in first.parse()?.. {
                writer.put(id_at(step).try_into()?, &[step as f32; WIDTH])?;
                println!("durable {step}");
            }
        }

        let (folder, mut random) = (tempfile::tempdir()?, fastrand::Rng::with_seed(14));
        drop(Writer::open(folder.path(), WIDTH)?);
        let (mut server, mut durable) = (Server::open(folder.path())?, HashMap::new());
        let check = |server: &mut Server, durable: &HashMap<u64, u64>| {
            let mut missing = durable.clone();
            server.scan(|id, vector| {
                assert!(vector[1..] == vector[..WIDTH - 1], "{id} is torn");
                assert!(vector[0] >= missing.remove(&id).unwrap_or(1) as f32, "{id} went back");
            })?;
            assert!(missing.is_empty(), "lost: {missing:?}");
            Result::Ok(())
        };
        for life in 0..20 {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .arg("--nocapture")
                .env(FOLDER, folder.path())
                .env(FIRST, (life * 100_000 + 1).to_string());
            let mut writer = command.stdout(Stdio::piped()).spawn()?;
            let lines = BufReader::new(writer.stdout.take().unwrap()).lines().map(|it| it.unwrap());
            let mut steps = lines.filter_map(|line| line.rsplit_once("durable ")?.1.parse().ok());
            for _ in 0..random.usize(1..4) {
                let step = steps.next().expect("the writer lives");
                durable.insert(id_at(step), step);
            }
            if life % 4 == 0 {
                check(&mut server, &durable)?;
            }
            std::thread::sleep(std::time::Duration::from_micros(random.u64(..3000)));
            writer.kill()?;
            writer.wait()?;
            durable.extend(steps.map(|step| (id_at(step), step)));
            check(&mut server, &durable)?;
        }

        drop(server);
        check(&mut Server::open(folder.path())?, &durable)?;
        let (line, mut printed) = ("-1 ".repeat(WIDTH), Vec::new());
        write(folder.path(), WIDTH, format!("5 {line}").as_bytes(), &mut printed)?;
        serve(folder.path(), line.as_bytes(), &mut printed)?;
        assert_eq!(String::from_utf8(printed)?, "5\n5 0\n");
        Ok(())
    }
}
