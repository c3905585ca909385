//! Storages, the flat buffers that a checkpoint keeps outside its pickle, and the views of them that
//! become entries of the catalog.

use std::ops::Range;

use super::latin1::Pool;
use super::pickle::{Kind, Object};
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::{Catalog, Checksum, Deflated, Entry, Extracted, Placement};
use crate::limits::{Limits, within};

/// Real keys are counters or addresses. The bound keeps the cost of a look-up constant.
const LONGEST_KEY: usize = 255;

/// Where some bytes lie in the file.
#[derive(Clone)]
pub struct Location {
    pub stored: Range<u64>,
    pub deflated: Option<Deflated>,
    pub crc32: Option<u32>,
}

impl Location {
    pub fn plain(stored: Range<u64>) -> Self {
        Self { stored, deflated: None, crc32: None }
    }
}

/// What the zip form or the legacy form tells about the bytes that a pickle refers to.
pub struct Container<'a> {
    pub pickle: Location,
    /// The elements of the NumPy arrays that the pickle holds as text.
    pub arrays: Pool,
    pub storage: &'a dyn Fn(&str) -> Result<Location>,
    pub byte_order: ByteOrder,
}

/// A pickle's reference to a storage.
#[derive(Clone, Copy)]
pub struct StorageId<'g> {
    pub key: &'g str,
    /// The name of its class, such as `FloatStorage`.
    pub class: &'g str,
    pub elements: u64,
    /// Before PyTorch 0.4.1 a storage could be a part of another: these elements of it.
    pub window: Option<(u64, u64)>,
}

impl<'g> StorageId<'g> {
    /// Reads a persistent id, or gives `None` if it stands for something other than a storage.
    pub fn parse(id: Object<'g>) -> Result<Option<Self>> {
        if tag(id) != Some("storage") {
            return Ok(None);
        }
        let parsed = id.text().map_or_else(|| Self::from_tuple(id), Self::from_repr);
        match parsed.filter(|storage| storage.key.len() <= LONGEST_KEY) {
            Some(storage) => Ok(Some(storage)),
            None => bail!(Malformed, "a storage is not given as a class, a key and a length"),
        }
    }

    fn from_tuple(id: Object<'g>) -> Option<Self> {
        let fields = id.sequence()?;
        let [_tag, class, key, _device, elements] = fields.first()?;
        let window = match fields.get(5).map(Object::kind) {
            None | Some(Kind::None) => None,
            Some(Kind::Sequence(view)) => Some((view.get(1)?.count()?, view.get(2)?.count()?)),
            Some(_) => return None,
        };
        let (_module, class) = class.global()?;
        Some(Self { key: key.text()?, class, elements: elements.count()?, window })
    }

    /// Protocol 0 has only text for ids: `('storage', <class 'torch.IntStorage'>, '0', 'cpu', 2)`.
    fn from_repr(id: &'g str) -> Option<Self> {
        let id = id.strip_suffix(')').filter(|id| id.len() <= 2 * LONGEST_KEY)?;
        let fields: Vec<_> = id.split(", ").collect();
        let ([_, class, key, _, elements] | [_, class, key, _, elements, "None"]) = fields[..]
        else {
            return None;
        };
        let (_module, class) = class.strip_suffix("'>")?.rsplit_once('.')?;
        Some(Self {
            key: key.trim_matches('\''),
            class,
            elements: elements.parse().ok()?,
            window: None,
        })
    }

    /// The bytes of one element.
    pub fn element_size(&self) -> Result<u64> {
        match self.class {
            "QInt8Storage" | "QUInt8Storage" | "QUInt4x2Storage" | "QUInt2x4Storage" => Ok(1),
            "QInt32Storage" => Ok(4),
            _ => Ok(self.dtype()?.block_bytes() as u64),
        }
    }

    pub fn dtype(&self) -> Result<DType> {
        Ok(match self.class {
            "FloatStorage" => DType::F32,
            "DoubleStorage" => DType::F64,
            "HalfStorage" => DType::F16,
            "BFloat16Storage" => DType::BF16,
            "LongStorage" => DType::I64,
            "IntStorage" => DType::I32,
            "ShortStorage" => DType::I16,
            "CharStorage" => DType::I8,
            "ByteStorage" | "UntypedStorage" | "_UntypedStorage" => DType::U8,
            "BoolStorage" => DType::Bool,
            "ComplexFloatStorage" => DType::C64,
            "ComplexDoubleStorage" => DType::C128,
            other => bail!(Unsupported, "storages of the class {} cannot be read", Quoted(other)),
        })
    }

    /// The bytes that so many of its elements take.
    pub fn byte_len(&self, elements: u64) -> Result<u64> {
        elements.checked_mul(self.element_size()?).ok_or_else(|| {
            error!(Malformed, "storage {} cannot have {elements} elements", Quoted(self.key))
        })
    }
}

/// What a persistent id stands for: a `storage`, or in the legacy form the class of a `module`.
pub fn tag(id: Object<'_>) -> Option<&str> {
    match id.text() {
        Some(repr) => {
            let rest = repr.strip_prefix("('")?;
            ["storage", "module"].into_iter().find(|tag| rest.starts_with(tag))
        }
        None => id.sequence()?.get(0)?.text(),
    }
}

/// Elements within some stored bytes. For `F4`, an element here is a byte that holds two.
pub struct View {
    pub location: Location,
    pub extracted: Option<Extracted>,
    pub dtype: DType,
    pub byte_order: ByteOrder,
    /// In bytes.
    pub skip: u64,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    pub conjugated: bool,
    pub negated: bool,
}

impl View {
    /// Little-endian, row-major elements that start where `location` does.
    pub fn new(location: Location, dtype: DType, shape: Vec<usize>) -> Self {
        Self {
            location,
            extracted: None,
            dtype,
            byte_order: ByteOrder::Little,
            skip: 0,
            strides: row_major(&shape),
            shape,
            conjugated: false,
            negated: false,
        }
    }

    pub fn add_to(mut self, catalog: &mut Catalog, name: &str) -> Result<()> {
        let placement = self.placement()?;
        if self.dtype == DType::F4 {
            let pairs = self.shape.pop().unwrap_or(1);
            self.shape.push(pairs.checked_mul(2).ok_or_else(too_large)?);
        }
        let Self { location: Location { stored, crc32, .. }, dtype, shape, .. } = self;
        let entry = Entry { name, dtype, shape: &shape, stored, placement: Some(&placement) };
        let index = catalog.push(entry)?;
        if let Some(crc32) = crc32 {
            catalog.set_checksum(index, Checksum { crc32, flag_offset: None })?;
        }
        Ok(())
    }

    fn placement(&self) -> Result<Placement> {
        let Self { dtype, conjugated, negated, .. } = *self;
        let is_swapped = self.byte_order == ByteOrder::Big && dtype.block_bytes() > 1;
        let is_opaque = dtype.kind() == DTypeKind::Opaque;
        if (is_opaque || dtype == DType::F4) && (is_swapped || conjugated || negated) {
            bail!(Unsupported, "its {dtype} elements are stored swapped, conjugated or negated");
        }
        let strides = match self.is_row_major() {
            true => None,
            false if dtype == DType::F4 => bail!(
                Unsupported,
                "its 4-bit elements are strided; call `.contiguous()` on it before saving"
            ),
            false => {
                let in_bytes = |stride: &usize| {
                    let bytes = stride.checked_mul(dtype.block_bytes());
                    bytes.and_then(|bytes| isize::try_from(bytes).ok()).ok_or_else(too_large)
                };
                Some(self.strides.iter().map(in_bytes).collect::<Result<_>>()?)
            }
        };
        Ok(Placement {
            byte_order: if is_swapped { ByteOrder::Big } else { ByteOrder::Little },
            // An empty tensor may begin anywhere, even past the end of its storage.
            skip: if self.shape.contains(&0) { 0 } else { self.skip },
            strides,
            deflated: self.location.deflated,
            extracted: self.extracted.clone(),
            conjugated: conjugated && dtype.kind() == DTypeKind::Complex,
            negated,
            ..Placement::default()
        })
    }

    fn is_row_major(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).zip(row_major(&self.shape));
        self.shape.contains(&0) || axes.all(|((&len, &stride), dense)| len == 1 || stride == dense)
    }
}

/// Strides saturate, since the catalog refuses any shape that makes them overflow.
fn row_major(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

/// Reads a shape or strides: one number for each axis.
pub fn axes(object: Object<'_>, limits: &Limits) -> Result<Vec<usize>> {
    // `torch.Size` is pickled as a call with the tuple for its argument.
    let tuple = object.record().and_then(|size| size.args.get(0)).unwrap_or(object);
    let not_counts = || error!(Malformed, "its shape or strides are not a tuple of whole numbers");
    let items = tuple.sequence().ok_or_else(not_counts)?;
    within!(limits.rank, items.len(), "axes")?;
    let narrow = |count: u64| usize::try_from(count).map_err(|_| too_large());
    items.iter().map(|item| narrow(item.count().ok_or_else(not_counts)?)).collect()
}

pub fn too_large() -> Error {
    error!(Malformed, "its shape, strides or offset reach further than can be addressed")
}
