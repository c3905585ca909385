//! Trees to bytes.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, IoSlice, Write};

use super::{FILLER, WORD, kind, msgpack};
use crate::dtype::ByteOrder;
use crate::error::{Error, IoContext, Result, bail};
use crate::limits::{Limits, within};
use crate::storage::addressable;
use crate::tensor::{TensorRef, View};
use crate::tree::path::Path;
use crate::tree::{Int, Tree};

/// A packed tree, as buffers that make the message when they are joined.
pub struct Packed<'t>(Vec<Buffer<'t>>);

enum Buffer<'t> {
    Bytes(Cow<'t, [u8]>),
    Elements(View<'t, u8>),
}

/// A stretch of a packed tree whose tensors have not been read; see [`Tree::pack_pieces`].
#[derive(Clone, Debug)]
pub enum Piece<'t> {
    /// These bytes. They are borrowed exactly when they are a leaf of text or bytes.
    Bytes(Cow<'t, [u8]>),
    /// This tensor's elements, row-major, in the byte order that they have.
    Tensor(&'t TensorRef<'t>),
}

/// # Packing
impl Tree<'_> {
    /// Lays the tree out as the Python package `portal` does, byte for byte.
    ///
    /// Text, bytes and contiguous tensors are not copied. Tensors that cannot be borrowed are:
    /// strided, unmapped and raw ones, unless [assumed unchanged](crate::RawTensor::assume_unchanged).
    /// A shared tensor goes as its name, so keep it until the receiver has attached it.
    ///
    /// It refuses a tree that the default [`Limits`] would not let anyone unpack.
    pub fn pack(&self) -> Result<Packed<'_>> {
        let buffers = self.pack_pieces()?.into_iter().map(|piece| match piece {
            Piece::Bytes(bytes) => Ok(Buffer::Bytes(bytes)),
            Piece::Tensor(tensor) if tensor.byte_order() == ByteOrder::Little => {
                tensor.view_bytes().map(Buffer::Elements)
            }
            // Calling the elements little-endian keeps them from being swapped.
            Piece::Tensor(tensor) => {
                tensor.with_byte_order(ByteOrder::Little).view_bytes().map(Buffer::Elements)
            }
        });
        buffers.collect::<Result<_>>().map(Packed)
    }

    /// Like [`pack`](Self::pack), but leaves it to the caller to get at the tensors' bytes: to
    /// stream them, say, or to hand on the foreign buffers that they came from. No piece is empty.
    pub fn pack_pieces(&self) -> Result<Vec<Piece<'_>>> {
        let mut packer = Packer {
            structure: msgpack::Writer::new(),
            specs: msgpack::Writer::new(),
            sizes: Vec::new(),
            pieces: vec![Piece::Bytes(Cow::Owned(Vec::new()))],
            nodes: 0,
        };
        packer.node(&mut Path::default(), self)?;
        packer.finish()
    }
}

impl Packed<'_> {
    /// The buffers, in order. None is empty.
    pub fn buffers(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.0.iter().map(|buffer| match buffer {
            Buffer::Bytes(bytes) => &bytes[..],
            Buffer::Elements(view) => &view[..],
        })
    }

    /// The length of the whole message.
    pub fn byte_len(&self) -> u64 {
        self.buffers().map(|buffer| buffer.len() as u64).sum()
    }

    /// Writes the message with vectored writes. It does not flush.
    pub fn write_to(&self, mut out: impl Write) -> Result<()> {
        let mut slices: Vec<_> = self.buffers().map(IoSlice::new).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = match out.write_vectored(rest) {
                Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                written => written,
            };
            IoSlice::advance_slices(&mut rest, written.while_trying("write the packed tree")?);
        }
        Ok(())
    }

    /// Copies the message into one buffer.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let (mut message, len) = (Vec::new(), addressable(self.byte_len())?);
        message.try_reserve_exact(len).map_err(|_| Error::out_of_memory(len))?;
        self.buffers().for_each(|buffer| message.extend_from_slice(buffer));
        Ok(message)
    }
}

impl fmt::Debug for Packed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packed({} bytes in {} buffers)", self.byte_len(), self.0.len())
    }
}

struct Packer<'t> {
    structure: msgpack::Writer,
    /// Each leaf's spec, without the array that goes around them.
    specs: msgpack::Writer,
    sizes: Vec<u64>,
    /// The first is owned, and is where the header will go.
    pieces: Vec<Piece<'t>>,
    nodes: usize,
}

impl<'t> Packer<'t> {
    fn node(&mut self, path: &mut Path<'t>, node: &'t Tree<'t>) -> Result<()> {
        self.nodes += 1;
        match node {
            Tree::List(items) | Tree::Tuple(items) => self.structure.array(items.len()),
            Tree::Map(map) => self.structure.map(map.len()),
            leaf => {
                self.structure.nil();
                return self.leaf(leaf).map_err(|error| path.locate(error));
            }
        }
        path.each_child(node, |path, key, child| {
            key.map_or(Ok(()), |key| self.structure.key(key))
                .map_err(|error| path.locate(error))?;
            self.node(path, child)
        })
    }

    fn leaf(&mut self, leaf: &'t Tree<'t>) -> Result<()> {
        match leaf {
            Tree::None => {
                self.bare_spec(kind::NONE);
                self.copy(FILLER);
            }
            Tree::Bool(value) => self.scalar("|b1", &[u8::from(*value)]),
            Tree::Int(value) => self.int(*value),
            Tree::Float(value) => self.scalar("<f8", &value.to_le_bytes()),
            Tree::Text(text) => {
                self.bare_spec(kind::TEXT);
                self.lend(text.len(), Piece::Bytes(text.as_bytes().into()));
            }
            Tree::Bytes(bytes) => {
                self.bare_spec(kind::BYTES);
                self.lend(bytes.len(), Piece::Bytes(bytes[..].into()));
            }
            Tree::Tensor(tensor) => match self.tensor_spec(tensor, None)? {
                _ if tensor.is_empty() => self.copy(FILLER),
                true => self.lend(tensor.byte_len(), Piece::Tensor(tensor)),
                false => self.copy(&tensor.view_bytes()?),
            },
            Tree::Shared(shared) => {
                if !self.tensor_spec(shared.as_tensor(), Some(shared.name()))? {
                    let dtype = shared.dtype();
                    bail!(Unsupported, "big-endian {dtype} cannot be sent by name");
                }
                self.copy(FILLER);
            }
            Tree::List(_) | Tree::Tuple(_) | Tree::Map(_) => unreachable!("a branch is no leaf"),
        }
        Ok(())
    }

    fn int(&mut self, value: Int) {
        match (value.get::<i64>(), value.get::<u64>()) {
            (Some(signed), _) => self.scalar("<i8", &signed.to_le_bytes()),
            (_, Some(unsigned)) => self.scalar("<u8", &unsigned.to_le_bytes()),
            _ => {
                self.bare_spec(kind::WIDE_INT);
                self.copy(value.to_string().as_bytes());
            }
        }
    }

    fn scalar(&mut self, type_name: &str, bytes: &[u8]) {
        self.array_spec(&[], type_name, None);
        self.copy(bytes);
    }

    fn bare_spec(&mut self, kind: &str) {
        self.specs.array(1);
        self.specs.text(kind);
    }

    /// Says whether the elements can go in the byte order that they have. If not, the spec promises
    /// them little-endian.
    fn tensor_spec(&mut self, tensor: &TensorRef<'_>, shared_as: Option<&str>) -> Result<bool> {
        let limits = Limits::default();
        within!(limits.rank, tensor.shape().len(), "axes")?;
        let (type_name, order) = super::type_name(tensor);
        self.array_spec(tensor.shape(), &type_name, shared_as);
        Ok(order == tensor.byte_order() || !tensor.dtype().has_byte_order())
    }

    fn array_spec(&mut self, shape: &[usize], type_name: &str, shared_as: Option<&str>) {
        self.specs.array(if shared_as.is_some() { 4 } else { 3 });
        self.specs.text(if shared_as.is_some() { kind::SHARED } else { kind::ARRAY });
        self.specs.array(shape.len());
        shape.iter().for_each(|&len| self.specs.unsigned(len as u64));
        self.specs.text(type_name);
        shared_as.into_iter().for_each(|name| self.specs.text(name));
    }

    /// Adds a leaf's buffer by copying it, onto the last piece if that is ours.
    fn copy(&mut self, bytes: &[u8]) {
        self.sizes.push(bytes.len() as u64);
        match self.pieces.last_mut() {
            Some(Piece::Bytes(Cow::Owned(last))) => last.extend_from_slice(bytes),
            _ => self.pieces.push(Piece::Bytes(bytes.to_vec().into())),
        }
    }

    /// Adds a leaf's buffer as a piece of its own. portal's sockets refuse an empty one.
    fn lend(&mut self, len: usize, piece: Piece<'t>) {
        self.sizes.push(len as u64);
        self.pieces.extend((len > 0).then_some(piece));
    }

    fn finish(mut self) -> Result<Vec<Piece<'t>>> {
        // The two documents lie end to end, so the array of specs can open right here.
        let structure_len = self.structure.bytes().len();
        self.structure.array(self.sizes.len());
        let documents = [self.structure.bytes(), self.specs.bytes()];
        let documents_len = documents[0].len() + documents[1].len();

        let limits = Limits::default();
        within!(limits.tensors, self.nodes, "values")?;
        within!(limits.header_bytes, documents_len, "bytes of header")?;

        let Piece::Bytes(first) = &mut self.pieces[0] else { unreachable!("it was put there") };
        let lead = [self.sizes.len() + 2, structure_len, documents_len - structure_len];
        let words = lead.map(|word| word as u64).into_iter().chain(self.sizes.iter().copied());
        let words_len = WORD * (lead.len() + self.sizes.len());
        let mut header = Vec::with_capacity(words_len + documents_len + first.len());
        words.for_each(|word| header.extend_from_slice(&word.to_le_bytes()));
        [documents[0], documents[1], first].iter().for_each(|part| header.extend_from_slice(part));
        *first = header.into();
        Ok(self.pieces)
    }
}
