//! A save in two steps: copy the tree now, and write it later or on another thread.

use std::path::{self, Path, PathBuf};

use super::SaveOptions;
use super::pending::Pending;
use super::plan::WritePlan;
use super::target::{Caller, Target, blame};
use super::warn::Warn;
use crate::error::{IoContext, Result};
use crate::store::{Progress, first_of_each};
use crate::tensor::Tensor;
use crate::tree::Tree;

/// A copy of all that one save needs. It borrows nothing, so it can be saved on another thread
/// while the original changes. [`SaveOptions::snapshot`] makes one.
#[derive(Debug)]
#[must_use = "nothing is written until it is saved"]
pub struct Snapshot {
    options: SaveOptions,
    path: PathBuf,
    tensors: Vec<(String, Tensor)>,
    byte_len: u64,
}

impl SaveOptions {
    /// The first half of [`save_tree`](Self::save_tree): refuses what the format cannot hold, and
    /// copies the tree into memory on several threads. Tied tensors share their copy, and a relative
    /// path is resolved now. It writes nothing, and [`progress`](Self::progress) reports the copying.
    ///
    /// ```
    /// use tensorfile::{Progress, SaveOptions, Store, TensorRef};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// let mut weights = [1f32, 2.0];
    /// let snapshot = SaveOptions::new().snapshot(&path, &TensorRef::from_slice(&weights, &[2])?.into())?;
    /// let saving = std::thread::spawn(|| snapshot.save(Progress::default()));
    /// weights.fill(0.0);
    ///
    /// saving.join().unwrap()?;
    /// assert_eq!(Store::open_unmapped(&path)?.tensor("data")?.to_vec::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn snapshot(&self, path: impl AsRef<Path>, tree: &Tree<'_>) -> Result<Snapshot> {
        let path = path.as_ref();
        Snapshot::new(self, path, tree).map_err(|error| blame(error, path))
    }
}

impl Snapshot {
    fn new(options: &SaveOptions, path: &Path, tree: &Tree<'_>) -> Result<Self> {
        let named = tree.named_tensors()?;
        let options = options.with_shape_of(tree, path)?;
        // A dry run. The save itself gives the warnings.
        let target =
            Target::choose(path, Caller::Save, None, &options, &mut Warn::Callback(&mut |_| ()))?;
        let given = named.iter().map(|(name, tensor)| (name.clone(), (*tensor).clone()));
        WritePlan::new(&options, target, Pending::all_given(given.collect()))?;
        let path = path::absolute(path).while_trying("resolve the path")?;

        let firsts = first_of_each(named.iter().map(|(_, tensor)| tensor.tie_key()));
        let (mut sources, mut copy_of) = (Vec::new(), Vec::new());
        for (&(_, tensor), first) in named.iter().zip(firsts) {
            copy_of.push(copy_of.get(first).copied().unwrap_or_else(|| {
                sources.push((tensor.clone(), tensor.dtype()));
                sources.len() - 1
            }));
        }
        let data_len = sources.iter().map(|(tensor, _)| tensor.byte_len() as u64).sum();
        let meter = options.progress.start(data_len);
        let copies = Tensor::copies_of(&sources, &|bytes| meter.advance(bytes))?;
        let tensors =
            named.into_iter().zip(copy_of).map(|((name, _), at)| (name, copies[at].clone()));
        Ok(Self {
            byte_len: data_len + options.tree.as_ref().map_or(0, |shape| shape.len() as u64),
            options: options.progress(Progress::default()),
            path,
            tensors: tensors.collect(),
        })
    }

    /// The bytes that its tensors and plain values take.
    pub fn byte_len(&self) -> u64 {
        self.byte_len
    }

    /// Writes the file that [`save_tree`](SaveOptions::save_tree) would have, and blocks until it is
    /// durable. `progress` reports the bytes written.
    pub fn save(self, progress: Progress) -> Result<()> {
        self.options.progress(progress).save(self.path, self.tensors)
    }
}
