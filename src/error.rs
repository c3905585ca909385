//! The one error type, and the wording that its messages share.

use std::fmt::{self, Write as _};
use std::io;
use std::path::{Path, PathBuf};

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns early with an error of the given kind and a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::error::error!($kind, $($message)+))
    };
}

/// Builds an error of the given kind with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

pub(crate) use {bail, error};

/// What went wrong, for programs to branch on. The message has the particulars.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system reported a failure; see [`Error::io_error`].
    Io,
    /// A file, a shard, or the model expected in a folder does not exist.
    FileNotFound,
    /// No tensor, column or key has that name.
    UnknownName,
    /// The bytes are in no format that this crate reads.
    UnknownFormat,
    /// The bytes break the rules of their format.
    Malformed,
    /// The bytes end before their header says they do.
    Truncated,
    /// The bytes do not match their checksum.
    Damaged,
    /// The request or the file is valid, but the format, the platform or this crate cannot do it.
    Unsupported,
    /// One of the [`Limits`](crate::Limits) was passed.
    LimitExceeded,
    /// Memory could not be allocated.
    OutOfMemory,
    /// An argument makes no sense, such as a step of zero or a name given twice.
    InvalidInput,
    /// The elements are not of the type that was asked for.
    DTypeMismatch,
    /// A shape or a length is not the one needed, or would split a block of elements.
    ShapeMismatch,
    /// An axis, an index or a range lies outside the tensor.
    OutOfBounds,
    /// A value does not exist in the type that was asked for.
    InvalidValue,
    /// The call promises not to copy, and would have had to.
    WouldCopy,
    /// Mutable access was asked for to elements that share bytes.
    Overlap,
    /// Writes could not reach the file or the memory.
    ReadOnly,
    /// Another reader or writer holds the file's lock or, on Windows, has it mapped.
    Locked,
    /// The file was changed or replaced by someone else in the meantime.
    Conflict,
    /// A progress callback asked for the work to stop.
    Cancelled,
    /// Raw data: the buffer is empty or the count is zero.
    EmptyBuffer,
    /// Raw data: the offset lies outside the buffer.
    OffsetOutsideBuffer,
    /// Raw data: the bytes after the offset are no multiple of the element size.
    PartialElement,
    /// Raw data: the count needs more bytes than follow the offset.
    CountTooLarge,
}

/// A failure, with the file and the tensor that it concerns.
///
/// The message is one complete line, safe to print: it includes the operating system's own words,
/// and control characters that came from a file are escaped. The operating system's error is also
/// its [`source`](std::error::Error::source).
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Debug, thiserror::Error)]
struct Details {
    kind: ErrorKind,
    message: String,
    path: Option<PathBuf>,
    tensor: Option<String>,
    #[source]
    io: Option<io::Error>,
    /// Whether this was converted from `io`, whose text is then the message.
    is_converted: bool,
    committed: bool,
}

impl Error {
    /// Makes an error of your own, for a callback that must return this type.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            path: None,
            tensor: None,
            io: None,
            is_converted: false,
            committed: false,
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file concerned, if there is one.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The name of the tensor concerned, if there is one.
    pub fn tensor_name(&self) -> Option<&str> {
        self.0.tensor.as_deref()
    }

    /// The operating system's error, if it caused this one.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.0.io.as_ref()
    }

    /// The operating system's code for that error.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.io_error()?.raw_os_error()
    }

    /// Whether a save, an edit, a conversion or an appender's commit failed only after its change
    /// was made. Readers then see the new version, so do not repeat the change, but it may not
    /// survive a power cut. After any other error they see the old version.
    pub fn is_committed(&self) -> bool {
        self.0.committed
    }

    /// Reports that we could not do `action`, such as "read the header".
    #[cold]
    pub(crate) fn io(action: &str, cause: io::Error) -> Self {
        // One of our own errors that had to pass through a `std::io` trait comes back whole.
        cause.downcast().unwrap_or_else(|cause| Self::of_io(format!("cannot {action}"), cause))
    }

    fn of_io(message: String, cause: io::Error) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => ErrorKind::FileNotFound,
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            io::ErrorKind::UnexpectedEof => ErrorKind::Truncated,
            _ => ErrorKind::Io,
        };
        Self::new(kind, message).caused_by(cause)
    }

    /// Adds the failure that led to this one. Its text follows the message, and
    /// [`io_error`](Self::io_error) gives it, wrapped if it is no `io::Error` itself.
    #[must_use]
    pub fn caused_by(mut self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.0.io = Some(cause.into().downcast().map_or_else(io::Error::other, |cause| *cause));
        self
    }

    /// This error whole, for a trip through one of `std::io`'s traits.
    pub(crate) fn wrapped(self) -> io::Error {
        io::Error::new(self.io_error().map_or(io::ErrorKind::Other, io::Error::kind), self)
    }

    /// Names the file concerned, unless one is named already.
    #[must_use]
    pub fn in_file<'p>(mut self, path: impl Into<Option<&'p Path>>) -> Self {
        self.0.path = self.0.path.take().or_else(|| path.into().map(Path::to_owned));
        self
    }

    /// Names `file` where this named its `stand_in`, or no file at all.
    pub(crate) fn instead_of(mut self, stand_in: &Path, file: &Path) -> Self {
        self.0.path.take_if(|path| path == stand_in);
        self.in_file(file)
    }

    /// Names the tensor, unless a deeper layer knew better.
    pub(crate) fn in_tensor(mut self, name: &str) -> Self {
        self.0.tensor.get_or_insert_with(|| name.to_owned());
        self
    }

    /// Says which chunk of a tensor this is about, and forgets the name that the chunk has alone.
    pub(crate) fn in_chunk(mut self, chunk: &str) -> Self {
        (self.0.tensor, self.0.message) = (None, format!("{chunk}: {}", self.0.message));
        self
    }

    /// Marks the failure of a step that comes after the commit point.
    pub(crate) fn after_commit(self) -> Self {
        self.committed_as("the change is committed")
    }

    /// Like [`after_commit`](Self::after_commit), in other words.
    pub(crate) fn committed_as(mut self, outcome: &str) -> Self {
        if std::mem::replace(&mut self.0.committed, true) { self } else { self.noting(outcome) }
    }

    /// Puts what did happen before the cause of the failure.
    pub(crate) fn noting(mut self, outcome: &str) -> Self {
        self.0.message = format!("{outcome}, but {}", self.0.message);
        self
    }

    /// Takes that mark away again, from a step whose commit has been rolled back.
    pub(crate) fn undone(mut self) -> Self {
        if std::mem::take(&mut self.0.committed) {
            self.0.message = self.0.message.split_once(", but ").unwrap_or_default().1.to_owned();
        }
        self
    }

    /// The cause alone, without the file and the tensor.
    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// Reports that no `what` is called `name`, with the nearest of `known`, or all when few.
    #[cold]
    pub(crate) fn unknown_name<'a>(
        what: &str,
        name: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        error!(UnknownName, "no {what} is called {}; {}", Quoted(name), suggest(name, known))
    }

    /// Reports a file of `found` bytes that should have `needed`.
    #[cold]
    pub(crate) fn truncated(needed: u64, found: u64) -> Self {
        let missing = needed.saturating_sub(found);
        error!(
            Truncated,
            "the file is cut short: {missing} bytes are missing (it needs {needed} and has \
             {found}); was a download interrupted?"
        )
    }

    #[cold]
    pub(crate) fn out_of_memory(bytes: impl fmt::Display) -> Self {
        error!(OutOfMemory, "cannot allocate {bytes} bytes")
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = String::new();
        if let Some(path) = &self.path {
            write!(line, "{}: ", path.display())?;
        }
        if let Some(tensor) = &self.tensor {
            write!(line, "tensor {}: ", Quoted(tensor))?;
        }
        line.push_str(&self.message);
        if let Some(io) = self.io.as_ref().filter(|_| !self.is_converted) {
            write!(line, ": {io}")?;
        }
        line.chars().try_for_each(|c| match is_active(c) {
            true => write!(f, "{}", c.escape_debug()),
            false => f.write_char(c),
        })
    }
}

/// Whether a terminal or a log acts on `c`: controls, line separators and marks that reorder text.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

// `main` and `unwrap` print with `Debug`, so it shows the message too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

/// An error of this crate that an `io::Error` holds comes back whole.
impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        cause.downcast().unwrap_or_else(|cause| {
            let mut error = Self::of_io(cause.to_string(), cause);
            error.0.is_converted = true;
            error
        })
    }
}

/// A failure that the system reported gives the system's own error back, with its `raw_os_error`.
///
/// An `io::Error` holds a code or a message, never both, so that one does not name the file. Any
/// other error, and one that came after a commit, is kept whole inside, and can be downcast.
impl From<Error> for io::Error {
    fn from(mut error: Error) -> Self {
        let is_the_systems = error.0.is_converted || error.raw_os_error().is_some();
        let gives_cause = is_the_systems && !error.0.committed;
        error.0.io.take_if(|_| gives_cause).unwrap_or_else(|| error.wrapped())
    }
}

/// Turns an `io::Result` into ours.
pub(crate) trait IoContext<T> {
    /// Says what was being attempted, in words that follow "cannot".
    fn while_trying(self, action: &str) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn while_trying(self, action: &str) -> Result<T> {
        self.map_err(|cause| Error::io(action, cause))
    }
}

/// Fails if a later release stored something. `what` leads up to the word "version".
pub(crate) fn check_version(what: &str, found: u64, latest: u64) -> Result<()> {
    if found > latest {
        bail!(
            Unsupported,
            "{what} version {found}, but this release reads only up to version {latest}; upgrade \
             tensorfile"
        );
    }
    Ok(())
}

/// Text from a file, quoted and cut to a length that suits a message.
pub(crate) struct Quoted<'a>(pub &'a str);

const LONGEST_QUOTE: usize = 200;

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(LONGEST_QUOTE) {
            Some((end, _)) => write!(f, "{:?}...", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// Advice for someone who asked for `name` when only `known` exist.
pub(crate) fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const FEW: usize = 8;
    // Edit distance is quadratic and names come from files, so only so many pairs of characters
    // are compared: enough for some 50,000 ordinary names.
    let mut effort_left: usize = 1 << 27;
    let (mut count, mut first, mut nearest) = (0, Vec::new(), None);
    for candidate in known {
        count += 1;
        if count <= FEW {
            first.push(Quoted(candidate).to_string());
        }
        if candidate.len().max(name.len()) <= LONGEST_QUOTE && effort_left > 0 {
            effort_left = effort_left.saturating_sub((candidate.len() + 8) * (name.len() + 8));
            let likeness = likeness(name, candidate);
            if nearest.is_none_or(|(best, _)| likeness > best) {
                nearest = Some((likeness, candidate));
            }
        }
    }
    match (nearest, count) {
        (Some((0.6.., nearest)), _) => format!("did you mean {}?", Quoted(nearest)),
        (_, 0) => "there are none".to_owned(),
        (_, ..=FEW) => format!("the choices are {}", first.join(", ")),
        _ => format!("there are {count}, such as {}", first.join(", ")),
    }
}

fn likeness(a: &str, b: &str) -> f64 {
    let (a, b) = (a.to_lowercase(), b.to_lowercase());
    // A forgotten or extra prefix such as "model." is the commonest slip of all.
    let is_tail =
        |long: &str, short: &str| long.strip_suffix(short).is_some_and(|p| p.ends_with('.'));
    let edits = strsim::normalized_damerau_levenshtein(&a, &b);
    if is_tail(&a, &b) || is_tail(&b, &a) { 0.9 + edits / 10.0 } else { edits }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggestions_prefer_the_nearest_then_the_choices() {
        let known = ["model.wte.weight", "model.wpe.weight", "bias"];
        assert_eq!(suggest("bais", known), r#"did you mean "bias"?"#);
        assert_eq!(suggest("wpe.weight", known), r#"did you mean "model.wpe.weight"?"#);
        assert_eq!(suggest("zzz", ["a", "b"]), r#"the choices are "a", "b""#);
        assert_eq!(suggest("zzz", []), "there are none");
        assert!(suggest("zzz", ["a"; 9]).starts_with(r#"there are 9, such as "a", "a""#));
    }

    #[test]
    fn messages_cannot_drive_a_terminal() {
        let error = error!(Malformed, "bad \x1b[2J").in_tensor("a\nb").in_file(Path::new("x\r"));
        assert_eq!(error.to_string(), r#"x\r: tensor "a\nb": bad \u{1b}[2J"#);
    }

    #[test]
    fn an_error_survives_a_trip_through_io() {
        let back = Error::io("read", error!(Damaged, "bit rot").into());
        assert_eq!((back.kind(), back.message()), (ErrorKind::Damaged, "bit rot"));
    }
}
