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
