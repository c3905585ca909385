//! Storages, the flat buffers that a checkpoint keeps outside its pickle, and the views of them that
//! become entries of the catalog.

use std::ops::Range;
use std::sync::Arc;

use super::inline::Inline;
use super::pickle::{Kind, Object};
use super::tar::Saved;
use crate::dtype::{ByteOrder, DType, DTypeKind};
use crate::error::{Error, Quoted, Result, bail, error};
use crate::format::zip::Member;
use crate::format::{Computed, Deflated, Extracted, Operand, Placement};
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

    pub fn of(member: &Member) -> Result<Self> {
        Ok(Self { stored: member.stored()?, deflated: member.deflated, crc32: member.crc32 })
    }
}

/// What the file around a pickle tells about the bytes that the pickle refers to.
pub struct Container<'a> {
    pub inline: Inline<'a>,
    pub storage: &'a dyn Fn(&str) -> Result<Location>,
    pub byte_order: ByteOrder,
    /// In the tar form, the tensors themselves are outside the pickle.
    pub saved: Option<&'a Saved>,
}

impl<'a> Container<'a> {
    /// Nothing is outside the pickle.
    pub fn new(inline: Inline<'a>) -> Self {
        let storage = &|_: &str| bail!(Unsupported, "its storage was kept outside the pickle");
        Self { inline, storage, byte_order: ByteOrder::Little, saved: None }
    }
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
#[derive(Clone)]
pub struct View {
    pub location: Location,
    pub extracted: Option<Extracted>,
    pub computed: Option<Arc<Computed>>,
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
            computed: None,
            dtype,
            byte_order: ByteOrder::Little,
            skip: 0,
            strides: row_major(&shape),
            shape,
            conjugated: false,
            negated: false,
        }
    }

    /// Another view of the same bytes, whose first element is `offset` elements after this one's.
    pub fn strided(self, offset: u64, shape: Vec<usize>, strides: Vec<usize>) -> Result<Self> {
        if shape.len() != strides.len() {
            bail!(Malformed, "the shape {shape:?} has the strides {strides:?}");
        }
        let skip = offset.checked_mul(self.dtype.block_bytes() as u64);
        let skip = skip.and_then(|skip| skip.checked_add(self.skip)).ok_or_else(too_large)?;
        Ok(Self { skip, shape, strides, ..self })
    }

    /// What the catalog takes.
    pub fn operand(&self) -> Result<Operand> {
        let (placement, mut shape) = (self.placement()?, self.shape.clone());
        if self.dtype == DType::F4 {
            let pairs = shape.pop().unwrap_or(1);
            shape.push(pairs.checked_mul(2).ok_or_else(too_large)?);
        }
        let Location { stored, crc32, .. } = self.location.clone();
        Ok(Operand { dtype: self.dtype, shape, stored, placement, crc32 })
    }

    fn placement(&self) -> Result<Placement> {
        let Self { dtype, conjugated, negated, .. } = *self;
        let is_swapped = self.byte_order == ByteOrder::Big && dtype.block_bytes() > 1;
        let is_opaque = dtype.kind() == DTypeKind::Opaque;
        if (is_opaque || dtype == DType::F4) && (is_swapped || conjugated || negated) {
            bail!(Unsupported, "its {dtype} elements are stored swapped, conjugated or negated");
        }
        // Signs are flipped in all the stored bytes at once, counting elements from the first.
        if (conjugated || negated) && !self.skip.is_multiple_of(dtype.block_bytes() as u64) {
            bail!(
                Unsupported,
                "its elements are conjugated or negated, and misaligned in a pickle"
            );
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
            computed: self.computed.clone(),
            conjugated: conjugated && dtype.kind() == DTypeKind::Complex,
            negated,
            ..Placement::default()
        })
    }

    pub fn is_row_major(&self) -> bool {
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
