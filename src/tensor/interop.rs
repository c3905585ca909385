//! Conversions to and from other crates' types, each behind a feature named for its version.

#[cfg(feature = "ndarray-0_17")]
mod with_ndarray {
    use ndarray::{ArrayD, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Dimension};

    use crate::error::error;
    use crate::{Element, Error, Result, Tensor, View, ViewMut};

    const SHAPE_FITS: &str = "a view has as many elements as its shape";

    impl<T: Element> View<'_, T> {
        /// The same elements as an `ndarray` view. Nothing is copied.
        pub fn as_ndarray(&self) -> ArrayViewD<'_, T> {
            ArrayViewD::from_shape(self.shape(), self).expect(SHAPE_FITS)
        }

        /// Like [`as_ndarray`](Self::as_ndarray), for a fixed rank such as `Ix2`. Fails if the view
        /// has another.
        pub fn to_ndarray<D: Dimension>(&self) -> Result<ArrayView<'_, T, D>> {
            Ok(ArrayView::from_shape(dimension::<D>(self.shape())?, self).expect(SHAPE_FITS))
        }
    }

    impl<T: Element> ViewMut<'_, T> {
        /// The same elements as a mutable `ndarray` view. Nothing is copied.
        pub fn as_ndarray_mut(&mut self) -> ArrayViewMutD<'_, T> {
            ArrayViewMutD::from_shape(ndarray::IxDyn(self.shape()), self).expect(SHAPE_FITS)
        }

        /// Like [`as_ndarray_mut`](Self::as_ndarray_mut), for a fixed rank such as `Ix2`. Fails if
        /// the view has another.
        pub fn to_ndarray_mut<D: Dimension>(&mut self) -> Result<ArrayViewMut<'_, T, D>> {
            Ok(ArrayViewMut::from_shape(dimension::<D>(self.shape())?, self).expect(SHAPE_FITS))
        }
    }

    fn dimension<D: Dimension>(shape: &[usize]) -> Result<D> {
        let rank = D::NDIM.unwrap_or(shape.len());
        if rank != shape.len() {
            return Err(error!(ShapeMismatch, "wanted rank {rank} but found shape {shape:?}"));
        }
        let mut dimension = D::zeros(rank);
        shape.iter().enumerate().for_each(|(axis, &len)| dimension[axis] = len);
        Ok(dimension)
    }

    /// Takes over a row-major array's allocation, and copies any other.
    impl<T: Element> TryFrom<ArrayD<T>> for Tensor {
        type Error = Error;

        fn try_from(array: ArrayD<T>) -> Result<Self> {
            let (shape, len) = (array.shape().to_vec(), array.len());
            if !array.is_standard_layout() {
                return Self::from_vec(array.into_iter().collect(), &shape);
            }
            let (elements, first) = array.into_raw_vec_and_offset();
            let (first, allocated) = (first.unwrap_or(0), elements.len());
            Self::from_vec(elements, &[allocated])?.slice(0, first..first + len)?.reshape(&shape)
        }
    }
}

#[cfg(feature = "bytes-1")]
mod with_bytes {
    use crate::{Result, Tensor};

    impl Tensor {
        /// The bytes of [`view_bytes`](Self::view_bytes) as `Bytes`, which keep the mapping alive.
        /// For the other way, `Bytes` is an owner that [`from_owner`](Self::from_owner) accepts.
        pub fn to_bytes(&self) -> Result<bytes::Bytes> {
            self.view_bytes().map(bytes::Bytes::from_owner)
        }
    }
}
