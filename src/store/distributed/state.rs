//! What loading a checkpoint needs besides its tensors: the plain values, with their types.
//!
//! A value of a type that trees lack is a map with [`TYPE`] and [`VALUE`] among its keys.

use indexmap::IndexMap;
use serde_json::json;

use super::values::tree_of;
use crate::error::{Result, error};
use crate::format::distributed::{Location, Step, TYPE, VALUE, parse_typed};
use crate::format::{Input, Metadata, Value};
use crate::limits::Limits;
use crate::store::Store;
use crate::tree::{Key, Map, Tree, saved};

/// The keys of a manifest's state.
pub(super) const VALUES: &str = "values";
pub(super) const PLANNER_DATA: &str = "planner_data";

/// What a distributed checkpoint holds besides its tensors.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct State {
    /// Tells this save from every other, if a [`Commit`](super::Commit) made it.
    pub id: Option<String>,
    /// Each plain value by its name, or why it cannot be read.
    pub values: Vec<(String, Result<Tree<'static>>)>,
    /// For torch's own planner, a map from each name to its path in the nested state dict.
    pub planner_data: Tree<'static>,
}

/// The plain values of a distributed checkpoint as they were saved, where its
/// [metadata](Store::metadata) only shows them. Any other store has none.
///
/// For torch's native layout it reads and parses each value, and runs no code.
pub fn state(store: &Store) -> State {
    let Some(checkpoint) = &store.inventory().checkpoint else { return State::default() };
    if let Some(Saved { id, values, planner_data }) = &checkpoint.saved {
        let values = values.iter().map(|(name, value)| (name.clone(), Ok(value.clone()))).collect();
        return State { id: Some(id.clone()), values, planner_data: planner_data.clone() };
    }
    let read = |Location { file, bytes }: &Location| {
        let (file, limits) = (&checkpoint.data.files[*file], &checkpoint.data.limits);
        let len = bytes.end - bytes.start;
        crate::limits::within!(limits.header_bytes, len, "bytes of a plain value")?;
        let bytes = &file.buffer.reader()?.read_vec(bytes.start, len)?[..];
        let typed = parse_typed(&Input { source: &bytes, file_name: None, limits })?;
        tree_of(typed)
            .ok_or_else(|| error!(Unsupported, "a dict in it has keys that are not plain"))
    };
    let values = checkpoint.values.iter().map(|(name, location)| (name.clone(), read(location)));
    let step = |step: &Step| match step {
        Step::Key(key) => Tree::from(key.clone()),
        Step::Position(at) => Tree::from(*at as u64),
    };
    let paths =
        checkpoint.paths.iter().map(|(name, path)| (&**name, Tree::tuple(path.iter().map(step))));
    State { id: None, values: values.collect(), planner_data: paths.collect() }
}

/// The state in a manifest.
pub(super) struct Saved {
    id: String,
    values: Vec<(String, Tree<'static>)>,
    planner_data: Tree<'static>,
}

impl Saved {
    pub fn parse(id: String, json: &str, limits: &Limits) -> Result<Self> {
        let malformed = || error!(Malformed, "the manifest does not give its plain values by name");
        let Tree::Map(mut state) = saved::restore(json, Vec::new(), limits)? else {
            return Err(malformed());
        };
        let mut take =
            |key: &str| state.get_mut(&key.into()).map(std::mem::take).unwrap_or_default();
        let (Tree::Map(values), planner_data) = (take(VALUES), take(PLANNER_DATA)) else {
            return Err(malformed());
        };
        let named = |(key, value)| match key {
            Key::Text(name) => Ok((name, value)),
            _ => Err(malformed()),
        };
        Ok(Self { id, values: values.into_iter().map(named).collect::<Result<_>>()?, planner_data })
    }

    /// The values without their types.
    pub fn plain_values(&self) -> impl Iterator<Item = (String, Tree<'static>)> {
        self.values.iter().map(|(name, value)| (name.clone(), untyped(value)))
    }

    /// Numbers, text and lists of numbers as they are, and the rest as JSON. `None` is left out.
    pub fn metadata(&self) -> Metadata {
        self.plain_values().filter_map(|(name, value)| Some((name, shown(&value)?))).collect()
    }

    /// Another planner may keep anything in its data, and then has no paths.
    pub fn paths(&self) -> IndexMap<String, Vec<Step>> {
        let step = |step: &Tree<'_>| match step {
            Tree::Text(key) => Some(Step::Key(key.clone())),
            Tree::Int(at) => at.get().map(Step::Position),
            _ => None,
        };
        let path = |(name, path): (&Key, &Tree<'_>)| match (name, path) {
            (Key::Text(name), Tree::Tuple(steps)) => {
                Some((name.clone(), steps.iter().map(step).collect::<Option<_>>()?))
            }
            _ => None,
        };
        let Tree::Map(paths) = &self.planner_data else { return IndexMap::new() };
        paths.iter().filter_map(path).collect()
    }
}

/// The parser has bounded the depth.
fn untyped(tree: &Tree<'static>) -> Tree<'static> {
    match tree {
        Tree::List(items) => Tree::list(items.iter().map(untyped)),
        Tree::Tuple(items) => Tree::tuple(items.iter().map(untyped)),
        Tree::Map(map) => match map.get(&TYPE.into()).and(map.get(&VALUE.into())) {
            Some(value) => untyped(value),
            None => Map::from_iter(map.iter().map(|(key, it)| (key.clone(), untyped(it)))).into(),
        },
        leaf => leaf.clone(),
    }
}

fn shown(tree: &Tree<'_>) -> Option<Value> {
    fn all<T>(items: &[Tree<'_>], get: fn(&Tree<'_>) -> Option<T>) -> Option<Value>
    where
        Value: From<Vec<T>>,
    {
        items.iter().map(get).collect::<Option<Vec<_>>>().map(Value::from)
    }
    let exact = match tree {
        Tree::None => return None,
        Tree::Bool(value) => Some((*value).into()),
        Tree::Int(value) => value.get().map(Value::I64).or(value.get().map(Value::U64)),
        Tree::Float(value) => Some((*value).into()),
        Tree::Text(text) => Some(text.clone().into()),
        Tree::Bytes(bytes) => Some(Value::Bytes(bytes.to_vec())),
        Tree::List(items) | Tree::Tuple(items) if !items.is_empty() => {
            all(items, |it| if let Tree::Float(it) = it { Some(*it) } else { None })
                .or_else(|| {
                    all(items, |it| if let Tree::Int(it) = it { it.get::<i64>() } else { None })
                })
                .or_else(|| all(items, |it| if let Tree::Bool(it) = it { Some(*it) } else { None }))
        }
        _ => None,
    };
    Some(exact.unwrap_or_else(|| match to_json(tree) {
        serde_json::Value::String(text) => text.into(),
        json => json.to_string().into(),
    }))
}

fn to_json(tree: &Tree<'_>) -> serde_json::Value {
    match tree {
        Tree::Bool(value) => json!(value),
        Tree::Int(value) => value.get::<i64>().map_or_else(|| json!(value.to_string()), Into::into),
        Tree::Float(value) if value.is_finite() => json!(value),
        Tree::Float(value) => json!(value.to_string()),
        Tree::Text(text) => json!(text),
        Tree::Bytes(bytes) => json!(hex::encode(&**bytes)),
        Tree::List(items) | Tree::Tuple(items) => items.iter().map(to_json).collect(),
        Tree::Map(map) => map.iter().map(|(key, it)| (key.to_string(), to_json(it))).collect(),
        _ => serde_json::Value::Null,
    }
}
