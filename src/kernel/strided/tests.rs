use fastrand::Rng;

use super::*;
use crate::dtype::{ByteOrder, DType};
use crate::error::ErrorKind;

/// Random bytes, and axes over them as slicing, flipping, permuting and broadcasting leave them.
struct Case {
    src: Vec<u8>,
    offset: usize,
    block_bytes: usize,
    axes: Vec<Axis>,
}

impl Case {
    /// Row-major, at an odd address.
    fn dense(rng: &mut Rng, block_bytes: usize, shape: &[usize]) -> Self {
        let (mut axes, mut bytes) = (Vec::new(), block_bytes);
        for &len in shape.iter().rev() {
            axes.insert(0, Axis { len, stride: bytes as isize });
            bytes *= len;
        }
        let mut src = vec![0; 3 + bytes];
        rng.fill(&mut src);
        Self { src, offset: 3, block_bytes, axes }
    }

    fn random(rng: &mut Rng, block_bytes: usize) -> Self {
        let rank = rng.usize(0..5);
        let shape: Vec<usize> =
            (0..rank).map(|_| rng.usize(1..[0, 3000, 70, 16, 8][rank])).collect();
        let mut case = Self::dense(rng, block_bytes, &shape);
        for axis in 0..rank {
            let Axis { len, stride } = case.axes[axis];
            match rng.u8(0..10) {
                0 => case.axes[axis].stride = 0,
                1 => case.axes[axis] = Axis { len: len.div_ceil(3), stride: stride * 3 },
                2 => case.axes[axis].len = rng.usize(0..=len),
                3 | 4 => case.flip(axis),
                _ => {}
            }
        }
        if rng.bool() {
            rng.shuffle(&mut case.axes);
        }
        case
    }

    fn flip(&mut self, axis: usize) {
        let Axis { len, stride } = &mut self.axes[axis];
        self.offset += (*len - 1) * *stride as usize;
        *stride = -*stride;
    }

    fn permute(mut self, order: &[usize]) -> Self {
        self.axes = order.iter().map(|&axis| self.axes[axis]).collect();
        self
    }

    fn grid(&self) -> Grid {
        Grid::new(self.offset as u64, self.block_bytes, self.axes.iter().copied())
    }

    fn starts(&self) -> Vec<usize> {
        self.axes.iter().fold(vec![self.offset], |starts, &Axis { len, stride }| {
            let steps =
                |start| (0..len as isize).map(move |i| (start as isize + i * stride) as usize);
            starts.into_iter().flat_map(steps).collect()
        })
    }

    fn packed(&self) -> Vec<u8> {
        let mut packed = Vec::new();
        for start in self.starts() {
            packed.extend_from_slice(&self.src[start..start + self.block_bytes]);
        }
        packed
    }

    /// What converting the blocks gives once a naive loop has packed them.
    fn expected(&self, conversion: Conversion) -> Vec<u8> {
        let packed = self.packed();
        let mut out = vec![0; packed.len() / self.block_bytes * conversion.output_block_bytes()];
        Converter::new(&conversion, Stores::Cached).convert(&packed, &mut out).unwrap();
        out
    }

    fn check_read(&self, conversion: Conversion) {
        let expected = self.expected(conversion);
        for (stores, skew) in [(Stores::Cached, 1), (Stores::Streaming, 16)] {
            let mut room = vec![0xaa; expected.len() + 128];
            let start = room.as_ptr().align_offset(64) + skew;
            let out = &mut room[start..start + expected.len()];
            read_with(&self.src, &self.grid(), &conversion, stores, out).unwrap();
            assert!(*out == expected, "{:?} {stores:?} {conversion:?}", self.axes);
        }
    }

    fn check_scatter(&self) {
        // Blocks that share a place get the same bytes, so the order of writes does not matter.
        let mut expected = vec![0; self.src.len()];
        for start in self.starts() {
            let block = start..start + self.block_bytes;
            expected[block.clone()].copy_from_slice(&self.src[block]);
        }
        let mut dst = vec![0; self.src.len()];
        scatter(&self.packed(), &self.grid(), &mut dst);
        assert!(dst == expected, "{:?} in blocks of {}", self.axes, self.block_bytes);
    }

    fn check_gather(&self, rng: &mut Rng, count: usize, conversion: Conversion) {
        let Some((first, rest)) = self.axes.split_first().filter(|(first, _)| first.len > 0) else {
            return;
        };
        let rows: Vec<usize> = (0..count).map(|_| rng.usize(0..first.len)).collect();
        let all = self.expected(conversion);
        let row_bytes = all.len() / first.len;
        let picked: Vec<&[u8]> =
            rows.iter().map(|row| &all[row * row_bytes..][..row_bytes]).collect();
        let row = Grid::new(self.offset as u64, self.block_bytes, rest.iter().copied());
        let mut out = vec![0xaa; count * row_bytes];
        gather(&self.src, &row, first.stride, &rows, conversion, &mut out).unwrap();
        assert!(out == picked.concat(), "{:?} {conversion:?}", self.axes);
    }
}

fn conversion(from: DType, order: ByteOrder, to: DType) -> Conversion {
    Conversion::new(from, order, to, ByteOrder::Little).unwrap()
}

/// Every size of block that has a loop of its own, and some that have none.
fn conversions() -> [Conversion; 10] {
    use ByteOrder::*;
    use DType::*;
    [
        conversion(U8, Little, U8),
        conversion(F4, Little, F16),
        conversion(BF16, Little, F32),
        conversion(F32, Little, F32),
        conversion(I32, Big, BF16),
        conversion(F64, Big, F64),
        conversion(C128, Little, Bool),
        conversion(Opaque(3), Big, Opaque(3)),
        conversion(Q4_0, Big, Q4_0),
        conversion(Opaque(70), Little, Opaque(70)),
    ]
}

#[test]
fn random_grids_match_a_naive_loop() {
    let rng = &mut Rng::with_seed(1);
    for conversion in conversions().into_iter().cycle().take(500) {
        let case = Case::random(rng, conversion.input_block_bytes());
        case.check_read(conversion);
        case.check_scatter();
        let count = rng.usize(0..40);
        case.check_gather(rng, count, conversion);
    }
}

#[test]
fn tiles_match_a_naive_loop() {
    let rng = &mut Rng::with_seed(2);
    for conversion in &conversions()[..7] {
        let block_bytes = conversion.input_block_bytes();
        let wide = 300 / block_bytes + 1;
        let mut cases = [
            Case::dense(rng, block_bytes, &[wide, 147]).permute(&[1, 0]),
            Case::dense(rng, block_bytes, &[2, wide, 131]).permute(&[0, 2, 1]),
            Case::dense(rng, block_bytes, &[3, wide / 2, 90]).permute(&[2, 1, 0]),
            Case::dense(rng, block_bytes, &[40 * wide, 3]).permute(&[1, 0]),
            Case::dense(rng, block_bytes, &[17, 2100]).permute(&[1, 0]),
            Case::dense(rng, block_bytes, &[wide, 130]).permute(&[1, 0]),
        ];
        cases[2].flip(2);
        cases[5].flip(0);
        for case in cases {
            assert!(Transposition::of(&case.grid()).is_some(), "{:?}", case.axes);
            case.check_read(*conversion);
            case.check_scatter();
        }
    }
}

#[test]
fn jobs_of_many_tasks_match_a_naive_loop() {
    let rng = &mut Rng::with_seed(3);
    let swap = conversion(DType::F64, ByteOrder::Big, DType::F64);
    let mut case = Case::dense(rng, 8, &[2, 500, 140]);
    case.check_read(swap);
    case.check_gather(rng, 3, swap);
    case.flip(1);
    case.check_read(swap);
    case = case.permute(&[0, 2, 1]);
    case.check_read(swap);
    case.check_scatter();
    case.check_gather(rng, 3, swap);
    Case::dense(rng, 512, &[100]).check_gather(rng, 5000, Conversion::identity(512));
    Case::dense(rng, 144, &[9, 30]).check_read(conversion(DType::Q4K, ByteOrder::Big, DType::C128));
}

#[test]
fn the_first_misfit_is_reported_whichever_thread_meets_it() {
    let mut values = vec![0i64; 1 << 18];
    (values[100_000], values[100_001], values[250_000]) = (300, 301, 302);
    let narrow =
        Conversion::new(DType::I64, ByteOrder::NATIVE, DType::U8, ByteOrder::NATIVE).unwrap();
    let (grid, mut out) = (Grid::contiguous(0, 8, values.len()), vec![0; values.len()]);
    let error = read(bytemuck::cast_slice(&values), &grid, narrow, &mut out).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidValue);
    assert_eq!(error.message(), "the i64 value 300 does not fit u8, which holds 0 to 255");
}

#[test]
fn blocks_of_no_bytes_are_nothing_to_do() {
    let (grid, nothing) = (Grid::contiguous(0, 0, 5), Conversion::identity(0));
    read(&[], &grid, nothing, &mut []).unwrap();
    gather(&[], &grid, 0, &[1, 2], nothing, &mut []).unwrap();
    scatter(&[], &grid, &mut []);
}

#[test]
fn a_line_that_leaves_its_slice_is_noticed() {
    let lies_within = |start, stride, len| Line { start, stride }.lies_within(&[0; 20], len, 4);
    assert!(lies_within(0, 8, 3) && lies_within(16, -8, 3) && lies_within(16, 0, 99));
    assert!(!lies_within(1, 8, 3) && !lies_within(15, -8, 3) && !lies_within(17, -8, 2));
    assert!(!lies_within(0, isize::MIN, 3) && !lies_within(usize::MAX, 0, 1));
}
