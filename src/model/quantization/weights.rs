//! Which stored tensors make up each weight, and how.

use super::computed::{self, Blocks, Packing, WHOLE, blockwise, unpack};
use super::scheme::{Compressed, Encoding, Family, Object, PER_TENSOR, Scheme};
use crate::dtype::small_float::f4_to_f32;
use crate::dtype::{DType, DTypeKind, element_count};
use crate::error::{Quoted, Result, bail, error};
use crate::kernel::scaled::{Codebook, Operator};
use crate::store::{Derived, Store};
use crate::tensor::Tensor;

fn e2m1_codebook() -> Codebook {
    Codebook::Nibbles(std::array::from_fn(|code| f4_to_f32(code as u8)))
}

/// The elements that share a scale in the MX formats.
const MX_GROUP: usize = 32;

const BITSANDBYTES_STATE: &str = ".quant_state.bitsandbytes__";

/// The weight whose codes are entry `index` of the store. `None` if that holds no codes.
pub(super) fn weight_at(store: &Store, scheme: &Scheme, index: usize) -> Result<Option<Derived>> {
    let (entry, parts) = (store.catalog().entry(index), &mut Parts { store, used: vec![index] });
    let Some(name) = weight_name(parts, scheme.family, entry.name, entry.dtype) else {
        return Ok(None);
    };
    let codes = store.tensor_at(index)?;
    let tensor = match *scheme.encoding(module_of(&name))? {
        Encoding::Fp8(ref blocks) => parts.fp8(&name, codes, blocks)?,
        Encoding::Mxfp4 => parts.mxfp4(&name, codes)?,
        Encoding::Nvfp4(group) => parts.nvfp4(&name, codes, group)?,
        Encoding::Compressed(how) => parts.compressed(&name, codes, entry.name != name, how)?,
        Encoding::Gptq { bits, group, zeros_lack_one } => {
            parts.gptq(&name, codes, bits, group, zeros_lack_one)?
        }
        Encoding::Awq { group, has_zeros } => parts.awq(&name, codes, group, has_zeros)?,
        Encoding::BitsAndBytes(ref kind) => parts.bitsandbytes(&name, codes, kind.as_deref())?,
    };
    Ok(Some(Derived { name, tensor, inputs: std::mem::take(&mut parts.used) }))
}

/// What the unquantized model calls the weight, if the tensor `name` holds the codes of one.
fn weight_name(parts: &Parts<'_>, family: Family, name: &str, dtype: DType) -> Option<String> {
    let has = |suffix: &str| parts.store.contains(&format!("{name}{suffix}"));
    let own = |is_quantized: bool| is_quantized.then(|| name.to_owned());
    match family {
        Family::Scaled => own(is_code(dtype) && parts.scale_name(name).is_some()),
        Family::Mxfp4 => name.strip_suffix("_blocks").map(str::to_owned),
        Family::Compressed => match name.strip_suffix("_packed") {
            Some(weight) => Some(weight.to_owned()),
            None => own(has("_scale") && (is_code(dtype) || own_name(name) == "weight")),
        },
        Family::QWeight => (own_name(name) == "qweight").then(|| sibling(name, "weight")),
        Family::BitsAndBytes => own(has(".absmax")),
    }
}

/// Whether elements of this dtype are of no use as weights until they are scaled.
pub(super) fn is_code(dtype: DType) -> bool {
    is_fp8(dtype) || matches!(dtype, DType::U8 | DType::I8 | DType::F4)
}

pub(super) fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::F8E4M3 | DType::F8E5M2 | DType::F8E4M3Fnuz | DType::F8E5M2Fnuz)
}

pub(super) fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

pub(super) fn own_name(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, own)| own)
}

/// Another tensor of the same module.
fn sibling(name: &str, other: &str) -> String {
    format!("{}{other}", &name[..name.len() - own_name(name).len()])
}

/// Finds the tensors of one weight, and notes which they were.
struct Parts<'s> {
    store: &'s Store,
    used: Vec<usize>,
}

/// A tensor that goes with some codes.
struct Part {
    name: String,
    tensor: Tensor,
}

impl Part {
    /// Runs `step` on the tensor, and names this part in its errors.
    fn with<T>(&self, step: impl FnOnce(Tensor) -> Result<T>) -> Result<T> {
        step(self.tensor.clone()).map_err(|error| error.in_tensor(&self.name))
    }

    fn map(self, step: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { tensor: self.with(step)?, ..self })
    }

    fn apply(&self, operator: Operator, values: Tensor, blocks: &Blocks) -> Result<Tensor> {
        self.with(|operands| blockwise(values, operator, operands, blocks))
    }

    /// The first of the kinds of block that the config allows for which this has a scale each.
    fn blocks(&self, shape: &[usize], allowed: &[[usize; 2]]) -> Result<Blocks> {
        let (rank, found) = (shape.len(), self.tensor.shape());
        let single = allowed.contains(&PER_TENSOR).then(|| Blocks::single(rank));
        let mut all = allowed.iter().map(|&block| Blocks::new(rank, block)).chain(single);
        all.find(|blocks| blocks.fit(shape, found)).ok_or_else(|| {
            let each = match allowed[0] {
                PER_TENSOR => "no block size".to_owned(),
                [1, WHOLE] => "a scale for each row".to_owned(),
                [1, group] => format!("groups of {group}"),
                [rows, columns] => format!("blocks of {rows} x {columns}"),
            };
            let grid = Blocks::new(rank, allowed[0]).grid(shape);
            let error = error!(
                Malformed,
                "its shape is {found:?}, but the quantization config gives {each}, so a weight of \
                 shape {shape:?} needs scales of shape {grid:?}"
            );
            error.in_tensor(&self.name)
        })
    }

    fn scale(&self, values: Tensor, allowed: &[[usize; 2]]) -> Result<Tensor> {
        let blocks = self.blocks(values.shape(), allowed)?;
        self.apply(Operator::Multiply, values, &blocks)
    }

    /// Reads a short list of numbers.
    fn list<T: crate::Element>(&self, most: usize) -> Result<Vec<T>> {
        self.with(|tensor| match tensor.len() {
            len if len > most => bail!(Malformed, "it has {len} elements, but may have {most}"),
            _ => tensor.to_vec(),
        })
    }

    fn table<const N: usize>(&self) -> Result<[f32; N]> {
        self.list(N)?.try_into().map_err(|short: Vec<f32>| {
            error!(Malformed, "it has {} elements, not {N}", short.len()).in_tensor(&self.name)
        })
    }
}

impl Parts<'_> {
    fn optional(&mut self, name: String) -> Result<Option<Part>> {
        let Some(index) = self.store.catalog().find(&name) else { return Ok(None) };
        self.used.push(index);
        Ok(Some(Part { name, tensor: self.store.tensor_at(index)? }))
    }

    fn required(&mut self, name: String) -> Result<Part> {
        let missing = error!(Malformed, "it cannot be dequantized without {}", Quoted(&name));
        self.optional(name)?.ok_or(missing)
    }

    /// Scales in bytes are powers of two.
    fn scales(&mut self, name: String) -> Result<Part> {
        self.required(name)?.map(|scales| match scales.dtype() {
            DType::U8 => scales.reinterpret(DType::F8E8M0),
            dtype if dtype.kind() == DTypeKind::Float && dtype.size().is_some() => Ok(scales),
            dtype => bail!(Malformed, "scales cannot be of dtype {dtype}"),
        })
    }

    /// What DeepSeek, most others, Mistral and later DeepSeek models call the scales of `weight`.
    fn scale_name(&self, weight: &str) -> Option<String> {
        let suffixed = ["_scale_inv", "_scale"].map(|suffix| format!("{weight}{suffix}"));
        let others =
            ["qscale_weight", "scale"].into_iter().filter(|_| own_name(weight) == "weight");
        let mut names = suffixed.into_iter().chain(others.map(|other| sibling(weight, other)));
        names.find(|name| self.store.contains(name))
    }

    fn scales_beside(&mut self, weight: &str) -> Result<Part> {
        self.scales(self.scale_name(weight).expect("that is how the weight was found"))
    }

    fn fp8(&mut self, name: &str, codes: Tensor, blocks: &[[usize; 2]]) -> Result<Tensor> {
        let scales = self.scales_beside(name)?;
        match codes.dtype() {
            dtype if is_fp8(dtype) => scales.scale(matrices(codes)?, blocks),
            // DeepSeek's experts may be MXFP4, which the config's block size does not describe.
            _ if scales.tensor.len() > 1 => scales.scale(e2m1(codes)?, &[[1, MX_GROUP]]),
            dtype => bail!(Malformed, "its dtype is {dtype}, but the quantization config says fp8"),
        }
    }

    fn mxfp4(&mut self, name: &str, codes: Tensor) -> Result<Tensor> {
        let (&[ref outer @ .., rows, groups, 16], DType::U8) = (codes.shape(), codes.dtype())
        else {
            let (dtype, shape) = (codes.dtype(), codes.shape());
            bail!(Malformed, "MXFP4 blocks are u8 [..., rows, groups, 16], not {dtype} {shape:?}");
        };
        let bytes = codes.reshape(&[outer, &[rows, groups.saturating_mul(16)]].concat())?;
        let scales = self.scales(format!("{name}_scales"))?;
        let &[experts] = outer else { return scales.scale(e2m1(bytes)?, &[[1, MX_GROUP]]) };
        // gpt-oss multiplies by its experts from the right, so they are [experts, in, out].
        let columns = groups.saturating_mul(MX_GROUP);
        scales.blocks(&[experts, rows, columns], &[[1, MX_GROUP]])?;
        let scales =
            scales.map(|all| computed::transposed(&all.reshape(&[experts, rows, groups])?))?;
        let words = bytes.reinterpret(DType::U32)?.with_byte_order(crate::ByteOrder::Little);
        let (words, shape) = (computed::transposed(&words)?, [experts, columns, rows]);
        scales.scale(unpack(words, Packing::Columns(4), e2m1_codebook(), &shape)?, &[[MX_GROUP, 1]])
    }

    fn nvfp4(&mut self, name: &str, codes: Tensor, group: usize) -> Result<Tensor> {
        let (values, scales) = (e2m1(codes)?, self.scales_beside(name)?);
        let global = self.scales(format!("{name}_scale_2"))?;
        scale_twice(values, scales, [1, group], Operator::Multiply, &global)
    }

    fn compressed(
        &mut self,
        name: &str,
        codes: Tensor,
        is_packed: bool,
        Compressed { bits, is_float, is_symmetric, block, has_global_scale, is_dense }: Compressed,
    ) -> Result<Tensor> {
        let part = |suffix: &str| format!("{name}_{suffix}");
        let (scales, dtype) = (self.scales(part("scale"))?, codes.dtype());
        let (shape, zeros) = (self.optional(part("shape"))?, self.optional(part("zero_point"))?);
        let global = self.optional(part("global_scale"))?;
        let order = self.optional(part("g_idx"))?;
        let signed = Codebook::Integers(-(1 << (bits - 1)));
        let mut values = match (is_packed, is_float) {
            (true, true) if bits == 4 => e2m1(codes)?,
            (true, false) => {
                let shape = shape.map_or_else(|| self.required(part("shape")), Ok)?;
                let shape = shape.list::<u64>(64).and_then(|shape| matrix_shape(&shape))?;
                unpack(codes, Packing::Rows(bits), signed.clone(), &shape)?
            }
            (false, true) if is_fp8(dtype) && bits == 8 => matrices(codes)?,
            (false, false) if dtype == DType::I8 => matrices(codes)?,
            (false, _) if is_dense && !is_code(dtype) => return Ok(codes),
            _ => {
                let kind = if is_float { "floats" } else { "integers" };
                bail!(Malformed, "its dtype is {dtype}, but the config says {kind} of {bits} bits")
            }
        };
        if has_global_scale {
            let global = global.map_or_else(|| self.required(part("global_scale")), Ok)?;
            if !is_symmetric {
                bail!(Unsupported, "zero points beside a global scale cannot be dequantized");
            }
            return scale_twice(values, scales, block, Operator::Divide, &global);
        }

        let mut blocks = scales.blocks(values.shape(), &[block])?;
        // The library fills it with -1 until calibration has found an order.
        let is_unset = |order: &Part| {
            order
                .tensor
                .slice(0, ..1)
                .and_then(|one| one.to_vec::<i64>())
                .is_ok_and(|one| one == [-1])
        };
        blocks.of_columns = column_order(order.filter(|order| !is_unset(order)), &values)?;
        if !is_symmetric {
            let grid = blocks.grid(values.shape());
            let zeros = zeros.map_or_else(|| self.required(part("zero_point")), Ok)?;
            let zeros = zeros.map(|zeros| match zeros.dtype() {
                DType::I32 if is_packed => unpack(zeros, Packing::Columns(bits), signed, &grid),
                _ => Ok(zeros),
            })?;
            values = zeros.apply(Operator::Subtract, values, &blocks)?;
        }
        scales.apply(Operator::Multiply, values, &blocks)
    }

    fn gptq(
        &mut self,
        name: &str,
        codes: Tensor,
        bits: usize,
        group: usize,
        zeros_lack_one: bool,
    ) -> Result<Tensor> {
        let (words, order) = (transposed(codes)?, self.optional(sibling(name, "g_idx"))?);
        let room = words.shape()[1].saturating_mul(32) / bits;
        // The last word may be partly filled.
        let columns = order.as_ref().map_or(room, |order| order.tensor.len());
        if columns > room || room - columns >= 32usize.div_ceil(bits) {
            bail!(Malformed, "at {bits} bits it has {room} inputs, but its g_idx has {columns}");
        }
        let shape = [words.shape()[0], columns];
        let values = unpack(words, Packing::Rows(bits), Codebook::Integers(0), &shape)?;
        let blocks =
            Blocks { of_columns: column_order(order, &values)?, ..Blocks::new(2, [1, group]) };
        let zeros = (Packing::Columns(bits), Codebook::Integers(zeros_lack_one.into()));
        self.grouped(name, values, &blocks, Some(zeros))
    }

    fn awq(&mut self, name: &str, codes: Tensor, group: usize, has_zeros: bool) -> Result<Tensor> {
        let (words, packing) = (transposed(codes)?, Packing::InterleavedColumns);
        let has_zeros = has_zeros || self.store.contains(&sibling(name, "qzeros"));
        let shape = [words.shape()[0].saturating_mul(8), words.shape()[1]];
        let values =
            unpack(words, packing, Codebook::Integers(if has_zeros { 0 } else { -8 }), &shape)?;
        let zeros = has_zeros.then_some((packing, Codebook::Integers(0)));
        self.grouped(name, values, &Blocks::new(2, [1, group]), zeros)
    }

    /// Applies the `scales` and `qzeros` of GPTQ and AWQ, which are stored a group to a row.
    fn grouped(
        &mut self,
        name: &str,
        mut values: Tensor,
        blocks: &Blocks,
        zeros: Option<(Packing, Codebook)>,
    ) -> Result<Tensor> {
        let (scales, grid) = (self.scales(sibling(name, "scales"))?, blocks.grid(values.shape()));
        let (found, wanted) = (scales.tensor.shape(), [grid[1], grid[0]]);
        if found != wanted {
            let size = if blocks.lens[1] == WHOLE { -1 } else { blocks.lens[1] as i64 };
            let error = error!(
                Malformed,
                "its shape is {found:?}, but with the config's bits and its group_size of {size}, \
                 a weight of shape {:?} needs scales of shape {wanted:?}",
                values.shape()
            );
            return Err(error.in_tensor(&scales.name));
        }
        if let Some((packing, codebook)) = zeros {
            let zeros = self.required(sibling(name, "qzeros"))?;
            let zeros = zeros.map(|words| unpack(transposed(words)?, packing, codebook, &grid))?;
            values = zeros.apply(Operator::Subtract, values, blocks)?;
        }
        scales.map(transposed)?.apply(Operator::Multiply, values, blocks)
    }

    fn bitsandbytes(&mut self, name: &str, codes: Tensor, kind: Option<&str>) -> Result<Tensor> {
        let state = |kind: &str| format!("{name}{BITSANDBYTES_STATE}{kind}");
        let kind = kind.unwrap_or(if self.store.contains(&state("nf4")) { "nf4" } else { "fp4" });
        let state = self.required(state(kind))?;
        let text = String::from_utf8_lossy(&state.list::<u8>(1 << 16)?).into_owned();
        let fields = state.with(|_| Object::parse(&text))?;
        let blocks = |key| -> Result<_> {
            let len: std::num::NonZero<usize> = state.with(|_| fields.require(key))?;
            Ok(Blocks::new(2, [1, len.get()]))
        };
        let shape: Vec<usize> = state.with(|_| fields.require("shape"))?;
        let in_a_row = |tensor: Tensor| tensor.reshape(&[1, tensor.len()]);

        let mut scales = self.required(format!("{name}.absmax"))?.map(in_a_row)?;
        if let Some(offset) = state.with(|_| fields.get::<f32>("nested_offset"))? {
            let table = self.required(format!("{name}.nested_quant_map"))?.table()?;
            let (table, shape) = (Codebook::Bytes(Box::new(table)), [1, scales.tensor.len()]);
            let nested = self.scales(format!("{name}.nested_absmax"))?.map(in_a_row)?;
            scales = scales.map(|codes| {
                let values = unpack(codes, Packing::Rows(8), table, &shape)?;
                let values =
                    nested.apply(Operator::Multiply, values, &blocks("nested_blocksize")?)?;
                let offset = Tensor::from_vec(vec![offset], &[])?;
                blockwise(values, Operator::Add, offset, &Blocks::single(2))
            })?;
        } else if scales.tensor.dtype().kind() != DTypeKind::Float {
            bail!(Malformed, "its absmax is quantized, but its state has no nested_offset");
        }
        // For FSDP's sake, the bytes may be stored as any dtype.
        let bytes = in_a_row(codes)?.reinterpret(DType::U8)?;
        let table = Codebook::Nibbles(self.required(format!("{name}.quant_map"))?.table()?);
        let values = unpack(bytes, Packing::HighNibbleFirst, table, &[1, element_count(&shape)?])?;
        scales.apply(Operator::Multiply, values, &blocks("blocksize")?)?.reshape(&shape)
    }
}

/// Multiplies by scales that `global` has first been applied to, as the libraries do.
fn scale_twice(
    values: Tensor,
    scales: Part,
    block: [usize; 2],
    operator: Operator,
    global: &Part,
) -> Result<Tensor> {
    let blocks = scales.blocks(values.shape(), &[block])?;
    let grid = blocks.grid(values.shape());
    let whole = global.blocks(&grid, &[PER_TENSOR])?;
    let scales = scales.map(|scales| global.apply(operator, scales.reshape(&grid)?, &whole))?;
    scales.apply(Operator::Multiply, values, &blocks)
}

/// Four-bit floats, two to a byte with the first in the low half.
fn e2m1(codes: Tensor) -> Result<Tensor> {
    let bytes = match matrices(codes)? {
        codes if matches!(codes.dtype(), DType::U8 | DType::I8 | DType::F4) => {
            codes.reinterpret(DType::U8)?
        }
        other => bail!(Malformed, "its dtype is {}, but packed fp4 is u8", other.dtype()),
    };
    let (mut shape, last) = (bytes.shape().to_vec(), bytes.shape().len() - 1);
    shape[last] = shape[last].saturating_mul(2);
    unpack(bytes, Packing::Rows(4), e2m1_codebook(), &shape)
}

/// Checks a `g_idx`, but for its values, which are read with the weight.
fn column_order(order: Option<Part>, values: &Tensor) -> Result<Option<Tensor>> {
    let columns = values.shape()[values.shape().len() - 1];
    let check = |order: Tensor| match (order.dtype(), order.shape()) {
        (DType::I32 | DType::I64, &[len]) if len == columns => Ok(order),
        (dtype, shape) => bail!(Malformed, "it is {dtype} {shape:?}, but must be i32 [{columns}]"),
    };
    order.map(|order| order.with(check)).transpose()
}

fn matrices(codes: Tensor) -> Result<Tensor> {
    match codes.shape() {
        shape @ ([] | [_]) => bail!(Malformed, "a weight of shape {shape:?} is no matrix"),
        _ => Ok(codes),
    }
}

fn matrix_shape(shape: &[u64]) -> Result<Vec<usize>> {
    let lens: Result<Vec<_>, _> = shape.iter().map(|&len| usize::try_from(len)).collect();
    let lens = lens.ok().filter(|lens| lens.len() >= 2);
    lens.ok_or_else(|| error!(Malformed, "its weight_shape, {shape:?}, is not that of a matrix"))
}

fn transposed(matrix: Tensor) -> Result<Tensor> {
    match (matrix.shape(), matrix.dtype()) {
        ([_, _], dtype) if matches!(dtype.size(), Some(1 | 2 | 4 | 8)) => {
            computed::transposed(&matrix)
        }
        (shape, dtype) => {
            bail!(Malformed, "it is {dtype} {shape:?}, not a matrix of plain numbers")
        }
    }
}
