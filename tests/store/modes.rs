//! Read, update and copy-on-write mode, from every source.

use std::fs::{self, File};

use tensorfile::ErrorKind::{Damaged, Overlap, ReadOnly, Truncated, WouldCopy};
use tensorfile::{
    Advice, DType, Fallback, Format, OpenOptions, SaveOptions, Source, Store, TensorSpec, bf16,
};

use crate::support::*;

on_both_backings!(
    a_store_lists_and_reads_its_tensors,
    every_source_reads_alike,
    tensors_and_views_outlive_the_store_and_the_file,
    loading_converts_floats_and_needs_no_file,
    writes_reach_the_file_at_flush_close_and_drop,
    writes_are_read_back_before_a_flush,
    an_open_file_can_be_updated,
    update_mode_refuses_what_it_could_not_write_back,
    update_mode_refuses_a_zip_among_shards,
    several_tensors_are_written_at_once,
    tied_tensors_share_writes_and_are_never_lent_twice,
    copy_on_write_changes_no_source,
    hints_change_no_value,
    verifying_finds_damage_in_just_that_tensor,
    a_write_makes_only_its_own_checksum_unknown,
);

fn a_store_lists_and_reads_its_tensors(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let store = backing.open(&path)?;
    assert_eq!(store.names().collect::<Vec<_>>(), ["w", "b"]);
    assert_eq!((store.len(), store.contains("b"), store.contains("c")), (2, true, false));
    assert_eq!((store.format(), store.path()), (Format::Safetensors, Some(&*path)));
    assert_eq!(store.spec("w")?, TensorSpec::new("w", DType::F32, &[2, 3]));
    assert!(store.metadata().is_empty());
    assert_eq!(store.fallback(), (backing == Backing::Unmapped).then_some(Fallback::Requested));

    let w = store.tensor("w")?;
    let view = w.view::<f32>()?;
    assert_eq!((&view[..], view.copy_reason()), (&W[..], backing.reason(None)));
    match backing {
        Backing::Mapped => assert_eq!(Some(w.view_strict::<f32>()?.as_ptr().cast()), w.as_ptr()),
        Backing::Unmapped => fails(w.view_strict::<f32>(), WouldCopy, &["unmapped"]),
    }
    Ok(())
}

fn sources(path: &std::path::Path) -> Outcome<[Source<'static>; 4]> {
    Ok([
        path.into(),
        Source::file(File::open(path)?),
        Source::bytes(fs::read(path)?),
        Source::reader(File::open(path)?),
    ])
}

fn every_source_reads_alike(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let for_files = (backing == Backing::Unmapped).then_some(Fallback::Requested);
    let fallbacks = [for_files, for_files, None, Some(Fallback::Stream)];
    for (source, fallback) in sources(&folder.model())?.into_iter().zip(fallbacks) {
        let store = backing.open(source)?;
        assert_eq!(store.fallback(), fallback);
        assert_eq!(store.tensor("w")?.view::<f32>()?[..], W);
        assert_eq!(store.tensor("b")?.view::<i16>()?[..], B);
    }
    Ok(())
}

#[test]
fn views_alias_an_owner_of_bytes() -> Outcome {
    let bytes = npy_file("|u1", false, "(3,)", &[1, 2, 3]);
    let first = bytes[128..].as_ptr();
    assert_eq!(Store::from_bytes(bytes)?.tensor("data")?.view::<u8>()?.as_ptr(), first);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_pipe_is_read_into_memory_and_cannot_be_updated() -> Outcome {
    let pipe = || pipe_of(&npy_file("|u1", false, "(2,)", &[4, 5]));
    let store = Backing::Mapped.open(Source::file(pipe()))?;
    assert_eq!(store.fallback(), Some(Fallback::Stream));
    assert_eq!(store.tensor("data")?.to_vec::<u8>()?, [4, 5]);
    fails(Backing::Mapped.update(Source::file(pipe())), ReadOnly, &["regular file"]);
    Ok(())
}

fn tensors_and_views_outlive_the_store_and_the_file(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let w = backing.open(&path)?.tensor("w")?;
    let b = backing.open(&path)?.tensor("b")?.view::<i16>()?;
    fs::remove_file(&path)?;
    let read = std::thread::spawn(move || (w.to_vec::<f32>().unwrap(), b.to_vec()));
    assert_eq!(read.join().unwrap(), (W.to_vec(), B.to_vec()));
    Ok(())
}

fn loading_converts_floats_and_needs_no_file(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let store = backing.open(&path)?;
    let loaded: Vec<_> = store.load(Some(DType::BF16))?.into_iter().map(|(_, t)| t).collect();
    drop(store);
    // This would be refused if a lock had been kept.
    backing.update(&path)?.tensor_mut("b")?.view_mut::<i16>()?.fill(0);
    assert_eq!(loaded[0].view_strict::<bf16>()?[..], W.map(bf16::from_f32));
    assert_eq!(loaded[1].view_strict::<i16>()?[..], B);
    Ok(())
}

#[test]
fn an_unmapped_file_that_shrinks_is_an_error() -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let w = Store::open_unmapped(&path)?.tensor("w")?;
    open_for_update(&path).set_len(100)?;
    fails(w.view::<f32>(), Truncated, &["model.safetensors", "\"w\"", "after it was opened"]);
    Ok(())
}

fn writes_reach_the_file_at_flush_close_and_drop(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let on_disk = || Store::from_bytes(fs::read(&path).unwrap())?.tensor("b")?.to_vec::<i16>();

    let mut store = backing.update(&path)?;
    assert!(store.writes_back());
    store.tensor_mut("b")?.view_mut::<i16>()?[0] = 1;
    assert_eq!(on_disk()?, if backing == Backing::Mapped { [1, 8, 9] } else { B });
    store.flush()?;
    assert_eq!(on_disk()?, [1, 8, 9]);
    store.tensor_mut("b")?.view_mut::<i16>()?[1] = 2;
    store.close()?;
    assert_eq!(on_disk()?, [1, 2, 9]);
    backing.update(&path)?.tensor_mut("b")?.view_mut::<i16>()?[2] = 3;
    assert_eq!(on_disk()?, [1, 2, 3]);
    assert_eq!(stored::<f32>(&path, "w"), W);
    Ok(())
}

fn writes_are_read_back_before_a_flush(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let mut store = backing.update(folder.model())?;
    store.tensor_mut("w")?.select(1, 1)?.copy_from(&tensor(&[-1i8, -4]))?;
    assert_eq!(store.tensor("w")?.view::<f32>()?[..], [0.0, -1.0, 2.0, 3.0, -4.0, 5.0]);
    assert_eq!(store.tensor("b")?.view::<i16>()?[..], B);
    Ok(())
}

fn an_open_file_can_be_updated(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let mut store = backing.update(Source::file(open_for_update(&path)))?;
    store.tensor_mut("b")?.view_mut::<i16>()?.fill(4);
    store.flush()?;
    // A caller's own file is not locked, so this reader is let in.
    assert_eq!(stored::<i16>(&path, "b"), [4; 3]);
    Ok(())
}

fn update_mode_refuses_what_it_could_not_write_back(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let [_, read_only, bytes, reader] = sources(&path)?;
    let appending = Source::file(File::options().read(true).append(true).open(&path)?);
    fails(backing.update(read_only), ReadOnly, &["read and write"]);
    fails(backing.update(appending), ReadOnly, &["append"]);
    fails(backing.update(bytes), ReadOnly, &["copy-on-write"]);
    fails(backing.update(reader), ReadOnly, &["stream"]);

    tensorfile::save(folder.join("a.npz"), [("b", tensor(&B))])?;
    fails(backing.update(folder.join("a.npz")), ReadOnly, &["a.npz", "zip"]);

    let mut permissions = fs::metadata(&path)?.permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&path, permissions)?;
    fails(backing.update(&path), ReadOnly, &["model.safetensors", "read-only"]);
    Ok(())
}

fn update_mode_refuses_a_zip_among_shards(backing: Backing) -> Outcome {
    let folder = Folder::new();
    folder.model();
    tensorfile::save(folder.join("z.npz"), [("z", tensor(&B))])?;
    let map = r#"{"weight_map": {"w": "model.safetensors", "z": "z.npz"}}"#;
    fails(backing.update(folder.write("x.index.json", map)), ReadOnly, &["z.npz", "zip"]);
    Ok(())
}

fn several_tensors_are_written_at_once(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let mut store = backing.update(&path)?;
    {
        let [b, w] = store.disjoint_mut(["b", "w"])?;
        let (mut b, mut w) = (b.view_mut::<i16>()?, w.view_mut::<f32>()?);
        (b[0], w[0]) = (w[5] as i16, b[2].into());
    }
    fails(store.disjoint_mut(["w", "b", "w"]), Overlap, &["\"w\""]);
    store.close()?;
    assert_eq!((stored::<i16>(&path, "b")[0], stored::<f32>(&path, "w")[0]), (5, 9.0));
    Ok(())
}

fn tied_tensors_share_writes_and_are_never_lent_twice(backing: Backing) -> Outcome {
    let (folder, shared) = (Folder::new(), tensor(&B));
    let path = folder.join("tied.safetensors");
    tensorfile::save(&path, [("embed", &shared), ("head", &shared)])?;
    let mut store = backing.update(&path)?;
    fails(store.disjoint_mut(["embed", "head"]), Overlap, &["shares"]);
    store.tensor_mut("head")?.view_mut::<i16>()?.fill(1);
    assert_eq!(store.tensor("embed")?.to_vec::<i16>()?, [1; 3]);
    store.close()?;
    let verified = backing.open_with(OpenOptions::new().verify(true), &path)?;
    assert_eq!(verified.tensor("embed")?.to_vec::<i16>()?, [1; 3]);
    Ok(())
}

fn copy_on_write_changes_no_source(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let zip = folder.join("a.npz");
    tensorfile::save(&zip, Store::open_unmapped(&path)?.tensors()?)?;
    for path in [path, zip] {
        let before = fs::read(&path)?;
        for source in sources(&path)? {
            let mut store = backing.copy_on_write(source)?;
            assert!(!store.writes_back());
            store.tensor_mut("b")?.view_mut::<i16>()?[1] = -1;
            store.flush()?;
            store.tensor("b")?.evict()?;
            assert_eq!(store.tensor("b")?.to_vec::<i16>()?, [7, -1, 9]);
            assert_eq!(store.tensor("w")?.to_vec::<f32>()?, W);
            assert_eq!(stored::<i16>(&path, "b"), B);
            store.close()?;
        }
        assert_eq!(fs::read(&path)?, before);
    }
    Ok(())
}

fn hints_change_no_value(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let (path, values) = (folder.join("a.npy"), (0..60_000).collect::<Vec<u32>>());
    tensorfile::save(&path, [("data", tensor(&values))])?;
    let whole = backing.open(&path)?.tensor("data")?;
    for part in [whole.clone(), whole.slice_step(0, 5.., -9_000)?, whole.slice(0, 60_000..)?] {
        let before = part.to_vec::<u32>()?;
        part.advise(Advice::Random)?;
        part.evict()?;
        part.prefetch()?;
        assert_eq!(part.to_vec::<u32>()?, before);
    }
    assert_eq!(whole.to_vec::<u32>()?, values);
    if cfg!(unix) {
        let residency = whole.residency()?;
        assert_eq!((residency.resident_bytes, residency.total_bytes), (240_000, 240_000));
    }
    Ok(())
}

/// The last byte of [`Folder::model`] belongs to `b`.
fn flip_last_byte(path: &std::path::Path) -> Outcome {
    let mut bytes = fs::read(path)?;
    *bytes.last_mut().unwrap() ^= 1;
    Ok(fs::write(path, bytes)?)
}

fn verifying_finds_damage_in_just_that_tensor(backing: Backing) -> Outcome {
    let (folder, verify) = (Folder::new(), || OpenOptions::new().verify(true));
    let path = folder.model();
    flip_last_byte(&path)?;
    assert_eq!(stored::<i16>(&path, "b"), [7, 8, 9 + 256]);
    let words = ["model.safetensors", "\"b\"", "CRC-32"];
    fails(backing.open_mut_with(verify(), &path)?.tensor_mut("b"), Damaged, &words);
    let store = backing.open_with(verify(), &path)?;
    assert_eq!(store.tensor("w")?.to_vec::<f32>()?, W);
    fails(store.tensor("b"), Damaged, &words);
    fails(store.tensor("b"), Damaged, &words);

    let unchecked = folder.join("unchecked.safetensors");
    SaveOptions::new().checksums(false).save(&unchecked, [("b", tensor(&B))])?;
    flip_last_byte(&unchecked)?;
    backing.open_with(verify(), &unchecked)?.tensor("b")?;
    Ok(())
}

fn a_write_makes_only_its_own_checksum_unknown(backing: Backing) -> Outcome {
    let (folder, verify) = (Folder::new(), || OpenOptions::new().verify(true));
    let path = folder.model();
    let before = fs::read(&path)?;
    let mut store = backing.open_mut_with(verify(), &path)?;
    store.tensor("w")?;
    assert_eq!(fs::read(&path)?, before);

    // The flag is in the file before there is any way to write the tensor.
    let w = store.tensor_mut("w")?;
    let changed = before.iter().zip(fs::read(&path)?).filter(|(old, new)| *old != new).count();
    assert_eq!(changed, 1);
    w.view_mut::<f32>()?.fill(2.0);
    store.flush()?;
    assert_eq!(store.tensor("w")?.to_vec::<f32>()?, [2.0; 6]);
    store.close()?;

    flip_last_byte(&path)?;
    let store = backing.open_with(verify(), &path)?;
    assert_eq!(store.tensor("w")?.to_vec::<f32>()?, [2.0; 6]);
    fails(store.tensor("b"), Damaged, &[]);
    Ok(())
}
