//! Seeded trees.

use fastrand::Rng;
use tensorfile::tree::{Int, Key, Tree};
use tensorfile::{ByteOrder, DType, Tensor};

pub struct Trees<'d> {
    pub dtypes: &'d [DType],
    pub tuples: bool,
}

impl Trees<'_> {
    pub fn make(&self, seed: u64) -> Tree<'static> {
        self.node(&mut Rng::with_seed(seed), 4)
    }

    fn node(&self, rng: &mut Rng, levels: usize) -> Tree<'static> {
        let len = if rng.u8(..10) == 0 { 18 } else { rng.usize(..4) };
        let kinds = match levels {
            0 => 0..8,
            4 => 7..12,
            _ => 0..12,
        };
        match rng.u8(kinds) {
            0 => Tree::None,
            1 => rng.bool().into(),
            2 => int(rng).into(),
            3 => float(rng).into(),
            4 => text(rng).into(),
            5 => bytes(rng, len).into(),
            6 | 7 => self.tensor(rng).into(),
            8 if self.tuples => Tree::tuple((0..len).map(|_| self.node(rng, levels - 1))),
            8 | 9 => Tree::list((0..len).map(|_| self.node(rng, levels - 1))),
            _ => (0..len).map(|_| (key(rng), self.node(rng, levels - 1))).collect(),
        }
    }

    fn tensor(&self, rng: &mut Rng) -> Tensor {
        let dtype = *rng.choice(self.dtypes).unwrap();
        let mut shape: Vec<usize> = (0..rng.usize(..4)).map(|_| rng.usize(..4)).collect();
        shape.extend(dtype.size().is_none().then_some(dtype.block_elements()));
        let len: usize = shape.iter().product();
        // A block more than is needed, since a buffer may not be empty.
        let stored = bytes(rng, dtype.byte_len(len).unwrap() as usize + dtype.block_bytes());
        let flat = Tensor::from_owner(stored, dtype, 0, None).unwrap();
        let tensor = flat.slice(0, ..len).unwrap().reshape(&shape).unwrap();
        match rng.u8(..6) {
            0 if dtype.size().is_some() => tensor.with_byte_order(ByteOrder::Big),
            1 if dtype.size().is_some() && shape.len() > 1 => tensor.transpose(0, 1).unwrap(),
            _ => tensor,
        }
    }
}

fn key(rng: &mut Rng) -> Key {
    match rng.u8(..12) {
        0 => Key::None,
        1 => rng.bool().into(),
        2 => float(rng).into(),
        3 => bytes(rng, 3).into(),
        4 => (rng.i64(..) >> rng.u8(..64)).into(),
        5 => (rng.u64(..) >> rng.u8(..64)).into(),
        _ => text(rng).into(),
    }
}

fn int(rng: &mut Rng) -> Int {
    let shift = rng.u8(..128);
    if rng.bool() { (rng.i128(..) >> shift).into() } else { (rng.u128(..) >> shift).into() }
}

fn float(rng: &mut Rng) -> f64 {
    let any = f64::from_bits(rng.u64(..));
    let nan = f64::from_bits(any.to_bits() | 0x7ff << 52);
    let edges = [0.0, -0.0, 3.0, 1e22, 5e-324, f64::MAX, f64::INFINITY, f64::NEG_INFINITY, nan];
    if rng.bool() { any } else { rng.choice(edges).unwrap() }
}

fn text(rng: &mut Rng) -> String {
    let letters = ['a', 'b', '0', '.', '"', '\\', '\n', '\0', 'é', '🦀'];
    (0..rng.choice([0, 1, 2, 5, 9, 40]).unwrap()).map(|_| rng.choice(letters).unwrap()).collect()
}

fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| rng.u8(..)).collect()
}
