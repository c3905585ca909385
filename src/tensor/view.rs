//! Typed slices of a tensor's elements: in place where the bytes allow, and copied where not.

use std::fmt;
use std::ops::{
    Deref, DerefMut, Index, IndexMut, Range, RangeFrom, RangeFull, RangeInclusive, RangeTo,
    RangeToInclusive,
};
use std::slice::{self, SliceIndex};

use bytemuck::Pod;

use super::layout::PerAxis;
use super::{Layout, Provenance, TensorMut, TensorRef};
use crate::dtype::{ByteOrder, DType, DTypeKind, Element};
use crate::error::{Error, Result, bail, error};
use crate::storage::{Memory, MemoryMut, Route, zeroed_vec};

/// Why a view holds a copy of its elements rather than the stored bytes themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CopyReason {
    /// The elements do not start at a multiple of their alignment.
    Misaligned,
    /// The elements are not in this machine's byte order.
    ByteOrder,
    /// The elements are not row-major, or have gaps between them.
    Strided,
    /// The elements are stored compressed.
    Compressed,
    /// The elements are stored as text, as older pickles hold NumPy arrays.
    Encoded,
    /// The elements are stored negated or conjugated.
    SignFlipped,
    /// The file is not mapped.
    Unmapped,
    /// The file is not open for writing.
    ReadOnly,
    /// Others may write the memory at any time.
    Shared,
    /// The elements are computed from others, as those of a sparse tensor are.
    Computed,
    /// The elements are of another dtype.
    Converted,
}

impl fmt::Display for CopyReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Misaligned => "the elements are misaligned",
            Self::ByteOrder => "the elements are in a foreign byte order",
            Self::Strided => "the elements are strided",
            Self::Compressed => "the elements are compressed",
            Self::Encoded => "the elements are stored as text",
            Self::SignFlipped => "the elements are stored negated or conjugated",
            Self::Unmapped => "the file is unmapped",
            Self::ReadOnly => "the file is read-only",
            Self::Computed => "the elements are computed",
            Self::Converted => "the elements are converted",
            Self::Shared => "the memory is shared with other writers",
        })
    }
}

/// A tensor's elements as a row-major, aligned, native-order `[T]`.
///
/// It is the stored bytes themselves unless [`copy_reason`](Self::copy_reason) says otherwise, and
/// it keeps them alive. Index it like a slice, or by coordinates: `view[[row, column]]`.
#[derive(Clone)]
pub struct View<'a, T: Element> {
    elements: Memory<'a, T>,
    shape: PerAxis<usize>,
    copy_reason: Option<CopyReason>,
}

/// A [`View`] that can be written.
///
/// One that had to copy its elements writes them back to the tensor's memory when it is dropped.
pub struct ViewMut<'a, T: Element> {
    elements: Writable<'a, T>,
    shape: PerAxis<usize>,
    copy_reason: Option<CopyReason>,
}

enum Writable<'a, T> {
    InPlace(&'a mut [T]),
    Copied(Vec<T>, Box<TensorMut<'a>>),
}

/// A tensor's bytes as a slice of a type of your own. Made by [`TensorRef::view_pod`].
#[derive(Clone)]
pub struct PodView<'a, T> {
    items: PodItems<'a, T>,
    copy_reason: Option<CopyReason>,
}

#[derive(Clone)]
enum PodItems<'a, T> {
    InPlace(Memory<'a, T>),
    Copied(Vec<T>),
}

/// # Viewing
impl<'a> TensorRef<'a> {
    /// The elements as a slice of `T`, which must be their own type.
    ///
    /// It copies, and then only these elements, if [`copy_reason`](Self::copy_reason) gives a
    /// reason. Otherwise it reads nothing, except to check that each `bool` is 0 or 1. The elements
    /// of a remote tensor are [fetched](Self::fetch) first.
    pub fn view<T: Element>(&self) -> Result<View<'a, T>> {
        self.provenance.blame(expect_dtype::<T>(self.dtype()))?;
        self.view_ordered(ByteOrder::NATIVE, self.shape())
    }

    /// Like [`view`](Self::view), but fails with [`WouldCopy`](crate::ErrorKind::WouldCopy) rather
    /// than copy.
    pub fn view_strict<T: Element>(&self) -> Result<View<'a, T>> {
        let checked =
            expect_dtype::<T>(self.dtype()).and_then(|()| refuse_copy(self.copy_reason()));
        self.provenance.blame(checked).and_then(|()| self.view())
    }

    /// Like [`view`](Self::view) if `T` is the elements' own type. Otherwise it copies and converts
    /// them, as [`to_vec`](Self::to_vec) does.
    pub fn view_as<T: Element>(&self) -> Result<View<'a, T>> {
        if self.dtype() == T::DTYPE {
            return self.view();
        }
        Ok(View { copy_reason: Some(CopyReason::Converted), ..self.to_dtype(T::DTYPE)?.view()? })
    }

    /// The row-major, native-order bytes of the elements, whatever their dtype, as a slice of any
    /// plain type, such as a struct for a quantized block. Its size must divide their length.
    ///
    /// It copies if the bytes are not aligned for `T`, or are otherwise no such slice.
    ///
    /// ```
    /// let points = tensorfile::Tensor::from_vec(vec![1f32, 2.0, 3.0, 4.0], &[2, 2])?;
    /// assert_eq!(points.view_pod::<[f32; 2]>()?[1], [3.0, 4.0]);
    /// # Ok::<(), tensorfile::Error>(())
    /// ```
    pub fn view_pod<T: Pod>(&self) -> Result<PodView<'a, T>> {
        let (len, size) = (self.byte_len(), size_of::<T>());
        if len.checked_rem(size) != Some(0) {
            let error =
                error!(ShapeMismatch, "its {len} bytes do not divide into items of {size} bytes");
            return self.provenance.blame(Err(error));
        }
        let (in_place, copy_reason) = self.find_slice(ByteOrder::NATIVE, align_of::<T>())?;
        if let Some(fetched) = self.fetched_if(copy_reason)? {
            return fetched.view_pod();
        }
        let items = match in_place {
            Some((memory, range)) => {
                PodItems::InPlace(memory.cast(range).expect("alignment and length were checked"))
            }
            None => {
                let mut items = self.provenance.blame(zeroed_vec::<T>(len / size))?;
                self.read_bytes_into(self.dtype(), bytemuck::cast_slice_mut(&mut items))?;
                PodItems::Copied(items)
            }
        };
        Ok(PodView { items, copy_reason })
    }

    /// The row-major, little-endian bytes of the elements, whatever their dtype. They need no
    /// alignment, but are otherwise copied when a [`view`](Self::view) would be.
    pub fn view_bytes(&self) -> Result<View<'a, u8>> {
        self.view_ordered(ByteOrder::Little, &[self.byte_len()])
    }

    /// Why a [`view`](Self::view) of this tensor would copy, if it would. Reads nothing.
    pub fn copy_reason(&self) -> Option<CopyReason> {
        // A remote file's bytes will be at their offset in a mapping, which starts at a page.
        let to_be = || std::ptr::without_provenance(self.layout.offset() as usize);
        let address = || self.as_ptr().or_else(|| self.buffer.is_mapped().then(to_be));
        let obstacle =
            || obstacle(&self.layout, address(), ByteOrder::NATIVE, alignment(self.dtype()));
        self.provenance.detached.filter(|_| !self.is_empty()).or_else(obstacle)
    }

    /// The tensor over a remote file's mapping, if only its not being there stands in a view's way.
    fn fetched_if(&self, copy_reason: Option<CopyReason>) -> Result<Option<Self>> {
        if copy_reason == Some(CopyReason::Unmapped) { self.in_local_file(1) } else { Ok(None) }
    }

    fn view_ordered<T: Element>(
        &self,
        byte_order: ByteOrder,
        shape: &[usize],
    ) -> Result<View<'a, T>> {
        let (in_place, copy_reason) = self.find_slice(byte_order, align_of::<T>())?;
        let elements = match in_place {
            Some((memory, range)) => typed(memory, range),
            None => {
                if let Some(fetched) = self.fetched_if(copy_reason)? {
                    return fetched.view_ordered(byte_order, shape);
                }
                let mut copy = self.provenance.blame(MemoryMut::zeroed(self.byte_len()))?;
                self.read_ordered(self.dtype(), byte_order, copy.bytes_mut())?;
                typed(&copy.freeze(), 0..self.byte_len())
            }
        };
        Ok(View { elements: self.provenance.blame(elements)?, shape: shape.into(), copy_reason })
    }

    /// Where the elements are, if they are a slice of this byte order and alignment, and why a view
    /// of them is a copy.
    #[inline]
    fn find_slice(
        &self,
        byte_order: ByteOrder,
        align: usize,
    ) -> Result<(Option<InPlace<'_, 'a>>, Option<CopyReason>)> {
        let (len, offset) = (self.byte_len(), self.layout.offset() as usize);
        let memory = match self.provenance.blame(self.buffer.route())? {
            Route::Borrow(memory) => Some(memory),
            Route::Read(_) => None,
        };
        let address = memory.map(|memory| memory.address().wrapping_add(offset));
        let obstacle = obstacle(&self.layout, address, byte_order, align);
        let memory = memory.filter(|_| obstacle.is_none() && len > 0);
        let copy_reason = self.provenance.detached.filter(|_| !self.is_empty()).or(obstacle);
        Ok((memory.map(|memory| (memory, offset..offset + len)), copy_reason))
    }
}

type InPlace<'m, 'a> = (&'m Memory<'a>, Range<usize>);

impl<'a> TensorMut<'a> {
    /// The elements as a mutable slice of `T`, which must be their own type.
    ///
    /// Where it has to copy, the copy is written back when the view is dropped.
    pub fn view_mut<T: Element>(self) -> Result<ViewMut<'a, T>> {
        let tensor = self.as_tensor();
        self.provenance.blame(expect_dtype::<T>(self.dtype()))?;
        let (shape, copy_reason) = (PerAxis::from_slice(self.shape()), tensor.copy_reason());
        if T::DTYPE == DType::Bool {
            tensor.view::<T>()?;
        }
        let elements =
            match obstacle(&self.layout, tensor.as_ptr(), ByteOrder::NATIVE, align_of::<T>()) {
                Some(_) => Writable::Copied(tensor.to_vec()?, Box::new(self)),
                None if self.is_empty() => Writable::InPlace(&mut []),
                None => Writable::InPlace(bytemuck::checked::cast_slice_mut(self.into_span())),
            };
        Ok(ViewMut { elements, shape, copy_reason })
    }

    /// Like [`view_mut`](Self::view_mut), but fails with
    /// [`WouldCopy`](crate::ErrorKind::WouldCopy) rather than copy.
    pub fn view_mut_strict<T: Element>(self) -> Result<ViewMut<'a, T>> {
        self.as_tensor().view_strict::<T>()?;
        self.view_mut()
    }
}

/// What stops the bytes at `address` from being a slice, if anything.
fn obstacle(
    layout: &Layout,
    address: Option<*const u8>,
    order: ByteOrder,
    align: usize,
) -> Option<CopyReason> {
    if layout.len() == 0 {
        None
    } else if layout.byte_order() != order && layout.dtype().has_byte_order() {
        Some(CopyReason::ByteOrder)
    } else if !layout.grid().is_contiguous() {
        Some(CopyReason::Strided)
    } else {
        address.map_or(Some(CopyReason::Unmapped), |address| {
            (!address.addr().is_multiple_of(align)).then_some(CopyReason::Misaligned)
        })
    }
}

/// The alignment of the Rust type that stands for `dtype`, or one if there is none.
fn alignment(dtype: DType) -> usize {
    match dtype {
        DType::U16 | DType::I16 | DType::F16 | DType::BF16 => align_of::<u16>(),
        DType::U32 | DType::I32 | DType::F32 | DType::C64 => align_of::<u32>(),
        DType::U64 | DType::I64 | DType::F64 | DType::C128 => align_of::<u64>(),
        _ => 1,
    }
}

fn typed<'a, T: Element>(memory: &Memory<'a>, range: Range<usize>) -> Result<Memory<'a, T>> {
    // Alignment and length have been seen to, which leaves only a bad `bool`.
    memory.cast(range.clone()).map_err(|_| invalid_bool(&memory[range]))
}

#[cold]
fn invalid_bool(bytes: &[u8]) -> Error {
    let (index, byte) = bytes.iter().enumerate().find(|&(_, &byte)| byte > 1).unwrap_or((0, &0));
    error!(
        InvalidValue,
        "element {index} is the byte {byte}, but a bool is 0 or 1; `to_vec` reads it as true"
    )
}

fn expect_dtype<T: Element>(found: DType) -> Result<()> {
    if found == T::DTYPE { Ok(()) } else { Err(wrong_dtype(T::DTYPE, found)) }
}

#[cold]
fn wrong_dtype(wanted: DType, found: DType) -> Error {
    let has_no_type = found.size().is_none() || found.kind() == DTypeKind::Opaque;
    let advice = match has_no_type && wanted == DType::U8 {
        true => "`view_bytes` gives the bytes of any dtype, and `view_pod` gives them as blocks",
        false => {
            "a view never converts, but `read_into`, `to_vec` and `to_dtype` do, as does `view_as`"
        }
    };
    error!(DTypeMismatch, "wanted {wanted} but found {found}; {advice}")
}

fn refuse_copy(reason: Option<CopyReason>) -> Result<()> {
    reason.map_or(Ok(()), |reason| bail!(WouldCopy, "a view would have to copy, because {reason}"))
}

/// Where the element at `coordinates` comes in row-major order.
#[inline]
fn position(shape: &[usize], coordinates: &[usize]) -> Option<usize> {
    let step =
        |position: usize, (&len, &at): (&usize, &usize)| (at < len).then(|| position * len + at);
    shape.iter().zip(coordinates).try_fold(0, step).filter(|_| shape.len() == coordinates.len())
}

#[inline]
#[track_caller]
fn expect_position(shape: &[usize], coordinates: &[usize]) -> usize {
    match position(shape, coordinates) {
        Some(position) => position,
        None => panic!("coordinates {coordinates:?} are outside shape {shape:?}"),
    }
}

/// How many rows there are and how long each is. A scalar is one row.
fn rows_of(shape: &[usize]) -> (usize, usize) {
    shape.split_first().map_or((1, 1), |(&rows, row)| (rows, row.iter().product()))
}

macro_rules! view_methods {
    ($view:ident) => {
        impl<T: Element> $view<'_, T> {
            /// The length of each axis.
            pub fn shape(&self) -> &[usize] {
                &self.shape
            }

            /// Why this is a copy, or `None` if it is the stored bytes themselves.
            pub fn copy_reason(&self) -> Option<CopyReason> {
                self.copy_reason
            }

            /// The element at `coordinates`, if there is one.
            pub fn at(&self, coordinates: &[usize]) -> Option<&T> {
                position(&self.shape, coordinates).map(|position| &self[position])
            }

            /// The elements at each position of the first axis.
            pub fn rows(&self) -> impl ExactSizeIterator<Item = &[T]> + DoubleEndedIterator {
                let (rows, len) = rows_of(&self.shape);
                (0..rows).map(move |row| &self[row * len..][..len])
            }
        }

        impl<T: Element, const RANK: usize> Index<[usize; RANK]> for $view<'_, T> {
            type Output = T;

            #[inline]
            fn index(&self, coordinates: [usize; RANK]) -> &T {
                &self[expect_position(&self.shape, &coordinates)]
            }
        }

        impl<T: Element> AsRef<[T]> for $view<'_, T> {
            fn as_ref(&self) -> &[T] {
                self
            }
        }

        impl<'v, T: Element> IntoIterator for &'v $view<'_, T> {
            type Item = &'v T;
            type IntoIter = slice::Iter<'v, T>;

            fn into_iter(self) -> Self::IntoIter {
                self.iter()
            }
        }

        impl<T: Element> fmt::Display for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let layout = Layout::contiguous(T::DTYPE, &self.shape).map_err(|_| fmt::Error)?;
                let bytes =
                    crate::storage::Buffer::Memory(Memory::borrowed(bytemuck::cast_slice(self)));
                fmt::Display::fmt(&TensorRef::new(bytes, layout, Provenance::default()), f)
            }
        }

        impl<T: Element> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

view_methods!(View);
view_methods!(ViewMut);

// Indexing by coordinates hides the slice's own indexing, so that has to be passed on by name.
macro_rules! slice_indexing {
    ($($index:ty),+) => {$(
        slice_indexing!(@shared View, $index);
        slice_indexing!(@shared ViewMut, $index);

        impl<T: Element> IndexMut<$index> for ViewMut<'_, T> {
            #[inline]
            fn index_mut(&mut self, index: $index) -> &mut Self::Output {
                &mut (**self)[index]
            }
        }
    )+};
    (@shared $view:ident, $index:ty) => {
        impl<T: Element> Index<$index> for $view<'_, T> {
            type Output = <$index as SliceIndex<[T]>>::Output;

            #[inline]
            fn index(&self, index: $index) -> &Self::Output {
                &(**self)[index]
            }
        }
    };
}

slice_indexing!(
    usize,
    Range<usize>,
    RangeFrom<usize>,
    RangeFull,
    RangeInclusive<usize>,
    RangeTo<usize>,
    RangeToInclusive<usize>
);

impl<T: Element> Deref for View<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.elements
    }
}

impl<T: Element> ViewMut<'_, T> {
    /// The element at `coordinates`, if there is one.
    pub fn at_mut(&mut self, coordinates: &[usize]) -> Option<&mut T> {
        position(&self.shape, coordinates).map(|position| &mut self[position])
    }

    /// The elements at each position of the first axis.
    pub fn rows_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [T]> {
        let (rows, len) = rows_of(&self.shape);
        let mut rest = &mut **self;
        (0..rows).map(move |_| rest.split_off_mut(..len).expect("the shape counts the elements"))
    }
}

impl<T: Element> Deref for ViewMut<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.elements {
            Writable::InPlace(elements) => elements,
            Writable::Copied(elements, _) => elements,
        }
    }
}

impl<T: Element> DerefMut for ViewMut<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.elements {
            Writable::InPlace(elements) => elements,
            Writable::Copied(elements, _) => elements,
        }
    }
}

impl<T: Element, const RANK: usize> IndexMut<[usize; RANK]> for ViewMut<'_, T> {
    #[inline]
    fn index_mut(&mut self, coordinates: [usize; RANK]) -> &mut T {
        let position = expect_position(&self.shape, &coordinates);
        &mut self[position]
    }
}

impl<T: Element> AsMut<[T]> for ViewMut<'_, T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'v, T: Element> IntoIterator for &'v mut ViewMut<'_, T> {
    type Item = &'v mut T;
    type IntoIter = slice::IterMut<'v, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<T: Element> Drop for ViewMut<'_, T> {
    fn drop(&mut self) {
        if let Writable::Copied(elements, tensor) = &mut self.elements {
            tensor.write_back(elements);
        }
    }
}

impl<T> PodView<'_, T> {
    /// Why this is a copy, or `None` if it is the stored bytes themselves.
    pub fn copy_reason(&self) -> Option<CopyReason> {
        self.copy_reason
    }
}

impl<T> Deref for PodView<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.items {
            PodItems::InPlace(items) => items,
            PodItems::Copied(items) => items,
        }
    }
}

impl<T> AsRef<[T]> for PodView<'_, T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<'v, T> IntoIterator for &'v PodView<'_, T> {
    type Item = &'v T;
    type IntoIter = slice::Iter<'v, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T> fmt::Debug for PodView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PodView")
            .field("len", &self.len())
            .field("copy_reason", &self.copy_reason)
            .finish_non_exhaustive()
    }
}
