use super::*;
use crate::ErrorKind;

type Tile = Vec<Range<usize>>;

fn tiling(shape: &[usize], boxes: &[Tile]) -> Result<Tiling> {
    Tiling::boxes(DType::U8, shape, boxes, |tile| format!("tile {tile}"))
}

/// The row-major position in `shape` of each element of a box.
fn positions(shape: &[usize], tile: &Tile) -> Vec<usize> {
    let next_axis = |starts: Vec<usize>, (len, range): (&usize, &Range<usize>)| {
        starts.iter().flat_map(|start| range.clone().map(move |at| start * len + at)).collect()
    };
    shape.iter().zip(tile).fold(vec![0], next_axis)
}

/// Puts a random box on the first free element until none is left, which need not make a grid.
fn packed(random: &mut fastrand::Rng, shape: &[usize]) -> Vec<Tile> {
    let (mut boxes, mut taken) = (Vec::new(), vec![false; shape.iter().product()]);
    while let Some(mut free) = taken.iter().position(|taken| !taken) {
        let mut tile = vec![0..0; shape.len()];
        for (range, &len) in tile.iter_mut().zip(shape).rev() {
            (*range, free) = (free % len..random.usize(free % len + 1..=len), free / len);
        }
        let covered = positions(shape, &tile);
        if covered.iter().all(|&at| !taken[at]) {
            covered.iter().for_each(|&at| taken[at] = true);
            boxes.push(tile);
        }
    }
    boxes
}

#[test]
fn boxes_agree_with_a_count_of_each_element() {
    let random = &mut fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for _ in 0..2000 {
        let shape: Vec<_> = (0..random.usize(..5)).map(|_| random.usize(..7)).collect();
        let mut boxes = packed(random, &shape);
        random.shuffle(&mut boxes);
        boxes.truncate(boxes.len().saturating_sub(random.usize(..5) / 4));
        if random.usize(..3) == 0 {
            let any = |&len: &usize| {
                let start = random.usize(..=len);
                start..random.usize(start..=len)
            };
            boxes.insert(0, shape.iter().map(any).collect());
        }

        let mut owners = vec![Vec::new(); shape.iter().product()];
        for (tile, ranges) in boxes.iter().enumerate() {
            for (within, at) in positions(&shape, ranges).into_iter().enumerate() {
                owners[at].push((tile, within as u64));
            }
        }
        match tiling(&shape, &boxes) {
            Ok(tiling) => {
                let elements = |Run { tile, bytes }| bytes.map(move |at| vec![(tile, at)]);
                let found: Vec<_> = tiling.runs(0..tiling.len()).flat_map(elements).collect();
                assert_eq!(found, owners, "{shape:?} {boxes:?}");
            }
            Err(error) => {
                let is_hole = error.message().contains("hole");
                let is_fault = |all: &Vec<_>| if is_hole { all.is_empty() } else { all.len() > 1 };
                assert!(owners.iter().any(is_fault), "{shape:?} {boxes:?}: {error}");
                refused += 1;
            }
        }
    }
    assert!((200..1000).contains(&refused), "{refused}");
}

#[test]
fn a_fault_is_named() {
    for (last, message) in [
        (vec![3..4, 3..4], "its chunks leave a hole at [3..4, 2..3]"),
        (vec![2..4, 2..4], "tile 1 overlaps tile 2"),
        (vec![3..5, 2..4], "tile 2 lies outside the shape [4, 4]"),
    ] {
        let error = tiling(&[4, 4], &[vec![0..4, 0..2], vec![0..3, 2..4], last]).err().unwrap();
        assert_eq!((error.kind(), error.message()), (ErrorKind::Malformed, message));
    }
}

#[test]
fn a_large_grid_is_indexed_but_not_a_staircase_that_would_take_quadratic_time() {
    let grid: Vec<_> = (0..40_000).map(|at| (at / 200, at % 200)).collect();
    let grid: Vec<_> = grid.into_iter().map(|(y, x)| vec![y..y + 1, x..x + 1]).collect();
    assert_eq!(tiling(&[200, 200], &grid).unwrap().len(), 40_000);

    let stairs = |side: usize| {
        let column = |x: usize| [vec![0..x, x..x + 1], vec![x..side, x..x + 1]];
        tiling(&[side, side], &Vec::from_iter((0..side).flat_map(column)))
    };
    assert!(stairs(256).is_ok());
    assert_eq!(stairs(20_000).err().unwrap().kind(), ErrorKind::Unsupported);
}
