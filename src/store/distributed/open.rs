//! Opening a checkpoint's files, and making a store of what they describe.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::chunks::{Chunks, DataFile, DataFiles};
use super::files::{self, Layout};
use super::state::Saved;
use super::{Checkpoint, has_current_manifest, unless_salvaging, values};
use crate::error::{ErrorKind, IoContext, Result, bail, error};
use crate::format::distributed::manifest::MANIFEST;
use crate::format::distributed::{ChunkIndex, Item, Location, is_sharding_key};
use crate::format::{Catalog, Format, Metadata};
use crate::limits::within;
use crate::storage::remote::Wanted;
use crate::storage::{Access, FileSystem, Origin};
use crate::store::open::{Files, Opener};
use crate::store::{Fallback, Store, StoreBuilder};

/// A checkpoint's files, open and parsed. Nothing has yet checked that their chunks fit together.
pub(super) struct Parsed {
    pub index: ChunkIndex,
    /// In the order of the index's.
    pub files: Files,
    /// Of the files that only describe the others, and have been closed.
    pub descriptions: Vec<Origin>,
    pub metadata: Metadata,
    /// What our manifest adds.
    pub saved: Option<Saved>,
}

impl Opener<'_> {
    fn finds_checkpoints(&self) -> bool {
        self.options.variant.is_none() && self.options.headerless.is_none()
    }

    /// For a folder that was found to have none: whether a commit has come since.
    pub(in crate::store) fn has_gained_manifest(&self, folder: &Path) -> bool {
        self.finds_checkpoints()
            && self.file_system.is_local()
            && has_current_manifest(self.file_system, folder).unwrap_or(false)
    }

    /// Opens the checkpoint that `path` means, if it means one and not the `resolved` model.
    pub(in crate::store) fn open_checkpoint(
        &self,
        path: &Path,
        resolved: &Result<PathBuf>,
    ) -> Result<Option<Store>> {
        if !self.finds_checkpoints() {
            return Ok(None);
        }
        let found = files::find(self.file_system, path, resolved);
        let is_ours = matches!(found, Ok(Some((_, Layout::Manifest(_)))));
        let open = |(folder, layout): (PathBuf, _)| self.open_layout(path, &folder, layout);
        match found.and_then(|found| found.map(open).transpose()) {
            Err(_) if !is_ours && self.has_gained_manifest(path) => {
                open((path.to_owned(), Layout::Manifest([MANIFEST.to_owned()]))).map(Some)
            }
            opened => opened,
        }
    }

    fn open_layout(&self, path: &Path, folder: &Path, layout: Layout) -> Result<Store> {
        if self.access == Access::Update {
            bail!(ReadOnly, "a distributed checkpoint cannot be updated; `convert` it first");
        }
        // A file that is there blames itself for one that is not, as an index does.
        let first = folder.join(&layout.names()[0]);
        let parsed = unless_salvaging(self.options.salvage, layout.check_complete())
            .and_then(|()| match &layout {
                Layout::Native(names) => self.parse_native(folder, names),
                Layout::Sharded(names) => self.parse_shards(folder, names),
                Layout::Manifest(_) => self.parse_manifest(folder),
            })
            .map_err(|error| error.in_file(&*first))?;
        self.assemble(parsed, path, folder, layout)
    }

    pub(super) fn parsed(&self) -> Parsed {
        let (files, descriptions, metadata, saved) = Default::default();
        Parsed {
            index: ChunkIndex::new(&self.options.limits),
            files,
            descriptions,
            metadata,
            saved,
        }
    }

    fn parse_native(&self, folder: &Path, names: &[String]) -> Result<Parsed> {
        let mut parsed = self.parsed();
        for group in names.chunks(self.files_at_once()) {
            let open = |name: &String| self.open_sibling(&folder.join(name));
            let opened = self.file_system.map(group, open)?;
            let all = |wanted: &mut Wanted| {
                opened.iter().for_each(|file| wanted.add(&file.part.buffer, 0..u64::MAX));
            };
            let _held = Wanted::of(all).read_ahead();
            for (name, file) in group.iter().zip(opened) {
                let added = parsed.index.add_metadata(file.part.buffer.reader()?);
                added.map_err(|error| error.in_file(&*folder.join(name)))?;
                parsed.descriptions.extend(file.origin);
            }
        }
        let open = |name: &&String| self.open_sibling(&self.sibling(folder, name.as_ref())?);
        for group in Vec::from_iter(&parsed.index.files).chunks(self.files_at_once()) {
            for opened in self.file_system.map(group, open)? {
                self.add(&mut parsed.files, self.no_tensors(), opened)?;
            }
        }
        Ok(parsed)
    }

    fn parse_shards(&self, folder: &Path, names: &[String]) -> Result<Parsed> {
        let mut parsed = self.parsed();
        let open = |name: &String| {
            let path = folder.join(name);
            let mut opened = self.open_sibling(&path)?;
            let shard = self.parse(&mut opened).and_then(|shard| match shard {
                Ok(shard) if shard.format == Format::Safetensors => Ok(shard),
                _ => bail!(Malformed, "it is named as a shard, but is not safetensors"),
            });
            Ok((shard.map_err(|error| error.in_file(&*path))?, opened))
        };
        for group in names.chunks(self.files_at_once()) {
            for (name, (shard, opened)) in group.iter().zip(self.file_system.map(group, open)?) {
                parsed
                    .add_shard(name, &shard)
                    .map_err(|error| error.in_file(&*folder.join(name)))?;
                self.add(&mut parsed.files, self.no_tensors(), opened)?;
            }
        }
        Ok(parsed)
    }

    /// A file's chunks are in the index, and do not count as tensors.
    pub(super) fn no_tensors(&self) -> Catalog {
        Catalog::of_len(Format::Distributed, 0, &self.options.limits)
    }

    fn assemble(
        &self,
        parsed: Parsed,
        path: &Path,
        folder: &Path,
        layout: Layout,
    ) -> Result<Store> {
        let Parsed { index, files: Files { parts, origins, .. }, descriptions, metadata, saved } =
            parsed;
        let ChunkIndex { files: names, items, paths, limits, .. } = index;
        let files = names.into_iter().zip(&parts).map(|(name, part)| DataFile {
            path: folder.join(&name),
            buffer: part.buffer.clone(),
            name,
        });
        let files = Arc::new(DataFiles { files: files.collect(), limits });
        let mut values = read_values(&files, &items)?.into_iter();

        let mut store = StoreBuilder::new(Format::Distributed, &limits, Fallback::Requested);
        store.set_files(parts);
        store.catalog.metadata = metadata;
        let (mut tensors, mut leaves, mut locations) = (HashMap::new(), Vec::new(), Vec::new());
        for (name, item) in items {
            let is_value = matches!(item, Item::Value(_));
            if let Item::Value(location) = &item {
                locations.push((name.clone(), location.clone()));
            }
            let added = match item {
                Item::Tensor(tensor) => {
                    Chunks::assemble(tensor, &files).and_then(|(whole, chunks)| {
                        store.push(&name, &whole, chunks.crc32())?;
                        tensors.insert(store.catalog.file(store.catalog.len() - 1), chunks);
                        Ok(None)
                    })
                }
                Item::Value(_) => (values.next().expect("each value was read"))
                    .and_then(|bytes| values::add(&mut store, &name, bytes))
                    .map(Some),
                Item::Unreadable(why) => Err(why),
            };
            match added {
                Ok(leaf) => leaves.push((name, leaf)),
                Err(why) if why.kind() == ErrorKind::Unsupported || is_value => {
                    store.catalog.push_unreadable(&name, &why)?;
                }
                Err(error) => return Err(error.in_tensor(&name)),
            }
        }
        leaves
            .extend(saved.iter().flat_map(Saved::plain_values).map(|(name, it)| (name, Some(it))));
        store.catalog.tree = values::describe(leaves, &paths, &limits);

        let absolute = |path: &Path| match self.file_system {
            FileSystem::Local => std::path::absolute(path).while_trying("resolve the path"),
            FileSystem::Remote(_) => Ok(path.to_owned()),
        };
        let (mut inventory, parts) = store.finish_over_files(origins, descriptions);
        inventory.file_system = self.file_system.clone();
        inventory.located_from = Some(absolute(path)?);
        inventory.checkpoint = Some(Arc::new(Checkpoint {
            path: path.to_owned(),
            folder: absolute(folder)?,
            layout,
            data: files,
            tensors,
            saved,
            values: locations,
            paths,
        }));
        Ok(Store::new(inventory, parts, self.options.verify))
    }
}

impl Parsed {
    /// Of shards that disagree about the metadata, the first is believed.
    fn add_shard(&mut self, name: &str, shard: &Catalog) -> Result<()> {
        for (key, value) in shard.metadata.iter() {
            if !is_sharding_key(key) && self.metadata.get(key).is_none() {
                self.metadata.insert(key, value.clone());
            }
        }
        self.index.add_shard(name, shard)
    }
}

/// The bytes of each plain value, in order, or why they are too many. They count as a header.
fn read_values(
    files: &DataFiles,
    items: &indexmap::IndexMap<String, Item>,
) -> Result<Vec<Result<Vec<u8>>>> {
    let (limits, mut values, mut total) = (&files.limits, Vec::new(), 0);
    // Values that shared their bytes could make a small file cost any amount of work.
    let mut unclaimed: Vec<_> =
        files.files.iter().map(|file| Ok(file.buffer.reader()?.len())).collect::<Result<_>>()?;
    let all = |wanted: &mut Wanted| {
        for item in items.values() {
            if let Item::Value(Location { file, bytes }) = item {
                wanted.add(&files.files[*file].buffer, bytes.clone());
            }
        }
    };
    let _held = Wanted::of(all).fetch()?;
    for (name, item) in items {
        let Item::Value(location @ Location { file, bytes }) = item else { continue };
        files.check(location).map_err(|error| error.in_tensor(name))?;
        let (len, DataFile { buffer, path, .. }) = (bytes.end - bytes.start, &files.files[*file]);
        unclaimed[*file] = u64::checked_sub(unclaimed[*file], len)
            .ok_or_else(|| error!(Malformed, "its plain values overlap").in_file(&**path))?;
        if let Err(why) = within!(limits.header_bytes, total + len, "bytes of plain values") {
            values.push(Err(why));
            continue;
        }
        total += len;
        let read = buffer.reader()?.read_vec(bytes.start, len);
        values.push(Ok(read.map_err(|error| error.in_file(&**path))?));
    }
    Ok(values)
}
