//! The values of flags.

use std::time::Duration;

use tensorfile::{ByteOrder, Limits};

/// Reads a number of bytes such as `4096`, `5GB`, `1.5g` or `500MiB`. Units with an `i` are powers
/// of 1024. The error is a message for the user.
pub fn size(text: &str) -> Result<u64, String> {
    let parsed = || {
        let lower = text.to_ascii_lowercase();
        let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = &lower[number.len()..];
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let (prefix, base) = match unit.strip_suffix('i') {
            Some("") => return None,
            Some(prefix) => (prefix, 1024u128),
            None => (unit, 1000),
        };
        let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix)?;
        let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        u64::try_from(digits.checked_mul(base.pow(power as u32))? / divisor).ok()
    };
    parsed().ok_or_else(|| "a size is like 4096, 5GB or 500MiB".to_owned())
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("a time is a number of seconds, such as 30 or 0.5")
}

#[derive(Clone)]
pub struct Shape(pub Vec<usize>);

/// Reads `2,3`, `2x3` or `[2, 3]`. Nothing at all is the shape of a scalar.
pub fn shape(text: &str) -> Result<Shape, String> {
    let lengths = text.trim_matches(['[', ']', '(', ')', ' ']).split_terminator([',', 'x']);
    let lengths: Result<_, _> = lengths.map(|len| len.trim().parse()).collect();
    lengths.map(Shape).map_err(|_| "a shape is like 1000,128".to_owned())
}

pub fn byte_order(text: &str) -> Result<ByteOrder, String> {
    match text {
        "little" => Ok(ByteOrder::Little),
        "big" => Ok(ByteOrder::Big),
        _ => Err("the byte orders are little and big".to_owned()),
    }
}

type LimitField = fn(&mut Limits) -> &mut u64;

const LIMITS: [(&str, LimitField); 6] = [
    ("header_bytes", |limits| &mut limits.header_bytes),
    ("tensors", |limits| &mut limits.tensors),
    ("rank", |limits| &mut limits.rank),
    ("nesting", |limits| &mut limits.nesting),
    ("inflated_bytes", |limits| &mut limits.inflated_bytes),
    ("broadcast_elements", |limits| &mut limits.broadcast_elements),
];

/// A new value for one of the [`Limits`].
#[derive(Clone)]
pub struct Limit(LimitField, u64);

impl Limit {
    pub fn apply(&self, limits: &mut Limits) {
        *self.0(limits) = self.1;
    }
}

pub fn limit(text: &str) -> Result<Limit, String> {
    let (name, value) = pair(text)?;
    match LIMITS.iter().find(|(known, _)| *known == name.replace('-', "_")) {
        Some(&(_, field)) => Ok(Limit(field, size(&value)?)),
        None => Err(format!("the limits are {}", LIMITS.map(|(name, _)| name).join(", "))),
    }
}

/// Splits at the first `=`.
pub fn pair(text: &str) -> Result<(String, String), String> {
    let (left, right) = text.split_once('=').ok_or("it has no `=`")?;
    Ok((left.to_owned(), right.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let sizes = ["17", "17B", "5GB", "500MiB", "1.1 kb", "2Ki", "18446744073709551615"];
        let bytes = [17, 17, 5_000_000_000, 500 << 20, 1100, 2048, u64::MAX];
        assert_eq!(sizes.map(|text| size(text).unwrap()), bytes);
        for bad in ["", "GB", "-1", "5XB", "5iB", "1.2.3", "1e3", "99999PB"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn shapes_take_the_usual_spellings() {
        let shapes = ["2,3", "2x3", "[2, 3]", "(7,)", ""].map(|text| shape(text).unwrap().0);
        assert_eq!(shapes, [&[2, 3][..], &[2, 3], &[2, 3], &[7], &[]]);
        assert!(shape("2,,3").is_err());
    }
}
