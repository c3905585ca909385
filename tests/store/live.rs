//! Readers and writers beside a live writer.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tensorfile::ErrorKind::{Locked, OutOfBounds, ReadOnly, Unsupported};
use tensorfile::{DType, Edit, LiveStore, OpenOptions, RawStore, Store, TensorSpec};

use crate::growth::bytes;
use crate::support::*;

on_both_backings!(
    a_reader_sees_writes_at_once_and_growth_on_refresh,
    a_reader_keeps_bytes_that_would_move_or_be_cut,
    refreshing_beside_a_growing_file_never_fails,
    writers_of_different_rows_lose_nothing,
    rows_are_read_whole,
);

impl Backing {
    fn follow(self, path: &Path) -> tensorfile::Result<LiveStore> {
        match self {
            // SAFETY: only this crate changes the files.
            Self::Mapped => unsafe { LiveStore::open(path) },
            Self::Unmapped => LiveStore::open_unmapped(path),
        }
    }

    fn join(self, path: &Path) -> tensorfile::Result<RawStore> {
        // SAFETY: the store is only used through raw tensors.
        Ok(self.open_mut_with(unsafe { OpenOptions::new().live() }, path)?.into_raw())
    }
}

fn read(reader: &LiveStore, name: &str) -> Vec<u8> {
    reader.tensor(name).unwrap().as_tensor().to_vec().unwrap()
}

fn a_reader_sees_writes_at_once_and_growth_on_refresh(backing: Backing) -> Outcome {
    for target in ["a.safetensors", "folder"] {
        let folder = Folder::new();
        let path = folder.join(target);
        let mut writer = Backing::Mapped.create(&path, &[bytes("k", &[1])])?;
        let mut reader = backing.follow(&path)?;
        let earlier = reader.tensor("k")?;
        writer.resize("k", 2)?;
        writer.add(bytes("v", &[1]))?;
        writer.tensor_mut("k")?.view_mut::<u8>()?.fill(1);
        assert_eq!((read(&reader, "k"), reader.len()), (vec![1], 1));
        assert!(reader.refresh()? && !reader.refresh()?);
        assert_eq!((read(&reader, "k"), read(&reader, "v")), (vec![1, 1], vec![0]));
        assert_eq!(earlier.as_tensor().to_vec::<u8>()?, [1]);
        assert_eq!(reader.fallback().is_none(), backing == Backing::Mapped);

        writer.resize("v", 2)?;
        writer.close()?;
        assert!(!reader.is_replaced());
        drop(backing.create(&path, &[bytes("k", &[2]), bytes("v", &[2])])?);
        assert!(reader.is_replaced() && reader.refresh()? && !reader.is_replaced());
        assert_eq!(read(&reader, "k"), [0, 0]);
    }
    Ok(())
}

fn a_reader_keeps_bytes_that_would_move_or_be_cut(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.join("a.safetensors");
    let mut writer = backing.create(&path, &[bytes("a", &[1]), bytes("b", &[100_000])])?;
    writer.tensor_mut("b")?.view_mut::<u8>()?.fill(2);
    writer.flush()?;
    let mut reader = backing.follow(&path)?;
    for (name, rows) in [("a", 50), ("b", 1)] {
        writer.resize(name, rows)?;
        assert!(read(&reader, "b") == [2; 100_000] && reader.is_replaced());
        assert!(reader.refresh()?);
    }
    assert_eq!(read(&reader, "b"), [2]);
    drop(writer);

    let mut edit = Edit::open_in_place(&path)?;
    edit.remove("a")?;
    fails(edit.commit(), Locked, &["live reader"]);
    Ok(())
}

fn refreshing_beside_a_growing_file_never_fails(backing: Backing) -> Outcome {
    const ROWS: usize = 120;
    for target in ["a.npy", "a.safetensors", "folder"] {
        let folder = Folder::new();
        let path = folder.join(target);
        let mut writer = Backing::Mapped.create(&path, &[bytes("data", &[0, 1000])])?;
        let mut reader = backing.follow(&path)?;
        let growing =
            std::thread::spawn(move || (1..=ROWS).try_for_each(|n| writer.resize("data", n)));
        let mut seen = 0;
        while !growing.is_finished() {
            reader.refresh()?;
            let rows = read(&reader, "data").len() / 1000;
            assert!(rows >= seen, "{target}: {rows} rows after {seen}");
            let fallback = reader.fallback();
            assert_eq!(fallback.is_none(), backing == Backing::Mapped, "{target}: {fallback:?}");
            seen = rows;
        }
        growing.join().unwrap()?;
        reader.refresh()?;
        assert_eq!(reader.spec("data")?.shape(), [ROWS, 1000]);
    }
    Ok(())
}

fn writers_of_different_rows_lose_nothing(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let reader = Store::open_unmapped(&path)?;
    fails(backing.join(&path), Locked, &["in use"]);
    drop(reader);

    let (mut first, second) = (backing.join(&path)?, backing.join(&path)?);
    first.tensor_mut("b")?.scatter(&[0], &[1])?;
    second.tensor_mut("b")?.scatter(&[1], &[2])?;
    first.flush()?;
    second.flush()?;
    assert_eq!(first.tensor("b")?.as_tensor().to_vec::<i16>()?, [1, 2, 9]);
    fails(Store::open_unmapped(&path), Locked, &["open for update"]);
    fails(backing.update(&path), Locked, &[]);
    fails(tensorfile::save(&path, [("b", tensor(&B))]), Locked, &[]);
    fails(first.resize("b", 4), Locked, &["other writers"]);
    drop(second);
    first.resize("b", 4)?;
    drop(first);
    assert_eq!(stored::<i16>(&path, "b"), [1, 2, 9, 0]);
    Ok(())
}

fn rows_are_read_whole(backing: Backing) -> Outcome {
    const WIDTH: usize = 512;
    let folder = Folder::new();
    let path = folder.join("a.npy");
    drop(backing.create(&path, &[TensorSpec::new("data", DType::U32, &[4, WIDTH])])?);
    fails(Backing::Unmapped.join(&path)?.whole_rows("data"), Unsupported, &["mapping"]);
    let reader = backing.follow(&path)?.whole_rows("data")?;
    fails(reader.scatter(&[0], &[0; WIDTH]), ReadOnly, &[]);
    fails(reader.gather_into(&[4], &mut [0u32; WIDTH]), OutOfBounds, &["row 4"]);

    let is_done = AtomicBool::new(false);
    let write = || {
        let rows = Backing::Mapped.join(&path).unwrap().whole_rows("data").unwrap();
        for value in (1u32..).take_while(|_| !is_done.load(Relaxed)) {
            rows.scatter(&[0, 1, 2, 3], &[value; 4 * WIDTH]).unwrap();
        }
    };
    let torn = std::thread::scope(|scope| {
        let writers = [scope.spawn(write), scope.spawn(write)];
        let (mut out, mut changes, mut torn) = ([0f64; 4 * WIDTH], 0, 0);
        while changes < 300 && !writers.iter().any(|writer| writer.is_finished()) {
            let before = out[0];
            reader.gather_into(&[0, 1, 2, 3], &mut out).unwrap();
            torn += out.chunks(WIDTH).filter(|row| row[1..] != row[..WIDTH - 1]).count();
            changes += usize::from(out[0] != before);
        }
        is_done.store(true, Relaxed);
        torn
    });
    drop(reader);
    assert_eq!((torn, folder.names()), (0, vec!["a.npy".to_owned()]));
    Ok(())
}
