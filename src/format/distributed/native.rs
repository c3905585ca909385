//! `.metadata`: a pickle of torch's `Metadata`, which says where in the `.distcp` files each chunk is.

use hashbrown::HashMap;

use super::{Chunk, ChunkIndex, ChunkedTensor, Framing, Item, Location, Step, in_elements, ranges};
use crate::error::{ErrorKind, Quoted, Result, bail, error};
use crate::format::shard_index::stays_inside;
use crate::format::torch::pickle::{self, Items, Kind, Object, Reader};
use crate::format::torch::{Budget, axes, dtype};
use crate::limits::{Limits, within};
use crate::storage::ReadAt;

/// A real pickle's objects take up to this many times its length.
const EXPANSION: u64 = 8;

/// No class here has nearly as many fields. The bound keeps the cost of a look-up constant.
const MOST_FIELDS: usize = 32;

/// A `_StorageInfo` by the name and the corner of its chunk. A plain value has no corner.
type Storage<'g> = HashMap<(&'g str, Option<Vec<usize>>), Object<'g>>;

impl ChunkIndex {
    /// Adds what `.metadata`, or one rank's `__0.metadata`, describes.
    pub fn add_metadata(&mut self, source: &dyn ReadAt) -> Result<()> {
        let limits = self.limits;
        within!(limits.header_bytes, source.len(), "bytes of metadata")?;
        let limits =
            &Limits { header_bytes: limits.header_bytes.saturating_mul(EXPANSION), ..limits };
        let bytes = &source.read_vec(0, source.len())?[..];
        let graph = pickle::load(&mut Reader::new(&bytes, 0..source.len(), limits))?;
        let mut budget = Budget::new(limits);
        budget.allow_for(&graph);
        let mut parser = Parser { index: self, limits, budget, storage: Storage::new() };

        let root = graph.root();
        if class(root) != Some("Metadata") {
            bail!(Malformed, "it is not the metadata of a distributed checkpoint");
        }
        parser.read_storage(mapping(root, "storage_data")?)?;
        for [name, item] in mapping(root, "state_dict_metadata")?.pairs() {
            let name = parser.text(name)?;
            let item = match parser.item(name, item) {
                Err(why) if why.kind() == ErrorKind::Unsupported => Item::Unreadable(why),
                item => item.map_err(|error| error.in_tensor(name))?,
            };
            parser.index.add(name, item)?;
        }
        // Another planner may keep anything here.
        mapping(root, "planner_data").map_or(Ok(()), |paths| parser.read_paths(paths))
    }
}

struct Parser<'a, 'g> {
    index: &'a mut ChunkIndex,
    limits: &'a Limits,
    /// Objects may be shared, so the work is not bounded by their number.
    budget: Budget<'a>,
    storage: Storage<'g>,
}

impl<'g> Parser<'_, 'g> {
    fn read_storage(&mut self, all: Items<'g>) -> Result<()> {
        for [key, info] in all.pairs() {
            let name = self.text(required(key, "fqn")?)?;
            let corner = field(key, "offset").map(|corner| self.axes(corner)).transpose()?;
            self.storage.insert((name, corner), info);
        }
        Ok(())
    }

    fn item(&mut self, name: &'g str, item: Object<'g>) -> Result<Item> {
        match class(item) {
            Some("TensorStorageMetadata") => self.tensor(name, item).map(Item::Tensor),
            Some("BytesStorageMetadata") => self.locate(name, None).map(Item::Value),
            other => bail!(Unsupported, "its kind, {}, is not known", Quoted(other.unwrap_or(""))),
        }
    }

    fn tensor(&mut self, name: &'g str, tensor: Object<'g>) -> Result<ChunkedTensor> {
        // The state is a tuple that starts with the dtype, and in older versions a dict.
        let properties = required(tensor, "properties")?;
        let in_tuple = || properties.record()?.state?.sequence()?.get(0);
        let dtype = dtype(in_tuple().or_else(|| field(properties, "dtype")))?;
        let shape = in_elements(dtype, self.axes(required(tensor, "size")?)?);
        let listed = required(tensor, "chunks")?.sequence();
        let mut chunks = Vec::new();
        for chunk in listed.ok_or_else(|| error!(Malformed, "its chunks are not a list"))?.iter() {
            let corner = self.axes(required(chunk, "offsets")?)?;
            let sizes = in_elements(dtype, self.axes(required(chunk, "sizes")?)?);
            // An empty chunk shares its corner with another, or has none that makes sense.
            if !sizes.contains(&0) {
                let ranges = ranges(&in_elements(dtype, corner.clone()), &sizes)?;
                let location = self.locate(name, Some(corner))?;
                chunks.push(Chunk { ranges, location, framing: Framing::Zip });
            }
        }
        Ok(ChunkedTensor { dtype, shape: Some(shape), chunks })
    }

    fn locate(&mut self, name: &'g str, corner: Option<Vec<usize>>) -> Result<Location> {
        self.budget.spend(name.len())?;
        let key = (name, corner);
        let Some(&info) = self.storage.get(&key) else {
            let what = key.1.map_or("it".to_owned(), |corner| format!("its chunk at {corner:?}"));
            bail!(Malformed, "the metadata does not say which file holds {what}");
        };
        let transforms = field(info, "transform_descriptors").and_then(Object::sequence);
        if let Some(first) = transforms.and_then(|all| all.get(0)) {
            let first = Quoted(first.text().unwrap_or_default());
            bail!(
                Unsupported,
                "it was saved through the transform {first}, which cannot be undone"
            );
        }
        let count = |name| field(info, name).and_then(Object::count);
        let Some((start, len)) = count("offset").zip(count("length")) else {
            bail!(Malformed, "its offset or length in its file is not a whole number");
        };
        let path = self.text(required(info, "relative_path")?)?;
        let file = match self.index.files.get_index_of(path) {
            Some(file) => file,
            None if stays_inside(path) => self.index.files.insert_full(path.to_owned()).0,
            None => bail!(Malformed, "its file, {}, would leave the folder", Quoted(path)),
        };
        // Each is less than 2^63.
        Ok(Location { file, bytes: start..start + len })
    }

    fn read_paths(&mut self, all: Items<'g>) -> Result<()> {
        for [name, path] in all.pairs() {
            let (Some(name), Some(path)) = (name.text(), path.sequence()) else { continue };
            self.budget.spend(name.len())?;
            if self.index.paths.contains_key(name) {
                continue;
            }
            let mut steps = Vec::new();
            for step in path.iter() {
                self.budget.spend(Budget::STEP + step.text().map_or(0, str::len))?;
                let position = step.count().and_then(|at| at.try_into().ok()).map(Step::Position);
                steps.extend(step.text().map(|key| Step::Key(key.to_owned())).or(position));
            }
            self.index.paths.insert(name.to_owned(), steps);
        }
        Ok(())
    }

    fn text(&mut self, object: Object<'g>) -> Result<&'g str> {
        let text = object.text().ok_or_else(|| error!(Malformed, "a name is not text"))?;
        self.budget.spend(Budget::STEP + text.len()).map(|()| text)
    }

    fn axes(&mut self, object: Object<'g>) -> Result<Vec<usize>> {
        let axes = axes(object, self.limits)?;
        self.budget.spend(Budget::STEP + size_of_val(&*axes)).map(|()| axes)
    }
}

fn class(object: Object<'_>) -> Option<&str> {
    Some(object.record()?.callee.global()?.1)
}

/// A field of a dataclass, unless it is `None`.
fn field<'g>(object: Object<'g>, name: &str) -> Option<Object<'g>> {
    let mut fields = object.record()?.state?.mapping()?.pairs().take(MOST_FIELDS);
    let [_, value] = fields.find(|[key, _]| key.text() == Some(name))?;
    (!matches!(value.kind(), Kind::None)).then_some(value)
}

fn required<'g>(object: Object<'g>, name: &str) -> Result<Object<'g>> {
    field(object, name).ok_or_else(|| error!(Malformed, "the metadata lacks a field, `{name}`"))
}

fn mapping<'g>(object: Object<'g>, name: &str) -> Result<Items<'g>> {
    let pairs = required(object, name)?.mapping();
    pairs.ok_or_else(|| error!(Malformed, "the metadata's `{name}` is not a dict"))
}
