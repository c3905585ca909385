//! What an edit does to the model beyond the tensors that it was told to change: to those that are
//! tied to them, and to `config.json`.

use std::collections::BTreeMap;

use super::Edit;
use crate::error::Result;
use crate::format::Format;
use crate::model::config::{CONFIG, Config};
use crate::model::ties::{is_embedding, is_embedding_tie, is_output};
use crate::store::save::warn::{Warn, few};
use crate::store::{Meter, crc32_of, first_of_each};

impl Edit<'_> {
    /// Where one of some tied tensors has changed, makes the others follow it if the tie is to be
    /// kept, and otherwise warns. Only safetensors `holds_ties`.
    pub(super) fn settle_ties(&mut self, holds_ties: bool) -> Result<()> {
        let is_changed = |slot: usize| {
            self.tensors[slot].as_ref().is_some_and(|tensor| tensor.unchanged_entry().is_none())
        };
        if !(0..self.tensors.len()).any(is_changed) {
            return Ok(());
        }
        let config = self.source.inventory().absolute_path().map(|own| own.with_file_name(CONFIG));
        let is_declared =
            config.and_then(|path| Config::read(&path)).is_some_and(|c| c.ties_embeddings());

        let (mut kept, mut untied) = (Vec::new(), Vec::new());
        for entries in self.tied_entries(is_declared, &is_changed)? {
            let names = entries.iter().map(|&entry| self.source.catalog().name(entry));
            let keeps = self.keeps_ties || (is_declared && is_embedding_tie(names));
            let mut slots: Vec<_> =
                entries.iter().filter_map(|&entry| self.successor(entry)).collect();
            slots.sort_unstable();
            slots.dedup();
            let (changed, others): (Vec<_>, Vec<_>) =
                slots.into_iter().partition(|&at| is_changed(at));
            match changed[..] {
                [] => {}
                [only] if keeps && holds_ties => kept.push((only, others)),
                _ => untied.extend(others),
            }
        }
        let untied = untied.iter().filter_map(|&slot| self.tensors[slot].as_ref());
        if let Some(names) = few(untied.map(|tensor| tensor.spec.name())) {
            Warn::Log.loss(format!(
                "a tied tensor was changed, so the tie is broken and the old values stay in \
                 {names}; in safetensors, `--keep-ties` (`keep_ties=True`) keeps it"
            ));
        }
        for (changed, others) in kept {
            let others = others.into_iter().filter_map(|slot| self.tensors[slot].take());
            let names: Vec<_> = others.map(|tensor| tensor.spec.name).collect();
            self.tensors[changed].iter_mut().for_each(|tensor| tensor.aliases.clone_from(&names));
        }
        Ok(())
    }

    /// The rows that the token embedding had and will have, if they differ.
    pub(super) fn resized_vocabulary(&self) -> Option<(usize, usize)> {
        let tensors = self.tensors.iter().flatten();
        let mut sizes = tensors.filter_map(|tensor| {
            let name = tensor.names().find(|name| is_embedding(name))?;
            Some((*self.source.spec(name).ok()?.shape.first()?, *tensor.spec.shape.first()?))
        });
        sizes.find(|(old, new)| old != new)
    }

    /// The slot of what an entry has become, or else of the tensor that has taken its name.
    fn successor(&self, entry: usize) -> Option<usize> {
        let by_name = || self.by_name.get(self.source.catalog().name(entry)).copied();
        self.tensors[entry].as_ref().map(|_| entry).or_else(by_name)
    }

    /// The source's sets of tied entries. Many models store a declared tie as two equal tensors.
    fn tied_entries(
        &self,
        is_declared: bool,
        is_changed: &dyn Fn(usize) -> bool,
    ) -> Result<Vec<Vec<usize>>> {
        let (source, catalog) = (&self.source, self.source.catalog());
        let all = 0..catalog.len();
        let mut firsts = match source.format() {
            Format::Torch => {
                let tensors: Vec<_> = all.clone().map(|at| source.tensor_at(at).ok()).collect();
                first_of_each(tensors.iter().map(|tensor| tensor.as_ref()?.tie_key()))
            }
            _ => all.clone().map(|at| catalog.alias_target(at).unwrap_or(at)).collect(),
        };
        let named = |test: fn(&str) -> bool| all.clone().filter(move |&at| test(catalog.name(at)));
        let crc32 = |at| crc32_of(&source.tensor_at(at)?, &Meter::silent());
        for output in named(is_output).filter(|_| is_declared) {
            for embedding in named(is_embedding) {
                let (a, b) = (catalog.entry(output), catalog.entry(embedding));
                let (from, to) = (firsts[output], firsts[embedding]);
                if from != to
                    && (a.dtype, a.shape) == (b.dtype, b.shape)
                    && [output, embedding]
                        .iter()
                        .any(|&at| self.successor(at).is_some_and(is_changed))
                    && crc32(output)? == crc32(embedding)?
                {
                    firsts.iter_mut().filter(|first| **first == from).for_each(|first| *first = to);
                }
            }
        }
        let mut sets = BTreeMap::new();
        for (at, first) in firsts.into_iter().enumerate().filter(|(at, first)| at != first) {
            sets.entry(first).or_insert_with(|| vec![first]).push(at);
        }
        Ok(sets.into_values().collect())
    }
}
