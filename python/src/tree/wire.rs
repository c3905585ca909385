//! Trees as messages, in the format of the `portal` package.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyMemoryView, PySlice};
use tensorfile::tree::{Piece, Tree, UnpackOptions};
use tensorfile::{ByteOrder, Tensor};

use super::{Reader, to_python};
use crate::buffer::{Bytes, LentBytes};
use crate::error::{OrRaise, raise};
use crate::tensor::{Hold, PyTensor, copy_of, to_numpy};

/// Lays a tree out as buffers that make one message when they are joined, or written in order.
///
/// Contiguous arrays and bytes are not copied, so leave them alone until the message is sent.
#[pyfunction]
pub(super) fn pack<'py>(tree: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
    let (py, mut reader) = (tree.py(), Reader { hold: Hold::Lasting, ..Reader::default() });
    let tree = reader.read(tree)?;
    // The pieces come in the order of the leaves, which is how their owners are found.
    let mut tensors = tree.leaves().filter_map(Tree::as_tensor);
    let mut lenders = reader.lenders.into_iter().peekable();
    let buffers = PyList::empty(py);
    for piece in tree.pack_pieces().or_raise()? {
        buffers.append(match piece {
            Piece::Tensor(piece) => {
                let tensor = tensors.find(|&tensor| std::ptr::eq(tensor, piece));
                elements(py, tensor.expect("each piece of a tensor is a later leaf"))?
            }
            Piece::Bytes(bytes) => match lenders.next_if(|(at, _)| *at == bytes.as_ptr()) {
                Some((_, lender)) => as_bytes(lender)?,
                None => PyBytes::new(py, &bytes).into_any(),
            },
        })?;
    }
    Ok(buffers)
}

fn elements<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let tensor = match tensor.is_contiguous() && tensor.as_ptr().is_some() {
        true => tensor.clone(),
        // Calling the elements native keeps them from being swapped.
        false => copy_of(py, &tensor.with_byte_order(ByteOrder::NATIVE), tensor.dtype())?,
    };
    let bytes = Bound::new(py, Bytes::spanning(tensor, false))?;
    PyMemoryView::from(&bytes).map(Bound::into_any)
}

/// The same memory as an object whose `len` counts bytes.
fn as_bytes(lender: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    match lender.is_instance_of::<PyBytes>() {
        true => Ok(lender),
        false => PyMemoryView::from(&lender)?.call_method1("cast", ("B",)),
    }
}

/// Reads a whole message that `pack` or portal made. Arrays lie over `buffer`, and are writable if
/// it is. A list of buffers is joined first, which copies them.
///
/// As in portal, tuples come back as lists, and numbers as arrays with no axes unless
/// `plain_scalars`. `attach_shared` lets the message name any shared memory that this user may
/// open, so set it only for a sender that you trust.
#[pyfunction]
#[pyo3(signature = (buffer, *, framework = "numpy", plain_scalars = false, attach_shared = false))]
pub(super) fn unpack<'py>(
    buffer: &Bound<'py, PyAny>,
    framework: &str,
    plain_scalars: bool,
    attach_shared: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let py = buffer.py();
    if buffer.is_instance_of::<PyList>() {
        let joined = PyByteArray::new(py, &[]).call_method1("join", (buffer,))?;
        return unpack(&joined, framework, plain_scalars, attach_shared);
    }
    if !["numpy", "torch", "jax", "tensorfile"].contains(&framework) {
        raise!(
            PyValueError,
            "framework must be 'numpy', 'torch', 'jax' or 'tensorfile', not {framework:?}"
        );
    }
    let mut options = UnpackOptions::new().plain_scalars(plain_scalars);
    if attach_shared {
        // SAFETY: as for `multiprocessing.shared_memory`, not shrinking it is left to the user.
        options = unsafe { options.attach_shared() };
    }
    let message = LentBytes::of(buffer)?;
    let (start, writable) = (message.as_ref().as_ptr().addr(), message.is_writable());
    let tree = options.unpack_owner(message).or_raise()?;
    to_python(py, &tree, &mut |leaf| match leaf {
        Tree::Tensor(tensor) => {
            let tensor = Tensor::clone(tensor);
            match framework {
                "numpy" if tensor.dtype().size().is_some() => to_numpy(py, tensor, writable),
                "torch" | "jax" => {
                    PyTensor::lent(tensor, writable).into_bound_py_any(py)?.call_method0(framework)
                }
                _ => PyTensor::lent(tensor, writable).into_bound_py_any(py),
            }
            .map(Some)
        }
        // Like portal, which slices its input: bytes give bytes, and other buffers are not copied.
        Tree::Bytes(bytes) if !buffer.is_instance_of::<PyBytes>() && !bytes.is_empty() => {
            let at = (bytes.as_ptr().addr() - start) as isize;
            let part = PySlice::new(py, at, at + bytes.len() as isize, 1);
            as_bytes(buffer.clone())?.get_item(part).map(Some)
        }
        _ => Ok(None),
    })
}
