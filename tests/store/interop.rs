//! Other crates: the reference implementation of safetensors, `ndarray` and `bytes`.

use std::collections::HashMap;
use std::fs;

use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use tensorfile::{DType, OpenOptions, SaveOptions, Source, Store};

use crate::dtypes::{safetensors_dtypes, sample};
use crate::support::*;

fn their_dtype(dtype: DType) -> safetensors::Dtype {
    serde_json::from_value(dtype.name().to_uppercase().into()).unwrap()
}

#[test]
fn the_reference_reads_every_dtype_that_we_write() -> Outcome {
    let folder = Folder::new();
    let (path, note) = (folder.join("a.safetensors"), "\"é\"\n");
    let options = SaveOptions::new().metadata([("note", note)].into_iter().collect());
    options.save(&path, safetensors_dtypes().map(|dtype| (dtype.name(), sample(dtype).1)))?;

    let file = fs::read(path)?;
    let (header_len, header) = SafeTensors::read_metadata(&file)?;
    assert_eq!((8 + header_len) % 4096, 0);
    assert_eq!(header.metadata().as_ref().unwrap()["note"], note);
    let theirs = SafeTensors::deserialize(&file)?;
    for dtype in safetensors_dtypes() {
        let (found, (bytes, saved)) = (theirs.tensor(dtype.name())?, sample(dtype));
        assert_eq!((found.dtype(), found.shape()), (their_dtype(dtype), saved.shape()));
        assert_eq!(found.data(), bytes);
    }
    Ok(())
}

#[test]
fn we_read_every_dtype_that_the_reference_writes() -> Outcome {
    let samples: Vec<_> = safetensors_dtypes().map(sample).collect();
    let views = samples.iter().map(|(bytes, tensor)| {
        let view = TensorView::new(their_dtype(tensor.dtype()), tensor.shape().to_vec(), bytes);
        (tensor.dtype().name(), view.unwrap())
    });
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let store = Store::from_bytes(safetensors::serialize(views, Some(metadata))?)?;
    assert_eq!(*store.metadata(), [("format", "pt")].into_iter().collect());
    for (bytes, tensor) in &samples {
        let found = store.tensor(tensor.dtype().name())?;
        assert_eq!((found.dtype(), found.shape()), (tensor.dtype(), tensor.shape()));
        assert_eq!(found.view_bytes()?[..], *bytes);
    }
    Ok(())
}

#[test]
fn checksums_that_another_tool_carried_over_are_ignored() -> Outcome {
    let folder = Folder::new();
    let (_, header) = SafeTensors::read_metadata(&fs::read(folder.model())?)?;
    let changed = || TensorView::new(safetensors::Dtype::U8, vec![1], &[42]).unwrap();
    let file =
        safetensors::serialize([("w", changed()), ("b", changed())], header.metadata().clone())?;
    let store = OpenOptions::new().verify(true).open_unmapped(Source::bytes(file))?;
    assert_eq!(store.tensor("w")?.to_vec::<u8>()?, [42]);
    Ok(())
}

#[cfg(feature = "ndarray-0_17")]
#[test]
fn ndarray_views_copy_nothing() -> Outcome {
    let folder = Folder::new();
    let mut store = Backing::Mapped.update(folder.model())?;
    store.tensor_mut("w")?.view_mut::<f32>()?.as_ndarray_mut()[[1, 0]] = 30.0;
    let w = store.tensor("w")?;
    let view = w.view::<f32>()?;
    assert_eq!(view.as_ndarray(), ndarray::array![[0.0, 1.0, 2.0], [30.0, 4.0, 5.0]].into_dyn());
    assert_eq!(Some(view.as_ndarray().as_ptr().cast()), w.as_ptr());
    Ok(())
}

#[cfg(feature = "ndarray-0_17")]
#[test]
fn an_ndarray_of_any_layout_becomes_a_tensor() -> Outcome {
    use ndarray::{Axis, Slice, array};
    use tensorfile::Tensor;

    let matrix = || array![[1u8, 2], [3, 4], [5, 6]].into_dyn();
    let rows = |rows: std::ops::Range<usize>| matrix().slice_axis_move(Axis(0), Slice::from(rows));
    for array in [matrix(), matrix().reversed_axes(), rows(1..2), rows(2..2)] {
        let (shape, elements) = (array.shape().to_vec(), array.iter().copied().collect::<Vec<_>>());
        let kept = (array.is_standard_layout() && !array.is_empty()).then_some(array.as_ptr());
        let tensor = Tensor::try_from(array)?;
        assert_eq!((tensor.shape(), tensor.to_vec::<u8>()?), (&shape[..], elements));
        assert!(kept.is_none() || kept == tensor.as_ptr());
    }
    Ok(())
}

#[cfg(feature = "bytes-1")]
#[test]
fn bytes_go_in_and_out_without_a_copy() -> Outcome {
    let file = bytes::Bytes::from(npy_file("|u1", false, "(3,)", &[1, 2, 3]));
    let out = Store::from_bytes(file.clone())?.tensor("data")?.slice(0, 1..)?.to_bytes()?;
    assert_eq!((&out[..], out.as_ptr()), (&[2, 3][..], file[129..].as_ptr()));
    Ok(())
}
