//! Budgets of requests and bytes.

use std::fs;

use tensorfile::ops::{self, ConvertOptions, DiffOptions, VerifyOptions};
use tensorfile::{
    Array, DType, ErrorKind, Metadata, OpenOptions, Progress, SaveOptions, Store, Tensor,
};

use crate::bucket::{Bucket, MODES, Mode};
use crate::reading::assert_same;
use crate::samples::SAMPLES;
use crate::{Outcome, fails, rows, tensors};

const WINDOW: usize = 256 << 10;

#[test]
fn listing_reads_headers_in_few_requests() -> Outcome {
    let folder = tempfile::tempdir()?;
    let save = |name, metadata| {
        SaveOptions::new().metadata(metadata).save(folder.path().join(name), tensors(20, 200))
    };
    save("short.safetensors", Metadata::new())?;
    save("long.safetensors", Metadata::from_iter([("text", "x".repeat(1 << 20))]))?;
    let tokens = Array::from_texts((0..100_000).map(|number| format!("token {number:06}")));
    save("m.gguf", Metadata::from_iter([("tokens", tokens)]))?;
    save("m.npz", Metadata::new())?;
    for mode in MODES {
        for (name, round_trips, bytes) in [
            ("short.safetensors", 2, 2 * WINDOW),
            ("long.safetensors", 3, 7 * WINDOW),
            ("m.gguf", 6, 17 * WINDOW),
            ("m.npz", 3, 3 * WINDOW),
        ] {
            let bucket = Bucket::new(folder.path(), mode);
            assert_eq!(ops::list(&bucket.store(name)?)?.len(), 20);
            let counts = bucket.counts();
            assert_eq!(counts.opened, [name]);
            assert!(
                counts.round_trips <= round_trips && counts.bytes <= bytes,
                "{name}: {counts:?}"
            );
        }
    }
    Ok(())
}

#[test]
#[cfg(feature = "deflate")]
fn compressed_arrays_are_listed_and_read_without_a_request_for_each() -> Outcome {
    use std::io::Write;

    let (folder, mut zip) = (tempfile::tempdir()?, rawzip::ZipArchiveWriter::new(Vec::new()));
    for (name, tensor) in tensors(12, 100) {
        let mut npy = Vec::new();
        SaveOptions::new().format(tensorfile::Format::Npy).save_to(&mut npy, [("data", tensor)])?;
        let name = format!("{name}.npy");
        let member = zip.new_file(&*name).compression_method(rawzip::CompressionMethod::DEFLATE);
        let (mut member, config) = member.start()?;
        let level = flate2::Compression::none();
        let mut writer = config.wrap(flate2::write::DeflateEncoder::new(&mut member, level));
        writer.write_all(&npy)?;
        let (encoder, descriptor) = writer.finish()?;
        encoder.finish()?;
        member.finish(descriptor)?;
    }
    let path = folder.path().join("m.npz");
    fs::write(&path, zip.finish()?)?;
    for mode in MODES {
        let bucket = Bucket::new(folder.path(), mode);
        let (store, counts) = (bucket.store("m.npz")?, bucket.counts());
        assert!(counts.round_trips == 3 && counts.bytes < 2 * WINDOW + 20_000, "{counts:?}");
        store.tensor("w5")?.view::<f32>()?;
        assert_eq!(bucket.counts().round_trips, 1);
        store.load(None)?;
        assert_eq!(bucket.counts().round_trips, 1);
        assert_same(&bucket, "m.npz", &path, &OpenOptions::new());
    }
    Ok(())
}

/// How a checkpoint's zip is laid out, given the number of each member.
#[derive(Clone, Copy)]
struct Style {
    has_descriptors: bool,
    /// The length of the extra field in a member's own header, which starts at the offset given.
    /// The directory has none.
    extra: fn(usize, usize) -> usize,
    /// Bytes that follow a member, and belong to none.
    gap: fn(usize) -> usize,
}

const PYTORCH: Style =
    Style { has_descriptors: true, extra: |_, at| (at + 4).next_multiple_of(64) - at, gap: |_| 0 };

/// A dict of `count` vectors of `len` bytes.
fn checkpoint(count: usize, len: usize, style: Style) -> Vec<u8> {
    let item = |number| {
        format!(
            "Vlayers.{number}.weight\nctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\n\
             ByteStorage\nV{number}\nVcpu\nI{len}\ntQI0\n(I{len}\nt(I1\nttRs"
        )
    };
    let pickle = format!("}}{}.", String::from_iter((0..count).map(item)));
    let storage = |number| Vec::from_iter((0..len).map(|at| (number + at % 251) as u8));
    let members =
        [("data.pkl".into(), pickle.into_bytes()), ("byteorder".into(), b"little".to_vec())]
            .into_iter()
            .chain((0..count).map(|number| (format!("data/{number}"), storage(number))))
            .chain([("version".into(), b"3\n".to_vec())]);

    let short = |number: usize| (number as u16).to_le_bytes().to_vec();
    let long = |number: usize| (number as u32).to_le_bytes().to_vec();
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for (number, (name, bytes)) in members.enumerate() {
        let (name, offset) = (format!("archive/{name}").into_bytes(), file.len());
        let extra = (style.extra)(number, offset + 30 + name.len());
        let sizes = [crc32fast::hash(&bytes) as usize, bytes.len(), bytes.len()].map(long).concat();
        let flags = if style.has_descriptors { 8 } else { 0 };
        let common =
            [[20, flags, 0, 0, 0].map(short).concat(), sizes.clone(), short(name.len())].concat();
        file.extend(
            [b"PK\x03\x04", &common[..], &short(extra), &name, &vec![0; extra], &bytes].concat(),
        );
        if style.has_descriptors {
            file.extend([b"PK\x07\x08", &sizes[..]].concat());
        }
        file.extend(vec![0; (style.gap)(number)]);
        directory
            .extend([b"PK\x01\x02\x14\0", &common[..], &[0; 12], &long(offset), &name].concat());
    }
    let end =
        [[0, 0, count + 3, count + 3].map(short).concat(), long(directory.len()), long(file.len())];
    [&file, &directory, &b"PK\x05\x06"[..], &end.concat(), &[0; 2]].concat()
}

#[test]
fn a_checkpoint_is_listed_from_its_directory() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.pt");
    let rezipped = Style { has_descriptors: false, extra: |_, _| 28, ..PYTORCH };
    // The second has a pickle and a directory that are each longer than a window.
    for (count, len, style) in
        [(200, 10_000, PYTORCH), (5000, 300, PYTORCH), (200, 10_000, rezipped)]
    {
        fs::write(&path, checkpoint(count, len, style))?;
        for mode in MODES {
            let bucket = Bucket::new(folder.path(), mode);
            let store = bucket.store("m.pt")?;
            let counts = bucket.counts();
            assert!(counts.requests <= 5, "{count} tensors: {counts:?}");
            let local = Store::open_unmapped(&path)?;
            let offsets =
                |store| Vec::from_iter(ops::list(store).unwrap().iter().map(|it| it.offset));
            assert_eq!(offsets(&store), offsets(&local));
            assert!(ops::diff(&store, &local, &DiffOptions::new())?.is_same());
            assert_eq!(bucket.counts().round_trips, 1);
        }
    }
    Ok(())
}

#[test]
fn headers_that_the_directory_does_not_imply_are_read() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.pt");
    for style in [
        Style { extra: |number, _| 4 + number * 5, ..PYTORCH },
        Style { gap: |number| [0, 64, 0, 7, 128][number % 5], ..PYTORCH },
        Style { gap: |_| 8, ..PYTORCH },
        Style {
            has_descriptors: false,
            extra: |number, _| number % 3 * 12,
            gap: |number| number % 2,
        },
    ] {
        fs::write(&path, checkpoint(40, 20_000, style))?;
        for mode in MODES {
            let bucket = Bucket::new(folder.path(), mode);
            bucket.store("m.pt")?;
            assert!(bucket.counts().round_trips <= 3);
            assert_same(&bucket, "m.pt", &path, &OpenOptions::new());
        }
    }
    Ok(())
}

#[test]
fn a_member_that_only_seems_to_be_in_its_place_is_never_misread() -> Outcome {
    let folder = tempfile::tempdir()?;
    let extra = |number, _| if number == 22 { 20 } else { 28 };
    let style =
        Style { has_descriptors: false, extra, gap: |number| if number == 22 { 8 } else { 0 } };
    fs::write(folder.path().join("m.pt"), checkpoint(40, 20_000, style))?;
    for mode in MODES {
        let store = Bucket::new(folder.path(), mode).store("m.pt")?;
        let part = store.tensor("layers.20.weight")?.slice(0, 5000..5001)?;
        for _ in 0..2 {
            fails(part.view::<u8>(), ErrorKind::Malformed, "download the file");
        }
        fails(store.load(None), ErrorKind::Malformed, "download the file");
        assert_eq!(store.tensor("layers.21.weight")?.view::<u8>()?[..2], [21, 22]);
    }
    Ok(())
}

#[test]
fn a_read_asks_once_for_just_its_own_bytes() -> Outcome {
    type Read = fn(&Tensor) -> tensorfile::Result<()>;
    let reads: [(Read, usize); 6] = [
        (|it| it.slice(0, 1000..2000)?.view::<f32>().map(drop), 1000 << 10),
        (|it| it.to_dtype(DType::BF16).map(drop), 4000 << 10),
        (|it| it.gather(&Vec::from_iter((0..4000).rev().step_by(40))).map(drop), 100 << 10),
        (|it| it.reshape(&[40, 25_600])?.slice(1, ..256)?.to_vec::<f32>().map(drop), 40 << 10),
        (|it| ops::statistics(it, &Progress::default()).map(drop), 4000 << 10),
        (|it| ops::preview(it).map(drop), 36 * 4),
    ];
    let folder = tempfile::tempdir()?;
    tensorfile::save(
        folder.path().join("m.safetensors"),
        [("a", rows(0, 300)), ("b", rows(0, 4000)), ("c", rows(0, 300))],
    )?;
    for (mode, (read, bytes)) in MODES.into_iter().flat_map(|mode| reads.map(|read| (mode, read))) {
        let bucket = Bucket::new(folder.path(), mode);
        let (tensor, _) = (bucket.store("m.safetensors")?.tensor("b")?, bucket.counts());
        read(&tensor)?;
        let counts = bucket.counts();
        assert_eq!((counts.round_trips, counts.bytes), (1, bytes), "{mode:?}");
    }
    Ok(())
}

#[test]
fn a_computed_tensor_asks_for_its_operands_at_once() -> Outcome {
    let folder = tempfile::tempdir()?;
    let is_computed = |name: &str| name.contains("varints") || name.contains("sparse");
    for sample in SAMPLES.iter().filter(|sample| is_computed(sample.name)) {
        (sample.write)(&folder.path().join("m"), 200_000)?;
        for mode in MODES {
            let bucket = Bucket::new(folder.path(), mode);
            let (store, _) = (bucket.store("m")?, bucket.counts());
            store.tensors()?[0].1.to_vec::<f64>()?;
            assert_eq!(bucket.counts().round_trips, 1, "{}, {mode:?}", sample.name);
        }
    }
    Ok(())
}

#[test]
fn a_job_asks_for_many_tensors_at_once() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (path, out) = (folder.path().join("m.safetensors"), folder.path().join("out.npz"));
    tensorfile::save(&path, tensors(60, 30))?;
    let local = Store::open_unmapped(&path)?;
    type Job<'j> = &'j dyn Fn(&Store) -> tensorfile::Result<()>;
    let jobs: [(Job<'_>, usize); 6] = [
        (&|it| it.load(Some(DType::F64)).map(drop), 1),
        (&|it| ops::verify(it, &VerifyOptions::new()).map(drop), 2),
        (&|it| ops::diff(&local, it, &DiffOptions::new()).map(drop), 1),
        (&|it| ops::summarize(it, &Progress::default()).map(drop), 1),
        (&|it| tensorfile::save(&out, it.tensors()?), 1),
        (&|it| ops::convert(it, &out, &ConvertOptions::new(), |_| {}), 2),
    ];
    for (mode, (job, most)) in MODES.into_iter().flat_map(|mode| jobs.map(|job| (mode, job))) {
        let bucket = Bucket::new(folder.path(), mode);
        let (store, _) = (bucket.store("m.safetensors")?, bucket.counts());
        job(&store)?;
        assert!((1..=most).contains(&bucket.counts().round_trips), "{mode:?}");
        if mode != Mode::Uncached {
            job(&store)?;
            assert_eq!(bucket.counts().bytes, 0);
        }
    }
    assert!(ops::diff(&Store::open_unmapped(&out)?, &local, &DiffOptions::new())?.is_same());

    let bucket = Bucket::new(folder.path(), Mode::Cached);
    let (store, _) = (bucket.store("m.safetensors")?, bucket.counts());
    let some = Vec::from_iter(store.tensors()?.into_iter().step_by(9).map(|(_, tensor)| tensor));
    assert!(Tensor::fetch_all(&some)?.iter().all(Tensor::is_in_memory));
    assert_eq!(bucket.counts().round_trips, 1);
    Ok(())
}
