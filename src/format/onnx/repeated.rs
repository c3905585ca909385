//! Elements that are the numbers of a repeated field, and so are decoded when they are read.

use std::ops::Range;

use super::protobuf::{Numbers, Reader, Scalar};
use crate::dtype::DType;
use crate::error::{Error, Result, bail};
use crate::storage::{ReadAt, addressable};

/// A read decodes at most this many numbers before the first that it wants.
const INDEX_STEP: u64 = 1024;

/// The field of a message that holds a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Repeated {
    pub(super) number: u64,
    pub(super) dtype: DType,
}

impl Repeated {
    pub(super) fn scalar(self) -> Scalar {
        match self.dtype {
            DType::F32 | DType::C64 => Scalar::Fixed32,
            DType::F64 | DType::C128 => Scalar::Fixed64,
            _ => Scalar::Varint,
        }
    }

    /// How many numbers hold so many elements. One holds half a complex element, or two of `f4`.
    pub(super) fn count(self, elements: usize) -> u64 {
        match self.dtype {
            DType::C64 | DType::C128 => 2 * elements as u64,
            DType::F4 => elements as u64 / 2,
            _ => elements as u64,
        }
    }

    /// Walks the field once, to check that it holds `elements` and to note where they are.
    pub fn index(
        self,
        file: &dyn ReadAt,
        message: &Range<u64>,
        elements: usize,
    ) -> Result<Decoder> {
        let (mut reader, mut at, wanted) =
            (Reader::new(file), Numbers::of(message), self.count(elements));
        let (mut places, mut found) = (Vec::new(), 0);
        let steps = addressable(wanted.div_ceil(INDEX_STEP))?;
        places
            .try_reserve_exact(steps)
            .map_err(|_| Error::out_of_memory(steps * size_of::<Numbers>()))?;
        loop {
            if found % INDEX_STEP == 0 && found < wanted {
                places.push(at.clone());
            }
            match reader.next(&mut at, self.number, self.scalar())? {
                Some(_) => found += 1,
                None if found == wanted => return Ok(Decoder { field: self, places }),
                None => bail!(Malformed, "it has {found} numbers, but its shape needs {wanted}"),
            }
        }
    }
}

/// Reads any range of a [`Repeated`] field's elements.
pub(crate) struct Decoder {
    field: Repeated,
    /// Where every [`INDEX_STEP`]th number is.
    places: Vec<Numbers>,
}

impl Decoder {
    /// Writes `elements`, which are whole blocks, to `out` in native order.
    pub fn read(&self, file: &dyn ReadAt, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let Self { field, places } = self;
        let (first, scalar) = (field.count(elements.start), field.scalar());
        let Some(mut at) = places.get((first / INDEX_STEP) as usize).cloned() else {
            return Ok(());
        };
        let mut reader = Reader::new(file);
        let mut next = || match reader.next(&mut at, field.number, scalar)? {
            Some(number) => Ok(number),
            None => bail!(Malformed, "its numbers changed while it was read"),
        };
        (0..first % INDEX_STEP).try_for_each(|_| next().map(drop))?;

        macro_rules! fill {
            ($bytes:expr) => {
                for out in out.as_chunks_mut().0 {
                    *out = $bytes;
                }
            };
        }
        match (field.dtype, field.dtype.block_bytes()) {
            (DType::Bool, _) => fill!([u8::from(next()? != 0)]),
            (DType::F6E2M3 | DType::F6E3M2, _) => fill!({
                let codes = [next()?, next()?, next()?, next()?];
                let packed = codes.iter().rfold(0, |packed, code| packed << 6 | code & 0x3f);
                [packed as u8, (packed >> 8) as u8, (packed >> 16) as u8]
            }),
            (_, 1) => fill!([next()? as u8]),
            (_, 2) => fill!((next()? as u16).to_ne_bytes()),
            (DType::C64, _) | (_, 4) => fill!((next()? as u32).to_ne_bytes()),
            _ => fill!(next()?.to_ne_bytes()),
        }
        Ok(())
    }
}
