//! Bytes as pickle protocols 0 to 2 hold them: as a call that encodes text in Latin-1.

use std::borrow::Cow;

use encoding_rs::mem::{convert_utf8_to_latin1_lossy, encode_latin1_lossy, is_str_latin1};
use hashbrown::HashMap;

use super::pickle::{Id, Object};
use crate::error::{Error, Result};
use crate::format::Extracted;

/// Enough for any element.
const ALIGNMENT: usize = 16;

/// The text that `object` encodes, if it is such a call.
pub fn text(object: Object<'_>) -> Option<Object<'_>> {
    let call = object.record().filter(|it| it.callee.global() == Some(("_codecs", "encode")))?;
    let [text, encoding] = call.args.first()?;
    matches!(encoding.text()?, "latin1" | "latin-1").then_some(text)
}

/// Empty bytes are pickled as a call of their class.
pub fn is_empty(object: Object<'_>) -> bool {
    object.record().is_some_and(|call| {
        matches!(call.callee.global(), Some(("__builtin__" | "builtins", "bytes")))
            && call.args.is_empty()
    })
}

/// Gives `None` if the text has a character that Latin-1 lacks.
pub fn bytes(text: &str) -> Option<Cow<'_, [u8]>> {
    is_str_latin1(text).then(|| encode_latin1_lossy(text))
}

/// The bytes of many such calls in one buffer. A text is there once, however often it is used.
pub struct Pool {
    pub bytes: Extracted,
    /// The offset and length of each text's bytes, unless it is not Latin-1.
    places: HashMap<Id, Option<(u64, usize)>>,
}

impl Pool {
    pub fn of<'g>(calls: impl Iterator<Item = Object<'g>>) -> Result<Self> {
        let (mut pool, mut places) = (Vec::new(), HashMap::new());
        for object in calls.filter_map(text) {
            let text = object.text().filter(|_| !places.contains_key(&object.id()));
            let Some(text) = text else { continue };
            let start = pool.len().next_multiple_of(ALIGNMENT);
            let end = start + text.len();
            pool.try_reserve(end - pool.len()).map_err(|_| Error::out_of_memory(end as u64))?;
            pool.resize(end, 0);
            let encode = || convert_utf8_to_latin1_lossy(text.as_bytes(), &mut pool[start..]);
            let len = is_str_latin1(text).then(encode);
            pool.truncate(start + len.unwrap_or(0));
            places.insert(object.id(), len.map(|len| (start as u64, len)));
        }
        Ok(Self { bytes: Extracted::new(pool), places })
    }

    /// The offset and length of the bytes that `call` gives.
    pub fn find(&self, call: Object<'_>) -> Option<(u64, usize)> {
        *self.places.get(&text(call)?.id())?
    }
}
