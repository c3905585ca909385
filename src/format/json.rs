//! What the readers of JSON share.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::error::Result;
use crate::limits::{AllocBudget, expect_room};

/// Fails unless there is memory to decode a document and to hold all its values.
pub(crate) fn expect_room_to_parse(document: &[u8]) -> Result<()> {
    let cost = |byte: &u8| match byte {
        b'{' => 640,
        b'[' | b',' | b':' => 128,
        _ => 4,
    };
    expect_room(document.iter().map(cost).sum())
}

/// Reads JSON text as editors save it: UTF-8 with or without a mark, or UTF-16 with one.
pub(crate) fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// A JSON object's members, in the order written and with repeats kept, if memory sufficed.
pub(crate) struct Pairs<K, V>(pub Result<Vec<(K, V)>>);

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for Pairs<K, V> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Collect<K, V>(PhantomData<(K, V)>);
        impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Visitor<'de> for Collect<K, V> {
            type Value = Pairs<K, V>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
                let (mut pairs, mut budget) = (Vec::new(), AllocBudget::default());
                while let Some(pair) = members.next_entry()? {
                    if let Err(error) = budget.claim(AllocBudget::ITEM) {
                        while let Some((IgnoredAny, IgnoredAny)) = members.next_entry()? {}
                        return Ok(Pairs(Err(error)));
                    }
                    pairs.push(pair);
                }
                Ok(Pairs(Ok(pairs)))
            }
        }
        input.deserialize_map(Collect(PhantomData))
    }
}
