//! `dataset.json`, the one authority on what a dataset holds.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::schema::{Column, ColumnKind, Item, Schema};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::format::OFFSETS_SUFFIX;
use crate::format::json::{decode_text, expect_room_to_parse};
use crate::format::npy;
use crate::limits::{Limits, within};
use crate::storage::disk;

pub(super) const FORMAT: &str = "tensorfile.dataset";
const VERSION: u64 = 1;

/// The bytes of one entry of an offsets file.
pub(super) const OFFSET_BYTES: usize = size_of::<i64>();

/// What one folder has committed.
#[derive(Clone, Debug)]
pub(super) struct Manifest {
    /// Drawn when the folder is created, and never changed.
    pub id: u128,
    pub schema: Schema,
    /// Whether the rows are in sub-folders. If so, there are none here, and no files.
    pub has_parts: bool,
    pub rows: usize,
    pub state: Option<String>,
    /// Each column's values, followed by its offsets if it is ragged.
    pub files: Vec<ColumnFile>,
}

/// One `.npy` file, as far as it is committed.
#[derive(Clone, Debug)]
pub(super) struct ColumnFile {
    pub column: usize,
    pub is_offsets: bool,
    pub name: String,
    pub item: Item,
    pub items: usize,
    /// Of the bytes after the header.
    pub crc32: u32,
}

impl ColumnFile {
    /// The header for the committed items. Its length does not depend on how many they are.
    pub fn header(&self) -> Result<Vec<u8>> {
        let Self { item, items, .. } = self;
        match (npy::type_string(item.dtype, ByteOrder::Little), item.dtype.size()) {
            (Some(_), _) => npy::header(item.dtype, &item.stacked(*items)),
            // NumPy is given the bytes of what it has no name for.
            (None, Some(1)) => npy::header(DType::U8, &item.stacked(*items)),
            (None, _) => npy::header(DType::U8, &[*items, item.bytes()]),
        }
    }

    /// The number of items that `header` describes, if it is one that this file could have.
    pub fn items_in(&self, header: &[u8]) -> Option<usize> {
        let shape = header.split(|&byte| byte == b'(').nth(1)?;
        let items = str::from_utf8(shape.split(|&byte| byte == b',').next()?).ok()?.parse().ok()?;
        (Self { items, ..self.clone() }.header().ok()? == header).then_some(items)
    }

    pub fn data_len(&self) -> u64 {
        self.items as u64 * self.item.bytes() as u64
    }

    /// Whether it holds nothing of any row, so that it need not exist yet.
    pub fn is_blank(&self) -> bool {
        self.items == usize::from(self.is_offsets)
    }
}

impl Manifest {
    /// The manifest of a new dataset.
    pub fn new(schema: &Schema, has_parts: bool) -> Result<Self> {
        let draw = || RandomState::new().hash_one((SystemTime::now(), disk::process_id()));
        Self::empty(u128::from(draw()) << 64 | u128::from(draw()), schema.clone(), has_parts)
    }

    fn empty(id: u128, schema: Schema, has_parts: bool) -> Result<Self> {
        if let Some(column) = schema.columns().iter().find(|column| Item::of(column).bytes() == 0) {
            let error = error!(InvalidInput, "a column of {column} would hold no bytes");
            return Err(error.in_tensor(column.name()));
        }
        let files = if has_parts { Vec::new() } else { blank_files(&schema) };
        Ok(Self { id, schema, has_parts, rows: 0, state: None, files })
    }

    pub fn column_name(&self, file: &ColumnFile) -> &str {
        self.schema.columns()[file.column].name()
    }

    pub fn to_text(&self) -> Result<String> {
        let describe = |column: &Column| {
            let (kind, dtype) = (column.kind().name(), column.dtype().to_string());
            json!({"name": column.name(), "kind": kind, "dtype": dtype, "shape": column.shape()})
        };
        let mut columns: Vec<Value> = self.schema.columns().iter().map(describe).collect();
        for file in &self.files {
            columns[file.column][role(file)] =
                json!({"file": file.name, "items": file.items, "crc32": file.crc32});
        }
        // The identity comes early, where a reader can check it without reading the rest.
        let mut fields = vec![
            ("format", json!(FORMAT)),
            ("version", json!(VERSION)),
            ("id", json!(id_text(self.id))),
            ("parts", json!(self.has_parts)),
            ("rows", json!(self.rows)),
            ("state", json!(self.state)),
            ("columns", json!(columns)),
        ];
        let object = fields.iter().map(|(key, value)| (key.to_string(), value.clone())).collect();
        fields.push(("crc32", json!(checksum(object))));

        let line = |(key, value): &(&str, Value)| match value {
            Value::Array(members) => {
                let lines: Vec<_> = members.iter().map(|member| format!("    {member}")).collect();
                format!("  \"{key}\": [\n{}\n  ]", lines.join(",\n"))
            }
            _ => format!("  \"{key}\": {value}"),
        };
        let text = format!("{{\n{}\n}}\n", fields.iter().map(line).collect::<Vec<_>>().join(",\n"));
        let limits = Limits::default();
        within!(limits.tensors, self.files.len().max(self.schema.columns().len()), "columns")?;
        within!(limits.header_bytes, text.len(), "bytes of manifest")?;
        Ok(text)
    }

    pub fn parse(bytes: &[u8], limits: &Limits) -> Result<Self> {
        const LOST: &str = "so nothing says which rows are committed; restore it from a copy, or \
                            open each column's .npy file by itself";
        expect_room_to_parse(bytes)?;
        if is_blank(bytes) {
            bail!(Truncated, "the dataset's manifest is empty, {LOST}");
        }
        let mut object: Map<String, Value> =
            serde_json::from_str(&decode_text(bytes)).map_err(|why| match why.is_eof() {
                true => error!(Truncated, "the dataset's manifest is cut short, {LOST}"),
                false => error!(Malformed, "the manifest is not a JSON object: {why}"),
            })?;
        // What is made of the values takes no more than they do.
        expect_room_to_parse(bytes)?;
        if object.get("format").and_then(Value::as_str) != Some(FORMAT) {
            bail!(UnknownFormat, "it is not a dataset's manifest: its format is not {FORMAT:?}");
        }
        let version = field(&object, "version", Value::as_u64)?;
        if version != VERSION {
            bail!(
                Unsupported,
                "the dataset has version {version}, and this release of tensorfile reads version \
                 {VERSION}; upgrade tensorfile"
            );
        }
        let manifest = Self::from_fields(&object, limits).map_err(|error| match error.kind() {
            ErrorKind::LimitExceeded => error,
            _ => Error::new(ErrorKind::Malformed, error.to_string()),
        })?;
        // Recovery cuts files to the lengths given here, so one wrong digit could cost rows.
        let recorded = field(&object, "crc32", as_crc32)?;
        object.remove("crc32");
        let found = checksum(object);
        if found != recorded {
            bail!(Damaged, "the manifest is damaged: its CRC-32 is {found}, not {recorded}");
        }
        Ok(manifest)
    }

    fn from_fields(object: &Map<String, Value>, limits: &Limits) -> Result<Self> {
        let listed: Vec<_> =
            field(object, "columns", |v| v.as_array()?.iter().map(Value::as_object).collect())?;
        within!(limits.tensors, listed.len(), "columns")?;
        let columns = listed.iter().map(|column| parse_column(column, limits));
        let schema = Schema::new(columns.collect::<Result<Vec<_>>>()?)?;
        let id = field(object, "id", |id| u128::from_str_radix(id.as_str()?, 16).ok())?;

        let mut manifest = Self::empty(id, schema, field(object, "parts", Value::as_bool)?)?;
        let has_parts = manifest.has_parts;
        let rows = field(object, "rows", |v| as_len(v).filter(|&rows| rows == 0 || !has_parts))?;
        manifest.rows = rows;
        manifest.state = field(object, "state", |state| match state {
            Value::Null => Some(None),
            _ => state.as_str().map(|text| Some(text.to_owned())),
        })?;
        for file in &mut manifest.files {
            let column = &manifest.schema.columns()[file.column];
            let items = match column.is_ragged() {
                _ if file.is_offsets => Some(rows + 1),
                true if rows > 0 => None,
                _ => Some(rows),
            };
            let entry = field(listed[file.column], role(file), Value::as_object);
            let parsed = entry.and_then(|entry| parse_file(entry, items, file));
            parsed.map_err(|error| error.in_tensor(column.name()))?;
        }
        Ok(manifest)
    }
}

/// Whether this is what an unfinished copy or a careless editor leaves of a manifest.
pub(super) fn is_blank(bytes: &[u8]) -> bool {
    decode_text(bytes).chars().all(|c| c == '\0' || c.is_whitespace())
}

pub(super) fn id_text(id: u128) -> String {
    format!("{id:032x}")
}

/// Whether `name` is safe to use in a file's name on any system.
pub(super) fn is_plain(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

fn blank_files(schema: &Schema) -> Vec<ColumnFile> {
    let is_windows_device = |name: &str| {
        let unnumbered = name.strip_suffix(|c: char| c.is_ascii_digit());
        matches!(name, "con" | "prn" | "aux" | "nul") || matches!(unnumbered, Some("com" | "lpt"))
    };
    let (mut files, mut taken) = (Vec::new(), HashSet::new());
    for (position, column) in schema.columns().iter().enumerate() {
        // Some file systems ignore case. No plain name has a dot, so the other kind cannot clash.
        let lower = column.name().to_ascii_lowercase();
        let stem = match is_plain(&lower) && !is_windows_device(&lower) && taken.insert(lower) {
            true => column.name().to_owned(),
            false => format!("column.{position}"),
        };
        let (name, item) = (format!("{stem}.npy"), Item::of(column));
        let values =
            ColumnFile { column: position, is_offsets: false, name, item, items: 0, crc32: 0 };
        let offsets = column.is_ragged().then(|| ColumnFile {
            column: position,
            is_offsets: true,
            name: format!("{stem}{OFFSETS_SUFFIX}.npy"),
            item: Item::number(DType::I64),
            items: 1,
            crc32: crc32fast::hash(&[0; OFFSET_BYTES]),
        });
        files.extend([values].into_iter().chain(offsets));
    }
    files
}

fn role(file: &ColumnFile) -> &'static str {
    if file.is_offsets { "offsets" } else { "values" }
}

/// Covers what the manifest says, and not how it is spaced or ordered.
fn checksum(object: Map<String, Value>) -> u32 {
    let mut object = Value::Object(object);
    object.sort_all_objects();
    crc32fast::hash(object.to_string().as_bytes())
}

fn parse_column(object: &Map<String, Value>, limits: &Limits) -> Result<Column> {
    let shape: Vec<usize> = field(object, "shape", |v| v.as_array()?.iter().map(as_len).collect())?;
    within!(limits.rank, shape.len() + 1, "axes")?;
    Ok(Column::new(
        field(object, "name", Value::as_str)?,
        field(object, "kind", |kind| ColumnKind::named(kind.as_str()?))?,
        field(object, "dtype", |dtype| dtype.as_str().filter(|d| is_plain(d))?.parse().ok())?,
        &shape,
    ))
}

fn parse_file(
    entry: &Map<String, Value>,
    items: Option<usize>,
    file: &mut ColumnFile,
) -> Result<()> {
    // The name follows from the schema. It is written for other programs, and never used as a path.
    field(entry, "file", |name| (*name == file.name).then_some(()))?;
    file.items = field(entry, "items", |v| as_len(v).filter(|&n| items.is_none_or(|i| i == n)))?;
    file.crc32 = field(entry, "crc32", as_crc32)?;
    file.item.layout(file.items).map(drop)
}

fn field<'v, T>(
    object: &'v Map<String, Value>,
    key: &str,
    read: impl FnOnce(&'v Value) -> Option<T>,
) -> Result<T> {
    let Some(value) = object.get(key) else { bail!(Malformed, "the manifest has no {key:?}") };
    read(value).ok_or_else(|| {
        error!(Malformed, "the manifest's {key:?} cannot be {}", Quoted(&value.to_string()))
    })
}

fn as_len(value: &Value) -> Option<usize> {
    isize::try_from(value.as_u64()?).ok().map(|len| len as usize)
}

fn as_crc32(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
