//! Tensors taken from an open file at its cursor.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};

use tensorfile::ErrorKind::{CountTooLarge, EmptyBuffer, OffsetOutsideBuffer, PartialElement};
use tensorfile::{ByteOrder, CopyReason, DType, FileTensor};

use crate::support::*;

const NATIVE: ByteOrder = ByteOrder::NATIVE;
const FOREIGN: ByteOrder =
    if cfg!(target_endian = "big") { ByteOrder::Little } else { ByteOrder::Big };

on_both_backings!(
    calls_chain_and_writes_reflect_back,
    other_files_give_a_copy_and_say_so,
    foreign_order_gives_a_native_copy,
    a_refusal_leaves_the_cursor,
);

fn calls_chain_and_writes_reflect_back(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a", [9, 1, 1, 2, 2, 3, 4]);
    let mut file = open_for_update(&path);
    file.seek(SeekFrom::Start(1))?;
    let mut pair = backing.take(&file, DType::U16, NATIVE, Some(2))?;
    assert_eq!(file.stream_position()?, 5);
    // Single bytes have no order, so neither is foreign to them.
    let mut rest = backing.take(&file, DType::U8, FOREIGN, None)?;
    assert_eq!(
        (pair.copy_reason(), rest.copy_reason()),
        (backing.reason(None), backing.reason(None))
    );
    assert_eq!(pair.tensor()?.to_vec::<u16>()?, [0x0101, 0x0202]);

    pair.tensor_mut()?.view_mut::<u16>()?[1] = 0x0707;
    rest.tensor_mut()?.view_mut::<u8>()?[0] = 8;
    pair.flush()?;
    drop(rest);
    assert!(pair.writes_back());
    assert_eq!(file.stream_position()?, 7);
    assert_eq!(fs::read(&path)?, [9, 1, 1, 7, 7, 8, 4]);
    Ok(())
}

/// Checks that `taken` is a copy of `expected` that can be written.
#[track_caller]
fn check_copy(mut taken: FileTensor, expected: &[u16], reason: CopyReason) -> Outcome {
    assert_eq!((taken.copy_reason(), taken.writes_back()), (Some(reason), false));
    assert_eq!(taken.tensor()?.byte_order(), NATIVE);
    assert_eq!(taken.tensor()?.view::<u16>()?[..], *expected);
    taken.tensor_mut()?.view_mut::<u16>()?[0] = 0;
    taken.flush()?;
    assert_eq!(taken.tensor()?.view::<u16>()?[0], 0);
    Ok(())
}

fn other_files_give_a_copy_and_say_so(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a", [1, 1, 2, 2]);
    for mut file in [File::open(&path)?, File::options().read(true).append(true).open(&path)?] {
        check_copy(
            backing.take(&file, DType::U16, NATIVE, Some(1))?,
            &[257],
            CopyReason::ReadOnly,
        )?;
        assert_eq!(file.stream_position()?, 2);
    }
    assert_eq!(fs::read(&path)?, [1, 1, 2, 2]);
    Ok(())
}

fn foreign_order_gives_a_native_copy(backing: Backing) -> Outcome {
    let (folder, swapped) = (Folder::new(), 0x0102u16.swap_bytes().to_ne_bytes());
    let path = folder.write("a", swapped);
    let taken = backing.take(&open_for_update(&path), DType::U16, FOREIGN, None)?;
    check_copy(taken, &[0x0102], CopyReason::ByteOrder)?;
    assert_eq!(fs::read(&path)?, swapped);
    Ok(())
}

fn a_refusal_leaves_the_cursor(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let mut file = open_for_update(&folder.write("a", [0; 8]));
    file.seek(SeekFrom::Start(1))?;
    fails(backing.take(&file, DType::U32, NATIVE, Some(0)), EmptyBuffer, &["count is 0"]);
    fails(backing.take(&file, DType::U32, NATIVE, None), PartialElement, &["7 bytes"]);
    fails(backing.take(&file, DType::U32, NATIVE, Some(2)), CountTooLarge, &["only 7"]);
    assert_eq!(file.stream_position()?, 1);
    file.seek(SeekFrom::End(0))?;
    fails(backing.take(&file, DType::U32, NATIVE, None), OffsetOutsideBuffer, &["offset 8"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_pipe_is_read_no_further_than_asked() -> Outcome {
    let pipe = pipe_of(&[1, 1, 2, 2, 3, 3]);
    let take = |count| Backing::Mapped.take(&pipe, DType::U16, NATIVE, count);
    check_copy(take(Some(1))?, &[0x0101], CopyReason::Unmapped)?;
    check_copy(take(None)?, &[0x0202, 0x0303], CopyReason::Unmapped)?;
    fails(take(None), EmptyBuffer, &["0 bytes"]);
    Ok(())
}

#[test]
fn a_short_stream_costs_no_more_than_its_length() {
    let taken = FileTensor::from_reader(&[0; 6][..], DType::U16, NATIVE, Some(usize::MAX / 4));
    fails(taken, CountTooLarge, &["only 6"]);
}
