//! The tensors of a store whose names share a prefix.

use std::fmt;

use super::Store;
use crate::error::Result;
use crate::format::TensorSpec;
use crate::tensor::Tensor;

/// The tensors of a store under a dotted prefix, as one module of a model sees them. Made by
/// [`Store::scope`]. It holds a clone of the store, and errors give a tensor's whole name.
///
/// ```
/// use tensorfile::{Store, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// tensorfile::save(&path, [("layers.0.k", Tensor::from_vec(vec![0f32; 6], &[2, 3])?)])?;
///
/// let layers = Store::open_unmapped(&path)?.scope("layers");
/// let k = layers.scope(0).tensor("k")?.expect_shape(&[2, 3])?;
/// assert_eq!(k.name(), Some("layers.0.k"));
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Scope {
    store: Store,
    /// Empty, or else it ends in a dot.
    prefix: String,
}

impl Store {
    /// The tensors whose names start with `prefix` and a dot, or all of them if it is empty. It reads
    /// nothing, and there need not be any.
    pub fn scope(&self, prefix: impl fmt::Display) -> Scope {
        Scope::new(self, prefix.to_string())
    }
}

impl Scope {
    fn new(store: &Store, mut prefix: String) -> Self {
        if !prefix.is_empty() && !prefix.ends_with('.') {
            prefix.push('.');
        }
        Self { store: store.clone(), prefix }
    }

    /// A scope within this one. `prefix` may be a number, such as a layer's.
    pub fn scope(&self, prefix: impl fmt::Display) -> Self {
        Self::new(&self.store, self.whole_name(prefix))
    }

    /// Like [`Store::tensor`], for a name within the scope.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.store.tensor(&self.whole_name(name))
    }

    /// Like [`Store::spec`], for a name within the scope. The spec has the whole name.
    pub fn spec(&self, name: &str) -> Result<TensorSpec> {
        self.store.spec(&self.whole_name(name))
    }

    /// Whether a tensor in the scope is called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.store.contains(&self.whole_name(name))
    }

    /// The names in the scope, without its prefix. It looks through all of the store's.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.store.names().filter_map(|name| name.strip_prefix(&self.prefix))
    }

    /// Whether no tensor is in the scope, as past a model's last layer.
    pub fn is_empty(&self) -> bool {
        self.names().next().is_none()
    }

    /// The whole prefix, without its last dot.
    pub fn prefix(&self) -> &str {
        self.prefix.strip_suffix('.').unwrap_or_default()
    }

    /// The whole store.
    pub fn store(&self) -> &Store {
        &self.store
    }

    fn whole_name(&self, name: impl fmt::Display) -> String {
        format!("{}{name}", self.prefix)
    }
}
