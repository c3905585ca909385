//! Saving and loading trees.

use std::cell::Cell;
use std::path::Path;

use super::save::lossy::{Overflow, warn_of_casts};
use super::save::warn::Warn;
use super::{Progress, SaveOptions, Store, first_of_each};
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, error};
use crate::format::Format;
use crate::limits::{AllocBudget, expect_room};
use crate::storage::remote::Wanted;
use crate::tensor::Tensor;
use crate::tree::{Key, Tree, saved};

impl SaveOptions {
    /// Like [`save`](Self::save), for a [tree](crate::tree). Its tensors go under their
    /// [dotted names](Tree::named_tensors), where any reader finds them, and its structure and plain
    /// values go in the metadata, where [`Store::tree`] does.
    ///
    /// Formats other than safetensors take only a single tensor, or a map from text to tensors.
    pub fn save_tree(&self, path: impl AsRef<Path>, tree: &Tree<'_>) -> Result<()> {
        let path = path.as_ref();
        let tensors = tree.named_tensors().map_err(|error| error.in_file(path))?;
        self.with_shape_of(tree, path)?.save(path, tensors)
    }

    /// These options, with the structure and plain values of `tree` if the format needs them.
    pub(super) fn with_shape_of(&self, tree: &Tree<'_>, path: &Path) -> Result<Self> {
        let format = self.format.or_else(|| Format::for_path(path)).unwrap_or(Format::Safetensors);
        // Even a flat map needs its shape in safetensors, which stores tensors widest first.
        let tree_is_flat = is_flat(tree);
        let needs_shape = format == Format::Safetensors || !tree_is_flat;
        let tree = needs_shape.then(|| saved::describe(tree)).transpose()?;
        Ok(Self { tree, tree_is_flat, ..self.clone() })
    }
}

impl Store {
    /// The [tree](crate::tree) that was saved, or if none was, a map from each name to its tensor.
    /// It reads no more than [`tensor`](Self::tensor) does.
    ///
    /// Every tensor of the store is in it once, at a path that spells its name. So one that an edit
    /// has added or renamed is in the deepest map that its name leads to. One that an edit has
    /// removed is gone from its map, and is `None` in a list or a tuple.
    ///
    /// # Errors
    ///
    /// [`Conflict`](crate::ErrorKind::Conflict) if an added tensor would replace something else, or
    /// there is no map to hold it.
    pub fn tree(&self) -> Result<Tree<'static>> {
        self.arrange(self.tensors()?)
    }

    /// Like [`tree`](Self::tree), with the tensors copied as [`load`](Self::load) copies them.
    pub fn load_tree(&self, float_dtype: Option<DType>) -> Result<Tree<'static>> {
        self.arrange(self.load(float_dtype)?)
    }

    /// Like [`load_tree`](Self::load_tree), with more control. `dtype_of` gives the dtype to copy a
    /// stored one as, or `None` to leave such tensors where they are.
    ///
    /// # Errors
    ///
    /// [`Conflict`](crate::ErrorKind::Conflict) if anything was copied and a file has been written in
    /// place since the store was opened, which only a writer that no lock holds back can do.
    pub fn load_tree_with(
        &self,
        dtype_of: impl Fn(DType) -> Option<DType>,
        progress: &Progress,
    ) -> Result<Tree<'static>> {
        let copies = Cell::new(false);
        let dtype_of = |stored| dtype_of(stored).inspect(|_| copies.set(true));
        let tensors = self.load_with(dtype_of, progress);
        // A change also explains a file that seems cut short or damaged.
        let is_suspect = match &tensors {
            Ok(_) => copies.get(),
            Err(error) => matches!(error.kind(), ErrorKind::Truncated | ErrorKind::Damaged),
        };
        if is_suspect && let Some(file) = self.inventory.written_file() {
            let error = error!(Conflict, "the file was changed while it was being loaded");
            return Err(error.in_file(file.path()));
        }
        self.arrange(tensors?)
    }

    /// The one loader. Tied tensors share their copy.
    pub(super) fn load_with(
        &self,
        dtype_of: impl Fn(DType) -> Option<DType>,
        progress: &Progress,
    ) -> Result<Vec<(&str, Tensor)>> {
        // Getting a tensor may check it, which reads its bytes.
        let checked = if self.verified.is_some() { 0..self.len() } else { 0..0 };
        let _held = Wanted::of(|wanted| checked.for_each(|at| self.want(at, wanted))).read_ahead();
        let mut tensors = self.tensors()?;
        // Each is listed as a source, as a job, as a copy and as a result.
        AllocBudget::default().claim(tensors.len().saturating_mul(4 * size_of::<Tensor>()))?;
        let casts = tensors
            .iter()
            .filter_map(|(name, it)| Some((*name, it.dtype(), dtype_of(it.dtype())?)));
        warn_of_casts(casts, self.names(), &mut Warn::Log);
        let firsts = first_of_each(tensors.iter().map(|(_, tensor)| tensor.tie_key()));
        let (mut sources, mut copy_of) = (Vec::new(), Vec::new());
        for ((_, tensor), first) in tensors.iter().zip(firsts) {
            copy_of.push(copy_of.get(first).copied().unwrap_or_else(|| {
                sources.push((tensor.clone(), dtype_of(tensor.dtype())?));
                Some(sources.len() - 1)
            }));
        }
        let meter = progress.start(sources.iter().map(|(it, _)| it.byte_len() as u64).sum());
        let advance = |bytes| meter.advance(bytes);
        let copies = if Tensor::are_too_large_to_cache(&sources) {
            Tensor::uncached_copies_of(&sources, &advance)?
        } else {
            if !sources.is_empty() {
                self.prefetch_for_copying();
            }
            Tensor::copies_of(&sources, &advance)?
        };
        let overflowed = Overflow::among(&sources, &copies)?;
        let names = tensors.iter().zip(&copy_of).filter_map(|((name, _), copy)| {
            overflowed.binary_search(copy.as_ref()?).is_ok().then_some(*name)
        });
        Overflow::warn(names, &mut Warn::Log);
        for ((_, tensor), copy) in tensors.iter_mut().zip(copy_of) {
            if let Some(copy) = copy {
                *tensor = copies[copy].clone();
            }
        }
        Ok(tensors)
    }

    fn arrange(&self, tensors: Vec<(&str, Tensor)>) -> Result<Tree<'static>> {
        expect_room(4 * size_of_val(&*tensors) as u64)?;
        match &self.catalog().tree {
            Some(json) => saved::restore(json, tensors, &self.catalog().limits)
                .map_err(|error| error.in_file(self.path())),
            None => Ok(tensors.into_iter().collect()),
        }
    }
}

/// Whether the names of its tensors say all that there is to say of `tree`.
fn is_flat(tree: &Tree<'_>) -> bool {
    match tree {
        Tree::Map(map) => map
            .iter()
            .all(|(key, value)| matches!(key, Key::Text(_)) && value.as_tensor().is_some()),
        _ => tree.as_tensor().is_some(),
    }
}
