//! Reading many tensors in one pass: `Store::stream` and `Loader`.

use std::sync::{Arc, Mutex};

use tensorfile::ops::Loader;
use tensorfile::{Blob, DType, ErrorKind, OpenOptions, SaveOptions, Source, Tensor};

use crate::support::*;

on_both_backings!(
    a_stream_gives_every_tensor_in_file_order,
    a_loader_fills_buffers_of_any_size,
    a_stream_verifies_each_tensor_in_its_turn,
);

fn a_stream_gives_every_tensor_in_file_order(backing: Backing) -> Outcome {
    let folder = tempfile::tempdir()?;
    let tensors = (0..20u8).map(|n| (format!("t{n}"), tensor(&vec![n; usize::from(n) * 1000])));
    SaveOptions::new()
        .max_shard_size(50_000)
        .save(folder.path().join("model.safetensors"), tensors)?;
    let store = backing.open(folder.path())?;
    let listed = tensorfile::ops::list(&store)?;
    for budget in [0, 10_000, u64::MAX] {
        let streamed = store.stream(budget).collect::<tensorfile::Result<Vec<_>>>()?;
        let place =
            |name: &str| listed.iter().find(|it| it.name == name).map(|it| (it.file, it.offset));
        assert!(streamed.len() == 20 && streamed.is_sorted_by_key(|(name, _)| place(name)));
        for (name, tensor) in streamed {
            let n: u8 = name[1..].parse()?;
            assert_eq!(tensor.to_vec::<u8>()?, vec![n; usize::from(n) * 1000]);
        }
    }
    Ok(())
}

fn a_stream_verifies_each_tensor_in_its_turn(backing: Backing) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    tensorfile::save(&path, [("a", tensor(&[1u8; 9])), ("b", tensor(&[2u8; 9]))])?;
    let mut bytes = std::fs::read(&path)?;
    *bytes.last_mut().unwrap() = 7;
    std::fs::write(&path, bytes)?;
    let mut stream = backing.open_with(OpenOptions::new().verify(true), &path)?.stream(1 << 30);
    assert_eq!(stream.next().unwrap()?.0, "a");
    fails(stream.next().unwrap(), ErrorKind::Damaged, &["b"]);
    assert!(stream.next().is_none());
    Ok(())
}

fn a_loader_fills_buffers_of_any_size(backing: Backing) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let matrix = Tensor::from_vec((0..600u16).collect(), &[20, 30])?;
    tensorfile::save(&path, [("a", matrix), ("b", tensor(&[7u16; 5]))])?;
    let store = backing.open(&path)?;
    let (a, b) = (store.tensor("a")?, store.tensor("b")?);
    let sources = [b, a.slice(0, 3..)?.slice(1, 4..9)?, a.slice(0, 1..1)?, a.transpose(0, 1)?];
    assert_eq!(Loader::file_order(&sources), [2, 3, 1, 0]);
    let expected = sources.iter().map(|it| it.to_vec::<f32>()).collect::<Result<Vec<_>, _>>()?;
    let expected: Vec<u8> = expected.concat().iter().flat_map(|it| it.to_ne_bytes()).collect();
    let new_loader = || Loader::new(sources.iter().map(|it| (it.clone(), DType::F32)));
    for len in [4, 28, 400, expected.len()] {
        let (mut loader, mut out) = (new_loader()?, vec![0; expected.len()]);
        out.chunks_mut(3 * len).try_for_each(|call| loader.read(call.chunks_mut(len)))?;
        assert_eq!(out, expected);
        fails(loader.read([&mut [0; 4][..]]), ErrorKind::ShapeMismatch, &["more than is left"]);
    }
    fails(new_loader()?.read([&mut [0; 6][..]]), ErrorKind::ShapeMismatch, &["within a block"]);
    fails(Loader::new([(a, DType::F4)]), ErrorKind::Unsupported, &["cannot convert"]);
    Ok(())
}

/// A file in memory that stands for a remote one, and records each call.
struct Recording {
    bytes: Vec<u8>,
    calls: Mutex<Vec<usize>>,
}

impl Blob for Recording {
    fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> tensorfile::Result<()> {
        self.read_ranges(&mut [(offset, out)])
    }

    fn read_ranges(&self, reads: &mut [(u64, &mut [u8])]) -> tensorfile::Result<()> {
        self.calls.lock().unwrap().push(reads.iter().map(|(_, out)| out.len()).sum());
        for (offset, out) in reads {
            out.copy_from_slice(&self.bytes[*offset as usize..][..out.len()]);
        }
        Ok(())
    }
}

#[test]
fn many_remote_tensors_take_few_calls() -> Outcome {
    let mut bytes = Vec::new();
    let tensors = (0..100u8).map(|n| (format!("t{n:02}"), tensor(&[n; 40_000])));
    tensorfile::save_to(&mut bytes, tensors)?;
    let blob = Arc::new(Recording { bytes, calls: Mutex::default() });
    let store = Backing::Unmapped.open(Source::blob(blob.clone()))?;
    let calls = || std::mem::take(&mut *blob.calls.lock().unwrap());
    calls();

    let quarter = |(_, whole): (_, Tensor)| Ok((whole.split(0, 1, 4)?, DType::U8));
    let quarters = store.tensors()?.into_iter().map(quarter).collect::<Outcome<Vec<_>>>()?;
    let mut out = vec![0; 1_000_000];
    Loader::new(quarters)?.read([&mut out[..]])?;
    assert!(out.chunks(10_000).zip(0..).all(|(part, n)| *part == [n; 10_000]));
    assert_eq!(calls(), [1_000_000]);

    for (named, n) in store.stream(2_000_000).zip(0..) {
        assert_eq!(named?.1.to_vec::<u8>()?, [n; 40_000]);
    }
    let calls = calls();
    assert!(calls.len() <= 8 && calls.iter().all(|&bytes| bytes <= 1_000_000), "{calls:?}");
    assert_eq!(calls.iter().sum::<usize>(), 4_000_000);
    Ok(())
}

#[cfg(target_os = "linux")]
mod page_cache {
    use tensorfile::{Store, ops};

    use super::*;
    use crate::bulk::page_cache::folder_on_disk;

    const MIB: u64 = 1 << 20;
    const BUDGET: u64 = 24 * MIB;

    /// 96 MiB that are not cached, in tensors whose ends share pages.
    fn cold_model(folder: &std::path::Path, backing: Backing) -> Outcome<Store> {
        let lens = (0..48).map(|n| [3 << 20, 100_001, 3_045_727][n % 3]);
        let tensors =
            lens.enumerate().map(|(n, len)| (format!("t{n:02}"), tensor(&vec![1u8; len])));
        tensorfile::save(folder.join("model.safetensors"), tensors)?;
        let store = backing.open(folder)?;
        ops::evict(&store)?;
        Ok(store)
    }

    fn cached(store: &Store) -> Outcome<u64> {
        Ok(ops::residency(store)?.files.resident_bytes)
    }

    #[test]
    fn a_stream_keeps_to_its_budget_and_spares_what_was_cached() -> Outcome {
        let Some(folder) = folder_on_disk() else { return Ok(()) };
        for backing in Backing::BOTH {
            let store = cold_model(folder.path(), backing)?;
            let (spared, cold) = (store.tensor("t21")?, cached(&store)?);
            spared.to_vec::<u8>()?;
            let before = cached(&store)?;
            assert!(before < 40 * MIB && before > cold, "{before} bytes are cached");
            for reads in [true, false] {
                let mut most = 0;
                for named in store.stream(BUDGET) {
                    if reads {
                        named?.1.to_vec::<u8>()?;
                    }
                    most = most.max(cached(&store)?.saturating_sub(before));
                }
                assert!((4 * MIB..=BUDGET).contains(&most), "{backing:?}: {most} more were cached");
                assert_eq!(spared.residency()?.resident_bytes, spared.byte_len() as u64);
            }
        }
        Ok(())
    }

    #[test]
    fn a_loader_reads_little_beside_the_parts_that_it_wants() -> Outcome {
        let Some(folder) = folder_on_disk() else { return Ok(()) };
        let store = cold_model(folder.path(), Backing::Unmapped)?;
        let before = cached(&store)?;
        let part = |(_, whole): (_, Tensor)| Ok((whole.split(0, 3, 8)?, DType::U8));
        let parts = store.tensors()?.into_iter().map(part).collect::<Outcome<Vec<_>>>()?;
        let mut out = vec![0; parts.iter().map(|(part, _)| part.byte_len()).sum()];
        Loader::new(parts)?.read([&mut out[..]])?;
        assert!(!out.contains(&0));
        assert!(cached(&store)? - before < 2 * out.len() as u64);
        Ok(())
    }
}
