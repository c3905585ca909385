//! Tensors over a caller's buffer, and over memory that others write.

use std::sync::Arc;

use tensorfile::ErrorKind::{
    CountTooLarge, EmptyBuffer, InvalidValue, OffsetOutsideBuffer, OutOfBounds, Overlap,
    PartialElement, ReadOnly, ShapeMismatch, Unsupported, WouldCopy,
};
use tensorfile::{
    CopyReason, DType, ErrorKind, OpenOptions, RawTensor, Tensor, TensorMut, TensorRef,
};

use crate::support::*;

on_both_backings!(
    a_raw_store_shares_writes_and_closes_with_its_last_tensor,
    a_raw_store_flushes_again_and_again,
    a_copy_on_write_raw_store_leaves_the_file_alone,
);

/// Tries all three constructors on `len` bytes of `u32`.
#[track_caller]
fn refused(len: usize, offset: usize, count: Option<usize>, kind: ErrorKind, words: &[&str]) {
    let mut buffer = vec![0; len];
    fails(TensorRef::from_buffer(&buffer, DType::U32, offset, count), kind, words);
    fails(TensorMut::from_buffer(&mut buffer, DType::U32, offset, count), kind, words);
    fails(Tensor::from_owner(buffer, DType::U32, offset, count), kind, words);
}

#[test]
fn an_empty_buffer_or_a_zero_count() {
    refused(0, 0, None, EmptyBuffer, &["0 bytes"]);
    refused(8, 0, Some(0), EmptyBuffer, &["8 bytes", "count is 0"]);
}

#[test]
fn an_offset_outside_the_buffer() {
    refused(8, 8, None, OffsetOutsideBuffer, &["offset 8", "8 bytes"]);
    refused(8, usize::MAX, Some(1), OffsetOutsideBuffer, &["8 bytes"]);
}

#[test]
fn a_remainder_that_is_no_multiple_of_the_element_size() {
    refused(12, 5, None, PartialElement, &["7 bytes", "offset 5", "u32's 4"]);
}

#[test]
fn a_count_that_does_not_fit() {
    refused(12, 1, Some(3), CountTooLarge, &["3 u32", "12 bytes", "only 11"]);
    refused(12, 1, Some(usize::MAX), CountTooLarge, &["only 11"]);
}

#[test]
fn a_tensor_has_its_buffers_address_and_writes_go_both_ways() -> Outcome {
    let mut words = [1u32, 2, 3, 4];
    let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    let second = buffer[4..].as_ptr();
    buffer[4..8].copy_from_slice(&20u32.to_ne_bytes());
    let view = TensorRef::from_buffer(buffer, DType::U32, 4, Some(2))?.view_strict::<u32>()?;
    assert_eq!((&view[..], view.as_ptr().cast()), (&[20, 3][..], second));

    let mut view = TensorMut::from_buffer(buffer, DType::U32, 4, None)?.view_mut_strict::<u32>()?;
    assert_eq!(view.as_ptr().cast(), second);
    view[2] = 40;
    drop(view);
    let misaligned = TensorMut::from_buffer(buffer, DType::U32, 1, Some(1))?;
    fails(misaligned.view_mut_strict::<u32>(), WouldCopy, &["misaligned"]);
    assert_eq!(words, [1, 20, 3, 40]);
    fails(TensorMut::from_slice(&mut [true], &[1]), Unsupported, &["bool"]);
    Ok(())
}

#[test]
fn foreign_memory_is_shared_and_its_owner_kept() -> Outcome {
    let (mut elements, owner) = ([1i32, 2, 3, 4, 5, 6], Arc::new(()));
    let last_row = elements.as_mut_ptr().wrapping_add(3);
    let wrap = |strides: &[isize], writable| {
        let (first, owner) = (last_row.cast(), owner.clone());
        // SAFETY: these strides stay within `elements`, which is not touched until the end.
        unsafe {
            RawTensor::from_raw_parts(first, DType::I32, &[2, 3], Some(strides), writable, owner)
        }
    };
    let flipped = wrap(&[-12, 4], true)?;
    assert_eq!(flipped.as_ptr(), last_row.cast());
    // SAFETY: the element exists, and nothing is reading it.
    unsafe { last_row.write(40) };
    flipped.scatter(&[1], &[-1i8, -2, -3])?;
    assert_eq!(flipped.as_tensor().to_vec::<i32>()?, [40, 5, 6, -1, -2, -3]);

    fails(wrap(&[-12, 4], false)?.scatter(&[0], &[0; 3]), ReadOnly, &["read-only"]);
    fails(wrap(&[0, 4], true)?.scatter(&[0], &[0; 3]), Overlap, &["[0, 4]"]);
    fails(wrap(&[4], true), ShapeMismatch, &["[4]"]);
    assert_eq!(wrap(&[0, 4], false)?.as_tensor().to_vec::<i32>()?, [40, 5, 6, 40, 5, 6]);

    let row = flipped.select(0, 0)?;
    drop(flipped);
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(row);
    assert_eq!((Arc::strong_count(&owner), elements), (1, [-1, -2, -3, 40, 5, 6]));
    Ok(())
}

#[test]
fn only_an_unsafe_call_views_a_raw_tensor_in_place() -> Outcome {
    let raw = RawTensor::zeros(DType::U32, &[3])?.slice(0, 1..)?;
    let copy = raw.as_tensor().view::<u32>()?;
    fails(raw.as_tensor().view_strict::<u32>(), WouldCopy, &["shared"]);
    // SAFETY: nothing else uses the memory during each of these borrows.
    let view = unsafe {
        raw.view_mut::<u32>()?.fill(7);
        raw.view::<u32>()?
    };
    assert_eq!((&view[..], view.as_ptr().cast()), (&[7, 7][..], raw.as_ptr().cast_const()));
    assert_eq!((&copy[..], copy.copy_reason()), (&[0, 0][..], Some(CopyReason::Shared)));
    assert!(!raw.as_tensor().to_raw()?.is_writable());
    Ok(())
}

#[test]
fn a_refused_write_writes_nothing() -> Outcome {
    let raw = RawTensor::zeros(DType::U8, &[3])?;
    fails(raw.scatter(&[0, 3], &[1, 1]), OutOfBounds, &["row 3"]);
    fails(raw.scatter(&[0, 1], &[1, 256]), InvalidValue, &["256"]);
    fails(raw.scatter(&[0, 1], &[1]), ShapeMismatch, &["2 elements"]);
    fails(raw.copy_from(&tensor(&[1, 2])), ShapeMismatch, &["[3]", "[2]"]);
    assert_eq!(raw.as_tensor().to_vec::<u8>()?, [0; 3]);
    Ok(())
}

#[test]
fn a_raw_tensor_can_be_copied_onto_itself() -> Outcome {
    let raw = RawTensor::zeros(DType::I16, &[3])?;
    raw.copy_from(&tensor(&B))?;
    raw.copy_from(&raw.as_tensor().slice_step(0, .., -1)?)?;
    assert_eq!(raw.as_tensor().to_vec::<i16>()?, [9, 8, 7]);
    Ok(())
}

#[test]
fn threads_that_write_neighbouring_bytes_lose_nothing() {
    let raw = RawTensor::zeros(DType::U8, &[4]).unwrap();
    let count_up = |row: usize| {
        for count in 0..5_000u32 {
            let mut found = [0u8];
            raw.gather_into(&[row], &mut found).unwrap();
            assert_eq!(found, [count as u8]);
            raw.scatter(&[row], &[(count + 1) as u8]).unwrap();
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|row| drop(scope.spawn(move || count_up(row)))));
}

fn a_raw_store_shares_writes_and_closes_with_its_last_tensor(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let store = backing.update(&path)?.into_raw();
    let (reader, writer) = (store.tensor("b")?, store.clone().tensor_mut("b")?);
    fails(reader.scatter(&[0], &[1]), ReadOnly, &["model.safetensors", "\"b\""]);
    drop(store);
    writer.scatter(&[1], &[-8])?;
    drop(writer);
    assert_eq!(reader.as_tensor().to_vec::<i16>()?, [7, -8, 9]);
    fails(backing.open(&path), ErrorKind::Locked, &[]);
    drop(reader);
    let verified = backing.open_with(OpenOptions::new().verify(true), &path)?;
    assert_eq!(verified.tensor("b")?.to_vec::<i16>()?, [7, -8, 9]);
    Ok(())
}

fn a_raw_store_flushes_again_and_again(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npy", npy_file("|u1", false, "(2,)", &[0, 0]));
    let store = backing.update(&path)?.into_raw();
    let raw = store.tensor_mut("data")?;
    for value in [1u8, 2] {
        raw.scatter(&[1], &[value])?;
        store.flush()?;
        assert_eq!(std::fs::read(&path)?[128..], [0, value]);
    }
    Ok(())
}

fn a_copy_on_write_raw_store_leaves_the_file_alone(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let store = backing.copy_on_write(&path)?.into_raw();
    store.tensor_mut("b")?.scatter(&[0], &[0])?;
    store.flush()?;
    assert_eq!(store.tensor("b")?.as_tensor().to_vec::<i16>()?, [0, 8, 9]);
    drop(store);
    assert_eq!(stored::<i16>(&path, "b"), B);
    Ok(())
}

#[test]
fn a_reader_without_locks_follows_a_writer() -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let writer = Backing::Mapped.update(&path)?.into_raw().tensor_mut("b")?;
    // SAFETY: the file is read only through a raw tensor, and is not truncated.
    let reader =
        unsafe { OpenOptions::new().without_locks().open(&path)? }.tensor("b")?.to_raw()?;
    writer.scatter(&[2], &[0])?;
    assert_eq!(reader.as_tensor().to_vec::<i16>()?, [7, 8, 0]);
    Ok(())
}
