//! An Arrow schema as flat columns, each with the way from a batch down to its values.

use serde_json::Value;

use super::flatbuffer::Table;
use crate::dtype::DType;
use crate::error::{Result, bail, error};
use crate::format::json::expect_room_to_parse;
use crate::limits::{AllocBudget, Limits, within};

pub(super) struct Schema {
    pub columns: Vec<Column>,
    /// For each field, depth first, which is the order of a batch's nodes.
    pub buffers: Vec<BufferCount>,
    pub metadata: Vec<(String, String)>,
}

/// How many of a batch's buffers a field takes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BufferCount {
    Exactly(usize),
    /// So many, and one more before version 5 of the format.
    Union(usize),
    /// Two, and as many more as the batch says.
    Variadic,
    Unknown,
}

/// A field with no children, or one that cannot be read.
pub(super) struct Column {
    pub name: String,
    pub plan: Result<Plan>,
}

pub(super) struct Plan {
    /// The structs and lists that the values are in, from the outside.
    pub steps: Vec<(usize, Step)>,
    /// The node of the values.
    pub node: usize,
    pub values: Values,
    /// The axes that are the same in every row.
    pub shape: Vec<usize>,
    /// `ragged`, `text` or `bytes`, unless the column is fixed.
    pub kind: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    Struct,
    FixedList(usize),
    /// With offsets of `width` bytes, and perhaps a length that the schema promises.
    List {
        width: usize,
        len: Option<usize>,
    },
}

#[derive(Clone, Copy)]
pub(super) enum Values {
    /// Booleans are bits.
    Numbers(DType),
    /// With offsets of `width` bytes.
    Strings {
        width: usize,
    },
    FixedStrings {
        len: usize,
    },
}

impl Plan {
    pub fn dtype(&self) -> DType {
        if let Values::Numbers(dtype) = self.values { dtype } else { DType::U8 }
    }
}

enum Type {
    Nested(Step),
    Leaf(Values, Option<&'static str>),
    /// What it holds, in words.
    Unreadable(&'static str),
}

impl Type {
    fn of(field: Table<'_>) -> Result<(Self, BufferCount)> {
        use BufferCount::{Exactly, Union, Unknown, Variadic};
        if field.table(4)?.is_some() {
            return Ok((Self::Unreadable("dictionary-encoded values"), Exactly(2)));
        }
        let Some(details) = field.table(3)? else { bail!(Malformed, "a field has no type") };
        let numbers = |dtype| (Self::Leaf(Values::Numbers(dtype), None), Exactly(2));
        let strings = |width, kind| (Self::Leaf(Values::Strings { width }, Some(kind)), Exactly(3));
        let list = |width| (Self::Nested(Step::List { width, len: None }), Exactly(2));
        let other = |what, buffers| (Self::Unreadable(what), buffers);
        let size = || details.number::<4>(0).map(|size| size as usize);
        Ok(match field.number::<1>(2)? {
            1 => other("nulls", Exactly(0)),
            2 => match (size()?, details.number::<1>(1)? != 0) {
                (8, false) => numbers(DType::U8),
                (16, false) => numbers(DType::U16),
                (32, false) => numbers(DType::U32),
                (64, false) => numbers(DType::U64),
                (8, true) => numbers(DType::I8),
                (16, true) => numbers(DType::I16),
                (32, true) => numbers(DType::I32),
                (64, true) => numbers(DType::I64),
                _ => other("integers of an unknown width", Exactly(2)),
            },
            3 => match details.number::<2>(0)? {
                0 => numbers(DType::F16),
                1 => numbers(DType::F32),
                2 => numbers(DType::F64),
                _ => other("floats of an unknown width", Exactly(2)),
            },
            4 => strings(4, "bytes"),
            5 => strings(4, "text"),
            6 => numbers(DType::Bool),
            7 => other("decimals", Exactly(2)),
            8 => other("dates", Exactly(2)),
            9 => other("times", Exactly(2)),
            10 => other("timestamps", Exactly(2)),
            11 => other("intervals", Exactly(2)),
            12 => list(4),
            13 => (Self::Nested(Step::Struct), Exactly(1)),
            14 => other("unions", Union(1 + usize::from(details.number::<2>(0)? != 0))),
            15 => match size()? {
                0 => other("strings of no bytes", Exactly(2)),
                len => (Self::Leaf(Values::FixedStrings { len }, Some("bytes")), Exactly(2)),
            },
            16 => (Self::Nested(Step::FixedList(size()?)), Exactly(1)),
            17 => other("maps", Exactly(2)),
            18 => other("durations", Exactly(2)),
            19 => strings(8, "bytes"),
            20 => strings(8, "text"),
            21 => list(8),
            22 => other("run-end encoded values", Exactly(0)),
            23 | 24 => other("string views", Variadic),
            25 | 26 => other("list views", Exactly(3)),
            _ => other("values of an unknown type", Unknown),
        })
    }
}

/// What a field inherits from those that it is in.
#[derive(Clone, Default)]
struct Scope {
    name: String,
    steps: Vec<(usize, Step)>,
    shape: Vec<usize>,
    is_ragged: bool,
    /// The lengths that an `Array2D` or the like promises for the next lists, innermost first.
    promised: Vec<Option<usize>>,
    /// An outer field is listed as unreadable, so this one only takes its place in a batch.
    is_skipped: bool,
    depth: usize,
}

struct Walk<'l> {
    schema: Schema,
    limits: &'l Limits,
    budget: AllocBudget,
    /// Fields may share their parts, so a small header could spell an enormous schema.
    effort_left: usize,
}

impl Schema {
    pub fn parse(schema: Table<'_>, limits: &Limits) -> Result<Self> {
        if schema.number::<2>(0)? != 0 {
            bail!(Unsupported, "big-endian Arrow files cannot be read");
        }
        let mut walk = Walk {
            schema: Self { columns: Vec::new(), buffers: Vec::new(), metadata: Vec::new() },
            limits,
            budget: AllocBudget::default(),
            effort_left: schema.buffer_len().saturating_mul(64),
        };
        let metadata = walk.pairs(schema, 2)?;
        let features = json_under(&metadata, "huggingface")?;
        for field in schema.tables(1)? {
            let field = field?;
            let name = field.text(0)?;
            // Older releases of `datasets` pickled the type, and give the shape only here.
            let promised =
                lengths(&features["info"]["features"][name]["shape"]).unwrap_or_default();
            walk.field(field, Scope { name: name.to_owned(), promised, ..Scope::default() })?;
        }
        let owned = metadata.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        Ok(Self { metadata: owned.collect(), ..walk.schema })
    }
}

impl Walk<'_> {
    fn field(&mut self, field: Table<'_>, mut scope: Scope) -> Result<()> {
        let (limits, node) = (self.limits, self.schema.buffers.len());
        within!(limits.nesting, scope.depth, "levels of nesting")?;
        within!(limits.rank, scope.shape.len().max(scope.promised.len()) + 1, "axes")?;
        within!(limits.tensors, self.schema.columns.len(), "tensors")?;
        let axes = scope.depth + scope.shape.len() + scope.promised.len();
        self.spend(AllocBudget::ITEM + scope.name.len() + 16 * axes)?;
        let (field_type, buffers) = Type::of(field)?;
        self.schema.buffers.push(buffers);

        let is_struct = matches!(field_type, Type::Nested(Step::Struct));
        let children = field.tables(5)?;
        if !scope.is_skipped {
            let extension = self.pairs(field, 6)?;
            let plan = match field_type {
                Type::Unreadable(what) => Some(Err(what)),
                Type::Nested(Step::Struct) if children.len() == 0 => Some(Err("empty structs")),
                Type::Nested(_) if !is_struct && children.len() != 1 => {
                    bail!(Malformed, "a list must have one child, not {}", children.len())
                }
                Type::Nested(step) => {
                    let name = value_of(&extension, "ARROW:extension:name");
                    let details = json_under(&extension, "ARROW:extension:metadata")?;
                    scope.enter(node, step, name, &details).err().map(Err)
                }
                Type::Leaf(values, kind) => Some(scope.plan(node, values, kind)),
            };
            if let Some(plan) = plan {
                let plan = plan
                    .map_err(|what| error!(Unsupported, "it holds {what}, which cannot be read"));
                self.schema.columns.push(Column { name: scope.name.clone(), plan });
                scope.is_skipped = true;
            }
        }
        // A dictionary's children are in its own batches.
        if field.table(4)?.is_some() {
            return Ok(());
        }
        for child in children {
            let (child, mut scope) = (child?, Scope { depth: scope.depth + 1, ..scope.clone() });
            if is_struct {
                scope.name = format!("{}.{}", scope.name, child.text(0)?);
            }
            self.field(child, scope)?;
        }
        Ok(())
    }

    /// The keys and values in a table's field of custom metadata.
    fn pairs<'a>(&mut self, table: Table<'a>, field: usize) -> Result<Vec<(&'a str, &'a str)>> {
        let pair = |pair: Result<Table<'a>>| {
            let pair = pair?;
            let (key, value) = (pair.text(0)?, pair.text(1)?);
            self.spend(AllocBudget::ITEM + key.len() + value.len()).map(|()| (key, value))
        };
        table.tables(field)?.map(pair).collect()
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        let Some(left) = self.effort_left.checked_sub(bytes) else {
            bail!(Malformed, "the Arrow schema describes far more than its bytes could hold");
        };
        self.effort_left = left;
        self.budget.claim(2 * bytes)
    }
}

impl Scope {
    /// Goes into a struct or a list, or says what it is that cannot be read.
    fn enter(
        &mut self,
        node: usize,
        mut step: Step,
        extension: &str,
        details: &Value,
    ) -> Result<(), &'static str> {
        if extension.starts_with("datasets.") {
            self.promised = lengths(&details[0]).unwrap_or_default();
        }
        let promised = self.promised.pop().flatten();
        match &mut step {
            Step::Struct => self.promised.clear(),
            Step::FixedList(len) if extension == "arrow.fixed_shape_tensor" => {
                if lengths(&details["permutation"])
                    .is_some_and(|axes| !axes.iter().rev().is_sorted())
                {
                    return Err("tensors with permuted axes");
                }
                let shape = lengths(&details["shape"]).into_iter().flatten().rev().flatten();
                let shape: Vec<usize> = shape.collect();
                if shape.iter().try_fold(1, |all: usize, &axis| all.checked_mul(axis)) != Some(*len)
                {
                    return Err("tensors whose shape does not match their length");
                }
                self.shape.extend(shape);
            }
            Step::FixedList(len) => self.shape.push(*len),
            Step::List { len, .. } if promised.is_some() => {
                *len = promised;
                self.shape.extend(promised);
            }
            Step::List { .. } if self.is_in_list() => {
                return Err("nested lists of no fixed length");
            }
            Step::List { .. } => self.is_ragged = true,
        }
        self.steps.push((node, step));
        Ok(())
    }

    fn plan(
        &self,
        node: usize,
        values: Values,
        kind: Option<&'static str>,
    ) -> Result<Plan, &'static str> {
        if kind.is_some() && self.is_in_list() {
            return Err("lists of strings");
        }
        let kind = kind.or(self.is_ragged.then_some("ragged"));
        Ok(Plan { steps: self.steps.clone(), node, values, shape: self.shape.clone(), kind })
    }

    fn is_in_list(&self) -> bool {
        self.steps.iter().any(|(_, step)| !matches!(step, Step::Struct))
    }
}

fn value_of<'a>(pairs: &[(&str, &'a str)], key: &str) -> &'a str {
    pairs.iter().find(|(known, _)| *known == key).map_or("", |(_, value)| value)
}

/// Null if the value is missing or is not JSON, as an extension's need not be.
fn json_under(pairs: &[(&str, &str)], key: &str) -> Result<Value> {
    let text = value_of(pairs, key);
    expect_room_to_parse(text.as_bytes())?;
    Ok(serde_json::from_str(text).unwrap_or_default())
}

/// A list of numbers and nulls, last first.
fn lengths(list: &Value) -> Option<Vec<Option<usize>>> {
    let length = |item: &Value| item.as_u64()?.try_into().ok();
    Some(list.as_array()?.iter().rev().map(length).collect())
}
