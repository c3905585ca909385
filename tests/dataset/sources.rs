use std::fs;
use std::path::Path;

use tensorfile::dataset::{Appender, Column, Dataset, Reference, Rows, Schema};
use tensorfile::{DType, ErrorKind::*, Format, OpenOptions, SaveOptions, Store, Tensor};

use crate::sample::*;

fn write_megatron(prefix: &Path, sequences: &[Vec<u16>]) {
    let count = sequences.len() as u64;
    let mut index = [&b"MMIDIDX\0\0"[..], &1u64.to_le_bytes(), &[8]].concat();
    index.extend([count, 2].iter().flat_map(|number| number.to_le_bytes()));
    index.extend(sequences.iter().flat_map(|sequence| (sequence.len() as i32).to_le_bytes()));
    let mut bytes = Vec::new();
    for sequence in sequences {
        index.extend((bytes.len() as i64).to_le_bytes());
        bytes.extend(sequence.iter().flat_map(|token| token.to_le_bytes()));
    }
    index.extend([0, count].iter().flat_map(|number| number.to_le_bytes()));
    fs::write(prefix.with_extension("idx"), index).unwrap();
    fs::write(prefix.with_extension("bin"), bytes).unwrap();
}

fn by_reference(dataset: &Dataset) -> Reference {
    let bytes = dataset.reference().unwrap().to_bytes();
    assert!(bytes.len() < 800, "{} bytes", bytes.len());
    Reference::from_bytes(&bytes).unwrap()
}

#[test]
fn megatron_is_a_ragged_column_that_joins_with_folders() {
    let folder = scratch();
    write_megatron(&folder.path().join("text"), &(0..40).map(tokens).collect::<Vec<_>>());
    write(&folder.path().join("more"), 40..60);
    for megatron in open_both_ways(&folder.path().join("text.idx")) {
        assert_eq!(megatron.schema().columns(), [Column::ragged("tokens", DType::U16, &[])]);
        let more = open(folder.path().join("more"));
        refusal(Dataset::join([megatron.clone(), more.clone()]), UnknownName, &["\"x\"", "more"]);
        let joined = Dataset::join([megatron, more.select(["tokens"]).unwrap()]).unwrap();
        let joined = open(by_reference(&joined));

        let batch = joined.batch(&(0..60).rev().collect::<Vec<_>>()).unwrap();
        let values = |tensor: &Tensor| tensor.to_vec::<u16>().unwrap();
        for id in 0..60 {
            assert_eq!(values(batch.row(59 - id).unwrap().tensor("tokens").unwrap()), tokens(id));
        }
        let stream: Vec<u16> = (0..60).flat_map(tokens).collect();
        let window = joined.windows("tokens", 30, 30).unwrap().row(2).unwrap();
        assert_eq!(values(window.tensor("tokens").unwrap()), stream[60..90]);
        assert_eq!(values(&joined.to_store().unwrap().tensor("tokens").unwrap()), stream);
    }
}

#[test]
fn a_store_must_share_its_first_axis() {
    let folder = scratch();
    let path = folder.path().join("model.safetensors");
    let save =
        |b: Tensor| tensorfile::save(&path, [("a", vector(vec![1f32, 2.0])), ("b", b)]).unwrap();
    save(vector(vec![1u8; 3]));
    refusal(try_open(&path), ShapeMismatch, &["\"b\"", "3 rows", "\"a\" has 2"]);
    save(Tensor::from_vec(vec![1u8], &[]).unwrap());
    refusal(try_open(&path), ShapeMismatch, &["\"b\"", "scalar"]);
    save(Tensor::from_vec(Vec::<u8>::new(), &[2, 0]).unwrap());
    let twice = Dataset::join(open_both_ways(&path)).unwrap().batch(&[3, 0, 2]).unwrap();
    assert_eq!(twice.tensor("a").unwrap().to_vec::<f32>().unwrap(), [2.0, 1.0, 1.0]);
    assert_eq!(twice.tensor("b").unwrap().shape(), [3, 0]);
}

#[test]
fn a_dataset_survives_a_trip_through_other_formats() {
    let folder = scratch();
    let path = |name: &str| folder.path().join(name);
    write(&path("plain"), 0..30);
    write(&path("empty"), 0..0);
    [0..1, 1..1, 1..17, 17..30]
        .into_iter()
        .zip(0..)
        .for_each(|(ids, n)| write_part(&path("parts"), n, ids));
    for (name, rows) in [("plain", 30), ("parts", 30), ("empty", 0)] {
        for dataset in open_both_ways(&path(name)) {
            let store = dataset.to_store().unwrap();
            assert_eq!(store.format(), Format::Dataset);
            let names = "x tokens tokens.offsets caption caption.offsets blob blob.offsets";
            assert!(store.names().eq(names.split(' ')));
            assert_holds(&Dataset::from_store(&store).unwrap(), 0..rows);

            let options = SaveOptions::new().metadata(store.metadata().clone());
            options.save(path("copy.safetensors"), store.tensors().unwrap()).unwrap();
            let copy = open(path("copy.safetensors"));
            assert_holds(&Dataset::join([dataset, copy]).unwrap(), (0..rows).chain(0..rows));

            tensorfile::save(path("copy.npz"), store.tensors().unwrap()).unwrap();
            let copy = open(path("copy.npz"));
            assert_eq!((copy.len(), copy.schema().columns().len()), (rows, 4));
        }
    }
}

#[test]
fn a_ragged_column_as_long_as_its_offsets_is_still_ragged() {
    let folder = scratch();
    let (set, copy) = (folder.path().join("set"), folder.path().join("copy.npz"));
    let schema = Schema::new([Column::ragged("tokens", DType::U16, &[])]).unwrap();
    let mut appender = Appender::create(&set, &schema).unwrap();
    appender.append([("tokens", Rows::Joined(vector(vec![5u16, 6, 7]), vec![0, 1, 3]))]).unwrap();
    appender.commit().unwrap();
    let store = open(&set).to_store().unwrap();
    let mut tensors = store.tensors().unwrap();
    tensorfile::save(&copy, tensors.clone()).unwrap();
    assert_eq!(open(&copy).schema(), &schema);
    assert_eq!(open(&copy).lengths("tokens", &[0, 1]).unwrap(), [1, 2]);

    // Beside a column of three rows, they can only be two more such columns.
    tensors.push(("label", vector(vec![1u8, 2, 3])));
    tensorfile::save(&copy, tensors).unwrap();
    assert_eq!((open(&copy).len(), open(&copy).schema().columns().len()), (3, 3));
}

#[test]
fn numpy_types_that_only_share_a_size_are_not_joined() {
    let times = |descr: &str| {
        let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': (1,), }}");
        let file =
            [b"\x93NUMPY\x01\0\x76\0", format!("{header:117}\n").as_bytes(), &[1; 8]].concat();
        Dataset::from_store(&Store::from_bytes(file).unwrap()).unwrap()
    };
    assert_eq!(Dataset::join([times("<M8[s]"), times("<M8[s]")]).unwrap().len(), 2);
    let mixed = Dataset::join([times("<M8[s]"), times("<M8[ms]")]);
    refusal(mixed, DTypeMismatch, &["\"data\"", "<M8[s]", "<M8[ms]"]);
}

#[test]
fn joined_columns_can_be_read_from_any_byte() {
    let folder = scratch();
    [0..3, 3..4, 4..9].into_iter().zip(0..).for_each(|(ids, n)| write_part(folder.path(), n, ids));
    let store = open(&folder).to_store().unwrap();
    let ends = (0..=9).map(|rows| (0..rows).flat_map(tokens).count() as i64);
    let offsets: Vec<u8> = ends.flat_map(i64::to_le_bytes).collect();
    let xs: Vec<u8> = (0..9).flat_map(x).flat_map(f32::to_le_bytes).collect();
    for (name, expected) in [("tokens.offsets", offsets), ("x", xs)] {
        let bytes = store.tensor(name).unwrap().reinterpret(DType::U8).unwrap();
        let bytes = bytes.reshape(&[expected.len()]).unwrap();
        for start in 0..expected.len() {
            for end in (start..=expected.len()).step_by(7) {
                let read = bytes.slice(0, start..end).unwrap().to_vec::<u8>().unwrap();
                assert_eq!(read, expected[start..end]);
            }
        }
    }
    assert!(!store.is_stale());
    write_part(folder.path(), 1, 50..51);
    assert!(store.is_stale());
}

#[test]
fn a_reference_opens_the_same_rows_after_growth() {
    let folder = scratch();
    let (plain, parts) = (folder.path().join("plain"), folder.path().join("parts"));
    write(&plain, 0..8);
    (0..16).for_each(|part| write_part(&parts, part * 2, part * 2..part * 2 + 2));
    let windows = open(&plain).windows("tokens", 3, 2).unwrap();
    let references = [open(&plain), open(&parts), windows.clone()].map(|d| by_reference(&d));
    commit(Appender::open(&plain).unwrap(), 8..20);
    write_part(&parts, 4, 90..93);
    write_part(&parts, 5, 95..96);

    let [mut plain, parts, same_windows] = references.map(open);
    assert_holds(&plain, 0..8);
    assert_holds(&Dataset::from_store(&plain.to_store().unwrap()).unwrap(), 0..8);
    assert_holds(&parts, 0..32);
    assert_eq!((same_windows.len(), same_windows.schema()), (windows.len(), windows.schema()));
    assert_eq!(plain.refresh().unwrap(), 12);
    assert_holds(&plain, 0..20);
}

#[test]
fn a_reference_is_still_verified_after_growth() {
    let folder = scratch();
    write(folder.path(), 0..8);
    let reference = by_reference(&open(&folder));
    commit(Appender::open(&folder).unwrap(), 8..20);
    let verified = || OpenOptions::new().verify(true).open_dataset_unmapped(reference.clone());
    assert_holds(&verified().unwrap(), 0..8);

    let path = folder.path().join("x.npy");
    let mut bytes = fs::read(&path).unwrap();
    bytes[128] ^= 1;
    fs::write(path, bytes).unwrap();
    refusal(verified().unwrap().row(0), Damaged, &["x.npy", "CRC-32"]);
}

#[test]
fn a_reference_to_many_parts_allows_growth_anywhere() {
    let folder = scratch();
    (0..40).for_each(|part| write_part(folder.path(), part, part..part + 1));
    let reference = by_reference(&open(&folder));
    write_part(folder.path(), 39, 70..72);
    write_part(folder.path(), 40, 80..82);
    assert_holds(&open(reference.clone()), 0..40);
    (0..40).for_each(|part| write_part(folder.path(), part, 90..91));
    write_part(folder.path(), "3b", 91..92);
    write_part(folder.path(), "03", 92..93);
    assert_holds(&open(reference.clone()), 0..40);
    fs::remove_dir_all(folder.path().join("part-7")).unwrap();
    refusal(try_open(reference), Conflict, &["changed"]);
}

#[test]
fn a_replaced_dataset_is_never_mistaken_for_the_old_one() {
    let folder = scratch();
    let (path, file) = (folder.path().join("set"), folder.path().join("a.npy"));
    write_part(&path, 0, 0..5);
    tensorfile::save(&file, [("data", vector(vec![1u8]))]).unwrap();
    let (mut dataset, references) = (open(&path), [&path, &file].map(|p| by_reference(&open(p))));

    fs::remove_dir_all(&path).unwrap();
    write_part(&path, 0, 10..20);
    tensorfile::save(&file, [("data", vector(vec![2u8]))]).unwrap();
    refusal(dataset.row(0), Conflict, &["replaced"]);
    refusal(dataset.refresh(), Conflict, &["replaced"]);
    for reference in references {
        refusal(try_open(reference), Conflict, &["replaced"]);
    }

    let in_memory = Store::from_bytes(fs::read(&file).unwrap()).unwrap();
    refusal(Dataset::from_store(&in_memory).unwrap().reference(), Unsupported, &[]);
    refusal(Reference::from_bytes(b"[1,[],null,null]"), Malformed, &[]);
    refusal(Reference::from_bytes(b"[2,{}]"), Unsupported, &["version 2", "upgrade"]);
}

#[test]
fn parts_may_list_their_columns_in_any_order() {
    let folder = scratch();
    write_part(folder.path(), 0, 0..3);
    let reversed = Schema::new(schema().columns().iter().rev().cloned()).unwrap();
    commit(Appender::create_part(&folder, "1", &reversed).unwrap(), 3..6);
    assert_holds(&open(&folder), 0..6);
}

#[cfg(target_os = "linux")]
#[test]
fn paths_need_not_be_utf8() {
    use std::os::unix::ffi::OsStrExt;
    let folder = scratch();
    let path = folder.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    write(&path, 0..3);
    assert_holds(&open(by_reference(&open(&path))), 0..3);
}
