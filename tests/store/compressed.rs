//! Files and members that must be inflated before they are read.

use std::io::Read;

use flate2::Compression;
use flate2::read::{DeflateEncoder, GzEncoder};
use tensorfile::ErrorKind::{Damaged, LimitExceeded, ReadOnly, Truncated};
use tensorfile::{CopyReason, Fallback, Limits, OpenOptions};

use crate::support::*;

on_both_backings!(
    a_gzipped_file_is_held_in_memory,
    a_deflated_member_is_inflated_once_and_copied_on_write,
    a_deflated_member_is_checked_when_it_is_read,
);

fn array() -> Vec<u8> {
    npy_file("<i2", false, "(3,)", &B.map(i16::to_le_bytes).concat())
}

fn read_all(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

/// A zip whose one member, `b.npy`, is [`array`] deflated, and is said to have this checksum.
fn npz(crc32: u32) -> Vec<u8> {
    let deflated = read_all(DeflateEncoder::new(&array()[..], Compression::fast()));
    let sizes = [crc32, deflated.len() as u32, array().len() as u32].map(u32::to_le_bytes).concat();
    let member = [&[20, 0, 0, 0, 8, 0, 0, 0, 33, 0][..], &sizes, &[5, 0, 0, 0]].concat();
    let local = [&b"PK\x03\x04"[..], &member, b"b.npy", &deflated].concat();
    let directory = [&b"PK\x01\x02\x14\0"[..], &member, &[0; 14], b"b.npy"].concat();
    let place = [directory.len() as u32, local.len() as u32].map(u32::to_le_bytes).concat();
    [&local[..], &directory, b"PK\x05\x06\0\0\0\0\x01\0\x01\0", &place, &[0; 2]].concat()
}

fn a_gzipped_file_is_held_in_memory(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let gzipped = read_all(GzEncoder::new(&array()[..], Compression::fast()));
    let path = folder.write("a.npy.gz", &gzipped);
    let store = backing.open(&path)?;
    assert_eq!(store.fallback(), Some(Fallback::Compressed));
    assert_eq!(store.tensor("data")?.view::<i16>()?[..], B);
    drop(store);
    fails(backing.update(&path), ReadOnly, &["gzipped"]);

    let mut limits = Limits::default();
    limits.inflated_bytes = 100;
    fails(backing.open_with(OpenOptions::new().limits(limits), &path), LimitExceeded, &["(100)"]);
    let cut = folder.write("cut.npy.gz", &gzipped[..gzipped.len() / 2]);
    fails(backing.open(cut), Truncated, &["cut.npy.gz"]);
    Ok(())
}

fn a_deflated_member_is_inflated_once_and_copied_on_write(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npz", npz(crc32fast::hash(&array())));
    let store = backing.open_with(OpenOptions::new().verify(true), &path)?;
    let b = store.tensor("b")?;
    let (first, second) = (b.view::<i16>()?, store.tensor("b")?.view::<i16>()?);
    assert_eq!((&first[..], first.copy_reason()), (&B[..], Some(CopyReason::Compressed)));
    assert_eq!(first.as_ptr(), second.as_ptr());

    let mut scratch = backing.copy_on_write(&path)?;
    scratch.tensor_mut("b")?.view_mut::<i16>()?[0] = 1;
    scratch.flush()?;
    assert_eq!((scratch.tensor("b")?.to_vec::<i16>()?, first[0]), (vec![1, 8, 9], 7));
    Ok(())
}

fn a_deflated_member_is_checked_when_it_is_read(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npz", npz(1));
    let b = backing.open(&path)?.tensor("b")?;
    fails(b.to_vec::<i16>(), Damaged, &["a.npz", "\"b\"", "CRC-32"]);
    fails(backing.copy_on_write(&path)?.tensor_mut("b"), Damaged, &["a.npz", "\"b\""]);
    Ok(())
}
