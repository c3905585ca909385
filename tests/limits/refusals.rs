//! Each limit can be moved either way and is named when passed. What we write passes none.

use std::fmt::Debug;
use std::fs;

use tensorfile::dataset::{Column, Schema};
use tensorfile::tree::Tree;
use tensorfile::{
    Array, DType, Edit, ErrorKind, Limits, Metadata, OpenOptions, Result, SaveOptions, Source,
    Store, Tensor, TensorSpec, Writer,
};

use crate::samples::SAMPLES;
use crate::{Outcome, scratch};

#[track_caller]
fn assert_past<T: Debug>(limit: &str, outcome: Result<T>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
    assert!(error.to_string().contains(&format!("`{limit}`")), "{error}");
}

fn limits(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    change(&mut limits);
    limits
}

fn open(file: &[u8], change: impl FnOnce(&mut Limits)) -> Result<Store> {
    OpenOptions::new().limits(limits(change)).open_unmapped(Source::bytes(file.to_vec()))
}

fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': ({shape})}}");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

#[test]
fn every_parser_heeds_the_limits_on_bytes_tensors_and_axes() -> Outcome {
    const COUNT: usize = 12;
    for sample in SAMPLES {
        println!("{}", sample.name);
        let folder = scratch();
        let path = folder.path().join("sample");
        (sample.write)(&path, COUNT)?;
        let parse = |change: fn(&mut Limits)| (sample.parse)(&path, limits(change));
        assert_eq!(parse(|_| {})?, COUNT);
        assert_past("header_bytes", parse(|limits| limits.header_bytes = 128));
        if sample.name.ends_with("tensors") {
            assert_past("tensors", parse(|limits| limits.tensors = COUNT as u64 - 1));
            assert_past("rank", parse(|limits| limits.rank = 1));
            assert_eq!(parse(|limits| limits.rank = 2)?, COUNT);
        }
    }
    Ok(())
}

/// Each of these files would be cut short or malformed, had it been read on.
#[test]
fn a_refusal_comes_before_the_work() {
    let gguf = [&b"GGUF\x03\0\0\0"[..], &u64::MAX.to_le_bytes(), &[0; 8]].concat();
    assert_past("tensors", open(&gguf, |_| {}));
    let safetensors = [&(1u64 << 20).to_le_bytes()[..], b"{\""].concat();
    assert_past("header_bytes", open(&safetensors, |limits| limits.header_bytes = 1000));
    assert_past("header_bytes", open(b"\x93NUMPY\x02\x00\xff\xff\xff\xff", |_| {}));
}

#[test]
fn shards_are_counted_as_they_are_opened() -> Outcome {
    let (folder, shards) = (scratch(), SAMPLES.iter().find(|it| it.name.starts_with("shard")));
    let model = folder.path().join("model");
    (shards.unwrap().write)(&model, 2)?;
    // The index owns up to one tensor of each, and then names a shard that is not there.
    let index = r#"{"weight_map": {"layers.0.weight": "model-00001-of-00002.safetensors",
        "layers.200.weight": "model-00002-of-00002.safetensors", "z": "z"}}"#;
    fs::write(model.join("model.safetensors.index.json"), index)?;
    let options = OpenOptions::new().limits(limits(|limits| limits.tensors = 399));
    assert_past("tensors", options.open_unmapped(&model));
    Ok(())
}

#[test]
fn members_that_cannot_be_read_count_as_tensors() -> Outcome {
    let folder = scratch();
    let (path, byte) = (folder.path().join("a.npz"), Tensor::from_vec(vec![1u8], &[1])?);
    tensorfile::save(&path, [("a", &byte), ("b", &byte)])?;
    let mut file = fs::read(path)?;
    while let Some(at) = file.windows(3).position(|bytes| bytes == b"|u1") {
        file[at..][..3].copy_from_slice(b"|O8");
    }
    assert_eq!(open(&file, |limits| limits.tensors = 2)?.unreadable().len(), 2);
    assert_past("tensors", open(&file, |limits| limits.tensors = 1));
    Ok(())
}

#[test]
fn what_opens_only_under_a_raised_limit_is_not_written() -> Outcome {
    // The header's own dict is a level too.
    let deep = "[('a', ".repeat(50) + "'|u1'" + &")]".repeat(50);
    let cases: [(_, _, fn(&mut Limits)); 3] = [
        ("rank", npy("'|u1'", &"1,".repeat(65), &[7]), |it| it.rank = 65),
        ("nesting", npy(&deep, "1,", &[7]), |it| it.nesting = 101),
        ("broadcast_elements", npy("'|V0'", "65537, 65536", &[]), |it| it.broadcast_elements *= 2),
    ];
    let folder = scratch();
    for (limit, file, raise) in cases {
        assert_past(limit, open(&file, |_| {}));
        let store = open(&file, raise)?;
        for name in ["a.npy", "a.npz"] {
            assert_past(limit, tensorfile::save(folder.path().join(name), store.tensors()?));
        }
    }
    assert_eq!(fs::read_dir(folder.path())?.count(), 0);
    Ok(())
}

#[test]
fn no_writer_passes_the_default_rank_or_nesting() -> Outcome {
    let folder = scratch();
    let path = |name: &str| folder.path().join(name);
    let of_rank = |rank| Tensor::from_vec(vec![1f32], &vec![1; rank]);
    let (most, past) = ([("a", of_rank(64)?)], [("a", of_rank(65)?)]);
    for name in ["a.safetensors", "a.npy", "a.npz", "b.safetensors.index.json"] {
        tensorfile::save(path(name), most.clone())?;
        assert_past("rank", tensorfile::save(path(name), past.clone()));
        assert_past(
            "rank",
            Writer::create(path(name), [TensorSpec::new("a", DType::U8, &[1; 65])]),
        );
        let mut edit = Edit::open(path(name))?;
        let name_inside = edit.original().names().next().unwrap().to_owned();
        edit.set(&name_inside, of_rank(65)?);
        assert_past("rank", edit.commit());
        assert_eq!(Store::open_unmapped(path(name))?.tensor(&name_inside)?.shape(), [1; 64]);
    }
    let mut edit = Edit::open_in_place(path("a.safetensors"))?;
    edit.set("a", of_rank(65)?);
    assert_past("rank", edit.commit());
    assert_past("rank", Tree::from(past).pack());
    assert_past("rank", Schema::new([Column::fixed("a", DType::U8, &[1; 64])]));

    let save_arrays = |depth| {
        let array = (1..depth).fold(Array::from(vec![true]), |inner, _| vec![inner].into());
        let options = SaveOptions::new().metadata(Metadata::from_iter([("key", array)]));
        options.save(path("a.gguf"), [("a", of_rank(1)?)])
    };
    let save_lists = |depth| {
        let tree = (0..depth).fold(Tree::None, |inner, _| Tree::list([inner]));
        SaveOptions::new().save_tree(path("tree.safetensors"), &tree)
    };
    save_arrays(100).and(save_lists(100))?;
    assert_past("nesting", save_arrays(101));
    assert_past("nesting", save_lists(101));
    Store::open_unmapped(path("a.gguf"))?;
    Store::open_unmapped(path("tree.safetensors"))?.tree()?;
    Ok(())
}

#[test]
fn a_shard_that_needs_a_raised_limit_can_be_edited_back_within_it() -> Outcome {
    let folder = scratch();
    let entry = |name: &str, rank, start: u8| {
        let (shape, end) = (vec![1; rank], start + 1);
        format!(r#""{name}":{{"dtype":"U8","shape":{shape:?},"data_offsets":[{start},{end}]}}"#)
    };
    let header = format!("{{{},{}}}", entry("a", 1, 0), entry("odd", 65, 1));
    let shard = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[1, 2]].concat();
    fs::write(folder.path().join("s.safetensors"), shard)?;
    let index = r#"{"weight_map": {"a": "s.safetensors", "odd": "s.safetensors"}}"#;
    fs::write(folder.path().join("model.safetensors.index.json"), index)?;

    let mut edit = OpenOptions::new().limits(limits(|it| it.rank = 65)).edit(folder.path())?;
    edit.remove("odd")?;
    edit.commit()?;
    assert!(Store::open_unmapped(folder.path())?.names().eq(["a"]));
    Ok(())
}
