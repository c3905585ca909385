//! What a checkpoint holds besides tensors: each such value is a file of `torch.save` of its own.

use crate::error::{Result, bail};
use crate::format::detect::Probe;
use crate::format::torch::pickle::{self, Kind, Object, Reader};
use crate::format::torch::{self, Budget, latin1_text, scalar};
use crate::format::zip::Member;
use crate::format::{Catalog, Input, Value};

/// Python's own types, nested.
pub(crate) enum Plain {
    None,
    Scalar(Value),
    List(Vec<Self>),
    Tuple(Vec<Self>),
    Map(Vec<(Self, Self)>),
}

/// Lists one of the files of `torch.save` that a `.distcp` file is made of.
pub(crate) fn parse_saved(input: &Input<'_>) -> Result<Catalog> {
    let file = Probe::new(input)?;
    if torch::detect(&file).is_none() && !file.is_zip() {
        bail!(Malformed, "its bytes are not a file of `torch.save`");
    }
    torch::parse(&file)
}

/// The value in such a file, if it is plain throughout.
pub(crate) fn parse_plain(input: &Input<'_>) -> Option<Plain> {
    // A saved tree's JSON may not nest much deeper.
    with_pickle(input, |root, budget| Ok(plain(root, input.limits.nesting.min(64), budget))).ok()?
}

/// Gives `read` the object that such a file holds.
pub(super) fn with_pickle<T>(
    input: &Input<'_>,
    read: impl FnOnce(Object<'_>, &mut Budget<'_>) -> Result<T>,
) -> Result<T> {
    let file = Probe::new(input)?;
    let is_pickle = |member: &&Member| member.name.ends_with("/data.pkl");
    let Some(member) = file.zip().ok().and_then(|zip| zip.members().iter().find(is_pickle)) else {
        bail!(Malformed, "its bytes are not a file of `torch.save`");
    };
    let bytes = &member.read(input)?[..];
    let graph = pickle::load(&mut Reader::new(&bytes, 0..member.len, input.limits))?;
    let mut budget = Budget::new(input.limits);
    budget.allow_for(&graph);
    read(graph.root(), &mut budget)
}

fn plain(object: Object<'_>, depth: u64, budget: &mut Budget<'_>) -> Option<Plain> {
    budget.spend(Budget::STEP).ok()?;
    let bytes = || {
        let chars = latin1_text(object)?.text()?.chars();
        chars.map(|char| u8::try_from(char).ok()).collect::<Option<_>>().map(Value::Bytes)
    };
    if let Some(value) = scalar(object).or_else(bytes) {
        budget.spend(value.as_bytes().map_or(0, <[u8]>::len)).ok()?;
        return Some(Plain::Scalar(value));
    }
    let mut inner = |item| plain(item, depth.checked_sub(1)?, budget);
    let pairs = match object.kind() {
        Kind::None => return Some(Plain::None),
        Kind::Sequence(items) => {
            let items = items.iter().map(inner).collect::<Option<_>>()?;
            return Some(if object.is_tuple() { Plain::Tuple(items) } else { Plain::List(items) });
        }
        Kind::Dict(pairs) => pairs,
        Kind::Record(dict) if dict.callee.global() == Some(("collections", "OrderedDict")) => {
            dict.pairs
        }
        _ => return None,
    };
    let pairs = pairs.pairs().map(|[key, value]| Some((inner(key)?, inner(value)?)));
    pairs.collect::<Option<_>>().map(Plain::Map)
}
