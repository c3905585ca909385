//! Writers that meet a lock: they wait, give up, try again or are cancelled, and lose no work.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tensorfile::{
    DType, Draft, ErrorKind, OpenOptions, Progress, Result, SaveOptions, StoreMut, TensorSpec,
    Writer,
};

use crate::{contents, file_names, filled, scratch};

fn model(value: f32) -> [(&'static str, tensorfile::Tensor); 2] {
    ["a", "b"].map(|name| (name, filled(value, &[4])))
}

fn specs() -> [TensorSpec; 1] {
    [TensorSpec::new("a", DType::F32, &[4])]
}

fn full_writer(options: &SaveOptions, path: &Path) -> Writer {
    let mut writer = options.writer(path, specs()).unwrap();
    writer.write("a", &filled(2.0, &[4])).unwrap();
    writer
}

fn full_draft(path: &Path) -> Draft {
    // SAFETY: nothing else knows of the file.
    let mut draft = unsafe { Draft::create(path, specs()) }.unwrap();
    draft.tensor_mut("a").unwrap().view_mut::<f32>().unwrap().fill(2.0);
    draft
}

fn lock(path: &Path) -> StoreMut {
    StoreMut::open_unmapped(path).unwrap()
}

/// Calls `act` once the work has reported many times, which only a wait does.
fn during_a_wait(act: impl Fn() -> ControlFlow<()> + Send + Sync + 'static) -> Progress {
    let reports = AtomicUsize::new(0);
    Progress::new(move |_, _| match reports.fetch_add(1, Ordering::Relaxed) {
        ..90 => ControlFlow::Continue(()),
        _ => act(),
    })
}

fn releasing(lock: StoreMut) -> Progress {
    let lock = Mutex::new(Some(lock));
    during_a_wait(move || {
        drop(lock.lock().unwrap().take());
        ControlFlow::Continue(())
    })
}

#[test]
fn finish_keeps_its_file_if_the_target_is_locked() {
    type Finish = Box<dyn FnOnce() -> Result<()>>;
    let (folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, model(1.0)).unwrap();
    let (writer, draft) = (full_writer(&SaveOptions::new(), &path), full_draft(&path));
    for finish in [Box::new(|| writer.finish()) as Finish, Box::new(|| draft.finish())] {
        let (updater, error) = (lock(&path), finish().unwrap_err());
        drop(updater);
        assert_eq!(tensorfile::ops::repair(&folder).unwrap(), []);
        let kept = file_names(folder.path()).into_iter().find(|name| name.ends_with(".unsaved"));
        let kept = kept.unwrap();
        assert!(error.kind() == ErrorKind::Locked && error.to_string().contains(&kept), "{error}");
        let kept = folder.path().join(kept);
        assert_eq!((contents(&path)["a"][0], contents(&kept)["a"][0]), (1.0, 2.0));
        fs::remove_file(kept).unwrap();
    }
}

#[test]
fn try_finish_can_be_called_again() {
    let (folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, model(1.0)).unwrap();
    let (mut writer, mut draft) = (full_writer(&SaveOptions::new(), &path), full_draft(&path));
    let updater = lock(&path);
    assert_eq!(writer.try_finish().unwrap_err().kind(), ErrorKind::Locked);
    assert_eq!(draft.try_finish().unwrap_err().kind(), ErrorKind::Locked);
    drop(updater);

    writer.try_finish().unwrap();
    assert_eq!(contents(&path)["a"], [2.0; 4]);
    tensorfile::save(&path, model(1.0)).unwrap();
    draft.try_finish().unwrap();
    assert_eq!((contents(&path)["a"][0], file_names(folder.path()).len()), (2.0, 1));

    // The file is no longer theirs to change.
    assert!(draft.tensor_mut("a").is_err() && writer.write("a", &filled(0.0, &[0])).is_err());
    drop(lock(&path));
}

#[test]
fn a_file_that_met_a_lock_outlives_its_writer_unless_it_is_discarded() {
    let (folder, path) = scratch("model.safetensors");
    tensorfile::save(&path, model(1.0)).unwrap();
    let (mut writer, mut draft) = (full_writer(&SaveOptions::new(), &path), full_draft(&path));
    let _updater = lock(&path);
    assert!(writer.try_finish().is_err() && draft.try_finish().is_err());
    drop(writer);
    draft.discard();
    let names = file_names(folder.path());
    assert!(names.len() == 2 && names[1].ends_with(".unsaved"), "{names:?}");
}

#[test]
fn an_incomplete_writer_can_go_on_after_try_finish() {
    let (_folder, path) = scratch("model.safetensors");
    let mut writer = Writer::create(&path, specs()).unwrap();
    assert_eq!(writer.try_finish().unwrap_err().kind(), ErrorKind::ShapeMismatch);
    writer.write("a", &filled(2.0, &[4])).unwrap();
    writer.finish().unwrap();
}

#[test]
fn a_save_waits_gives_up_or_is_cancelled() {
    for most in [u64::MAX, 16] {
        let (folder, path) = scratch("model.safetensors");
        let options = SaveOptions::new().max_shard_size(most);
        options.save(&path, model(1.0)).unwrap();
        let (names, updater) = (file_names(folder.path()), lock(&path));
        let waiting = options.clone().wait_for_lock(true);

        let brief = options.lock_timeout(Duration::from_millis(10));
        assert_eq!(brief.save(&path, model(2.0)).unwrap_err().kind(), ErrorKind::Locked);
        let cancelled = waiting.clone().progress(during_a_wait(|| ControlFlow::Break(())));
        assert_eq!(cancelled.save(&path, model(2.0)).unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(file_names(folder.path()), names);

        waiting.progress(releasing(updater)).save(&path, model(2.0)).unwrap();
        assert_eq!((contents(&path)["a"][0], file_names(folder.path())), (2.0, names));
    }
}

#[test]
fn an_edit_waits_as_it_was_opened_to() {
    let (folder, path) = scratch("model.safetensors");
    let output = folder.path().join("output.safetensors");
    [&path, &output].iter().for_each(|path| tensorfile::save(path, model(1.0)).unwrap());
    let mut edit = OpenOptions::new().wait_for_lock(true).edit(&path).unwrap();
    edit.set("a", filled(2.0, &[4]));
    edit.set_progress(releasing(lock(&output)));
    edit.commit_to(&output).unwrap();
    assert_eq!(contents(&output)["a"], [2.0; 4]);
}

#[cfg(unix)]
#[test]
fn the_wait_for_a_folder_can_be_cancelled_and_has_a_timeout() {
    for most in [u64::MAX, 16] {
        let (folder, path) = scratch("model.safetensors");
        let held = fs::File::open(&folder).unwrap();
        held.lock().unwrap();
        let options = SaveOptions::new().max_shard_size(most);
        let cancelled = options.clone().progress(during_a_wait(|| ControlFlow::Break(())));
        assert_eq!(cancelled.save(&path, model(1.0)).unwrap_err().kind(), ErrorKind::Cancelled);
        let brief = options.lock_timeout(Duration::from_millis(10));
        assert_eq!(brief.save(&path, model(1.0)).unwrap_err().kind(), ErrorKind::Locked);
        assert_eq!(file_names(folder.path()), [""; 0]);
    }
}
