//! What each kind of object holds, and under which keys.

use std::iter;

use super::pickle::{Items, Kind, Object, Record};
use super::{numpy, rebuild};

/// The attributes in which a module keeps what its `state_dict` lists, in that order.
const REGISTRIES: [&str; 3] = ["_parameters", "_buffers", "_modules"];

/// What a member adds to its holder's name.
#[derive(Clone, Copy)]
pub enum MemberKey<'g> {
    /// Nothing: the holder is only a wrapper.
    Same,
    Position(usize),
    /// A key of a mapping, with its position for when the key is not fit to be a name.
    Item(Object<'g>, usize),
    Attribute(&'g str),
    /// An attribute that is searched for tensors, and whose plain values are of no interest.
    Private(&'g str),
    /// A private attribute of a module, such as the list in which an LSTM repeats its weights. It
    /// is searched only for tensors that have no name yet.
    Internal(&'g str),
    /// A parameter, a buffer or a child of a module.
    Registered(&'g str),
}

pub type Members<'g> = Box<dyn Iterator<Item = (MemberKey<'g>, Object<'g>)> + 'g>;

/// Lists what `object` holds, lazily. Gives `None` for what cannot hold anything.
pub fn members(object: Object<'_>) -> Option<Members<'_>> {
    match object.kind() {
        Kind::Sequence(items) => Some(Box::new(positions(items))),
        Kind::Dict(pairs) => Some(Box::new(items(pairs.pairs()))),
        Kind::Record(record) => of_record(record),
        _ => None,
    }
}

/// The attributes that were set on a tensor, which is otherwise a leaf.
pub fn of_tensor(object: Object<'_>) -> Option<Members<'_>> {
    let record = object.record()?;
    let state = numpy::attributes(record).or_else(|| rebuild::wrapping(record)?.state)?;
    Some(attributes(state, false))
}

fn of_record(record: Record<'_>) -> Option<Members<'_>> {
    if let Some(wrapping) = rebuild::wrapping(record) {
        let state = wrapping.state.into_iter().flat_map(|state| attributes(state, false));
        return Some(Box::new(same(wrapping.inner).chain(state)));
    }
    if let Some(list) = numpy::objects(record) {
        return Some(Box::new(same(Some(list))));
    }
    let Record { callee, args, .. } = record;
    let (module, name) = callee.global().unwrap_or_default();
    let arguments: Members<'_> = match (module, name) {
        ("_codecs", "encode") => return None,
        _ if matches!(numpy::function(record), Some("scalar")) => return None,
        ("collections", "deque") => {
            Box::new(args.get(0).and_then(Object::sequence).into_iter().flat_map(positions))
        }
        ("collections", "defaultdict") => Box::new(iter::empty()),
        ("collections", "OrderedDict") => Box::new(items(listed_pairs(args))),
        ("copyreg" | "copy_reg", "_reconstructor") => Box::new(same(args.get(2))),
        ("torch.jit._pickle", "restore_type_tag") | ("torch.return_types", _) => {
            Box::new(same(args.get(0)))
        }
        // A traced module is its attributes, and the imports that its code needs.
        ("torch.fx.graph_module", "reduce_graph_module") if args.len() == 2 => {
            attributes(args.get(0)?, false)
        }
        // `torch.compile` wraps a module, and the compiler's settings are of no interest.
        ("torch._dynamo.eval_frame", "OptimizedModule") if !args.is_empty() => {
            let keys = [MemberKey::Registered("_orig_mod"), MemberKey::Private("dynamo_ctx")];
            Box::new(keys.into_iter().zip(args.iter()))
        }
        // Sets, `torch.Size`, counters, enums and TorchScript's lists all wrap their one argument.
        _ if args.len() == 1 => Box::new(same(args.get(0))),
        _ => Box::new(positions(args)),
    };
    let is_script = module.starts_with("__torch__");
    let state = record.state.into_iter().flat_map(move |state| attributes(state, is_script));
    // What is called may itself be an object, such as a bound method.
    let callee = callee.record().map(|_| (MemberKey::Private("__func__"), callee));
    let contents = positions(record.items).chain(items(record.pairs.pairs()));
    Some(Box::new(arguments.chain(contents).chain(state).chain(callee)))
}

fn same(object: Option<Object<'_>>) -> impl Iterator<Item = (MemberKey<'_>, Object<'_>)> {
    object.into_iter().map(|object| (MemberKey::Same, object))
}

fn positions(items: Items<'_>) -> impl Iterator<Item = (MemberKey<'_>, Object<'_>)> {
    items.iter().enumerate().map(|(position, item)| (MemberKey::Position(position), item))
}

fn items<'g>(
    pairs: impl Iterator<Item = [Object<'g>; 2]>,
) -> impl Iterator<Item = (MemberKey<'g>, Object<'g>)> {
    pairs.enumerate().map(|(position, [key, value])| (MemberKey::Item(key, position), value))
}

/// Python 2 pickles an `OrderedDict` as a call with a list of pairs.
fn listed_pairs(args: Items<'_>) -> impl Iterator<Item = [Object<'_>; 2]> {
    let list = args.get(0).and_then(Object::sequence).into_iter().flat_map(Items::iter);
    list.map(|pair| pair.sequence().and_then(Items::first).unwrap_or([pair; 2]))
}

/// The members of an object's state: a dict of attributes, unless its class chose otherwise.
fn attributes(state: Object<'_>, is_script: bool) -> Members<'_> {
    let is_dict = |part: Object<'_>| matches!(part.kind(), Kind::Dict(_));
    if let Kind::Dict(pairs) = state.kind() {
        return named(pairs, is_script);
    }
    match state.sequence().filter(|parts| parts.len() == 2).and_then(Items::first) {
        // A class with `__slots__` has a second dict for them.
        Some([dict, slots])
            if is_dict(slots) && (is_dict(dict) || matches!(dict.kind(), Kind::None)) =>
        {
            let dicts = [dict, slots].into_iter().filter_map(Object::mapping);
            Box::new(dicts.flat_map(|pairs| named(pairs, false)))
        }
        _ => Box::new(same(Some(state))),
    }
}

fn named(pairs: Items<'_>, is_script: bool) -> Members<'_> {
    let find = |name| {
        let is_it =
            |[key, value]: &[Object<'_>; 2]| key.text() == Some(name) && value.mapping().is_some();
        pairs.pairs().enumerate().find(|(_, pair)| is_it(pair)).map(|(at, [_, value])| (at, value))
    };
    let registries = match REGISTRIES.map(find) {
        [Some(parameters), Some(buffers), Some(modules)] => Some([parameters, buffers, modules]),
        _ => None,
    };
    let is_module = is_script || registries.is_some();
    let registries = registries.into_iter().flatten();

    let registered = registries.clone().flat_map(|(_, registry)| entries(registry));
    let others = pairs.pairs().enumerate().filter_map(move |(position, [key, value])| {
        let key = match key.text() {
            _ if registries.clone().any(|(at, _)| at == position) => return None,
            Some(name @ "training") if is_module => MemberKey::Private(name),
            Some(name) if name.starts_with('_') && is_module && !is_script => {
                MemberKey::Internal(name)
            }
            Some(name) if name.starts_with('_') => MemberKey::Private(name),
            Some(name) => MemberKey::Attribute(name),
            None => MemberKey::Item(key, position),
        };
        Some((key, value))
    });
    Box::new(registered.chain(others))
}

fn entries(registry: Object<'_>) -> impl Iterator<Item = (MemberKey<'_>, Object<'_>)> {
    let listed = registry.record().into_iter().flat_map(|record| listed_pairs(record.args));
    let pairs = listed.chain(registry.mapping().into_iter().flat_map(Items::pairs));
    pairs.enumerate().map(|(position, [key, value])| {
        (key.text().map_or(MemberKey::Item(key, position), MemberKey::Registered), value)
    })
}
