use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use tensorfile::ops::{self, Component, TensorInfo};
use tensorfile::{ByteOrder, ErrorKind, Format, Metadata, Store};

use crate::input::Opening;
use crate::outcome::{Outcome, Status, warn};
use crate::table::Column::{Left, Right};
use crate::table::write_table;
use crate::text::{Inert, abbreviated, counted, size, write_json};
use crate::url::Url;

#[derive(Args)]
pub struct Ls {
    /// A file, a model's or a pipeline's folder, a dataset, a URL, or - for standard input
    path: PathBuf,
    /// Print JSON, with the metadata in full
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    opening: Opening,
}

impl Ls {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        // SAFETY: only headers are read.
        let options = unsafe { self.opening.options().for_listing() };
        let source = || self.opening.source(&self.path);
        let open = || self.opening.open_with(source()?, &options);
        // Each look costs a request, so a URL is first taken for a file, with nothing beside it.
        let url = Url::parse(&self.path).map(|url| PathBuf::from(url.to_string()));
        let opened = match url.as_ref().map(|_| open()) {
            Some(Err(error)) if error.kind() == ErrorKind::Io => return Err(error.into()),
            opened => opened,
        };
        let is_remote_file = matches!(&opened, Some(Ok(store)) if store.path() == url.as_deref());
        if !is_remote_file {
            let components = ops::components(source()?, &options)?;
            if !components.is_empty() {
                return self.list_pipeline(out, &components);
            }
        }
        let store = opened.unwrap_or_else(open)?;
        let tensors = ops::list(&store)?;
        let scheme = if is_remote_file { None } else { scheme_of(&store) };
        Status::Fine.after(match self.json {
            true => write_json(out, &Listing::new(&store, &tensors, scheme)),
            false => write_tables(out, &store, &tensors, scheme),
        })
    }

    fn list_pipeline(&self, out: &mut impl Write, components: &[Component]) -> Outcome {
        let open = |each: &Component| self.opening.open_with(each.source(), &each.options);
        let stores = components.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let tensors = stores.iter().map(ops::list).collect::<Result<Vec<_>, _>>()?;
        let listed = components.iter().map(|each| &*each.name).zip(stores.iter().zip(&tensors));
        if self.json {
            let components = listed
                .map(|(name, (store, all))| (name, Listing::new(store, all, scheme_of(store))));
            let pipeline = BTreeMap::from([("components", BTreeMap::from_iter(components))]);
            return Status::Fine.after(write_json(out, &pipeline));
        }
        Status::Fine.after(listed.enumerate().try_for_each(|(at, (name, (store, tensors)))| {
            writeln!(out, "{}{}/", if at > 0 { "\n" } else { "" }, Inert(name))?;
            write_tables(out, store, tensors, scheme_of(store))
        }))
    }
}

fn write_tables(
    out: &mut impl Write,
    store: &Store,
    tensors: &[TensorInfo],
    scheme: Option<String>,
) -> io::Result<()> {
    let distinct = tensors.iter().filter(|tensor| tensor.tied_to.is_none());
    let (elements, bytes) = distinct.fold((0u64, 0u64), |(elements, bytes), tensor| {
        let len = tensor.shape.iter().product::<usize>() as u64;
        (elements.saturating_add(len), bytes.saturating_add(tensor.byte_len))
    });
    let (count, elements) = (counted(tensors.len() as u64, "tensor"), counted(elements, "element"));
    writeln!(out, "{}: {count}, {elements}, {}", store.format(), size(bytes))?;
    if let Some(scheme) = scheme {
        writeln!(out, "quantization: {}", Inert(&scheme))?;
    }
    // A dataset's parts are mapped one by one, even though the columns that span them are not.
    if let Some(fallback) = store
        .fallback()
        .filter(|_| !matches!(store.format(), Format::Dataset | Format::Distributed))
    {
        writeln!(out, "not mapped: {fallback}")?;
    }

    if !store.metadata().is_empty() {
        writeln!(out)?;
        let rows = store.metadata().iter().map(|(key, value)| [key.into(), abbreviated(value)]);
        write_table(out, [Left("key"), Left("value")], rows)?;
    }
    if !tensors.is_empty() {
        writeln!(out)?;
        let columns = [Left("name"), Left("dtype"), Left("shape"), Right("size"), Left("")];
        write_table(out, columns, tensors.iter().map(row))?;
    }
    write_unreadable(out, store)?;
    store.unread().try_for_each(|unread| writeln!(out, "note: {}", Inert(&unread.to_string())))
}

/// A config that makes no sense does not keep the tensors from being listed.
fn scheme_of(store: &Store) -> Option<String> {
    store.quantization().inspect_err(|error| warn(error)).ok()?
}

pub fn write_unreadable(out: &mut impl Write, store: &Store) -> io::Result<()> {
    store
        .unreadable()
        .try_for_each(|(_, why)| writeln!(out, "unreadable: {}", Inert(&why.to_string())))
}

fn row(tensor: &TensorInfo) -> [String; 5] {
    let notes = [
        tensor.tied_to.map(|first| format!("tied to {first}")),
        tensor.compressed.then(|| "compressed".to_owned()),
        (!tensor.contiguous).then(|| "strided".to_owned()),
        (tensor.byte_order == ByteOrder::Big).then(|| "big-endian".to_owned()),
    ];
    let notes = notes.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let TensorInfo { name, dtype, shape, byte_len, .. } = *tensor;
    [name.to_owned(), dtype.to_string(), format!("{shape:?}"), size(byte_len), notes]
}

#[derive(Serialize)]
struct Listing<'a> {
    format: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    quantization: Option<String>,
    metadata: &'a Metadata,
    tensors: Vec<Listed<'a>>,
    unreadable: Vec<Unreadable<'a>>,
    unread: Vec<Unread>,
    fallback: Option<String>,
}

#[derive(Serialize)]
struct Listed<'a> {
    name: &'a str,
    dtype: String,
    shape: &'a [usize],
    bytes: u64,
    file: Option<Cow<'a, str>>,
    offset: Option<u64>,
    byte_order: &'static str,
    contiguous: bool,
    compressed: bool,
    crc32: Option<u32>,
    tied_to: Option<&'a str>,
}

#[derive(Serialize)]
struct Unreadable<'a> {
    name: &'a str,
    reason: String,
}

#[derive(Serialize)]
struct Unread {
    file: Option<String>,
    offset: u64,
    bytes: u64,
    what: String,
}

impl<'a> Listing<'a> {
    fn new(store: &'a Store, tensors: &[TensorInfo<'a>], quantization: Option<String>) -> Self {
        let listed = |tensor: &TensorInfo<'a>| Listed {
            name: tensor.name,
            dtype: tensor.dtype.to_string(),
            shape: tensor.shape,
            bytes: tensor.byte_len,
            file: tensor.file.map(|path| path.to_string_lossy()),
            offset: tensor.offset,
            byte_order: if tensor.byte_order == ByteOrder::Big { "big" } else { "little" },
            contiguous: tensor.contiguous,
            compressed: tensor.compressed,
            crc32: tensor.crc32,
            tied_to: tensor.tied_to,
        };
        let unread = |tensorfile::Unread { file, bytes, what, .. }| Unread {
            file: file.map(|path| path.to_string_lossy().into_owned()),
            offset: bytes.start,
            bytes: bytes.end - bytes.start,
            what,
        };
        let unreadable = store.unreadable();
        Self {
            format: store.format().name(),
            quantization,
            metadata: store.metadata(),
            tensors: tensors.iter().map(listed).collect(),
            unreadable: unreadable
                .map(|(name, why)| Unreadable { name, reason: why.to_string() })
                .collect(),
            unread: store.unread().map(unread).collect(),
            fallback: store.fallback().map(|fallback| fallback.to_string()),
        }
    }
}
