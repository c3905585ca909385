//! A store in which some tensors are computed from the tensors of another, as dequantized ones are.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Fallback, Meter, Part, Store};
use crate::error::Result;
use crate::format::{Catalog, Entry, Placement};
use crate::tensor::Tensor;

/// A computed tensor, which takes the place of the first of its inputs.
pub(crate) struct Derived {
    pub name: String,
    pub tensor: Tensor,
    /// The entries that it is computed from.
    pub inputs: Vec<usize>,
}

/// What a store's computed tensors come from.
pub(super) struct Derivation {
    stored: Store,
    /// By the number of a computed entry, the entries of `stored` that it reads.
    inputs: HashMap<usize, Vec<usize>>,
}

impl Store {
    /// A store of the `kept` entries, which stay in their files as they were, and the `derived` ones.
    pub(crate) fn with_derived(self, kept: &[usize], derived: Vec<Derived>) -> Result<Self> {
        let (old, mut parts) = (self.catalog(), self.parts.to_vec());
        let mut catalog = Catalog::of_len(old.format, u64::MAX, &old.limits);
        catalog.metadata = old.metadata.clone();
        let mut all: Vec<_> = kept.iter().map(|&index| (index, None)).collect();
        all.extend(derived.into_iter().map(|derived| (derived.inputs[0], Some(derived))));
        all.sort_by_key(|&(index, _)| index);

        let (mut renumbered, mut all_inputs) = (HashMap::new(), HashMap::new());
        for (index, derived) in all {
            let Some(Derived { name, tensor, inputs }) = derived else {
                let new = catalog.adopt(old, index, old.file(index))?;
                let target = old.alias_target(index).and_then(|target| renumbered.get(&target));
                catalog.aliases.extend(target.map(|&target| (new, target)));
                renumbered.insert(index, new);
                continue;
            };
            let (dtype, shape, stored) = (tensor.dtype(), tensor.shape(), tensor.layout().span());
            let placement = Placement::of(&tensor);
            let entry = Entry { name: &name, dtype, shape, stored, placement: Some(&placement) };
            all_inputs.insert(catalog.push_in_file(entry, parts.len())?, inputs);
            parts.push(Part {
                buffer: tensor.buffer().clone(),
                fallback: Some(Fallback::Dequantized),
            });
        }
        old.unreadable().try_for_each(|(name, why)| catalog.push_unreadable(name, &why))?;
        catalog.copy_unread(old);

        let mut inventory = self.inventory.with_catalog(catalog);
        inventory.origins.resize(parts.len().max(inventory.origins.len()), None);
        let derivation = Some(Arc::new(Derivation { stored: self, inputs: all_inputs }));
        Ok(Self { derivation, ..Self::new(inventory, parts, false) })
    }

    /// The tensors as the files have them. Its parts are the first of this store's.
    pub(crate) fn stored(&self) -> &Self {
        self.derivation.as_ref().map_or(self, |derivation| &derivation.stored)
    }

    pub(crate) fn is_derived(&self) -> bool {
        self.derivation.is_some()
    }

    /// Checks what a computed entry is computed from, and says whether all of that has checksums.
    pub(super) fn verify_inputs(&self, index: usize) -> Result<bool> {
        let Some(inputs) = self.derivation.as_ref().and_then(|all| all.inputs.get(&index)) else {
            return Ok(false);
        };
        let verify = |all, &input| Ok(all & self.stored().verify_at(input, &Meter::silent())?);
        inputs.iter().try_fold(true, verify)
    }
}

impl Placement {
    /// How a tensor lies within the bytes that it spans.
    pub(super) fn of(tensor: &Tensor) -> Self {
        Self {
            byte_order: tensor.byte_order(),
            skip: tensor.layout().offset() - tensor.layout().span().start,
            strides: (!tensor.is_contiguous()).then(|| tensor.strides().to_vec()),
            numpy_descr: tensor.numpy_descr().map(Into::into),
            ..Self::default()
        }
    }
}
