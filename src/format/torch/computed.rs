//! Quantized and sparse tensors, which are listed as the dense tensors that they stand for.

use std::sync::Arc;

use super::pickle::{Items, Kind, Object};
use super::rebuild::Rebuilder;
use super::storage::{StorageId, View, axes};
use crate::dtype::{DType, DTypeKind, element_count};
use crate::error::{Error, ErrorKind, Quoted, Result, bail, error};
use crate::format::{Computed, Formula, Operand};
use crate::limits::within;

impl Rebuilder<'_> {
    /// The arguments are those of a strided tensor, and then the scheme with its parameters.
    pub(super) fn quantized(&self, args: Items<'_>) -> Result<View> {
        let Some([storage, _, _, _, scheme]) = args.first() else { return Err(incomplete()) };
        let mut bits = 0;
        let storage = self.storage(storage, &mut |storage: &StorageId<'_>| {
            let dtype;
            (dtype, bits) = match storage.class {
                "QInt8Storage" => (DType::I8, 8),
                "QUInt8Storage" => (DType::U8, 8),
                "QInt32Storage" => (DType::I32, 32),
                "QUInt4x2Storage" => (DType::U8, 4),
                "QUInt2x4Storage" => (DType::U8, 2),
                other => bail!(Unsupported, "its storage is of the class {}", Quoted(other)),
            };
            Ok(dtype)
        })?;
        let mut codes = self.view_of(storage, args)?;
        let shape = codes.shape.clone();
        if bits < 8 {
            if !codes.is_row_major() || args.get(1).and_then(Object::count) != Some(0) {
                bail!(Unsupported, "its {bits}-bit codes are strided");
            }
            let len = shape.iter().fold(1, |len: usize, &axis| len.saturating_mul(axis));
            codes = codes.strided(0, vec![len.div_ceil(8 / bits)], vec![1])?;
        }

        let scheme = scheme.sequence().ok_or_else(incomplete)?;
        let [name, scale, zero] = scheme.first().ok_or_else(incomplete)?;
        let mut operands = vec![codes.operand()?];
        let formula = match (name.global().unwrap_or_default().1, scale.kind(), zero.kind()) {
            ("per_tensor_affine", Kind::Float(scale), Kind::Int(zero)) => {
                Formula::PerTensor { bits, scale_bits: (scale as f32).to_bits(), zero }
            }
            ("per_channel_affine" | "per_channel_affine_float_qparams", ..) => {
                let axis = scheme.get(3).and_then(Object::count).ok_or_else(incomplete)?;
                let axis = usize::try_from(axis).unwrap_or(usize::MAX);
                for parameters in [scale, zero] {
                    let parameters = self.operand(parameters)?;
                    if shape.get(axis..=axis) != Some(&parameters.shape[..]) {
                        bail!(Malformed, "it lacks a scale and a zero point for each channel");
                    }
                    operands.push(stored_in_full(parameters)?);
                }
                Formula::PerChannel { bits, axis }
            }
            (name, ..) => bail!(Unsupported, "its scheme, {}, is not known", Quoted(name)),
        };
        Ok(dense(codes, DType::F32, shape, Computed { formula, operands }))
    }

    /// The arguments are a layout, and then the indices, the values and the shape.
    pub(super) fn sparse(&self, args: Items<'_>) -> Result<View> {
        let [layout, parts] = args.first().ok_or_else(incomplete)?;
        let layout = layout.record().and_then(|call| call.args.get(0)?.text());
        let (layout, parts) = layout.zip(parts.sequence()).ok_or_else(incomplete)?;
        let lists = match layout {
            "torch.sparse_coo" => 1,
            "torch.sparse_csr" | "torch.sparse_csc" | "torch.sparse_bsr" | "torch.sparse_bsc" => 2,
            other => bail!(Unsupported, "its layout, {}, is not known", Quoted(other)),
        };
        let part = |position| parts.get(position).ok_or_else(incomplete);
        let (values, shape) = (self.operand(part(lists)?)?, axes(part(lists + 1)?, self.limits)?);
        if !Formula::can_sum(values.dtype) {
            bail!(Unsupported, "its values are {}; save its `.to_dense()` instead", values.dtype);
        }
        let has_blocks = layout.starts_with("torch.sparse_b");
        let mut operands =
            vec![if has_blocks { stored_in_full(values.clone())? } else { values.operand()? }];
        for position in 0..lists {
            operands.push(stored_in_full(self.operand(part(position)?)?)?);
        }
        let formula = match &operands[1..] {
            [indices] => check_coordinates(&indices.shape, &values.shape, &shape),
            [starts, indices] => {
                let shapes = [&starts.shape[..], &indices.shape, &values.shape, &shape];
                check_compressed(shapes, has_blocks, layout.ends_with('c'))
            }
            _ => None,
        };
        let are_integers = operands[1..].iter().all(|it| it.dtype.kind() == DTypeKind::Signed);
        let Some(formula) = formula.filter(|_| are_integers) else {
            bail!(Malformed, "its indices and values do not fit its shape, {shape:?}");
        };
        // Nothing that is stored bounds the size of a sparse tensor.
        let (limits, dtype) = (self.limits, values.dtype);
        within!(limits.broadcast_elements, element_count(&shape)?, "elements")?;
        Ok(dense(values, dtype, shape, Computed { formula, operands }))
    }

    /// Only a strided tensor will do, so that operands cannot nest.
    fn operand(&self, object: Object<'_>) -> Result<View> {
        let call = object.record().ok_or_else(incomplete)?;
        match call.callee.global() {
            Some(("torch._utils", name)) if name.starts_with("_rebuild_tensor") => {
                self.call(name, call.args)
            }
            _ => Err(incomplete()),
        }
    }
}

/// Whatever is wrong with a tensor of this `kind` spoils no other.
pub fn or_unreadable<T>(kind: &str, result: Result<T>) -> Result<T> {
    result.map_err(|error| match error.kind() {
        ErrorKind::Io | ErrorKind::OutOfMemory => error,
        _ => error!(Unsupported, "this {kind} tensor cannot be read: {}", error.message()),
    })
}

/// The entry takes the place and the checksum of its `first` operand.
fn dense(first: View, dtype: DType, shape: Vec<usize>, computed: Computed) -> View {
    View { computed: Some(Arc::new(computed)), ..View::new(first.location, dtype, shape) }
}

/// An operand that is read whole must not repeat its elements, or a small file could ask for much.
fn stored_in_full(view: View) -> Result<Operand> {
    let mut axes: Vec<_> = view.strides.iter().zip(&view.shape).filter(|it| *it.1 > 1).collect();
    axes.sort_unstable();
    let follow = |reach: usize, (&stride, &len): (&usize, &usize)| {
        (stride >= reach).then(|| stride.saturating_mul(len - 1).saturating_add(reach))
    };
    if !view.shape.contains(&0) && axes.into_iter().try_fold(1, follow).is_none() {
        bail!(Unsupported, "one of its parts repeats its elements");
    }
    view.operand()
}

/// The indices are `[sparse axes, entries]`, and the values `[entries, dense axes...]`.
fn check_coordinates(indices: &[usize], values: &[usize], shape: &[usize]) -> Option<Formula> {
    let (&[axes, entries], [count, dense @ ..]) = (indices, values) else { return None };
    // With no sparse axes, nothing that is stored would bound the number of entries.
    let fits = entries == *count && shape.get(axes..) == Some(dense) && (axes > 0 || entries <= 1);
    fits.then_some(Formula::Coordinates)
}

/// After any batch axes, the starts are `[lines + 1]`, the indices `[entries]`, the values
/// `[entries, block rows and columns if any, dense axes...]` and the shape `[rows, columns, dense
/// axes...]`.
fn check_compressed(shapes: [&[usize]; 4], has_blocks: bool, by_column: bool) -> Option<Formula> {
    let (_, batch) = shapes[0].split_last()?;
    let [&[starts], &[entries], [count, value @ ..], [rows, columns, dense @ ..]] =
        shapes.map(|shape| shape.strip_prefix(batch).unwrap_or_default())
    else {
        return None;
    };
    let (&block, value) = if has_blocks { value.split_first_chunk()? } else { (&[1, 1], value) };
    let lines = [rows.checked_div(block[0])?, columns.checked_div(block[1])?];
    let fits = (entries, value) == (*count, dense)
        && [lines[0] * block[0], lines[1] * block[1]] == [*rows, *columns]
        && starts.checked_sub(1) == Some(lines[usize::from(by_column)]);
    fits.then_some(Formula::Compressed { block, by_column })
}

fn incomplete() -> Error {
    error!(Malformed, "its parts are not those that PyTorch saves")
}
