//! What a write refuses to lose, and what it warns of.

use std::fs;
use std::path::Path;

use super::plan::WritePlan;
use super::warn::Warn;
use crate::error::{Result, bail};
use crate::format::Unread;

impl WritePlan<'_, '_> {
    /// Fails if the write would destroy what the caller has not given up.
    pub fn check(&self) -> Result<()> {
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
        let mut unread = self.unread();
        if let Some(first) = unread.next() {
            warn.loss(match unread.count() {
                0 => format!("left out: {first}"),
                more => format!("left out: {first}, and those in {more} more places"),
            });
        }
    }

    fn unread(&self) -> impl Iterator<Item = Unread> {
        self.target.source.into_iter().flat_map(|source| source.unread())
    }
}
