//! A value of torch's native layout, written as our manifest would hold it, with its types.
//!
//! The names are those of `python/tensorfile/_values.py`. No class is looked up, and nothing is called.

use super::value::{Plain, with_pickle};
use crate::error::{Result, bail};
use crate::format::torch::pickle::{Items, Kind, Object, Record};
use crate::format::torch::{Budget, dtype, is_numpy_array, latin1_text, scalar};
use crate::format::{Input, Value};

pub(crate) const TYPE: &str = "$type";
pub(crate) const VALUE: &str = "value";

/// Each level may take two of a tree's.
const DEEPEST: usize = 40;

/// The value in a file of `torch.save`. An array in it is given by the rest of its name in the store.
pub(crate) fn parse_typed(input: &Input<'_>) -> Result<Plain> {
    with_pickle(input, |root, budget| Converter { budget, path: Vec::new(), depth: 0 }.node(root))
}

struct Converter<'b, 'l> {
    budget: &'b mut Budget<'l>,
    path: Vec<String>,
    depth: usize,
}

impl Converter<'_, '_> {
    fn node(&mut self, object: Object<'_>) -> Result<Plain> {
        if self.depth == DEEPEST {
            bail!(Unsupported, "it has over {DEEPEST} levels");
        }
        self.budget.spend(Budget::STEP)?;
        self.depth += 1;
        let converted = self.convert(object);
        self.depth -= 1;
        converted
    }

    fn convert(&mut self, object: Object<'_>) -> Result<Plain> {
        if let Some(text) = latin1_text(object).and_then(Object::text) {
            self.budget.spend(text.len())?;
            return Ok(Plain::Scalar(Value::Bytes(text.chars().map(|char| char as u8).collect())));
        }
        if let Some(value) = scalar(object) {
            self.budget.spend(value.as_str().map_or(0, str::len))?;
            let kind = match (object.kind(), object.record().and_then(|it| it.callee.global())) {
                (Kind::BigInt(_), _) if value.as_str().is_some() => "decimal int",
                (Kind::Global(..), _) if dtype(Some(object)).is_ok() => "torch.dtype",
                (Kind::Global(..), _) => bail!(Unsupported, "it refers to {value}, which is code"),
                (_, Some(("torch", "device"))) => "torch.device",
                (_, Some(("numpy", "dtype"))) => "numpy.dtype name",
                (_, Some((module, _))) if module.starts_with("pathlib") => "Path",
                _ => return Ok(Plain::Scalar(value)),
            };
            return Ok(typed(kind, Plain::Scalar(value)));
        }
        match object.kind() {
            Kind::None => Ok(Plain::None),
            Kind::Sequence(items) if object.is_tuple() => self.items(items).map(Plain::Tuple),
            Kind::Sequence(items) => self.items(items).map(Plain::List),
            Kind::Dict(pairs) => self.dict(pairs),
            Kind::Record(record) => self.record(record),
            _ => bail!(Unsupported, "it was not pickled as `torch.save` does by default"),
        }
    }

    fn record(&mut self, record: Record<'_>) -> Result<Plain> {
        let (module, name) = record.callee.global().unwrap_or_default();
        if is_numpy_array(record) || module == "torch._utils" {
            let rest = String::from_iter(self.path.iter().map(|step| format!(".{step}")));
            self.budget.spend(rest.len())?;
            let kind = if module == "torch._utils" { "stored tensor" } else { "stored array" };
            return Ok(typed(kind, Plain::Scalar(rest.into())));
        }
        let fields = record.state.filter(|state| matches!(state.kind(), Kind::Dict(_)));
        let is_builtin = matches!(module, "builtins" | "__builtin__");
        let (kind, value) = match (name, record.args.get(0), fields) {
            ("bytes", None, _) if is_builtin => return Ok(Plain::Scalar(Value::Bytes(Vec::new()))),
            ("set" | "frozenset" | "bytearray", Some(of), _) if is_builtin => {
                (name, self.node(of)?)
            }
            ("complex" | "range" | "xrange" | "slice", ..) if is_builtin => {
                (name.trim_start_matches('x'), Plain::List(self.items(record.args)?))
            }
            ("Size", Some(axes), _) if module == "torch" => ("torch.Size", self.node(axes)?),
            ("Counter", Some(of), _) if module == "collections" => (name, self.node(of)?),
            ("OrderedDict", None, _) if module == "collections" => (name, self.dict(record.pairs)?),
            ("Namespace" | "SimpleNamespace", None, Some(fields)) => (name, self.node(fields)?),
            // A dataclass, or a named tuple or a member of an enum.
            (_, None, Some(fields)) if record.items.is_empty() && record.pairs.is_empty() => {
                return Ok(of_class("object", name, self.node(fields)?));
            }
            (_, Some(_), None) if record.items.is_empty() && record.pairs.is_empty() => {
                return Ok(of_class("call", name, Plain::Tuple(self.items(record.args)?)));
            }
            _ => match record.state.and_then(|state| state.sequence()?.get(0)) {
                Some(data) if name == "BytesIO" => (name, self.node(data)?),
                _ => bail!(Unsupported, "it holds a {module}.{name}, which only its code can make"),
            },
        };
        Ok(typed(kind, value))
    }

    fn items(&mut self, items: Items<'_>) -> Result<Vec<Plain>> {
        items.iter().enumerate().map(|(at, item)| self.member(at.to_string(), item)).collect()
    }

    fn dict(&mut self, pairs: Items<'_>) -> Result<Plain> {
        let mut entries = Vec::new();
        for [key, value] in pairs.pairs() {
            let step = scalar(key).map(|key| key.to_string()).unwrap_or_default();
            entries.push((self.node(key)?, self.member(step, value)?));
        }
        let is_plain = |(key, _): &(Plain, Plain)| match key {
            Plain::Scalar(key) => key.as_str() != Some(TYPE) && !matches!(key, Value::Bytes(_)),
            other => matches!(other, Plain::None),
        };
        Ok(match entries.iter().all(is_plain) {
            true => Plain::Map(entries),
            false => {
                typed("dict", Plain::List(entries.into_iter().flat_map(<[_; 2]>::from).collect()))
            }
        })
    }

    fn member(&mut self, step: String, object: Object<'_>) -> Result<Plain> {
        self.path.push(step);
        let converted = self.node(object);
        self.path.pop();
        converted
    }
}

fn text(text: &str) -> Plain {
    Plain::Scalar(text.into())
}

fn typed(kind: &str, value: Plain) -> Plain {
    Plain::Map(vec![(text(TYPE), text(kind)), (text(VALUE), value)])
}

fn of_class(kind: &str, class: &str, value: Plain) -> Plain {
    Plain::Map(vec![(text(TYPE), text(kind)), (text("class"), text(class)), (text(VALUE), value)])
}
