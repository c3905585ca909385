//! What is read through a blob is what the file holds, and never a hole of its local copy.

use std::fs;
use std::io::Read;
use std::path::Path;

use tensorfile::ops::{self, DiffOptions, VerifyOptions};
use tensorfile::{
    CopyReason, DType, ErrorKind, Fallback, Folder, OpenOptions, Progress, Source, Store, StoreMut,
    Tensor,
};

use crate::bucket::{Bucket, MODES, Mode};
use crate::samples::SAMPLES;
use crate::{Outcome, fails, rows, tensors};

fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    tensor.view_bytes().unwrap().to_vec()
}

/// Compares tensor by tensor, and then as a job, each time with nothing fetched.
#[track_caller]
pub fn assert_same(bucket: &Bucket, name: &str, local: &Path, options: &OpenOptions) {
    let local = options.open_unmapped(local).unwrap();
    let open = || bucket.store_with(name, options).unwrap();
    let remote = open();
    assert_eq!(Vec::from_iter(remote.names()), Vec::from_iter(local.names()), "{name}");
    assert_eq!((remote.metadata(), remote.format()), (local.metadata(), local.format()), "{name}");
    let unread = |store: &Store| Vec::from_iter(store.unread().map(|it| (it.bytes, it.what)));
    assert_eq!(unread(&remote), unread(&local), "{name}");
    for (key, tensor) in local.tensors().unwrap() {
        assert!(bytes_of(&remote.tensor(key).unwrap()) == bytes_of(&tensor), "{name}: {key}");
    }
    assert!(ops::diff(&open(), &local, &DiffOptions::new()).unwrap().is_same(), "{name}");
    for (key, tensor) in open().load(None).unwrap() {
        assert!(bytes_of(&tensor) == bytes_of(&local.tensor(key).unwrap()), "{name}: {key}");
    }
    let passes = |store: &Store| ops::verify(store, &VerifyOptions::new()).unwrap().passes();
    assert_eq!(passes(&open()), passes(&local), "{name}");
}

#[test]
fn every_format_reads_as_its_local_file_does() -> Outcome {
    let folder = tempfile::tempdir()?;
    let samples = SAMPLES.iter().filter(|sample| !sample.name.starts_with("dataset"));
    for (number, sample) in samples.enumerate() {
        let (name, count) = (format!("sample{number}"), if sample.usual > 500 { 300 } else { 3 });
        let path = folder.path().join(&name);
        (sample.write)(&path, count)?;
        let options = OpenOptions::new().dequantize(sample.name.contains("dequantized"));
        for mode in MODES {
            assert_same(&Bucket::new(folder.path(), mode), &name, &path, &options);
        }
    }
    Ok(())
}

#[test]
fn files_beyond_the_first_window_read_as_local_ones_do() -> Outcome {
    let folder = tempfile::tempdir()?;
    let row = |number: u32| [&100u32.to_le_bytes()[..], &[number as u8; 100]].concat();
    fs::write(folder.path().join("m.bvecs"), Vec::from_iter((0..9000).flat_map(row)))?;
    let mut names = vec!["m.bvecs", "m.safetensors", "m.gguf", "m.npz", "m.npy"];
    for name in &names[1..] {
        let (count, len) = if *name == "m.npy" { (1, 900) } else { (6, 150) };
        tensorfile::save(folder.path().join(name), tensors(count, len))?;
    }
    #[cfg(feature = "deflate")]
    {
        let mut gzip = flate2::read::GzEncoder::new(
            fs::File::open(folder.path().join("m.npy"))?,
            flate2::Compression::none(),
        );
        std::io::copy(&mut gzip, &mut fs::File::create(folder.path().join("m.npy.gz"))?)?;
    }
    names.extend(cfg!(feature = "deflate").then_some("m.npy.gz"));
    for (name, mode) in names.into_iter().flat_map(|name| MODES.map(|mode| (name, mode))) {
        let bucket = Bucket::new(folder.path(), mode);
        assert_same(&bucket, name, &folder.path().join(name), &OpenOptions::new());
    }
    Ok(())
}

#[test]
fn a_slice_within_one_tile_aliases_the_local_file() -> Outcome {
    let folder = tempfile::tempdir()?;
    let arrow = SAMPLES.iter().find(|sample| sample.name.starts_with("Arrow")).unwrap();
    (arrow.write)(&folder.path().join("m.arrow"), 3)?;
    let remote = Bucket::new(folder.path(), Mode::Cached).store("m.arrow")?;
    // SAFETY: the file is this test's own.
    let local = unsafe { Store::open(folder.path().join("m.arrow"))? };
    let reasons = |store: &Store| {
        let reason = |(_, tensor): (_, Tensor)| {
            tensor.slice(0, ..1)?.view_bytes().map(|it| it.copy_reason())
        };
        store.tensors()?.into_iter().map(reason).collect::<tensorfile::Result<Vec<_>>>()
    };
    assert!(reasons(&local)?.contains(&None));
    assert_eq!(reasons(&remote)?, reasons(&local)?);
    Ok(())
}

#[test]
fn no_way_to_the_elements_finds_a_hole() -> Outcome {
    type Way = fn(&Tensor) -> tensorfile::Result<Vec<u8>>;
    let ways: [Way; 14] = [
        |it| Ok(bytemuck::cast_slice(&it.view::<f32>()?).to_vec()),
        |it| Ok(it.view_pod::<[u8; 4]>()?.concat()),
        |it| Ok(bytes_of(&it.slice(0, 3..1100)?)),
        |it| Ok(bytes_of(&it.slice(1, 5..9)?)),
        |it| Ok(bytes_of(&it.reshape(&[50, 24 * 256])?.slice(1, 5..9)?)),
        |it| Ok(bytes_of(&it.transpose(0, 1)?)),
        |it| Ok(bytes_of(&it.to_dtype(DType::F64)?)),
        |it| Ok(bytes_of(&it.gather(&Vec::from_iter((0..1200).rev().step_by(37)))?)),
        |it| Ok(bytes_of(&it.transpose(0, 1)?.gather(&[200, 3])?)),
        |it| Ok(bytes_of(it.to_raw()?.as_tensor())),
        |it| Ok(bytes_of(&it.fetch()?)),
        |it| Ok(ops::preview(it)?.into_bytes()),
        |it| Ok(format!("{:?}", ops::statistics(it, &Progress::default())?).into_bytes()),
        |it| {
            let mut bytes = Vec::new();
            it.cursor().read_to_end(&mut bytes)?;
            it.write_to(DType::F32, &mut bytes).map(|()| bytes)
        },
    ];
    let folder = tempfile::tempdir()?;
    tensorfile::save(folder.path().join("m.safetensors"), tensors(2, 1200))?;
    for (mode, (number, way)) in
        MODES.into_iter().flat_map(|m| [m; 14].into_iter().zip(ways.iter().enumerate()))
    {
        let tensor = Bucket::new(folder.path(), mode).store("m.safetensors")?.tensor("w1")?;
        assert_eq!((tensor.as_ptr(), tensor.is_in_memory()), (None, false));
        assert!(way(&tensor)? == way(&rows(7, 1200))?, "way {number}, {mode:?}");
    }
    Ok(())
}

#[test]
fn views_alias_the_local_file_only_if_it_is_mapped() -> Outcome {
    let folder = tempfile::tempdir()?;
    tensorfile::save(folder.path().join("m.safetensors"), tensors(2, 300))?;
    let fallbacks = [Some(Fallback::Remote), None, Some(Fallback::Requested)];
    for (mode, fallback) in MODES.into_iter().zip(fallbacks) {
        let bucket = Bucket::new(folder.path(), mode);
        let store = bucket.store("m.safetensors")?;
        let (tensor, _) = (store.tensor("w1")?, bucket.counts());
        let reason = fallback.map(|_| CopyReason::Unmapped);
        assert_eq!((store.fallback(), tensor.copy_reason()), (fallback, reason));
        assert_eq!(bucket.counts().bytes, 0);
        let (view, again) = (tensor.view::<f32>()?, tensor.view::<f32>()?);
        assert_eq!(
            (view.copy_reason(), view.as_ptr() == again.as_ptr()),
            (reason, reason.is_none())
        );
        assert_eq!(tensor.view_strict::<f32>().is_ok(), reason.is_none());
        assert_eq!(tensor.fetch()?.as_ptr(), reason.is_none().then_some(view.as_ptr().cast()));
        drop((store, tensor, bucket));
        assert_eq!(view[..], rows(7, 300).to_vec::<f32>()?);
    }
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn writing_a_private_page_does_not_keep_a_hole_in_it() -> Outcome {
    let folder = tempfile::tempdir()?;
    tensorfile::save(folder.path().join("m.safetensors"), tensors(1, 900))?;
    for fetches_first in [false, true] {
        let tensor =
            Bucket::new(folder.path(), Mode::Cached).store("m.safetensors")?.tensor("w0")?;
        let private = |row| {
            let row = tensor.slice(0, row..row + 1)?;
            let row = if fetches_first { row.fetch()? } else { row };
            row.map_private(tensorfile::Isolation::Shared).map(Option::unwrap)
        };
        private(700)?.scatter(&[0], &[0f32; 256])?;
        for row in [699, 701, 890] {
            assert!(bytes_of(private(row)?.as_tensor()) == bytes_of(&rows(256 * row, 1)));
        }
    }
    Ok(())
}

#[test]
fn a_remote_file_is_changed_only_in_memory() -> Outcome {
    let folder = tempfile::tempdir()?;
    tensorfile::save(folder.path().join("m.safetensors"), tensors(2, 300))?;
    for mode in MODES {
        let bucket = Bucket::new(folder.path(), mode);
        let blob = Source::blob(bucket.open("m.safetensors")?);
        for source in [blob, bucket.source("m.safetensors")] {
            fails(StoreMut::open_unmapped(source), ErrorKind::ReadOnly, "can only be read");
        }
        // SAFETY: a range of the local file is written once, before it is used.
        let mut scratch =
            unsafe { OpenOptions::new().copy_on_write(true).open_mut(bucket.source(""))? };
        scratch.tensor_mut("w1")?.view_mut::<f32>()?[0] = -1.0;
        let mut wanted = rows(7, 300).to_vec::<f32>()?;
        wanted[0] = -1.0;
        assert!(scratch.tensor("w1")?.to_vec::<f32>()? == wanted);
    }
    Ok(())
}

#[test]
fn a_failed_request_is_reported_as_it_is_and_can_be_repeated() -> Outcome {
    let folder = tempfile::tempdir()?;
    tensorfile::save(folder.path().join("m.npz"), tensors(4, 300))?;
    for (mode, kind) in
        MODES.into_iter().zip([ErrorKind::Conflict, ErrorKind::Io, ErrorKind::Cancelled])
    {
        let bucket = Bucket::new(folder.path(), mode);
        let store = bucket.store("m.npz")?;
        bucket.fail_with(Some(kind));
        fails(bucket.store("m.npz"), kind, "test://bucket/m.npz: the request failed: status 503");
        fails(store.tensor("w2")?.view::<f32>(), kind, r#"m.npz: tensor "w2": the request failed"#);
        fails(store.load(None), kind, "status 503");
        fails(ops::verify(&store, &VerifyOptions::new()), kind, "status 503");
        bucket.fail_with(None);
        assert!(ops::verify(&store, &VerifyOptions::new())?.passes());
    }
    Ok(())
}

#[test]
fn versions_and_staleness_follow_the_blobs() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.npy");
    tensorfile::save(&path, tensors(1, 2000))?;
    let (bucket, mut unversioned) =
        [(); 2].map(|()| Bucket::new(folder.path(), Mode::Uncached)).into();
    unversioned.has_versions = false;
    let (store, other) = (bucket.store("m.npy")?, unversioned.store("m.npy")?);
    bucket.counts();
    let version = store.version()?;
    assert_eq!(bucket.counts().round_trips, 1);
    assert_eq!(store.path(), Some(Path::new("test://bucket/m.npy")));
    assert_eq!(store.fingerprint(), bucket.store("m.npy")?.fingerprint());
    assert_ne!(other.fingerprint(), unversioned.store("m.npy")?.fingerprint());
    assert!(other.has_version(&version)? && Store::open_unmapped(&path)?.has_version(&version)?);
    assert!(!store.is_stale() && !other.is_stale());

    // No sample covers this byte.
    let mut bytes = fs::read(&path)?;
    bytes[20_000] ^= 1;
    fs::write(&path, bytes)?;
    assert!(store.is_stale() && !bucket.store("m.npy")?.has_version(&version)?);
    fs::remove_file(&path)?;
    assert!(other.is_stale());
    Ok(())
}
