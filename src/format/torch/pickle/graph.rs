//! The objects of a pickle, in an arena.
//!
//! Objects refer to each other by number, so sharing and cycles cost nothing and dropping the
//! deepest graph needs no recursion.

use std::ops::Range;

use crate::error::{Error, Result, bail, error};

/// An object's identity within its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u32);

impl Id {
    pub const NONE: Self = Self(256);
    pub const FALSE: Self = Self(257);
    pub const TRUE: Self = Self(258);
    pub const EMPTY_TUPLE: Self = Self(259);

    pub fn small_int(value: u8) -> Self {
        Self(value.into())
    }
}

/// A run of one of the graph's pools.
#[derive(Clone, Copy)]
pub struct Span(u32, u32);

impl Span {
    fn of(pool_len: usize, len: usize) -> Result<Self> {
        Ok(Self(narrow(pool_len)?, narrow(pool_len.saturating_add(len))?))
    }

    fn range(self) -> Range<usize> {
        self.0 as usize..self.1 as usize
    }
}

pub enum Node {
    None,
    Bool(bool),
    Int(i64),
    /// The decimal digits of an integer that needs more than 64 bits.
    BigInt(Span),
    Float(f64),
    Text(Span),
    /// Python 2's strings are bytes that may also be text.
    Bytes {
        data: Span,
        offset: u64,
        text: Option<Span>,
    },
    /// Bytes that were left where they are.
    LongBytes {
        offset: u64,
        len: u64,
        text: Option<Span>,
    },
    /// A string of Python 2 that is not UTF-8, which protocol 0 writes with escapes.
    Escaped {
        data: Span,
        text: Option<Span>,
    },
    Tuple(Span),
    /// A list or a set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global(Span, Span),
    Persistent(Id),
    Record {
        callee: Id,
        args: Span,
        added: Option<Box<Added>>,
    },
}

/// What a pickle put into a record after making it.
#[derive(Default)]
pub struct Added {
    items: Vec<Id>,
    pairs: Vec<Id>,
    state: Option<Id>,
}

pub struct Graph {
    nodes: Vec<Node>,
    tuples: Vec<Id>,
    text: String,
    bytes: Vec<u8>,
    /// Bytes in use, not counting the constants that every graph starts with.
    size: u64,
    pub(super) root: Id,
    pub(super) pickle_len: u64,
}

impl Graph {
    pub(super) fn new() -> Self {
        let constants = [Node::None, Node::Bool(false), Node::Bool(true), Node::Tuple(Span(0, 0))];
        Self {
            nodes: (0..256).map(Node::Int).chain(constants).collect(),
            tuples: Vec::new(),
            text: String::new(),
            bytes: Vec::new(),
            size: 0,
            root: Id::NONE,
            pickle_len: 0,
        }
    }

    /// The object that was pickled.
    pub fn root(&self) -> Object<'_> {
        self.object(self.root)
    }

    /// The length of the pickle that this came from.
    pub fn pickle_len(&self) -> u64 {
        self.pickle_len
    }

    /// Every persistent id in the pickle, in order, whether or not the root leads to it.
    pub fn persistent_ids(&self) -> impl Iterator<Item = Object<'_>> {
        self.nodes.iter().filter_map(|node| match node {
            Node::Persistent(id) => Some(self.object(*id)),
            _ => None,
        })
    }

    /// Every record in the pickle, whether or not the root leads to it.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        (0..self.nodes.len()).filter_map(|id| self.object(Id(id as u32)).record())
    }

    pub(super) fn object(&self, id: Id) -> Object<'_> {
        Object { graph: self, id }
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn node(&self, id: Id) -> &Node {
        &self.nodes[id.0 as usize]
    }

    pub(super) fn add(&mut self, node: Node) -> Result<Id> {
        let id = Id(narrow(self.nodes.len())?);
        reserve(&mut self.nodes, 1)?;
        self.nodes.push(node);
        self.size += size_of::<Node>() as u64;
        Ok(id)
    }

    pub(super) fn store_text(&mut self, text: &str) -> Result<Span> {
        let span = Span::of(self.text.len(), text.len())?;
        self.text.try_reserve(text.len()).map_err(|_| Error::out_of_memory(span.1))?;
        self.text.push_str(text);
        self.size += text.len() as u64;
        Ok(span)
    }

    pub(super) fn store_bytes(&mut self, bytes: &[u8]) -> Result<Span> {
        let span = Span::of(self.bytes.len(), bytes.len())?;
        self.size += extend(&mut self.bytes, bytes)?;
        Ok(span)
    }

    pub(super) fn store_tuple(&mut self, items: &[Id]) -> Result<Span> {
        let span = Span::of(self.tuples.len(), items.len())?;
        self.size += extend(&mut self.tuples, items)?;
        Ok(span)
    }

    pub(super) fn append(&mut self, target: Id, items: &[Id]) -> Result<()> {
        let list = match &mut self.nodes[target.0 as usize] {
            Node::List(list) => list,
            Node::Record { added, .. } => &mut open(added, &mut self.size).items,
            _ => bail!(Malformed, "items are appended to something that is not a list"),
        };
        self.size += extend(list, items)?;
        Ok(())
    }

    pub(super) fn set_items(&mut self, target: Id, pairs: &[Id]) -> Result<()> {
        if !pairs.len().is_multiple_of(2) {
            bail!(Malformed, "a key has no value");
        }
        let dict = match &mut self.nodes[target.0 as usize] {
            Node::Dict(dict) => dict,
            Node::Record { added, .. } => &mut open(added, &mut self.size).pairs,
            _ => bail!(Malformed, "keys are set in something that is not a dict"),
        };
        self.size += extend(dict, pairs)?;
        Ok(())
    }

    pub(super) fn set_state(&mut self, target: Id, state: Id) -> Result<()> {
        let Node::Record { added, .. } = &mut self.nodes[target.0 as usize] else {
            bail!(Malformed, "a state is given to something that is not an object");
        };
        match open(added, &mut self.size).state.replace(state) {
            Some(_) => bail!(Malformed, "an object is given its state twice"),
            None => Ok(()),
        }
    }
}

fn open<'a>(added: &'a mut Option<Box<Added>>, size: &mut u64) -> &'a mut Added {
    added.get_or_insert_with(|| {
        *size += size_of::<Added>() as u64;
        Box::default()
    })
}

/// Makes room for `more` items, failing rather than aborting when memory is short.
pub(super) fn reserve<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    let wanted = (items.len() as u128 + more as u128) * size_of::<T>() as u128;
    items.try_reserve(more).map_err(|_| Error::out_of_memory(wanted))
}

/// Returns the number of bytes added.
fn extend<T: Copy>(items: &mut Vec<T>, more: &[T]) -> Result<u64> {
    reserve(items, more.len())?;
    items.extend_from_slice(more);
    Ok(size_of_val(more) as u64)
}

fn narrow(position: usize) -> Result<u32> {
    u32::try_from(position).map_err(|_| error!(Unsupported, "it holds more than 4 GiB of objects"))
}

/// One object of a graph.
#[derive(Clone, Copy)]
pub struct Object<'g> {
    graph: &'g Graph,
    id: Id,
}

/// What an object is.
#[derive(Clone, Copy)]
pub enum Kind<'g> {
    None,
    Bool(bool),
    Int(i64),
    BigInt(&'g str),
    Float(f64),
    Text(&'g str),
    Bytes,
    /// A tuple, a list or a set.
    Sequence(Items<'g>),
    Dict(Items<'g>),
    /// The module and the name of a class or a function, which is never looked up.
    Global(&'g str, &'g str),
    /// The id of something that is kept outside the pickle.
    Persistent(Object<'g>),
    Record(Record<'g>),
}

/// A call that Python would have made, and what it would then have put into the result.
#[derive(Clone, Copy)]
pub struct Record<'g> {
    pub callee: Object<'g>,
    pub args: Items<'g>,
    pub items: Items<'g>,
    pub pairs: Items<'g>,
    pub state: Option<Object<'g>>,
}

impl<'g> Object<'g> {
    pub fn id(self) -> Id {
        self.id
    }

    pub fn kind(self) -> Kind<'g> {
        let graph = self.graph;
        let text = |span: &Span| &graph.text[span.range()];
        let items = |ids| Items { graph, ids };
        match graph.node(self.id) {
            Node::None => Kind::None,
            Node::Bool(value) => Kind::Bool(*value),
            Node::Int(value) => Kind::Int(*value),
            Node::BigInt(digits) => Kind::BigInt(text(digits)),
            Node::Float(value) => Kind::Float(*value),
            Node::Text(span) => Kind::Text(text(span)),
            Node::Bytes { text: span, .. }
            | Node::LongBytes { text: span, .. }
            | Node::Escaped { text: span, .. } => {
                span.as_ref().map_or(Kind::Bytes, |span| Kind::Text(text(span)))
            }
            Node::Tuple(span) => Kind::Sequence(items(&graph.tuples[span.range()])),
            Node::List(ids) => Kind::Sequence(items(ids)),
            Node::Dict(ids) => Kind::Dict(items(ids)),
            Node::Global(module, name) => Kind::Global(text(module), text(name)),
            Node::Persistent(id) => Kind::Persistent(graph.object(*id)),
            Node::Record { callee, args, added } => Kind::Record(Record {
                callee: graph.object(*callee),
                args: items(&graph.tuples[args.range()]),
                items: items(added.as_ref().map_or(&[], |added| &added.items)),
                pairs: items(added.as_ref().map_or(&[], |added| &added.pairs)),
                state: added.as_ref().and_then(|added| added.state).map(|id| graph.object(id)),
            }),
        }
    }

    pub fn text(self) -> Option<&'g str> {
        if let Kind::Text(text) = self.kind() { Some(text) } else { None }
    }

    /// The value of an integer that is not negative.
    pub fn count(self) -> Option<u64> {
        if let Kind::Int(value) = self.kind() { value.try_into().ok() } else { None }
    }

    pub fn is_true(self) -> bool {
        matches!(self.kind(), Kind::Bool(true) | Kind::Int(1))
    }

    /// The bytes, unless they were too long to be copied.
    pub fn bytes(self) -> Option<&'g [u8]> {
        match self.graph.node(self.id) {
            Node::Bytes { data, .. } | Node::Escaped { data, .. } => {
                Some(&self.graph.bytes[data.range()])
            }
            _ => None,
        }
    }

    /// Where in the source the bytes are, if the pickle holds them just as they are.
    pub fn place(self) -> Option<Range<u64>> {
        match *self.graph.node(self.id) {
            Node::Bytes { data, offset, .. } => Some(offset..offset + data.range().len() as u64),
            Node::LongBytes { offset, len, .. } => Some(offset..offset + len),
            _ => None,
        }
    }

    pub fn sequence(self) -> Option<Items<'g>> {
        if let Kind::Sequence(items) = self.kind() { Some(items) } else { None }
    }

    pub fn is_tuple(self) -> bool {
        matches!(self.graph.node(self.id), Node::Tuple(_))
    }

    /// The keys and values of a dict, or of an instance of some subclass of dict.
    pub fn mapping(self) -> Option<Items<'g>> {
        match self.kind() {
            Kind::Dict(pairs) | Kind::Record(Record { pairs, .. }) => Some(pairs),
            _ => None,
        }
    }

    pub fn global(self) -> Option<(&'g str, &'g str)> {
        if let Kind::Global(module, name) = self.kind() { Some((module, name)) } else { None }
    }

    pub fn record(self) -> Option<Record<'g>> {
        if let Kind::Record(record) = self.kind() { Some(record) } else { None }
    }
}

/// The items of a sequence, or the keys and values of a mapping in turn.
#[derive(Clone, Copy)]
pub struct Items<'g> {
    graph: &'g Graph,
    ids: &'g [Id],
}

impl<'g> Items<'g> {
    pub fn len(self) -> usize {
        self.ids.len()
    }

    pub fn is_empty(self) -> bool {
        self.ids.is_empty()
    }

    pub fn get(self, position: usize) -> Option<Object<'g>> {
        self.ids.get(position).map(|&id| self.graph.object(id))
    }

    /// The first `N` items, if there are that many.
    pub fn first<const N: usize>(self) -> Option<[Object<'g>; N]> {
        self.ids.first_chunk().map(|ids| ids.map(|id| self.graph.object(id)))
    }

    pub fn iter(self) -> impl Iterator<Item = Object<'g>> + Clone {
        self.ids.iter().map(move |&id| self.graph.object(id))
    }

    pub fn pairs(self) -> impl Iterator<Item = [Object<'g>; 2]> + Clone {
        self.ids.as_chunks().0.iter().map(move |pair| pair.map(|id| self.graph.object(id)))
    }
}
