//! Making a saved tree follow its tensors when they are renamed.

use std::collections::HashMap;

use super::{Key, List, Map, Tree, saved};
use crate::error::{Result, error};
use crate::limits::Limits;
use crate::tensor::Tensor;

/// The saved tree that goes with `json` once each `(old, new)` name has changed.
///
/// A map's key changes where that accounts for the new names of all the tensors below it, so the
/// plain values and lists beside them move too. Any other tensor goes where an added one would.
pub(crate) fn renamed<'n>(
    json: &str,
    names: impl Iterator<Item = (&'n str, &'n str)>,
) -> Result<String> {
    let (old, new): (Vec<_>, Vec<_>) = names.unzip();
    let placeholder = Tensor::from_vec(Vec::<u8>::new(), &[0])?;
    let restore = |json: &str, names: &[&str]| {
        let tensors = names.iter().map(|&name| (name, placeholder.clone())).collect();
        saved::restore(json, tensors, &Limits::default())
    };
    // A tree that cannot be read now is no worse for being left alone.
    let Ok(tree) = restore(json, &old) else { return Ok(json.to_owned()) };
    let moved = NewNames(old.into_iter().zip(new.clone()).collect()).follow(&tree, "", "");
    let tree =
        restore(&saved::describe(moved.as_ref().unwrap_or(&tree))?, &new).map_err(|why| {
            error!(InvalidInput, "the saved tree has no place for a tensor of this name")
                .in_tensor(why.tensor_name().unwrap_or_default())
        })?;
    saved::describe(&tree)
}

struct NewNames<'n>(HashMap<&'n str, &'n str>);

impl NewNames<'_> {
    /// `node` with its keys changed, or `None` if two would be the same. `old` and `new` are what
    /// the names below it start with, before and after.
    fn follow(&self, node: &Tree<'static>, old: &str, new: &str) -> Option<Tree<'static>> {
        let items = |items: &List<'static>| -> Option<Vec<_>> {
            let each =
                |(at, item)| self.follow(item, &format!("{old}{at}."), &format!("{new}{at}."));
            items.iter().enumerate().map(each).collect()
        };
        match node {
            Tree::List(list) => items(list).map(Tree::list),
            Tree::Tuple(list) => items(list).map(Tree::tuple),
            Tree::Map(map) => {
                let mut moved = Map::new();
                self.move_entries(map, old, new, &mut moved).map(|()| moved.into())
            }
            leaf => Some(leaf.clone()),
        }
    }

    fn move_entries(
        &self,
        map: &Map<'static>,
        old: &str,
        new: &str,
        moved: &mut Map<'static>,
    ) -> Option<()> {
        for (key, child) in map.iter() {
            let below = format!("{old}{key}.");
            let key = match (self.new_key(&below, new, child), child) {
                (Some(""), Tree::Map(inner)) => {
                    self.move_entries(inner, &below, new, moved)?;
                    continue;
                }
                (Some(""), _) | (None, _) => key.clone(),
                (Some(text), _) => respelled(key, text),
            };
            let child = self.follow(child, &below, &format!("{new}{key}."))?;
            moved.insert(key, child).is_none().then_some(())?;
        }
        Some(())
    }

    /// The key that leads from `new` to all the tensors of `child`, whose names started with `old`.
    /// It is empty if they are now directly below `new`.
    fn new_key(&self, old: &str, new: &str, child: &Tree<'static>) -> Option<&str> {
        if child.is_leaf() {
            child.as_tensor()?;
            return self.0.get(old.strip_suffix('.')?)?.strip_prefix(new);
        }
        let tensors = child.named_tensors().ok()?;
        let rest = |inner: &str| self.0.get(&*format!("{old}{inner}"))?.strip_prefix(new);
        let rests: Vec<&str> = tensors.iter().map(|(name, _)| rest(name)).collect::<Option<_>>()?;
        let (first, (first_inner, _)) = (*rests.first()?, &tensors[0]);
        // What precedes the first tensor's own path, or else the first step of its name.
        let heads = [first.strip_suffix(&**first_inner), first.split_inclusive('.').next()];
        let fits = |head: &&str| match *head {
            "" => rests.iter().zip(&tensors).all(|(rest, (inner, _))| rest == inner),
            _ => head.ends_with('.') && rests.iter().all(|rest| rest.starts_with(head)),
        };
        heads.into_iter().flatten().find(fits).map(|head| head.strip_suffix('.').unwrap_or(head))
    }
}

/// A key that is spelled `text`. One that was a number stays a number if it can.
fn respelled(key: &Key, text: &str) -> Key {
    let number = text.parse().ok().map(Key::Int).filter(|_| matches!(key, Key::Int(_)));
    let spells_it = |key: &Key| key.to_string() == text;
    [Some(key.clone()), number].into_iter().flatten().find(spells_it).unwrap_or_else(|| text.into())
}
