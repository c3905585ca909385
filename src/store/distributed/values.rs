//! A checkpoint's plain values as metadata, and its state dict as the tree that it was.

use indexmap::IndexMap;

use super::chunks::open_saved;
use crate::error::{Result, bail};
use crate::format::distributed::{Plain, Step, parse_plain};
use crate::format::{Input, UNNAMED, Value};
use crate::limits::Limits;
use crate::storage::{Buffer, Memory};
use crate::store::{Meter, StoreBuilder};
use crate::tensor::Tensor;
use crate::tree::{Key, Map, Tree, saved};

/// Lists the value that `torch.save` made `bytes` of, and gives it as a part of a tree. It is named
/// as it would be in a whole file of `torch.save`, where it may hold tensors too.
pub(super) fn add(store: &mut StoreBuilder, name: &str, bytes: Vec<u8>) -> Result<Tree<'static>> {
    // There may be many values, so none has the allowance that a small file has.
    let mut limits = store.catalog.limits;
    limits.header_bytes = limits.header_bytes.min(256 * bytes.len() as u64);
    let buffer = Buffer::Memory(Memory::from_owner(bytes));
    let saved = open_saved(buffer.clone(), &limits)?;
    let plain = parse_plain(&Input { source: buffer.reader()?, file_name: None, limits: &limits });
    if let Some((_, why)) = saved.unreadable().next() {
        return Err(why);
    }
    (0..saved.len()).try_for_each(|index| saved.verify_at(index, &Meter::silent()).map(drop))?;

    let is_lone =
        saved.len() + saved.metadata().len() == 1 && !matches!(plain, Some(Plain::Map(_)));
    let is_whole = |key: &str| is_lone && key == UNNAMED;
    let full = |key: &str| if is_whole(key) { name.to_owned() } else { format!("{name}.{key}") };
    let mut members = Vec::new();
    for (key, tensor) in saved.tensors()? {
        store.push(&full(key), &tensor, None)?;
        members.push((key, tensor.into()));
    }
    for (key, value) in saved.metadata().iter() {
        store.catalog.metadata.insert(full(key), value.clone());
        members.push((key, leaf(value)));
    }
    if let Some(Plain::Scalar(bytes @ Value::Bytes(_))) = &plain {
        store.catalog.metadata.insert(name, bytes.clone());
    }
    Ok(match (plain.and_then(tree_of), &members[..]) {
        (Some(tree), _) => tree,
        (None, []) => bail!(Unsupported, "it is an object with no tensors or plain values in it"),
        (None, [(key, only)]) if is_whole(key) => only.clone(),
        (None, _) => members.into_iter().collect(),
    })
}

pub(super) fn tree_of(plain: Plain) -> Option<Tree<'static>> {
    let all = |items: Vec<Plain>| items.into_iter().map(tree_of).collect::<Option<Vec<_>>>();
    Some(match plain {
        Plain::None => Tree::None,
        Plain::Scalar(value) => leaf(&value),
        Plain::List(items) => Tree::list(all(items)?),
        Plain::Tuple(items) => Tree::tuple(all(items)?),
        Plain::Map(pairs) => {
            let pairs = pairs.into_iter().map(|(key, value)| Some((key_of(key)?, tree_of(value)?)));
            pairs.collect::<Option<_>>()?
        }
    })
}

fn key_of(plain: Plain) -> Option<Key> {
    Some(match tree_of(plain)? {
        Tree::None => Key::None,
        Tree::Bool(value) => value.into(),
        Tree::Int(value) => value.into(),
        Tree::Float(value) => value.into(),
        Tree::Text(text) => text.into(),
        _ => return None,
    })
}

fn leaf(value: &Value) -> Tree<'static> {
    match value {
        Value::Bool(value) => (*value).into(),
        Value::F32(value) => (*value).into(),
        Value::F64(value) => (*value).into(),
        Value::String(text) => text.clone().into(),
        Value::Bytes(bytes) => bytes.clone().into(),
        Value::Array(array) => Tree::list(array.iter().map(|item| leaf(&item))),
        whole => {
            whole.as_i64().map(Tree::from).or(whole.as_u64().map(Tree::from)).unwrap_or_default()
        }
    }
}

/// Describes the nested state dict, as a saved tree would be. Each item has its name, and its value
/// unless it is a tensor. Gives `None` if the dict was flat, or if the paths make no tree.
pub(super) fn describe(
    items: Vec<(String, Option<Tree<'static>>)>,
    paths: &IndexMap<String, Vec<Step>>,
    limits: &Limits,
) -> Option<String> {
    // A description has only the names of tensors.
    let tensor = Tree::from(Tensor::from_vec(vec![0u8], &[]).ok()?);
    let mut items: IndexMap<_, _> = items.into_iter().collect();
    // Empty dicts and unreadable values leave gaps in lists, but not many.
    let (mut root, mut spare) = (Tree::from(Map::new()), 2 * paths.len() + 1024);
    for (name, path) in paths {
        let Some(value) = items.swap_remove(name) else { continue };
        let steps: Vec<_> = path.iter().map(Step::to_string).collect();
        if path.len() as u64 > limits.nesting || steps.join(".") != *name {
            return None;
        }
        let place = path.iter().try_fold(&mut root, |node, step| child(node, step, &mut spare))?;
        matches!(place, Tree::None).then_some(())?;
        *place = value.unwrap_or_else(|| tensor.clone());
    }
    let is_nested = paths.values().any(|path| path.len() > 1);
    saved::describe(&root).ok().filter(|_| is_nested && items.is_empty())
}

/// The child at `step`, which starts as `None`. Lists may grow by `spare` items in all.
fn child<'t>(
    node: &'t mut Tree<'static>,
    step: &Step,
    spare: &mut usize,
) -> Option<&'t mut Tree<'static>> {
    match (&node, step) {
        (Tree::None, Step::Key(_)) => *node = Map::new().into(),
        (Tree::None, Step::Position(_)) => *node = Tree::List(Default::default()),
        _ => {}
    }
    match (node, step) {
        (Tree::Map(map), Step::Key(key)) => {
            let key = Key::from(&**key);
            if map.get(&key).is_none() {
                map.insert(key.clone(), Tree::None);
            }
            map.get_mut(&key)
        }
        (Tree::List(items), &Step::Position(at)) => {
            if let Some(skipped) = at.checked_sub(items.len()) {
                *spare = spare.checked_sub(skipped)?;
                items.resize_with(at + 1, Tree::default);
            }
            items.get_mut(at)
        }
        _ => None,
    }
}
