//! Indexing views, and what bad arguments get.

use tensorfile::ErrorKind::{InvalidInput, OutOfBounds, Overlap, ShapeMismatch, WouldCopy};
use tensorfile::{DType, RawTensor, Subscript, Tensor, TensorMut};

use crate::support::*;

fn matrix() -> Tensor {
    Tensor::from_vec((0..6u16).collect(), &[2, 3]).unwrap()
}

#[test]
fn views_are_indexed_by_coordinates_and_by_rows() -> Outcome {
    let view = matrix().view::<u16>()?;
    assert_eq!((view[[1, 0]], view[4], &view[1..3]), (3, 4, &[1, 2][..]));
    assert_eq!([view.at(&[1, 2]), view.at(&[0, 3]), view.at(&[1])], [Some(&5), None, None]);
    assert_eq!(view.rows().rev().collect::<Vec<_>>(), [[3, 4, 5], [0, 1, 2]]);

    let mut elements = [0u8; 6];
    let mut view = TensorMut::from_slice(&mut elements, &[3, 2])?.view_mut::<u8>()?;
    view.rows_mut().zip(1..).for_each(|(row, number)| row.fill(number));
    *view.at_mut(&[2, 0]).unwrap() = 9;
    drop(view);
    assert_eq!(elements, [1, 1, 2, 2, 9, 3]);
    Ok(())
}

#[test]
#[should_panic(expected = "coordinates [0, 3] are outside shape [2, 3]")]
fn a_coordinate_does_not_spill_into_the_next_row() {
    let _ = matrix().view::<u16>().unwrap()[[0, 3]];
}

#[test]
fn the_two_sides_of_a_split_are_written_at_once() -> Outcome {
    let mut elements = [0u16; 6];
    let mut whole = TensorMut::from_slice(&mut elements, &[3, 2])?;
    fails(whole.reborrow().split_at(1, 1), Overlap, &["interleaves"]);
    fails(whole.reborrow().split_at(0, 4), OutOfBounds, &["0..4", "length 3"]);
    assert!(whole.reborrow().split_at(0, 3)?.1.is_empty());
    let (last, others) = whole.slice_step(0, .., -1)?.split_at(0, 1)?;
    std::thread::scope(|scope| {
        scope.spawn(|| last.view_mut::<u16>().unwrap().fill(1));
        scope.spawn(|| others.view_mut::<u16>().unwrap().copy_from_slice(&[2, 3, 4, 5]));
    });
    assert_eq!(elements, [4, 5, 2, 3, 1, 1]);
    Ok(())
}

#[test]
fn bad_arguments_are_errors_that_quote_them() {
    let (matrix, huge) = (matrix(), usize::MAX);
    let subscript = |text| matrix.subscript(&Subscript::parse_all(text)?);
    fails(matrix.slice(2, ..), OutOfBounds, &["no axis 2", "[2, 3]"]);
    fails(matrix.slice(1, 2..4), OutOfBounds, &["2..4", "length 3"]);
    fails(matrix.slice(1, ..=huge), OutOfBounds, &["length 3"]);
    fails(matrix.slice_step(1, .., 0), InvalidInput, &["zero"]);
    fails(matrix.select(0, 2), OutOfBounds, &["index 2", "length 2"]);
    fails(matrix.split(0, 0, 0), OutOfBounds, &["rank 0 among 0"]);
    fails(matrix.transpose(0, huge), OutOfBounds, &["no axis"]);
    fails(matrix.permute(&[1, 1]), InvalidInput, &["[1, 1]"]);
    fails(matrix.reshape(&[4]), ShapeMismatch, &["6 elements", "has 4"]);
    fails(matrix.reshape(&[huge, huge]), ShapeMismatch, &["addressed"]);
    fails(matrix.transpose(0, 1).unwrap().reshape(&[6]), WouldCopy, &["[2, 6]"]);
    fails(matrix.reinterpret(DType::U32), ShapeMismatch, &["6 bytes", "u32"]);
    fails(matrix.reinterpret(DType::Opaque(0)), ShapeMismatch, &["6 bytes"]);
    fails(matrix.gather(&[0, 2]), OutOfBounds, &["row 2", "length 2"]);
    fails(matrix.gather_into(&[0], &mut [0u16; 2]), ShapeMismatch, &["3 elements", "holds 2"]);
    fails(subscript("0, -4"), OutOfBounds, &["index -4", "axis 1"]);
    fails(subscript("0, 0, 0"), OutOfBounds, &["3 indices"]);
    fails(subscript("..., ..."), InvalidInput, &["only one"]);
    fails(subscript("1:x"), InvalidInput, &["\"1:x\""]);
    fails(Tensor::from_vec(vec![0u8; 5], &[2, 3]), ShapeMismatch, &["needs 6", "5 were"]);
    fails("flaot16".parse::<DType>(), InvalidInput, &["did you mean \"float16\""]);
}

#[test]
fn extreme_arguments_do_not_overflow() -> Outcome {
    let (matrix, least, most) = (matrix(), isize::MIN, isize::MAX);
    assert_eq!(matrix.slice_step(1, .., least)?.to_vec::<u16>()?, [2, 5]);
    assert_eq!(matrix.slice_step(1, .., most)?.to_vec::<u16>()?, [0, 3]);
    assert_eq!(matrix.split(1, usize::MAX - 1, usize::MAX)?.shape(), [2, 0]);
    let backwards = Subscript::Range { start: Some(most), stop: Some(least), step: -1 };
    assert_eq!(matrix.subscript(&[backwards])?.to_vec::<u16>()?, [3, 4, 5, 0, 1, 2]);
    Ok(())
}

#[test]
fn an_empty_tensor_may_have_axes_too_long_to_count_in_bytes() -> Outcome {
    let long = isize::MAX as usize / 2;
    for shape in [[0, 2, long], [long, 0, 2], [2, long, 0]] {
        let raw = RawTensor::zeros(DType::F64, &shape)?;
        raw.scatter::<f64>(&[], &[])?;
        raw.copy_from(raw.as_tensor())?;
        let tensor = raw.as_tensor().to_dtype(DType::C128)?;
        assert!(tensor.gather(&[])?.is_empty());
        assert!(tensor.permute(&[2, 0, 1])?.slice_step(1, .., -2)?.view_bytes()?.is_empty());
        assert!(tensor.to_string().starts_with("tensor([], "));
        assert_eq!(tensor.residency()?.total_bytes, 0);
        tensor.prefetch()?;
    }
    Ok(())
}
