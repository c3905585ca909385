//! Just enough of a pickler, and of both containers, to write checkpoints that PyTorch would not.

use std::io::Write;

use rawzip::ZipArchiveWriter;

/// Opcodes that push one object.
pub type Code = Vec<u8>;

pub fn text(text: &str) -> Code {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

pub fn bytes(bytes: &[u8]) -> Code {
    [&[b'C', bytes.len() as u8], bytes].concat()
}

pub fn int(value: i64) -> Code {
    [b"\x8a\x08", &value.to_le_bytes()[..]].concat()
}

pub fn float(value: f64) -> Code {
    [b"G", &value.to_be_bytes()[..]].concat()
}

pub fn none() -> Code {
    b"N".into()
}

pub fn boolean(value: bool) -> Code {
    vec![if value { 0x88 } else { 0x89 }]
}

pub fn global(dotted: &str) -> Code {
    let (module, name) = dotted.rsplit_once('.').unwrap();
    format!("c{module}\n{name}\n").into()
}

pub fn tuple(items: &[Code]) -> Code {
    [b"(", &items.concat()[..], b"t"].concat()
}

pub fn ints(values: &[i64]) -> Code {
    tuple(&values.iter().map(|&value| int(value)).collect::<Vec<_>>())
}

pub fn list(items: &[Code]) -> Code {
    [b"(", &items.concat()[..], b"l"].concat()
}

/// Keys and values in turn.
pub fn mapping(pairs: &[Code]) -> Code {
    [b"(", &pairs.concat()[..], b"d"].concat()
}

pub fn dict(pairs: &[(&str, Code)]) -> Code {
    mapping(&pairs.iter().flat_map(|(key, value)| [text(key), value.clone()]).collect::<Vec<_>>())
}

pub fn call(callee: &str, args: &[Code]) -> Code {
    [global(callee), tuple(args), b"R".into()].concat()
}

pub fn with_state(object: Code, state: Code) -> Code {
    [object, state, b"b".into()].concat()
}

pub fn keep(slot: u8, object: Code) -> Code {
    [object, vec![b'q', slot]].concat()
}

pub fn kept(slot: u8) -> Code {
    vec![b'h', slot]
}

pub fn storage(class: &str, key: &str, elements: i64) -> Code {
    let id = [text("storage"), global(class), text(key), text("cuda:0"), int(elements)];
    [tuple(&id), b"Q".into()].concat()
}

/// `more` is whatever follows the hooks.
pub fn view_args(
    storage: Code,
    offset: i64,
    shape: &[i64],
    strides: &[i64],
    more: &[Code],
) -> Vec<Code> {
    let hooks = call("collections.OrderedDict", &[]);
    [&[storage, int(offset), ints(shape), ints(strides), boolean(false), hooks], more].concat()
}

/// A view of storage `0`, which holds six `f32`.
pub fn view(offset: i64, shape: &[i64], strides: &[i64]) -> Code {
    let args = view_args(storage("torch.FloatStorage", "0", 6), offset, shape, strides, &[]);
    call("torch._utils._rebuild_tensor_v2", &args)
}

pub fn tensor() -> Code {
    view(0, &[6], &[1])
}

pub fn pickled(object: &[u8]) -> Vec<u8> {
    [b"\x80\x02", object, b"."].concat()
}

/// Each storage is a key, a number of elements and a number of bytes.
pub fn legacy(object: &[u8], storages: &[(&str, u64, usize)]) -> Vec<u8> {
    let magic = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    let keys = list(&storages.iter().map(|(key, ..)| text(key)).collect::<Vec<_>>());
    let mut file = [magic, &int(1001)[..], b"}", object, &keys].map(pickled).concat();
    for &(_, elements, len) in storages {
        file.extend(elements.to_le_bytes());
        file.resize(file.len() + len, 0);
    }
    file
}

pub fn zip(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = ZipArchiveWriter::new(Vec::new());
    for (name, contents) in members {
        let (mut member, config) = zip.new_file(name).start().unwrap();
        let mut writer = config.wrap(&mut member);
        writer.write_all(contents).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        member.finish(descriptor).unwrap();
    }
    zip.finish().unwrap()
}

pub const STORAGE: &[u8] = b"twenty-four stored bytes";

/// The zip form, with one storage.
pub fn checkpoint(object: &[u8]) -> Vec<u8> {
    zip(&[("model/data.pkl", &pickled(object)), ("model/data/0", STORAGE)])
}
