//! Which instructions a loop may use.

/// Proof of what the processor can do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cpu {
    #[cfg(target_arch = "x86_64")]
    avx2: bool,
}

impl Cpu {
    /// Only what the compilation target promises.
    #[cfg(test)]
    pub const PORTABLE: Self = Self {
        #[cfg(target_arch = "x86_64")]
        avx2: false,
    };

    #[inline]
    pub fn detect() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            avx2: is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
        }
    }

    /// Whether AVX2 and F16C are both there.
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub fn has_avx2(self) -> bool {
        self.avx2
    }
}

/// Only AMD has SSE4a. That answer is cached, where `cpuid` would stop a virtual machine each time.
#[inline]
pub(super) fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Turns all of its input into all of its output. Neither need be aligned.
pub(super) type Loop = fn(&[u8], &mut [u8]) -> Result<(), Misfit>;

/// A value that the target type does not have.
#[derive(Clone, Copy, Debug)]
pub(super) enum Misfit {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

/// The best [`Loop`] for a [`Cpu`]: the given body, compiled once as it is and once for AVX2, or
/// with a second body that is written for AVX2.
macro_rules! best_loop {
    ($cpu:expr, |$src:ident, $out:ident| $portable:expr) => {
        $crate::kernel::cpu::best_loop!($cpu, |$src, $out| $portable, avx2: $portable)
    };
    ($cpu:expr, |$src:ident, $out:ident| $portable:expr, avx2: $avx2:expr) => {{
        use $crate::kernel::cpu::{Cpu, Loop, Misfit};

        fn portable($src: &[u8], $out: &mut [u8]) -> std::result::Result<(), Misfit> {
            $portable
        }
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,f16c")]
        fn avx2($src: &[u8], $out: &mut [u8]) -> std::result::Result<(), Misfit> {
            $avx2
        }
        let cpu: Cpu = $cpu;
        match cpu {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a `Cpu` has AVX2 only if it and F16C were detected.
            _ if cpu.has_avx2() => (|src, out| unsafe { avx2(src, out) }) as Loop,
            _ => portable as Loop,
        }
    }};
}

pub(super) use best_loop;
