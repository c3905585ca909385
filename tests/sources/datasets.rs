//! Datasets in a caller's folder: their rows, their requests and their references.

use std::fs;
use std::path::Path;

use tensorfile::ErrorKind::{Conflict, FileNotFound, InvalidInput, Io, OutOfBounds, Unsupported};
use tensorfile::dataset::{
    Appender, Batch, Blocks, Column, Dataset, Order, Reference, Rows, Schema,
};
use tensorfile::{DType, Folder, OpenOptions, Result, Source, ops};

use crate::bucket::{Bucket, MODES, Mode};
use crate::sample::{assert_holds, assert_row, commit, open, scratch, write, write_part};
use crate::{Outcome, fails, rows};

/// Counted in `f32`, so that a block has 256 rows.
const WIDTH: usize = 1024;
const BIG_ROWS: usize = 40 * 256 + 100;
const BIG_BYTES: usize = BIG_ROWS * (4 * WIDTH + 16);

/// More than a window of rows, in two parts, with a fixed and a text column.
fn write_big(path: &Path) -> Result<()> {
    let schema = Schema::new([Column::fixed("x", DType::F32, &[WIDTH]), Column::text("id")])?;
    for (part, ids) in [("0", 0..3000), ("1", 3000..BIG_ROWS)] {
        let mut x = vec![0f32; ids.len() * WIDTH];
        x.chunks_mut(WIDTH).zip(ids.clone()).for_each(|(row, id)| row[WIDTH - 1] = id as f32);
        let x = tensorfile::Tensor::from_vec(x, &[ids.len(), WIDTH])?;
        let text: Vec<_> = ids.map(|id| id.to_string()).collect();
        let text = Rows::Text(text.iter().map(String::as_str).collect());
        let mut appender = Appender::resume_part(path, part, &schema)?;
        appender.append([("x", x.into()), ("id", text)])?;
        appender.commit()?;
    }
    Ok(())
}

/// Checks the batches' rows, and counts them.
fn count_rows(batches: impl Iterator<Item = Result<Batch>>) -> usize {
    let count = |batch: Batch| {
        let x = batch.tensor("x").unwrap().view::<f32>().unwrap();
        for (at, &id) in batch.indices().iter().enumerate() {
            assert_eq!(x[at * WIDTH + WIDTH - 1], id as f32);
            assert_eq!(batch.row(at).unwrap().text("id").unwrap(), id.to_string());
        }
        batch.len()
    };
    batches.map(|batch| count(batch.unwrap())).sum()
}

#[test]
fn an_epoch_takes_a_few_requests_a_block() -> Outcome {
    let folder = scratch();
    write_big(&folder.path().join("big"))?;
    for mode in [Mode::Uncached, Mode::Cached] {
        let bucket = Bucket::new(folder.path(), mode);
        let within = |requests: usize, share: f64, pass: &dyn Fn(&Dataset) -> usize| {
            let dataset = open(bucket.source("big"));
            let (rows, counts) = (pass(&dataset), bucket.counts());
            assert!(counts.requests <= requests, "{mode:?}: {counts:?}");
            assert!(counts.bytes as f64 <= share * BIG_BYTES as f64, "{mode:?}: {counts:?}");
            // Each of the six files, and its manifest to be sure of it.
            assert!(counts.opened.len() <= 4 + 2 * 6, "{mode:?}: {counts:?}");
            rows
        };
        let shuffled = |it: &Dataset, ranks| it.shuffled(1, 2, ranks).unwrap();
        let batches = |it: &Dataset, order| count_rows(it.batches(order, 100).unwrap());
        assert_eq!(within(3 * 45, 1.01, &|it| batches(it, shuffled(it, 1))), BIG_ROWS);
        let of_one_rank = |it: &Dataset| batches(it, shuffled(it, 4).split(3, 4).unwrap());
        assert_eq!(within(3 * 15, 0.26, &of_one_rank), BIG_ROWS / 4);
        assert_eq!(within(40, 1.01, &|it| count_rows(it.scan(100).unwrap())), BIG_ROWS);
        let first = |it: &Dataset| count_rows(it.scan(100).unwrap().take(1));
        assert_eq!(within(10, 0.03, &first), 100);

        // A loader's worker is given rows, and no order.
        let by_rows = |it: &Dataset| {
            let rows: Vec<_> = shuffled(it, 4).split(0, 4).unwrap().collect();
            count_rows(rows.chunks(8).map(|rows| it.batch(rows)))
        };
        assert_eq!(within(3 * 5 * 13, 0.32, &by_rows), BIG_ROWS / 4);
    }
    Ok(())
}

#[test]
fn opening_and_a_few_rows_fetch_little() -> Outcome {
    let folder = scratch();
    write_big(folder.path())?;
    let bucket = Bucket::new(folder.path(), Mode::Uncached);
    let dataset = open(bucket.source(""));
    assert_eq!((dataset.is_remote(), dataset.blocks()), (true, Blocks::new(256, 32)?));
    assert_eq!(dataset.blocks(), open(folder.path()).blocks());
    assert!(bucket.counts().opened.iter().all(|name| name.ends_with("dataset.json")));

    assert_eq!(dataset.lengths("id", &[5, 500, 2500])?, [1, 3, 4]);
    assert_eq!(bucket.counts().opened, ["part-0/id.offsets.npy", "part-0/dataset.json"]);
    dataset.row(0)?;
    bucket.counts();
    assert_eq!(count_rows([dataset.batch(&[2900, 300, 1000, 2000])].into_iter()), 4);
    let counts = bucket.counts();
    assert!(counts.round_trips == 3 && counts.bytes < 5 * 4 * WIDTH, "{counts:?}");
    Ok(())
}

#[test]
fn every_kind_of_dataset_reads_as_its_local_copy_does() -> Outcome {
    let folder = scratch();
    write(&folder.path().join("plain"), 0..30);
    write(&folder.path().join("named.npz"), 0..30);
    for (part, ids) in [(10, 20..30), (2, 0..20), (3, 20..20)] {
        write_part(&folder.path().join("parts"), part, ids);
    }
    let store = open(folder.path().join("plain")).to_store()?;
    ops::convert(
        &store,
        folder.path().join("one.safetensors"),
        &ops::ConvertOptions::new(),
        |_| (),
    )?;

    for mode in MODES {
        let bucket = Bucket::new(folder.path(), mode);
        for name in ["plain", "plain/dataset.json", "named.npz", "parts", "one.safetensors"] {
            let dataset = match mode {
                Mode::CachedUnmapped => Dataset::open_unmapped(bucket.source(name))?,
                _ => open(bucket.source(name)),
            };
            assert_holds(&dataset, 0..30);
            let joined = Dataset::join([open(folder.path().join("plain")), dataset.clone()])?;
            let order = Order::shuffled_in_blocks(60, 1, 1, Blocks::new(4, 3)?.for_ranks(2)?);
            for order in [order, Order::shuffled(60, 1, 1), Order::sequential(60).resume(7)] {
                let mut seen = Vec::new();
                for batch in joined.batches(order.clone(), 7)? {
                    let batch = batch?;
                    for (at, row) in batch.indices().iter().enumerate() {
                        assert_row(&batch.row(at)?, row % 30);
                    }
                    seen.extend_from_slice(batch.indices());
                }
                assert!(order.eq(seen));
            }
            let windows = |it: &Dataset| {
                it.windows("tokens", 9, 4)?.batch(&[12, 0, 9])?.tensor("tokens")?.to_vec::<u16>()
            };
            assert_eq!(windows(&dataset)?, windows(&open(folder.path().join(name)))?);
            let listed = ops::open_unmapped(bucket.source(name), &OpenOptions::new())?;
            assert_eq!(listed.tensor("x")?.to_vec::<f32>()?, store.tensor("x")?.to_vec::<f32>()?);
            let too_long = dataset.batches(Order::sequential(31), 31)?.next();
            fails(too_long.unwrap(), OutOfBounds, "row 30");
        }
        fails(bucket.store("parts"), InvalidInput, "it is a dataset");
        assert_holds(&open(Source::blob(bucket.open("one.safetensors")?)), 0..30);
    }
    Ok(())
}

#[test]
fn parts_that_cannot_be_listed_are_an_error() -> Outcome {
    let folder = scratch();
    write_part(&folder.path().join("parts"), 0, 0..5);
    write_part(&folder.path().join("parts"), 1, 5..9);
    let bucket = Bucket::new(folder.path(), Mode::Uncached).unlistable();
    fails(Dataset::open_unmapped(bucket.source("parts")), Unsupported, "cannot list");
    fails(Dataset::open_unmapped(bucket.source("absent")), FileNotFound, "absent");
    let parts = ["parts/part-0", "parts/part-1"].map(|name| open(bucket.source(name)));
    assert_holds(&Dataset::join(parts)?, 0..9);
    Ok(())
}

#[test]
fn a_refresh_takes_in_commits_and_a_replacement_is_a_conflict() -> Outcome {
    let folder = scratch();
    let (path, bucket) = (folder.path().join("set"), Bucket::new(folder.path(), Mode::Cached));
    write_part(&path, 0, 0..5);
    let (mut dataset, unread) = (open(bucket.source("set")), open(bucket.source("set")));
    assert_holds(&dataset, 0..5);
    write_part(&path, 0, 5..8);
    write_part(&path, 1, 8..9);
    assert_eq!(dataset.refresh()?, 4);
    assert_holds(&dataset, 0..9);

    fs::remove_dir_all(&path)?;
    fails(unread.row(0), Conflict, "replaced or removed");
    write_part(&path, 0, 10..20);
    fails(unread.row(0), Conflict, "replaced or removed");
    fails(dataset.refresh(), Conflict, "replaced or removed");
    Ok(())
}

#[test]
fn a_failed_request_is_reported_and_can_be_tried_again() -> Outcome {
    let folder = scratch();
    write(folder.path(), 0..30);
    let bucket = Bucket::new(folder.path(), Mode::Uncached);
    let dataset = open(bucket.source(""));
    bucket.fail_with(Some(Io));
    fails(dataset.batch(&[1, 5, 9]), Io, "test://bucket/");
    fails(dataset.scan(4)?.next().unwrap(), Io, "the request failed");
    bucket.fail_with(None);
    assert_holds(&dataset, 0..30);
    Ok(())
}

#[test]
fn a_reference_opens_the_same_rows_only_on_a_source_that_it_is_given() -> Outcome {
    let folder = scratch();
    write(&folder.path().join("remote"), 0..5);
    write(&folder.path().join("local"), 5..9);
    let bucket = Bucket::new(folder.path(), Mode::Uncached);
    let joined = Dataset::join([open(bucket.source("remote")), open(folder.path().join("local"))])?;
    let reference = Reference::from_bytes(&joined.reference()?.to_bytes())?;
    commit(Appender::open(folder.path().join("remote"))?, 50..53);

    bucket.counts();
    fails(Dataset::open_unmapped(reference.clone()), InvalidInput, "with_sources");
    assert!(bucket.counts().opened.is_empty());
    let source_at = |path: &str| Ok(bucket.source(path.strip_prefix("test://bucket/").unwrap()));
    assert_holds(&open(reference.with_sources(source_at)?), 0..9);

    // Text that looks like a URL is still a path.
    let path = Reference::from_bytes(&Reference::from("test://bucket/remote").to_bytes())?;
    fails(Dataset::open_unmapped(path.with_sources(|_| unreachable!())?), FileNotFound, "remote");
    Ok(())
}

#[test]
fn a_reference_to_a_file_notices_another_version() -> Outcome {
    for has_versions in [true, false] {
        let folder = scratch();
        let save = |seed| tensorfile::save(folder.path().join("x.npy"), [("data", rows(seed, 9))]);
        let mut bucket = Bucket::new(folder.path(), Mode::Uncached);
        bucket.has_versions = has_versions;
        save(0)?;
        let dataset = open(bucket.source("x.npy"));
        bucket.counts();
        let reference = dataset.reference()?.with_sources(|_| Ok(bucket.source("x.npy")))?;
        assert_eq!(bucket.counts().requests == 0, has_versions);
        assert_eq!(open(reference.clone()).len(), 9);
        save(1)?;
        fails(Dataset::open_unmapped(reference), Conflict, "replaced");
    }
    Ok(())
}

#[test]
fn a_stored_reference_still_opens() -> Outcome {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/dataset");
    let bucket = Bucket::new(&fixtures.join("v1"), Mode::Uncached);
    let stored = fixtures.join("fixtures/remote_reference_v1.json");
    let stored = Reference::from_bytes(&fs::read(stored)?)?;
    let dataset = open(stored.clone().with_sources(|_| Ok(bucket.source("parts")))?);
    assert_eq!(dataset.len(), open(fixtures.join("v1/parts")).len());
    assert_eq!(dataset.reference()?, stored);
    Ok(())
}
