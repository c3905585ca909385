//! Large reads of files that are not cached, which take ways of their own.

mod passes;

use tensorfile::{Advice, DType, ErrorKind, RawTensor, Tensor, ops};

use crate::support::*;

#[cfg(target_os = "linux")]
#[path = "../../src/storage/page_cache/test_folder.rs"]
mod page_cache;

on_both_backings!(cold_copies_have_the_stored_values, a_load_has_tensors_of_every_size);

const ROWS: usize = 2111;
const COLUMNS: usize = 1031;

fn cold_copies_have_the_stored_values(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let (path, values) = (folder.join("a.npy"), (0..(ROWS * COLUMNS) as u32).collect::<Vec<_>>());
    let in_memory = Tensor::from_vec(values, &[ROWS, COLUMNS])?;
    tensorfile::save(&path, [("data", &in_memory)])?;
    let store = backing.open(&path)?;
    let parts = |whole: Tensor| -> Outcome<_> {
        let (tail, columns) = (whole.slice(0, 7..)?, whole.slice(1, 3..40)?);
        Ok([(whole, DType::U32), (tail, DType::F32), (columns.transpose(0, 1)?, DType::U32)])
    };
    for ((stored, dtype), (same, _)) in parts(store.tensor("data")?)?.iter().zip(parts(in_memory)?)
    {
        let wanted = same.to_dtype(*dtype)?.view_bytes()?;
        ops::evict(&store)?;
        assert!(stored.to_dtype(*dtype)?.view_bytes()?[..] == wanted[..]);

        let mut streamed = Vec::new();
        ops::evict(&store)?;
        stored.advise(Advice::Whole)?;
        stored.write_to(*dtype, &mut streamed)?;
        stored.advise(Advice::Normal)?;
        assert!(streamed[..] == wanted[..]);
    }
    Ok(())
}

fn a_load_has_tensors_of_every_size(backing: Backing) -> Outcome {
    let (folder, lens) = (Folder::new(), [300_001, 0, 1, 20_000, 2_200_000, 9_000, 16_384]);
    let path = folder.join("model.safetensors");
    let values = |len: usize| (len as u32..).take(len).collect::<Vec<_>>();
    tensorfile::save(&path, lens.map(|len| (len.to_string(), tensor(&values(len)))))?;
    let store = backing.open(&path)?;
    ops::evict(&store)?;
    let mut loaded = store.load(None)?;
    assert_eq!(loaded.len(), lens.len());
    // Each is checked after those beside it have been freed.
    while let Some((name, tensor)) = loaded.pop() {
        assert!(tensor.view_strict::<u32>()?[..] == values(name.parse()?));
    }
    Ok(())
}

#[test]
fn raw_copies_are_converted_writable_and_apart() -> Outcome {
    let source = tensor(&[1i32, -2]);
    let copies =
        RawTensor::copies_of(&[(source.clone(), DType::F32), (source.clone(), DType::I32)])?;
    copies[1].scatter(&[0], &[7i32])?;
    assert_eq!(copies[0].as_tensor().view::<f32>()?[..], [1.0, -2.0]);
    assert_eq!(copies[1].as_tensor().view::<i32>()?[..], [7, -2]);
    fails(RawTensor::copies_of(&[(source, DType::U8)]), ErrorKind::InvalidValue, &["-2"]);
    Ok(())
}

/// Whatever read-ahead the device has, a few rows must not bring in the huge pages around them.
#[test]
#[cfg(target_os = "linux")]
fn a_gather_reads_only_its_rows_whatever_came_before() -> Outcome {
    let Some(folder) = page_cache::folder_on_disk() else { return Ok(()) };
    let path = folder.path().join("a.npy");
    tensorfile::save(&path, [("data", Tensor::from_vec(vec![1u8; 16 << 20], &[4096, 4096])?)])?;
    let store = Backing::Mapped.open(&path)?;
    let table = store.tensor("data")?;
    ops::evict(&store)?;
    table.advise(Advice::Whole)?;
    table.to_dtype(DType::U8)?;
    ops::evict(&store)?;
    let before = table.residency()?.resident_bytes;
    assert!(before < 8 << 20, "{before} bytes were not evicted");
    table.gather(&(100..4096).step_by(128).collect::<Vec<_>>())?;
    assert!(table.residency()?.resident_bytes <= before + (1 << 20));
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_prefetch_caches_the_whole_store_and_leaves_it_evictable() -> Outcome {
    use std::time::{Duration, Instant};

    let Some(folder) = page_cache::folder_on_disk() else { return Ok(()) };
    let path = folder.path().join("model.safetensors");
    let lens = [5, 9_000_001, 70_000, 11_000_000];
    tensorfile::save(&path, lens.map(|len| (len.to_string(), tensor(&vec![1u8; len]))))?;
    for backing in [Backing::Mapped, Backing::Unmapped] {
        let store = backing.open(&path)?;
        let cached = || ops::residency(&store).map(|report| report.files.resident_bytes);
        let wait_until = |is_done: &dyn Fn() -> tensorfile::Result<bool>| -> Outcome {
            let start = Instant::now();
            while !is_done()? {
                assert!(start.elapsed() < Duration::from_secs(60), "{} are cached", cached()?);
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        };
        ops::evict(&store)?;
        let (least, all) = (cached()?, std::fs::metadata(&path)?.len());
        assert!(least < all / 2, "{least} bytes were not evicted");
        store.prefetch()?;
        wait_until(&|| Ok(cached()? == all))?;
        wait_until(&|| ops::evict(&store).and_then(|()| Ok(cached()? <= least)))?;
    }
    Ok(())
}
