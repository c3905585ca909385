//! The Rust types that elements can be viewed as.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
use half::{bf16, f16};

use super::{DType, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0};

/// A Rust type that holds one element of a [`DType`]. This trait is sealed.
pub trait Element: Copy + fmt::Debug + PartialEq + Send + Sync + sealed::Sealed + 'static {
    /// The dtype that this type stands for.
    const DTYPE: DType;
}

mod sealed {
    use super::{CheckedBitPattern, NoUninit, Zeroable};

    pub trait Sealed: CheckedBitPattern + NoUninit + Zeroable {
        /// The elements as writable bytes, unless some byte values are not valid for the type.
        fn plain_bytes_mut(elements: &mut [Self]) -> Option<&mut [u8]>;
    }
}

macro_rules! plain_elements {
    ($($type:ty => $dtype:ident),+ $(,)?) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $type {
            fn plain_bytes_mut(elements: &mut [Self]) -> Option<&mut [u8]> {
                Some(bytemuck::cast_slice_mut(elements))
            }
        }
    )+};
}

plain_elements! {
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    C64 => C64, C128 => C128,
    F8E4M3 => F8E4M3, F8E4M3Fnuz => F8E4M3Fnuz,
    F8E5M2 => F8E5M2, F8E5M2Fnuz => F8E5M2Fnuz, F8E8M0 => F8E8M0,
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Sealed for bool {
    fn plain_bytes_mut(_: &mut [Self]) -> Option<&mut [u8]> {
        None
    }
}

macro_rules! complex {
    ($name:ident, $part:ty) => {
        #[doc = concat!("A complex number made of two `", stringify!($part), "`.")]
        ///
        /// It is laid out as `num_complex::Complex` is, so `bytemuck` casts between the two.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name {
            /// The real part.
            pub re: $part,
            /// The imaginary part.
            pub im: $part,
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:?}{:+?}i", self.re, self.im)
            }
        }
    };
}

complex!(C64, f32);
complex!(C128, f64);
