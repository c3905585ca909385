use std::fs;

use tensorfile::dataset::{Appender, Column, Dataset, Rows, Schema, is_dataset};
use tensorfile::{ByteOrder, DType, ErrorKind::*, Store, StoreMut, Tensor, TensorRef};

use crate::sample::*;

#[test]
fn readers_see_commits_and_keep_their_old_views() {
    let folder = scratch();
    let path = folder.path().join("deep/in/here");
    let mut appender = Appender::create(&path, &schema()).unwrap();
    append(&mut appender, 0..4).unwrap();
    let mut readers = open_both_ways(&path);
    readers.iter().for_each(|reader| assert_holds(reader, 0..0));

    appender.commit().unwrap();
    readers.iter_mut().for_each(|reader| assert_eq!(reader.refresh().unwrap(), 4));
    let (before, view) = (readers[0].clone(), readers[0].row(3).unwrap());
    append(&mut appender, 4..30_000).unwrap();
    readers.iter_mut().for_each(|reader| assert_eq!(reader.refresh().unwrap(), 0));
    appender.commit().unwrap();
    for mut reader in readers {
        assert_eq!(reader.refresh().unwrap(), 29_996);
        assert_row(&reader.row(29_999).unwrap(), 29_999);
    }
    assert_holds(&before, 0..4);
    drop(before);
    assert_row(&view, 3);
}

#[test]
fn reopening_resumes_from_the_last_commit() {
    let folder = scratch();
    let mut appender = Appender::create(&folder, &schema()).unwrap();
    append(&mut appender, 0..5).unwrap();
    appender.commit_with_state("{\"at\": 5}\n").unwrap();
    append(&mut appender, 5..7).unwrap();
    appender.commit().unwrap();
    let size = || fs::metadata(folder.path().join("x.npy")).unwrap().len();
    let committed_size = size();
    append(&mut appender, 100..30_000).unwrap();
    assert!(size() > committed_size);
    assert_eq!((appender.len(), appender.committed()), (29_907, 7));
    refusal(Appender::open(&folder), Locked, &["another appender"]);
    drop(appender);
    assert_eq!(size(), committed_size);

    let appender = Appender::open(&folder).unwrap();
    assert_eq!((appender.len(), appender.state()), (7, Some("{\"at\": 5}\n")));
    commit(appender, 7..12);
    let verifying = tensorfile::OpenOptions::new().verify(true);
    assert_holds(&verifying.open_dataset_unmapped(&folder).unwrap(), 0..12);
}

#[test]
fn a_bad_batch_is_refused_whole_and_names_its_column() {
    let folder = scratch();
    let mut appender = Appender::create(&folder, &schema()).unwrap();
    let zeros =
        |shape: &[usize]| Tensor::from_vec(vec![0f32; shape.iter().product()], shape).unwrap();
    let good = || {
        vec![
            ("x", zeros(&[2, 3]).into()),
            ("tokens", Rows::Joined(vector(vec![1u16, 2, 3]), vec![0, 1, 3])),
            ("caption", Rows::Text(vec!["a", "b"])),
            ("blob", Rows::Bytes(vec![b"a", b""])),
        ]
    };
    let three = || vector(vec![1u16, 2, 3]);
    let faults: Vec<(&str, Rows<'_>, _, &str)> = vec![
        ("x", zeros(&[2, 3]).to_dtype(DType::F64).unwrap().into(), DTypeMismatch, "f64"),
        ("x", zeros(&[2, 4]).into(), ShapeMismatch, "f32 [3], but the batch is [2, 4]"),
        ("x", zeros(&[3]).into(), ShapeMismatch, "count the rows"),
        ("x", zeros(&[]).into(), ShapeMismatch, "is []"),
        ("x", Rows::Joined(zeros(&[2, 3]), vec![0, 1, 2]), ShapeMismatch, "ragged"),
        ("tokens", three().into(), ShapeMismatch, "u16 [*]"),
        ("tokens", vec![three(), vector(vec![1i64])].into(), DTypeMismatch, "row 1"),
        ("tokens", Rows::Joined(three(), vec![0, 4, 3]), ShapeMismatch, "from 0 to 3"),
        ("tokens", Rows::Joined(three(), vec![]), ShapeMismatch, "from 0 to 3"),
        ("tokens", Rows::Text(vec!["a", "b"]), DTypeMismatch, "text"),
        ("caption", Rows::Bytes(vec![b"a\xc3", b"\xb8"]), InvalidValue, "row 0"),
        ("blob", Rows::Bytes(vec![b"a"]), ShapeMismatch, "1 rows of this column, but 2 of \"x\""),
    ];
    for (column, rows, kind, words) in faults {
        let mut batch = good();
        batch.iter_mut().find(|(name, _)| *name == column).unwrap().1 = rows;
        assert_eq!(refusal(appender.append(batch), kind, &[words]).tensor_name(), Some(column));
    }
    refusal(appender.append(good().into_iter().take(3)), InvalidInput, &["\"blob\"", "lacks"]);
    let with = |name| good().into_iter().chain([(name, zeros(&[2, 3]).into())]);
    refusal(appender.append(with("x")), InvalidInput, &["\"x\"", "twice"]);
    refusal(appender.append(with("token")), UnknownName, &["\"token\"", "mean \"tokens\""]);

    commit(appender, 0..3);
    assert_holds(&open(&folder), 0..3);
}

#[test]
fn a_batch_that_fails_to_be_read_leaves_nothing_behind() {
    let (folder, other) = (scratch(), scratch());
    let file = other.path().join("blobs.npy");
    tensorfile::save(&file, [("data", Tensor::from_vec(vec![1u8; 60_000], &[30_000, 2]).unwrap())])
        .unwrap();
    let blobs = Store::open_unmapped(&file).unwrap().tensor("data").unwrap();
    fs::File::options().write(true).open(&file).unwrap().set_len(200).unwrap();

    let mut appender = Appender::create(&folder, &schema()).unwrap();
    append(&mut appender, 0..2).unwrap();
    let batch = [
        ("x", Tensor::from_vec(vec![9f32; 90_000], &[30_000, 3]).unwrap().into()),
        ("tokens", Tensor::from_vec(vec![9u16; 30_000], &[30_000, 1]).unwrap().into()),
        ("caption", Rows::Text(vec!["nine"; 30_000])),
        ("blob", blobs.into()),
    ];
    refusal(appender.append(batch), Truncated, &[]);
    commit(appender, 2..5);
    write(&other.path().join("clean"), 0..5);
    for name in ["x.npy", "tokens.npy", "tokens.offsets.npy", "caption.npy"] {
        let expected = fs::read(other.path().join("clean").join(name)).unwrap();
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), expected, "{name}");
    }
}

#[test]
fn every_dtype_comes_back_bit_for_bit() {
    let folder = scratch();
    let dtypes = || DType::ALL.iter().copied().chain([DType::Opaque(5)]);
    let columns =
        dtypes().map(|dtype| Column::ragged(dtype.to_string(), dtype, &[dtype.block_elements()]));
    let bytes: Vec<u8> = (0..6 * 292).map(|at| (at * 31 % 251) as u8).collect();
    let items = |dtype: DType| {
        let all =
            TensorRef::from_buffer(&bytes, dtype, 0, Some(6 * dtype.block_elements())).unwrap();
        all.reshape(&[6, dtype.block_elements()]).unwrap()
    };
    let mut appender = Appender::create(&folder, &Schema::new(columns).unwrap()).unwrap();
    let batch =
        dtypes().map(|dtype| (dtype.to_string(), Rows::Joined(items(dtype), vec![0, 2, 6])));
    appender.append(batch).unwrap();
    appender.commit().unwrap();

    for dataset in open_both_ways(folder.path()) {
        let batch = dataset.batch(&[1, 0]).unwrap();
        for dtype in dtypes() {
            let (first, second) =
                bytes[..6 * dtype.block_bytes()].split_at(2 * dtype.block_bytes());
            let tensor = batch.tensor(&dtype.to_string()).unwrap();
            assert_eq!(tensor.dtype(), dtype);
            assert_eq!(tensor.view_bytes().unwrap()[..], [second, first].concat());
        }
    }
}

#[test]
fn strides_and_byte_order_are_undone_on_the_way_in() {
    let folder = scratch();
    let schema = Schema::new([Column::fixed("x", DType::U16, &[2])]).unwrap();
    let swapped = [1u16, 2, 3, 4].map(u16::to_be);
    let big = TensorRef::from_slice(&swapped, &[2, 2]).unwrap().with_byte_order(ByteOrder::Big);
    let mut appender = Appender::create(&folder, &schema).unwrap();
    appender.append([("x", big.transpose(0, 1).unwrap())]).unwrap();
    appender.append([("x", vec![big.select(0, 1).unwrap()])]).unwrap();
    appender.commit().unwrap();
    let column = Store::open_unmapped(folder.path().join("x.npy")).unwrap().tensor("data").unwrap();
    assert_eq!(column.to_vec::<u16>().unwrap(), [1, 3, 2, 4, 3, 4]);
}

#[test]
fn names_never_become_paths() {
    let folder = scratch();
    let path = folder.path().join("inside");
    let long = "n".repeat(300);
    let names = ["../out", "/abs", "a", "A", "nul", "", "column.0", "a\0\n\"", "é", &long];
    let schema = Schema::new(names.map(|name| Column::fixed(name, DType::U8, &[]))).unwrap();
    let mut appender = Appender::create(&path, &schema).unwrap();
    appender.append(names.iter().zip(0u8..).map(|(name, n)| (name, vector(vec![n])))).unwrap();
    appender.commit().unwrap();

    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    for entry in fs::read_dir(&path).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let is_known = ["a.npy", "dataset.json", "appender.lock"].contains(&&*name);
        assert!(is_known || name.starts_with("column."), "{name}");
    }
    let row = open(&path).row(0).unwrap();
    for (name, number) in names.iter().zip(0u8..) {
        assert_eq!(row.tensor(name).unwrap().to_vec::<u8>().unwrap(), [number]);
    }
    refusal(Appender::create_part(&path, "../up", &schema), InvalidInput, &["../up"]);
}

#[test]
fn schemas_that_cannot_work_are_refused() {
    let text = Column::text;
    refusal(Schema::new([]), InvalidInput, &["at least one"]);
    refusal(Schema::new([text("a"), text("a")]), InvalidInput, &["two columns", "\"a\""]);
    refusal(Schema::new([text("a.offsets"), text("a")]), InvalidInput, &["\"a.offsets\""]);
    refusal(Schema::new([Column::fixed("q", DType::Q4_0, &[31])]), ShapeMismatch, &["\"q\"", "32"]);
    refusal(Schema::new([Column::fixed("v", DType::F64, &[usize::MAX / 4])]), ShapeMismatch, &[]);
    let hollow = Schema::new([Column::fixed("h", DType::F32, &[0])]).unwrap();
    refusal(Appender::create(scratch(), &hollow), InvalidInput, &["\"h\"", "no bytes"]);
}

#[test]
fn creating_overwrites_nothing() {
    let folder = scratch();
    fs::write(folder.path().join("x.npy"), "precious").unwrap();
    refusal(Appender::create(&folder, &schema()), Io, &["x.npy"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert!(!is_dataset(&folder));

    let path = folder.path().join("set");
    write(&path, 0..3);
    let error = refusal(Appender::create(&path, &schema()), Io, &["dataset.json"]);
    assert_eq!(error.io_error().unwrap().kind(), std::io::ErrorKind::AlreadyExists);
    refusal(Appender::create_part(&path, "0", &schema()), InvalidInput, &["takes no parts"]);
    assert_holds(&open(&path), 0..3);
    refusal(Appender::open(folder.path().join("absent")), FileNotFound, &["absent"]);
}

#[test]
fn an_appender_commits_nothing_to_a_dataset_that_took_its_place() {
    let folder = scratch();
    let path = folder.path().join("set");
    let mut appender = Appender::create(&path, &schema()).unwrap();
    append(&mut appender, 0..9).unwrap();
    fs::rename(&path, folder.path().join("moved")).unwrap();
    write(&path, 20..23);
    refusal(appender.commit(), Conflict, &["replaced"]);
    drop(appender);
    assert_holds(&open(&path), 20..23);
}

#[cfg(unix)]
#[test]
fn a_column_cannot_be_updated_under_its_readers() {
    let folder = scratch();
    write(folder.path(), 0..3);
    let _row = open(&folder).row(0).unwrap();
    refusal(StoreMut::open_unmapped(folder.path().join("x.npy")), Locked, &[]);
}

#[test]
fn parallel_writers_are_joined_in_the_order_of_their_names() {
    let folder = scratch();
    let path = folder.path().join("set");
    std::thread::scope(|scope| {
        for part in 0..12 {
            let path = &path;
            scope.spawn(move || {
                let appender = Appender::create_part(path, &part.to_string(), &schema()).unwrap();
                commit(appender, part * 3..part * 3 + 3);
            });
        }
    });
    open_both_ways(&path).iter().for_each(|dataset| assert_holds(dataset, 0..36));
    assert_holds(&open(path.join("part-10")), 30..33);

    refusal(Appender::open(&path), InvalidInput, &["parts"]);
    refusal(Appender::create_part(&path, "3", &schema()), Io, &["part-3"]);
    let other = Schema::new([Column::fixed("x", DType::F16, &[3])]).unwrap();
    refusal(Appender::resume_part(&path, "new", &other), DTypeMismatch, &["\"x\"", "f16"]);
    let mut dataset = open(&path);
    commit(Appender::open_part(&path, "0").unwrap(), 50..52);
    write_part(&path, "last", 60..61);
    assert_eq!(dataset.refresh().unwrap(), 3);
    assert_holds(&dataset, (0..3).chain(50..52).chain(3..36).chain([60]));
}

#[test]
fn a_retried_task_adds_no_row_twice() {
    let folder = scratch();
    let task = |give_up_after: usize| {
        let mut appender = Appender::resume_part(&folder, "7", &schema()).unwrap();
        for chunk in appender.state().map_or(0, |state| state.parse().unwrap())..4 {
            append(&mut appender, chunk * 5..chunk * 5 + 5).unwrap();
            if chunk == give_up_after {
                return;
            }
            appender.commit_with_state(&(chunk + 1).to_string()).unwrap();
        }
    };
    [0, 2, 2, 9, 9].into_iter().for_each(task);
    let dataset = Dataset::open_unmapped(&folder).unwrap();
    assert_holds(&dataset, 0..20);
    let parts: Vec<_> = dataset.parts().map(|part| (part.name, part.rows, part.state)).collect();
    assert_eq!(parts, [(Some("7"), 0..20, Some("4"))]);
}

#[cfg(unix)]
#[test]
fn deleting_the_lock_lets_no_second_appender_in() {
    let folder = scratch();
    let mut first = Appender::create(&folder, &schema()).unwrap();
    for id in 0..3 {
        fs::remove_file(folder.path().join("appender.lock")).unwrap();
        refusal(Appender::open(&folder), Locked, &["another appender"]);
        append(&mut first, id..id + 1).and_then(|()| first.commit()).unwrap();
    }
    drop(first);
    commit(Appender::open(&folder).unwrap(), 3..5);
    assert_holds(&open(&folder), 0..5);
}

#[test]
fn a_store_of_a_column_never_views_what_an_appender_changes() {
    use tensorfile::{Headerless, OpenOptions};

    let folder = scratch();
    write(folder.path(), 0..3);
    let mut appender = Appender::open(&folder).unwrap();
    append(&mut appender, 3..30_000).unwrap();
    let path = folder.path().join("x.npy");
    // SAFETY: only an appender changes the file.
    let map = |options: OpenOptions| unsafe { options.open(&path) }.unwrap();
    let bytes = |raw| map(OpenOptions::new().headerless(raw)).tensor("data").unwrap();

    let everything = bytes(Headerless::new(DType::U8)).view::<u8>().unwrap();
    let (before, plain) = (everything.to_vec(), map(OpenOptions::new()));
    assert!(before.len() > 300_000 && everything.copy_reason().is_some());
    let committed = bytes(Headerless::new(DType::U8).offset(128).shape(&[36]));
    assert_eq!((committed.copy_reason(), plain.fallback()), (None, None));
    drop(appender);
    commit(Appender::open(&folder).unwrap(), 3..4);
    assert!(everything[..] == before);
    tensorfile::ops::warm(&plain, &Default::default()).unwrap();
}
