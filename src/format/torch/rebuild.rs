//! Tensors, from the records of the calls with which PyTorch would rebuild them.

use super::numpy;
use super::pickle::{Items, Kind, Object, Record};
use super::storage::{self, Container, StorageId, View, axes, too_large};
use crate::dtype::DType;
use crate::error::{Quoted, Result, bail, error};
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
    match object.kind() {
        Kind::Persistent(id) if storage::tag(id) == Some("module") => None,
        Kind::Persistent(_) => Some(rebuilder.whole_storage(object)),
        Kind::Record(record) => {
            rebuilder.record(record).or_else(|| numpy::array(record, container, limits))
        }
        _ => None,
    }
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

struct Rebuilder<'a> {
    container: &'a Container<'a>,
    limits: &'a Limits,
}

impl Rebuilder<'_> {
    fn record(&self, record: Record<'_>) -> Option<Result<View>> {
        match (record.callee.global()?, wrapping(record)) {
            (_, Some(Wrapping { inner: Some(_), .. })) => None,
            (_, Some(_)) => Some(self.subclass(record.args)),
            (("torch._utils", function), _) if function.starts_with("_rebuild_") => {
                Some(self.call(function, record.args))
            }
            (("torch.storage", "_load_from_bytes"), _) => Some(Err(error!(
                Unsupported,
                "it was pickled with `pickle`, not with `torch.save`, into a checkpoint of its own"
            ))),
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

    fn call(&self, function: &str, args: Items<'_>) -> Result<View> {
        let (what, remedy) = match function {
            "_rebuild_tensor" | "_rebuild_tensor_v2" => {
                return self.strided(args, None, args.get(6));
            }
            "_rebuild_tensor_v3" => {
                return self.strided(args, Some(dtype(args.get(6))?), args.get(7));
            }
            "_rebuild_qtensor" => ("quantized", "`.dequantize()` or `.int_repr()`"),
            "_rebuild_sparse_tensor" | "_rebuild_sparse_csr_tensor" => ("sparse", "`.to_dense()`"),
            "_rebuild_nested_tensor" => ("nested", "`.unbind()`"),
            "_rebuild_meta_tensor_no_storage" => {
                bail!(Unsupported, "it was saved from the meta device, and so has no elements")
            }
            "_rebuild_wrapper_subclass" => bail!(
                Unsupported,
                "it is of a subclass with no elements of its own; any tensors that it wraps are \
                 listed under its name"
            ),
            _ => bail!(Unsupported, "it is rebuilt by {}, which is not known", Quoted(function)),
        };
        bail!(Unsupported, "PyTorch's {what} tensors cannot be read; save its {remedy} instead")
    }

    fn strided(
        &self,
        args: Items<'_>,
        dtype: Option<DType>,
        flags: Option<Object<'_>>,
    ) -> Result<View> {
        let Some([storage, offset, shape, strides]) = args.first() else {
            bail!(Malformed, "it lacks a storage, an offset, a shape or strides");
        };
        let mut view = self.whole_storage(storage)?;
        view.dtype = dtype.unwrap_or(view.dtype);
        (view.shape, view.strides) = (axes(shape, self.limits)?, axes(strides, self.limits)?);
        if view.shape.len() != view.strides.len() {
            bail!(Malformed, "the shape {:?} has the strides {:?}", view.shape, view.strides);
        }
        let Some(offset) = offset.count() else {
            bail!(Malformed, "its offset is not a whole number");
        };
        let skip = offset.checked_mul(view.dtype.block_bytes() as u64);
        view.skip = skip.and_then(|skip| skip.checked_add(view.skip)).ok_or_else(too_large)?;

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

    fn whole_storage(&self, object: Object<'_>) -> Result<View> {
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
            ..View::new((self.container.storage)(storage.key)?, storage.dtype()?, shape)
        })
    }
}

fn dtype(object: Option<Object<'_>>) -> Result<DType> {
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
