//! What stands in for a mapping: it sees others' writes, and its cost follows the change.

use std::os::unix::fs::FileExt;

use tensorfile::{ErrorKind, Store, StoreMut};

use crate::support::*;

#[test]
fn a_raw_tensor_of_an_unmapped_store_sees_later_writes() -> Outcome {
    let folder = Folder::new();
    for (descr, is_fortran, expected) in
        [("<u2", false, [1, 9, 3, 4]), (">u2", true, [256, 768, 9 << 8, 1024])]
    {
        let path =
            folder.write("a.npy", npy_file(descr, is_fortran, "(2, 2)", &[1, 0, 2, 0, 3, 0, 4, 0]));
        let raw = Store::open_unmapped(&path)?.tensor("data")?.to_raw()?;
        let (first, before) = (raw.as_ptr(), raw.as_tensor().to_vec::<u16>()?);
        // SAFETY: the tensor has four aligned elements, and nothing is writing them.
        assert_eq!(unsafe { std::slice::from_raw_parts(first.cast::<u16>(), 4) }, before);

        std::fs::File::options().write(true).open(&path)?.write_all_at(&[9], 130)?;
        assert_eq!(raw.as_tensor().to_vec::<u16>()?, expected);
        assert_eq!(raw.as_tensor().gather(&[1])?.to_vec::<u16>()?, expected[2..]);
        // SAFETY: nothing writes the file during the borrow.
        let view = unsafe { raw.view::<u16>()? };
        assert_eq!((&view[..], view.as_ptr().cast()), (&expected[..], first.cast_const()));
    }
    Ok(())
}

#[test]
fn a_read_that_fails_is_reported_by_the_view() -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npy", npy_file("|u1", false, "(2,)", &[1, 2]));
    let mut store = StoreMut::open_unmapped(&path)?;
    std::fs::File::options().write(true).open(&path)?.set_len(128)?;
    fails(store.tensor_mut("data")?.view_mut::<u8>(), ErrorKind::Truncated, &["cut short"]);
    fails(store.tensor_mut("data")?.copy_from(&tensor(&[1, 2])), ErrorKind::Truncated, &["data"]);
    assert!(store.tensor_mut("data")?.as_mut_ptr().is_null());
    assert!(store.into_raw().tensor_mut("data")?.as_ptr().is_null());
    Ok(())
}

/// The block then holds what it held before it was cut, but the file does not.
#[test]
fn rows_that_were_cut_and_regrown_take_their_old_values_again() -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npy", npy_file("|u1", false, "(4,)", &[1, 2, 3, 4]));
    let mut store = StoreMut::open_unmapped(&path)?;
    store.tensor_mut("data")?.view_mut::<u8>()?[[0]] = 1;
    store.resize("data", 2)?;
    store.resize("data", 4)?;
    store.tensor_mut("data")?.copy_from(&tensor(&[1, 2, 3, 4]))?;
    store.close()?;
    assert_eq!(Store::open_unmapped(&path)?.tensor("data")?.to_vec::<u8>()?, [1, 2, 3, 4]);
    Ok(())
}
