use std::path::Path;

use tensorfile::dataset::{Appender, Batch, Column, Dataset, Order, Schema};
use tensorfile::{DType, ErrorKind::*, Result, Tensor, f16};

use crate::sample::*;

#[cfg(target_os = "linux")]
#[path = "../../src/storage/page_cache/test_folder.rs"]
mod page_cache;

/// The ids below 200, in one folder and in parts of uneven lengths; each mapped and not.
fn every_layout(folder: &Path) -> Vec<Dataset> {
    write(&folder.join("plain"), 0..200);
    for (part, ends) in [0, 1, 1, 2, 70, 71, 199, 200].windows(2).enumerate() {
        write_part(&folder.join("parts"), part, ends[0]..ends[1]);
    }
    ["plain", "parts"].iter().flat_map(|name| open_both_ways(&folder.join(name))).collect()
}

fn checked_ids(batches: impl Iterator<Item = Result<Batch>>) -> Vec<Vec<usize>> {
    let ids = |batch: Batch| {
        batch
            .indices()
            .iter()
            .enumerate()
            .for_each(|(at, &id)| assert_row(&batch.row(at).unwrap(), id));
        batch.indices().to_vec()
    };
    batches.map(|batch| ids(batch.unwrap())).collect()
}

#[test]
fn gathering_converts_and_agrees_with_the_model() {
    let (folder, mut random) = (scratch(), fastrand::Rng::with_seed(5));
    for dataset in every_layout(folder.path()) {
        for count in [0, 1, 15, 300, 20_000] {
            let rows: Vec<usize> = (0..count).map(|_| random.usize(..200)).collect();
            let mut xs = vec![f16::ZERO; count * 3];
            dataset.gather_into("x", &rows, &mut xs).unwrap();
            assert!(xs.into_iter().eq(rows.iter().flat_map(|&id| x(id)).map(f16::from_f32)));

            let lengths = dataset.lengths("tokens", &rows).unwrap();
            assert!(lengths.iter().copied().eq(rows.iter().map(|&id| tokens(id).len())));
            let mut wide = vec![0i64; lengths.iter().sum()];
            dataset.gather_into("tokens", &rows, &mut wide).unwrap();
            assert!(wide.into_iter().eq(rows.iter().flat_map(|&id| tokens(id)).map(i64::from)));
        }
        let mut flags = [true; 6];
        dataset.gather_into("x", &[0, 9], &mut flags).unwrap();
        assert_eq!(flags, [false, true, false, true, true, true]);
    }
}

#[test]
fn bad_requests_say_what_is_wrong() {
    let folder = scratch();
    for dataset in every_layout(folder.path()) {
        refusal(dataset.row(200), OutOfBounds, &["row 200", "length 200"]);
        refusal(dataset.batch(&[3, 777]), OutOfBounds, &["row 777", "length 200"]);
        refusal(dataset.lengths("tokens", &[usize::MAX]), OutOfBounds, &["length 200"]);
        refusal(dataset.gather_into("y", &[0], &mut [0f32; 3]), UnknownName, &["\"y\""]);
        refusal(
            dataset.gather_into("x", &[0], &mut [0f32; 4]),
            ShapeMismatch,
            &["3 elements", "4"],
        );
        refusal(
            dataset.gather_into("tokens", &[4], &mut [0u16; 3]),
            ShapeMismatch,
            &["\"tokens\""],
        );
        refusal(dataset.gather_into("tokens", &[99], &mut [0u8; 4]), InvalidValue, &["\"tokens\""]);
        refusal(dataset.row(0).unwrap().text("blob"), DTypeMismatch, &["\"blob\""]);
        refusal(dataset.scan(0), InvalidInput, &[]);
        refusal(dataset.windows("tokens", 4, 0), InvalidInput, &["stride"]);
        let mut too_long = dataset.batches(Order::sequential(201), 150).unwrap();
        assert_eq!(too_long.next().unwrap().unwrap().len(), 150);
        refusal(too_long.next().unwrap(), OutOfBounds, &["row 200"]);
    }
}

#[test]
fn mapped_rows_and_scans_copy_nothing() {
    let folder = scratch();
    write(folder.path(), 0..10);
    let dataset = open(&folder);
    let store = dataset.to_store().unwrap();
    let start = |name| store.tensor(name).unwrap().as_ptr().unwrap().addr();
    let address = |tensor: Result<&Tensor>| tensor.unwrap().as_ptr().unwrap().addr();
    let (row, batch) = (dataset.row(4).unwrap(), dataset.scan(4).unwrap().nth(1).unwrap().unwrap());
    assert_eq!([row.tensor("x"), batch.tensor("x")].map(address), [start("x") + 48; 2]);
    assert_eq!(
        [row.tensor("tokens"), batch.tensor("tokens")].map(address),
        [start("tokens") + 12; 2]
    );
}

#[test]
fn windows_run_across_rows_and_parts() {
    let folder = scratch();
    let stream: Vec<u16> = (0..200).flat_map(tokens).collect();
    for dataset in every_layout(folder.path()) {
        for (length, stride) in [(9, 8), (8, 8), (3, 50), (400, 1), (401, 1), (1, usize::MAX)] {
            let expected: Vec<&[u16]> = stream.windows(length).step_by(stride).collect();
            let windows = dataset.windows("tokens", length, stride).unwrap();
            assert_eq!(windows.len(), expected.len());
            let all = windows.batch(&(0..windows.len()).collect::<Vec<_>>()).unwrap();
            let all = all.tensor("tokens").unwrap();
            assert_eq!(all.shape(), [expected.len(), length]);
            assert_eq!(all.to_vec::<u16>().unwrap(), expected.concat());
            let values = |tensor: Result<&Tensor>| tensor.unwrap().to_vec::<u16>().unwrap();
            let scanned =
                windows.scan(7).unwrap().flat_map(|b| values(b.unwrap().tensor("tokens")));
            assert_eq!(scanned.collect::<Vec<_>>(), expected.concat());
            for (row, expected) in expected.iter().enumerate() {
                assert_eq!(values(windows.row(row).unwrap().tensor("tokens")), *expected);
            }
        }
        let pairs = dataset.windows("x", 2, 1).unwrap().row(69).unwrap();
        assert_eq!(pairs.tensor("x").unwrap().shape(), [2, 3]);
        assert_eq!(pairs.tensor("x").unwrap().to_vec::<f32>().unwrap(), [x(69), x(70)].concat());
    }
}

#[test]
fn batches_and_scans_give_every_row_in_order() {
    let folder = scratch();
    let order = Order::shuffled(200, 1, 0);
    let chunked = |order: Order| -> Vec<Vec<usize>> {
        order.collect::<Vec<_>>().chunks(16).map(<[usize]>::to_vec).collect()
    };
    for dataset in every_layout(folder.path()) {
        let batches = || dataset.batches(order.clone(), 16).unwrap();
        assert_eq!(checked_ids(batches()), chunked(order.clone()));
        assert_eq!(checked_ids(dataset.scan(16).unwrap()), chunked(Order::sequential(200)));
        for worker in 0..3 {
            let expected: Vec<_> =
                chunked(order.clone()).into_iter().skip(worker).step_by(3).collect();
            let share = batches().split(worker, 3).unwrap();
            assert_eq!(share.len(), expected.len());
            assert_eq!(checked_ids(share), expected);
        }
    }
}

#[test]
fn a_scan_can_be_appended_to_another_dataset() {
    let (folder, copy) = (scratch(), scratch());
    let dataset = every_layout(folder.path()).swap_remove(2);
    let mut appender = Appender::create(&copy, dataset.schema()).unwrap();
    dataset.scan(33).unwrap().for_each(|batch| appender.append(batch.unwrap().to_rows()).unwrap());
    appender.commit().unwrap();
    assert_holds(&open(&copy), 0..200);
}

#[test]
fn a_shuffle_is_a_permutation_that_splits_and_resumes() {
    for len in [0, 1, 2, 3, 255, 256, 257, 1025] {
        let whole: Vec<usize> = Order::shuffled(len, 7, 1).collect();
        let mut sorted = whole.clone();
        sorted.sort();
        assert!(sorted.into_iter().eq(0..len));
        for (position, rank, worker) in [(0, 0, 0), (2, 2, 1), (100, 1, 0), (usize::MAX, 0, 1)] {
            let order = Order::shuffled(len, 7, 1).resume(position);
            let share = order.split(rank, 3).unwrap().split(worker, 2).unwrap();
            let expected =
                whole.iter().skip(position).skip(rank).step_by(3).skip(worker).step_by(2);
            assert_eq!(share.len(), expected.len());
            assert!(share.eq(expected.copied()));
        }
        let even =
            |rank| Order::shuffled(len, 7, 1).whole_multiple_of(4).split(rank, 4).unwrap().len();
        assert_eq!([0, 1, 2, 3].map(even), [len / 4; 4]);
    }
    refusal(Order::sequential(5).split(2, 2), OutOfBounds, &["rank 2"]);
    assert!(Order::shuffled(usize::MAX, 0, 0).resume(usize::MAX - 1).next().is_some());
}

#[test]
fn every_order_of_a_few_rows_is_about_as_likely() {
    let mut counts = std::collections::HashMap::new();
    for run in 0..4800 {
        *counts.entry(Order::shuffled(4, run / 60, run % 60).collect::<Vec<_>>()).or_insert(0) += 1;
    }
    let chi_squared: f64 = counts.values().map(|&n| (f64::from(n) - 200.0).powi(2) / 200.0).sum();
    // With 23 degrees of freedom, a fair shuffle passes 50 once in a thousand times.
    assert!(counts.len() == 24 && chi_squared < 50.0, "{chi_squared}");
}

/// A dataset of `parts` parts, each of 4,096 rows of 4 KiB in one ragged column, on the disk.
#[cfg(target_os = "linux")]
fn large(parts: usize) -> Option<tempfile::TempDir> {
    let folder = page_cache::folder_on_disk()?;
    let schema = Schema::new([Column::ragged("x", DType::U8, &[])]).unwrap();
    let rows = Tensor::from_vec(vec![1u8; 16 << 20], &[4096, 4096]).unwrap();
    for part in 0..parts {
        let mut appender = Appender::create_part(&folder, &part.to_string(), &schema).unwrap();
        appender.append([("x", rows.clone())]).unwrap();
        appender.commit().unwrap();
    }
    Some(folder)
}

#[cfg(target_os = "linux")]
#[test]
fn a_scan_lets_go_of_the_pages_behind_it() {
    let Some(folder) = large(2) else { return };
    let mapped_kib = || {
        let (maps, mut is_ours, mut total) =
            (std::fs::read_to_string("/proc/self/smaps"), false, 0);
        for line in maps.unwrap().lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Rss:", kib, _] if is_ours => total += kib.parse::<usize>().unwrap(),
                [key, ..] if key.ends_with(':') => {}
                _ => is_ours = line.contains(folder.path().file_name().unwrap().to_str().unwrap()),
            }
        }
        total
    };
    let (dataset, mut most) = (open(&folder), 0);
    for batch in dataset.scan(256).unwrap() {
        let bytes = batch.unwrap().tensor("x").unwrap().view::<u8>().unwrap();
        assert!(bytes.iter().step_by(4096).all(|&byte| byte == 1));
        most = most.max(mapped_kib());
    }
    assert!((1..=10 << 10).contains(&most), "{most} KiB of 32 MiB were mapped at once");
}

#[cfg(target_os = "linux")]
#[test]
fn cold_batches_fetch_just_their_own_pages_and_those_of_the_next_few() {
    let Some(folder) = large(2) else { return };
    let columns = ["part-0/x.npy", "part-1/x.npy"].map(|name| {
        tensorfile::Store::open_unmapped(folder.path().join(name)).unwrap().tensor("data").unwrap()
    });
    let cached_rows =
        || columns.iter().map(|c| c.residency().unwrap().resident_bytes / 4096).sum::<u64>();
    columns.iter().for_each(|column| column.evict().unwrap());
    let mut batches = open(&folder).batches(Order::shuffled(8192, 0, 0), 32).unwrap();
    assert_eq!(batches.next().unwrap().unwrap().tensor("x").unwrap().shape(), [32 * 4096]);
    // Each row straddles two pages, and the batches after this one arrive in their own time.
    let has_read_ahead = (0..1000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(5));
        cached_rows() > 2 * 32 * 2
    });
    assert!(has_read_ahead && cached_rows() < 4 * 32 * 2, "{} pages", cached_rows());
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[test]
fn rows_kept_from_each_refresh_share_their_mappings() {
    let folder = scratch();
    let mut appender = Appender::create(&folder, &schema()).unwrap();
    let (mut dataset, mut kept) = (open(&folder), Vec::new());
    for id in 0..40 {
        append(&mut appender, id..id + 1).and_then(|()| appender.commit()).unwrap();
        assert_eq!(dataset.refresh().unwrap(), 1);
        kept.push(dataset.row(id).unwrap());
    }
    // These outgrow the room that was reserved.
    append(&mut appender, 40..90_000).and_then(|()| appender.commit()).unwrap();
    dataset.refresh().unwrap();
    assert_row(&dataset.row(89_999).unwrap(), 89_999);

    kept.iter().enumerate().for_each(|(id, row)| assert_row(row, id));
    let column = folder.path().canonicalize().unwrap().join("x.npy");
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert_eq!(maps.lines().filter(|line| line.ends_with(column.to_str().unwrap())).count(), 3);
}
