//! Comparing two stores, whatever their formats.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::deviation::{Deviation, Tolerance, have_same_bytes};
use super::scan::{Numbers, byte_len, fetch_and_map, total};
use crate::error::{Error, Result, bail};
use crate::format::{Format, TensorSpec, Value};
use crate::store::{Meter, Progress, Renaming, Store};

/// The choices of a [`diff`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DiffOptions {
    tolerance: Tolerance,
    ignore_dtype: bool,
    metadata: bool,
    renaming: Renaming,
    progress: Progress,
}

impl DiffOptions {
    /// Demands the same names, shapes, dtypes and values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets elements pass when `|a - b| <= absolute + relative * |b|`, as NumPy's `allclose` does.
    pub fn tolerance(self, absolute: f64, relative: f64) -> Self {
        Self { tolerance: Tolerance { absolute, relative }, ..self }
    }

    /// Lets tensors of different dtypes pass if their values do.
    pub fn ignore_dtype(self, ignore_dtype: bool) -> Self {
        Self { ignore_dtype, ..self }
    }

    /// Compares the metadata too: with its types between GGUF files, and otherwise as text, since
    /// that is all that other formats hold.
    pub fn metadata(self, metadata: bool) -> Self {
        Self { metadata, ..self }
    }

    /// Renames the tensors of A before they are matched with those of B. They are reported under
    /// their new names.
    pub fn rename(self, renaming: Renaming) -> Self {
        Self { renaming, ..self }
    }

    /// Reports the bytes of A that have been compared.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }
}

/// What a [`diff`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Diff {
    /// Every name: those of A in its order, then those that only B has.
    pub tensors: Vec<TensorDiff>,
    /// The keys whose values differ or that one side lacks, if metadata was compared.
    pub metadata: Vec<String>,
}

impl Diff {
    /// Whether everything is equal, or within the tolerance.
    pub fn is_same(&self) -> bool {
        self.metadata.is_empty() && self.tensors.iter().all(|tensor| tensor.verdict.passes())
    }
}

/// How the two stores compare under one name.
#[derive(Debug)]
#[non_exhaustive]
pub struct TensorDiff {
    /// The name.
    pub name: String,
    /// The first way in which the tensors differ.
    pub verdict: Verdict,
    /// The tensor in A, if it has one that can be read.
    pub a: Option<TensorSpec>,
    /// The tensor in B, if it has one that can be read.
    pub b: Option<TensorSpec>,
    /// Present when the shapes agree and both sides can be converted to numbers.
    pub deviation: Option<Deviation>,
}

/// The outcome of comparing two tensors.
#[derive(Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// The values are equal.
    Equal,
    /// The values are not equal, but within the tolerance.
    Close,
    /// B lacks the name.
    OnlyInA,
    /// A lacks the name.
    OnlyInB,
    /// On one side at least, the member cannot be given as a tensor.
    Unreadable(Error),
    /// The shapes differ.
    Shape,
    /// The dtypes differ.
    DType,
    /// Some values differ by more than the tolerance.
    Values,
    /// The dtype cannot be converted to numbers, and the bytes differ.
    Bytes,
}

impl Verdict {
    /// Whether this counts as no difference.
    pub fn passes(&self) -> bool {
        matches!(self, Self::Equal | Self::Close)
    }

    /// A short name in lower case, such as `only_in_a`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Equal => "equal",
            Self::Close => "close",
            Self::OnlyInA => "only_in_a",
            Self::OnlyInB => "only_in_b",
            Self::Unreadable(_) => "unreadable",
            Self::Shape => "shape",
            Self::DType => "dtype",
            Self::Values => "values",
            Self::Bytes => "bytes",
        }
    }
}

/// Compares the tensors of two stores by name, on several threads. Formats, order, strides and
/// byte order make no difference. The tensor of a file that has no names, such as an `.npy`, is
/// compared with the other store's only tensor, whatever that is called.
///
/// ```
/// use tensorfile::ops::{self, DiffOptions};
/// use tensorfile::{Store, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let (a, b) = (folder.path().join("a.npz"), folder.path().join("b.gguf"));
/// tensorfile::save(&a, [("w", Tensor::from_vec(vec![1f32, 2.5], &[2])?)])?;
/// tensorfile::save(&b, [("w", Tensor::from_vec(vec![1f32, 2.0], &[2])?)])?;
///
/// let (a, b) = (Store::open_unmapped(&a)?, Store::open_unmapped(&b)?);
/// assert!(!ops::diff(&a, &b, &DiffOptions::new())?.is_same());
/// assert!(ops::diff(&a, &b, &DiffOptions::new().tolerance(0.5, 0.0))?.is_same());
/// # Ok::<(), tensorfile::Error>(())
/// ```
pub fn diff(a: &Store, b: &Store, options: &DiffOptions) -> Result<Diff> {
    let Tolerance { absolute, relative } = options.tolerance;
    if let Some(bad) = [absolute, relative].iter().find(|x| !(0.0..f64::INFINITY).contains(x)) {
        bail!(InvalidInput, "a tolerance must be finite and not negative, unlike {bad}");
    }
    let names = options.renaming.apply(members(a)).map_err(|error| error.in_file(a.path()))?;
    let mut unreadable: HashMap<&str, Error> =
        b.unreadable().map(|(name, why)| (name, why.in_file(b.path()))).collect();
    for (name, (_, why)) in names[a.len()..].iter().zip(a.unreadable()) {
        unreadable.insert(name, why.in_file(a.path()));
    }
    let pairs = pair_up(a, &names, b);
    let bytes = |pair: &Pair<'_>| match (pair.a, pair.b) {
        (Some(index), Some(_)) => byte_len(a, index),
        _ => 0,
    };
    let meter = options.progress.start(total(pairs.iter().map(bytes)));
    let want = |pair: &Pair<'_>, wanted: &mut _| {
        let both = pair.a.zip(pair.b);
        let same_shape = |&(i, j): &_| a.catalog().entry(i).shape == b.catalog().entry(j).shape;
        if let Some((in_a, in_b)) = both.filter(same_shape) {
            a.want(in_a, wanted);
            b.want(in_b, wanted);
        }
    };
    let mut tensors =
        fetch_and_map(&pairs, want, bytes, |pair| pair.compare(a, b, options, &meter))?;
    for tensor in &mut tensors {
        if let Some(why) = unreadable.remove(&*tensor.name) {
            tensor.verdict = Verdict::Unreadable(why);
        }
    }
    Ok(Diff { tensors, metadata: if options.metadata { differing_keys(a, b) } else { Vec::new() } })
}

/// A name, and its entry's number on each side.
struct Pair<'s> {
    name: &'s str,
    a: Option<usize>,
    b: Option<usize>,
}

/// The names of the tensors, and then those of the unreadable members.
fn members(store: &Store) -> impl Iterator<Item = &str> {
    store.names().chain(store.unreadable().map(|(name, _)| name))
}

/// `names` are what the [`members`] of `a` are to be called.
fn pair_up<'s>(a: &Store, names: &'s [Cow<'_, str>], b: &'s Store) -> Vec<Pair<'s>> {
    let is_lone = |store: &Store| store.len() == 1 && members(store).count() == 1;
    if is_lone(a) && is_lone(b) && (has_no_names(a) || has_no_names(b)) {
        let name = if has_no_names(a) { b.catalog().name(0) } else { &names[0] };
        return vec![Pair { name, a: Some(0), b: Some(0) }];
    }
    let in_a = names.iter().enumerate().map(|(at, name)| (&**name, (at < a.len()).then_some(at)));
    let mut seen = HashSet::new();
    let all =
        in_a.chain(members(b).map(|name| (name, None))).filter(|(name, _)| seen.insert(*name));
    all.map(|(name, a)| Pair { name, a, b: b.catalog().find(name) }).collect()
}

fn has_no_names(store: &Store) -> bool {
    store.format().may_lack_names() && store.contains(crate::format::UNNAMED)
}

impl Pair<'_> {
    fn compare(
        &self,
        a: &Store,
        b: &Store,
        options: &DiffOptions,
        meter: &Meter,
    ) -> Result<TensorDiff> {
        let left = self.a.map(|index| a.tensor_at(index)).transpose()?;
        let right = self.b.map(|index| b.tensor_at(index)).transpose()?;
        let mut deviation = None;
        let verdict = match (&left, &right) {
            (_, None) => Verdict::OnlyInA,
            (None, _) => Verdict::OnlyInB,
            (Some(a), Some(b)) if a.shape() != b.shape() => Verdict::Shape,
            (Some(a), Some(b)) => {
                let same_type = (a.dtype(), a.numpy_descr()) == (b.dtype(), b.numpy_descr());
                if Numbers::check(a).and(Numbers::check(b)).is_ok() {
                    deviation = Some(Deviation::between(a, b, options.tolerance, meter)?);
                }
                match deviation {
                    None if !same_type => Verdict::DType,
                    None if have_same_bytes(a, b, meter)? => Verdict::Equal,
                    None => Verdict::Bytes,
                    Some(_) if !same_type && !options.ignore_dtype => Verdict::DType,
                    Some(Deviation { differing: 1.., .. }) => Verdict::Values,
                    Some(Deviation { max_absolute: 0.0, .. }) => Verdict::Equal,
                    Some(_) => Verdict::Close,
                }
            }
        };
        let [a, b] = [left, right].map(|tensor| Some(tensor?.spec(self.name)));
        Ok(TensorDiff { name: self.name.to_owned(), verdict, a, b, deviation })
    }
}

fn differing_keys(a: &Store, b: &Store) -> Vec<String> {
    let has_types = a.format() == Format::Gguf && b.format() == Format::Gguf;
    let is_nan = |value: &Value| value.as_f64().is_some_and(f64::is_nan);
    let differ = |a: &Value, b: &Value| match has_types {
        true => a.kind() != b.kind() || (a != b && !(is_nan(a) && is_nan(b))),
        false => a != b && a.to_string() != b.to_string(),
    };
    let (a, b) = (a.metadata(), b.metadata());
    let changed = a.iter().filter(|&(key, value)| b.get(key).is_none_or(|b| differ(value, b)));
    let added = b.iter().filter(|(key, _)| a.get(key).is_none());
    changed.chain(added).map(|(key, _)| key.to_owned()).collect()
}
