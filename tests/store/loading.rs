//! What a program that loads and saves weights uses.

use std::fs;
use std::io::{self, Write};

use tensorfile::ErrorKind::*;
use tensorfile::{
    ByteOrder, CopyReason, DType, Format, Metadata, OpenOptions, Progress, SaveOptions, Store,
    Tensor, TensorRef, TensorSpec, Writer, bf16,
};

use crate::support::*;

on_both_backings!(scopes_nest_and_errors_give_whole_names, view_as_converts_only_when_it_must);

fn model() -> Vec<(&'static str, Tensor)> {
    let k = Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]).unwrap();
    vec![
        ("layers.1.k", k.clone()),
        ("layers.1.norm.w", tensor(&[bf16::ONE; 3])),
        ("layers.10.k", k.transpose(0, 1).unwrap()),
        ("none", tensor::<u8>(&[])),
        ("tied", k),
    ]
}

fn scopes_nest_and_errors_give_whole_names(backing: Backing) -> Outcome {
    let path = &Folder::new();
    let path = &path.join("m.safetensors");
    tensorfile::save(path, model())?;
    let store = backing.open(path)?;
    let (layer, clone) = (store.scope("layers").scope(1), store.clone());
    drop(store);
    assert_eq!((layer.prefix(), Vec::from_iter(layer.names())), ("layers.1", vec!["k", "norm.w"]));
    assert!(layer.contains("k") && clone.scope("layers.2").is_empty());
    assert_eq!(clone.scope("").scope("layers.1.").scope("norm").spec("w")?.shape(), [3]);

    let k = layer.tensor("k")?.expect_shape(&[2, 3])?;
    assert_eq!((k.select(0, 1)?.name(), tensor(&[1u8]).name()), (Some("layers.1.k"), None));
    assert_eq!(k.as_ptr(), clone.tensor("layers.1.k")?.as_ptr());
    let words = ["m.safetensors", "layers.1.k", "[3, 2]", "[2, 3]"];
    fails(k.expect_shape(&[3, 2]), ShapeMismatch, &words);
    fails(layer.tensor("norm.v"), UnknownName, &["layers.1.norm.v", "layers.1.norm.w"]);
    Ok(())
}

fn view_as_converts_only_when_it_must(backing: Backing) -> Outcome {
    let folder = Folder::new();
    tensorfile::save(folder.join("m"), model())?;
    let layer = backing.open(folder.join("m"))?.scope("layers.1");
    let same = layer.tensor("k")?.view_as::<f32>()?;
    assert_eq!((same[[1, 0]], same.copy_reason()), (4.0, backing.reason(None)));
    let wider = layer.tensor("norm.w")?.view_as::<f32>()?;
    assert_eq!((&wider[..], wider.copy_reason()), (&[1.0; 3][..], Some(CopyReason::Converted)));
    fails(tensor(&[300u16]).view_as::<u8>(), InvalidValue, &["300"]);
    Ok(())
}

#[test]
fn view_pod_copies_only_what_is_not_a_slice_of_the_type() -> Outcome {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C, align(64))]
    struct Line([u8; 64]);

    let lines = [Line([1; 64]), Line([2; 64]), Line([3; 64])];
    let bytes: &[u8] = bytemuck::cast_slice(&lines);
    let at = |offset| TensorRef::from_buffer(bytes, DType::U8, offset, Some(128));
    let aligned = at(64)?.view_pod::<Line>()?;
    assert_eq!((aligned.as_ptr(), aligned.copy_reason()), (&raw const lines[1], None));
    let moved = at(8)?.view_pod::<Line>()?;
    assert_eq!(moved.copy_reason(), Some(CopyReason::Misaligned));
    assert_eq!(bytemuck::cast_slice::<_, u8>(&moved), &bytes[8..136]);

    let blocks = TensorRef::from_buffer(bytes, DType::Q8_0, 0, Some(64))?;
    assert_eq!(blocks.view_pod::<[u8; 32]>().unwrap_err().kind(), ShapeMismatch);
    assert_eq!(blocks.view_pod::<[u16; 17]>()?.len(), 2);
    fails(blocks.view::<u8>(), DTypeMismatch, &["view_bytes"]);
    fails(blocks.view_pod::<()>(), ShapeMismatch, &["0 bytes"]);
    let swapped = tensor(&[1u16.to_be(), 2u16.to_be()]).with_byte_order(ByteOrder::Big);
    assert_eq!(swapped.view_pod::<[u16; 2]>()?[..], [[1, 2]]);
    assert!(tensor::<u8>(&[]).view_pod::<Line>()?.is_empty());
    Ok(())
}

#[cfg(feature = "ndarray-0_17")]
#[test]
fn ndarray_views_have_a_fixed_rank() -> Outcome {
    use ndarray::{Ix1, Ix2};

    let mut elements = [1u8, 2, 3, 4, 5, 6];
    let mut view = tensorfile::TensorMut::from_slice(&mut elements, &[2, 3])?.view_mut::<u8>()?;
    view.to_ndarray_mut::<Ix2>()?.column_mut(0).fill(0);
    drop(view);
    let view = TensorRef::from_slice(&elements, &[2, 3])?.view::<u8>()?;
    let matrix = view.to_ndarray::<Ix2>()?;
    assert_eq!((matrix.as_ptr(), matrix.row(1).to_vec()), (view.as_ptr(), vec![0, 5, 6]));
    fails(view.to_ndarray::<Ix1>(), ShapeMismatch, &["rank 1", "[2, 3]"]);
    Ok(())
}

#[test]
fn a_stream_gets_the_bytes_of_the_file() -> Outcome {
    let folder = Folder::new();
    for &format in Format::WRITABLE {
        let count = if format == Format::Npy { 1 } else { 5 };
        let tensors = model().into_iter().take(count).filter(|(name, _)| *name != "none");
        let mut tensors = Vec::from_iter(tensors);
        if matches!(format, Format::Safetensors | Format::Npz) {
            tensors.push(("none", tensor::<u8>(&[])));
        }
        for checksums in [true, false] {
            let options = SaveOptions::new().format(format).float_dtype(DType::F16);
            let (options, mut bytes) = (options.checksums(checksums), Vec::new());
            options.save(folder.join("m"), tensors.clone())?;
            options.save_to(&mut bytes, tensors.clone())?;
            assert!(bytes == fs::read(folder.join("m"))?, "{format}");
        }
    }
    fails(SaveOptions::new().max_shard_size(1).save_to(io::sink(), model()), Unsupported, &[]);
    Ok(())
}

#[test]
fn a_stream_is_written_in_pieces_and_its_failure_is_reported() -> Outcome {
    struct Sink(usize);
    impl Write for Sink {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 = self.0.max(bytes.len());
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Err(io::Error::from_raw_os_error(28))
        }
    }
    let (mut sink, large) = (Sink(0), Tensor::from_vec(vec![0u8; 40 << 20], &[40 << 20])?);
    let error = SaveOptions::new().checksums(false).save_to(&mut sink, [("w", large)]).unwrap_err();
    assert!(sink.0 <= 16 << 20);
    assert_eq!(io::Error::from(error).raw_os_error(), Some(28));
    Ok(())
}

#[test]
fn a_tensor_that_changes_between_its_checksum_and_its_bytes_is_an_error() -> Outcome {
    let raw = tensorfile::RawTensor::zeros(DType::U8, &[4])?;
    let changed = raw.clone();
    let options = SaveOptions::new().progress(Progress::new(move |done, _| {
        changed.scatter(&[0], &[done as u8]).unwrap();
        std::ops::ControlFlow::Continue(())
    }));
    fails(options.save_to(io::sink(), [("w", raw.as_tensor())]), Conflict, &["\"w\""]);
    Ok(())
}

fn sharded_writer(path: &std::path::Path, count: usize) -> tensorfile::Result<Writer> {
    let specs = (0..count).map(|n| TensorSpec::new(format!("t{n}"), DType::U16, &[2]));
    let options = SaveOptions::new().metadata(Metadata::from_iter([("by", "us")]));
    options.max_shard_size(8).writer(path, specs)
}

fn fill(writer: &mut Writer, count: usize, value: u16) -> tensorfile::Result<()> {
    (0..2 * count)
        .rev()
        .try_for_each(|n| writer.write(&format!("t{}", n % count), &tensor(&[value])))
}

#[test]
fn a_writer_makes_the_shards_that_save_does() -> Outcome {
    let (ours, saved) = (Folder::new(), Folder::new());
    // From one file to shards, to fewer of them, and to one under an index.
    for count in [2, 5, 3, 1] {
        let mut writer = sharded_writer(ours.path(), count)?;
        fails(writer.try_finish(), ShapeMismatch, &["t0", "only 0"]);
        fill(&mut writer, count, count as u16)?;
        fails(writer.write("t0", &tensor(&[1u16])), ShapeMismatch, &["t0"]);
        fails(writer.write("u0", &tensor(&[1u16])), UnknownName, &["t0"]);
        writer.try_finish()?;
        fails(writer.try_finish(), ReadOnly, &[]);

        let tensors = (0..count).map(|n| (format!("t{n}"), tensor(&[count as u16; 2])));
        let options = SaveOptions::new().metadata(Metadata::from_iter([("by", "us")]));
        options.max_shard_size(8).save(saved.path(), tensors)?;
        assert_eq!(ours.names(), saved.names());
        for name in ours.names() {
            assert!(fs::read(ours.join(&name))? == fs::read(saved.join(&name))?, "{name}");
        }
    }
    Ok(())
}

#[test]
fn a_sharded_writer_that_is_dropped_leaves_nothing() -> Outcome {
    let folder = Folder::new();
    for count in [1, 5] {
        let mut writer = sharded_writer(&folder.join("new/model"), count)?;
        fill(&mut writer, count, 1)?;
        drop(writer);
        assert!(folder.names().is_empty());
    }
    Ok(())
}

#[test]
fn shards_outlive_a_locked_target() -> Outcome {
    let folder = Folder::new();
    let filled = |value| {
        let mut writer = sharded_writer(folder.path(), 3)?;
        fill(&mut writer, 3, value).map(|()| writer)
    };
    filled(1)?.finish()?;
    let (names, updater) = (folder.names(), Backing::Unmapped.update(folder.path())?);
    let [mut discarded, mut retried] = [filled(2)?, filled(3)?];
    fails(discarded.try_finish(), Locked, &["unsaved.index.json"]);
    fails(retried.try_finish(), Locked, &[]);
    discarded.discard();
    drop(updater);
    assert_eq!(stored::<u16>(folder.path(), "t2"), [1, 1]);
    retried.finish()?;
    assert_eq!((stored::<u16>(folder.path(), "t2"), folder.names()), (vec![3, 3], names));

    let _updater = Backing::Unmapped.update(folder.path())?;
    fails(filled(4)?.finish(), Locked, &[]);
    let kept = folder.names().into_iter().find(|name| name.contains("unsaved")).unwrap();
    assert_eq!(stored::<u16>(&folder.join(&kept), "t2"), [4, 4]);
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn three_thousand_stores_fit_in_1024_descriptors() -> Outcome {
    use crate::descriptors::{is_on_overlayfs, limit_descriptors};

    alone(|| {
        let (folder, mut bytes, mut options) = (Folder::new(), Vec::new(), OpenOptions::new());
        if is_on_overlayfs(folder.path()) {
            // SAFETY: nothing writes the files.
            options = unsafe { options.without_locks() };
        }
        SaveOptions::new().save_to(&mut bytes, [("w", tensor(&[7u8]))])?;
        limit_descriptors(1024);
        let open =
            |n| Backing::Mapped.open_with(options.clone(), folder.write(&format!("{n}"), &bytes));
        for store in (0..3000).map(open).collect::<Result<Vec<Store>, _>>()? {
            assert_eq!(store.tensor("w")?.view_strict::<u8>()?[..], [7]);
        }
        Ok(())
    })
}
