//! A quick way through a header that is spelled as the usual writers spell it.
//!
//! It takes only JSON with no spaces, no escapes in names and each entry's keys in the usual order.
//! For anything else it gives `None`, and serde reads the header and says what is wrong with it.

use serde::Deserialize;

/// What is left of a header.
pub(super) struct Compact<'h>(pub &'h str);

impl<'h> Compact<'h> {
    /// Passes over `literal` if it comes next.
    #[inline(always)]
    pub fn skip(&mut self, literal: &str) -> Option<()> {
        self.0 = self.0.strip_prefix(literal)?;
        Some(())
    }

    /// A member's name, and the colon after it.
    #[inline(always)]
    pub fn key(&mut self) -> Option<&'h str> {
        self.skip("\"")?;
        let key = self.plain_text()?;
        self.skip("\":")?;
        Some(key)
    }

    /// A tensor's dtype and offsets. Its shape, of at most `most_axes`, is left in `shape`.
    #[inline(always)]
    pub fn entry(&mut self, shape: &mut Vec<usize>, most_axes: u64) -> Option<(&'h str, [u64; 2])> {
        self.skip(r#"{"dtype":""#)?;
        let dtype = self.plain_text()?;
        self.skip(r#"","shape":["#)?;
        shape.clear();
        while self.skip("]").is_none() {
            if !shape.is_empty() {
                self.skip(",").filter(|()| (shape.len() as u64) < most_axes)?;
            }
            shape.push(self.number()?.try_into().ok()?);
        }
        self.skip(r#","data_offsets":["#)?;
        let begin = self.number()?;
        self.skip(",")?;
        let end = self.number()?;
        self.skip("]}")?;
        Some((dtype, [begin, end]))
    }

    /// An object, however it is spelled inside.
    pub fn value<T: Deserialize<'h>>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next()?.ok()?;
        self.0 = self.0.get(values.byte_offset()..)?;
        Some(value)
    }

    /// The text up to a quote, a backslash or a control character, sought eight bytes at a time.
    #[inline(always)]
    fn plain_text(&mut self) -> Option<&'h str> {
        let each = |byte: u8| u64::from_le_bytes([byte; 8]);
        // Sets the top bit of the first byte that is below `limit`, and of none before it.
        let below = |word: u64, limit| word.wrapping_sub(each(limit)) & !word & each(0x80);
        let mut words = self.0.as_bytes().as_chunks().0.iter().enumerate();
        let len = words.find_map(|(number, &word)| {
            let word = u64::from_le_bytes(word);
            let stops =
                below(word ^ each(b'"'), 1) | below(word ^ each(b'\\'), 1) | below(word, 32);
            (stops != 0).then(|| 8 * number + stops.trailing_zeros() as usize / 8)
        })?;
        let text;
        (text, self.0) = self.0.split_at_checked(len)?;
        Some(text)
    }

    #[inline(always)]
    fn number(&mut self) -> Option<u64> {
        /// So many digits cannot overflow. What follows them is then not what the caller expects.
        const MOST_DIGITS: usize = 19;
        let digits = self.0.bytes().take(MOST_DIGITS).take_while(u8::is_ascii_digit);
        let (len, number) =
            digits.fold((0, 0), |(len, sum), digit| (len + 1, 10 * sum + u64::from(digit - b'0')));
        let is_json = len == 1 || (len > 1 && !self.0.starts_with('0'));
        self.0 = self.0.get(len..)?;
        is_json.then_some(number)
    }
}
