//! PyTorch checkpoints as stores. `tests/interop` holds those that PyTorch itself writes.

use tensorfile::{CopyReason, OpenOptions, Source, Store};

use crate::Outcome;

/// A legacy checkpoint of one NumPy array, `[1, 255]` as `u8`, which protocol 2 holds as text.
const CHECKPOINT: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.}.\
    cnumpy.core.multiarray\n_reconstruct\n)R\
    (K\x01K\x02\x85cnumpy\ndtype\nVu1\n\x85RK\x03V|\n\x86b\x89\
    c_codecs\nencode\nX\x03\0\0\0\x01\xc3\xbfVlatin1\n\x86Rtb.].";

#[test]
fn an_array_held_as_text_is_read_and_changed_copy_on_write() -> Outcome {
    let view = Store::from_bytes(CHECKPOINT)?.tensor("data")?.view::<u8>()?;
    assert_eq!((&view[..], view.copy_reason()), (&[1, 255][..], Some(CopyReason::Encoded)));

    let options = OpenOptions::new().copy_on_write(true);
    let mut store = options.open_mut_unmapped(Source::bytes(CHECKPOINT))?;
    store.tensor_mut("data")?.view_mut::<u8>()?[0] = 7;
    assert_eq!(store.tensor("data")?.to_vec::<u8>()?, [7, 255]);
    Ok(())
}

#[test]
fn a_trainers_folder_opens_as_its_adapter_and_not_its_optimizer() -> Outcome {
    let folder = tempfile::tempdir()?;
    for name in ["adapter_model.bin", "optimizer.pt", "training_args.bin"] {
        std::fs::write(folder.path().join(name), CHECKPOINT)?;
    }
    let store = Store::open_unmapped(folder.path())?;
    assert_eq!(store.path(), Some(&*folder.path().join("adapter_model.bin")));
    Ok(())
}

/// Two entries of a sparse vector of three `u8`: 7 at position 2, and 9 at position 0.
fn sparse_checkpoint() -> Vec<u8> {
    let pickles = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.}.\
        ctorch._utils\n_rebuild_sparse_tensor\n(ctorch.serialization\n_get_layout\n\
        Vtorch.sparse_coo\n\x85R(ctorch._utils\n_rebuild_tensor_v2\nq\0\
        ((Vstorage\nctorch\nCharStorage\nV0\nNK\x02tQK\0K\x01K\x02\x86K\x02K\x01\x86tRh\0\
        ((Vstorage\nctorch\nByteStorage\nV1\nNK\x02tQK\0K\x02\x85K\x01\x85tRK\x03\x85ttR.(V0\nV1\nl.";
    let two = 2u64.to_le_bytes();
    [&pickles[..], &two, &[2, 0], &two, &[7, 9]].concat()
}

#[test]
fn a_sparse_tensor_is_read_and_changed_copy_on_write() -> Outcome {
    let view = Store::from_bytes(sparse_checkpoint())?.tensor("data")?.view::<u8>()?;
    assert_eq!((&view[..], view.copy_reason()), (&[9, 0, 7][..], Some(CopyReason::Computed)));

    let options = OpenOptions::new().copy_on_write(true);
    let mut store = options.open_mut_unmapped(Source::bytes(sparse_checkpoint()))?;
    store.tensor_mut("data")?.view_mut::<u8>()?[1] = 8;
    assert_eq!(store.tensor("data")?.to_vec::<u8>()?, [9, 8, 7]);
    Ok(())
}

#[test]
fn any_damage_to_a_sparse_tensor_gives_elements_or_an_error() {
    let (file, mut read) = (sparse_checkpoint(), 0);
    for (at, byte) in (0..file.len()).flat_map(|at| [0, 1, 3, 0x80, 0xff].map(|byte| (at, byte))) {
        let mut damaged = file.clone();
        damaged[at] = byte;
        read += usize::from(Store::from_bytes(damaged).is_ok_and(|store| store.load(None).is_ok()));
    }
    assert!((1..5 * file.len()).contains(&read), "{read}");
}

#[test]
fn metadata_that_is_not_text_is_read_as_its_json() -> Outcome {
    let header = r#"{"__metadata__":{"step":7,"sizes":[1, 2],"none":null,"text":"a\nb"}}"#;
    let store =
        Store::from_bytes([&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
    let values: Vec<_> = store.metadata().iter().map(|(_, value)| value.as_str()).collect();
    assert_eq!(values, ["7", "[1, 2]", "null", "a\nb"].map(Some));
    Ok(())
}
