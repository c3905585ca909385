//! Tensors, from the records of the calls with which PyTorch would rebuild them.

use super::computed::or_unreadable;
use super::container::load_legacy;
use super::pickle::{Items, Kind, Object, Reader, Record};
use super::storage::{self, Container, StorageId, View, axes, too_large};
use super::{numpy, tar};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::limits::Limits;

/// Reads `object` as a tensor, or gives `None` if it is something else.
///
/// An `Unsupported` error means a tensor that is valid and cannot be given.
pub fn tensor(
    object: Object<'_>,
    container: &Container<'_>,
    limits: &Limits,
) -> Option<Result<View>> {
    let rebuilder = Rebuilder { container, limits };
    match (object.kind(), container.saved) {
        (Kind::Persistent(id), Some(saved)) => tar::lookup(saved, id),
        (Kind::Persistent(id), _) if storage::tag(id) == Some("module") => None,
        (Kind::Persistent(_), _) => Some(rebuilder.whole_storage(object)),
        (Kind::Record(record), _) if pickled_storage(record).is_some() => {
            Some(rebuilder.whole_storage(object))
        }
        (Kind::Record(record), _) => {
            rebuilder.record(record).or_else(|| numpy::array(record, &container.inline, limits))
        }
        _ => None,
    }
}

/// The bytes of a storage that `pickle` met, and not `torch.save`: a legacy checkpoint of it.
pub fn pickled_storage(record: Record<'_>) -> Option<Object<'_>> {
    record
        .args
        .get(0)
        .filter(|_| record.callee.global() == Some(("torch.storage", "_load_from_bytes")))
}

/// How a record stands for a tensor, apart from the elements.
pub struct Wrapping<'g> {
    /// The tensor that it wraps, unless the record is itself what [`tensor`] reads.
    pub inner: Option<Object<'g>>,
    /// Attributes that were set on the tensor.
    pub state: Option<Object<'g>>,
}

/// Recognises parameters, subclasses and other records that add nothing to a tensor's elements.
pub fn wrapping(record: Record<'_>) -> Option<Wrapping<'_>> {
    let Record { args, .. } = record;
    let (inner, state) = match record.callee.global()? {
        ("torch._tensor" | "torch.tensor", "_rebuild_from_type" | "_rebuild_from_type_v2") => {
            (None, args.get(3))
        }
        ("torch._utils", "_rebuild_parameter_with_state") => (args.get(0), args.get(3)),
        (
            "torch._utils",
            "_rebuild_parameter"
            | "_rebuild_device_tensor_from_cpu_tensor"
            | "_rebuild_device_tensor_from_numpy"
            | "_rebuild_xla_tensor",
        ) => (args.get(0), None),
        // Before PyTorch 1.0 the tensor came first in the state or in the arguments.
        ("torch.nn.parameter", "Parameter") | ("torch.autograd.variable", "Variable") => {
            let state = record.state.and_then(Object::sequence).filter(|state| state.len() == 5);
            (state.unwrap_or(args).get(0), None)
        }
        _ => return None,
    };
    Some(Wrapping { inner, state })
}

/// Says as what a storage's elements are to be read.
type DTypeOf<'f> = &'f mut dyn FnMut(&StorageId<'_>) -> Result<DType>;

pub struct Rebuilder<'a> {
    container: &'a Container<'a>,
    pub limits: &'a Limits,
}

impl Rebuilder<'_> {
    fn record(&self, record: Record<'_>) -> Option<Result<View>> {
        match (record.callee.global()?, wrapping(record)) {
            (_, Some(Wrapping { inner: Some(_), .. })) => None,
            (_, Some(_)) => Some(self.subclass(record.args)),
            (("torch._utils", function), _) if function.starts_with("_rebuild_") => {
                Some(self.call(function, record.args))
            }
            (("torch.nn.parameter", "UninitializedParameter" | "UninitializedBuffer"), _) => {
                Some(Err(error!(Unsupported, "its lazy module had not run, so it has no elements")))
            }
            // The oldest tensors are instances of `torch.FloatTensor` and its kin.
            (("torch" | "torch.cuda", class), _) if class.ends_with("Tensor") => {
                Some(self.call("_rebuild_tensor", record.state?.sequence()?))
            }
            _ => None,
        }
    }

    /// The arguments are a function, a class, that function's arguments and a state.
    fn subclass(&self, args: Items<'_>) -> Result<View> {
        match (args.get(0).and_then(Object::global), args.get(2).and_then(Object::sequence)) {
            (Some((_, function)), Some(args)) => self.call(function, args),
            _ => bail!(Unsupported, "it is of a subclass that is rebuilt in an unknown way"),
        }
    }

    pub(super) fn call(&self, function: &str, args: Items<'_>) -> Result<View> {
        match function {
            "_rebuild_tensor" | "_rebuild_tensor_v2" => self.strided(args, None, args.get(6)),
            "_rebuild_tensor_v3" => self.strided(args, Some(dtype(args.get(6))?), args.get(7)),
            "_rebuild_qtensor" => or_unreadable("quantized", self.quantized(args)),
            "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor" => {
                or_unreadable("sparse", self.sparse(args))
            }
            "_rebuild_nested_tensor" => bail!(
                Unsupported,
                "PyTorch's nested tensors cannot be read; save its `.unbind()` instead"
            ),
            "_rebuild_meta_tensor_no_storage" => {
                bail!(Unsupported, "it was saved from the meta device, and so has no elements")
            }
            "_rebuild_wrapper_subclass" => bail!(
                Unsupported,
                "it is of a subclass with no elements of its own; any tensors that it wraps are \
                 listed under its name"
            ),
            _ => bail!(Unsupported, "it is rebuilt by {}, which is not known", Quoted(function)),
        }
    }

    fn strided(
        &self,
        args: Items<'_>,
        dtype: Option<DType>,
        flags: Option<Object<'_>>,
    ) -> Result<View> {
        let storage = self.whole_storage(args.get(0).ok_or_else(lacks_arguments)?)?;
        let mut view =
            self.view_of(View { dtype: dtype.unwrap_or(storage.dtype), ..storage }, args)?;

        let flags = flags.and_then(Object::mapping).into_iter().flat_map(Items::pairs);
        for (position, [flag, is_set]) in flags.enumerate() {
            match flag.text().unwrap_or_default() {
                "conj" if position < 2 => view.conjugated = is_set.is_true(),
                "neg" if position < 2 => view.negated = is_set.is_true(),
                other => bail!(Unsupported, "it has an unexpected flag, {}", Quoted(other)),
            }
        }
        Ok(view)
    }

    /// The arguments are the storage, an offset, a shape and strides.
    pub(super) fn view_of(&self, storage: View, args: Items<'_>) -> Result<View> {
        let [_, offset, shape, strides] = args.first().ok_or_else(lacks_arguments)?;
        let (shape, strides) = (axes(shape, self.limits)?, axes(strides, self.limits)?);
        let Some(offset) = offset.count() else {
            bail!(Malformed, "its offset is not a whole number");
        };
        storage.strided(offset, shape, strides)
    }

    fn whole_storage(&self, object: Object<'_>) -> Result<View> {
        self.storage(object, &mut |storage| storage.dtype())
    }

    pub(super) fn storage(&self, object: Object<'_>, dtype_of: DTypeOf<'_>) -> Result<View> {
        if let Some(data) = object.record().and_then(pickled_storage) {
            return self.unpickle_storage(data, dtype_of).map_err(|error| match error.kind() {
                ErrorKind::Io | ErrorKind::OutOfMemory => error,
                _ => error!(Unsupported, "its pickled storage cannot be read: {}", error.message()),
            });
        }
        let storage = match object.kind() {
            Kind::Persistent(id) => StorageId::parse(id)?,
            _ => None,
        };
        let Some(storage) = storage else {
            bail!(Unsupported, "its elements are not in any of the checkpoint's storages");
        };
        let (start, len) = storage.window.unwrap_or((0, storage.elements));
        let shape = vec![usize::try_from(len).map_err(|_| too_large())?];
        Ok(View {
            byte_order: self.container.byte_order,
            skip: storage.byte_len(start)?,
            ..View::new((self.container.storage)(storage.key)?, dtype_of(&storage)?, shape)
        })
    }

    fn unpickle_storage(&self, data: Object<'_>, dtype_of: DTypeOf<'_>) -> Result<View> {
        // Real pickles take a third of this. The bound keeps the cost of a tensor constant.
        const LONGEST_PICKLES: u64 = 1024;
        let inline = &self.container.inline;
        let Some(mut bytes) = inline.find(data) else { bail!(Malformed, "it is not bytes") };
        let start = &inline.read_start(&bytes, LONGEST_PICKLES)?[..];
        let mut reader = Reader::new(&start, 0..start.len() as u64, self.limits);
        let [graph, _keys] = load_legacy(&mut reader)?;
        let storage = graph.persistent_ids().next().map(StorageId::parse).transpose()?;
        let Some(storage) = storage.flatten() else { bail!(Malformed, "it holds no storage") };
        let elements = u64::from_le_bytes(reader.array()?);
        bytes.range.start += reader.position();
        let len = bytes.range.end - bytes.range.start;
        if storage.byte_len(elements)? != len {
            bail!(Malformed, "{elements} elements are given {len} bytes");
        }
        let shape = vec![usize::try_from(elements).map_err(|_| too_large())?];
        Ok(inline.view(bytes, dtype_of(&storage)?, shape))
    }
}

fn lacks_arguments() -> Error {
    error!(Malformed, "it lacks a storage, an offset, a shape or strides")
}

pub fn dtype(object: Option<Object<'_>>) -> Result<DType> {
    let Some(("torch", name)) = object.and_then(Object::global) else {
        bail!(Malformed, "it has no dtype");
    };
    Ok(match name {
        "float4_e2m1fn_x2" => DType::F4,
        "bits8" | "bits1x8" | "bits2x4" | "bits4x2" | "float8_e5m3fnu" => DType::Opaque(1),
        "bits16" => DType::Opaque(2),
        "complex32" | "bcomplex32" => DType::Opaque(4),
        _ => {
            let is_it = |dtype: &DType| dtype.numpy_name() == Some(name) && dtype.size().is_some();
            let known = DType::ALL.iter().copied().find(is_it);
            known.ok_or_else(|| error!(Unsupported, "its dtype, {}, is not known", Quoted(name)))?
        }
    })
}
