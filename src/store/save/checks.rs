//! What a write refuses to lose, and what it warns of.

use std::fs;
use std::path::Path;

use super::pending::Pending;
use super::plan::WritePlan;
use super::target::is_sharded;
use super::warn::Warn;
use crate::error::{Result, bail};
use crate::format::{Format, Unread};
use crate::model::names::{ADAPTER, WeightsName};
use crate::store::shadow;

impl WritePlan<'_, '_> {
    /// Fails if the write would destroy what the caller has not given up.
    pub fn check(&self) -> Result<()> {
        self.target.check_vacant()?;
        if self.strands_quantized_shards() {
            bail!(
                InvalidInput,
                "the quantized shards would stay beside this file, and one config.json cannot \
                 describe both; name the folder to replace them, or write to another folder"
            );
        }
        let real = |path: &Path| fs::canonicalize(path).ok();
        let is_replaced = |unread: &Unread| {
            let file = unread.file.as_deref().and_then(real);
            self.target.is_source || (file.is_some() && file == real(&self.target.file))
        };
        match self.unread().find(is_replaced).filter(|_| !self.options.drops_unread) {
            Some(unread) => bail!(
                InvalidInput,
                "replacing the file would drop {}; write to another path, or pass `--drop-unread` \
                 (`drop_unread=True`)",
                Unread { file: None, ..unread }
            ),
            None => Ok(()),
        }
    }

    /// Warns of what the new files will lack.
    pub(super) fn warn_of_losses(&self, warn: &mut Warn<'_>) {
        if let Some(extras) = self.files.iter().find_map(|file| file.omitted) {
            warn.loss(format!(
                "the header is too full to record {extras}; smaller shards have room"
            ));
        }
        if self.index.is_some()
            && WeightsName::of(&self.target.file).is_some_and(|name| name.stem() == ADAPTER)
        {
            warn.other("peft does not load an adapter that is in shards".to_owned());
        }
        let mut unread = self.unread();
        if let Some(first) = unread.next() {
            warn.loss(match unread.count() {
                0 => format!("left out: {first}"),
                more => format!("left out: {first}, and those in {more} more places"),
            });
        }
    }

    /// Gives what warns of other models that the commit affected, to be called once it is done.
    pub(super) fn other_models(&self) -> impl FnOnce(&mut Warn<'_>) + use<> {
        let target = &self.target;
        let old =
            [Some(&target.file), self.index.as_ref().map(|_| &target.index)].into_iter().flatten();
        // To save over a file is routine.
        let replaced = old
            .filter(|_| target.source.is_some() && !target.is_source)
            .find(|path| path.exists())
            .cloned();
        let is_plain_file =
            target.format == Format::Safetensors && self.index.is_none() && !target.is_index;
        let shadowing = (is_plain_file && target.index.exists() && !self.is_plain_join())
            .then(|| target.file.clone());
        move |warn| {
            if let Some(path) = replaced {
                warn.replace(format!(
                    "replaced the model at {}; `--no-clobber` (`no_clobber`) would refuse to",
                    path.display()
                ));
            }
            let written = shadowing.and_then(|file| shadow::open(&file, Default::default()).ok());
            written.iter().filter_map(shadow::conflict).for_each(|conflict| warn.replace(conflict));
        }
    }

    /// Whether a dequantized plain file would take the config of the shards that it came from.
    fn strands_quantized_shards(&self) -> bool {
        let Self { target, options, .. } = self;
        let is_plain_file = self.index.is_none() && !target.is_index;
        let drops_scheme = !options.weights_only && !options.config.removed_keys.is_empty();
        is_plain_file && drops_scheme && target.is_source && target.source.is_some_and(is_sharded)
    }

    /// Whether the tensors are just those of the shards that the file goes beside.
    fn is_plain_join(&self) -> bool {
        let source = self.target.source.filter(|_| self.target.is_source);
        source.filter(|source| source.inventory().index.is_some()).is_some_and(|source| {
            let is_same = |tensor: &Pending<'_>| {
                tensor
                    .unchanged_entry()
                    .is_some_and(|at| source.catalog().entry(at).spec() == tensor.spec)
            };
            self.tensors().all(is_same)
                && self.tensors().flat_map(Pending::names).count() == source.len()
        })
    }

    fn unread(&self) -> impl Iterator<Item = Unread> {
        self.target.source.into_iter().flat_map(|source| source.unread())
    }
}
