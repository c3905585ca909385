//! Floating-point types of eight bits and fewer.

use bytemuck::{Pod, Zeroable};

macro_rules! small_floats {
    ($($name:ident),+) => {$(
        #[doc = concat!("One element of [`DType::", stringify!($name), "`](crate::DType).")]
        #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);
    )+};
}

small_floats!(F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0);
