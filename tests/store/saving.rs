//! Saving a whole file at once.

use std::fs;
use std::ops::ControlFlow;

use tensorfile::ErrorKind::{Cancelled, FileNotFound, InvalidInput, InvalidValue, Unsupported};
use tensorfile::{ByteOrder, C128, DType, OpenOptions, Progress, SaveOptions, Store, Tensor, save};

use crate::support::*;

on_both_backings!(
    saving_over_an_open_file_leaves_old_views_and_the_new_file_right,
    tied_tensors_are_stored_once_and_stay_tied,
);

fn saving_over_an_open_file_leaves_old_views_and_the_new_file_right(backing: Backing) -> Outcome {
    let folder = Folder::new();
    let path = folder.model();
    let old = backing.open(&path)?;
    let view = old.tensor("w")?.view::<f32>()?;
    assert!(!old.is_stale());
    assert_eq!(old.fingerprint(), backing.open(&path)?.fingerprint());

    // The new file is made from the very bytes that it replaces.
    save(&path, [("w", old.tensor("w")?.transpose(0, 1)?)])?;
    assert_eq!((&view[..], old.tensor("b")?.to_vec::<i16>()?), (&W[..], B.to_vec()));
    let new = backing.open(&path)?;
    assert_eq!(new.tensor("w")?.view::<f32>()?[..], [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert!(old.is_stale() && !new.is_stale() && old.fingerprint() != new.fingerprint());
    assert_eq!(folder.names(), ["model.safetensors"]);
    Ok(())
}

fn tied_tensors_are_stored_once_and_stay_tied(backing: Backing) -> Outcome {
    let (folder, w) = (Folder::new(), tensor(&W));
    let [first, second, spelt_out] = ["first", "second", "spelt_out"].map(|name| folder.join(name));
    let their_count =
        |path| safetensors::SafeTensors::deserialize(&fs::read(path).unwrap()).unwrap().len();
    let (part, backwards) = (w.slice(0, ..2)?, w.slice_step(0, .., -1)?);
    save(&first, [("embed", &w), ("head", &w), ("part", &part), ("backwards", &backwards)])?;
    assert_eq!(their_count(&first), 3);

    let store = backing.open(&first)?;
    assert_eq!(store.tensor("head")?.to_vec::<f32>()?, W);
    assert_eq!(store.tensor("backwards")?.to_vec::<f32>()?[0], 5.0);
    save(&second, store.tensors()?)?;
    assert_eq!(fs::read(&second)?, fs::read(&first)?);
    save(&second, store.load(None)?)?;
    assert_eq!(fs::read(&second)?, fs::read(&first)?);
    SaveOptions::new().duplicate_tied(true).save(&spelt_out, store.tensors()?)?;
    assert_eq!(their_count(&spelt_out), 4);
    Ok(())
}

#[test]
fn equal_input_gives_equal_bytes_whatever_its_order_and_layout() -> Outcome {
    let folder = Folder::new();
    let pairs = [("k", "1"), ("l", "2")];
    let options = SaveOptions::new().metadata(pairs.into_iter().collect());
    options.save(folder.join("a"), [("w", tensor(&W)), ("b", tensor(&B)), ("c", tensor(&B))])?;

    let big_endian = Tensor::from_owner([0, 9, 0, 8, 0, 7], DType::I16, 0, None)?;
    let b = big_endian.with_byte_order(ByteOrder::Big).slice_step(0, .., -1)?;
    let options = SaveOptions::new().metadata(pairs.into_iter().rev().collect());
    options.save(folder.join("b"), [("c", tensor(&B)), ("b", b), ("w", tensor(&W))])?;
    assert_eq!(fs::read(folder.join("a"))?, fs::read(folder.join("b"))?);
    assert_eq!(*Store::open_unmapped(folder.join("b"))?.metadata(), pairs.into_iter().collect());
    Ok(())
}

#[test]
fn only_floats_are_converted_and_checksums_cover_the_result() -> Outcome {
    let folder = Folder::new();
    let options = SaveOptions::new().float_dtype(DType::F16);
    options.save(folder.join("a"), [("w", tensor(&W)), ("b", tensor(&B))])?;
    let store = OpenOptions::new().verify(true).open_unmapped(folder.join("a"))?;
    assert_eq!(store.tensor("w")?.view::<tensorfile::f16>()?[..], W.map(tensorfile::f16::from_f32));
    assert_eq!(store.tensor("b")?.view::<i16>()?[..], B);
    Ok(())
}

#[test]
fn a_file_may_hold_no_tensors() -> Outcome {
    let folder = Folder::new();
    save(folder.join("a"), Vec::<(&str, Tensor)>::new())?;
    assert!(safetensors::SafeTensors::deserialize(&fs::read(folder.join("a"))?)?.is_empty());
    assert!(Store::open_unmapped(folder.join("a"))?.is_empty());
    Ok(())
}

#[test]
fn a_save_that_fails_leaves_the_folder_as_it_was() -> Outcome {
    let folder = Folder::new();
    let (path, b) = (folder.model(), tensor(&B));
    let before = fs::read(&path)?;
    let with_key = |key| SaveOptions::new().metadata([(key, "")].into_iter().collect());

    fails(save(&path, [("x", &b), ("x", &b)]), InvalidInput, &["\"x\"", "twice"]);
    fails(save(&path, [("__metadata__", &b)]), Unsupported, &["__metadata__"]);
    fails(save(&path, [("z", tensor(&[C128::default()]))]), Unsupported, &["\"z\"", "c128", "npy"]);
    fails(with_key("tensorfile.x").save(&path, [("b", &b)]), InvalidInput, &["reserved"]);
    fails(with_key("k").save(folder.join("a.npy"), [("b", &b)]), Unsupported, &["metadata"]);
    fails(save(folder.join("a.pt"), [("b", &b)]), Unsupported, &["a.pt", ".safetensors"]);
    fails(save(folder.join("no/a"), [("b", &b)]), FileNotFound, &["no/a"]);
    fails(save(folder.path(), [("b", &b)]), InvalidInput, &["folder"]);

    let to_bytes = SaveOptions::new().float_dtype(DType::U8);
    let words = ["model.safetensors", "\"x\"", "-1.0"];
    fails(to_bytes.save(&path, [("x", tensor(&[-1f32]))]), InvalidValue, &words);
    let cancelled = SaveOptions::new().progress(Progress::new(|_, _| ControlFlow::Break(())));
    fails(cancelled.save(&path, [("b", &b)]), Cancelled, &[]);

    assert_eq!((fs::read(&path)?, folder.names()), (before, vec!["model.safetensors".to_owned()]));
    Ok(())
}

#[cfg(unix)]
mod on_unix {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode() -> Outcome {
        alone(|| {
            // SAFETY: it takes no pointers.
            unsafe { libc::umask(0o027) };
            let folder = Folder::new();
            let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
            assert_eq!(mode(folder.model()), 0o640);
            fs::set_permissions(folder.model(), fs::Permissions::from_mode(0o606))?;
            assert_eq!(mode(folder.model()), 0o606);
            Ok(())
        })
    }

    #[test]
    fn a_bare_name_is_saved_in_the_working_directory() -> Outcome {
        alone(|| {
            let folder = Folder::new();
            std::env::set_current_dir(folder.path())?;
            save("a.npy", [("data", tensor(&B))])?;
            let store = Store::open_unmapped("a.npy")?;
            std::env::set_current_dir("/")?;
            assert!(!store.is_stale());
            assert_eq!(folder.names(), ["a.npy"]);
            Ok(())
        })
    }

    #[test]
    fn saving_through_a_link_replaces_its_target_and_keeps_the_link() -> Outcome {
        let folder = Folder::new();
        let link = folder.join("latest");
        fs::create_dir(folder.join("runs"))?;
        symlink("runs/1", &link)?;
        // The first time, the link leads nowhere.
        for value in [1u8, 2] {
            save(&link, [("x", tensor(&[value]))])?;
            assert!(link.is_symlink());
            assert_eq!(stored::<u8>(&folder.join("runs/1"), "x"), [value]);
        }
        Ok(())
    }
}

#[cfg(unix)]
#[test]
fn a_loop_of_links_is_not_saved_over() -> Outcome {
    let folder = Folder::new();
    let path = folder.join("loop.npy");
    std::os::unix::fs::symlink("loop.npy", &path)?;
    let saved = tensorfile::save(&path, [("data", tensor(&B))]);
    fails(saved, tensorfile::ErrorKind::InvalidInput, &["loop of symbolic links"]);
    Ok(())
}
