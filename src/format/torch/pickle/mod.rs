//! A pickle interpreter that runs nothing.
//!
//! Where Python would import a name, this keeps the name; where Python would call it, this keeps a
//! [`Record`] of the call. It knows nothing of PyTorch, and no name has any effect on it.

mod graph;
mod opcode;
mod operands;

pub use graph::{Graph, Id, Items, Kind, Object, Record};
use graph::{Node, reserve};
use opcode::*;
pub use operands::Reader;
use operands::{decimal, number, unescape_string, unescape_text};

use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::limits::{AllocBudget, within};

const HIGHEST_PROTOCOL: u64 = 5;

/// The longest integer, in bytes, whose digits are worked out. A longer one is kept as bytes.
const LONGEST_INT: usize = 32;

/// Longer bytes are not copied: they are the elements of arrays, which are used where they lie.
const LONGEST_BYTES: u64 = 1024;

/// Reads the next pickle.
///
/// The limit `header_bytes` bounds both its length, less any long bytes, and the memory that its
/// objects take.
pub fn load(reader: &mut Reader<'_>) -> Result<Graph> {
    let (start, limits) = (reader.position(), reader.limits);
    let memo = Memo { slots: Vec::new(), filled: 0, start: reader.read_len() };
    let mut machine = Machine { reader, graph: Graph::new(), stack: Stack::default(), memo };
    let mut budget = AllocBudget::default();
    loop {
        let position = machine.reader.position();
        let stopped = machine.step().and_then(|stopped| {
            within!(limits.header_bytes, machine.size(), "bytes of objects")?;
            budget.reach(machine.size()).map(|()| stopped)
        });
        match stopped {
            Ok(false) => {}
            Ok(true) => break,
            Err(error) if error.kind() == ErrorKind::Io => return Err(error),
            Err(error) => {
                let message = format!("at byte {position} of the pickle: {}", error.message());
                return Err(Error::new(error.kind(), message));
            }
        }
    }
    machine.graph.pickle_len = machine.reader.position() - start;
    Ok(machine.graph)
}

struct Machine<'r, 'a> {
    reader: &'r mut Reader<'a>,
    graph: Graph,
    stack: Stack,
    memo: Memo,
}

impl Machine<'_, '_> {
    fn size(&self) -> u64 {
        let Self { graph, stack, memo, .. } = self;
        let working = size_of_val(&*stack.items) + size_of_val(&*stack.marks);
        graph.size() + working as u64 + size_of_val(&*memo.slots) as u64
    }

    /// Interprets one opcode, and says whether it was the last.
    fn step(&mut self) -> Result<bool> {
        let Self { reader, graph, stack, memo } = self;
        let [opcode] = reader.array()?;
        match opcode {
            STOP => graph.root = stack.top()?,
            PROTO => match reader.unsigned::<1>()? {
                ..=HIGHEST_PROTOCOL => {}
                newer => bail!(Unsupported, "protocol {newer} is newer than {HIGHEST_PROTOCOL}"),
            },
            FRAME => _ = reader.array::<8>()?,
            MARK => stack.mark()?,
            POP_MARK => _ = stack.pop_marked()?,
            POP if stack.floor() == stack.items.len() => _ = stack.pop_marked()?,
            POP => self.discard()?,

            PUT => memo.put(number(reader.line()?)?, stack.top()?, reader.read_len())?,
            BINPUT => memo.put(reader.unsigned::<1>()?, stack.top()?, reader.read_len())?,
            LONG_BINPUT => memo.put(reader.unsigned::<4>()?, stack.top()?, reader.read_len())?,
            MEMOIZE => memo.put(memo.filled, stack.top()?, reader.read_len())?,

            APPEND => stack.pop().and_then(|item: [Id; 1]| graph.append(stack.top()?, &item))?,
            SETITEM => stack.pop().and_then(|two: [Id; 2]| graph.set_items(stack.top()?, &two))?,
            BUILD => stack.pop().and_then(|[state]| graph.set_state(stack.top()?, state))?,
            APPENDS | ADDITEMS => {
                let (target, items) = stack.pop_marked_into()?;
                graph.append(target, items.as_slice())?;
            }
            SETITEMS => {
                let (target, pairs) = stack.pop_marked_into()?;
                graph.set_items(target, pairs.as_slice())?;
            }
            _ => {
                let made = self.make(opcode)?;
                self.stack.push(made)?;
            }
        }
        Ok(opcode == STOP)
    }

    /// Interprets an opcode that pushes one object, and returns that object.
    fn make(&mut self, opcode: u8) -> Result<Id> {
        let Self { reader, graph, stack, memo } = self;
        match opcode {
            DUP => stack.top(),
            GET => memo.get(number(reader.line()?)?),
            BINGET => memo.get(reader.unsigned::<1>()?),
            LONG_BINGET => memo.get(reader.unsigned::<4>()?),

            NONE => Ok(Id::NONE),
            NEWTRUE => Ok(Id::TRUE),
            NEWFALSE => Ok(Id::FALSE),
            INT | LONG => match reader.line()? {
                b"00" => Ok(Id::FALSE),
                b"01" => Ok(Id::TRUE),
                line => written_int(graph, line.strip_suffix(b"L").unwrap_or(line)),
            },
            BININT1 => reader.array().map(|[value]| Id::small_int(value)),
            BININT2 => graph.add(Node::Int(u16::from_le_bytes(reader.array()?).into())),
            BININT => graph.add(Node::Int(i32::from_le_bytes(reader.array()?).into())),
            LONG1 => long(graph, reader.counted::<1>()?),
            LONG4 => long(graph, reader.counted::<4>()?),
            FLOAT => graph.add(Node::Float(number(reader.line()?)?)),
            BINFLOAT => graph.add(Node::Float(f64::from_be_bytes(reader.array()?))),

            UNICODE => text(graph, unescape_text(reader.line()?)?.as_bytes()),
            STRING => escaped_string(graph, &unescape_string(reader.line()?)?),
            SHORT_BINUNICODE => text(graph, reader.counted::<1>()?.0),
            BINUNICODE => text(graph, reader.counted::<4>()?.0),
            BINUNICODE8 => text(graph, reader.counted::<8>()?.0),
            SHORT_BINSTRING => old_string(graph, reader.counted::<1>()?),
            BINSTRING => old_string(graph, reader.counted::<4>()?),
            SHORT_BINBYTES => bytes(graph, reader.counted::<1>()?),
            BINBYTES => counted_bytes::<4>(graph, reader),
            BINBYTES8 | BYTEARRAY8 => counted_bytes::<8>(graph, reader),

            EMPTY_TUPLE => Ok(Id::EMPTY_TUPLE),
            TUPLE1 => tuple(graph, &stack.pop::<1>()?),
            TUPLE2 => tuple(graph, &stack.pop::<2>()?),
            TUPLE3 => tuple(graph, &stack.pop::<3>()?),
            TUPLE | FROZENSET => tuple(graph, stack.pop_marked()?.as_slice()),
            EMPTY_LIST | EMPTY_SET => graph.add(Node::List(Vec::new())),
            EMPTY_DICT => graph.add(Node::Dict(Vec::new())),
            LIST => {
                let list = graph.add(Node::List(Vec::new()))?;
                graph.append(list, stack.pop_marked()?.as_slice()).map(|()| list)
            }
            DICT => {
                let dict = graph.add(Node::Dict(Vec::new()))?;
                graph.set_items(dict, stack.pop_marked()?.as_slice()).map(|()| dict)
            }

            GLOBAL => written_global(graph, reader),
            STACK_GLOBAL => match stack.pop()?.map(|id| graph.node(id)) {
                [&Node::Text(module), &Node::Text(name)] => graph.add(Node::Global(module, name)),
                _ => bail!(Malformed, "the name of a class is not text"),
            },
            EXT1 => extension(graph, reader.unsigned::<1>()?),
            EXT2 => extension(graph, reader.unsigned::<2>()?),
            EXT4 => extension(graph, reader.unsigned::<4>()?),
            PERSID => text(graph, reader.line()?).and_then(|id| graph.add(Node::Persistent(id))),
            BINPERSID => stack.pop().and_then(|[id]| graph.add(Node::Persistent(id))),

            REDUCE | NEWOBJ => {
                let [callee, args] = stack.pop()?;
                let &Node::Tuple(args) = graph.node(args) else {
                    bail!(Malformed, "the arguments of a call are not a tuple");
                };
                graph.add(Node::Record { callee, args, added: None })
            }
            NEWOBJ_EX => {
                let [class, args, keywords] = stack.pop()?;
                record(graph, class, &[args, keywords])
            }
            INST => {
                let class = written_global(graph, reader)?;
                record(graph, class, stack.pop_marked()?.as_slice())
            }
            OBJ => match stack.pop_marked()?.as_slice() {
                [class, args @ ..] => record(graph, *class, args),
                [] => bail!(Malformed, "an object has no class"),
            },

            NEXT_BUFFER | READONLY_BUFFER => {
                bail!(Unsupported, "it needs buffers that were kept out of band")
            }
            _ => bail!(Malformed, "{opcode:#04x} is not an opcode"),
        }
    }

    /// Drops the top of the stack.
    ///
    /// An object with a state setter is pickled as a call, `setter(object, state)`, whose result is
    /// dropped. The state would go with it, so it is given to the object.
    fn discard(&mut self) -> Result<()> {
        let [dropped] = self.stack.pop()?;
        let call = self.graph.object(dropped).record().filter(|call| call.args.len() == 2);
        match call.and_then(|call| call.args.first()).map(|args| args.map(Object::id)) {
            Some([object, state]) if self.stack.items.last() == Some(&object) => {
                self.graph.set_state(object, state)
            }
            _ => Ok(()),
        }
    }
}

/// Python lets text hold lone surrogates, which become replacement characters here.
fn text(graph: &mut Graph, utf8: &[u8]) -> Result<Id> {
    let span = graph.store_text(&String::from_utf8_lossy(utf8))?;
    graph.add(Node::Text(span))
}

fn bytes(graph: &mut Graph, (data, offset): (&[u8], u64)) -> Result<Id> {
    let data = graph.store_bytes(data)?;
    graph.add(Node::Bytes { data, offset, text: None })
}

fn counted_bytes<const N: usize>(graph: &mut Graph, reader: &mut Reader<'_>) -> Result<Id> {
    match reader.unsigned::<N>()? {
        len @ ..=LONGEST_BYTES => bytes(graph, reader.take(len)?),
        len => graph.add(Node::LongBytes { offset: reader.skip(len)?.start, len, text: None }),
    }
}

fn old_string(graph: &mut Graph, (data, offset): (&[u8], u64)) -> Result<Id> {
    let text = str::from_utf8(data).ok().map(|text| graph.store_text(text)).transpose()?;
    let node = match data.len() as u64 {
        ..=LONGEST_BYTES => Node::Bytes { data: graph.store_bytes(data)?, offset, text },
        len => Node::LongBytes { offset, len, text },
    };
    graph.add(node)
}

fn escaped_string(graph: &mut Graph, data: &[u8]) -> Result<Id> {
    if str::from_utf8(data).is_ok() {
        return text(graph, data);
    }
    let is_short = data.len() as u64 <= LONGEST_BYTES;
    let text = is_short.then(|| graph.store_text(&String::from_utf8_lossy(data))).transpose()?;
    let data = graph.store_bytes(data)?;
    graph.add(Node::Escaped { data, text })
}

fn long(graph: &mut Graph, (data, offset): (&[u8], u64)) -> Result<Id> {
    match data.len() {
        ..=LONGEST_INT => written_int(graph, decimal(data).as_bytes()),
        _ => bytes(graph, (data, offset)),
    }
}

fn written_int(graph: &mut Graph, line: &[u8]) -> Result<Id> {
    let digits = line.strip_prefix(b"-").unwrap_or(line);
    let node = match number(line) {
        Ok(value) => Node::Int(value),
        Err(_) if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) => {
            Node::BigInt(graph.store_text(&String::from_utf8_lossy(line))?)
        }
        Err(error) => return Err(error),
    };
    graph.add(node)
}

fn tuple(graph: &mut Graph, items: &[Id]) -> Result<Id> {
    let span = graph.store_tuple(items)?;
    graph.add(Node::Tuple(span))
}

fn written_global(graph: &mut Graph, reader: &mut Reader<'_>) -> Result<Id> {
    let module = graph.store_text(&String::from_utf8_lossy(reader.line()?))?;
    let name = graph.store_text(&String::from_utf8_lossy(reader.line()?))?;
    graph.add(Node::Global(module, name))
}

/// A class that the writer had registered under a number.
fn extension(graph: &mut Graph, code: u64) -> Result<Id> {
    let global = Node::Global(graph.store_text("extension")?, graph.store_text(&code.to_string())?);
    graph.add(global)
}

fn record(graph: &mut Graph, callee: Id, args: &[Id]) -> Result<Id> {
    let args = graph.store_tuple(args)?;
    graph.add(Node::Record { callee, args, added: None })
}

#[derive(Default)]
struct Stack {
    items: Vec<Id>,
    marks: Vec<usize>,
}

type Marked<'a> = std::vec::Drain<'a, Id>;

impl Stack {
    /// Where the items above the last mark begin. Those below are out of reach.
    fn floor(&self) -> usize {
        self.marks.last().copied().unwrap_or(0)
    }

    fn push(&mut self, id: Id) -> Result<()> {
        reserve(&mut self.items, 1).map(|()| self.items.push(id))
    }

    fn mark(&mut self) -> Result<()> {
        reserve(&mut self.marks, 1).map(|()| self.marks.push(self.items.len()))
    }

    fn top(&self) -> Result<Id> {
        self.items[self.floor()..].last().copied().ok_or_else(underflow)
    }

    fn pop<const N: usize>(&mut self) -> Result<[Id; N]> {
        let popped = *self.items[self.floor()..].last_chunk().ok_or_else(underflow)?;
        self.items.truncate(self.items.len() - N);
        Ok(popped)
    }

    fn pop_marked(&mut self) -> Result<Marked<'_>> {
        let mark = self.marks.pop().ok_or_else(underflow)?;
        Ok(self.items.drain(mark..))
    }

    /// The container just below the last mark, which stays, and the items above it.
    fn pop_marked_into(&mut self) -> Result<(Id, Marked<'_>)> {
        let mark = self.marks.pop().ok_or_else(underflow)?;
        let target = *self.items[self.floor()..mark].last().ok_or_else(underflow)?;
        Ok((target, self.items.drain(mark..)))
    }
}

fn underflow() -> Error {
    error!(Malformed, "an opcode takes more than the stack holds")
}

struct Memo {
    slots: Vec<Option<Id>>,
    filled: u64,
    /// How much had been read before this pickle.
    start: u64,
}

impl Memo {
    /// Picklers number their entries in order, so a number far past `position` is false, and
    /// refusing it keeps the table in proportion to the pickle.
    fn put(&mut self, index: u64, id: Id, position: u64) -> Result<()> {
        let plausible =
            usize::try_from(index).ok().filter(|_| index <= position - self.start + 255);
        let Some(index) = plausible else {
            bail!(Malformed, "memo entry {index} comes before that many objects could");
        };
        if let Some(missing) = index.checked_sub(self.slots.len()) {
            reserve(&mut self.slots, missing.saturating_add(1))?;
            self.slots.resize(index + 1, None);
        }
        self.filled += u64::from(self.slots[index].replace(id).is_none());
        Ok(())
    }

    fn get(&self, index: u64) -> Result<Id> {
        let id = usize::try_from(index).ok().and_then(|index| *self.slots.get(index)?);
        id.ok_or_else(|| error!(Malformed, "memo entry {index} is used and was never set"))
    }
}

#[cfg(test)]
mod tests;
