//! Comparing two stores, whatever their formats.

use std::collections::{HashMap, HashSet};

use super::deviation::{Deviation, Tolerance, have_same_bytes};
use super::scan::{Numbers, byte_len, map_on_threads, total};
use crate::error::{Error, Result, bail};
use crate::format::{Format, TensorSpec};
use crate::store::{Meter, Progress, Store};

/// The choices of a [`diff`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DiffOptions {
    tolerance: Tolerance,
    ignore_dtype: bool,
    metadata: bool,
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

    /// Compares the metadata too, as text, since that is all that some formats hold.
    pub fn metadata(self, metadata: bool) -> Self {
        Self { metadata, ..self }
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
    let mut unreadable = HashMap::new();
    for store in [b, a] {
        unreadable.extend(store.unreadable().map(|(name, why)| (name, why.in_file(store.path()))));
    }
    let pairs = pair_up(a, b);
    let bytes = |pair: &Pair<'_>| match (pair.a, pair.b) {
        (Some(index), Some(_)) => byte_len(a, index),
        _ => 0,
    };
    let meter = options.progress.start(total(pairs.iter().map(bytes)));
    let mut tensors = map_on_threads(&pairs, bytes, |pair| pair.compare(a, b, options, &meter))?;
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

fn pair_up<'s>(a: &'s Store, b: &'s Store) -> Vec<Pair<'s>> {
    let members = |store: &'s Store| store.names().chain(store.unreadable().map(|(name, _)| name));
    let is_lone = |store| Store::len(store) == 1 && members(store).count() == 1;
    if is_lone(a) && is_lone(b) && (has_no_names(a) || has_no_names(b)) {
        let name = if has_no_names(a) { b } else { a }.catalog().name(0);
        return vec![Pair { name, a: Some(0), b: Some(0) }];
    }
    let mut seen = HashSet::new();
    let names = members(a).chain(members(b)).filter(|name| seen.insert(*name));
    names.map(|name| Pair { name, a: a.catalog().find(name), b: b.catalog().find(name) }).collect()
}

fn has_no_names(store: &Store) -> bool {
    use Format::{Fbin, Headerless, Idx, Llmc, Npy, Torch, Vecs};
    matches!(store.format(), Npy | Torch | Idx | Vecs | Fbin | Llmc | Headerless)
        && store.contains(crate::format::UNNAMED)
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
    let (a, b) = (a.metadata(), b.metadata());
    let changed = a.iter().filter(|&(key, value)| {
        b.get(key).is_none_or(|other| value != other && value.to_string() != other.to_string())
    });
    let added = b.iter().filter(|(key, _)| a.get(key).is_none());
    changed.chain(added).map(|(key, _)| key.to_owned()).collect()
}
