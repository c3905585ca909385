//! What a dataset's columns are called, and what each holds.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::dtype::{DType, element_count};
use crate::error::{Error, Quoted, Result, bail};
use crate::format::OFFSETS_SUFFIX;
use crate::limits::{Limits, within};
use crate::tensor::Layout;

/// What each row of a [`Column`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ColumnKind {
    /// A tensor of the column's shape.
    Fixed,
    /// Any number of items, each a tensor of the column's shape.
    Ragged,
    /// UTF-8 text, held as a ragged column of `u8`.
    Text,
    /// Any bytes, held as a ragged column of `u8`.
    Bytes,
}

impl ColumnKind {
    /// The name in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Fixed => "fixed",
            Self::Ragged => "ragged",
            Self::Text => "text",
            Self::Bytes => "bytes",
        }
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::Fixed, Self::Ragged, Self::Text, Self::Bytes].into_iter().find(|k| k.name() == name)
    }
}

/// One column of a [`Schema`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Column {
    name: String,
    kind: ColumnKind,
    dtype: DType,
    shape: Vec<usize>,
}

impl Column {
    /// Each row is a tensor of `shape`. With `&[]` it is one number.
    pub fn fixed(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        Self::new(name, ColumnKind::Fixed, dtype, shape)
    }

    /// Each row has a first axis of its own length, and then the axes of `item_shape`.
    pub fn ragged(name: impl Into<String>, dtype: DType, item_shape: &[usize]) -> Self {
        Self::new(name, ColumnKind::Ragged, dtype, item_shape)
    }

    /// Each row is a string.
    pub fn text(name: impl Into<String>) -> Self {
        Self::new(name, ColumnKind::Text, DType::U8, &[])
    }

    /// Each row is a string of bytes.
    pub fn bytes(name: impl Into<String>) -> Self {
        Self::new(name, ColumnKind::Bytes, DType::U8, &[])
    }

    /// The name, which may be any text.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What each row is.
    pub fn kind(&self) -> ColumnKind {
        self.kind
    }

    /// The type of the elements: `u8` for text and bytes.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The axes that are the same in every row: all of a fixed column's, and all but the first of
    /// a ragged one's.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether rows differ in length, as text and bytes also do.
    pub fn is_ragged(&self) -> bool {
        self.kind != ColumnKind::Fixed
    }

    pub(super) fn new(
        name: impl Into<String>,
        kind: ColumnKind,
        dtype: DType,
        shape: &[usize],
    ) -> Self {
        Self { name: name.into(), kind, dtype, shape: shape.to_vec() }
    }

    pub(super) fn offsets_name(&self) -> String {
        format!("{}{OFFSETS_SUFFIX}", self.name)
    }

    fn check(&self) -> Result<()> {
        let limits = Limits::default();
        within!(limits.rank, self.shape.len() + 1, "axes")?;
        let is_string = matches!(self.kind, ColumnKind::Text | ColumnKind::Bytes);
        if is_string && (self.dtype != DType::U8 || !self.shape.is_empty()) {
            bail!(InvalidInput, "{} must be held as single u8 elements", self.kind.name());
        }
        Layout::contiguous(self.dtype, &self.shape).map(drop)
    }
}

/// Shows the type without the name: `f32 [128]`, `u16 [*]` or `text`.
impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lengths = self.shape.iter().map(usize::to_string);
        let axes: Vec<String> = match self.kind {
            ColumnKind::Fixed => lengths.collect(),
            ColumnKind::Ragged => ["*".to_owned()].into_iter().chain(lengths).collect(),
            string => return f.pad(string.name()),
        };
        f.pad(&format!("{} [{}]", self.dtype, axes.join(", ")))
    }
}

/// A dataset's columns, in order. Cloning it is cheap.
///
/// ```
/// use tensorfile::DType;
/// use tensorfile::dataset::{Column, Schema};
///
/// let schema = Schema::new([Column::ragged("boxes", DType::F32, &[4]), Column::text("caption")])?;
/// assert_eq!(schema.column("boxes")?.to_string(), "f32 [*, 4]");
/// # Ok::<(), tensorfile::Error>(())
/// ```
#[derive(Clone)]
pub struct Schema {
    columns: Arc<[Column]>,
    positions: Arc<HashMap<String, usize>>,
}

impl Schema {
    /// Fails if there are no columns, if a name is used twice, or if a shape splits a block of a
    /// packed dtype. A ragged column `x` also uses the name `x.offsets`.
    pub fn new(columns: impl IntoIterator<Item = Column>) -> Result<Self> {
        let columns: Arc<[Column]> = columns.into_iter().collect();
        if columns.is_empty() {
            bail!(InvalidInput, "a dataset needs at least one column");
        }
        let mut positions = HashMap::with_capacity(columns.len());
        for (position, column) in columns.iter().enumerate() {
            column.check().map_err(|error| error.in_tensor(&column.name))?;
            if positions.insert(column.name.clone(), position).is_some() {
                bail!(InvalidInput, "two columns are called {}", Quoted(&column.name));
            }
        }
        let mut offsets = columns.iter().filter(|c| c.is_ragged()).map(Column::offsets_name);
        if let Some(name) = offsets.find(|name| positions.contains_key(name)) {
            bail!(InvalidInput, "the name {} is taken by a ragged column's offsets", Quoted(&name));
        }
        Ok(Self { columns, positions: Arc::new(positions) })
    }

    /// The columns, in the order in which they were given.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The column called `name`.
    pub fn column(&self, name: &str) -> Result<&Column> {
        Ok(&self.columns[self.position(name)?])
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.positions.contains_key(name)
    }

    pub(super) fn position(&self, name: &str) -> Result<usize> {
        let unknown = || Error::unknown_name("column", name, self.columns.iter().map(Column::name));
        self.positions.get(name).copied().ok_or_else(unknown)
    }

    /// Fails, naming a column, unless `found` has these same columns, in any order.
    pub(super) fn expect_same(&self, found: &Self) -> Result<()> {
        for column in self.columns() {
            let name = Quoted(&column.name);
            match found.positions.get(&column.name).map(|&position| &found.columns[position]) {
                None => bail!(UnknownName, "the column {name} is expected, but missing"),
                Some(other) if other.dtype != column.dtype => {
                    bail!(DTypeMismatch, "the column {name} should be {column}, but is {other}")
                }
                Some(other) if other != column => {
                    bail!(ShapeMismatch, "the column {name} should be {column}, but is {other}")
                }
                Some(_) => {}
            }
        }
        match found.columns.iter().find(|column| !self.positions.contains_key(&column.name)) {
            Some(extra) => bail!(UnknownName, "the column {} is not expected", Quoted(&extra.name)),
            None => Ok(()),
        }
    }
}

impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        self.columns == other.columns
    }
}

impl Eq for Schema {}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.columns.iter().map(|c| (&c.name, c.to_string()))).finish()
    }
}

/// The type of one step along an array's first axis: a fixed column's row, or a ragged one's item.
#[derive(Clone, Debug)]
pub(super) struct Item {
    pub dtype: DType,
    pub shape: Arc<[usize]>,
}

impl Item {
    pub fn of(column: &Column) -> Self {
        Self { dtype: column.dtype, shape: column.shape().into() }
    }

    pub fn number(dtype: DType) -> Self {
        Self { dtype, shape: [].into() }
    }

    pub fn elements(&self) -> usize {
        element_count(&self.shape).expect("the schema has checked the shape")
    }

    pub fn bytes(&self) -> usize {
        self.elements() / self.dtype.block_elements() * self.dtype.block_bytes()
    }

    /// The shape of so many items.
    pub fn stacked(&self, items: usize) -> Vec<usize> {
        [&[items], &self.shape[..]].concat()
    }

    pub fn layout(&self, items: usize) -> Result<Layout> {
        Layout::contiguous(self.dtype, &self.stacked(items))
    }
}
