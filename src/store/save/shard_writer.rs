//! Streaming tensors into new shards.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;

use super::commit::{ShardCommit, names};
use super::file_writer::{FileWriter, State};
use super::plan::shard_lengths;
use super::target::Target;
use super::{SaveOptions, check_specs, total_len};
use crate::error::{Error, ErrorKind, Result, error};
use crate::format::{Format, INDEX_SUFFIX, Plan, ShardIndex, TensorSpec};
use crate::storage::{Locking, Replacement, disk};
use crate::store::Meter;
use crate::tensor::TensorRef;

/// A shard is open only from its first write to its last, so there may be any number of them.
pub(super) struct ShardWriter {
    target: Target<'static>,
    shards: Vec<Shard>,
    /// The number of each tensor's shard.
    shard_of: IndexMap<String, usize>,
    index_json: Vec<u8>,
    /// `None` once it has succeeded.
    commit: Option<ShardCommit>,
    /// An index under another name, which keeps the shards while the target is locked.
    kept_index: Option<PathBuf>,
    meter: Arc<Meter>,
    locking: Locking,
    state: State,
}

enum Shard {
    Planned(Vec<TensorSpec>, Plan),
    /// With the number of bytes that it still lacks.
    Open(Box<FileWriter>, u64),
    Added,
}

impl ShardWriter {
    pub fn new(
        options: &SaveOptions,
        target: Target<'static>,
        specs: Vec<TensorSpec>,
        most: u64,
    ) -> Result<Self> {
        check_specs(&specs, 0)?;
        Replacement::target_of(&target.file)?;
        let sizes = specs.iter().map(TensorSpec::byte_len).collect::<Result<Vec<_>>>()?;
        let (lengths, total) = (shard_lengths(sizes, most)?, total_len(&specs)?);
        let (mut specs, mut shards, mut shard_of) =
            (specs.into_iter(), Vec::new(), IndexMap::new());
        for (number, length) in lengths.into_iter().enumerate() {
            let specs = Vec::from_iter(specs.by_ref().take(length));
            shard_of.extend(specs.iter().map(|spec| (spec.name.clone(), number)));
            let plan = options.plan(Format::Safetensors, &specs, &[])?;
            shards.push(Shard::Planned(specs, plan));
        }

        let (meter, count) = (Arc::new(options.progress.start(total)), shards.len());
        let wait = meter.lock_wait(options.locking);
        let commit = ShardCommit::begin(&target.index, (0..count).collect(), count, wait)?;
        let mut index = ShardIndex::default();
        index.total_size = Some(total);
        let entry = |(name, &number): (&String, _)| (name.clone(), commit.name(number).to_owned());
        index.weight_map.extend(shard_of.iter().map(entry));
        Ok(Self {
            target,
            shards,
            shard_of,
            index_json: index.to_json()?,
            commit: Some(commit),
            kept_index: None,
            meter,
            locking: options.locking,
            state: State::Open,
        })
    }

    pub fn write(&mut self, name: &str, part: &TensorRef<'_>) -> Result<()> {
        self.state.check_open()?;
        let Some(&number) = self.shard_of.get(name) else {
            return Err(Error::unknown_name("tensor", name, self.shard_of.keys().map(|it| &**it)));
        };
        let Some((writer, missing)) = self.open(number)? else {
            let full =
                || error!(ShapeMismatch, "{} elements were given, but it is full", part.len());
            return part.is_empty().then_some(()).ok_or_else(|| full().in_tensor(name));
        };
        *missing -= writer.write(name, part)?;
        if *missing == 0 { self.add(number) } else { Ok(()) }
    }

    pub fn try_finish(&mut self) -> Result<()> {
        if self.state != State::Synced {
            self.state.check_open()?;
            (0..self.shards.len()).try_for_each(|number| self.add(number))?;
        }
        self.remove_kept_index()?;
        let (commit, target) = (self.commit.as_mut().expect("it is not finished"), &self.target);
        let outcome = commit.try_finish(&self.index_json, Some(&target.file), || Ok(()));
        self.state = match &outcome {
            Err(error) if matches!(error.kind(), ErrorKind::Locked | ErrorKind::Cancelled) => {
                State::Synced
            }
            Err(error) if !error.is_committed() => State::Broken,
            _ => State::Finished,
        };
        self.commit.take_if(|_| self.state == State::Finished);
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Locked => self.keep_shards(error),
            _ => error,
        })
    }

    pub fn discard(mut self) {
        let _harmless_if_left = self.remove_kept_index();
    }

    /// The shard's writer and the bytes that it lacks, unless it has been added.
    fn open(&mut self, number: usize) -> Result<Option<(&mut FileWriter, &mut u64)>> {
        let commit = self.commit.as_ref().expect("it is not finished");
        let shard = &mut self.shards[number];
        *shard = match std::mem::replace(shard, Shard::Added) {
            Shard::Planned(specs, plan) => {
                self.state = State::Broken;
                let path = self.target.index.with_file_name(commit.name(number));
                let (missing, meter) = (total_len(&specs)?, self.meter.clone());
                let writer =
                    FileWriter::new(&path, Format::Safetensors, specs, plan, meter, self.locking)?;
                self.state = State::Open;
                Shard::Open(writer.into(), missing)
            }
            other => other,
        };
        Ok(if let Shard::Open(writer, missing) = shard { Some((writer, missing)) } else { None })
    }

    /// Syncs and closes a shard that is complete, and hands it to the commit.
    fn add(&mut self, number: usize) -> Result<()> {
        let Some((writer, _)) = self.open(number)? else { return Ok(()) };
        let checksums = writer.checksums()?;
        self.state = State::Broken;
        if let (Shard::Open(writer, _), Some(commit)) =
            (std::mem::replace(&mut self.shards[number], Shard::Added), &mut self.commit)
        {
            commit.add(number, writer.stage_with(&checksums)?)?;
        }
        self.state = State::Open;
        Ok(())
    }

    /// No clean-up removes a shard that some index names.
    fn keep_shards(&mut self, locked: Error) -> Error {
        let extension = format!("{}.unsaved{INDEX_SUFFIX}", names::new_tag());
        let path = self.target.file.with_added_extension(extension);
        let kept = Replacement::begin(&path).and_then(|mut index| {
            index.file().write_at(0, &self.index_json)?;
            index.sync()?;
            index.try_install()?;
            self.kept_index = Some(path.clone());
            index.sync_folder()
        });
        match kept {
            Ok(()) => locked.noting(&format!("the new model is complete and was kept as {path:?}")),
            Err(_) => locked,
        }
    }

    fn remove_kept_index(&mut self) -> Result<()> {
        self.kept_index
            .iter()
            .filter(|path| path.exists())
            .try_for_each(|path| disk::remove(path))?;
        self.kept_index = None;
        Ok(())
    }
}
