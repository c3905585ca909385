//! A tree's saved shape: its structure and plain values as JSON, with names for its tensors.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::path::Path;
use super::{Int, Key, Map, Tree};
use crate::error::{Error, Quoted, Result, check_version, error};
use crate::format::json::expect_room_to_parse;
use crate::limits::{AllocBudget, Limits, within};
use crate::tensor::Tensor;

const VERSION: u64 = 1;

/// The JSON that [`restore`] rebuilds `tree` from, given its named tensors.
pub(crate) fn describe(tree: &Tree<'_>) -> Result<String> {
    Ok(format!(r#"{{"version":{VERSION},"tree":{}}}"#, encode(&mut Path::default(), tree)?))
}

fn encode<'t>(path: &mut Path<'t>, node: &'t Tree<'_>) -> Result<Value> {
    let tag = match node {
        Tree::None => return Ok(Value::Null),
        Tree::Bool(value) => return Ok(json!(value)),
        Tree::Int(value) => return Ok(encode_int(*value)),
        Tree::Float(value) => return Ok(encode_float(*value)),
        Tree::Text(text) => return Ok(json!(text)),
        Tree::Bytes(bytes) => return Ok(json!(["bytes", hex::encode(&**bytes)])),
        Tree::Tensor(_) | Tree::Shared(_) => return Ok(json!(["tensor", path.dotted()])),
        Tree::List(_) => "list",
        Tree::Tuple(_) => "tuple",
        Tree::Map(_) => "map",
    };
    let mut parts = vec![json!(tag)];
    path.each_child(node, |path, key, child| {
        parts.extend(key.map(encode_key));
        parts.push(encode(path, child)?);
        Ok(())
    })?;
    Ok(Value::Array(parts))
}

fn encode_key(key: &Key) -> Value {
    match key {
        Key::None => Value::Null,
        Key::Bool(value) => json!(value),
        Key::Int(value) => encode_int(*value),
        Key::Float(value) => encode_float(*value),
        Key::Text(text) => json!(text),
        Key::Bytes(bytes) => json!(["bytes", hex::encode(bytes)]),
    }
}

fn encode_int(value: Int) -> Value {
    value.get::<i64>().map_or_else(|| json!(["int", value.to_string()]), Value::from)
}

fn encode_float(value: f64) -> Value {
    if value.is_finite() {
        json!(value)
    } else {
        json!(["float", hex::encode(value.to_be_bytes())])
    }
}

/// Puts each of `tensors` in the tree that `json` describes, though they may have been edited since.
pub(crate) fn restore(
    json: &str,
    tensors: Vec<(&str, Tensor)>,
    limits: &Limits,
) -> Result<Tree<'static>> {
    expect_room_to_parse(json.as_bytes())?;
    // The parser refuses to nest deeper than 128, which bounds the recursion here too.
    let saved: Value = serde_json::from_str(json).map_err(malformed)?;
    let version = saved["version"].as_u64().filter(|&version| version > 0);
    let version = version.ok_or_else(|| malformed("it has no version"))?;
    check_version("the saved tree is of", version, VERSION)?;
    let root = saved.get("tree").ok_or_else(|| malformed("it has no tree"))?;
    let mut budget = AllocBudget::default();
    budget.claim(2 * size_of_val(&*tensors))?;
    let names: Vec<&str> = tensors.iter().map(|&(name, _)| name).collect();
    // A tree that was one tensor and now is not has no structure left to keep.
    if root[0] == "tensor" && !matches!(names[..], [name] if root[1] == name) {
        return Ok(tensors.into_iter().collect());
    }
    let unplaced = tensors.into_iter().map(|(name, tensor)| (name, Some(tensor))).collect();
    let mut decoder = Decoder { unplaced, limits, budget };
    let mut tree = decoder.decode(root, 0)?.unwrap_or_default();
    for name in names {
        if let Some(tensor) = decoder.unplaced.remove(name).flatten() {
            graft(&mut tree, name, tensor)?;
        }
    }
    Ok(tree)
}

struct Decoder<'s> {
    /// `None` once the tensor has its place.
    unplaced: HashMap<&'s str, Option<Tensor>>,
    limits: &'s Limits,
    budget: AllocBudget,
}

impl Decoder<'_> {
    /// `None` for a tensor that the store no longer has.
    fn decode(&mut self, node: &Value, depth: usize) -> Result<Option<Tree<'static>>> {
        self.budget.claim(size_of::<(Key, Tree<'_>)>())?;
        let Some((Value::String(tag), parts)) = node.as_array().and_then(|a| a.split_first())
        else {
            return decode_plain(node).map(|key| Some(leaf_like(key)));
        };
        if matches!(&**tag, "list" | "tuple" | "map") {
            let limits = self.limits;
            within!(limits.nesting, depth + 1, "levels of nesting")?;
        }
        Ok(Some(match (&**tag, parts) {
            ("tensor", [Value::String(name)]) => match self.unplaced.get_mut(&**name) {
                Some(tensor) => Tree::from(tensor.take().ok_or_else(|| {
                    malformed(format_args!("it has the tensor {} twice", Quoted(name)))
                })?),
                None => return Ok(None),
            },
            ("list", items) => Tree::list(self.decode_items(items, depth + 1)?),
            ("tuple", items) => Tree::tuple(self.decode_items(items, depth + 1)?),
            ("map", parts) => self.decode_map(parts, depth + 1)?.into(),
            _ => leaf_like(decode_plain(node)?),
        }))
    }

    /// A removed tensor leaves `None` behind, so that what follows it keeps its position.
    fn decode_items(&mut self, items: &[Value], depth: usize) -> Result<Vec<Tree<'static>>> {
        items.iter().map(|item| Ok(self.decode(item, depth)?.unwrap_or_default())).collect()
    }

    fn decode_map(&mut self, parts: &[Value], depth: usize) -> Result<Map<'static>> {
        let (entries, []) = parts.as_chunks() else {
            return Err(malformed("a map has a key without a value"));
        };
        let mut map = Map::new();
        for [key, value] in entries {
            let key = decode_plain(key)?;
            if map.get(&key).is_some() {
                return Err(malformed(format_args!("a map has the key {key:?} twice")));
            }
            if let Some(value) = self.decode(value, depth)? {
                map.insert(key, value);
            }
        }
        Ok(map)
    }
}

/// Reads a plain value. They are the same whether they are keys or leaves.
fn decode_plain(node: &Value) -> Result<Key> {
    let plain = match node {
        Value::Null => Some(Key::None),
        Value::Bool(value) => Some(Key::Bool(*value)),
        Value::Number(number) if number.is_f64() => number.as_f64().map(Key::Float),
        Value::Number(number) => number.as_i128().map(Key::from),
        Value::String(text) => Some(Key::Text(text.clone())),
        Value::Array(parts) => match &parts[..] {
            [Value::String(tag), Value::String(text)] => match &**tag {
                "int" => text.parse().ok().map(Key::Int),
                "float" => hex::decode(text)
                    .ok()
                    .and_then(|bytes| Some(f64::from_be_bytes(bytes.try_into().ok()?).into())),
                "bytes" => hex::decode(text).ok().map(Key::Bytes),
                _ => None,
            },
            _ => None,
        },
        Value::Object(_) => None,
    };
    plain.ok_or_else(|| malformed(format_args!("{} is no value", Quoted(&node.to_string()))))
}

fn leaf_like(plain: Key) -> Tree<'static> {
    match plain {
        Key::None => Tree::None,
        Key::Bool(value) => value.into(),
        Key::Int(value) => value.into(),
        Key::Float(value) => value.into(),
        Key::Text(text) => text.into(),
        Key::Bytes(bytes) => bytes.into(),
    }
}

/// Puts a tensor that the shape does not mention in the deepest map that its name leads to, under
/// the rest of that name. Its path then spells its name, like that of every other tensor.
fn graft(root: &mut Tree<'static>, name: &str, tensor: Tensor) -> Result<()> {
    let (mut node, mut rest, mut positions, mut home) = (&*root, name, Vec::new(), None);
    loop {
        if let Tree::Map(_) = node {
            home = Some((positions.len(), rest));
        }
        let Some((step, after)) = rest.split_once('.') else { break };
        let number = step.parse::<Int>().ok().filter(|number| number.to_string() == step);
        let position = node.position(&step.into()).or_else(|| node.position(&number?.into()));
        let Some((position, child)) = position.and_then(|at| Some((at, node.child(at)?))) else {
            break;
        };
        positions.push(position);
        (node, rest) = (child, after);
    }
    let no_place = |why: &str| {
        let advice = "rename or remove it, or read the tensors by name";
        error!(Conflict, "it was added after the tree was saved, and {why}; {advice}")
            .in_tensor(name)
    };
    let (depth, key) = home.ok_or_else(|| no_place("the tree has no map to hold it"))?;
    let home = positions[..depth].iter().try_fold(root, |node, &at| node.child_mut(at));
    let Some(Tree::Map(map)) = home else { unreachable!("the way to the map was just followed") };
    match map.insert(key, tensor) {
        Some(_) => Err(no_place("the tree has something else under that name")),
        None => Ok(()),
    }
}

#[cold]
fn malformed(why: impl std::fmt::Display) -> Error {
    error!(Malformed, "the saved tree is not valid: {why}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn tensor(value: u8) -> Tree<'static> {
        Tensor::from_vec(vec![value], &[1]).unwrap().into()
    }

    /// What `tree` comes back as once edits have left the store with just these tensors.
    fn edited(tree: &Tree<'_>, tensors: &[(&str, u8)]) -> Result<Tree<'static>> {
        let tensors =
            tensors.iter().map(|&(name, n)| (name, tensor(n).as_tensor().unwrap().clone()));
        restore(&describe(tree).unwrap(), tensors.collect(), &Limits::default())
    }

    #[test]
    fn a_removed_tensor_moves_nothing_else() {
        let tree = Tree::from([("a", tensor(1)), ("b", Tree::tuple([tensor(2), tensor(3)]))]);
        let expected = Tree::from([("b", Tree::tuple([Tree::None, tensor(3)]))]);
        assert_eq!(edited(&tree, &[("b.1", 3)]).unwrap(), expected);
    }

    #[test]
    fn an_added_tensor_goes_where_its_name_leads() {
        let empty = || Tree::from(Map::new());
        let tree =
            Tree::from([("state", Tree::from([(7, empty())])), ("l", Tree::list([empty()]))]);
        let added = [("state.7.m", 1), ("state.07.m", 2), ("l.0.a.b", 3), ("l.1", 4), ("", 5)];
        let state = [(Key::from(7), Tree::from([("m", tensor(1))])), ("07.m".into(), tensor(2))];
        let expected = Tree::from([
            ("state", Tree::from(state)),
            ("l", Tree::list([Tree::from([("a.b", tensor(3))])])),
            ("l.1", tensor(4)),
            ("", tensor(5)),
        ]);
        let restored = edited(&tree, &added).unwrap();
        assert_eq!(restored, expected);
        let names: Vec<_> = restored.named_tensors().unwrap().into_iter().map(|t| t.0).collect();
        assert_eq!(names, added.map(|(name, _)| name));
    }

    #[test]
    fn an_added_tensor_never_replaces_a_value_or_goes_missing() {
        for tree in [Tree::from([("step", 5)]), Tree::list([5]), Tree::from(5)] {
            let error = edited(&tree, &[("step", 1)]).unwrap_err();
            assert_eq!((error.kind(), error.tensor_name()), (ErrorKind::Conflict, Some("step")));
        }
    }

    #[test]
    fn a_lone_tensor_becomes_a_map_once_it_is_not_alone() {
        assert_eq!(edited(&tensor(1), &[("data", 1)]).unwrap(), tensor(1));
        assert_eq!(edited(&tensor(1), &[("w", 1)]).unwrap(), Tree::from([("w", tensor(1))]));
        let both = Tree::from([("data", tensor(1)), ("w", tensor(2))]);
        assert_eq!(edited(&tensor(1), &[("data", 1), ("w", 2)]).unwrap(), both);
    }

    #[test]
    fn a_shape_that_breaks_the_rules_is_refused() {
        let refused = |json: &str| {
            let tensors = vec![("w", tensor(1).as_tensor().unwrap().clone())];
            restore(json, tensors, &Limits::default()).unwrap_err().kind()
        };
        let versioned = |tree: &str| format!(r#"{{"version":1,"tree":{tree}}}"#);
        for json in ["", "[]", r#"{"tree":1}"#, r#"{"version":0,"tree":1}"#, r#"{"version":1}"#] {
            assert_eq!(refused(json), ErrorKind::Malformed, "{json}");
        }
        for tree in [
            "{}",
            "[]",
            r#"["set",1]"#,
            r#"["map","a"]"#,
            r#"["map","a",1,"a",2]"#,
            r#"["map",["list"],1]"#,
            r#"["int","340282366920938463463374607431768211456"]"#,
            r#"["float","7ff0"]"#,
            r#"["bytes","abc"]"#,
            r#"["bytes","+1"]"#,
            r#"["list",["tensor","w"],["tensor","w"]]"#,
        ] {
            assert_eq!(refused(&versioned(tree)), ErrorKind::Malformed, "{tree}");
        }
        let nested = |depth| versioned(&(r#"["list","#.repeat(depth) + "0" + &"]".repeat(depth)));
        assert_eq!(refused(&nested(101)), ErrorKind::LimitExceeded);
        assert_eq!(refused(&nested(100_000)), ErrorKind::Malformed);
    }
}
