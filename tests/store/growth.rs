//! Creating a store, resizing and adding tensors, and flushing rows.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fastrand::Rng;
use tensorfile::ErrorKind::{
    InvalidInput, Locked, OutOfBounds, ReadOnly, ShapeMismatch, UnknownName, Unsupported,
};
use tensorfile::{
    DType, Edit, Metadata, OpenOptions, RawTensor, SaveOptions, Store, StoreMut, TensorRef,
    TensorSpec,
};

use crate::support::*;

on_both_backings!(
    random_changes_match_a_model,
    created_tensors_are_never_tied,
    a_folder_is_an_ordinary_model,
    a_saved_model_keeps_its_checksums_ties_and_metadata,
    an_npy_header_keeps_its_spelling,
    raw_tensors_outlast_growth,
    bytes_in_use_are_neither_moved_nor_cut,
    added_tensors_are_aligned,
    what_cannot_grow_is_refused,
);

impl Backing {
    pub fn create(self, path: &Path, specs: &[TensorSpec]) -> tensorfile::Result<StoreMut> {
        self.create_with(OpenOptions::new(), path, specs)
    }

    fn create_with(
        self,
        options: OpenOptions,
        path: &Path,
        specs: &[TensorSpec],
    ) -> tensorfile::Result<StoreMut> {
        match self {
            // SAFETY: as for `open_with`.
            Self::Mapped => unsafe { options.create(path, specs.to_vec()) },
            Self::Unmapped => options.create_unmapped(path, specs.to_vec()),
        }
    }
}

pub fn bytes(name: &str, shape: &[usize]) -> TensorSpec {
    TensorSpec::new(name, DType::U8, shape)
}

/// A tensor of the model: its spec, and each row's value.
type Modelled = (TensorSpec, Vec<u8>);

fn random_spec(random: &mut Rng, name: &str) -> Modelled {
    let dtype = [DType::U8, DType::I16, DType::F32, DType::U64][random.usize(..4)];
    let (rows, width) = (random.usize(..4), [1, 3, 700][random.usize(..3)]);
    (TensorSpec::new(name, dtype, &[rows, width]), vec![0; rows])
}

fn check(found: &TensorRef<'_>, (spec, rows): &Modelled) -> Outcome {
    let width = spec.shape()[1];
    assert_eq!((found.dtype(), found.shape()), (spec.dtype(), &[rows.len(), width][..]));
    let expected: Vec<_> = rows.iter().flat_map(|&value| vec![value; width]).collect();
    assert!(found.to_vec::<u8>()? == expected, "{spec:?} should have the rows {rows:?}");
    Ok(())
}

fn random_changes_match_a_model(backing: Backing) -> Outcome {
    for seed in 0..12 {
        let (folder, mut random) = (Folder::new(), Rng::with_seed(seed));
        let path = folder.join(["a.npy", "a.safetensors", "folder"][seed as usize % 3]);
        let is_npy = seed % 3 == 0;
        let names = if is_npy { &["data"][..] } else { &["a", "b"] };
        let mut model: BTreeMap<String, Modelled> =
            names.iter().map(|&name| (name.into(), random_spec(&mut random, name))).collect();
        let specs: Vec<_> = model.values().map(|(spec, _)| spec.clone()).collect();
        let mut store = backing.create(&path, &specs)?;
        let on_disk = |name: &str| {
            // SAFETY: it is not mapped, so nothing is viewed in place.
            unsafe { OpenOptions::new().without_locks() }
                .verify(true)
                .open_unmapped(&path)?
                .tensor(name)
        };
        for step in 0..60 {
            let name = random.choice(model.keys()).unwrap().clone();
            let (spec, rows) = model.get_mut(&name).unwrap();
            match random.usize(..10) {
                0..3 => {
                    rows.resize(random.usize(..12), 0);
                    store.resize(&name, rows.len())?;
                }
                3 if !is_npy => {
                    let new = random_spec(&mut random, &format!("added{step}"));
                    store.add(new.0.clone())?;
                    model.insert(new.0.name().into(), new);
                }
                4 => {
                    store.flush()?;
                    model.iter().try_for_each(|(name, it)| check(&on_disk(name)?, it))?;
                }
                5 => {
                    drop(store);
                    store = backing.update(&path)?;
                }
                _ if !rows.is_empty() => {
                    let (row, value) = (random.usize(..rows.len()), random.u8(1..));
                    let values = vec![value; spec.shape()[1]];
                    store.tensor_mut(&name)?.select(0, row)?.copy_from(&tensor(&values))?;
                    rows[row] = value;
                    if random.bool() {
                        store.flush_rows(&name, row..=row)?;
                        assert_eq!(on_disk(&name)?.select(0, row)?.to_vec::<u8>()?, values);
                    }
                }
                _ => {}
            }
            model.iter().try_for_each(|(name, it)| check(&store.tensor(name)?, it))?;
        }
        store.close()?;
        let store = Backing::Mapped.open(&path)?;
        assert_eq!(store.len(), model.len());
        for (name, modelled) in &model {
            check(&store.tensor(name)?, modelled)?;
            assert_eq!(store.tensor(name)?.copy_reason(), None, "seed {seed}");
        }
    }
    Ok(())
}

fn created_tensors_are_never_tied(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let mut store = backing.create(&path, &[bytes("k", &[2]), bytes("v", &[2])])?;
    store.tensor_mut("k")?.view_mut::<u8>()?.fill(1);
    store.close()?;
    assert_eq!((stored::<u8>(&path, "k"), stored::<u8>(&path, "v")), (vec![1, 1], vec![0, 0]));

    let mut store = backing.create(&folder.join("a.npy"), &[bytes("k", &[0])])?;
    store.resize("k", 1)?;
    store.close()?;
    assert_eq!(stored::<u8>(&folder.join("a.npy"), "data"), [0]);
    Ok(())
}

fn a_folder_is_an_ordinary_model(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let mut store = backing.create(folder.path(), &[])?;
    ["a", "b", "c"].into_iter().try_for_each(|name| store.add(bytes(name, &[1])))?;
    store.resize("a", 10)?;
    store.tensor_mut("b")?.view_mut::<u8>()?.fill(2);
    store.close()?;

    let shards = (1..=3).map(|number| format!("model-0000{number}-of-00003.safetensors"));
    let index = "model.safetensors.index.json";
    assert_eq!(folder.names(), Vec::from_iter(shards.chain([index.into()])));
    assert!(fs::read_to_string(folder.join(index))?.contains(r#""total_size": 12"#));
    assert_eq!(stored::<u8>(folder.path(), "b"), [2]);
    Ok(())
}

fn a_saved_model_keeps_its_checksums_ties_and_metadata(backing: Backing) -> Outcome {
    for shard_size in [u64::MAX, 1] {
        let (folder, w) = (Folder::new(), tensor(&W));
        let (path, mut metadata) = (folder.join("model.safetensors"), Metadata::new());
        metadata.insert("note", "kept");
        let options = SaveOptions::new().metadata(metadata.clone()).max_shard_size(shard_size);
        options
            .save(&path, [("w", &w), ("tied", &w), ("b", &tensor(&B)), ("c", &tensor(&[1u8]))])?;

        let mut store = backing.open_mut_with(OpenOptions::new().verify(true), &path)?;
        store.tensor_mut("c")?.view_mut::<u8>()?.fill(2);
        store.resize("tied", 7)?;
        store.add(bytes("new", &[1]))?;
        store.tensor_mut("w")?.view_mut::<f32>()?[6] = 6.0;
        assert_eq!(store.tensor("c")?.to_vec::<u8>()?, [2]);
        store.close()?;

        let store = OpenOptions::new().verify(true).open_unmapped(&path)?;
        assert_eq!(store.tensor("tied")?.to_vec::<u8>()?, [0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(store.tensor("b")?.to_vec::<i16>()?, B);
        assert_eq!((store.tensor("c")?.to_vec::<u8>()?, store.metadata()), (vec![2], &metadata));
        let listed = tensorfile::ops::list(&store)?;
        assert_eq!(
            Vec::from_iter(listed.iter().filter(|it| it.crc32.is_some()).map(|it| it.name)),
            ["b"]
        );
    }
    Ok(())
}

fn an_npy_header_keeps_its_spelling(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npy", npy_file(">u2", true, "(1L, 2L)", &[0, 1, 0, 2]));
    backing.update(&path)?.resize("data", 2)?;
    assert_eq!(fs::read(&path)?, npy_file(">u2", false, "(2, 2L)", &[0, 1, 0, 2, 0, 0, 0, 0]));

    let tight =
        b"\x93NUMPY\x01\x00\x34\x00{'descr':'|u1','fortran_order':False,'shape':(1,)} \n\x07";
    let path = folder.write("tight.npy", tight);
    let mut store = backing.update(&path)?;
    store.resize("data", 1000)?;
    store.tensor_mut("data")?.view_mut::<u8>()?[1] = 8;
    fails(Store::open_unmapped(&path), Locked, &[]);
    store.close()?;
    assert_eq!(stored::<u8>(&path, "data")[..3], [7, 8, 0]);
    Ok(())
}

fn raw_tensors_outlast_growth(backing: Backing) -> Outcome {
    const WIDTH: usize = 100_000;
    let folder = Folder::new();
    let path = folder.join("a.safetensors");
    let mut store = backing.create(&path, &[bytes("k", &[1, WIDTH])])?.into_raw();
    let mut earlier = Vec::<RawTensor>::new();
    for rows in 2..=40 {
        earlier.push(store.tensor_mut("k")?);
        store.resize("k", rows)?;
    }
    let mut addresses: Vec<_> = earlier.iter().map(RawTensor::as_ptr).collect();
    for (column, &first) in addresses.iter().enumerate() {
        // SAFETY: each tensor has a first row, and no other thread uses it.
        unsafe { first.add(column).write(1) };
    }
    addresses.dedup();
    assert!(addresses.len() <= 4, "{} mappings", addresses.len());
    assert_eq!(store.tensor("k")?.as_tensor().select(0, 0)?.to_vec::<u8>()?[..39], [1; 39]);
    store.flush_rows("k", ..1)?;
    assert_eq!(fs::read(&path)?.iter().rev().take(40 * WIDTH).filter(|&&it| it == 1).count(), 39);
    Ok(())
}

fn bytes_in_use_are_neither_moved_nor_cut(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.join("a.safetensors");
    let mut store = backing.create(&path, &[bytes("a", &[2]), bytes("b", &[2])])?.into_raw();
    let (a, b) = (store.tensor_mut("a")?, store.tensor_mut("b")?.slice(0, 1..)?);
    b.scatter(&[0], &[5])?;
    fails(store.resize("a", 3), Locked, &["move or cut", "\"b\""]);
    fails(store.resize("b", 1), Locked, &["move or cut"]);
    store.resize("b", 3)?;
    store.resize("b", 2)?;
    drop(b);

    let mut clone = store.clone();
    clone.resize("a", 3)?;
    a.scatter(&[1], &[4])?;
    assert_eq!(store.tensor("a")?.shape(), [3]);
    store.refresh();
    assert_eq!(store.spec("a")?.shape(), [3]);
    drop((a, clone, store));
    assert_eq!((stored::<u8>(&path, "a"), stored::<u8>(&path, "b")), (vec![0, 4, 0], vec![0, 5]));
    Ok(())
}

fn added_tensors_are_aligned(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.join("a.safetensors");
    let reason = |name| Backing::Mapped.open(&path)?.tensor(name).map(|it| it.copy_reason());
    tensorfile::save(&path, [("odd", tensor(&[1u8, 2, 3]))])?;
    let mut edit = Edit::open_in_place(&path)?;
    edit.set("edited", tensor(&W));
    edit.commit()?;
    backing.update(&path)?.add(TensorSpec::new("added", DType::F64, &[1]))?;
    assert_eq!((reason("edited")?, reason("added")?), (None, None));
    assert_eq!(
        (stored::<u8>(&path, "odd"), stored::<f32>(&path, "edited")),
        (vec![1, 2, 3], W.into())
    );

    // What is in use cannot make way.
    let mut store = backing.update(&path)?.into_raw();
    let odd = store.tensor("odd")?;
    store.add(TensorSpec::new("late", DType::F32, &[1]))?;
    assert_eq!(odd.as_tensor().to_vec::<u8>()?, [1, 2, 3]);
    drop((odd, store));
    assert_eq!(reason("late")?, Some(tensorfile::CopyReason::Misaligned));
    Ok(())
}

fn what_cannot_grow_is_refused(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let (one, two) = ([bytes("a", &[])], [bytes("a", &[1]), bytes("a", &[1])]);
    fails(backing.create(&folder.join("a.gguf"), &one), Unsupported, &["gguf"]);
    fails(backing.create(&folder.join("a.bin"), &one), Unsupported, &[".safetensors"]);
    fails(backing.create(&folder.join("a.npy"), &[]), Unsupported, &["exactly one"]);
    fails(backing.create(&folder.join("folder"), &two), InvalidInput, &["twice"]);
    assert!(folder.names().is_empty());

    let path = folder.join("a.safetensors");
    let mut store = backing.create(&path, &[bytes("a", &[]), bytes("b", &[1, 8])])?;
    let before = fs::read(&path)?;
    fails(store.resize("a", 1), ShapeMismatch, &["scalar"]);
    fails(store.resize("c", 1), UnknownName, &["\"c\""]);
    fails(store.add(bytes("a", &[1])), InvalidInput, &["taken"]);
    fails(store.add(TensorSpec::new("c", DType::C128, &[1])), Unsupported, &["c128"]);
    fails(store.flush_rows("b", 1..2), OutOfBounds, &["1..2"]);
    for rows in [usize::MAX, usize::MAX / 16] {
        assert!(store.resize("b", rows).is_err());
    }
    assert_eq!((fs::read(&path)?, store.spec("b")?.shape()), (before, &[1, 8][..]));
    drop(store);
    fails(backing.copy_on_write(&path)?.resize("b", 2), ReadOnly, &["copy-on-write"]);

    let columns = folder.write("f.npy", npy_file("|u1", true, "(2, 2)", &[0; 4]));
    fails(backing.update(&columns)?.resize("data", 3), Unsupported, &["Fortran"]);
    fails(backing.update(&columns)?.add(bytes("b", &[1])), Unsupported, &["one tensor"]);
    let tailed = folder.write("t.npy", npy_file("<u2", false, "(1,)", &[0, 0, 1]));
    fails(backing.update(&tailed)?.resize("data", 3), Unsupported, &["1 bytes follow"]);
    Ok(())
}

#[cfg(target_os = "linux")]
mod cost {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const ROWS: usize = 2048;

    /// The bytes that `work` reads and writes through system calls.
    fn traffic<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<(T, u64)> {
        let so_far = || -> Outcome<u64> {
            let text = fs::read_to_string("/proc/thread-self/io")?;
            let counts = text.lines().filter_map(|line| line.split_once("char: "));
            Ok(counts.map(|(_, count)| count.parse::<u64>()).sum::<Result<_, _>>()?)
        };
        let before = so_far()?;
        Ok((work()?, so_far()? - before))
    }

    #[test]
    fn it_follows_the_change() -> Outcome {
        for backing in Backing::BOTH {
            let folder = Folder::new();
            let specs = [bytes("k", &[ROWS, 4096]), bytes("v", &[ROWS, 4096])];
            let (mut store, creating) = traffic(|| Ok(backing.create(folder.path(), &specs)?))?;
            let ((), changing) = traffic(|| {
                for name in ["k", "v"] {
                    store.resize(name, ROWS + 256)?;
                    store.tensor_mut(name)?.select(0, 5)?.view_mut::<u8>()?.fill(1);
                }
                Ok(store.flush()?)
            })?;
            assert!(creating < 100_000 && changing < 100_000, "{creating}, {changing}");
        }
        Ok(())
    }

    #[test]
    fn a_view_of_everything_writes_back_only_what_changed() -> Outcome {
        let folder = Folder::new();
        let path = folder.join("a.npy");
        let store = Backing::Unmapped.create(&path, &[bytes("data", &[256, 4096])])?.into_raw();
        let whole = store.tensor_mut("data")?;
        let first = whole.as_ptr();
        for row in [7, 9] {
            // SAFETY: the tensor has that row, and no other thread uses it.
            unsafe { first.add(row * 4096).write(1) };
            let ((), flushing) = traffic(|| Ok(store.flush()?))?;
            assert!((4096..8192).contains(&flushing), "{flushing}");
        }
        assert_eq!(fs::read(&path)?[128..].iter().filter(|&&byte| byte == 1).count(), 2);
        Ok(())
    }

    #[test]
    fn blocks_are_reserved_unless_the_store_is_sparse() -> Outcome {
        for (name, sparse) in
            ["a.npy", "a.safetensors"].into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let folder = Folder::new();
            let (path, options) = (folder.join(name), OpenOptions::new().sparse(sparse));
            let mut store =
                Backing::Mapped.create_with(options, &path, &[bytes("data", &[8 << 20])])?;
            let is_reserved = || fs::metadata(&path).map(|it| it.blocks() * 512 >= it.len());
            assert_eq!(is_reserved()?, !sparse);
            store.resize("data", 16 << 20)?;
            assert_eq!(is_reserved()?, !sparse);
            store.tensor_mut("data")?.view_mut::<u8>()?[0] = 1;
            assert_eq!(is_reserved()?, !sparse);
        }
        Ok(())
    }
}
