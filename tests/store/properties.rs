//! Random chains of layout changes, read and written in every way, against the naive model.

use std::fs;
use std::io::{BufRead, Read, Seek, SeekFrom};

use fastrand::Rng;
use tensorfile::{
    ByteOrder, DType, Element, ErrorKind, Headerless, OpenOptions, Tensor, TensorMut, TensorRef,
};

use crate::model::{Change, Model, apply};
use crate::support::*;

const CASES: u64 = 400;

const ORDINARY: [DType; 6] =
    [DType::U8, DType::U16, DType::U32, DType::U64, DType::C64, DType::Opaque(3)];
const IN_BLOCKS: [DType; 3] = [DType::F4, DType::F6E2M3, DType::Q4_0];

/// A headerless file, and some changes to the tensor in it.
#[derive(Debug)]
struct Case {
    dtype: DType,
    order: ByteOrder,
    shape: Vec<usize>,
    offset: usize,
    file: Vec<u8>,
    /// Each with the error that it must give, after which it is left out.
    changes: Vec<(Change, Option<ErrorKind>)>,
    model: Model,
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let dtype = rng.choice([&ORDINARY[..], &IN_BLOCKS].concat()).unwrap();
        let block = dtype.block_elements();
        let swapped =
            [DType::U16, DType::U32, DType::U64, DType::C64].contains(&dtype) && rng.bool();
        let order = if swapped { ByteOrder::Big } else { ByteOrder::Little };
        let mut shape: Vec<_> = (0..rng.usize(..4)).map(|_| rng.usize(1..5)).collect();
        shape.push(block * rng.usize(1..4));
        let (mut model, offset) = (Model::new(&shape, block), rng.usize(..3) * rng.usize(..9));
        let file = random_bytes(rng, offset + model.blocks().count() * dtype.block_bytes());
        let mut changes = Vec::new();
        for _ in 0..rng.usize(..5) {
            let change = model.random_change(rng);
            let refusal = model.changed(&change).map(|changed| model = changed).err();
            changes.push((change, refusal));
        }
        Self { dtype, order, shape, offset, file, changes, model }
    }

    fn options(&self) -> OpenOptions {
        let file = Headerless::new(self.dtype).shape(&self.shape).byte_order(self.order);
        OpenOptions::new().headerless(file.offset(self.offset as u64))
    }

    fn accepted_changes(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(|(_, refusal)| refusal.is_none()).map(|(change, _)| change)
    }

    fn changed(&self, mut tensor: Tensor) -> Tensor {
        for (change, refusal) in &self.changes {
            let outcome = apply!(tensor, change).map(|changed| tensor = changed);
            assert_eq!(outcome.err().map(|error| error.kind()), *refusal, "{change:?}");
        }
        tensor
    }

    fn stored_bytes(&self, model: &Model) -> Vec<u8> {
        let size = self.dtype.block_bytes();
        model.blocks().flat_map(|n| &self.file[self.offset + n * size..][..size]).copied().collect()
    }

    /// Turns stored bytes into those of `order`, or back.
    fn reordered(&self, mut bytes: Vec<u8>, order: ByteOrder) -> Vec<u8> {
        let word = if self.dtype == DType::C64 { 4 } else { self.dtype.block_bytes() };
        if self.order != order {
            bytes.chunks_mut(word).for_each(<[u8]>::reverse);
        }
        bytes
    }

    fn little_endian(&self, model: &Model) -> Vec<u8> {
        self.reordered(self.stored_bytes(model), ByteOrder::Little)
    }

    /// The file after little-endian `bytes` are written to the elements of `model`.
    fn file_with(&self, model: &Model, bytes: &[u8]) -> Vec<u8> {
        let (mut file, size) = (self.file.clone(), self.dtype.block_bytes());
        let bytes = self.reordered(bytes.to_vec(), ByteOrder::Little);
        for (number, block) in model.blocks().zip(bytes.chunks(size)) {
            file[self.offset + number * size..][..size].copy_from_slice(block);
        }
        file
    }

    /// Random little-endian bytes for the elements of the model, and a tensor of them.
    fn new_values(&self, rng: &mut Rng) -> Outcome<(Vec<u8>, Tensor)> {
        let size = self.dtype.block_bytes();
        let len = self.model.blocks().count() * size;
        // A buffer may not be empty, so it has a block to spare.
        let bytes = random_bytes(rng, len + size);
        let values = Tensor::from_owner(bytes.clone(), self.dtype, 0, None)?;
        let values = values.slice(0, ..self.model.places.len())?.reshape(&self.model.shape)?;
        Ok((bytes[..len].to_vec(), values.with_byte_order(ByteOrder::Little)))
    }
}

fn for_each_case(check: impl Fn(&Case, &std::path::Path, &mut Rng) -> Outcome) {
    let folder = Folder::new();
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let case = Case::random(rng);
        let path = folder.write(&seed.to_string(), &case.file);
        let run = std::panic::AssertUnwindSafe(|| check(&case, &path, rng).unwrap());
        if std::panic::catch_unwind(run).is_err() {
            let Case { dtype, order, shape, offset, changes, .. } = case;
            panic!("seed {seed}: {order:?} {dtype} {shape:?} at {offset}, then {changes:?}");
        }
    }
}

/// The other tests would pass just as well if every case were empty or unchanged.
#[test]
fn the_cases_are_varied() {
    let cases: Vec<_> = (0..CASES).map(|seed| Case::random(&mut Rng::with_seed(seed))).collect();
    let count = |is: &dyn Fn(&Case) -> bool| cases.iter().filter(|case| is(case)).count();
    let refused = |kind| count(&|case| case.changes.iter().any(|(_, found)| *found == Some(kind)));
    let shuffled = |case: &Case| !case.model.places.is_sorted();
    let counts = [
        refused(ErrorKind::WouldCopy),
        refused(ErrorKind::ShapeMismatch),
        count(&|case| case.model.places.is_empty()),
        count(&|case| case.model.shape.is_empty()),
        count(&|case| shuffled(case) && case.order == ByteOrder::Big),
        count(&|case| shuffled(case) && IN_BLOCKS.contains(&case.dtype)),
    ];
    assert!(counts.iter().all(|&count| count >= 3), "{counts:?}");
}

#[test]
fn reads_agree_with_the_model() {
    for_each_case(|case, path, rng| {
        let [mapped, unmapped] =
            Backing::BOTH.map(|backing| backing.open_with(case.options(), path)?.tensor("data"));
        let (mapped, unmapped) = (mapped?, unmapped?);
        for tensor in [mapped.to_raw()?.as_tensor().clone(), mapped, unmapped] {
            let tensor = case.changed(tensor);
            check_whole_reads(case, &tensor)?;
            check_conversion(case, &tensor)?;
            check_gather(case, &tensor, rng)?;
            check_cursor(case, &tensor, rng)?;
            check_reinterpretation(case, &tensor)?;
        }
        Ok(())
    });
}

fn check_whole_reads(case: &Case, tensor: &Tensor) -> Outcome {
    let (model, expected) = (&case.model, case.little_endian(&case.model));
    assert_eq!((tensor.shape(), tensor.byte_len()), (&model.shape[..], expected.len()));
    assert_eq!(tensor.is_contiguous(), model.places.is_sorted_by(|a, b| a + 1 == *b));
    assert_eq!(tensor.view_bytes()?[..], expected);
    assert_eq!(tensor.to_dtype(case.dtype)?.view_bytes()?[..], expected);
    let mut written = Vec::new();
    tensor.write_to(case.dtype, &mut written)?;
    assert_eq!(written, expected);
    Ok(())
}

fn check_conversion(case: &Case, tensor: &Tensor) -> Outcome {
    if case.dtype == DType::U32 {
        let bytes = case.little_endian(&case.model);
        let values: Vec<_> = bytes.as_chunks().0.iter().map(|&b| u32::from_le_bytes(b)).collect();
        let view = tensor.view::<u32>()?;
        assert_eq!((&view[..], view.copy_reason()), (&values[..], tensor.copy_reason()));
        assert!(tensor.to_vec::<f64>()?.into_iter().eq(values.into_iter().map(f64::from)));
    }
    Ok(())
}

fn check_gather(case: &Case, tensor: &Tensor, rng: &mut Rng) -> Outcome {
    let Some(&len @ 1..) = tensor.shape().first() else { return Ok(()) };
    let rows: Vec<_> = (0..rng.usize(..20)).map(|_| rng.usize(..len)).collect();
    if (0..len).all(|row| case.model.pick(0, &[row]).has_whole_blocks()) {
        let (gathered, expected) = (tensor.gather(&rows)?, case.model.pick(0, &rows));
        assert_eq!(gathered.shape(), expected.shape);
        assert_eq!(gathered.view_bytes()?[..], case.little_endian(&expected));
    } else {
        fails(tensor.gather(&rows), ErrorKind::ShapeMismatch, &["block"]);
    }
    Ok(())
}

fn check_cursor(case: &Case, tensor: &Tensor, rng: &mut Rng) -> Outcome {
    let expected = case.little_endian(&case.model);
    let (mut ours, mut theirs) = (tensor.cursor(), std::io::Cursor::new(&expected));
    let len = expected.len() as i64;
    for _ in 0..6 {
        let distance = rng.i64(-len - 2..len + 2);
        let start = SeekFrom::Start(distance.unsigned_abs());
        let to = [start, SeekFrom::Current(distance), SeekFrom::End(distance)][rng.usize(..3)];
        assert_eq!(ours.seek(to).ok(), theirs.seek(to).ok());
        assert!(theirs.fill_buf()?.starts_with(ours.fill_buf()?));
        let (most, mut found, mut wanted) = (rng.u64(..=len as u64), Vec::new(), Vec::new());
        ours.by_ref().take(most).read_to_end(&mut found)?;
        theirs.by_ref().take(most).read_to_end(&mut wanted)?;
        assert_eq!(found, wanted);
    }
    Ok(())
}

fn check_reinterpretation(case: &Case, tensor: &Tensor) -> Outcome {
    let (model, Some(&row)) = (&case.model, case.model.shape.last()) else { return Ok(()) };
    let rows_are_runs = model.places.chunks(row.max(1)).all(|r| r.is_sorted_by(|a, b| a + 1 == *b));
    let possible = rows_are_runs && row.is_multiple_of(case.dtype.block_elements());
    match tensor.reinterpret(DType::U8) {
        Ok(bytes) => {
            assert!(possible || case.dtype == DType::U8);
            assert_eq!(bytes.to_vec::<u8>()?, case.stored_bytes(model));
            let back = bytes.reinterpret(case.dtype)?.with_byte_order(case.order);
            assert_eq!(back.shape(), model.shape);
            assert_eq!(back.view_bytes()?[..], case.little_endian(model));
        }
        Err(error) => assert!(!possible, "{error}"),
    }
    Ok(())
}

/// Has `write` store new values through each backing, and compares the whole file afterwards.
fn check_writes(write: impl Fn(TensorMut<'_>, &Tensor) -> tensorfile::Result<()>) {
    for_each_case(|case, path, rng| {
        for backing in Backing::BOTH {
            let (bytes, values) = case.new_values(rng)?;
            let mut store = backing.open_mut_with(case.options(), path)?;
            let mut changes = case.accepted_changes();
            write(changes.try_fold(store.tensor_mut("data")?, |t, c| apply!(t, c))?, &values)?;
            drop(store);
            assert_eq!(fs::read(path)?, case.file_with(&case.model, &bytes));
        }
        Ok(())
    });
}

#[test]
fn copying_in_changes_just_the_models_elements() {
    check_writes(|mut tensor, values| tensor.copy_from(values));
}

#[test]
fn mutable_views_change_just_the_models_elements() {
    fn write<T: Element>(tensor: TensorMut<'_>, values: &TensorRef<'_>) -> tensorfile::Result<()> {
        values.read_into(&mut tensor.view_mut::<T>()?)
    }
    check_writes(|mut tensor, values| match tensor.dtype() {
        DType::U8 => write::<u8>(tensor, values),
        DType::U16 => write::<u16>(tensor, values),
        DType::U32 => write::<u32>(tensor, values),
        DType::U64 => write::<u64>(tensor, values),
        DType::C64 => write::<tensorfile::C64>(tensor, values),
        _ => tensor.copy_from(values),
    });
}

#[test]
fn raw_tensors_change_just_the_models_elements() {
    for_each_case(|case, path, rng| {
        for backing in Backing::BOTH {
            let (bytes, values) = case.new_values(rng)?;
            let whole =
                backing.open_mut_with(case.options(), path)?.into_raw().tensor_mut("data")?;
            let raw = case.accepted_changes().try_fold(whole, |t, change| apply!(t, change))?;
            let mut model = case.model.clone();
            if let (DType::U16, Some(&len)) = (case.dtype, raw.shape().first()) {
                let mut rows: Vec<_> = (0..len).collect();
                rng.shuffle(&mut rows);
                raw.scatter(&rows, &values.to_vec::<u16>()?)?;
                model = model.pick(0, &rows);
            } else {
                raw.copy_from(&values)?;
            }
            drop(raw);
            assert_eq!(fs::read(path)?, case.file_with(&model, &bytes));
        }
        Ok(())
    });
}

/// Large enough to be cut into several tasks, reads and windows.
#[test]
fn large_tensors_are_read_in_pieces_that_fit_together() -> Outcome {
    const ROWS: usize = 300;
    const COLUMNS: usize = 2_500;
    let folder = Folder::new();
    let (path, numbers) = (folder.join("a.npy"), (0..(ROWS * COLUMNS) as u32).collect());
    tensorfile::save(&path, [("data", Tensor::from_vec(numbers, &[ROWS, COLUMNS])?)])?;
    let at = |row: usize, column: usize| (row * COLUMNS + column) as u32;
    let transposed: Vec<_> = (0..ROWS * COLUMNS).map(|n| at(n % ROWS, n / ROWS)).collect();
    let sparse: Vec<_> = (0..ROWS).rev().flat_map(|row| [at(row, 7), at(row, 8)]).collect();
    for backing in Backing::BOTH {
        let matrix = backing.open(&path)?.tensor("data")?;
        assert!(matrix.transpose(0, 1)?.to_vec::<u32>()? == transposed);
        assert!(matrix.slice_step(0, .., -1)?.slice(1, 7..9)?.to_vec::<u32>()? == sparse);
        let mut streamed = Vec::new();
        matrix.cursor().read_to_end(&mut streamed)?;
        assert!(streamed == fs::read(&path)?[128..]);
    }
    Ok(())
}
