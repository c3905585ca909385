//! Aliasing and dangling that the compiler must refuse.
//!
//! A stable compiler does not check why an example fails. So each case is two tests: it compiles
//! without its offending line, and does not with it.

macro_rules! refused {
    ($($name:ident: $code:ident { $($before:tt)* } but { $($offence:tt)* } then { $($after:tt)* })+) => {$(
        #[doc = refused!(@example "no_run", $($before)* $($after)*)]
        #[doc = refused!(
            @example concat!("compile_fail,", stringify!($code)),
            $($before)* $($offence)* $($after)*
        )]
        mod $name {}
    )+};
    (@example $kind:expr, $($code:tt)*) => {
        concat!("```", $kind, "\nuse tensorfile::*;\n", stringify!($($code)*), "\nOk::<(), Error>(())\n```")
    };
}

refused! {
    two_mutable_views_of_a_store: E0499 {
        let mut store = StoreMut::open_unmapped("a")?;
        let mut first = store.tensor_mut("w")?.view_mut::<u8>()?;
    } but {
        store.tensor_mut("w")?;
    } then {
        first.fill(0);
    }

    reading_a_store_under_a_mutable_view: E0502 {
        let mut store = StoreMut::open_unmapped("a")?;
        let [a, _] = store.disjoint_mut(["a", "b"])?;
    } but {
        store.tensor("a")?;
    } then {
        a.view_mut::<u8>()?;
    }

    a_view_that_outlives_its_store: E0505 {
        let store = StoreMut::open_unmapped("a")?;
        let view = store.tensor("w")?.view::<u8>()?;
    } but {
        store.close()?;
    } then {
        drop(view);
    }

    sharing_a_store_under_a_view: E0505 {
        let store = StoreMut::open_unmapped("a")?;
        let view = store.tensor("w")?.view::<u8>()?;
    } but {
        store.into_raw();
    } then {
        drop(view);
    }

    a_slice_that_outlives_its_view: E0505 {
        let view = Store::open_unmapped("a")?.tensor("w")?.view::<u8>()?;
        let slice = &view[..];
    } but {
        drop(view);
    } then {
        slice.len();
    }

    writing_through_a_view: E0596 {
        let mut view = Store::open_unmapped("a")?.tensor("w")?.view::<u8>()?;
    } but {
        view.fill(0);
    } then {}

    cloning_a_mutable_tensor: E0599 {
        let mut elements = [0u8; 2];
        let tensor = TensorMut::from_slice(&mut elements, &[2])?;
    } but {
        tensor.clone();
    } then {}

    a_whole_beside_its_halves: E0382 {
        let mut elements = [0u8; 2];
        let whole = TensorMut::from_slice(&mut elements, &[2])?;
        let halves = whole.split_at(0, 1)?;
    } but {
        whole.view_mut::<u8>()?;
    } then {
        drop(halves);
    }

    a_borrowed_tensor_on_a_thread_that_may_outlive_it: E0597 {
        let elements = [0u8; 2];
        let tensor = TensorRef::from_slice(&elements, &[2])?;
    } but {
        std::thread::spawn(move || tensor.len());
    } then {}

    finishing_a_draft_under_a_view: E0505 {
        let mut draft = Draft::create_unmapped("a", [TensorSpec::new("w", DType::U8, &[2])])?;
        let mut view = draft.tensor_mut("w")?.view_mut::<u8>()?;
    } but {
        draft.finish()?;
    } then {
        view.fill(0);
    }

    changing_what_an_edit_has_yet_to_write: E0506 {
        let mut elements = [0u8; 2];
        let mut edit = Edit::open("a")?;
        edit.set("w", TensorRef::from_slice(&elements, &[2])?);
    } but {
        elements[0] = 1;
    } then {
        edit.commit()?;
    }

    a_tree_that_outlives_its_message: E0505 {
        let message = vec![0u8; 2];
        let tree = tree::Tree::unpack(&message)?;
    } but {
        drop(message);
    } then {
        drop(tree);
    }

    mapping_without_unsafe: E0133 {
        Store::open_unmapped("a")?;
    } but {
        Store::open("a")?;
    } then {}

    aliasing_a_raw_tensor_without_unsafe: E0133 {
        let raw = RawTensor::zeros(DType::U8, &[2])?;
    } but {
        raw.view::<u8>()?;
    } then {}

    viewing_bytes_as_a_type_that_has_invalid_values: E0277 {
        let tensor = Store::open_unmapped("a")?.tensor("w")?;
    } but {
        tensor.view::<char>()?;
    } then {}
}
