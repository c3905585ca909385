//! Every dtype, in every arrangement that files have.

use std::fs;

use tensorfile::CopyReason::{ByteOrder, Misaligned, Strided};
use tensorfile::ErrorKind::{DTypeMismatch, InvalidValue, ShapeMismatch, Unsupported};
use tensorfile::{C128, DType, DTypeKind, Tensor, bf16, f16};

use crate::support::*;

on_both_backings!(
    every_dtype_survives_a_save,
    scalars_and_empty_tensors_are_read_and_written,
    big_endian_elements_are_swapped_both_ways,
    fortran_order_is_read_and_written_row_major,
    misaligned_elements_are_copied_and_written_back,
    a_bool_is_checked_and_never_cast,
    opaque_elements_keep_their_bytes_and_their_descr,
);

/// The 22 dtypes of safetensors.
pub fn safetensors_dtypes() -> impl Iterator<Item = DType> {
    let all = DType::ALL.iter().copied();
    all.filter(|&dtype| dtype.kind() != DTypeKind::Quantized && dtype != DType::C128)
}

/// Random bytes for two rows of four blocks, and a tensor of them.
pub fn sample(dtype: DType) -> (Vec<u8>, Tensor) {
    let bytes = random_bytes(&mut fastrand::Rng::with_seed(1), 8 * dtype.block_bytes());
    let flat = Tensor::from_owner(bytes.clone(), dtype, 0, None).unwrap();
    let flat = flat.with_byte_order(tensorfile::ByteOrder::Little);
    (bytes, flat.reshape(&[2, 4 * dtype.block_elements()]).unwrap())
}

fn every_dtype_survives_a_save(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let quantized = DType::ALL.iter().copied().filter(|d| d.kind() == DTypeKind::Quantized);
    let files = [
        ("a.safetensors", safetensors_dtypes().collect::<Vec<_>>()),
        ("a.npz", vec![DType::C128]),
        ("a.gguf", quantized.collect()),
    ];
    assert_eq!(files[0].1.len(), 22);
    for (name, dtypes) in files {
        tensorfile::save(folder.join(name), dtypes.iter().map(|&d| (d.name(), sample(d).1)))?;
        let store = backing.open(folder.join(name))?;
        for dtype in dtypes {
            let (found, (bytes, saved)) = (store.tensor(dtype.name())?, sample(dtype));
            assert_eq!((found.dtype(), found.shape()), (dtype, saved.shape()));
            assert_eq!(found.copy_reason(), backing.reason(None), "{dtype}");
            assert_eq!(found.view_bytes()?[..], bytes);
            assert_eq!(found.select(0, 1)?.view_bytes()?[..], bytes[bytes.len() / 2..]);
        }
    }
    Ok(())
}

fn scalars_and_empty_tensors_are_read_and_written(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.join("a.safetensors");
    let scalar = Tensor::from_vec(vec![2.5f64], &[])?;
    let (none, hollow) = (tensor::<u8>(&[]), Tensor::from_vec(Vec::<f32>::new(), &[3, 0, 2])?);
    tensorfile::save(&path, [("scalar", scalar), ("none", none), ("hollow", hollow)])?;

    let mut store = backing.update(&path)?;
    let [none, scalar, hollow] = store.disjoint_mut(["none", "scalar", "hollow"])?;
    assert!(none.view_mut_strict::<u8>()?.is_empty());
    assert_eq!(hollow.view_mut::<f32>()?.rows_mut().len(), 3);
    scalar.view_mut::<f64>()?[[]] *= 2.0;
    store.close()?;

    let store = backing.open(&path)?;
    let (scalar, hollow) = (store.tensor("scalar")?, store.tensor("hollow")?);
    assert_eq!((scalar.shape(), scalar.view::<f64>()?[[]]), (&[][..], 5.0));
    fails(scalar.gather(&[0]), ShapeMismatch, &["scalar has no rows"]);
    assert_eq!(hollow.transpose(0, 2)?.view_strict::<f32>()?.shape(), [2, 0, 3]);
    assert_eq!(hollow.gather(&[2, 2])?.shape(), [2, 0, 2]);
    assert_eq!(hollow.to_dtype(DType::F16)?.byte_len(), 0);
    Ok(())
}

fn big_endian_elements_are_swapped_both_ways(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let file = |re: f64| npy_file(">c16", false, "(1,)", &[re, 2.0].map(f64::to_be_bytes).concat());
    let path = folder.write("a.npy", file(1.0));
    let view = backing.open(&path)?.tensor("data")?.view::<C128>()?;
    assert_eq!(view[..], [C128 { re: 1.0, im: 2.0 }]);
    assert_eq!(view.copy_reason(), backing.reason(Some(ByteOrder)));
    // A view that copied holds no lock.
    backing.update(&path)?.tensor_mut("data")?.view_mut::<C128>()?[0].re = -7.0;
    assert_eq!(fs::read(&path)?, file(-7.0));
    Ok(())
}

fn fortran_order_is_read_and_written_row_major(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npy", npy_file("|u1", true, "(2, 3)", &[1, 4, 2, 5, 3, 6]));
    let matrix = backing.open(&path)?.tensor("data")?;
    assert_eq!(matrix.strides(), [1, 2]);
    assert_eq!(matrix.view::<u8>()?[..], [1, 2, 3, 4, 5, 6]);
    assert_eq!(matrix.copy_reason(), backing.reason(Some(Strided)));
    assert_eq!(matrix.transpose(0, 1)?.copy_reason(), backing.reason(None));
    drop(matrix);
    backing.update(&path)?.tensor_mut("data")?.view_mut::<u8>()?[[0, 1]] = 9;
    assert_eq!(fs::read(&path)?[128..], [1, 4, 9, 5, 3, 6]);
    Ok(())
}

fn misaligned_elements_are_copied_and_written_back(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let header = r#"{"w":{"dtype":"F32","shape":[6],"data_offsets":[0,24]}}"#;
    for skew in 0..8 {
        let header = format!("{header:width$}", width = 64 + skew);
        let file = safetensors_file(&header, &W.map(f32::to_le_bytes).concat());
        let path = folder.write("a.safetensors", file);
        let reason = backing.reason((skew % 4 != 0).then_some(Misaligned));

        let mut store = backing.update(&path)?;
        let mut view = store.tensor_mut("w")?.slice(0, 4..)?.view_mut::<f32>()?;
        assert_eq!((&view[..], view.copy_reason()), (&W[4..], reason));
        view[0] = -4.0;
        drop(view);
        drop(store);

        let w = backing.open(&path)?.tensor("w")?;
        assert_eq!(w.view::<f32>()?[..], [0.0, 1.0, 2.0, 3.0, -4.0, 5.0]);
        assert_eq!(
            (w.copy_reason(), w.view_bytes()?.copy_reason()),
            (reason, backing.reason(None))
        );
    }
    Ok(())
}

fn a_bool_is_checked_and_never_cast(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let mut store =
        backing.update(folder.write("a.npy", npy_file("|b1", false, "(3,)", &[0, 1, 2])))?;
    let words = ["a.npy", "element 2 is the byte 2"];
    fails(store.tensor("data")?.view::<bool>(), InvalidValue, &words);
    fails(store.tensor_mut("data")?.view_mut::<bool>(), InvalidValue, &words);
    assert_eq!(store.tensor("data")?.to_vec::<bool>()?, [false, true, true]);
    let mut gathered = [false; 2];
    store.tensor("data")?.gather_into(&[2, 0], &mut gathered)?;
    assert_eq!(gathered, [true, false]);
    store.tensor_mut("data")?.slice_step(0, ..2, -1)?.view_mut::<bool>()?[1] = true;
    assert_eq!(store.tensor("data")?.view_bytes()?[..], [1, 1, 2]);
    Ok(())
}

fn opaque_elements_keep_their_bytes_and_their_descr(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npy", npy_file("|S3", false, "(2,)", b"onetwo"));
    let words = backing.open(&path)?.tensor("data")?;
    assert_eq!((words.dtype(), words.numpy_descr()), (DType::Opaque(3), Some("'|S3'")));
    fails(words.to_vec::<u8>(), Unsupported, &["not interpreted"]);
    tensorfile::save(folder.join("b.npy"), [("data", words.gather(&[1, 0])?)])?;
    let saved = backing.open(folder.join("b.npy"))?.tensor("data")?;
    assert_eq!((&saved.view_bytes()?[..], saved.numpy_descr()), (&b"twoone"[..], Some("'|S3'")));
    Ok(())
}

#[test]
fn views_never_convert_and_copies_do() -> Outcome {
    let values = tensor(&[1.5f32, -2.0, 300.0]);
    fails(values.view::<f16>(), DTypeMismatch, &["wanted f16 but found f32"]);
    assert_eq!(values.to_dtype(DType::BF16)?.view::<bf16>()?[2], bf16::from_f32(300.0));
    assert_eq!(values.to_vec::<i16>()?, [1, -2, 300]);
    fails(values.to_vec::<i8>(), InvalidValue, &["300.0", "-128 to 127"]);
    fails(values.read_into(&mut [0f32; 2]), ShapeMismatch, &["3 elements", "holds 2"]);
    Ok(())
}
