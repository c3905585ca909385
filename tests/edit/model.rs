//! Random transactions, held against plain vectors.

use std::collections::BTreeMap;

use fastrand::Rng;
use tensorfile::{DType, Edit, Format, SaveOptions, Store, Tensor};

use crate::{BOTH_WAYS, Opening, scratch, stock_names, verified};

/// Rows of small whole numbers, which every dtype used here holds exactly.
#[derive(Clone, Debug, PartialEq)]
struct Matrix {
    dtype: DType,
    columns: usize,
    rows: Vec<Vec<f32>>,
}

type Model = BTreeMap<String, Matrix>;

impl Matrix {
    fn random(random: &mut Rng, rows: usize, columns: usize) -> Self {
        let dtype = [DType::F32, DType::BF16, DType::I8, DType::F64][random.usize(..4)];
        let rows = (0..rows).map(|_| (0..columns).map(|_| random.u8(..50).into()).collect());
        Self { rows: rows.collect(), dtype, columns }
    }

    fn any(random: &mut Rng, least_rows: usize) -> Self {
        // Long rows put more than a page between the runs of a narrow slice.
        let (rows, columns) = (random.usize(least_rows..5), [0, 1, 3, 700][random.usize(..4)]);
        Self::random(random, rows, columns)
    }

    /// Column-major half of the time.
    fn tensor(&self, random: &mut Rng) -> Tensor {
        let tensor =
            Tensor::from_vec(self.rows.concat(), &[self.rows.len(), self.columns]).unwrap();
        match random.bool() {
            true => tensor.to_dtype(self.dtype).unwrap(),
            false => tensor
                .transpose(0, 1)
                .unwrap()
                .to_dtype(self.dtype)
                .unwrap()
                .transpose(0, 1)
                .unwrap(),
        }
    }
}

fn change(edit: &mut Edit<'_>, model: &mut Model, random: &mut Rng, least_rows: usize) {
    let fresh = format!("t{}", random.u32(..));
    let name = random.choice(model.keys()).unwrap().clone();
    let (count, matrix) = (model.len(), model.get_mut(&name).unwrap());
    match random.usize(..7) {
        0 | 1 => {
            let (name, matrix) =
                (if random.bool() { fresh } else { name }, Matrix::any(random, least_rows));
            edit.set(&name, matrix.tensor(random));
            model.insert(name, matrix);
        }
        2 if count > 1 => {
            edit.remove(&name).unwrap();
            model.remove(&name);
        }
        2 | 3 => {
            edit.rename(&name, &fresh).unwrap();
            let matrix = model.remove(&name).unwrap();
            model.insert(fresh, matrix);
        }
        4 => {
            let (top, left) = (random.usize(..=matrix.rows.len()), random.usize(..=matrix.columns));
            let (height, width) =
                (random.usize(..=matrix.rows.len() - top), random.usize(..=matrix.columns - left));
            let patch = Matrix::random(random, height, width);
            edit.overwrite(&name, &[top, left], patch.tensor(random)).unwrap();
            for (row, values) in matrix.rows[top..].iter_mut().zip(&patch.rows) {
                row[left..left + width].copy_from_slice(values);
            }
        }
        5 => {
            let added = random.usize(..3);
            let more = Matrix::random(random, added, matrix.columns);
            edit.append(&name, more.tensor(random)).unwrap();
            matrix.rows.extend(more.rows);
        }
        _ => {
            let columns = matrix.columns;
            let shift = |row: usize, value: &mut f32| *value = (*value + row as f32 + 1.0) % 50.0;
            let function = move |first: usize, values: &mut [f32]| {
                values
                    .iter_mut()
                    .enumerate()
                    .for_each(|(i, value)| shift(first + i / columns, value));
                Ok(())
            };
            edit.map(&name, function).unwrap();
            for (number, row) in matrix.rows.iter_mut().enumerate() {
                row.iter_mut().for_each(|value| shift(number, value));
            }
        }
    }
}

fn read(store: &Store) -> Model {
    let matrix = |tensor: &Tensor| Matrix {
        dtype: tensor.dtype(),
        columns: tensor.shape()[1],
        rows: (0..tensor.shape()[0])
            .map(|row| tensor.select(0, row).unwrap().to_vec().unwrap())
            .collect(),
    };
    store
        .tensors()
        .unwrap()
        .iter()
        .map(|(name, tensor)| (name.to_string(), matrix(tensor)))
        .collect()
}

fn run(file_name: &str, options: &SaveOptions, open: Opening) {
    // GGUF cannot hold a matrix with no rows.
    let least_rows = usize::from(file_name.ends_with(".gguf"));
    for seed in 0..40 {
        let (_folder, path) = scratch(file_name);
        let random = &mut Rng::with_seed(seed);
        let mut model: Model =
            (0..4).map(|i| (format!("w{i}"), Matrix::any(random, least_rows))).collect();
        let mut tensors: Vec<_> =
            model.iter().map(|(name, m)| (name.clone(), m.tensor(random))).collect();
        tensors.push(("tied".into(), tensors[1].1.clone()));
        model.insert("tied".into(), model["w1"].clone());
        options.save(&path, tensors).unwrap();

        for _ in 0..3 {
            let mut edit = open(&path).unwrap();
            (0..random.usize(1..6)).for_each(|_| change(&mut edit, &mut model, random, least_rows));
            edit.commit().unwrap();
            let store = verified(&path);
            assert_eq!(read(&store), model, "seed {seed}");
            if store.format() == Format::Safetensors {
                let has_bytes =
                    store.tensors().unwrap().iter().any(|(_, tensor)| tensor.byte_len() > 0);
                assert!(
                    !has_bytes || Edit::open(&path).unwrap().add_checksums().unwrap() == 0,
                    "seed {seed}"
                );
                assert!(
                    path.extension().unwrap() == "json"
                        || stock_names(&path).iter().all(|name| model.contains_key(name))
                );
            }
        }
    }
}

#[test]
fn safetensors_by_replacement() {
    run("model.safetensors", &SaveOptions::new(), BOTH_WAYS[0]);
}

#[test]
fn safetensors_in_place() {
    run("model.safetensors", &SaveOptions::new(), BOTH_WAYS[1]);
}

#[test]
fn safetensors_in_shards() {
    run("model.safetensors.index.json", &SaveOptions::new().max_shard_size(3000), BOTH_WAYS[0]);
}

#[test]
fn gguf() {
    run("model.gguf", &SaveOptions::new(), BOTH_WAYS[0]);
}

#[test]
fn npz() {
    run("arrays.npz", &SaveOptions::new(), BOTH_WAYS[0]);
}
