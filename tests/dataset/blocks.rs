//! The order that shuffles blocks, and then rows within a window.

use std::collections::HashSet;

use tensorfile::ErrorKind::InvalidInput;
use tensorfile::dataset::{Blocks, Order};

use crate::sample::*;

fn order(len: usize, [seed, epoch]: [u64; 2], [rows, window, ranks]: [usize; 3]) -> Order {
    let blocks = Blocks::new(rows, window).unwrap().for_ranks(ranks).unwrap();
    Order::shuffled_in_blocks(len, seed, epoch, blocks)
}

#[test]
fn every_row_comes_once_whatever_the_sizes() {
    for len in [0, 1, 2, 7, 64, 100, 257] {
        for rows in [1, 3, 8, 100, usize::MAX] {
            for (window, ranks) in [(1, 1), (2, 3), (5, 4), (3, 300), (usize::MAX, usize::MAX)] {
                let mut all: Vec<usize> = order(len, [1, 2], [rows, window, ranks]).collect();
                all.sort_unstable();
                assert!(all.into_iter().eq(0..len), "{len} {rows} {window} {ranks}");
            }
        }
    }
    refusal(Blocks::new(0, 1), InvalidInput, &["at least one row"]);
    refusal(Blocks::new(1, 0), InvalidInput, &["one block"]);
    refusal(Blocks::new(1, 1).unwrap().for_ranks(0), InvalidInput, &["rank"]);
}

#[test]
fn each_rank_has_its_own_blocks_and_mixes_a_few_at_a_time() {
    let blocks_in = |rows: &[usize]| rows.iter().map(|row| row / 100).collect::<HashSet<_>>().len();
    for rank in 0..3 {
        let mine: Vec<_> = order(24_050, [7, 0], [100, 8, 3]).split(rank, 3).unwrap().collect();
        // A share, and a window, may begin and end inside a block.
        assert!(blocks_in(&mine) <= 80 + 3);
        for rows in mine.chunks(mine.len().div_ceil(11)) {
            assert!(blocks_in(rows) <= 8 + 2 && blocks_in(&rows[..64]) >= 6);
            assert!(rows.windows(2).filter(|pair| pair[0] + 1 == pair[1]).count() < 10);
        }
    }
}

#[test]
fn seeds_and_epochs_choose_other_blocks() {
    let first_blocks = |keys| {
        order(100_000, keys, [100, 8, 1]).take(800).map(|row| row / 100).collect::<HashSet<_>>()
    };
    for other in [[0, 1], [1, 0]] {
        assert!(first_blocks([0, 0]).intersection(&first_blocks(other)).count() < 3);
    }
}

#[test]
fn it_resumes_at_once_on_any_number_of_ranks() {
    let whole = order(usize::MAX, [5, 9], [4096, 32, 8]);
    let position = usize::MAX / 3;
    let next: Vec<_> = whole.clone().resume(position).take(6).collect();
    let mine = whole.resume(position).split(1, 3).unwrap();
    assert_eq!(mine.take(2).collect::<Vec<_>>(), [next[1], next[4]]);
}

#[test]
fn the_order_is_that_of_version_1() {
    type Case = (usize, [u64; 2], [usize; 3], usize, Vec<usize>);
    let pinned: serde_json::Value =
        serde_json::from_str(include_str!("fixtures/block_order_v1.json")).unwrap();
    let cases: Vec<Case> = serde_json::from_value(pinned["cases"].clone()).unwrap();
    assert!(pinned["version"] == 1 && !cases.is_empty());
    for (len, keys, sizes, position, rows) in cases {
        let found: Vec<_> = order(len, keys, sizes).resume(position).take(rows.len()).collect();
        assert_eq!(found, rows);
    }
}
