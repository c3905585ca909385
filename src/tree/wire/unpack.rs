//! Bytes to trees.

use std::ops::{Deref, Range};
use std::sync::Arc;

use smallvec::SmallVec;

use super::msgpack::{Reader, Token};
use super::{FILLER, OUR_PREFIX, WORD, kind, newer_extension};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::limits::{AllocBudget, Limits, expect_room, within};
use crate::storage::{Buffer, Memory};
use crate::tensor::{Layout, Provenance, TensorRef, View};
use crate::tree::shared::AttachPermit;
use crate::tree::{Bytes, Key, List, Map, Tree};

/// # Unpacking
impl<'a> Tree<'a> {
    /// Reads a whole message that [`pack`](Self::pack) or portal made. Tensors and bytes alias it,
    /// at whatever alignment they have there; keys and text are copied.
    ///
    /// As in portal, a tuple comes back as a list, and a number or a bool as a tensor with no axes.
    /// A shared tensor is refused. [`UnpackOptions`] offers more.
    pub fn unpack(message: &'a [u8]) -> Result<Self> {
        UnpackOptions::new().unpack(message)
    }
}

/// Unpacks trees from other sources than a slice, or with other than the usual settings.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UnpackOptions {
    limits: Limits,
    plain_scalars: bool,
    attach: Option<AttachPermit>,
}

impl UnpackOptions {
    /// The settings that [`Tree::unpack`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bounds what a message may cost. Every value in the tree counts against `tensors`.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Gives plain numbers and bools for what they pack as. The wire does not tell them from `i64`,
    /// `f64` and `bool` tensors with no axes, so those come back plain as well.
    pub fn plain_scalars(self, plain_scalars: bool) -> Self {
        Self { plain_scalars, ..self }
    }

    /// Attaches the shared tensors that a message names. The sender can then name any shared memory
    /// that this user may open, so allow it only for a sender that you trust.
    ///
    /// # Safety
    ///
    /// As for [`SharedTensor::attach`](crate::tree::SharedTensor::attach), for each of them.
    #[allow(unsafe_code)]
    pub unsafe fn attach_shared(self) -> Self {
        // SAFETY: the contract is the same.
        Self { attach: Some(unsafe { AttachPermit::new() }), ..self }
    }

    /// Like [`Tree::unpack`].
    pub fn unpack<'a>(&self, message: &'a [u8]) -> Result<Tree<'a>> {
        self.read(&Message::Memory(Memory::borrowed(message)))
    }

    /// Takes over the owner of a message, which the tree's tensors and bytes keep alive.
    pub fn unpack_owner(
        &self,
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Tree<'static>> {
        self.read(&Message::Memory(Memory::from_owner(owner)))
    }

    /// Unpacks the message in a contiguous `u8` tensor of one axis: a mapped file, say, or a
    /// [raw tensor](crate::RawTensor::as_tensor). The tree's tensors are parts of it, and are not
    /// read. Leaves of bytes are copied if a view of it would be.
    pub fn unpack_tensor<'a>(&self, message: &TensorRef<'a>) -> Result<Tree<'a>> {
        if message.dtype() != DType::U8 {
            bail!(DTypeMismatch, "a packed tree is made of u8, not {}", message.dtype());
        }
        if message.shape().len() != 1 || !message.is_contiguous() {
            bail!(ShapeMismatch, "a packed tree is one contiguous axis, unlike {message:?}");
        }
        self.read(&Message::Tensor(message))
    }

    fn read<'a>(&self, message: &Message<'_, 'a>) -> Result<Tree<'a>> {
        let (limits, len) = (&self.limits, message.len());
        expect_bytes(WORD as u128, len)?;
        let count = words(&message.read(0..WORD)?).sum::<u64>();
        if count < 2 {
            bail!(Malformed, "a packed tree has at least 2 buffers, but this claims {count}");
        }
        let table_end = expect_bytes((u128::from(count) + 1) * WORD as u128, len)?;
        within!(limits.tensors, count - 2, "leaves")?;
        let table = message.read(WORD..table_end)?;
        let total = words(&table).map(u128::from).sum::<u128>() + table_end as u128;
        if expect_bytes(total, len)? < len {
            bail!(Malformed, "the packed tree ends after {total} bytes, but there are {len}");
        }

        let mut end = table_end;
        let mut buffers = words(&table).map(|size| {
            end += size as usize;
            end - size as usize..end
        });
        let [structure, specs] = [(); 2].map(|()| buffers.next().expect("there are two or more"));
        within!(limits.header_bytes, structure.len() + specs.len(), "bytes of header")?;
        // Keys are copied.
        expect_room(structure.len() as u64)?;
        let documents = message.read(structure.start..specs.end)?;
        let (structure, specs) = documents.split_at(structure.len());

        let specs = Reader::new(specs, "list of specs");
        let mut leaves = Leaves { options: self, message, specs, budget: AllocBudget::default() };
        let (wanted, listed) = (count - 2, leaves.specs.array("an array")?);
        if listed as u64 != wanted {
            bail!(Malformed, "the packed tree has {listed} specs for {wanted} buffers of leaves");
        }
        let tree = self.read_structure(Reader::new(structure, "structure"), || {
            let missing =
                || error!(Malformed, "the packed tree has more leaves than its {wanted} specs");
            leaves.next(buffers.next().ok_or_else(missing)?)
        })?;
        if buffers.next().is_some() {
            bail!(Malformed, "the packed tree has fewer leaves than its {wanted} specs");
        }
        leaves.specs.finish().map(|()| tree)
    }

    /// Keeps a stack of its own, so that no setting of the limits can overflow the thread's.
    fn read_structure<'a>(
        &self,
        mut structure: Reader<'_>,
        mut next_leaf: impl FnMut() -> Result<Tree<'a>>,
    ) -> Result<Tree<'a>> {
        /// A branch being filled: its key in its parent, and how many children are yet to start.
        struct Open<'a>(Key, Tree<'a>, usize);

        let (limits, mut open, mut nodes) = (&self.limits, Vec::<Open<'a>>::new(), 0u64);
        let mut budget = AllocBudget::default();
        loop {
            nodes += 1;
            within!(limits.tensors, nodes, "values")?;
            let in_map = matches!(open.last(), Some(Open(_, Tree::Map(_), _)));
            let mut key = if in_map { structure.key()? } else { Key::None };
            let (mut node, children) = match structure.token()? {
                Token::Nil => (next_leaf()?, 0),
                Token::Array(len) => (Tree::List(List::default()), len),
                Token::Map(len) => (Tree::Map(Map::new()), len),
                _ => return Err(structure.lacks("nil, an array or a map")),
            };
            // A branch starts with room for four children.
            budget.claim(size_of::<(Key, Tree<'_>)>() * if children > 0 { 4 } else { 1 })?;
            if !node.is_leaf() {
                within!(limits.nesting, open.len() + 1, "levels of nesting")?;
            }
            if children > 0 {
                open.push(Open(key, node, children));
                continue;
            }
            // The node is whole. It may be all that its parent was waiting for, and so on upwards.
            loop {
                let Some(Open(_, parent, missing)) = open.last_mut() else {
                    return structure.finish().map(|()| node);
                };
                match parent {
                    Tree::Map(map) if map.get(&key).is_some() => {
                        return Err(structure.malformed(format_args!("has the key {key:?} twice")));
                    }
                    Tree::Map(map) => drop(map.insert(key, node)),
                    Tree::List(items) => items.push(node),
                    _ => unreachable!("only lists and maps are opened"),
                }
                *missing -= 1;
                match open.pop_if(|Open(.., missing)| *missing == 0) {
                    Some(Open(its_key, whole, _)) => (key, node) = (its_key, whole),
                    None => break,
                }
            }
        }
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word))
}

/// Narrows `needed`, if a message of `len` bytes has that many.
fn expect_bytes(needed: u128, len: usize) -> Result<usize> {
    if needed > len as u128 {
        bail!(Truncated, "the packed tree is cut short: it needs {needed} bytes and has {len}");
    }
    Ok(needed as usize)
}

/// Makes leaves from their specs and buffers.
struct Leaves<'r, 'a> {
    options: &'r UnpackOptions,
    message: &'r Message<'r, 'a>,
    specs: Reader<'r>,
    budget: AllocBudget,
}

impl<'a> Leaves<'_, 'a> {
    fn next(&mut self, buffer: Range<usize>) -> Result<Tree<'a>> {
        let parts = self.specs.array("a spec")?;
        match (self.specs.text("the kind of a leaf")?, parts) {
            (kind::NONE, 1) => self.expect_filler(buffer).map(|()| Tree::None),
            (kind::TEXT, 1) => self.text(buffer).map(Tree::Text),
            (kind::BYTES, 1) => self.message.bytes(buffer).map(Tree::Bytes),
            (kind::WIDE_INT, 1) => self.text(buffer)?.parse().map(Tree::Int).map_err(as_malformed),
            (kind::ARRAY, 3) => self.array(buffer),
            (kind::SHARED, 4) => self.shared(buffer),
            (kind, _) if kind.starts_with(OUR_PREFIX) && kind != kind::WIDE_INT => {
                Err(newer_extension(kind))
            }
            (kind, _) => Err(self.specs.malformed(format_args!(
                "has an unknown kind of leaf: {} in {parts} parts",
                Quoted(kind)
            ))),
        }
    }

    fn text(&mut self, buffer: Range<usize>) -> Result<String> {
        match str::from_utf8(&self.message.read(buffer)?) {
            Ok(text) => self.budget.claim(text.len()).map(|()| text.to_owned()),
            Err(cause) => bail!(Malformed, "the packed tree has text that is not UTF-8: {cause}"),
        }
    }

    fn array(&mut self, buffer: Range<usize>) -> Result<Tree<'a>> {
        let (layout, numpy_descr) = self.layout()?;
        let (dtype, shape, wanted) = (layout.dtype(), layout.shape(), layout.byte_len());
        if layout.len() == 0 {
            self.expect_filler(buffer.clone())?;
        } else if buffer.len() != wanted {
            let found = buffer.len();
            bail!(Malformed, "a packed {dtype} {shape:?} needs {wanted} bytes, but has {found}");
        }
        if self.options.plain_scalars
            && shape.is_empty()
            && let Some(plain) = plain_scalar(&layout, &self.message.read(buffer.clone())?)
        {
            return Ok(plain);
        }
        self.message.tensor(buffer.start, layout, numpy_descr).map(Tree::from)
    }

    fn shared(&mut self, buffer: Range<usize>) -> Result<Tree<'a>> {
        let (layout, numpy_descr) = self.layout()?;
        let name = self.specs.text("a name")?;
        self.expect_filler(buffer)?;
        match self.options.attach {
            Some(permit) => permit.attach(name, layout, numpy_descr).map(Tree::Shared),
            None => bail!(
                Unsupported,
                "the packed tree names the shared memory {}, but attaching was not allowed; if you \
                 trust the sender, allow it with `attach_shared`",
                Quoted(name)
            ),
        }
    }

    /// Reads a shape and a type.
    fn layout(&mut self) -> Result<(Layout, Option<Arc<str>>)> {
        let (limits, rank) = (&self.options.limits, self.specs.array("a shape")?);
        within!(limits.rank, rank, "axes")?;
        let shape = (0..rank).map(|_| self.specs.size("the length of an axis"));
        let shape = shape.collect::<Result<SmallVec<[usize; 6]>>>()?;
        let (dtype, order, numpy_descr) = super::parse_type_name(self.specs.text("a type")?)?;
        let layout = Layout::contiguous(dtype, &shape).map_err(as_malformed)?;
        Ok((layout.with_byte_order(order), numpy_descr))
    }

    fn expect_filler(&self, buffer: Range<usize>) -> Result<()> {
        if buffer.len() != FILLER.len() || *self.message.read(buffer)? != *FILLER {
            bail!(Malformed, "a packed leaf with no contents must have one zero byte for them");
        }
        Ok(())
    }
}

/// The plain value that packs as these very bytes, if there is one.
fn plain_scalar(layout: &Layout, bytes: &[u8]) -> Option<Tree<'static>> {
    let word = bytes.try_into().ok().filter(|_| layout.byte_order() == ByteOrder::Little);
    match (layout.dtype(), bytes) {
        (DType::Bool, &[byte @ (0 | 1)]) => Some((byte == 1).into()),
        (DType::I64, _) => Some(i64::from_le_bytes(word?).into()),
        (DType::U64, _) => {
            Some(u64::from_le_bytes(word?)).filter(|&n| n >= 1 << 63).map(Tree::from)
        }
        (DType::F64, _) => Some(f64::from_le_bytes(word?).into()),
        _ => None,
    }
}

#[cold]
fn as_malformed(error: Error) -> Error {
    Error::new(ErrorKind::Malformed, format!("in the packed tree, {}", error.message()))
}

/// The bytes being unpacked. Every range given to these methods lies within them.
enum Message<'m, 'a> {
    Memory(Memory<'a>),
    Tensor(&'m TensorRef<'a>),
}

/// Part of a message, held still: if others may write the message, this is a copy.
enum Excerpt<'m> {
    Slice(&'m [u8]),
    View(View<'m, u8>),
}

impl Deref for Excerpt<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Slice(bytes) => bytes,
            Self::View(view) => view,
        }
    }
}

impl<'a> Message<'_, 'a> {
    fn len(&self) -> usize {
        match self {
            Self::Memory(memory) => memory[..].len(),
            Self::Tensor(tensor) => tensor.len(),
        }
    }

    fn read(&self, range: Range<usize>) -> Result<Excerpt<'_>> {
        match self {
            Self::Memory(memory) => Ok(Excerpt::Slice(&memory[range])),
            Self::Tensor(tensor) => tensor.slice(0, range)?.view().map(Excerpt::View),
        }
    }

    fn bytes(&self, range: Range<usize>) -> Result<Bytes<'a>> {
        let layout = Layout::contiguous(DType::U8, &[range.len()])?;
        self.tensor(range.start, layout, None)?.view::<u8>().map(Bytes::new)
    }

    /// The tensor with a row-major `layout` that starts at byte `start`.
    fn tensor(
        &self,
        start: usize,
        layout: Layout,
        numpy_descr: Option<Arc<str>>,
    ) -> Result<TensorRef<'a>> {
        let over = |memory, layout, numpy_descr| {
            let provenance = Provenance { numpy_descr, ..Provenance::default() };
            Ok(TensorRef::new(Buffer::Memory(memory), layout, provenance))
        };
        match self {
            Self::Memory(memory) => over(memory.clone(), layout.at(start as u64), numpy_descr),
            Self::Tensor(_) if layout.byte_len() == 0 => {
                over(Memory::borrowed(&[]), layout, numpy_descr)
            }
            Self::Tensor(whole) => {
                let bytes = whole.slice(0, start..start + layout.byte_len())?;
                let tensor = bytes.reinterpret(layout.dtype())?.reshape(layout.shape())?;
                let tensor = tensor.with_byte_order(layout.byte_order());
                Ok(numpy_descr.iter().fold(tensor, |tensor, descr| tensor.with_numpy_descr(descr)))
            }
        }
    }
}
