//! What the fuzz targets share: small limits, and the uses to which they put whatever opens.
//!
//! Any error is a fine answer. A panic, a hang, a large allocation or two ways of reading that
//! disagree is a find.

pub mod wrap;

use std::fmt::{Debug, Display, Write as _};
use std::path::PathBuf;

use tensorfile::ops::{self, ConvertOptions, VerifyOptions};
use tensorfile::tree::Tree;
use tensorfile::{DType, Format, Limits, OpenOptions, Progress, Result, Source, Store, TensorRef};

/// Splits an input that stands for several things. `seeds.py` joins with the same bytes.
const SEPARATOR: &[u8] = b"\n\xa5cut\xa5\n";

/// Low enough that nothing within them comes near the fuzzer's caps on memory and time.
pub fn limits() -> Limits {
    let mut limits = Limits::default();
    limits.header_bytes = 1 << 18;
    limits.tensors = 64;
    limits.inflated_bytes = 1 << 16;
    limits.broadcast_elements = 1 << 12;
    limits
}

pub fn options() -> OpenOptions {
    OpenOptions::new().limits(limits())
}

/// The first `N` parts of an input. Those that it lacks are empty.
pub fn parts<const N: usize>(mut input: &[u8]) -> [&[u8]; N] {
    std::array::from_fn(|_| {
        let end = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        let part = &input[..end.unwrap_or(input.len())];
        input = end.map_or(&[][..], |end| &input[end + SEPARATOR.len()..]);
        part
    })
}

/// A folder that is removed when dropped.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn with(files: &[(&str, &[u8])]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, bytes) in files {
            let path = folder.join(name);
            if name.contains('/') {
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            }
            std::fs::write(path, bytes).unwrap();
        }
        folder
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

/// Formats a value, or the error that came in its place.
pub fn show<T: Debug>(outcome: Result<T>) -> Option<T> {
    match &outcome {
        Ok(value) => write!(Discard, "{value:?}").unwrap(),
        Err(error) => display(error),
    }
    outcome.ok()
}

fn display(value: &impl Display) {
    write!(Discard, "{value}").unwrap();
}

struct Discard;

impl std::fmt::Write for Discard {
    fn write_str(&mut self, _: &str) -> std::fmt::Result {
        Ok(())
    }
}

/// Opens bytes as a file called `name`, and uses all of it.
pub fn use_file(name: &str, bytes: &[u8]) {
    use_source(Source::bytes(bytes.to_vec()).named(name));
}

/// Checks a zip against its checksums, and then uses it without them, so that changed members are
/// read too.
pub fn use_zip(name: &str, bytes: &[u8]) {
    if let Some(store) = show(options().open_unmapped(Source::bytes(bytes.to_vec()).named(name))) {
        show(ops::verify(&store, &VerifyOptions::new()));
    }
    use_file(name, &wrap::without_zip_checksums(bytes));
}

pub fn use_source<'s>(source: impl Into<Source<'s>>) {
    if let Some(store) = show(options().open_unmapped(source)) {
        use_store(&store);
    }
}

pub fn use_store(store: &Store) {
    store.metadata().iter().for_each(|(_, value)| display(value));
    store.unreadable().for_each(|(_, why)| display(&why));
    show(ops::list(store));
    show(ops::verify(store, &VerifyOptions::new().finite(true)));
    for name in store.names() {
        use_tensor(&store.tensor(name).expect("a listed tensor can be had"));
    }
    if let Some(tree) = show(store.tree()) {
        show(tree.pack().map(|packed| packed.byte_len()));
    }
    convert(store);
}

pub fn use_tensor(tensor: &TensorRef<'_>) {
    display(tensor);
    show(ops::preview(tensor));
    show(ops::statistics(tensor, &Progress::default()));
    for dtype in [DType::F32, DType::BF16, DType::I64] {
        show(tensor.to_dtype(dtype));
    }
    if let Some(transposed) = show(tensor.transpose(0, tensor.shape().len().saturating_sub(1))) {
        show(bytes_of(&transposed));
    }
    let Ok(whole) = bytes_of(tensor) else { return };
    assert_eq!(whole.len(), tensor.byte_len());
    if let Some(last) = tensor.shape().first().and_then(|rows| rows.checked_sub(1)) {
        let rows = [tensor.select(0, last), tensor.gather(&[last])];
        for row in rows.into_iter().filter_map(|row| show(row.and_then(|row| bytes_of(&row)))) {
            assert!(whole.ends_with(&row), "the last row is not the end of the tensor");
        }
    }
}

pub fn use_tree(tree: &Tree<'_>) {
    tree.leaves().filter_map(Tree::as_tensor).for_each(use_tensor);
    show(tree.named_tensors());
    if let Ok(packed) = tree.pack().and_then(|packed| packed.to_vec()) {
        let unpacked = Tree::unpack(&packed).expect("what we pack unpacks");
        assert_eq!(unpacked.pack().unwrap().to_vec().unwrap(), packed);
    }
}

/// Row-major and little-endian.
pub fn bytes_of(tensor: &TensorRef<'_>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    tensor.write_to(tensor.dtype(), &mut bytes).map(|()| bytes)
}

/// Each format either refuses the store, or is written as a file that opens with the same tensors.
fn convert(store: &Store) {
    // One format for each input keeps the fuzzer quick.
    let choice = store.names().map(str::len).sum::<usize>() + store.metadata().len();
    let format = Format::WRITABLE[choice % Format::WRITABLE.len()];
    let folder = Folder::with(&[]);
    let path = folder.join(&format!("converted.{format}"));
    if show(ops::convert(store, &path, &ConvertOptions::new(), |_| {})).is_none() {
        return;
    }
    let converted = Store::open_unmapped(&path).expect("what we write opens");
    assert_eq!(converted.len(), store.len());
    for name in store.names() {
        let before = store.tensor(name).unwrap();
        let after = converted.tensor(if format == Format::Npy { "data" } else { name }).unwrap();
        assert_eq!(after.len(), before.len());
        if after.dtype() == before.dtype() {
            assert_eq!(bytes_of(&after).unwrap(), bytes_of(&before).unwrap());
        }
    }
}
