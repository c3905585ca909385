//! The questions and changes of layout that every kind of tensor offers.

use std::ops::RangeBounds;

use super::{RawTensor, Subscript, TensorMut, TensorRef, subscript};
use crate::dtype::{ByteOrder, DType};
use crate::error::{Result, error};

/// A shared tensor is changed by reference and a mutable one by value, so `$by` is `&` or nothing.
macro_rules! geometry {
    ($type:ty $(, $by:tt)?) => {
        /// # Layout
        ///
        /// None of these reads or copies an element.
        impl $type {
            /// The type of the elements.
            pub fn dtype(&self) -> DType {
                self.layout().dtype()
            }

            /// The length of each axis, outermost first. A scalar has none.
            pub fn shape(&self) -> &[usize] {
                self.layout().shape()
            }

            /// The distance between neighbours along each axis, in bytes. For packed and quantized
            /// dtypes, whose elements have no address, it is in elements.
            pub fn strides(&self) -> &[isize] {
                self.layout().strides()
            }

            /// The order of the bytes in each stored element.
            pub fn byte_order(&self) -> ByteOrder {
                self.layout().byte_order()
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.layout().len()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The bytes that the elements take when laid end to end.
            pub fn byte_len(&self) -> usize {
                self.layout().byte_len()
            }

            /// Whether the elements are row-major, with no gaps.
            pub fn is_contiguous(&self) -> bool {
                self.layout().grid().is_contiguous()
            }

            /// The same tensor if it has this shape, and otherwise an error that names it.
            pub fn expect_shape($($by)? self, shape: &[usize]) -> Result<Self> {
                self.relayout(|layout| match layout.shape() {
                    found if found == shape => Ok(layout.clone()),
                    found => Err(error!(ShapeMismatch, "wanted shape {shape:?} but found {found:?}")),
                })
            }

            /// Keeps a range of one axis.
            pub fn slice($($by)? self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
                self.slice_step(axis, range, 1)
            }

            /// Keeps every `step`th position in a range of one axis. A negative step starts from
            /// the range's last position and walks back.
            pub fn slice_step(
                $($by)? self,
                axis: usize,
                range: impl RangeBounds<usize>,
                step: isize,
            ) -> Result<Self> {
                let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
                self.relayout(|layout| layout.slice(axis, bounds, step))
            }

            /// Keeps one position of an axis, and removes the axis.
            pub fn select($($by)? self, axis: usize, index: usize) -> Result<Self> {
                self.relayout(|layout| layout.select(axis, index))
            }

            /// Indexes several axes at once, as NumPy does.
            pub fn subscript($($by)? self, subscripts: &[Subscript]) -> Result<Self> {
                self.relayout(|layout| subscript::apply(layout, subscripts))
            }

            /// Keeps the share of one axis that falls to `rank` of `ranks`. Where the length does
            /// not divide evenly, the first ranks get one position (or one block) more.
            pub fn split($($by)? self, axis: usize, rank: usize, ranks: usize) -> Result<Self> {
                self.relayout(|layout| layout.split(axis, rank, ranks))
            }

            /// Swaps two axes.
            pub fn transpose($($by)? self, a: usize, b: usize) -> Result<Self> {
                self.relayout(|layout| layout.transpose(a, b))
            }

            /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this tensor.
            pub fn permute($($by)? self, axes: &[usize]) -> Result<Self> {
                self.relayout(|layout| layout.permute(axes))
            }

            /// Gives the same elements, in row-major order, another shape. Fails with
            /// [`WouldCopy`](crate::ErrorKind::WouldCopy) where strides cannot express it.
            pub fn reshape($($by)? self, shape: &[usize]) -> Result<Self> {
                self.relayout(|layout| layout.reshape(shape))
            }

            /// Takes the same bytes as elements of another dtype. If the sizes differ, the last
            /// axis must be contiguous, and grows or shrinks to suit.
            pub fn reinterpret($($by)? self, dtype: DType) -> Result<Self> {
                self.relayout(|layout| layout.reinterpret(dtype))
            }

            /// Takes the same bytes to be in `byte_order`, which changes the values they stand for.
            pub fn with_byte_order($($by)? self, byte_order: ByteOrder) -> Self {
                let changed = self.relayout(|layout| Ok(layout.clone().with_byte_order(byte_order)));
                changed.expect("the change cannot fail")
            }
        }
    };
}

geometry!(TensorRef<'_>, &);
geometry!(RawTensor, &);
geometry!(TensorMut<'_>);
