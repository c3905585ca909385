use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

const SHAPE: [usize; 3] = [9, 10, 40];

fn model() -> Tensor {
    Tensor::from_vec((0..3600u16).collect(), &SHAPE).unwrap()
}

fn part(tensor: &Tensor, ranges: &[Range<usize>]) -> Tensor {
    let cut = |part: Tensor, (axis, range)| part.slice(axis, range).unwrap();
    ranges.iter().cloned().enumerate().fold(tensor.clone(), cut)
}

/// Cuts a box in two again and again, each time along any axis.
fn cut(random: &mut fastrand::Rng, whole: Vec<Range<usize>>, depth: u32) -> Vec<Vec<Range<usize>>> {
    if depth == 0 {
        return vec![whole];
    }
    let (axis, mut left, mut right) = (random.usize(..3), whole.clone(), whole);
    let at = random.usize(left[axis].start..=left[axis].end);
    (left[axis].end, right[axis].start) = (at, at);
    [cut(random, right, depth - 1), cut(random, left, depth - 1)].concat()
}

/// Computes a tensor's own elements, and counts them.
struct Counting(Tensor, Arc<AtomicUsize>);

impl Compute for Counting {
    fn compute(&self, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        self.1.fetch_add(elements.len(), Relaxed);
        self.0.slice(0, elements)?.read_bytes_into(DType::U16, out)
    }
}

fn computed(of: &Tensor, count: Arc<AtomicUsize>) -> Tensor {
    let flat = of.to_dtype(DType::U16).unwrap().reshape(&[of.len()]).unwrap();
    Tensor::computed(DType::U16, of.shape(), 7, Counting(flat, count)).unwrap()
}

/// The model as boxes that are in memory, strided or computed, each by turns if `mixed`.
fn tiled(boxes: &[Vec<Range<usize>>], mixed: bool) -> Tensor {
    let tile = |(number, ranges): (usize, &Vec<_>)| match (part(&model(), ranges), number % 3) {
        (strided, 1) if mixed => strided,
        (strided, 2) if mixed => computed(&strided, Arc::default()),
        (strided, _) => strided.to_dtype(DType::U16).unwrap(),
    };
    let tiles: Vec<Tensor> = boxes.iter().enumerate().map(tile).collect();
    let tiling = Tiling::boxes(DType::U16, &SHAPE, boxes, |tile| tile.to_string()).unwrap();
    Tensor::tiled(DType::U16, &SHAPE, tiling, tiles).unwrap()
}

fn assert_reads_like_the_model(tensor: &Tensor, random: &mut fastrand::Rng) {
    for _ in 0..30 {
        let mut pair = [tensor.clone(), model()];
        for _ in 0..random.usize(..4) {
            let (axis, other) = (random.usize(..3), random.usize(..3));
            let end = random.usize(..=pair[1].shape()[axis]);
            let (start, step) = (random.usize(..=end / 2), [1, 1, 1, -1, 2][random.usize(..5)]);
            let other = if random.bool() { axis } else { other };
            pair = pair.map(|t| {
                t.slice_step(axis, start..end, step).unwrap().transpose(axis, other).unwrap()
            });
        }
        let rows = pair[1].shape()[0];
        let rows: Vec<usize> = (0..rows.min(1) * 20).map(|_| random.usize(..rows)).collect();
        let [found, wanted] = pair.map(|tensor| {
            let mut streamed = Vec::new();
            tensor.write_to(DType::U16, &mut streamed).and_then(|()| tensor.prefetch()).unwrap();
            let gathered = tensor.gather(&rows).unwrap().to_vec::<u16>().unwrap();
            (
                tensor.to_vec::<f32>().unwrap(),
                tensor.view::<u16>().unwrap().to_vec(),
                streamed,
                gathered,
            )
        });
        assert_eq!(found, wanted);
    }
    // These elements straddle the tiles.
    let [found, wanted] = [tensor.clone(), model()].map(|tensor| {
        let bytes = tensor.reshape(&[3600]).unwrap().reinterpret(DType::U8).unwrap();
        let bytes = bytes.with_byte_order(ByteOrder::Little).slice(0, 1..7197).unwrap();
        bytes.reinterpret(DType::U32).unwrap().to_vec::<u64>().unwrap()
    });
    assert!(found == wanted || cfg!(target_endian = "big"));
}

#[test]
fn tiled_and_computed_tensors_read_like_plain_ones() {
    let random = &mut fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let boxes = cut(random, SHAPE.map(|len| 0..len).into(), round % 6);
        assert_reads_like_the_model(&tiled(&boxes, round >= 20), random);
    }
    let tiles: Vec<_> = [0..2, 2..2, 2..9].map(|rows| model().slice(0, rows).unwrap()).into();
    let by_rows = Tensor::tiled(DType::U16, &SHAPE, Tiling::rows(800, [2, 0, 7]), tiles).unwrap();
    assert_reads_like_the_model(&by_rows, random);
    assert_reads_like_the_model(&computed(&model(), Arc::default()), random);
}

#[test]
fn long_runs_and_many_tiles_are_shared_among_tasks() {
    let whole = Tensor::from_vec((0..700_000u32).collect(), &[700_000]).unwrap();
    let ends: Vec<usize> = (0..=600).map(|tile| tile * 3).chain([700_000]).collect();
    let tiles: Vec<_> = ends.windows(2).map(|e| whole.slice(0, e[0]..e[1]).unwrap()).collect();
    let tiling = Tiling::rows(4, tiles.iter().map(Tensor::len));
    let tiled = Tensor::tiled(DType::U32, &[700_000], tiling, tiles).unwrap();
    let ranges = [5..5, 1000..690_000, 0..2000, 7..7, 699_999..700_000];
    let found = tiled.gather_ranges(&ranges).unwrap().to_vec::<u32>().unwrap();
    assert!(found.into_iter().eq(ranges.into_iter().flatten().map(|at| at as u32)));
    assert!(tiled.to_vec::<u64>().unwrap().into_iter().eq(0..700_000));
}

#[test]
#[cfg(target_endian = "little")]
fn a_slice_within_one_tile_is_viewed_in_place() {
    let boxes = cut(&mut fastrand::Rng::with_seed(2), SHAPE.map(|len| 0..len).into(), 4);
    let tensor = tiled(&boxes, false);
    assert_eq!(tensor.copy_reason(), Some(CopyReason::Unmapped));
    for ranges in &boxes {
        let view = part(&tensor, ranges).view_strict::<u16>().unwrap();
        assert_eq!(view[..], part(&model(), ranges).to_vec::<u16>().unwrap());
    }
}

#[test]
fn only_the_groups_that_are_read_are_computed() {
    let count = Arc::new(AtomicUsize::new(0));
    let row = computed(&model(), count.clone()).select(0, 1).unwrap().select(0, 0).unwrap();
    assert!(row.to_vec::<u16>().unwrap().into_iter().eq(400..440));
    assert_eq!(count.load(Relaxed), 441 - 399);
}

#[test]
fn a_store_lists_any_tensors() {
    use crate::store::{Fallback, StoreBuilder};

    let boxes = cut(&mut fastrand::Rng::with_seed(3), SHAPE.map(|len| 0..len).into(), 3);
    let flipped = |tensor: Tensor| tensor.slice_step(1, 2.., -1).unwrap();
    let tensors = [model(), tiled(&boxes, true), computed(&model(), Arc::default())].map(flipped);
    let mut builder =
        StoreBuilder::new(crate::Format::Dataset, &Default::default(), Fallback::Requested);
    for (name, tensor) in ["plain", "tiled", "computed"].into_iter().zip(&tensors) {
        builder.push(name, tensor, None).unwrap();
    }
    let store = builder.finish(None, []);
    assert_eq!((store.len(), store.fallback()), (3, Some(Fallback::Joined)));
    for (_, copy) in store.load(None).unwrap() {
        assert_eq!(copy.to_vec::<u16>().unwrap(), tensors[0].to_vec::<u16>().unwrap());
    }
}
