//! ONNX: the initializers and constants of a model's graphs. The field numbers are `onnx.proto`'s.

mod protobuf;
mod repeated;
mod tensor;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use protobuf::{Field, Numbers, Reader};
pub(crate) use repeated::{Decoder, Repeated};
use tensor::{Data, Stored};

use super::detect::{Evidence, Probe};
use super::{
    Catalog, Companions, Entry, External, Extracted, Format, Placement, TensorSpec, UNNAMED, Value,
};
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, bail, error};
use crate::limits::{AllocBudget, Limits, within};
use crate::storage::addressable;

/// Where a message lies in the file.
type Message = Range<u64>;

pub(super) fn detect(file: &Probe<'_>) -> Option<Evidence> {
    let by_content = || starts_like_a_model(file).unwrap_or(false).then_some(Evidence::ShortMagic);
    file.has_extension_of(Format::Onnx).or_else(by_content)
}

/// ONNX has no magic number, but writers put the fields in order: the version, some text, and then
/// a graph that starts with a node or its name.
fn starts_like_a_model(file: &Probe<'_>) -> Result<bool> {
    if !matches!(file.head[..], [0x08, 1..64, ..]) {
        return Ok(false);
    }
    let (mut reader, mut last) = (Reader::new(file.input.source), 1);
    // The graph may be cut short, which is for `parse` to say.
    let mut rest = 2..u64::MAX / 2;
    while let Some(field) = reader.field(&mut rest)? {
        match (field.number, field.scalar) {
            (7, None) => {
                let first = reader.field(&mut field.content()?)?;
                return Ok(matches!(first, Some(Field { number: 1 | 2 | 5, scalar: None, .. })));
            }
            (2..=4 | 6, None) | (5, Some(_)) if field.number > last => last = field.number,
            _ => break,
        }
    }
    Ok(false)
}

pub(super) fn parse(Probe { input, .. }: &Probe<'_>) -> Result<Catalog> {
    let mut parser = Parser {
        reader: Reader::new(input.source),
        limits: input.limits,
        catalog: Catalog::new(Format::Onnx, input),
        external: Vec::new(),
        graphs: VecDeque::new(),
        uses: HashMap::new(),
        kept_bytes: 0,
        budget: AllocBudget::default(),
    };
    parser.model(0..input.source.len())?;
    while let Some((graph, depth)) = parser.graphs.pop_front() {
        parser.graph(graph, depth)?;
    }
    let Parser { mut catalog, external, .. } = parser;
    if !external.is_empty() {
        catalog.companions = Companions::External(external);
    }
    Ok(catalog)
}

enum Graph {
    Plain(Message),
    Function(Message),
}

struct Parser<'a> {
    reader: Reader<'a>,
    limits: &'a Limits,
    catalog: Catalog,
    external: Vec<External>,
    /// Those still to be read, with their depths. Outer ones come first, and so keep their names.
    graphs: VecDeque<(Graph, u64)>,
    /// How many tensors have asked for each name.
    uses: HashMap<String, u64>,
    /// What counts as the header: all that is copied out of the file.
    kept_bytes: u64,
    budget: AllocBudget,
}

impl Parser<'_> {
    fn model(&mut self, mut rest: Message) -> Result<()> {
        let mut has_graph = false;
        while let Some(field) = self.reader.field(&mut rest)? {
            match field.number {
                1 => self.note("ir_version", field.integer()?)?,
                2 => self.note_text("producer_name", &field)?,
                3 => self.note_text("producer_version", &field)?,
                4 => self.note_text("domain", &field)?,
                5 => self.note("model_version", field.integer()?)?,
                6 => self.note_text("doc_string", &field)?,
                7 => {
                    has_graph = true;
                    self.enqueue(Graph::Plain(field.content()?), 0)?;
                }
                8 => {
                    let [domain, version] = self.pair(&field)?;
                    let domain = self.text(domain.as_ref())?;
                    let domain = if domain.is_empty() { "ai.onnx" } else { &domain };
                    let version = version.map_or(Ok(0), |version| version.integer())?;
                    self.note(&format!("opset_import.{domain}"), version)?;
                }
                14 => {
                    let [key, value] = self.pair(&field)?;
                    let (key, value) = (self.text(key.as_ref())?, self.text(value.as_ref())?);
                    self.note(&key, value)?;
                }
                // The two graphs of `training_info`.
                20 => {
                    for graph in self.pair(&field)?.into_iter().flatten() {
                        self.enqueue(Graph::Plain(graph.content()?), 1)?;
                    }
                }
                25 => self.enqueue(Graph::Function(field.content()?), 1)?,
                _ => {}
            }
        }
        if !has_graph {
            bail!(Truncated, "the file has no ONNX graph: it is cut short, or is not a model");
        }
        Ok(())
    }

    fn enqueue(&mut self, graph: Graph, depth: u64) -> Result<()> {
        let limits = self.limits;
        within!(limits.nesting, depth, "levels of subgraphs")?;
        self.keep(size_of::<(Graph, u64)>() as u64)?;
        self.graphs.push_back((graph, depth));
        Ok(())
    }

    fn graph(&mut self, graph: Graph, depth: u64) -> Result<()> {
        let (mut rest, nodes) = match graph {
            Graph::Plain(graph) => self.initializers(graph.clone(), depth).map(|()| (graph, 1))?,
            Graph::Function(function) => (function, 7),
        };
        while let Some(field) = self.reader.field(&mut rest)? {
            if field.number == nodes {
                self.node(field.content()?, depth)?;
            }
        }
        Ok(())
    }

    fn initializers(&mut self, mut rest: Message, depth: u64) -> Result<()> {
        while let Some(field) = self.reader.field(&mut rest)? {
            match field.number {
                2 if depth == 0 => self.note_text("graph_name", &field)?,
                5 => {
                    let (name, stored) = self.tensor(field.content()?)?;
                    self.add(name.as_ref(), stored)?;
                }
                // A sparse tensor has the name of its values.
                15 => {
                    let [values, _] = self.pair(&field)?;
                    let name = values.map(|values| self.tensor(values.content()?)).transpose()?;
                    self.add(name.and_then(|(name, _)| name).as_ref(), tensor::sparse())?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn node(&mut self, node: Message, depth: u64) -> Result<()> {
        let (mut rest, mut output) = (node.clone(), None);
        let (mut is_constant, mut is_standard) = (false, true);
        while let Some(field) = self.reader.field(&mut rest)? {
            let mut is = |text| self.reader.is_text(&field, text);
            match field.number {
                4 => is_constant = is("Constant")?,
                7 => is_standard = is("")? || is("ai.onnx")?,
                2 => output = output.or(Some(field)),
                _ => {}
            }
        }
        let mut rest = node;
        while let Some(field) = self.reader.field(&mut rest)? {
            if field.number == 5 {
                self.subgraphs(field.content()?, depth + 1)?;
                if is_constant && is_standard {
                    self.constant(field.content()?, output.as_ref())?;
                }
            }
        }
        Ok(())
    }

    fn subgraphs(&mut self, mut attribute: Message, depth: u64) -> Result<()> {
        while let Some(field) = self.reader.field(&mut attribute)? {
            if let 6 | 11 = field.number {
                self.enqueue(Graph::Plain(field.content()?), depth)?;
            }
        }
        Ok(())
    }

    /// Adds the value of a `Constant` node, which is in one of several attributes.
    fn constant(&mut self, attribute: Message, output: Option<&Field>) -> Result<()> {
        let (mut rest, mut name, mut value) = (attribute.clone(), None, None);
        while let Some(field) = self.reader.field(&mut rest)? {
            match field.number {
                1 => name = Some(field),
                5 => value = Some(field.content()?),
                // In a function, it stands for an attribute of the caller.
                21 if !field.bytes.is_empty() => return Ok(()),
                _ => {}
            }
        }
        let stored = match (&*self.text(name.as_ref())?, value) {
            ("value", Some(tensor)) => self.tensor(tensor)?.1,
            ("value_float", _) => self.numbers(attribute, 2, DType::F32, false),
            ("value_int", _) => self.numbers(attribute, 3, DType::I64, false),
            ("value_floats", _) => self.numbers(attribute, 7, DType::F32, true),
            ("value_ints", _) => self.numbers(attribute, 8, DType::I64, true),
            ("value_string" | "value_strings", _) => tensor::unsupported("string"),
            ("sparse_value", _) => tensor::sparse(),
            _ => Err(error!(Unsupported, "this constant's value is of an unknown kind")),
        };
        self.add(output, stored)
    }

    /// The scalar or the list in a field of an attribute.
    fn numbers(
        &mut self,
        message: Message,
        number: u64,
        dtype: DType,
        is_list: bool,
    ) -> Result<Stored> {
        let (field, mut at, mut count) = (Repeated { number, dtype }, Numbers::of(&message), 0);
        while self.reader.next(&mut at, number, field.scalar())?.is_some() {
            count += 1;
        }
        let shape = if is_list { vec![addressable(count)?] } else { Vec::new() };
        let data = match count {
            // Writers that follow proto3 leave a zero out.
            0 => {
                let extracted = Some(Extracted::new(vec![0; dtype.block_bytes()]));
                Data::Inline(message, Some(Placement { extracted, ..Placement::default() }))
            }
            _ => self.typed_data(message, field, if is_list { shape[0] } else { 1 })?,
        };
        Ok(Stored { dtype, shape, data })
    }

    /// Lists a tensor, as unreadable if it is of a kind that we lack.
    fn add(&mut self, name: Option<&Field>, stored: Result<Stored>) -> Result<()> {
        let name = self.text(name)?;
        let name = self.unused_name(if name.is_empty() { UNNAMED.into() } else { name })?;
        let limits = self.limits;
        within!(limits.tensors, self.uses.len(), "tensors")?;
        match stored {
            Ok(Stored { dtype, shape, data: Data::Inline(stored, placement) }) => {
                let (name, shape, placement) = (&*name, &*shape, placement.as_ref());
                self.catalog.push(Entry { name, dtype, shape, stored, placement }).map(drop)
            }
            Ok(Stored { dtype, shape, data: Data::External { file, offset } }) => {
                let spec = TensorSpec::new(name, dtype, &shape);
                let (file, ends_file) = (file.into(), false);
                self.external.push(External {
                    file,
                    spec,
                    offset,
                    ends_file,
                    confines_links: true,
                });
                Ok(())
            }
            Err(why) if why.kind() == ErrorKind::Unsupported => {
                self.catalog.push_unreadable(&name, &why)
            }
            Err(error) => Err(error.in_tensor(&name)),
        }
    }

    /// Sibling subgraphs may use one name. Later uses become `name#2`, `name#3` and so on.
    fn unused_name(&mut self, mut name: String) -> Result<String> {
        while let Some(uses) = self.uses.get_mut(&name) {
            *uses += 1;
            name = format!("{name}#{uses}");
        }
        self.budget.claim(2 * (AllocBudget::ITEM + name.len()))?;
        self.uses.insert(name.clone(), 1);
        Ok(name)
    }

    fn note(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        self.budget.claim(AllocBudget::ITEM)?;
        self.catalog.metadata.insert(key, value);
        Ok(())
    }

    fn note_text(&mut self, key: &str, field: &Field) -> Result<()> {
        let text = self.text(Some(field))?;
        if text.is_empty() { Ok(()) } else { self.note(key, text) }
    }

    /// Fields 1 and 2 of a message, such as a key and its value.
    fn pair(&mut self, message: &Field) -> Result<[Option<Field>; 2]> {
        let (mut rest, mut pair) = (message.content()?, [None, None]);
        while let Some(field) = self.reader.field(&mut rest)? {
            if let number @ (1 | 2) = field.number {
                pair[number as usize - 1] = Some(field);
            }
        }
        Ok(pair)
    }

    /// A field that is left out is empty.
    fn text(&mut self, field: Option<&Field>) -> Result<String> {
        let Some(bytes) = field.map(Field::content).transpose()? else { return Ok(String::new()) };
        self.keep(bytes.end - bytes.start)?;
        Ok(String::from_utf8_lossy(&self.reader.copy(&bytes)?).into_owned())
    }

    /// Call this before keeping so many more bytes.
    fn keep(&mut self, bytes: u64) -> Result<()> {
        let limits = self.limits;
        self.kept_bytes = self.kept_bytes.saturating_add(bytes);
        within!(limits.header_bytes, self.kept_bytes, "bytes of header")?;
        // A byte that is not UTF-8 becomes three.
        self.budget.claim(addressable(bytes)?.saturating_mul(3))
    }
}
