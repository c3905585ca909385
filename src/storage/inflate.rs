//! Decompression, which is the only thing that the `deflate` feature changes.

use std::io::Read;

use crate::error::Result;

/// Inflates a raw deflate stream, as zip members hold. The caller bounds how much it reads.
#[cfg(feature = "deflate")]
pub(crate) fn inflate<'a>(compressed: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(Box::new(flate2::read::DeflateDecoder::new(compressed)))
}

/// Inflates a gzip file of one or more members. The caller bounds how much it reads.
#[cfg(feature = "deflate")]
pub(crate) fn gunzip<'a>(compressed: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(Box::new(flate2::read::MultiGzDecoder::new(compressed)))
}

#[cfg(not(feature = "deflate"))]
pub(crate) fn inflate<'a>(_: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    crate::error::bail!(Unsupported, "the data is compressed, and the `deflate` feature is off")
}

#[cfg(not(feature = "deflate"))]
pub(crate) use inflate as gunzip;
