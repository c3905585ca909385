//! Working with the processor's caches: fetching ahead, and writing around them.

use std::marker::PhantomData;

use super::conversion::Conversion;
use super::cpu::Cpu;

pub(crate) const LINE_BYTES: usize = 64;

/// Asks for `bytes` to be brought into the cache. This never faults, so it reads nothing from disk.
/// On x86-64 they go to the second level, which can wait for more lines at once than the first.
#[inline(always)]
pub(super) fn prefetch(bytes: &[u8]) {
    let skew = if bytes.is_empty() { 0 } else { bytes.as_ptr().addr() % LINE_BYTES };
    let first_line = bytes.as_ptr().wrapping_sub(skew);
    for line in 0..(skew + bytes.len()).div_ceil(LINE_BYTES) {
        prefetch_line(first_line.wrapping_add(line * LINE_BYTES));
    }
}

/// Like [`prefetch`] for as many bytes as `bytes` has, `distance` further on.
#[inline(always)]
pub(super) fn prefetch_beyond(bytes: &[u8], distance: usize) {
    let lines = (distance..distance + bytes.len()).step_by(LINE_BYTES);
    lines.for_each(|at| prefetch_line(bytes.as_ptr().wrapping_add(at)));
}

/// Like [`prefetch`] for the one line that holds this address.
#[inline(always)]
pub(crate) fn prefetch_line(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch accepts any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast());
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: a prefetch accepts any address and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

/// How output reaches memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    Cached,
    /// Around the caches, which saves reading each line before it is overwritten.
    Streaming,
}

impl Stores {
    /// Streaming pays when the output is too large to stay cached, and is already in memory. A fresh
    /// page is in the cache just after the system has cleared it, and streaming would evict it.
    #[inline]
    pub fn best_for(out: &[u8], conversion: &Conversion) -> Self {
        const LEAST_BYTES: usize = 8 << 20;
        const WORTH_ASKING_ABOUT: usize = 256 << 10;
        let is_large =
            out.len() >= WORTH_ASKING_ABOUT && conversion.job_bytes().max(out.len()) >= LEAST_BYTES;
        let is_in_memory = |quarter| is_resident(&out[out.len() / 4 * quarter]);
        if is_large && (1..4).all(is_in_memory) { Self::Streaming } else { Self::Cached }
    }
}

#[cfg(all(target_arch = "x86_64", target_os = "linux", not(miri)))]
fn is_resident(byte: &u8) -> bool {
    let page = std::ptr::from_ref(byte).map_addr(|at| at & !(rustix::param::page_size() - 1));
    let mut state = 0;
    // SAFETY: the call reads no memory, and writes one byte for the one page that it is asked about.
    let status = unsafe { libc::mincore(page.cast_mut().cast(), 1, &mut state) };
    status == 0 && state & 1 == 1
}

/// Elsewhere we cannot tell, or have no streaming stores.
#[cfg(not(all(target_arch = "x86_64", target_os = "linux", not(miri))))]
fn is_resident(_: &u8) -> bool {
    false
}

/// Writes around the caches, and makes those writes visible when dropped. It is not `Send`, since a
/// fence orders only its own thread's writes.
pub(super) struct Streamer<'out> {
    #[cfg_attr(any(miri, not(target_arch = "x86_64")), expect(dead_code))]
    cpu: Cpu,
    written: PhantomData<*mut &'out mut [u8]>,
}

impl<'out> Streamer<'out> {
    /// What lies before the first such boundary of an output, or after the last, is cached.
    pub const ALIGNMENT: usize = 16;

    pub fn new() -> Self {
        Self { cpu: Cpu::detect(), written: PhantomData }
    }

    /// Keeps `out` borrowed, since nothing may touch it before the fence.
    #[inline]
    pub fn copy(&mut self, src: &[u8], out: &'out mut [u8]) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if self.cpu.has_avx2() {
            // SAFETY: the instructions are there, and `out` is ours until `drop` has run the fence.
            return unsafe { super::x86::stream(src, out) };
        }
        out.copy_from_slice(src);
    }

    /// Like [`copy`](Self::copy), and small enough to inline.
    #[inline(always)]
    pub fn copy_line(&mut self, src: &[u8; LINE_BYTES], out: &'out mut [u8; LINE_BYTES]) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        if let Ok(quarters) = bytemuck::try_cast_slice_mut(out) {
            for (&from, to) in src.as_chunks::<16>().0.iter().zip(quarters) {
                let to: &mut std::arch::x86_64::__m128i = to;
                // SAFETY: `to` is aligned and ours until `drop` has run the fence.
                unsafe { std::arch::x86_64::_mm_stream_si128(to, bytemuck::cast(from)) };
            }
            return;
        }
        *out = *src;
    }
}

impl Drop for Streamer<'_> {
    fn drop(&mut self) {
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: every x86-64 processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_the_bytes_asked_for() {
        let src: Vec<u8> = (1..=100).collect();
        for (start, len) in (0..17).flat_map(|start| (0..100).map(move |len| (start, len))) {
            let mut out = [0; 120];
            Streamer::new().copy(&src[..len], &mut out[start..start + len]);
            assert_eq!(
                out[..],
                [&[0; 17][..start], &src[..len], &[0; 120][start + len..]].concat()
            );
        }
    }

    #[test]
    #[cfg(all(target_arch = "x86_64", target_os = "linux", not(miri)))]
    fn only_large_outputs_that_are_in_memory_stream() {
        let mut out = memmap2::MmapMut::map_anon(32 << 20).unwrap();
        let copy = Conversion::identity(1);
        assert_eq!(Stores::best_for(&out, &copy), Stores::Cached);
        out.fill(1);
        assert_eq!(Stores::best_for(&out, &copy), Stores::Streaming);
        assert_eq!(Stores::best_for(&out[..1 << 20], &copy), Stores::Cached);
        assert_eq!(Stores::best_for(&out[..1 << 20], &copy.in_job_of(1 << 30)), Stores::Streaming);
    }
}
