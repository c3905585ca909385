//! Plain values, such as the epoch and the learning rate, as metadata.

use super::members::{MemberKey, members};
use super::numpy;
use super::pickle::{Items, Kind, Object, Record};
use super::walk::Budget;
use crate::error::Result;
use crate::format::{Array, Value};

/// A longer list is one value even when it holds dicts, as a log of every step does.
const LONGEST_SPREAD_LIST: usize = 100;
/// A larger dict, such as a vocabulary, is one value. The largest sets of options are smaller.
const LARGEST_SPREAD_DICT: usize = 1000;
const DEEPEST_JSON: usize = 8;
const DEEPEST_PATH: usize = 64;
const LONGEST_PATH: usize = 4096;

/// The value of `object`, if it is plain and is not better spread over keys of its own.
pub fn value(object: Object<'_>, budget: &mut Budget<'_>) -> Result<Option<Value>> {
    if let Some(value) = scalar(object) {
        return budget.spend(value.as_str().map_or(0, str::len)).map(|()| Some(value));
    }
    match array(object, budget)? {
        Some(array) => Ok(Some(array.into())),
        None => Ok(json(object, budget)?.map(Value::String)),
    }
}

/// The value of a number, of text, or of an object that is best shown as text.
pub fn scalar(object: Object<'_>) -> Option<Value> {
    Some(match object.kind() {
        Kind::Bool(value) => value.into(),
        Kind::Int(value) => value.into(),
        Kind::BigInt(digits) => digits.parse().map_or_else(|_| digits.into(), Value::U64),
        Kind::Float(value) => value.into(),
        Kind::Text(text) => text.into(),
        Kind::Global(module, name) => format!("{module}.{name}").into(),
        Kind::Record(record) => {
            numpy::scalar(record).or_else(|| as_text(record).map(Value::from))?
        }
        _ => return None,
    })
}

fn as_text(record: Record<'_>) -> Option<String> {
    let separator = match record.callee.global()? {
        ("numpy", "dtype") => return numpy::dtype_name(record),
        ("torch", "device") => return device(record),
        ("pathlib" | "pathlib._local", "PosixPath" | "PurePosixPath") => '/',
        ("pathlib" | "pathlib._local", "WindowsPath" | "PureWindowsPath") => '\\',
        _ => return None,
    };
    let mut path = String::new();
    for (position, part) in record.args.iter().enumerate() {
        let fits = |part: &&str| position < DEEPEST_PATH && path.len() + part.len() < LONGEST_PATH;
        let part = part.text().filter(fits)?;
        if !path.is_empty() && !path.ends_with(separator) {
            path.push(separator);
        }
        path.push_str(part);
    }
    Some(if path.is_empty() { ".".to_owned() } else { path })
}

fn device(record: Record<'_>) -> Option<String> {
    let kind = record.args.get(0)?.text()?;
    Some(match record.args.get(1).and_then(Object::count) {
        Some(index) => format!("{kind}:{index}"),
        None => kind.to_owned(),
    })
}

/// The text of a mapping's key, if it is plain.
pub fn key(key: Object<'_>, budget: &mut Budget<'_>) -> Result<Option<String>> {
    let enum_value = key.record().filter(|&record| record.args.len() == 1 && is_plain(record));
    let enum_value = enum_value.filter(|record| record.items.is_empty() && record.pairs.is_empty());
    match (key.kind(), scalar(key).or_else(|| scalar(enum_value?.args.get(0)?))) {
        (Kind::None, _) => Ok(Some("None".to_owned())),
        (_, Some(value)) => Ok(Some(value.to_string())),
        _ => json(key, budget),
    }
}

/// A list whose items are all numbers of one type, or all truths.
fn array(object: Object<'_>, budget: &mut Budget<'_>) -> Result<Option<Array>> {
    let is_number = |first: &Value| first.as_str().is_none();
    let items = match object.kind() {
        Kind::Sequence(items) => items,
        Kind::Record(record) if is_only_items(record) => record.items,
        _ => return Ok(None),
    };
    let Some(first) = items.get(0).and_then(scalar).filter(is_number) else { return Ok(None) };
    let mut packed = Vec::new();
    for item in items.iter() {
        budget.spend(size_of::<u64>())?;
        match scalar(item) {
            Some(value) if value.kind() == first.kind() => value.pack(&mut packed),
            _ => return Ok(None),
        }
    }
    Ok(Some(Array::packed(first.kind(), items.len(), packed)))
}

/// A whole collection as JSON, if it is plain throughout and would be worse as many keys.
fn json(object: Object<'_>, budget: &mut Budget<'_>) -> Result<Option<String>> {
    let (items, keys) = match object.kind() {
        Kind::Sequence(items) => (items.len(), 0),
        Kind::Dict(pairs) => (0, pairs.len() / 2),
        // A wrapper is left to the walk, which comes back here with what it wraps.
        Kind::Record(record) if record.args.len() == 1 => return Ok(None),
        Kind::Record(record) => (record.items.len(), record.pairs.len() / 2),
        _ => return Ok(None),
    };
    let with_dicts = items > LONGEST_SPREAD_LIST || keys > LARGEST_SPREAD_DICT;
    let mut json = Json { text: String::new(), with_dicts, budget };
    Ok(json.write(object, 0)?.then_some(json.text))
}

struct Json<'b, 'l> {
    text: String,
    with_dicts: bool,
    budget: &'b mut Budget<'l>,
}

impl Json<'_, '_> {
    /// Returns false, leaving the text unfinished, on meeting anything that is not plain.
    fn write(&mut self, object: Object<'_>, depth: usize) -> Result<bool> {
        let start = self.text.len();
        match (object.kind(), scalar(object)) {
            (Kind::None, _) => self.text.push_str("null"),
            (Kind::BigInt(digits), _) => self.text.push_str(digits),
            (_, Some(value)) => self.write_value(&value),
            _ if depth == DEEPEST_JSON => return Ok(false),
            _ => return self.write_collection(object, depth),
        }
        self.budget.spend(self.text.len() - start + 1).map(|()| true)
    }

    fn write_collection(&mut self, object: Object<'_>, depth: usize) -> Result<bool> {
        self.budget.spend(Budget::STEP)?;
        let is_dict = match object.kind() {
            Kind::Sequence(_) => false,
            Kind::Dict(_) => true,
            Kind::Record(record) if is_plain(record) => !record.pairs.is_empty(),
            _ => return Ok(false),
        };
        let Some(members) = members(object).filter(|_| self.with_dicts || !is_dict) else {
            return Ok(false);
        };
        let mut members = members.enumerate().peekable();
        match members.peek() {
            Some(&(_, (MemberKey::Same, inner))) => {
                return Ok(members.nth(1).is_none() && self.write(inner, depth + 1)?);
            }
            None if object.record().is_some() => return Ok(false),
            _ => {}
        }
        self.text.push(if is_dict { '{' } else { '[' });
        for (position, (key, member)) in members {
            if position > 0 {
                self.text.push(',');
            }
            let has_key = match key {
                MemberKey::Position(at) => !is_dict && at == position,
                MemberKey::Item(key, _) => is_dict && self.write_key(key)?,
                _ => false,
            };
            if !has_key || !self.write(member, depth + 1)? {
                return Ok(false);
            }
        }
        self.text.push(if is_dict { '}' } else { ']' });
        Ok(true)
    }

    fn write_key(&mut self, key: Object<'_>) -> Result<bool> {
        let Some(key) = scalar(key).map(|key| key.to_string()) else { return Ok(false) };
        self.budget.spend(key.len() + 3)?;
        self.write_value(&key.into());
        self.text.push(':');
        Ok(true)
    }

    fn write_value(&mut self, value: &Value) {
        self.text.extend(serde_json::to_string(value));
    }
}

/// Whether a record is a subclass of list, or a deque, whose arguments are at most its capacity.
fn is_only_items(record: Record<'_>) -> bool {
    let is_deque = record.callee.global() == Some(("collections", "deque"))
        && record.args.get(0).and_then(Object::sequence).is_some_and(Items::is_empty);
    let is_bare = record.state.is_none() && record.pairs.is_empty();
    is_bare && record.callee.global().is_some() && (is_deque || record.args.is_empty())
}

/// Whether a record is no more than its arguments and items. One that rebuilds a tensor is more.
fn is_plain(record: Record<'_>) -> bool {
    let rebuilds = |(module, _): (&str, &str)| {
        ["torch._", "torch.tensor", "torch.nn.parameter", "torch.storage", "numpy"]
            .iter()
            .any(|m| module.starts_with(m))
    };
    let is_array = numpy::is_array(record) || record.callee.global().is_some_and(rebuilds);
    record.state.is_none() && !is_array
}
