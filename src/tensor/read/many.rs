//! Copying many tensors into new memory, as a whole-model load does.

use crate::dtype::{ByteOrder, DType};
use crate::error::Result;
use crate::kernel::{Grid, pool};
use crate::storage::remote::Groups;
use crate::storage::{Buffer, MemoryMut, read_ahead};
use crate::tensor::ahead::{as_bytes, file_order};
use crate::tensor::window::Window;
use crate::tensor::{Layout, Provenance, RawTensor, Tensor, TensorRef};

/// A thread takes neighbours up to about this size, so that threads seldom share a huge page.
const RUN_BYTES: usize = 8 << 20;

/// The most that is copied between two chances to cancel.
const PIECE_BYTES: usize = 128 << 20;

/// How much is copied between two moves of a window: enough for many threads.
const BATCH_BYTES: usize = 64 << 20;

/// A tensor, and the dtype that its copy gets.
type Source<'t> = (TensorRef<'t>, DType);

/// Is told of the bytes read, and stops the work if it fails.
type Advance<'a> = &'a (dyn Fn(u64) -> Result<()> + Sync);

impl RawTensor {
    /// Copies each tensor, as the dtype beside it, into writable row-major memory of its own.
    ///
    /// This is how [`Store::load`](crate::Store::load) copies. It blocks on the disk, and uses
    /// several threads however small each tensor is.
    pub fn copies_of(sources: &[(TensorRef<'_>, DType)]) -> Result<Vec<Self>> {
        fetch_and_copy_all(sources, &|_| Ok(()), |mut memory, layout, origin| {
            Self::new(memory.share(), layout, origin)
        })
    }
}

impl Tensor {
    /// Like [`to_dtype`](Self::to_dtype) for each tensor.
    pub(crate) fn copies_of(sources: &[Source<'_>], advance: Advance<'_>) -> Result<Vec<Self>> {
        fetch_and_copy_all(sources, advance, Self::frozen)
    }

    /// Like [`copies_of`](Self::copies_of), but it evicts the pages that it has read as it goes.
    pub(crate) fn uncached_copies_of(
        sources: &[Source<'static>],
        advance: Advance<'_>,
    ) -> Result<Vec<Self>> {
        let mut copies = Copies::allocate(sources)?;
        let (job_bytes, order) = (copies.byte_len(), file_order(sources.iter().map(|it| &it.0)));
        let mut wholes: Vec<_> = copies.wholes().map(Some).collect();
        let pieces = order.into_iter().filter_map(|at| wholes[at].take()).flat_map(Piece::cut);
        let batches: Vec<_> = in_runs(pieces, BATCH_BYTES).collect();

        let numbered = batches.iter().enumerate().flat_map(|(number, batch)| {
            batch.iter().map(move |it| Ok((number, as_bytes(&it.source.0.buffer, &it.grid)?)))
        });
        let mut window = Window::new(numbered.collect::<Result<Vec<_>>>()?.into_iter(), u64::MAX);
        for (number, batch) in batches.into_iter().enumerate() {
            window.move_to(number);
            copy_pieces(batch.into_iter(), job_bytes, advance)?;
        }
        Ok(copies.finish(Self::frozen))
    }

    /// Whether some of these are not cached, and caching them all beside their copies would nearly
    /// fill the memory. The system would soon drop those pages, or other programs' in their place.
    pub(crate) fn are_too_large_to_cache(sources: &[Source<'_>]) -> bool {
        let nearly_fill_memory = |stored: fn(&TensorRef<'_>) -> u64| {
            let both = sources.iter().map(|(tensor, dtype)| {
                stored(tensor).saturating_add(dtype.byte_len(tensor.len()).unwrap_or(0))
            });
            read_ahead::nearly_fills_memory(both.fold(0, u64::saturating_add))
        };
        // A computed tensor is larger than what is stored of it, but asking that may open files.
        nearly_fill_memory(|tensor| tensor.byte_len() as u64)
            && !sources.iter().any(|(tensor, _)| tensor.buffer.may_be_remote())
            && sources.iter().any(|(it, _)| read_ahead::seems_cold(&it.buffer, &it.layout.grid()))
            && nearly_fill_memory(bytes_in_files)
    }

    fn frozen(memory: MemoryMut, layout: Layout, origin: Provenance) -> Self {
        Self::new(Buffer::Memory(memory.freeze()), layout, origin)
    }
}

fn bytes_in_files(tensor: &TensorRef<'_>) -> u64 {
    let mut bytes = 0;
    let _left_for_the_real_read =
        tensor.buffer.for_each_pages(tensor.layout.span(), &mut |pages| {
            bytes = pages.len().saturating_add(bytes);
            Ok(())
        });
    bytes
}

/// Copies one group of tensors while the remote bytes of the next are on their way.
fn fetch_and_copy_all<T>(
    sources: &[Source<'_>],
    advance: Advance<'_>,
    finish: impl Fn(MemoryMut, Layout, Provenance) -> T,
) -> Result<Vec<T>> {
    let mut all = Vec::new();
    Groups::new(sources.len(), |at, wanted| sources[at].0.want(wanted)).try_for_each(|group| {
        let mut copies = Copies::allocate(&sources[group])?;
        let job_bytes = copies.byte_len();
        copy_pieces(copies.wholes().flat_map(Piece::cut), job_bytes, advance)?;
        let mut more = copies.finish(&finish);
        if all.is_empty() {
            all = more
        } else {
            all.append(&mut more)
        }
        Ok(())
    })?;
    Ok(all)
}

/// The memory for a copy of each source.
struct Copies<'s, 't> {
    sources: &'s [Source<'t>],
    layouts: Vec<Layout>,
    memories: Vec<MemoryMut>,
}

impl<'s, 't> Copies<'s, 't> {
    fn allocate(sources: &'s [Source<'t>]) -> Result<Self> {
        let layout_of = |(tensor, dtype): &Source<'_>| {
            tensor.conversion(*dtype, ByteOrder::NATIVE)?;
            tensor.provenance.blame(Layout::contiguous(*dtype, tensor.shape()))
        };
        let layouts = sources.iter().map(layout_of).collect::<Result<Vec<_>>>()?;
        let lens: Vec<usize> = layouts.iter().map(Layout::byte_len).collect();
        Ok(Self { sources, layouts, memories: MemoryMut::for_filling(&lens)? })
    }

    fn byte_len(&self) -> usize {
        self.layouts.iter().map(Layout::byte_len).sum()
    }

    /// Each source as one piece.
    fn wholes(&mut self) -> impl Iterator<Item = Piece<'_, 't>> {
        let outs = self.memories.iter_mut().map(MemoryMut::bytes_mut);
        let pairs = self.sources.iter().zip(outs);
        pairs.map(|(source, out)| Piece { source, grid: source.0.layout.grid(), out })
    }

    /// Every piece must have been copied.
    fn finish<T>(self, finish: impl Fn(MemoryMut, Layout, Provenance) -> T) -> Vec<T> {
        let copies = self.memories.into_iter().zip(self.layouts).zip(self.sources);
        copies
            .map(|((memory, layout), (tensor, _))| {
                finish(memory, layout, tensor.provenance.of_copy())
            })
            .collect()
    }
}

/// Some consecutive blocks of a source, and where they go.
struct Piece<'a, 't> {
    source: &'a Source<'t>,
    grid: Grid,
    out: &'a mut [u8],
}

impl Piece<'_, '_> {
    fn cut(self) -> impl Iterator<Item = Self> {
        let Self { source, grid: whole, mut out } = self;
        let (mut done, out_block_bytes) = (0, out.len() / whole.blocks().max(1));
        std::iter::from_fn(move || {
            let most = PIECE_BYTES / whole.block_bytes.max(1);
            let grid = (done < whole.blocks()).then(|| whole.piece(done, most))?;
            done += grid.blocks();
            let out = out.split_off_mut(..grid.blocks() * out_block_bytes);
            Some(Self { source, grid, out: out.expect("the pieces make the whole") })
        })
    }
}

/// Puts neighbours together until they have `bytes` of output.
fn in_runs<'a, 't: 'a>(
    mut pieces: impl Iterator<Item = Piece<'a, 't>>,
    bytes: usize,
) -> impl Iterator<Item = Vec<Piece<'a, 't>>> {
    std::iter::from_fn(move || {
        let (mut run, mut taken) = (Vec::new(), 0);
        while taken < bytes
            && let Some(piece) = pieces.next()
        {
            taken += piece.out.len();
            run.push(piece);
        }
        (!run.is_empty()).then_some(run)
    })
}

fn copy_pieces<'a, 't: 'a>(
    pieces: impl Iterator<Item = Piece<'a, 't>> + Send,
    job_bytes: usize,
    advance: Advance<'_>,
) -> Result<()> {
    pool::try_for_each(job_bytes as u64, in_runs(pieces, RUN_BYTES), |run| {
        run.into_iter().try_for_each(|Piece { source: (tensor, dtype), grid, out }| {
            let conversion = tensor.conversion(*dtype, ByteOrder::NATIVE)?.in_job_of(job_bytes);
            read_ahead::read_in_with_neighbours(&tensor.buffer, &grid);
            tensor.read_grid(&grid, conversion, out)?;
            advance((grid.blocks() * grid.block_bytes) as u64)
        })
    })
}

#[cfg(all(test, target_os = "linux", target_pointer_width = "64"))]
mod tests {
    use super::*;
    use crate::error::{ErrorKind, bail};
    use crate::storage::test_folder::folder_on_disk;
    use crate::{Headerless, OpenOptions, Store, ops};

    const MIB: usize = 1 << 20;

    #[test]
    fn an_uncached_copy_has_the_values_and_leaves_the_cache_as_it_was() -> Result<()> {
        let Some(folder) = folder_on_disk() else { return Ok(()) };
        let (path, len) = (folder.path().join("a.npy"), PIECE_BYTES + 40 * MIB);
        let bytes = Vec::from_iter(0..251u8).repeat(len.div_ceil(251));
        let in_memory = Tensor::from_vec(bytes, &[len.next_multiple_of(251)])?;
        crate::save(&path, [("data", &in_memory)])?;
        // They are not in the file's order, and the last takes two pieces.
        let sources = |whole: &Tensor| -> Result<_> {
            let matrix = whole.slice(0, len - MIB..len)?.reshape(&[1024, 1024])?;
            Ok([
                (matrix.transpose(0, 1)?, DType::U8),
                (whole.slice(0, 5..5)?, DType::U8),
                (whole.slice(0, 7..MIB)?, DType::F32),
                (whole.slice(0, MIB..len - MIB)?, DType::U8),
            ])
        };
        let wanted = sources(&in_memory)?.map(|(it, dtype)| it.to_dtype(dtype).unwrap());

        #[allow(unsafe_code)]
        // SAFETY: nothing writes the file any more.
        let mapped = unsafe { Store::open(&path) }?;
        for store in [mapped, Store::open_unmapped(&path)?] {
            let stored = store.tensor("data")?;
            let cached = || stored.residency().unwrap().resident_bytes as usize;
            ops::evict(&store)?;
            let spared = stored.slice(0, 50 * MIB..51 * MIB)?;
            spared.to_vec::<u8>()?;
            let before = cached();
            assert!(before < 40 * MIB, "{before} bytes were not evicted");

            let copies = Tensor::uncached_copies_of(&sources(&stored)?, &|_| Ok(()))?;
            for (copy, wanted) in copies.iter().zip(&wanted) {
                assert_eq!((copy.dtype(), copy.shape()), (wanted.dtype(), wanted.shape()));
                assert!(copy.view_bytes()?[..] == wanted.view_bytes()?[..]);
            }
            let cancelled =
                Tensor::uncached_copies_of(&sources(&stored)?, &|_| bail!(Cancelled, "enough"));
            assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
            assert!(cached() < before + 40 * MIB, "{} bytes are cached", cached());
            assert_eq!(spared.residency()?.resident_bytes, MIB as u64);
        }
        Ok(())
    }

    #[test]
    fn only_a_cold_file_that_nearly_fills_the_memory_is_too_large_to_cache() -> Result<()> {
        let Some(folder) = folder_on_disk() else { return Ok(()) };
        let (path, half) = (folder.path().join("sparse"), read_ahead::budget() as usize);
        std::fs::File::create(&path).unwrap().set_len(half as u64).unwrap();
        let options = OpenOptions::new().headerless(Headerless::new(DType::U8));
        let whole = options.open_unmapped(&path)?.tensor("data")?;
        let is_too_large =
            |tensor: Tensor, dtype| Tensor::are_too_large_to_cache(&[(tensor, dtype)]);
        assert!(is_too_large(whole.clone(), DType::U8));
        assert!(!is_too_large(whole.slice(0, ..half / 2)?, DType::U8));
        assert!(is_too_large(whole.slice(0, ..half / 2)?, DType::F32));

        let small = (whole.slice(0, half - MIB..)?, DType::U8);
        assert!(Tensor::are_too_large_to_cache(&vec![small; half / MIB]));

        let cached = whole.slice(0, ..8 * MIB)?;
        cached.to_vec::<u8>()?;
        assert!(!Tensor::are_too_large_to_cache(&vec![(cached, DType::U8); half / (8 * MIB)]));
        Ok(())
    }
}
