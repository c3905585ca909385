//! Checkpoints as `torch.distributed.checkpoint` lays them out.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tensorfile::ops::{self, ConvertOptions, Integrity, VerifyOptions};
use tensorfile::{
    Blob, DType, ErrorKind, Folder, FolderEntry, Format, Metadata, OpenOptions, SaveOptions,
    Source, Store, Tensor,
};

type Tile = [Range<usize>; 2];

const GRID: [Tile; 4] = [[0..3, 0..40], [0..3, 40..50], [3..8, 0..17], [3..8, 17..50]];

fn whole() -> Tensor {
    Tensor::from_vec((0..400i32).collect(), &[8, 50]).unwrap()
}

fn cut(tensor: &Tensor, [rows, columns]: &Tile) -> Tensor {
    tensor.slice(0, rows.clone()).unwrap().slice(1, columns.clone()).unwrap()
}

fn shard(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("shard-{:05}-model-00001-of-00001.safetensors", rank + 1))
}

fn save_shard(folder: &Path, rank: usize, corner: [usize; 2], chunk: Tensor) {
    let mut metadata = Metadata::new();
    metadata.insert("DCP_SHARDING_INFO", format!(r#"{{"w": {{"saved_offsets": {corner:?}}}}}"#));
    SaveOptions::new().metadata(metadata).save(shard(folder, rank), [("w", chunk)]).unwrap();
}

fn checkpoint(tiles: &[Tile]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (rank, tile) in tiles.iter().enumerate() {
        save_shard(folder.path(), rank, [tile[0].start, tile[1].start], cut(&whole(), tile));
    }
    folder
}

fn refusal(folder: &Path) -> (ErrorKind, String) {
    let error = Store::open_unmapped(folder).unwrap_err();
    (error.kind(), error.to_string())
}

#[test]
#[cfg(target_endian = "little")]
fn a_slice_within_one_chunk_is_viewed_in_place() {
    let folder = checkpoint(&GRID);
    // SAFETY: nothing else knows of these files.
    let store = unsafe { Store::open(folder.path()) }.unwrap();
    assert_eq!((store.format(), store.path()), (Format::Distributed, Some(folder.path())));
    let tensor = store.tensor("w").unwrap();
    assert_eq!(tensor.to_vec::<i32>().unwrap(), whole().to_vec::<i32>().unwrap());
    for tile in &GRID {
        let view = cut(&tensor, tile).view_strict::<i32>().unwrap();
        assert_eq!(view[..], cut(&whole(), tile).to_vec::<i32>().unwrap());
    }
}

#[test]
fn the_checksums_of_rows_combine_and_damage_names_its_file() {
    let folder = checkpoint(&[[5..8, 0..50], [0..5, 0..50], [8..8, 0..50]]);
    let (store, merged) =
        (Store::open_unmapped(folder.path()).unwrap(), tempfile::tempdir().unwrap());
    ops::convert(&store, merged.path(), &ConvertOptions::new(), |loss| panic!("{loss}")).unwrap();
    let merged = Store::open_unmapped(merged.path()).unwrap();
    let crc32 = |store| ops::list(store).unwrap()[0].crc32.unwrap();
    assert_eq!(crc32(&store), crc32(&merged));

    drop(store);
    let mut bytes = fs::read(shard(folder.path(), 1)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(shard(folder.path(), 1), bytes).unwrap();
    let found = ops::verify(&Store::open_unmapped(folder.path()).unwrap(), &VerifyOptions::new());
    let Integrity::Damaged(why) = &found.unwrap().tensors[0].integrity else { panic!() };
    assert!(why.to_string().contains("[0..5, 0..50] in \"shard-00002"), "{why}");
    let checked = OpenOptions::new().verify(true).open_unmapped(folder.path()).unwrap();
    assert_eq!(checked.tensor("w").unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn a_replica_must_be_equal() {
    let folder = checkpoint(&[&GRID[..], &GRID[1..2]].concat());
    let store = Store::open_unmapped(folder.path()).unwrap();
    assert!(ops::verify(&store, &VerifyOptions::new()).unwrap().passes());
    save_shard(folder.path(), 4, [0, 40], cut(&whole(), &[1..4, 40..50]));
    let (_, message) = refusal(folder.path());
    assert!(message.contains("shard-00005") && message.contains("other elements"), "{message}");
}

#[test]
fn chunks_that_do_not_fit_together_are_named() {
    let last = cut(&whole(), &GRID[3]);
    for (corner, chunk, cause) in [
        ([3, 18], cut(&whole(), &[3..8, 18..50]), "hole at [3..8, 17..18]"),
        (
            [3, 16],
            cut(&whole(), &[3..8, 16..50]),
            "overlaps the chunk [3..8, 16..50] in \"shard-00004",
        ),
        ([3, 17], last.to_dtype(DType::F32).unwrap(), "f32 in \"shard-00004"),
        ([3, 17], last.select(0, 0).unwrap(), "shape [33] cannot start at [3, 17]"),
        ([usize::MAX, 17], last.clone(), "cannot start at"),
        ([usize::MAX / 2, 17], last.clone(), ""),
    ] {
        let folder = checkpoint(&GRID);
        save_shard(folder.path(), 3, corner, chunk);
        let error = Store::open_unmapped(folder.path()).unwrap_err();
        assert_eq!((error.kind(), error.tensor_name()), (ErrorKind::Malformed, Some("w")));
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_gap_in_the_ranks_is_an_error_unless_the_rest_is_salvaged() {
    let folder = checkpoint(&[[0..4, 0..50], [4..4, 0..50], [4..8, 0..50]]);
    fs::remove_file(shard(folder.path(), 1)).unwrap();
    let (kind, message) = refusal(folder.path());
    assert!(kind == ErrorKind::FileNotFound && message.contains("\"shard-00002-"), "{message}");
    let (merged, options) = (folder.path().join("all.npz"), ConvertOptions::new().verify(false));
    let open = |path: &_, options: &_| ops::open_unmapped(path, options);
    ops::convert_path(folder.path(), &merged, &OpenOptions::new(), open, &options).unwrap();
    assert_eq!(Store::open_unmapped(&merged).unwrap().spec("w").unwrap().shape(), [8, 50]);

    fs::remove_file(merged).unwrap();
    fs::remove_file(shard(folder.path(), 0)).unwrap();
    assert!(refusal(folder.path()).1.contains("\"shard-00001-"));
}

#[test]
fn a_shard_by_name_and_a_model_beside_shards_are_opened_as_themselves() {
    let folder = checkpoint(&GRID);
    let shape =
        |path: &Path| Store::open_unmapped(path).unwrap().spec("w").unwrap().shape().to_vec();
    assert_eq!(shape(&shard(folder.path(), 1)), [3, 10]);

    let store = Store::open_unmapped(folder.path()).unwrap();
    assert!(!store.is_stale());
    let model = [("w", cut(&whole(), &[0..1, 0..2]))];
    tensorfile::save(folder.path().join("model.safetensors"), model).unwrap();
    assert!(store.is_stale());
    assert_eq!(shape(folder.path()), [1, 2]);
}

/// What `tests/interop/save_checkpoints.py` saves as `training`.
fn saved_by_torch() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/fixtures/torch-2.16-four-ranks")
}

#[test]
fn torchs_own_layout_has_whole_tensors_plain_values_and_a_tree() {
    let store = Store::open_unmapped(saved_by_torch()).unwrap();
    assert_eq!(store.spec("model.columns").unwrap().shape(), [6, 301]);
    assert_eq!(store.metadata().get("step").unwrap().as_u64(), Some(7));
    let tree = store.load_tree(None).unwrap();
    assert_eq!(tree["optimizer"]["param_groups"][0]["betas"][1].as_float(), Some(0.99));
    assert_eq!(tree["optimizer"]["state"]["rows"]["step"].as_float(), Some(3.0));
    let found = ops::verify(&store, &VerifyOptions::new()).unwrap();
    assert!(found.passes() && found.notes.is_empty(), "{found:?}");
}

/// A folder that pretends to be far away, and notes which file each call reads.
#[derive(Clone)]
struct Far {
    path: PathBuf,
    lists: bool,
    reads: Arc<Mutex<Vec<String>>>,
}

struct FarFile(Far, String, Vec<u8>);

impl Far {
    fn open(
        path: &Path,
        lists: bool,
    ) -> (tensorfile::Result<Store>, impl Fn() -> Vec<String> + use<>) {
        let far = Self { path: path.to_owned(), lists, reads: Arc::default() };
        let store = Store::open_unmapped(Source::folder(Arc::new(far.clone())));
        let take_reads = move || {
            let mut reads = std::mem::take(&mut *far.reads.lock().unwrap());
            reads.sort();
            reads
        };
        (store, take_reads)
    }
}

impl Folder for Far {
    fn location(&self) -> String {
        "far".to_owned()
    }

    fn open(&self, name: &str) -> tensorfile::Result<Arc<dyn Blob>> {
        let bytes = fs::read(self.path.join(name));
        let bytes = bytes.map_err(|_| tensorfile::Error::new(ErrorKind::FileNotFound, name))?;
        Ok(Arc::new(FarFile(self.clone(), name.to_owned(), bytes)))
    }

    fn list(&self, name: &str) -> tensorfile::Result<Option<Vec<FolderEntry>>> {
        let entries = fs::read_dir(self.path.join(name)).into_iter().flatten().flatten();
        let entry = |it: fs::DirEntry| {
            FolderEntry::file(it.file_name().to_string_lossy(), it.metadata().unwrap().len())
        };
        Ok(self.lists.then(|| entries.map(entry).collect()))
    }
}

impl Blob for FarFile {
    fn len(&self) -> u64 {
        self.2.len() as u64
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> tensorfile::Result<()> {
        self.read_ranges(&mut [(offset, out)])
    }

    fn read_ranges(&self, reads: &mut [(u64, &mut [u8])]) -> tensorfile::Result<()> {
        let Self(far, name, bytes) = self;
        far.reads.lock().unwrap().push(name.clone());
        for (offset, out) in reads {
            out.copy_from_slice(&bytes[*offset as usize..][..out.len()]);
        }
        Ok(())
    }
}

#[test]
fn a_remote_checkpoint_takes_one_read_of_each_file_for_its_values_and_one_for_its_tensors() {
    let local = Store::open_unmapped(saved_by_torch()).unwrap();
    for lists in [true, false] {
        let (store, take_reads) = Far::open(&saved_by_torch(), lists);
        let (store, reads_each_once) = (store.unwrap(), || take_reads().is_sorted_by(|a, b| a < b));
        assert!(reads_each_once());
        assert_eq!(store.metadata(), local.metadata());

        let part = |store: &Store| cut(&store.tensor("model.columns").unwrap(), &[1..5, 140..160]);
        assert_eq!(part(&store).to_vec::<f32>().unwrap(), part(&local).to_vec::<f32>().unwrap());
        assert_eq!(Vec::from_iter(take_reads().iter().map(|name| &name[..3])), ["__1", "__2"]);

        assert!(ops::diff(&store, &local, &Default::default()).unwrap().is_same());
        assert!(reads_each_once());
    }
}

#[test]
fn remote_shards_are_found_and_a_box_reads_only_its_own() {
    let folder = checkpoint(&GRID);
    for lists in [true, false] {
        let (store, take_reads) = Far::open(folder.path(), lists);
        assert_eq!(take_reads().len(), 4);
        let tile = [1..5, 41..43];
        let found = cut(&store.unwrap().tensor("w").unwrap(), &tile).to_vec::<i32>().unwrap();
        assert_eq!(found, cut(&whole(), &tile).to_vec::<i32>().unwrap());
        let ranks = Vec::from_iter(take_reads().iter().map(|name| name[..11].to_owned()));
        assert_eq!(ranks, ["shard-00002", "shard-00004"]);
    }
    fs::remove_file(shard(folder.path(), 2)).unwrap();
    let error = Far::open(folder.path(), false).0.unwrap_err();
    assert!(error.to_string().contains("\"shard-00003-"), "{error}");
}

const MANIFEST: &str = "tensorfile-checkpoint.json";

/// Three ranks of our writer saved it.
fn first_version() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/fixtures/checkpoint-v1")
}

/// What goes wrong with a copy of the fixture once `damage` has been done to it.
fn error_after(damage: impl FnOnce(&Path)) -> tensorfile::Error {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(first_version()).unwrap().flatten() {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    damage(folder.path());
    Store::open_unmapped(folder.path()).unwrap_err()
}

#[test]
fn the_first_version_of_our_manifest_opens_from_anywhere() {
    let folder = first_version();
    let local = [&folder, &folder.join(MANIFEST)].map(Store::open_unmapped);
    for store in local.into_iter().chain([true, false].map(|lists| Far::open(&folder, lists).0)) {
        let store = store.unwrap();
        let weights = store.tensor("model.w").unwrap();
        assert_eq!(weights.shape(), [7, 2]);
        assert_eq!(weights.to_vec::<f32>().unwrap(), Vec::from_iter((0..14u8).map(f32::from)));
        assert_eq!(store.metadata().get("step").and_then(|step| step.as_u64()), Some(7));
        assert!(tensorfile::distributed::state(&store).id.is_some());
        let found = ops::verify(&store, &VerifyOptions::new()).unwrap();
        assert!(found.passes() && found.notes.is_empty(), "{found:?}");
    }
}

#[test]
fn our_manifest_shows_that_the_last_shard_is_lost() {
    let error = error_after(|folder| fs::remove_file(shard(folder, 2)).unwrap());
    assert!(error.to_string().contains("\"shard-00003-"), "{error}");
}

#[test]
fn a_manifest_that_is_damaged_or_too_new_is_refused() {
    for (from, to, kind) in [
        (r#"checkpoint","version":1"#, r#"checkpoint","version":2"#, ErrorKind::Unsupported),
        (r#""step",7"#, r#""step",8"#, ErrorKind::Damaged),
        ("[7,2]", "[8,2]", ErrorKind::Malformed),
        (r#"{"model.w""#, r#"{"other""#, ErrorKind::Malformed),
        (r#""shard-00001"#, r#""../shard-00001"#, ErrorKind::Malformed),
        (r#""id":""#, r#""id":"../"#, ErrorKind::Malformed),
        (r#".safetensors":""#, r#".safetensors":"0"#, ErrorKind::Conflict),
        ("}\n", "", ErrorKind::Truncated),
    ] {
        let error = error_after(|folder| {
            let text = fs::read_to_string(folder.join(MANIFEST)).unwrap();
            fs::write(folder.join(MANIFEST), text.replacen(from, to, 1)).unwrap();
        });
        assert_eq!(error.kind(), kind, "{to}: {error}");
    }
}
