//! What costs no allocation, and what may cross threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tensorfile::{
    ByteCursor, Draft, Error, FileTensor, RawStore, RawTensor, Store, StoreMut, Tensor, TensorMut,
    View, ViewMut, Writer,
};

use crate::support::*;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that this thread allocates during `work`.
fn allocated_by(work: impl FnOnce() -> Outcome) -> Outcome<usize> {
    let before = ALLOCATED.get();
    work()?;
    Ok(ALLOCATED.get().wrapping_sub(before))
}

#[test]
fn getting_slicing_and_viewing_allocate_nothing() -> Outcome {
    let folder = Folder::new();
    let store = Backing::Mapped.open(folder.model())?;
    let allocated = allocated_by(|| {
        let w = store.tensor("w")?;
        let row = w.transpose(0, 1)?.select(1, 1)?.slice(0, 1..)?.reshape(&[1, 2])?;
        assert_eq!((w.clone().view::<f32>()?[5], row.view::<f32>()?[[0, 0]]), (5.0, 4.0));
        Ok(())
    });
    assert_eq!(allocated?, 0);
    Ok(())
}

#[test]
fn a_view_that_copies_takes_only_its_own_elements() -> Outcome {
    let folder = Folder::new();
    let path = folder.write("a.npy", npy_file(">u4", false, "(256, 1024)", &vec![0; 1 << 20]));
    for backing in Backing::BOTH {
        let row = backing.open(&path)?.tensor("data")?.select(0, 100)?;
        let allocated = allocated_by(|| Ok(row.view::<u32>().map(drop)?))?;
        assert!((4096..3 * 4096).contains(&allocated), "{allocated}");
    }
    Ok(())
}

#[test]
fn a_mutable_view_of_part_of_a_misaligned_tensor_copies_only_that_part() -> Outcome {
    let folder = Folder::new();
    let header = r#"{"w":{"dtype":"U32","shape":[256,1024],"data_offsets":[0,1048576]}}"#;
    let path = folder.write("a.safetensors", safetensors_file(header, &vec![0; 1 << 20]));
    let mut store = Backing::Mapped.update(&path)?;
    let row = store.tensor_mut("w")?.select(0, 100)?;
    let allocated = allocated_by(|| {
        let mut view = row.view_mut::<u32>()?;
        view.fill(1);
        assert_eq!(view.copy_reason(), Some(tensorfile::CopyReason::Misaligned));
        Ok(())
    })?;
    assert!((4096..3 * 4096).contains(&allocated), "{allocated}");
    assert_eq!(store.tensor("w")?.to_vec::<u32>()?.iter().sum::<u32>(), 1024);
    Ok(())
}

/// Checked when this file is compiled.
const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(Store, StoreMut, RawStore, FileTensor, Writer, Draft, Error)>();
    crosses_threads::<(Tensor, TensorMut, RawTensor, View<f32>, ViewMut<f32>, ByteCursor)>();
};
