//! Bytes as pickle protocols 0 to 2 hold them: as a call that encodes text in Latin-1.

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

/// Gives `None` for a character that Latin-1 lacks.
pub fn bytes(text: &str) -> impl Iterator<Item = Option<u8>> {
    text.chars().map(|char| u8::try_from(char).ok())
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
            let (Some(text), false) = (object.text(), places.contains_key(&object.id())) else {
                continue;
            };
            let room = ALIGNMENT + text.chars().count();
            pool.try_reserve(room).map_err(|_| Error::out_of_memory((pool.len() + room) as u64))?;
            let start = pool.len().next_multiple_of(ALIGNMENT);
            pool.resize(start, 0);
            let encoded = bytes(text).try_for_each(|byte| byte.map(|byte| pool.push(byte)));
            places.insert(object.id(), encoded.map(|()| (start as u64, pool.len() - start)));
        }
        Ok(Self { bytes: Extracted::new(pool), places })
    }

    /// The offset and length of the bytes that `call` gives.
    pub fn find(&self, call: Object<'_>) -> Option<(u64, usize)> {
        *self.places.get(&text(call)?.id())?
    }
}
