//! The few Python literals that a header is made of.

use std::fmt;

use crate::error::{Error, Quoted, Result, bail, error};
use crate::limits::{AllocBudget, Limits, within};

/// Parsing and dropping recurse, so depth is capped even if the caller lifts the limit. Python
/// itself reads no deeper.
const DEEPEST: usize = 200;

/// Enough for a record of a million fields. A value takes far more memory than its text, which
/// may itself have been inflated.
const MOST_VALUES: usize = 1 << 22;

/// A Python value. `Display` writes it as Python 3 would.
#[derive(Debug, PartialEq)]
pub(super) enum Literal<'a> {
    None,
    Bool(bool),
    Int(u64),
    /// As written, quotes and escapes included: field names are only ever passed on.
    Text(&'a str),
    Tuple(Vec<Self>),
    List(Vec<Self>),
    Dict(Vec<(Self, Self)>),
}

impl<'a> Literal<'a> {
    pub fn parse(text: &'a str, limits: &Limits) -> Result<Self> {
        let mut parser = Parser { rest: text, limits, values: 0, budget: AllocBudget::default() };
        let value = parser.value(0)?;
        match parser.rest.trim_ascii_start() {
            "" => Ok(value),
            _ => Err(parser.expected("the end")),
        }
    }

    /// What stands between the quotes, if this is text.
    pub fn text(&self) -> Option<&'a str> {
        match self {
            Self::Text(quoted) => Some(&quoted[1..quoted.len() - 1]),
            _ => None,
        }
    }

    /// The numbers, if this is a tuple of nothing else.
    pub fn shape(&self) -> Option<Vec<usize>> {
        let Self::Tuple(lengths) = self else { return None };
        let length = |item: &Self| match *item {
            Self::Int(len) => usize::try_from(len).ok(),
            _ => None,
        };
        lengths.iter().map(length).collect()
    }
}

impl fmt::Display for Literal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |items: &[Self]| items.iter().map(Self::to_string).collect::<Vec<_>>();
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(true) => f.write_str("True"),
            Self::Bool(false) => f.write_str("False"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Text(quoted) => f.write_str(quoted),
            Self::Tuple(items) if items.len() == 1 => write!(f, "({},)", items[0]),
            Self::Tuple(items) => write!(f, "({})", joined(items).join(", ")),
            Self::List(items) => write!(f, "[{}]", joined(items).join(", ")),
            Self::Dict(pairs) => {
                let pairs: Vec<_> = pairs.iter().map(|(k, v)| format!("{k}: {v}")).collect();
                write!(f, "{{{}}}", pairs.join(", "))
            }
        }
    }
}

struct Parser<'a, 'l> {
    rest: &'a str,
    limits: &'l Limits,
    values: usize,
    budget: AllocBudget,
}

impl<'a> Parser<'a, '_> {
    fn value(&mut self, depth: usize) -> Result<Literal<'a>> {
        let limits = self.limits;
        within!(limits.nesting, depth, "levels of nesting")?;
        self.values += 1;
        if depth > DEEPEST || self.values > MOST_VALUES {
            bail!(Malformed, "the npy header is too deep or too long to describe an array");
        }
        self.budget.claim(AllocBudget::ITEM)?;
        let item = |parser: &mut Self| parser.value(depth + 1);
        if self.eat("(") {
            let (mut items, has_comma) = self.items(")", item)?;
            // Without a comma, parentheses only group.
            Ok(if items.len() == 1 && !has_comma { items.remove(0) } else { Literal::Tuple(items) })
        } else if self.eat("[") {
            Ok(Literal::List(self.items("]", item)?.0))
        } else if self.eat("{") {
            let pair = |parser: &mut Self| match (item(parser)?, parser.eat(":")) {
                (key, true) => Ok((key, item(parser)?)),
                _ => Err(parser.expected("a colon")),
            };
            Ok(Literal::Dict(self.items("}", pair)?.0))
        } else if self.eat("True") {
            Ok(Literal::Bool(true))
        } else if self.eat("False") {
            Ok(Literal::Bool(false))
        } else if self.eat("None") {
            Ok(Literal::None)
        } else {
            self.int().or_else(|| self.text()).ok_or_else(|| self.expected("a value"))
        }
    }

    /// Reads up to `close`, and says whether the items included a comma.
    fn items<T>(
        &mut self,
        close: &str,
        item: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<(Vec<T>, bool)> {
        let (mut items, mut commas) = (Vec::new(), 0);
        while !self.eat(close) {
            if commas < items.len() {
                return Err(self.expected(&format!("a comma or `{close}`")));
            }
            items.push(item(self)?);
            commas += usize::from(self.eat(","));
        }
        Ok((items, commas > 0))
    }

    fn int(&mut self) -> Option<Literal<'a>> {
        let (digits, rest) =
            self.rest.split_at(self.rest.bytes().take_while(u8::is_ascii_digit).count());
        let number = digits.parse().ok()?;
        // Python 2 marked long integers.
        self.rest = rest.strip_prefix('L').unwrap_or(rest);
        Some(Literal::Int(number))
    }

    fn text(&mut self) -> Option<Literal<'a>> {
        let start = self.rest.strip_prefix('u').unwrap_or(self.rest);
        let mut bytes = start.bytes().enumerate();
        let (_, quote) = bytes.next().filter(|&(_, byte)| byte == b'\'' || byte == b'"')?;
        while let Some((at, byte)) = bytes.next() {
            if byte == b'\\' {
                bytes.next();
            } else if byte == quote {
                self.rest = &start[at + 1..];
                return Some(Literal::Text(&start[..=at]));
            }
        }
        None
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn expected(&self, what: &str) -> Error {
        let found: String = self.rest.trim_ascii().chars().take(40).collect();
        error!(Malformed, "the npy header should have {what} where it has {}", Quoted(&found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn reprinted(text: &str) -> Result<String> {
        Literal::parse(text, &Limits::default()).map(|literal| literal.to_string())
    }

    #[test]
    fn old_spellings_are_reprinted_as_python_3() {
        let old = r#" { u'a' : [ (2L,) , (3) , () , ], "it's" : ('\'', None,True) , } "#;
        let new = r#"{'a': [(2,), 3, ()], "it's": ('\'', None, True)}"#;
        assert_eq!(reprinted(old).unwrap(), new);
    }

    #[test]
    fn what_is_no_literal_is_refused() {
        for text in ["", "(1 2)", "(,)", "{1}", "'open", "-1", "1 1", "os.system('x')", "[1"] {
            assert_eq!(reprinted(text).unwrap_err().kind(), ErrorKind::Malformed, "{text}");
        }
    }

    #[test]
    fn depth_is_bounded_even_without_a_limit() {
        let deep = "[".repeat(1_000_000);
        assert_eq!(reprinted(&deep).unwrap_err().kind(), ErrorKind::LimitExceeded);
        let lifted = Limits { nesting: u64::MAX, ..Limits::default() };
        assert_eq!(Literal::parse(&deep, &lifted).unwrap_err().kind(), ErrorKind::Malformed);
    }
}
